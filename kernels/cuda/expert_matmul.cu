/* kernels/cuda/expert_matmul.cu: multiplies by experts in the file's layout. A block takes some rows of one
 * item's expert, and copies them and the item's inputs through shared memory a stage of columns at a time.
 *
 * A sum starts at zero and takes one mma after another, eight for each 128 columns. Lane 4g + t widens group
 * t of those columns, so mma f has columns 32t + 4f to 32t + 4f + 3 for every t. */
#include "kernels/cuda/expert_matmul.cuh"

#include "kernels/cuda/expert_blocks.cuh"
#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/tile.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks {
namespace {

constexpr uint32_t narrow_pairs = 8, wide_pairs = 64, wide_shared_bytes = 227 * 1024;

__device__ const uint64_t iq2_grid[LKS_IQ2_GRID_ENTRIES] = LKS_IQ2_GRID;

struct expert_job {
    expert_product product;
    const uint8_t *const *addresses[2];
    uint32_t rows, cols, row_bytes;
};

template <lks_type Type, uint32_t Pairs> struct shape {
    static constexpr lks_type type = Type;
    static constexpr bool is_wide = Pairs == wide_pairs;
    static constexpr uint32_t pairs = Pairs, pair_tiles = Pairs / 8;
    static constexpr uint32_t stage_cols = block_shape_of(Type).weights == 256 ? 256 : tile_cols;
    static constexpr uint32_t stage_row_bytes =
        stage_cols / block_shape_of(Type).weights * block_shape_of(Type).bytes;
    static constexpr uint32_t chunks = ceil_div(stage_row_bytes + 16 - block_shape_of(Type).alignment(), 16u);
    static constexpr uint32_t warps = !is_wide ? 4 : stage_row_bytes <= 256 ? 16 : 8, threads = 32 * warps;
    static constexpr uint32_t rows = warps * tile_rows;
    /* It keeps the lanes that load together out of each other's banks. */
    static constexpr uint32_t weight_pitch = 16 * (chunks | 1);
    struct stage {
        swizzled<Pairs, stage_cols> x;
        uint8_t weights[rows][weight_pitch];
    };
    static constexpr uint32_t stage_bytes = sizeof(stage);
    static_assert(stage_bytes % swizzle_alignment == 0);
    static constexpr uint32_t table_bytes = Type == LKS_TYPE_IQ2_XXS ? sizeof(iq2_table) : 0;
    static constexpr uint32_t room =
        (is_wide ? wide_shared_bytes - 1024 : 73 * 1024) - swizzle_alignment - table_bytes;
    static constexpr uint32_t stages = room / stage_bytes >= 4 ? 4 : room / stage_bytes == 3 ? 3 : 2;
    static constexpr uint32_t shared_bytes = swizzle_alignment + table_bytes + stages * stage_bytes;
    static_assert(shared_bytes <= wide_shared_bytes - 1024);
    static_assert(16 * chunks <= LKS_EXPERT_OVERREAD); /* Rows are fetched in whole stages. */
};

__device__ __forceinline__ void fill_table(iq2_table &table) {
    for (uint32_t entry = threadIdx.x; entry < LKS_IQ2_GRID_ENTRIES; entry += blockDim.x) {
        uint64_t bytes = iq2_grid[entry];
        auto pair = [&](int i) {
            return as_bits(
                __floats2half2_rn((float)(bytes >> 16 * i & 0xFF), (float)(bytes >> (16 * i + 8) & 0xFF)));
        };
        uint4 halves = {pair(0), pair(1), pair(2), pair(3)};
#pragma unroll
        for (uint32_t copy = 0; copy < 8; copy++)
            table.entries[entry][(copy + entry) % 8] = halves;
    }
}

/* The rest of a row's next stages lies in the same lines. */
__device__ __forceinline__ void copy_16_and_prefetch(uint32_t shared, const void *global) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

/* Where a block's rows are, as offsets from an aligned address. Rows past the expert's last repeat it. */
template <class Shape> struct weight_rows {
    const uint8_t *aligned;
    uint32_t skew, row_bytes, last;

    __device__ weight_rows(const expert_job &job, const uint8_t *expert, uint32_t first_row)
        : row_bytes(job.row_bytes), last(job.rows - 1 - first_row) {
        const uint8_t *first = expert + (size_t)first_row * row_bytes;
        skew = (uintptr_t)first % 16;
        aligned = first - skew;
    }

    __device__ uint32_t offset(uint32_t row, uint32_t stage) const {
        return skew + min(row, last) * row_bytes + stage * Shape::stage_row_bytes;
    }
};

template <class Shape>
__device__ __forceinline__ void fetch_stage(typename Shape::stage &to, const weight_rows<Shape> &weights,
                                            const __half *const *inputs, uint32_t n_pairs, uint32_t stage) {
    constexpr uint32_t all_chunks = Shape::rows * Shape::chunks, x_chunks = Shape::stage_cols / 8;
#pragma unroll
    for (uint32_t first = 0; first < all_chunks; first += Shape::threads) {
        uint32_t n = first + threadIdx.x, row = n / Shape::chunks, at = n % Shape::chunks * 16;
        if (first + Shape::threads <= all_chunks || n < all_chunks)
            copy_16_and_prefetch(shared_address(to.weights[row] + at),
                                 weights.aligned + (weights.offset(row, stage) & ~15u) + at);
    }
    uint32_t chunk = threadIdx.x % x_chunks;
    for (uint32_t pair = threadIdx.x / x_chunks; pair < n_pairs; pair += Shape::threads / x_chunks)
        copy_16(to.x.address(pair, chunk), inputs[pair] + stage * Shape::stage_cols + 8 * chunk);
}

__device__ __forceinline__ uint32_t own_row(uint32_t half) {
    return threadIdx.x / 32 * tile_rows + 8 * half + threadIdx.x % 32 / 4;
}

using tile_fragment_list = uint32_t[tile_fragments][4];

/* The 128 columns of a stage from `first` on. */
template <class Shape>
__device__ __forceinline__ void widen_tile(tile_fragment_list &a, const typename Shape::stage &from,
                                           const weight_rows<Shape> &weights, const iq2_table &table,
                                           uint32_t stage, uint32_t first, uint32_t cols) {
    uint32_t g = first / LKS_GROUP_WEIGHTS + threadIdx.x % 4;
    bool is_real = Shape::stage_cols > tile_cols || stage * tile_cols + g * LKS_GROUP_WEIGHTS < cols;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t row = own_row(half);
        uint32_t skew = block_shape_of(Shape::type).alignment() < 16 ? weights.offset(row, stage) % 16 : 0;
        widened_group group = {};
        if (is_real)
            widen_group<Shape::type>(group, from.weights[row] + skew, g, table);
#pragma unroll
        for (uint32_t i = 0; i < 2 * tile_fragments; i++)
            a[i / 2][i % 2 * 2 + half] = group[i];
    }
}

