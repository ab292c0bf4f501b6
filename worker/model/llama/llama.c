/* The forward pass of Llama, Mistral, and Qwen from 2 to 3.6, for every back end. */
#include "worker/model/llama/llama.h"

#include <stdlib.h>
#include <sys/param.h>

#include "worker/model/experts.h"

/* Where a layer keeps its state. */
typedef struct {
    size_t page_offset, seat_offset, checkpoint_offset;
} layer_place;

static size_t layer_page_bytes(const lks_llama *model) {
    return lks_kv_layer_bytes(model->config.n_kv_heads, model->config.head_dim);
}

static void llama_measure_state(const void *state, uint32_t layer, lks_layer_info *info) {
    const lks_llama_config *config = &((const lks_llama *)state)->config;
    if (!config->is_recurrent[layer]) {
        info->page_bytes = layer_page_bytes(state);
        return;
    }
    lks_recurrent_sizes sizes = lks_size_recurrence(config->recurrence);
    info->seat_bytes = sizes.seat_bytes;
    info->checkpoint_bytes = sizes.checkpoint_bytes;
}

static bool llama_open(void **state, const char *architecture, const lks_model_options *options,
                       lks_weights *weights, lks_model_info *info, lks_limits *limits, lks_error *err) {
    (void)options;
    lks_llama *model = *state = calloc(1, sizeof *model);
    if (!model)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", weights->source->path.text);
    if (!lks_llama_read_config(weights->source, architecture, &model->config, err))
        return false;
    const lks_llama_config *config = &model->config;
    lks_llama_request_tensors(config, weights, &model->tensors);
    info->family = config->architecture;
    info->n_layers = config->n_layers;
    info->hidden = info->residual_width = config->hidden;
    info->vocab = config->vocab;
    info->context = config->context;
    limits->n_heads = config->n_heads;
    limits->n_kv_heads = config->n_kv_heads;
    limits->head_dim = config->head_dim;
    limits->experts = config->experts;
    return true;
}

static uint32_t mlp_cols(const lks_llama_config *config, uint32_t layer) {
    if (!config->has_experts[layer])
        return 2 * config->ffn;
    return config->experts.n_experts + (config->is_hybrid ? 2 * config->ffn + 1 : 0);
}

static size_t work_cols(const lks_llama_config *config) {
    return config->is_hybrid ? lks_size_recurrence(config->recurrence).row_cols : 0;
}

static size_t wide_cols(const lks_llama_config *config) {
    size_t heads = config->n_heads * (config->is_hybrid ? 2 : 1) + 2 * config->n_kv_heads;
    size_t most = MAX(heads * config->head_dim, work_cols(config));
    for (uint32_t i = 0; i < config->n_layers; i++)
        most = MAX(most, mlp_cols(config, i));
    return most;
}

static uint64_t llama_activation_bytes(const void *state, uint32_t max_rows) {
    const lks_llama_config *config = &((const lks_llama *)state)->config;
    return (max_rows * (wide_cols(config) + work_cols(config)) + config->head_dim / 2) * sizeof(float);
}

static bool llama_prepare(void *state, const lks_backend *backend, lks_device *device, uint32_t max_rows,
                          float *residual, lks_fault *fault) {
    lks_llama *model = state;
    const lks_llama_config *config = &model->config;
    model->backend = backend;
    model->device = device;
    model->residual = residual;
    return (model->frequencies =
                backend->floats(device, config->head_dim / 2, model->tensors.frequencies, fault)) &&
           (model->wide = backend->floats(device, max_rows * wide_cols(config), NULL, fault)) &&
           (!config->is_hybrid ||
            (model->work = backend->floats(device, max_rows * work_cols(config), NULL, fault)));
}

static void normalize(const lks_llama *model, const float *weight, lks_row_set rows) {
    model->backend->rms_norm(model->device, model->residual, weight, model->config.hidden,
                             model->config.norm_eps, rows);
}

static lks_attention attention_of(const lks_llama *model, uint32_t index, size_t page_offset) {
    const lks_llama_config *config = &model->config;
    const lks_llama_layer *layer = &model->tensors.layers[index];
    return (lks_attention){
        .qkv = model->wide,
        .q_norm = layer->q_norm,
        .k_norm = layer->k_norm,
        .norm_eps = config->norm_eps,
        .score_scale = config->score_scale,
        .window = config->windows[index],
        .layer_offset = page_offset,
        .n_unturned = config->n_unturned,
        .is_gated = config->is_hybrid,
    };
}

static void run_recurrence(const lks_llama *model, const lks_llama_layer *layer, const layer_place *place) {
    lks_recurrence recurrence = layer->recurrence;
    recurrence.shape = model->config.recurrence;
    recurrence.projected = model->wide;
    recurrence.work = model->work;
    recurrence.norm_eps = model->config.norm_eps;
    recurrence.seat_offset = place->seat_offset;
    recurrence.checkpoint_offset = place->checkpoint_offset;
    model->backend->recur(model->device, &recurrence);
}

