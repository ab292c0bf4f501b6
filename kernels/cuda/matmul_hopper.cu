/* kernels/cuda/matmul_hopper.cu: the matmul for many rows on sm_90a.
 * One block on each SM walks patches of 128 weight rows by 128 rows of x. One thread copies. Two warpgroups
 * take turns: one widens its weights and stores some of its previous patch while the other multiplies. */
#include "kernels/cuda/patch.cuh"

namespace lks {
namespace {

constexpr uint32_t threads = 32 * math_warps + 128, ring_bytes = 225 * 1024;
constexpr uint32_t x_half_bytes = wide_tile_rows * 128; /* 64 columns */

/* Padded weight rows of one type. With all types in one kernel, ptxas would serialise the wgmmas. */
struct row_range {
    uint32_t first, count;
    uint32_t cluster; /* 2 where neighbouring blocks share their copies of x */
};

template <class Tile> struct ring {
    struct alignas(swizzle_alignment) stage {
        uint8_t x[2][x_half_bytes], weights[math_warps][Tile::bytes];
    };
    static constexpr uint32_t n_stages = ring_bytes / sizeof(stage);

    stage stages[n_stages];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ uint32_t count_patches(const matmul_job &job, row_range rows) {
    return rows.count / matrix_row_unit * (job.x.padded_rows() / wide_tile_rows);
}

/* Neighbouring clusters share weights, which then come from memory once. */
template <class Body>
__device__ __forceinline__ void for_each_patch(const matmul_job &job, row_range rows, Body body) {
    uint32_t x_tiles = job.x.padded_rows() / wide_tile_rows;
    for (uint32_t patch = blockIdx.x; patch < count_patches(job, rows); patch += gridDim.x) {
        uint32_t group = patch / rows.cluster, unit = group / x_tiles * rows.cluster + patch % rows.cluster;
        uint32_t first_row = rows.first + unit * matrix_row_unit;
        matmul_part part = job.locate(first_row);
        body(part, first_row, group % x_tiles * wide_tile_rows);
    }
}

template <class Tile>
__device__ __forceinline__ void copy_patches(const matmul_job &job, row_range rows, ring_place at) {
    for_each_patch(job, rows, [&](const matmul_part &part, uint32_t first_row, uint32_t first_x_row) {
        for (uint32_t k = 0; k < job.k_tiles; k++, at.advance()) {
            auto &to = aligned_space<ring<Tile>>().stages[at.stage];
            auto x_half = [&](uint32_t half) { return half_of_x(job, part, first_x_row, k, half); };
            at.await_room();
            arrive_expecting(at.filled(), sizeof to.x + sizeof to.weights);
            for (uint32_t warp = 0; warp < math_warps; warp += 2)
                copy_bulk(to.weights[warp],
                          part.tiles + tile_index(first_row + warp * tile_rows, k, job.k_tiles) * Tile::bytes,
                          2 * Tile::bytes, at.filled());
            if (rows.cluster == 2)
                copy_bulk_to_pair(to.x[blockIdx.x % 2], x_half(blockIdx.x % 2), x_half_bytes, at.filled());
            for (uint32_t half = 0; half < 2 && rows.cluster == 1; half++)
                copy_bulk(to.x[half], x_half(half), x_half_bytes, at.filled());
        }
    });
    /* The block must outlive its neighbour's last signals. */
    for (uint32_t i = 0; i < ring<Tile>::n_stages; i++, at.advance())
        at.await_room();
}

/* A warp's totals. Once they are whole, they leave in slices of 16 rows of x. */
class patch_totals {
  public:
    __device__ __forceinline__ void add(const matmul_job &job, const float (&sums)[16][4], bool is_first) {
        store_rest(job);
#pragma unroll
        for (int i = 0; i < 64; i++)
            totals[i / 4][i % 4] = (is_first ? 0.0f : totals[i / 4][i % 4]) + sums[i / 4][i % 4];
    }

    __device__ __forceinline__ void begin_storing(const matmul_job &job, const matmul_part &part,
                                                  uint32_t first_row, uint32_t first_x_row) {
        uint32_t lane = threadIdx.x % 32, row = first_row + threadIdx.x / 32 * tile_rows + lane / 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            output_column column(job, part, row + 8 * half);
            scales[half] = column.scale, biases[half] = column.bias, x_ends[half] = column.y ? job.x.rows : 0;
        }
        x_row = first_x_row + lane % 4 * 2, slices_left = n_slices;
        y = job.y + (size_t)x_row * job.y_cols + part.first_col + row;
        load(job);
    }

    __device__ __forceinline__ void store_slice(const matmul_job &job) {
        if (slices_left == 0)
            return;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            float2 pair = x_scales[i / 4];
            float total = totals[i / 4][i % 4];
#pragma unroll
            for (uint32_t slice = 1; slice < n_slices; slice++)
                total = slices_left == n_slices - slice ? totals[2 * slice + i / 4][i % 4] : total;
            store_if(is_real(i), address(job, i),
                     output_column::result(total, scales[i / 2 % 2], biases[i / 2 % 2],
                                           {i % 2 ? pair.y : pair.x, before[i]}));
        }
        x_row += 16, y += 16 * job.y_cols;
        if (--slices_left > 0)
            load(job);
    }

