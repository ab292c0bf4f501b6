/* Steps on their way through their lanes. A step pins its slots at every stage until it ends. */
#include <stdlib.h>

#include "daemon/sched/internal.h"
#include "daemon/sched/plan.h"

#define SLOW_JOB_ROWS 64

static size_t most_slots(const lks_sched *sched) {
    return (size_t)sched->layout->parallel * lks_pages_for(sched->layout->context);
}

bool lks_steps_open(lks_sched *sched) {
    uint32_t n_steps = 0;
    for (uint32_t l = 0; l < sched->layout->n_lanes; l++) {
        sched->lanes[l].first_step = n_steps;
        n_steps += lks_lane_depth(sched->lanes[l].shape);
    }
    if (n_steps == 0 || !(sched->steps = calloc(n_steps, sizeof *sched->steps)))
        return false;
    for (uint32_t l = 0; l < sched->layout->n_lanes; l++) {
        const lks_lane *shape = sched->lanes[l].shape;
        for (uint32_t i = 0; i < lks_lane_depth(shape); i++) {
            lks_step_state *step = &sched->steps[sched->n_steps];
            step->shown.index = sched->n_steps++;
            step->shown.handoff = shape->handoff_offset + i * shape->handoff_bytes;
            step->shown.lane = l;
            if (!(step->shown.jobs = calloc(sched->layout->parallel, sizeof *step->shown.jobs)) ||
                !(step->states =
                      calloc((size_t)sched->layout->parallel * shape->n_stages, sizeof *step->states)) ||
                !(step->tables = calloc(most_slots(sched) * shape->n_stages, sizeof *step->tables)))
                return false;
        }
    }
    return true;
}

void lks_steps_close(lks_sched *sched) {
    for (uint32_t i = 0; i < sched->n_steps; i++) {
        free(sched->steps[i].shown.jobs);
        free(sched->steps[i].tables);
        free(sched->steps[i].states);
    }
    free(sched->steps);
}

uint32_t lks_sched_most_steps(const lks_sched *sched) {
    return sched->n_steps;
}

const lks_sched_step *lks_sched_step_at(const lks_sched *sched, uint32_t worker, uint32_t index) {
    const lks_step_state *found = NULL;
    for (uint64_t after = 0;; after = found->arrival, found = NULL) {
        for (const lks_step_state *step = sched->steps; step < sched->steps + sched->n_steps; step++)
            if (step->arrival > after && step->shown.worker == worker &&
                (!found || step->arrival < found->arrival))
                found = step;
        if (!found || index-- == 0)
            return found ? &found->shown : NULL;
    }
}

static lks_kv_pool *pool_at(const lks_sched *sched, lks_slot_class class, const lks_step_state *step,
                            uint32_t stage) {
    const lks_lane_state *lane = &sched->lanes[step->shown.lane];
    return lks_pool(sched, class, lane->homes[lane->stage_homes[stage]].pool);
}

static uint32_t *table_at(const lks_sched *sched, const lks_step_state *step, uint32_t stage) {
    return step->tables + stage * most_slots(sched);
}

static lks_job_state *states_at(const lks_sched *sched, const lks_step_state *step, uint32_t stage) {
    return step->states + (size_t)stage * sched->layout->parallel;
}

static void enter_stage(lks_sched *sched, lks_step_state *step, uint32_t stage) {
    const lks_lane_state *lane = &sched->lanes[step->shown.lane];
    step->stage = stage;
    step->arrival = ++sched->n_arrivals;
    step->shown.worker = lane->shape->stages[stage];
    step->shown.samples_here = stage + 1 == lane->n_target_stages;
    step->shown.is_at_last_stage = stage + 1 == lane->shape->n_stages;
    step->shown.slots = table_at(sched, step, stage);
    step->shown.states = states_at(sched, step, stage);
    uint32_t busy = 0;
    for (uint32_t i = lane->first_step; i < lane->first_step + lks_lane_depth(lane->shape); i++)
        busy |= sched->steps[i].arrival ? 1u << sched->steps[i].stage : 0;
    if ((uint32_t)__builtin_popcount(busy) > sched->totals.most_stages_busy)
        sched->totals.most_stages_busy = (uint32_t)__builtin_popcount(busy);
}

/* ---- Beginning ---- */

static uint32_t rows_runnable(const lks_sched *sched, const lks_seq *seq) {
    if (seq->lane == LKS_NO_LANE || !seq->owner || seq->is_paused || seq->n_arrived < seq->n_found)
        return 0;
    uint32_t n_rows = lks_rows_ready(sched, seq);
    n_rows = lks_smaller(n_rows + lks_drafts_ready(seq, n_rows), seq->n_pages * LKS_PAGE_ROWS - seq->n_sent);
    return lks_checkpoints_cut(sched, seq, n_rows);
}

static bool overlap(const lks_sched *sched, uint32_t lane, uint32_t other) {
    return (sched->lanes[lane].shape->workers & sched->lanes[other].shape->workers) != 0;
}

