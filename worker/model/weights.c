#include "worker/model/weights.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "worker/model/upload.h"

bool lks_find_quant(const char *name, const lks_type_info **out, lks_error *err) {
    static const lks_type offered[] = {LKS_TYPE_Q8_0, LKS_TYPE_Q4_0};
    *out = NULL;
    if (!name || !name[0])
        return true;
    for (size_t i = 0; i < LKS_COUNT(offered); i++)
        if (strcasecmp(name, lks_type_find(offered[i])->name) == 0)
            *out = lks_type_find(offered[i]);
    return *out || lks_fail(err, LKS_EINVAL, "cannot quantize to \"%s\": the types are q8_0 and q4_0", name);
}

bool lks_weights_start(lks_weights *weights, const lks_source *source, const lks_type_info *quant,
                       lks_error *err) {
    /* Each item claims a tensor that no other has, so there are no more items than tensors. */
    *weights = (lks_weights){
        .source = source,
        .quant = quant,
        .items = calloc(source->n_tensors, sizeof *weights->items),
        .claimed = calloc(source->n_tensors, sizeof *weights->claimed),
    };
    return (weights->items && weights->claimed) ||
           lks_fail(err, LKS_ENOMEM, "no memory to list the weights of %s", source->path.text);
}

typedef struct {
    char text[LKS_MAX_TENSOR_DIMS * 22 + 1];
} shape_text;

static const char *spell_shape(const uint64_t *shape, uint32_t n_dims, shape_text *out) {
    out->text[0] = '\0';
    for (size_t i = 0, at = 0; i < n_dims; i++)
        at += (size_t)snprintf(out->text + at, sizeof out->text - at, "%s%" PRIu64, i ? ", " : "", shape[i]);
    return out->text;
}

static bool check_tensor(const lks_source *source, const lks_tensor *tensor, const uint64_t *shape,
                         uint32_t n_dims, lks_error *err) {
    const char *path = source->files[tensor->file].path;
    shape_text found, wanted;
    if (!tensor->type)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s: tensor %s has type %s, which is not supported", path,
                        tensor->name, tensor->type_name);
    if (tensor->n_dims != n_dims || memcmp(tensor->shape, shape, n_dims * sizeof *shape) != 0)
        return lks_fail(err, LKS_EFORMAT, "%s: tensor %s has shape [%s], but the model's settings need [%s]",
                        path, tensor->name, spell_shape(tensor->shape, tensor->n_dims, &found),
                        spell_shape(shape, n_dims, &wanted));
    return true;
}

/* cols is 0 for a vector. NULL once there is a problem. */
static const lks_tensor *claim(lks_weights *weights, const lks_weight_name *name, uint32_t cols) {
    const lks_source *source = weights->source;
    const lks_tensor *tensor = lks_source_find(source, name->name);
    if (weights->problem.code != LKS_OK)
        return NULL;
    if (!tensor)
        lks_error_set(&weights->problem, LKS_EFORMAT, "%s: tensor %s is missing", source->path.text,
                      name->name);
    else if (weights->claimed[tensor - source->tensors])
        lks_error_set(&weights->problem, LKS_EINTERNAL, "tensor %s was asked for twice", name->name);
    else if (check_tensor(source, tensor, (uint64_t[]){name->rows, cols}, cols ? 2 : 1, &weights->problem))
        weights->claimed[tensor - source->tensors] = true;
    return weights->problem.code == LKS_OK ? tensor : NULL;
}

static bool add_part(lks_weights *weights, lks_weight *item, const lks_weight_name *name) {
    item->parts[item->n_parts].rows = name->rows;
    item->parts[item->n_parts].paired_head_dim = name->paired_head_dim;
    item->parts[item->n_parts].tensor = claim(weights, name, item->cols);
    return item->parts[item->n_parts++].tensor != NULL;
}

static lks_type loaded_type(lks_type stored, const lks_type_info *quant, uint32_t cols) {
    bool shrinks = quant && cols % quant->block_weights == 0 &&
                   lks_row_bytes(quant->type, cols) < lks_row_bytes(stored, cols);
    return shrinks ? quant->type : stored;
}

void lks_weights_matrix(lks_weights *weights, lks_weight_name name, uint32_t cols, bool only_lookup,
                        const lks_matrix **slot) {
    lks_weight item = {.cols = cols, .owner = weights->owner, .only_lookup = only_lookup, .matrix = slot};
    if (!add_part(weights, &item, &name))
        return;
    item.type = loaded_type(item.parts[0].tensor->type->type, weights->quant, cols);
    weights->items[weights->count++] = item;
}

