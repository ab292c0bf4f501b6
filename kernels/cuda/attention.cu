/* kernels/cuda/attention.cu: attention over pages. One kernel serves prefill and decode: a block
 * either walks all the parts of its rows and folds them, or takes one part and leaves the fold to
 * merge_parts. A warp holds 16 (row, query head) pairs that share a KV head. */
#include "kernels/cuda/operand.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/gpu/rope.cuh"

namespace lks {
namespace {

using tensor_job = attention_job<operand>;

constexpr uint32_t threads = item_pairs / 16 * 32;

template <int Dim> struct shape {
    /* Wider heads would not fit the registers, so each block takes a slice of their values. */
    static constexpr int value_dim = Dim > 128 ? 128 : Dim, slices = Dim / value_dim;
    static constexpr int pitch = 2 * Dim + 16; /* the padding spreads ldmatrix over the banks */
    static constexpr int buffer_bytes = key_tile * pitch, buffers = Dim > 128 ? 2 : 4;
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
        if (first_key < end_key) {
            constexpr int chunks = Dim / 8;
            bool values = next_unit % 2;
            uint32_t width = lks_kv_row_width(job.head_dim), key = threadIdx.x / chunks;
            uint32_t chunk = threadIdx.x % chunks, dim = 8 * chunk + (values ? first_value_dim : 0);
            const uint16_t *tile =
                job.cached_rows(pages[next_unit / 2], kv_head + (values ? job.n_kv_heads : 0));
            uint32_t to = ring + next_unit % S::buffers * S::buffer_bytes + key * S::pitch + 16 * chunk;
#pragma unroll
            for (int skip = 0; skip < key_tile; skip += threads / chunks) {
                /* Rows that nothing has written may hold NaN, so they are read as zeros. */
                bool real = dim < width && first_key + key + skip < end_key;
                copy_16_or_zero(to + skip * S::pitch, tile + (real ? (key + skip) * width + dim : 0), real);
            }
        }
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

template <int Dim> struct softmax_state {
    float2 weights[2] = {{no_score, 0.0f}, {no_score, 0.0f}}; /* maximum, total */
    float values[shape<Dim>::value_dim / 8][4] = {};
};

template <class Combine> __device__ __forceinline__ float quad_reduce(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(all_lanes, value, 1));
    return combine(value, __shfl_xor_sync(all_lanes, value, 2));
}

__device__ __forceinline__ float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

template <int Dim>
__device__ __forceinline__ void score_keys(float (&scores)[8][4], const uint32_t (&queries)[Dim / 16][4],
                                           uint32_t keys) {
    uint32_t lane = threadIdx.x % 32;
    keys += (lane / 16 * 8 + lane % 8) * shape<Dim>::pitch + lane / 8 % 2 * 16;
#pragma unroll
    for (int f = 0; f < Dim / 16; f++)
#pragma unroll
        for (int block = 0; block < 8; block += 2) {
            uint32_t b[4];
            load_matrices(b, keys + 8 * block * shape<Dim>::pitch + 32 * f);
            mma(scores[block], queries[f], b[0], b[1]);
            mma(scores[block + 1], queries[f], b[2], b[3]);
        }
}

__device__ __forceinline__ void mask_scores(float (&scores)[8][4], const pair_place (&pairs)[2],
                                            uint32_t first_key) {
    if (first_key >= pairs[1].first_key && first_key + key_tile - 1 <= pairs[0].last_key)
        return;
#pragma unroll
    for (int i = 0; i < 32; i++) {
        uint32_t key = first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        if (key > pairs[i / 2 % 2].last_key || key < pairs[i / 2 % 2].first_key)
            scores[i / 4][i % 4] = -INFINITY;
    }
}

/* Turns a tile's scores into f16 weights under the new maximum. Totals stay split among a row's 4 lanes. */
template <int Dim>
__device__ __forceinline__ void weigh_scores(uint32_t (&weights)[4][4], softmax_state<Dim> &part,
                                             const float (&scores)[8][4], float scale) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float best = -INFINITY;
#pragma unroll
        for (int block = 0; block < 8; block++)
            best = fmaxf(best, fmaxf(scores[block][2 * half], scores[block][2 * half + 1]));
        /* The product rounds as the maximum's did, so no weight can pass 1 however large the scores. */
        float maximum = fmaxf(part.weights[half].x, ceilf(quad_reduce(best, larger{}) * scale));
        float gain = rescale(part.weights[half].x, maximum), total = part.weights[half].y * gain;
#pragma unroll
        for (int block = 0; block < 8; block++) {
            float first = fast_exp2(scores[block][2 * half] * scale - maximum);
            float second = fast_exp2(scores[block][2 * half + 1] * scale - maximum);
            total += first + second;
            weights[block / 2][block % 2 * 2 + half] = as_bits(__floats2half2_rn(first, second));
        }
        part.weights[half] = {maximum, total};
#pragma unroll
        for (auto &block : part.values) {
            block[2 * half] *= gain;
            block[2 * half + 1] *= gain;
        }
    }
}

