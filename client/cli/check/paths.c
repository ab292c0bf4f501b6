#include "client/cli/check/paths.h"

#include <string.h>

#include "proto/job.h"

#define BLOCK_ROWS (LKS_MAX_DRAFTS + 1)
#define WIDE_BAND 2048
#define AROUND(n) (n) - 1, (n), (n) + 1

/* The devices' own thresholds are added to these lists. */
static const uint32_t widths[] = {
    1, 2, 3, 4, 5, AROUND(16), AROUND(LKS_CHECK_PAGE_ROWS), AROUND(128), AROUND(LKS_CHECK_PART_KEYS), 512,
};
static const uint32_t batch_sizes[] = {2, 3};
static const uint32_t verified_rows[] = {2, 3, 16, 17, BLOCK_ROWS};

static const lks_path named_paths[] = {
    {"whole prompt", {.chunk = LKS_WHOLE}, .subject = LKS_ON_BOTH},
    {"greedy decoding", {.decodes = true, .last_row_only = true}, .subject = LKS_ON_GREEDY},
    {"greedy tokens as a prompt", {0}, .subject = LKS_ON_GREEDY},
    {"sampled decoding with penalties", {.decodes = true, .last_row_only = true}, .subject = LKS_ON_SAMPLED},
    {"sampled tokens as a prompt", {0}, .subject = LKS_ON_SAMPLED},
    {"decoding after a long prefill", {.decodes = true, .last_row_only = true}, .subject = LKS_ON_LONG},
    {"1 thread", {.threads = 1, .decodes = true}, .subject = LKS_ON_SHORT},
    {"2 threads", {.threads = 2, .decodes = true}, .subject = LKS_ON_SHORT},
    {"all threads", {.threads = LKS_WHOLE, .decodes = true}, .subject = LKS_ON_SHORT},
    {"graphs on", {.chunk = 7, .graphs = LKS_GRAPHS_ON, .decodes = true}, .subject = LKS_ON_BOTH},
    {"graphs off", {.chunk = 7, .graphs = LKS_GRAPHS_OFF, .decodes = true}, .subject = LKS_ON_BOTH},
    {"plain code", {.plain = true, .decodes = true}, .subject = LKS_ON_SHORT},
    {"AVX2 in place of AVX-512", {.no_avx512 = true, .decodes = true}, .subject = LKS_ON_SHORT},
    {"reload through the arena", {.chunk = 100, .reload = true, .decodes = true}, .subject = LKS_ON_BOTH},
    {"chunk 37 among 31 other requests", {.chunk = 37, .decodes = true}, LKS_ON_SHORT, .requests = LKS_CROWD},
    {"long decoding among 31 other requests", {.decodes = true}, LKS_ON_LONG, .requests = LKS_CROWD},
};

