/* The sizes of the arena, the mirrors and the context, and the host memory that they follow from. */
#include "tests/layout/scene.h"

#include <ftw.h>
#include <string.h>
#include <sys/stat.h>

#define ROLES "cuda:0,roles=prefill cuda:1,roles=verify"
#define SPLIT "cuda:0,layers=0-1 cuda:0,layers=2-7"

static scene now;

static bool arrange_in(const char *flags, machine gib) {
    set_scene(&now, flags);
    set_memory(&now, gib);
    return arrange(&now);
}

static void test_sizes(void **state) {
    (void)state;
    static const struct {
        const char *name, *flags;
        machine gib;
        uint32_t want[5]; /* arena slots, those retained, the context, and two workers' device slots */
    } cases[] = {
        {"no more than every sequence can fill", "cpu --parallel=32", {512, 512, 0}, {16384, 8192, 32768}},
        {"but room to cache 16", "cpu --parallel=2", {512, 512, 0}, {8192, 4096, 32768}},
        {"three quarters of what is left", "cpu", {16, 12, 0}, {768, 512, 32768}},
        {"a smaller context where memory is short", "cpu", {8, 6, 0}, {192, 192, 12288}},
        {"a busy machine still starts", "cpu", {16, 1, 0}, {32, 32, 2048}},
        {"--ctx passes the default", "cpu --ctx=6400", {16, 1, 0}, {100, 100, 6400}},
        {"--kv-size sets the context", "cpu --kv-size=20M", {16, 16, 0}, {2, 2, 128}},
        {"all of --kv-size is retained", "cpu --kv-size=20G", {64, 64, 0}, {2560, 2560, 32768}},
        {"each CPU worker's weights count", "cpu cpu", {16, 12, 0}, {384, 384, 24576}},
        {"an idle worker takes nothing", "cpu cpu,roles=draft", {16, 12, 0}, {768, 512, 32768}},
        {"a unified GPU pins a quarter", "hip", {128, 68, 0}, {2048, 1024, 32768}},
        {"or what a context needs", "hip", {16, 12, 0}, {512, 512, 32768}},
        {"but no more than a CPU would take", "hip", {8, 6, 0}, {192, 192, 12288}},
        {"and only what it reaches", "hip", {128, 128, 6}, {224, 224, 14336}},
        {"a mirror larger than the arena", "cuda --parallel=8", {16, 16, 80}, {1024, 512, 32768, 8192}},
        {"a mirror leaves headroom", "cuda", {16, 16, 8}, {1024, 512, 25600, 400}},
        {"an arena larger than the mirror",
         "cuda --kv-size=1G --kv-device-size=64M",
         {16, 16, 80},
         {128, 128, 512, 8}},
        {"an arena of less than a sequence", "cuda --kv-size=8M", {16, 16, 8}, {1, 1, 25600, 400}},
        {"the arena carries a whole prompt", ROLES " --kv-size=16M", {16, 16, 8}, {2, 2, 128, 400, 400}},
        {"replicas share a card", "cuda cuda", {16, 16, 16}, {1024, 512, 26624, 416, 416}},
        {"stages on a card get equally many slots",
         SPLIT " --kv-size=8M",
         {16, 16, 8},
         {1, 1, 20032, 313, 313}},
        {"a slot holds a worker's own layers",
         SPLIT " --kv-size=8M --kv-device-size=60M",
         {16, 16, 8},
         {1, 1, 640, 30, 10}},
        {"a CPU stage needs the arena",
         "cuda,layers=0-3 cpu,layers=4-7 --kv-size=16M --kv-device-size=40M",
         {16, 16, 8},
         {2, 2, 128, 10}},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        EXPECT(arrange_in(cases[i].flags, cases[i].gib), "%s: %s", cases[i].name, now.error.text);
        const lks_layout *layout = &now.layout;
        uint32_t got[] = {layout->arena_slots, layout->retained_slots, layout->context,
                          layout->workers[0].device_slots, layout->workers[1].device_slots};
        EXPECT(memcmp(got, cases[i].want, sizeof got) == 0, "%s: %u, %u, %u, %u, %u", cases[i].name, got[0],
               got[1], got[2], got[3], got[4]);
    }
}

