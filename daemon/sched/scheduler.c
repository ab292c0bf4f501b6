#include "daemon/sched/scheduler.h"

#include <stdlib.h>
#include <string.h>

struct lks_sched {
    lks_kv_pool *pool;
    uint32_t chunk, parallel;
    lks_seq **seqs;
    uint32_t *rows; /* the plan, one entry a sequence */
    size_t n_seqs, capacity;
    lks_sched_step steps[LKS_STEPS_IN_FLIGHT]; /* by id, modulo their number */
    uint32_t n_steps;
    uint32_t stores[LKS_STORES_IN_FLIGHT], n_stores; /* pages, oldest first */
    lks_sched_totals totals;
};

bool lks_sched_open(lks_sched **out, lks_kv_pool *pool, uint32_t chunk, uint32_t parallel, lks_error *err) {
    uint32_t n_pages = lks_kv_pool_counts(pool).free;
    lks_sched *sched = *out = calloc(1, sizeof *sched);
    bool ok = sched != NULL;
    if (ok)
        *sched = (lks_sched){.pool = pool, .chunk = chunk, .parallel = parallel};
    for (size_t i = 0; ok && i < LKS_STEPS_IN_FLIGHT; i++) {
        lks_sched_step *step = &sched->steps[i];
        step->jobs = calloc(parallel, sizeof *step->jobs);
        step->pages = calloc(n_pages, sizeof *step->pages);
        step->loads = calloc(n_pages, sizeof *step->loads);
        ok = step->jobs && step->pages && step->loads;
    }
    if (ok)
        return true;
    lks_sched_close(sched);
    *out = NULL;
    return lks_fail(err, LKS_ENOMEM, "no host memory to schedule %u pages", n_pages);
}

void lks_sched_close(lks_sched *sched) {
    if (!sched)
        return;
    for (size_t i = 0; i < LKS_STEPS_IN_FLIGHT; i++) {
        free(sched->steps[i].jobs);
        free(sched->steps[i].pages);
        free(sched->steps[i].loads);
    }
    free(sched->seqs);
    free(sched->rows);
    free(sched);
}

lks_sched_totals lks_sched_get_totals(const lks_sched *sched) {
    return sched->totals;
}

/* ---- Sequences ---- */

static bool make_room(lks_sched *sched) {
    if (sched->n_seqs < sched->capacity)
        return true;
    size_t capacity = sched->capacity * 2 + sched->parallel;
    lks_seq **seqs = reallocarray(sched->seqs, capacity, sizeof(lks_seq *));
    sched->seqs = seqs ? seqs : sched->seqs;
    uint32_t *rows = reallocarray(sched->rows, capacity, sizeof *rows);
    sched->rows = rows ? rows : sched->rows;
    if (seqs && rows)
        sched->capacity = capacity;
    return seqs && rows;
}

bool lks_sched_add(lks_sched *sched, lks_seq *seq, lks_error *err) {
    if (!make_room(sched) || !(seq->pages = calloc(lks_pages_for(seq->end), sizeof *seq->pages)))
        return lks_fail(err, LKS_ENOMEM, "no host memory for another request");
    sched->seqs[sched->n_seqs++] = seq;
    return true;
}

const lks_sched_step *lks_sched_step_at(const lks_sched *sched, uint32_t index) {
    uint64_t id = sched->totals.steps + 1 - sched->n_steps + index;
    return index < sched->n_steps ? &sched->steps[id % LKS_STEPS_IN_FLIGHT] : NULL;
}

static void release(lks_sched *sched, lks_seq *seq) {
    const lks_sched_step *step;
    for (uint32_t i = 0; (step = lks_sched_step_at(sched, i)); i++)
        for (uint32_t j = 0; j < step->n_jobs; j++)
            if (step->jobs[j].seq == seq)
                step->jobs[j].seq = NULL;
    while (seq->n_pages > 0)
        lks_kv_pool_drop(sched->pool, seq->pages[--seq->n_pages]);
    seq->n_sent = seq->n_computed = seq->n_stored = seq->n_reloaded = 0;
}

void lks_sched_remove(lks_sched *sched, lks_seq *seq) {
    release(sched, seq);
    free(seq->pages);
    seq->pages = NULL;
    size_t at = 0;
    while (sched->seqs[at] != seq)
        at++;
    sched->n_seqs--;
    memmove(sched->seqs + at, sched->seqs + at + 1, (sched->n_seqs - at) * sizeof(lks_seq *));
}

void lks_sched_preempt(lks_sched *sched, lks_seq *seq) {
    release(sched, seq);
    sched->totals.preemptions++;
}

lks_seq *const *lks_sched_seqs(const lks_sched *sched, size_t *n) {
    *n = sched->n_seqs;
    return sched->seqs;
}

/* ---- The mirror ---- */

bool lks_sched_begin_store(lks_sched *sched, lks_page_copy *copy) {
    if (sched->n_stores == LKS_STORES_IN_FLIGHT || !lks_kv_pool_can_store(sched->pool))
        return false;
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        if (seq->n_stored < seq->n_computed / LKS_PAGE_ROWS) {
            uint32_t page = seq->pages[seq->n_stored++];
            sched->stores[sched->n_stores++] = page;
            *copy = lks_kv_pool_begin_store(sched->pool, page);
            return true;
        }
    }
    return false;
}

static void end_store(lks_sched *sched, bool succeeded) {
    lks_kv_pool_end_store(sched->pool, sched->stores[0], succeeded);
    memmove(sched->stores, sched->stores + 1, --sched->n_stores * sizeof *sched->stores);
    sched->totals.pages_stored += succeeded;
}

