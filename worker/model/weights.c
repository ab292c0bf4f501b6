#include "worker/model/weights.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#include "worker/model/chunk.h"
#include "worker/model/claim.h"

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
    *weights = (lks_weights){
        .source = source,
        .quant = quant,
        .claimed = calloc(source->n_tensors, sizeof *weights->claimed),
    };
    return weights->claimed ||
           lks_fail(err, LKS_ENOMEM, "no memory to list the weights of %s", source->path.text);
}

/* Returns the stored item with room for its parts, or NULL once there is a problem. */
static lks_weight *add_item(lks_weights *weights, lks_weight item) {
    if (weights->problem.code != LKS_OK)
        return NULL;
    if (weights->count == weights->capacity) {
        size_t capacity = 2 * weights->capacity + 64;
        lks_weight *items = reallocarray(weights->items, capacity, sizeof *items);
        weights->items = items ? items : weights->items;
        weights->capacity = items ? capacity : weights->capacity;
    }
    if (weights->count == weights->capacity || !(item.parts = calloc(item.n_parts, sizeof *item.parts))) {
        lks_error_set(&weights->problem, LKS_ENOMEM, "no memory to list the weights of %s",
                      weights->source->path.text);
        return NULL;
    }
    item.owner = weights->owner;
    weights->items[weights->count] = item;
    return &weights->items[weights->count++];
}

static lks_type loaded_type(lks_type stored, const lks_type_info *quant, uint32_t cols) {
    bool shrinks = quant && cols % quant->block_weights == 0 &&
                   lks_row_bytes(quant->type, cols) < lks_row_bytes(stored, cols);
    return shrinks ? quant->type : stored;
}

/* The narrowest type that holds these weights exactly, and that a matrix can have. */
static lks_type dense_type(lks_type stored) {
    if (!lks_type_find(stored)->banks_only)
        return stored;
    return stored == LKS_TYPE_MXFP4 ? LKS_TYPE_BF16 : LKS_TYPE_F32;
}

static lks_weight *add_matrix(lks_weights *weights, lks_weight_name name, uint32_t cols,
                              const lks_matrix **slot) {
    lks_weight *item = add_item(weights, (lks_weight){.n_parts = 1,
                                                      .cols = cols,
                                                      .first_col = name.col_share.index * cols,
                                                      .stored_cols = MAX(name.col_share.count, 1) * cols,
                                                      .rows_per_token = name.rows,
                                                      .matrix = slot});
    if (item && lks_claim_matrix(weights, &name, 1, cols, item->parts))
        item->type =
            loaded_type(dense_type(item->parts->type), name.is_never_quantized ? NULL : weights->quant, cols);
    return item;
}

void lks_weights_matrix(lks_weights *weights, lks_weight_name name, uint32_t cols, const lks_matrix **slot) {
    add_matrix(weights, name, cols, slot);
}

void lks_weights_table(lks_weights *weights, lks_weight_name name, uint32_t cols, bool is_tied,
                       const lks_matrix **slot) {
    lks_weight *item = add_matrix(weights, name, cols, slot);
    if (item) {
        item->is_table = true;
        item->is_tied = is_tied;
        item->rows_per_token = is_tied ? name.rows : 1;
    }
}

static lks_weight *add_bank(lks_weights *weights, lks_bank_shape shape, const lks_bank **slot) {
    return add_item(weights, (lks_weight){.n_parts = shape.n_experts,
                                          .cols = shape.cols,
                                          .stored_cols = shape.cols,
                                          .rows_per_token = (uint64_t)shape.n_chosen * shape.rows,
                                          .bank = slot,
                                          .mixture = shape.mixture});
}

void lks_weights_stacked_bank(lks_weights *weights, const char *name, lks_share share, lks_bank_shape shape,
                              const lks_bank **slot) {
    lks_weight_name each = {.rows = shape.rows, .row_share = share};
    snprintf(each.name, sizeof each.name, "%s", name);
    lks_weight *item = add_bank(weights, shape, slot);
    if (item && lks_claim_matrix(weights, &each, shape.n_experts, shape.cols, item->parts))
        item->type = loaded_type(item->parts->type, weights->quant, shape.cols);
}

void lks_weights_listed_bank(lks_weights *weights, const char *before, const char *after,
                             lks_bank_shape shape, const lks_bank **slot) {
    lks_weight *item = add_bank(weights, shape, slot);
    for (uint32_t i = 0; item && i < shape.n_experts; i++) {
        lks_weight_name each = {.rows = shape.rows};
        const lks_weight_part *first = item->parts, *part = &item->parts[i];
        snprintf(each.name, sizeof each.name, "%s%u%s", before, i, after);
        if (!lks_claim_matrix(weights, &each, 1, shape.cols, &item->parts[i]))
            return;
        if (part->type != first->type)
            lks_error_set(&weights->problem, LKS_EUNSUPPORTED,
                          "%s: tensor %s is %s and %s is %s, but a layer's experts must have one type",
                          weights->source->path.text, each.name, part->tensor->type_name, first->tensor->name,
                          first->tensor->type_name);
        item->type = loaded_type(first->type, weights->quant, shape.cols);
    }
}

