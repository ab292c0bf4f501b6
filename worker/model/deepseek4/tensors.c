#include "worker/model/deepseek4/tensors.h"

#include <stdio.h>

#include "worker/model/experts.h"

typedef enum {
    EMBEDDING,
    HEAD,
    HEAD_MIXER,
    HEAD_MIXER_BASE,
    HEAD_MIXER_SCALES,
    HEAD_NORM,
    ATTENTION_MIXER,
    ATTENTION_MIXER_BASE,
    ATTENTION_MIXER_SCALES,
    ATTENTION_NORM,
    FFN_MIXER,
    FFN_MIXER_BASE,
    FFN_MIXER_SCALES,
    FFN_NORM,
    Q_A,
    KV,
    VALUES,
    GATES,
    INDEX_VALUES,
    INDEX_GATES,
    INDEX_WEIGHTS,
    Q_NORM,
    KV_NORM,
    Q_B,
    INDEX_Q,
    SINKS,
    OUTPUT_A,
    OUTPUT_B,
    GATE_BIAS,
    COMPRESSOR_NORM,
    INDEX_GATE_BIAS,
    INDEX_NORM,
    ROUTER,
    EXPERT_BIAS,
    EXPERT_TABLE,
    SHARED_GATE,
    SHARED_UP,
    SHARED_DOWN,
} role;

enum { IN_GGUF, OFFICIAL, N_SPELLINGS = 4 };

/* In a GGUF; in DeepSeek's files; among transformers' modules; as transformers saves it, if that is neither.
 */
