/* DFlash: Qwen3 layers that attend to the target's features and draft a whole block in one pass. With a
 * Markov head it is DSpark. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "worker/draft/dflash_config.h"
#include "worker/draft/kind.h"
#include "worker/draft/reader.h"
#include "worker/format/identity.h"
#include "worker/model/llama/llama.h"
#include "worker/model/upload.h"

typedef struct {
    const lks_backend *backend;
    const lks_model *target;
    lks_source *source; /* with `weights`, only until it is loaded */
    lks_weights weights;
    lks_dflash_config config;
    lks_llama stack; /* with the target's embedding and head */
    lks_matmul fc;
    const float *feature_norm;
    uint32_t vocab;
    lks_drafter_place place;
    float *logits;
    lks_feature_reader reader;
    lks_markov_head markov;
} dflash;

/* Every layer takes its K and V from the same projection of the features, with no norm of its own. */
static void read_pass(void *state, const lks_step *step) {
    (void)step;
    const dflash *self = state;
    const lks_llama *stack = &self->stack;
    self->backend->take_rows(stack->device, self->reader.rows, self->reader.width);
    self->backend->matmul(stack->device, stack->residual, &self->fc);
    lks_llama_store_context(stack, self->feature_norm, self->place.page_offset);
}

/* Of a block's first rows, those that give no draft. */
static uint32_t silent_rows(const dflash *self) {
    return self->config.predicts_next ? 0 : 1;
}

static bool request_weights(dflash *self, lks_error *err) {
    uint32_t hidden = self->stack.config.hidden;
    lks_weight_name fc = {.rows = hidden}, norm = {.rows = hidden};
    snprintf(fc.name, sizeof fc.name, "%s", self->config.fc_name);
    snprintf(norm.name, sizeof norm.name, "%s", self->config.norm_name);
    self->fc.n_parts = 1;
    lks_weights_matrix(&self->weights, fc, self->reader.width, &self->fc.parts[0]);
    lks_weights_vector(&self->weights, &norm, 1, &self->feature_norm);
    lks_llama_request_tensors(&self->stack.config, &self->weights, &self->stack.tensors);
    if (self->config.markov)
        lks_markov_request(&self->markov, &self->weights, self->config.markov, self->vocab);
    if (self->config.has_table_copies) {
        lks_weights_ignore(&self->weights, "embed_tokens.weight");
        lks_weights_ignore(&self->weights, "lm_head.weight");
    }
    return lks_weights_finish(&self->weights, err);
}

static bool dflash_open(void **state, const lks_backend *backend, const lks_model *target,
                        const lks_model_options *options, lks_drafter_info *info, lks_error *err) {
    dflash *self = *state = calloc(1, sizeof *self);
    if (!self)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    const lks_llama_config *layers = &self->stack.config;
    const lks_type_info *quant;
    if (!lks_find_quant(options->quant, &quant, err) || !lks_source_open(&self->source, options->path, err) ||
        !lks_dflash_read_config(self->source, target, &self->config, &self->stack.config, err))
        return false;
    self->backend = backend;
    self->target = target;
    self->vocab = lks_model_describe(target)->vocab;
    self->reader = (lks_feature_reader){.pass = read_pass,
                                        .drafter = self,
                                        .width = self->config.taps.count * layers->hidden,
                                        .context = layers->context};
    if (!lks_weights_start(&self->weights, self->source, quant, err) || !request_weights(self, err))
        return false;
    lks_model_info sizes = {0};
    lks_weights_measure(&self->weights, backend, &sizes, NULL);
    *info = (lks_drafter_info){
        .facts = {.kind = self->config.markov ? LKS_DRAFTER_DSPARK : LKS_DRAFTER_DFLASH,
                  .most_drafts = MIN(self->config.block_size - silent_rows(self), LKS_MAX_DRAFTS),
                  .context = layers->context,
                  .reads_features = true,
                  .page_bytes = layers->n_layers * lks_kv_layer_bytes(layers->n_kv_heads, layers->head_dim),
                  .weight_bytes = sizes.weight_bytes,
                  .borrows_tables = true},
        .taps = self->config.taps,
        .shape = {self->vocab, layers->n_heads, layers->n_kv_heads, layers->head_dim},
        .max_cols = lks_weights_max_cols(&self->weights),
        .files = self->source,
    };
    return true;
}

static size_t residual_count(const dflash *self, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_rows * self->stack.config.hidden;
}

static size_t logit_count(const dflash *self, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_outputs * self->vocab;
}

