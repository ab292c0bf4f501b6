#include "worker/draft/deepseek4/stages.h"

#include <stdio.h>

#include "worker/draft/vocabulary.h"
#include "worker/format/identity.h"
#include "worker/model/upload.h"

lks_weight_name lks_v4_stages_name(const lks_v4_stages *stages, uint32_t stage, const char *name) {
    const lks_v4_draft_form *form = stages->form;
    lks_weight_name whole = {.rows = stages->config->hidden};
    if (name[0] == '.')
        snprintf(whole.name, sizeof whole.name, "%s.%u%s", form->stem,
                 stage + (form->follows_target ? stages->config->n_layers : 0), name);
    else
        snprintf(whole.name, sizeof whole.name, "%s", name);
    return whole;
}

static const lks_tensor *find_input_norm(const lks_v4_stages *stages, uint32_t stage) {
    return lks_source_find(stages->source, lks_v4_stages_name(stages, stage, ".attn_norm.weight").name);
}

/* Some forms state no dimensions, so the tensors are compared with the target's. */
static bool check_target(const lks_v4_stages *stages, lks_error *err) {
    const lks_model_info *target = lks_model_describe(stages->target);
    const char *path = stages->source->path.text;
    if (!stages->config)
        return lks_fail(err, LKS_EINVAL, "%s is for a DeepSeek V4 target, but %s is a %s model", path,
                        target->name, target->family);
    const lks_tensor *norm = find_input_norm(stages, 0);
    if (!norm && stages->form->follows_target)
        return lks_fail(err, LKS_EINVAL, "%s has no layer %u, which would follow those of %s", path,
                        target->n_layers, target->name);
    if (norm && norm->n_dims == 1 && norm->shape[0] != target->hidden)
        return lks_fail(err, LKS_EINVAL, "%s is for a target with a hidden size of %llu, but %s has %u", path,
                        (unsigned long long)norm->shape[0], target->name, target->hidden);
    return lks_check_same_vocabulary(stages->target, stages->source, 0, err);
}

/* A stage past the most that it may have is refused as a tensor without a place. */
static void request_stages(lks_v4_stages *stages) {
    const lks_v4_config *config = stages->config;
    const lks_v4_draft_form *form = stages->form;
    const lks_v4_layer_kind *last = &config->layers[config->n_layers - 1];
    lks_v4_layer_kind kind = {.limit = last->limit, .shared_limit = last->shared_limit};
    do {
        lks_v4_request_layer(config, &stages->weights, lks_v4_stages_name(stages, stages->count, ".").name,
                             kind, &stages->layers[stages->count]);
        stages->count++;
    } while (!form->is_mtp && stages->count < LKS_V4_MAX_STAGES && find_input_norm(stages, stages->count));
    lks_weight_name projection = lks_v4_stages_name(stages, stages->count - 1, form->head.projection),
                    base = lks_v4_stages_name(stages, stages->count - 1, form->head.base),
                    scale = lks_v4_stages_name(stages, stages->count - 1, form->head.scale),
                    norm = lks_v4_stages_name(stages, stages->count - 1, form->head.norm);
    lks_v4_request_mixer(config, &stages->weights,
                         (lks_v4_mixer_names){projection.name, base.name, scale.name, norm.name}, true,
                         &stages->head_mixer);
    for (size_t i = 0; i < stages->source->n_tensors; i++)
        stages->weights.claimed[i] |= lks_v4_is_targets_tensor(form, stages->source->tensors[i].name);
}

bool lks_v4_stages_open(lks_v4_stages *stages, const lks_backend *backend, const lks_model *target,
                        const lks_model_options *options, lks_error *err) {
    const lks_type_info *quant;
    stages->backend = backend;
    stages->target = target;
    stages->config = lks_v4_config_of(target);
    if (!lks_find_quant(options->quant, &quant, err) || !lks_source_open(&stages->source, options->path, err))
        return false;
    if (!(stages->form = lks_v4_find_draft_form(stages->source)))
        return lks_fail(err, LKS_EIO, "%s changed while the drafter was opening", options->path);
    if (!check_target(stages, err) || !lks_weights_start(&stages->weights, stages->source, quant, err))
        return false;
    request_stages(stages);
    return true;
}

