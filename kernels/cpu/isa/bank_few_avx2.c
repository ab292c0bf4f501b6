/* Experts' weights against a few int8 rows, in AVX2, for the types that DeepSeek V4's files have. A step of
 * decoding gives an expert one row, which cannot repay unpacking, so codes are multiplied as they are read.
 */
#include "kernels/cpu/isa/fields_avx2.h"
#include "kernels/cpu/isa/panel_avx2.h"

/* A block of eight weight rows, and the same columns of `count` rows. */
typedef struct {
    rows weights;
    const uint8_t *upcoming; /* as many bytes of the next panel */
    const lks_int8_tile *x;
    size_t count, index;
} meeting;

/* Rows are read side by side, but the next panel is requested from end to end, a share at a time. */
LKS_INLINE void prefetch_share(const meeting *at, size_t block_bytes, size_t share, size_t n_shares) {
    const size_t bytes = LKS_PANEL_ROWS * block_bytes / n_shares;
    LKS_UNROLL
    for (size_t line = 0; line < bytes; line += 64)
        __builtin_prefetch(at->upcoming + share * bytes + line);
}

LKS_INLINE __m256i x_quad(const meeting *at, size_t row, size_t col) {
    return lks_broadcast_word(at->x[row].codes + col);
}

/* Two neighbouring sums of a row's codes. */
LKS_INLINE __m256i x_sums(const meeting *at, size_t row, size_t block_weights, size_t first) {
    return lks_broadcast_word(at->x[row].sums + at->index * lks_sums_per_block(block_weights) + first);
}

LKS_INLINE __m256i add_scaled(__m256i sum, __m256i narrow, __m256i scale) {
    return lks_settled(_mm256_add_epi32(sum, _mm256_madd_epi16(narrow, scale)));
}

/* Adds the products of four quads, whose sum fits in 16 bits, with the 16 columns from `col` on. */
LKS_INLINE void add_half_group(const meeting *at, const __m256i *quads, size_t col, __m256i scale,
                               __m256i *sums) {
    LKS_UNROLL
    for (size_t row = 0; row < at->count; row++) {
        __m256i narrow = _mm256_maddubs_epi16(quads[0], x_quad(at, row, col));
        LKS_UNROLL
        for (size_t i = 1; i < 4; i++)
            narrow = lks_settled(
                _mm256_add_epi16(narrow, _mm256_maddubs_epi16(quads[i], x_quad(at, row, col + 4 * i))));
        sums[row] = add_scaled(sums[row], narrow, scale);
    }
}

LKS_INLINE void add_sums(const meeting *at, const __m256i *sums, lks_lanes factor, lks_lanes *segments) {
    LKS_UNROLL
    for (size_t row = 0; row < at->count; row++)
        segments[row] = lks_lanes_fma(_mm256_cvtepi32_ps(sums[row]), factor * at->x[row].scales[at->index],
                                      segments[row]);
}

/* `mins` has a byte for each of the rows' sums from `first` on. */
LKS_INLINE void add_minimums(const meeting *at, const __m256i *mins, size_t first, size_t n_sums,
                             lks_lanes dmin, lks_lanes *segments) {
    __m256i sums[LKS_FEW_BANK_ROWS] = {0};
    LKS_UNROLL
    for (size_t i = 0; i < n_sums; i += 2) {
        const __m256i two = byte_pair(mins[i / 4], i % 4, i % 4 + 1);
        LKS_UNROLL
        for (size_t row = 0; row < at->count; row++)
            sums[row] = add_scaled(sums[row], x_sums(at, row, LKS_WIDE_BLOCK, first + i), two);
    }
    add_sums(at, sums, -dmin, segments);
}

LKS_INLINE void take_fields(__m256i *quads, const __m256i *words, size_t from, unsigned width) {
    LKS_UNROLL
    for (size_t i = 0; i < 4; i++)
        quads[i] = byte_fields(words[i], from, width, 0);
}

