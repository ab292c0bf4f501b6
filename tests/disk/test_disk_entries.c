/* The stored format, and entries that are damaged or newer. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "tests/disk/rig.h"

#define FILE_BYTES (LKS_DISK_HEADER_BYTES + PAGE_BYTES)

/* An entry of version 1. Every later release must read it, so these lines never change. */
static const char golden_path[] =
    "cache/lockstep-kv-1/af/0f0e0d0c0b0a09080706050403020100-afaeadacabaaa9a8a7a6a5a4a3a2a1a0-258";
static const char golden[] = "\x4c\x4b\x53\x2d\x4b\x56\x0d\x0a"
                             "\x01\x00\x00\x00\x01\x00\x00\x00"
                             "\x7a\x0c\x28\x4a\x34\xdd\xd1\xb2"
                             "\x00\x01\x02\x03\x04\x05\x06\x07"
                             "\x08\x09\x0a\x0b\x0c\x0d\x0e\x0f"
                             "\xa0\xa1\xa2\xa3\xa4\xa5\xa6\xa7"
                             "\xa8\xa9\xaa\xab\xac\xad\xae\xaf"
                             "\x10\x00\x00\x00\x00\x00\x00\x00"
                             "\x02\x01\x00\x00\x00\x00\x00\x00"
                             "\x38\xba\x0a\x66\x9c\xb9\x55\x2f"
                             "\x11\x83\xc8\xca\x9e\x4b\x0e\x7e"
                             "a golden payload";
static const lks_digest golden_model = {.low = 0x0706050403020100, .high = 0x0f0e0d0c0b0a0908};
static const lks_digest golden_key = {.low = 0xa7a6a5a4a3a2a1a0, .high = 0xafaeadacabaaa9a8};

static void test_the_golden_entry_is_read(void **state) {
    (void)state;
    assert_int_equal(
        mkdir("cache", 0700) | mkdir("cache/lockstep-kv-1", 0700) | mkdir("cache/lockstep-kv-1/af", 0700), 0);
    rig_put_file(golden_path, golden, sizeof golden - 1);
    rig r;
    rig_open(&r, 10);
    char payload[16];
    assert_true(lks_disk_read(r.disk, golden_model, golden_key, payload, sizeof payload, false));
    rig_wait_for_ends(&r, 1);
    assert_true(r.succeeded);
    assert_memory_equal(payload, "a golden payload", sizeof payload);
    rig_close(&r);
}

static void test_the_golden_entry_is_written(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 10);
    assert_true(lks_disk_write(r.disk, golden_model, golden_key, 258, "a golden payload", 16, true));
    rig_close(&r);
    char bytes[200];
    assert_int_equal(rig_get_file(golden_path, bytes, sizeof bytes), sizeof golden - 1);
    assert_memory_equal(bytes, golden, sizeof golden - 1);
}

static void test_a_use_is_a_file_time(void **state) {
    (void)state;
    struct timespec time = {.tv_sec = 1700000000, .tv_nsec = 123011000};
    lks_disk_use use = lks_disk_use_from_time(time);
    assert_true(use.time == 1700000000123 && use.length_class == 5 && use.was_read);
    assert_int_equal(lks_disk_use_to_time(use).tv_sec, time.tv_sec);
    assert_int_equal(lks_disk_use_to_time(use).tv_nsec, time.tv_nsec);
    assert_int_equal(lks_disk_use_from_time((struct timespec){1700000000, 999999999}).length_class, 0);
    assert_int_equal(lks_disk_use_from_time((struct timespec){-5, 0}).time, 1);
}

