/* A direct read gives the bytes of an ordinary one, with a ring, without one, and with one that breaks. */
#include "tests/engine/check.h"

#include <errno.h>
#include <liburing.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "worker/format/direct.h"

#define MOST ((size_t)LKS_DIRECT_BYTES)
#define FILE_BYTES (2 * MOST + 12345)
#define GUARD 0x5A

typedef enum { RING_WORKS, RING_IS_FORBIDDEN, RING_BREAKS, N_FATES } ring_fate;

static ring_fate fate;
static char content[FILE_BYTES], got[FILE_BYTES + 1];

int __real_io_uring_queue_init(unsigned entries, struct io_uring *ring, unsigned flags);
int __wrap_io_uring_queue_init(unsigned entries, struct io_uring *ring, unsigned flags);
int __real_io_uring_submit(struct io_uring *ring);
int __wrap_io_uring_submit(struct io_uring *ring);

int __wrap_io_uring_queue_init(unsigned entries, struct io_uring *ring, unsigned flags) {
    return fate == RING_IS_FORBIDDEN ? -EPERM : __real_io_uring_queue_init(entries, ring, flags);
}

/* It breaks with its requests under way. */
int __wrap_io_uring_submit(struct io_uring *ring) {
    return __real_io_uring_submit(ring) - (fate == RING_BREAKS);
}

/* Returns a descriptor that can cut the file. */
static int open_sample(lks_file *file) {
    char path[] = "/tmp/lockstep-direct-XXXXXX";
    uint64_t seed = 1;
    for (size_t i = 0; i < FILE_BYTES; i++)
        content[i] = (char)random_below(&seed, 256);
    int fd = mkstemp(path);
    lks_error err;
    assert_true(fd >= 0 && write(fd, content, FILE_BYTES) == FILE_BYTES && lks_file_open(file, path, &err));
    unlink(path);
    if (!lks_direct_allow(file))
        print_message("/tmp has no direct reads, so only ordinary ones are tested\n");
    return fd;
}

static void test_ranges(void **state) {
    (void)state;
    static const struct {
        size_t offset, size;
    } ranges[] = {
        {4095, FILE_BYTES - 4095}, {0, FILE_BYTES}, {0, 1},       {4095, 2},        {4096, 4096},
        {FILE_BYTES - 1, 1},       {0, MOST},       {4095, MOST}, {4097, MOST + 1}, {1, 256 << 10},
        {FILE_BYTES, 0},
    };
    lks_file file;
    close(open_sample(&file));
    for (fate = 0; fate < N_FATES; fate++) {
        lks_direct *direct = lks_direct_open();
        assert_non_null(direct);
        for (size_t i = 0; i < LKS_COUNT(ranges); i++) {
            lks_error err;
            size_t offset = ranges[i].offset, size = ranges[i].size;
            memset(got, GUARD, size + 1);
            EXPECT(lks_direct_read(direct, &file, offset, got, size, &err), "%s", err.text);
            EXPECT(memcmp(got, content + offset, size) == 0 && got[size] == GUARD,
                   "fate %d: %zu bytes at %zu differ", fate, size, offset);
        }
        assert_true(fate == RING_WORKS || file.direct_fd < 0 || !lks_direct_has_ring(direct));
        lks_direct_close(direct);
    }
    lks_file_close(&file);
}

static void test_a_cut_file(void **state) {
    (void)state;
    const size_t end = MOST + 300000;
    lks_file file;
    int fd = open_sample(&file);
    assert_int_equal(ftruncate(fd, (off_t)end), 0);
    close(fd);
    char want[32];
    snprintf(want, sizeof want, "at byte %zu ", end);
    for (fate = 0; fate < N_FATES; fate++) {
        lks_direct *direct = lks_direct_open();
        lks_error err;
        assert_false(lks_direct_read(direct, &file, 7, got, FILE_BYTES - 7, &err));
        EXPECT(err.code == LKS_EIO && strstr(err.text, want), "fate %d: %s", fate, err.text);
        assert_true(lks_direct_read(direct, &file, 7, got, end - 7, &err));
        assert_memory_equal(got, content + 7, end - 7);
        lks_direct_close(direct);
    }
    lks_file_close(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_ranges), cmocka_unit_test(test_a_cut_file)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
