/* kernels/gpu/latent_attention.cuh: a row's own list of vectors, which all its heads share, and the folding
 * of its parts into a state that starts with the sink. A block walks a row's parts, or in a small step takes
 * some of them and leaves the folding to fold_parts. */
#pragma once

#include "kernels/gpu/latent.cuh"

namespace lks {

constexpr uint32_t spread_max_rows = 16;

template <class Out> struct latent_job {
    sequence_state state;
    lks_latent_form form;
    lks_latent_attention op;
    Out out;
    partial_states partials; /* [row][most_spread][head] */
    uint32_t most_spread;    /* a row with more parts is walked */

    __device__ bool spreads(uint32_t n_parts) const {
        return n_parts > 0 && n_parts <= most_spread;
    }

    __device__ size_t partial(uint32_t row, uint32_t part, uint32_t head) const {
        return ((size_t)row * most_spread + part) * op.n_heads + head;
    }

    __device__ float2 sink_state(uint32_t head) const {
        float score = clamp_score(op.sinks[min(head, op.n_heads - 1)] * LKS_LOG2E);
        return {ceilf(score), lks_exp2(score - ceilf(score))};
    }

    __device__ void store(uint32_t row, uint32_t head, uint32_t col, float2 sums, float mass,
                          float2 turn) const {
        out.store_bounded(row, head * op.dim + col, turned(Out::average(sums, mass), {turn.x, -turn.y}));
    }
};

struct key_list {
    span_plan span;
    uint32_t position, first_position, n_window, n_compressed;
    uint8_t *const *table;
    const uint32_t *chosen;

    __device__ static key_list of(const sequence_state &state, const lks_latent_attention &op, uint32_t row) {
        span_plan span = state.span_of(row);
        uint32_t position = state.plan.rows[row].position;
        uint32_t from = state.plan.is_block ? span.position : position + 1,
                 end = state.plan.is_block ? span.position + span.n_rows : from;
        uint32_t first = max(from - min(from, op.window.reach), op.first_position);
        uint32_t n_compressed = op.ratio ? (position + 1) / op.ratio : 0;
        bool chooses = op.chosen && n_compressed > op.n_chosen;
        return {span,
                position,
                first,
                end - min(end, first),
                chooses ? op.n_chosen : n_compressed,
                state.page_table(span),
                chooses ? op.chosen + (size_t)row * op.n_chosen : nullptr};
    }

    template <class Job> __device__ const float *window_entry(const Job &job, uint32_t index) const {
        return job.state.ring_row(job.op.window, span, first_position + index);
    }

    template <class Job> __device__ const float *compressed_entry(const Job &job, uint32_t index) const {
        uint32_t j = chosen ? chosen[index] : index;
        return compressed_row(table[lks_compressed_page(j, job.op.ratio)], job.op.page_offset, job.op.ratio,
                              lks_latent_width(job.form.rounds, job.op.dim), j);
    }
};

/* A block takes a head of a row, and a thread two columns. Parts::count(list) is the arithmetic's cut. */
template <class Parts, class Out>
__global__ void __launch_bounds__(LKS_MAX_LATENT_DIM / 2) fold_parts(LKS_IN_PLACE latent_job<Out> job) {
    start_next_kernel();
    uint32_t row = blockIdx.x, head = blockIdx.y, col = 2 * threadIdx.x;
    key_list list = key_list::of(job.state, job.op, row);
    uint32_t n_parts = Parts::count(list);
    float2 turn = turn_at(job.form, job.op.dim, col, list.position), state = job.sink_state(head);
    await_earlier_kernels();
    if (!job.spreads(n_parts))
        return;
    float2 sums =
        job.partials.fold_into(state, job.partial(row, 0, head), job.op.n_heads, n_parts, job.op.dim, col);
    job.store(row, head, col, sums, state.y, turn);
}

/* attend(job) launches the arithmetic's own kernel. */
template <class Parts, class Out, class Attend>
void run_latent_attention(lks_device *device, const lks_latent_form &form, const lks_latent_attention &op,
                          Attend attend) {
    const lks_latent_limits &limits = device->limits.latent;
    Out out = begin_operand<Out>(device, device->plan.n_rows);
    if (op.n_heads > limits.n_heads || op.dim > limits.dim || form.rotated_dim > LKS_MAX_ROTATED_DIM)
        return refuse(device, "latent attention is larger than there is room for");
    if (out.rows == 0 || !ring_fits(device, op.window))
        return;
    latent_job<Out> job = {current_state(device),
                           form,
                           op,
                           out,
                           {device->latent_values, device->latent_weights},
                           out.rows <= spread_max_rows ? latent_slots / out.rows : 0};
    attend(job);
    if (job.most_spread)
        launch(device, fold_parts<Parts, Out>, dim3(out.rows, op.n_heads), op.dim / 2, 0, job);
}

} // namespace lks