/* Fills in sched->rows and returns their sum. A suspect waits for the lane's workers to fall idle, and then
 * has them to itself. */
static uint32_t plan(lks_sched *sched, uint32_t lane, bool *is_solo) {
    const lks_seq *suspect = NULL;
    for (size_t i = 0; !suspect && i < sched->n_seqs; i++)
        if (lks_is_suspect(sched->seqs[i]) && rows_runnable(sched, sched->seqs[i]) > 0 &&
            overlap(sched, lane, sched->seqs[i]->lane))
            suspect = sched->seqs[i];
    for (const lks_step_state *step = sched->steps; step < sched->steps + sched->n_steps; step++)
        if (step->arrival && (suspect || step->is_solo) && overlap(sched, lane, step->shown.lane))
            return 0;
    for (size_t i = 0; i < sched->n_seqs; i++) {
        const lks_seq *seq = sched->seqs[i];
        sched->rows[i] = seq->lane == lane && (!suspect || seq == suspect) ? rows_runnable(sched, seq) : 0;
    }
    lks_sched_plan((const lks_seq *const *)sched->seqs, sched->n_seqs, sched->lanes[lane].shape->chunk,
                   sched->layout->parallel, sched->rows);
    uint32_t n_rows = 0;
    for (size_t i = 0; i < sched->n_seqs; i++)
        n_rows += sched->rows[i];
    *is_solo = suspect != NULL;
    return n_rows;
}

static bool awaits_drafts(const lks_sched_step *step) {
    for (uint32_t j = 0; j < step->n_jobs; j++) {
        const lks_seq *seq = step->jobs[j].seq;
        if (seq && seq->owner && step->jobs[j].samples &&
            (seq->is_unsettled || (!step->has_sampled && (seq->n_drafts || seq->is_never_queued))))
            return true;
    }
    return false;
}

/* Requests come in bursts. Behind a step that starts one, a step with rows to spare is not queued: that costs
 * one round trip, and those that arrive meanwhile share its pass over the weights. Nor is it queued in a
 * pipeline or behind a stream that drafts, or the streams would fall into groups that each need a pass. */
static bool should_gather(const lks_sched *sched, const lks_lane_state *lane, uint32_t n_rows) {
    const lks_step_state *steps = sched->steps + lane->first_step;
    for (uint32_t i = 0; n_rows < lane->shape->chunk && i < lks_lane_depth(lane->shape); i++)
        if (steps[i].arrival && steps[i].stage == 0 &&
            (steps[i].starts_one || lane->n_target_stages > 1 || awaits_drafts(&steps[i].shown)))
            return true;
    return false;
}

/* A step that was sent cannot be taken back, and a CPU is long at a prompt's chunk. With nothing queued
 * behind that, a cancel takes effect when it ends, at the cost of one round trip. */
static bool is_in_slow_step(const lks_sched *sched, const lks_lane_state *lane) {
    if (lane->shape->n_stages > 1 || lane->computes_in != 1u << LKS_ARENA ||
        sched->layout->workers[lane->shape->stages[0]].is_gpu)
        return false;
    const lks_sched_step *step = lks_sched_step_at(sched, lane->shape->stages[0], 0);
    for (uint32_t j = 0; step && j < step->n_jobs; j++)
        if (step->jobs[j].n_rows >= SLOW_JOB_ROWS)
            return true;
    return false;
}

static void add_job(lks_sched *sched, lks_step_state *step, lks_seq *seq, uint32_t n_rows, bool is_alone) {
    lks_sched_step *shown = &step->shown;
    shown->path = seq->settings.path;
    shown->jobs[shown->n_jobs] = (lks_sched_job){
        .seq = seq,
        .position = seq->n_sent,
        .n_rows = n_rows,
        .feedback = seq->n_sent < seq->n_known ? LKS_NO_FEEDBACK : seq->last_job,
        .is_first = !seq->last_step,
    };
    lks_sched_job *job = &shown->jobs[shown->n_jobs];
    lks_drafts_plan(sched, seq, job, is_alone);
    uint32_t n_pages = lks_job_pages(job->position, n_rows, job->n_wanted);
    if (!seq->last_step) {
        seq->n_cached = seq->n_found;
        sched->totals.cached_tokens += seq->n_sent;
    }
    if (seq->n_sent < seq->furthest)
        sched->totals.recomputed_tokens += lks_smaller(n_rows, seq->furthest - seq->n_sent);
    step->starts_one |= seq->is_starting;
    seq->is_starting = false;
    seq->last_step = shown->id;
    seq->last_job = shown->n_jobs++;
    seq->n_sent += n_rows;
    const lks_lane_state *lane = &sched->lanes[step->shown.lane];
    for (uint32_t stage = 0; stage < lane->shape->n_stages; stage++) {
        const uint32_t *slots = lks_table(seq, lane->stage_homes[stage]);
        uint32_t *named = table_at(sched, step, stage) + shown->n_slots;
        lks_kv_pool *pool = pool_at(sched, LKS_PAGES, step, stage);
        for (uint32_t page = 0; page < n_pages; page++)
            lks_kv_pool_pin(pool, named[page] = slots[page]);
    }
    lks_checkpoints_plan(sched, seq, job, step->states + seq->last_job);
    shown->n_slots += n_pages;
}

