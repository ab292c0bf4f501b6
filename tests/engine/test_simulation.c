/* The real scheduler and pool against a simulated worker, with arrivals, cancels, pauses and deaths in a
 * seeded order. Each slot records whose rows it holds, so a page that is reused early, lost or mixed up
 * fails the next job that reads it. */
#include "tests/engine/check.h"

#include <string.h>

#include "daemon/sched/scheduler.h"

#define CLIENTS 12
#define MAX_SLOTS 40
#define SCENARIOS 150
#define EVENTS 12000
#define PATIENCE 200000 /* events in which a request that is left alone must end */

typedef struct {
    uint32_t request, page, n_rows;
} slot;

typedef struct {
    lks_seq seq;
    uint32_t request; /* 0: not running */
    uint32_t stop_at; /* it meets a stop token when it knows this many */
} client;

/* A step as it was sent: the worker knows nothing of later cancels. */
typedef struct {
    lks_sched_job jobs[CLIENTS];
    uint32_t requests[CLIENTS], n_jobs;
    uint32_t slots[MAX_SLOTS];
    uint32_t namers[MAX_SLOTS]; /* by slot: the request whose job names it, or 0 */
    lks_page_copy loads[MAX_SLOTS];
    uint32_t n_loads;
} message;

typedef struct {
    uint64_t seed;
    uint32_t chunk, parallel, n_pages, n_requests;
    bool is_mirrored, are_stores_stuck;
    lks_kv_pool *pool;
    lks_sched *sched;
    client clients[CLIENTS];
    slot arena[MAX_SLOTS], device[MAX_SLOTS];
    message steps[LKS_STEPS_IN_FLIGHT], last_run;
    uint32_t n_steps, n_run; /* sent and not ended; of those, run by the worker */
    lks_page_copy stores[LKS_STORES_IN_FLIGHT];
    slot store_sources[LKS_STORES_IN_FLIGHT];
    uint32_t n_stores;
} world;

static bool one_in(world *w, uint32_t n) {
    return random_below(&w->seed, n) == 0;
}

static void arrive(world *w, client *c) {
    uint32_t context = (w->n_pages < 6 ? w->n_pages : 6) * LKS_PAGE_ROWS;
    uint32_t n_prompt = 1 + random_below(&w->seed, one_in(w, 2) ? 40 : context - 1);
    uint32_t end = n_prompt + random_below(&w->seed, context - n_prompt);
    *c = (client){
        .seq = {.owner = c, .n_prompt = n_prompt, .n_known = n_prompt, .end = end},
        .request = ++w->n_requests,
        .stop_at = one_in(w, 2) ? end + 1 : n_prompt + 1 + random_below(&w->seed, end + 1 - n_prompt),
    };
    c->seq.chunk = one_in(w, 4) ? 1 + random_below(&w->seed, 70) : 0;
    c->seq.path.threads = one_in(w, 5) ? random_below(&w->seed, 3) : 0;
    c->seq.reload = !w->are_stores_stuck && one_in(w, 3);
    assert_true(lks_sched_add(w->sched, &c->seq, NULL));
}

static void leave(world *w, client *c) {
    lks_sched_remove(w->sched, &c->seq);
    c->request = 0;
}

/* One worker runs steps in order and would not notice early reuse, so the rule is checked as it is stated. */
static void name_slots(const world *w, message *sent) {
    memset(sent->namers, 0, sizeof sent->namers);
    for (uint32_t j = 0, at = 0; j < sent->n_jobs; j++) {
        for (uint32_t left = lks_pages_for(sent->jobs[j].position + sent->jobs[j].n_rows); left > 0; left--) {
            uint32_t index = sent->slots[at++], earlier = w->steps[0].namers[index];
            EXPECT(!earlier || earlier == sent->requests[j], "slot %u is reused under a job", index);
            sent->namers[index] = sent->requests[j];
        }
    }
}

