/* DeepSeek V4's DSpark: layers whose windows are made from the target's features, and which score a whole
 * block in one pass. */
#include <stdlib.h>
#include <sys/param.h>

#include "worker/draft/deepseek4/stages.h"
#include "worker/draft/kind.h"
#include "worker/draft/markov.h"
#include "worker/draft/taps.h"
#include "worker/model/upload.h"

typedef struct {
    lks_v4_stages stages;
    uint32_t mask_token;
    lks_matmul feature_projection;
    const float *feature_norm;
    lks_markov_head markov;
} dspark;

/* Every stage takes its window from the same projection of the features, with no mixer of its own. */
static void read_pass(void *state, const lks_step *step) {
    (void)step;
    const dspark *self = state;
    const lks_v4_stages *stages = &self->stages;
    const lks_v4_stack *stack = &stages->stack;
    stack->backend->take_rows(stack->device, stages->reader.rows, stages->reader.width);
    stack->backend->matmul(stack->device, stack->output, &self->feature_projection);
    stack->backend->rms_norm(stack->device, stack->output, self->feature_norm, stack->config->hidden,
                             stack->config->norm_eps, LKS_ALL_ROWS);
    for (uint32_t i = 0; i < stages->count; i++) {
        lks_v4_place place = lks_v4_stages_place(stages, i);
        lks_v4_keep_window(stack, &stages->layers[i], &place);
    }
}

static void score_pass(void *state, const lks_step *step) {
    (void)step;
    const lks_v4_stages *stages = &((const dspark *)state)->stages;
    lks_v4_embed(&stages->stack, stages->tables.embedding);
    for (uint32_t i = 0; i < stages->count; i++) {
        lks_v4_place place = lks_v4_stages_place(stages, i);
        place.keeps_nothing = true;
        lks_v4_run_layer(&stages->stack, &stages->layers[i], &place);
    }
    lks_v4_project(&stages->stack, &stages->head_mixer, stages->tables.head, stages->logits);
}

static bool read_settings(dspark *self, lks_drafter_info *info, lks_error *err) {
    const lks_v4_draft_form *form = self->stages.form;
    const lks_model_info *target = lks_model_describe(self->stages.target);
    lks_error problem;
    lks_settings settings = lks_source_settings(self->stages.source, &problem);
    uint32_t block_size =
        lks_setting_count(&settings, form->dspark.block_key, LKS_REQUIRED, 1, LKS_MAX_BLOCK_SIZE);
    self->mask_token =
        lks_setting_count(&settings, form->dspark.mask_key, LKS_REQUIRED, 0, target->vocab - 1);
    *info = (lks_drafter_info){
        .facts = {.kind = LKS_DRAFTER_DSPARK, .most_drafts = MIN(block_size, LKS_MAX_DRAFTS)}};
    lks_read_taps(self->stages.source, &settings,
                  (lks_tap_list){form->dspark.taps_key, form->dspark.first_layer, 0}, target, &info->taps);
    return lks_settings_check(&settings, err);
}

static void request_ends(dspark *self, uint32_t n_taps) {
    lks_v4_stages *stages = &self->stages;
    const lks_v4_draft_form *form = stages->form;
    lks_weight_name norm = lks_v4_stages_name(stages, 0, form->dspark.norm),
                    table = lks_v4_stages_name(stages, stages->count - 1, form->dspark.markov_table),
                    projection =
                        lks_v4_stages_name(stages, stages->count - 1, form->dspark.markov_projection),
                    confidence = lks_v4_stages_name(stages, stages->count - 1, form->dspark.confidence);
    self->feature_projection.n_parts = 1;
    lks_weights_matrix(&stages->weights, lks_v4_stages_name(stages, 0, form->dspark.projection),
                       n_taps * stages->config->hidden, &self->feature_projection.parts[0]);
    lks_weights_vector(&stages->weights, &norm, 1, &self->feature_norm);
    lks_markov_request(&self->markov, &stages->weights,
                       &(lks_markov_names){table.name, projection.name, confidence.name},
                       stages->config->vocab);
}

static bool dspark_open(void **state, const lks_backend *backend, const lks_model *target,
                        const lks_model_options *options, lks_drafter_info *info, lks_error *err) {
    dspark *self = *state = calloc(1, sizeof *self);
    if (!self)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    if (!lks_v4_stages_open(&self->stages, backend, target, options, err) || !read_settings(self, info, err))
        return false;
    request_ends(self, info->taps.count);
    return lks_v4_stages_describe(&self->stages, read_pass, self, info, err);
}

static uint64_t dspark_activation_bytes(const void *state, const lks_model_capacity *capacity) {
    const dspark *self = state;
    return lks_v4_stages_activation_bytes(&self->stages, capacity) +
           lks_markov_bytes(&self->markov, capacity);
}

static bool dspark_load(void *state, const lks_drafter_place *place, lks_digest *loaded, lks_error *err) {
    dspark *self = state;
    lks_fault fault;
    return lks_markov_prepare(&self->markov, self->stages.backend, place, &fault)
               ? lks_v4_stages_load(&self->stages, place, loaded, err)
               : lks_upload_fault(self->stages.source, "the drafter", &fault, err);
}

static bool dspark_read(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    return lks_reader_read(&((dspark *)state)->stages.reader, queue, step, fault);
}

static bool dspark_propose(void *state, lks_draft_queue *queue, const lks_draft_step *step,
                           lks_fault *fault) {
    dspark *self = state;
    lks_markov_block block = {score_pass, self, self->stages.logits, self->mask_token};
    return lks_markov_propose(&self->markov, &block, queue, step, fault);
}

static void dspark_close(void *state) {
    if (state)
        lks_v4_stages_close(&((dspark *)state)->stages);
    free(state);
}

const lks_drafter_class lks_v4_dspark_class = {
    .open = dspark_open,
    .activation_bytes = dspark_activation_bytes,
    .load = dspark_load,
    .read_all = read_pass,
    .read = dspark_read,
    .propose = dspark_propose,
    .close = dspark_close,
};