static void run_experts(const lks_llama *model, const lks_llama_layer *layer, uint32_t stride) {
    const lks_llama_config *config = &model->config;
    lks_router router = {
        .logits = {model->wide, stride},
        .n_experts = config->experts.n_experts,
        .n_chosen = config->experts.n_chosen,
        .score = LKS_SCORE_SOFTMAX,
        .normalizes = config->normalizes_experts,
        .scale = config->expert_scale,
    };
    lks_run_mixture(model->backend, model->device, model->residual, &router, &layer->mixture);
    if (config->is_hybrid)
        model->backend->weighted_swiglu(model->device, (lks_columns){model->wide + router.n_experts, stride},
                                        config->ffn);
}

static void run_layer(const lks_llama *model, uint32_t index, const layer_place *place) {
    const lks_llama_config *config = &model->config;
    const lks_llama_layer *layer = &model->tensors.layers[index];
    const lks_backend *backend = model->backend;
    lks_attention attention = attention_of(model, index, place->page_offset);
    normalize(model, layer->attention_norm, LKS_ALL_ROWS);
    backend->matmul(model->device, model->wide, &layer->qkv);
    if (config->is_recurrent[index])
        run_recurrence(model, layer, place);
    else
        backend->attention(model->device, &attention);
    backend->matmul(model->device, model->residual, &layer->output);

    normalize(model, layer->mlp_norm, LKS_ALL_ROWS);
    backend->matmul(model->device, model->wide, &layer->mlp);
    if (config->has_experts[index])
        run_experts(model, layer, mlp_cols(config, index));
    else
        backend->swiglu(model->device, model->wide, config->ffn);
    if (layer->down.n_parts > 0)
        backend->matmul(model->device, model->residual, &layer->down);
}

static void llama_embed(const void *state) {
    const lks_llama *model = state;
    model->backend->embed(model->device, model->residual, model->tensors.embedding);
}

static void capture(const lks_llama *model, const lks_layer_run *run, uint32_t index) {
    uint32_t hidden = model->config.hidden;
    for (size_t tap = 0; tap < run->taps.count; tap++)
        if (run->taps.layers[tap] == index)
            model->backend->copy_rows(model->device, run->features + tap * hidden, run->taps.count * hidden,
                                      model->residual, hidden, hidden);
}

static void llama_advance(const void *state, const lks_layer_run *run) {
    const lks_llama *model = state;
    model->backend->rope(model->device, model->frequencies, (float)model->config.rope.gain);
    layer_place place = {.page_offset = run->page_offset};
    for (uint32_t index = run->layers.first; index < run->layers.first + run->layers.count; index++) {
        lks_layer_info taken = {0};
        run_layer(model, index, &place);
        capture(model, run, index);
        llama_measure_state(model, index, &taken);
        place = (layer_place){place.page_offset + taken.page_bytes, place.seat_offset + taken.seat_bytes,
                              place.checkpoint_offset + taken.checkpoint_bytes};
    }
}

void lks_llama_store_context(const lks_llama *model, const float *norm, size_t page_offset) {
    const lks_llama_config *config = &model->config;
    model->backend->rope(model->device, model->frequencies, (float)config->rope.gain);
    normalize(model, norm, LKS_ALL_ROWS);
    for (uint32_t i = 0; i < config->n_layers; i++) {
        const lks_matmul *qkv = &model->tensors.layers[i].qkv;
        lks_matmul kv = {.parts = {qkv->parts[1], qkv->parts[2]},
                         .n_parts = 2,
                         .bias = qkv->bias ? qkv->bias + (size_t)config->n_heads * config->head_dim : NULL};
        lks_attention attention = attention_of(model, i, page_offset + i * layer_page_bytes(model));
        model->backend->matmul(model->device, model->wide, &kv);
        model->backend->store_kv(model->device, &attention);
    }
}

static lks_model_tables llama_tables(const void *state) {
    const lks_llama_tensors *tensors = &((const lks_llama *)state)->tensors;
    return (lks_model_tables){tensors->embedding, tensors->head ? tensors->head : tensors->embedding};
}

static void llama_project(const void *state, float *logits) {
    const lks_llama *model = state;
    lks_matmul head = {.parts = {llama_tables(model).head}, .n_parts = 1};
    normalize(model, model->tensors.final_norm, LKS_OUTPUT_ROWS);
    model->backend->matmul(model->device, logits, &head);
}

const lks_family lks_llama_family = {
    .architectures =
        "llama, mistral, qwen2, qwen3, qwen3moe, qwen3_moe, qwen35, qwen3_5, qwen35moe, qwen3_5_moe",
    .knows = lks_llama_knows,
    .open = llama_open,
    .measure_state = llama_measure_state,
    .activation_bytes = llama_activation_bytes,
    .prepare = llama_prepare,
    .embed = llama_embed,
    .advance = llama_advance,
    .project = llama_project,
    .tables = llama_tables,
    .close = free,
};
