/* Seeded scenarios over every kind of layout, with pools so small that they are always short. An argument
 * multiplies their number. */
#include "tests/simulation/world.h"

#include <inttypes.h>

#define SCENARIOS 490
#define SCENARIOS_WITH_RINGS 210
#define PAGES_WITHOUT_RINGS 6
#define EVENTS 10000
#define EVENTS_PER_AUDIT 16
#define PATIENCE 400000 /* events in which a request that is left alone must end */
#define P LKS_ROLE_PREFILL
#define V LKS_ROLE_VERIFY

static uint64_t multiplier = 1;

static const struct {
    uint32_t ranges[WORKERS][2]; /* first layer, layers */
    struct {
        unsigned roles;
        lks_worker_set workers;
    } lanes[3];
} shapes[] = {
    {{{0, 4}}, {{P | V, 1}}},                                         /* one worker */
    {{{0, 1}, {1, 2}, {3, 1}}, {{P | V, 7}}},                         /* a split */
    {{{0, 4}, {0, 4}}, {{P | V, 1}, {P | V, 2}}},                     /* replicas */
    {{{0, 4}, {0, 4}}, {{P, 1}, {V, 2}}},                             /* prefill and verify */
    {{{0, 1}, {1, 3}, {0, 2}, {2, 2}}, {{P | V, 3}, {P | V, 12}}},    /* replicas with other cuts */
    {{{0, 2}, {2, 2}, {2, 2}}, {{P, 3}, {V, 5}}},                     /* a worker in two lanes */
    {{{0, 3}, {3, 1}, {0, 4}, {0, 4}}, {{P, 3}, {V, 4}, {P | V, 8}}}, /* some of each */
};

static uint32_t draw_slots(world *w, uint32_t least) {
    return least + random_below(&w->seed, one_in(w, 2) ? 4 : MOST_SLOTS + 1 - least);
}

static void add_lane(lks_layout *layout, unsigned roles, lks_worker_set workers, uint32_t chunk) {
    lks_lane *lane = &layout->lanes[layout->n_lanes++];
    *lane = (lks_lane){.roles = roles, .workers = workers, .chunk = chunk};
    lane->handoff_offset = (uint64_t)layout->n_lanes * MOST_STEPS;
    lane->handoff_bytes = 1;
    for (uint32_t i = 0; i < WORKERS; i++)
        if (workers >> i & 1)
            lane->stages[lane->n_stages++] = i;
}

/* On each lane's last range, or on a worker of its own. Returns whether that computes in the arena. */
static bool add_drafter(world *w, uint32_t n_pages) {
    lks_layout *layout = &w->layout;
    bool is_apart = one_in(w, 2), is_on_cpu = is_apart && one_in(w, 2);
    layout->has_drafter = true;
    layout->drafter_reads_features = one_in(w, 2);
    layout->all_segments |= 1u << DRAFTER;
    if (is_apart)
        layout->workers[layout->n_workers++] = (lks_layout_worker){
            .first_layer = DRAFTER, .device_slots = is_on_cpu ? 0 : draw_slots(w, n_pages)};
    for (lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++) {
        if (is_apart) {
            lane->stages[lane->n_stages++] = layout->n_workers - 1;
            lane->workers |= 1u << (layout->n_workers - 1);
        }
        layout->workers[lane->stages[lane->n_stages - 1]].has_drafter = true;
        layout->workers[lane->stages[lane->n_stages - 1]].segments |= 1u << DRAFTER;
    }
    return is_on_cpu;
}

static uint32_t draw_checkpoints(world *w) {
    return 1 + random_below(&w->seed, one_in(w, 2) ? 3 : MOST_SLOTS);
}

static void add_rings(world *w) {
    lks_layout *layout = &w->layout;
    layout->checkpoint_bytes = 1;
    layout->checkpoint_interval = (2 + random_below(&w->seed, 3)) * LKS_CHECKPOINT_ROWS;
    layout->arena_checkpoints = draw_checkpoints(w);
    layout->retained_checkpoints = 1 + random_below(&w->seed, 2 * layout->arena_checkpoints);
    for (uint32_t i = 0; i < layout->n_workers; i++)
        layout->workers[i].device_checkpoints = layout->workers[i].device_slots ? draw_checkpoints(w) : 0;
}

