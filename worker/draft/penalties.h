/* worker/draft/penalties.h: a request's penalties and biases, as the adjustments that a back end takes. The
 * target and its drafter share them, so that both pick from the same scores. */
#ifndef LKS_WORKER_DRAFT_PENALTIES_H
#define LKS_WORKER_DRAFT_PENALTIES_H

#include "proto/messages.h"

/* `uses` holds lks_token_use, with distinct tokens. */
void lks_count_in_reply(lks_buffer *uses, uint32_t token);
/* Appends an lks_adjustment for each use that changes a logit below `vocab`. */
void lks_add_adjustments(lks_buffer *adjustments, const lks_sampling *sampling, const lks_buffer *uses,
                         uint32_t vocab);

#endif
