/* worker/model/llama/llama.h: the state of lks_llama_family, for a drafter that is made of its layers. */
#ifndef LKS_WORKER_MODEL_LLAMA_LLAMA_H
#define LKS_WORKER_MODEL_LLAMA_LLAMA_H

#include "worker/model/family.h"
#include "worker/model/llama/tensors.h"

typedef struct {
    lks_llama_config config;
    lks_llama_tensors tensors;
    const lks_backend *backend;
    lks_device *device;
    const float *frequencies;
    float *residual; /* [rows][hidden] */
    float *wide;     /* a layer's Q, K and V, and then what its `mlp` gives */
    float *work;     /* a recurrence's */
} lks_llama;

/* Stores every layer's K and V of the residual under this one norm, and computes nothing else. */
void lks_llama_store_context(const lks_llama *model, const float *norm, size_t page_offset);

#endif
