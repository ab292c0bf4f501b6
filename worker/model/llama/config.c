#include "worker/model/llama/config.h"

#include <math.h>
#include <string.h>

#include "kernels/backend.h"

#define MAX_WIDTH (1u << 20)
#define MAX_HEADS 1024

typedef enum { LLAMA, MISTRAL, QWEN2, QWEN3, QWEN3_MOE, QWEN35, QWEN35_MOE, N_VARIANTS } variant;

/* With the values that transformers gives to keys that config.json leaves out. */
static const struct {
    const char *name;
    uint32_t context, head_dim;
    const char *model_types[2]; /* if config.json has other names for it */
} variants[N_VARIANTS] = {
    [LLAMA] = {"llama", 2048, 0, {NULL}},
    [MISTRAL] = {"mistral", 131072, 0, {NULL}},
    [QWEN2] = {"qwen2", 32768, 0, {NULL}},
    [QWEN3] = {"qwen3", 32768, 128, {NULL}},
    [QWEN3_MOE] = {"qwen3moe", 32768, 0, {"qwen3_moe"}},
    [QWEN35] = {"qwen35", 32768, 256, {"qwen3_5", "qwen3_5_text"}},
    [QWEN35_MOE] = {"qwen35moe", 32768, 256, {"qwen3_5_moe", "qwen3_5_moe_text"}},
};
#define DEFAULT_WINDOW 4096
#define DEFAULT_FIRST_WINDOW_LAYER 28

typedef struct {
    const char *layers, *hidden, *ffn, *heads, *kv_heads, *head_dim;
} dimension_keys;

static bool is_named(variant kind, const char *architecture) {
    for (size_t i = 0; i < LKS_COUNT(variants[kind].model_types) && variants[kind].model_types[i]; i++)
        if (strcmp(architecture, variants[kind].model_types[i]) == 0)
            return true;
    return strcmp(architecture, variants[kind].name) == 0;
}

static variant find_variant(const char *architecture) {
    variant kind = LLAMA;
    while (kind < N_VARIANTS && !is_named(kind, architecture))
        kind++;
    return kind;
}

bool lks_llama_knows(const char *architecture) {
    return find_variant(architecture) != N_VARIANTS;
}

/* A default head_dim of 0 divides the hidden size among the heads. */
static void read_dimensions(const lks_settings *settings, const dimension_keys *keys, uint32_t head_dim,
                            lks_llama_config *config) {
    config->n_layers = lks_setting_count(settings, keys->layers, LKS_REQUIRED, 1, LKS_LLAMA_MAX_LAYERS);
    config->hidden = lks_setting_count(settings, keys->hidden, LKS_REQUIRED, 1, MAX_WIDTH);
    config->ffn = lks_setting_count(settings, keys->ffn, LKS_REQUIRED, 1, MAX_WIDTH);
    config->n_heads = lks_setting_count(settings, keys->heads, LKS_REQUIRED, 1, MAX_HEADS);
    config->n_kv_heads = lks_setting_count(settings, keys->kv_heads, config->n_heads, 1, MAX_HEADS);
    config->head_dim = lks_setting_count(
        settings, keys->head_dim, head_dim ? head_dim : config->hidden / config->n_heads, 1, MAX_WIDTH);
    if (config->n_heads % config->n_kv_heads != 0)
        lks_settings_refuse(settings, LKS_EFORMAT,
                            "%u attention heads cannot share %u key-value heads evenly", config->n_heads,
                            config->n_kv_heads);
    if (config->head_dim == 0 || config->head_dim % 2 != 0 || config->head_dim > LKS_MAX_HEAD_DIM)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "heads are %u wide, but must be even and from 2 to %u", config->head_dim,
                            LKS_MAX_HEAD_DIM);
    else
        config->score_scale = (float)(1 / sqrt(config->head_dim));
}

static void refuse_experts(const lks_settings *settings) {
    static const char *const keys[] = {"num_local_experts", "num_experts", "expert_count"};
    for (size_t i = 0; i < LKS_COUNT(keys); i++) {
        uint32_t experts = lks_setting_count(settings, keys[i], 0, 0, UINT32_MAX);
        if (experts > 0)
            lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                                "a mixture of experts (%s is %u) is not supported in this architecture",
                                keys[i], experts);
    }
}

