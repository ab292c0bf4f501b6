/* kernels/cpu/kernels.h: the single-threaded kernels, of which isa/ builds one set per instruction set.
 * Every set gives the same bits: those of docs/arithmetic.md. */
#ifndef LKS_KERNELS_CPU_KERNELS_H
#define LKS_KERNELS_CPU_KERNELS_H

#include "kernels/cpu/matrix.h"

#define LKS_TILE_ROWS 32     /* operand rows that meet a strip at once */
#define LKS_CHAIN_ROWS 6     /* of them, with float weights, in registers at once */
#define LKS_FEW_CHAIN_ROWS 2 /* up to here, twice as many outputs instead */
#define LKS_BLOCK_ROWS 4     /* with quantized weights, in registers at once */
#define LKS_PART_KEYS 256
#define LKS_BLOCK_QUERIES 48

static inline size_t lks_min_size(size_t a, size_t b) {
    return a < b ? a : b;
}

static inline size_t lks_max_size(size_t a, size_t b) {
    return a > b ? a : b;
}

/* Up to LKS_TILE_ROWS operand rows in int8, interleaved in the order that they are read. */
typedef struct {
    int8_t *codes; /* [group][row][32] */
    float *scales; /* [block][row] */
    int16_t *sums; /* [block][row][lks_sums_per_block]: of each 16 codes, then in wide blocks of each 32 */
    size_t n_rows;
} lks_int8_tile;

LKS_INLINE size_t lks_sums_per_block(size_t block_weights) {
    return block_weights == LKS_WIDE_BLOCK ? 24 : 2;
}

typedef float lks_strip_sums[LKS_STRIP_ROWS];

/* The attention of one query over some keys. */
typedef struct {
    float out[LKS_MAX_HEAD_DIM];
    float top, mass;
    float padding[14]; /* keeps `out` on cache lines */
} lks_partial;

/* Queries of one sequence that share a KV head, at ascending positions. */
typedef struct {
    float q[LKS_BLOCK_QUERIES][LKS_MAX_HEAD_DIM + 16]; /* padded, or rows would share cache sets */
    uint32_t first_key[LKS_BLOCK_QUERIES], end_key[LKS_BLOCK_QUERIES];
    size_t n_queries, head_dim;
    const uint8_t *keys, *values; /* of this layer and head, in slot 0 */
    const uint32_t *pages;
    size_t page_bytes;
} lks_query_block;

/* What turns a head of Q or K into what attention reads. */
typedef struct {
    const float *norm;   /* or NULL */
    const float *angles; /* [cosines, sines][head_dim / 2] */
    float norm_eps;
    size_t head_dim;
} lks_rotation;

typedef struct {
    const float *logits;
    size_t vocab;
    const lks_sampler *sampler;
    const lks_adjustment *adjustments; /* the sampler's own */
    /* Scratch, each of vocab entries. */
    float *values;
    uint32_t *tokens;
    uint64_t *masses;
} lks_draw;

typedef struct {
    const char *name;
    void (*rms_norm)(float *y, const float *x, const float *weight, size_t dim, float eps);
    void (*swiglu)(float *y, const float *gate, const float *up, size_t dim);
    void (*rope_angles)(float *angles, uint32_t position, const float *frequencies, size_t count, float gain);
    void (*rotate)(float *y, const float *x, const lks_rotation *rotation, float scale);
    void (*store_f16)(uint16_t *row, const float *x, size_t head_dim);
    void (*quantize)(const lks_int8_tile *tile, size_t row, const float *x, size_t cols,
                     size_t block_weights);
    /* Both add a strip's products with each row to totals[row]. */
    void (*multiply_floats)(const lks_matrix *matrix, const uint8_t *strip, const float *x, size_t x_stride,
                            size_t n_rows, lks_strip_sums *totals);
    void (*multiply_blocks)(const lks_matrix *matrix, const uint8_t *strip, const lks_int8_tile *tile,
                            lks_strip_sums *totals);
    /* A query that sees no key of the part gets a mass of 0, which `fold` passes over. */
    void (*attend_part)(const lks_query_block *block, uint32_t part, lks_partial *partials);
    void (*fold)(lks_partial *total, const lks_partial *part, size_t head_dim);
    void (*sample)(const lks_draw *draw, lks_sample *sample);
} lks_cpu_kernels;

static inline void lks_partial_clear(lks_partial *partial, size_t head_dim) {
    memset(partial->out, 0, lks_kv_row_width((uint32_t)head_dim) * sizeof(float));
    partial->top = -INFINITY;
    partial->mass = 0.0f;
}

extern const lks_cpu_kernels lks_plain_kernels, lks_fma_kernels, lks_avx2_kernels;

/* The fastest set that this CPU runs, or with `plain` the fastest that is written in plain C. */
const lks_cpu_kernels *lks_cpu_choose_kernels(bool plain);

#endif