/* These come last and in this order, because a restart and the layouts replace the daemon. */
static const lks_path staged_paths[] = {
    {"accepting 0 to 15 drafts", .method = LKS_BY_EVERY_LENGTH},
    {"blocks around the edges at 256", .method = LKS_BY_BLOCKS_AT_EDGES},
    {"blocks after a long prefill", .subject = LKS_ON_LONG, .method = LKS_BY_LONG_BLOCKS},
    {"budgets of 1 to 33 tokens, with drafts", .method = LKS_BY_BUDGETS},
    {"a stop token inside a block", .method = LKS_BY_STOPS},
    {"drafts that are always wrong", .method = LKS_BY_WRONG_DRAFTS},
    {"drafts under a JSON schema", .method = LKS_BY_MASKED_DRAFTS},
    {"32 requests with drafts at once", .requests = LKS_CROWD, .method = LKS_BY_DRAFTING_CROWD},
    {"the controller's widths", .method = LKS_BY_CONTROLLER},
    {"the daemon's drafter", .method = LKS_BY_OWN_DRAFTER},
    {"warm, on a page that drafts filled", .method = LKS_BY_HIT_ON_DRAFTS},
    {"cold, with the cache on", .method = LKS_BY_MISS},
    {"warm", .method = LKS_BY_HIT},
    {"warm, continuing a cached reply", .subject = LKS_ON_GREEDY, .method = LKS_BY_HIT_ON_REPLY},
    {"warm, leaving the cache mid-page", .method = LKS_BY_PARTIAL_HIT},
    {"warm, 3 to 129 past a checkpoint", .method = LKS_BY_PARTINGS},
    {"warm, where another left the cache", .method = LKS_BY_FORK},
    {"rejected drafts around 4 and 128", .method = LKS_BY_REJECTIONS},
    {"a prefix shared by 3 requests at once", .method = LKS_BY_SHARING},
    {"from the arena", .method = LKS_BY_ARENA},
    {"after preemption", .method = LKS_BY_PREEMPTION},
    {"after its worker is killed", .method = LKS_BY_KILLING},
    {"from disk", .method = LKS_BY_DISK},
    {"the context's end inside a block", .method = LKS_BY_CONTEXT_END},
    {"from disk after a restart", .method = LKS_BY_RESTART},
    {"layer split", .method = LKS_BY_SPLIT},
    {"layers=auto", .method = LKS_BY_AUTO_SPLIT},
    {"separate prefill and verify workers", .method = LKS_BY_ROLES},
    {"replicas", .method = LKS_BY_REPLICAS},
    {"the drafter on its own worker", .method = LKS_BY_DRAFT_WORKER},
    {"the model as its own drafter", .method = LKS_BY_SELF_DRAFTING},
    {"half the experts cached, cold", {.cold_experts = true}, .method = LKS_BY_HALF_CACHE},
    {"half the experts cached, warm", .method = LKS_BY_HALF_CACHE},
    {"experts read in a random order", {.shuffle_reads = true}, .method = LKS_BY_HALF_CACHE},
    {"the smallest expert cache, cold", {.cold_experts = true}, .method = LKS_BY_SMALLEST_CACHE},
    {"the smallest expert cache, warm", {.shuffle_reads = true}, .method = LKS_BY_SMALLEST_CACHE},
};

typedef struct {
    uint32_t items[LKS_COUNT(widths) + 2 * LKS_MAX_FACT_THRESHOLDS + 2];
    size_t count;
} number_set;

_Static_assert(3 * sizeof(number_set) / sizeof(uint32_t) + LKS_COUNT(named_paths) + LKS_COUNT(staged_paths) <=
                   LKS_MAX_PATHS,
               "every path fits the list");

/* Keeps the set sorted. */
static void add_number(number_set *set, uint32_t number) {
    size_t at = 0;
    while (at < set->count && set->items[at] < number)
        at++;
    if (number == 0 || (at < set->count && set->items[at] == number))
        return;
    memmove(&set->items[at + 1], &set->items[at], (set->count++ - at) * sizeof number);
    set->items[at] = number;
}

static number_set with_thresholds(const uint32_t *numbers, size_t count, const lks_facts *facts) {
    number_set set = {0};
    for (size_t i = 0; i < count; i++)
        add_number(&set, numbers[i]);
    for (size_t i = 0; i < facts->n_thresholds; i++) {
        add_number(&set, facts->thresholds[i]);
        add_number(&set, facts->thresholds[i] + 1);
    }
    return set;
}

/* A CPU's time goes by rows, so it gets the long sequence only for a chunk that a short one cannot fill. A
 * GPU's goes by steps, so it gets it unless the chunk is narrow. */
static bool needs_long_one(const lks_way *way, const lks_facts *facts) {
    return way->chunk > LKS_CHECK_PART_KEYS + 1 || (facts->has_gpu && (way->chunk == 0 || way->chunk >= 15));
}

/* More rows than a block holds come from several requests. */
static void add_verifying(lks_paths *paths, const lks_facts *facts) {
    number_set set = with_thresholds(verified_rows, LKS_COUNT(verified_rows), facts);
    for (size_t i = set.items[0] == 1; i < set.count && set.items[i] <= LKS_CROWD * BLOCK_ROWS; i++) {
        uint32_t rows = set.items[i];
        lks_path *path = &paths->items[paths->count++];
        *path = (lks_path){.requests = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS,
                           .method = LKS_BY_VERIFIED_ROWS,
                           .verified_rows = rows};
        snprintf(path->name, sizeof path->name, "verifying %u rows", rows);
    }
}