    __device__ __forceinline__ void store_rest(const matmul_job &job) {
#pragma unroll 1
        while (slices_left > 0)
            store_slice(job);
    }

  private:
    static constexpr uint32_t n_slices = wide_tile_rows / 16;

    float totals[16][4] = {};
    float scales[2] = {}, biases[2] = {}, before[8] = {}, *y = nullptr;
    float2 x_scales[2] = {};
    uint32_t x_row = 0, x_ends[2] = {}, slices_left = 0;

    /* i counts through the 8 totals of a slice. */
    __device__ bool is_real(int i) const {
        return x_row + i / 4 * 8 + i % 2 < x_ends[i / 2 % 2];
    }
    __device__ float *address(const matmul_job &job, int i) const {
        return y + (i / 4 * 8 + i % 2) * job.y_cols + i / 2 % 2 * 8;
    }

    __device__ __forceinline__ void load(const matmul_job &job) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            x_scales[i] = *reinterpret_cast<const float2 *>(job.x.scales + x_row + 8 * i);
        if (!job.accumulate)
            return;
#pragma unroll
        for (int i = 0; i < 8; i++)
            before[i] = load_if(is_real(i), address(job, i));
    }
};

__device__ __forceinline__ void prefetch_residuals(const matmul_job &job, const matmul_part &part,
                                                   uint32_t first_row, uint32_t first_x_row) {
#pragma unroll
    for (uint32_t line = threadIdx.x; line < 4 * wide_tile_rows; line += 32 * math_warps) {
        uint32_t x_row = first_x_row + line / 4, row = first_row + line % 4 * 32;
        if (job.accumulate && x_row < job.x.rows && row < part.rows)
            prefetch(job.y + (size_t)x_row * job.y_cols + part.first_col + row);
    }
}

