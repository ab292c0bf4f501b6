/* kernels/cuda/expert_blocks.cuh: widens 32 weights from the file's block layout, in shared memory, to f16.
 * A quantized weight is f16(value * S - M), where S and M are its group's scale and offset, each rounded to
 * f16. The types that large models use have their own code, which works on whole words. */
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/quant/decode_banks.h"
#include "kernels/quant/iq2_grid.h"

namespace lks {

using widened_group = uint32_t[LKS_GROUP_WEIGHTS / 2];

struct block_shape {
    uint32_t weights, bytes, zero;
    bool has_table;

    /* Of a block's address, up to 16. */
    __host__ __device__ constexpr uint32_t alignment() const {
        return bytes % 16 == 0 ? 16 : bytes & -bytes;
    }
};

/* Floats count as blocks of 32. */
__host__ __device__ constexpr block_shape block_shape_of(lks_type type) {
    switch (type) {
#define LKS_SHAPE_CASE(name, id, weights, bytes, bits, scale_weights, zero, has_min, has_table)              \
    case LKS_TYPE_##name:                                                                                    \
        return {weights, bytes, zero, has_table};
        LKS_QUANT_TYPES(LKS_SHAPE_CASE)
        LKS_BANK_TYPES(LKS_SHAPE_CASE)
#undef LKS_SHAPE_CASE
    default:
        return {32, type == LKS_TYPE_F32 ? 128u : 64u, 0, false};
    }
}

/* The IQ2_XXS grid as f16. Each of the 8 lanes that load together has its own copy, in its own banks. */
struct iq2_table {
    uint4 entries[LKS_IQ2_GRID_ENTRIES][8];
};

constexpr uint32_t sign_bits = 0x80008000u;

/* May read up to 3 bytes on either side. Loads that differ only in `skip` share the work of aligning. */
template <uint32_t Alignment, int Count>
__device__ __forceinline__ void load_words(uint32_t (&out)[Count], const uint8_t *from, uint32_t skip = 0) {
    if constexpr (Alignment >= 16 && Count % 4 == 0) {
#pragma unroll
        for (int i = 0; i < Count; i += 4) {
            uint4 words = reinterpret_cast<const uint4 *>(from + 4 * skip)[i / 4];
            out[i] = words.x, out[i + 1] = words.y, out[i + 2] = words.z, out[i + 3] = words.w;
        }
    } else {
        uint32_t skew = Alignment >= 4 ? 0 : shared_address(from) % 4;
        const auto *words = reinterpret_cast<const uint32_t *>(from - skew) + skip;
#pragma unroll
        for (int i = 0; i < Count; i++)
            out[i] = Alignment >= 4 ? words[i] : __funnelshift_r(words[i], words[i + 1], 8 * skew);
    }
}

__device__ __forceinline__ __half2 load_scale(const uint8_t *from) {
    return __half2half2(*reinterpret_cast<const __half *>(from));
}

__device__ __forceinline__ __half2 times(__half2 d, int whole) {
    return __hmul2_rn(d, __half2half2(__int2half_rn(whole)));
}

/* Codes are bytes. Under the high byte 0x64, one reads as the f16 1024 + code. */
template <int Zero>
__device__ __forceinline__ void widen_codes(widened_group &out, const uint32_t (&codes)[8],
                                            const __half2 (&scales)[2], const __half2 (&offsets)[2]) {
#pragma unroll
    for (int i = 0; i < 16; i++) {
        __half2 biased = as_halves(__byte_perm(codes[i / 2], 0x64, i % 2 ? 0x4342 : 0x4140));
        out[i] = as_bits(__hfma2(__hsub2_rn(biased, __float2half2_rn(1024.0f + Zero)), scales[i / 8],
                                 __hneg2(offsets[i / 8])));
    }
}

/* Adds Width bits, found at bit `from` of 32 bytes, to the codes at bit To. */
template <uint32_t Alignment, int Width, int To>
__device__ __forceinline__ void take_bits(uint32_t (&codes)[8], const uint8_t *bytes, uint32_t from) {
    uint32_t words[8];
    load_words<Alignment>(words, bytes);
#pragma unroll
    for (int i = 0; i < 8; i++)
        codes[i] |= (words[i] >> from & ((1u << Width) - 1) * 0x01010101u) << To;
}

__device__ __forceinline__ void widen_iq2_xxs(widened_group &out, const uint8_t *block, uint32_t g,
                                              const iq2_table &table) {
    uint32_t words[2];
    load_words<2>(words, block + 2, 2 * g);
    __half2 scale =
        __hmul2_rn(load_scale(block), __hfma2(as_halves(0x64006400u + (words[1] >> 28) * 0x10001u),
                                              __float2half2_rn(0.25f), __float2half2_rn(0.125f - 256.0f)));
    uint32_t own_copy = shared_address(&table.entries[0][threadIdx.x % 8]);
#pragma unroll
    for (int entry = 0; entry < 4; entry++) {
        uint32_t address = __dp4a(words[0], (uint32_t)sizeof table.entries[0] << 8 * entry, own_copy);
        uint4 grid = *static_cast<const uint4 *>(__cvta_shared_to_generic(address));
        uint32_t magnitudes[4] = {grid.x, grid.y, grid.z, grid.w};
        /* The signs begin at bit `low`. The eighth is the parity of the others. */
        uint32_t low = 7 * (entry % 2), seven = words[1] >> 14 * (entry / 2) & 127 << low;
        uint32_t signs = seven + (__popc(seven) << (low + 7));
#pragma unroll
        for (int i = 0; i < 4; i++) /* The product puts signs 2i and 2i + 1 at bits 15 and 31. */
            out[4 * entry + i] = as_bits(__hmul2_rn(
                as_halves(magnitudes[i] ^ (signs * (0x40008000u >> (low + 2 * i)) & sign_bits)), scale));
    }
}

__device__ __forceinline__ void widen_mxfp4(widened_group &out, const uint8_t *block) {
    constexpr uint32_t low_table = 0x3E3C3800u, high_table = 0x46444240u; /* the high bytes of E2M1 as f16 */
    uint32_t words[4];
    load_words<1>(words, block + 1);
    __half2 scale = __float2half2_rn(fminf(2.0f * lks_mxfp4_factor(block[0]), 8192.0f));
#pragma unroll
    for (int i = 0; i < 8; i++) {
        uint32_t both = __byte_perm(low_table, high_table, words[i / 2] >> i % 2 * 16 & 0x7777);
        uint32_t signs = __byte_perm(words[i / 2], 0, i % 2 ? 0x3424 : 0x1404);
        out[i] = as_bits(__hmul2_rn(as_halves((both << 8 & 0xFF00FF00u) | (signs << 4 & sign_bits)), scale));
        out[8 + i] = as_bits(__hmul2_rn(as_halves((both & 0xFF00FF00u) | (signs & sign_bits)), scale));
    }
}

template <lks_type Type>
__device__ __forceinline__ void widen_floats(widened_group &out, const uint8_t *block) {
    uint32_t words[block_shape_of(Type).bytes / 4];
    load_words<16>(words, block);
#pragma unroll
    for (int i = 0; i < 16; i++) {
        if constexpr (Type == LKS_TYPE_F16)
            out[i] = words[i];
        else if constexpr (Type == LKS_TYPE_BF16)
            out[i] = saturated_halves(lks_f32_from_bits(words[i] << 16),
                                      lks_f32_from_bits(words[i] & 0xFFFF0000u));
        else
            out[i] = saturated_halves(lks_f32_from_bits(words[2 * i]), lks_f32_from_bits(words[2 * i + 1]));
    }
}

template <lks_type Type>
__device__ __forceinline__ void widen_whole_numbers(widened_group &out, const uint8_t *block, uint32_t g) {
    constexpr block_shape shape = block_shape_of(Type);
    constexpr uint32_t alignment = shape.alignment();
    uint32_t codes[8] = {};
    __half2 scales[2], offsets[2] = {};
    if constexpr (Type == LKS_TYPE_Q8_0) {
        load_words<alignment>(codes, block + 2);
#pragma unroll
        for (uint32_t &word : codes)
            word ^= 0x80808080u;
        scales[0] = scales[1] = load_scale(block);
    } else if constexpr (Type == LKS_TYPE_Q2_K) {
        take_bits<alignment, 2, 0>(codes, block + 16 + g / 4 * 32, g % 4 * 2);
        uint32_t packed = *reinterpret_cast<const uint16_t *>(block + 2 * g);
        __half2 factors = *reinterpret_cast<const __half2 *>(block + 80);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t byte = packed >> 8 * half & 0xFF;
            __half2 both =
                __hmul2_rn(factors, __hsub2_rn(as_halves(((byte | byte << 12) & 0x000F000Fu) | 0x64006400u),
                                               __float2half2_rn(1024.0f)));
            scales[half] = __low2half2(both), offsets[half] = __high2half2(both);
        }
    } else if constexpr (Type == LKS_TYPE_Q4_K || Type == LKS_TYPE_Q5_K) {
        take_bits<alignment, 4, 0>(codes, block + shape.bytes - 128 + g / 2 * 32, g % 2 * 4);
        if constexpr (Type == LKS_TYPE_Q5_K)
            take_bits<alignment, 1, 4>(codes, block + 16, g);
        lks_group group;
        lks_take_k_scales(&group, block, g);
        scales[0] = scales[1] = times(load_scale(block), group.scale[0]);
        offsets[0] = offsets[1] = times(load_scale(block + 2), group.min[0]);
    } else if constexpr (Type == LKS_TYPE_Q6_K) {
        take_bits<alignment, 4, 0>(codes, block + g / 4 * 64 + g % 2 * 32, g % 4 / 2 * 4);
        take_bits<alignment, 2, 4>(codes, block + 128 + g / 4 * 32, g % 4 * 2);
#pragma unroll
        for (int half = 0; half < 2; half++)
            scales[half] = times(load_scale(block + 208), (int8_t)block[192 + 2 * g + half]);
    } else {
        lks_group group;
        lks_decode_group(Type, block, g, &group);
#pragma unroll
        for (int i = 0; i < LKS_GROUP_WEIGHTS; i++)
            codes[i / 4] |= (uint32_t)(shape.has_table ? lks_iq4_value(group.code[i]) + 128 : group.code[i])
                            << i % 4 * 8;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            scales[half] = times(__half2half2(__ushort_as_half(group.d)), group.scale[half]);
            offsets[half] = times(__half2half2(__ushort_as_half(group.dmin)), group.min[half]);
        }
    }
    widen_codes<shape.has_table ? 128 : shape.zero>(out, codes, scales, offsets);
}

/* Group g of some blocks. Only IQ2_XXS reads the table. */
template <lks_type Type>
__device__ __forceinline__ void widen_group(widened_group &out, const uint8_t *blocks, uint32_t g,
                                            const iq2_table &table) {
    constexpr block_shape shape = block_shape_of(Type);
    constexpr uint32_t groups = shape.weights / LKS_GROUP_WEIGHTS;
    const uint8_t *block = blocks + g / groups * shape.bytes;
    if constexpr (Type == LKS_TYPE_IQ2_XXS)
        widen_iq2_xxs(out, block, g % groups, table);
    else if constexpr (Type == LKS_TYPE_MXFP4)
        widen_mxfp4(out, block);
    else if constexpr (Type == LKS_TYPE_F32 || Type == LKS_TYPE_F16 || Type == LKS_TYPE_BF16)
        widen_floats<Type>(out, block);
    else
        widen_whole_numbers<Type>(out, block, g % groups);
}

} // namespace lks
