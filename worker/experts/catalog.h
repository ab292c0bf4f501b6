/* worker/experts/catalog.h: the layers whose experts stream, and where the files have them. */
#ifndef LKS_WORKER_EXPERTS_CATALOG_H
#define LKS_WORKER_EXPERTS_CATALOG_H

#include "worker/experts/tier.h"
#include "worker/model/weights.h"

typedef struct {
    lks_weight banks[LKS_EXPERT_MATRICES];
    lks_loose_experts form;
    uint64_t stored_bytes; /* of one expert in the files */
    float *table; /* NULL, or a copy of the router's: the layer's experts are known from the tokens */
} lks_streamed_layer;

/* Starts zeroed. */
typedef struct {
    const lks_source *source;
    lks_streamed_layer *layers;
    size_t *expert_bytes;
    lks_expert_census census;
} lks_catalog;

/* Moves every bank out of the weights, in the order of their layers. Free it after a failure too. */
bool lks_catalog_take(lks_catalog *catalog, lks_weights *weights, lks_error *err);
void lks_catalog_free(lks_catalog *catalog);

#endif
