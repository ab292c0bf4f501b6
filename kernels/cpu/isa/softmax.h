/* kernels/cpu/isa/softmax.h: the running softmax of one query, which both kinds of attention share. */
#ifndef LKS_KERNELS_CPU_ISA_SOFTMAX_H
#define LKS_KERNELS_CPU_ISA_SOFTMAX_H

#include "kernels/cpu/isa/lanes.h"

#define LKS_TILE_KEYS LKS_KV_PAGE_ROWS
#define LKS_SCORE_LIMIT 1e30f

LKS_INLINE float lks_clamp_score(float score) {
    score = score > -LKS_SCORE_LIMIT ? score : -LKS_SCORE_LIMIT;
    return score < LKS_SCORE_LIMIT ? score : LKS_SCORE_LIMIT;
}

/* Turns a tile's clamped scores into weights, and moves the sums to the new top. */
LKS_INLINE void lks_weigh_scores(float *restrict scores, float *restrict top, lks_lanes *restrict masses,
                                 float *restrict out, size_t width) {
    float tile_top = ceilf(lks_largest(scores, LKS_TILE_KEYS));
    if (tile_top > *top) {
        float shrink = lks_exp2(*top - tile_top);
        *masses *= shrink;
        for (size_t i = 0; i < width; i++)
            out[i] *= shrink;
        *top = tile_top;
    }
    for (size_t key = 0; key < LKS_TILE_KEYS; key++)
        scores[key] = lks_exp2(scores[key] - *top);
    for (size_t key = 0; key < LKS_TILE_KEYS; key += LKS_LANES)
        *masses += lks_lanes_load(scores + key);
}

/* The same for the keys in [begin, end). */
LKS_INLINE void lks_weigh_tile(float *restrict scores, int begin, int end, float *restrict top,
                               lks_lanes *restrict masses, float *restrict out, size_t width) {
    for (int key = 0; key < LKS_TILE_KEYS; key++) {
        float score = lks_clamp_score(scores[key]);
        scores[key] = key >= begin && key < end ? score : -INFINITY;
    }
    lks_weigh_scores(scores, top, masses, out, width);
}

LKS_INLINE void lks_fold_part(float *restrict top, float *restrict mass, float *restrict out, float part_top,
                              float part_mass, const float *restrict part_out, size_t width) {
    float new_top = part_top > *top ? part_top : *top;
    float total_shrink = lks_exp2(*top - new_top), part_shrink = lks_exp2(part_top - new_top);
    *top = new_top;
    *mass = fmaf(part_mass, part_shrink, *mass * total_shrink);
    for (size_t i = 0; i < width; i++)
        out[i] = fmaf(part_out[i], part_shrink, out[i] * total_shrink);
}

#endif