/* `whole` has the keys of a multimodal model around its text model's. */
static void check_plain_decoder(const lks_settings *whole, const lks_settings *settings,
                                const lks_llama_config *config) {
    const char *activation = lks_setting_text(settings, "hidden_act", "silu");
    const char *head = json_string_value(json_array_get(lks_setting(whole, "architectures"), 0));
    if (strcmp(activation, "silu") != 0 && strcmp(activation, "swish") != 0)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "activation \"%.40s\" is not supported (silu is)",
                            activation);
    if (!config->is_headless && head && !lks_ends_with(head, "ForCausalLM") &&
        !(config->is_hybrid && lks_ends_with(head, "ForConditionalGeneration")))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "architecture \"%.60s\" does not generate text",
                            head);
    if (!config->is_headless && !lks_setting_flag(settings, "is_causal", true))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "attention that is not causal is not supported");
}

static void read_config_windows(const lks_settings *settings, variant kind, lks_llama_config *config) {
    /* null is no window, but a missing key is the default one. */
    uint32_t fallback = json_object_get(settings->object, "sliding_window") ? 0 : DEFAULT_WINDOW;
    uint32_t window = lks_setting_count(settings, "sliding_window", fallback, 0, UINT32_MAX), first = 0;
    if (kind != MISTRAL)
        window = lks_setting_flag(settings, "use_sliding_window", false) ? window : 0;
    if (kind == QWEN2 || kind == QWEN3)
        first = lks_setting_count(settings, "max_window_layers", DEFAULT_FIRST_WINDOW_LAYER, 0, UINT32_MAX);
    bool slides[LKS_LLAMA_MAX_LAYERS];
    bool is_listed = lks_llama_read_layer_types(settings, config->n_layers, "sliding_attention", slides);
    for (uint32_t i = 0; i < config->n_layers; i++) {
        if (is_listed && slides[i] && window == 0)
            lks_settings_refuse(settings, LKS_EFORMAT, "layer %u is sliding_attention, but no window is set",
                                i);
        config->windows[i] = (is_listed ? slides[i] : i >= first) ? window : 0;
    }
}

static void read_config_json(const lks_settings *whole, const lks_settings *settings, variant kind,
                             lks_llama_config *config) {
    const char *ffn = kind == QWEN35_MOE ? "shared_expert_intermediate_size" : "intermediate_size";
    const dimension_keys keys = {"num_hidden_layers",   "hidden_size",         ffn,
                                 "num_attention_heads", "num_key_value_heads", "head_dim"};
    check_plain_decoder(whole, settings, config);
    read_dimensions(settings, &keys, variants[kind].head_dim, config);
    config->vocab =
        lks_setting_count(settings, "vocab_size", config->is_headless ? 0 : LKS_REQUIRED, 1, LKS_MAX_VOCAB);
    config->context =
        lks_setting_count(settings, "max_position_embeddings", variants[kind].context, 1, UINT32_MAX);
    config->norm_eps = (float)lks_setting_positive(settings, "rms_norm_eps", 1e-6);
    config->tied = lks_setting_flag(whole, "tie_word_embeddings", false) ||
                   lks_setting_flag(settings, "tie_word_embeddings", false);
    config->output_bias =
        (kind == LLAMA || config->qk_norm) && lks_setting_flag(settings, "attention_bias", false);
    config->qkv_bias = config->output_bias || kind == QWEN2;
    config->mlp_bias = kind == LLAMA && lks_setting_flag(settings, "mlp_bias", false);
    config->rope = lks_rope_from_config(settings, config->context);
    if (!config->is_hybrid && lks_rope_turned_share(settings, 1) != 1)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED, "a partial_rotary_factor of %g is not supported",
                            lks_rope_turned_share(settings, 1));
    if (kind != LLAMA && !config->is_hybrid)
        read_config_windows(settings, kind, config);
}

static void read_gguf_windows(const lks_source *source, const lks_settings *settings,
                              lks_llama_config *config) {
    uint32_t window = lks_setting_count(settings, "attention.sliding_window", 0, 0, UINT32_MAX);
    bool slides[LKS_LLAMA_MAX_LAYERS];
    memset(slides, true, sizeof slides);
    lks_llama_read_layer_flags(source, settings, config, "attention.sliding_window_pattern", false, slides);
    for (uint32_t i = 0; i < config->n_layers; i++)
        config->windows[i] = slides[i] ? window : 0;
}

static void require_head_dim(const lks_settings *settings, const char *key, uint32_t head_dim) {
    uint32_t width = lks_setting_count(settings, key, head_dim, 0, UINT32_MAX);
    if (width != head_dim)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "%s is %u, and only the heads' full width of %u is supported", key, width,
                            head_dim);
}

