/* The forward pass of DeepSeek V4, for every back end. */
#include "worker/model/deepseek4/stack.h"

#include <sys/param.h>

#include "worker/model/experts.h"

#define WORD_BYTES sizeof(float)

/* A layer's compressors, and the ring that each fills or reads. */
enum { WINDOW, COMPRESSED, INDEX };

typedef struct {
    uint32_t count;
    lks_ring rings[LKS_MAX_RINGS];
    size_t page_offsets[LKS_MAX_RINGS];
    lks_v4_place end;
} state_layout;

/* Where a part of the first matmul starts in its rows. LKS_V4_N_INPUTS gives their width. */
static uint32_t input_offset(const lks_v4_config *config, uint32_t ratio, uint32_t part) {
    uint32_t offset = 0;
    for (uint32_t i = 0; i < part; i++)
        offset += lks_v4_input_rows(config, ratio, i);
    return offset;
}

static void add_ring(state_layout *layout, lks_ring ring, size_t page_words) {
    ring.seat_offset = layout->end.seat_offset;
    ring.checkpoint_offset = layout->end.checkpoint_offset;
    layout->page_offsets[layout->count] = layout->end.page_offset;
    layout->rings[layout->count++] = ring;
    layout->end.page_offset += page_words * WORD_BYTES;
    layout->end.seat_offset += WORD_BYTES * ring.width * lks_ring_rows(ring.reach);
    layout->end.checkpoint_offset += WORD_BYTES * ring.width * ring.n_saved;
}

/* A checkpoint falls between groups, so it holds pending rows only where groups overlap. */
static void add_pending(state_layout *layout, const lks_v4_config *config, uint32_t ratio, uint32_t part,
                        uint32_t dim) {
    uint32_t overlap = ratio == LKS_INDEXED_RATIO ? ratio : 0;
    lks_ring ring = {
        .width = 2 * lks_v4_input_rows(config, ratio, part), .reach = ratio + overlap, .n_saved = overlap};
    add_ring(layout, ring, (size_t)lks_compressed_per_page(ratio) * lks_latent_width(config->rounds, dim));
}

static state_layout lay_out(const lks_v4_config *config, uint32_t ratio, const lks_v4_place *place) {
    state_layout layout = {.end = *place};
    uint32_t width = lks_latent_width(config->rounds, config->head_dim);
    add_ring(&layout, (lks_ring){.width = width, .reach = config->window, .n_saved = config->window}, 0);
    if (ratio > 0)
        add_pending(&layout, config, ratio, LKS_V4_VALUES, config->head_dim);
    if (ratio == LKS_INDEXED_RATIO)
        add_pending(&layout, config, ratio, LKS_V4_INDEX_VALUES, LKS_INDEX_DIM);
    return layout;
}

void lks_v4_measure_state(const lks_v4_config *config, uint32_t ratio, lks_layer_info *info) {
    lks_v4_place end = lay_out(config, ratio, &(lks_v4_place){0}).end;
    info->page_bytes = end.page_offset;
    info->seat_bytes = end.seat_offset;
    info->checkpoint_bytes = end.checkpoint_offset;
}

static uint32_t query_width(const lks_v4_config *config, uint32_t ratio) {
    return config->n_heads * config->head_dim +
           (ratio == LKS_INDEXED_RATIO ? config->index_heads * LKS_INDEX_DIM : 0);
}

static uint32_t ffn_input_width(const lks_v4_config *config) {
    return config->experts.n_experts + 2 * config->experts.ffn;
}

/* In words for each row. */
typedef struct {
    size_t inputs, queries, window_rows, chosen, output;
} buffer_widths;

static buffer_widths widths_of(const lks_v4_config *config) {
    return (buffer_widths){
        .inputs = MAX(input_offset(config, LKS_INDEXED_RATIO, LKS_V4_N_INPUTS), ffn_input_width(config)),
        .queries = MAX(query_width(config, LKS_INDEXED_RATIO), config->n_groups * config->group_rank),
        .window_rows = lks_latent_width(config->rounds, config->head_dim),
        .chosen = config->index_chosen,
        .output = config->hidden,
    };
}

uint64_t lks_v4_activation_bytes(const lks_v4_config *config, uint32_t max_rows) {
    buffer_widths widths = widths_of(config);
    size_t row = widths.inputs + widths.queries + widths.window_rows + widths.chosen + widths.output;
    return (max_rows * row + config->rotated_dim) * WORD_BYTES;
}

