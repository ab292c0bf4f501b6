/* kernels/cuda/experts.cu: the steps of a layer's experts, on rows of f16. */
#include "kernels/cuda/expert_matmul.cuh"
#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

expert_rows inputs_of(const lks_device *device, const mixture &layer) {
    return {{static_cast<__half *>(device->expert_inputs), device->operand_scales},
            round_up(layer.hidden, operand_col_unit)};
}

/* Copies a row of the operand into the order that experts read. */
struct reorder {
    operand from;
    expert_rows to;

    __device__ void operator()(uint32_t row) const {
#pragma unroll 2
        for (uint32_t col = 2 * threadIdx.x; col < to.pitch; col += sweep_cols)
            *reinterpret_cast<__half2 *>(to.values + to.index(row, col)) =
                *reinterpret_cast<const __half2 *>(from.values + from.index(row, col));
    }
};

} // namespace

void route_rows(lks_device *device, const mixture &layer, const routing &job) {
    launch(device, choose_experts<reorder>, device->operand_rows, row_threads, 0, job,
           reorder{operand::of(device), inputs_of(device, layer)});
}

void run_experts(lks_device *device, const mixture &layer, const expert_plan &plan, uint32_t n_sorted,
                 const lks_experts &experts) {
    expert_rows activations = {{static_cast<__half *>(device->expert_activations), device->expert_scales},
                               round_up(layer.ffn, operand_col_unit)};
    float *outputs = device->expert_outputs;
    multiply_experts(device, {plan, inputs_of(device, layer), layer.n_chosen, outputs, layer.pitch()},
                     experts.gate, experts.up);
    swiglu_pairs(device, activations, n_sorted, {outputs, layer.pitch()}, layer.ffn, experts.limit,
                 plan.sorted_pairs);
    multiply_experts(device, {plan, activations, 0, outputs, layer.pitch(), true}, experts.down, nullptr);
}

} // namespace lks
