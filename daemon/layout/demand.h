/* daemon/layout/demand.h: all that a layout follows from. Everything in it is borrowed. */
#ifndef LKS_DAEMON_LAYOUT_DEMAND_H
#define LKS_DAEMON_LAYOUT_DEMAND_H

#include "daemon/layout/host_memory.h"
#include "daemon/layout/layout.h"
#include "proto/messages.h"

typedef struct {
    const lks_options *options;
    const lks_worker_list *workers; /* in place of the options' list, which may be empty */
    /* What each worker has said. */
    const lks_device_message *devices[LKS_MAX_WORKERS];
    const lks_model_message *models[LKS_MAX_WORKERS];
    lks_host_memory host;
} lks_demand;

typedef lks_layer_size lks_range_size;

/* What a worker needs for these layers, with the embedding and the head where they belong to them or its
 * drafter borrows them. */
lks_range_size lks_size_of_range(const lks_model_message *model, uint32_t first_layer, uint32_t n_layers,
                                 bool has_drafter);

/* Among its weights, its expert cache takes the place of the experts that stream. */
lks_range_size lks_size_of_worker(const lks_model_message *model, const lks_layout_worker *worker);
uint32_t lks_count_experts(const lks_model_message *model, const lks_layout_worker *worker);

/* Workers on one card do, and so do all that compute in host memory. */
bool lks_share_memory(const lks_demand *demand, uint32_t a, uint32_t b);
/* Of the worker's card: the least that any worker on it has reported. */
uint64_t lks_card_free_bytes(const lks_demand *demand, uint32_t worker);

/* A GPU that computes in host memory. */
bool lks_is_unified(const lks_demand *demand, uint32_t worker);
/* How much of host memory the worker's device can use. Only a unified GPU's driver may set a limit. */
uint64_t lks_reach(const lks_demand *demand, uint32_t worker);

static inline bool lks_holds_layers(const lks_worker_option *worker) {
    return worker->roles & LKS_LANE_ROLES;
}

typedef struct {
    char text[sizeof(lks_worker_text) + 24];
} lks_worker_name;

/* "the cpu worker" if it is alone, else "worker 1 (cuda:0,layers=2-3)". */
lks_worker_name lks_name_worker(const lks_worker_list *workers, uint32_t worker);

#endif
