/* kernels/cuda/expert_stage.cuh: what the experts' matmuls share, and so their bits. A patch is some rows of
 * one item's expert. They and the item's inputs pass through shared memory a stage of columns at a time.
 *
 * A sum starts at zero and takes one mma after another, eight for each 128 columns. Lane 4g + t widens group
 * t of those columns, so mma f has columns 32t + 4f to 32t + 4f + 3 for every t. */
#pragma once

#include "kernels/cuda/expert_blocks.cuh"
#include "kernels/cuda/expert_matmul.cuh"
#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks::expert_stage {

constexpr uint32_t narrow_pairs = 8, wide_pairs = 64, narrow_shared_bytes = 73 * 1024,
                   wide_shared_bytes = 227 * 1024;

static __device__ const uint64_t iq2_grid[LKS_IQ2_GRID_ENTRIES] = LKS_IQ2_GRID;

struct expert_job {
    expert_product product;
    const uint8_t *const *addresses[2];
    uint32_t n_matrices, rows, cols, row_bytes;
};

void multiply_on_hopper(lks_device *device, lks_type type, const expert_job &job);

template <lks_type Type, uint32_t Pairs> struct shape {
    static constexpr lks_type type = Type;
    static constexpr bool is_wide = Pairs == wide_pairs;
    static constexpr uint32_t pairs = Pairs, pair_tiles = Pairs / 8;
    static constexpr uint32_t stage_cols = block_shape_of(Type).weights == 256 ? 256 : tile_cols;
    static constexpr uint32_t stage_row_bytes =
        stage_cols / block_shape_of(Type).weights * block_shape_of(Type).bytes;
    static constexpr uint32_t chunks = ceil_div(stage_row_bytes + 16 - block_shape_of(Type).alignment(), 16u);
    static constexpr uint32_t warps = !is_wide ? 4 : stage_row_bytes <= 256 ? 16 : 8, threads = 32 * warps;
    static constexpr uint32_t rows = warps * tile_rows, sharers = is_wide ? 1 : 3; /* of an SM */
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
        (is_wide ? wide_shared_bytes - 1024 : narrow_shared_bytes) - swizzle_alignment - table_bytes;
    static constexpr uint32_t stages = room / stage_bytes >= 4 ? 4 : room / stage_bytes == 3 ? 3 : 2;
    static constexpr uint32_t shared_bytes = swizzle_alignment + table_bytes + stages * stage_bytes;
    static_assert(shared_bytes <= wide_shared_bytes - 1024);
    static_assert(16 * chunks <= LKS_EXPERT_OVERREAD); /* Rows are fetched in whole stages. */
};