/* A checkpoint is as large as 4 pages, and a seat as 8. */
static bool arrange_with_rings(const char *flags, uint64_t card_gib) {
    set_scene(&now, flags);
    for (size_t i = 0; i < SCENE_LAYERS; i++) {
        now.layers[i].checkpoint_bytes = 4 * MIB;
        now.layers[i].seat_bytes = 8 * MIB;
    }
    for (size_t i = 0; i < LKS_MAX_WORKERS; i++) {
        now.models[i].checkpoint_bytes = 4 * MIB * SCENE_LAYERS;
        now.devices[i].free_bytes = card_gib * GIB;
    }
    return arrange(&now);
}

static void test_sizes_with_rings(void **state) {
    (void)state;
    static const struct {
        const char *name, *flags;
        uint64_t card_gib;
        uint32_t want[5]; /* the arena's pages and checkpoints, the first mirror's, and requests at once */
    } cases[] = {
        {"a third for checkpoints", "cpu --kv-size=960M", 0, {80, 10, 0, 0, 64}},
        {"less if --ctx needs the room", "cpu --kv-size=960M --ctx=7168", 0, {112, 2, 0, 0, 64}},
        {"but always one", "cpu --kv-size=40M", 0, {1, 1, 0, 0, 64}},
        {"a mirror's hold its own layers",
         SPLIT " --kv-size=96M --kv-device-size=96M",
         80,
         {8, 1, 32, 4, 64}},
        {"seats take a quarter of a card", "cuda --kv-size=96M --kv-device-size=96M", 8, {8, 1, 8, 1, 15}},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        EXPECT(arrange_with_rings(cases[i].flags, cases[i].card_gib), "%s: %s", cases[i].name,
               now.error.text);
        const lks_layout *layout = &now.layout;
        uint32_t got[] = {layout->arena_slots, layout->arena_checkpoints, layout->workers[0].device_slots,
                          layout->workers[0].device_checkpoints, layout->parallel};
        EXPECT(memcmp(got, cases[i].want, sizeof got) == 0, "%s: %u, %u, %u, %u, %u", cases[i].name, got[0],
               got[1], got[2], got[3], got[4]);
    }
    EXPECT(arrange_with_rings("cuda --kv-device-size=3500M", 8) && now.layout.parallel < 15,
           "seats give way: %s", now.error.text);
    EXPECT(arrange_with_rings("cuda --max-parallel=129", 8) && now.layout.parallel == 15, "a ceiling: %s",
           now.error.text);
    assert_false(arrange_with_rings("cpu --kv-size=39M", 0));
    assert_non_null(strstr(now.error.text, "less than one page of 64 tokens and one checkpoint (40 MiB)"));
    assert_false(arrange_with_rings("cuda --parallel=64", 8));
    assert_non_null(strstr(now.error.text, "--parallel 64 takes 4 GiB of that"));
}

