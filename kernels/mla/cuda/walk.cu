/* kernels/mla/cuda/walk.cu: o and dq on tensor cores. A block takes one item after another: some heads of a
 * token, against all its slots. Its copies run ahead, also from one item into the next. */
#include "kernels/cuda/latent_core.cuh"
#include "kernels/mla/cuda/tensor.cuh"

namespace lks::mla {
namespace {

using namespace latent;
static_assert(part_keys == tile_slots);

template <uint32_t HeadTiles, uint32_t Stages> struct workspace : tiles<bf16_format, dim, HeadTiles, Stages> {
    union {
        uint8_t by_warp[warps];
        uint64_t all;
    } present[Stages]; /* a bit for each slot that is not empty */
};

using wide = workspace<4, 2>;
using narrow = workspace<1, 1>;

/* A token has `groups` items. Rows are those of the block's queries. */
struct item_list {
    uint32_t first_token, groups, count;

    __device__ uint32_t token(uint32_t item) const {
        return first_token + item / groups;
    }
    template <class Space> __device__ uint32_t first_row(uint32_t item) const {
        return item % groups * Space::heads;
    }
};

/* By a warp. NULL gives zeros. */
template <class Rows>
__device__ __forceinline__ void copy_row(Rows &to, uint32_t row, const uint16_t *from,
                                         const lks_mla_job &job) {
#pragma unroll
    for (uint32_t first = 0; first < dim / 8; first += 32) {
        uint32_t chunk = first + threadIdx.x % 32;
        copy_16_or_zero(to.address(row, chunk), (from ? from : job.q) + 8 * chunk, from != nullptr);
    }
}

/* Each warp brings warp_keys keys of a tile, whose indices it has read one tile earlier. */
struct key_fetcher {
    uint32_t item = blockIdx.x, first_slot = 0, index = no_row;
    lks_mla_rows rows = {};

    __device__ __forceinline__ void read_index(const lks_mla_job &job, const item_list &items) {
        if (item >= items.count)
            return;
        if (first_slot == 0)
            rows = lks_mla_rows_of(&job, items.token(item));
        index = lks_mla_index(&job, items.token(item),
                              first_slot + threadIdx.x / 32 * warp_keys + threadIdx.x % warp_keys);
    }

    template <class Space>
    __device__ __forceinline__ void fetch(Space &space, uint32_t stage, const lks_mla_job &job,
                                          const item_list &items) {
        uint32_t warp = threadIdx.x / 32, own_row = lks_mla_row(rows, index),
                 present = ballot(own_row != no_row);
        if (threadIdx.x % 32 == 0)
            space.present[stage].by_warp[warp] = (uint8_t)present;
#pragma unroll
        for (uint32_t key = 0; key < warp_keys; key++) {
            uint32_t row = shuffle(own_row, key);
            copy_row(space.keys[stage], warp * warp_keys + key,
                     row == no_row ? nullptr : job.kv + (size_t)row * job.width, job);
        }
        commit_copies();
        index = no_row, first_slot += part_keys;
        if (first_slot == job.slots)
            first_slot = 0, item += gridDim.x;
        read_index(job, items);
    }
};

/* A row is a head. */
template <class Space> struct forward_item {
    const lks_mla_job &job;
    part_share<Space> &own;
    uint32_t token, first_row;
    float2 states[2];
    float totals[Space::col_tiles][4] = {};

    __device__ __forceinline__ static const uint16_t *query(const lks_mla_job &job, uint32_t token,
                                                            uint32_t row) {
        return row < job.n_heads ? job.q + ((size_t)token * job.n_heads + row) * job.width : nullptr;
    }

    __device__ __forceinline__ void start(uint32_t) {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            lks_mla_total sink = lks_mla_sink_total(&job, min(first_row + own.head(half), job.n_heads - 1));
            states[half] = {sink.top, sink.mass};
        }
    }