void lks_weights_vector(lks_weights *weights, const lks_weight_name *parts, uint32_t n_parts,
                        const float **slot) {
    lks_weight *item = add_item(weights, (lks_weight){.n_parts = n_parts, .vector = slot});
    for (uint32_t i = 0; item && i < n_parts; i++)
        if (lks_claim_vector(weights, &parts[i], 0, false, &item->parts[i]))
            item->rows_per_token += parts[i].rows;
}

void lks_weights_floats(lks_weights *weights, lks_weight_name name, uint32_t cols, const float **slot) {
    lks_weight *item = add_item(
        weights, (lks_weight){.n_parts = 1, .rows_per_token = (uint64_t)name.rows * cols, .vector = slot});
    if (item)
        lks_claim_vector(weights, &name, cols, false, item->parts);
}

void lks_weights_choices(lks_weights *weights, lks_weight_name name, uint32_t cols, uint32_t n_choices,
                         const float **slot) {
    lks_weight *item = add_item(
        weights, (lks_weight){.n_parts = 1, .rows_per_token = cols, .n_choices = n_choices, .vector = slot});
    if (item)
        lks_claim_vector(weights, &name, cols, true, item->parts);
}

void lks_weights_host_vector(lks_weights *weights, lks_weight_name name, float *out) {
    lks_weight_part part;
    if (lks_claim_vector(weights, &name, 0, false, &part))
        lks_read_vector(weights, &(lks_weight){.parts = &part, .n_parts = 1}, out, &weights->problem);
}

void lks_weights_ignore(lks_weights *weights, const char *suffix) {
    for (size_t i = 0; i < weights->source->n_tensors; i++)
        weights->claimed[i] |= lks_ends_with(weights->source->tensors[i].name, suffix);
}

void lks_weights_ignore_under(lks_weights *weights, const char *prefix) {
    for (size_t i = 0; i < weights->source->n_tensors; i++)
        weights->claimed[i] |= strncmp(weights->source->tensors[i].name, prefix, strlen(prefix)) == 0;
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

size_t lks_weight_rows(const lks_weight *weight) {
    size_t rows = 0;
    for (uint32_t i = 0; i < weight->n_parts; i++)
        rows += weight->parts[i].rows;
    return rows;
}

size_t lks_loose_matrix_bytes(const lks_weight *bank) {
    return roundup(bank->parts->rows * lks_row_bytes(bank->type, bank->cols), LKS_EXPERT_ALIGNMENT);
}

static uint64_t device_bytes(const lks_weight *item, const lks_backend *backend) {
    if (item->vector)
        return lks_weight_rows(item) * sizeof(float);
    if (item->is_table && backend->table)
        return backend->table_bytes(item->type, item->parts->rows, item->cols, item->is_tied);
    return item->bank ? backend->bank_bytes(item->type, item->n_parts, item->parts->rows, item->cols)
                      : backend->matrix_bytes(item->type, item->parts->rows, item->cols);
}

void lks_weights_measure(const lks_weights *weights, const lks_backend *backend, lks_model_info *info,
                         lks_layer_info *layers) {
    uint64_t bytes_of_type[UINT8_MAX] = {0};
    lks_type commonest = LKS_TYPE_F32;
    for (const lks_weight *item = weights->items; item < weights->items + weights->count; item++) {
        size_t rows = lks_weight_rows(item);
        count_bytes(item->owner, device_bytes(item, backend), info, layers);
        if (item->bank && item->owner < info->n_layers) {
            layers[item->owner].bank_bytes += device_bytes(item, backend);
            layers[item->owner].expert_bytes += lks_loose_matrix_bytes(item);
        }
        if (item->vector) {
            info->parameters += rows;
            info->bytes_per_token += item->rows_per_token * sizeof(float);
            continue;
        }
        uint64_t row_bytes = lks_row_bytes(item->type, item->cols);
        info->parameters += (uint64_t)rows * item->cols;
        info->bytes_per_token += item->rows_per_token * row_bytes;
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
        else
            free(weights->items[i].parts);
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
    for (size_t i = 0; i < weights->count; i++)
        free(weights->items[i].parts);
    free(weights->items);
    free(weights->claimed);
    *weights = (lks_weights){0};
}
