/* Where a drafter runs, and what it takes there. */
#include "tests/layout/scene.h"

#include <string.h>

#include "daemon/layout/arithmetic.h"

#define DRAFT "--draft=d "
#define P ",roles=prefill"
#define V ",roles=verify"
#define D ",roles=draft"
#define PV ",roles=prefill+verify"
#define DV ",roles=draft+verify"

static scene now;

static void must_arrange(const char *flags) {
    set_scene(&now, flags);
    EXPECT(arrange(&now), "%s: %s", flags, now.error.text);
}

static void test_every_lane_ends_with_the_drafter(void **state) {
    (void)state;
    static const struct {
        const char *flags, *lanes;
        lks_worker_set hosts;
    } cases[] = {
        {DRAFT "cpu", "pv:0", 1},
        {DRAFT "cuda:0 cuda:1", "pv:0 pv:1", 3},
        {DRAFT "cpu,layers=4-7 cuda,layers=0-3", "pv:1,0", 1},
        {DRAFT "cuda" PV " cpu" D, "pv:0,1", 2},
        {DRAFT "cuda:8" D " cuda:0", "pv:1,0", 1},
        {DRAFT "cpu,layers=auto cpu" D " cpu,layers=auto", "pv:0,2,1", 2},
        {DRAFT "cuda:0 cuda:1 cpu" D, "pv:0,2 pv:1,2", 4},
        {DRAFT "cpu" D " cuda:0 cuda:1 cuda:8" D " cuda:2", "pv:1,0 pv:2,3 pv:4,0", 9},
        {DRAFT "cuda cpu" D " cpu" D, "pv:0,1", 2},
        {DRAFT "cpu" P " cpu" DV, "p:0 v:1", 3},
        {DRAFT "cpu" P " cpu" V " cpu" D, "p:0,2 v:1,2", 4},
        {DRAFT "cpu" P " cpu" DV " cpu" D, "p:0,2 v:1", 6},
        {DRAFT "cpu,roles=prefill+draft cpu" DV " cpu" D, "p:0 v:1", 3},
        {DRAFT "cpu,layers=0-3" P " cpu,layers=0-3" V " cpu,layers=4-7", "p:0,2 v:1,2", 4},
        {"--draft=ngram cpu" PV " cpu" D, "pv:0", 0},
        {"--draft=off cpu cpu" D, "pv:0", 0},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        must_arrange(cases[i].flags);
        expect_lanes(&now, cases[i].flags, cases[i].lanes);
        assert_int_equal(now.layout.has_drafter, cases[i].hosts != 0);
        assert_int_equal(now.layout.drafter_reads_features, cases[i].hosts != 0);
        lks_segments drafter_segment = now.layout.has_drafter ? (now.layout.all_segments + 1) >> 1 : 0;
        for (uint32_t w = 0; w < now.layout.n_workers; w++) {
            const lks_layout_worker *worker = &now.layout.workers[w];
            bool has_segment = worker->segments & drafter_segment;
            EXPECT(worker->has_drafter == (cases[i].hosts >> w & 1) && worker->has_drafter == has_segment,
                   "%s: worker %u", cases[i].flags, w);
        }
    }
}

static void test_its_segment_is_the_last(void **state) {
    (void)state;
    must_arrange(DRAFT "cpu,layers=0-1" P " cpu,layers=2-7" P " cpu" DV " cpu" D " cpu" D);
    static const lks_segments want[] = {1, 2, 7, 4, 0};
    for (size_t i = 0; i < LKS_COUNT(want); i++)
        assert_int_equal(now.layout.workers[i].segments, want[i]);
    assert_int_equal(now.layout.all_segments, 7);
    assert_int_equal(now.layout.page_bytes, 10 * MIB);
}

