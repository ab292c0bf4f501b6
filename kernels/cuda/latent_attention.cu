/* kernels/cuda/latent_attention.cu: latent attention on tensor cores. The window and then the compressed rows
 * are each cut into parts of 64. */
#include "kernels/gpu/latent_attention.cuh"

#include "kernels/cuda/latent_core.cuh"
#include "kernels/cuda/operand.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

using namespace latent;
using tensor_job = latent_job<operand>;

constexpr uint32_t most_spread_blocks = 18;

struct cut_list : key_list {
    uint32_t window_parts, n_parts;

    __device__ static uint32_t count(const key_list &list) {
        return ceil_div(list.n_window, part_keys) + ceil_div(list.n_compressed, part_keys);
    }

    __device__ explicit cut_list(const key_list &list)
        : key_list(list), window_parts(ceil_div(n_window, part_keys)), n_parts(count(list)) {}

    /* At least part_keys, unless it is the last of its kind. */
    __device__ uint32_t keys_from(uint32_t part) const {
        return part < window_parts ? n_window - part * part_keys
                                   : n_compressed - (part - window_parts) * part_keys;
    }

    __device__ const float *find(const tensor_job &job, uint32_t part, uint32_t key) const {
        if (part >= n_parts || key >= keys_from(part))
            return nullptr;
        return part < window_parts ? window_entry(job, part * part_keys + key)
                                   : compressed_entry(job, (part - window_parts) * part_keys + key);
    }
};

template <uint32_t Dim, uint32_t HeadTiles, uint32_t Stages>
struct workspace : tiles<f16_format, Dim, HeadTiles, Stages> {
    float2 turns[LKS_MAX_ROTATED_DIM / 2]; /* of the last columns */
    cut_list list;                         /* registers are short */

    __device__ float2 turn(uint32_t col) const {
        return col + LKS_MAX_ROTATED_DIM >= Dim ? turns[(col + LKS_MAX_ROTATED_DIM - Dim) / 2] : float2{};
    }
};

template <class Space>
__device__ __forceinline__ void load_queries(Space &space, const tensor_job &job, uint32_t row,
                                             uint32_t first_head) {
    constexpr uint32_t pairs = Space::dim / 64, warp_heads = Space::heads / warps,
                       batch = warp_heads < 4 ? warp_heads : 4;
    uint32_t lane = threadIdx.x % 32;
#pragma unroll 1
    for (uint32_t own = threadIdx.x / 32 * warp_heads, end = own + warp_heads; own < end; own += batch) {
        float2 values[batch][pairs];
#pragma unroll
        for (uint32_t n = 0; n < batch * pairs; n++) {
            uint32_t head = min(first_head + own + n / pairs, job.op.n_heads - 1);
            const float *from = row_of(job.op.queries, row) + head * Space::dim + n % pairs * 64 + 2 * lane;
            values[n / pairs][n % pairs] = {from[0], from[1]};
        }
#pragma unroll
        for (uint32_t h = 0; h < batch; h++) {
            float squares = 0.0f;
#pragma unroll
            for (float2 pair : values[h])
                squares = fmaf(pair.y, pair.y, fmaf(pair.x, pair.x, squares));
            float gain = rsqrtf(warp_reduce(squares, add{}) / Space::dim + job.form.norm_eps);
#pragma unroll
            for (uint32_t i = 0; i < pairs; i++) {
                float2 pair = {values[h][i].x * gain, values[h][i].y * gain};
                if (i + 1 == pairs)
                    pair = turned(pair, space.turns[lane]);
                reinterpret_cast<uint32_t *>(&space.queries.at(own + h, 8 * i + lane / 4))[lane % 4] =
                    saturated_halves(pair.x, pair.y);
            }
        }
    }
}

/* Brings parts into shared memory, warp_keys keys for each warp. Finding a key takes two loads in a row, so a
 * warp finds those of four parts at once. A key that is not there becomes zeros. */
template <class Space> struct key_fetcher {
    uint32_t part, step, n_fetched = 0;
    const float *found = nullptr;

    __device__ __forceinline__ void fetch(Space &space, const tensor_job &job, const cut_list &list) {
        constexpr uint32_t chunks = Space::dim / 8, ahead = 32 / warp_keys;
        uint32_t lane = threadIdx.x % 32, first_key = threadIdx.x / 32 * warp_keys;
        if (n_fetched % ahead == 0)
            found = list.find(job, part + lane / warp_keys * step, first_key + lane % warp_keys);
#pragma unroll 4
        for (uint32_t n = lane; n < warp_keys * chunks; n += 32) {
            const float *from = pointer_of_lane(found, n_fetched % ahead * warp_keys + n / chunks);
            uint4 *to = &space.keys[n_fetched % Space::stages].at(first_key + n / chunks, n % chunks);
            if (from && job.form.rounds)
                copy_16(shared_address(to), from + n % chunks * 4);
            else
                *to = from ? narrowed_chunk(from, n % chunks) : uint4{};
        }
        commit_copies();
        part += step, n_fetched++;
    }
};

