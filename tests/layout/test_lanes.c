/* Lanes, automatic splits, and the arithmetic of a layout. */
#include "tests/layout/scene.h"

#include <string.h>

#include "daemon/layout/arithmetic.h"

#define P ",roles=prefill"
#define V ",roles=verify"

static scene now;

static void test_lanes(void **state) {
    (void)state;
    static const struct {
        const char *flags, *lanes;
    } cases[] = {
        {"cpu", "pv:0"},
        {"cpu,layers=0-7", "pv:0"},
        {"cuda:0 cuda:1", "pv:0 pv:1"},
        {"cuda:0,layers=0-5 cpu,layers=6-7", "pv:0,1"},
        {"cuda:0,layers=0-5 cuda:8,layers=6-7", "pv:0,1"},
        {"cpu,layers=7 cpu,layers=0 cpu,layers=1-6", "pv:1,2,0"},
        {"cpu,layers=0-3 cpu,layers=0-3 cpu,layers=4-7 cpu,layers=4-7", "pv:0,2 pv:1,3"},
        {"cpu,layers=0-3 cpu cpu,layers=2-7 cpu,layers=4-7 cpu,layers=0-1", "pv:0,3 pv:1 pv:4,2"},
        {"cpu" V " cpu" P, "p:1 v:0"},
        {"cpu cpu" V, "pv:0 v:1"},
        {"cpu,roles=draft cuda:0,roles=prefill+verify", "pv:1"},
        {"cpu,layers=0-1" P " cpu,layers=2-7" P " cpu,layers=0-4" V " cpu,layers=5-7" V, "p:0,1 v:2,3"},
        {"cpu,layers=0-3 cpu,layers=4-7" P " cpu,layers=4-7" V, "p:0,1 v:0,2"},
        {"cpu,layers=0-3" P " cpu,layers=0-3 cpu,layers=4-7 cpu,layers=4-7" P, "pv:1,2 p:0,3"},
        {"cpu,layers=auto cpu cpu,layers=auto", "pv:0,2 pv:1"},
        {"cpu,layers=auto" P " cpu,layers=auto" P " cpu,layers=0" V " cpu,layers=1-7" V, "p:0,1 v:2,3"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        EXPECT(arrange(&now), "%s: %s", cases[i].flags, now.error.text);
        expect_lanes(&now, cases[i].flags, cases[i].lanes);
    }
}

static void test_every_first_layer_cuts_a_segment(void **state) {
    (void)state;
    set_scene(&now, "cpu,layers=2-7" P " cpu,layers=0-1" P " cpu,layers=0-4" V " cpu,layers=5-7" V
                    " cpu cpu,roles=draft");
    assert_true(arrange(&now));
    static const lks_segments want[] = {6, 1, 3, 4, 7, 0};
    for (size_t i = 0; i < LKS_COUNT(want); i++)
        assert_int_equal(now.layout.workers[i].segments, want[i]);
    assert_int_equal(now.layout.all_segments, 7);
    assert_int_equal(now.layout.workers[5].n_layers, 0);
}

static void test_refusals(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        bool by_flags_alone;
        const char *cause;
    } cases[] = {
        {"cpu,layers=0-2 cpu,layers=5-7", true,
         "gap after worker 0 (cpu,layers=0-2): no worker holds layers 3-4"},
        {"cpu,layers=1-7", true, "gap before the cpu worker: no worker holds layer 0"},
        {"cpu,layers=0-2 cpu,layers=3-5", false,
         "after worker 1 (cpu,layers=3-5): no worker holds layers 6-7"},
        {"cpu,layers=0-3 cpu,layers=4-7" P, true, "no worker holds layers 4-7 in the verify role"},
        {"cpu,layers=3-7 cuda:1,layers=0-4", true,
         "worker 0 (cpu,layers=3-7) and worker 1 (cuda:1,layers=0-4) overlap in layers 3-4"},
        {"cpu cpu,layers=7", true, "overlap in layer 7"},
        {"cpu cpu,layers=0-1", false, "overlap in layers 0-1"},
        {"cpu,layers=0-3 cpu,layers=4-8", false, "is given layer 8, and the model has only layers 0-7"},
        {"cpu" P, true, "no worker has the verify role"},
        {"cpu" V " cpu,roles=draft", true, "no worker has the prefill role"},
        {"cpu,layers=0-3 cpu,layers=4-7 cpu,layers=4-7", true,
         "worker 2 (cpu,layers=4-7) is in no lane: no worker is left to hold layers 0-3"},
        {"cpu,layers=0-3 cpu,layers=0-3" V " cpu,layers=4-7", true,
         "in no lane in the verify role: no worker is left to hold layers 4-7"},
        {"cpu,layers=auto cpu,layers=4-7", true, "give layers=auto to both, or a range to both"},
        {"cpu,layers=auto cpu,layers=auto" P, true, "they need the same roles"},
        {"cuda:0 cpu", false,
         "worker 0 (cuda:0) has tensor math on sm_90, version 1, and worker 1 (cpu) has portable math, "
         "version 1, "
         "but both hold layer 0"},
        {"cuda:0" P " cuda:8" V, false, "on sm_80"},
        {"cuda:0,layers=0-3 cpu,layers=4-7 cuda:0,layers=0-4 cpu,layers=5-7", false, "both hold layer 4"},
        {"cuda:0,layers=auto cpu,layers=auto", false, "but layers=auto may give them the same layer"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        EXPECT(!arrange(&now) && strstr(now.error.text, cases[i].cause), "%s: %s", cases[i].flags,
               now.error.text);
        EXPECT(lks_arrange_check_flags(&now.options.workers, NULL) != cases[i].by_flags_alone, "%s",
               cases[i].flags);
    }
}

static void test_what_workers_report_must_agree(void **state) {
    (void)state;
    set_scene(&now, "cpu cpu");
    snprintf(now.devices[1].architecture, sizeof now.devices[1].architecture, "baseline");
    assert_true(arrange(&now));
    now.devices[1].kernel_version++;
    assert_true(!arrange(&now) && strstr(now.error.text, "version 2"));
    now.models[1].stamp.high++;
    assert_true(!arrange(&now) && strstr(now.error.text, "m.gguf changed while it was opened"));
    now.models[1].n_layers++;
    assert_true(!arrange(&now) && strstr(now.error.text, "worker 1 (cpu) describes an empty model"));
}

/* Whatever is accepted holds each layer once in every lane, and the order of the flags decides nothing. */
static void test_random_layouts(void **state) {
    (void)state;
    static const char *const roles[] = {"", "", P, V};
    uint64_t seed = 1;
    uint32_t n_accepted = 0;
    for (int round = 0; round < 20000; round++) {
        char words[5][48], flags[2][256] = {"", ""};
        uint32_t count = 1 + random_below(&seed, 5);
        for (uint32_t i = 0; i < count; i++) {
            uint32_t first = 3 * random_below(&seed, 3), last = first + 2 + 3 * random_below(&seed, 3);
            snprintf(words[i], sizeof words[i], " cpu,layers=%u-%u%s", first, last < 7 ? last : 7,
                     roles[random_below(&seed, 4)]);
        }
        for (uint32_t i = 0; i < 2 * count; i++) {
            char *line = flags[i / count];
            snprintf(line + strlen(line), sizeof flags[0] - strlen(line), "%s",
                     words[i < count ? i : 2 * count - 1 - i]);
        }
        set_scene(&now, flags[0] + 1);
        bool is_accepted = arrange(&now);
        set_scene(&now, flags[1] + 1);
        EXPECT(arrange(&now) == is_accepted, "%s", flags[0]);
        if (!is_accepted)
            continue;
        n_accepted++;
        unsigned served[5] = {0};
        for (const lks_lane *lane = now.layout.lanes; lane < now.layout.lanes + now.layout.n_lanes; lane++) {
            uint32_t layer = 0;
            for (const uint32_t *stage = lane->stages; stage < lane->stages + lane->n_stages; stage++) {
                EXPECT(now.layout.workers[*stage].first_layer == layer, "%s", flags[1]);
                layer += now.layout.workers[*stage].n_layers;
                served[*stage] += lane->roles;
            }
            assert_int_equal(layer, SCENE_LAYERS);
        }
        for (uint32_t i = 0; i < count; i++)
            EXPECT(served[i] == (now.layout.workers[i].roles & LKS_LANE_ROLES), "%s", flags[1]);
    }
    assert_true(n_accepted > 200);
}

static void test_automatic_splits(void **state) {
    (void)state;
#define AUTO(n) "cuda:" #n ",layers=auto"
    static const struct {
        const char *name, *flags;
        uint64_t free_mib[3];
        uint32_t layers[3];
    } cases[] = {
        {"alone", AUTO(0), {8000}, {8}},
        {"equal cards", AUTO(0) " " AUTO(1), {8000, 8000}, {4, 4}},
        {"by free memory", AUTO(0) " " AUTO(1), {24000, 8000}, {6, 2}},
        {"at least one each", AUTO(0) " " AUTO(1), {2000, 80000}, {1, 7}},
        {"one card is shared", AUTO(0) " " AUTO(0) " " AUTO(1), {9000, 8000, 8000}, {2, 2, 4}},
        {"the embedding and the head count", AUTO(0) " " AUTO(1) " " AUTO(2), {2300, 2300, 2300}, {0, 3, 0}},
        {"a replica's weights count", AUTO(0) " " AUTO(1) " cuda:1", {7000, 7000, 7000}, {6, 2, 8}},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        for (uint32_t w = 0; w < 3; w++)
            now.devices[w].free_bytes = cases[i].free_mib[w] * MIB;
        EXPECT(arrange(&now), "%s: %s", cases[i].name, now.error.text);
        for (uint32_t w = 0; w < 3; w++)
            EXPECT(!cases[i].layers[w] || now.layout.workers[w].n_layers == cases[i].layers[w],
                   "%s: worker %u has %u", cases[i].name, w, now.layout.workers[w].n_layers);
    }
    set_scene(&now, AUTO(0) " " AUTO(1));
    now.layers[0].weight_bytes = 70 * GIB;
    assert_true(arrange(&now));
    assert_int_equal(now.layout.workers[0].n_layers, 1);
#define THREE AUTO(0) " " AUTO(1) " " AUTO(2)
    set_scene(&now, THREE " " THREE " " THREE);
    assert_true(!arrange(&now) && strstr(now.error.text, "no layer for worker 8"));
}

static void test_a_cpu_gets_only_what_a_unified_gpu_cannot_reach(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        uint64_t available_gib, reach_gib;
        uint32_t first_layers;
    } cases[] = {
        {"hip,layers=auto cpu,layers=auto", 80, 0, 7}, {"cpu,layers=auto hip,layers=auto", 80, 0, 1},
        {"hip,layers=auto cpu,layers=auto", 6, 0, 7},  {"hip,layers=auto cpu,layers=auto", 8, 3, 3},
        {"cpu,layers=auto cpu,layers=auto", 80, 0, 4}, {"hip,layers=auto hip,layers=auto", 80, 20, 4},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        set_scene(&now, cases[i].flags);
        set_memory(&now, (machine){80, cases[i].available_gib, cases[i].reach_gib});
        EXPECT(arrange(&now), "case %zu: %s", i, now.error.text);
        EXPECT(now.layout.workers[0].n_layers == cases[i].first_layers, "case %zu: %u", i,
               now.layout.workers[0].n_layers);
    }
}

