/* Quantized weights against int8 rows, in AVX2 or AVX-512: one kernel, specialised by each type's traits.
 * A group is unpacked into registers once, and then meets every row of the tile. */
#include "kernels/cpu/isa/group_dots.h"

#define STRIP_VECTORS (LKS_STRIP_ROWS / LKS_WIDE_LANES)
#define NEAR_PREFETCH_BYTES 2048 /* how far ahead the weights of few rows go to the first cache */

typedef lks_wide_bits bits;

/* The offset that codes carry in registers. */
LKS_INLINE int code_offset(lks_type_info type) {
    return lks_is_signed(type) ? LKS_SIGNED_OFFSET : (int)type.zero;
}

LKS_INLINE bits plane_bits(const uint8_t *plane, unsigned width, unsigned quad, unsigned to) {
    bits bytes = (bits)lks_wide_load(plane + (size_t)(quad % width) * LKS_QUAD_BYTES);
    if (width == 8)
        return bytes;
    int shift = (int)(quad / width * width) - (int)to;
    if (shift != 0)
        bytes = shift > 0 ? LKS_WIDE(srli_epi16)(bytes, shift) : LKS_WIDE(slli_epi16)(bytes, -shift);
    return bytes & LKS_WIDE(set1_epi8)((char)(((1u << width) - 1) << to));
}

LKS_INLINE bits load_quad(lks_type_info type, const uint8_t *planes, unsigned quad) {
    static const uint64_t table[] = {LKS_IQ4_TABLE_LOW,  LKS_IQ4_TABLE_HIGH, LKS_IQ4_TABLE_LOW,
                                     LKS_IQ4_TABLE_HIGH, LKS_IQ4_TABLE_LOW,  LKS_IQ4_TABLE_HIGH,
                                     LKS_IQ4_TABLE_LOW,  LKS_IQ4_TABLE_HIGH};
    const lks_block_layout layout = lks_layout_of(type);
    const bits offset = LKS_WIDE(set1_epi8)((char)LKS_SIGNED_OFFSET);
    bits codes = plane_bits(planes, layout.low_bits, quad, 0);
    if (layout.high_bits)
        codes |= plane_bits(planes + (size_t)layout.low_bits * LKS_QUAD_BYTES, layout.high_bits, quad,
                            layout.low_bits);
    if (type.has_table)
        return LKS_WIDE(shuffle_epi8)((bits)lks_wide_load(table) ^ offset, codes);
    if (lks_is_signed(type))
        codes ^= offset;
    return codes;
}

/* Two neighbouring scales, or minimums, in each lane. */
LKS_INLINE bits load_pair(lks_type_info type, const uint8_t *block, size_t vector, size_t pair,
                          bool minimums) {
    const lks_block_layout layout = lks_layout_of(type);
    const uint8_t *bytes = block + (minimums ? layout.mins : layout.scales) +
                           2 * (pair * LKS_STRIP_ROWS + vector * LKS_WIDE_LANES);
    const bits both = LKS_WIDE(cvtepi8_epi16)(lks_half_load(bytes));
    if (!layout.nibble_scales)
        return both;
    return (minimums ? LKS_WIDE(srli_epi16)(both, 4) : both) & LKS_WIDE(set1_epi16)(15);
}

LKS_INLINE void load_group(lks_type_info type, const uint8_t *block, size_t g, size_t vector, bool many_rows,
                           lks_group_registers *group) {
    const lks_block_layout layout = lks_layout_of(type);
    const uint8_t *planes = block + layout.codes + g * layout.group_bytes + vector * sizeof(bits);
    LKS_UNROLL
    for (unsigned quad = 0; quad < LKS_GROUP_QUADS; quad++)
        group->quads[quad] = load_quad(type, planes, quad);
    const size_t n_scales = type.block_weights == LKS_WIDE_BLOCK ? 2 : 0;
    LKS_UNROLL
    for (size_t half = 0; half < n_scales; half++) {
        size_t index = type.scale_weights == LKS_GROUP_WEIGHTS ? g : 2 * g + half;
        group->scales[half] = lks_spread_scale(load_pair(type, block, vector, index / 2, false), index % 2);
    }
    lks_prepare_group(type, many_rows, group);
}

