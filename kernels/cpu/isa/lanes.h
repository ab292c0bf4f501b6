/* kernels/cpu/isa/lanes.h: eight floats at a time, in AVX2 or in plain C, with the same bits.
 * The AVX-512 set defines LKS_ISA_AVX2 too. */
#ifndef LKS_KERNELS_CPU_ISA_LANES_H
#define LKS_KERNELS_CPU_ISA_LANES_H

#include "kernels/cpu/isa/isa.h"
#include "kernels/cpu/prefetch.h"

#ifdef LKS_ISA_AVX2
#include <immintrin.h>
#endif

#define LKS_LANES ((size_t)8)
#define LKS_WARP_LANES 32 /* the chains of a long sum, as a GPU would have them */

typedef float lks_lanes __attribute__((vector_size(32)));
typedef lks_lanes lks_loose_lanes __attribute__((aligned(1), may_alias));

LKS_INLINE lks_lanes lks_lanes_load(const void *from) {
    return *(const lks_loose_lanes *)from;
}

LKS_INLINE void lks_lanes_store(float *to, lks_lanes lanes) {
    *(lks_loose_lanes *)to = lanes;
}

LKS_INLINE lks_lanes lks_lanes_all(float value) {
    return (lks_lanes){value, value, value, value, value, value, value, value};
}

LKS_INLINE float lks_lanes_halve(lks_lanes v) {
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

LKS_INLINE float lks_warp_halve(const float *lanes) {
    return lks_lanes_halve((lks_lanes_load(lanes) + lks_lanes_load(lanes + 16)) +
                           (lks_lanes_load(lanes + 8) + lks_lanes_load(lanes + 24)));
}

LKS_INLINE size_t lks_whole_lanes(size_t count) {
    return (count + LKS_LANES - 1) / LKS_LANES * LKS_LANES;
}

LKS_INLINE float lks_inverse_rms(float squares, size_t dim, float eps) {
    return 1.0f / sqrtf(squares / (float)dim + eps);
}

/* A whole number above 0 that is ordered as the scores are. NaN counts as -infinity, and -0 as +0. */
LKS_INLINE uint32_t lks_rank_of(float score) {
    const uint32_t bits = lks_f32_bits(score > -INFINITY ? score + 0.0f : -INFINITY);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

#ifdef LKS_ISA_AVX2
LKS_INLINE lks_lanes lks_lanes_fma(lks_lanes a, lks_lanes b, lks_lanes c) {
    return _mm256_fmadd_ps(a, b, c);
}

LKS_INLINE lks_lanes lks_lanes_max(lks_lanes a, lks_lanes b) {
    return _mm256_max_ps(a, b);
}

LKS_INLINE __m256i lks_broadcast_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return _mm256_set1_epi32(word);
}

/* Keeps the compiler from regrouping whole-number sums, which costs it more registers than there are. */
LKS_INLINE __m256i lks_settled(__m256i sum) {
    __asm__("" : "+x"(sum));
    return sum;
}

LKS_INLINE lks_lanes lks_lanes_load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}
#else
#if defined(__x86_64__) && !defined(__FMA__)
typedef double lks_two_doubles __attribute__((vector_size(16)));
typedef int64_t lks_two_masks __attribute__((vector_size(16)));

/* Without the instruction, the C library's fmaf takes hundreds of cycles. A product of floats is exact in
 * f64, and a sum that is rounded to odd there rounds to f32 as the exact sum would. */
LKS_INLINE lks_two_doubles lks_add_to_odd(lks_two_doubles a, lks_two_doubles b) {
    lks_two_doubles sum = a + b, from_b = sum - a, error = (a - (sum - from_b)) + (b - from_b);
    lks_two_doubles side = error * sum; /* positive if the exact sum is farther from zero */
    lks_two_masks nearer = side < 0.0;
    lks_two_masks farther = side > 0.0;
    return (lks_two_doubles)(((lks_two_masks)sum + nearer) | ((nearer | farther) & 1));
}

static __attribute__((noinline, unused)) lks_lanes lks_lanes_fma(lks_lanes a, lks_lanes b, lks_lanes c) {
    double products[LKS_LANES], addends[LKS_LANES];
    for (size_t i = 0; i < LKS_LANES; i++) {
        products[i] = (double)a[i] * b[i];
        addends[i] = c[i];
    }
    for (size_t i = 0; i < LKS_LANES; i += 2) {
        lks_two_doubles sum = lks_add_to_odd((lks_two_doubles){products[i], products[i + 1]},
                                             (lks_two_doubles){addends[i], addends[i + 1]});
        memcpy(&products[i], &sum, sizeof sum);
    }
    for (size_t i = 0; i < LKS_LANES; i++)
        c[i] = (float)products[i];
    return c;
}
#else
LKS_INLINE lks_lanes lks_lanes_fma(lks_lanes a, lks_lanes b, lks_lanes c) {
    lks_lanes sum = c;
    for (size_t i = 0; i < LKS_LANES; i++)
        sum[i] = fmaf(a[i], b[i], c[i]);
    return sum;
}
#endif

LKS_INLINE lks_lanes lks_lanes_max(lks_lanes a, lks_lanes b) {
    for (size_t i = 0; i < LKS_LANES; i++)
        a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}
#endif

/* Of at least one value, none of them NaN. */
LKS_INLINE float lks_largest(const float *values, size_t count) {
    lks_lanes lanes = lks_lanes_all(values[0]);
    size_t whole = count / LKS_LANES * LKS_LANES;
    for (size_t i = 0; i < whole; i += LKS_LANES)
        lanes = lks_lanes_max(lanes, lks_lanes_load(values + i));
    float largest = values[0];
    for (size_t i = 0; i < LKS_LANES; i++)
        largest = lanes[i] > largest ? lanes[i] : largest;
    for (size_t i = whole; i < count; i++)
        largest = values[i] > largest ? values[i] : largest;
    return largest;
}

#endif
