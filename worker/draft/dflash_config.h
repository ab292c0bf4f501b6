/* worker/draft/dflash_config.h: the settings of a DFlash or DSpark drafter of Qwen3 layers, in any form. */
#ifndef LKS_WORKER_DRAFT_DFLASH_CONFIG_H
#define LKS_WORKER_DRAFT_DFLASH_CONFIG_H

#include "worker/draft/markov.h"
#include "worker/model/llama/config.h"
#include "worker/model/model.h"

typedef struct {
    uint32_t block_size, mask_token;
    lks_taps taps;
    const char *fc_name, *norm_name; /* static: the tensors that the features go through */
    const lks_markov_names *markov;  /* static, or NULL: it is what makes a DSpark */
    bool predicts_next;              /* a row drafts the position after its own, so the anchor's drafts too */
    bool has_table_copies;           /* of the target's embedding and head, frozen in training */
} lks_dflash_config;

/* Refuses another variant, and a drafter made for another target. Both configs arrive zeroed. */
bool lks_dflash_read_config(const lks_source *source, const lks_model *target, lks_dflash_config *config,
                            lks_llama_config *layers, lks_error *err);

#endif
