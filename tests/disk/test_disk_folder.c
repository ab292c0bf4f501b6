/* The folder, its other users, a full disk, and stopping. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/disk/rig.h"

#define ROOT "cache/" LKS_DISK_ROOT

static unsigned mode_of(const char *path) {
    struct stat info;
    EXPECT(stat(path, &info) == 0, "%s is missing", path);
    return info.st_mode & 0777;
}

static void start_writes(rig *r, uint32_t sequence, uint32_t n) {
    static uint8_t pages[4][PAGE_BYTES];
    for (uint32_t depth = 0; depth < n; depth++) {
        rig_fill(pages[depth], PAGE_BYTES, sequence, depth);
        assert_true(lks_disk_write(r->disk, r->model, rig_key(sequence, depth), depth, pages[depth],
                                   PAGE_BYTES, true));
    }
}

static void test_a_new_folder_is_private(void **state) {
    (void)state;
    mode_t before = umask(0);
    rig r;
    rig_open_at(&r, "no such/my cache//", 10);
    assert_true(rig_write(&r, 1, 0));
    assert_int_equal(mode_of("no such/my cache"), 0700);
    assert_int_equal(mode_of("no such/my cache/" LKS_DISK_ROOT), 0700);
    assert_int_equal(mode_of(lks_disk_hash_folder(r.disk)), 0700);
    assert_int_equal(mode_of(rig_entry_path(&r, 1, 0).text), 0600);
    assert_int_equal(lks_disk_hash_folder(r.disk)[0], '/');
    rig_close(&r);
    umask(before);
}

/* No shell expands the one in --kv-dir=~/kv. */
static void test_a_leading_tilde_is_the_home_folder(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"~/kv", "home/kv/" LKS_DISK_ROOT}, {"~", "home/" LKS_DISK_ROOT}, {"~kv", "~kv/" LKS_DISK_ROOT}};
    char current[LKS_PATH_BYTES], home[LKS_PATH_BYTES + 8];
    assert_non_null(getcwd(current, sizeof current));
    snprintf(home, sizeof home, "%s/home", current);
    assert_int_equal(setenv("HOME", home, true), 0);
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        rig r;
        rig_open_at(&r, cases[i][0], 10);
        rig_close(&r);
        EXPECT(rig_exists(cases[i][1]) && !rig_exists("~"), "%s is in the wrong place", cases[i][0]);
    }
}

static void test_a_folder_that_cannot_be_used_is_refused(void **state) {
    (void)state;
    static char too_long[5000];
    memset(too_long, 'x', sizeof too_long - 1);
    rig_put_file("file", "", 0);
    assert_int_equal(mkdir("linked", 0700) | symlink("..", "linked/" LKS_DISK_ROOT), 0);
    assert_int_equal(mkdir("theirs", 0777) | mkdir("theirs/" LKS_DISK_ROOT, 0777), 0);
    bool can_give_away = chown("theirs/" LKS_DISK_ROOT, geteuid() + 1, (gid_t)-1) == 0;
    const struct {
        const char *folder, *reason;
    } cases[] = {
        {"", "needs the path"}, {"file", "Not a directory"}, {"file/below", "Not a directory"},
        {too_long, "too long"}, {"linked", "is a link"},     {"theirs", "belongs to user"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases) - !can_give_away; i++) {
        uv_loop_t loop;
        lks_disk *disk;
        lks_error error;
        assert_int_equal(uv_loop_init(&loop), 0);
        assert_false(lks_disk_open(&disk, &loop, cases[i].folder, 0, (lks_disk_events){0}, &error) || disk);
        EXPECT(strstr(error.text, cases[i].reason) && strstr(error.text, "--kv-dir"), "%s", error.text);
        assert_int_equal(uv_loop_close(&loop), 0);
    }
}

