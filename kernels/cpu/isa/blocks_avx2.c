/* Quantized weights against int8 rows, in AVX2: one kernel, specialised by each type's traits.
 * A group of a panel is unpacked into eight registers once, and then meets every row of the tile. */
#include "kernels/cpu/isa/lanes.h"

typedef struct {
    __m256i quads[LKS_GROUP_QUADS];
    __m256i scales[2]; /* of each half, in both 16-bit halves of a lane */
    /* The multiplier wants one side unsigned, so a signed weight hands its sign to the activation. For many
     * rows it does that with an XOR, which leaves the multiplier's pipes free. That gives -x - 1 in place of
     * -x, and `start` makes up for the ones. */
    bool flips;
    __m256i negative[LKS_GROUP_QUADS], start;
} group_registers;

LKS_INLINE bool is_signed(lks_type_info type) {
    return type.code_bits == 8 || type.has_table;
}

/* The offset that codes still carry in registers. */
LKS_INLINE int code_offset(lks_type_info type) {
    return is_signed(type) ? 0 : (int)type.zero;
}

/* How many quads' products fit in 16 bits, and share a scale. */
LKS_INLINE size_t quads_per_run(lks_type_info type) {
    if (is_signed(type))
        return 1;
    size_t fitting = type.code_bits <= 4 ? 8 : type.code_bits == 5 ? 4 : 2;
    return lks_min_size(fitting, type.scale_weights / 4);
}

LKS_INLINE __m256i plane_bits(const uint8_t *plane, unsigned width, unsigned quad, unsigned to) {
    __m256i bytes = _mm256_loadu_si256((const __m256i *)plane + quad % width);
    if (width == 8)
        return bytes;
    int shift = (int)(quad / width * width) - (int)to;
    if (shift != 0)
        bytes = shift > 0 ? _mm256_srli_epi16(bytes, shift) : _mm256_slli_epi16(bytes, -shift);
    return _mm256_and_si256(bytes, _mm256_set1_epi8((char)(((1u << width) - 1) << to)));
}

LKS_INLINE __m256i load_quad(lks_type_info type, const uint8_t *planes, unsigned quad) {
    const lks_block_layout layout = lks_layout_of(type);
    __m256i codes = plane_bits(planes, layout.low_bits, quad, 0);
    if (layout.high_bits) {
        const uint8_t *high = planes + (size_t)layout.low_bits * LKS_QUAD_BYTES;
        codes = _mm256_or_si256(codes, plane_bits(high, layout.high_bits, quad, layout.low_bits));
    }
    if (!type.has_table)
        return codes;
    const long long low = (long long)LKS_IQ4_TABLE_LOW, high = (long long)LKS_IQ4_TABLE_HIGH;
    return _mm256_shuffle_epi8(_mm256_setr_epi64x(low, high, low, high), codes);
}

/* Two neighbouring scales, or minimums, in each lane. */
LKS_INLINE __m256i load_pair(lks_type_info type, const uint8_t *block, size_t pair, bool minimums) {
    const lks_block_layout layout = lks_layout_of(type);
    __m128i bytes =
        _mm_loadu_si128((const __m128i *)(block + (minimums ? layout.mins : layout.scales)) + pair);
    if (layout.nibble_scales)
        bytes = _mm_and_si128(minimums ? _mm_srli_epi16(bytes, 4) : bytes, _mm_set1_epi8(15));
    return _mm256_cvtepi8_epi16(bytes);
}

LKS_INLINE __m256i spread_scale(__m256i pair, size_t which) {
    const __m256i first = _mm256_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C, 0x01000100,
                                            0x05040504, 0x09080908, 0x0D0C0D0C);
    return _mm256_shuffle_epi8(pair, which ? _mm256_add_epi8(first, _mm256_set1_epi8(2)) : first);
}

/* Adds the group's products with `count` rows to their sums. Rows take turns, which hides latency. */
LKS_INLINE void dot_group(lks_type_info type, const group_registers *group, const int8_t *codes, size_t count,
                          __m256i *sums) {
    const size_t run = quads_per_run(type);
    __m256i narrow[LKS_BLOCK_ROWS];
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
        __m256i w = group->quads[quad], magnitude = is_signed(type) ? _mm256_abs_epi8(w) : w;
        LKS_UNROLL
        for (size_t row = 0; row < count; row++) {
            __m256i x = lks_broadcast_word(codes + row * LKS_GROUP_WEIGHTS + 4 * quad);
            if (is_signed(type))
                x = group->flips ? _mm256_xor_si256(x, group->negative[quad]) : _mm256_sign_epi8(x, w);
            __m256i pairs = _mm256_maddubs_epi16(magnitude, x);
            narrow[row] = lks_settled(quad % run == 0 ? pairs : _mm256_add_epi16(narrow[row], pairs));
            if ((quad + 1) % run == 0)
                sums[row] = lks_settled(
                    _mm256_add_epi32(sums[row], _mm256_madd_epi16(narrow[row], group->scales[quad / 4])));
        }
    }
}

