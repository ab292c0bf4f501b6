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
};

typedef struct {
    const lks_llama_config *config;
    lks_weights *weights;
    uint32_t layer;
} requester;

static uint32_t rows_of(const lks_llama_config *config, module which) {
    switch (which) {
    case EMBEDDING:
    case HEAD:
        return config->vocab;
    case Q:
        return config->n_heads * config->head_dim;
    case K:
    case V:
        return config->n_kv_heads * config->head_dim;
    case Q_NORM:
    case K_NORM:
        return config->head_dim;
    case GATE:
    case UP:
        return config->ffn;
    case ROUTER:
        return config->experts.n_experts;
    default:
        return config->hidden;
    }
}

static lks_weight_name name_of(const requester *at, module which, const char *suffix) {
    bool gguf = at->weights->source->format == LKS_FORMAT_GGUF;
    const char *base = gguf ? module_names[which].gguf : module_names[which].hugging_face;
    lks_weight_name name = {
        .rows = rows_of(at->config, which),
        .is_never_quantized = which == ROUTER,
        .paired_head_dim = at->config->paired_rows && (which == Q || which == K) ? at->config->head_dim : 0,
    };
    const char *root = gguf || which == HEAD || at->config->is_headless ? "" : "model.";
    if (at->layer == NO_LAYER)
        snprintf(name.name, sizeof name.name, "%s%s.%s", root, base, suffix);
    else
        snprintf(name.name, sizeof name.name, "%s%s.%u.%s.%s", root, gguf ? "blk" : "layers", at->layer, base,
                 suffix);
    return name;
}

static void request_norm(const requester *at, module which, const float **slot) {
    lks_weight_name name = name_of(at, which, "weight");
    lks_weights_vector(at->weights, &name, 1, slot);
}

/* The modules from first to last become one matmul. */
static void request_matmul(const requester *at, module first, module last, uint32_t cols, bool has_bias,
                           lks_matmul *matmul) {
    lks_weight_name biases[LKS_MAX_MATMUL_PARTS];
    matmul->n_parts = last - first + 1;
    for (uint32_t i = 0; i < matmul->n_parts; i++) {
        lks_weights_matrix(at->weights, name_of(at, first + i, "weight"), cols, false, &matmul->parts[i]);
        biases[i] = name_of(at, first + i, "bias");
    }
    if (has_bias)
        lks_weights_vector(at->weights, biases, matmul->n_parts, &matmul->bias);
}

static void request_mixture(const requester *at, lks_llama_layer *layer) {
    char prefix[32];
    snprintf(prefix, sizeof prefix, "%s.%u.",
             at->weights->source->format == LKS_FORMAT_GGUF ? "blk" : "model.layers", at->layer);
    request_matmul(at, ROUTER, ROUTER, at->config->hidden, false, &layer->router);
    lks_request_experts(at->weights, prefix, &at->config->experts, &layer->mixture);
}

static void request_layer(const requester *at, lks_llama_layer *layer) {
    const lks_llama_config *config = at->config;
    at->weights->owner = at->layer;
    request_norm(at, ATTENTION_NORM, &layer->attention_norm);
    request_matmul(at, Q, V, config->hidden, config->qkv_bias, &layer->qkv);
    if (config->qk_norm) {
        request_norm(at, Q_NORM, &layer->q_norm);
        request_norm(at, K_NORM, &layer->k_norm);
    }
    request_matmul(at, OUTPUT, OUTPUT, rows_of(config, Q), config->output_bias, &layer->output);
    request_norm(at, MLP_NORM, &layer->mlp_norm);
    if (config->has_experts[at->layer]) {
        request_mixture(at, layer);
    } else {
        request_matmul(at, GATE, UP, config->hidden, config->mlp_bias, &layer->gate_up);
        request_matmul(at, DOWN, DOWN, config->ffn, config->mlp_bias, &layer->down);
    }
    layer->output.accumulate = layer->down.accumulate = layer->mixture.experts.accumulate = true;
}

/* A tied model keeps its one table under either name. A head stored beside it wins, as in transformers. */
static void request_tables(const requester *at, lks_llama_tensors *tensors) {
    const lks_source *source = at->weights->source;
    lks_weight_name embedding = name_of(at, EMBEDDING, "weight"), head = name_of(at, HEAD, "weight");
    bool has_embedding = lks_source_find(source, embedding.name),
         has_head = lks_source_find(source, head.name);
    bool shared = at->config->tied && (!has_head || (!has_embedding && source->format != LKS_FORMAT_GGUF));
    at->weights->owner = shared ? LKS_WITH_BOTH_ENDS : LKS_WITH_FIRST_LAYER;
    lks_weights_matrix(at->weights, shared && has_head ? head : embedding, at->config->hidden, !shared,
                       &tensors->embedding);
    at->weights->owner = LKS_WITH_LAST_LAYER;
    if (!shared)
        lks_weights_matrix(at->weights, head, at->config->hidden, false, &tensors->head);
}

/* GGUF stores Llama 3's scaling as a divisor for each frequency. */
static void compute_frequencies(const lks_llama_config *config, lks_weights *weights, float *frequencies) {
    lks_weight_name name = {.name = "rope_freqs.weight", .rows = config->head_dim / 2};
    float divisors[LKS_MAX_HEAD_DIM / 2] = {0};
    lks_rope_frequencies(&config->rope, config->head_dim, frequencies);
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

void lks_llama_request_tensors(const lks_llama_config *config, lks_weights *weights,
                               lks_llama_tensors *tensors) {
    requester whole = {config, weights, NO_LAYER};
    if (!config->is_headless)
        request_tables(&whole, tensors);
    weights->owner = LKS_WITH_LAST_LAYER;
    request_norm(&whole, FINAL_NORM, &tensors->final_norm);
    for (uint32_t i = 0; i < config->n_layers; i++)
        request_layer(&(requester){config, weights, i}, &tensors->layers[i]);
    compute_frequencies(config, weights, tensors->frequencies);
    lks_weights_ignore(weights, ".rotary_emb.inv_freq"); /* a cache that old checkpoints carry */
}
