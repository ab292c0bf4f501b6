/* kernels/gpu/portable/int8.cuh: activations rounded to int8, in records that meet one stage of weights. */
#pragma once

#include "kernels/gpu/device.cuh"
#include "kernels/gpu/reduce.cuh"

namespace lks::portable {

/* Four blocks of 32. */
struct alignas(16) narrow_record {
    static constexpr uint32_t cols = 128, block_cols = 32;

    uint4 codes[cols / 16];
    float scales[4], sums[4];
};

/* One block of 256. Its sums over 32 and over 16 codes are 128 * high + low, so that they too meet the
 * weights' minimums four at a time. */
struct alignas(16) wide_record {
    static constexpr uint32_t cols = 256, block_cols = 256;

    uint4 codes[cols / 16];
    uint4 group_sums; /* eight high bytes, then eight low */
    uint4 high_half_sums, low_half_sums;
    float scale;
};

/* In either form. */
constexpr size_t int8_row_bytes(uint32_t cols) {
    static_assert(sizeof(wide_record) == 2 * sizeof(narrow_record));
    return ceil_div(cols, wide_record::cols) * sizeof(wide_record);
}

/* A lane's share of the columns of a record. */
template <class Record> struct lane_values {
    static constexpr uint32_t quads = Record::cols / 128, block_lanes = Record::block_cols / (4 * quads);

    float4 values[quads];

    __device__ __forceinline__ explicit lane_values(const float *x) {
#pragma unroll
        for (uint32_t i = 0; i < quads; i++)
            values[i] = reinterpret_cast<const float4 *>(x)[threadIdx.x % 32 * quads + i];
    }

    /* Compared as bits, so that NaN is the largest. */
    __device__ __forceinline__ float peak() const {
        auto size = [](float value) { return lks_f32_bits(value) & 0x7FFFFFFFu; };
        uint32_t largest = 0;
#pragma unroll
        for (const float4 &four : values)
            largest = max(max(largest, max(size(four.x), size(four.y))), max(size(four.z), size(four.w)));
        return lks_f32_from_bits(warp_reduce<block_lanes>(largest, larger{}));
    }

    /* The warp writes the record together. */
    __device__ __forceinline__ void round_into(Record &out) const {
        uint32_t lane = threadIdx.x % 32;
        float largest = peak(), inverse = 127.0f / largest;
        bool is_usable = largest >= lks_pow2(-120) && largest < INFINITY;
        /* Adding 1.5 * 2^23 rounds to nearest even, and leaves the whole number in the low bits. */
        auto code = [&](float value) { return lks_f32_bits(value * inverse + 12582912.0f) & 0xFF; };
        int sum = 0;
#pragma unroll
        for (uint32_t i = 0; i < quads; i++) {
            const float4 &four = values[i];
            uint32_t word = code(four.x) | code(four.y) << 8 | code(four.z) << 16 | code(four.w) << 24;
            word = is_usable ? word : 0;
            reinterpret_cast<uint32_t *>(out.codes)[lane * quads + i] = word;
            sum = dot_bytes(word, 0x01010101u, sum);
        }
        finish(out, largest / 127.0f, sum);
    }

  private:
    __device__ __forceinline__ static void finish(narrow_record &out, float scale, int own_sum) {
        int sum = warp_reduce<8>(own_sum, add{});
        if (uint32_t lane = threadIdx.x % 32; lane % 8 == 0)
            out.scales[lane / 8] = scale, out.sums[lane / 8] = (float)sum;
    }

    /* Even lanes write the high bytes of their sums, and odd lanes the low. */
    __device__ __forceinline__ static void finish(wide_record &out, float scale, int own_sum) {
        uint32_t lane = threadIdx.x % 32;
        int half_sum = own_sum + shuffle_xor(own_sum, 1), group_sum = half_sum + shuffle_xor(half_sum, 2);
        auto digit = [&](int sum) { return (int8_t)(lane % 2 ? sum & 127 : sum >> 7); };
        reinterpret_cast<int8_t *>(lane % 2 ? &out.low_half_sums : &out.high_half_sums)[lane / 2] =
            digit(half_sum);
        if (lane % 4 < 2)
            reinterpret_cast<int8_t *>(&out.group_sums)[lane % 2 * 8 + lane / 4] = digit(group_sum);
        if (lane == 0)
            out.scale = scale;
    }
};

/* Rows of records that lie end to end. */
struct record_rows {
    const uint4 *first;
    uint32_t pitch; /* in chunks of 16 bytes */
};

struct operand;

/* The first `cols` of x in the form that meets this type. They are rounded into `room`, unless it is a float
 * type or `is_done`. */
record_rows form_for(lks_device *device, lks_type type, const operand &x, uint32_t cols, void *room,
                     bool is_done);
/* Likewise for the device's operand, which is rounded once for each form. */
record_rows operand_for(lks_device *device, lks_type type, uint32_t cols);

} // namespace lks::portable
