/* worker/experts/internal.h: what the parts of the store share. */
#ifndef LKS_WORKER_EXPERTS_INTERNAL_H
#define LKS_WORKER_EXPERTS_INTERNAL_H

#include "worker/experts/readers.h"
#include "worker/experts/store.h"

/* What the step's rows ask of one expert. */
typedef struct {
    uint32_t n_picks;
    bool is_wanted;  /* by a job that has not failed */
    bool is_decoded; /* by one that is decoding */
} lks_expert_demand;

struct lks_expert_store {
    const lks_backend *backend;
    lks_device *device;
    lks_catalog catalog;
    lks_readers *readers;
    lks_expert_setup setup;

    lks_expert_tier cache, ram; /* the second only for a device with its own memory */
    lks_expert_tier *landing;   /* the one in host memory, which reads go to */
    char *cache_memory, *host_memory;
    /* Each use in decoding adds `gain`, which grows, so old uses fade without being touched. */
    double *heat, gain;

    const lks_step_message *step;
    lks_buffer has_failed; /* bool, for each job */
    lks_buffer failures;   /* lks_job_failure */
    lks_expert_counts counts;
};

/* demand.c. chosen is [rows][n_chosen], or NULL to look the tokens up in the layer's table. */
void lks_count_demand(const lks_expert_store *store, uint32_t layer, const uint32_t *chosen,
                      lks_expert_demand *demand);
void lks_fail_users(lks_expert_store *store, const uint32_t *chosen, uint32_t expert, const lks_error *err);
bool lks_is_decoding(const lks_job *job);

/* fetch.c. These return the new slot with a hold, or NULL if there is no room now. */
lks_expert_slot *lks_start_read(lks_expert_store *store, uint32_t expert, bool may_evict);
lks_expert_slot *lks_start_send(lks_expert_store *store, lks_expert_slot *in_ram, bool may_evict);
/* With no other hold on the slot, if the read failed. */
void lks_end_read(lks_expert_store *store, const lks_finished_read *read);
/* Starts on what is known or likely to be needed from this layer on. n_used is how many experts the rows
 * chose in the layer before. */
void lks_fetch_ahead(lks_expert_store *store, uint32_t layer, uint32_t n_used);

#endif
