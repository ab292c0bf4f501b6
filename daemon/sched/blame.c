/* Finds the request that kills workers. Those that were under way at two deaths, and got no further between
 * them, run alone. Only deaths under one alone count against it. */
#include "daemon/sched/internal.h"

#define SUSPECT_DEATHS 2

bool lks_is_suspect(const lks_seq *seq) {
    return seq->n_deaths >= SUSPECT_DEATHS && seq->furthest == seq->death_row;
}

bool lks_sched_is_fatal(const lks_seq *seq) {
    return seq->n_deaths_alone >= LKS_FATAL_DEATHS;
}

/* Every step that the worker had counts, since the result of the oldest may have died with it. */
static uint32_t count_jobs(const lks_sched *sched, uint32_t worker, const lks_seq *seq, uint32_t *n_all) {
    const lks_sched_step *step;
    uint32_t n_own = *n_all = 0;
    for (uint32_t i = 0; (step = lks_sched_step_at(sched, worker, i)); i++) {
        *n_all += step->n_jobs;
        for (uint32_t j = 0; j < step->n_jobs; j++)
            n_own += step->jobs[j].seq == seq;
    }
    return n_own;
}

void lks_blame(lks_sched *sched, uint32_t worker) {
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        uint32_t n_all, n_own = seq->n_sent > seq->n_computed ? count_jobs(sched, worker, seq, &n_all) : 0;
        if (n_own == 0)
            continue;
        if (seq->furthest != seq->death_row)
            seq->n_deaths = seq->n_deaths_alone = 0;
        seq->death_row = seq->furthest;
        seq->n_deaths++;
        seq->n_deaths_alone += n_own == n_all;
    }
}