static void test_refusals(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        machine gib;
        const char *cause;
    } cases[] = {
        {"cpu --ctx=32769", {64, 64, 0}, "--ctx 32769 is more than the 32768"},
        {"cpu --ctx=32768",
         {6, 6, 0},
         "--ctx 32768 needs 4 GiB of KV cache, and host memory gives it 1.75 GiB"},
        {"cpu --ctx=129 --kv-size=16M", {64, 64, 0}, "--kv-size gives it 16 MiB, or 128 tokens"},
        {ROLES " --ctx=129 --kv-size=16M", {64, 64, 80}, "--kv-size gives it 16 MiB, or 128 tokens"},
        {"cpu --kv-size=2G", {6, 6, 0}, "--kv-size 2 GiB does not fit: host memory has 1.75 GiB"},
        {"cpu --kv-size=2G", {6, 6, 0}, "its limit is 6 GiB, and 6.25 GiB is needed"},
        {"cpu --kv-size=1M", {6, 6, 0}, "1 MiB, less than one page"},
        {"cuda --kv-device-size=4G", {16, 16, 8}, "cuda:0 has 3.75 GiB"},
        {SPLIT " --kv-device-size=2G", {16, 16, 8}, "3 GiB left for the KV cache, and the size is for each"},
        {"cpu", {4, 4, 0}, "m.gguf is too large for cpu: it needs 4.008 GiB"},
        {"cpu cpu", {8, 8, 0}, "too large for cpu with 2 workers: it needs 8.008 GiB"},
        {"hip", {4, 4, 0}, "m.gguf is too large for hip:0: it needs 4.008 GiB"},
        {"hip", {64, 64, 3}, "too large for hip:0: it needs 4 GiB, and 2.75 GiB can be used"},
        {"hip --kv-size=2G", {64, 64, 6}, "beside the model, hip:0 can reach only 1.75 GiB"},
        {"hip cpu", {8, 8, 0}, "too large for host memory with 2 workers"},
        {"cuda", {16, 16, 2}, "and 1.75 GiB can be used"},
        {"cuda cuda", {16, 16, 8}, "too large for cuda:0 with 2 workers"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++)
        EXPECT(!arrange_in(cases[i].flags, cases[i].gib) && strstr(now.error.text, cases[i].cause), "%s: %s",
               cases[i].flags, now.error.text);
}

static void test_a_card_has_the_least_that_was_reported(void **state) {
    (void)state;
    set_scene(&now, "cuda:0 cuda:1 cuda:0,roles=draft");
    now.devices[2].free_bytes = 8 * GIB;
    assert_true(arrange(&now));
    assert_int_equal(now.layout.workers[0].device_slots, 400);
    assert_true(now.layout.workers[1].device_slots > 8000);
    assert_int_equal(now.layout.workers[2].device_slots, 0);
}

static void test_handoff_buffers_follow_the_pages(void **state) {
    (void)state;
    set_scene(&now, "cuda --kv-size=16M");
    assert_true(arrange(&now));
    assert_int_equal(now.layout.arena_bytes, 16 * MIB);

    set_scene(&now,
              "cuda,layers=0-3 cpu,layers=4-7 cuda,layers=0 cuda,layers=1-3 cpu,layers=4-7 --kv-size=16M");
    now.models[4].chunk = 100;
    assert_true(arrange(&now));
    static const uint32_t chunks[] = {32, 100};
    static const uint64_t buffer_bytes[] = {4 << 16, 7 << 16}; /* for 64 decodes, and for the chunk */
    uint64_t end = 16 * MIB;
    for (size_t i = 0; i < 2; i++) {
        const lks_lane *lane = &now.layout.lanes[i];
        assert_int_equal(lane->chunk, chunks[i]);
        assert_int_equal(lane->handoff_offset, end);
        assert_int_equal(lane->handoff_bytes, buffer_bytes[i]);
        end += (3 + i) * buffer_bytes[i];
    }
    assert_int_equal(now.layout.arena_bytes, end);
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
    write_below(root, "sys/fs/cgroup/a/memory.stat", "anon 1000\nfile 7000\nshmem 2000\nshmem_thp 5\n");
    expect_room(root, 9000, 6000);
    write_below(root, "sys/fs/cgroup/a/memory.high", "5000\n");
    expect_room(root, 9000, 2000);
    write_below(root, "proc/self/cgroup", "5:cpu:/a\n4:memory:/seen/from/outside\n");
    write_below(root, "sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n");
    expect_room(root, 700, 700);
    write_below(root, "sys/fs/cgroup/memory/memory.stat", "shmem 1\ntotal_rss 100\ntotal_shmem 200\n");
    expect_room(root, 700, 400);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sizes),
        cmocka_unit_test(test_sizes_with_rings),
        cmocka_unit_test(test_refusals),
        cmocka_unit_test(test_a_card_has_the_least_that_was_reported),
        cmocka_unit_test(test_handoff_buffers_follow_the_pages),
        cmocka_unit_test(test_the_tightest_cgroup_counts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
