/* Experts' quantized weights against int8 rows, in AVX2. A panel is unpacked once, and then meets every row.
 */
#include "kernels/cpu/isa/panel_avx2.h"

/* The same columns of a panel and of the rows. */
typedef struct {
    const lks_bank_product *product;
    size_t first_col, n_groups;
    lks_unpacked_group groups[LKS_PANEL_GROUPS];
} piece;

/* Adds one group's products with `count` rows to their sums. */
LKS_INLINE void dot_group(lks_code_runs runs, bool is_wide, const lks_unpacked_group *group,
                          const lks_int8_tile *rows, size_t col, size_t count, __m256i *sums) {
    const size_t run = runs == LKS_SIGNED_CODES ? 1 : runs;
    __m256i narrow[LKS_BLOCK_ROWS];
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
        /* The multiplier wants one side unsigned, so a signed weight hands its sign to the activation. */
        const __m256i w = group->quads[quad], magnitude = runs == LKS_SIGNED_CODES ? _mm256_abs_epi8(w) : w;
        const __m256i scale = is_wide ? group->scales[quad / 4] : _mm256_set1_epi16(1);
        LKS_UNROLL
        for (size_t row = 0; row < count; row++) {
            const __m256i x = lks_broadcast_word(rows[row].codes + col + 4 * quad);
            const __m256i pairs =
                _mm256_maddubs_epi16(magnitude, runs == LKS_SIGNED_CODES ? _mm256_sign_epi8(x, w) : x);
            narrow[row] = lks_settled(quad % run == 0 ? pairs : _mm256_add_epi16(narrow[row], pairs));
            if ((quad + 1) % run == 0)
                sums[row] = lks_settled(_mm256_add_epi32(sums[row], _mm256_madd_epi16(narrow[row], scale)));
        }
    }
}

LKS_INLINE lks_lanes finish_block(const lks_unpacked_group *group, bool has_min, __m256i products,
                                  __m256i offsets, float scale, lks_lanes segment) {
    if (!has_min)
        return lks_lanes_fma(_mm256_cvtepi32_ps(_mm256_sub_epi32(products, offsets)), group->d * scale,
                             segment);
    segment = lks_lanes_fma(_mm256_cvtepi32_ps(products), group->d * scale, segment);
    return lks_lanes_fma(_mm256_cvtepi32_ps(offsets), -group->dmin * scale, segment);
}

LKS_INLINE void add_rows(lks_code_runs runs, bool is_wide, const piece *part, size_t first, size_t count,
                         lks_lanes *segments) {
    const size_t block_weights = is_wide ? LKS_WIDE_BLOCK : LKS_GROUP_WEIGHTS,
                 block_groups = block_weights / LKS_GROUP_WEIGHTS;
    const bool has_min = part->product->info->has_min;
    lks_int8_tile rows[LKS_BLOCK_ROWS];
    LKS_UNROLL
    for (size_t row = 0; row < count; row++)
        rows[row] = lks_int8_row(part->product->x[first + row], part->product->cols);
    LKS_NO_UNROLL
    for (size_t start = 0; start < part->n_groups; start += block_groups) {
        const lks_unpacked_group *groups = part->groups + start;
        const size_t col = part->first_col + start * LKS_GROUP_WEIGHTS, block = col / block_weights;
        __m256i products[LKS_BLOCK_ROWS] = {0};
        LKS_NO_UNROLL
        for (size_t g = 0; g < block_groups; g++)
            dot_group(runs, is_wide, &groups[g], rows, col + g * LKS_GROUP_WEIGHTS, count, products);
        LKS_UNROLL
        for (size_t row = 0; row < count; row++) {
            const int16_t *sums = rows[row].sums + block * lks_sums_per_block(block_weights);
            __m256i offsets = _mm256_setzero_si256();
            for (size_t g = 0; g < block_groups && runs != LKS_SIGNED_CODES; g++)
                offsets = _mm256_add_epi32(
                    offsets, _mm256_madd_epi16(groups[g].offsets, lks_broadcast_word(sums + 2 * g)));
            segments[first + row] = finish_block(groups, has_min, products[row], offsets,
                                                 rows[row].scales[block], segments[first + row]);
        }
    }
}