/* Inputs that the item does not have are stale, and reach only sums that are never stored. */
template <uint32_t Tiles, class Inputs>
__device__ __forceinline__ void multiply_tile(float (&sums)[Tiles][4], tile_fragment_list &a, Inputs &x,
                                              uint32_t first, uint32_t n_pairs) {
#pragma unroll
    for (uint32_t tile = 0; tile < Tiles && (tile == 0 || 8 * tile < n_pairs); tile++) {
#pragma unroll
        for (uint32_t f = 0; f < tile_fragments; f += 2) {
            uint32_t b[4];
            load_matrices(b, x.address(8 * tile + threadIdx.x % 8, first / 8 + 2 * f + threadIdx.x % 32 / 8));
            mma(sums[tile], a[f], b[0], b[1]);
            mma(sums[tile], a[f + 1], b[2], b[3]);
        }
    }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
/* The other warpgroups widen meanwhile. */
template <class Inputs>
__device__ __forceinline__ void multiply_tile(float (&sums)[wide_pairs / 8][4], tile_fragment_list &a,
                                              Inputs &x, uint32_t first, uint32_t) {
    uint64_t rows = swizzled_rows(x.address(0, first / 8));
#pragma unroll
    for (auto &fragment : a)
        pin_fragment(fragment);
    begin_wgmmas();
#pragma unroll
    for (uint32_t f = 0; f < tile_fragments; f++)
        wgmma<f16_format, in_rows>(sums, a[f], rows + along_rows(f), true);
    commit_wgmmas();
    await_wgmmas<0>();
    pin_sums(sums);
}
#endif

template <class Shape>
__global__ void __launch_bounds__(Shape::threads, Shape::is_wide ? 1 : 3)
    multiply(const __grid_constant__ expert_job job) {
    uint8_t *memory = &aligned_space<uint8_t>();
    __shared__ const __half *inputs[Shape::pairs];
    __shared__ uint32_t pairs[Shape::pairs];
    __shared__ float x_scales[Shape::pairs];
    const expert_product &product = job.product;
    auto &table = *reinterpret_cast<iq2_table *>(memory);
    if (Shape::table_bytes > 0)
        fill_table(table);
    await_earlier_kernels();
    expert_item item = product.plan.items[blockIdx.z];
    if (item.count == 0)
        return;
    weight_rows<Shape> weights(job, job.addresses[blockIdx.y][item.expert], blockIdx.x * Shape::rows);
    uint32_t x_row = item.first + threadIdx.x;
    if (threadIdx.x < item.count) {
        uint32_t pair = pairs[threadIdx.x] = product.plan.sorted_pairs[x_row];
        x_row = product.pairs_per_x_row ? pair / product.pairs_per_x_row : x_row;
        inputs[threadIdx.x] = product.x.values + (size_t)x_row * product.x.pitch;
    }
    __syncthreads();

    uint32_t n_stages = ceil_div(job.cols, Shape::stage_cols);
    auto place = [&](uint32_t stage) -> auto & {
        return reinterpret_cast<typename Shape::stage *>(memory + Shape::table_bytes)[stage % Shape::stages];
    };
    auto fetch = [&](uint32_t stage) {
        if (stage < n_stages)
            fetch_stage(place(stage), weights, inputs, item.count, stage);
        commit_copies();
    };
#pragma unroll 1
    for (uint32_t stage = 0; stage + 1 < Shape::stages; stage++)
        fetch(stage);
    if (threadIdx.x < item.count)
        x_scales[threadIdx.x] = product.x.scales[x_row];
    float sums[Shape::pair_tiles][4] = {};
#pragma unroll 1
    for (uint32_t stage = 0; stage < n_stages; stage++) {
        await_copies<Shape::stages - 2>();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
        if constexpr (Shape::is_wide)
            show_to_wgmmas();
#endif
        __syncthreads();
        fetch(stage + Shape::stages - 1);
#pragma unroll
        for (uint32_t first = 0; first < Shape::stage_cols; first += tile_cols) {
            tile_fragment_list a;
            widen_tile(a, place(stage), weights, table, stage, first, job.cols);
            multiply_tile(sums, a, place(stage).x, first, item.count);
        }
    }
    start_next_kernel();

#pragma unroll
    for (uint32_t n = 0; n < 2 * Shape::pair_tiles; n++) {
        uint32_t at = n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
        if (at >= item.count)
            continue;
        float *y = product.y + (size_t)pairs[at] * product.y_pitch + blockIdx.y * job.rows +
                   blockIdx.x * Shape::rows;
#pragma unroll
        for (uint32_t half = 0; half < 2; half++)
            if (own_row(half) <= weights.last)
                y[own_row(half)] = sums[n / 2][2 * half + n % 2] * x_scales[at];
    }
}

template <class Shape> void launch_shape(lks_device *device, const expert_job &job) {
    dim3 grid(ceil_div(job.rows, Shape::rows), job.addresses[1] ? 2 : 1, job.product.plan.n_items);
    launch(device, multiply<Shape>, grid, Shape::threads, Shape::shared_bytes, job);
}

template <lks_type Type> void launch_type(lks_device *device, const expert_job &job) {
    if (job.product.plan.item_pairs == wide_pairs)
        launch_shape<shape<Type, wide_pairs>>(device, job);
    else
        launch_shape<shape<Type, narrow_pairs>>(device, job);
}

} // namespace

