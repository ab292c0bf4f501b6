/* kernels/gpu/portable/product.cuh: the sums of a matrix product, as docs/arithmetic.md orders them. A warp
 * takes a segment of a strip. All its lanes read the same activations, from shared memory. */
#pragma once

#include <type_traits>

#include "kernels/gpu/portable/int8.cuh"
#include "kernels/gpu/portable/unpack.cuh"

namespace lks::portable {

template <uint32_t Cols> struct float_record {
    static constexpr uint32_t cols = Cols;

    float4 values[Cols / 4];
};

/* Each of these holds a lane's weights for one stage, and goes on with its segment's sum. An expert's row may
 * end within a stage, so blocks from n_blocks on become zeros. */

template <lks_type Type> struct float_stage {
    using record = float_record<shape_of(Type).cols()>;

    float weights[record::cols];

    __device__ __forceinline__ float_stage(const packed_stage<Type> &from, uint32_t n_blocks,
                                           const uint64_t *) {
#pragma unroll
        for (uint32_t col = 0; col < record::cols; col++)
            weights[col] = col < 32 || n_blocks > 1 ? from.weight(col) : 0.0f;
    }

    __device__ __forceinline__ float add_to(float sum, const record &x) const {
#pragma unroll
        for (uint32_t i = 0; i < record::cols; i += 4)
            sum = add_products(sum, {weights[i], weights[i + 1], weights[i + 2], weights[i + 3]},
                               x.values[i / 4]);
        return sum;
    }
};

template <lks_type Type> struct stage_values {
    uint32_t words[shape_of(Type).cols() / 4];

    __device__ __forceinline__ stage_values(const packed_stage<Type> &from, const uint64_t *iq2_grid) {
#pragma unroll
        for (uint32_t i = 0; i < shape_of(Type).cols() / 4; i++)
            words[i] = from.values(i / 8, i % 8, iq2_grid);
    }

    /* Over the weights that share scale s. */
    __device__ __forceinline__ int dot(uint32_t s, const uint4 *codes) const {
        constexpr uint32_t chunks = shape_of(Type).scale_cols / 16;
        int sum = 0;
#pragma unroll
        for (uint32_t i = 0; i < chunks; i++) {
            uint4 x = codes[s * chunks + i];
            uint32_t at = 4 * (s * chunks + i);
            sum = dot_bytes(words[at + 1], x.y, dot_bytes(words[at], x.x, sum));
            sum = dot_bytes(words[at + 3], x.w, dot_bytes(words[at + 2], x.z, sum));
        }
        return sum;
    }
};

template <lks_type Type> struct narrow_stage {
    using record = narrow_record;

    stage_values<Type> values;
    float d[4], minus_dmin[4];

    __device__ __forceinline__ narrow_stage(const packed_stage<Type> &from, uint32_t n_blocks,
                                            const uint64_t *)
        : values(from, nullptr) {
#pragma unroll
        for (uint32_t block = 0; block < 4; block++) {
            d[block] = block < n_blocks ? from.d(block) : 0.0f;
            minus_dmin[block] = shape_of(Type).has_min && block < n_blocks ? from.minus_dmin(block) : 0.0f;
        }
    }

    __device__ __forceinline__ float add_to(float sum, const record &x) const {
#pragma unroll
        for (uint32_t block = 0; block < 4; block++) {
            int whole = values.dot(block, x.codes) >> packed_stage<Type>::lift;
            sum = fmaf((float)whole, d[block] * x.scales[block], sum);
            if (shape_of(Type).has_min)
                sum = fmaf(x.sums[block], minus_dmin[block] * x.scales[block], sum);
        }
        return sum;
    }
};

template <lks_type Type> struct wide_stage {
    using record = wide_record;
    static constexpr uint32_t n_scales = record::cols / shape_of(Type).scale_cols;

    stage_values<Type> values;
    int scales[n_scales];
    uint32_t minimums[n_scales / 4];
    float d, minus_dmin = 0.0f;

    __device__ __forceinline__ wide_stage(const packed_stage<Type> &from, uint32_t, const uint64_t *iq2_grid)
        : values(from, iq2_grid), d(from.d(0)) {
#pragma unroll
        for (uint32_t s = 0; s < n_scales; s++)
            scales[s] = from.scale(s);
        if constexpr (shape_of(Type).has_min) {
#pragma unroll
            for (uint32_t i = 0; i < n_scales / 4; i++)
                minimums[i] = from.minimums(i);
            minus_dmin = from.minus_dmin(0);
        }
    }

    __device__ __forceinline__ int weigh_minimums(const record &x) const {
        auto two = [&](uint32_t i, uint32_t a, uint32_t b, int sum) {
            return dot_bytes(minimums[i + 1], b, dot_bytes(minimums[i], a, sum));
        };
        if constexpr (n_scales == 8) {
            uint4 sums = x.group_sums;
            return two(0, sums.z, sums.w, 128 * two(0, sums.x, sums.y, 0));
        } else {
            uint4 high = x.high_half_sums, low = x.low_half_sums;
            return two(2, low.z, low.w,
                       two(0, low.x, low.y, 128 * two(2, high.z, high.w, two(0, high.x, high.y, 0))));
        }
    }

    __device__ __forceinline__ float add_to(float sum, const record &x) const {
        int whole = 0;
#pragma unroll
        for (uint32_t s = 0; s < n_scales; s++)
            whole += small_product(scales[s], values.dot(s, x.codes));
        sum = fmaf((float)(whole >> packed_stage<Type>::lift), d * x.scale, sum);
        if constexpr (shape_of(Type).has_min)
            sum = fmaf((float)weigh_minimums(x), minus_dmin * x.scale, sum);
        return sum;
    }
};

template <lks_type Type>
using stage_of = std::conditional_t<
    shape_of(Type).is_float(), float_stage<Type>,
    std::conditional_t<shape_of(Type).block_cols == 32, narrow_stage<Type>, wide_stage<Type>>>;

constexpr uint32_t batch_rows = 4; /* of x, in a warp's shared memory at once */
constexpr uint32_t batch_chunks = batch_rows * sizeof(wide_record) / sizeof(uint4);

/* Carries the records of a batch to shared memory, eight lanes to a row. */
template <class Record> struct record_batch {
    static constexpr uint32_t chunks = sizeof(Record) / sizeof(uint4), row_lanes = 32 / batch_rows,
                              turns = ceil_div(chunks, row_lanes);

    uint4 carried[turns];

    __device__ __forceinline__ void fetch(const uint4 *own_row, uint32_t stage) {
#pragma unroll
        for (uint32_t i = 0; i < turns; i++)
            carried[i] = own_row[stage * chunks + min(i * row_lanes + threadIdx.x % row_lanes, chunks - 1)];
    }

    __device__ __forceinline__ void deliver(uint4 *room) const {
        sync_warp();
#pragma unroll
        for (uint32_t i = 0; i < turns; i++)
            if (uint32_t chunk = i * row_lanes + threadIdx.x % row_lanes; chunk < chunks)
                room[threadIdx.x % 32 / row_lanes * chunks + chunk] = carried[i];
        sync_warp();
    }
};

/* Sums one segment for n_rows of x, into sums[row][lane]. weights(stage) gives a Stage, which is unpacked
 * once for all the rows, and x(row) that row's first record. */
template <class Stage, class Weights, class Inputs>
__device__ __forceinline__ void sum_segment(float (*sums)[strip_rows], uint4 *room, stage_range stages,
                                            uint32_t n_rows, Weights weights, Inputs x) {
    using batch = record_batch<typename Stage::record>;
    uint32_t lane = threadIdx.x % 32;
    const auto *records = reinterpret_cast<const typename Stage::record *>(room);
#pragma unroll 1
    for (uint32_t row = 0; row < n_rows; row++)
        sums[row][lane] = 0.0f;
#pragma unroll 1
    for (uint32_t stage = stages.first; stage < stages.first + stages.count; stage++) {
        batch next;
        auto fetch = [&](uint32_t first) {
            next.fetch(x(min(first + lane / batch::row_lanes, n_rows - 1)), stage);
        };
        fetch(0);
        Stage own = weights(stage);
#pragma unroll 1
        for (uint32_t first = 0; first < n_rows; first += batch_rows) {
            next.deliver(room);
            if (first + batch_rows < n_rows)
                fetch(first + batch_rows);
#pragma unroll 1
            for (uint32_t row = first; row < min(first + batch_rows, n_rows); row++)
                sums[row][lane] = own.add_to(sums[row][lane], records[row - first]);
        }
    }
}

template <uint32_t Rows>
__device__ __forceinline__ float add_segments(const float (*sums)[Rows][strip_rows], uint32_t n_segments,
                                              uint32_t row) {
    float total = 0.0f;
    for (uint32_t segment = 0; segment < n_segments; segment++)
        total += sums[segment][row][threadIdx.x % 32];
    return total;
}

} // namespace lks::portable
