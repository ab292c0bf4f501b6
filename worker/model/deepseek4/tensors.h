/* worker/model/deepseek4/tensors.h: DeepSeek V4's weights, and their names in each kind of file.
 * What a request fills in arrives zeroed, and stays where it is until it has been loaded. */
#ifndef LKS_WORKER_MODEL_DEEPSEEK4_TENSORS_H
#define LKS_WORKER_MODEL_DEEPSEEK4_TENSORS_H

#include "worker/model/deepseek4/config.h"
#include "worker/model/weights.h"

/* The parts of a layer's first matmul. It stops after KV without a compressor, and after GATES without an
 * indexer. */
enum {
    LKS_V4_Q,
    LKS_V4_KV,
    LKS_V4_VALUES,
    LKS_V4_GATES,
    LKS_V4_INDEX_VALUES,
    LKS_V4_INDEX_GATES,
    LKS_V4_INDEX_WEIGHTS,
    LKS_V4_N_INPUTS
};

typedef struct {
    const float *gate_bias, *norm;
} lks_v4_compressor;

typedef struct {
    lks_v4_layer_kind kind;
    lks_mixer attention_mixer, ffn_mixer;
    lks_matmul inputs, queries, grouped, output;
    const float *q_norm, *kv_norm, *sinks;
    lks_v4_compressor compressor, index_compressor;
    lks_matmul ffn_inputs; /* the router, and the shared expert's gate and up */
    lks_matmul shared_down;
    const float *expert_bias, *expert_table; /* one of the two */
    lks_mixture mixture;
} lks_v4_layer;

typedef struct {
    const lks_matrix *embedding;
    const lks_matrix *head; /* NULL if the embedding serves as the head */
    lks_mixer head_mixer;
    lks_v4_layer layers[LKS_V4_MAX_LAYERS];
} lks_v4_tensors;

typedef struct {
    const char *projection, *base, *scales, *norm;
} lks_v4_mixer_names;

/* The rows of a part of a layer's first matmul: 0 if a layer of this ratio lacks it. */
uint32_t lks_v4_input_rows(const lks_v4_config *config, uint32_t ratio, uint32_t part);

/* Asks for the model's weights, and ignores those of its drafters. */
void lks_v4_request_tensors(const lks_v4_config *config, lks_weights *weights, lks_v4_tensors *tensors);
/* Asks for one layer whose names start with `prefix`, such as "blk.3." or "mtp.0.". */
void lks_v4_request_layer(const lks_v4_config *config, lks_weights *weights, const char *prefix,
                          lks_v4_layer_kind kind, lks_v4_layer *layer);
void lks_v4_request_mixer(const lks_v4_config *config, lks_weights *weights, lks_v4_mixer_names names,
                          bool is_head, lks_mixer *mixer);

#endif
