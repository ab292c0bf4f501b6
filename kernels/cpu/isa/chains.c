/* Float weights against f32 rows: matrix products, and both halves of attention.
 * A lane holds one chain from end to end, so the shape of a register tile changes no bit. */
#include "kernels/cpu/isa/floats.h"

#define MAX_VECTORS 4

LKS_INLINE size_t element_bytes(lks_type type) {
    return type == LKS_TYPE_F32 ? sizeof(float) : sizeof(uint16_t);
}

LKS_INLINE lks_lanes load_weights(lks_type type, const uint8_t *weights, size_t vector) {
    if (type == LKS_TYPE_F32)
        return lks_lanes_load(weights + vector * sizeof(lks_lanes));
#ifdef LKS_ISA_AVX2
    if (type == LKS_TYPE_F16)
        return lks_lanes_load_f16(weights + vector * LKS_LANES * sizeof(uint16_t));
#endif
    lks_word_lanes pairs = (lks_word_lanes)lks_lanes_load(weights + vector / 2 * sizeof(lks_lanes));
    return (lks_lanes)(vector % 2 ? pairs & 0xFFFF0000u : pairs << 16);
}

LKS_INLINE void run_tile(lks_type type, size_t n_vectors, size_t n_rows, const lks_chains *chains, size_t row,
                         size_t lane) {
    const uint8_t *weights = chains->weights + lane * element_bytes(type);
    const size_t step = chains->weight_stride * element_bytes(type), x_stride = chains->x_stride;
    const size_t sums_stride = chains->sums_stride;
    const float *x = chains->x + row * x_stride, *end = x + chains->depth;
    float *out = chains->sums + row * sums_stride + lane;
    lks_lanes sums[LKS_CHAIN_ROWS * MAX_VECTORS], w[MAX_VECTORS];
    LKS_UNROLL
    for (size_t i = 0; i < n_rows * n_vectors; i++)
        sums[i] = lks_lanes_load(out + i / n_vectors * sums_stride + i % n_vectors * LKS_LANES);
    const uint8_t *ahead = chains->upcoming ? chains->upcoming + lane * chains->depth * element_bytes(type)
                                            : weights + LKS_PREFETCH_BYTES;
    const size_t ahead_step = chains->upcoming ? n_vectors * LKS_LANES * element_bytes(type) : step;
    for (; x < end; x++, weights += step, ahead += ahead_step) {
        __builtin_prefetch(ahead);
        if (type == LKS_TYPE_F32 && n_vectors == MAX_VECTORS)
            __builtin_prefetch(ahead + 64);
        LKS_UNROLL
        for (size_t v = 0; v < n_vectors; v++)
            w[v] = load_weights(type, weights, v);
        LKS_UNROLL
        for (size_t i = 0; i < n_rows * n_vectors; i++)
            sums[i] = lks_lanes_fma(w[i % n_vectors], lks_lanes_all(x[i / n_vectors * x_stride]), sums[i]);
    }
    LKS_UNROLL
    for (size_t i = 0; i < n_rows * n_vectors; i++)
        lks_lanes_store(out + i / n_vectors * sums_stride + i % n_vectors * LKS_LANES, sums[i]);
}

LKS_INLINE void run_rows(lks_type type, size_t n_rows, const lks_chains *chains, size_t row) {
    size_t lane = 0;
    if (n_rows <= LKS_FEW_CHAIN_ROWS)
        for (; lane + MAX_VECTORS * LKS_LANES <= chains->n_lanes; lane += MAX_VECTORS * LKS_LANES)
            run_tile(type, MAX_VECTORS, n_rows, chains, row, lane);
    for (; lane + 2 * LKS_LANES <= chains->n_lanes; lane += 2 * LKS_LANES)
        run_tile(type, 2, n_rows, chains, row, lane);
    if (type != LKS_TYPE_BF16 && lane < chains->n_lanes)
        run_tile(type, 1, n_rows, chains, row, lane);
}

LKS_INLINE void run_typed(lks_type type, const lks_chains *chains) {
    _Static_assert(LKS_CHAIN_ROWS == 6, "one case for each row count");
    for (size_t row = 0; row < chains->n_rows; row += LKS_CHAIN_ROWS)
        switch (chains->n_rows - row) {
#define ROWS_CASE(n_rows)                                                                                    \
    case n_rows:                                                                                             \
        run_rows(type, n_rows, chains, row);                                                                 \
        break;
            ROWS_CASE(1)
            ROWS_CASE(2)
            ROWS_CASE(3)
            ROWS_CASE(4)
            ROWS_CASE(5)
        default:
            run_rows(type, LKS_CHAIN_ROWS, chains, row);
        }
}

static void run_f32(const lks_chains *chains) {
    run_typed(LKS_TYPE_F32, chains);
}

#ifdef LKS_ISA_AVX2
static void run_f16(const lks_chains *chains) {
    run_typed(LKS_TYPE_F16, chains);
}
#else
/* Widening is slow in plain C, so it is done once for all rows, a piece at a time. */
static void run_f16(const lks_chains *chains) {
    _Alignas(64) float wide[16 * LKS_MAX_HEAD_DIM];
    const size_t n_lanes = chains->n_lanes, step = sizeof wide / sizeof wide[0] / n_lanes;
    lks_chains piece = *chains;
    piece.weights = (const uint8_t *)wide;
    piece.upcoming = NULL;
    piece.weight_stride = n_lanes;
    for (size_t first = 0; first < chains->depth; first += step) {
        piece.x = chains->x + first;
        piece.depth = lks_min_size(step, chains->depth - first);
        const uint16_t *halves = (const uint16_t *)chains->weights + first * chains->weight_stride;
        for (size_t k = 0; k < piece.depth; k++, halves += chains->weight_stride)
            for (size_t lane = 0; lane < n_lanes; lane++)
                wide[k * n_lanes + lane] = lks_widen_f16(halves[lane]);
        run_f32(&piece);
    }
}
#endif

void LKS_ISA(run_chains)(lks_type type, const lks_chains *chains) {
    if (type == LKS_TYPE_F32)
        run_f32(chains);
    else if (type == LKS_TYPE_F16)
        run_f16(chains);
    else
        run_typed(LKS_TYPE_BF16, chains);
}

void LKS_ISA(multiply_floats)(const lks_matrix *matrix, const uint8_t *strip, const float *x, size_t x_stride,
                              size_t n_rows, lks_strip_sums *totals) {
    _Alignas(64) float segment[LKS_TILE_ROWS * LKS_STRIP_ROWS];
    const size_t segment_cols = lks_segment_cols(matrix->cols);
    for (size_t col = 0; col < matrix->cols; col += segment_cols) {
        memset(segment, 0, n_rows * sizeof totals[0]);
        lks_chains chains = {.weights = strip + col * LKS_STRIP_ROWS * matrix->info->block_bytes,
                             .x = x + col,
                             .sums = segment,
                             .weight_stride = LKS_STRIP_ROWS,
                             .x_stride = x_stride,
                             .sums_stride = LKS_STRIP_ROWS,
                             .depth = lks_min_size(segment_cols, matrix->cols - col),
                             .n_rows = n_rows,
                             .n_lanes = LKS_STRIP_ROWS};
        LKS_ISA(run_chains)(matrix->info->type, &chains);
        for (size_t row = 0; row < n_rows; row++)
            for (size_t i = 0; i < LKS_STRIP_ROWS; i++)
                totals[row][i] += segment[row * LKS_STRIP_ROWS + i];
    }
}
