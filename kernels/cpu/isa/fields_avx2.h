/* kernels/cpu/isa/fields_avx2.h: reads the fields of a block from eight rows in the file's layout, so that a
 * lane is a row. No load reaches outside its block. */
#ifndef LKS_KERNELS_CPU_ISA_FIELDS_AVX2_H
#define LKS_KERNELS_CPU_ISA_FIELDS_AVX2_H

#include "kernels/cpu/isa/floats.h"
#include "kernels/quant/decode_banks.h"

#define MXFP4_OFFSET 12 /* makes every value positive */

typedef int32_t ints __attribute__((vector_size(32)));

typedef struct {
    const uint8_t *block;
    size_t stride;
} rows;

LKS_INLINE void load_words(rows from, size_t offset, size_t count, __m256i *words) {
    for (size_t i = 0; i < count; i += 4)
        lks_turn_words(from.block + offset + 4 * i, from.stride, words + i);
}

LKS_INLINE __m256i load_word(rows from, size_t offset, size_t which) {
    __m256i words[4];
    load_words(from, offset, 4, words);
    return words[which];
}

LKS_INLINE ints field(__m256i word, size_t from, unsigned width) {
    return (ints)_mm256_srli_epi32(word, (int)from) & ((1 << width) - 1);
}

/* `width` bits of every byte, moved from bit `from` to bit `to`. */
LKS_INLINE __m256i byte_fields(__m256i bytes, size_t from, unsigned width, unsigned to) {
    bytes =
        from > to ? _mm256_srli_epi16(bytes, (int)(from - to)) : _mm256_slli_epi16(bytes, (int)(to - from));
    return bytes & _mm256_set1_epi8((char)(((1u << width) - 1) << to));
}

LKS_INLINE lks_lanes f16_field(__m256i word, size_t from) {
    const __m256i halves = (__m256i)field(word, from, 16);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

LKS_INLINE __m256i pair(ints low, ints high) {
    return _mm256_blend_epi16((__m256i)low, _mm256_slli_epi32((__m256i)high, 16), 0xAA);
}

LKS_INLINE __m256i table_of(uint64_t low, uint64_t high) {
    return _mm256_setr_epi64x((long long)low, (long long)high, (long long)low, (long long)high);
}

/* Bytes `low` and `high` of each lane, as its two 16-bit halves. */
LKS_INLINE __m256i byte_pair(__m256i word, size_t low, size_t high) {
    const int first = (int)(0x80008000u | (uint32_t)low | (uint32_t)high << 16);
    return _mm256_shuffle_epi8(word, (__m256i)(first + 0x00040004 * (ints){0, 1, 2, 3, 0, 1, 2, 3}));
}

/* From the first four words of a Q4_K or Q5_K block. Each group has the low six bits of a byte. */
LKS_INLINE void k_scales(const __m256i *head, __m256i *scales, __m256i *mins) {
    scales[0] = byte_fields(head[1], 0, 6, 0);
    scales[1] = byte_fields(head[3], 0, 4, 0) | byte_fields(head[1], 6, 2, 4);
    mins[0] = byte_fields(head[2], 0, 6, 0);
    mins[1] = byte_fields(head[3], 4, 4, 0) | byte_fields(head[2], 6, 2, 4);
}

LKS_INLINE __m256i mxfp4_codes(void) {
    return _mm256_add_epi8(table_of(LKS_MXFP4_TABLE_LOW, LKS_MXFP4_TABLE_HIGH),
                           _mm256_set1_epi8(MXFP4_OFFSET));
}

/* The two smallest are subnormal. */
LKS_INLINE lks_lanes mxfp4_factors(rows from) {
    const ints exponent = field(load_word(from, 0, 0), 0, 8);
    return (lks_lanes)_mm256_max_epi32(_mm256_slli_epi32((__m256i)(exponent - 1), 23),
                                       (__m256i)((exponent + 1) << 21));
}

/* Four sevens of a word as four bytes, each completed as lks_iq2_signs does. */
LKS_INLINE __m256i iq2_signs(__m256i word) {
    const __m256i sevens = (__m256i)(field(word, 0, 7) | field(word, 7, 7) << 8 | field(word, 14, 7) << 16 |
                                     field(word, 21, 7) << 24);
    const __m256i folded = byte_fields(sevens ^ _mm256_srli_epi16(sevens, 4), 0, 4, 0);
    return sevens | _mm256_shuffle_epi8(table_of(0x8000008000808000u, 0x0080800080000080u), folded);
}

/* The grid entries of rows r, r + 1, r + 4 and r + 5. Loads and blends beat a gather on most CPUs. */
LKS_INLINE __m256 grid_entries(const uint8_t *index, size_t stride) {
    __m256i entries[4];
    LKS_UNROLL
    for (size_t i = 0; i < 4; i++)
        entries[i] = _mm256_set1_epi64x((long long)lks_iq2_grid[index[(i % 2 + i / 2 * 4) * stride]]);
    return (__m256)_mm256_blend_epi32(_mm256_blend_epi32(entries[0], entries[1], 0x0C),
                                      _mm256_blend_epi32(entries[2], entries[3], 0xC0), 0xF0);
}

/* The two quads of a grid entry. A direction is negative where the weight is, and otherwise positive: a
 * sign's bit alone carries its byte past 127. */
LKS_INLINE void iq2_entry(rows from, size_t g, size_t entry, __m256i signs, __m256i *magnitudes,
                          __m256i *directions) {
    const uint8_t *index = from.block + 2 + 8 * g + entry;
    const __m256 a = grid_entries(index, from.stride), b = grid_entries(index + 2 * from.stride, from.stride);
    const __m256i bytes =
        _mm256_shuffle_epi8(signs, (__m256i)(0x01010101 * ((int)entry + (ints){0, 4, 8, 12, 0, 4, 8, 12})));
    magnitudes[0] = (__m256i)_mm256_shuffle_ps(a, b, 0x88);
    magnitudes[1] = (__m256i)_mm256_shuffle_ps(a, b, 0xDD);
    directions[0] = _mm256_add_epi8(bytes & _mm256_set1_epi32(0x08040201), _mm256_set1_epi8(127));
    directions[1] = _mm256_add_epi8(bytes & _mm256_set1_epi32((int)0x80402010u), _mm256_set1_epi8(127));
}

#endif
