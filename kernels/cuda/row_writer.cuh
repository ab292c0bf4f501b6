/* kernels/cuda/row_writer.cuh: writes a row of f16 under its own power of two. One block takes a row,
 * whatever the row count; thread t takes columns 2t and 2t + 1, then every 2,048th after them. */
#pragma once

#include "kernels/cuda/operand.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {

constexpr uint32_t sweep_cols = 2 * row_threads;

__device__ inline float2 load_pair(const float *row, uint32_t col, uint32_t dim) {
    return {col < dim ? row[col] : 0.0f, col + 1 < dim ? row[col + 1] : 0.0f};
}

__device__ inline float largest_of(float largest, float2 pair) {
    return fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
}

/* Writes value(col) * gain() as this block's row. The first Kept sweeps stay in registers; later ones are
 * computed twice, and gain is called between the two times. */
template <int Kept, class Out, class Value, class Gain>
__device__ __forceinline__ void write_row(Out out, uint32_t dim, Value value, Gain gain) {
    uint32_t first = 2 * threadIdx.x, end = round_up(dim, tile_cols);
    float2 kept[Kept];
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < Kept; i++)
        kept[i] = value(first + i * sweep_cols);
#pragma unroll
    for (int i = 0; i < Kept; i++)
        largest = largest_of(largest, kept[i]);
    for (uint32_t col = first + Kept * sweep_cols; col < end; col += sweep_cols)
        largest = largest_of(largest, value(col));
    float factor = gain();
    int headroom = f16_headroom(block_reduce(largest, larger{}) * factor);
    float lift = lks_pow2(headroom);
    auto store = [&](uint32_t col, float2 pair) {
        out.store(blockIdx.x, col, pair.x * factor * lift, pair.y * factor * lift);
    };
#pragma unroll
    for (int i = 0; i < Kept; i++)
        if (first + i * sweep_cols < end)
            store(first + i * sweep_cols, kept[i]);
    for (uint32_t col = first + Kept * sweep_cols; col < end; col += sweep_cols)
        store(col, value(col));
    if (threadIdx.x == 0)
        out.scales[blockIdx.x] = lks_pow2(-headroom);
}

/* The row is rms_norm(value) * weight. */
template <int Kept, class Value>
__device__ __forceinline__ void write_normed_row(operand out, const float *weight, uint32_t dim, float eps,
                                                 Value value) {
    float squares = 0.0f;
    write_row<Kept>(
        out, dim,
        [&](uint32_t col) {
            float2 pair = value(col), by = load_pair(weight, col, dim);
            squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
            return float2{pair.x * by.x, pair.y * by.y};
        },
        [&] { return rsqrtf(block_reduce(squares, add{}) / (float)dim + eps); });
}

__device__ __forceinline__ void prefetch_row(const float *weight, uint32_t dim) {
    for (uint32_t col = 8 * threadIdx.x; col < dim; col += 8 * row_threads)
        prefetch(weight + col);
}

__device__ inline float gated(float gate, float up, float limit) {
    gate = lks_clamp_gate(gate, limit);
    return __fdividef(gate, 1.0f + __expf(fminf(-gate, 80.0f))) * lks_clamp_up(up, limit);
}

template <int Kept, class Out>
__global__ void __launch_bounds__(row_threads)
    swiglu_rows(Out out, lks_columns gate_up, uint32_t dim, float limit, const uint32_t *rows) {
    start_next_kernel();
    await_earlier_kernels();
    const float *gates = gate_up.first + (size_t)(rows ? rows[blockIdx.x] : blockIdx.x) * gate_up.stride;
    write_row<Kept>(
        out, dim,
        [&](uint32_t col) {
            float2 gate = load_pair(gates, col, dim), up = load_pair(gates + dim, col, dim);
            return float2{gated(gate.x, up.x, limit), gated(gate.y, up.y, limit)};
        },
        [] { return 1.0f; });
}

/* Row i comes from row rows[i], or from row i without them. */
template <class Out>
void launch_swiglu(lks_device *device, Out out, uint32_t n_rows, lks_columns gate_up, uint32_t dim,
                   float limit, const uint32_t *rows = nullptr) {
    launch(device, dim <= 2 * sweep_cols ? swiglu_rows<2, Out> : swiglu_rows<7, Out>, n_rows, row_threads, 0,
           out, gate_up, dim, limit, rows);
}

} // namespace lks