static void test_refusals(void **state) {
    (void)state;
    static const struct {
        const char *flags, *cause;
    } cases[] = {
        {DRAFT "cpu" PV,
         "--draft d has nowhere to run: the cpu worker holds the last layer and lacks the draft"},
        {DRAFT "cpu" P " cpu" V, "worker 1 (cpu,roles=verify) holds the last layer"},
        {DRAFT "cpu,layers=0-3 cpu,layers=4-7" PV, "worker 1 (cpu,layers=4-7,roles=prefill+verify) holds"},
        {DRAFT "cuda cpu", "but both hold layer 0"},
        {DRAFT "cuda cpu" D " --kv-size=20M --ctx=129", "--kv-size gives it 20 MiB, or 128 tokens"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        EXPECT(!arrange(&now) && strstr(now.error.text, cases[i].cause), "%s: %s", cases[i].flags,
               now.error.text);
    }
    set_scene(&now, DRAFT "cpu cuda" D);
    now.devices[1].free_bytes = GIB;
    assert_false(arrange(&now));
    assert_non_null(strstr(now.error.text, "with its drafter is too large for cuda:0: it needs 1.252 GiB"));
}

static void test_it_loads_the_tables_that_its_worker_lacks(void **state) {
    (void)state;
    static const struct {
        uint32_t first_layer, n_layers;
        bool is_tied, borrows;
        uint64_t mib; /* beside the layers and the drafter's own weights */
    } cases[] = {
        {0, 8, true, true, 256},  {0, 8, false, true, 512},  {4, 4, true, true, 256},
        {4, 4, false, true, 512}, {4, 4, false, false, 256}, {0, 0, true, true, 256},
        {0, 0, false, true, 512}, {0, 0, true, false, 0},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, DRAFT "cpu");
        now.models[0].tied_bytes *= cases[i].is_tied;
        now.models[0].drafter.borrows_tables = cases[i].borrows;
        uint64_t n_layers = cases[i].n_layers;
        lks_range_size size =
            lks_size_of_range(&now.models[0], cases[i].first_layer, cases[i].n_layers, true);
        assert_int_equal(size.weight_bytes, (448 * n_layers + 768 + cases[i].mib) * MIB);
        assert_int_equal(size.page_bytes, (n_layers + 2) * MIB);
    }
}

static void test_sizes(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        uint32_t want[3]; /* arena slots, and two workers' device slots */
    } cases[] = {
        {DRAFT "cpu", {556}},
        {DRAFT "cpu cpu" D, {518}},
        {DRAFT "cuda --kv-size=30M", {3, 250}},
        {DRAFT "cuda:0 cuda:0" D " --kv-size=30M", {3, 181, 181}},
        {DRAFT "cuda:0 cuda:1" D " --kv-size=30M --kv-device-size=40M", {3, 5, 20}},
        {DRAFT "cuda,layers=0-3 cuda,layers=4-7 --kv-size=30M --kv-device-size=60M", {3, 15, 10}},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        now.demand.host.available = 12 * GIB;
        now.devices[0].free_bytes = now.devices[1].free_bytes = 8 * GIB;
        EXPECT(arrange(&now), "%s: %s", cases[i].flags, now.error.text);
        uint32_t got[] = {now.layout.arena_slots, now.layout.workers[0].device_slots,
                          now.layout.workers[1].device_slots};
        EXPECT(memcmp(got, cases[i].want, sizeof got) == 0, "%s: %u, %u, %u", cases[i].flags, got[0], got[1],
               got[2]);
    }
}

static void test_a_draft_only_stage_counts_like_any(void **state) {
    (void)state;
    must_arrange(DRAFT "cuda cpu" D " --kv-size=20M");
    const lks_lane *lane = &now.layout.lanes[0];
    assert_int_equal(lane->chunk, 32);
    assert_int_equal(lane->handoff_bytes, 4 << 16);
    assert_int_equal(now.layout.arena_bytes, 20 * MIB + 3 * lane->handoff_bytes);
    assert_int_equal(now.layout.context, 128);
}

static void test_automatic_splits_leave_room(void **state) {
    (void)state;
#define SPLIT DRAFT "cuda:0,layers=auto cuda:1,layers=auto"
    static const struct {
        const char *flags;
        uint32_t first_share;
    } cases[] = {{SPLIT, 5}, {SPLIT " cpu" D, 4}, {SPLIT " cuda:0" D, 3}};
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        for (uint32_t w = 0; w < 3; w++)
            now.devices[w].free_bytes = 4 * GIB;
        EXPECT(arrange(&now) && now.layout.workers[0].n_layers == cases[i].first_share, "%s: %u layers; %s",
               cases[i].flags, now.layout.workers[0].n_layers, now.error.text);
    }
}

static void test_its_device_is_no_part_of_the_identity(void **state) {
    (void)state;
    static const char *const layouts[] = {DRAFT "cuda", DRAFT "cuda cpu" D, DRAFT "cuda:8" D " cuda"};
    lks_digest names[LKS_COUNT(layouts)];
    for (size_t i = 0; i < LKS_COUNT(layouts); i++) {
        must_arrange(layouts[i]);
        names[i] = lks_arithmetic_identity(&now.demand, &now.layout, (lks_digest){1, 0});
        assert_true(lks_same_digest(names[i], names[0]));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_lane_ends_with_the_drafter),
        cmocka_unit_test(test_its_segment_is_the_last),
        cmocka_unit_test(test_refusals),
        cmocka_unit_test(test_it_loads_the_tables_that_its_worker_lacks),
        cmocka_unit_test(test_sizes),
        cmocka_unit_test(test_a_draft_only_stage_counts_like_any),
        cmocka_unit_test(test_automatic_splits_leave_room),
        cmocka_unit_test(test_its_device_is_no_part_of_the_identity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