static uint64_t dflash_activation_bytes(const void *state, const lks_model_capacity *capacity) {
    const dflash *self = state;
    return lks_llama_family.activation_bytes(&self->stack, capacity->max_rows) +
           (residual_count(self, capacity) + logit_count(self, capacity)) * sizeof(float) +
           lks_reader_bytes(&self->reader) + lks_markov_bytes(&self->markov, capacity);
}

static bool allocate_activations(dflash *self, lks_error *err) {
    const lks_backend *backend = self->backend;
    const lks_model_capacity *capacity = &self->place.capacity;
    lks_device *device = self->place.device;
    lks_fault fault;
    float *residual = backend->floats(device, residual_count(self, capacity), NULL, &fault);
    return (residual &&
            lks_llama_family.prepare(&self->stack, backend, device, capacity->max_rows, residual, &fault) &&
            lks_reader_prepare(&self->reader, backend, &self->place, &fault) &&
            (!self->config.markov || lks_markov_prepare(&self->markov, backend, &self->place, &fault)) &&
            (self->logits = backend->floats(device, logit_count(self, capacity), NULL, &fault))) ||
           lks_upload_fault(self->source, "the drafter", &fault, err);
}

static void close_files(dflash *self) {
    lks_weights_free(&self->weights);
    lks_source_close(self->source);
    self->source = NULL;
}

static bool dflash_load(void *state, const lks_drafter_place *place, lks_digest *loaded, lks_error *err) {
    dflash *self = state;
    lks_model_load_options options = {.threads = place->threads};
    lks_model_tables tables = lks_model_lend_tables(self->target);
    self->place = *place;
    self->stack.tensors.embedding = tables.embedding;
    self->stack.tensors.head = tables.head;
    if (!allocate_activations(self, err) ||
        !lks_upload_weights(&self->weights, self->backend, place->device, &options, err))
        return false;
    const lks_file *changed = lks_first_changed(self->source->files, self->source->n_files);
    if (changed)
        return lks_fail(err, LKS_EIO, "%s changed while the drafter was loading", changed->path);
    *loaded = self->weights.digest;
    close_files(self);
    return true;
}

static void score_pass(void *state, const lks_step *step) {
    const dflash *self = state;
    const lks_llama *stack = &self->stack;
    if (step->n_rows > 0) {
        lks_llama_family.embed(stack);
        lks_llama_family.advance(stack, &(lks_layer_run){.layers = {0, stack->config.n_layers},
                                                         .page_offset = self->place.page_offset});
    }
    lks_llama_family.project(stack, self->logits);
}

static void block_pass(void *state, const lks_step *step) {
    const dflash *self = state;
    score_pass(state, step);
    self->backend->sample(self->stack.device, self->logits);
}

static bool dflash_read(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    return lks_reader_read(&((dflash *)state)->reader, queue, step, fault);
}

static bool pick_best(dflash *self, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    uint32_t n_silent = silent_rows(self);
    queue->how = (lks_draft_pass){.pass = block_pass,
                                  .model = self,
                                  .logits = self->logits,
                                  .is_block = true,
                                  .usable_vocab = self->vocab,
                                  .path = step->path};
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        uint32_t n_rows = job->asked->n_wanted + n_silent;
        if (job->asked->n_wanted == 0)
            continue;
        if (!lks_draft_queue_make_room(queue, n_rows, fault))
            return false;
        lks_draft_queue_penalize(queue, job, 0);
        for (uint32_t row = 0; row < n_rows; row++) {
            lks_draft_queue_add(queue, job, lks_anchor_position(job) + row,
                                row ? self->config.mask_token : job->anchor);
            if (row >= n_silent)
                lks_draft_queue_sample(queue, job, row - n_silent, (lks_sampler){.top_p = 1.0f});
        }
    }
    return lks_draft_queue_run(queue, fault);
}

static bool dflash_propose(void *state, lks_draft_queue *queue, const lks_draft_step *step,
                           lks_fault *fault) {
    dflash *self = state;
    lks_markov_block block = {score_pass, self, self->logits, self->config.mask_token};
    return self->config.markov ? lks_markov_propose(&self->markov, &block, queue, step, fault)
                               : pick_best(self, queue, step, fault);
}

static void dflash_close(void *state) {
    if (state)
        close_files(state);
    free(state);
}

const lks_drafter_class lks_dflash_class = {
    .open = dflash_open,
    .activation_bytes = dflash_activation_bytes,
    .load = dflash_load,
    .read_all = read_pass,
    .read = dflash_read,
    .propose = dflash_propose,
    .close = dflash_close,
};