static const char *const spellings[][N_SPELLINGS] = {
    [EMBEDDING] = {"token_embd.weight", "embed.weight", "model.embed_tokens.weight"},
    [HEAD] = {"output.weight", "head.weight", "lm_head.weight"},
    [HEAD_MIXER] = {"output_hc_fn.weight", "hc_head_fn", "model.hc_head.hc_fn"},
    [HEAD_MIXER_BASE] = {"output_hc_base.weight", "hc_head_base", "model.hc_head.hc_base"},
    [HEAD_MIXER_SCALES] = {"output_hc_scale.weight", "hc_head_scale", "model.hc_head.hc_scale"},
    [HEAD_NORM] = {"output_norm.weight", "norm.weight", "model.norm.weight"},
    [ATTENTION_MIXER] = {"hc_attn_fn.weight", "hc_attn_fn", "attn_hc.fn"},
    [ATTENTION_MIXER_BASE] = {"hc_attn_base.weight", "hc_attn_base", "attn_hc.base"},
    [ATTENTION_MIXER_SCALES] = {"hc_attn_scale.weight", "hc_attn_scale", "attn_hc.scale"},
    [ATTENTION_NORM] = {"attn_norm.weight", "attn_norm.weight", "input_layernorm.weight"},
    [FFN_MIXER] = {"hc_ffn_fn.weight", "hc_ffn_fn", "ffn_hc.fn"},
    [FFN_MIXER_BASE] = {"hc_ffn_base.weight", "hc_ffn_base", "ffn_hc.base"},
    [FFN_MIXER_SCALES] = {"hc_ffn_scale.weight", "hc_ffn_scale", "ffn_hc.scale"},
    [FFN_NORM] = {"ffn_norm.weight", "ffn_norm.weight", "post_attention_layernorm.weight"},
    [Q_A] = {"attn_q_a.weight", "attn.wq_a.weight", "self_attn.q_a_proj.weight"},
    [KV] = {"attn_kv.weight", "attn.wkv.weight", "self_attn.kv_proj.weight"},
    [VALUES] = {"attn_compressor_kv.weight", "attn.compressor.wkv.weight",
                "self_attn.compressor.kv_proj.weight"},
    [GATES] = {"attn_compressor_gate.weight", "attn.compressor.wgate.weight",
               "self_attn.compressor.gate_proj.weight"},
    [INDEX_VALUES] = {"indexer_compressor_kv.weight", "attn.indexer.compressor.wkv.weight",
                      "self_attn.compressor.indexer.kv_proj.weight"},
    [INDEX_GATES] = {"indexer_compressor_gate.weight", "attn.indexer.compressor.wgate.weight",
                     "self_attn.compressor.indexer.gate_proj.weight"},
    [INDEX_WEIGHTS] = {"indexer.proj.weight", "attn.indexer.weights_proj.weight",
                       "self_attn.compressor.indexer.scorer.weights_proj.weight"},
    [Q_NORM] = {"attn_q_a_norm.weight", "attn.q_norm.weight", "self_attn.q_a_norm.weight"},
    [KV_NORM] = {"attn_kv_a_norm.weight", "attn.kv_norm.weight", "self_attn.kv_norm.weight",
                 "attn.norm.weight"},
    [Q_B] = {"attn_q_b.weight", "attn.wq_b.weight", "self_attn.q_b_proj.weight"},
    [INDEX_Q] = {"indexer.attn_q_b.weight", "attn.indexer.wq_b.weight",
                 "self_attn.compressor.indexer.q_b_proj.weight"},
    [SINKS] = {"attn_sinks.weight", "attn.attn_sink", "self_attn.sinks"},
    [OUTPUT_A] = {"attn_output_a.weight", "attn.wo_a.weight", "self_attn.o_a_proj.weight"},
    [OUTPUT_B] = {"attn_output_b.weight", "attn.wo_b.weight", "self_attn.o_b_proj.weight"},
    [GATE_BIAS] = {"attn_compressor_ape.weight", "attn.compressor.ape", "self_attn.compressor.position_bias"},
    [COMPRESSOR_NORM] = {"attn_compressor_norm.weight", "attn.compressor.norm.weight",
                         "self_attn.compressor.kv_norm.weight"},
    [INDEX_GATE_BIAS] = {"indexer_compressor_ape.weight", "attn.indexer.compressor.ape",
                         "self_attn.compressor.indexer.position_bias"},
    [INDEX_NORM] = {"indexer_compressor_norm.weight", "attn.indexer.compressor.norm.weight",
                    "self_attn.compressor.indexer.kv_norm.weight"},
    [ROUTER] = {"ffn_gate_inp.weight", "ffn.gate.weight", "mlp.gate.weight"},
    [EXPERT_BIAS] = {"exp_probs_b.bias", "ffn.gate.bias", "mlp.gate.e_score_correction_bias"},
    [EXPERT_TABLE] = {"ffn_gate_tid2eid.weight", "ffn.gate.tid2eid", "mlp.gate.tid2eid"},
    [SHARED_GATE] = {"ffn_gate_shexp.weight", "ffn.shared_experts.w1.weight",
                     "mlp.shared_experts.gate_proj.weight"},
    [SHARED_UP] = {"ffn_up_shexp.weight", "ffn.shared_experts.w3.weight",
                   "mlp.shared_experts.up_proj.weight"},
    [SHARED_DOWN] = {"ffn_down_shexp.weight", "ffn.shared_experts.w2.weight",
                     "mlp.shared_experts.down_proj.weight"},
};

typedef struct {
    const lks_v4_config *config;
    lks_weights *weights;
    const char *prefix;
} requester;

static lks_weight_name spell(const char *prefix, const char *rest, uint32_t rows) {
    lks_weight_name name = {.rows = rows};
    snprintf(name.name, sizeof name.name, "%s%s", prefix, rest);
    return name;
}

/* The spelling that the files have, or else the usual one of their format. */
static lks_weight_name name_of(const requester *at, role which, uint32_t rows) {
    const lks_source *source = at->weights->source;
    bool is_gguf = source->format == LKS_FORMAT_GGUF;
    for (size_t i = OFFICIAL; !is_gguf && i < N_SPELLINGS && spellings[which][i]; i++) {
        lks_weight_name name = spell(at->prefix, spellings[which][i], rows);
        if (lks_source_find(source, name.name))
            return name;
    }
    return spell(at->prefix, spellings[which][is_gguf ? IN_GGUF : OFFICIAL], rows);
}

static void request_vector(lks_weights *weights, lks_weight_name name, const float **slot) {
    lks_weights_vector(weights, &name, 1, slot);
}

