/* Which workers stream their experts, and through how much memory. The scene's layers get 64 experts of 64
 * MiB, 4 for each token: 32 GiB beside its 4 GiB. */
#include "tests/layout/scene.h"

#include <string.h>

#define SPLIT "cuda:0,layers=0-1 cuda:0,layers=2-7"

static scene now;

static bool arrange_in(const char *flags, machine gib) {
    set_scene(&now, flags);
    set_memory(&now, gib);
    for (size_t i = 0; i < SCENE_LAYERS; i++) {
        now.layers[i].expert_bytes = 64 * MIB;
        now.layers[i].weight_bytes += now.layers[i].bank_bytes = 4 * GIB;
    }
    for (size_t i = 0; i < LKS_MAX_WORKERS; i++) {
        now.models[i].n_experts = 64;
        now.models[i].n_chosen = 4;
    }
    return arrange(&now);
}

static void test_sizes(void **state) {
    (void)state;
    static const struct {
        const char *name, *flags;
        machine gib;
        uint64_t want[4]; /* MiB: the cache and the host tier of two workers */
    } cases[] = {
        {"a model that fits stays whole", "cuda", {64, 64, 80}, {0}},
        {"and so on the CPU", "cpu", {64, 64, 0}, {0}},
        {"the KV cache keeps a fifth", "cuda", {64, 64, 24}, {16179, 32768}},
        {"the host tier leaves a third", "cuda", {64, 16, 24}, {16179, 10752}},
        {"experts make way for a context", "cuda", {64, 64, 37}, {29440, 32768}},
        {"but not for more than --ctx", "cuda --ctx=1024", {64, 64, 37}, {0}},
        {"--kv-device-size comes first", "cuda --kv-device-size=10G", {64, 64, 24}, {9984, 32768}},
        {"and so does --kv-size", "cuda --kv-size=10G", {64, 16, 24}, {16179, 3925}},
        {"and --ctx, where pages are handed over",
         "cuda:0,roles=prefill cuda:1,roles=verify --ctx=32768",
         {9, 9, 24},
         {16128, 2432, 16128, 2432}},
        {"a CPU goes by what is free", "cpu", {64, 16, 0}, {9625}},
        {"and so does a unified GPU, with no host tier", "hip", {64, 16, 0}, {9625}},
        {"or by what it reaches", "hip", {64, 64, 16}, {9625}},
        {"a busy machine gets the smallest cache", "cpu", {64, 1, 0}, {256}},
        {"the flags decide", "cuda --expert-cache=1G --expert-ram=2G", {64, 64, 80}, {1024, 2048}},
        {"no more than all experts", "cuda --expert-cache=1G --expert-ram=60G", {64, 64, 80}, {1024, 32768}},
        {"a cache for all is none", "cuda --expert-cache=1000G", {64, 64, 80}, {0}},
        {"workers share by their experts", SPLIT, {64, 16, 24}, {3891, 2684, 11673, 8052}},
        {"a worker that idles changes nothing", "cuda cuda,roles=draft", {64, 64, 24}, {16179, 32768}},
        {"on the CPU either", "cpu cpu,roles=draft", {64, 16, 0}, {9625}},
        {"only the worker that is short",
         "cpu,layers=0-0 cuda,layers=1-7",
         {64, 64, 24},
         {0, 0, 16576, 28672}},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        EXPECT(arrange_in(cases[i].flags, cases[i].gib), "%s: %s", cases[i].name, now.error.text);
        for (size_t w = 0; w < 2; w++) {
            uint64_t cache = now.layout.workers[w].expert_cache / MIB,
                     ram = now.layout.workers[w].expert_ram / MIB;
            EXPECT(cache == cases[i].want[2 * w] && ram == cases[i].want[2 * w + 1],
                   "%s: worker %zu has %u and %u MiB", cases[i].name, w, (unsigned)cache, (unsigned)ram);
        }
    }
}

static void test_a_split_by_memory_follows_the_cards(void **state) {
    (void)state;
    assert_true(arrange_in("cuda:0,layers=auto cuda:1,layers=auto", (machine){64, 64, 12}));
    for (size_t w = 0; w < 2; w++)
        assert_true(now.layout.workers[w].n_layers == 4 && now.layout.workers[w].expert_cache > 4 * GIB);
}

static void test_a_cpu_beside_a_card_leaves_room_for_whole_pages(void **state) {
    (void)state;
    EXPECT(arrange_in("cpu,layers=0-1 cuda,layers=2-7 --ctx=32768", (machine){7, 7, 48}), "%s",
           now.error.text);
    assert_true(now.layout.workers[0].expert_cache > GIB && now.layout.context == 32768);
}

static void test_refusals(void **state) {
    (void)state;
    static const struct {
        const char *flags;
        machine gib;
        const char *want;
    } cases[] = {
        {"cpu --expert-cache=255M",
         {64, 64, 0},
         "one token's experts of one layer need 268435456 bytes (256 MiB)"},
        {"cuda --expert-ram=63M",
         {64, 64, 24},
         "--expert-ram 63 MiB is too small: one expert needs 67108864 bytes"},
        {"cuda --expert-cache=20G",
         {64, 64, 24},
         "--expert-cache 20 GiB does not fit: cuda:0 has 19.75 GiB left"},
        {SPLIT " --expert-cache=12G", {64, 64, 24}, "and the size is for each worker"},
        {"cuda --expert-ram=16G",
         {16, 16, 24},
         "--expert-ram 16 GiB does not fit: host memory has 15.75 GiB left"},
        {"cuda", {64, 64, 4}, "m.gguf is too large for cuda:0: it needs 4.258 GiB"},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++)
        EXPECT(!arrange_in(cases[i].flags, cases[i].gib) && strstr(now.error.text, cases[i].want), "%s: %s",
               cases[i].flags, now.error.text);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_sizes),
                                       cmocka_unit_test(test_a_split_by_memory_follows_the_cards),
                                       cmocka_unit_test(test_a_cpu_beside_a_card_leaves_room_for_whole_pages),
                                       cmocka_unit_test(test_refusals)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
