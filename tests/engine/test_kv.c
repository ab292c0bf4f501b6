/* The arena, the page pool, and the memory budget. */
#include "tests/engine/check.h"

#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "daemon/kv/budget.h"
#include "daemon/kv/pool.h"
#include "proto/arena.h"

#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)

static void test_the_arena_is_shared_sealed_and_lazy(void **state) {
    (void)state;
    int fd;
    lks_arena_view first, second;
    struct stat status;
    assert_true(lks_arena_create(&fd, NULL));
    assert_false(lks_arena_map(&first, fd, GIB, NULL));
    assert_true(lks_arena_grow(fd, GIB, NULL));
    assert_int_not_equal(ftruncate(fd, MIB), 0);
    assert_true(lks_arena_map(&first, fd, GIB, NULL));
    assert_true(lks_arena_map(&second, fd, GIB, NULL));
    first.base[GIB - 1] = 42;
    assert_int_equal(second.base[GIB - 1], 42);
    assert_int_equal(fstat(fd, &status), 0);
    assert_true((uint64_t)status.st_blocks * 512 <= 2 * MIB);
    lks_arena_unmap(&first);
    lks_arena_unmap(&second);
    close(fd);
}

static void test_a_pinned_page_is_not_reused(void **state) {
    (void)state;
    lks_kv_pool *pool;
    assert_true(lks_kv_pool_open(&pool, 3, 0, NULL));
    uint32_t page = lks_kv_pool_take(pool), slot = lks_kv_pool_slot(pool, page);
    lks_kv_pool_pin(pool, page);
    lks_kv_pool_drop(pool, page);
    assert_int_equal(lks_kv_pool_counts(pool).free, 2);
    assert_int_equal(lks_kv_pool_counts(pool).draining, 1);
    assert_int_not_equal(lks_kv_pool_slot(pool, lks_kv_pool_take(pool)), slot);
    lks_kv_pool_unpin(pool, page);
    assert_int_equal(lks_kv_pool_counts(pool).draining, 0);
    assert_int_equal(lks_kv_pool_slot(pool, lks_kv_pool_take(pool)), slot); /* before the untouched one */
    assert_false(lks_kv_pool_can_store(pool));
    lks_kv_pool_close(pool);
}

static void test_a_mirrored_page_gets_its_arena_slot_when_stored(void **state) {
    (void)state;
    lks_kv_pool *pool;
    assert_true(lks_kv_pool_open(&pool, 1, 3, NULL));
    uint32_t first = lks_kv_pool_take(pool), second = lks_kv_pool_take(pool);
    assert_int_equal(lks_kv_pool_counts(pool).arena_used, 0);
    lks_kv_pool_begin_store(pool, first);
    assert_false(lks_kv_pool_can_store(pool));
    lks_kv_pool_drop(pool, first);
    assert_int_equal(lks_kv_pool_counts(pool).device_used, 2); /* the copy still reads it */
    lks_kv_pool_end_store(pool, first, true);
    assert_int_equal(lks_kv_pool_counts(pool).device_used, 1);

    lks_kv_pool_begin_store(pool, second);
    lks_kv_pool_end_store(pool, second, false);
    assert_int_equal(lks_kv_pool_state(pool, second), LKS_PAGE_UNSTORED);
    lks_page_copy stored = lks_kv_pool_begin_store(pool, second);
    lks_kv_pool_end_store(pool, second, true);
    lks_page_copy moved = lks_kv_pool_move(pool, second);
    assert_int_equal(moved.arena_slot, stored.arena_slot);
    assert_int_not_equal(moved.device_slot, stored.device_slot);
    assert_int_equal(lks_kv_pool_slot(pool, second), moved.device_slot);
    assert_int_equal(lks_kv_pool_counts(pool).device_used, 1);
    lks_kv_pool_close(pool);
}

