/* An indexer's scores for one row. A lane is a head. */
#include "kernels/cpu/isa/vectors.h"

#define TILE_ROWS (4 * LKS_CHAIN_ROWS)

/* Heads that do not exist are zeros, which add nothing to a score. */
void LKS_ISA(prepare_index_queries)(lks_index_queries *queries, const lks_latent_form *form,
                                    const lks_indexer *indexer, size_t row, uint32_t position) {
    const lks_turn turn = LKS_ISA(turn_at)(form, position);
    const float *raw = lks_columns_row(indexer->queries, row),
                *weights = lks_columns_row(indexer->weights, row);
    queries->n_lanes = lks_whole_lanes(indexer->n_heads);
    queries->row_type = form->rounds ? LKS_TYPE_F16 : LKS_TYPE_F32;
    memset(queries->weights, 0, sizeof queries->weights);
    for (size_t first = 0; first < indexer->n_heads; first += LKS_LANES) {
        _Alignas(64) float heads[LKS_LANES * LKS_INDEX_DIM] = {0};
        for (size_t head = first; head < lks_min_size(first + LKS_LANES, indexer->n_heads); head++) {
            float *x = memcpy(heads + (head - first) * LKS_INDEX_DIM, raw + head * LKS_INDEX_DIM,
                              LKS_INDEX_DIM * sizeof *x);
            LKS_ISA(turn_pairs)(x, LKS_INDEX_DIM, &turn, 1.0f);
            if (form->rounds)
                LKS_ISA(round_index)(x);
            queries->weights[head] = weights[head] * indexer->scale;
        }
        float *columns = queries->columns + first;
        LKS_ISA(transpose)(columns, LKS_MAX_INDEX_HEADS, heads, LKS_INDEX_DIM, LKS_LANES, LKS_INDEX_DIM);
    }
}

static float add_heads(const float *dots, const float *weights) {
    const lks_lanes zeros = lks_lanes_all(0.0f);
    float sums[LKS_WARP_LANES];
    for (size_t lane = 0; lane < LKS_WARP_LANES; lane += LKS_LANES) {
        lks_lanes sum = zeros;
        for (size_t head = lane; head < LKS_MAX_INDEX_HEADS; head += LKS_WARP_LANES)
            sum = lks_lanes_fma(lks_lanes_load(weights + head),
                                lks_lanes_max(lks_lanes_load(dots + head), zeros), sum);
        lks_lanes_store(sums + lane, sum);
    }
    return lks_warp_halve(sums);
}

void LKS_ISA(rank_index_rows)(uint32_t *ranks, const lks_index_queries *queries, const lks_paged_rows *rows,
                              uint32_t first, uint32_t end) {
    _Alignas(64) float tile[TILE_ROWS * LKS_INDEX_DIM], dots[TILE_ROWS * LKS_MAX_INDEX_HEADS];
    for (; first < end; first += TILE_ROWS) {
        const size_t count = lks_min_size(TILE_ROWS, end - first);
        for (uint32_t i = 0; i < count; i++) {
            const void *row = lks_paged_row(rows, first + i);
            LKS_ISA(widen)(tile + (size_t)i * LKS_INDEX_DIM, queries->row_type, row, LKS_INDEX_DIM);
        }
        memset(dots, 0, sizeof dots);
        const lks_chains chains = {.weights = (const uint8_t *)queries->columns,
                                   .x = tile,
                                   .sums = dots,
                                   .weight_stride = LKS_MAX_INDEX_HEADS,
                                   .x_stride = LKS_INDEX_DIM,
                                   .sums_stride = LKS_MAX_INDEX_HEADS,
                                   .depth = LKS_INDEX_DIM,
                                   .n_rows = count,
                                   .n_lanes = queries->n_lanes};
        LKS_ISA(run_chains)(LKS_TYPE_F32, &chains);
        for (size_t i = 0; i < count; i++)
            ranks[first + i] = lks_rank_of(add_heads(dots + i * LKS_MAX_INDEX_HEADS, queries->weights));
    }
}