static bool prepare_form(const lks_v4_stack *stack, const lks_rope *rope, lks_latent_form *form,
                         lks_fault *fault) {
    const lks_v4_config *config = stack->config;
    float frequencies[LKS_MAX_ROTATED_DIM / 2];
    lks_rope_frequencies(rope, config->rotated_dim, frequencies);
    *form = (lks_latent_form){
        .frequencies = stack->backend->floats(stack->device, config->rotated_dim / 2, frequencies, fault),
        .rotated_dim = config->rotated_dim,
        .norm_eps = config->norm_eps,
        .rounds = config->rounds,
    };
    return form->frequencies != NULL;
}

bool lks_v4_prepare(lks_v4_stack *stack, const lks_v4_config *config, const lks_backend *backend,
                    lks_device *device, uint32_t max_rows, float *residual, lks_fault *fault) {
    buffer_widths widths = widths_of(config);
    *stack = (lks_v4_stack){.config = config, .backend = backend, .device = device};
    stack->residual = residual;
    return prepare_form(stack, &config->rope, &stack->plain_form, fault) &&
           prepare_form(stack, &config->compressed_rope, &stack->compressed_form, fault) &&
           (stack->inputs = backend->floats(device, max_rows * widths.inputs, NULL, fault)) &&
           (stack->queries = backend->floats(device, max_rows * widths.queries, NULL, fault)) &&
           (stack->window_rows = backend->floats(device, max_rows * widths.window_rows, NULL, fault)) &&
           (stack->chosen = (void *)backend->floats(device, max_rows * widths.chosen, NULL, fault)) &&
           (stack->output = backend->floats(device, max_rows * widths.output, NULL, fault));
}

void lks_v4_embed(const lks_v4_stack *stack, const lks_matrix *table) {
    uint32_t hidden = stack->config->hidden;
    stack->backend->embed(stack->device, stack->output, table);
    for (size_t stream = 0; stream < LKS_STREAMS; stream++)
        stack->backend->copy_rows(stack->device, stack->residual + stream * hidden, LKS_STREAMS * hidden,
                                  stack->output, hidden, hidden);
}

static lks_columns input_columns(const lks_v4_stack *stack, uint32_t ratio, uint32_t part) {
    return (lks_columns){stack->inputs + input_offset(stack->config, ratio, part),
                         input_offset(stack->config, ratio, LKS_V4_N_INPUTS)};
}

/* With the step's own rows of each ring. */
static state_layout bind_state(const lks_v4_stack *stack, uint32_t ratio, const lks_v4_place *place) {
    state_layout state = lay_out(stack->config, ratio, place);
    state.rings[WINDOW].fresh = (lks_columns){stack->window_rows, state.rings[WINDOW].width};
    state.rings[COMPRESSED].fresh = input_columns(stack, ratio, LKS_V4_VALUES);
    state.rings[INDEX].fresh = input_columns(stack, ratio, LKS_V4_INDEX_VALUES);
    return state;
}

static const lks_latent_form *form_of(const lks_v4_stack *stack, const lks_v4_layer *layer) {
    return layer->kind.ratio ? &stack->compressed_form : &stack->plain_form;
}

static lks_compressor window_maker(const lks_v4_stack *stack, const lks_v4_layer *layer, lks_columns kv) {
    return (lks_compressor){
        .ratio = 1,
        .dim = stack->config->head_dim,
        .source = {.fresh = kv, .width = stack->config->head_dim},
        .norm = layer->kv_norm,
        .window_rows = stack->window_rows,
    };
}

static void compress(const lks_v4_stack *stack, const lks_v4_layer *layer, const state_layout *state) {
    uint32_t ratio = layer->kind.ratio;
    lks_compressor all[LKS_MAX_RINGS] = {window_maker(stack, layer, input_columns(stack, ratio, LKS_V4_KV))};
    for (uint32_t i = COMPRESSED; i < state->count; i++) {
        const lks_v4_compressor *weights = i == INDEX ? &layer->index_compressor : &layer->compressor;
        all[i] = (lks_compressor){
            .ratio = ratio,
            .dim = i == INDEX ? LKS_INDEX_DIM : stack->config->head_dim,
            .source = state->rings[i],
            .gate_bias = weights->gate_bias,
            .norm = weights->norm,
            .is_index = i == INDEX,
            .page_offset = state->page_offsets[i],
        };
    }
    stack->backend->compress(stack->device, form_of(stack, layer), all, state->count);
}

static void choose_rows(const lks_v4_stack *stack, const state_layout *state) {
    const lks_v4_config *config = stack->config;
    lks_indexer indexer = {
        .queries = {stack->queries + query_width(config, 0), query_width(config, LKS_INDEXED_RATIO)},
        .weights = input_columns(stack, LKS_INDEXED_RATIO, LKS_V4_INDEX_WEIGHTS),
        .n_heads = config->index_heads,
        .n_chosen = config->index_chosen,
        .scale = (float)(1 / sqrt((double)config->index_heads * LKS_INDEX_DIM)),
        .page_offset = state->page_offsets[INDEX],
        .chosen = stack->chosen,
    };
    stack->backend->choose_rows(stack->device, &stack->compressed_form, &indexer);
}