/* Call it for all of a strip in ascending order, just before each use. With few rows, the hardware's
 * prefetcher beats prefetch instructions on Zen 4. On Zen 3, which has only AVX2, both together are a third
 * faster. Many rows make the reads too slow to keep it ahead. */
LKS_INLINE void stream_weights(const uint8_t *first, size_t bytes, size_t n_rows) {
    if (n_rows <= LKS_BLOCK_ROWS) {
#ifndef LKS_ISA_AVX512
        LKS_UNROLL
        for (size_t line = 0; line < bytes; line += 64)
            __builtin_prefetch(first + line + NEAR_PREFETCH_BYTES);
#endif
        lks_touch_lines(first, bytes);
        return;
    }
    for (size_t line = 0; line < bytes; line += 64)
        lks_prefetch(first + line + LKS_PREFETCH_BYTES);
}

/* What a block's whole-number sums are multiplied by. No type has both minimums and a code offset, so
 * `pairs` serves either: it holds what the operand's sums of codes are weighted with. */
typedef struct {
    lks_wide d, dmin;
    bits pairs[LKS_WIDE_BLOCK / LKS_GROUP_WEIGHTS];
} block_factors;

LKS_INLINE size_t count_pairs(lks_type_info type) {
    if (type.block_weights == LKS_GROUP_WEIGHTS)
        return type.has_min; /* add_rows sees to an offset */
    return type.has_min || code_offset(type) != 0 ? LKS_WIDE_BLOCK / type.scale_weights / 2 : 0;
}

LKS_INLINE void load_factors(lks_type_info type, const uint8_t *block, size_t vector,
                             block_factors *factors) {
    const uint8_t *d = block + vector * sizeof(lks_half_bits);
    factors->d = lks_wide_load_f16(d);
    factors->dmin = type.has_min ? -lks_wide_load_f16(d + lks_layout_of(type).dmin) : lks_wide_all(0.0f);
    LKS_UNROLL
    for (size_t pair = 0; pair < count_pairs(type); pair++) {
        bits weights = type.block_weights == LKS_WIDE_BLOCK
                           ? load_pair(type, block, vector, pair, type.has_min)
                           : LKS_WIDE(set1_epi16)(1);
        factors->pairs[pair] =
            type.has_min ? weights
                         : LKS_WIDE(mullo_epi16)(weights, LKS_WIDE(set1_epi16)((short)-code_offset(type)));
    }
}

LKS_INLINE lks_wide finish_block(lks_type_info type, const block_factors *factors, bits products,
                                 const lks_int8_tile *tile, size_t entry, lks_wide segment) {
    const int16_t *sums = tile->sums + entry * lks_sums_per_block(type.block_weights);
    if (type.block_weights == LKS_WIDE_BLOCK && type.scale_weights == LKS_GROUP_WEIGHTS)
        sums += LKS_WIDE_BLOCK / 16;
    bits weighted = type.has_min ? (bits){0} : products;
    LKS_UNROLL
    for (size_t pair = 0; pair < count_pairs(type); pair++)
        weighted = lks_add_pair_products(weighted, factors->pairs[pair], lks_wide_word(sums + 2 * pair));
    const lks_wide scale = lks_wide_all(tile->scales[entry]);
    segment =
        lks_wide_fma(LKS_WIDE(cvtepi32_ps)(type.has_min ? products : weighted), factors->d * scale, segment);
    return type.has_min ? lks_wide_fma(LKS_WIDE(cvtepi32_ps)(weighted), factors->dmin * scale, segment)
                        : segment;
}

/* A strip's sums for each row of the tile. */
typedef struct {
    bits products[LKS_TILE_ROWS][STRIP_VECTORS]; /* of a wide block so far */
    lks_wide segment[LKS_TILE_ROWS][STRIP_VECTORS];
} strip_sums;