/* Calls body(shape<type, pairs>). */
template <class Body> void with_shape(lks_type type, uint32_t pairs, Body body) {
    switch (type) {
#define LKS_EXPERT_CASE(name, ...)                                                                           \
    case LKS_TYPE_##name:                                                                                    \
        return pairs == wide_pairs ? body(shape<LKS_TYPE_##name, wide_pairs>{})                              \
                                   : body(shape<LKS_TYPE_##name, narrow_pairs>{});
        LKS_QUANT_TYPES(LKS_EXPERT_CASE)
        LKS_BANK_TYPES(LKS_EXPERT_CASE)
        LKS_EXPERT_CASE(F32, )
        LKS_EXPERT_CASE(F16, )
        LKS_EXPERT_CASE(BF16, )
#undef LKS_EXPERT_CASE
    }
}

/* Shared memory: the table, if the type has one, and then the stages. */
template <class Shape> class workspace {
  public:
    /* By a whole block, which synchronises before it widens. */
    __device__ __forceinline__ workspace() : start(shared_address(&aligned_space<uint8_t>())) {
        asm volatile("" : "+r"(start)); /* or every turn of the loop would work it out again */
        for (uint32_t entry = threadIdx.x; Shape::table_bytes > 0 && entry < LKS_IQ2_GRID_ENTRIES;
             entry += blockDim.x) {
            uint64_t bytes = iq2_grid[entry];
            auto pair = [&](int i) {
                return f16_format::pair((float)(bytes >> 16 * i & 0xFF),
                                        (float)(bytes >> (16 * i + 8) & 0xFF));
            };
            uint4 halves = {pair(0), pair(1), pair(2), pair(3)};
#pragma unroll
            for (uint32_t copy = 0; copy < 8; copy++)
                table().entries[entry][(copy + entry) % 8] = halves;
        }
    }

    __device__ iq2_table &table() const {
        return *static_cast<iq2_table *>(__cvta_shared_to_generic(start));
    }
    __device__ typename Shape::stage &stage(uint32_t index) const {
        return *static_cast<typename Shape::stage *>(
            __cvta_shared_to_generic(start + Shape::table_bytes + index * Shape::stage_bytes));
    }

  private:
    uint32_t start;
};

/* The plan is read past the L1 cache, because a kernel may do so before await_earlier_kernels. */
__device__ __forceinline__ expert_item read_item(const expert_job &job, uint32_t index) {
    const expert_item &item = job.product.plan.items[index];
    return {__ldcg(&item.expert), __ldcg(&item.first), __ldcg(&item.count)};
}

__device__ __forceinline__ const uint8_t *read_address(const uint8_t *const *addresses, uint32_t expert) {
    auto bits = __ldcg(reinterpret_cast<const unsigned long long *>(addresses) + expert);
    const uint8_t *address;
    memcpy(&address, &bits, sizeof address);
    return address;
}

template <class Shape> struct patch {
    static constexpr uint32_t turns = ceil_div(Shape::pairs, 32u);

    const expert_job &job;
    uint32_t count, first_col; /* of the pairs, and in y */
    /* The rows lie at offsets from an aligned address. Those past the expert's last repeat it. */
    const uint8_t *aligned;
    uint32_t skew, last;
    uint32_t pairs[turns], x_rows[turns]; /* A lane has every 32nd. Those past the last repeat it. */

    __device__ __forceinline__ patch(const expert_job &job, expert_item item, uint32_t matrix,
                                     uint32_t first_row)
        : job(job), count(item.count), first_col(matrix * job.rows + first_row),
          last(job.rows - 1 - first_row) {
        const uint8_t *first =
            read_address(job.addresses[matrix], item.expert) + (size_t)first_row * job.row_bytes;
#pragma unroll
        for (uint32_t turn = 0; turn < turns; turn++) {
            x_rows[turn] = item.first + min(32 * turn + threadIdx.x % 32, count - 1);
            pairs[turn] = __ldcg(job.product.plan.sorted_pairs + x_rows[turn]);
        }
#pragma unroll
        for (uint32_t turn = 0; turn < turns && job.product.pairs_per_x_row; turn++)
            x_rows[turn] = pairs[turn] / job.product.pairs_per_x_row;
        skew = (uintptr_t)first % 16;
        aligned = first - skew;
    }

    __device__ uint32_t offset(uint32_t row, uint32_t stage) const {
        return skew + min(row, last) * job.row_bytes + stage * Shape::stage_row_bytes;
    }
};

/* The rest of a row's next stages lies in the same lines. */
__device__ __forceinline__ void copy_16_and_prefetch(uint32_t shared, const void *global) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

/* One of Threads threads that copy a patch. */
template <class Shape, uint32_t Threads> class stage_copier {
  public:
    __device__ __forceinline__ explicit stage_copier(const patch<Shape> &own) : own(own) {
#pragma unroll
        for (uint32_t turn = 0; turn < x_turns; turn++)
            x_sources[turn] = shuffle(own.x_rows[turn * turn_pairs / 32], pair_in(turn) % 32) *
                                  (own.job.product.x.pitch / 8) +
                              thread % x_chunks;
#pragma unroll
        for (uint32_t turn = 0; turn < swizzle_turns; turn++) {
            x_places[turn] = decltype(Shape::stage::x)::offset(pair_in(turn), thread % x_chunks);
            asm volatile("" : "+r"(x_places[turn])); /* or every stage would work it out again */
        }
    }

    __device__ __forceinline__ void copy_weights(typename Shape::stage &to, uint32_t stage) const {
        constexpr uint32_t turn_rows = Threads / Shape::chunks;
        uint32_t first_row = thread / Shape::chunks, at = thread % Shape::chunks * 16;
        if (first_row >= turn_rows)
            return;
#pragma unroll
        for (uint32_t skip = 0; skip < Shape::rows; skip += turn_rows)
            if (skip + turn_rows <= Shape::rows || first_row + skip < Shape::rows)
                copy_16_and_prefetch(shared_address(to.weights[first_row] + at) + skip * Shape::weight_pitch,
                                     own.aligned + ((own.offset(first_row + skip, stage) + at) & ~15u));
    }

    __device__ __forceinline__ void copy_inputs(typename Shape::stage &to, uint32_t stage) const {
        const uint4 *columns = reinterpret_cast<const uint4 *>(own.job.product.x.values) + stage * x_chunks;
#pragma unroll
        for (uint32_t turn = 0; turn < x_turns; turn++)
            if (pair_in(turn) < own.count)
                copy_16(shared_address(&to.x) + x_places[turn % swizzle_turns] +
                            decltype(to.x)::offset(turn / swizzle_turns * swizzle_turns * turn_pairs, 0),
                        columns + x_sources[turn]);
    }

  private:
    static constexpr uint32_t x_chunks = Shape::stage_cols / 8, turn_pairs = Threads / x_chunks;
    static constexpr uint32_t x_turns = Shape::pairs / turn_pairs, swizzle_turns = ceil_div(8u, turn_pairs);

    const patch<Shape> &own;
    uint32_t thread = threadIdx.x % Threads;
    uint32_t x_sources[x_turns], x_places[swizzle_turns]; /* in chunks, and in bytes */

    __device__ uint32_t pair_in(uint32_t turn) const {
        return turn * turn_pairs + thread / x_chunks;
    }
};

__device__ __forceinline__ uint32_t own_row(uint32_t half) {
    return threadIdx.x / 32 * tile_rows + 8 * half + threadIdx.x % 32 / 4;
}

using tile_fragment_list = uint32_t[tile_fragments][4];

/* The 128 columns of a stage from `first` on. */
template <class Shape>
__device__ __forceinline__ void widen_tile(tile_fragment_list &a, const typename Shape::stage &from,
                                           const patch<Shape> &own, const iq2_table &table, uint32_t stage,
                                           uint32_t first) {
    uint32_t g = first / LKS_GROUP_WEIGHTS + threadIdx.x % 4;
    bool is_real = Shape::stage_cols > tile_cols || stage * tile_cols + g * LKS_GROUP_WEIGHTS < own.job.cols;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        uint32_t row = own_row(half);
        uint32_t skew = block_shape_of(Shape::type).alignment() < 16 ? own.offset(row, stage) % 16 : 0;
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

/* A warp's sums. Its lanes load what storing needs before the sums begin. */
template <class Shape> struct patch_sums {
    float sums[Shape::pair_tiles][4] = {};
    float x_scales[patch<Shape>::turns];

    __device__ __forceinline__ explicit patch_sums(const patch<Shape> &own) {
#pragma unroll
        for (uint32_t turn = 0; turn < own.turns; turn++)
            x_scales[turn] = own.job.product.x.scales[own.x_rows[turn]];
    }

    __device__ __forceinline__ void store(const patch<Shape> &own) const {
        const expert_product &product = own.job.product;
#pragma unroll
        for (uint32_t n = 0; n < 2 * Shape::pair_tiles; n++) {
            uint32_t at = n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
            float *y =
                product.y + (size_t)shuffle(own.pairs[n / 8], at % 32) * product.y_pitch + own.first_col;
            float scale = shuffle(x_scales[n / 8], at % 32);
#pragma unroll
            for (uint32_t half = 0; half < 2; half++)
                store_if(at < own.count && own_row(half) <= own.last, y + own_row(half),
                         sums[n / 2][2 * half + n % 2] * scale);
        }
    }
};

} // namespace lks::expert_stage