static void add_part(const requester *at, lks_weight_name name, uint32_t cols, lks_matmul *matmul) {
    lks_weights_matrix(at->weights, name, cols, &matmul->parts[matmul->n_parts++]);
}

void lks_v4_request_mixer(const lks_v4_config *config, lks_weights *weights, lks_v4_mixer_names names,
                          bool is_head, lks_mixer *mixer) {
    uint32_t n_gates = is_head ? LKS_STREAMS : LKS_STREAM_GATES;
    *mixer = (lks_mixer){.dim = config->hidden,
                         .iterations = config->mixer_iterations,
                         .eps = config->mixer_eps,
                         .norm_eps = config->norm_eps,
                         .is_head = is_head};
    lks_weights_floats(weights, spell("", names.projection, n_gates), LKS_STREAMS * config->hidden,
                       &mixer->projection);
    request_vector(weights, spell("", names.base, n_gates), &mixer->base);
    request_vector(weights, spell("", names.scales, is_head ? 1 : 3), &mixer->scales);
    request_vector(weights, spell("", names.norm, config->hidden), &mixer->norm);
}

/* A mixer's four roles follow each other. */
static void request_mixer(const requester *at, role first, lks_mixer *mixer) {
    lks_weight_name names[4];
    for (uint32_t i = 0; i < LKS_COUNT(names); i++)
        names[i] = name_of(at, first + i, 0);
    lks_v4_request_mixer(at->config, at->weights,
                         (lks_v4_mixer_names){names[0].name, names[1].name, names[2].name, names[3].name},
                         first == HEAD_MIXER, mixer);
}

uint32_t lks_v4_input_rows(const lks_v4_config *config, uint32_t ratio, uint32_t part) {
    bool is_indexed = ratio == LKS_INDEXED_RATIO;
    switch (part) {
    case LKS_V4_Q:
        return config->q_rank;
    case LKS_V4_KV:
        return config->head_dim;
    case LKS_V4_VALUES:
    case LKS_V4_GATES:
        return is_indexed ? 2 * config->head_dim : ratio ? config->head_dim : 0;
    case LKS_V4_INDEX_WEIGHTS:
        return is_indexed ? config->index_heads : 0;
    default:
        return is_indexed ? 2 * LKS_INDEX_DIM : 0;
    }
}

static void request_compressors(const requester *at, lks_v4_layer *layer) {
    const lks_v4_config *config = at->config;
    uint32_t ratio = layer->kind.ratio;
    if (ratio == 0)
        return;
    lks_weights_floats(at->weights, name_of(at, GATE_BIAS, ratio),
                       lks_v4_input_rows(config, ratio, LKS_V4_GATES), &layer->compressor.gate_bias);
    request_vector(at->weights, name_of(at, COMPRESSOR_NORM, config->head_dim), &layer->compressor.norm);
    if (ratio != LKS_INDEXED_RATIO)
        return;
    lks_weights_floats(at->weights, name_of(at, INDEX_GATE_BIAS, ratio), 2 * LKS_INDEX_DIM,
                       &layer->index_compressor.gate_bias);
    request_vector(at->weights, name_of(at, INDEX_NORM, LKS_INDEX_DIM), &layer->index_compressor.norm);
    add_part(at, name_of(at, INDEX_Q, config->index_heads * LKS_INDEX_DIM), config->q_rank, &layer->queries);
}

