/* Seeded scenarios over every kind of layout, with pools so small that they are always short. An argument
 * multiplies their number. */
#include "tests/simulation/world.h"

#include <inttypes.h>

#define SCENARIOS 490
#define EVENTS 10000
#define EVENTS_PER_AUDIT 16
#define PATIENCE 400000 /* events in which a request that is left alone must end */
#define P LKS_ROLE_PREFILL
#define V LKS_ROLE_VERIFY

static uint64_t n_scenarios = SCENARIOS;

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

static void draw_layout(world *w, size_t kind) {
    lks_layout *layout = &w->layout;
    uint32_t n_pages = 1 + random_below(&w->seed, MOST_PAGES), least_arena = 1;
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
    for (uint32_t i = 0; i <= w->layout.n_workers; i++) {
        const lks_kv_pool *pool = i ? lks_sched_mirror(w->sched, i - 1) : lks_sched_arena(w->sched);
        lks_kv_counts counts = pool ? lks_kv_pool_counts(pool) : (lks_kv_counts){0};
        EXPECT(counts.available == counts.total, "pages leaked");
        for (uint32_t slot = 0; slot < counts.total; slot++)
            EXPECT(!lks_kv_pool_at(pool, slot)->has_key || !lks_kv_pool_at(pool, slot)->is_private,
                   "a private page outlives its request");
    }
}

static lks_sched_totals simulate(uint64_t seed, tally *sums) {
    static world state;
    world *w = &state;
    *w = (world){.seed = lks_mix64(seed), .tally = sums};
    draw_layout(w, seed % LKS_COUNT(shapes));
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

static void test_seeded_scenarios(void **state) {
    (void)state;
    lks_sched_totals sum = {0};
    tally seen = {0};
    for (uint64_t seed = 1; seed <= n_scenarios; seed++) {
        lks_sched_totals totals = simulate(seed, &seen);
        sum.steps += totals.steps;
        sum.preemptions += totals.preemptions;
        sum.pages_loaded += totals.pages_loaded;
        sum.cached_tokens += totals.cached_tokens;
    }
    const struct {
        const char *name;
        uint64_t count, least;
    } figures[] = {
        {"steps", sum.steps, 1000000},
        {"requests finished", seen.finished, 10000},
        {"preemptions", sum.preemptions, 1000},
        {"drafts accepted", seen.accepted, 10000},
        {"workers lost", seen.deaths, 1000},
        {"requests given up", seen.fatal, 100},
        {"pages found in the cache", sum.cached_tokens / LKS_PAGE_ROWS, 1000},
        {"pages loaded from the arena", sum.pages_loaded, 1000},
        {"pages read from disk", seen.reads, 1000},
        {"reads that failed", seen.damaged, 100},
    };
    for (size_t i = 0; i < LKS_COUNT(figures); i++) {
        print_message("%10" PRIu64 " %s\n", figures[i].count, figures[i].name);
        assert_true(figures[i].count >= figures[i].least);
    }
}

int main(int argc, char **argv) {
    if (argc > 1)
        n_scenarios *= strtoull(argv[1], NULL, 10);
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_seeded_scenarios)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
