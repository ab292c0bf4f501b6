/* kernels/cuda/matmul_hopper.cu: the matmul for many rows on sm_90a. wgmma gives the bits of mma.sync.
 * One block on each SM walks patches of 128 weight rows by 128 rows of x. One thread copies; two warpgroups
 * widen their weights in registers while their previous wgmmas run. */
#include "kernels/cuda/matmul.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks {
namespace {

constexpr uint32_t math_warps = 8, threads = 32 * math_warps + 128, ring_bytes = 225 * 1024;
constexpr uint32_t x_half_bytes = wide_tile_rows * 128; /* 64 columns */
constexpr uint32_t swizzle_alignment = 1024;

/* Padded weight rows of one type. With all types in one kernel, ptxas would serialise the wgmmas. */
struct row_range {
    uint32_t first, count;
};

template <class Tile> struct ring_shape {
    static constexpr uint32_t filled_bytes = 2 * x_half_bytes + math_warps * Tile::bytes;
    static constexpr uint32_t stage_bytes = round_up(filled_bytes, swizzle_alignment);
    static constexpr uint32_t stages = ring_bytes / stage_bytes;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* One thread's place in the ring of stages. */
template <class Tile> struct pipeline {
    uint8_t *memory;
    uint32_t first_filled, first_drained;
    uint32_t stage = 0, lap = 0;

    __device__ uint8_t *current() const {
        return memory + stage * ring_shape<Tile>::stage_bytes;
    }
    __device__ uint32_t filled() const {
        return first_filled + stage * sizeof(uint64_t);
    }
    __device__ uint32_t drained() const {
        return first_drained + stage * sizeof(uint64_t);
    }
    __device__ void advance() {
        if (++stage == ring_shape<Tile>::stages)
            stage = 0, lap ^= 1;
    }
};

/* Neighbouring blocks share weights, which then come from memory once. */
template <class Body>
__device__ __forceinline__ void for_each_patch(const matmul_job &job, row_range rows, Body body) {
    uint32_t x_tiles = job.x.padded_rows() / wide_tile_rows;
    for (uint32_t patch = blockIdx.x; patch < rows.count / matrix_row_unit * x_tiles; patch += gridDim.x) {
        uint32_t first_row = rows.first + patch / x_tiles * matrix_row_unit;
        matmul_part part = job.locate(first_row);
        body(part, first_row, patch % x_tiles * wide_tile_rows);
    }
}

template <class Tile>
__device__ __forceinline__ void copy_patches(const matmul_job &job, row_range rows, pipeline<Tile> pipe) {
    for_each_patch(job, rows, [&](const matmul_part &part, uint32_t first_row, uint32_t first_x_row) {
        for (uint32_t k = 0; k < job.k_tiles; k++, pipe.advance()) {
            uint32_t filled = pipe.filled();
            await_barrier(pipe.drained(), pipe.lap ^ 1);
            arrive_expecting(filled, ring_shape<Tile>::filled_bytes);
            for (uint32_t warp = 0; warp < math_warps; warp += 2)
                copy_bulk(pipe.current() + 2 * x_half_bytes + warp * Tile::bytes,
                          part.tiles + tile_index(first_row + warp * tile_rows, k, job.k_tiles) * Tile::bytes,
                          2 * Tile::bytes, filled);
            for (uint32_t half = 0; half < 2; half++)
                copy_bulk(pipe.current() + half * x_half_bytes,
                          job.x.values +
                              job.x.index(first_x_row, (part.first_x_tile + k) * tile_cols + 64 * half),
                          x_half_bytes, filled);
        }
    });
}

template <class Tile>
__device__ __forceinline__ void sum_segment(float (&sums)[16][4], uint32_t n_k, pipeline<Tile> &pipe) {
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t in_use = 0;
#pragma unroll 1
    for (uint32_t k = 0; k < n_k; k++, pipe.advance()) {
        await_barrier(pipe.filled(), pipe.lap);
        uint64_t x = swizzled_rows(shared_address(pipe.current()));
#pragma unroll
        for (int half = 0; half < 2; half++) {
            /* Read here, so that no load targets a register that a running wgmma still needs. */
            Tile weights(pipe.current() + 2 * x_half_bytes + warp * Tile::bytes, lane);
            uint32_t a[4][4];
#pragma unroll
            for (int f = 0; f < 4; f++) {
                weights.widen(4 * half + f, a[f]);
                pin_fragment(a[f]);
            }
            begin_wgmmas();
#pragma unroll
            for (int f = 0; f < 4; f++)
                wgmma(sums, a[f], x + (half * x_half_bytes + 32 * f) / 16, k + half + f > 0);
            commit_wgmmas();
            await_wgmmas<1>();
            if (half == 0 && k > 0)
                arrive(in_use);
        }
        in_use = pipe.drained();
    }
    await_wgmmas<0>();
    pin_sums(sums);
    arrive(in_use);
}

template <class Tile>
__device__ __forceinline__ void multiply_patches(const matmul_job &job, row_range rows, pipeline<Tile> pipe) {
    for_each_patch(job, rows, [&](const matmul_part &part, uint32_t first_row, uint32_t first_x_row) {
        float totals[16][4] = {}, sums[16][4] = {};
        for (uint32_t first = 0; first < job.k_tiles; first += job.segment_tiles) {
            sum_segment(sums, min(job.segment_tiles, job.k_tiles - first), pipe);
#pragma unroll
            for (int i = 0; i < 64; i++)
                totals[i / 4][i % 4] += sums[i / 4][i % 4];
        }
        store_sums(job, part, first_row + threadIdx.x / 32 * tile_rows, first_x_row, totals);
    });
}

#endif

template <class Tile>
__global__ void __launch_bounds__(threads, 1)
    multiply(const __grid_constant__ matmul_job job, row_range rows) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ uint8_t shared[];
    __shared__ uint64_t filled[ring_shape<Tile>::stages], drained[ring_shape<Tile>::stages];
    if (threadIdx.x < ring_shape<Tile>::stages) {
        init_barrier(shared_address(filled + threadIdx.x), 1);
        init_barrier(shared_address(drained + threadIdx.x), 32 * math_warps);
    }
    __syncthreads();
    await_earlier_kernels();
    pipeline<Tile> pipe = {shared + -shared_address(shared) % swizzle_alignment, shared_address(filled),
                           shared_address(drained)};
    if (threadIdx.x >= 32 * math_warps) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 32 * math_warps)
            copy_patches(job, rows, pipe);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        multiply_patches(job, rows, pipe);
    }
#endif
}

} // namespace

void matmul_hopper(lks_device *device, const matmul_job &job) {
    for (uint32_t i = 0, first = 0; first < job.padded_rows; i++) {
        uint32_t end = job.parts[i].padded_end;
        if (end < job.padded_rows && job.parts[i + 1].type == job.parts[i].type)
            continue;
        uint32_t patches = (end - first) / matrix_row_unit * (job.x.padded_rows() / wide_tile_rows);
        with_tile_type(job.parts[i].type, [&](auto tag) {
            using Tile = typename decltype(tag)::type;
            launch(device, multiply<Tile>, min(patches, (uint32_t)device->properties.multiProcessorCount),
                   threads, ring_shape<Tile>::stages * ring_shape<Tile>::stage_bytes + swizzle_alignment, job,
                   row_range{first, end - first});
        });
        first = end;
    }
}

} // namespace lks
