/* DeepSeek V4's multi-token prediction: one layer, which joins a token to the streams of the position before
 * it and predicts the next. DeepSeek puts that row at the streams' position. Here it is at the token's, so
 * that a checkpoint depends on no later token. RoPE is relative, so the two agree. */
#include <stdlib.h>
#include <string.h>

#include "worker/draft/deepseek4/stages.h"
#include "worker/draft/kind.h"
#include "worker/model/upload.h"

typedef struct {
    lks_v4_stages stages;
    const float *token_norm, *streams_norm;
    lks_matmul token_projection, streams_projection;
    float *token_part; /* [rows][hidden] */
} mtp;

static lks_v4_place window_place(const mtp *self) {
    lks_v4_place place = lks_v4_stages_place(&self->stages, 0);
    place.first_position = 1; /* no streams come before position 0 */
    return place;
}

/* Carries a sequence's last streams to its next row: the target's, or between drafts the drafter's own. */
static lks_ring streams_ring(const mtp *self, const float *fresh) {
    lks_v4_place place = lks_v4_stages_place(&self->stages, self->stages.count);
    uint32_t width = LKS_STREAMS * self->stages.config->hidden;
    return (lks_ring){
        .fresh = {fresh, width},
        .width = width,
        .reach = 1,
        .n_saved = 1,
        .seat_offset = place.seat_offset,
        .checkpoint_offset = place.checkpoint_offset,
    };
}

/* Leaves the layer's input in the residual. */
static void join_tokens(const mtp *self, const lks_ring *streams) {
    const lks_v4_stack *stack = &self->stages.stack;
    const lks_backend *backend = stack->backend;
    lks_device *device = stack->device;
    uint32_t hidden = stack->config->hidden;
    float eps = stack->config->norm_eps;
    backend->previous_rows(device, stack->residual, streams);
    backend->embed(device, stack->output, self->stages.tables.embedding);
    backend->rms_norm(device, stack->output, self->token_norm, hidden, eps, LKS_ALL_ROWS);
    backend->matmul(device, self->token_part, &self->token_projection);
    for (size_t i = 0; i < LKS_STREAMS; i++) {
        float *stream = stack->residual + i * hidden;
        backend->copy_rows(device, stack->output, hidden, self->token_part, hidden, hidden);
        backend->rms_norm_columns(device, (lks_columns){stream, streams->width}, self->streams_norm, hidden,
                                  eps);
        backend->matmul(device, stack->output, &self->streams_projection);
        backend->copy_rows(device, stream, streams->width, stack->output, hidden, hidden);
    }
}

/* With one layer, a row that drafts nothing is needed only for its place in the window. */
static void read_pass(void *state, const lks_step *step) {
    (void)step;
    const mtp *self = state;
    const lks_v4_stack *stack = &self->stages.stack;
    const lks_v4_layer *layer = &self->stages.layers[0];
    lks_ring streams = streams_ring(self, self->stages.reader.rows);
    lks_v4_place place = window_place(self);
    join_tokens(self, &streams);
    stack->backend->keep_rows(stack->device, &streams, 1);
    stack->backend->collapse_streams(stack->device, stack->residual, &layer->attention_mixer);
    lks_v4_keep_window(stack, layer, &place);
}

/* A row for each sequence. What it keeps lies past the accepted rows, where the next reading overwrites it.
 */
static void guess_pass(void *state, const lks_step *step) {
    const mtp *self = state;
    const lks_v4_stages *stages = &self->stages;
    const lks_v4_stack *stack = &stages->stack;
    if (step->n_rows > 0) {
        lks_ring streams = streams_ring(self, stack->residual);
        lks_v4_place place = window_place(self);
        join_tokens(self, &streams);
        lks_v4_run_layer(stack, &stages->layers[0], &place);
        stack->backend->keep_rows(stack->device, &streams, 1);
    }
    lks_v4_project(stack, &stages->head_mixer, stages->tables.head, stages->logits);
    stack->backend->sample(stack->device, stages->logits);
}

