/* kernels/cuda/latent_attention.cu: attention over a row's own list of vectors, which all its heads share.
 * The window and then the compressed rows are each cut into parts of 64. A part starts empty, and parts fold
 * from left to right into a state that starts with the sink. A block walks a row's parts, or in a small step
 * takes some of them and leaves the folding to a second kernel. */
#include "kernels/cuda/latent.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t part_keys = 64, warps = 8, threads = 32 * warps, warp_keys = part_keys / warps;
constexpr uint32_t spread_max_rows = 16, most_spread_blocks = 18;

struct latent_job {
    sequence_state state;
    lks_latent_form form;
    lks_latent_attention op;
    operand out;
    float *partial_values;   /* [row][most_spread][head][dim] */
    float2 *partial_weights; /* [row][most_spread][head]: maximum, total */
    uint32_t most_spread;    /* a row with more parts is walked */

    __device__ size_t partial(uint32_t row, uint32_t part, uint32_t head) const {
        return ((size_t)row * most_spread + part) * op.n_heads + head;
    }

    __device__ float2 sink_state(uint32_t head) const {
        float score = op.sinks[min(head, op.n_heads - 1)] * LKS_LOG2E;
        return {ceilf(score), exp2f(score - ceilf(score))};
    }

    __device__ void store(uint32_t row, uint32_t head, uint32_t col, float2 sums, float inverse_total,
                          float2 turn) const {
        float2 pair = turned({sums.x * inverse_total, sums.y * inverse_total}, {turn.x, -turn.y});
        out.store(row, head * op.dim + col, within_f16(pair.x), within_f16(pair.y));
    }
};

struct key_list {
    span_plan span;
    uint32_t position, first_position, n_window, n_compressed, window_parts, n_parts;
    const uint32_t *table, *chosen;

    __device__ key_list(const latent_job &job, uint32_t row)
        : span(job.state.span_of(row)), position(job.state.plan.rows[row].position),
          table(job.state.page_table(span)) {
        const lks_latent_attention &op = job.op;
        bool is_block = job.state.plan.is_block;
        uint32_t from = is_block ? span.position : position + 1,
                 end = is_block ? span.position + span.n_rows : from;
        first_position = max(from - min(from, op.window.reach), op.first_position);
        n_window = end - min(end, first_position);
        n_compressed = op.ratio ? (position + 1) / op.ratio : 0;
        chosen = op.chosen && n_compressed > op.n_chosen ? op.chosen + (size_t)row * op.n_chosen : nullptr;
        n_compressed = chosen ? op.n_chosen : n_compressed;
        window_parts = ceil_div(n_window, part_keys);
        n_parts = window_parts + ceil_div(n_compressed, part_keys);
    }

    __device__ bool is_spread(const latent_job &job) const {
        return n_parts > 0 && n_parts <= job.most_spread;
    }

    /* At least part_keys, unless it is the last of its kind. */
    __device__ uint32_t keys_from(uint32_t part) const {
        return part < window_parts ? n_window - part * part_keys
                                   : n_compressed - (part - window_parts) * part_keys;
    }

    __device__ const float *find(const latent_job &job, uint32_t part, uint32_t key) const {
        if (part >= n_parts || key >= keys_from(part))
            return nullptr;
        if (part < window_parts)
            return job.state.ring_row(job.op.window, span, first_position + part * part_keys + key);
        uint32_t entry = (part - window_parts) * part_keys + key, j = chosen ? chosen[entry] : entry;
        return job.state.compressed_row(table[lks_compressed_page(j, job.op.ratio)], job.op.page_offset,
                                        job.op.ratio, lks_latent_width(job.form.rounds, job.op.dim), j);
    }
};

/* Shared memory. Each 16 heads have warps / HeadTiles warps, which divide the keys and then the columns. */
template <uint32_t Dim, uint32_t HeadTiles, uint32_t Stages> struct workspace {
    static constexpr uint32_t dim = Dim, stages = Stages, heads = 16 * HeadTiles, shares = warps / HeadTiles;
    static constexpr uint32_t key_tiles = part_keys / shares / 8, col_tiles = Dim / shares / 8;

    __half queries[heads][Dim + 8], keys[Stages][part_keys][Dim + 8], weights[heads][part_keys + 8];
    float maxima[heads][shares];
    float2 turns[LKS_MAX_ROTATED_DIM / 2]; /* of the last columns */
    key_list list;                         /* registers are short */

    __device__ float2 turn(uint32_t col) const {
        return col + LKS_MAX_ROTATED_DIM >= Dim ? turns[(col + LKS_MAX_ROTATED_DIM - Dim) / 2]
                                                : float2{1.0f, 0.0f};
    }
};

