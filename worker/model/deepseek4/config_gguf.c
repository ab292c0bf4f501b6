/* The keys of ds4's and llama.cpp's GGUFs that config.json has in another form. */
#include <stdio.h>

#include "worker/format/gguf_value.h"
#include "worker/model/deepseek4/config.h"

#define SQRT_SOFTPLUS 4 /* as llama.cpp numbers the gating functions */

static bool has_tensor(const lks_source *source, uint32_t layer, const char *suffix) {
    char name[64];
    snprintf(name, sizeof name, "blk.%u.%s", layer, suffix);
    return lks_source_find(source, name) != NULL;
}

/* Files state nextn_predict_layers whether or not block_count includes them. */
static void leave_out_draft_layers(const lks_source *source, const lks_settings *settings,
                                   lks_v4_config *config) {
    uint32_t stated = lks_setting_count(settings, "nextn_predict_layers", 0, 0, UINT32_MAX);
    if (stated > 0 && stated < config->n_layers &&
        has_tensor(source, config->n_layers - stated, "nextn.eh_proj.weight")) {
        config->n_draft_layers = stated;
        config->n_layers -= stated;
    }
}

/* One number for all layers, or a list that may go on to a drafter's. */
static void read_each_layer(const lks_source *source, const lks_settings *settings, const char *key,
                            uint32_t n_layers, double *out) {
    const json_t *value = lks_setting(settings, key);
    lks_buffer list = {0};
    char full[96];
    snprintf(full, sizeof full, "%s.%s", settings->prefix, key);
    if (!value)
        lks_settings_refuse(settings, LKS_EFORMAT, "%s is missing", full);
    if (!json_is_number(value) && settings->problem->code == LKS_OK &&
        lks_gguf_doubles(source, full, &list, settings->problem) && list.size / sizeof *out < n_layers)
        lks_settings_refuse(settings, LKS_EFORMAT, "%s has %zu entries for %u layers", full,
                            list.size / sizeof *out, n_layers);
    for (uint32_t i = 0; i < n_layers; i++)
        out[i] = i < list.size / sizeof *out ? ((const double *)list.data)[i] : json_number_value(value);
    lks_buffer_free(&list);
}

static void read_layers(const lks_source *source, const lks_settings *settings, lks_v4_config *config) {
    static const char routed[] = "swiglu_clamp_exp";
    const char *shared = lks_setting(settings, "swiglu_clamp_shexp") ? "swiglu_clamp_shexp" : routed;
    double ratios[LKS_V4_MAX_LAYERS], limits[LKS_V4_MAX_LAYERS], shared_limits[LKS_V4_MAX_LAYERS];
    uint32_t n_layers = config->n_layers;
    uint32_t n_hashed = lks_setting_count(settings, "hash_layer_count", LKS_REQUIRED, 0, UINT32_MAX);
    read_each_layer(source, settings, "attention.compress_ratios", n_layers, ratios);
    read_each_layer(source, settings, routed, n_layers, limits);
    read_each_layer(source, settings, shared, n_layers, shared_limits);
    for (uint32_t i = 0; i < n_layers; i++)
        config->layers[i] = (lks_v4_layer_kind){
            .ratio = lks_v4_checked_ratio(settings, i, ratios[i]),
            .is_hashed = i < n_hashed,
            .limit = lks_v4_checked_limit(settings, routed, limits[i]),
            .shared_limit = lks_v4_checked_limit(settings, shared, shared_limits[i]),
        };
}

/* ds4's files name no type of scaling. It applies only where there is a compressor, and without a gain. */
static void read_ropes(const lks_settings *settings, lks_v4_config *config) {
    lks_rope *scaled = &config->compressed_rope;
    config->rotated_dim = lks_setting_count(settings, "rope.dimension_count", LKS_REQUIRED, 0, UINT32_MAX);
    *scaled = lks_rope_from_gguf(settings, "yarn", config->context);
    config->rope = (lks_rope){.theta = scaled->theta, .factor = 1};
    scaled->theta = lks_setting_positive(settings, "attention.compress_rope_freq_base", LKS_REQUIRED);
    if (scaled->theta <= 1)
        lks_settings_refuse(settings, LKS_EFORMAT, "the RoPE base is %g, but must be above 1", scaled->theta);
}

static uint32_t read_vocab(const lks_source *source, const lks_settings *settings) {
    const lks_tensor *embedding = lks_source_find(source, "token_embd.weight");
    uint64_t rows = embedding ? embedding->shape[0] : 1;
    return lks_setting_count(settings, "vocab_size",
                             rows > 0 && rows <= LKS_MAX_VOCAB ? (int64_t)rows : LKS_REQUIRED, 1,
                             LKS_MAX_VOCAB);
}

void lks_v4_read_gguf(const lks_source *source, const lks_settings *settings, lks_v4_config *config) {
    lks_v4_require(settings, "attention.value_length", config->head_dim);
    lks_v4_require(settings, "expert_gating_func", SQRT_SOFTPLUS);
    config->vocab = read_vocab(source, settings);
    config->context = lks_setting_count(settings, "context_length", LKS_V4_USUAL_CONTEXT, 1, UINT32_MAX);
    config->expert_scale = (float)lks_setting_positive(settings, "expert_weights_scale", LKS_REQUIRED);
    config->normalizes_experts = lks_setting_flag(settings, "expert_weights_norm", true);
    config->mixer_eps = (float)lks_setting_positive(settings, "hyper_connection.epsilon", 1e-6);
    config->norm_eps = (float)lks_setting_positive(settings, "attention.layer_norm_rms_epsilon", 1e-6);
    leave_out_draft_layers(source, settings, config);
    read_layers(source, settings, config);
    read_ropes(settings, config);
}