template <class Space>
__global__ void __launch_bounds__(threads, Space::stages == 1 ? 2 : 1)
    attend(const __grid_constant__ tensor_job job) {
    Space &space = find_space<Space>();
    start_next_kernel();
    uint32_t row = blockIdx.x, first_head = blockIdx.y * Space::heads;
    const cut_list found(key_list::of(job.state, job.op, row)), &list = space.list;
    bool is_spread = Space::stages == 1 && job.spreads(found.n_parts);
    if (blockIdx.z >= (is_spread ? found.n_parts : 1))
        return await_earlier_kernels();
    if (threadIdx.x == 0)
        space.list = found;
    if (threadIdx.x < LKS_MAX_ROTATED_DIM / 2)
        space.turns[threadIdx.x] =
            turn_at(job.form, Space::dim, Space::dim - LKS_MAX_ROTATED_DIM + 2 * threadIdx.x, found.position);
    part_share<Space> own;
    float2 states[2] = {job.sink_state(first_head + own.head(0)), job.sink_state(first_head + own.head(1))};
    __syncthreads();
    await_earlier_kernels();

    key_fetcher<Space> fetcher = {blockIdx.z, is_spread ? gridDim.z : 1};
    fetcher.fetch(space, job, list);
    load_queries(space, job, row, first_head);
    float totals[Space::col_tiles][4] = {};
    for (uint32_t part = blockIdx.z, stage = 0; part < list.n_parts;
         part += fetcher.step, stage = (stage + 1) % Space::stages) {
        bool has_next = part + fetcher.step < list.n_parts;
        Space::await_all();
        if (Space::stages > 1 && has_next)
            fetcher.fetch(space, job, list);
        float scores[Space::key_tiles][4] = {};
        own.multiply(scores, space, stage, [] {});
        running_softmax<f16_format> softmax;
        softmax.weigh(scores, job.op.score_scale * LKS_LOG2E,
                      ~0ull >> (part_keys - min(list.keys_from(part), part_keys)), own.key(0),
                      [&](float2 best) { return own.largest_across_warps(space, best); });
        own.exchange(space, scores);
        softmax.count(own.weights);
        fold folds[2] = {{states[0], softmax.state(0)}, {states[1], softmax.state(1)}};
        own.sum_values(space, stage, [&](uint32_t tile, const float(&sums)[4]) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                totals[tile][i] = is_spread ? sums[i] : folds[i / 2].value(totals[tile][i], sums[i]);
        });
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (!is_spread || first_head + own.head(half) >= job.op.n_heads)
                continue;
            size_t at = job.partial(row, part, first_head + own.head(half));
            if (own.col(0) == 0)
                job.partials.weights[at] = softmax.state(half);
#pragma unroll
            for (uint32_t tile = 0; tile < Space::col_tiles; tile++)
                *reinterpret_cast<float2 *>(job.partials.values + at * Space::dim + own.col(tile)) = {
                    totals[tile][2 * half], totals[tile][2 * half + 1]};
        }
        if (Space::stages == 1 && has_next) {
            __syncthreads();
            fetcher.fetch(space, job, list);
        }
    }

    if (blockIdx.y + blockIdx.z + threadIdx.x == 0)
        job.out.scales[row] = 1.0f;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint32_t head = first_head + own.head(half);
        if (is_spread || head >= job.op.n_heads)
            continue;
#pragma unroll
        for (uint32_t tile = 0; tile < Space::col_tiles; tile++)
            job.store(row, head, own.col(tile), {totals[tile][2 * half], totals[tile][2 * half + 1]},
                      states[half].y, space.turn(own.col(tile)));
    }
}

template <class Space>
void launch_attend(lks_device *device, const tensor_job &job, uint32_t blocks_per_row) {
    dim3 grid(job.out.rows, ceil_div(job.op.n_heads, Space::heads), blocks_per_row);
    launch(device, attend<Space>, grid, threads, space_bytes<Space>, job);
}

template <uint32_t Dim> void attend_with_dim(lks_device *device, const tensor_job &job) {
    using wide = workspace<Dim, 4, 2>;
    if (job.out.rows > graph_max_rows && !device->plain &&
        space_bytes<wide> <= device->properties.sharedMemPerBlockOptin)
        return launch_attend<wide>(device, job, 1);
    uint32_t likely_parts =
        ceil_div(job.op.window.reach, part_keys) + (job.op.chosen  ? ceil_div(job.op.n_chosen, part_keys)
                                                    : job.op.ratio ? 8
                                                                   : 1);
    launch_attend<workspace<Dim, 1, 1>>(device, job,
                                        job.most_spread ? min(likely_parts, most_spread_blocks) : 1);
}

void attend_any(lks_device *device, const tensor_job &job) {
    switch (job.op.dim) {
    case 128:
        return attend_with_dim<128>(device, job);
    case 256:
        return attend_with_dim<256>(device, job);
    case 512:
        return attend_with_dim<512>(device, job);
    default:
        refuse(device, "latent attention needs heads of 128, 256 or 512");
    }
}

} // namespace

void attend_latent(lks_device *device, const lks_latent_form *form, const lks_latent_attention *attention) {
    run_latent_attention<cut_list, operand>(device, *form, *attention,
                                            [&](const tensor_job &job) { attend_any(device, job); });
}

} // namespace lks
