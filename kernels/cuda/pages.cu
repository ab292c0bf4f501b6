/* kernels/cuda/pages.cu: the device's mirror of KV pages and checkpoints, and copies to and from the arena.
 * Copying and pinning run beside steps, so they leave the device's stream and its noted error alone. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

const slot_array &slots_of(const lks_device *device, const lks_page_move &move) {
    return move.is_checkpoint ? device->checkpoints : device->pages;
}

/* A layer range may have nothing in a page. */
void allocate_slots(lks_device *device, slot_array *slots, size_t bytes, uint32_t count) {
    *slots = {nullptr, bytes, count};
    note(device, cudaMalloc(&slots->base, max(bytes * count, size_t{1})));
}

void allocate_bounce(lks_device *device) {
    cudaFreeHost(device->lane.bounce);
    device->lane.bounce = nullptr;
    size_t bytes = max(device->pages.bytes, device->checkpoints.bytes);
    note(device, cudaMallocHost(&device->lane.bounce, max(bytes, size_t{1})));
}

cudaError_t queue_copy(const lks_device *device, const lks_page_move &move, void *pinned, bool to_host) {
    const slot_array &slots = slots_of(device, move);
    cudaStream_t stream = device->lane.stream;
    return to_host ? cudaMemcpyAsync(pinned, slots[move.slot], slots.bytes, cudaMemcpyDeviceToHost, stream)
                   : cudaMemcpyAsync(slots[move.slot], pinned, slots.bytes, cudaMemcpyHostToDevice, stream);
}

/* The event sleeps where waiting for the stream would spin. */
cudaError_t await_copies(const lks_device *device) {
    cudaError_t error = cudaEventRecord(device->lane.done, device->lane.stream);
    return error == cudaSuccess ? cudaEventSynchronize(device->lane.done) : error;
}

/* The driver never sees the host address, which another thread may be pinning just now. */
cudaError_t bounce(const lks_device *device, const lks_page_move &move, bool to_host) {
    size_t bytes = slots_of(device, move).bytes;
    if (bytes == 0)
        return cudaSuccess;
    if (!to_host)
        memcpy(device->lane.bounce, move.host, bytes);
    cudaError_t error = queue_copy(device, move, device->lane.bounce, to_host);
    if (error == cudaSuccess)
        error = await_copies(device);
    if (error == cudaSuccess && to_host)
        memcpy(move.host, device->lane.bounce, bytes);
    return error;
}

} // namespace

bool attach_pages(lks_device *device, void *, size_t page_bytes, uint32_t n_slots, lks_fault *fault) {
    copy_lane &lane = device->lane;
    allocate_slots(device, &device->pages, page_bytes, n_slots);
    note(device, cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
    note(device, cudaEventCreateWithFlags(&lane.done, cudaEventBlockingSync | cudaEventDisableTiming));
    allocate_bounce(device);
    return report(device, "allocating the KV cache", fault);
}

bool attach_state(lks_device *device, const lks_state_room *room, lks_fault *fault) {
    allocate_slots(device, &device->seats, room->seat_bytes, room->n_seats);
    allocate_slots(device, &device->checkpoints, room->checkpoint_bytes, room->n_checkpoints);
    allocate_bounce(device);
    return report(device, "allocating seats and checkpoints", fault);
}

bool copy_pages(lks_device *device, const lks_page_move *moves, uint32_t n_moves, bool to_host,
                lks_fault *fault) {
    for (uint32_t i = 0; i < n_moves; i++)
        if (moves[i].slot >= slots_of(device, moves[i]).count)
            return lks_fault_set(fault, LKS_STATUS_FAULT, "KV slot %u is past the %u there are",
                                 moves[i].slot, slots_of(device, moves[i]).count);
    cudaError_t error = cudaSetDevice(device->index);
    for (uint32_t i = 0; error == cudaSuccess && i < n_moves; i++)
        error = moves[i].is_pinned ? queue_copy(device, moves[i], moves[i].host, to_host)
                                   : bounce(device, moves[i], to_host);
    if (error == cudaSuccess)
        error = await_copies(device);
    return check(error, to_host ? "storing KV pages" : "loading KV pages", fault);
}

bool pin(lks_device *device, void *host, size_t bytes, lks_fault *fault) {
    auto *range = static_cast<allocation *>(malloc(sizeof(allocation)));
    if (!range)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory to track a pinned range");
    cudaError_t error = cudaSetDevice(device->index);
    if (error == cudaSuccess)
        error = cudaHostRegister(host, bytes, cudaHostRegisterDefault);
    if (!check(error, "pinning host memory", fault)) {
        free(range);
        return false;
    }
    *range = {device->pinned, host};
    device->pinned = range;
    return true;
}

void close_pages(lks_device *device) {
    if (device->lane.stream)
        cudaStreamDestroy(device->lane.stream);
    if (device->lane.done)
        cudaEventDestroy(device->lane.done);
    while (allocation *range = device->pinned) {
        device->pinned = range->next;
        cudaHostUnregister(range->memory);
        free(range);
    }
    cudaFreeHost(device->lane.bounce);
    for (const slot_array &slots : {device->pages, device->checkpoints, device->seats})
        cudaFree(slots.base);
}

} // namespace lks
