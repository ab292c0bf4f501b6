/* kernels/cuda/expert_hopper.cu: the experts' matmul on sm_90a. As many blocks as the card holds walk the
 * patches. Some warps only copy. The others do not wait for each other, so some widen while others multiply.
 */
#include "kernels/cuda/expert_stage.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "kernels/cuda/bulk_copy.cuh"
#include "kernels/cuda/wgmma.cuh"
#endif

namespace lks::expert_stage {
namespace {

template <class Shape> constexpr uint32_t copying_threads = Shape::is_wide ? 128 : 64;
template <class Shape> constexpr uint32_t all_warps = Shape::warps + copying_threads<Shape> / 32;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/* A stage is drained at a named barrier, which costs a warp one arrival and not one for each lane. */
constexpr uint32_t first_drained_barrier = 1;

/* Neighbouring blocks share an item's inputs. */
template <class Shape, class Body>
__device__ __forceinline__ void for_each_patch(const expert_job &job, Body body) {
    uint32_t per_matrix = ceil_div(job.rows, Shape::rows), per_item = per_matrix * job.n_matrices;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < job.product.plan.n_items * per_item; index += gridDim.x) {
        expert_item item = read_item(job, index / per_item);
        if (item.count == 0)
            return;
        body(patch<Shape>(job, item, index % per_item / per_matrix, index % per_matrix * Shape::rows));
    }
}

template <class Shape>
__device__ __forceinline__ void copy_patches(const expert_job &job, workspace<Shape> space, ring_place at) {
    bool has_lapped = false;
    auto await_room = [&] {
        has_lapped |= at.lap;
        if (has_lapped)
            sync_warps(first_drained_barrier + at.stage, all_warps<Shape>);
    };
    for_each_patch<Shape>(job, [&](const patch<Shape> &own) {
        stage_copier<Shape, copying_threads<Shape>> copier(own);
#pragma unroll 1
        for (uint32_t stage = 0; stage * Shape::stage_cols < job.cols; stage++, at.advance()) {
            await_room();
            copier.copy_weights(space.stage(at.stage), stage);
            await_earlier_kernels();
            copier.copy_inputs(space.stage(at.stage), stage);
            arrive_after_copies(at.filled());
        }
    });
    for (uint32_t i = 0; i < Shape::stages; i++, at.advance())
        await_room();
}

/* On the first 8 * Tiles pairs. */
template <uint32_t Tiles>
__device__ __forceinline__ void multiply_pairs(float (&all)[wide_pairs / 8][4], const tile_fragment_list &a,
                                               uint64_t x) {
    auto &sums = reinterpret_cast<float(&)[Tiles][4]>(all);
    begin_wgmmas();
#pragma unroll
    for (uint32_t f = 0; f < tile_fragments; f++)
        wgmma<f16_format, in_rows>(sums, a[f], x + along_rows(f), true);
    commit_wgmmas();
    await_wgmmas<0>();
    pin_sums(sums);
}

template <class Inputs>
__device__ __forceinline__ void multiply_wide_tile(float (&sums)[wide_pairs / 8][4], tile_fragment_list &a,
                                                   Inputs &x, uint32_t first, uint32_t n_pairs) {
    uint64_t rows = swizzled_rows(x.address(0, first / 8));
#pragma unroll
    for (auto &fragment : a)
        pin_fragment(fragment);
    if (n_pairs <= 32)
        multiply_pairs<4>(sums, a, rows);
    else if (n_pairs <= 48)
        multiply_pairs<6>(sums, a, rows);
    else
        multiply_pairs<8>(sums, a, rows);
}

template <class Shape>
__device__ __forceinline__ void multiply_patches(const expert_job &job, workspace<Shape> space,
                                                 ring_place at) {
    for_each_patch<Shape>(job, [&](const patch<Shape> &own) {
        await_earlier_kernels();
        patch_sums<Shape> result(own);
        uint32_t count = shuffle(own.count, 0); /* so that the compiler knows that the lanes agree */
#pragma unroll 1
        for (uint32_t stage = 0; stage * Shape::stage_cols < job.cols; stage++, at.advance()) {
            auto &now = space.stage(at.stage);
            at.await_filled();
            if (Shape::is_wide)
                show_to_wgmmas();
#pragma unroll
            for (uint32_t first = 0; first < Shape::stage_cols; first += tile_cols) {
                tile_fragment_list a;
                widen_tile(a, now, own, space.table(), stage, first);
                if constexpr (Shape::is_wide)
                    multiply_wide_tile(result.sums, a, now.x, first, count);
                else
                    multiply_tile(result.sums, a, now.x, first, count);
            }
            signal_warps(first_drained_barrier + at.stage, all_warps<Shape>);
        }
        result.store(own);
    });
}

#endif

template <class Shape>
__global__ void __launch_bounds__(32 * all_warps<Shape>, Shape::sharers)
    multiply(const __grid_constant__ expert_job job) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    __shared__ stage_barriers barriers[Shape::stages];
    workspace<Shape> space;
    ring_place first(barriers, Shape::stages, copying_threads<Shape>, 1);
    __syncthreads();
    if (!job.product.is_plan_ready)
        await_earlier_kernels();
    start_next_kernel(); /* only now, for the sake of the next product's is_plan_ready */
    if (warp_index() >= Shape::warps)
        copy_patches(job, space, first);
    else
        multiply_patches(job, space, first);
    await_earlier_kernels();
#endif
}

} // namespace

void multiply_on_hopper(lks_device *device, lks_type type, const expert_job &job) {
    with_shape(type, job.product.plan.item_pairs, [&](auto tag) {
        using Shape = decltype(tag);
        uint32_t patches = ceil_div(job.rows, Shape::rows) * job.n_matrices * job.product.plan.n_items;
        /* With less memory, blocks could crowd onto the SMs that are free first. */
        launch(device, multiply<Shape>, min(patches, Shape::sharers * device->properties.multiProcessorCount),
               32 * all_warps<Shape>, max(Shape::shared_bytes, narrow_shared_bytes), job);
    });
}

} // namespace lks::expert_stage
