/* worker/draft/dflash_config.h: a DFlash drafter's settings, in the three forms in which it is published. */
#ifndef LKS_WORKER_DRAFT_DFLASH_CONFIG_H
#define LKS_WORKER_DRAFT_DFLASH_CONFIG_H

#include "worker/model/llama/config.h"
#include "worker/model/model.h"

typedef struct {
    uint32_t block_size, mask_token;
    lks_taps taps;
    const char *fc_name, *norm_name; /* static: the tensors that the features go through */
} lks_dflash_config;

/* Refuses another variant, and a drafter made for another target. Both configs arrive zeroed. */
bool lks_dflash_read_config(const lks_source *source, const lks_model *target, lks_dflash_config *config,
                            lks_llama_config *layers, lks_error *err);

#endif