/* A warp's tiles, each of which is read while the one before is multiplied. */
template <class Tile> class tile_feed {
  public:
    __device__ __forceinline__ tile_feed(ring_place first, uint32_t count, uint32_t cluster)
        : at(first), left(count), cluster(cluster), stages(shared_address(&aligned_space<ring<Tile>>())),
          next(take()) {
        /* Or the compiler would work these out again in every turn of the loop. */
        asm volatile("" : "+r"(stages), "+r"(at.first_barriers));
    }

    template <class Meanwhile>
    __device__ __forceinline__ void multiply(float (&sums)[16][4], bool keep, Meanwhile meanwhile) {
        uint32_t drained = at.drained();
        start_products<tile_fragments>(sums, next, 0, stage(), keep);
        if (--left > 0)
            at.advance();
        if (!is_fragments)
            next = take();
        meanwhile();
        await_wgmmas<0>();
        pin_sums(sums);
        if (threadIdx.x % 32 < cluster)
            arrive_in_block(threadIdx.x % 32, drained);
        if (is_fragments)
            next = take();
    }

  private:
    /* Floats need no widening, so a running wgmma reads the registers that they are loaded to. */
    static constexpr bool is_fragments = Tile::bytes == tile_layout{}.bytes();
    using stage_type = typename ring<Tile>::stage;
    ring_place at;
    uint32_t left, cluster, stages;
    Tile next;

    __device__ uint32_t stage() const {
        return stages + at.stage * sizeof(stage_type);
    }

    __device__ __forceinline__ Tile take() const {
        at.await_filled();
        return {static_cast<const stage_type *>(__cvta_shared_to_generic(stage()))->weights[threadIdx.x / 32],
                threadIdx.x % 32};
    }
};

template <class Tile>
__device__ __forceinline__ void multiply_patches(const matmul_job &job, row_range rows, ring_place first) {
    tile_feed<Tile> tiles(first, ceil_div(count_patches(job, rows) - blockIdx.x, gridDim.x) * job.k_tiles,
                          rows.cluster);
    patch_totals totals;
    float sums[16][4] = {};
    for_each_patch(job, rows, [&](const matmul_part &part, uint32_t first_row, uint32_t first_x_row) {
#pragma unroll 1
        for (uint32_t first_k = 0; first_k < job.k_tiles; first_k += job.segment_tiles) {
            uint32_t n_k = min(job.segment_tiles, job.k_tiles - first_k);
            asm volatile("" : "+r"(n_k));
            if (first_k + n_k == job.k_tiles)
                prefetch_residuals(job, part, first_row, first_x_row);
#pragma unroll 1
            for (uint32_t k = 0; k < n_k; k++)
                tiles.multiply(sums, k > 0, [&] { totals.store_slice(job); });
            totals.add(job, sums, first_k == 0);
        }
        totals.begin_storing(job, part, first_row, first_x_row);
    });
    totals.store_rest(job);
}

#endif

template <class Tile>
__global__ void __launch_bounds__(threads, 1)
    multiply(const __grid_constant__ matmul_job job, row_range rows) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[ring<Tile>::n_stages];
    ring_place first(barriers, ring<Tile>::n_stages, 1, rows.cluster * math_warps);
    sync_cluster();
    await_earlier_kernels();
    if (threadIdx.x >= 32 * math_warps) {
        shrink_registers_to<40>();
        if (threadIdx.x == 32 * math_warps)
            copy_patches<Tile>(job, rows, first);
    } else {
        grow_registers_to<232>();
        multiply_patches<Tile>(job, rows, first);
    }
#endif
}

} // namespace

void matmul_hopper(lks_device *device, const matmul_job &job) {
    for (uint32_t i = 0, first = 0; first < job.padded_rows; i++) {
        uint32_t end = job.parts[i].padded_end;
        if (end < job.padded_rows && job.parts[i + 1].type == job.parts[i].type)
            continue;
        uint32_t units = (end - first) / matrix_row_unit, x_tiles = job.x.padded_rows() / wide_tile_rows;
        uint32_t cluster = units % 2 == 0 && !job.is_grouped() ? 2 : 1;
        uint32_t blocks = min(units * x_tiles, device->properties.multiProcessorCount / cluster * cluster);
        with_tile_type(job.parts[i].type, [&](auto tag) {
            using Tile = typename decltype(tag)::type;
            launch(device, multiply<Tile>, {blocks, cluster}, threads, aligned_bytes<ring<Tile>>, job,
                   row_range{first, end - first, cluster});
        });
        first = end;
    }
}

} // namespace lks
