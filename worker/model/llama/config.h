/* worker/model/llama/config.h: the settings of Llama, Mistral, and Qwen from 2 to 3.6, from either format. */
#ifndef LKS_WORKER_MODEL_LLAMA_CONFIG_H
#define LKS_WORKER_MODEL_LLAMA_CONFIG_H

#include "kernels/experts.h"
#include "kernels/recurrence.h"
#include "worker/format/source.h"
#include "worker/model/rope.h"

#define LKS_LLAMA_MAX_LAYERS 1024

typedef struct {
    const char *architecture; /* static */
    uint32_t n_layers, hidden, ffn, n_heads, n_kv_heads, head_dim, vocab, context;
    float norm_eps, score_scale;
    bool qkv_bias, output_bias, mlp_bias, qk_norm;
    bool tied;        /* the embedding serves as the head if the files have none */
    bool is_headless; /* it has no embedding or head, and no "model." before its names */
    bool paired_rows; /* see lks_weight_name */
    lks_rope rope;
    uint32_t windows[LKS_LLAMA_MAX_LAYERS]; /* 0 is full attention */
    lks_expert_limits experts;              /* zero unless some layer has them */
    float expert_scale;
    bool normalizes_experts;
    bool has_experts[LKS_LLAMA_MAX_LAYERS]; /* in place of its MLP, which in a hybrid stays as a shared expert
                                             */

    bool is_hybrid; /* Qwen3.5 or 3.6. Without it, the rest is zero. */
    lks_recurrent_shape recurrence;
    uint32_t n_unturned;                     /* as in lks_attention */
    uint32_t n_mtp_layers;                   /* that a GGUF has after the others */
    bool is_recurrent[LKS_LLAMA_MAX_LAYERS]; /* in place of its attention */
} lks_llama_config;

bool lks_llama_knows(const char *architecture);
/* config arrives zeroed, and architecture is one that lks_llama_knows. */
bool lks_llama_read_config(const lks_source *source, const char *architecture, lks_llama_config *config,
                           lks_error *err);
/* The same for Qwen3 layers without tables, whose GGUF keys follow `architecture`, which is static. vocab is
 * 0 unless it is stated. */
bool lks_llama_read_headless_config(const lks_source *source, const char *architecture,
                                    lks_llama_config *config, lks_error *err);

/* These read the settings of a hybrid and of experts, after the other dimensions, and record problems in
 * them. */
void lks_llama_read_hybrid(const lks_source *source, const lks_settings *settings, lks_llama_config *config);
void lks_llama_read_mixture(const lks_source *source, const lks_settings *settings, lks_llama_config *config);

/* Each leaves its array alone if the file has no such list, which the first returns false for. The other
 * layers of config.json's list must be full_attention. `name` is a GGUF key after the architecture. */
bool lks_llama_read_layer_types(const lks_settings *settings, uint32_t n_layers, const char *marked_type,
                                bool *is_marked);
void lks_llama_read_layer_flags(const lks_source *source, const lks_settings *settings,
                                const lks_llama_config *config, const char *name, bool may_be_longer,
                                bool *flags);

#endif
