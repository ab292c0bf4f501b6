/* Sections: the name of a file in the disk cache, its time, and its bytes. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "daemon/disk/file.h"
#include "tests/fuzz/fuzz.h"

#define PAYLOAD_BYTES 32

static void check_time(span bytes) {
    struct timespec time = {0};
    memcpy(&time, bytes.data, bytes.size < sizeof time ? bytes.size : sizeof time);
    time.tv_nsec = (long)((unsigned long)time.tv_nsec % 1000000000);
    lks_disk_use use = lks_disk_use_from_time(time);
    CHECK(use.time > 0 && use.length_class < LKS_DISK_LENGTH_CLASSES);
    lks_disk_use again = lks_disk_use_from_time(lks_disk_use_to_time(use));
    CHECK(again.time == use.time && again.length_class == use.length_class && again.was_read == use.was_read);
}

/* A file is sound only if it is what would be written, and is kept only then or if it is newer. */
static void check_file(const lks_disk_folder *folder, const lks_disk_entry *entry, span bytes) {
    char path[LKS_PATH_BYTES];
    uint8_t header[LKS_DISK_HEADER_BYTES], payload[PAYLOAD_BYTES];
    lks_disk_entries listed = {0};
    uint64_t n_damaged = 0;
    CHECK(lks_disk_folder_make_shard(folder, lks_disk_shard(entry->key)) == 0);
    lks_disk_folder_entry_path(folder, entry, path);
    write_file(path, bytes);
    CHECK(lks_disk_folder_list(folder, lks_disk_shard(entry->key), &listed, &n_damaged));
    CHECK(listed.count + n_damaged <= 1);
    lks_disk_verdict verdict = lks_disk_file_read(folder, entry, payload, sizeof payload);
    bool is_ours = bytes.size == sizeof header + sizeof payload;
    if (is_ours)
        lks_disk_make_header(header, entry, bytes.data + sizeof header, sizeof payload);
    CHECK((verdict == LKS_DISK_SOUND) == (is_ours && memcmp(header, bytes.data, sizeof header) == 0));
    if (verdict == LKS_DISK_SOUND)
        CHECK(listed.count == 1 && memcmp(payload, bytes.data + sizeof header, sizeof payload) == 0);
    CHECK((unlink(path) == 0) == (verdict == LKS_DISK_SOUND || verdict == LKS_DISK_NEWER));
    free(listed.items);
}

static void run(span input) {
    static lks_disk_folder folder;
    lks_error err = {0};
    CHECK(accepted(folder.root[0] || lks_disk_folder_open(&folder, "cache", &err), &err));
    lks_buffer name = buffer_of(take_section(&input));
    lks_disk_entry entry = {0};
    check_time(take_section(&input));
    if (name.data && lks_disk_parse_name(name.data, &entry))
        check_file(&folder, &entry, input);
    lks_buffer_free(&name);
}

static void write_seeds(void) {
    const lks_disk_entry entry = {.model = {1, 2}, .key = {3, UINT64_MAX}, .depth = 5};
    const struct timespec time = lks_disk_use_to_time((lks_disk_use){1700000000123, 3, true});
    char name[LKS_DISK_NAME_BYTES];
    uint8_t file[LKS_DISK_HEADER_BYTES + PAYLOAD_BYTES] = {0};
    lks_disk_make_name(name, &entry);
    lks_disk_make_header(file, &entry, file + LKS_DISK_HEADER_BYTES, PAYLOAD_BYTES);
    lks_buffer seed = {0};
    lks_buffer_printf(&seed, "%s" DIVIDER, name);
    lks_buffer_append(&seed, &time, sizeof time);
    lks_buffer_puts(&seed, DIVIDER);
    lks_buffer_append(&seed, file, sizeof file);
    write_seed(&seed);
    /* As a later release would write it, with a checksum that unguided mutation would not find. */
    enum { AT_VERSION = 8, AT_PRELUDE_SUM = 16 };
    char *prelude = seed.data + seed.size - sizeof file;
    prelude[AT_VERSION]++;
    memcpy(prelude + AT_PRELUDE_SUM, &(uint64_t){XXH3_64bits(prelude, AT_PRELUDE_SUM)}, sizeof(uint64_t));
    write_seed(&seed);
    lks_buffer_free(&seed);
}

const fuzz_target disk_target = {"disk", run, write_seeds};
