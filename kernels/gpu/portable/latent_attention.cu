/* kernels/gpu/portable/latent_attention.cu: latent attention. A block takes some heads of one row, whose list
 * is cut into parts of 256 from its first entry. */
#include "kernels/gpu/latent_attention.cuh"

#include "kernels/gpu/portable/operand.cuh"
#include "kernels/gpu/portable/ops.cuh"
#include "kernels/gpu/portable/softmax.cuh"

namespace lks::portable {
namespace {

using job_type = latent_job<operand>;

constexpr uint32_t spread_blocks = 4; /* that share a row's parts */

struct even_parts {
    __device__ static uint32_t count(const key_list &list) {
        return ceil_div(list.n_window + list.n_compressed, key_part);
    }
};

/* RoPE turns only the last slice, where `turn` is this lane's. */
template <uint32_t Dim>
__device__ __forceinline__ void load_query(float4 *to, const job_type &job, uint32_t row, uint32_t head,
                                           float2 turn) {
    uint32_t dim = job.op.dim;
    const float *x = row_of(job.op.queries, row) + min(head, job.op.n_heads - 1) * dim;
    float inverse = inverse_rms(warp_reduce(add_squares(0.0f, x, dim), add{}), dim, job.form.norm_eps);
    float scale = job.op.score_scale * LKS_LOG2E;
#pragma unroll
    for (uint32_t first = 0; first < Dim; first += slice_cols) {
        uint32_t col = first + threadIdx.x % 32 * 2;
        float2 pair = first < dim ? float2{x[col] * inverse, x[col + 1] * inverse} : float2{};
        pair = first + slice_cols == dim ? turned(pair, turn) : pair;
        reinterpret_cast<float2 *>(to)[col / 2] = {pair.x * scale, pair.y * scale};
    }
}

template <uint32_t Dim, uint32_t Queries>
__global__ void LKS_BOUNDS(softmax_threads, 3) attend(LKS_IN_PLACE job_type job) {
    static_assert(LKS_MAX_ROTATED_DIM <= slice_cols);
    __shared__ softmax_block<Dim, Queries> block;
    start_next_kernel();
    uint32_t row = blockIdx.x, warp = threadIdx.x / 32, dim = job.op.dim;
    uint32_t first_head = (blockIdx.y * softmax_warps + warp) * Queries;
    key_list list = key_list::of(job.state, job.op, row);
    uint32_t n_entries = list.n_window + list.n_compressed, n_parts = even_parts::count(list);
    bool is_spread = job.spreads(n_parts);
    if (blockIdx.z >= (is_spread ? n_parts : 1))
        return await_earlier_kernels();
    softmax_state<Dim, Queries> whole;
    float2 turn = turn_at(job.form, dim, whole.col(dim / slice_cols - 1), list.position);
    await_earlier_kernels();
#pragma unroll
    for (uint32_t q = 0; q < Queries; q++) {
        load_query<Dim>(block.queries[warp][q], job, row, first_head + q, turn);
        whole.weights[q] = job.sink_state(first_head + q);
    }

#pragma unroll 1
    for (uint32_t part = blockIdx.z; part < n_parts; part += is_spread ? gridDim.z : 1) {
        uint32_t start = part * key_part, count = min(key_part, n_entries - start);
        auto find = [&](uint32_t entry) {
            entry += start;
            return reinterpret_cast<const uint8_t *>(entry < list.n_window
                                                         ? list.window_entry(job, entry)
                                                         : list.compressed_entry(job, entry - list.n_window));
        };
        auto own = block.sum_part({0, count, dim, 0, job.form.rounds ? LKS_TYPE_F16 : LKS_TYPE_F32},
                                  first_head < job.op.n_heads, find,
                                  [&](uint32_t, uint32_t entry) { return entry < count; });
        whole.fold_in(own);
#pragma unroll
        for (uint32_t q = 0; q < Queries; q++)
            if (is_spread && first_head + q < job.op.n_heads)
                own.save(q, job.partials, job.partial(row, part, first_head + q), dim);
    }

#pragma unroll
    for (uint32_t n = 0; n < Queries * whole.slices; n++) {
        uint32_t q = n / whole.slices, s = n % whole.slices;
        if (!is_spread && first_head + q < job.op.n_heads && s * slice_cols < dim)
            job.store(row, first_head + q, whole.col(s), whole.sums[q][s], whole.weights[q].y,
                      (s + 1) * slice_cols == dim ? turn : float2{});
    }
}

template <uint32_t Dim, uint32_t Queries> void launch_attend(lks_device *device, const job_type &job) {
    dim3 grid(job.out.rows, ceil_div(job.op.n_heads, softmax_warps * Queries),
              job.most_spread ? spread_blocks : 1);
    launch(device, attend<Dim, Queries>, grid, softmax_threads, 0, job);
}

void attend_any(lks_device *device, const job_type &job) {
    constexpr uint32_t small = 128, large = LKS_MAX_LATENT_DIM;
    if (job.op.dim == 0 || job.op.dim % slice_cols != 0 || job.op.dim > large)
        refuse(device, "latent attention needs heads of a multiple of 64, up to 512");
    else if (job.op.dim <= small)
        launch_attend<small, 2>(device, job);
    else if (job.most_spread)
        launch_attend<large, 1>(device, job);
    else
        launch_attend<large, most_queries(large)>(device, job);
}

} // namespace

void attend_latent(lks_device *device, const lks_latent_form *form, const lks_latent_attention *attention) {
    run_latent_attention<even_parts, operand>(device, *form, *attention,
                                              [&](const job_type &job) { attend_any(device, job); });
}

} // namespace lks::portable