template <class Space>
__device__ __forceinline__ void load_queries(Space &space, const latent_job &job, uint32_t row,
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

    __device__ __forceinline__ void fetch(Space &space, const latent_job &job, const key_list &list) {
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
    attend(const __grid_constant__ latent_job job) {
    extern __shared__ __align__(16) uint8_t memory[];
    Space &space = *reinterpret_cast<Space *>(memory);
    start_next_kernel();
    uint32_t row = blockIdx.x, first_head = blockIdx.y * Space::heads;
    const key_list found(job, row), &list = space.list;
    bool is_spread = Space::stages == 1 && found.is_spread(job);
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
                job.partial_weights[at] = own.states[half];
#pragma unroll
            for (uint32_t tile = 0; tile < Space::col_tiles; tile++)
                *reinterpret_cast<float2 *>(job.partial_values + at * Space::dim + own.col(tile)) = {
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
        float inverse_total = 1.0f / states[half].y;
#pragma unroll
        for (uint32_t tile = 0; tile < Space::col_tiles; tile++)
            job.store(row, head, own.col(tile), {totals[tile][2 * half], totals[tile][2 * half + 1]},
                      inverse_total, space.turn(own.col(tile)));
    }
}

/* A block takes a head of a row, and a thread two columns. */
__global__ void fold_parts(const __grid_constant__ latent_job job) {
    start_next_kernel();
    uint32_t row = blockIdx.x, head = blockIdx.y, col = 2 * threadIdx.x;
    key_list list(job, row);
    float2 turn = turn_at(job.form, job.op.dim, col, list.position), state = job.sink_state(head),
           total = {0.0f, 0.0f};
    await_earlier_kernels();
    if (!list.is_spread(job))
        return;
    constexpr uint32_t in_flight = 10;
    for (uint32_t first = 0; first < list.n_parts; first += in_flight) {
        float2 weights[in_flight], values[in_flight];
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++) {
            size_t at = job.partial(row, min(first + i, list.n_parts - 1), head);
            weights[i] = job.partial_weights[at];
            values[i] = *reinterpret_cast<const float2 *>(job.partial_values + at * job.op.dim + col);
        }
#pragma unroll
        for (uint32_t i = 0; i < in_flight && first + i < list.n_parts; i++) {
            fold next(state, weights[i]);
            total = {next.value(total.x, values[i].x), next.value(total.y, values[i].y)};
        }
    }
    job.store(row, head, col, total, 1.0f / state.y, turn);
}

template <class Space>
void launch_attend(lks_device *device, const latent_job &job, uint32_t blocks_per_row) {
    dim3 grid(job.out.rows, ceil_div(job.op.n_heads, Space::heads), blocks_per_row);
    launch(device, attend<Space>, grid, threads, sizeof(Space), job);
}

template <uint32_t Dim> void attend_with_dim(lks_device *device, const latent_job &job) {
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
    if (job.most_spread)
        launch(device, fold_parts, dim3(job.out.rows, job.op.n_heads), Dim / 2, 0, job);
}

} // namespace

void attend_latent(lks_device *device, const lks_latent_form *form, const lks_latent_attention *attention) {
    const lks_latent_limits &limits = device->limits.latent;
    uint32_t n_rows = device->operand_rows = device->plan.n_rows;
    if (attention->n_heads > limits.n_heads || attention->dim > limits.dim ||
        form->rotated_dim > LKS_MAX_ROTATED_DIM)
        return refuse(device, "latent attention is larger than there is room for");
    if (n_rows == 0 || !ring_fits(device, attention->window))
        return;
    latent_job job = {current_state(device),
                      *form,
                      *attention,
                      current_operand(device),
                      device->latent_values,
                      device->latent_weights,
                      n_rows <= spread_max_rows ? latent_slots / n_rows : 0};
    switch (attention->dim) {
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

} // namespace lks
