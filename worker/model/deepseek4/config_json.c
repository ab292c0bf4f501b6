/* config.json as DeepSeek publishes it and as transformers saves it. Missing keys have the latter's values.
 */
#include <math.h>
#include <string.h>

#include "worker/format/scaled.h"
#include "worker/model/deepseek4/config.h"

static void require_text(const lks_settings *settings, const char *key, const char *value) {
    const char *found = lks_setting_text(settings, key, value);
    if (strcmp(found, value) != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "%s is \"%.40s\", and only \"%s\" is supported", key,
                            found, value);
}

static void check_variant(const lks_settings *settings) {
    const char *head = json_string_value(json_array_get(lks_setting(settings, "architectures"), 0));
    if (head && !lks_ends_with(head, "ForCausalLM"))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "architecture \"%.60s\" does not generate text",
                            head);
    require_text(settings, "hidden_act", "silu");
    require_text(settings, "scoring_func", "sqrtsoftplus");
    require_text(settings, "topk_method", "noaux_tc");
    lks_settings quantization = lks_setting_group(settings, "quantization_config");
    const json_t *tile = lks_setting(&quantization, "weight_block_size");
    if (tile && (json_number_value(json_array_get(tile, 0)) != LKS_FP8_TILE ||
                 json_number_value(json_array_get(tile, 1)) != LKS_FP8_TILE))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "only a weight_block_size of [%u, %u] is supported",
                            LKS_FP8_TILE, LKS_FP8_TILE);
}

/* NULL if the key is missing. Entries past the last layer are a drafter's. */
static const json_t *layer_list(const lks_settings *settings, const char *key, uint32_t n_layers) {
    const json_t *list = lks_setting(settings, key);
    if (list && json_array_size(list) < n_layers)
        lks_settings_refuse(settings, LKS_EFORMAT, "%s has %zu entries for %u layers", key,
                            json_array_size(list), n_layers);
    return list;
}

static const char *text_at(const json_t *list, uint32_t layer) {
    const char *text = json_string_value(json_array_get(list, layer));
    return text ? text : "";
}

static double ratio_of_type(const lks_settings *settings, const char *type) {
    lks_settings rates = lks_setting_group(settings, "compress_rates");
    bool is_indexed = strcmp(type, "compressed_sparse_attention") == 0;
    if (strcmp(type, "sliding_attention") == 0)
        return 0;
    if (!is_indexed && strcmp(type, "heavily_compressed_attention") != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "layer type \"%.40s\" is not supported", type);
    uint32_t ratio = is_indexed ? LKS_INDEXED_RATIO : LKS_V4_HEAVY_RATIO;
    lks_v4_require(&rates, type, ratio);
    lks_v4_require(settings, is_indexed ? "compress_rate_csa" : "compress_rate_hca", ratio);
    return ratio;
}

static void read_ratios(const lks_settings *settings, lks_v4_config *config) {
    const json_t *types = layer_list(settings, "layer_types", config->n_layers);
    const json_t *ratios = types ? NULL : layer_list(settings, "compress_ratios", config->n_layers);
    if (!types && !ratios)
        lks_settings_refuse(settings, LKS_EFORMAT, "compress_ratios and layer_types are both missing");
    for (uint32_t i = 0; i < config->n_layers; i++) {
        const json_t *ratio = json_array_get(ratios, i);
        config->layers[i].ratio = lks_v4_checked_ratio(settings, i,
                                                       types ? ratio_of_type(settings, text_at(types, i))
                                                       : json_is_number(ratio) ? json_number_value(ratio)
                                                                               : NAN);
    }
}

static void read_routing(const lks_settings *settings, lks_v4_config *config) {
    const json_t *types = layer_list(settings, "mlp_layer_types", config->n_layers);
    uint32_t n_hashed = lks_setting_count(settings, "num_hash_layers", 3, 0, UINT32_MAX);
    float limit =
        lks_v4_checked_limit(settings, "swiglu_limit", lks_setting_real(settings, "swiglu_limit", 10));
    config->expert_scale = (float)lks_setting_positive(settings, "routed_scaling_factor", 1.5);
    config->normalizes_experts = lks_setting_flag(settings, "norm_topk_prob", true);
    for (uint32_t i = 0; i < config->n_layers; i++) {
        lks_v4_layer_kind *layer = &config->layers[i];
        layer->is_hashed = types ? strcmp(text_at(types, i), "hash_moe") == 0 : i < n_hashed;
        layer->limit = layer->shared_limit = limit;
        if (types && !layer->is_hashed && strcmp(text_at(types, i), "moe") != 0)
            lks_settings_refuse(settings, LKS_EUNSUPPORTED, "MLP layer type \"%.40s\" is not supported",
                                text_at(types, i));
    }
}

/* V4 leaves out YaRN's gain. */
static lks_rope read_rope(const lks_settings *settings, const lks_settings *group, double theta,
                          uint32_t context) {
    double gain = lks_setting_real(group, "attention_factor", 1);
    if (gain != 1)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "attention_factor is %g, and only 1 is supported",
                            gain);
    return lks_rope_from_group(settings, group, theta, context);
}

static void read_ropes(const lks_settings *settings, lks_v4_config *config) {
    lks_settings all = lks_setting_group(settings, "rope_scaling");
    if (json_object_size(all.object) == 0)
        all = lks_setting_group(settings, "rope_parameters");
    lks_settings plain = lks_setting_group(&all, "main"), scaled = lks_setting_group(&all, "compress");
    double theta = lks_setting_positive(settings, "rope_theta", 1e4);
    double scaled_theta = lks_setting_positive(settings, "compress_rope_theta", 1.6e5);
    config->rope =
        read_rope(settings, &plain, lks_setting_positive(&plain, "rope_theta", theta), config->context);
    config->compressed_rope =
        read_rope(settings, scaled.object ? &scaled : &all,
                  lks_setting_positive(&scaled, "rope_theta", scaled_theta), config->context);

    static const char partial[] = "partial_rotary_factor";
    uint32_t width = lks_setting_count(settings, "qk_rope_head_dim", config->head_dim / 8, 0, UINT32_MAX);
    double share = lks_setting_positive(lks_setting(&plain, partial) ? &plain : settings, partial, 0);
    config->rotated_dim = share > 0 ? (uint32_t)(config->head_dim * fmin(share, 2)) : width;
}

void lks_v4_read_json(const lks_settings *settings, lks_v4_config *config) {
    check_variant(settings);
    config->vocab = lks_setting_count(settings, "vocab_size", LKS_REQUIRED, 1, LKS_MAX_VOCAB);
    config->context =
        lks_setting_count(settings, "max_position_embeddings", LKS_V4_USUAL_CONTEXT, 1, UINT32_MAX);
    config->mixer_eps = (float)lks_setting_positive(settings, "hc_eps", 1e-6);
    config->norm_eps = (float)lks_setting_positive(settings, "rms_norm_eps", 1e-6);
    config->tied = lks_setting_flag(settings, "tie_word_embeddings", false);
    read_ratios(settings, config);
    read_routing(settings, config);
    read_ropes(settings, config);
}