/* Some vectors of one group on their way through a tile. */
typedef struct {
    const lks_int8_tile *tile;
    size_t block, g, first_vector;
    lks_group_registers groups[LKS_HELD_VECTORS];
    block_factors factors[LKS_HELD_VECTORS];
} group_pass;

/* A block of one group is finished at once. */
LKS_INLINE void add_rows(lks_type_info type, const group_pass *pass, size_t first, size_t count,
                         strip_sums *all) {
    const bool is_wide = type.block_weights == LKS_WIDE_BLOCK;
    const lks_int8_tile *tile = pass->tile;
    const size_t entry =
        (pass->block * (type.block_weights / LKS_GROUP_WEIGHTS) + pass->g) * tile->n_rows + first;
    bits sums[LKS_BLOCK_ROWS * LKS_HELD_VECTORS];
    LKS_UNROLL
    for (size_t i = 0; i < count * LKS_HELD_VECTORS; i++) {
        const size_t row = i / LKS_HELD_VECTORS, held = i % LKS_HELD_VECTORS;
        const bits start =
            is_wide ? all->products[first + row][pass->first_vector + held]
                    : LKS_WIDE(set1_epi32)(-code_offset(type) * (tile->sums[2 * (entry + row)] +
                                                                 tile->sums[2 * (entry + row) + 1]));
        sums[i] = LKS_WIDE(add_epi32)(start, pass->groups[held].start);
    }
    lks_dot_group(type, pass->groups, tile->codes + entry * LKS_GROUP_WEIGHTS, count, sums);
    LKS_UNROLL
    for (size_t i = 0; i < count * LKS_HELD_VECTORS; i++) {
        const size_t row = i / LKS_HELD_VECTORS, held = i % LKS_HELD_VECTORS,
                     vector = pass->first_vector + held;
        if (is_wide)
            all->products[first + row][vector] = sums[i];
        else
            all->segment[first + row][vector] = finish_block(type, &pass->factors[held], sums[i], tile,
                                                             entry + row, all->segment[first + row][vector]);
    }
}

LKS_INLINE void add_vectors(lks_type_info type, const uint8_t *block, bool many_rows, group_pass *pass,
                            strip_sums *all) {
    LKS_UNROLL
    for (size_t held = 0; held < LKS_HELD_VECTORS; held++) {
        load_group(type, block, pass->g, pass->first_vector + held, many_rows, &pass->groups[held]);
        if (type.block_weights == LKS_GROUP_WEIGHTS)
            load_factors(type, block, pass->first_vector + held, &pass->factors[held]);
    }
    size_t row = 0;
    LKS_NO_UNROLL
    for (; row + LKS_BLOCK_ROWS <= pass->tile->n_rows; row += LKS_BLOCK_ROWS)
        add_rows(type, pass, row, LKS_BLOCK_ROWS, all);
    LKS_NO_UNROLL
    for (; row < pass->tile->n_rows; row++)
        add_rows(type, pass, row, 1, all);
}

LKS_INLINE void finish_wide_block(lks_type_info type, const uint8_t *block, size_t index,
                                  const lks_int8_tile *tile, strip_sums *all) {
    for (size_t vector = 0; vector < STRIP_VECTORS; vector++) {
        block_factors factors;
        load_factors(type, block, vector, &factors);
        for (size_t row = 0; row < tile->n_rows; row++) {
            all->segment[row][vector] = finish_block(type, &factors, all->products[row][vector], tile,
                                                     index * tile->n_rows + row, all->segment[row][vector]);
            all->products[row][vector] = (bits){0};
        }
    }
}