static void test_every_bit_is_checked(void **state) {
    (void)state;
    lks_disk_entry entry = {.model = golden_model, .key = golden_key, .depth = 258};
    uint8_t bytes[sizeof golden - 1];
    memcpy(bytes, golden, sizeof bytes);
    assert_true(lks_disk_is_sound(bytes, &entry, bytes + LKS_DISK_HEADER_BYTES, 16));
    for (size_t bit = 0; bit < 8 * sizeof bytes; bit++) {
        bytes[bit / 8] ^= 1 << bit % 8;
        EXPECT(!lks_disk_is_sound(bytes, &entry, bytes + LKS_DISK_HEADER_BYTES, 16), "bit %zu passes", bit);
        EXPECT(!lks_disk_is_newer(bytes), "bit %zu passes for a newer version", bit);
        bytes[bit / 8] ^= 1 << bit % 8;
    }
}

static void test_pages_of_any_size_come_back_after_a_restart(void **state) {
    (void)state;
    static const size_t sizes[] = {1, PAGE_BYTES, 512 << 10, (10 << 20) + 3};
    static uint8_t page[(10 << 20) + 3], copy[sizeof page];
    rig_fill(page, sizeof page, 1, 0);
    rig r;
    rig_open(&r, 1000);
    for (uint32_t i = 0; i < LKS_COUNT(sizes); i++)
        assert_true(lks_disk_write(r.disk, r.model, rig_key(1, i), i, page, sizes[i], true));
    rig_restart(&r, 1000);
    for (uint32_t i = 0; i < LKS_COUNT(sizes); i++) {
        memset(copy, 0, sizes[i]);
        assert_true(lks_disk_read(r.disk, r.model, rig_key(1, i), copy, sizes[i], false));
        rig_wait_for_ends(&r, i + 1);
        assert_true(r.succeeded && memcmp(page, copy, sizes[i]) == 0);
    }
    assert_int_equal(lks_disk_get_counts(r.disk).read, LKS_COUNT(sizes));
    rig_close(&r);
}

typedef enum {
    CUT_BY_ONE,
    CUT_IN_HEADER,
    EMPTY,
    LONGER,
    ZEROED_BLOCK,
    FLIPPED_VERSION,
    FLIPPED_PAYLOAD,
    OTHER_KEY,
    OTHER_MODEL,
    EMPTY_FOLDER,
    FULL_FOLDER,
    FIFO,
    LINK,
    DAMAGE_KINDS,
} damage;

static void spoil(rig *r, damage kind) {
    static uint8_t bytes[FILE_BYTES + 1];
    static const size_t sizes[DAMAGE_KINDS] = {
        [CUT_BY_ONE] = FILE_BYTES - 1, [CUT_IN_HEADER] = 40, [LONGER] = FILE_BYTES + 1};
    rig_path path = rig_entry_path(r, 1, 0);
    rig other = {.folder = r->folder, .model = {.low = 9}};
    rig_path source = kind == OTHER_KEY     ? rig_entry_path(r, 2, 0)
                      : kind == OTHER_MODEL ? rig_entry_path(&other, 1, 0)
                                            : path;
    assert_int_equal(rig_get_file(source.text, bytes, sizeof bytes), FILE_BYTES);
    assert_int_equal(rename(path.text, "original"), 0);
    bytes[8] ^= kind == FLIPPED_VERSION ? 2 : 0;
    bytes[FILE_BYTES - 1] ^= kind == FLIPPED_PAYLOAD;
    if (kind == ZEROED_BLOCK) /* as after a power cut */
        memset(bytes + 4096, 0, 4096);
    if (kind < EMPTY_FOLDER)
        rig_put_file(path.text, bytes, kind <= LONGER ? sizes[kind] : FILE_BYTES);
    else if (kind == FIFO)
        assert_int_equal(mkfifo(path.text, 0600), 0);
    else if (kind == LINK)
        assert_int_equal(symlink("../../../original", path.text), 0);
    else
        assert_int_equal(mkdir(path.text, 0700), 0);
    if (kind == FULL_FOLDER) {
        char inside[LKS_PATH_BYTES + 8];
        snprintf(inside, sizeof inside, "%s/notes", path.text);
        rig_put_file(inside, "mine", 4);
    }
}

