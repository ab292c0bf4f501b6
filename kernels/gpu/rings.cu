/* kernels/gpu/rings.cu: carries rows from a step into seats and checkpoints, and back. */
#include "kernels/gpu/rings.cuh"

#include "kernels/gpu/lanes.cuh"
#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr uint32_t threads = 256, blocks_per_ring = 32, most_span_blocks = 16;

struct ring_list {
    lks_ring rings[LKS_MAX_RINGS];
};

/* A thread has the same words of every row, so one copy may follow another without a barrier. */
__device__ void copy_words(float *to, const float *from, uint32_t count) {
    constexpr uint32_t in_flight = 8;
    for (uint32_t first = threadIdx.x; first < count; first += in_flight * threads) {
        float words[in_flight];
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++)
            words[i] = from && first + i * threads < count ? from[first + i * threads] : 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < in_flight; i++)
            if (first + i * threads < count)
                to[first + i * threads] = words[i];
    }
}

/* One block has all that passes through an index of the ring, so the old row is saved before it is replaced.
 */
__device__ void keep_index(const sequence_state &state, const lks_ring &ring, const span_plan &span,
                           uint32_t index) {
    uint32_t size = lks_ring_rows(ring.reach), end = span.position + span.n_rows, save_at = span.save_at;
    auto rows_back = [&](uint32_t from) { return (from + size - 1 - index) % size + 1; };
    if (uint32_t back = rows_back(save_at); back <= min(ring.n_saved, save_at))
        copy_words(state.saved_row(ring, span.saved, save_at, save_at - back),
                   state.ring_row(ring, span, save_at - back), ring.width);
    if (uint32_t back = rows_back(end); back <= min(span.n_rows + (span.restored ? ring.n_saved : 0), end))
        copy_words(state.seat_row(ring, span, end - back), state.ring_row(ring, span, end - back),
                   ring.width);
}

__global__ void __launch_bounds__(threads)
    keep(LKS_IN_PLACE sequence_state state, LKS_IN_PLACE ring_list list) {
    start_next_kernel();
    const lks_ring &ring = list.rings[blockIdx.y];
    uint32_t n_spans = state.plan.header->n_spans;
    span_plan span = state.plan.spans[blockIdx.z < n_spans ? blockIdx.z : 0];
    await_earlier_kernels();
    for (uint32_t s = blockIdx.z; s < n_spans; s += gridDim.z) {
        if (s != blockIdx.z)
            span = state.plan.spans[s];
        for (uint32_t index = blockIdx.x; index < lks_ring_rows(ring.reach); index += gridDim.x)
            keep_index(state, ring, span, index);
    }
}

__global__ void __launch_bounds__(threads)
    copy_previous(float *y, LKS_IN_PLACE sequence_state state, lks_ring ring) {
    start_next_kernel();
    span_plan span = state.span_of(blockIdx.x);
    uint32_t position = state.plan.rows[blockIdx.x].position;
    await_earlier_kernels();
    copy_words(y + (size_t)blockIdx.x * ring.width,
               position ? state.ring_row(ring, span, position - 1) : nullptr, ring.width);
}

} // namespace

bool ring_fits(lks_device *device, const lks_ring &ring) {
    size_t row_bytes = ring.width * sizeof(float);
    bool fits = device->seats.count > 0 && ring.n_saved <= lks_ring_rows(ring.reach) &&
                ring.seat_offset + lks_ring_rows(ring.reach) * row_bytes <= device->seats.bytes &&
                ring.checkpoint_offset + ring.n_saved * row_bytes <= device->checkpoints.bytes;
    if (!fits)
        refuse(device, "a ring does not fit its seat or checkpoint");
    return fits;
}

void keep_rows(lks_device *device, const lks_ring *rings, uint32_t count) {
    if (count > LKS_MAX_RINGS)
        return refuse(device, "too many rings in one operation");
    ring_list list = {};
    for (uint32_t i = 0; i < count; i++)
        if (!ring_fits(device, list.rings[i] = rings[i]))
            return;
    if (device->plan.n_rows > 0)
        launch(device, keep, dim3(blocks_per_ring, count, min(device->plan.n_rows, most_span_blocks)),
               threads, 0, current_state(device), list);
}

void previous_rows(lks_device *device, float *y, const lks_ring *ring) {
    if (ring_fits(device, *ring))
        launch(device, copy_previous, device->plan.n_rows, threads, 0, y, current_state(device), *ring);
}

} // namespace lks