LKS_INLINE void add_tile(lks_code_runs runs, bool is_wide, const piece *part, lks_lanes *segments) {
    const size_t n_rows = part->product->n_rows;
    size_t row = 0;
    LKS_NO_UNROLL
    for (; row + LKS_BLOCK_ROWS <= n_rows; row += LKS_BLOCK_ROWS)
        add_rows(runs, is_wide, part, row, LKS_BLOCK_ROWS, segments);
    _Static_assert(LKS_BLOCK_ROWS == 4, "one case for each remainder");
    if (n_rows - row == 3)
        add_rows(runs, is_wide, part, row, 3, segments);
    else if (n_rows - row == 2)
        add_rows(runs, is_wide, part, row, 2, segments);
    else if (n_rows - row == 1)
        add_rows(runs, is_wide, part, row, 1, segments);
}

static void add_piece(lks_code_runs runs, const piece *part, lks_lanes *segments) {
    if (part->product->info->block_weights != LKS_WIDE_BLOCK) {
        if (runs == LKS_SIGNED_CODES)
            add_tile(LKS_SIGNED_CODES, false, part, segments);
        else
            add_tile(LKS_RUNS_OF_4, false, part, segments);
    } else if (runs == LKS_SIGNED_CODES) {
        add_tile(LKS_SIGNED_CODES, true, part, segments);
    } else if (runs == LKS_RUNS_OF_1) {
        add_tile(LKS_RUNS_OF_1, true, part, segments);
    } else if (runs == LKS_RUNS_OF_2) {
        add_tile(LKS_RUNS_OF_2, true, part, segments);
    } else {
        add_tile(LKS_RUNS_OF_4, true, part, segments);
    }
}

void LKS_ISA(multiply_bank_blocks)(const lks_bank_product *product, lks_strip_sums *totals) {
    if (lks_multiply_few_rows(product, totals))
        return;
    const size_t cols = product->cols, segment_cols = lks_segment_cols(cols), row_bytes = product->row_bytes;
    const size_t piece_bytes =
        (size_t)LKS_WIDE_BLOCK / product->info->block_weights * product->info->block_bytes;
    lks_lanes segments[LKS_TILE_ROWS];
    piece part;
    part.product = product;
    for (size_t lane = 0; lane < LKS_STRIP_ROWS; lane += LKS_PANEL_ROWS) {
        const uint8_t *blocks = product->weights + lane * row_bytes;
        /* Rows are read side by side, but the next panel is requested from end to end. */
        const uint8_t *upcoming = blocks + LKS_PANEL_ROWS * row_bytes;
        for (size_t first = 0; first < cols; first += segment_cols) {
            for (size_t row = 0; row < product->n_rows; row++)
                segments[row] = lks_lanes_all(0.0f);
            for (size_t col = first; col < lks_min_size(first + segment_cols, cols); col += LKS_WIDE_BLOCK) {
                for (size_t line = 0; line < LKS_PANEL_ROWS * piece_bytes; line += 64)
                    __builtin_prefetch(upcoming + line);
                part.first_col = col;
                part.n_groups = lks_min_size(LKS_WIDE_BLOCK, cols - col) / LKS_GROUP_WEIGHTS;
                add_piece(
                    lks_unpack_panel(product->info->type, blocks, row_bytes, part.n_groups, part.groups),
                    &part, segments);
                blocks += piece_bytes;
                upcoming += LKS_PANEL_ROWS * piece_bytes;
            }
            for (size_t row = 0; row < product->n_rows; row++)
                lks_lanes_store(&totals[row][lane], lks_lanes_load(&totals[row][lane]) + segments[row]);
        }
    }
}
