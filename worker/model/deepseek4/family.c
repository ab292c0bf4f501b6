/* DeepSeek V4 Flash and Pro as a family of models. */
#include "worker/model/family.h"

#include <stdlib.h>
#include <string.h>

#include "worker/model/deepseek4/stack.h"

typedef struct {
    lks_v4_config config;
    lks_v4_tensors tensors;
    lks_v4_stack stack;
} deepseek4;

const lks_v4_config *lks_v4_config_of(const lks_model *model) {
    const deepseek4 *state = lks_model_state(model, &lks_v4_family);
    return state ? &state->config : NULL;
}

static bool v4_knows(const char *architecture) {
    return strcmp(architecture, LKS_V4_GGUF_ARCHITECTURE) == 0 ||
           strcmp(architecture, LKS_V4_MODEL_TYPE) == 0;
}

static bool v4_open(void **state, const char *architecture, const lks_model_options *options,
                    lks_weights *weights, lks_model_info *info, lks_limits *limits, lks_error *err) {
    (void)architecture;
    deepseek4 *model = *state = calloc(1, sizeof *model);
    if (!model)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", weights->source->path.text);
    if (!lks_v4_read_config(weights->source, !options->skips_kv_rounding, &model->config, err))
        return false;
    const lks_v4_config *config = &model->config;
    lks_v4_request_tensors(config, weights, &model->tensors);
    info->family = LKS_V4_GGUF_ARCHITECTURE;
    info->n_layers = config->n_layers;
    info->hidden = config->hidden;
    info->residual_width = LKS_STREAMS * config->hidden;
    info->vocab = config->vocab;
    info->context = config->context;
    info->rounds_kv = config->rounds;
    for (uint32_t i = 0; i < config->n_layers; i++)
        if (config->layers[i].ratio == LKS_INDEXED_RATIO)
            info->selects_from = (config->index_chosen + 1) * LKS_INDEXED_RATIO - 1;
    limits->max_cols = config->n_heads * config->head_dim; /* No matrix is as wide as this operand. */
    limits->stream_dim = config->hidden;
    limits->experts = config->experts;
    limits->latent =
        (lks_latent_limits){config->n_heads, config->head_dim, config->context / LKS_INDEXED_RATIO};
    return true;
}

static void v4_measure_state(const void *state, uint32_t layer, lks_layer_info *info) {
    const deepseek4 *model = state;
    lks_v4_measure_state(&model->config, model->config.layers[layer].ratio, info);
}

static uint64_t v4_activation_bytes(const void *state, uint32_t max_rows) {
    return lks_v4_activation_bytes(&((const deepseek4 *)state)->config, max_rows);
}

static bool v4_prepare(void *state, const lks_backend *backend, lks_device *device, uint32_t max_rows,
                       float *residual, lks_fault *fault) {
    deepseek4 *model = state;
    return lks_v4_prepare(&model->stack, &model->config, backend, device, max_rows, residual, fault);
}

static void v4_embed(const void *state) {
    const deepseek4 *model = state;
    lks_v4_embed(&model->stack, model->tensors.embedding);
}

static void capture(const lks_v4_stack *stack, const lks_layer_run *run, uint32_t index) {
    uint32_t width = stack->config->hidden * (run->taps.is_whole ? LKS_STREAMS : 1);
    uint32_t stride = run->taps.count * width;
    for (size_t tap = 0; tap < run->taps.count; tap++) {
        if (run->taps.layers[tap] != index)
            continue;
        float *features = run->features + tap * width;
        if (run->taps.is_whole)
            stack->backend->copy_rows(stack->device, features, stride, stack->residual, width, width);
        else
            stack->backend->average_streams(stack->device, features, stride, stack->residual, width);
    }
}

static void v4_advance(const void *state, const lks_layer_run *run) {
    const deepseek4 *model = state;
    lks_v4_place place = {.page_offset = run->page_offset};
    for (uint32_t index = run->layers.first; index < run->layers.first + run->layers.count; index++) {
        lks_layer_info taken;
        lks_v4_run_layer(&model->stack, &model->tensors.layers[index], &place);
        capture(&model->stack, run, index);
        v4_measure_state(model, index, &taken);
        place.page_offset += taken.page_bytes;
        place.seat_offset += taken.seat_bytes;
        place.checkpoint_offset += taken.checkpoint_bytes;
    }
}

static lks_model_tables v4_tables(const void *state) {
    const lks_v4_tensors *tensors = &((const deepseek4 *)state)->tensors;
    return (lks_model_tables){tensors->embedding, tensors->head ? tensors->head : tensors->embedding};
}

static void v4_project(const void *state, float *logits) {
    const deepseek4 *model = state;
    lks_v4_project(&model->stack, &model->tensors.head_mixer, v4_tables(model).head, logits);
}

const lks_family lks_v4_family = {
    .architectures = LKS_V4_GGUF_ARCHITECTURE ", " LKS_V4_MODEL_TYPE,
    .takes_fp8 = true,
    .knows = v4_knows,
    .open = v4_open,
    .measure_state = v4_measure_state,
    .activation_bytes = v4_activation_bytes,
    .prepare = v4_prepare,
    .embed = v4_embed,
    .advance = v4_advance,
    .project = v4_project,
    .tables = v4_tables,
    .close = free,
};