static void send_step(world *w, const lks_sched_step *step) {
    EXPECT(w->n_steps < LKS_STEPS_IN_FLIGHT && step->n_jobs <= w->parallel, "too many steps or jobs");
    message *sent = &w->steps[w->n_steps++];
    uint32_t n_rows = 0;
    sent->n_jobs = step->n_jobs;
    sent->n_loads = step->n_loads;
    memcpy(sent->loads, step->loads, step->n_loads * sizeof *step->loads);
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        const lks_sched_job *job = &step->jobs[j];
        const lks_seq *seq = job->seq;
        EXPECT(!seq->is_paused && seq->path.threads == step->path.threads, "it should not be in this step");
        EXPECT(job->n_rows > 0 && (!seq->chunk || job->n_rows <= seq->chunk), "%u rows", job->n_rows);
        EXPECT(job->position + job->n_rows <= seq->end, "rows past the end");
        EXPECT(job->feedback == LKS_NO_FEEDBACK ? job->position + job->n_rows <= seq->n_known
                                                : job->position == seq->n_known && job->n_rows == 1,
               "a row without a token");
        sent->jobs[j] = *job;
        sent->requests[j] = ((client *)seq->owner)->request;
        n_rows += job->n_rows;
    }
    EXPECT(n_rows <= (w->chunk > w->parallel ? w->chunk : w->parallel), "%u rows in a step", n_rows);
    for (uint32_t i = 0; i < step->n_pages; i++)
        sent->slots[i] = lks_kv_pool_slot(w->pool, step->pages[i]);
    name_slots(w, sent);
}

static void dispatch(world *w) {
    lks_page_copy copy;
    while (lks_sched_begin_store(w->sched, &copy)) {
        EXPECT(w->device[copy.device_slot].n_rows == LKS_PAGE_ROWS, "a page is stored before it is full");
        w->store_sources[w->n_stores] = w->device[copy.device_slot];
        w->stores[w->n_stores++] = copy;
    }
    const lks_sched_step *step;
    while ((step = lks_sched_begin_step(w->sched)))
        send_step(w, step);
}

static void run_job(world *w, const lks_sched_job *job, uint32_t request, const uint32_t *slots) {
    uint32_t end = job->position + job->n_rows;
    if (job->feedback != LKS_NO_FEEDBACK) {
        const lks_sched_job *source = &w->last_run.jobs[job->feedback];
        EXPECT(job->feedback < w->last_run.n_jobs && w->last_run.requests[job->feedback] == request &&
                   source->position + source->n_rows == job->position,
               "feedback from the wrong job");
    }
    for (uint32_t page = 0, first = 0; first < end; page++, first += LKS_PAGE_ROWS) {
        slot *at = &(w->is_mirrored ? w->device : w->arena)[slots[page]];
        uint32_t before = job->position < first + LKS_PAGE_ROWS ? job->position - first : LKS_PAGE_ROWS;
        EXPECT(job->position <= first || (at->request == request && at->page == page && at->n_rows == before),
               "request %u, page %u: the slot holds %u rows of request %u, page %u", request, page,
               at->n_rows, at->request, at->page);
        *at = (slot){request, page, end - first < LKS_PAGE_ROWS ? end - first : LKS_PAGE_ROWS};
    }
}

static void run_step(world *w) {
    const message *step = &w->steps[w->n_run++];
    for (uint32_t i = 0; i < step->n_loads; i++)
        w->device[step->loads[i].device_slot] = w->arena[step->loads[i].arena_slot];
    for (uint32_t j = 0, at = 0; j < step->n_jobs; j++) {
        run_job(w, &step->jobs[j], step->requests[j], step->slots + at);
        at += lks_pages_for(step->jobs[j].position + step->jobs[j].n_rows);
    }
    w->last_run = *step;
}

static void end_step(world *w) {
    const lks_sched_step *step = lks_sched_step_at(w->sched, 0);
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        lks_seq *seq = step->jobs[j].seq;
        if (seq && step->jobs[j].position + step->jobs[j].n_rows == seq->n_known &&
            ++seq->n_known == ((client *)seq->owner)->stop_at)
            leave(w, seq->owner);
    }
    lks_sched_end_step(w->sched);
    w->steps[0] = w->steps[1];
    w->n_steps--;
    w->n_run--;
}

static void end_store(world *w) {
    const slot *source = &w->device[w->stores[0].device_slot];
    EXPECT(memcmp(source, &w->store_sources[0], sizeof *source) == 0, "a page changed under its copy");
    w->arena[w->stores[0].arena_slot] = *source;
    w->n_stores--;
    memmove(w->stores, w->stores + 1, w->n_stores * sizeof *w->stores);
    memmove(w->store_sources, w->store_sources + 1, w->n_stores * sizeof *w->store_sources);
    assert_true(lks_sched_end_store(w->sched));
}

static void kill_worker(world *w) {
    memset(w->device, 0, sizeof w->device);
    w->n_steps = w->n_run = w->n_stores = w->last_run.n_jobs = 0;
    lks_sched_reset(w->sched);
}

