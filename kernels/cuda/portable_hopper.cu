/* kernels/cuda/portable_hopper.cu: `portable`'s product of blocks of 256 and many rows on sm_90a. A weight
 * times its whole-number scale is cut into a high and a low byte, so that two chains of wgmmas sum a whole
 * block. One block on each SM walks the patches. One warpgroup unpacks, and two more multiply. */
#include "kernels/cuda/halves.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/gpu/portable/matmul.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks::portable {
namespace {

constexpr uint32_t group_threads = 128, threads = 3 * group_threads, n_stages = 2;
constexpr uint32_t patch_rows = group_threads, patch_strips = patch_rows / strip_rows;
constexpr uint32_t patch_x_rows = 112; /* the registers hold no more */
constexpr uint32_t stage_cols = wide_record::cols;

/* The minimums of a block take one wgmma, which has room for eight. */
__host__ __device__ constexpr bool is_taken(lks_type type) {
    return shape_of(type).block_cols == stage_cols &&
           !(shape_of(type).has_min && shape_of(type).scale_cols < 32);
}

__host__ __device__ uint32_t count_units(const matmul_part &part) {
    return ceil_div(part.end_strip - part.first_strip, patch_strips);
}

struct workspace {
    struct {
        swizzled<patch_rows, stage_cols / 2> high, low;
        swizzled<patch_x_rows, stage_cols / 2> x;
    } codes[n_stages];
    /* In f16, which holds them exactly. For each stage, 16 columns have the minimums times 128 and times 1,
     * and the next 16 the high and low bytes of the sums of x. */
    swizzled<patch_rows, 32 * n_stages> minimums;
    struct {
        float2 of_weights[patch_rows]; /* d and -dmin */
        float of_x[patch_rows];
    } scales[n_stages];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* Q4_K's values are small enough to multiply a whole word of them by three bits of the scale. */
__device__ constexpr uint32_t low_bits(lks_type type) {
    return type == LKS_TYPE_Q4_K ? 3 : 8;
}

struct patch {
    const matmul_part &part;
    uint32_t first_row, first_x_row;
};

/* Neighbouring blocks share weights, which then come from memory once. */
template <class Body>
__device__ __forceinline__ void for_each_patch(const matmul_job &job, uint32_t n_patches, Body body) {
    uint32_t x_tiles = ceil_div(job.x_rows, patch_x_rows);
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < n_patches; index += gridDim.x) {
        uint32_t part = 0, unit = index / x_tiles;
        while (unit >= count_units(job.parts[part]))
            unit -= count_units(job.parts[part++]);
        body(patch{job.parts[part], unit * patch_rows, index % x_tiles * patch_x_rows});
    }
}

/* The high and the low bytes of four weights. */
template <lks_type Type> __device__ __forceinline__ uint2 cut_products(uint32_t values, int scale) {
    if constexpr (low_bits(Type) == 3) {
        return {values * (scale >> 3), values * (scale & 7)};
    } else {
        auto product = [&](uint32_t i) { return dot_bytes(values, (scale & 0xFFu) << 8 * i, 0); };
        uint32_t first = __byte_perm(product(0), product(1), 0x5140),
                 second = __byte_perm(product(2), product(3), 0x5140);
        return {__byte_perm(first, second, 0x7632), __byte_perm(first, second, 0x5410)};
    }
}

/* Eight signed bytes times `gain`. */
__device__ __forceinline__ uint4 widen_bytes(uint32_t first, uint32_t second, float gain) {
    auto pair = [&](uint32_t bytes, uint32_t which) {
        __half2 biased = as_halves(__byte_perm(bytes ^ 0x80808080u, 0x64, which));
        return as_bits(
            __hmul2_rn(__hsub2_rn(biased, __float2half2_rn(1024.0f + 128.0f)), __float2half2_rn(gain)));
    };
    return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
}

/* A thread takes a weight row. */
template <lks_type Type>
__device__ __forceinline__ void share_weights(workspace &space, uint32_t stage,
                                              const packed_stage<Type> &packed) {
    uint32_t row = threadIdx.x % group_threads;
#pragma unroll
    for (uint32_t chunk = 0; chunk < stage_cols / 16; chunk++) {
        uint2 words[4];
#pragma unroll
        for (uint32_t i = 0; i < 4; i++)
            words[i] = cut_products<Type>(packed.values(chunk / 2, chunk % 2 * 4 + i, nullptr),
                                          packed.scale(16 * chunk / shape_of(Type).scale_cols));
        space.codes[stage].high.at(row, chunk) = {words[0].x, words[1].x, words[2].x, words[3].x};
        space.codes[stage].low.at(row, chunk) = {words[0].y, words[1].y, words[2].y, words[3].y};
    }
    space.scales[stage].of_weights[row] = {packed.d(0), packed.minus_dmin(0)};
    if constexpr (shape_of(Type).has_min) {
        space.minimums.at(row, 4 * stage) = widen_bytes(packed.minimums(0), packed.minimums(1), 128.0f);
        space.minimums.at(row, 4 * stage + 1) = widen_bytes(packed.minimums(0), packed.minimums(1), 1.0f);
    }
}

/* Rows past the last repeat it. */
template <lks_type Type>
__device__ __forceinline__ void unpack_patch(const matmul_job &job, const patch &own, ring_place &at) {
    workspace &space = aligned_space<workspace>();
    uint32_t thread = threadIdx.x % group_threads, chunk = thread % 16;
    uint32_t strip = own.part.first_strip + (own.first_row + thread) / strip_rows;
    segment_reader<Type> weights(job, own.part, min(strip, own.part.end_strip - 1), 0);
    auto records_of = [&](uint32_t row) {
        return reinterpret_cast<const wide_record *>(
            own.part.x.first + (size_t)min(own.first_x_row + row, job.x_rows - 1) * own.part.x.pitch);
    };
#pragma unroll 1
    for (uint32_t k = 0; k < job.cols / stage_cols; k++, at.advance()) {
        packed_stage<Type> packed = weights.read(k);
        uint4 sums = records_of(thread)[k].group_sums;
        float x_scale = records_of(thread)[k].scale;
        at.await_room();
#pragma unroll 2
        for (uint32_t row = thread / 16; row < patch_x_rows; row += group_threads / 16)
            copy_16(space.codes[at.stage].x.address(row, chunk), &records_of(row)[k].codes[chunk]);
        arrive_after_copies(at.filled());
        share_weights(space, at.stage, packed);
        space.scales[at.stage].of_x[thread] = x_scale;
        if constexpr (shape_of(Type).has_min) {
            space.minimums.at(thread, 4 * at.stage + 2) = widen_bytes(sums.x, sums.y, 1.0f);
            space.minimums.at(thread, 4 * at.stage + 3) = widen_bytes(sums.z, sums.w, 1.0f);
        }
        show_to_wgmmas();
        arrive(at.filled());
    }
}

/* Lane 4g + t has, in element [n][i], weight row 8(i / 2) + g of its warp and row 8n + 2t + i % 2 of x. */
template <class T> using warp_tile = T[patch_x_rows / 8][4];

template <class Body> __device__ __forceinline__ void for_each_element(Body body) {
#pragma unroll
    for (uint32_t e = 0; e < patch_x_rows / 2; e++)
        body(e / 4, e % 4);
}

__device__ __forceinline__ uint32_t weight_row(uint32_t i) {
    return threadIdx.x / 32 * 16 + i / 2 * 8 + threadIdx.x % 32 / 4;
}

__device__ __forceinline__ uint32_t x_row(uint32_t n, uint32_t i) {
    return 8 * n + threadIdx.x % 4 * 2 + i % 2;
}

template <bool IsHigh>
__device__ __forceinline__ void sum_bytes(warp_tile<int> &wholes, uint64_t weights, uint64_t x) {
    begin_wgmmas();
#pragma unroll
    for (uint32_t step = 0; step < stage_cols / 32; step++)
        wgmma_bytes<IsHigh>(wholes, weights + along_rows(step, patch_rows),
                            x + along_rows(step, patch_x_rows), !IsHigh || step > 0);
    commit_wgmmas();
    await_wgmmas<0>();
    pin_sums(wholes);
}

struct type_facts {
    uint32_t low_bits, lift;
    bool has_min;
};

__device__ __forceinline__ void add_stage(warp_tile<float> &sums, uint32_t stage, uint32_t first_row,
                                          type_facts type) {
    workspace &space = aligned_space<workspace>();
    const auto &scales = space.scales[stage];
    uint64_t x = swizzled_rows(space.codes[stage].x.address(0, 0));
    warp_tile<int> wholes;
    sum_bytes<true>(wholes, swizzled_rows(space.codes[stage].high.address(first_row, 0)), x);
    for_each_element([&](uint32_t n, uint32_t i) { wholes[n][i] *= 1 << type.low_bits; });
    pin_sums(wholes);
    sum_bytes<false>(wholes, swizzled_rows(space.codes[stage].low.address(first_row, 0)), x);
    if (type.lift > 0)
        for_each_element([&](uint32_t n, uint32_t i) { wholes[n][i] >>= type.lift; });
    for_each_element([&](uint32_t n, uint32_t i) {
        sums[n][i] = fmaf((float)wholes[n][i], scales.of_weights[weight_row(i)].x * scales.of_x[x_row(n, i)],
                          sums[n][i]);
    });
    if (!type.has_min)
        return;
    warp_tile<float> weighed;
    pin_sums(sums);
    begin_wgmmas();
    wgmma<f16_format, in_rows>(
        weighed, swizzled_rows(space.minimums.address(first_row, 0)) + along_rows(2 * stage),
        swizzled_rows(space.minimums.address(0, 0)) + along_rows(2 * stage + 1), false);
    commit_wgmmas();
    await_wgmmas<0>();
    pin_sums(weighed);
    for_each_element([&](uint32_t n, uint32_t i) {
        sums[n][i] =
            fmaf(weighed[n][i], scales.of_weights[weight_row(i)].y * scales.of_x[x_row(n, i)], sums[n][i]);
    });
}

__device__ __forceinline__ void store_totals(const matmul_job &job, const patch &own,
                                             const warp_tile<float> &totals) {
    output_column columns[2] = {{job, own.part, own.first_row + weight_row(0)},
                                {job, own.part, own.first_row + weight_row(2)}};
    auto is_real = [&](uint32_t n, uint32_t i) {
        return columns[i / 2].y && own.first_x_row + x_row(n, i) < job.x_rows;
    };
    auto address = [&](uint32_t n, uint32_t i) {
        return columns[i / 2].y + (size_t)(own.first_x_row + x_row(n, i)) * job.y_cols;
    };
    warp_tile<float> before = {};
    if (job.accumulate)
        for_each_element(
            [&](uint32_t n, uint32_t i) { before[n][i] = load_if(is_real(n, i), address(n, i)); });
    for_each_element([&](uint32_t n, uint32_t i) {
        store_if(is_real(n, i), address(n, i), columns[i / 2].result(totals[n][i], before[n][i]));
    });
}

__device__ __forceinline__ void multiply_patch(const matmul_job &job, const patch &own, ring_place &at,
                                               uint32_t group) {
    type_facts type = {};
    with_type(own.part.type, [&](auto tag) {
        constexpr lks_type known = decltype(tag)::value;
        type = {low_bits(known), packed_stage<known>::lift, shape_of(known).has_min};
    });
    warp_tile<float> totals = {};
#pragma unroll 1
    for (uint32_t col = 0; col < job.cols;) {
        warp_tile<float> sums = {};
#pragma unroll 1
        for (uint32_t end = min(col + segment_cols(job.cols), job.cols); col < end; col += stage_cols) {
            at.await_filled();
            show_to_wgmmas();
            add_stage(sums, at.stage, group * patch_rows / 2, type);
            arrive(at.drained());
            at.advance();
        }
        for_each_element([&](uint32_t n, uint32_t i) { totals[n][i] += sums[n][i]; });
    }
    store_totals(job, own, totals);
}

#endif

__global__ void __launch_bounds__(threads, 1)
    multiply(const __grid_constant__ matmul_job job, uint32_t n_patches) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[n_stages];
    ring_place at(barriers, n_stages, 2 * group_threads, 2 * group_threads);
    __syncthreads();
    await_earlier_kernels();
    uint32_t group = warp_index() / 4;
    if (group == 2) {
        shrink_registers_to<88>();
        for_each_patch(job, n_patches, [&](const patch &own) {
            with_type(own.part.type, [&](auto tag) {
                if constexpr (is_taken(decltype(tag)::value))
                    unpack_patch<decltype(tag)::value>(job, own, at);
            });
        });
        commit_copies();
        await_copies<0>();
    } else {
        grow_registers_to<208>();
        for_each_patch(job, n_patches, [&](const patch &own) { multiply_patch(job, own, at, group); });
    }
#endif
}

} // namespace

bool multiply_on_hopper(lks_device *device, const matmul_job &job, uint32_t n_parts) {
    uint32_t n_patches = 0;
    for (uint32_t i = 0; i < n_parts; i++) {
        if (!is_taken(job.parts[i].type))
            return false;
        n_patches += count_units(job.parts[i]) * ceil_div(job.x_rows, patch_x_rows);
    }
    if (!has_hopper_code(multiply))
        return false;
    launch(device, multiply, min(n_patches, (uint32_t)device->properties.multiProcessorCount), threads,
           aligned_bytes<workspace>, job, n_patches);
    return true;
}

} // namespace lks::portable
