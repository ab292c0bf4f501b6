#include "worker/model/llama/tensors.h"

#include <math.h>
#include <stdio.h>

#include "worker/model/experts.h"

#define NO_LAYER UINT32_MAX

typedef enum {
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    ATTENTION_NORM,
    Q,
    K,
    V,
    Q_NORM,
    K_NORM,
    OUTPUT,
    MLP_NORM,
    GATE,
    UP,
    DOWN,
    ROUTER,
    SHARED_GATE,
    SHARED_UP,
    SHARED_WEIGHT,
    SHARED_DOWN,
    DELTA_QKV,
    DELTA_Z,
    DELTA_STRENGTH,
    DELTA_STEP,
    DELTA_CONV,
    DELTA_RATE,
    DELTA_STEP_BIAS,
    DELTA_NORM,
    DELTA_OUTPUT,
} module;

static const struct {
    const char *gguf, *hugging_face;
} module_names[] = {
    [EMBEDDING] = {"token_embd", "embed_tokens"},
    [FINAL_NORM] = {"output_norm", "norm"},
    [HEAD] = {"output", "lm_head"},
    [ATTENTION_NORM] = {"attn_norm", "input_layernorm"},
    [Q] = {"attn_q", "self_attn.q_proj"},
    [K] = {"attn_k", "self_attn.k_proj"},
    [V] = {"attn_v", "self_attn.v_proj"},
    [Q_NORM] = {"attn_q_norm", "self_attn.q_norm"},
    [K_NORM] = {"attn_k_norm", "self_attn.k_norm"},
    [OUTPUT] = {"attn_output", "self_attn.o_proj"},
    [MLP_NORM] = {"ffn_norm", "post_attention_layernorm"},
    [GATE] = {"ffn_gate", "mlp.gate_proj"},
    [UP] = {"ffn_up", "mlp.up_proj"},
    [DOWN] = {"ffn_down", "mlp.down_proj"},
    [ROUTER] = {"ffn_gate_inp", "mlp.gate"},
    [SHARED_GATE] = {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    [SHARED_UP] = {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    [SHARED_WEIGHT] = {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    [SHARED_DOWN] = {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
    [DELTA_QKV] = {"attn_qkv", "linear_attn.in_proj_qkv"},
    [DELTA_Z] = {"attn_gate", "linear_attn.in_proj_z"},
    [DELTA_STRENGTH] = {"ssm_beta", "linear_attn.in_proj_b"},
    [DELTA_STEP] = {"ssm_alpha", "linear_attn.in_proj_a"},
    [DELTA_CONV] = {"ssm_conv1d", "linear_attn.conv1d"},
    [DELTA_RATE] = {"ssm_a", "linear_attn.A_log"},
    [DELTA_STEP_BIAS] = {"ssm_dt.bias", "linear_attn.dt_bias"},
    [DELTA_NORM] = {"ssm_norm", "linear_attn.norm"},
    [DELTA_OUTPUT] = {"ssm_out", "linear_attn.out_proj"},
};

typedef struct {
    const lks_llama_config *config;
    lks_weights *weights;
    const char *root; /* what comes before every name but the head's */
    uint32_t layer;
} requester;

static bool is_gguf(const requester *at) {
    return at->weights->source->format == LKS_FORMAT_GGUF;
}

static uint32_t rows_of(const lks_llama_config *config, module which) {
    switch (which) {
    case EMBEDDING:
    case HEAD:
        return config->vocab;
    case Q:
        return config->n_heads * config->head_dim * (config->is_hybrid ? 2 : 1);
    case K:
    case V:
        return config->n_kv_heads * config->head_dim;
    case Q_NORM:
    case K_NORM:
        return config->head_dim;
    case GATE:
    case UP:
    case SHARED_GATE:
    case SHARED_UP:
        return config->ffn;
    case ROUTER:
        return config->experts.n_experts;
    case SHARED_WEIGHT:
        return 1;
    case DELTA_QKV:
    case DELTA_CONV:
        return lks_size_recurrence(config->recurrence).conv_cols;
    case DELTA_Z:
        return lks_size_recurrence(config->recurrence).value_cols;
    case DELTA_STRENGTH:
    case DELTA_STEP:
    case DELTA_RATE:
    case DELTA_STEP_BIAS:
        return config->recurrence.n_heads;
    case DELTA_NORM:
        return config->recurrence.value_dim;
    default:
        return config->hidden;
    }
}

static lks_weight_name name_of(const requester *at, module which, const char *suffix) {
    bool gguf = is_gguf(at);
    const char *base = gguf ? module_names[which].gguf : module_names[which].hugging_face;
    if (gguf && which == MLP_NORM && at->config->is_hybrid)
        base = "post_attention_norm";
    lks_weight_name name = {
        .rows = rows_of(at->config, which),
        .is_never_quantized =
            which == ROUTER || which == SHARED_WEIGHT || which == DELTA_STRENGTH || which == DELTA_STEP,
        .paired_head_dim = at->config->paired_rows && (which == Q || which == K) ? at->config->head_dim : 0,
    };
    const char *root = which == HEAD ? "" : at->root;
    if (at->layer == NO_LAYER)
        snprintf(name.name, sizeof name.name, "%s%s%s", root, base, suffix);
    else
        snprintf(name.name, sizeof name.name, "%s%s.%u.%s%s", root, gguf ? "blk" : "layers", at->layer, base,
                 suffix);
    return name;
}

/* A hybrid's folder stores most norms less one. */
static void request_norm(const requester *at, module which, const float **slot) {
    lks_weight_name name = name_of(at, which, ".weight");
    name.change = at->config->is_hybrid && !is_gguf(at) && which != DELTA_NORM ? LKS_PLUS_ONE : LKS_AS_STORED;
    lks_weights_vector(at->weights, &name, 1, slot);
}

/* The modules from first to last become one matmul. */
static void request_matmul(const requester *at, module first, module last, uint32_t cols, bool has_bias,
                           lks_matmul *matmul) {
    lks_weight_name biases[LKS_MAX_MATMUL_PARTS];
    matmul->n_parts = last - first + 1;
    for (uint32_t i = 0; i < matmul->n_parts; i++) {
        lks_weights_matrix(at->weights, name_of(at, first + i, ".weight"), cols, &matmul->parts[i]);
        biases[i] = name_of(at, first + i, ".bias");
    }
    if (has_bias)
        lks_weights_vector(at->weights, biases, matmul->n_parts, &matmul->bias);
}

static void request_mixture(const requester *at, lks_llama_layer *layer) {
    const lks_llama_config *config = at->config;
    char prefix[48];
    snprintf(prefix, sizeof prefix, "%s%s.%u.", at->root, is_gguf(at) ? "blk" : "layers", at->layer);
    request_matmul(at, ROUTER, config->is_hybrid ? SHARED_WEIGHT : ROUTER, config->hidden, false,
                   &layer->mlp);
    lks_request_experts(at->weights, prefix, &config->experts, &layer->mixture);
    if (config->is_hybrid)
        request_matmul(at, SHARED_DOWN, SHARED_DOWN, config->ffn, false, &layer->down);
}

static void request_attention(const requester *at, lks_llama_layer *layer) {
    const lks_llama_config *config = at->config;
    request_matmul(at, Q, V, config->hidden, config->qkv_bias, &layer->qkv);
    if (config->qk_norm) {
        request_norm(at, Q_NORM, &layer->q_norm);
        request_norm(at, K_NORM, &layer->k_norm);
    }
    request_matmul(at, OUTPUT, OUTPUT, config->n_heads * config->head_dim, config->output_bias,
                   &layer->output);
}

static void request_recurrence(const requester *at, lks_llama_layer *layer) {
    const lks_llama_config *config = at->config;
    lks_recurrence *own = &layer->recurrence;
    lks_weight_name rates = name_of(at, DELTA_RATE, ""), biases = name_of(at, DELTA_STEP_BIAS, "");
    rates.change = is_gguf(at) ? LKS_AS_STORED : LKS_NEGATED_EXP;
    request_matmul(at, DELTA_QKV, DELTA_STEP, config->hidden, false, &layer->qkv);
    lks_weights_floats(at->weights, name_of(at, DELTA_CONV, ".weight"), config->recurrence.conv_taps,
                       &own->conv);
    lks_weights_vector(at->weights, &rates, 1, &own->rates);
    lks_weights_vector(at->weights, &biases, 1, &own->step_biases);
    request_norm(at, DELTA_NORM, &own->norm);
    request_matmul(at, DELTA_OUTPUT, DELTA_OUTPUT, rows_of(config, DELTA_Z), false, &layer->output);
}

static void request_layer(const requester *at, lks_llama_layer *layer) {
    const lks_llama_config *config = at->config;
    at->weights->owner = at->layer;
    request_norm(at, ATTENTION_NORM, &layer->attention_norm);
    (config->is_recurrent[at->layer] ? request_recurrence : request_attention)(at, layer);
    request_norm(at, MLP_NORM, &layer->mlp_norm);
    if (config->has_experts[at->layer]) {
        request_mixture(at, layer);
    } else {
        request_matmul(at, GATE, UP, config->hidden, config->mlp_bias, &layer->mlp);
        request_matmul(at, DOWN, DOWN, config->ffn, config->mlp_bias, &layer->down);
    }
    layer->output.accumulate = layer->down.accumulate = layer->mixture.experts.accumulate = true;
}

/* A tied model keeps its one table under either name. A head stored beside it wins, as in transformers. */
static void request_tables(const requester *at, lks_llama_tensors *tensors) {
    const lks_source *source = at->weights->source;
    lks_weight_name embedding = name_of(at, EMBEDDING, ".weight"), head = name_of(at, HEAD, ".weight");
    bool has_embedding = lks_source_find(source, embedding.name),
         has_head = lks_source_find(source, head.name);
    bool shared = at->config->tied && (!has_head || (!has_embedding && source->format != LKS_FORMAT_GGUF));
    at->weights->owner = shared ? LKS_WITH_BOTH_ENDS : LKS_WITH_FIRST_LAYER;
    lks_weights_table(at->weights, shared && has_head ? head : embedding, at->config->hidden, shared,
                      &tensors->embedding);
    at->weights->owner = LKS_WITH_LAST_LAYER;
    if (!shared)
        lks_weights_matrix(at->weights, head, at->config->hidden, &tensors->head);
}

/* GGUF stores Llama 3's scaling as a divisor for each frequency. */
static void compute_frequencies(const lks_llama_config *config, lks_weights *weights, float *frequencies) {
    lks_weight_name name = {.name = "rope_freqs.weight", .rows = config->head_dim / 2};
    float divisors[LKS_MAX_HEAD_DIM / 2] = {0};
    lks_rope_frequencies(&config->rope, config->head_dim - config->n_unturned, frequencies);
    if (!lks_source_find(weights->source, name.name))
        return;
    lks_weights_host_vector(weights, name, divisors);
    for (uint32_t i = 0; i < name.rows && weights->problem.code == LKS_OK; i++) {
        if (isnormal(divisors[i]) && divisors[i] > 0)
            frequencies[i] /= divisors[i];
        else
            lks_error_set(&weights->problem, LKS_EFORMAT, "%s: entry %u of %s is %g, but must be positive",
                          weights->source->path.text, i, name.name, divisors[i]);
    }
}

static const char *find_root(const lks_llama_config *config, const lks_source *source) {
    if (source->format == LKS_FORMAT_GGUF || config->is_headless)
        return "";
    bool is_multimodal = config->is_hybrid && lks_source_find(source, "model.language_model.norm.weight");
    return is_multimodal ? "model.language_model." : "model.";
}

/* Neither plays a part in the logits of text. */
static void ignore_vision_and_mtp(const lks_llama_config *config, lks_weights *weights) {
    static const char *const prefixes[] = {"model.visual.", "visual.", "mtp.", "model.mtp."};
    for (size_t i = 0; i < LKS_COUNT(prefixes); i++)
        lks_weights_ignore_under(weights, prefixes[i]);
    for (uint32_t i = 0; i < config->n_mtp_layers; i++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "blk.%u.", config->n_layers + i);
        lks_weights_ignore_under(weights, prefix);
    }
}

void lks_llama_request_tensors(const lks_llama_config *config, lks_weights *weights,
                               lks_llama_tensors *tensors) {
    requester whole = {config, weights, find_root(config, weights->source), NO_LAYER};
    if (!config->is_headless)
        request_tables(&whole, tensors);
    weights->owner = LKS_WITH_LAST_LAYER;
    request_norm(&whole, FINAL_NORM, &tensors->final_norm);
    for (uint32_t i = 0; i < config->n_layers; i++)
        request_layer(&(requester){config, weights, whole.root, i}, &tensors->layers[i]);
    compute_frequencies(config, weights, tensors->frequencies);
    lks_weights_ignore(weights, ".rotary_emb.inv_freq"); /* a cache that old checkpoints carry */
    if (config->is_hybrid)
        ignore_vision_and_mtp(config, weights);
}
