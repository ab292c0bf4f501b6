/* worker/model/deepseek4/config.h: the settings of DeepSeek V4, from either format. */
#ifndef LKS_WORKER_MODEL_DEEPSEEK4_CONFIG_H
#define LKS_WORKER_MODEL_DEEPSEEK4_CONFIG_H

#include "kernels/backend.h"
#include "worker/format/source.h"
#include "worker/model/rope.h"

#define LKS_V4_GGUF_ARCHITECTURE "deepseek4"
#define LKS_V4_MODEL_TYPE "deepseek_v4"
#define LKS_V4_MAX_LAYERS 256
#define LKS_V4_HEAVY_RATIO 128
#define LKS_V4_USUAL_CONTEXT (1 << 20)

/* What differs from layer to layer. */
typedef struct {
    uint32_t ratio;            /* 0, LKS_INDEXED_RATIO or LKS_V4_HEAVY_RATIO */
    bool is_hashed;            /* the token chooses its experts */
    float limit, shared_limit; /* of lks_clamped_swiglu, in the routed experts and in the shared one */
} lks_v4_layer_kind;

typedef struct {
    uint32_t n_layers, hidden, vocab, context;
    uint32_t n_heads, head_dim, rotated_dim, q_rank, n_groups, group_rank, window;
    uint32_t index_heads, index_chosen;
    lks_expert_limits experts;
    float expert_scale;
    bool normalizes_experts;
    uint32_t mixer_iterations;
    float mixer_eps, norm_eps;
    bool tied;                      /* the embedding serves as the head if the files have none */
    bool rounds;                    /* see lks_latent_form */
    lks_rope rope, compressed_rope; /* of the layers without a compressor, and with one */
    uint32_t n_draft_layers;        /* that follow the others in a GGUF, under the same names */
    lks_v4_layer_kind layers[LKS_V4_MAX_LAYERS];
} lks_v4_config;

/* config arrives zeroed. */
bool lks_v4_read_config(const lks_source *source, bool rounds, lks_v4_config *config, lks_error *err);

/* For the readers of each format. Problems are recorded in the settings. */

void lks_v4_read_json(const lks_settings *settings, lks_v4_config *config);
void lks_v4_read_gguf(const lks_source *source, const lks_settings *settings, lks_v4_config *config);
/* Refuses any other value than this one, which a missing key has too. */
void lks_v4_require(const lks_settings *settings, const char *key, uint32_t value);
uint32_t lks_v4_checked_ratio(const lks_settings *settings, uint32_t layer, double ratio);
float lks_v4_checked_limit(const lks_settings *settings, const char *key, double limit);

#endif
