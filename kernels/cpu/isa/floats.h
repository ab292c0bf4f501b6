/* kernels/cpu/isa/floats.h: widening and transposing, which put rows in the form that run_chains takes. */
#ifndef LKS_KERNELS_CPU_ISA_FLOATS_H
#define LKS_KERNELS_CPU_ISA_FLOATS_H

#include "kernels/cpu/isa/lanes.h"

#ifdef LKS_ISA_AVX2
/* Four words of each of eight rows: lane r of words[i] is word i of row r. */
LKS_INLINE void lks_turn_words(const uint8_t *first, size_t stride, __m256i *words) {
    __m256i rows[4];
    LKS_UNROLL
    for (size_t r = 0; r < 4; r++)
        rows[r] = _mm256_loadu2_m128i((const __m128i *)(first + (r + 4) * stride),
                                      (const __m128i *)(first + r * stride));
    const __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]),
                  low23 = _mm256_unpacklo_epi32(rows[2], rows[3]);
    const __m256i high01 = _mm256_unpackhi_epi32(rows[0], rows[1]),
                  high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    words[0] = _mm256_unpacklo_epi64(low01, low23);
    words[1] = _mm256_unpackhi_epi64(low01, low23);
    words[2] = _mm256_unpacklo_epi64(high01, high23);
    words[3] = _mm256_unpackhi_epi64(high01, high23);
}
#else
/* lks_f16_to_f32 without branches. Moved into place, an f16 is 2^112 too small, unless it is not finite. */
LKS_INLINE float lks_widen_f16(uint16_t half) {
    uint32_t bits = (uint32_t)(int16_t)half << 13 & 0x8FFFE000u;
    return lks_f32_from_bits((bits & 0x0F800000u) == 0x0F800000u ? bits | 0x70000000u : bits) * lks_pow2(112);
}
#endif

/* count is a multiple of 8. */
void LKS_ISA(widen)(float *to, lks_type type, const void *from, size_t count);
/* to[col][row] = from[row][col]. rows and cols are multiples of 8, and strides are in floats. */
void LKS_ISA(transpose)(float *to, size_t to_stride, const float *from, size_t from_stride, size_t rows,
                        size_t cols);

#endif