/* GGUF has no keys for biases or tying, and often none for the vocabulary: the tensors tell. */
static void infer_from_tensors(const lks_source *source, const lks_settings *settings,
                               lks_llama_config *config) {
    const lks_tensor *embedding = lks_source_find(source, "token_embd.weight");
    uint64_t rows = embedding ? embedding->shape[0] : 1;
    if (rows == 0 || rows > LKS_MAX_VOCAB)
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "the vocabulary has %llu tokens, but must have 1 to %u", (unsigned long long)rows,
                            LKS_MAX_VOCAB);
    config->vocab =
        config->is_headless ? lks_setting_count(settings, "vocab_size", 0, 1, LKS_MAX_VOCAB) : (uint32_t)rows;
    config->tied = true;
    config->qkv_bias = lks_source_find(source, "blk.0.attn_q.bias") != NULL;
    config->output_bias = lks_source_find(source, "blk.0.attn_output.bias") != NULL;
    config->mlp_bias = lks_source_find(source, "blk.0.ffn_down.bias") != NULL;
}

static void read_gguf(const lks_source *source, const lks_settings *settings, variant kind,
                      lks_llama_config *config) {
    const char *ffn = kind == QWEN35_MOE ? "expert_shared_feed_forward_length" : "feed_forward_length";
    const dimension_keys keys = {"block_count",          "embedding_length",        ffn,
                                 "attention.head_count", "attention.head_count_kv", "attention.key_length"};
    if (kind == MISTRAL) /* No convention says how such a file would order its rows. */
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "unknown architecture \"mistral\": in a GGUF, a Mistral model is \"llama\"");
    if (!config->is_headless && !lks_setting_flag(settings, "attention.causal", true))
        lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                            "attention.causal is false: this model does not generate text");
    read_dimensions(settings, &keys, 0, config);
    require_head_dim(settings, "attention.value_length", config->head_dim);
    if (!config->is_hybrid)
        require_head_dim(settings, "rope.dimension_count", config->head_dim);
    config->context = lks_setting_count(settings, "context_length", LKS_REQUIRED, 1, UINT32_MAX);
    config->norm_eps =
        (float)lks_setting_positive(settings, "attention.layer_norm_rms_epsilon", LKS_REQUIRED);
    config->paired_rows = kind == LLAMA;
    config->rope = lks_rope_from_gguf(settings, "linear", config->context);
    infer_from_tensors(source, settings, config);
    read_gguf_windows(source, settings, config);
}

static bool read_config(const lks_source *source, variant kind, lks_llama_config *config, lks_error *err) {
    lks_error problem;
    const lks_settings whole = lks_source_settings(source, &problem);
    bool is_gguf = source->format == LKS_FORMAT_GGUF, is_mixture = kind == QWEN3_MOE || kind == QWEN35_MOE;
    config->is_hybrid = kind == QWEN35 || kind == QWEN35_MOE;
    lks_settings settings = config->is_hybrid && lks_setting(&whole, "text_config")
                                ? lks_setting_group(&whole, "text_config")
                                : whole;
    if (is_gguf)
        settings.prefix = config->architecture;
    config->qk_norm = kind == QWEN3 || kind == QWEN3_MOE || config->is_hybrid;
    if (!is_mixture)
        refuse_experts(&settings);
    if (is_gguf)
        read_gguf(source, &settings, kind, config);
    else
        read_config_json(&whole, &settings, kind, config);
    if (config->is_hybrid)
        lks_llama_read_hybrid(source, &settings, config);
    if (is_mixture)
        lks_llama_read_mixture(source, &settings, config);
    config->context = lks_rope_context(&config->rope, config->context);
    return lks_settings_check(&settings, err);
}

bool lks_llama_read_config(const lks_source *source, const char *architecture, lks_llama_config *config,
                           lks_error *err) {
    variant kind = find_variant(architecture);
    if (kind == N_VARIANTS)
        return lks_fail(err, LKS_EINTERNAL, "\"%s\" is not in the Llama family", architecture);
    config->architecture = variants[kind].name;
    if (!read_config(source, kind, config, err))
        return false;
    for (uint32_t i = 0; i < config->n_layers; i++) /* A window that hides nothing is none. */
        config->windows[i] = config->windows[i] < config->context ? config->windows[i] : 0;
    return true;
}

bool lks_llama_read_headless_config(const lks_source *source, const char *architecture,
                                    lks_llama_config *config, lks_error *err) {
    config->architecture = architecture;
    config->is_headless = true;
    return read_config(source, QWEN3, config, err);
}
