/* Routing, the sum of a row's experts, and experts with float weights. */
#include "kernels/cpu/isa/floats.h"

#define PIECE_COLS 128 /* of a strip, transposed at once */

static void score_experts(float *restrict scores, const lks_router *router, const float *restrict logits) {
    const size_t count = router->n_experts;
    if (router->score == LKS_SCORE_SQRT_SOFTPLUS) {
        for (size_t e = 0; e < count; e++)
            scores[e] = lks_sqrt_softplus(logits[e]);
        return;
    }
    float top = -INFINITY, masses[LKS_WARP_LANES] = {0};
    for (size_t e = 0; e < count; e++)
        top = logits[e] > top ? logits[e] : top;
    for (size_t e = 0; e < count; e++)
        scores[e] = lks_exp2((logits[e] - top) * LKS_LOG2E);
    for (size_t e = 0; e < count; e++)
        masses[e % LKS_WARP_LANES] += scores[e];
    const float mass = lks_warp_halve(masses);
    for (size_t e = 0; e < count; e++)
        scores[e] /= mass;
}

static void choose_experts(const lks_router *router, const float *scores, lks_pick *picks) {
    uint32_t ranks[LKS_MAX_EXPERTS];
    for (size_t e = 0; e < router->n_experts; e++)
        ranks[e] = lks_rank_of(router->bias ? scores[e] + router->bias[e] : scores[e]);
    for (size_t slot = 0; slot < router->n_chosen; slot++) {
        uint32_t best = 0, best_rank = 0;
        for (uint32_t e = 0; e < router->n_experts; e++)
            if (ranks[e] > best_rank) {
                best = e;
                best_rank = ranks[e];
            }
        picks[slot].expert = best;
        ranks[best] = 0;
    }
}

void LKS_ISA(route)(const lks_router *router, const float *logits, const float *fixed, lks_pick *picks) {
    float scores[LKS_MAX_EXPERTS] = {0}, sum = 0.0f;
    score_experts(scores, router, logits);
    if (!fixed)
        choose_experts(router, scores, picks);
    for (size_t slot = 0; slot < router->n_chosen; slot++) {
        if (fixed)
            picks[slot].expert = (uint32_t)fixed[slot];
        sum += scores[picks[slot].expert];
    }
    for (size_t slot = 0; slot < router->n_chosen; slot++) {
        float weight = router->scale * scores[picks[slot].expert];
        picks[slot].weight = router->normalizes ? weight / (sum + 1e-20f) : weight;
    }
}

void LKS_ISA(add_picks)(float *y, const float *outputs, const lks_pick *picks, size_t n_picks, size_t dim,
                        bool accumulate) {
    for (size_t i = 0; i < dim; i += LKS_LANES) {
        lks_lanes total = lks_lanes_all(0.0f);
        for (size_t slot = 0; slot < n_picks; slot++)
            total = lks_lanes_fma(lks_lanes_all(picks[slot].weight), lks_lanes_load(outputs + slot * dim + i),
                                  total);
        lks_lanes_store(y + i, accumulate ? lks_lanes_load(y + i) + total : total);
    }
}

static void add_piece(const lks_bank_product *product, size_t first, size_t depth, float *segment) {
    const size_t element_bytes = product->info->block_bytes;
    _Alignas(64) float panel[LKS_PANEL_ROWS * PIECE_COLS], strip[PIECE_COLS * LKS_STRIP_ROWS],
        x[LKS_TILE_ROWS * PIECE_COLS];
    for (size_t out = 0; out < LKS_STRIP_ROWS; out += LKS_PANEL_ROWS) {
        for (size_t i = 0; i < LKS_PANEL_ROWS; i++) {
            const uint8_t *row = product->weights + (out + i) * product->row_bytes;
            const uint8_t *next = first + depth < product->cols ? row + (first + depth) * element_bytes
                                                                : row + LKS_STRIP_ROWS * product->row_bytes;
            for (size_t line = 0; line < PIECE_COLS * element_bytes; line += 64)
                __builtin_prefetch(next + line);
            LKS_ISA(widen)(panel + i * PIECE_COLS, product->info->type, row + first * element_bytes, depth);
        }
        LKS_ISA(transpose)(strip + out, LKS_STRIP_ROWS, panel, PIECE_COLS, LKS_PANEL_ROWS, depth);
    }
    for (size_t row = 0; row < product->n_rows; row++)
        memcpy(x + row * PIECE_COLS, (const float *)product->x[row] + first, depth * sizeof *x);
    const lks_chains chains = {.weights = (const uint8_t *)strip,
                               .x = x,
                               .sums = segment,
                               .weight_stride = LKS_STRIP_ROWS,
                               .x_stride = PIECE_COLS,
                               .sums_stride = LKS_STRIP_ROWS,
                               .depth = depth,
                               .n_rows = product->n_rows,
                               .n_lanes = LKS_STRIP_ROWS};
    LKS_ISA(run_chains)(LKS_TYPE_F32, &chains);
}

void LKS_ISA(multiply_bank_floats)(const lks_bank_product *product, lks_strip_sums *totals) {
    _Alignas(64) float segment[LKS_TILE_ROWS * LKS_STRIP_ROWS];
    const size_t cols = product->cols, segment_cols = lks_segment_cols(cols);
    for (size_t first = 0; first < cols; first += segment_cols) {
        memset(segment, 0, product->n_rows * sizeof totals[0]);
        for (size_t col = first; col < lks_min_size(first + segment_cols, cols); col += PIECE_COLS)
            add_piece(product, col, lks_min_size(PIECE_COLS, cols - col), segment);
        for (size_t row = 0; row < product->n_rows; row++)
            for (size_t i = 0; i < LKS_STRIP_ROWS; i++)
                totals[row][i] += segment[row * LKS_STRIP_ROWS + i];
    }
}