static void request_attention(const requester *at, lks_v4_layer *layer) {
    const lks_v4_config *config = at->config;
    uint32_t all_heads = config->n_heads * config->head_dim;
    request_mixer(at, ATTENTION_MIXER, &layer->attention_mixer);
    for (uint32_t part = 0; part < LKS_V4_N_INPUTS; part++) {
        uint32_t rows = lks_v4_input_rows(config, layer->kind.ratio, part);
        if (rows > 0)
            add_part(at, name_of(at, Q_A + part, rows), config->hidden, &layer->inputs);
    }
    request_vector(at->weights, name_of(at, Q_NORM, config->q_rank), &layer->q_norm);
    request_vector(at->weights, name_of(at, KV_NORM, config->head_dim), &layer->kv_norm);
    add_part(at, name_of(at, Q_B, all_heads), config->q_rank, &layer->queries);
    request_compressors(at, layer);
    request_vector(at->weights, name_of(at, SINKS, config->n_heads), &layer->sinks);
    lks_weight_name group = name_of(at, OUTPUT_A, config->group_rank);
    for (uint32_t i = 0; i < config->n_groups; i++) {
        group.row_share = (lks_share){i, config->n_groups};
        add_part(at, group, all_heads / config->n_groups, &layer->grouped);
    }
    layer->grouped.is_grouped = true;
    add_part(at, name_of(at, OUTPUT_B, config->hidden), config->n_groups * config->group_rank,
             &layer->output);
}

static void request_ffn(const requester *at, lks_v4_layer *layer) {
    const lks_expert_limits *shape = &at->config->experts;
    lks_weight_name router = name_of(at, ROUTER, shape->n_experts);
    lks_weight_name bias = name_of(at, EXPERT_BIAS, shape->n_experts);
    request_mixer(at, FFN_MIXER, &layer->ffn_mixer);
    router.is_never_quantized = true;
    add_part(at, router, shape->hidden, &layer->ffn_inputs);
    add_part(at, name_of(at, SHARED_GATE, shape->ffn), shape->hidden, &layer->ffn_inputs);
    add_part(at, name_of(at, SHARED_UP, shape->ffn), shape->hidden, &layer->ffn_inputs);
    add_part(at, name_of(at, SHARED_DOWN, shape->hidden), shape->ffn, &layer->shared_down);
    layer->shared_down.accumulate = true;
    if (layer->kind.is_hashed) {
        lks_weights_choices(at->weights, name_of(at, EXPERT_TABLE, at->config->vocab), shape->n_chosen,
                            shape->n_experts, &layer->expert_table);
        lks_weights_ignore_under(at->weights, bias.name); /* It could only change a choice. */
    } else {
        request_vector(at->weights, bias, &layer->expert_bias);
    }
    lks_request_experts(at->weights, at->prefix, shape, &layer->mixture);
    layer->mixture.experts.limit = layer->kind.limit;
}

void lks_v4_request_layer(const lks_v4_config *config, lks_weights *weights, const char *prefix,
                          lks_v4_layer_kind kind, lks_v4_layer *layer) {
    requester at = {config, weights, prefix};
    layer->kind = kind;
    request_attention(&at, layer);
    request_ffn(&at, layer);
}

static void request_ends(const requester *at, lks_v4_tensors *tensors) {
    const lks_v4_config *config = at->config;
    lks_weight_name head = name_of(at, HEAD, config->vocab);
    bool shared = config->tied && !lks_source_find(at->weights->source, head.name);
    at->weights->owner = shared ? LKS_WITH_BOTH_ENDS : LKS_WITH_FIRST_LAYER;
    lks_weights_table(at->weights, name_of(at, EMBEDDING, config->vocab), config->hidden, shared,
                      &tensors->embedding);
    at->weights->owner = LKS_WITH_LAST_LAYER;
    if (!shared)
        lks_weights_matrix(at->weights, head, config->hidden, &tensors->head);
    request_mixer(at, HEAD_MIXER, &tensors->head_mixer);
}

void lks_v4_request_tensors(const lks_v4_config *config, lks_weights *weights, lks_v4_tensors *tensors) {
    const lks_source *source = weights->source;
    const char *layers = source->format == LKS_FORMAT_GGUF              ? "blk"
                         : lks_source_find(source, "model.norm.weight") ? "model.layers"
                                                                        : "layers";
    request_ends(&(requester){config, weights, ""}, tensors);
    for (uint32_t i = 0; i < config->n_layers + config->n_draft_layers; i++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "%s.%u.", layers, i);
        weights->owner = i;
        if (i < config->n_layers)
            lks_v4_request_layer(config, weights, prefix, config->layers[i], &tensors->layers[i]);
        else
            lks_weights_ignore_under(weights, prefix);
    }
    lks_weights_ignore_under(weights, "mtp.");
}
