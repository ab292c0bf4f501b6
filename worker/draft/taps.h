/* worker/draft/taps.h: which of the target's layers a drafter's files ask for. */
#ifndef LKS_WORKER_DRAFT_TAPS_H
#define LKS_WORKER_DRAFT_TAPS_H

#include "worker/model/model.h"

typedef struct {
    const char *key;
    uint32_t first_layer; /* what the file calls the output of layer 0 */
    uint32_t n_default;   /* taps to spread over the target if the key is missing; 0 requires it */
} lks_tap_list;

/* Records a problem in the settings, which are the source's or a group of them. taps arrives zeroed. */
void lks_read_taps(const lks_source *source, const lks_settings *settings, lks_tap_list list,
                   const lks_model_info *target, lks_taps *taps);

#endif