lks_v4_place lks_v4_stages_place(const lks_v4_stages *stages, uint32_t stage) {
    lks_layer_info window = {0};
    lks_v4_measure_state(stages->config, 0, &window);
    return (lks_v4_place){
        .seat_offset = stages->place.seat_offset + stage * window.seat_bytes,
        .checkpoint_offset = stages->place.checkpoint_offset + stage * window.checkpoint_bytes,
    };
}

bool lks_v4_stages_describe(lks_v4_stages *stages, lks_pass read_pass, void *drafter, lks_drafter_info *info,
                            lks_error *err) {
    const lks_model_info *target = lks_model_describe(stages->target);
    if (!lks_weights_finish(&stages->weights, err))
        return false;
    lks_model_info sizes = {0};
    lks_layer_info window = {0};
    lks_weights_measure(&stages->weights, stages->backend, &sizes, NULL);
    lks_v4_measure_state(stages->config, 0, &window);
    stages->reader = (lks_feature_reader){
        .pass = read_pass,
        .drafter = drafter,
        .width = lks_feature_width(target, &info->taps),
        .context = target->context,
        .has_rings = true,
    };
    info->facts.context = target->context;
    info->facts.reads_features = info->facts.borrows_tables = true;
    info->facts.weight_bytes = sizes.weight_bytes;
    info->shape.vocab = target->vocab;
    info->max_cols = lks_weights_max_cols(&stages->weights);
    info->seat_bytes += stages->count * window.seat_bytes;
    info->checkpoint_bytes += stages->count * window.checkpoint_bytes;
    info->files = stages->source;
    return true;
}

static size_t residual_count(const lks_v4_stages *stages, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_rows * LKS_STREAMS * stages->config->hidden;
}

static size_t logit_count(const lks_v4_stages *stages, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_outputs * stages->config->vocab;
}

uint64_t lks_v4_stages_activation_bytes(const lks_v4_stages *stages, const lks_model_capacity *capacity) {
    return lks_v4_activation_bytes(stages->config, capacity->max_rows) + lks_reader_bytes(&stages->reader) +
           (residual_count(stages, capacity) + logit_count(stages, capacity)) * sizeof(float);
}

static bool allocate_activations(lks_v4_stages *stages, lks_error *err) {
    const lks_backend *backend = stages->backend;
    const lks_model_capacity *capacity = &stages->place.capacity;
    lks_device *device = stages->place.device;
    lks_fault fault;
    float *residual = backend->floats(device, residual_count(stages, capacity), NULL, &fault);
    return (residual &&
            lks_v4_prepare(&stages->stack, stages->config, backend, device, capacity->max_rows, residual,
                           &fault) &&
            lks_reader_prepare(&stages->reader, backend, &stages->place, &fault) &&
            (stages->logits = backend->floats(device, logit_count(stages, capacity), NULL, &fault))) ||
           lks_upload_fault(stages->source, "the drafter", &fault, err);
}

bool lks_v4_stages_load(lks_v4_stages *stages, const lks_drafter_place *place, lks_digest *loaded,
                        lks_error *err) {
    stages->place = *place;
    stages->tables = lks_model_lend_tables(stages->target);
    if (!allocate_activations(stages, err) ||
        !lks_upload_weights(&stages->weights, stages->backend, place->device,
                            &(lks_model_load_options){.threads = place->threads}, err))
        return false;
    const lks_file *changed = lks_first_changed(stages->source->files, stages->source->n_files);
    if (changed)
        return lks_fail(err, LKS_EIO, "%s changed while the drafter was loading", changed->path);
    *loaded = stages->weights.digest;
    lks_v4_stages_close(stages);
    return true;
}

void lks_v4_stages_close(lks_v4_stages *stages) {
    lks_weights_free(&stages->weights);
    lks_source_close(stages->source);
    stages->source = NULL;
}