void lks_weights_vector(lks_weights *weights, const lks_weight_name *parts, uint32_t n_parts,
                        const float **slot) {
    lks_weight item = {.owner = weights->owner, .vector = slot};
    for (uint32_t i = 0; i < n_parts; i++)
        if (!add_part(weights, &item, &parts[i]))
            return;
    weights->items[weights->count++] = item;
}

void lks_weights_host_vector(lks_weights *weights, lks_weight_name name, float *out) {
    lks_weight item = {0};
    if (add_part(weights, &item, &name))
        lks_read_vector(weights, &item, out, &weights->problem);
}

void lks_weights_ignore(lks_weights *weights, const char *suffix) {
    for (size_t i = 0; i < weights->source->n_tensors; i++)
        weights->claimed[i] |= lks_ends_with(weights->source->tensors[i].name, suffix);
}

bool lks_weights_finish(const lks_weights *weights, lks_error *err) {
    const lks_source *source = weights->source;
    if (weights->problem.code != LKS_OK)
        return lks_fail(err, weights->problem.code, "%s", weights->problem.text);
    for (size_t i = 0; i < source->n_tensors; i++)
        if (!weights->claimed[i])
            return lks_fail(
                err, LKS_EUNSUPPORTED,
                "%s: tensor %s has no place in the model that the settings describe, and ignoring "
                "it could give wrong answers",
                source->files[source->tensors[i].file].path, source->tensors[i].name);
    return true;
}

static bool is_with_first(uint32_t owner) {
    return owner == LKS_WITH_FIRST_LAYER || owner == LKS_WITH_BOTH_ENDS;
}

static bool is_with_last(uint32_t owner) {
    return owner == LKS_WITH_LAST_LAYER || owner == LKS_WITH_BOTH_ENDS;
}

static void count_bytes(uint32_t owner, uint64_t bytes, lks_model_info *info, lks_layer_info *layers) {
    info->weight_bytes += bytes;
    info->first_bytes += is_with_first(owner) ? bytes : 0;
    info->last_bytes += is_with_last(owner) ? bytes : 0;
    info->tied_bytes += owner == LKS_WITH_BOTH_ENDS ? bytes : 0;
    if (owner < info->n_layers)
        layers[owner].weight_bytes += bytes;
}

void lks_weights_measure(const lks_weights *weights, const lks_backend *backend, lks_model_info *info,
                         lks_layer_info *layers) {
    uint64_t bytes_of_type[UINT8_MAX] = {0};
    lks_type commonest = LKS_TYPE_F32;
    for (const lks_weight *item = weights->items; item < weights->items + weights->count; item++) {
        uint32_t rows = lks_weight_rows(item);
        if (item->vector) {
            info->parameters += rows;
            count_bytes(item->owner, rows * sizeof(float), info, layers);
            info->bytes_per_token += rows * sizeof(float);
            continue;
        }
        uint64_t row_bytes = lks_row_bytes(item->type, item->cols);
        info->parameters += (uint64_t)rows * item->cols;
        count_bytes(item->owner, backend->matrix_bytes(item->type, rows, item->cols), info, layers);
        info->bytes_per_token += item->only_lookup ? row_bytes : rows * row_bytes;
        bytes_of_type[item->type] += rows * row_bytes;
        if (bytes_of_type[item->type] > bytes_of_type[commonest])
            commonest = item->type;
    }
    info->weight_type = lks_type_find(commonest)->name;
}

void lks_weights_keep(lks_weights *weights, lks_layer_range layers, uint32_t n_layers, bool both_ends) {
    uint32_t end = layers.first + layers.count;
    size_t kept = 0;
    for (size_t i = 0; i < weights->count; i++) {
        uint32_t owner = weights->items[i].owner;
        if ((owner >= layers.first && owner < end) ||
            ((both_ends || layers.first == 0) && is_with_first(owner)) ||
            ((both_ends || end == n_layers) && is_with_last(owner)))
            weights->items[kept++] = weights->items[i];
    }
    weights->count = kept;
}

uint32_t lks_weights_max_cols(const lks_weights *weights) {
    uint32_t most = 0;
    for (size_t i = 0; i < weights->count; i++)
        most = weights->items[i].cols > most ? weights->items[i].cols : most;
    return most;
}

void lks_weights_free(lks_weights *weights) {
    free(weights->items);
    free(weights->claimed);
    *weights = (lks_weights){0};
}