static void draw_layout(world *w, size_t kind, bool has_rings) {
    lks_layout *layout = &w->layout;
    uint32_t n_pages =
        has_rings ? MOST_PAGES - random_below(&w->seed, 5) : 1 + random_below(&w->seed, PAGES_WITHOUT_RINGS);
    uint32_t least_arena = 1;
    uint32_t chunk = one_in(w, 10) ? 1 + random_below(&w->seed, 4) : 1 + random_below(&w->seed, 200);
    layout->context = n_pages * LKS_PAGE_ROWS;
    layout->parallel = 1 + random_below(&w->seed, CLIENTS);
    layout->all_segments = (1u << DRAFTER) - 1;
    for (; layout->n_workers < WORKERS && shapes[kind].ranges[layout->n_workers][1]; layout->n_workers++) {
        const uint32_t *range = shapes[kind].ranges[layout->n_workers];
        bool is_gpu = !one_in(w, 3);
        layout->workers[layout->n_workers] =
            (lks_layout_worker){.first_layer = range[0],
                                .n_layers = range[1],
                                .segments = ((1u << range[1]) - 1) << range[0],
                                .device_slots = is_gpu ? draw_slots(w, n_pages) : 0};
        least_arena = is_gpu ? least_arena : n_pages;
    }
    for (size_t l = 0; l < LKS_COUNT(shapes[kind].lanes) && shapes[kind].lanes[l].roles; l++)
        add_lane(layout, shapes[kind].lanes[l].roles, shapes[kind].lanes[l].workers, chunk);
    if (one_in(w, 2) && add_drafter(w, n_pages))
        least_arena = n_pages;
    layout->arena_slots = draw_slots(w, least_arena);
    layout->retained_slots = 1 + random_below(&w->seed, 2 * layout->arena_slots);
    if (has_rings)
        add_rings(w);
}

/* One client is left alone while the others keep arriving, or stay paused for good. It must finish. */
static void expect_no_starvation(world *w) {
    client *watched = &w->clients[0];
    bool do_others_stall = one_in(w, 2);
    if (!watched->seq)
        arrive(w, watched);
    watched->seq->is_paused = false;
    for (uint32_t event = 0; watched->seq; event++) {
        EXPECT(event < PATIENCE, "request %u starves", watched->request);
        client *other = &w->clients[1 + random_below(&w->seed, CLIENTS - 1)];
        if (!do_others_stall || !other->seq)
            let_client_act(w, other);
        let_devices_act(w);
    }
}

static bool is_idle(world *w) {
    dispatch(w);
    size_t n_seqs;
    lks_sched_seqs(w->sched, &n_seqs);
    lks_sched_totals totals = lks_sched_get_totals(w->sched);
    for (uint32_t i = 0; i < w->layout.n_workers; i++)
        n_seqs += w->workers[i].n_steps;
    return n_seqs + totals.pages_copying + totals.pages_saving + w->n_tasks == 0;
}

static void expect_unused(const lks_kv_pool *pool) {
    lks_kv_counts counts = pool ? lks_kv_pool_counts(pool) : (lks_kv_counts){0};
    EXPECT(counts.available == counts.total, "slots leaked");
    for (uint32_t slot = 0; slot < counts.total; slot++) {
        const lks_slot *entry = lks_kv_pool_at(pool, slot);
        EXPECT(!entry->has_key || !entry->is_private, "a private page outlives its request");
        EXPECT(!entry->has_key || !entry->is_interim, "an interim checkpoint outlives its request");
    }
}

static void expect_all_pages_back(world *w) {
    for (client *c = w->clients; c < w->clients + CLIENTS; c++)
        if (c->seq)
            c->seq->is_paused = false;
    uint32_t event = 0;
    for (; !is_idle(w); event++) {
        EXPECT(event < PATIENCE, "the line does not drain");
        let_devices_act(w);
    }
    while (lks_sched_flush_mirrors(w->sched)) {
        audit(w);
        do {
            EXPECT(++event < PATIENCE, "the flush does not end");
            let_devices_act(w);
        } while (!is_idle(w));
    }
    audit(w);
    for (lks_slot_class class = 0; class < LKS_SLOT_CLASSES; class ++) {
        expect_unused(lks_sched_arena(w->sched, class));
        for (uint32_t i = 0; i < w->layout.n_workers; i++)
            expect_unused(lks_sched_mirror(w->sched, class, i));
    }
}

