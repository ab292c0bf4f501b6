/* kernels/recurrence.h: Gated DeltaNet. Each head keeps a matrix, which every row changes in turn. */
#ifndef LKS_KERNELS_RECURRENCE_H
#define LKS_KERNELS_RECURRENCE_H

#include "kernels/rows.h"

#define LKS_MAX_RECURRENT_DIM 128
#define LKS_MAX_RECURRENT_HEADS 128
#define LKS_MAX_CONV_TAPS 8
#define LKS_RECURRENT_CHAINS 8 /* of a sum over a key */
#define LKS_UNIT_EPS 1e-6f     /* in the length of a query or a key */

typedef struct {
    uint32_t n_key_heads, n_heads; /* the second counts values, and is a multiple of the first */
    uint32_t key_dim, value_dim;   /* key_dim is a multiple of LKS_RECURRENT_CHAINS */
    uint32_t conv_taps;
    bool is_tiled; /* head h has key head h % n_key_heads; otherwise neighbours share one */
} lks_recurrent_shape;

typedef struct {
    lks_recurrent_shape shape;
    const float *projected; /* rows of [Q, K, V, Z, strength logits, step logits] */
    float *work;            /* rows of [Q, K, V, decays, strengths, outputs], which the operation fills */
    const float *conv;      /* [conv_cols][conv_taps], the oldest position's tap first */
    const float *rates, *step_biases; /* [n_heads]; a rate is negative */
    const float *norm;                /* [value_dim] */
    float norm_eps;
    size_t seat_offset, checkpoint_offset; /* in bytes, multiples of 16 */
} lks_recurrence;

/* A matrix cannot give a row back. So a seat holds the matrices from before its last span's guesses, and the
 * rows from there on, and the next span first runs again those that were kept.
 *   seat         matrices [head][value_dim][key_dim], raw ring, mixed ring, the matrices' position
 *   checkpoint   matrices, raw ring */
typedef struct {
    uint32_t key_cols, value_cols, conv_cols;
    uint32_t mixed_cols;                  /* of `work`, from K to the strengths */
    uint32_t row_cols;                    /* of `projected` and of `work` */
    size_t raw_at, mixed_at, position_at; /* in bytes */
    size_t seat_bytes, checkpoint_bytes;
} lks_recurrent_sizes;

LKS_SHARED size_t lks_recurrent_bytes(size_t rows, size_t cols) {
    return (rows * cols * sizeof(float) + 127) / 128 * 128;
}

LKS_SHARED lks_recurrent_sizes lks_size_recurrence(lks_recurrent_shape shape) {
    lks_recurrent_sizes sizes;
    sizes.key_cols = shape.n_key_heads * shape.key_dim;
    sizes.value_cols = shape.n_heads * shape.value_dim;
    sizes.conv_cols = 2 * sizes.key_cols + sizes.value_cols;
    sizes.mixed_cols = sizes.key_cols + sizes.value_cols + 2 * shape.n_heads;
    sizes.row_cols = sizes.key_cols + sizes.mixed_cols + sizes.value_cols;
    sizes.raw_at = lks_recurrent_bytes(sizes.value_cols, shape.key_dim);
    sizes.mixed_at = sizes.raw_at + lks_recurrent_bytes(lks_ring_rows(shape.conv_taps - 1), sizes.conv_cols);
    sizes.position_at = sizes.mixed_at + lks_recurrent_bytes(lks_ring_rows(0), sizes.mixed_cols);
    sizes.seat_bytes = sizes.position_at + lks_recurrent_bytes(1, 1);
    sizes.checkpoint_bytes = sizes.raw_at + lks_recurrent_bytes(shape.conv_taps - 1, sizes.conv_cols);
    return sizes;
}

enum { LKS_RAW_RING, LKS_MIXED_RING, LKS_RECURRENT_RINGS };

/* What every back end works out from the arguments. */
typedef struct {
    lks_recurrence op;
    lks_recurrent_sizes sizes;
    lks_ring rings[LKS_RECURRENT_RINGS];
} lks_recurrent_plan;

static inline lks_recurrent_plan lks_plan_recurrence(const lks_recurrence *op) {
    const lks_recurrent_sizes sizes = lks_size_recurrence(op->shape);
    const uint32_t reach = op->shape.conv_taps - 1;
    const lks_recurrent_plan plan = {*op,
                                     sizes,
                                     {{{op->projected, sizes.row_cols},
                                       sizes.conv_cols,
                                       reach,
                                       reach,
                                       op->seat_offset + sizes.raw_at,
                                       op->checkpoint_offset + sizes.raw_at},
                                      {{op->work + sizes.key_cols, sizes.row_cols},
                                       sizes.mixed_cols,
                                       0,
                                       0,
                                       op->seat_offset + sizes.mixed_at,
                                       0}}};
    return plan;
}

LKS_SHARED bool lks_is_recurrent_shape(lks_recurrent_shape shape) {
    return shape.n_key_heads > 0 && shape.n_heads - 1 < LKS_MAX_RECURRENT_HEADS &&
           shape.n_heads % shape.n_key_heads == 0 && shape.key_dim - 1 < LKS_MAX_RECURRENT_DIM &&
           shape.key_dim % LKS_RECURRENT_CHAINS == 0 && shape.value_dim - 1 < LKS_MAX_RECURRENT_DIM &&
           shape.conv_taps - 1 < LKS_MAX_CONV_TAPS;
}

LKS_SHARED uint32_t lks_key_head_of(lks_recurrent_shape shape, uint32_t head) {
    return shape.is_tiled ? head % shape.n_key_heads : head / (shape.n_heads / shape.n_key_heads);
}

LKS_SHARED float lks_recurrent_decay(float rate, float step_logit, float bias) {
    return lks_exp2(rate * lks_softplus(step_logit + bias) * LKS_LOG2E);
}

/* What gives a key the length 1, and a query the length key_dim^-0.5. */
LKS_SHARED float lks_unit_gain(float squares, bool is_query, uint32_t key_dim) {
    const float gain = 1.0f / sqrtf(squares + LKS_UNIT_EPS);
    return is_query ? gain / sqrtf((float)key_dim) : gain;
}

#endif