    __device__ __forceinline__ void weigh(Space &space, float (&scores)[Space::key_tiles][4],
                                          uint64_t present, uint32_t) {
        own.weigh(space, scores, job.scale * LKS_LOG2E, [&](uint32_t key) { return present >> key & 1; });
    }

    __device__ __forceinline__ void add_values(Space &space, uint32_t stage) {
        fold folds[2] = {{states[0], own.states[0]}, {states[1], own.states[1]}};
        own.sum_values(space, stage, [&](uint32_t tile, const float(&sums)[4]) {
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                totals[tile][i] = folds[i / 2].value(totals[tile][i], sums[i]);
        });
    }

    __device__ __forceinline__ void finish() {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            uint32_t head = first_row + own.head(half);
            size_t at = (size_t)token * job.n_heads + min(head, job.n_heads - 1);
            store_sums(job.o + at * dim + own.share * Space::col_tiles * 8, head < job.n_heads, totals, half,
                       1.0f / lks_mla_divisor(states[half].y));
            if (head < job.n_heads && own.col(0) == 0)
                job.lse[at] = lks_mla_lse(states[half].x, states[half].y);
        }
    }
};

/* The rows are those of the weights, so a lane gets both q . kv and d_o . kv of one head. */
template <class Space> struct backward_item {
    const lks_mla_job &job;
    part_share<Space> &own;
    uint32_t token, first_row;
    float lse, delta;
    uint16_t *weights;
    float totals[Space::col_tiles][4] = {}; /* the second half is unused */

    __device__ __forceinline__ static const uint16_t *query(const lks_mla_job &job, uint32_t token,
                                                            uint32_t row) {
        return vector_of_weight_row(job, token, row);
    }

    __device__ bool is_real() const {
        return head_of_weight_row(first_row + own.head(0)) < job.n_heads;
    }
    __device__ size_t at() const {
        return (size_t)token * job.n_heads +
               min(head_of_weight_row(first_row + own.head(0)), job.n_heads - 1);
    }

    __device__ __forceinline__ void start(uint32_t first_token) {
        lse = job.lse[at()], delta = job.deltas[at()];
        weights = job.weights + ((size_t)(token - first_token) * job.weight_rows + first_row) * job.slots;
    }

    __device__ __forceinline__ void weigh(Space &space, float (&scores)[Space::key_tiles][4],
                                          uint64_t present, uint32_t first_slot) {
        present = is_real() ? present : 0;
#pragma unroll
        for (uint32_t n = 0; n < 2 * Space::key_tiles; n++) {
            float &first = scores[n / 2][n % 2], &second = scores[n / 2][2 + n % 2];
            bool is_there = present >> (own.key(n / 2) + n % 2) & 1;
            float probability = exp2f(lks_mla_exponent(first * (job.scale * LKS_LOG2E), lse));
            first = is_there ? lks_mla_slope(probability, second, delta, job.scale) : 0.0f;
            second = is_there ? probability : 0.0f;
        }
        own.exchange(space, scores);
        for (uint32_t n = threadIdx.x; n < Space::heads * 8; n += threads)
            reinterpret_cast<uint4 *>(weights + (size_t)(n / 8) * job.slots + first_slot)[n % 8] =
                reinterpret_cast<const uint4 *>(space.weights[n / 8])[n % 8];
    }

    __device__ __forceinline__ void add_values(Space &space, uint32_t stage) {
        own.sum_values(space, stage, [&](uint32_t tile, const float(&sums)[4]) {
            totals[tile][0] += sums[0], totals[tile][1] += sums[1];
        });
    }

    __device__ __forceinline__ void finish() {
        store_sums(job.dq + at() * job.width + own.share * Space::col_tiles * 8, is_real(), totals, 0, 1.0f);
    }
};

template <class Space, class Item>
__device__ __forceinline__ void fetch_queries(Space &space, const lks_mla_job &job, const item_list &items,
                                              uint32_t item) {
    if (item >= items.count)
        return;
    uint32_t token = items.token(item), first_row = items.first_row<Space>(item);
#pragma unroll 2
    for (uint32_t row = threadIdx.x / 32; row < Space::heads; row += warps)
        copy_row(space.queries, row, Item::query(job, token, first_row + row), job);
    commit_copies();
}

