/* Finds the request that kills workers. Those that were under way at two deaths, and got no further between
 * them, run alone. Only deaths under one alone, at one position, count against it. */
#include "daemon/sched/internal.h"

#define SUSPECT_DEATHS 2

/* What a lost worker had of one sequence. */
typedef struct {
    uint32_t from, to; /* rows; `to` is 0 if it had none */
    bool had_others;
} involvement;

bool lks_is_suspect(const lks_seq *seq) {
    return seq->n_deaths >= SUSPECT_DEATHS && seq->furthest == seq->death_row;
}

bool lks_shuns_loads(const lks_seq *seq) {
    return seq->n_deaths_loading >= SUSPECT_DEATHS && seq->furthest == seq->death_row;
}

bool lks_sched_is_fatal(const lks_seq *seq) {
    return seq->n_deaths_alone >= LKS_FATAL_DEATHS;
}

/* Every step that the worker had counts, since the result of the oldest may have died with it. */
static involvement find_jobs(const lks_sched *sched, uint32_t worker, const lks_seq *seq) {
    involvement found = {.from = UINT32_MAX};
    const lks_sched_step *step;
    for (uint32_t i = 0; (step = lks_sched_step_at(sched, worker, i)); i++) {
        for (const lks_sched_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
            found.had_others |= job->seq != seq;
            if (job->seq == seq) {
                found.from = lks_smaller(found.from, job->position);
                found.to = job->position + job->n_rows;
            }
        }
    }
    return found;
}

static bool is_found_slot(const lks_sched *sched, const lks_seq *seq, uint32_t home, lks_page_copy load) {
    if (load.slot_class == LKS_CHECKPOINTS)
        return seq->checkpoints.must_restore && seq->checkpoints.source[home] == load.device_slot;
    uint32_t page =
        lks_kv_pool_at(sched->pools[sched->lanes[seq->lane].homes[home].pool], load.device_slot)->depth;
    return page < seq->n_found && lks_table(seq, home)[page] == load.device_slot;
}

static bool is_loading(const lks_sched *sched, uint32_t worker, const lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    const lks_copier *copier = &sched->copiers[worker];
    uint32_t home = 0;
    while (home < lane->n_homes && lane->homes[home].pool != worker)
        home++;
    for (uint32_t c = 0; home < lane->n_homes && c < copier->n_sent; c++) {
        for (uint32_t i = 0; !copier->sent[c].to_arena && i < copier->sent[c].n_pages; i++) {
            if (is_found_slot(sched, seq, home, copier->sent[c].pages[i].page))
                return true;
        }
    }
    return false;
}

static void forgive_if_further(lks_seq *seq) {
    if (seq->furthest != seq->death_row)
        seq->n_deaths = seq->n_deaths_loading = seq->n_deaths_alone = 0;
    seq->death_row = seq->furthest;
}

/* A replacement may cut the rows into other jobs, so two deaths are at one position if they share a row. */
static void count_death_alone(lks_seq *seq, involvement jobs) {
    if (jobs.from >= seq->deadly_to || jobs.to <= seq->deadly_from)
        seq->n_deaths_alone = 0;
    bool is_first = seq->n_deaths_alone++ == 0;
    seq->deadly_from = is_first || jobs.from > seq->deadly_from ? jobs.from : seq->deadly_from;
    seq->deadly_to = is_first || jobs.to < seq->deadly_to ? jobs.to : seq->deadly_to;
}

/* A death under a suspect is the suspect's, or its neighbours would all lose their hits. */
void lks_blame(lks_sched *sched, uint32_t worker) {
    const lks_sched_step *oldest = lks_sched_step_at(sched, worker, 0);
    bool had_suspect = oldest && sched->steps[oldest->index].is_solo;
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        involvement jobs = seq->n_sent > seq->n_computed ? find_jobs(sched, worker, seq) : (involvement){0};
        if (jobs.to > 0) {
            forgive_if_further(seq);
            seq->n_deaths++;
            if (!jobs.had_others)
                count_death_alone(seq, jobs);
        } else if (!had_suspect && seq->n_arrived < seq->n_found && is_loading(sched, worker, seq)) {
            forgive_if_further(seq);
            seq->n_deaths_loading++;
        }
    }
}