static void test_unlike_devices_that_share_layers_become_portable(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        lks_worker_set by_flags, by_devices;
        const char *refusal; /* of --math tensor */
    } cases[] = {
        {"cuda:0 cuda:1", 0, 0, NULL},
        {"cuda:0,layers=0-3 cpu,layers=4-7", 0, 0, NULL},
        {"cuda:0,layers=0-3 cuda:8,layers=4-7", 0, 0, NULL},
        {"cuda:0 cpu,roles=draft", 0, 0, NULL},
        {"cuda:0 cpu", 3, 3, "worker 0 (cuda:0) and worker 1 (cpu): they are unlike devices"},
        {"cuda:0" P " hip:0" V " cuda:1,roles=draft", 3, 3, "both hold layer 0; use --math portable"},
        {"cuda:0 cuda:1 cuda:8", 0, 7, "(sm_90 and sm_80)"},
        {"cuda:0,layers=auto cuda:8,layers=auto", 0, 3, "layers=auto may give them the same layer"},
        {"cuda:0,layers=0-3 cuda:0,layers=4-7" P " hip:0,layers=4-7" V, 6, 6, "both hold layer 4"},
        {"cuda:0,layers=0-1" P " cuda:0,layers=2-7" P " cuda:1,layers=0-6" V " cpu,layers=7" V, 15, 15,
         "both hold layer 7"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_worker_set portable;
        set_scene(&now, cases[i].flags);
        EXPECT(lks_choose_portable(&now.demand, &portable, NULL) && portable == cases[i].by_devices, "%s: %u",
               cases[i].flags, portable);
        now.options.math = "tensor";
        bool is_served = lks_choose_portable(&now.demand, &portable, &now.error);
        EXPECT(cases[i].refusal ? !is_served && strstr(now.error.text, cases[i].refusal) : is_served,
               "%s: %s", cases[i].flags, now.error.text);
        now.options.math = NULL;
        memset(now.devices, 0, sizeof now.devices);
        EXPECT(lks_choose_portable(&now.demand, &portable, NULL) && portable == cases[i].by_flags, "%s: %u",
               cases[i].flags, portable);
    }
}

