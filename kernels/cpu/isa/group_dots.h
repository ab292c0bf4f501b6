/* kernels/cpu/isa/group_dots.h: whole-number products of one unpacked group with int8 rows. This is all in
 * which AVX2 and AVX-512 VNNI differ, beside their width. Both multiply unsigned bytes by signed ones. */
#ifndef LKS_KERNELS_CPU_ISA_GROUP_DOTS_H
#define LKS_KERNELS_CPU_ISA_GROUP_DOTS_H

#include "kernels/cpu/isa/wide.h"

/* One vector of a strip's rows. */
typedef struct {
    lks_wide_bits quads[LKS_GROUP_QUADS];
    lks_wide_bits scales[2]; /* of each half, from lks_spread_scale */
    lks_wide_bits start;     /* of each row's sum */
    bool flips;              /* these two only in AVX2 */
    lks_wide_bits negative[LKS_GROUP_QUADS];
} lks_group_registers;

LKS_INLINE bool lks_is_signed(lks_type_info type) {
    return type.code_bits == 8 || type.has_table;
}

#ifdef LKS_ISA_AVX512
#define LKS_HELD_VECTORS ((size_t)2) /* in registers at once, so that they share each load of activations */
#define LKS_SIGNED_OFFSET 128        /* makes signed weights unsigned */

/* One of the two 16-bit scales in each lane. */
LKS_INLINE lks_wide_bits lks_spread_scale(lks_wide_bits pair, size_t which) {
    return _mm512_srai_epi32(which ? pair : _mm512_slli_epi32(pair, 16), 16);
}

LKS_INLINE lks_wide_bits lks_add_pair_products(lks_wide_bits sum, lks_wide_bits a, lks_wide_bits b) {
    return _mm512_dpwssd_epi32(sum, a, b);
}

LKS_INLINE void lks_prepare_group(lks_type_info type, bool many_rows, lks_group_registers *group) {
    (void)type, (void)many_rows;
    group->start = _mm512_setzero_si512();
}

/* Adds the products with `count` rows to sums[row][vector]. Rows take turns, which hides latency. */
LKS_INLINE void lks_dot_group(lks_type_info type, const lks_group_registers *groups, const int8_t *codes,
                              size_t count, lks_wide_bits *sums) {
    const bool has_scales = type.block_weights == LKS_WIDE_BLOCK;
    const size_t run = type.scale_weights / 4;
    lks_wide_bits dots[LKS_BLOCK_ROWS * LKS_HELD_VECTORS];
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
        LKS_UNROLL
        for (size_t i = 0; i < count * LKS_HELD_VECTORS; i++) {
            const lks_group_registers *group = &groups[i % LKS_HELD_VECTORS];
            if (quad % run == 0)
                dots[i] = has_scales ? _mm512_setzero_si512() : sums[i];
            dots[i] = _mm512_dpbusd_epi32(
                dots[i], group->quads[quad],
                lks_wide_word(codes + i / LKS_HELD_VECTORS * LKS_GROUP_WEIGHTS + 4 * quad));
            if ((quad + 1) % run == 0)
                sums[i] = has_scales ? _mm512_add_epi32(sums[i],
                                                        _mm512_mullo_epi32(dots[i], group->scales[quad / 4]))
                                     : dots[i];
        }
    }
}
#else
#define LKS_HELD_VECTORS ((size_t)1)
#define LKS_SIGNED_OFFSET 0 /* with an offset, 16-bit sums would saturate */

/* One of the two 16-bit scales in each lane, in both its halves. */
LKS_INLINE lks_wide_bits lks_spread_scale(lks_wide_bits pair, size_t which) {
    const __m256i first = _mm256_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0D0C0D0C, 0x01000100,
                                            0x05040504, 0x09080908, 0x0D0C0D0C);
    return _mm256_shuffle_epi8(pair, which ? _mm256_add_epi8(first, _mm256_set1_epi8(2)) : first);
}

LKS_INLINE lks_wide_bits lks_add_pair_products(lks_wide_bits sum, lks_wide_bits a, lks_wide_bits b) {
    return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
}

/* How many quads' products fit in 16 bits, and share a scale. */
LKS_INLINE size_t lks_quads_per_run(lks_type_info type) {
    if (lks_is_signed(type))
        return 1;
    size_t fitting = type.code_bits <= 4 ? 8 : type.code_bits == 5 ? 4 : 2;
    return lks_min_size(fitting, type.scale_weights / 4);
}

/* Adds the products with `count` rows to their sums. Rows take turns, which hides latency. */
LKS_INLINE void lks_dot_group(lks_type_info type, const lks_group_registers *group, const int8_t *codes,
                              size_t count, lks_wide_bits *sums) {
    const size_t run = lks_quads_per_run(type);
    __m256i narrow[LKS_BLOCK_ROWS];
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++) {
        const __m256i w = group->quads[quad], magnitude = lks_is_signed(type) ? _mm256_abs_epi8(w) : w;
        const __m256i scale =
            type.block_weights == LKS_WIDE_BLOCK ? group->scales[quad / 4] : _mm256_set1_epi16(1);
        LKS_UNROLL
        for (size_t row = 0; row < count; row++) {
            __m256i x = lks_wide_word(codes + row * LKS_GROUP_WEIGHTS + 4 * quad);
            if (lks_is_signed(type))
                x = group->flips ? _mm256_xor_si256(x, group->negative[quad]) : _mm256_sign_epi8(x, w);
            __m256i pairs = _mm256_maddubs_epi16(magnitude, x);
            narrow[row] = lks_settled(quad % run == 0 ? pairs : _mm256_add_epi16(narrow[row], pairs));
            if ((quad + 1) % run == 0)
                sums[row] = lks_settled(lks_add_pair_products(sums[row], narrow[row], scale));
        }
    }
}

/* A signed weight hands its sign to the activation. For many rows it does that with an XOR, which leaves the
 * multiplier's pipes free. That gives -x - 1 in place of -x, and `start` makes up for the ones. */
LKS_INLINE void lks_prepare_group(lks_type_info type, bool many_rows, lks_group_registers *group) {
    group->flips = many_rows && lks_is_signed(type);
    group->start = _mm256_setzero_si256();
    if (!group->flips)
        return;
    LKS_UNROLL
    for (size_t quad = 0; quad < LKS_GROUP_QUADS; quad++)
        group->negative[quad] = _mm256_cmpgt_epi8(_mm256_setzero_si256(), group->quads[quad]);
    static const int8_t zeros[LKS_GROUP_WEIGHTS];
    lks_dot_group(type, group, zeros, 1, &group->start);
    group->start = _mm256_sub_epi32(_mm256_setzero_si256(), group->start);
}
#endif

#endif
