/* kernels/gpu/rows.cuh: the operations that make the operand from whole rows. A block of row_threads takes a
 * row, and thread t columns 2t and 2t + 1 of every sweep. */
#pragma once

#include "kernels/gpu/device.cuh"
#include "kernels/gpu/reduce.cuh"

namespace lks {

constexpr uint32_t sweep_cols = 2 * row_threads;

__device__ __forceinline__ float2 load_pair(const float *row, uint32_t col, uint32_t dim) {
    return {col < dim ? row[col] : 0.0f, col + 1 < dim ? row[col + 1] : 0.0f};
}

/* An RMS norm. The row passes through shared memory, where one warp follows the 32 chains of its squares. */
class row_norm {
  public:
    static constexpr uint32_t sweeps = 2, held_cols = sweeps * sweep_cols;

    struct space {
        float2 values[held_cols / 2], weights[held_cols / 2];
        float inverse;
    };

    /* It reads only the weights, and so may come before await_earlier_kernels. */
    __device__ __forceinline__ row_norm(space &held, const float *weight, uint32_t dim)
        : held(held), weight(weight), dim(dim) {
        hold(held.weights, 0, [&](uint32_t col) { return load_pair(weight, col, dim); });
        for (uint32_t col = held_cols + 8 * threadIdx.x; col < dim; col += 8 * row_threads)
            prefetch(weight + col);
    }

    /* value(col) is zero past the row's end. Only a row that is too wide to be held is computed twice. */
    template <class Out, class Value> __device__ __forceinline__ void write(Out out, float eps, Value value) {
        float squares = 0.0f;
        for (uint32_t first = 0; first < dim; first += held_cols) {
            hold(held.values, first, value);
            sync_block();
            if (threadIdx.x < 32) {
                squares = add_held_squares(squares, min(held_cols, dim - first));
                float inverse = inverse_rms(warp_reduce(squares, add{}), dim, eps);
                if (threadIdx.x == 0)
                    held.inverse = inverse;
            }
            sync_block();
        }
        float inverse = held.inverse;
        uint32_t first_held = (dim - 1) / held_cols * held_cols;
        out.template write_row<sweeps>(dim, [&](uint32_t col) {
            float2 x = col - first_held < held_cols ? held.values[col % held_cols / 2] : value(col);
            float2 by = col < held_cols ? held.weights[col / 2] : load_pair(weight, col, dim);
            return float2{col < dim ? x.x * inverse * by.x : 0.0f,
                          col + 1 < dim ? x.y * inverse * by.y : 0.0f};
        });
    }

  private:
    /* The chain bounds this kernel's time, so its next links are loaded meanwhile. Zeros follow the row. */
    __device__ __forceinline__ float add_held_squares(float squares, uint32_t count) const {
        constexpr uint32_t links = 8, turn_cols = 32 * links;
        const float *own = reinterpret_cast<const float *>(held.values) + threadIdx.x;
        float next[links];
#pragma unroll
        for (uint32_t i = 0; i < links; i++)
            next[i] = own[32 * i];
#pragma unroll 2
        for (uint32_t first = 0; first < count; first += turn_cols) {
#pragma unroll
            for (uint32_t i = 0; i < links; i++) {
                squares = fmaf(next[i], next[i], squares);
                next[i] = own[(first + turn_cols) % held_cols + 32 * i];
            }
        }
        return squares;
    }

    template <class Value>
    __device__ __forceinline__ static void hold(float2 *to, uint32_t first, Value value) {
        float2 pairs[sweeps];
#pragma unroll
        for (uint32_t i = 0; i < sweeps; i++)
            pairs[i] = value(first + i * sweep_cols + 2 * threadIdx.x);
#pragma unroll
        for (uint32_t i = 0; i < sweeps; i++)
            to[i * row_threads + threadIdx.x] = pairs[i];
    }

