/* DFlash: Qwen3 layers that attend to the target's features and draft a whole block in one pass. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "worker/draft/dflash_config.h"
#include "worker/draft/kind.h"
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
    uint32_t vocab, feature_width;
    lks_drafter_place place;
    float *logits;
    float *deferred;       /* [LKS_PAGE_ROWS] rows of features, each at its place in a page */
    const float *features; /* that the next pass takes; the step's first row between passes */
    float *kept;           /* where the pass that defers puts them */
} dflash;

static bool request_weights(dflash *self, lks_error *err) {
    uint32_t hidden = self->stack.config.hidden;
    lks_weight_name fc = {.rows = hidden}, norm = {.rows = hidden};
    snprintf(fc.name, sizeof fc.name, "%s", self->config.fc_name);
    snprintf(norm.name, sizeof norm.name, "%s", self->config.norm_name);
    self->fc.n_parts = 1;
    lks_weights_matrix(&self->weights, fc, self->feature_width, false, &self->fc.parts[0]);
    lks_weights_vector(&self->weights, &norm, 1, &self->feature_norm);
    lks_llama_request_tensors(&self->stack.config, &self->weights, &self->stack.tensors);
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
    self->feature_width = self->config.taps.count * layers->hidden;
    if (!lks_weights_start(&self->weights, self->source, quant, err) || !request_weights(self, err))
        return false;
    lks_model_info sizes = {0};
    lks_weights_measure(&self->weights, backend, &sizes, NULL);
    *info = (lks_drafter_info){
        .facts = {.kind = LKS_DRAFTER_DFLASH,
                  .most_drafts = MIN(self->config.block_size - 1, LKS_MAX_DRAFTS),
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

static size_t deferred_count(const dflash *self) {
    return (size_t)LKS_PAGE_ROWS * self->feature_width;
}

static uint64_t dflash_activation_bytes(const void *state, const lks_model_capacity *capacity) {
    const dflash *self = state;
    return lks_llama_family.activation_bytes(&self->stack, capacity->max_rows) +
           (residual_count(self, capacity) + logit_count(self, capacity) + deferred_count(self)) *
               sizeof(float);
}

static bool allocate_activations(dflash *self, lks_error *err) {
    const lks_backend *backend = self->backend;
    const lks_model_capacity *capacity = &self->place.capacity;
    lks_device *device = self->place.device;
    lks_fault fault;
    float *residual = backend->floats(device, residual_count(self, capacity), NULL, &fault);
    return (residual &&
            lks_llama_family.prepare(&self->stack, backend, device, capacity->max_rows, residual, &fault) &&
            (self->deferred = backend->floats(device, deferred_count(self), NULL, &fault)) &&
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
    self->features = place->features;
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

/* Every layer takes its K and V from the same projection of the features, with no norm of its own. */
static void read_pass(void *state, const lks_step *step) {
    (void)step;
    const dflash *self = state;
    const lks_llama *stack = &self->stack;
    self->backend->take_rows(stack->device, self->features, self->feature_width);
    self->backend->matmul(stack->device, stack->residual, &self->fc);
    lks_llama_store_context(stack, self->feature_norm, self->place.page_offset);
}

static void defer_pass(void *state, const lks_step *step) {
    (void)step;
    const dflash *self = state;
    uint32_t width = self->feature_width;
    self->backend->copy_rows(self->stack.device, self->kept, width, self->features, width, width);
}

static void block_pass(void *state, const lks_step *step) {
    const dflash *self = state;
    const lks_llama *stack = &self->stack;
    if (step->n_rows > 0) {
        lks_llama_family.embed(stack);
        lks_llama_family.advance(stack, &(lks_layer_run){.layers = {0, stack->config.n_layers},
                                                         .page_offset = self->place.page_offset});
    }
    lks_llama_family.project(stack, self->logits);
    self->backend->sample(stack->device, self->logits);
}

static const float *step_row(const dflash *self, uint32_t row) {
    return self->place.features + (size_t)row * self->feature_width;
}

static float *deferred_row(const dflash *self, uint32_t position) {
    return self->deferred + (size_t)(position % LKS_PAGE_ROWS) * self->feature_width;
}

/* A recorded pass has its addresses in it, so only one that reads from the step's first row may be recorded.
 */
static bool run_queued(dflash *self, lks_draft_queue *queue, const lks_draft_step *step, lks_pass pass,
                       const float *features, lks_fault *fault) {
    self->features = features;
    queue->how = (lks_draft_pass){.pass = pass, .model = self, .path = step->path};
    queue->how.path.no_graphs |= pass != read_pass || features != self->place.features;
    queue->how.may_finish_late = lks_most_wanted(step) == 0; /* else it would be timed as proposing */
    bool ok = lks_draft_queue_run(queue, fault);
    self->features = self->place.features;
    return ok;
}

static bool defer(dflash *self, lks_draft_queue *queue, const lks_draft_step *step, const lks_draft_job *job,
                  lks_fault *fault) {
    self->kept = deferred_row(self, job->asked->position);
    lks_draft_queue_add(queue, job, job->asked->position, job->tokens[0]);
    return run_queued(self, queue, step, defer_pass, step_row(self, job->first_row), fault);
}

static bool catch_up(dflash *self, lks_draft_queue *queue, const lks_draft_step *step,
                     const lks_draft_job *job, lks_fault *fault) {
    uint32_t first = job->asked->position - job->asked->n_lagging;
    uint32_t end = MIN(job->asked->position, self->stack.config.context);
    for (uint32_t position = first; position < end;) {
        const float *features = deferred_row(self, position);
        for (; position < end && queue->n_rows < queue->capacity.max_rows; position++)
            lks_draft_queue_add(queue, job, position, job->lagging[position - first]);
        if (!run_queued(self, queue, step, read_pass, features, fault))
            return false;
    }
    return true;
}

/* One pass for each unbroken stretch of rows. Rejected rows are read too, since they are overwritten. */
static bool read_own_rows(dflash *self, lks_draft_queue *queue, const lks_draft_step *step,
                          lks_fault *fault) {
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        const lks_job *asked = job->asked;
        uint32_t count = 0, n_rows = asked->drafter_reads && !asked->defers_reading ? asked->n_rows : 0;
        for (; count < n_rows && asked->position + count < self->stack.config.context; count++)
            lks_draft_queue_add(queue, job, asked->position + count, job->tokens[count]);
        bool ends_stretch = count < asked->n_rows || job + 1 == step->jobs + step->n_jobs;
        const float *features = step_row(self, job->first_row + count - queue->n_rows);
        if (ends_stretch && !run_queued(self, queue, step, read_pass, features, fault))
            return false;
    }
    return true;
}

static bool dflash_read(void *state, lks_draft_queue *queue, const lks_draft_step *step, lks_fault *fault) {
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++)
        if (!(job->asked->defers_reading ? defer : catch_up)(state, queue, step, job, fault))
            return false;
    return read_own_rows(state, queue, step, fault);
}

static bool dflash_propose(void *state, lks_draft_queue *queue, const lks_draft_step *step,
                           lks_fault *fault) {
    dflash *self = state;
    queue->how = (lks_draft_pass){.pass = block_pass,
                                  .model = self,
                                  .logits = self->logits,
                                  .is_block = true,
                                  .usable_vocab = self->vocab,
                                  .path = step->path};
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        uint32_t position = job->asked->position + job->n_kept, n_wanted = job->asked->n_wanted;
        if (n_wanted == 0)
            continue;
        if (!lks_draft_queue_make_room(queue, n_wanted + 1, fault))
            return false;
        lks_draft_queue_penalize(queue, job, 0);
        lks_draft_queue_add(queue, job, position, job->anchor);
        for (uint32_t draft = 0; draft < n_wanted; draft++) {
            lks_draft_queue_add(queue, job, position + 1 + draft, self->config.mask_token);
            lks_draft_queue_sample(queue, job, draft, (lks_sampler){.top_p = 1.0f});
        }
    }
    return lks_draft_queue_run(queue, fault);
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