LKS_INLINE void add_mxfp4(const meeting *at, size_t block_bytes, lks_lanes *segments) {
    __m256i words[4], quads[4], sums[LKS_FEW_BANK_ROWS];
    prefetch_share(at, block_bytes, 0, 1);
    LKS_UNROLL
    for (size_t row = 0; row < at->count; row++)
        sums[row] =
            _mm256_madd_epi16(x_sums(at, row, LKS_GROUP_WEIGHTS, 0), _mm256_set1_epi16(-MXFP4_OFFSET));
    load_words(at->weights, 1, 4, words);
    LKS_UNROLL
    for (size_t half = 0; half < 2; half++) {
        take_fields(quads, words, 4 * half, 4);
        LKS_UNROLL
        for (size_t i = 0; i < 4; i++)
            quads[i] = _mm256_shuffle_epi8(mxfp4_codes(), quads[i]);
        add_half_group(at, quads, at->index * LKS_GROUP_WEIGHTS + 16 * half, _mm256_set1_epi16(1), sums);
    }
    add_sums(at, sums, mxfp4_factors(at->weights), segments);
}

/* In Q2_K and Q4_K, each 16 bytes of codes hold the same half of 8 / width groups. */
LKS_INLINE void add_planes(const meeting *at, size_t block_bytes, unsigned width, const __m256i *scales,
                           __m256i *sums) {
    const size_t n_planes = 8 / width, n_pieces = (size_t)2 * width, halves_per_scale = width == 2 ? 1 : 2;
    LKS_UNROLL
    for (size_t piece = 0; piece < n_pieces; piece++) {
        __m256i words[4], quads[4];
        prefetch_share(at, block_bytes, piece, n_pieces);
        load_words(at->weights, 16 + 16 * piece, 4, words);
        LKS_UNROLL
        for (size_t plane = 0; plane < n_planes; plane++) {
            const size_t half = 2 * (piece / 2 * n_planes + plane) + piece % 2,
                         scale = half / halves_per_scale;
            take_fields(quads, words, plane * width, width);
            add_half_group(at, quads, at->index * LKS_WIDE_BLOCK + 16 * half,
                           byte_pair(scales[scale / 4], scale % 4, scale % 4), sums);
        }
    }
}

LKS_INLINE void add_q2_k(const meeting *at, size_t block_bytes, lks_lanes *segments) {
    __m256i words[4], fields[4], sums[LKS_FEW_BANK_ROWS] = {0};
    load_words(at->weights, 0, 4, words);
    take_fields(fields, words, 0, 4);
    add_planes(at, block_bytes, 2, fields, sums);
    const __m256i factors = load_word(at->weights, 68, 3);
    add_sums(at, sums, f16_field(factors, 0), segments);
    take_fields(fields, words, 4, 4);
    add_minimums(at, fields, 0, LKS_WIDE_BLOCK / 16, f16_field(factors, 16), segments);
}

LKS_INLINE void add_q4_k(const meeting *at, size_t block_bytes, lks_lanes *segments) {
    __m256i head[4], scales[2], mins[2], sums[LKS_FEW_BANK_ROWS] = {0};
    load_words(at->weights, 0, 4, head);
    k_scales(head, scales, mins);
    add_planes(at, block_bytes, 4, scales, sums);
    add_sums(at, sums, f16_field(head[0], 0), segments);
    add_minimums(at, mins, LKS_WIDE_BLOCK / 16, LKS_PANEL_GROUPS, f16_field(head[0], 16), segments);
}

/* The multiplier wants one side unsigned, so a weight hands its sign to the activation. */
LKS_INLINE void add_iq2_xxs(const meeting *at, size_t block_bytes, lks_lanes *segments) {
    __m256i words[2 * LKS_PANEL_GROUPS], sums[LKS_FEW_BANK_ROWS] = {0};
    load_words(at->weights, 2, (size_t)2 * LKS_PANEL_GROUPS, words);
    LKS_NO_UNROLL
    for (size_t g = 0; g < LKS_PANEL_GROUPS; g++) {
        const __m256i signs = iq2_signs(words[2 * g + 1]);
        const __m256i scale = byte_pair((__m256i)(field(words[2 * g + 1], 27, 5) | 1), 0, 0);
        prefetch_share(at, block_bytes, g, LKS_PANEL_GROUPS);
        LKS_UNROLL
        for (size_t entry = 0; entry < 4; entry++) {
            const size_t col = at->index * LKS_WIDE_BLOCK + g * LKS_GROUP_WEIGHTS + 8 * entry;
            __m256i magnitudes[2], directions[2], pairs[2];
            iq2_entry(at->weights, g, entry, signs, magnitudes, directions);
            LKS_UNROLL
            for (size_t row = 0; row < at->count; row++) {
                for (size_t i = 0; i < 2; i++)
                    pairs[i] = _mm256_maddubs_epi16(
                        magnitudes[i], _mm256_sign_epi8(x_quad(at, row, col + 4 * i), directions[i]));
                sums[row] = add_scaled(sums[row], _mm256_add_epi16(pairs[0], pairs[1]), scale);
            }
        }
    }
    add_sums(at, sums, f16_field(load_word(at->weights, 0, 0), 0) * 0.125f, segments);
}