    space &held;
    const float *weight;
    uint32_t dim;
};

template <class Out>
__global__ void LKS_BOUNDS(row_threads, row_blocks)
    norm_rows(Out out, lks_columns x, const float *weight, uint32_t dim, float eps, const uint32_t *rows) {
    __shared__ row_norm::space held;
    start_next_kernel();
    const float *row = row_of(x, rows ? rows[blockIdx.x] : blockIdx.x);
    row_norm norm(held, weight, dim);
    await_earlier_kernels();
    norm.write(out, eps, [&](uint32_t col) { return load_pair(row, col, dim); });
}

/* Ten sweeps hold a drafter's five features of 4,096. */
template <class Out>
__global__ void __launch_bounds__(row_threads) raw_rows(Out out, const float *x, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    const float *row = x + (size_t)blockIdx.x * dim;
    out.template write_row<10>(dim, [&](uint32_t col) { return load_pair(row, col, dim); });
}

template <int Kept, class Out>
__global__ void __launch_bounds__(row_threads)
    swiglu_rows(Out out, lks_columns gate_up, uint32_t dim, float limit, const uint32_t *rows) {
    start_next_kernel();
    await_earlier_kernels();
    const float *gates = row_of(gate_up, rows ? rows[blockIdx.x] : blockIdx.x);
    auto gated = [&](float gate, float up) {
        return Out::swiglu(lks_clamp_gate(gate, limit), lks_clamp_up(up, limit));
    };
    out.template write_row<Kept>(dim, [&](uint32_t col) {
        float2 gate = load_pair(gates, col, dim), up = load_pair(gates + dim, col, dim);
        return float2{gated(gate.x, up.x), gated(gate.y, up.y)};
    });
}

template <class Out>
__global__ void __launch_bounds__(row_threads)
    weighted_swiglu_rows(Out out, lks_columns gate_up, uint32_t dim) {
    start_next_kernel();
    await_earlier_kernels();
    const float *gates = row_of(gate_up, blockIdx.x);
    float weight = lks_sigmoid(gates[2 * dim]);
    out.template write_row<1>(dim, [&](uint32_t col) {
        float2 gate = load_pair(gates, col, dim), up = load_pair(gates + dim, col, dim);
        return float2{Out::swiglu(gate.x, up.x) * weight, Out::swiglu(gate.y, up.y) * weight};
    });
}

/* Row i comes from row rows[i], or from row i without them. */
template <class Out>
void launch_swiglu(lks_device *device, Out out, uint32_t n_rows, lks_columns gate_up, uint32_t dim,
                   float limit, const uint32_t *rows = nullptr) {
    launch(device, dim <= 2 * sweep_cols ? swiglu_rows<2, Out> : swiglu_rows<7, Out>,
           dim3(n_rows, Out::blocks_per_row(dim)), row_threads, 0, out, gate_up, dim, limit, rows);
}

/* `rows` is as in launch_swiglu. An arithmetic may specialise this and swiglu_columns. */
template <class Out>
void launch_norm(lks_device *device, Out out, lks_columns x, const float *weight, uint32_t dim, float eps,
                 const uint32_t *rows) {
    launch(device, norm_rows<Out>, out.rows, row_threads, 0, out, x, weight, dim, eps, rows);
}

template <class Out>
void rms_norm(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
              lks_row_set rows) {
    bool all = rows == LKS_ALL_ROWS;
    Out out = begin_operand<Out>(device, all ? device->plan.n_rows : device->plan.n_outputs);
    launch_norm(device, out, {x, dim}, weight, dim, eps, all ? nullptr : device->plan.output_rows);
}

template <class Out>
void rms_norm_columns(lks_device *device, lks_columns x, const float *weight, uint32_t dim, float eps) {
    launch_norm(device, begin_operand<Out>(device, device->plan.n_rows), x, weight, dim, eps, nullptr);
}

template <class Out> void swiglu_columns(lks_device *device, lks_columns gate_up, uint32_t dim, float limit) {
    Out out = begin_operand<Out>(device, device->plan.n_rows);
    launch_swiglu(device, out, out.rows, gate_up, dim, limit);
}

template <class Out> void swiglu(lks_device *device, const float *gate_up, uint32_t dim) {
    swiglu_columns<Out>(device, {gate_up, 2 * dim}, dim, 0.0f);
}

template <class Out> void weighted_swiglu(lks_device *device, lks_columns gate_up, uint32_t dim) {
    Out out = begin_operand<Out>(device, device->plan.n_rows);
    launch(device, weighted_swiglu_rows<Out>, dim3(out.rows, Out::blocks_per_row(dim)), row_threads, 0, out,
           gate_up, dim);
}

template <class Out> void take_rows(lks_device *device, const float *x, uint32_t dim) {
    Out out = begin_operand<Out>(device, device->plan.n_rows);
    launch(device, raw_rows<Out>, dim3(out.rows, Out::blocks_per_row(dim)), row_threads, 0, out, x, dim);
}

} // namespace lks
