/* worker/model/weights.h: the weights that a family asks for, checked against the files before any is read.
 */
#ifndef LKS_WORKER_MODEL_WEIGHTS_H
#define LKS_WORKER_MODEL_WEIGHTS_H

#include "worker/format/source.h"
#include "worker/model/model.h"

typedef struct {
    char name[96];
    uint32_t rows;
    /* Not 0: heads of this many rows are stored with RoPE's pairs side by side. Loading puts the first of
     * every pair in the head's first half, which is the one form that the kernels know. */
    uint32_t paired_head_dim;
} lks_weight_name;

/* A weight's owner is the number of its layer, or one of these. */
#define LKS_WITH_FIRST_LAYER UINT32_MAX
#define LKS_WITH_LAST_LAYER (UINT32_MAX - 1)
#define LKS_WITH_BOTH_ENDS (UINT32_MAX - 2)

/* One allocation on the device: a matrix, or a vector made of several tensors laid end to end. */
typedef struct {
    struct {
        const lks_tensor *tensor;
        uint32_t rows, paired_head_dim;
    } parts[LKS_MAX_MATMUL_PARTS];
    uint32_t n_parts, cols, owner;
    lks_type type;    /* of a matrix, once loaded */
    bool only_lookup; /* a step reads one row of it for each token */
    const lks_matrix **matrix;
    const float **vector;
} lks_weight;

/* The first problem is kept, so a run of requests needs one check: lks_weights_finish. */
typedef struct {
    const lks_source *source;
    const lks_type_info *quant; /* NULL leaves types as they are */
    uint32_t owner;             /* of the weights that are asked for next */
    lks_digest digest;          /* of what has been read */
    lks_weight *items;
    size_t count;
    bool *claimed; /* for each of the source's tensors */
    lks_error problem;
} lks_weights;

/* *out is NULL for a name that is NULL or empty. */
bool lks_find_quant(const char *name, const lks_type_info **out, lks_error *err);
bool lks_weights_start(lks_weights *weights, const lks_source *source, const lks_type_info *quant,
                       lks_error *err);
/* Loading fills in *slot, which must stay where it is until then. */
void lks_weights_matrix(lks_weights *weights, lks_weight_name name, uint32_t cols, bool only_lookup,
                        const lks_matrix **slot);
void lks_weights_vector(lks_weights *weights, const lks_weight_name *parts, uint32_t n_parts,
                        const float **slot);
/* Reads a small vector that the host needs, now. */
void lks_weights_host_vector(lks_weights *weights, lks_weight_name name, float *out);
/* Allows tensors whose names end so to go unused. */
void lks_weights_ignore(lks_weights *weights, const char *suffix);
/* Fails on the first problem, or on a tensor that nobody asked for: skipping it could change the answers. */
bool lks_weights_finish(const lks_weights *weights, lks_error *err);

/* Fills in weight_type, parameters, bytes_per_token and every size of weights. layers is [info->n_layers] and
 * arrives zeroed. */
void lks_weights_measure(const lks_weights *weights, const lks_backend *backend, lks_model_info *info,
                         lks_layer_info *layers);
/* Drops the weights that these of the n_layers do not need. Without both_ends there is at least one. */
void lks_weights_keep(lks_weights *weights, lks_layer_range layers, uint32_t n_layers, bool both_ends);
uint32_t lks_weights_max_cols(const lks_weights *weights);
void lks_weights_free(lks_weights *weights); /* Accepts a zeroed value. */

#endif
