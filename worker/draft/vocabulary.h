/* worker/draft/vocabulary.h: whether a drafter's ids mean what the target's do. */
#ifndef LKS_WORKER_DRAFT_VOCABULARY_H
#define LKS_WORKER_DRAFT_VOCABULARY_H

#include "worker/model/model.h"

/* Where both have a tokenizer, in either format, every ordinary token must have one id in both. Otherwise
 * their widths must be equal. A width of 0 is that of the drafter's tokenizer, or any if it has none. */
bool lks_check_same_vocabulary(const lks_model *target, const lks_source *drafter, uint32_t width,
                               lks_error *err);

#endif
