/* The limit, and what goes first. */
#include <fcntl.h>
#include <sys/stat.h>

#include "daemon/disk/internal.h"
#include "tests/disk/rig.h"

static void shift_times(const rig *r, uint32_t sequence, uint32_t n, time_t seconds) {
    for (uint32_t depth = 0; depth < n; depth++) {
        rig_path path = rig_entry_path(r, sequence, depth);
        struct stat info;
        assert_int_equal(stat(path.text, &info), 0);
        info.st_mtim.tv_sec += seconds;
        assert_int_equal(utimensat(AT_FDCWD, path.text, (struct timespec[]){info.st_atim, info.st_mtim}, 0),
                         0);
    }
}

static void test_the_least_recently_used_loses_its_tail(void **state) {
    (void)state;
    for (int restarts = 0; restarts < 2; restarts++) {
        rig r;
        rig_open(&r, 16);
        rig_request(&r, 1, 5, 3);
        rig_request(&r, 2, 5, 3);
        rig_note(&r, 1, 8);
        if (restarts)
            rig_restart(&r, 16);
        rig_request(&r, 3, 5, 0);
        assert_int_equal(rig_head(&r, 1, 8), 8);
        assert_int_equal(rig_head(&r, 2, 8), 3);
        assert_int_equal(rig_head(&r, 3, 5), 5);
        assert_int_equal(lks_disk_get_counts(r.disk).bytes, 16 * PAGE_COST);
        rig_close(&r);
        assert_int_equal(rig_count_files("cache"), 16);
        rig_remove_tree("cache");
    }
}

static void test_a_sequence_longer_than_the_limit_keeps_its_head(void **state) {
    (void)state;
    static const uint32_t noted_first[] = {0, 4, 10, 15, 20};
    for (size_t i = 0; i < LKS_COUNT(noted_first); i++) {
        rig r;
        rig_open(&r, 10);
        rig_request(&r, 1, 6, 0);
        rig_request(&r, 2, noted_first[i], 20 - noted_first[i]);
        assert_int_equal(rig_head(&r, 2, 20), 10);
        assert_int_equal(lks_disk_get_counts(r.disk).written, 16);
        rig_close(&r);
        rig_remove_tree("cache");
    }
}

static void test_pages_written_after_their_request_keep_its_place(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 16);
    rig_note(&r, 1, 8);
    rig_request(&r, 2, 8, 0);
    for (uint32_t depth = 0; depth < 8; depth++)
        assert_true(rig_write(&r, 1, depth));
    rig_restart(&r, 11);
    assert_int_equal(rig_head(&r, 1, 8), 3);
    assert_int_equal(rig_head(&r, 2, 8), 8);
    rig_close(&r);
}

static void test_short_requests_do_not_flush_a_long_one(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 48);
    rig_request(&r, 1, 36, 4);
    for (uint32_t sequence = 2; sequence < 80; sequence++) {
        rig_request(&r, sequence, 1 + sequence % 3, sequence % 2);
        assert_int_equal(rig_head(&r, sequence, 4), 1 + sequence % 3 + sequence % 2);
        if (sequence == 40)
            rig_restart(&r, 48);
    }
    assert_int_equal(rig_head(&r, 1, 40), 40);
    rig_close(&r);
}

static void test_short_requests_get_a_share_of_a_full_cache(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 64);
    rig_request(&r, 1, 64, 0);
    for (uint32_t sequence = 2; sequence < 30; sequence++)
        rig_request(&r, sequence, 1, 0);
    assert_int_equal(rig_head(&r, 1, 64), 60);
    rig_request(&r, 30, 9, 0);
    assert_int_equal(rig_head(&r, 30, 9), 9);
    rig_close(&r);
}

static void test_a_short_request_that_was_read_back_stays(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 32);
    rig_request(&r, 1, 24, 0);
    rig_request(&r, 2, 3, 0);
    assert_true(rig_read(&r, 2, 2)); /* The first two came from the arena. */
    rig_note(&r, 2, 3);
    rig_restart(&r, 32);
    for (uint32_t sequence = 3; sequence < 30; sequence++)
        rig_request(&r, sequence, 2, 0);
    assert_int_equal(rig_head(&r, 2, 3), 3);
    rig_close(&r);
}

static void test_a_stale_long_request_goes(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 24);
    rig_request(&r, 1, 20, 0);
    rig_close(&r);
    shift_times(&r, 1, 20, -25 * 3600);
    rig_open(&r, 24);
    for (uint32_t sequence = 2; sequence < 14; sequence++)
        rig_request(&r, sequence, 2, 0);
    assert_int_equal(rig_head(&r, 1, 20), 0);
    rig_close(&r);
}

static void test_a_clock_that_was_set_back_does_not_freeze_the_cache(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 8);
    rig_request(&r, 1, 8, 0);
    rig_close(&r);
    shift_times(&r, 1, 8, 365 * 24 * 3600);
    rig_open(&r, 8);
    rig_request(&r, 2, 8, 0);
    assert_int_equal(rig_head(&r, 2, 8), 8);
    rig_close(&r);
}

