/* kernels/cuda/attention_hopper.cu: attention for items of up to 128 pairs on sm_90a. One warpgroup copies
 * keys and values. Two more take turns on the tensor cores, so that each weighs a tile while the other
 * multiplies. */
#include "kernels/cuda/softmax.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks {
namespace {

constexpr uint32_t group_threads = 128, group_pairs = 64, threads = 3 * group_threads;

template <int Dim> struct workspace {
    static constexpr uint32_t value_dim = value_slice(Dim), slices = Dim / value_dim,
                              n_stages = Dim > 128 ? 3 : 5;

    swizzled<group_pairs, Dim> queries[2];
    struct {
        swizzled<key_tile, Dim> keys;
        swizzled<key_tile, value_dim> values;
    } stages[n_stages];
    uint32_t ones[2 * group_threads]; /* 8 rows of 128 bytes, for the totals */
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

struct block_work {
    attention_item item;
    uint8_t *const *pages;
    uint32_t kv_head, first_value_dim, first_key;
};

template <int Dim>
__device__ __forceinline__ void copy_tiles(const tensor_job &job, const block_work &work,
                                           workspace<Dim> &space, ring_place at) {
    uint32_t width = lks_kv_row_width(job.head_dim), end = work.item.end_key;
    auto page_of = [&](uint32_t key) { return key < end ? work.pages[key / key_tile] : nullptr; };
    uint8_t *next_page = page_of(work.first_key);
#pragma unroll 1
    for (uint32_t key = work.first_key; key < end; key += key_tile, at.advance()) {
        uint8_t *page = next_page;
        next_page = page_of(key + key_tile);
        at.await_room();
        copy_tile<Dim, group_threads, copy_16_or_zero, 8>(space.stages[at.stage].keys,
                                                          job.cached_rows(page, work.kv_head), width, 0,
                                                          end - key, threadIdx.x % group_threads);
        copy_tile<value_slice(Dim), group_threads, copy_16_or_zero, 8>(
            space.stages[at.stage].values, job.cached_rows(page, work.kv_head + job.n_kv_heads), width,
            work.first_value_dim, end - key, threadIdx.x % group_threads);
        arrive_after_copies(at.filled());
    }
    commit_copies();
    await_copies<0>();
}

template <int Dim>
__device__ __forceinline__ void load_queries(const tensor_job &job, const block_work &work,
                                             swizzled<group_pairs, Dim> &to, uint32_t group) {
    uint32_t row = threadIdx.x % group_threads / 2;
    pair_place pair = job.place(work.item, work.kv_head, group * group_pairs + row);
    const __half *query = job.queries + ((size_t)pair.row * job.n_heads + pair.head) * Dim;
#pragma unroll
    for (uint32_t first = 0; first < Dim / 8; first += 2)
        copy_16(to.address(row, first + threadIdx.x % 2), query + 8 * (first + threadIdx.x % 2));
    commit_copies();
    await_copies<0>();
    sync_warps(1 + group, group_threads / 32);
}

/* A warpgroup that is alone has every turn. */
struct turns {
    static constexpr uint32_t first_barrier = 3;
    uint32_t group;
    bool is_shared;

    __device__ void take() const {
        if (is_shared)
            sync_warps(first_barrier + group, 2 * group_threads / 32);
    }
    __device__ void pass() const {
        if (is_shared)
            signal_warps(first_barrier + 1 - group, 2 * group_threads / 32);
    }
};

template <int Dim>
__device__ __forceinline__ void sum_tiles(softmax_state<value_slice(Dim) / 8> &whole, const tensor_job &job,
                                          const block_work &work, const pair_place (&pairs)[2],
                                          workspace<Dim> &space, ring_place at, turns turn) {
    softmax_state<value_slice(Dim) / 8> part;
    float scores[key_tile / 8][4];
    uint64_t queries = swizzled_rows(space.queries[turn.group].address(0, 0));
    auto start_scores = [&] {
        uint64_t keys = swizzled_rows(space.stages[at.stage].keys.address(0, 0));
#pragma unroll
        for (uint32_t step = 0; step < Dim / 16; step++)
            wgmma<f16_format, in_rows>(scores, queries + along_rows(step), keys + along_rows(step), step > 0);
        commit_wgmmas();
    };
    auto finish_products = [&] {
        await_wgmmas<0>();
        pin_sums(scores), pin_sums(part.values), pin_sums(part.totals);
    };
    if (turn.group == 1)
        turn.pass();
    at.await_filled();
    show_to_wgmmas();
    begin_wgmmas();
    start_scores();
    finish_products();
#pragma unroll 1
    for (uint32_t key = work.first_key; key < work.item.end_key;) {
        uint32_t weights[key_tile / 16][4], drained = at.drained();
        uint64_t values = swizzled_columns(space.stages[at.stage].values.address(0, 0));
        mask_scores(scores, pairs, key);
        weigh_tile(weights, part, scores, job.op.score_scale * LKS_LOG2E);
        key += key_tile;
        /* The last tile is scored twice, since a branch among wgmmas would serialise them. */
        if (key < work.item.end_key) {
            at.advance();
            at.await_filled();
            show_to_wgmmas();
        }
#pragma unroll
        for (auto &fragment : weights)
            pin_fragment(fragment);
        pin_sums(part.values), pin_sums(part.totals);
        turn.take();
        begin_wgmmas();
#pragma unroll
        for (uint32_t k = 0; k < key_tile / 16; k++)
            wgmma<f16_format, in_columns>(part.values, weights[k], values + down_columns(k), true);
#pragma unroll
        for (const auto &fragment : weights)
            wgmma<f16_format, in_rows>(part.totals, fragment, swizzled_rows(shared_address(space.ones)),
                                       true);
        start_scores();
        turn.pass();
        finish_products();
        arrive(drained);
        if (key % key_part == 0 || key >= work.item.end_key) {
            whole.fold_in(part);
            part = {};
        }
    }
    if (turn.group == 0)
        turn.take();
}

#endif

template <int Dim>
__global__ void __launch_bounds__(threads, 1) attend(const __grid_constant__ tensor_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Space = workspace<Dim>;
    __shared__ stage_barriers barriers[Space::n_stages];
    Space &space = aligned_space<Space>();
    start_next_kernel();
    plan_header plan = *job.plan.header;
    uint32_t per_item = job.n_kv_heads * Space::slices, group = warp_index() / 4;
    /* Later items have more keys, so they go first. */
    attention_item item = plan.items[plan.n_items - 1 - blockIdx.x / per_item];
    block_work work = {item, plan.pages + item.pages, blockIdx.x % job.n_kv_heads,
                       blockIdx.x % per_item / job.n_kv_heads * Space::value_dim, first_seen_key(job, item)};
    uint32_t n_groups = ceil_div(item.n_pairs, group_pairs);
    ring_place first(barriers, Space::n_stages, group_threads, n_groups * group_threads);
    if (group < 2)
        space.ones[threadIdx.x] = f16_format::ones;
    __syncthreads();
    await_earlier_kernels();
    if (group == 2) {
        shrink_registers_to<56>();
        copy_tiles(job, work, space, first);
    } else {
        grow_registers_to<224>();
        if (group >= n_groups)
            return;
        uint32_t index = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
        pair_place pairs[2] = {job.place(item, work.kv_head, index),
                               job.place(item, work.kv_head, index + 8)};
        softmax_state<Space::value_dim / 8> whole;
        if (work.first_key < item.end_key) {
            load_queries<Dim>(job, work, space.queries[group], group);
            sum_tiles(whole, job, work, pairs, space, first, {group, n_groups == 2});
        }
        store_state<Dim>(job, item, pairs, whole, work.first_value_dim);
    }
#endif
}

template <int Dim> void launch_attend(lks_device *device, const tensor_job &job) {
    launch(device, attend<Dim>, job.plan.n_items * job.n_kv_heads * workspace<Dim>::slices, threads,
           aligned_bytes<workspace<Dim>>, job);
}

} // namespace

void attend_hopper(lks_device *device, const tensor_job &job) {
    uint32_t dim = padded_head_dim(job.head_dim);
    (dim == 64 ? launch_attend<64> : dim == 128 ? launch_attend<128> : launch_attend<256>)(device, job);
}

} // namespace lks
