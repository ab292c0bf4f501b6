/* kernels/cpu/isa/wide.h: the widest vector of the instruction set, for kernels in which a lane is one output
 * from end to end. Their bits do not depend on its width. */
#ifndef LKS_KERNELS_CPU_ISA_WIDE_H
#define LKS_KERNELS_CPU_ISA_WIDE_H

#include "kernels/cpu/isa/lanes.h"

#ifdef LKS_ISA_AVX512
#define LKS_WIDE_LANES ((size_t)16)
#define LKS_WIDE(intrinsic) _mm512_##intrinsic
typedef __m512i lks_wide_bits;
typedef __m256i lks_half_bits;
#else
#define LKS_WIDE_LANES LKS_LANES
#ifdef LKS_ISA_AVX2
#define LKS_WIDE(intrinsic) _mm256_##intrinsic
typedef __m256i lks_wide_bits;
typedef __m128i lks_half_bits;
#endif
#endif

typedef float lks_wide __attribute__((vector_size(LKS_WIDE_LANES * sizeof(float))));
typedef uint32_t lks_wide_words __attribute__((vector_size(sizeof(lks_wide))));
typedef lks_wide lks_loose_wide __attribute__((aligned(1), may_alias));

LKS_INLINE lks_wide lks_wide_load(const void *from) {
    return *(const lks_loose_wide *)from;
}

LKS_INLINE void lks_wide_store(float *to, lks_wide lanes) {
    *(lks_loose_wide *)to = lanes;
}

#ifdef LKS_ISA_AVX2
LKS_INLINE lks_wide lks_wide_all(float value) {
    return LKS_WIDE(set1_ps)(value);
}

LKS_INLINE lks_wide lks_wide_fma(lks_wide a, lks_wide b, lks_wide c) {
    return LKS_WIDE(fmadd_ps)(a, b, c);
}

LKS_INLINE lks_half_bits lks_half_load(const void *from) {
    typedef lks_half_bits loose_half __attribute__((aligned(1), may_alias));
    return *(const loose_half *)from;
}

LKS_INLINE lks_wide lks_wide_load_f16(const void *from) {
    return LKS_WIDE(cvtph_ps)(lks_half_load(from));
}

LKS_INLINE lks_wide_bits lks_wide_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return LKS_WIDE(set1_epi32)(word);
}
#else
LKS_INLINE lks_wide lks_wide_all(float value) {
    return lks_lanes_all(value);
}

LKS_INLINE lks_wide lks_wide_fma(lks_wide a, lks_wide b, lks_wide c) {
    return lks_lanes_fma(a, b, c);
}
#endif

#endif