static void test_budgets(void **state) {
    (void)state;
#define HOST(limit, available) .host = {(limit)*GIB, (available)*GIB }
#define GPU(free) HOST(16, 16), .own_memory = true, .device_free = (free)*GIB
    /* A model of 4 GiB with 32,768 positions, whose pages of 8 MiB make 4 GiB a sequence. */
    static const struct {
        const char *name;
        lks_kv_demand demand;
        lks_load_message want;
        const char *error;
    } cases[] = {
        {"no more than every sequence can fill", {HOST(512, 512), .parallel = 2}, {1024, 0, 32768}, NULL},
        {"three quarters of what is left", {HOST(16, 12), .parallel = 64}, {768, 0, 32768}, NULL},
        {"a smaller context where memory is short", {HOST(8, 6), .parallel = 64}, {192, 0, 12288}, NULL},
        {"a busy machine still starts", {HOST(16, 1), .parallel = 64}, {32, 0, 2048}, NULL},
        {"--ctx passes the default", {HOST(16, 1), .parallel = 1, .context = 6400}, {100, 0, 6400}, NULL},
        {"--kv-size sets the context", {HOST(16, 16), .parallel = 1, .kv_size = 20 * MIB}, {2, 0, 128}, NULL},
        {"a mirror larger than the arena", {GPU(80), .parallel = 8}, {1024, 4096, 32768}, NULL},
        {"a mirror leaves headroom", {GPU(8), .parallel = 64}, {1024, 400, 25600}, NULL},
        {"an arena larger than the mirror",
         {GPU(80), .parallel = 8, .kv_size = GIB, .kv_device_size = 64 * MIB},
         {128, 8, 512},
         NULL},
        {"an arena of less than a sequence",
         {GPU(80), .parallel = 1, .kv_size = 8 * MIB},
         {1, 512, 32768},
         NULL},
        {"--ctx past the model", {HOST(64, 64), .context = 32769}, {0}, "--ctx 32769 is more than the 32768"},
        {"--ctx past memory",
         {HOST(6, 6), .parallel = 1, .context = 32768},
         {0},
         "--ctx 32768 needs 4 GiB of KV cache, and host memory gives it 1.75 GiB"},
        {"--ctx past --kv-size",
         {HOST(64, 64), .context = 129, .kv_size = 16 * MIB},
         {0},
         "--kv-size gives it 16 MiB, or 128 tokens"},
        {"--kv-size past the limit",
         {HOST(6, 6), .kv_size = 2 * GIB},
         {0},
         "--kv-size 2 GiB does not fit: host memory has 1.75 GiB"},
        {"--kv-size under a page", {HOST(6, 6), .kv_size = MIB}, {0}, "1 MiB, less than one page"},
        {"--kv-device-size past the device", {GPU(8), .kv_device_size = 4 * GIB}, {0}, "dev has 3.75 GiB"},
        {"too large for the host", {HOST(4, 4)}, {0}, "m.gguf is too large for dev: it needs 4.008 GiB"},
        {"too large for the device", {GPU(2)}, {0}, "and 1.75 GiB can be used"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_kv_demand demand = cases[i].demand;
        demand.model = "m.gguf";
        demand.device = "dev";
        demand.model_bytes = 4 * GIB;
        demand.page_bytes = 8 * MIB;
        demand.model_context = 32768;
        lks_load_message got;
        lks_error err = {0};
        bool ok = lks_kv_budget(&demand, &got, &err);
        EXPECT(cases[i].error ? !ok && strstr(err.text, cases[i].error)
                              : ok && memcmp(&got, &cases[i].want, sizeof got) == 0,
               "%s: %u, %u, %u '%s'", cases[i].name, got.arena_slots, got.device_slots, got.context,
               err.text);
    }
}

static void write_below(const char *root, const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    EXPECT(file, "cannot write %s", path);
    fputs(text, file);
    fclose(file);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void expect_room(const char *root, uint64_t limit, uint64_t available) {
    lks_host_memory memory = lks_host_memory_read(root);
    assert_int_equal(memory.limit, limit);
    assert_int_equal(memory.available, available);
}

static void test_the_tightest_cgroup_counts(void **state) {
    (void)state;
    char root[] = "/tmp/lks-memory-XXXXXX";
    assert_non_null(mkdtemp(root));
    write_below(root, "proc/meminfo", "MemTotal:  1000 kB\nMemFree: 1 kB\nMemAvailable:  500 kB\n");
    expect_room(root, 1024000, 512000);
    write_below(root, "proc/self/cgroup", "0::/a/b\n");
    write_below(root, "sys/fs/cgroup/a/b/memory.max", "max\n");
    expect_room(root, 1024000, 512000);
    write_below(root, "sys/fs/cgroup/a/memory.max", "9000\n");
    write_below(root, "sys/fs/cgroup/a/memory.stat", "anon_thp 5\nanon 1000\nfile 7000\n");
    expect_room(root, 9000, 8000);
    write_below(root, "proc/self/cgroup", "5:cpu:/a\n4:memory:/seen/from/outside\n");
    write_below(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
    expect_room(root, 700, 700);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_arena_is_shared_sealed_and_lazy),
        cmocka_unit_test(test_a_pinned_page_is_not_reused),
        cmocka_unit_test(test_a_mirrored_page_gets_its_arena_slot_when_stored),
        cmocka_unit_test(test_budgets),
        cmocka_unit_test(test_the_tightest_cgroup_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
