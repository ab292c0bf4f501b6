/* kernels/latent.h: sparse latent attention. One vector is the key and the value of every head. A row sees a
 * window of the latest such vectors, and some of those that were compressed from groups of positions. */
#ifndef LKS_KERNELS_LATENT_H
#define LKS_KERNELS_LATENT_H

#include "kernels/rows.h"

#define LKS_MAX_LATENT_DIM 512
#define LKS_MAX_ROTATED_DIM 64
#define LKS_INDEX_DIM 128
#define LKS_MAX_INDEX_HEADS 64
#define LKS_INDEXED_RATIO 4 /* its groups also overlap */

/* The largest of any layer. All zero in a model without latent attention. */
typedef struct {
    uint32_t n_heads, dim;
    uint32_t most_indexed; /* compressed rows that an indexer may have to choose among */
} lks_latent_limits;

/* What all the vectors of a layer share. RoPE turns their last rotated_dim elements, as adjacent pairs. */
typedef struct {
    const float *frequencies; /* [rotated_dim / 2] */
    uint32_t rotated_dim;
    float norm_eps;
    bool rounds; /* vectors are rounded as in kernels/rounding.h and stored as f16; otherwise stored as f32 */
} lks_latent_form;

/* In words of 4 bytes. */
LKS_SHARED uint32_t lks_latent_width(bool rounds, uint32_t dim) {
    return rounds ? dim / 2 : dim;
}

/* Compressed row j lies in the page of its group's last position. A ratio is 4 or 128. */
LKS_SHARED uint32_t lks_compressed_page(uint32_t j, uint32_t ratio) {
    return (j * ratio + ratio - 1) / LKS_KV_PAGE_ROWS;
}

LKS_SHARED uint32_t lks_compressed_per_page(uint32_t ratio) {
    return ratio < LKS_KV_PAGE_ROWS ? LKS_KV_PAGE_ROWS / ratio : 1;
}

/* Makes a vector at each position p that ends a group: pooled, normalized, turned by the group's first
 * position, rounded and stored. */
typedef struct {
    uint32_t ratio; /* 1 pools nothing, and makes a window's rows */
    uint32_t dim;   /* a multiple of 64 */
    /* Ratio 1 reads only `fresh`, as [dim]. Otherwise its rows are values and then gates, each [dim], or
     * [2 * dim] with LKS_INDEXED_RATIO. */
    lks_ring source;
    const float *gate_bias; /* [ratio][as wide as the gates] */
    const float *norm;      /* [dim] */
    bool is_index;          /* it gets lks_round_index in place of lks_round_latent */
    size_t page_offset;     /* in bytes, of [lks_compressed_per_page][lks_latent_width] */
    float *window_rows;     /* with ratio 1, in place of pages: [rows][lks_latent_width] */
} lks_compressor;

/* Scores a row's n = (position + 1) / LKS_INDEXED_RATIO index rows, as the sum over heads of
 * weight * scale * max(0, query . index row), and keeps the best. Among equals the lowest index wins. */
typedef struct {
    lks_columns queries; /* [n_heads][LKS_INDEX_DIM], before RoPE and rounding */
    lks_columns weights; /* [n_heads] */
    uint32_t n_heads, n_chosen;
    float scale;
    size_t page_offset;
    /* Device memory, [rows][n_chosen], ascending. Not written for a row with n <= n_chosen. */
    uint32_t *chosen;
} lks_indexer;

/* One softmax, with a sink, over the window by ascending position and then the compressed rows by ascending
 * index. The result is turned back by the row's position. */
typedef struct {
    lks_columns queries;   /* [n_heads][dim], before their norm, which has no weight, and RoPE */
    uint32_t n_heads, dim; /* n_heads * dim is a multiple of 128 */
    const float *sinks;    /* [n_heads] */
    float score_scale;
    /* A row sees itself and the reach - 1 positions before it. In a step that is_block, it sees its whole
     * span and the `reach` positions before that. */
    lks_ring window;
    uint32_t first_position; /* the window hides those before it. A row that sees nothing gives zeros. */
    uint32_t ratio;          /* 0: it has no compressed rows. Otherwise it has (position + 1) / ratio, */
    size_t page_offset;
    const uint32_t *chosen; /* of which it sees all, unless this is set and they are more than n_chosen */
    uint32_t n_chosen;
} lks_latent_attention;

#endif
