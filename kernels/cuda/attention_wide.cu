/* kernels/cuda/attention_wide.cu: attention for items of up to 64 pairs. Each warp takes 16 of them through
 * one tile of keys after another. */
#include "kernels/cuda/softmax.cuh"

namespace lks {
namespace {

constexpr uint32_t threads = wide_pairs / 16 * 32;

template <int Dim> struct shape {
    static constexpr int value_dim = value_slice(Dim), slices = Dim / value_dim;
    static constexpr uint32_t pitch = pitch_of(Dim);
    static constexpr int buffer_bytes = key_tile * pitch, buffers = Dim > 128 ? 2 : 4;
    using state = softmax_state<value_dim / 8>;
};

/* Streams the K and V tiles of a range, alternately, through a ring in shared memory. */
template <int Dim> struct tile_stream {
    using S = shape<Dim>;
    const tensor_job &job;
    uint8_t *const *pages;
    uint32_t ring, kv_head, first_value_dim, end_key;
    uint32_t next_unit; /* 2 * tile, plus 1 for V */

    __device__ __forceinline__ void fetch() {
        uint32_t first_key = next_unit / 2 * key_tile;
        bool values = next_unit % 2;
        if (first_key < end_key)
            copy_tile<Dim, threads, copy_16_or_zero>(
                padded<Dim>{ring + next_unit % S::buffers * S::buffer_bytes},
                job.cached_rows(pages[next_unit / 2], kv_head + (values ? job.n_kv_heads : 0)),
                lks_kv_row_width(job.head_dim), values ? first_value_dim : 0, end_key - first_key);
        commit_copies();
        next_unit++;
    }

    __device__ __forceinline__ void start() {
        __syncthreads(); /* the block's previous item may still be reading the ring */
#pragma unroll
        for (int i = 0; i < S::buffers - 1; i++)
            fetch();
    }

    __device__ __forceinline__ uint32_t next() {
        await_copies<S::buffers - 2>();
        __syncthreads();
        fetch();
        return ring + next_unit % S::buffers * S::buffer_bytes;
    }
};

template <int Dim>
__device__ __forceinline__ void add_values(typename shape<Dim>::state &part, const uint32_t (&weights)[4][4],
                                           uint32_t values) {
    uint32_t lane = threadIdx.x % 32;
    values += lane % 16 * shape<Dim>::pitch + lane / 16 * 16;
#pragma unroll
    for (int f = 0; f < 4; f++) {
        part.count(weights[f]);
#pragma unroll
        for (int block = 0; block < shape<Dim>::value_dim / 8; block += 2) {
            uint32_t b[4];
            load_matrices_transposed(b, values + 16 * f * shape<Dim>::pitch + 16 * block);
            mma(part.values[block], weights[f], b[0], b[1]);
            mma(part.values[block + 1], weights[f], b[2], b[3]);
        }
    }
}

template <int Dim>
__device__ __forceinline__ void attend_item(const tensor_job &job, const attention_item &item,
                                            uint8_t *const *pages, uint32_t kv_head, uint32_t first_value_dim,
                                            uint32_t ring) {
    uint32_t lane = threadIdx.x % 32, first_index = threadIdx.x / 32 * 16;
    pair_place pairs[2] = {job.place(item, kv_head, first_index + lane / 4),
                           job.place(item, kv_head, first_index + lane / 4 + 8)};
    uint32_t key = first_seen_key(job, item);
    tile_stream<Dim> stream = {job, pages, ring, kv_head, first_value_dim, item.end_key, key / key_tile * 2};
    await_earlier_kernels();
    stream.start();

    uint32_t queries[Dim / 16][4];
#pragma unroll
    for (int r = 0; r < Dim / 4; r++) {
        const __half *query =
            job.queries + ((size_t)pairs[r % 2].row * job.n_heads + pairs[r % 2].head) * Dim;
        queries[r / 4][r % 4] = *reinterpret_cast<const uint32_t *>(query + r / 2 * 8 + lane % 4 * 2);
    }
    bool busy = first_index < item.n_pairs;
    typename shape<Dim>::state whole;
    while (key < item.end_key) {
        typename shape<Dim>::state part;
        do {
            uint32_t weights[4][4], keys = stream.next();
            if (busy) {
                float scores[8][4] = {};
#pragma unroll
                for (int f = 0; f < Dim / 16; f++)
                    add_scores<shape<Dim>::pitch>(scores, queries[f], keys + 32 * f);
                mask_scores(scores, pairs, key);
                weigh_tile(weights, part, scores, job.op.score_scale * LKS_LOG2E);
            }
            uint32_t values = stream.next();
            if (busy)
                add_values<Dim>(part, weights, values);
            key += key_tile;
        } while (key < item.end_key && key % key_part != 0);
        whole.fold_in(part);
    }
    store_state<Dim>(job, item, pairs, whole, first_value_dim);
}

template <int Dim> __global__ void __launch_bounds__(threads) attend(const __grid_constant__ tensor_job job) {
    start_next_kernel();
    plan_header plan = *job.plan.header;
    uint32_t per_item = job.n_kv_heads * shape<Dim>::slices;
    for (uint32_t work = blockIdx.x; work < plan.n_items * per_item; work += gridDim.x) {
        /* Later items have more keys, so they go first. */
        attention_item item = plan.items[plan.n_items - 1 - work / per_item];
        attend_item<Dim>(job, item, plan.pages + item.pages, work % job.n_kv_heads,
                         work % per_item / job.n_kv_heads * shape<Dim>::value_dim,
                         shared_address(dynamic_shared()));
    }
    if (blockIdx.x == 0)
        await_earlier_kernels();
}

template <int Dim> void launch_attend(lks_device *device, const tensor_job &job) {
    using S = shape<Dim>;
    launch(device, attend<Dim>, attention_blocks(device, job.n_kv_heads * S::slices), threads,
           S::buffers * S::buffer_bytes, job);
}

} // namespace

void attend_wide(lks_device *device, const tensor_job &job) {
    uint32_t dim = padded_head_dim(job.head_dim);
    (dim == 64 ? launch_attend<64> : dim == 128 ? launch_attend<128> : launch_attend<256>)(device, job);
}

} // namespace lks
