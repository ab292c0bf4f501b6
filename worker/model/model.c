#include "worker/model/model.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "worker/experts/store.h"
#include "worker/format/identity.h"
#include "worker/format/text.h"
#include "worker/model/crew.h"
#include "worker/model/family.h"
#include "worker/model/upload.h"

static const lks_family *const families[] = {&lks_llama_family, &lks_v4_family};

struct lks_model {
    const lks_backend *backend;
    const lks_family *family;
    void *state;
    char *name;
    lks_model_info info;
    lks_layer_info *layers;
    lks_limits limits;  /* without a capacity */
    lks_source *source; /* only until it is loaded, unless experts stream */
    lks_weights weights;
    lks_expert_store *experts;
    lks_device *device;
    lks_layer_run held;
    lks_digest loaded;
    float *residual, *logits;
};

/* Refuses what no family can run. Returns the architecture's name, or NULL if none is given. */
static const char *read_architecture(const lks_settings *settings, lks_format format) {
    if (format == LKS_FORMAT_GGUF) {
        const char *kind = lks_setting_text(settings, "general.type", "model");
        if (strcmp(kind, "model") != 0)
            lks_settings_refuse(settings, LKS_EUNSUPPORTED, "general.type is \"%.40s\", not \"model\"", kind);
        return lks_setting_text(settings, "general.architecture", NULL);
    }
    return lks_setting_text(settings, "model_type", NULL);
}

static bool check_quantization(const lks_settings *settings, const lks_family *family, lks_error *err) {
    lks_settings quantization = lks_setting_group(settings, "quantization_config");
    const char *method = lks_setting_text(&quantization, "quant_method", "no quant_method");
    if (json_object_size(quantization.object) > 0 && !(family->takes_fp8 && strcmp(method, "fp8") == 0))
        lks_settings_refuse(
            settings, LKS_EUNSUPPORTED,
            "quantization_config (%.40s) is not supported: use the unquantized model or a GGUF", method);
    return lks_settings_check(settings, err);
}

static bool open_family(lks_model *model, const lks_model_options *options, lks_error *err) {
    lks_error problem;
    lks_settings settings = lks_source_settings(model->source, &problem);
    const char *drafter = lks_source_drafter_architecture(model->source);
    if (drafter)
        return lks_fail(
            err, LKS_EINVAL,
            "%s is a drafter (%.60s), not a model: give it to --draft, and its target as the model",
            model->source->path.text, drafter);
    const char *architecture = read_architecture(&settings, model->source->format);
    if (!lks_settings_check(&settings, err))
        return false;
    if (!architecture)
        return lks_fail(err, LKS_EFORMAT, "%s names no architecture: %s is missing", settings.path,
                        model->source->format == LKS_FORMAT_GGUF ? "general.architecture" : "model_type");
    char known[200] = "";
    for (size_t i = 0, at = 0; i < LKS_COUNT(families); i++, at = strlen(known)) {
        if (families[i]->knows(architecture)) {
            model->family = families[i];
            return check_quantization(&settings, model->family, err) &&
                   model->family->open(&model->state, architecture, options, &model->weights, &model->info,
                                       &model->limits, err);
        }
        snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "", families[i]->architectures);
    }
    return lks_fail(err, LKS_EUNSUPPORTED, "%s: unknown architecture \"%.60s\" (supported: %s)",
                    settings.path, architecture, known);
}

static bool open_model(lks_model *model, const lks_model_options *options, lks_error *err) {
    const lks_type_info *quant;
    if (!lks_find_quant(options->quant, &quant, err) ||
        !lks_source_open(&model->source, options->path, err) ||
        !lks_weights_start(&model->weights, model->source, quant, err) || !open_family(model, options, err) ||
        !lks_weights_finish(&model->weights, err))
        return false;
    lks_model_info *info = &model->info;
    info->name = model->name = strdup(model->source->name);
    info->layers = model->layers = calloc(info->n_layers, sizeof *model->layers);
    if (!model->name || !model->layers)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    lks_weights_measure(&model->weights, model->backend, info, model->layers);
    for (uint32_t i = 0; i < info->n_layers; i++) {
        lks_layer_info *layer = &model->layers[i];
        model->family->measure_state(model->state, i, layer);
        info->page_bytes += layer->page_bytes;
        info->seat_bytes += layer->seat_bytes;
        info->checkpoint_bytes += layer->checkpoint_bytes;
    }
    info->stamp = lks_source_stamp(model->source);
    model->limits.max_cols = MAX(model->limits.max_cols, lks_weights_max_cols(&model->weights));
    model->limits.vocab = info->vocab;
    return true;
}

bool lks_model_open(lks_model **out, const lks_backend *backend, const lks_model_options *options,
                    lks_error *err) {
    *out = NULL;
    lks_model *model = calloc(1, sizeof *model);
    if (!model)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", options->path);
    model->backend = backend;
    if (!open_model(model, options, err)) {
        lks_model_close(model);
        return false;
    }
    *out = model;
    return true;
}

const lks_model_info *lks_model_describe(const lks_model *model) {
    return &model->info;
}

const void *lks_model_state(const lks_model *model, const lks_family *family) {
    return model->family == family ? model->state : NULL;
}

static bool has_files(const lks_model *model, lks_error *err) {
    return (model->source && !model->experts) ||
           lks_fail(err, LKS_EINTERNAL, "the files of %s were closed by loading it", model->name);
}