LKS_INLINE void load_group(lks_type_info type, const uint8_t *block, size_t g, bool many_rows,
                           group_registers *group) {
    const lks_block_layout layout = lks_layout_of(type);
    const size_t share = layout.bytes / (type.block_weights / LKS_GROUP_WEIGHTS);
    LKS_UNROLL
    for (size_t line = 0; line < share; line += 64)
        __builtin_prefetch(block + g * share + line + LKS_PREFETCH_BYTES);
    LKS_UNROLL
    for (unsigned quad = 0; quad < LKS_GROUP_QUADS; quad++)
        group->quads[quad] = load_quad(type, block + layout.codes + g * layout.group_bytes, quad);
    LKS_UNROLL
    for (size_t half = 0; half < 2; half++) {
        size_t index = type.scale_weights == LKS_GROUP_WEIGHTS ? g : 2 * g + half;
        group->scales[half] = type.block_weights == LKS_WIDE_BLOCK
                                  ? spread_scale(load_pair(type, block, index / 2, false), index % 2)
                                  : _mm256_set1_epi16(1);
    }
    group->flips = many_rows && is_signed(type);
    group->start = _mm256_setzero_si256();
    if (!group->flips)
        return;
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++)
        group->negative[quad] = _mm256_cmpgt_epi8(_mm256_setzero_si256(), group->quads[quad]);
    static const int8_t zeros[LKS_GROUP_WEIGHTS];
    dot_group(type, group, zeros, 1, &group->start);
    group->start = _mm256_sub_epi32(_mm256_setzero_si256(), group->start);
}

/* What a block's whole-number sums are multiplied by. No type has both minimums and a code offset, so
 * `pairs` serves either: it holds what the operand's sums of codes are weighted with. */
typedef struct {
    lks_lanes d, dmin;
    __m256i pairs[LKS_WIDE_BLOCK / LKS_GROUP_WEIGHTS];
} block_factors;

LKS_INLINE size_t count_pairs(lks_type_info type) {
    if (!type.has_min && code_offset(type) == 0)
        return 0;
    return type.block_weights == LKS_WIDE_BLOCK ? LKS_WIDE_BLOCK / type.scale_weights / 2 : 1;
}

LKS_INLINE void load_factors(lks_type_info type, const uint8_t *block, block_factors *factors) {
    factors->d = lks_lanes_load_f16(block);
    factors->dmin =
        type.has_min ? -lks_lanes_load_f16(block + lks_layout_of(type).dmin) : lks_lanes_all(0.0f);
    LKS_UNROLL
    for (size_t pair = 0; pair < count_pairs(type); pair++) {
        __m256i weights = type.block_weights == LKS_WIDE_BLOCK ? load_pair(type, block, pair, type.has_min)
                                                               : _mm256_set1_epi16(1);
        factors->pairs[pair] = type.has_min ? weights : _mm256_slli_epi16(weights, (int)type.code_bits - 1);
    }
}

LKS_INLINE lks_lanes finish_block(lks_type_info type, const block_factors *factors, __m256i products,
                                  const lks_int8_tile *tile, size_t entry, lks_lanes segment) {
    const int16_t *sums = tile->sums + entry * lks_sums_per_block(type.block_weights);
    if (type.block_weights == LKS_WIDE_BLOCK && type.scale_weights == LKS_GROUP_WEIGHTS)
        sums += LKS_WIDE_BLOCK / 16;
    __m256i weighted = _mm256_setzero_si256();
    LKS_UNROLL
    for (size_t pair = 0; pair < count_pairs(type); pair++)
        weighted = _mm256_add_epi32(
            weighted, _mm256_madd_epi16(factors->pairs[pair], lks_broadcast_word(sums + 2 * pair)));
    if (!type.has_min)
        products = _mm256_sub_epi32(products, weighted);
    lks_lanes scale = lks_lanes_all(tile->scales[entry]);
    segment = lks_lanes_fma(_mm256_cvtepi32_ps(products), factors->d * scale, segment);
    return type.has_min ? lks_lanes_fma(_mm256_cvtepi32_ps(weighted), factors->dmin * scale, segment)
                        : segment;
}

/* One block of a panel on its way through a tile. */
typedef struct {
    const lks_int8_tile *tile;
    size_t index;
    group_registers group;
    block_factors factors;
} block_pass;

