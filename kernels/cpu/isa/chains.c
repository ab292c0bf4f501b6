/* Float weights against f32 rows: matrix products, and both halves of attention.
 * A lane holds one chain from end to end, so the shape of a register tile changes no bit. */
#include "kernels/cpu/isa/floats.h"
#include "kernels/cpu/isa/wide.h"

#define MAX_VECTORS ((size_t)4)
#ifdef LKS_ISA_AVX512
#define WIDEST_TILE_ROWS LKS_CHAIN_ROWS /* the most that have registers for MAX_VECTORS each */
#else
#define WIDEST_TILE_ROWS LKS_FEW_CHAIN_ROWS
#endif

LKS_INLINE size_t element_bytes(lks_type type) {
    return type == LKS_TYPE_F32 ? sizeof(float) : sizeof(uint16_t);
}

LKS_INLINE lks_wide load_weights(lks_type type, const uint8_t *weights, size_t vector) {
    if (type == LKS_TYPE_F32)
        return lks_wide_load(weights + vector * sizeof(lks_wide));
#ifdef LKS_ISA_AVX2
    if (type == LKS_TYPE_F16)
        return lks_wide_load_f16(weights + vector * LKS_WIDE_LANES * sizeof(uint16_t));
#endif
    lks_wide_words pairs = (lks_wide_words)lks_wide_load(weights + vector / 2 * sizeof(lks_wide));
    return (lks_wide)(vector % 2 ? pairs & 0xFFFF0000u : pairs << 16);
}

/* Takes sums from the order of their lanes to that of load_weights, or back. */
LKS_INLINE void match_weights(lks_type type, lks_wide *sums, size_t count) {
    (void)type, (void)sums, (void)count;
#ifdef LKS_ISA_AVX512
    if (type != LKS_TYPE_BF16)
        return;
    LKS_UNROLL
    for (size_t i = 0; i < count; i += 2) {
        const lks_wide lows = _mm512_shuffle_f32x4(sums[i], sums[i + 1], 0x44);
        sums[i + 1] = _mm512_shuffle_f32x4(sums[i], sums[i + 1], 0xEE);
        sums[i] = lows;
    }
#endif
}

LKS_INLINE void run_tile(lks_type type, size_t n_vectors, size_t n_rows, const lks_chains *chains, size_t row,
                         size_t lane) {
    const uint8_t *weights = chains->weights + lane * element_bytes(type);
    const size_t step = chains->weight_stride * element_bytes(type), x_stride = chains->x_stride;
    const size_t sums_stride = chains->sums_stride,
                 tile_bytes = n_vectors * LKS_WIDE_LANES * element_bytes(type);
    const float *x = chains->x + row * x_stride, *end = x + chains->depth;
    float *out = chains->sums + row * sums_stride + lane;
    lks_wide sums[LKS_CHAIN_ROWS * MAX_VECTORS], w[MAX_VECTORS];
    LKS_UNROLL
    for (size_t i = 0; i < n_rows * n_vectors; i++)
        sums[i] = lks_wide_load(out + i / n_vectors * sums_stride + i % n_vectors * LKS_WIDE_LANES);
    match_weights(type, sums, n_rows * n_vectors);
    const uint8_t *ahead = chains->upcoming ? chains->upcoming + lane * chains->depth * element_bytes(type)
                                            : weights + LKS_PREFETCH_BYTES;
    const size_t ahead_step = chains->upcoming ? tile_bytes : step;
    /* Few rows read their weights in order, and fast enough for the hardware's prefetcher, which does better.
     */
    const bool prefetches = chains->upcoming || n_rows > LKS_FEW_CHAIN_ROWS;
    for (; x < end; x++, weights += step, ahead += ahead_step) {
        if (prefetches) {
            LKS_UNROLL
            for (size_t line = 0; line < tile_bytes; line += 64)
                lks_prefetch(ahead + line);
        }
        LKS_UNROLL
        for (size_t v = 0; v < n_vectors; v++)
            w[v] = load_weights(type, weights, v);
        LKS_UNROLL
        for (size_t i = 0; i < n_rows * n_vectors; i++)
            sums[i] = lks_wide_fma(w[i % n_vectors], lks_wide_all(x[i / n_vectors * x_stride]), sums[i]);
    }
    match_weights(type, sums, n_rows * n_vectors);
    LKS_UNROLL
    for (size_t i = 0; i < n_rows * n_vectors; i++)
        lks_wide_store(out + i / n_vectors * sums_stride + i % n_vectors * LKS_WIDE_LANES, sums[i]);
}

LKS_INLINE void run_rows(lks_type type, size_t n_rows, const lks_chains *chains, size_t row) {
    size_t lane = 0;
    if (n_rows <= WIDEST_TILE_ROWS)
        for (; lane + MAX_VECTORS * LKS_WIDE_LANES <= chains->n_lanes; lane += MAX_VECTORS * LKS_WIDE_LANES)
            run_tile(type, MAX_VECTORS, n_rows, chains, row, lane);
    for (; lane + 2 * LKS_WIDE_LANES <= chains->n_lanes; lane += 2 * LKS_WIDE_LANES)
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
#ifdef LKS_ISA_AVX512
    if (chains->n_lanes % LKS_WIDE_LANES != 0) {
        lks_avx2_run_chains(type, chains);
        return;
    }
#endif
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
