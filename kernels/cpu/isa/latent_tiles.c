#include "kernels/cpu/isa/latent_tiles.h"

void LKS_ISA(take_queries)(lks_latent_queries queries, lks_latent_work *work) {
    const size_t n_lanes = lks_whole_lanes(work->n_heads);
    for (size_t head = work->n_heads; head < n_lanes; head++)
        memset(work->outs + head * LKS_LATENT_STRIDE, 0, work->dim * sizeof(float));
    LKS_ISA(transpose)(queries, LKS_BLOCK_HEADS, work->outs, LKS_LATENT_STRIDE, n_lanes, work->dim);
}

void LKS_ISA(start_latent_part)(lks_latent_work *work) {
    for (size_t head = 0; head < work->n_heads; head++) {
        memset(work->outs + head * LKS_LATENT_STRIDE, 0, work->dim * sizeof(float));
        work->tops[head] = -INFINITY;
        work->masses[head] = lks_lanes_all(0.0f);
    }
}

void LKS_ISA(score_latent_tile)(lks_latent_work *work, const lks_latent_queries queries, size_t n_keys) {
    const size_t n_lanes = lks_whole_lanes(work->n_heads);
    memset(work->scores, 0, sizeof work->scores);
    const lks_chains scoring = {.weights = (const uint8_t *)queries,
                                .x = work->tile,
                                .sums = work->scores,
                                .weight_stride = LKS_BLOCK_HEADS,
                                .x_stride = LKS_LATENT_STRIDE,
                                .sums_stride = LKS_BLOCK_HEADS,
                                .depth = work->dim,
                                .n_rows = n_keys,
                                .n_lanes = n_lanes};
    LKS_ISA(run_chains)(LKS_TYPE_F32, &scoring);
    LKS_ISA(transpose)(work->weights, LKS_TILE_KEYS, work->scores, LKS_BLOCK_HEADS, LKS_TILE_KEYS, n_lanes);
}

/* A few columns of the tile at a time stay in the cache for all the heads. */
void LKS_ISA(add_latent_tile)(lks_latent_work *work, size_t n_keys) {
    for (size_t col = 0; col < work->dim; col += LKS_FP8_GROUP) {
        const lks_chains adding = {.weights = (const uint8_t *)(work->tile + col),
                                   .x = work->weights,
                                   .sums = work->outs + col,
                                   .weight_stride = LKS_LATENT_STRIDE,
                                   .x_stride = LKS_TILE_KEYS,
                                   .sums_stride = LKS_LATENT_STRIDE,
                                   .depth = n_keys,
                                   .n_rows = work->n_heads,
                                   .n_lanes = LKS_FP8_GROUP};
        LKS_ISA(run_chains)(LKS_TYPE_F32, &adding);
    }
}

void LKS_ISA(attend_latent_tile)(lks_latent_work *work, uint64_t present) {
    const size_t n_keys = LKS_TILE_KEYS - (size_t)__builtin_clzll(present);
    LKS_ISA(score_latent_tile)(work, work->queries, n_keys);
    for (size_t head = 0; head < work->n_heads; head++) {
        float *scores = work->weights + head * LKS_TILE_KEYS;
        for (size_t key = 0; key < LKS_TILE_KEYS; key++)
            scores[key] = lks_clamp_score(scores[key]);
        for (uint64_t absent = ~present; absent; absent &= absent - 1)
            scores[__builtin_ctzll(absent)] = -INFINITY;
        lks_weigh_scores(scores, &work->tops[head], &work->masses[head],
                         work->outs + head * LKS_LATENT_STRIDE, work->dim);
    }
    LKS_ISA(add_latent_tile)(work, n_keys);
}
