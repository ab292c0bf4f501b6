#include "worker/model/claim.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/param.h>

#include "worker/format/scaled.h"

typedef struct {
    uint32_t n_dims;
    uint64_t dims[LKS_MAX_TENSOR_DIMS];
} shape;

typedef struct {
    char text[LKS_MAX_TENSOR_DIMS * 22 + 1];
} shape_text;

static const char *spell_shape(const uint64_t *dims, uint32_t n_dims, shape_text *out) {
    out->text[0] = '\0';
    for (size_t i = 0, at = 0; i < n_dims; i++)
        at += (size_t)snprintf(out->text + at, sizeof out->text - at, "%s%" PRIu64, i ? ", " : "", dims[i]);
    return out->text;
}

/* Writers differ over outer dimensions of 1, so those do not count. */
static bool has_shape(const lks_tensor *tensor, const shape *wanted) {
    for (uint32_t i = 1; i <= MAX(tensor->n_dims, wanted->n_dims); i++)
        if ((i <= tensor->n_dims ? tensor->shape[tensor->n_dims - i] : 1) !=
            (i <= wanted->n_dims ? wanted->dims[wanted->n_dims - i] : 1))
            return false;
    return true;
}

static const char *path_of(const lks_weights *weights, const lks_tensor *tensor) {
    return weights->source->files[tensor->file].path;
}

static const lks_tensor *find(lks_weights *weights, const char *name) {
    if (weights->problem.code != LKS_OK)
        return NULL;
    const lks_tensor *tensor = lks_source_find(weights->source, name);
    if (!tensor)
        lks_error_set(&weights->problem, LKS_EFORMAT, "%s: tensor %s is missing", weights->source->path.text,
                      name);
    return tensor;
}

static bool refuse_type(lks_weights *weights, const lks_tensor *tensor, const char *condition) {
    return lks_fail(&weights->problem, LKS_EUNSUPPORTED,
                    "%s: tensor %s has type %s, which is not supported%s", path_of(weights, tensor),
                    tensor->name, tensor->type_name, condition);
}

static bool take(lks_weights *weights, const lks_tensor *tensor, const shape *wanted, bool is_shared) {
    bool *claimed = &weights->claimed[tensor - weights->source->tensors];
    shape_text found, needed;
    if (*claimed && !is_shared)
        return lks_fail(&weights->problem, LKS_EINTERNAL, "tensor %s was asked for twice", tensor->name);
    if (!has_shape(tensor, wanted))
        return lks_fail(&weights->problem, LKS_EFORMAT,
                        "%s: tensor %s has shape [%s], but the model's settings need [%s]",
                        path_of(weights, tensor), tensor->name,
                        spell_shape(tensor->shape, tensor->n_dims, &found),
                        spell_shape(wanted->dims, wanted->n_dims, &needed));
    *claimed = true;
    return true;
}

static bool take_scales(lks_weights *weights, const lks_weight_part *part, bool is_shared) {
    if (!lks_scales_suit(part->tensor, part->scales))
        return refuse_type(weights, part->scales, " for these scales");
    shape wanted = {.n_dims = part->tensor->n_dims};
    lks_shape_of_scales(part->tensor, wanted.dims);
    return take(weights, part->scales, &wanted, is_shared);
}

static bool find_matrix(lks_weights *weights, const char *name, uint32_t cols, lks_weight_part *part) {
    const lks_tensor *tensor = part->tensor = find(weights, name);
    if (!tensor)
        return false;
    part->scales = tensor->n_dims >= 2 ? lks_find_scales(weights->source, tensor) : NULL;
    if (!tensor->type && !part->scales)
        return refuse_type(weights, tensor, tensor->raw == LKS_RAW_E4M3 ? " without a tensor of scales" : "");
    part->type = tensor->type ? tensor->type->type : lks_scaled_type(tensor);
    const lks_type_info *type = lks_type_find(part->type);
    return cols % type->block_weights == 0 ||
           lks_fail(&weights->problem, LKS_EFORMAT,
                    "%s: the settings need rows of %u from tensor %s, but a %s block holds %u",
                    path_of(weights, tensor), cols, name, type->name, type->block_weights);
}

bool lks_claim_matrix(lks_weights *weights, const lks_weight_name *name, uint32_t n_parts, uint32_t cols,
                      lks_weight_part *parts) {
    lks_weight_part part = {.rows = name->rows, .paired_head_dim = name->paired_head_dim};
    if (!find_matrix(weights, name->name, cols, &part))
        return false;
    uint64_t n_shares = MAX(name->row_share.count, 1), width = (uint64_t)MAX(name->col_share.count, 1) * cols;
    width /= part.tensor->raw == LKS_RAW_BYTE ? 2 : 1;
    shape flat = {2, {n_shares * name->rows, width}}, by_share = {3, {n_shares, name->rows, width}};
    shape stack = {3, {n_parts, n_shares * name->rows, width}};
    const shape *wanted = n_parts > 1 ? &stack : has_shape(part.tensor, &by_share) ? &by_share : &flat;
    bool is_shared = name->row_share.count > 0 || name->col_share.count > 0;
    if (!take(weights, part.tensor, wanted, is_shared) ||
        (part.scales && !take_scales(weights, &part, is_shared)))
        return false;
    for (uint32_t i = 0; i < n_parts; i++) {
        parts[i] = part;
        parts[i].first_row = (i * n_shares + name->row_share.index) * name->rows;
    }
    return true;
}

bool lks_claim_vector(lks_weights *weights, const lks_weight_name *name, uint32_t cols, bool takes_integers,
                      lks_weight_part *part) {
    const lks_tensor *tensor = find(weights, name->name);
    if (!tensor)
        return false;
    if (!tensor->type && !(takes_integers && (tensor->raw == LKS_RAW_I32 || tensor->raw == LKS_RAW_I64)))
        return refuse_type(weights, tensor, "");
    *part = (lks_weight_part){
        .tensor = tensor,
        .type = tensor->type ? tensor->type->type : LKS_TYPE_F32,
        .rows = name->rows * MAX(cols, 1),
        .paired_head_dim = name->paired_head_dim,
        .change = name->change,
    };
    shape flat = {cols ? 2 : 1, {name->rows, cols}}, depthwise = {3, {name->rows, 1, cols}};
    return take(weights, tensor, has_shape(tensor, &depthwise) ? &depthwise : &flat, false);
}
