/* The settings of Qwen's experts. Missing keys have the values of transformers, or of llama.cpp. */
#include <stdio.h>

#include "worker/model/experts.h"
#include "worker/model/llama/config.h"

#define MAX_COUNT (1u << 20)

static void leave_out_dense_layers(const lks_settings *settings, lks_llama_config *config) {
    const json_t *list = lks_setting(settings, "mlp_only_layers");
    bool is_valid = !list || json_is_array(list);
    for (size_t i = 0; is_valid && i < json_array_size(list); i++) {
        uint64_t layer;
        is_valid = lks_json_whole(json_array_get(list, i), &layer);
        if (is_valid && layer < config->n_layers)
            config->has_experts[layer] = false;
    }
    if (!is_valid)
        lks_settings_refuse(settings, LKS_EFORMAT, "mlp_only_layers is not a list of layer numbers");
}

static void read_config_json(const lks_settings *settings, lks_llama_config *config) {
    lks_expert_limits *shape = &config->experts;
    const char *count = lks_setting(settings, "num_local_experts") ? "num_local_experts" : "num_experts";
    uint32_t step = lks_setting_count(settings, "decoder_sparse_step", 1, 1, UINT32_MAX);
    shape->n_experts =
        lks_setting_count(settings, count, config->is_hybrid ? 256 : 128, config->is_hybrid, MAX_COUNT);
    shape->n_chosen = lks_setting_count(settings, "num_experts_per_tok", 8, 1, MAX_COUNT);
    shape->ffn =
        lks_setting_count(settings, "moe_intermediate_size", config->is_hybrid ? 512 : 768, 1, MAX_COUNT);
    config->normalizes_experts = config->is_hybrid || lks_setting_flag(settings, "norm_topk_prob", false);
    config->expert_scale = 1;
    for (uint32_t i = 0; i < config->n_layers; i++)
        config->has_experts[i] = shape->n_experts > 0 && (i + 1) % step == 0;
    leave_out_dense_layers(settings, config);
}

static void read_gguf(const lks_source *source, const lks_settings *settings, lks_llama_config *config) {
    static const char scale[] = "expert_weights_scale";
    lks_expert_limits *shape = &config->experts;
    shape->n_experts = lks_setting_count(settings, "expert_count", LKS_REQUIRED, 1, MAX_COUNT);
    shape->n_chosen = lks_setting_count(settings, "expert_used_count", LKS_REQUIRED, 1, MAX_COUNT);
    uint32_t share = config->ffn / shape->n_chosen;
    shape->ffn = lks_setting_count(settings, "expert_feed_forward_length",
                                   share ? (int64_t)share : LKS_REQUIRED, 1, MAX_COUNT);
    config->normalizes_experts = lks_setting_flag(settings, "expert_weights_norm", true);
    config->expert_scale =
        lks_setting_real(settings, scale, 0) == 0 ? 1 : (float)lks_setting_positive(settings, scale, 1);
    for (uint32_t i = 0; i < config->n_layers; i++) { /* No key says which layers are dense. */
        char dense[48];
        snprintf(dense, sizeof dense, "blk.%u.ffn_down.weight", i);
        config->has_experts[i] = !lks_source_find(source, dense);
    }
}

void lks_llama_read_mixture(const lks_source *source, const lks_settings *settings,
                            lks_llama_config *config) {
    if (source->format == LKS_FORMAT_GGUF)
        read_gguf(source, settings, config);
    else
        read_config_json(settings, config);
    config->experts.hidden = config->hidden;
    bool has_any = false;
    for (uint32_t i = 0; i < config->n_layers; i++)
        has_any |= config->has_experts[i];
    if (has_any)
        lks_check_experts(settings, &config->experts);
    else
        config->experts = (lks_expert_limits){0};
}
