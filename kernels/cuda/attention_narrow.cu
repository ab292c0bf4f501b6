/* kernels/cuda/attention_narrow.cu: attention for items of up to 16 pairs, where latency counts. A block
 * takes a whole part at once: its warps divide the keys to score them, and then the columns of the values. */
#include "kernels/cuda/softmax.cuh"

namespace lks {
namespace {

constexpr uint32_t warps = 8, threads = 32 * warps, part_tiles = key_part / key_tile;
constexpr uint32_t warp_keys = key_part / warps, tile_warps = warps / part_tiles;

template <int Dim> struct workspace {
    uint8_t tiles[part_tiles][key_tile][pitch_of(Dim)]; /* the values follow the keys around this ring */
    uint8_t queries[narrow_pairs][pitch_of(Dim)];
    uint8_t weights[narrow_pairs][pitch_of(key_part)];
    float2 ceilings[narrow_pairs][part_tiles]; /* of a tile's two warps */
    static_assert(tile_warps == 2);
};

/* The tiles of a part: its keys are units 0 to n_tiles - 1, and its values the next n_tiles. */
template <int Dim> struct part_copier {
    const tensor_job &job;
    workspace<Dim> &space;
    uint32_t first_key, end_key, n_tiles;
    const uint16_t *own_unit = nullptr; /* lane u knows where unit u is */

    __device__ __forceinline__ part_copier(const tensor_job &job, workspace<Dim> &space,
                                           uint8_t *const *pages, uint32_t kv_head, uint32_t key,
                                           uint32_t item_end)
        : job(job), space(space), first_key(key), end_key(min(item_end, round_up(key + 1, key_part))),
          n_tiles(ceil_div(end_key - key, key_tile)) {
        uint32_t unit = threadIdx.x % 32;
        if (unit < 2 * n_tiles)
            own_unit = job.cached_rows(pages[key_of(unit) / key_tile],
                                       kv_head + (unit < n_tiles ? 0 : job.n_kv_heads));
    }

    __device__ uint32_t key_of(uint32_t unit) const {
        return first_key + (unit < n_tiles ? unit : unit - n_tiles) * key_tile;
    }

    __device__ __forceinline__ const uint16_t *source(uint32_t unit) const {
        return pointer_of_lane(own_unit, unit);
    }

    template <class Wanted>
    __device__ __forceinline__ void copy(uint32_t first, uint32_t end, Wanted wanted) const {
#pragma unroll 1
        for (uint32_t unit = first; unit < min(end, 2 * n_tiles); unit++)
            if (wanted(key_of(unit) + key_tile))
                copy_tile<Dim, threads, copy_16_once_or_zero>(
                    padded<Dim>{shared_address(space.tiles[unit % part_tiles])}, source(unit),
                    lks_kv_row_width(job.head_dim), 0, end_key - key_of(unit));
    }

    /* Each warp asks for one unit that will be copied later. */
    __device__ __forceinline__ void prefetch_rest(uint32_t settled_end) const {
        uint32_t unit = threadIdx.x / 32;
        if (unit < 2 * n_tiles && (unit >= part_tiles || key_of(unit) + key_tile > settled_end))
            prefetch_range(source(unit), min(key_tile, end_key - key_of(unit)) *
                                             lks_kv_row_width(job.head_dim) * sizeof(__half));
    }
};

/* The running maximum after each tile, for one of a lane's two pairs. */
template <int Dim>
__device__ __forceinline__ void find_maxima(float (&maxima)[part_tiles], const workspace<Dim> &space,
                                            int half) {
    float maximum = no_score;
#pragma unroll
    for (uint32_t tile = 0; tile < part_tiles; tile++) {
        float2 both = space.ceilings[threadIdx.x % 32 / 4 + 8 * half][tile];
        maxima[tile] = maximum = fmaxf(maximum, fmaxf(both.x, both.y));
    }
}

template <int Dim>
__device__ __forceinline__ void weigh_keys(float (&maxima)[2][part_tiles], const part_copier<Dim> &part,
                                           const pair_place (&pairs)[2]) {
    workspace<Dim> &space = part.space;
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, own_tile = warp / tile_warps;
    float scale = part.job.op.score_scale * LKS_LOG2E, scores[warp_keys / 8][4] = {};
    float ceilings[2] = {no_score, no_score};
    if (own_tile < part.n_tiles) {
#pragma unroll
        for (int f = 0; f < Dim / 16; f++) {
            uint32_t queries[4];
            load_matrices(queries, shared_address(&space.queries[lane % 16][32 * f + lane / 16 * 16]));
            add_scores<pitch_of(Dim)>(
                scores, queries,
                shared_address(&space.tiles[own_tile][warp % tile_warps * warp_keys][32 * f]));
        }
        mask_scores(scores, pairs, part.first_key + warp * warp_keys);
        ceilings[0] = ceiling_of(scores, 0, scale), ceilings[1] = ceiling_of(scores, 1, scale);
    }
    if (lane % 4 < 2)
        reinterpret_cast<float *>(space.ceilings[lane / 4 + 8 * (lane % 2)])[warp] =
            lane % 2 ? ceilings[1] : ceilings[0];
    __syncthreads();
    part.copy(part_tiles, 2 * part_tiles, [](uint32_t) { return true; });
    commit_copies();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        find_maxima(maxima[half], space, half);
        float maximum = maxima[half][0];
#pragma unroll
        for (uint32_t tile = 1; tile < part_tiles; tile++)
            maximum = tile == own_tile ? maxima[half][tile] : maximum;
        auto *row = reinterpret_cast<uint32_t *>(space.weights[lane / 4 + 8 * half]) + warp * warp_keys / 2;
#pragma unroll
        for (uint32_t block = 0; block < warp_keys / 8; block++)
            row[4 * block + lane % 4] = weights_of(scores[block], half, scale, maximum);
    }
}

template <int Dim>
__device__ __forceinline__ softmax_state<Dim / 8 / warps>
sum_values(const workspace<Dim> &space, const float (&maxima)[2][part_tiles], uint32_t n_tiles) {
    constexpr int col_tiles = Dim / 8 / warps;
    uint32_t lane = threadIdx.x % 32, first_byte = threadIdx.x / 32 * col_tiles * 16;
    softmax_state<col_tiles> state;
#pragma unroll
    for (uint32_t tile = 0; tile < part_tiles; tile++) {
        if (tile >= n_tiles)
            break;
        state.raise(maxima[0][tile], maxima[1][tile]);
#pragma unroll
        for (uint32_t key = 0; key < key_tile; key += 32) {
            uint32_t weights[2][4], b[col_tiles][4];
#pragma unroll
            for (int f = 0; f < 2; f++)
                load_matrices(
                    weights[f],
                    shared_address(
                        &space.weights[lane % 16][2 * (tile * key_tile + key + 16 * f) + lane / 16 * 16]));
#pragma unroll
            for (int i = 0; i < col_tiles; i++)
                load_matrices_transposed(
                    b[i], shared_address(
                              &space.tiles[(n_tiles + tile) % part_tiles][key + lane][first_byte + 16 * i]));
#pragma unroll
            for (int f = 0; f < 2; f++) {
                state.count(weights[f]);
#pragma unroll
                for (int i = 0; i < col_tiles; i++)
                    mma(state.values[i], weights[f], b[i][2 * f], b[i][2 * f + 1]);
            }
        }
    }
    return state;
}

/* No kernel of this step writes the keys before settled_end, so they need not wait for one. */
template <int Dim>
__device__ __forceinline__ void attend_item(const tensor_job &job, workspace<Dim> &space,
                                            const attention_item &item, uint8_t *const *pages,
                                            uint32_t kv_head, uint32_t settled_end) {
    constexpr uint32_t row_threads = threads / narrow_pairs;
    uint32_t lane = threadIdx.x % 32, query_index = threadIdx.x / row_threads;
    pair_place pairs[2] = {job.place(item, kv_head, lane / 4), job.place(item, kv_head, lane / 4 + 8)};
    pair_place copied = job.place(item, kv_head, query_index);
    const __half *query = job.queries + ((size_t)copied.row * job.n_heads + copied.head) * Dim;
    softmax_state<Dim / 8 / warps> whole;
    for (uint32_t key = first_seen_key(job, item); key < item.end_key; key = round_up(key + 1, key_part)) {
        part_copier<Dim> part(job, space, pages, kv_head, key, item.end_key);
        __syncthreads(); /* the block may still be reading its last part */
        part.copy(0, part_tiles, [&](uint32_t end) { return end <= settled_end; });
        part.prefetch_rest(settled_end);
        await_earlier_kernels();
        copy_block<2 * Dim, row_threads>(shared_address(space.queries[query_index]), query,
                                         threadIdx.x % row_threads);
        part.copy(0, part_tiles, [&](uint32_t end) { return end > settled_end; });
        commit_copies();
        await_copies<0>();
        __syncthreads();
        float maxima[2][part_tiles];
        weigh_keys(maxima, part, pairs);
        await_copies<0>();
        __syncthreads();
        whole.fold_in(sum_values(space, maxima, part.n_tiles));
    }
    await_earlier_kernels();
    store_state<Dim>(job, item, pairs, whole, threadIdx.x / 32 * (Dim / warps));
}

template <int Dim>
__global__ void __launch_bounds__(threads, 2) attend(const __grid_constant__ tensor_job job) {
    start_next_kernel();
    plan_header plan = *job.plan.header;
    for (uint32_t work = blockIdx.x; work < plan.n_items * job.n_kv_heads; work += gridDim.x) {
        attention_item item = plan.items[plan.n_items - 1 - work / job.n_kv_heads];
        /* Among several spans, one may write what another reads. */
        attend_item(job, *reinterpret_cast<workspace<Dim> *>(dynamic_shared()), item, plan.pages + item.pages,
                    work % job.n_kv_heads, plan.n_spans == 1 ? item.position : 0);
    }
    if (blockIdx.x == 0)
        await_earlier_kernels();
}

} // namespace

size_t narrow_attention_bytes(uint32_t head_dim) {
    uint32_t dim = padded_head_dim(head_dim);
    return dim == 64 ? sizeof(workspace<64>) : dim == 128 ? sizeof(workspace<128>) : sizeof(workspace<256>);
}

void attend_narrow(lks_device *device, const tensor_job &job) {
    uint32_t dim = padded_head_dim(job.head_dim);
    launch(device,
           dim == 64    ? attend<64>
           : dim == 128 ? attend<128>
                        : attend<256>,
           attention_blocks(device, job.n_kv_heads), threads, narrow_attention_bytes(job.head_dim), job);
}

} // namespace lks