static void attend(const lks_v4_stack *stack, const lks_v4_layer *layer, const lks_v4_place *place) {
    const lks_v4_config *config = stack->config;
    uint32_t ratio = layer->kind.ratio;
    bool is_indexed = ratio == LKS_INDEXED_RATIO;
    state_layout state = bind_state(stack, ratio, place);
    lks_latent_attention attention = {
        .queries = {stack->queries, query_width(config, ratio)},
        .n_heads = config->n_heads,
        .dim = config->head_dim,
        .sinks = layer->sinks,
        .score_scale = (float)(1 / sqrt(config->head_dim)),
        .window = state.rings[WINDOW],
        .first_position = place->first_position,
        .ratio = ratio,
        .page_offset = state.page_offsets[COMPRESSED],
        .chosen = is_indexed ? stack->chosen : NULL,
        .n_chosen = is_indexed ? config->index_chosen : 0,
    };
    compress(stack, layer, &state);
    if (is_indexed)
        choose_rows(stack, &state);
    stack->backend->attend_latent(stack->device, form_of(stack, layer), &attention);
    if (!place->keeps_nothing)
        stack->backend->keep_rows(stack->device, state.rings, state.count);
}

static void run_attention(const lks_v4_stack *stack, const lks_v4_layer *layer, const lks_v4_place *place) {
    const lks_v4_config *config = stack->config;
    const lks_backend *backend = stack->backend;
    lks_device *device = stack->device;
    backend->matmul(device, stack->inputs, &layer->inputs);
    backend->rms_norm_columns(device, input_columns(stack, layer->kind.ratio, LKS_V4_Q), layer->q_norm,
                              config->q_rank, config->norm_eps);
    backend->matmul(device, stack->queries, &layer->queries);
    attend(stack, layer, place);
    backend->matmul(device, stack->queries, &layer->grouped);
    backend->take_rows(device, stack->queries, config->n_groups * config->group_rank);
    backend->matmul(device, stack->output, &layer->output);
}

static void run_experts(const lks_v4_stack *stack, const lks_v4_layer *layer) {
    const lks_v4_config *config = stack->config;
    const lks_backend *backend = stack->backend;
    lks_columns shared = {stack->inputs + config->experts.n_experts, ffn_input_width(config)};
    lks_router router = {
        .logits = {stack->inputs, shared.stride},
        .n_experts = config->experts.n_experts,
        .n_chosen = config->experts.n_chosen,
        .score = LKS_SCORE_SQRT_SOFTPLUS,
        .bias = layer->expert_bias,
        .table = layer->expert_table,
        .normalizes = config->normalizes_experts,
        .scale = config->expert_scale,
    };
    backend->matmul(stack->device, stack->inputs, &layer->ffn_inputs);
    lks_run_mixture(backend, stack->device, stack->output, &router, &layer->mixture);
    backend->swiglu_columns(stack->device, shared, config->experts.ffn, layer->kind.shared_limit);
    backend->matmul(stack->device, stack->output, &layer->shared_down);
}

void lks_v4_run_layer(const lks_v4_stack *stack, const lks_v4_layer *layer, const lks_v4_place *place) {
    const lks_backend *backend = stack->backend;
    backend->collapse_streams(stack->device, stack->residual, &layer->attention_mixer);
    run_attention(stack, layer, place);
    backend->expand_streams(stack->device, stack->residual, stack->output, stack->config->hidden);

    backend->collapse_streams(stack->device, stack->residual, &layer->ffn_mixer);
    run_experts(stack, layer);
    backend->expand_streams(stack->device, stack->residual, stack->output, stack->config->hidden);
}

void lks_v4_keep_window(const lks_v4_stack *stack, const lks_v4_layer *layer, const lks_v4_place *place) {
    lks_matmul kv = {.parts = {layer->inputs.parts[LKS_V4_KV]}, .n_parts = 1};
    lks_compressor maker = window_maker(stack, layer, (lks_columns){stack->inputs, stack->config->head_dim});
    state_layout state = bind_state(stack, 0, place);
    stack->backend->matmul(stack->device, stack->inputs, &kv);
    stack->backend->compress(stack->device, form_of(stack, layer), &maker, 1);
    stack->backend->keep_rows(stack->device, state.rings, state.count);
}

void lks_v4_project(const lks_v4_stack *stack, const lks_mixer *mixer, const lks_matrix *head,
                    float *logits) {
    stack->backend->collapse_streams(stack->device, stack->residual, mixer);
    stack->backend->matmul(stack->device, logits, &(lks_matmul){.parts = {head}, .n_parts = 1});
}