/* A block of one group is finished at once; in a wide block `products` carries the sums on. */
LKS_INLINE void add_rows(lks_type_info type, const block_pass *pass, size_t g, size_t first, size_t count,
                         __m256i *products, lks_lanes *segment) {
    const size_t n_rows = pass->tile->n_rows,
                 group = pass->index * (type.block_weights / LKS_GROUP_WEIGHTS) + g;
    __m256i sums[LKS_BLOCK_ROWS];
    LKS_UNROLL
    for (size_t i = 0; i < count; i++)
        sums[i] = g == 0 ? pass->group.start : _mm256_add_epi32(pass->group.start, products[first + i]);
    dot_group(type, &pass->group, pass->tile->codes + (group * n_rows + first) * LKS_GROUP_WEIGHTS, count,
              sums);
    LKS_UNROLL
    for (size_t row = first, i = 0; i < count; i++, row++)
        if (type.block_weights == LKS_WIDE_BLOCK)
            products[row] = sums[i];
        else
            segment[row] = finish_block(type, &pass->factors, sums[i], pass->tile, pass->index * n_rows + row,
                                        segment[row]);
}

LKS_INLINE void add_block(lks_type_info type, const uint8_t *block, size_t index, const lks_int8_tile *tile,
                          lks_lanes *segment) {
    const size_t n_rows = tile->n_rows;
    __m256i products[LKS_TILE_ROWS];
    block_pass pass;
    pass.tile = tile;
    pass.index = index;
    if (type.block_weights == LKS_GROUP_WEIGHTS)
        load_factors(type, block, &pass.factors);
    const size_t n_groups = type.block_weights / LKS_GROUP_WEIGHTS;
    if (n_rows == 1) {
        LKS_UNROLL
        for (size_t g = 0; g < n_groups; g++) {
            load_group(type, block, g, false, &pass.group);
            add_rows(type, &pass, g, 0, 1, products, segment);
        }
    } else {
        LKS_NO_UNROLL
        for (size_t g = 0; g < n_groups; g++) {
            load_group(type, block, g, true, &pass.group);
            size_t row = 0;
            LKS_NO_UNROLL
            for (; row + LKS_BLOCK_ROWS <= n_rows; row += LKS_BLOCK_ROWS)
                add_rows(type, &pass, g, row, LKS_BLOCK_ROWS, products, segment);
            LKS_NO_UNROLL
            for (; row < n_rows; row++)
                add_rows(type, &pass, g, row, 1, products, segment);
        }
    }
    if (type.block_weights == LKS_GROUP_WEIGHTS)
        return;
    load_factors(type, block, &pass.factors);
    for (size_t row = 0; row < n_rows; row++)
        segment[row] =
            finish_block(type, &pass.factors, products[row], tile, index * n_rows + row, segment[row]);
}

LKS_INLINE void multiply_strip(lks_type_info type, const uint8_t *block, size_t cols, lks_int8_tile tile,
                               lks_strip_sums *totals) {
    const size_t n_blocks = cols / type.block_weights,
                 segment_blocks = lks_segment_cols(cols) / type.block_weights;
    lks_lanes segment[LKS_TILE_ROWS];
    for (size_t row = 0; row < tile.n_rows; row++)
        segment[row] = lks_lanes_all(0.0f);
    for (size_t lane = 0; lane < LKS_STRIP_ROWS; lane += LKS_PANEL_ROWS)
        for (size_t index = 0; index < n_blocks;) {
            for (size_t end = lks_min_size(index + segment_blocks, n_blocks); index < end; index++) {
                add_block(type, block, index, &tile, segment);
                block += lks_layout_of(type).bytes;
            }
            for (size_t row = 0; row < tile.n_rows; row++) {
                lks_lanes_store(&totals[row][lane], lks_lanes_load(&totals[row][lane]) + segment[row]);
                segment[row] = lks_lanes_all(0.0f);
            }
        }
}

/* With a constant row count of 1, the sums stay in registers. */
#define DEFINE_KERNEL(name, id, weights, bytes, bits, scale_weights, zero, has_min, has_table)               \
    _Static_assert((zero) == 0 || (!(has_min) && (zero) == 1 << ((bits)-1)), "see load_factors");            \
    static __attribute__((noinline)) void multiply_##name(                                                   \
        const uint8_t *strip, size_t cols, const lks_int8_tile *tile, lks_strip_sums *totals) {              \
        const lks_type_info type = {#name, LKS_TYPE_##name, weights,   bytes, bits, scale_weights,           \
                                    zero,  has_min,         has_table, false};                               \
        if (tile->n_rows == 1)                                                                               \
            multiply_strip(type, strip, cols, (lks_int8_tile){tile->codes, tile->scales, tile->sums, 1},     \
                           totals);                                                                          \
        else if (tile->n_rows > 1)                                                                           \
            multiply_strip(type, strip, cols, *tile, totals);                                                \
    }
LKS_QUANT_TYPES(DEFINE_KERNEL)

void LKS_ISA(multiply_blocks)(const lks_matrix *matrix, const uint8_t *strip, const lks_int8_tile *tile,
                              lks_strip_sums *totals) {
    switch (matrix->info->type) {
#define KERNEL_CASE(name, ...)                                                                               \
    case LKS_TYPE_##name:                                                                                    \
        multiply_##name(strip, matrix->cols, tile, totals);                                                  \
        break;
        LKS_QUANT_TYPES(KERNEL_CASE)
    default:
        break;
    }
}
