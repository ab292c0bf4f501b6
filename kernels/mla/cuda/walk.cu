/* kernels/mla/cuda/walk.cu: o and dq with all warps of a block in step. It takes one item after another, and
 * its copies run ahead, also from one item into the next. */
#include "kernels/mla/cuda/items.cuh"

namespace lks::mla {
namespace {

using namespace latent;

template <uint32_t HeadTiles, uint32_t Stages> struct workspace : tiles<bf16_format, dim, HeadTiles, Stages> {
    union {
        uint8_t by_warp[warps];
        uint64_t all;
    } present[Stages]; /* a bit for each slot that is not empty */
};

using wide = workspace<4, 2>;
using narrow = workspace<1, 1>;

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

template <class Space, class Item>
__device__ __forceinline__ void fetch_queries(Space &space, const lks_mla_job &job, const item_list &items,
                                              uint32_t item) {
    if (item >= items.count)
        return;
    uint32_t token = items.token(item), first_row = items.first_row(item);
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
        if (const uint16_t *row = Item::query(job, items.token(item), items.first_row(item) + n / row_lines))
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
        lane_rows rows = {items.token(index), items.first_row(index) + own.head(0)};
        Item item(job, rows, items.first_token);
        float sums[Space::col_tiles][4] = {};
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
                item.weigh(job, scores, present, own.key(0),
                           [&](float2 best) { return own.largest_across_warps(space, best); });
                own.exchange(space, scores);
                item.note_weights(job, own.weights, slot, own.share == 0);
            } else {
                fetch_ahead();
            }
            /* Every warp has now passed a barrier since it last read the queries. */
            if (slot + part_keys == job.slots)
                fetch_queries<Space, Item>(space, job, items, index + gridDim.x);
            if (present) {
                scale_rows(sums, item.gains());
#pragma unroll
                for (uint32_t tile = 0; tile < Space::col_tiles; tile += 2)
                    own.add_values(sums[tile], sums[tile + 1], space, stage, tile);
            }
            if (Space::stages == 1) {
                __syncthreads();
                keys.fetch(space, 0, job, items);
            }
        }
        Item::store(job, rows, own.share * Space::col_tiles * 8, sums,
                    item.finish(job, rows, own.col(0) == 0));
    }
    await_copies<0>();
}

template <class Space, class Item> void launch_walk(queue &to, const lks_mla_job &job, batch tokens) {
    item_list items(tokens, Item::count_rows(job), Space::heads);
    to.launch(walk<Space, Item>, min(items.count, to.n_processors * (Space::stages == 1 ? 2 : 1)), threads,
              space_bytes<Space>, job, items);
}

template <class Item> void walk_items(queue &to, const lks_mla_job &job, batch tokens) {
    if (job.plain || Item::count_rows(job) <= narrow::heads || to.shared_bytes < space_bytes<wide>)
        launch_walk<narrow, Item>(to, job, tokens);
    else if (!relay_items<Item>(to, job, tokens))
        launch_walk<wide, Item>(to, job, tokens);
}

void attend(queue &to, const lks_mla_job &job) {
    walk_items<forward_item>(to, job, {0, job.n_tokens});
}

} // namespace

bool LKS_MLA_VENDOR::find_tensor_stages(math_stages *stages) {
    cudaFuncAttributes unused;
    if (lacks_code(cudaFuncGetAttributes(&unused, walk<narrow, forward_item>)))
        return false;
    *stages = {attend, walk_items<backward_item>, find_tensor_partials};
    return true;
}

} // namespace lks::mla
