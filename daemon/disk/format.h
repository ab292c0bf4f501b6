/* daemon/disk/format.h: an entry's header, file name and file time, as docs/disk-cache.md lays them out.
 * Later releases must open what this one wrote, so a change here needs a new version. */
#ifndef LKS_DAEMON_DISK_FORMAT_H
#define LKS_DAEMON_DISK_FORMAT_H

#include <stddef.h>
#include <time.h>

#include "proto/digest.h"

#define LKS_DISK_ROOT "lockstep-kv-1"
#define LKS_DISK_SHARDS 256
#define LKS_DISK_PRELUDE_BYTES 24 /* the start of the header, which every version shares */
#define LKS_DISK_HEADER_BYTES 88
#define LKS_DISK_NAME_BYTES 80
#define LKS_DISK_LENGTH_CLASSES 16

typedef struct {
    uint64_t time;        /* milliseconds since 1970; 0 is never */
    uint8_t length_class; /* floor(log2(pages)) of the longest request that has used the entry */
    bool was_read;
} lks_disk_use;

typedef struct {
    lks_digest model, key;
    uint64_t file_bytes;
    lks_disk_use use;
    uint32_t depth;
} lks_disk_entry;

typedef enum {
    LKS_DISK_SOUND,
    LKS_DISK_DAMAGED,
    LKS_DISK_NEWER, /* of a version or a kind that a later release wrote */
    LKS_DISK_MISSING,
    LKS_DISK_FAILED, /* for a reason that says nothing about the entry */
} lks_disk_verdict;

void lks_disk_make_header(uint8_t *header, const lks_disk_entry *entry, const void *payload, size_t size);
bool lks_disk_is_newer(const uint8_t *prelude);
/* Whether these are, byte for byte, a file that this release would have written for the entry. */
bool lks_disk_is_sound(const uint8_t *header, const lks_disk_entry *entry, const void *payload, size_t size);

unsigned lks_disk_shard(lks_digest key);
void lks_disk_make_name(char name[LKS_DISK_NAME_BYTES], const lks_disk_entry *entry);
/* Sets the model, key and depth. False unless lks_disk_make_name gives this very name for them. */
bool lks_disk_parse_name(const char *name, lks_disk_entry *entry);

struct timespec lks_disk_use_to_time(lks_disk_use use);
lks_disk_use lks_disk_use_from_time(struct timespec time);

#endif