template <int Dim>
__device__ __forceinline__ void add_values(softmax_state<Dim> &part, const uint32_t (&weights)[4][4],
                                           uint32_t values) {
    uint32_t lane = threadIdx.x % 32;
    values += lane % 16 * shape<Dim>::pitch + lane / 16 * 16;
#pragma unroll
    for (int f = 0; f < 4; f++)
#pragma unroll
        for (int block = 0; block < shape<Dim>::value_dim / 8; block += 2) {
            uint32_t b[4];
            load_matrices_transposed(b, values + 16 * f * shape<Dim>::pitch + 16 * block);
            mma(part.values[block], weights[f], b[0], b[1]);
            mma(part.values[block + 1], weights[f], b[2], b[3]);
        }
}

template <int Dim>
__device__ __forceinline__ void fold_part(softmax_state<Dim> &whole, const softmax_state<Dim> &part) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        fold by(whole.weights[half], {part.weights[half].x, quad_reduce(part.weights[half].y, add{})});
#pragma unroll
        for (int i = 0; i < shape<Dim>::value_dim / 4; i++) {
            float &value = whole.values[i / 2][2 * half + i % 2];
            value = by.value(value, part.values[i / 2][2 * half + i % 2]);
        }
    }
}

/* A split item has one part, and folding one part into an empty state leaves it as it is. */
template <int Dim>
__device__ __forceinline__ void store_state(const tensor_job &job, const attention_item &item,
                                            const pair_place (&pairs)[2], const softmax_state<Dim> &whole,
                                            uint32_t first_value_dim) {
    uint32_t first_dim = first_value_dim + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const pair_place &pair = pairs[half];
        auto values = [&](int block) {
            return float2{whole.values[block][2 * half], whole.values[block][2 * half + 1]};
        };
        if (pair.real && item.split) {
            size_t at = job.partial_of(item, pair);
            if (first_dim == 0)
                job.partials.weights[at] = whole.weights[half];
#pragma unroll
            for (int block = 0; block < shape<Dim>::value_dim / 8; block++)
                *reinterpret_cast<float2 *>(job.partials.values + at * Dim + first_dim + 8 * block) =
                    values(block);
        } else if (pair.real) {
#pragma unroll
            for (int block = 0; block < shape<Dim>::value_dim / 8; block++)
                job.store(pair.row, pair.head, first_dim + 8 * block, values(block), whole.weights[half].y);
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
    /* Tiles that a row cannot see leave its state exactly as it was, so they may be skipped or not. */
    uint32_t key = max(item.first_key, job.place(item, kv_head, 0).first_key) / key_tile * key_tile;
    tile_stream<Dim> stream = {job, pages, ring, kv_head, first_value_dim, item.end_key, key / key_tile * 2};
    stream.start();

    uint32_t queries[Dim / 16][4];
#pragma unroll
    for (int r = 0; r < Dim / 4; r++) {
        const __half *query =
            job.queries + ((size_t)pairs[r % 2].row * job.n_heads + pairs[r % 2].head) * Dim;
        queries[r / 4][r % 4] = *reinterpret_cast<const uint32_t *>(query + r / 2 * 8 + lane % 4 * 2);
    }
    bool busy = first_index < item.n_pairs;
    softmax_state<Dim> whole;
    while (key < item.end_key) {
        softmax_state<Dim> part;
        do {
            uint32_t weights[4][4], keys = stream.next();
            if (busy) {
                float scores[8][4] = {};
                score_keys<Dim>(scores, queries, keys);
                mask_scores(scores, pairs, key);
                weigh_scores(weights, part, scores, job.op.score_scale * LKS_LOG2E);
            }
            uint32_t values = stream.next();
            if (busy)
                add_values(part, weights, values);
            key += key_tile;
        } while (key < item.end_key && key % key_part != 0);
        fold_part(whole, part);
    }
    store_state(job, item, pairs, whole, first_value_dim);
}

template <int Dim> __global__ void __launch_bounds__(threads) attend(const __grid_constant__ tensor_job job) {
    extern __shared__ __align__(16) uint8_t ring[];
    start_next_kernel();
    plan_header plan = *job.plan.header;
    uint32_t per_item = job.n_kv_heads * shape<Dim>::slices;
    for (uint32_t work = blockIdx.x; work < plan.n_items * per_item; work += gridDim.x) {
        /* Later items have more keys, so they go first. */
        attention_item item = plan.items[plan.n_items - 1 - work / per_item];
        await_earlier_kernels();
        attend_item<Dim>(job, item, plan.pages + item.pages, work % job.n_kv_heads,
                         work % per_item / job.n_kv_heads * shape<Dim>::value_dim, shared_address(ring));
    }
    if (blockIdx.x == 0)
        await_earlier_kernels();
}

template <int Dim> void launch_attend(lks_device *device, const tensor_job &job) {
    using S = shape<Dim>;
    /* A recorded grid cannot follow the context's length, so its blocks loop. */
    uint32_t blocks = job.plan.n_rows <= graph_max_rows ? 2 * device->properties.multiProcessorCount
                                                        : job.plan.n_items * job.n_kv_heads * S::slices;
    launch(device, attend<Dim>, blocks, threads, S::buffers * S::buffer_bytes, job);
    launch_merge(device, job);
}

} // namespace

void attention(lks_device *device, const lks_attention *attention) {
    tensor_job job = store_heads<operand>(device, attention, device->shape.n_heads);
    uint32_t dim = padded_head_dim(job.head_dim);
    (dim == 64 ? launch_attend<64> : dim == 128 ? launch_attend<128> : launch_attend<256>)(device, job);
}

} // namespace lks