bool lks_model_read_vocabulary(const lks_model *model, lks_vocabulary *out, lks_error *err) {
    *out = (lks_vocabulary){0};
    return has_files(model, err) && lks_source_read_vocabulary(model->source, model->info.vocab, out, err);
}

const lks_source *lks_model_files(const lks_model *model) {
    return model->source;
}

const lks_limits *lks_model_limits(const lks_model *model) {
    return &model->limits;
}

static size_t logit_count(const lks_model *model, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_outputs * model->info.vocab;
}

static size_t residual_count(const lks_model *model, const lks_model_capacity *capacity) {
    return (size_t)capacity->max_rows * model->info.residual_width;
}

uint64_t lks_model_activation_bytes(const lks_model *model, const lks_model_capacity *capacity) {
    return model->family->activation_bytes(model->state, capacity->max_rows) +
           (residual_count(model, capacity) + logit_count(model, capacity)) * sizeof(float);
}

static void close_files(lks_model *model) {
    lks_weights_free(&model->weights);
    if (model->experts)
        return;
    lks_source_close(model->source);
    model->source = NULL;
}

static bool allocate_activations(lks_model *model, const lks_model_capacity *capacity, lks_error *err) {
    const lks_backend *backend = model->backend;
    lks_device *device = model->device;
    bool has_last = model->held.layers.first + model->held.layers.count == model->info.n_layers;
    lks_fault fault;
    return ((model->residual = backend->floats(device, residual_count(model, capacity), NULL, &fault)) &&
            model->family->prepare(model->state, backend, device, capacity->max_rows, model->residual,
                                   &fault) &&
            (!has_last ||
             (model->logits = backend->floats(device, logit_count(model, capacity), NULL, &fault)))) ||
           lks_upload_fault(model->source, "the model", &fault, err);
}

/* Experts that are not read now cannot be hashed, so what a write would change stands for them. */
static bool stream_experts(lks_model *model, const lks_model_load_options *options, lks_error *err) {
    lks_expert_room room = {model->backend, model->device, options->expert_cache, options->expert_ram,
                            lks_crew_size(options->threads)};
    for (const lks_file *file = model->source->files; file < model->source->files + model->source->n_files;
         file++) {
        int64_t state[] = {(int64_t)file->size, file->stamp.modified_seconds,
                           file->stamp.modified_nanoseconds};
        lks_digest_chain(&model->weights.digest, lks_hash_bytes(state, sizeof state, 0));
    }
    return lks_expert_store_open(&model->experts, &model->weights, model->source, &room, err);
}

static bool load_layers(lks_model *model, const lks_model_load_options *options, lks_error *err) {
    const lks_source *source = model->source;
    lks_weights_keep(&model->weights, options->layers, model->info.n_layers, options->lends_tables);
    if ((options->layers.count > 0 && !allocate_activations(model, &options->capacity, err)) ||
        !lks_source_hash_settings(source, &model->loaded, err) ||
        (options->expert_cache && !stream_experts(model, options, err)) ||
        !lks_upload_weights(&model->weights, model->backend, model->device, options, err))
        return false;
    lks_digest_chain(&model->loaded, model->weights.digest);
    if (model->info.rounds_kv)
        lks_digest_chain(&model->loaded, lks_hash_bytes("rounds_kv", strlen("rounds_kv"), 0));
    const lks_file *changed = lks_first_changed(source->files, source->n_files);
    return !changed || lks_fail(err, LKS_EIO, "%s changed while the model was loading", changed->path);
}

bool lks_model_load(lks_model *model, lks_device *device, const lks_model_load_options *options,
                    lks_error *err) {
    lks_layer_range layers = options->layers;
    if (!has_files(model, err))
        return false;
    if ((uint64_t)layers.first + layers.count > model->info.n_layers)
        return lks_fail(err, LKS_EINVAL, "cannot load %u layers from layer %u on: %s has %u", layers.count,
                        layers.first, model->name, model->info.n_layers);
    model->device = device;
    model->held = (lks_layer_run){layers, options->page_offset, options->taps, options->features};
    bool ok = (layers.count == 0 && !options->lends_tables) || load_layers(model, options, err);
    close_files(model);
    return ok;
}

lks_digest lks_model_loaded_digest(const lks_model *model) {
    return model->loaded;
}

lks_expert_store *lks_model_expert_store(const lks_model *model) {
    return model->experts;
}

lks_model_tables lks_model_lend_tables(const lks_model *model) {
    return model->family->tables(model->state);
}

void lks_model_pass(void *model, const lks_step *step) {
    const lks_model *self = model;
    if (step->n_rows > 0 && self->held.layers.first == 0)
        self->family->embed(self->state);
    if (step->n_rows > 0)
        self->family->advance(self->state, &self->held);
    if (step->n_outputs > 0) {
        self->family->project(self->state, self->logits);
        self->backend->sample(self->device, self->logits);
    }
}

float *lks_model_residual(const lks_model *model) {
    return model->residual;
}

const float *lks_model_logits(const lks_model *model) {
    return model->logits;
}

void lks_model_close(lks_model *model) {
    if (!model)
        return;
    if (model->family)
        model->family->close(model->state);
    lks_expert_store_close(model->experts);
    model->experts = NULL;
    close_files(model);
    free(model->layers);
    free(model->name);
    free(model);
}
