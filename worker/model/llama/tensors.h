/* worker/model/llama/tensors.h: the Llama family's weights, and their names in each format. */
#ifndef LKS_WORKER_MODEL_LLAMA_TENSORS_H
#define LKS_WORKER_MODEL_LLAMA_TENSORS_H

#include "worker/model/llama/config.h"
#include "worker/model/weights.h"

typedef struct {
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
    lks_matmul qkv, output, down;
    lks_matmul mlp; /* the router's logits if it has experts, then the gate and up if it has `down`, then with
                       both their weight */
    lks_mixture mixture;
    lks_recurrence recurrence; /* only its weights */
} lks_llama_layer;

typedef struct {
    const lks_matrix *embedding;
    const float *final_norm;
    const lks_matrix *head;                  /* NULL if the embedding serves as the head */
    float frequencies[LKS_MAX_HEAD_DIM / 2]; /* in host memory */
    lks_llama_layer layers[LKS_LLAMA_MAX_LAYERS];
} lks_llama_tensors;

/* Asks for every weight. tensors arrives zeroed, and loading fills in those of its layers. */
void lks_llama_request_tensors(const lks_llama_config *config, lks_weights *weights,
                               lks_llama_tensors *tensors);

#endif
