/* Which of a step's jobs want which experts. */
#include <string.h>

#include "worker/experts/internal.h"

bool lks_is_decoding(const lks_job *job) {
    return job->n_outputs == job->n_rows && job->n_rows <= LKS_MAX_DRAFTS + 1;
}

static bool has_failed(const lks_expert_store *store, uint32_t job) {
    return store->has_failed.failed || LKS_ITEMS(store->has_failed, bool)[job];
}

void lks_count_demand(const lks_expert_store *store, uint32_t layer, const uint32_t *chosen,
                      lks_expert_demand *demand) {
    const size_t n_chosen = store->catalog.census.n_chosen;
    const float *table = store->catalog.layers[layer].table;
    const lks_job *jobs = LKS_ITEMS(store->step->jobs, lks_job);
    const uint32_t *tokens = LKS_ITEMS(store->step->tokens, uint32_t);
    memset(demand, 0, store->catalog.census.n_experts * sizeof *demand);
    size_t pick = 0;
    for (uint32_t j = 0; j < LKS_N_ITEMS(store->step->jobs, lks_job); j++) {
        bool is_alive = !has_failed(store, j), is_decoding = is_alive && lks_is_decoding(&jobs[j]);
        for (size_t end = pick + jobs[j].n_rows * n_chosen; pick < end; pick++) {
            uint32_t expert =
                chosen ? chosen[pick] : (uint32_t)table[tokens[pick / n_chosen] * n_chosen + pick % n_chosen];
            demand[expert].n_picks++;
            demand[expert].is_wanted |= is_alive;
            demand[expert].is_decoded |= is_decoding;
        }
    }
}

void lks_fail_users(lks_expert_store *store, const uint32_t *chosen, uint32_t expert, const lks_error *err) {
    const lks_job *jobs = LKS_ITEMS(store->step->jobs, lks_job);
    for (uint32_t j = 0; j < LKS_N_ITEMS(store->step->jobs, lks_job); j++) {
        for (size_t i = 0; i < (size_t)jobs[j].n_rows * store->catalog.census.n_chosen; i++) {
            if (*chosen++ == expert && !has_failed(store, j)) {
                LKS_ITEMS(store->has_failed, bool)[j] = true;
                lks_buffer_append(&store->failures, &(lks_job_failure){j, *err}, sizeof(lks_job_failure));
            }
        }
    }
}