bool lks_sched_end_store(lks_sched *sched) {
    if (sched->n_stores == 0)
        return false;
    end_store(sched, true);
    return true;
}

/* A page can move only when no job or store names it. One that finds the arena full stays where it is. */
static bool must_settle(const lks_sched *sched, const lks_seq *seq) {
    uint32_t n_full = seq->n_sent / LKS_PAGE_ROWS;
    if (!seq->reload || !lks_kv_pool_counts(sched->pool).is_mirrored || seq->n_reloaded == n_full)
        return false;
    return seq->n_computed < seq->n_sent || (seq->n_stored < n_full && lks_kv_pool_can_store(sched->pool)) ||
           (seq->n_stored > 0 &&
            lks_kv_pool_state(sched->pool, seq->pages[seq->n_stored - 1]) == LKS_PAGE_STORING);
}

static void reload_pages(lks_sched *sched, lks_seq *seq, lks_sched_step *step) {
    for (; seq->n_reloaded < seq->n_sent / LKS_PAGE_ROWS; seq->n_reloaded++)
        if (seq->n_reloaded < seq->n_stored)
            step->loads[step->n_loads++] = lks_kv_pool_move(sched->pool, seq->pages[seq->n_reloaded]);
}

/* ---- Steps ---- */

/* Returns the rows of the whole step. */
static uint32_t plan(lks_sched *sched) {
    for (;;) {
        lks_kv_counts counts = lks_kv_pool_counts(sched->pool);
        lks_plan_limits limits = {sched->chunk, sched->parallel, counts.free, counts.draining};
        for (size_t i = 0; i < sched->n_seqs; i++)
            sched->seqs[i]->is_settling = must_settle(sched, sched->seqs[i]);
        size_t victim =
            lks_sched_plan((const lks_seq *const *)sched->seqs, sched->n_seqs, limits, sched->rows);
        if (victim == LKS_NO_VICTIM)
            break;
        lks_sched_preempt(sched, sched->seqs[victim]);
    }
    uint32_t n_rows = 0;
    for (size_t i = 0; i < sched->n_seqs; i++)
        n_rows += sched->rows[i];
    return n_rows;
}

/* Requests come in bursts. Behind a step that starts one, a step with rows to spare is not queued: that costs
 * one round trip, and those that arrive meanwhile share its pass over the weights. */
static bool should_gather(const lks_sched *sched, uint32_t n_rows) {
    const lks_sched_step *running = lks_sched_step_at(sched, 0);
    for (uint32_t j = 0; running && n_rows < sched->chunk && j < running->n_jobs; j++)
        if (running->jobs[j].seq && running->jobs[j].position == 0)
            return true;
    return false;
}

static void add_job(lks_sched *sched, lks_sched_step *step, lks_seq *seq, uint32_t n_rows) {
    if (seq->reload)
        reload_pages(sched, seq, step);
    step->path = seq->path;
    step->jobs[step->n_jobs] = (lks_sched_job){
        .seq = seq,
        .position = seq->n_sent,
        .n_rows = n_rows,
        .feedback = seq->n_sent < seq->n_known ? LKS_NO_FEEDBACK : seq->last_job,
    };
    seq->last_step = step->id;
    seq->last_job = step->n_jobs++;
    seq->n_sent += n_rows;
    while (seq->n_pages < lks_pages_for(seq->n_sent))
        seq->pages[seq->n_pages++] = lks_kv_pool_take(sched->pool);
    for (uint32_t i = 0; i < seq->n_pages; i++) {
        lks_kv_pool_pin(sched->pool, seq->pages[i]);
        step->pages[step->n_pages++] = seq->pages[i];
    }
}

const lks_sched_step *lks_sched_begin_step(lks_sched *sched) {
    uint32_t n_rows = sched->n_steps < LKS_STEPS_IN_FLIGHT ? plan(sched) : 0;
    if (n_rows == 0 || should_gather(sched, n_rows))
        return NULL;
    uint64_t id = ++sched->totals.steps;
    lks_sched_step *step = &sched->steps[id % LKS_STEPS_IN_FLIGHT];
    sched->n_steps++;
    step->id = id;
    step->n_jobs = step->n_pages = step->n_loads = 0;
    for (size_t i = 0; i < sched->n_seqs; i++)
        if (sched->rows[i] > 0)
            add_job(sched, step, sched->seqs[i], sched->rows[i]);
    sched->totals.pages_reloaded += step->n_loads;
    if (step->n_jobs > sched->totals.largest_batch)
        sched->totals.largest_batch = step->n_jobs;
    return step;
}

void lks_sched_end_step(lks_sched *sched) {
    const lks_sched_step *step = lks_sched_step_at(sched, 0);
    for (uint32_t j = 0; j < step->n_jobs; j++)
        if (step->jobs[j].seq)
            step->jobs[j].seq->n_computed = step->jobs[j].position + step->jobs[j].n_rows;
    for (uint32_t i = step->n_pages; i > 0; i--)
        lks_kv_pool_unpin(sched->pool, step->pages[i - 1]);
    sched->n_steps--;
}

void lks_sched_reset(lks_sched *sched) {
    for (size_t i = 0; i < sched->n_seqs; i++)
        release(sched, sched->seqs[i]);
    while (sched->n_steps > 0)
        lks_sched_end_step(sched);
    while (sched->n_stores > 0)
        end_store(sched, false);
}