static void test_other_files_are_left_alone(void **state) {
    (void)state;
    static const char *const folders[] = {"cache", "cache/tmp", "cache/lockstep-kv-2",
                                          ROOT,    ROOT "/00",  ROOT "/tmp"};
    static const char *const names[] = {
        "notes.part",
        "00000000000000020000000000000001-ff000000000000000000000000000001-0", /* of another shard */
        "00000000000000020000000000000001-00000000000000000000000000000001-0.bak",
    };
    for (size_t i = 0; i < LKS_COUNT(folders); i++) {
        assert_int_equal(mkdir(folders[i], 0700) | chmod(folders[i], 0755), 0);
        for (size_t j = 0; j < LKS_COUNT(names); j++) {
            char path[200];
            snprintf(path, sizeof path, "%s/%s", folders[i], names[j]);
            rig_put_file(path, "mine", 4);
        }
    }
    rig r;
    rig_open(&r, 2);
    for (uint32_t sequence = 0; sequence < 8; sequence++)
        assert_true(rig_write(&r, sequence, 0));
    rig_restart(&r, 2);
    assert_int_equal(lks_disk_get_counts(r.disk).bytes, 2 * PAGE_COST);
    rig_close(&r);
    assert_int_equal(rig_count_files("cache"), LKS_COUNT(folders) * LKS_COUNT(names) + 2);
    assert_int_equal(mode_of("cache"), 0755);
    assert_int_equal(mode_of(ROOT), 0700);
}

static void test_a_leftover_is_swept_and_a_write_under_way_is_not(void **state) {
    (void)state;
    rig writer, other;
    rig_open(&writer, 100);
    rig_put_file(ROOT "/tmp/lockstep-abc123.part", "half", 4);
    rig_holds_writes = true;
    start_writes(&writer, 1, 1);
    while (!rig_is_holding)
        rig_turn(&writer);
    rig_open(&other, 100);
    assert_false(rig_exists(ROOT "/tmp/lockstep-abc123.part") || rig_has(&other, 1, 0));
    assert_int_equal(rig_count_files("cache"), 1);
    rig_close(&other);
    rig_wait_for_ends(&writer, 1);
    assert_true(rig_read(&writer, 1, 0));
    rig_close(&writer);
}

static void test_the_folder_may_be_deleted(void **state) {
    (void)state;
    for (int is_found_by_read = 0; is_found_by_read < 2; is_found_by_read++) {
        rig r;
        rig_open(&r, 1000);
        rig_request(&r, 1, 8, 0);
        rig_restart(&r, 1000);
        rig_remove_tree("cache");
        if (is_found_by_read)
            assert_false(rig_read(&r, 1, 0));
        else
            rig_note(&r, 1, 1);
        while (lks_disk_get_counts(r.disk).entries > 0)
            rig_turn(&r);
        rig_request(&r, 1, 8, 0);
        assert_true(rig_read(&r, 1, 7));
        assert_int_equal(lks_disk_get_counts(r.disk).damaged + lks_disk_get_counts(r.disk).failed, 0);
        assert_int_equal(mode_of(lks_disk_hash_folder(r.disk)), 0700);
        rig_close(&r);
    }
}

static void test_failing_writes_pause_and_resume(void **state) {
    (void)state;
    static const struct {
        int error;
        uint32_t kept;
    } cases[] = {{ENOSPC, 14}, {EDQUOT, 14}, {EROFS, 16}};
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        rig r;
        rig_open(&r, 1000);
        rig_request(&r, 1, 16, 0);
        rig_write_error = cases[i].error;
        rig_holds_writes = true;
        start_writes(&r, 2, 4);
        rig_holds_writes = false;
        rig_wait_for_ends(&r, 20);
        assert_int_equal(lks_disk_get_counts(r.disk).failed, 4);
        /* On a stalled machine the pause can run out between the four. */
        assert_in_range(rig_head(&r, 1, 16), cases[i].kept == 16 ? 16 : 8, cases[i].kept);
        for (uint32_t sequence = 3; sequence < 103; sequence++)
            assert_false(rig_write(&r, sequence, 0));
        assert_int_equal(lks_disk_get_counts(r.disk).failed, 104);
        assert_in_range(r.n_ended, 20, 26);
        assert_true(rig_read(&r, 1, 0));
        rig_write_error = 0;
        while (!rig_write(&r, 2, 0))
            rig_turn(&r);
        uint64_t entries = lks_disk_get_counts(r.disk).entries;
        rig_close(&r);
        assert_int_equal(rig_count_files("cache"), entries);
        rig_remove_tree("cache");
    }
}

