/* worker/model/claim.h: finds a weight's tensors, checks their types and shapes, and marks them as used.
 * Both functions return false once the weights have a problem. */
#ifndef LKS_WORKER_MODEL_CLAIM_H
#define LKS_WORKER_MODEL_CLAIM_H

#include "worker/model/weights.h"

/* The tensor is a stack of n_parts layers, and each part gets the named share of one. */
bool lks_claim_matrix(lks_weights *weights, const lks_weight_name *name, uint32_t n_parts, uint32_t cols,
                      lks_weight_part *parts);
/* cols is 0 if the tensor has one dimension. */
bool lks_claim_vector(lks_weights *weights, const lks_weight_name *name, uint32_t cols, bool takes_integers,
                      lks_weight_part *part);

#endif