static void request_input(lks_v4_stages *stages, const char *norm_name, const char *matrix_name,
                          lks_share share, const float **norm, lks_matmul *projection) {
    lks_weight_name vector = lks_v4_stages_name(stages, 0, norm_name),
                    matrix = lks_v4_stages_name(stages, 0, matrix_name);
    matrix.col_share = share;
    projection->n_parts = 1;
    lks_weights_vector(&stages->weights, &vector, 1, norm);
    lks_weights_matrix(&stages->weights, matrix, stages->config->hidden, &projection->parts[0]);
}

static void request_inputs(mtp *self) {
    const lks_v4_draft_form *form = self->stages.form;
    bool are_joined = strcmp(form->mtp.token_projection, form->mtp.streams_projection) == 0;
    request_input(&self->stages, form->mtp.token_norm, form->mtp.token_projection,
                  are_joined ? (lks_share){0, 2} : (lks_share){0}, &self->token_norm,
                  &self->token_projection);
    request_input(&self->stages, form->mtp.streams_norm, form->mtp.streams_projection,
                  are_joined ? (lks_share){1, 2} : (lks_share){0}, &self->streams_norm,
                  &self->streams_projection);
    self->streams_projection.accumulate = true;
}

static bool mtp_open(void **state, const lks_backend *backend, const lks_model *target,
                     const lks_model_options *options, lks_drafter_info *info, lks_error *err) {
    mtp *self = *state = calloc(1, sizeof *self);
    if (!self)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    if (!lks_v4_stages_open(&self->stages, backend, target, options, err))
        return false;
    request_inputs(self);
    lks_ring streams = streams_ring(self, NULL);
    *info = (lks_drafter_info){
        .facts = {.kind = LKS_DRAFTER_MTP, .most_drafts = LKS_MAX_DRAFTS, .is_sequential = true},
        .taps = {.count = 1, .layers = {self->stages.config->n_layers - 1}, .is_whole = true},
        .seat_bytes = sizeof(float) * streams.width * lks_ring_rows(streams.reach),
        .checkpoint_bytes = sizeof(float) * streams.width * streams.n_saved,
    };
    return lks_v4_stages_describe(&self->stages, read_pass, self, info, err);
}

static size_t token_part_count(const mtp *self, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_rows * self->stages.config->hidden;
}

static uint64_t mtp_activation_bytes(const void *state, const lks_model_capacity *capacity) {
    const mtp *self = state;
    return lks_v4_stages_activation_bytes(&self->stages, capacity) +
           token_part_count(self, capacity) * sizeof(float);
}

static bool mtp_load(void *state, const lks_drafter_place *place, lks_digest *loaded, lks_error *err) {
    mtp *self = state;
    lks_fault fault;
    self->token_part =
        self->stages.backend->floats(place->device, token_part_count(self, &place->capacity), NULL, &fault);
    return self->token_part ? lks_v4_stages_load(&self->stages, place, loaded, err)
                            : lks_upload_fault(self->stages.source, "the drafter", &fault, err);
}

static bool mtp_read(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    return lks_reader_read(&((mtp *)state)->stages.reader, queue, step, fault);
}

static bool mtp_propose(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    mtp *self = state;
    queue->how = (lks_draft_pass){
        .pass = guess_pass,
        .model = self,
        .logits = self->stages.logits,
        .usable_vocab = queue->vocab,
        .path = step->path,
    };
    for (uint32_t draft = 0, most = lks_most_wanted(step); draft < most; draft++) {
        lks_draft_queue_draw_each(queue, step, draft);
        if (!lks_draft_queue_run(queue, fault))
            return false;
    }
    return true;
}

static void mtp_close(void *state) {
    if (state)
        lks_v4_stages_close(&((mtp *)state)->stages);
    free(state);
}

const lks_drafter_class lks_mtp_class = {
    .open = mtp_open,
    .activation_bytes = mtp_activation_bytes,
    .load = mtp_load,
    .read_all = read_pass,
    .read = mtp_read,
    .propose = mtp_propose,
    .close = mtp_close,
};