static void test_a_file_size_limit_raises_no_signal(void **state) {
    (void)state;
    struct rlimit before;
    rig r;
    rig_open(&r, 10);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, before.rlim_max}), 0);
    bool succeeded = rig_write(&r, 1, 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
    assert_false(succeeded);
    assert_int_equal(lks_disk_get_counts(r.disk).failed, 1);
    rig_close(&r);
    assert_int_equal(rig_count_files("cache"), 0);
}

static void test_two_daemons_share_pages_and_the_limit(void **state) {
    (void)state;
    enum { LIMIT = 64 };
    rig both[2];
    rig_open(&both[0], LIMIT);
    rig_open(&both[1], LIMIT);
    rig_request(&both[0], 1, 8, 0);
    rig_request(&both[1], 1, 8, 0);
    assert_true(rig_read(&both[0], 1, 7) && rig_read(&both[1], 1, 7));
    for (uint32_t sequence = 2; sequence < 50; sequence++) {
        rig_request(&both[sequence % 2], sequence, 6, 0);
        assert_in_range(rig_count_files("cache"), 0, LIMIT + LIMIT / 4);
    }
    while (!rig_has(&both[1], 48, 5))
        rig_turn(&both[1]);
    assert_true(rig_read(&both[1], 48, 5));
    for (int i = 0; i < 2; i++) {
        assert_int_equal(lks_disk_get_counts(both[i].disk).damaged + lks_disk_get_counts(both[i].disk).failed,
                         0);
        rig_close(&both[i]);
    }
}

static void test_reads_pass_writes_and_a_stop_finishes_them(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 100);
    rig_request(&r, 1, 4, 0);
    rig_request(&r, 2, 4, 0);
    rig_holds_writes = true;
    start_writes(&r, 3, 4);
    assert_true(rig_read(&r, 1, 0));
    assert_false(rig_has(&r, 3, 0) || rig_write(&r, 3, 0));
    rig_note(&r, 3, 4);
    rig_note(&r, 1, 4);
    rig_restart(&r, 8);
    assert_true(rig_read(&r, 3, 3));
    assert_int_equal(rig_head(&r, 1, 4), 4);
    assert_int_equal(rig_head(&r, 2, 4), 0);
    rig_close(&r);
}

static void test_it_stops_inside_an_event_or_before_the_first(void **state) {
    (void)state;
    rig r;
    rig_open(&r, 100);
    r.stops_in_event = true;
    start_writes(&r, 1, 4);
    uv_run(&r.loop, UV_RUN_DEFAULT);
    assert_int_equal(r.n_ended, 1);
    assert_int_equal(rig_count_files("cache"), 4);
    lks_disk_free(r.disk);
    assert_true(lks_disk_open(&r.disk, &r.loop, "cache", 0, (lks_disk_events){0}, NULL));
    rig_close(&r);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DISK_TEST(test_a_new_folder_is_private),
        DISK_TEST(test_a_leading_tilde_is_the_home_folder),
        DISK_TEST(test_a_folder_that_cannot_be_used_is_refused),
        DISK_TEST(test_other_files_are_left_alone),
        DISK_TEST(test_a_leftover_is_swept_and_a_write_under_way_is_not),
        DISK_TEST(test_the_folder_may_be_deleted),
        DISK_TEST(test_failing_writes_pause_and_resume),
        DISK_TEST(test_a_file_size_limit_raises_no_signal),
        DISK_TEST(test_two_daemons_share_pages_and_the_limit),
        DISK_TEST(test_reads_pass_writes_and_a_stop_finishes_them),
        DISK_TEST(test_it_stops_inside_an_event_or_before_the_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