typedef void block_adder(const meeting *at, size_t block_bytes, lks_lanes *segments);

LKS_INLINE void multiply_rows(block_adder *add_block, size_t block_weights, size_t block_bytes, size_t count,
                              const lks_bank_product *product, lks_strip_sums *totals) {
    const size_t n_blocks = product->cols / block_weights,
                 segment_blocks = lks_segment_cols(product->cols) / block_weights;
    lks_int8_tile x[LKS_FEW_BANK_ROWS];
    for (size_t row = 0; row < count; row++)
        x[row] = lks_int8_row(product->x[row], product->cols);
    for (size_t lane = 0; lane < LKS_STRIP_ROWS; lane += LKS_PANEL_ROWS) {
        const uint8_t *panel = product->weights + lane * product->row_bytes;
        meeting at = {{panel, product->row_bytes}, panel + LKS_PANEL_ROWS * product->row_bytes, x, count, 0};
        while (at.index < n_blocks) {
            lks_lanes segments[LKS_FEW_BANK_ROWS] = {0};
            LKS_NO_UNROLL
            for (const size_t end = lks_min_size(at.index + segment_blocks, n_blocks); at.index < end;
                 at.index++) {
                add_block(&at, block_bytes, segments);
                at.weights.block += block_bytes;
                at.upcoming += LKS_PANEL_ROWS * block_bytes;
            }
            for (size_t row = 0; row < count; row++)
                lks_lanes_store(&totals[row][lane], lks_lanes_load(&totals[row][lane]) + segments[row]);
        }
    }
}

_Static_assert(LKS_FEW_BANK_ROWS == 4, "one case for each row count");
#define DEFINE_KERNEL(name, block_weights, block_bytes)                                                      \
    static __attribute__((noinline)) void multiply_##name(const lks_bank_product *product,                   \
                                                          lks_strip_sums *totals) {                          \
        if (product->n_rows == 1)                                                                            \
            multiply_rows(add_##name, block_weights, block_bytes, 1, product, totals);                       \
        else if (product->n_rows == 2)                                                                       \
            multiply_rows(add_##name, block_weights, block_bytes, 2, product, totals);                       \
        else if (product->n_rows == 3)                                                                       \
            multiply_rows(add_##name, block_weights, block_bytes, 3, product, totals);                       \
        else                                                                                                 \
            multiply_rows(add_##name, block_weights, block_bytes, 4, product, totals);                       \
    }
DEFINE_KERNEL(mxfp4, LKS_GROUP_WEIGHTS, 17)
DEFINE_KERNEL(q2_k, LKS_WIDE_BLOCK, 84)
DEFINE_KERNEL(q4_k, LKS_WIDE_BLOCK, 144)
DEFINE_KERNEL(iq2_xxs, LKS_WIDE_BLOCK, 66)

bool lks_multiply_few_rows(const lks_bank_product *product, lks_strip_sums *totals) {
    if (product->n_rows > LKS_FEW_BANK_ROWS)
        return false;
    switch (product->info->type) {
    case LKS_TYPE_MXFP4:
        multiply_mxfp4(product, totals);
        return true;
    case LKS_TYPE_Q2_K:
        multiply_q2_k(product, totals);
        return true;
    case LKS_TYPE_Q4_K:
        multiply_q4_k(product, totals);
        return true;
    case LKS_TYPE_IQ2_XXS:
        multiply_iq2_xxs(product, totals);
        return true;
    default:
        return false;
    }
}
