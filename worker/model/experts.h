/* worker/model/experts.h: a layer's routed experts, in any family and any of the ways that files lay them
 * out. */
#ifndef LKS_WORKER_MODEL_EXPERTS_H
#define LKS_WORKER_MODEL_EXPERTS_H

#include "worker/model/weights.h"

/* Records a problem in the settings if the kernels cannot run such experts. */
void lks_check_experts(const lks_settings *settings, const lks_expert_limits *shape);
/* Asks for the three banks of the layer whose tensors' names start with `prefix`, such as "blk.3.". */
void lks_request_experts(lks_weights *weights, const char *prefix, const lks_expert_limits *shape,
                         lks_mixture *mixture);
void lks_run_mixture(const lks_backend *backend, lks_device *device, float *y, const lks_router *router,
                     const lks_mixture *mixture);

#endif
