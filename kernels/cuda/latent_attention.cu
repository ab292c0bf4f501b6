/* kernels/cuda/latent_attention.cu: latent attention on tensor cores. The window and then the compressed rows
 * are each cut into parts of 64. */
#include "kernels/gpu/latent_attention.cuh"

#include "kernels/cuda/operand.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

using tensor_job = latent_job<operand>;

constexpr uint32_t part_keys = 64, warps = 8, threads = 32 * warps, warp_keys = part_keys / warps;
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

/* Shared memory. Each 16 heads have warps / HeadTiles warps, which divide the keys and then the columns. */
template <uint32_t Dim, uint32_t HeadTiles, uint32_t Stages> struct workspace {
    static constexpr uint32_t dim = Dim, stages = Stages, heads = 16 * HeadTiles, shares = warps / HeadTiles;
    static constexpr uint32_t key_tiles = part_keys / shares / 8, col_tiles = Dim / shares / 8;

    __half queries[heads][Dim + 8], keys[Stages][part_keys][Dim + 8], weights[heads][part_keys + 8];
    float maxima[heads][shares];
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
                *reinterpret_cast<uint32_t *>(&space.queries[own + h][64 * i + 2 * lane]) =
                    saturated_halves(pair.x, pair.y);
            }
        }
    }
}

__device__ __forceinline__ const float *pointer_of_lane(const float *own, uint32_t lane) {
    uintptr_t bits = __shfl_sync(all_lanes, (uintptr_t)own, (int)lane);
    memcpy(&own, &bits, sizeof own);
    return own;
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
            __half *to = &space.keys[n_fetched % Space::stages][first_key + n / chunks][n % chunks * 8];
            if (from && job.form.rounds)
                copy_16(shared_address(to), from + n % chunks * 4);
            else
                *reinterpret_cast<uint4 *>(to) = from ? narrowed_chunk(from, n % chunks) : uint4{};
        }
        commit_copies();
        part += step, n_fetched++;
    }
};

/* One warp's share of a part. Lane 4g + t has heads g and g + 8 of the warp's 16. */
template <class Space> struct part_share {
    uint32_t lane = threadIdx.x % 32, first_head = threadIdx.x / 32 / Space::shares * 16,
             share = threadIdx.x / 32 % Space::shares;
    uint32_t weights[part_keys / 16][4];
    float2 states[2];

    __device__ uint32_t head(int half) const {
        return first_head + lane / 4 + 8 * half;
    }
    __device__ uint32_t col(uint32_t tile) const {
        return (share * Space::col_tiles + tile) * 8 + lane % 4 * 2;
    }

    __device__ __forceinline__ void multiply(float (&scores)[Space::key_tiles][4], const Space &space,
                                             uint32_t stage) const {
        uint32_t queries = shared_address(&space.queries[first_head + lane % 16][lane / 16 * 8]);
        uint32_t keys =
            shared_address(&space.keys[stage][share * Space::key_tiles * 8 + lane % 8][lane / 8 * 8]);
#pragma unroll 4
        for (uint32_t at = 0; at < 2 * Space::dim; at += 64) {
            uint32_t a[2][4], b[4];
            load_matrices(a[0], queries + at);
            load_matrices(a[1], queries + at + 32);
#pragma unroll
            for (uint32_t tile = 0; tile < Space::key_tiles; tile++) {
                load_matrices(b, keys + tile * 8 * sizeof space.keys[0][0] + at);
                mma(scores[tile], a[0], b[0], b[1]);
                mma(scores[tile], a[1], b[2], b[3]);
            }
        }
    }

    /* The total is an mma with ones, so that it does not depend on how the warps divide the keys. */
    __device__ __forceinline__ void weigh(Space &space, uint32_t stage, uint32_t n_keys, float scale) {
        float scores[Space::key_tiles][4] = {}, maxima[2] = {no_score, no_score}, totals[4] = {};
        multiply(scores, space, stage);
        uint32_t first_key = share * Space::key_tiles * 8 + lane % 4 * 2;
#pragma unroll
        for (uint32_t n = 0; n < 4 * Space::key_tiles; n++) {
            float &score = scores[n / 4][n % 4];
            score = first_key + n / 4 * 8 + n % 2 < n_keys ? score * scale : no_score;
            maxima[n / 2 % 2] = fmaxf(maxima[n / 2 % 2], score);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            maxima[half] = fmaxf(maxima[half], __shfl_xor_sync(all_lanes, maxima[half], 1));
            maxima[half] = fmaxf(maxima[half], __shfl_xor_sync(all_lanes, maxima[half], 2));
            if (lane % 4 == 0)
                space.maxima[head(half)][share] = maxima[half];
        }
        __syncthreads();
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (float other : space.maxima[head(half)])
                maxima[half] = fmaxf(maxima[half], ceilf(other));
#pragma unroll
            for (uint32_t tile = 0; tile < Space::key_tiles; tile++)
                *reinterpret_cast<__half2 *>(&space.weights[head(half)][first_key + 8 * tile]) =
                    __floats2half2_rn(exp2f(scores[tile][2 * half] - maxima[half]),
                                      exp2f(scores[tile][2 * half + 1] - maxima[half]));
        }
        __syncthreads();
#pragma unroll
        for (uint32_t k = 0; k < part_keys / 16; k++) {
            load_matrices(weights[k],
                          shared_address(&space.weights[first_head + lane % 16][16 * k + lane / 16 * 8]));
            mma(totals, weights[k], 0x3C003C00u, 0x3C003C00u);
        }
        states[0] = {maxima[0], totals[0]}, states[1] = {maxima[1], totals[2]};
    }

    /* Calls take(tile, sums) with the weighted values of each 8 of the warp's columns. */
    template <class Take>
    __device__ __forceinline__ void sum_values(const Space &space, uint32_t stage, Take take) const {
        uint32_t keys =
            shared_address(&space.keys[stage][lane % 16][share * Space::col_tiles * 8 + lane / 16 * 8]);
#pragma unroll
        for (uint32_t tile = 0; tile < Space::col_tiles; tile += 2) {
            float sums[2][4] = {};
#pragma unroll
            for (uint32_t k = 0; k < part_keys / 16; k++) {
                uint32_t b[4];
                load_matrices_transposed(b, keys + 16 * k * sizeof space.keys[0][0] + 16 * tile);
                mma(sums[0], weights[k], b[0], b[1]);
                mma(sums[1], weights[k], b[2], b[3]);
            }
            take(tile, sums[0]);
            take(tile + 1, sums[1]);
        }
    }
};

template <class Space>
__global__ void __launch_bounds__(threads, Space::stages == 1 ? 2 : 1)
    attend(const __grid_constant__ tensor_job job) {
    extern __shared__ __align__(16) uint8_t memory[];
    Space &space = *reinterpret_cast<Space *>(memory);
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
        await_copies<0>();
        __syncthreads();
        if (Space::stages > 1 && has_next)
            fetcher.fetch(space, job, list);
        own.weigh(space, stage, list.keys_from(part), job.op.score_scale * LKS_LOG2E);
        fold folds[2] = {{states[0], own.states[0]}, {states[1], own.states[1]}};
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
                job.partials.weights[at] = own.states[half];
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
    launch(device, attend<Space>, grid, threads, sizeof(Space), job);
}

template <uint32_t Dim> void attend_with_dim(lks_device *device, const tensor_job &job) {
    using wide = workspace<Dim, 4, 2>;
    if (job.out.rows > graph_max_rows && !device->plain &&
        sizeof(wide) <= device->properties.sharedMemPerBlockOptin)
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