/* There is no room for the next item's queries yet, so they wait in the L2 cache. */
template <class Space, class Item>
__device__ __forceinline__ void prefetch_queries(const lks_mla_job &job, const item_list &items,
                                                 uint32_t item) {
    constexpr uint32_t line = 64, row_lines = dim / line;
    for (uint32_t n = threadIdx.x; item < items.count && n < Space::heads * row_lines; n += threads)
        if (const uint16_t *row =
                Item::query(job, items.token(item), items.first_row<Space>(item) + n / row_lines))
            prefetch(row + n % row_lines * line);
}

template <class Space, class Item>
__global__ void __launch_bounds__(threads, Space::stages == 1 ? 2 : 1)
    walk(const __grid_constant__ lks_mla_job job, const __grid_constant__ item_list items) {
    Space &space = find_space<Space>();
    part_share<Space> own;
    key_fetcher keys;
    keys.read_index(job, items);
    fetch_queries<Space, Item>(space, job, items, blockIdx.x);
    keys.fetch(space, 0, job, items);
    uint32_t stage = 0;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < items.count; index += gridDim.x) {
        prefetch_queries<Space, Item>(job, items, index + gridDim.x);
        Item item = {job, own, items.token(index), items.first_row<Space>(index)};
        item.start(items.first_token);
#pragma unroll 1
        for (uint32_t slot = 0; slot < job.slots; slot += part_keys, stage = (stage + 1) % Space::stages) {
            auto fetch_ahead = [&] {
                if (Space::stages > 1)
                    keys.fetch(space, stage ^ 1, job, items);
            };
            Space::await_all();
            uint64_t present = space.present[stage].all;
            if (present) {
                float scores[Space::key_tiles][4] = {};
                own.multiply(scores, space, stage, fetch_ahead);
                item.weigh(space, scores, present, slot);
            } else {
                fetch_ahead();
            }
            /* Every warp has now passed a barrier since it last read the queries. */
            if (slot + part_keys == job.slots)
                fetch_queries<Space, Item>(space, job, items, index + gridDim.x);
            if (present)
                item.add_values(space, stage);
            if (Space::stages == 1) {
                __syncthreads();
                keys.fetch(space, 0, job, items);
            }
        }
        item.finish();
    }
    await_copies<0>();
}

template <class Space, template <class> class Item>
void launch_walk(queue &to, const lks_mla_job &job, batch tokens, uint32_t n_rows) {
    uint32_t groups = ceil_div(n_rows, Space::heads), blocks = to.n_processors * (Space::stages == 1 ? 2 : 1);
    item_list items = {tokens.first_token, groups, tokens.n_tokens * groups};
    to.launch(walk<Space, Item<Space>>, min(items.count, blocks), threads, space_bytes<Space>, job, items);
}

template <template <class> class Item>
void walk_rows(queue &to, const lks_mla_job &job, batch tokens, uint32_t n_rows) {
    bool is_wide = !job.plain && n_rows > narrow::heads && space_bytes<wide> <= to.shared_bytes;
    (is_wide ? launch_walk<wide, Item> : launch_walk<narrow, Item>)(to, job, tokens, n_rows);
}

void attend(queue &to, const lks_mla_job &job) {
    walk_rows<forward_item>(to, job, {0, job.n_tokens}, job.n_heads);
}

void find_dq(queue &to, const lks_mla_job &job, batch tokens) {
    walk_rows<backward_item>(to, job, tokens, job.weight_rows);
}

} // namespace

bool LKS_MLA_VENDOR::find_tensor_stages(math_stages *stages) {
    cudaFuncAttributes unused;
    if (lacks_code(cudaFuncGetAttributes(&unused, walk<narrow, forward_item<narrow>>)))
        return false;
    *stages = {attend, find_dq, find_tensor_partials};
    return true;
}

} // namespace lks::mla