static void check_damage(damage kind, bool restarts) {
    rig r;
    rig_open(&r, 100);
    lks_digest model = r.model;
    r.model = (lks_digest){.low = 9};
    assert_true(rig_write(&r, 1, 0));
    r.model = model;
    assert_true(rig_write(&r, 1, 0) && rig_write(&r, 2, 0));
    spoil(&r, kind);
    if (restarts)
        rig_restart(&r, 100);
    EXPECT(!rig_read(&r, 1, 0) && !rig_has(&r, 1, 0), "damage %d is not noticed", kind);
    lks_disk_counts counts = lks_disk_get_counts(r.disk);
    EXPECT(counts.damaged == 1 && counts.entries == 2 && counts.bytes == 2 * PAGE_COST,
           "damage %d is miscounted", kind);
    EXPECT(!rig_exists(rig_entry_path(&r, 1, 0).text), "damage %d is not dropped", kind);
    EXPECT(rig_write(&r, 1, 0) && rig_read(&r, 1, 0) && rig_read(&r, 2, 0), "damage %d is not repaired",
           kind);
    rig_close(&r);
    assert_true(rig_exists("original"));
    assert_int_equal(rig_count_files("cache"), 3 + (kind == FULL_FOLDER));
    rig_remove_tree("cache");
}

static void test_damage_is_dropped_and_counted(void **state) {
    (void)state;
    for (damage kind = 0; kind < DAMAGE_KINDS; kind++) {
        check_damage(kind, false);
        check_damage(kind, true);
    }
}

static void test_a_copy_under_another_depth_is_damage(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 100);
    assert_true(rig_write(&r, 1, 0));
    rig_path path = rig_entry_path(&r, 1, 0), twin = path;
    twin.text[strlen(twin.text) - 1] = '7';
    assert_int_equal(link(path.text, twin.text), 0);
    rig_restart(&r, 100);
    bool kept_the_right_one = rig_read(&r, 1, 0);
    assert_int_equal(lks_disk_get_counts(r.disk).damaged, 2 - kept_the_right_one);
    rig_close(&r);
    assert_int_equal(rig_count_files("cache"), kept_the_right_one);
}

static void test_a_newer_entry_is_a_miss_and_is_left_alone(void **state) {
    (void)state;
    for (size_t field = 8; field <= 12; field += 4) { /* the version, then the kind */
        uint8_t newer[100] = {0}, found[200];
        memcpy(newer, golden, 16);
        newer[field] = 2;
        uint64_t sum = XXH3_64bits(newer, 16);
        for (unsigned i = 0; i < 8; i++)
            newer[16 + i] = (uint8_t)(sum >> 8 * i);
        rig r;
        rig_open(&r, 4);
        assert_true(rig_write(&r, 1, 0));
        rig_path path = rig_entry_path(&r, 1, 0);
        rig_put_file(path.text, newer, sizeof newer);
        rig_restart(&r, 4);
        assert_false(rig_read(&r, 1, 0) || rig_has(&r, 1, 0) || rig_write(&r, 1, 0));
        assert_int_equal(lks_disk_get_counts(r.disk).damaged + lks_disk_get_counts(r.disk).failed, 0);
        rig_restart(&r, 4);
        for (uint32_t sequence = 2; sequence < 12; sequence++)
            assert_true(rig_write(&r, sequence, 0));
        rig_close(&r);
        assert_int_equal(rig_get_file(path.text, found, sizeof found), sizeof newer);
        assert_memory_equal(found, newer, sizeof newer);
        rig_remove_tree("cache");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DISK_TEST(test_the_golden_entry_is_read),
        DISK_TEST(test_the_golden_entry_is_written),
        DISK_TEST(test_a_use_is_a_file_time),
        DISK_TEST(test_every_bit_is_checked),
        DISK_TEST(test_pages_of_any_size_come_back_after_a_restart),
        DISK_TEST(test_damage_is_dropped_and_counted),
        DISK_TEST(test_a_copy_under_another_depth_is_damage),
        DISK_TEST(test_a_newer_entry_is_a_miss_and_is_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
