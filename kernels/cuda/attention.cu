/* kernels/cuda/attention.cu: picks attention's kernel. In each, a block walks all the parts of its pairs
 * and folds them, or takes one part and leaves the fold to merge_parts. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/softmax.cuh"
#include "kernels/gpu/rope.cuh"

namespace lks {

/* Narrow items read a span's keys again for every 16 pairs, which pays only while the card has room. Plain
 * code takes wide ones sooner, so that small models check both. */
uint32_t item_pairs(const lks_device *device, const lks_step *step) {
    if ((step->path.plain && step->n_rows > narrow_pairs) ||
        narrow_attention_bytes(device->shape.head_dim) > device->properties.sharedMemPerBlockOptin)
        return wide_pairs;
    uint64_t narrow = count_item_parts(device->shape, step, narrow_pairs);
    uint64_t wide = count_item_parts(device->shape, step, wide_pairs);
    if (narrow <= max(wide + wide / 4, uint64_t{3} * device->properties.multiProcessorCount))
        return narrow_pairs;
    return device->has_wgmma && step->n_rows > graph_max_rows ? hopper_pairs : wide_pairs;
}

void attention(lks_device *device, const lks_attention *attention) {
    tensor_job job = store_heads<operand>(device, attention, device->shape.n_heads);
    uint32_t pairs = job.plan.item_pairs;
    if (pairs != narrow_pairs)
        (pairs == wide_pairs ? attend_wide : attend_hopper)(device, job);
    else if (uses_hopper_code(device) && job.head_dim <= streaming_max_head_dim)
        attend_streaming(device, job);
    else
        attend_narrow(device, job);
    launch_merge(device, job);
}

} // namespace lks
