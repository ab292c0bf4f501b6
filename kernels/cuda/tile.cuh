/* kernels/cuda/tile.cuh: the layout of weights on the GPU, and their widening to mma fragments.
 *
 * A tile is 16 rows by 128 columns: 8 fragments of 4 registers for each lane. Lane 4g + t holds, in register
 * r, columns 8 * (r / 2) + 2t and the next of row g + 8 * (r % 2). A matrix is [32 rows][128 columns][2]
 * tiles, padded with zeros to multiples of 128 both ways.
 *
 * Codes are masked straight into an f16, where they read as the subnormal code * 2^-24, so that one fma with
 * the group's scale and offset widens two weights. A power of two for each row keeps the scales in range. */
#pragma once

#include "kernels/cuda/primitives.cuh"
#include "kernels/gpu/device.cuh"
#include "kernels/quant/decode.h"

namespace lks {

constexpr uint32_t tile_rows = 16, tile_cols = 128, tile_fragments = 8, matrix_row_unit = 128;
/* Whole-number minimums are read as min * 2^-10, which keeps the stored dmin away from subnormals. */
constexpr int min_shift = 10;

/* The sections of a tile, in order: low bits, high bits, d, dmin, scales, minimums. */
struct tile_layout {
    int low_bits = 16, high_bits = 0;
    int scale_weights = 0, zero = 0;
    bool two_level = false, has_min = false, has_table = false;

    __host__ __device__ constexpr bool is_float() const {
        return low_bits == 16;
    }
    /* Q2_K's scales and minimums share a byte. */
    __host__ __device__ constexpr bool shares_scale_byte() const {
        return low_bits + high_bits == 2;
    }
    /* Rows 8 to 15 keep their codes four bits up, which saves a shift. */
    __host__ __device__ constexpr int odd_row_shift() const {
        return low_bits >= 8 || has_table ? 0 : 4;
    }
    /* For rows g and g + 8 together. */
    __host__ __device__ constexpr int d_bytes() const {
        return is_float() ? 0 : two_level ? 4 : 16;
    }
    __host__ __device__ constexpr int scale_bytes() const {
        return two_level ? 2 * 128 / scale_weights : 0;
    }

    __host__ __device__ constexpr int high_at() const {
        return 256 * low_bits;
    }
    __host__ __device__ constexpr int d_at() const {
        return high_at() + 256 * high_bits;
    }
    __host__ __device__ constexpr int dmin_at() const {
        return d_at() + 8 * d_bytes();
    }
    __host__ __device__ constexpr int scales_at() const {
        return dmin_at() + (has_min ? 8 * d_bytes() : 0);
    }
    __host__ __device__ constexpr int mins_at() const {
        return scales_at() + 8 * scale_bytes();
    }
    __host__ __device__ constexpr int bytes() const {
        return mins_at() + (has_min && !shares_scale_byte() ? 8 * scale_bytes() : 0);
    }
};

__host__ __device__ constexpr tile_layout layout_of(lks_type type) {
    switch (type) {
#define LKS_LAYOUT_CASE(name, id, weights, bytes, bits, scale_weights, zero, has_min, has_table)             \
    case LKS_TYPE_##name: {                                                                                  \
        int low = (bits) == 8 ? 8 : (bits) >= 4 ? 4 : 2;                                                     \
        return {low,     (bits)-low, scale_weights, (has_table) ? 128 : (zero), (weights) == 256,            \
                has_min, has_table};                                                                         \
    }
        LKS_QUANT_TYPES(LKS_LAYOUT_CASE)
#undef LKS_LAYOUT_CASE
    default:
        return {};
    }
}

/* Where register r lies among a lane's words of a plane of 1, 2, 4 or 8 bits. The second column of the
 * register is 16 bits higher. */
__host__ __device__ constexpr int plane_word(int bits, int r) {
    return r * bits / 16;
}

