#include "worker/model/deepseek4/config.h"

#include <float.h>

#include "kernels/rounding.h"
#include "worker/model/experts.h"

#define MAX_WIDTH (1u << 16)
#define MAX_HEADS 1024
#define GROUP_COL_STEP 128 /* of a grouped matmul */

void lks_v4_require(const lks_settings *settings, const char *key, uint32_t value) {
    uint32_t found = lks_setting_count(settings, key, value, 0, UINT32_MAX);
    if (found != value)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "%s is %u, and only %u is supported", key, found,
                            value);
}

uint32_t lks_v4_checked_ratio(const lks_settings *settings, uint32_t layer, double ratio) {
    if (ratio == 0 || ratio == LKS_INDEXED_RATIO || ratio == LKS_V4_HEAVY_RATIO)
        return (uint32_t)ratio;
    lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                        "layer %u has a compression ratio of %g, and only 0, %u and %u are supported%s",
                        layer, ratio, LKS_INDEXED_RATIO, LKS_V4_HEAVY_RATIO,
                        ratio == 1 || ratio == 2 ? " (DeepSeek V4.1 is another architecture)" : "");
    return 0;
}

float lks_v4_checked_limit(const lks_settings *settings, const char *key, double limit) {
    if (limit >= 0 && limit <= FLT_MAX)
        return (float)limit;
    lks_settings_refuse(settings, LKS_EFORMAT, "%s is %g, but must be positive, or 0 for no limit", key,
                        limit);
    return 0;
}

/* The sizes that both formats state, each under its own key. */
static void read_sizes(const lks_settings *settings, bool is_gguf, lks_v4_config *config) {
    const struct {
        uint32_t *value, most;
        const char *json, *gguf;
    } sizes[] = {
        {&config->n_layers, LKS_V4_MAX_LAYERS, "num_hidden_layers", "block_count"},
        {&config->hidden, MAX_WIDTH, "hidden_size", "embedding_length"},
        {&config->n_heads, MAX_HEADS, "num_attention_heads", "attention.head_count"},
        {&config->head_dim, LKS_MAX_LATENT_DIM, "head_dim", "attention.key_length"},
        {&config->q_rank, MAX_WIDTH, "q_lora_rank", "attention.q_lora_rank"},
        {&config->n_groups, LKS_MAX_MATMUL_PARTS, "o_groups", "attention.output_group_count"},
        {&config->group_rank, MAX_WIDTH, "o_lora_rank", "attention.output_lora_rank"},
        {&config->window, LKS_KV_CHECKPOINT_ROWS, "sliding_window", "attention.sliding_window"},
        {&config->index_heads, LKS_MAX_INDEX_HEADS, "index_n_heads", "attention.indexer.head_count"},
        {&config->index_chosen, MAX_WIDTH, "index_topk", "attention.indexer.top_k"},
        {&config->experts.n_experts, MAX_WIDTH, "n_routed_experts", "expert_count"},
        {&config->experts.n_chosen, MAX_WIDTH, "num_experts_per_tok", "expert_used_count"},
        {&config->experts.ffn, MAX_WIDTH, "moe_intermediate_size", "expert_feed_forward_length"},
        {&config->mixer_iterations, 1000, "hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"},
    };
    for (size_t i = 0; i < LKS_COUNT(sizes); i++)
        *sizes[i].value = lks_setting_count(settings, is_gguf ? sizes[i].gguf : sizes[i].json, LKS_REQUIRED,
                                            1, sizes[i].most);
    config->experts.hidden = config->hidden;
    lks_v4_require(settings, is_gguf ? "attention.head_count_kv" : "num_key_value_heads", 1);
    lks_v4_require(settings, is_gguf ? "attention.indexer.key_length" : "index_head_dim", LKS_INDEX_DIM);
    lks_v4_require(settings, is_gguf ? "expert_shared_count" : "n_shared_experts", 1);
    lks_v4_require(settings, is_gguf ? "hyper_connection.count" : "hc_mult", LKS_STREAMS);
    const char *groups = is_gguf ? "expert_group_count" : "n_group";
    if (lks_setting_count(settings, groups, 0, 0, UINT32_MAX) > 1)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "groups of experts (%s) are not supported", groups);
}

static void check_heads(const lks_settings *settings, const lks_v4_config *config) {
    if (config->head_dim % LKS_FP8_GROUP != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "heads are %u wide, but must be a multiple of %u",
                            config->head_dim, LKS_FP8_GROUP);
    if (config->rotated_dim == 0 || config->rotated_dim % 2 != 0 || config->rotated_dim > LKS_MAX_ROTATED_DIM)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "RoPE turns %u elements of a head, but they must be even and from 2 to %u",
                            config->rotated_dim, LKS_MAX_ROTATED_DIM);
    if (config->rounds && config->rotated_dim % LKS_FP8_GROUP != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "RoPE turns %u elements of a head, which leaves no whole FP8 groups of %u: use "
                            "--kv-rounding off",
                            config->rotated_dim, LKS_FP8_GROUP);
    if (config->n_heads * config->head_dim % (config->n_groups * GROUP_COL_STEP) != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "%u heads of %u do not make %u output groups of a multiple of %u",
                            config->n_heads, config->head_dim, config->n_groups, GROUP_COL_STEP);
}

bool lks_v4_read_config(const lks_source *source, bool rounds, lks_v4_config *config, lks_error *err) {
    lks_error problem;
    lks_settings settings = lks_source_settings(source, &problem);
    bool is_gguf = source->format == LKS_FORMAT_GGUF;
    settings.prefix = is_gguf ? LKS_V4_GGUF_ARCHITECTURE : NULL;
    config->rounds = rounds;
    read_sizes(&settings, is_gguf, config);
    if (is_gguf)
        lks_v4_read_gguf(source, &settings, config);
    else
        lks_v4_read_json(&settings, config);
    config->context = lks_rope_context(&config->compressed_rope, config->context);
    check_heads(&settings, config);
    lks_check_experts(&settings, &config->experts);
    return lks_settings_check(&settings, err);
}