static lks_digest identity_of(const char *flags, uint64_t content, uint32_t kernel_version) {
    set_scene(&now, flags);
    assert_true(arrange(&now));
    now.devices[0].kernel_version = kernel_version;
    return lks_arithmetic_identity(&now.demand, &now.layout, (lks_digest){content, 0});
}

static void test_only_what_changes_bits_changes_the_identity(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        uint64_t content;
        uint32_t kernel_version;
        char kind; /* equal kinds have equal bits */
    } cases[] = {
        {"cpu", 1, 1, 'a'},
        {"cpu,layers=3-7 cpu,layers=0-2 --ctx=64 --chunk=1", 1, 1, 'a'},
        {"cuda:0,roles=draft cpu" P " cpu" V, 1, 1, 'a'},
        {"hip:0", 1, 1, 'a'},
        {"hip:0,layers=auto cpu,layers=auto", 1, 1, 'a'},
        {"cpu", 2, 1, 'b'},
        {"cpu", 1, 2, 'c'},
        {"cpu --quant=q8_0", 1, 1, 'd'},
        {"cpu --quant=q4_0", 1, 1, 'e'},
        {"cuda:0", 1, 1, 'f'},
        {"cuda:1,layers=auto cuda:2,layers=auto", 1, 1, 'f'},
        {"cuda:8", 1, 1, 'g'},
        {"cuda:0,layers=0-3 cpu,layers=4-7", 1, 1, 'h'},
        {"cuda:0,layers=0-4 cpu,layers=5-7", 1, 1, 'i'},
        {"cpu,layers=0-3 cuda:0,layers=4-7", 1, 1, 'j'},
    };
    lks_digest names[LKS_COUNT(cases)];
    for (size_t a = 0; a < LKS_COUNT(cases); a++) {
        names[a] = identity_of(cases[a].flags, cases[a].content, cases[a].kernel_version);
        for (size_t b = 0; b < a; b++)
            EXPECT(lks_same_digest(names[a], names[b]) == (cases[a].kind == cases[b].kind), "%zu and %zu", a,
                   b);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_lanes),
        cmocka_unit_test(test_every_first_layer_cuts_a_segment),
        cmocka_unit_test(test_refusals),
        cmocka_unit_test(test_what_workers_report_must_agree),
        cmocka_unit_test(test_random_layouts),
        cmocka_unit_test(test_automatic_splits),
        cmocka_unit_test(test_a_cpu_gets_only_what_a_unified_gpu_cannot_reach),
        cmocka_unit_test(test_unlike_devices_that_share_layers_become_portable),
        cmocka_unit_test(test_only_what_changes_bits_changes_the_identity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