uint32_t expert_pairs(const lks_device *device, uint32_t n_experts, uint32_t n_pairs) {
    bool is_wide = n_pairs > narrow_pairs * n_experts && !device->plain &&
                   device->properties.sharedMemPerBlockOptin >= wide_shared_bytes;
    return is_wide ? wide_pairs : narrow_pairs;
}

void multiply_experts(lks_device *device, expert_product product, const lks_bank *first,
                      const lks_bank *second) {
    bool is_joint = second && second->type == first->type;
    expert_job job = {product,
                      {first->addresses, is_joint ? second->addresses : nullptr},
                      first->rows,
                      first->cols,
                      (uint32_t)lks_row_bytes(first->type, first->cols)};
    switch (first->type) {
#define LKS_EXPERT_CASE(name, ...)                                                                           \
    case LKS_TYPE_##name:                                                                                    \
        launch_type<LKS_TYPE_##name>(device, job);                                                           \
        break;
        LKS_QUANT_TYPES(LKS_EXPERT_CASE)
        LKS_BANK_TYPES(LKS_EXPERT_CASE)
        LKS_EXPERT_CASE(F32, )
        LKS_EXPERT_CASE(F16, )
        LKS_EXPERT_CASE(BF16, )
#undef LKS_EXPERT_CASE
    }
    product.y += first->rows;
    if (second && !is_joint)
        multiply_experts(device, product, second, nullptr);
}

} // namespace lks