__host__ __device__ constexpr int plane_position(int bits, int r) {
    if (bits == 8)
        return r % 2 * 8;
    int pair = r / 2 % (8 / bits), per_nibble = 4 / bits;
    return pair % per_nibble * bits + pair / per_nibble * 8 + r % 2 * 4;
}

/* Lanes interleave in runs of up to 16 bytes, so that a warp's loads are contiguous. */
__host__ __device__ constexpr int plane_offset(int bits, int word, int lane) {
    int run = bits == 1 ? 2 : 4;
    return 4 * ((word / run * 32 + lane) * run + word % run);
}

__host__ __device__ constexpr size_t tile_index(uint32_t row, uint32_t k_tile, uint32_t k_tiles) {
    return ((size_t)(row / 32) * k_tiles + k_tile) * 2 + row / tile_rows % 2;
}

/* One lane's share of a tile, held in registers. */
template <lks_type Type> struct tile {
    static constexpr int bytes = layout_of(Type).bytes();

    __device__ __forceinline__ tile(const uint8_t *source, uint32_t lane) {
        constexpr tile_layout layout = layout_of(Type);
        uint32_t g = lane / 4;
        load_plane<layout.low_bits>(low, source, lane);
        load_plane<layout.high_bits>(high, source + layout.high_at(), lane);
        load<layout.d_bytes()>(d, source + layout.d_at() + g * layout.d_bytes());
        load<layout.scale_bytes()>(scales, source + layout.scales_at() + g * layout.scale_bytes());
        if constexpr (layout.has_min)
            load<layout.d_bytes()>(dmin, source + layout.dmin_at() + g * layout.d_bytes());
        if constexpr (layout.has_min && !layout.shares_scale_byte())
            load<layout.scale_bytes()>(mins, source + layout.mins_at() + g * layout.scale_bytes());
    }

    /* f must be a constant after unrolling. The compiler shares the scales between fragments. */
    __device__ __forceinline__ void widen(int f, uint32_t (&a)[4]) const {
        if constexpr (layout_of(Type).is_float()) {
#pragma unroll
            for (int j = 0; j < 4; j++)
                a[j] = low[4 * f + j];
        } else {
            int group = f * 16 / layout_of(Type).scale_weights;
            __half2 scale = group_scale(group), offset = __hneg2(group_offset(group, scale));
#pragma unroll
            for (int j = 0; j < 4; j++)
                a[j] = as_bits(__hfma2(as_halves(codes(4 * f + j)),
                                       j % 2 ? __high2half2(scale) : __low2half2(scale),
                                       j % 2 ? __high2half2(offset) : __low2half2(offset)));
        }
    }

  private:
    uint32_t low[2 * layout_of(Type).low_bits], high[4], d[4], dmin[4], scales[4], mins[4];

    template <int Bytes> static __device__ __forceinline__ void load(uint32_t *out, const uint8_t *source) {
        if constexpr (Bytes == 16) {
            uint4 words = *reinterpret_cast<const uint4 *>(source);
            out[0] = words.x, out[1] = words.y, out[2] = words.z, out[3] = words.w;
        } else if constexpr (Bytes == 8) {
            uint2 words = *reinterpret_cast<const uint2 *>(source);
            out[0] = words.x, out[1] = words.y;
        } else if constexpr (Bytes == 4) {
            out[0] = *reinterpret_cast<const uint32_t *>(source);
        }
    }

    template <int Bits>
    static __device__ __forceinline__ void load_plane(uint32_t *out, const uint8_t *source, uint32_t lane) {
#pragma unroll
        for (int word = 0; word < 2 * Bits; word += 4)
            load<Bits == 1 ? 8 : 16>(out + word, source + plane_offset(Bits, word, (int)lane));
    }

    /* Register r's bits of a plane, moved to bit `to` of each half. */
    template <int Bits>
    static __device__ __forceinline__ uint32_t field(const uint32_t *plane, int r, int to) {
        uint32_t word = plane[plane_word(Bits, r)];
        int from = plane_position(Bits, r);
        return (from >= to ? word >> (from - to) : word << (to - from)) & ((1u << Bits) - 1) * 0x10001u << to;
    }

    /* The IQ4 values, plus 128, of the four nibbles in the low half of `nibbles`. */
    static __device__ __forceinline__ uint32_t look_up(uint32_t nibbles) {
        constexpr uint64_t first = LKS_IQ4_TABLE_LOW ^ 0x8080808080808080ull;
        constexpr uint64_t second = LKS_IQ4_TABLE_HIGH ^ 0x8080808080808080ull;
        return __byte_perm(__byte_perm((uint32_t)first, first >> 32, nibbles & 0x7777),
                           __byte_perm((uint32_t)second, second >> 32, nibbles & 0x7777),
                           0x3210 | (nibbles & 0x8888) >> 1);
    }

    __device__ __forceinline__ uint32_t codes(int r) const {
        constexpr tile_layout layout = layout_of(Type);
        int to = r % 2 * layout.odd_row_shift();
        if constexpr (layout.has_table)
            return __byte_perm(look_up(low[r / 4]), look_up(low[r / 4] >> 16), 0x400 + r % 4 * 0x101) &
                   0xFF00FF;
        else if constexpr (layout.low_bits == 8)
            return __byte_perm(low[r / 2], 0, r % 2 ? 0x4341 : 0x4240);
        else if constexpr (layout.high_bits == 0)
            return field<layout.low_bits>(low, r, to);
        else
            return field<layout.low_bits>(low, r, to) |
                   field<layout.high_bits>(high, r, to + layout.low_bits);
    }

    /* A group's two bytes as the mantissas of two f16, under the high byte `exponent`. */
    static __device__ __forceinline__ __half2 spread(uint32_t word, int group, uint32_t exponent) {
        return as_halves(__byte_perm(word, exponent, group % 2 ? 0x4342 : 0x4140));
    }

    /* For rows g and g + 8, as are the offsets. Signed scales are stored plus 128. */
    __device__ __forceinline__ __half2 group_scale(int group) const {
        constexpr tile_layout layout = layout_of(Type);
        if constexpr (layout.two_level) {
            uint32_t word = scales[group / 2] & (layout.shares_scale_byte() ? 0x0F0F0F0Fu : ~0u);
            __half2 base = __float2half2_rn(layout.has_min ? 1024.0f : 1024.0f + 128.0f);
            return __hmul2_rn(__hsub2_rn(spread(word, group, 0x64), base), as_halves(d[0]));
        } else {
            return as_halves(d[group]);
        }
    }

    __device__ __forceinline__ __half2 group_offset(int group, __half2 scale) const {
        constexpr tile_layout layout = layout_of(Type);
        if constexpr (!layout.has_min) {
            return __hmul2_rn(scale, as_halves(layout.zero | layout.zero << (16 + layout.odd_row_shift())));
        } else if constexpr (layout.two_level) {
            uint32_t word =
                layout.shares_scale_byte() ? scales[group / 2] >> 4 & 0x0F0F0F0Fu : mins[group / 2];
            /* (1 + min * 2^-10) * dmin - dmin */
            return __hfma2(spread(word, group, 0x3C), as_halves(dmin[0]), __hneg2(as_halves(dmin[0])));
        } else {
            return as_halves(dmin[group]);
        }
    }
};

template <class T> struct tile_tag { using type = T; };

/* Calls body(tile_tag<tile<type>>). All the float types are stored alike. */
#pragma nv_exec_check_disable
template <class Body> __host__ __device__ __forceinline__ void with_tile_type(lks_type type, Body body) {
    switch (type) {
#define LKS_TILE_CASE(name, ...)                                                                             \
    case LKS_TYPE_##name:                                                                                    \
        body(tile_tag<tile<LKS_TYPE_##name>>{});                                                             \
        break;
        LKS_QUANT_TYPES(LKS_TILE_CASE)
#undef LKS_TILE_CASE
    default:
        body(tile_tag<tile<LKS_TYPE_F16>>{});
    }
}

} // namespace lks
