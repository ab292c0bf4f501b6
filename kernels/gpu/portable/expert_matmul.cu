/* kernels/gpu/portable/expert_matmul.cu: products with experts, which lie as the file has them. A block takes
 * a strip of one item's expert, and its warps share out the segments. */
#include "kernels/gpu/experts.cuh"
#include "kernels/gpu/portable/operand.cuh"
#include "kernels/gpu/portable/ops.cuh"
#include "kernels/gpu/portable/product.cuh"
#include "kernels/quant/iq2_grid.h"

namespace lks::portable {
namespace {

constexpr uint32_t most_pairs = 16; /* of an item */

__device__ const uint64_t iq2_grid[LKS_IQ2_GRID_ENTRIES] = LKS_IQ2_GRID;

struct expert_job {
    expert_plan plan;
    record_rows x;
    uint32_t pairs_per_x_row; /* 0: x has a row for each of the sorted pairs */
    float *y;                 /* [pair][y_pitch], with the outputs of two banks side by side */
    uint32_t y_pitch;
    const uint8_t *const *addresses[2];
    uint32_t rows, cols, row_bytes;
};

/* Brings each lane its own row's stage. The warp reads the aligned chunks around the stages with neighbouring
 * lanes on neighbouring chunks, and sorts them out through shared memory. */
template <lks_type Type> struct strip_reader {
    static constexpr uint32_t stage_bytes = shape_of(Type).bytes(), block_bytes = shape_of(Type).block_bytes;
    static constexpr uint32_t alignment = block_bytes % 16 == 0 ? 16 : block_bytes & -block_bytes;
    static constexpr uint32_t chunks = ceil_div(stage_bytes + 16 - alignment, 16u);
    static constexpr uint32_t pitch =
        4 * chunks + 1; /* in words; odd, so that rows start in different banks */
    static constexpr uint32_t own_chunks = strip_rows * pitch / 4;
    static constexpr uint32_t room_chunks = own_chunks > batch_chunks ? own_chunks : batch_chunks;
    static constexpr uint32_t warps =
        room_chunks <= 232 ? max_segments : max_segments / 2; /* within 48 KiB */
    static_assert(16 * chunks <= LKS_EXPERT_OVERREAD);

    const uint8_t *aligned;
    uint32_t skew, row_bytes;

    __device__ strip_reader(const uint8_t *strip, uint32_t row_bytes)
        : aligned(strip - (uintptr_t)strip % 16), skew((uintptr_t)strip % 16), row_bytes(row_bytes) {}

    __device__ __forceinline__ packed_stage<Type> read(uint32_t stage, uint32_t *room) const {
        uint32_t lane = threadIdx.x % 32, start = skew + stage * stage_bytes;
        uint4 carried[chunks];
#pragma unroll
        for (uint32_t i = 0, n = lane; i < chunks; i++, n += 32)
            carried[i] =
                reinterpret_cast<const uint4 *>(aligned)[(start + n / chunks * row_bytes) / 16 + n % chunks];
        sync_warp();
#pragma unroll
        for (uint32_t i = 0, n = lane; i < chunks; i++, n += 32) {
            uint32_t *to = room + 4 * n + n / chunks;
            to[0] = carried[i].x, to[1] = carried[i].y, to[2] = carried[i].z, to[3] = carried[i].w;
        }
        sync_warp();
        uint32_t offset = (start + lane * row_bytes) % 16;
        const uint32_t *from = room + lane * pitch + offset / 4;
        packed_stage<Type> own;
#pragma unroll
        for (uint32_t i = 0; i < shape_of(Type).words(); i++)
            own.words[i] = alignment >= 4
                               ? from[i]
                               : (uint32_t)(((uint64_t)from[i + 1] << 32 | from[i]) >> offset % 4 * 8);
        return own;
    }
};

template <lks_type Type>
__global__ void LKS_BOUNDS(32 * strip_reader<Type>::warps, 2) multiply(LKS_IN_PLACE expert_job job) {
    using reader = strip_reader<Type>;
    __shared__ uint4 rooms[reader::warps][reader::room_chunks];
    __shared__ float sums[max_segments][most_pairs][strip_rows];
    __shared__ uint64_t grid[Type == LKS_TYPE_IQ2_XXS ? LKS_IQ2_GRID_ENTRIES : 1];
    __shared__ uint32_t pairs[most_pairs], x_rows[most_pairs];
    uint32_t warp = threadIdx.x / 32, n_warps = blockDim.x / 32, n_segments = count_segments(job.cols);
    if constexpr (Type == LKS_TYPE_IQ2_XXS)
        for (uint32_t i = threadIdx.x; i < LKS_IQ2_GRID_ENTRIES; i += blockDim.x)
            grid[i] = iq2_grid[i];
    await_earlier_kernels();
    expert_item item = job.plan.items[blockIdx.z];
    if (item.count == 0)
        return;
    reader weights(job.addresses[blockIdx.y][item.expert] + (size_t)blockIdx.x * strip_rows * job.row_bytes,
                   job.row_bytes);
    if (warp == 0)
        prefetch_range(weights.aligned, strip_rows * job.row_bytes);
    if (threadIdx.x < item.count) {
        uint32_t pair = pairs[threadIdx.x] = job.plan.sorted_pairs[item.first + threadIdx.x];
        x_rows[threadIdx.x] = job.pairs_per_x_row ? pair / job.pairs_per_x_row : item.first + threadIdx.x;
    }
    sync_block();

    auto unpack = [&](uint32_t stage) {
        uint32_t n_blocks = (job.cols - stage * shape_of(Type).cols()) / shape_of(Type).block_cols;
        return stage_of<Type>(weights.read(stage, reinterpret_cast<uint32_t *>(rooms[warp])), n_blocks, grid);
    };
#pragma unroll 1
    for (uint32_t segment = warp; segment < n_segments; segment += n_warps)
        sum_segment<stage_of<Type>>(
            sums[segment], rooms[warp], {shape_of(Type).cols(), job.cols, segment}, item.count, unpack,
            [&](uint32_t i) { return job.x.first + (size_t)x_rows[i] * job.x.pitch; });
    start_next_kernel();
    sync_block();
    float *y = job.y + blockIdx.y * job.rows + blockIdx.x * strip_rows + threadIdx.x % 32;
    for (uint32_t i = warp; i < item.count; i += n_warps)
        y[(size_t)pairs[i] * job.y_pitch] = add_segments(sums, n_segments, i);
}

/* `second` is NULL, or has the type and shape of `first`. */
void multiply_banks(lks_device *device, expert_job job, const lks_bank &first, const lks_bank *second) {
    job.addresses[0] = first.addresses, job.addresses[1] = second ? second->addresses : nullptr;
    job.rows = first.rows, job.cols = first.cols,
    job.row_bytes = (uint32_t)lks_row_bytes(first.type, first.cols);
    dim3 grid(job.rows / strip_rows, second ? 2 : 1, job.plan.n_items);
    switch (first.type) {
#define LKS_EXPERT_CASE(name, ...)                                                                           \
    case LKS_TYPE_##name:                                                                                    \
        return launch(device, multiply<LKS_TYPE_##name>, grid,                                               \
                      32 * min(strip_reader<LKS_TYPE_##name>::warps, count_segments(job.cols)), 0, job);
        LKS_QUANT_TYPES(LKS_EXPERT_CASE)
        LKS_BANK_TYPES(LKS_EXPERT_CASE)
        LKS_EXPERT_CASE(F32, )
        LKS_EXPERT_CASE(F16, )
        LKS_EXPERT_CASE(BF16, )
#undef LKS_EXPERT_CASE
    }
}

/* Experts read the operand as it is. */
struct leave_alone {
    __device__ void operator()(uint32_t) const {}
};

} // namespace

void route_rows(lks_device *device, const mixture &, const routing &job) {
    launch(device, choose_experts<leave_alone>, device->operand_rows, row_threads, 0, job, leave_alone{});
}

uint32_t expert_pairs(const lks_device *, uint32_t, uint32_t) {
    return most_pairs;
}

void run_experts(lks_device *device, const mixture &layer, const expert_plan &plan, uint32_t n_sorted,
                 const lks_experts &experts) {
    float *outputs = device->expert_outputs;
    auto product = [&](record_rows x, uint32_t pairs_per_x_row, uint32_t first_col) {
        return expert_job{plan, x, pairs_per_x_row, outputs + first_col, layer.pitch(), {}, 0, 0, 0};
    };
    auto from_operand = [&](const lks_bank &bank, uint32_t first_col) {
        return product(operand_for(device, bank.type, layer.hidden), layer.n_chosen, first_col);
    };
    bool is_joint = experts.gate->type == experts.up->type;
    multiply_banks(device, from_operand(*experts.gate, 0), *experts.gate, is_joint ? experts.up : nullptr);
    if (!is_joint)
        multiply_banks(device, from_operand(*experts.up, layer.ffn), *experts.up, nullptr);
    operand activations = {static_cast<float *>(device->expert_activations),
                           round_up(layer.ffn, operand_col_unit), n_sorted};
    launch_swiglu(device, activations, n_sorted, {outputs, layer.pitch()}, layer.ffn, experts.limit,
                  plan.sorted_pairs);
    record_rows x = form_for(device, experts.down->type, activations, layer.ffn, device->expert_int8, false);
    multiply_banks(device, product(x, 0, 0), *experts.down, nullptr);
}

} // namespace lks::portable
