/* The settings that Qwen3.5 and 3.6 add. Missing keys have the values of transformers, or of llama.cpp. */
#include "worker/model/llama/config.h"

#define USUAL_INTERVAL 4
#define USUAL_TURNED_SHARE 0.25

static void space_evenly(const lks_settings *settings, lks_llama_config *config) {
    uint32_t interval = lks_setting_count(settings, "full_attention_interval", USUAL_INTERVAL, 1, UINT32_MAX);
    for (uint32_t i = 0; i < config->n_layers; i++)
        config->is_recurrent[i] = (i + 1) % interval != 0;
}

/* Returns how many elements of a head RoPE turns. */
static uint32_t read_config_json(const lks_settings *settings, lks_llama_config *config) {
    lks_recurrent_shape *shape = &config->recurrence;
    shape->n_key_heads = lks_setting_count(settings, "linear_num_key_heads", 16, 1, LKS_MAX_RECURRENT_HEADS);
    shape->n_heads = lks_setting_count(settings, "linear_num_value_heads", 32, 1, LKS_MAX_RECURRENT_HEADS);
    shape->key_dim = lks_setting_count(settings, "linear_key_head_dim", 128, 1, LKS_MAX_RECURRENT_DIM);
    shape->value_dim = lks_setting_count(settings, "linear_value_head_dim", 128, 1, LKS_MAX_RECURRENT_DIM);
    shape->conv_taps = lks_setting_count(settings, "linear_conv_kernel_dim", 4, 1, LKS_MAX_CONV_TAPS);
    lks_llama_read_layer_types(settings, config->n_layers, "linear_attention", config->is_recurrent);
    double share = lks_rope_turned_share(settings, USUAL_TURNED_SHARE);
    return (uint32_t)(config->head_dim * fmin(share, 2));
}

static uint32_t read_gguf(const lks_source *source, const lks_settings *settings, lks_llama_config *config) {
    lks_recurrent_shape *shape = &config->recurrence;
    shape->n_key_heads =
        lks_setting_count(settings, "ssm.group_count", LKS_REQUIRED, 1, LKS_MAX_RECURRENT_HEADS);
    shape->n_heads =
        lks_setting_count(settings, "ssm.time_step_rank", LKS_REQUIRED, 1, LKS_MAX_RECURRENT_HEADS);
    shape->key_dim = lks_setting_count(settings, "ssm.state_size", LKS_REQUIRED, 1, LKS_MAX_RECURRENT_DIM);
    shape->value_dim = lks_setting_count(settings, "ssm.inner_size", LKS_REQUIRED, shape->n_heads,
                                         shape->n_heads * LKS_MAX_RECURRENT_DIM) /
                       shape->n_heads;
    shape->conv_taps = lks_setting_count(settings, "ssm.conv_kernel", LKS_REQUIRED, 1, LKS_MAX_CONV_TAPS);
    shape->is_tiled = true;
    config->n_mtp_layers = lks_setting_count(settings, "nextn_predict_layers", 0, 0, config->n_layers - 1);
    config->n_layers -= config->n_mtp_layers;
    /* The list also counts the MTP layers, which come last. */
    lks_llama_read_layer_flags(source, settings, config, "attention.recurrent_layers", true,
                               config->is_recurrent);
    return lks_setting_count(settings, "rope.dimension_count", config->head_dim, 0, UINT32_MAX);
}

void lks_llama_read_hybrid(const lks_source *source, const lks_settings *settings, lks_llama_config *config) {
    const lks_recurrent_shape *shape = &config->recurrence;
    space_evenly(settings, config);
    uint32_t n_turned = source->format == LKS_FORMAT_GGUF ? read_gguf(source, settings, config)
                                                          : read_config_json(settings, config);
    if (n_turned == 0 || n_turned % 2 != 0 || n_turned > config->head_dim)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "RoPE is to turn %u elements of a head, but that must be even and from 2 to %u",
                            n_turned, config->head_dim);
    else
        config->n_unturned = config->head_dim - n_turned;
    if (shape->n_heads % shape->n_key_heads != 0)
        lks_settings_refuse(settings, LKS_EFORMAT,
                            "DeltaNet's %u value heads cannot share %u key heads evenly", shape->n_heads,
                            shape->n_key_heads);
    if (shape->key_dim % LKS_RECURRENT_CHAINS != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "DeltaNet's keys are %u wide, but must be a multiple of %u", shape->key_dim,
                            LKS_RECURRENT_CHAINS);
}