static const lks_sched_step *begin_in_lane(lks_sched *sched, uint32_t index) {
    lks_lane_state *lane = &sched->lanes[index];
    lks_step_state *step = sched->steps + lane->first_step, *end = step + lks_lane_depth(lane->shape);
    while (step < end && step->arrival)
        step++;
    bool is_solo = false;
    uint32_t n_rows = step < end && !is_in_slow_step(sched, lane) ? plan(sched, index, &is_solo) : 0;
    if (n_rows == 0 || should_gather(sched, lane, n_rows))
        return NULL;
    step->shown.id = lane->last_step = ++sched->totals.steps;
    step->shown.n_jobs = step->shown.n_slots = 0;
    step->starts_one = step->is_void = step->shown.has_sampled = false;
    step->is_solo = is_solo;
    for (size_t i = 0; i < sched->n_seqs; i++)
        if (sched->rows[i] > 0)
            add_job(sched, step, sched->seqs[i], sched->rows[i], sched->rows[i] == n_rows);
    if (step->shown.n_jobs > sched->totals.largest_batch)
        sched->totals.largest_batch = step->shown.n_jobs;
    enter_stage(sched, step, 0);
    return &step->shown;
}

const lks_sched_step *lks_sched_begin_step(lks_sched *sched) {
    const lks_sched_step *step = NULL;
    for (uint32_t l = 0; !step && l < sched->layout->n_lanes; l++)
        step = begin_in_lane(sched, l);
    return step;
}

/* ---- Ending ---- */

static void end_step(lks_sched *sched, lks_step_state *step) {
    for (uint32_t stage = 0; stage < sched->lanes[step->shown.lane].shape->n_stages; stage++) {
        lks_kv_pool *pool = pool_at(sched, LKS_PAGES, step, stage);
        for (uint32_t i = step->shown.n_slots; i-- > 0;)
            lks_kv_pool_unpin(pool, table_at(sched, step, stage)[i]);
        for (uint32_t j = 0; j < step->shown.n_jobs; j++)
            lks_checkpoints_unpin(pool_at(sched, LKS_CHECKPOINTS, step, stage),
                                  states_at(sched, step, stage)[j]);
    }
    step->arrival = 0;
}

void lks_sched_end_sampling(lks_sched *sched, uint32_t worker) {
    lks_sched_step *step = &sched->steps[lks_sched_step_at(sched, worker, 0)->index].shown;
    step->has_sampled = true;
    for (uint32_t j = 0; j < step->n_jobs; j++)
        lks_drafts_settle(&sched->lanes[step->lane], &step->jobs[j]);
}

lks_stage_end lks_sched_end_stage(lks_sched *sched, uint32_t worker) {
    lks_step_state *step = &sched->steps[lks_sched_step_at(sched, worker, 0)->index];
    lks_stage_end end = {0};
    if (!step->shown.is_at_last_stage && !step->is_void) {
        enter_stage(sched, step, step->stage + 1);
        end.next = &step->shown;
        return end;
    }
    for (const lks_sched_job *job = step->shown.jobs; job < step->shown.jobs + step->shown.n_jobs; job++) {
        lks_seq *seq = job->seq;
        if (!seq)
            continue;
        seq->n_computed = job->position + job->n_kept;
        lks_drafts_arrive(&step->shown, job);
        if (seq->n_computed > seq->furthest) {
            seq->furthest = seq->n_computed;
            end.progressed = sched->lanes[step->shown.lane].shape->workers;
        }
        lks_pages_publish(sched, seq);
        lks_checkpoints_publish(sched, seq, step->states + (job - step->shown.jobs));
    }
    end_step(sched, step);
    lks_sweep(sched);
    return end;
}

void lks_steps_discard_jobs(lks_sched *sched, const lks_seq *seq) {
    for (lks_step_state *step = sched->steps; step < sched->steps + sched->n_steps; step++)
        for (uint32_t j = 0; step->arrival && j < step->shown.n_jobs; j++)
            if (step->shown.jobs[j].seq == seq)
                step->shown.jobs[j].seq = NULL;
}

/* The lanes' other workers still run their steps, and those keep their slots until they answer. */
void lks_steps_abandon(lks_sched *sched, uint32_t worker) {
    for (lks_step_state *step = sched->steps; step < sched->steps + sched->n_steps; step++) {
        if (!step->arrival || !(sched->lanes[step->shown.lane].shape->workers >> worker & 1))
            continue;
        step->is_void = true;
        if (step->shown.worker == worker)
            end_step(sched, step);
    }
}
