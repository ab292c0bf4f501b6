/* kernels/gpu/recurrence.cuh: Gated DeltaNet, from its outputs to the operand. */
#pragma once

#include "kernels/gpu/ops.cuh"
#include "kernels/gpu/rings.cuh"
#include "kernels/gpu/rows.cuh"

namespace lks {

struct recurrence_job : lks_recurrent_plan {
    sequence_state state;

    __device__ float *work_row(uint32_t row) const {
        return op.work + (size_t)row * sizes.row_cols;
    }

    __device__ float *outputs(uint32_t row) const {
        return work_row(row) + sizes.key_cols + sizes.mixed_cols;
    }

    __device__ const float *projected_gates(uint32_t row) const {
        return op.projected + (size_t)row * sizes.row_cols + sizes.conv_cols;
    }

    __device__ uint32_t *seat_position(const span_plan &span) const {
        return reinterpret_cast<uint32_t *>(span.seat + op.seat_offset + sizes.position_at);
    }
};

/* Fills the rows of `work` and moves the matrices on. False if it refuses the operation. */
bool run_matrices(lks_device *device, const recurrence_job &job);

/* It also notes where the seats' matrices now are, since every block before it has read the old position. */
template <class Out>
__global__ void __launch_bounds__(row_threads) gate_outputs(Out out, LKS_IN_PLACE recurrence_job job) {
    __shared__ float inverses[LKS_MAX_RECURRENT_HEADS];
    start_next_kernel();
    uint32_t row = blockIdx.x, dim = job.op.shape.value_dim, cols = job.sizes.value_cols;
    span_plan span = job.state.span_of(row);
    await_earlier_kernels();
    if (row == span.first_row && threadIdx.x == 0)
        *job.seat_position(span) = span.certain_end;
    const float *x = job.outputs(row), *gates = job.projected_gates(row);
    for (uint32_t head = threadIdx.x / 32; head < job.op.shape.n_heads; head += row_threads / 32) {
        float squares = warp_reduce(add_squares(0.0f, x + head * dim, dim), add{});
        if (threadIdx.x % 32 == 0)
            inverses[head] = inverse_rms(squares, dim, job.op.norm_eps);
    }
    sync_block();
    auto gated = [&](uint32_t col) {
        return col < cols ? Out::swiglu(gates[col], x[col] * inverses[col / dim] * job.op.norm[col % dim])
                          : 0.0f;
    };
    out.template write_row<3>(cols, [&](uint32_t col) { return float2{gated(col), gated(col + 1)}; });
}

template <class Out> void recur(lks_device *device, const lks_recurrence *recurrence) {
    recurrence_job job = {lks_plan_recurrence(recurrence), current_state(device)};
    Out out = begin_operand<Out>(device, device->plan.n_rows);
    if (!run_matrices(device, job))
        return;
    launch(device, gate_outputs<Out>, out.rows, row_threads, 0, out, job);
    keep_rows(device, job.rings, LKS_RECURRENT_RINGS);
}

} // namespace lks
