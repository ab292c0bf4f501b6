/* kernels/gpu/compress.cu: makes the vectors that latent attention and its indexer read. A block takes one
 * row of one compressor, and a thread four channels. */
#include "kernels/gpu/latent.cuh"
#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t threads = LKS_MAX_LATENT_DIM / 4, slots_in_flight = 4;

struct compress_job {
    sequence_state state;
    lks_latent_form form;
    lks_compressor compressors[LKS_MAX_RINGS];
};

/* Calls visit(channel, gate, value) for the slots of the group that starts at `start` and of the one that it
 * overlaps, by ascending position. */
template <class Visit>
__device__ __forceinline__ void each_slot(const sequence_state &state, const lks_compressor &op,
                                          const span_plan &span, uint32_t start, uint32_t col, Visit visit) {
    bool overlaps = op.ratio == LKS_INDEXED_RATIO;
    uint32_t width = overlaps ? 2 * op.dim : op.dim;
    for (uint32_t first = overlaps && start > 0 ? start - op.ratio : start; first < start + op.ratio;
         first += slots_in_flight) {
        uint32_t at = overlaps && first >= start ? op.dim + col : col;
        float values[slots_in_flight][4], gates[slots_in_flight][4];
#pragma unroll
        for (uint32_t slot = 0; slot < slots_in_flight; slot++) {
            const float *row = state.ring_row(op.source, span, first + slot) + at;
            const float *bias = op.gate_bias + (first + slot) % op.ratio * width + at;
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[slot][i] = row[i], gates[slot][i] = row[width + i] + bias[i];
        }
#pragma unroll
        for (uint32_t n = 0; n < 4 * slots_in_flight; n++)
            visit(n % 4, gates[n / 4][n % 4], values[n / 4][n % 4]);
    }
}

/* A softmax for each channel. */
__device__ __forceinline__ quad pool(const sequence_state &state, const lks_compressor &op,
                                     const span_plan &span, uint32_t start, uint32_t col) {
    float top[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, mass[4] = {}, sum[4] = {};
    each_slot(state, op, span, start, col,
              [&](uint32_t i, float gate, float) { top[i] = fmaxf(top[i], gate); });
    each_slot(state, op, span, start, col, [&](uint32_t i, float gate, float value) {
        float share = lks_exp2((gate - top[i]) * LKS_LOG2E);
        mass[i] += share;
        sum[i] = fmaf(share, value, sum[i]);
    });
    return {{sum[0] / mass[0], sum[1] / mass[1], sum[2] / mass[2], sum[3] / mass[3]}};
}

__device__ float norm_gain(const quad &vector, uint32_t dim, float eps) {
    __shared__ float4 whole[threads];
    whole[threadIdx.x] = vector.floats();
    sync_block();
    return inverse_rms(warp_reduce(add_squares(0.0f, reinterpret_cast<const float *>(whole), dim), add{}),
                       dim, eps);
}

__global__ void __launch_bounds__(threads) compress_rows(LKS_IN_PLACE compress_job job) {
    start_next_kernel();
    const lks_compressor &op = job.compressors[blockIdx.y];
    const lks_latent_form &form = job.form;
    uint32_t row = blockIdx.x, col = 4 * threadIdx.x;
    row_plan place = job.state.plan.rows[row];
    if ((place.position + 1) % op.ratio != 0)
        return await_earlier_kernels();
    uint32_t start = place.position + 1 - op.ratio, width = lks_latent_width(form.rounds, op.dim);
    span_plan span = job.state.span_of(row);
    float2 turns[2] = {turn_at(form, op.dim, col, start), turn_at(form, op.dim, col + 2, start)};
    quad weights = col < op.dim ? quad::load(op.norm + col) : quad{}, vector = {};
    await_earlier_kernels();

    if (col < op.dim)
        vector = op.ratio == 1 ? quad::load(row_of(op.source.fresh, row) + col)
                               : pool(job.state, op, span, start, col);
    float gain = norm_gain(vector, op.dim, form.norm_eps);
#pragma unroll
    for (int i = 0; i < 4; i++)
        vector.values[i] = vector.values[i] * gain * weights.values[i];
    vector.turn(turns);
    if (form.rounds && op.is_index)
        vector.round_as_index();
    else if (form.rounds)
        vector.round_as_latent((int)(op.dim - form.rotated_dim - col));
    if (col >= op.dim)
        return;
    float *out = op.ratio == 1
                     ? op.window_rows + (size_t)row * width
                     : compressed_row(place.page, op.page_offset, op.ratio, width, start / op.ratio);
    if (form.rounds)
        reinterpret_cast<uint2 *>(out)[threadIdx.x] = vector.halves();
    else
        reinterpret_cast<float4 *>(out)[threadIdx.x] = vector.floats();
}

bool compressor_fits(lks_device *device, const lks_latent_form &form, const lks_compressor &op) {
    if (op.dim > LKS_MAX_LATENT_DIM || op.dim < form.rotated_dim ||
        (op.is_index && op.dim != LKS_INDEX_DIM) ||
        (op.ratio != 1 && (op.ratio == 0 || op.ratio % slots_in_flight != 0))) {
        refuse(device, "a compressor has an unsupported width or ratio");
        return false;
    }
    return op.ratio == 1 || ring_fits(device, op.source);
}

} // namespace

void compress(lks_device *device, const lks_latent_form *form, const lks_compressor *compressors,
              uint32_t count) {
    if (count > LKS_MAX_RINGS)
        return refuse(device, "too many compressors in one operation");
    compress_job job = {current_state(device), *form, {}};
    for (uint32_t i = 0; i < count; i++)
        if (!compressor_fits(device, *form, job.compressors[i] = compressors[i]))
            return;
    launch(device, compress_rows, dim3(device->plan.n_rows, count), threads, 0, job);
}

} // namespace lks
