/* kernels/cpu/kernels.h: the single-threaded kernels, of which isa/ builds one set per instruction set.
 * Every set gives the same bits: those of docs/arithmetic.md. */
#ifndef LKS_KERNELS_CPU_KERNELS_H
#define LKS_KERNELS_CPU_KERNELS_H

#include "kernels/cpu/cached_rows.h"
#include "kernels/cpu/matrix.h"
#include "kernels/rounding.h"

#define LKS_TILE_ROWS 32     /* operand rows that meet a strip at once */
#define LKS_CHAIN_ROWS 6     /* of them, with float weights, in registers at once */
#define LKS_FEW_CHAIN_ROWS 2 /* up to here, twice as many outputs instead */
#define LKS_BLOCK_ROWS 4     /* with quantized weights, in registers at once */
#define LKS_FEW_BANK_ROWS 4  /* up to here, an expert is not unpacked first */
#define LKS_STRIPS_ABREAST 4
#define LKS_PART_KEYS 256
#define LKS_BLOCK_QUERIES 48
#define LKS_BLOCK_HEADS 16 /* of latent attention, that meet a tile at once */
#define LKS_MOST_POOLED 128
#define LKS_RECURRENT_VALUES 32 /* of a head, whose part of its matrix stays in the nearest cache */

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

/* Room for a tile of one row with either width of block, so that experts can take any set of rows. */
static inline size_t lks_int8_row_bytes(size_t cols) {
    return (cols + cols / LKS_GROUP_WEIGHTS * 12 + 63) / 64 * 64;
}

LKS_INLINE lks_int8_tile lks_int8_row(void *room, size_t cols) {
    float *scales = (float *)((int8_t *)room + cols);
    return (lks_int8_tile){room, scales, (int16_t *)(scales + cols / LKS_GROUP_WEIGHTS), 1};
}

typedef float lks_strip_sums[LKS_STRIP_ROWS];

/* LKS_STRIP_ROWS rows of an expert, in the file's layout, and the rows that they meet. */
typedef struct {
    const lks_type_info *info;
    const uint8_t *weights;
    size_t row_bytes, cols;
    void *x[LKS_TILE_ROWS]; /* floats, or for quantized weights what lks_int8_row takes */
    size_t n_rows;
} lks_bank_product;

typedef struct {
    uint32_t expert;
    float weight;
} lks_pick;

/* `collapse` turns the projections in `values` into gates. */
typedef struct {
    float values[LKS_STREAM_GATES];
    float squares;
} lks_stream_gates;

typedef struct {
    const float *values, *gates, *biases;
} lks_pooled_slot;

/* One row's queries, as index rows meet them. */
typedef struct {
    _Alignas(64) float columns[LKS_INDEX_DIM * LKS_MAX_INDEX_HEADS]; /* [element][head] */
    float weights[LKS_MAX_INDEX_HEADS];
    size_t n_lanes;
    lks_type row_type;
} lks_index_queries;

/* Up to LKS_BLOCK_HEADS heads of one row. */
typedef struct {
    const lks_latent_form *form;
    const float *queries, *sinks;
    size_t n_heads, dim;
    uint32_t position;
    float score_scale;
    lks_latent_list list;
} lks_latent_heads;

static inline uint32_t lks_count_latent_parts(const lks_latent_list *list) {
    return (lks_list_length(list) + LKS_PART_KEYS - 1) / LKS_PART_KEYS;
}

/* One head's attention over one part: its sums, its top and its mass, up to the end of a cache line. */
static inline size_t lks_latent_partial_floats(size_t dim) {
    return dim + 16;
}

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
    size_t head_dim, n_unturned;
} lks_rotation;

/* What one row brings to some values of a recurrent head. */
typedef struct {
    const float *key, *values;
    float decay, strength;
    const float *query; /* NULL in a row that runs again, which has no outputs */
    float *outputs;
} lks_delta_row;

