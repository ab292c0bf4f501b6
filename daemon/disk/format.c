#include "daemon/disk/format.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define VERSION 1
#define KIND_PAGE 1
#define LATEST_SECOND ((time_t)1 << 40) /* keeps milliseconds far from overflow */

enum {
    AT_VERSION = 8,
    AT_KIND = 12,
    AT_PRELUDE_SUM = 16,
    AT_MODEL = 24,
    AT_KEY = 40,
    AT_SIZE = 56,
    AT_DEPTH = 64,
    AT_PAYLOAD_SUM = 72,
    AT_HEADER_SUM = 80,
};

static const uint8_t magic[8] = {'L', 'K', 'S', '-', 'K', 'V', '\r', '\n'};

static void put(uint8_t *at, uint64_t value, unsigned width) {
    for (unsigned i = 0; i < width; i++)
        at[i] = (uint8_t)(value >> 8 * i);
}

static uint64_t get(const uint8_t *at, unsigned width) {
    uint64_t value = 0;
    for (unsigned i = 0; i < width; i++)
        value |= (uint64_t)at[i] << 8 * i;
    return value;
}

static void put_digest(uint8_t *at, lks_digest digest) {
    put(at, digest.low, 8);
    put(at + 8, digest.high, 8);
}

void lks_disk_make_header(uint8_t *header, const lks_disk_entry *entry, const void *payload, size_t size) {
    memcpy(header, magic, sizeof magic);
    put(header + AT_VERSION, VERSION, 4);
    put(header + AT_KIND, KIND_PAGE, 4);
    put(header + AT_PRELUDE_SUM, XXH3_64bits(header, AT_PRELUDE_SUM), 8);
    put_digest(header + AT_MODEL, entry->model);
    put_digest(header + AT_KEY, entry->key);
    put(header + AT_SIZE, size, 8);
    put(header + AT_DEPTH, entry->depth, 8);
    put(header + AT_PAYLOAD_SUM, XXH3_64bits(payload, size), 8);
    put(header + AT_HEADER_SUM, XXH3_64bits(header, AT_HEADER_SUM), 8);
}

/* The prelude has a checksum of its own so that a flipped bit cannot pass for a newer version. */
bool lks_disk_is_newer(const uint8_t *prelude) {
    return memcmp(prelude, magic, sizeof magic) == 0 &&
           get(prelude + AT_PRELUDE_SUM, 8) == XXH3_64bits(prelude, AT_PRELUDE_SUM) &&
           (get(prelude + AT_VERSION, 4) > VERSION || get(prelude + AT_KIND, 4) > KIND_PAGE);
}

bool lks_disk_is_sound(const uint8_t *header, const lks_disk_entry *entry, const void *payload, size_t size) {
    uint8_t expected[LKS_DISK_HEADER_BYTES];
    lks_disk_make_header(expected, entry, payload, size);
    return memcmp(header, expected, sizeof expected) == 0;
}

unsigned lks_disk_shard(lks_digest key) {
    return (unsigned)(key.high >> 56);
}

void lks_disk_make_name(char name[LKS_DISK_NAME_BYTES], const lks_disk_entry *entry) {
    snprintf(name, LKS_DISK_NAME_BYTES, "%016" PRIx64 "%016" PRIx64 "-%016" PRIx64 "%016" PRIx64 "-%" PRIu32,
             entry->model.high, entry->model.low, entry->key.high, entry->key.low, entry->depth);
}

static uint64_t parse_half(const char *digits) {
    char text[17] = {0};
    memcpy(text, digits, 16);
    return strtoull(text, NULL, 16);
}

static lks_digest parse_digest(const char *digits) {
    return (lks_digest){.high = parse_half(digits), .low = parse_half(digits + 16)};
}

bool lks_disk_parse_name(const char *name, lks_disk_entry *entry) {
    enum { AT_KEY_DIGITS = 33, AT_DEPTH_DIGITS = 66 };
    if (strlen(name) <= AT_DEPTH_DIGITS)
        return false;
    entry->model = parse_digest(name);
    entry->key = parse_digest(name + AT_KEY_DIGITS);
    entry->depth = (uint32_t)strtoull(name + AT_DEPTH_DIGITS, NULL, 10);
    char again[LKS_DISK_NAME_BYTES];
    lks_disk_make_name(again, entry);
    return strcmp(name, again) == 0;
}

/* A use fits in the file's time, so that listing the folder opens no file and recording a use writes none. */
struct timespec lks_disk_use_to_time(lks_disk_use use) {
    long marks = 2L * use.length_class + use.was_read;
    return (struct timespec){.tv_sec = (time_t)(use.time / 1000),
                             .tv_nsec = (long)(use.time % 1000) * 1000000 + marks * 1000};
}

lks_disk_use lks_disk_use_from_time(struct timespec time) {
    if (time.tv_sec <= 0 || time.tv_sec > LATEST_SECOND)
        return (lks_disk_use){.time = 1};
    long marks = time.tv_nsec / 1000 % 1000;
    if (marks >= 2L * LKS_DISK_LENGTH_CLASSES) /* another program has set the time */
        marks = 0;
    return (lks_disk_use){.time = (uint64_t)time.tv_sec * 1000 + (uint64_t)time.tv_nsec / 1000000,
                          .length_class = (uint8_t)(marks / 2),
                          .was_read = marks % 2};
}