static void test_other_models_miss_and_share_the_limit(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 10);
    rig_request(&r, 1, 8, 0);
    rig_restart(&r, 10);
    r.model.high++;
    assert_int_equal(rig_head(&r, 1, 8), 0);
    rig_request(&r, 1, 8, 0);
    rig_restart(&r, 10);
    assert_int_equal(rig_head(&r, 1, 8), 2);
    assert_int_equal(lks_disk_get_counts(r.disk).entries, 10);
    rig_close(&r);
}

static void test_a_smaller_limit_is_reached_even_if_it_stops_at_once(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 1000);
    for (uint32_t sequence = 1; sequence <= 3; sequence++)
        rig_request(&r, sequence, 200, 0);
    rig_restart(&r, 7);
    rig_restart(&r, 1000);
    assert_int_equal(rig_count_files("cache"), 7);
    assert_int_equal(rig_head(&r, 3, 200), 7);
    rig_close(&r);
}

static void test_the_default_limit(void **state) {
    (void)state;
    uint64_t gib = (uint64_t)1 << 30;
    assert_int_equal(lks_disk_default_limit(40 * gib, 0), 10 * gib);
    assert_int_equal(lks_disk_default_limit(30 * gib, 10 * gib), 10 * gib);
    assert_int_equal(lks_disk_default_limit(UINT64_MAX, gib), 64 * gib);
    rig r;
    rig_open(&r, 0);
    assert_in_range(lks_disk_get_counts(r.disk).limit, PAGE_COST, 64 * gib);
    assert_true(rig_write(&r, 1, 0));
    rig_close(&r);
}

static void test_random_requests_leave_no_page_without_its_predecessors(void **state) {
    (void)state;
    enum { SEQUENCES = 12, LONGEST = 40, LIMIT = 50 };
    uint64_t seed = 1;
    rig r;
    rig_open(&r, LIMIT);
    for (int round = 1; round <= 150; round++) {
        uint32_t sequence = random_below(&seed, SEQUENCES), n = 1 + random_below(&seed, 1 + sequence * 3);
        for (uint32_t depth = 0; round % 4 == 0 && depth < n && rig_has(&r, sequence, depth); depth++)
            assert_true(rig_read(&r, sequence, depth));
        rig_request(&r, sequence, n, random_below(&seed, 3));
        assert_true(rig_head(&r, sequence, LONGEST) >= n);
        if (round % 25 == 0)
            rig_restart(&r, LIMIT);
        uint64_t held = 0;
        for (uint32_t other = 0; other < SEQUENCES; other++)
            held += rig_head(&r, other, LONGEST);
        assert_true(held <= LIMIT && lks_disk_get_counts(r.disk).bytes == held * PAGE_COST);
    }
    rig_close(&r);
    assert_int_equal(rig_count_files("cache"), LIMIT);
}

/* Anything linear in the number of entries would take hours. */
static void test_an_index_of_a_million_entries(void **state) {
    (void)state;
    enum { SEQUENCES = 10000, PAGES = 100 };
    static lks_entry_index index;
    lks_disk_entry entry = {.file_bytes = 4096};
    for (uint32_t i = 0; i < SEQUENCES * PAGES; i++) {
        entry.depth = i % PAGES;
        entry.key = rig_key(i / PAGES, entry.depth);
        entry.use.time = 1 + i / PAGES * 7919 % SEQUENCES;
        assert_non_null(lks_entry_index_set(&index, entry, LKS_DISK_STORED));
    }
    for (uint32_t i = 0; i < 100000; i++) {
        lks_disk_node *victim = lks_entry_index_victim(&index, NULL, index.bytes, SEQUENCES);
        EXPECT(victim && victim->entry.use.time == 1 + i / PAGES &&
                   victim->entry.depth == PAGES - 1 - i % PAGES,
               "victim %u is out of order", i);
        lks_entry_index_remove(&index, victim);
    }
    for (uint32_t i = 0; i < 2 * LKS_DISK_MAX_EXPECTED; i++) {
        entry.key = rig_key(SEQUENCES, i);
        lks_entry_index_set(&index, entry, LKS_DISK_EXPECTED);
    }
    assert_int_equal(index.expected.count, LKS_DISK_MAX_EXPECTED);
    assert_int_equal(index.entries, SEQUENCES * PAGES - 100000);
    lks_entry_index_free(&index);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DISK_TEST(test_the_least_recently_used_loses_its_tail),
        DISK_TEST(test_a_sequence_longer_than_the_limit_keeps_its_head),
        DISK_TEST(test_pages_written_after_their_request_keep_its_place),
        DISK_TEST(test_short_requests_do_not_flush_a_long_one),
        DISK_TEST(test_short_requests_get_a_share_of_a_full_cache),
        DISK_TEST(test_a_short_request_that_was_read_back_stays),
        DISK_TEST(test_a_stale_long_request_goes),
        DISK_TEST(test_a_clock_that_was_set_back_does_not_freeze_the_cache),
        DISK_TEST(test_other_models_miss_and_share_the_limit),
        DISK_TEST(test_a_smaller_limit_is_reached_even_if_it_stops_at_once),
        DISK_TEST(test_the_default_limit),
        DISK_TEST(test_random_requests_leave_no_page_without_its_predecessors),
        DISK_TEST(test_an_index_of_a_million_entries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