typedef struct {
    const float *logits;
    size_t vocab;
    const lks_sampler *sampler;
    const lks_adjustment *adjustments; /* the sampler's own */
    const uint32_t *mask;              /* likewise, or NULL */
    /* Scratch, each of vocab entries. */
    float *values;
    uint32_t *tokens;
    uint64_t *masses;
} lks_draw;

typedef struct {
    const char *name;
    float (*dot)(const float *a, const float *b, size_t dim);
    void (*rms_norm)(float *y, const float *x, const float *weight, size_t dim, float eps); /* y may be x */
    void (*swiglu)(float *y, const float *gate, const float *up, size_t dim, float limit);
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
    /* Optional: likewise for one row and LKS_STRIPS_ABREAST strips of Q8_0, with totals[strip]. A Zen 3 core
     * reads several streams faster than one. Narrower types are bound by their unpacking instead. */
    void (*multiply_abreast)(const uint8_t *const *strips, size_t cols, const lks_int8_tile *tile,
                             lks_strip_sums *totals);
    /* A query that sees no key of the part gets a mass of 0, which `fold` passes over. */
    void (*attend_part)(const lks_query_block *block, uint32_t part, lks_partial *partials);
    void (*fold)(lks_partial *total, const lks_partial *part, size_t head_dim);
    void (*sample)(const lks_draw *draw, lks_sample *sample);

    /* `fixed` is the token's row of the router's table, or NULL. */
    void (*route)(const lks_router *router, const float *logits, const float *fixed, lks_pick *picks);
    void (*multiply_bank_floats)(const lks_bank_product *product, lks_strip_sums *totals);
    void (*multiply_bank_blocks)(const lks_bank_product *product, lks_strip_sums *totals);
    void (*add_picks)(float *y, const float *outputs, const lks_pick *picks, size_t n_picks, size_t dim,
                      bool accumulate);

    void (*collapse)(float *y, const float *streams, const lks_mixer *mixer, lks_stream_gates *gates);
    void (*expand)(float *streams, const float *y, const lks_stream_gates *gates, size_t dim);

    void (*pool)(float *y, const lks_pooled_slot *slots, size_t n_slots, size_t dim);
    /* Normalizes, turns and rounds x in place, and stores it. */
    void (*store_latent)(void *row, float *x, const lks_latent_form *form, const lks_compressor *compressor,
                         uint32_t position);
    void (*prepare_index_queries)(lks_index_queries *queries, const lks_latent_form *form,
                                  const lks_indexer *indexer, size_t row, uint32_t position);
    /* Sets ranks [first, end) to whole numbers that are ordered as the scores are. */
    void (*rank_index_rows)(uint32_t *ranks, const lks_index_queries *queries, const lks_paged_rows *rows,
                            uint32_t first, uint32_t end);
    void (*attend_latent)(float *y, const lks_latent_heads *heads);
    /* The same in two stages. A head's partials follow each other, and head_stride is in floats. */
    void (*attend_latent_part)(float *partials, size_t head_stride, const lks_latent_heads *heads,
                               uint32_t part);
    void (*fold_latent_parts)(float *y, const float *partials, size_t head_stride,
                              const lks_latent_heads *heads);

    /* y = silu of the weighted sum of the rows, where NULL is a position before the first. */
    void (*convolve)(float *y, const float *const *rows, const float *weights, size_t n_taps, size_t count);
    void (*advance_matrix)(float *matrix, size_t n_values, size_t key_dim, const lks_delta_row *row);
} lks_cpu_kernels;

static inline void lks_partial_clear(lks_partial *partial, size_t head_dim) {
    memset(partial->out, 0, lks_kv_row_width((uint32_t)head_dim) * sizeof(float));
    partial->top = -INFINITY;
    partial->mass = 0.0f;
}

extern const lks_cpu_kernels lks_plain_kernels, lks_fma_kernels, lks_avx2_kernels, lks_avx512_kernels;

typedef enum { LKS_UP_TO_PLAIN_C, LKS_UP_TO_AVX2, LKS_UP_TO_AVX512 } lks_isa_limit;

/* The fastest set within the limit that this CPU runs. */
const lks_cpu_kernels *lks_cpu_choose_kernels(lks_isa_limit limit);

#endif