static void check_pages(const world *w) {
    lks_kv_counts counts = lks_kv_pool_counts(w->pool);
    uint32_t held = 0;
    for (size_t i = 0; i < CLIENTS; i++)
        held += w->clients[i].seq.n_pages;
    EXPECT(held + counts.draining + counts.free == w->n_pages, "%u held, %u draining, %u free of %u", held,
           counts.draining, counts.free, w->n_pages);
    EXPECT(w->n_steps > 0 || w->n_stores > 0 || counts.draining == 0, "pages drain with nothing under way");
}

static void let_worker_act(world *w) {
    if (w->n_run < w->n_steps && one_in(w, 2))
        run_step(w);
    if (w->n_run > 0 && one_in(w, 2))
        end_step(w);
    if (w->n_stores > 0 && !w->are_stores_stuck && one_in(w, 6))
        end_store(w);
    if (!one_in(w, 4))
        dispatch(w);
    check_pages(w);
}

static void let_client_act(world *w, client *c) {
    if (!c->request && one_in(w, 3))
        arrive(w, c);
    else if (c->request && one_in(w, 150))
        leave(w, c);
    else if (c->request && one_in(w, c->seq.is_paused ? 5 : 40))
        c->seq.is_paused = !c->seq.is_paused;
}

/* One client is left alone while the others keep arriving, or stay paused for good. It must finish. */
static void expect_no_starvation(world *w) {
    client *watched = &w->clients[0];
    bool do_others_stall = one_in(w, 2);
    if (!watched->request)
        arrive(w, watched);
    watched->seq.is_paused = false;
    for (uint32_t event = 0; watched->request; event++) {
        EXPECT(event < PATIENCE, "request %u starves", watched->request);
        client *other = &w->clients[1 + random_below(&w->seed, CLIENTS - 1)];
        if (!do_others_stall || !other->request)
            let_client_act(w, other);
        let_worker_act(w);
    }
}

static void expect_all_pages_back(world *w) {
    w->are_stores_stuck = false;
    for (uint32_t event = 0, n_running = 1; n_running + w->n_steps + w->n_stores > 0; event++) {
        EXPECT(event < PATIENCE, "the queue does not drain");
        let_worker_act(w);
        n_running = 0;
        for (size_t i = 0; i < CLIENTS; i++) {
            w->clients[i].seq.is_paused = false;
            n_running += w->clients[i].request != 0;
        }
    }
    lks_kv_counts counts = lks_kv_pool_counts(w->pool);
    EXPECT(counts.free == w->n_pages && counts.arena_used == 0 && counts.device_used == 0, "pages leaked");
}

static lks_sched_totals simulate(uint64_t seed) {
    world state = {.seed = lks_mix64(seed)}, *w = &state;
    w->chunk = one_in(w, 5) ? 1 : 1 + random_below(&w->seed, 200);
    w->parallel = 1 + random_below(&w->seed, CLIENTS);
    w->n_pages = 1 + random_below(&w->seed, MAX_SLOTS);
    w->is_mirrored = one_in(w, 2);
    /* Stores that never end may keep only their own few pages from the steps. */
    w->are_stores_stuck =
        w->is_mirrored && w->n_pages >= 6 + LKS_STORES_IN_FLIGHT + 2 * CLIENTS && one_in(w, 2);
    assert_true(lks_kv_pool_open(&w->pool,
                                 w->is_mirrored ? 1 + random_below(&w->seed, MAX_SLOTS) : w->n_pages,
                                 w->is_mirrored ? w->n_pages : 0, NULL));
    assert_true(lks_sched_open(&w->sched, w->pool, w->chunk, w->parallel, NULL));
    for (uint32_t event = 0; event < EVENTS; event++) {
        let_client_act(w, &w->clients[random_below(&w->seed, CLIENTS)]);
        let_worker_act(w);
        if (one_in(w, 3000))
            kill_worker(w);
    }
    expect_no_starvation(w);
    expect_all_pages_back(w);
    lks_sched_totals totals = lks_sched_get_totals(w->sched);
    lks_sched_close(w->sched);
    lks_kv_pool_close(w->pool);
    return totals;
}

static void test_seeded_scenarios(void **state) {
    (void)state;
    lks_sched_totals sum = {0};
    for (uint64_t seed = 1; seed <= SCENARIOS; seed++) {
        lks_sched_totals totals = simulate(seed);
        sum.steps += totals.steps;
        sum.preemptions += totals.preemptions;
        sum.pages_reloaded += totals.pages_reloaded;
    }
    print_message("%zu steps, %zu preemptions, %zu pages reloaded\n", (size_t)sum.steps,
                  (size_t)sum.preemptions, (size_t)sum.pages_reloaded);
    assert_true(sum.steps > 500000 && sum.preemptions > 1000 && sum.pages_reloaded > 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_seeded_scenarios)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