/* Of some paths, another takes the place. */
static bool is_listed(lks_method method, const lks_facts *facts, bool is_private) {
    if (method >= LKS_BY_REJECTIONS && method <= LKS_BY_FORK)
        return facts->checkpoint_rows > 0;
    if (method >= LKS_BY_HALF_CACHE)
        return facts->expert_bytes > 0;
    if (method == LKS_BY_PARTIAL_HIT)
        return facts->checkpoint_rows == 0;
    return method != (is_private ? LKS_BY_DISK : LKS_BY_RESTART) &&
           method != (facts->drafter_has_weights ? LKS_BY_SELF_DRAFTING : LKS_BY_DRAFT_WORKER);
}

void lks_paths_list(lks_paths *paths, const lks_facts *facts, uint32_t extra_width, bool is_private) {
    paths->count = 0;
    number_set set = with_thresholds(widths, LKS_COUNT(widths), facts);
    add_number(&set, extra_width);
    add_number(&set, facts->checkpoint_rows ? WIDE_BAND : 0);
    for (size_t i = 0; i < set.count; i++) {
        lks_path *path = &paths->items[paths->count++];
        *path = (lks_path){.way.chunk = set.items[i], .subject = LKS_ON_SHORT};
        snprintf(path->name, sizeof path->name, "chunk %u", set.items[i]);
    }
    for (size_t i = 0; i < LKS_COUNT(named_paths); i++)
        paths->items[paths->count++] = named_paths[i];
    set = with_thresholds(batch_sizes, LKS_COUNT(batch_sizes), facts);
    for (size_t i = set.items[0] == 1; i < set.count; i++) {
        lks_path *path = &paths->items[paths->count++];
        *path = (lks_path){.subject = LKS_ON_NEIGHBOURS, .requests = set.items[i]};
        /* Several workers divide the requests among their steps. */
        snprintf(path->name, sizeof path->name,
                 facts->n_computing > 1 ? "decoding %u requests at once" : "decoding in a batch of %u",
                 set.items[i]);
    }
    add_verifying(paths, facts);
    for (size_t i = 0; i < LKS_COUNT(staged_paths); i++)
        if (is_listed(staged_paths[i].method, facts, is_private))
            paths->items[paths->count++] = staged_paths[i];
    for (size_t i = 0; i < paths->count; i++)
        if (paths->items[i].subject == LKS_ON_SHORT && needs_long_one(&paths->items[i].way, facts))
            paths->items[i].subject = LKS_ON_BOTH;
}

#define because(...) (snprintf(why->text, sizeof why->text, __VA_ARGS__), false)

bool lks_path_applies(const lks_path *path, const lks_facts *facts, uint32_t n_rows, lks_label *why) {
    const lks_way *way = &path->way;
    uint32_t width = way->chunk == LKS_WHOLE ? n_rows : way->chunk;
    if (way->threads && !facts->threads)
        return because("the device has no threads to choose");
    if (way->threads != LKS_WHOLE && way->threads > facts->threads)
        return because("the worker has %u", facts->threads);
    if (way->graphs && !facts->has_graphs)
        return because("the device has no graphs");
    if (way->graphs == LKS_GRAPHS_ON && !facts->graphs)
        return because("the daemon has --graphs off");
    if (way->plain && !facts->has_plain)
        return because("the device has only one kind of code");
    if (way->no_avx512 && !facts->has_avx512)
        return because("the device has no AVX-512 VNNI");
    if ((way->reload || path->method == LKS_BY_ARENA) && !facts->own_memory)
        return because("the device computes in the arena");
    if (path->method == LKS_BY_DISK && !facts->has_disk)
        return because("the daemon has no --kv-dir");
    if (path->method == LKS_BY_OWN_DRAFTER && !facts->has_drafter)
        return because("the daemon has --draft off");
    if (!way->decodes && width > n_rows)
        return because("the sequence has %u tokens", n_rows);
    if (!way->decodes && width > facts->chunk)
        return because("the daemon's --chunk is %u", facts->chunk);
    if (path->requests > facts->parallel)
        return because("the daemon's --parallel is %u", facts->parallel);
    return true;
}