static lks_sched_totals simulate(uint64_t seed, bool has_rings, tally *sums) {
    static world state;
    world *w = &state;
    *w = (world){.seed = lks_mix64(seed), .tally = sums};
    draw_layout(w, seed % LKS_COUNT(shapes), has_rings);
    assert_true(
        lks_sched_open(&w->sched, &w->layout, (lks_disk_index){w, one_in(w, 2) ? disk_has : NULL}, NULL));
    uint32_t calm = one_in(w, 4) ? 100 : 2000;
    for (uint32_t event = 0; event < EVENTS; event++) {
        let_client_act(w, &w->clients[random_below(&w->seed, CLIENTS)]);
        let_devices_act(w);
        uint32_t victim = random_below(&w->seed, w->layout.n_workers);
        if (one_in(w, calm) && !w->workers[victim].is_down)
            kill_worker(w, victim, true);
        if (event % EVENTS_PER_AUDIT == 0)
            audit(w);
    }
    expect_no_starvation(w);
    expect_all_pages_back(w);
    lks_sched_totals totals = lks_sched_get_totals(w->sched);
    lks_sched_close(w->sched);
    return totals;
}

static lks_sched_totals simulate_all(uint64_t n_scenarios, bool has_rings, tally *seen) {
    lks_sched_totals sum = {0};
    for (uint64_t seed = 1; seed <= n_scenarios * multiplier; seed++) {
        lks_sched_totals totals = simulate(seed, has_rings, seen);
        sum.steps += totals.steps;
        sum.preemptions += totals.preemptions;
        sum.pages_loaded += totals.pages_loaded;
        sum.cached_tokens += totals.cached_tokens;
        sum.checkpoints_saved += totals.checkpoints_saved;
        sum.checkpoints_restored += totals.checkpoints_restored;
        sum.checkpoints_skipped += totals.checkpoints_skipped;
    }
    return sum;
}

typedef struct {
    const char *name;
    uint64_t count, least;
} figure;

static void expect_figures(const figure *figures, size_t count) {
    for (size_t i = 0; i < count; i++) {
        print_message("%10" PRIu64 " %s\n", figures[i].count, figures[i].name);
        assert_true(figures[i].count >= figures[i].least);
    }
}

static void test_seeded_scenarios(void **state) {
    (void)state;
    tally seen = {0};
    lks_sched_totals sum = simulate_all(SCENARIOS, false, &seen);
    const figure figures[] = {
        {"steps", sum.steps, 1000000},
        {"requests finished", seen.finished, 10000},
        {"preemptions", sum.preemptions, 1000},
        {"drafts accepted", seen.accepted, 10000},
        {"jobs queued before their drafts came", seen.drafts_fed_back, 1000},
        {"workers lost", seen.deaths, 1000},
        {"requests given up", seen.fatal, 100},
        {"pages found in the cache", sum.cached_tokens / LKS_PAGE_ROWS, 1000},
        {"pages loaded from the arena", sum.pages_loaded, 1000},
        {"pages read from disk", seen.reads, 1000},
        {"reads that failed", seen.damaged, 100},
    };
    expect_figures(figures, LKS_COUNT(figures));
}

static void test_seeded_scenarios_with_rings(void **state) {
    (void)state;
    tally seen = {0};
    lks_sched_totals sum = simulate_all(SCENARIOS_WITH_RINGS, true, &seen);
    const figure figures[] = {
        {"requests finished", seen.finished, 2000},
        {"preemptions", sum.preemptions, 1000},
        {"workers lost", seen.deaths, 1000},
        {"checkpoints saved", sum.checkpoints_saved, 5000},
        {"checkpoints restored", sum.checkpoints_restored, 2000},
        {"checkpoints without a slot", sum.checkpoints_skipped, 500},
        {"checkpoints after rejected drafts", seen.saves_rejected, 50},
        {"checkpoints read from disk", seen.checkpoints_read, 50},
    };
    expect_figures(figures, LKS_COUNT(figures));
}

int main(int argc, char **argv) {
    if (argc > 1)
        multiplier = strtoull(argv[1], NULL, 10);
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_seeded_scenarios),
                                       cmocka_unit_test(test_seeded_scenarios_with_rings)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