LKS_INLINE void add_block(lks_type_info type, const uint8_t *block, size_t index, const lks_int8_tile *tile,
                          bool streams, strip_sums *all) {
    const lks_block_layout layout = lks_layout_of(type);
    if (streams)
        stream_weights(block, layout.codes, tile->n_rows);
    group_pass pass;
    pass.tile = tile;
    pass.block = index;
    LKS_NO_UNROLL
    for (pass.g = 0; pass.g < type.block_weights / LKS_GROUP_WEIGHTS; pass.g++) {
        if (streams)
            stream_weights(block + layout.codes + pass.g * layout.group_bytes, layout.group_bytes,
                           tile->n_rows);
        if (tile->n_rows == 1) {
            LKS_UNROLL
            for (pass.first_vector = 0; pass.first_vector < STRIP_VECTORS;
                 pass.first_vector += LKS_HELD_VECTORS)
                add_vectors(type, block, false, &pass, all);
        } else {
            LKS_NO_UNROLL
            for (pass.first_vector = 0; pass.first_vector < STRIP_VECTORS;
                 pass.first_vector += LKS_HELD_VECTORS)
                add_vectors(type, block, true, &pass, all);
        }
    }
    if (type.block_weights == LKS_WIDE_BLOCK)
        finish_wide_block(type, block, index, tile, all);
}

LKS_INLINE void end_segment(strip_sums *all, size_t n_rows, lks_strip_sums *totals) {
    for (size_t row = 0; row < n_rows; row++)
        for (size_t vector = 0; vector < STRIP_VECTORS; vector++) {
            float *total = &totals[row][vector * LKS_WIDE_LANES];
            lks_wide_store(total, lks_wide_load(total) + all->segment[row][vector]);
            all->segment[row][vector] = lks_wide_all(0.0f);
        }
}

/* Several strips take turns block by block, and then need no help from stream_weights. */
LKS_INLINE void multiply_strips(lks_type_info type, const uint8_t *const *strips, size_t n_strips,
                                size_t cols, lks_int8_tile tile, lks_strip_sums *totals, strip_sums *all) {
    const size_t n_blocks = cols / type.block_weights,
                 segment_blocks = lks_segment_cols(cols) / type.block_weights;
    for (size_t i = 0; i < n_strips * tile.n_rows; i++)
        for (size_t vector = 0; vector < STRIP_VECTORS; vector++) {
            all[i % n_strips].products[i / n_strips][vector] = (bits){0};
            all[i % n_strips].segment[i / n_strips][vector] = lks_wide_all(0.0f);
        }
    for (size_t index = 0; index < n_blocks;) {
        for (size_t end = lks_min_size(index + segment_blocks, n_blocks); index < end; index++) {
            LKS_NO_UNROLL
            for (size_t i = 0; i < n_strips; i++)
                add_block(type, strips[i] + index * lks_layout_of(type).bytes, index, &tile, n_strips == 1,
                          &all[i]);
        }
        for (size_t i = 0; i < n_strips; i++)
            end_segment(&all[i], tile.n_rows, totals + i * tile.n_rows);
    }
}

LKS_INLINE void multiply_strip(lks_type_info type, const uint8_t *strip, size_t cols, lks_int8_tile tile,
                               lks_strip_sums *totals) {
    strip_sums all;
    multiply_strips(type, &strip, 1, cols, tile, totals, &all);
}

/* With a constant row count of 1, the sums stay in registers. */
#define DEFINE_KERNEL(name, id, weights, bytes, bits, scale_weights, zero, has_min, has_table)               \
    _Static_assert(!(has_min) || ((zero) == 0 && !(has_table)), "see block_factors");                        \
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

#ifndef LKS_ISA_AVX512
void LKS_ISA(multiply_abreast)(const uint8_t *const *strips, size_t cols, const lks_int8_tile *tile,
                               lks_strip_sums *totals) {
    const lks_int8_tile row = {tile->codes, tile->scales, tile->sums, 1};
    strip_sums all[LKS_STRIPS_ABREAST];
#define LKS_WITH_TRAITS(traits) multiply_strips(traits, strips, LKS_STRIPS_ABREAST, cols, row, totals, all)
    switch (LKS_TYPE_Q8_0) { /* for its traits */
        LKS_QUANT_TYPES(LKS_TRAITS_CASE)
    default:
        break;
    }
#undef LKS_WITH_TRAITS
}
#endif
