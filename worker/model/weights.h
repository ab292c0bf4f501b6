/* worker/model/weights.h: the weights that a family asks for, checked against the files before any is read.
 */
#ifndef LKS_WORKER_MODEL_WEIGHTS_H
#define LKS_WORKER_MODEL_WEIGHTS_H

#include "worker/format/source.h"
#include "worker/model/model.h"

/* One of `count` equal pieces. A count of 0 is the whole. */
typedef struct {
    uint32_t index, count;
} lks_share;

/* What loading does to each element of a vector. */
typedef enum { LKS_AS_STORED, LKS_PLUS_ONE, LKS_NEGATED_EXP } lks_vector_change;

typedef struct {
    char name[96];
    uint32_t rows;
    lks_share row_share, col_share; /* of a tensor that holds several matrices of the size asked for */
    bool is_never_quantized;        /* by loading */
    /* Not 0: heads of this many rows are stored with RoPE's pairs side by side. Loading puts the first of
     * every pair in the head's first half, which is the one form that the kernels know. */
    uint32_t paired_head_dim;
    lks_vector_change change;
} lks_weight_name;

/* A weight's owner is the number of its layer, or one of these. */
#define LKS_WITH_FIRST_LAYER UINT32_MAX
#define LKS_WITH_LAST_LAYER (UINT32_MAX - 1)
#define LKS_WITH_BOTH_ENDS (UINT32_MAX - 2)

/* Consecutive rows of a tensor. Each element of a vector counts as a row. */
typedef struct {
    const lks_tensor *tensor, *scales; /* see worker/format/scaled.h */
    lks_type type;                     /* once read: the tensor's, or what it becomes with its scales */
    uint64_t first_row;
    uint32_t rows, paired_head_dim;
    lks_vector_change change;
} lks_weight_part;

/* A layer's routed experts: in their banks, or else in a store. */
typedef struct {
    lks_experts experts;
    lks_expert_store *store;
    uint32_t layer_in_store;
} lks_mixture;

/* One allocation on the device: a matrix of one part, a bank with a part for each expert, or a vector of
 * parts laid end to end. Exactly one of the three slots is set. */
typedef struct {
    lks_weight_part *parts;
    uint32_t n_parts, owner;
    uint32_t cols, first_col, stored_cols; /* all 0 in a vector */
    lks_type type;                         /* of a matrix or a bank, once loaded */
    uint64_t rows_per_token;               /* that a step reads for one token */
    uint32_t n_choices;                    /* not 0: a vector of whole numbers below this */
    bool is_table, is_tied;
    const lks_matrix **matrix;
    const lks_bank **bank;
    const float **vector;
    lks_mixture *mixture; /* that a bank belongs to */
} lks_weight;

typedef struct {
    uint32_t n_experts, n_chosen, rows, cols;
    lks_mixture *mixture;
} lks_bank_shape;

/* The first problem is kept, so a run of requests needs one check: lks_weights_finish. */
typedef struct {
    const lks_source *source;
    const lks_type_info *quant; /* NULL leaves types as they are */
    uint32_t owner;             /* of the weights that are asked for next */
    lks_digest digest;          /* of what has been read */
    lks_weight *items;
    size_t count, capacity;
    bool *claimed; /* for each of the source's tensors */
    lks_error problem;
} lks_weights;

/* *out is NULL for a name that is NULL or empty. */
bool lks_find_quant(const char *name, const lks_type_info **out, lks_error *err);
bool lks_weights_start(lks_weights *weights, const lks_source *source, const lks_type_info *quant,
                       lks_error *err);
/* Loading fills in *slot, which must stay where it is until then. An FP8 or FP4 tensor brings its scales with
 * it. */
void lks_weights_matrix(lks_weights *weights, lks_weight_name name, uint32_t cols, const lks_matrix **slot);
/* A matrix that tokens are looked up in. A tied one is multiplied too. */
void lks_weights_table(lks_weights *weights, lks_weight_name name, uint32_t cols, bool is_tied,
                       const lks_matrix **slot);
void lks_weights_vector(lks_weights *weights, const lks_weight_name *parts, uint32_t n_parts,
                        const float **slot);
/* A small matrix, widened to a vector. */
void lks_weights_floats(lks_weights *weights, lks_weight_name name, uint32_t cols, const float **slot);
/* Likewise, with a row for each token, of whole numbers below n_choices. */
void lks_weights_choices(lks_weights *weights, lks_weight_name name, uint32_t cols, uint32_t n_choices,
                         const float **slot);
/* From one tensor, in which each expert has `share.count` matrices. */
void lks_weights_stacked_bank(lks_weights *weights, const char *name, lks_share share, lks_bank_shape shape,
                              const lks_bank **slot);
/* From a tensor for each expert, whose name has its number between these two. */
void lks_weights_listed_bank(lks_weights *weights, const char *before, const char *after,
                             lks_bank_shape shape, const lks_bank **slot);
/* Reads a small vector that the host needs, now. */
void lks_weights_host_vector(lks_weights *weights, lks_weight_name name, float *out);
/* These allow tensors whose names end so, or start so, to go unused. */
void lks_weights_ignore(lks_weights *weights, const char *suffix);
void lks_weights_ignore_under(lks_weights *weights, const char *prefix);
/* Fails on the first problem, or on a tensor that nobody asked for: skipping it could change the answers. */
bool lks_weights_finish(const lks_weights *weights, lks_error *err);

/* Fills in weight_type, parameters, bytes_per_token and every size of weights. layers is [info->n_layers] and
 * arrives zeroed, or NULL for a drafter, which counts none. */
void lks_weights_measure(const lks_weights *weights, const lks_backend *backend, lks_model_info *info,
                         lks_layer_info *layers);
/* Drops the weights that these of the n_layers do not need. Without both_ends there is at least one. */
void lks_weights_keep(lks_weights *weights, lks_layer_range layers, uint32_t n_layers, bool both_ends);
size_t lks_weight_rows(const lks_weight *weight);      /* of all its parts */
size_t lks_loose_matrix_bytes(const lks_weight *bank); /* what one of its matrices takes in an expert cache */
uint32_t lks_weights_max_cols(const lks_weights *weights);
void lks_weights_free(lks_weights *weights); /* Accepts a zeroed value. */

#endif
