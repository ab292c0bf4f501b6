/* kernels/gpu/portable/unpack.cuh: the block formats of kernels/quant/decode.h, read a word at a time from
 * registers. Every offset is known once the loops are unrolled. */
#pragma once

#include "kernels/gpu/lanes.cuh"
#include "kernels/gpu/portable/layout.cuh"
#include "kernels/quant/decode_banks.h"

namespace lks::portable {

constexpr uint32_t each_byte = 0x01010101u;

/* Moves `width` bits of each byte from bit `from` to bit `to`, and clears the rest. */
__device__ __forceinline__ uint32_t field(uint32_t word, uint32_t from, uint32_t width, uint32_t to) {
    return (to > from ? word << (to - from) : word >> (from - to)) & (((1u << width) - 1) << to) * each_byte;
}

/* Bit i of the low four goes to bit `to` of byte i. */
__device__ __forceinline__ uint32_t spread_bits(uint32_t bits, uint32_t to) {
    return (bits & 15) * (0x00204081u << to) & each_byte << to;
}

__device__ __forceinline__ uint32_t look_up_nibbles(uint64_t low_table, uint64_t high_table, uint32_t word,
                                                    uint32_t from) {
    uint32_t indices = field(word, from, 3, 0), is_high = field(word, from + 3, 1, 0) * 0xFF;
    return (look_up_bytes(high_table, indices) & is_high) | (look_up_bytes(low_table, indices) & ~is_high);
}

/* One stage of one row, as the file has it. */
template <lks_type Type> struct packed_stage {
    /* Codes with an offset go to the top of their byte, where flipping one bit makes them signed. Their
     * values are then too large by this power of two. */
    static constexpr uint32_t lift = shape_of(Type).is_offset ? 8 - shape_of(Type).code_bits : 0;

    uint32_t words[shape_of(Type).words()];

    __device__ __forceinline__ uint32_t byte(uint32_t at) const {
        return words[at / 4] >> at % 4 * 8 & 0xFF;
    }
    __device__ __forceinline__ uint32_t word(uint32_t at) const {
        if (at % 4 == 0)
            return words[at / 4];
        return (uint32_t)(((uint64_t)words[at / 4 + 1] << 32 | words[at / 4]) >> at % 4 * 8);
    }
    __device__ __forceinline__ float half(uint32_t at) const {
        return widen_half(words[at / 4] >> at % 4 * 8);
    }

    /* Of a float type. */
    __device__ __forceinline__ float weight(uint32_t col) const {
        if constexpr (Type == LKS_TYPE_F32)
            return lks_f32_from_bits(words[col]);
        else if constexpr (Type == LKS_TYPE_F16)
            return half(2 * col);
        else
            return lks_f32_from_bits(col % 2 ? words[col / 2] & 0xFFFF0000u : words[col / 2] << 16);
    }

    /* The values of weights 4i to 4i + 3 of group g of 32, as signed bytes. */
    __device__ __forceinline__ uint32_t values(uint32_t g, uint32_t i, const uint64_t *iq2_grid) const {
        constexpr uint32_t flip = 0x80 * each_byte;
        uint32_t block = g * shape_of(Type).block_bytes, nibbles = i % 4 * 4, nibble = i / 4 * 4;
        if constexpr (Type == LKS_TYPE_Q4_0)
            return field(word(block + 2 + nibbles), nibble, 4, 4) ^ flip;
        else if constexpr (Type == LKS_TYPE_Q4_1)
            return field(word(block + 4 + nibbles), nibble, 4, 0);
        else if constexpr (Type == LKS_TYPE_Q5_0)
            return (field(word(block + 6 + nibbles), nibble, 4, 3) |
                    spread_bits(word(block + 2) >> 4 * i, 7)) ^
                   flip;
        else if constexpr (Type == LKS_TYPE_Q5_1)
            return field(word(block + 8 + nibbles), nibble, 4, 0) | spread_bits(word(block + 4) >> 4 * i, 4);
        else if constexpr (Type == LKS_TYPE_Q8_0)
            return word(block + 2 + 4 * i);
        else if constexpr (Type == LKS_TYPE_IQ4_NL)
            return look_up_nibbles(LKS_IQ4_TABLE_LOW, LKS_IQ4_TABLE_HIGH, word(block + 2 + nibbles), nibble);
        else if constexpr (Type == LKS_TYPE_MXFP4)
            return look_up_nibbles(LKS_MXFP4_TABLE_LOW, LKS_MXFP4_TABLE_HIGH, word(block + 1 + nibbles),
                                   nibble);
        else if constexpr (Type == LKS_TYPE_Q2_K)
            return field(word(16 + g / 4 * 32 + 4 * i), g % 4 * 2, 2, 0);
        else if constexpr (Type == LKS_TYPE_Q3_K)
            return (field(word(32 + g / 4 * 32 + 4 * i), g % 4 * 2, 2, 5) | field(word(4 * i), g, 1, 7)) ^
                   flip;
        else if constexpr (Type == LKS_TYPE_Q4_K)
            return field(word(16 + g / 2 * 32 + 4 * i), g % 2 * 4, 4, 0);
        else if constexpr (Type == LKS_TYPE_Q5_K)
            return field(word(48 + g / 2 * 32 + 4 * i), g % 2 * 4, 4, 0) | field(word(16 + 4 * i), g, 1, 4);
        else if constexpr (Type == LKS_TYPE_Q6_K)
            return (field(word(g / 4 * 64 + g % 2 * 32 + 4 * i), g % 4 / 2 * 4, 4, 2) |
                    field(word(128 + g / 4 * 32 + 4 * i), g % 4 * 2, 2, 6)) ^
                   flip;
        else if constexpr (Type == LKS_TYPE_IQ4_XS)
            return look_up_nibbles(LKS_IQ4_TABLE_LOW, LKS_IQ4_TABLE_HIGH, word(8 + 16 * g + nibbles), nibble);
        else
            return iq2_values(g, i, iq2_grid);
    }

    /* Of a block of 256: its s-th whole-number scale. */
    __device__ __forceinline__ int scale(uint32_t s) const {
        if constexpr (Type == LKS_TYPE_Q2_K)
            return (int)(byte(s) & 15);
        else if constexpr (Type == LKS_TYPE_Q3_K)
            return (int)((byte(96 + s % 8) >> s / 8 * 4 & 15) | (byte(104 + s % 4) >> s / 4 * 2 & 3) << 4) -
                   32;
        else if constexpr (Type == LKS_TYPE_Q6_K)
            return (int8_t)byte(192 + s);
        else if constexpr (Type == LKS_TYPE_IQ4_XS)
            return (int)((words[1] >> 4 * s & 15) | (words[0] >> (16 + 2 * s) & 3) << 4) - 32;
        else if constexpr (Type == LKS_TYPE_IQ2_XXS)
            return (int)(byte(9 + 8 * s) >> 4) * 2 + 1;
        else
            return (int)(six_bit_numbers(0, s / 4) >> s % 4 * 8 & 0xFF);
    }

    /* Likewise minimums 4i to 4i + 3, as bytes. */
    __device__ __forceinline__ uint32_t minimums(uint32_t i) const {
        return Type == LKS_TYPE_Q2_K ? field(words[i], 4, 4, 0) : six_bit_numbers(1, i);
    }

    __device__ __forceinline__ float d(uint32_t block) const {
        uint32_t first = block * shape_of(Type).block_bytes;
        if constexpr (Type == LKS_TYPE_MXFP4)
            return lks_mxfp4_factor(byte(first));
        else if constexpr (Type == LKS_TYPE_IQ2_XXS)
            return half(0) * 0.125f;
        else
            return half(Type == LKS_TYPE_Q2_K   ? 80
                        : Type == LKS_TYPE_Q3_K ? 108
                        : Type == LKS_TYPE_Q6_K ? 208
                                                : first);
    }

    __device__ __forceinline__ float minus_dmin(uint32_t block) const {
        if constexpr (shape_of(Type).block_cols == 32)
            return half(block * shape_of(Type).block_bytes + 2);
        else
            return -half(Type == LKS_TYPE_Q2_K ? 82 : 2);
    }

  private:
    /* Four of the scales (kind 0) or minimums (kind 1) of Q4_K and Q5_K. */
    __device__ __forceinline__ uint32_t six_bit_numbers(uint32_t kind, uint32_t i) const {
        return i == 0 ? field(words[1 + kind], 0, 6, 0)
                      : field(words[3], 4 * kind, 4, 0) | field(words[1 + kind], 6, 2, 4);
    }

    /* No magnitude is 0, so negating a byte carries nothing into the next. */
    __device__ __forceinline__ uint32_t iq2_values(uint32_t g, uint32_t i, const uint64_t *grid) const {
        uint32_t seven = word(6 + 8 * g) >> i / 2 * 7 & 127, signs = seven | (uint32_t)__popc(seven) << 7;
        uint32_t is_negative = spread_bits(signs >> i % 2 * 4, 0);
        auto magnitudes = (uint32_t)(grid[byte(2 + 8 * g + i / 2)] >> i % 2 * 32);
        return (magnitudes ^ is_negative * 0xFF) + is_negative;
    }
};

} // namespace lks::portable
