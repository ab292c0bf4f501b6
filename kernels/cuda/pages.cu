/* kernels/cuda/pages.cu: the device's mirror of KV pages, and copies to and from the arena.
 * Copying and pinning run beside steps, so they leave the device's stream and its noted error alone. */
#include <stdlib.h>
#include <string.h>

#include "kernels/cuda/ops.cuh"

namespace lks {
namespace {

cudaError_t queue_copy(const lks_device *device, uint32_t slot, void *pinned, bool to_host) {
    void *page = device->pages + slot * device->page_bytes;
    cudaStream_t stream = device->lane.stream;
    return to_host ? cudaMemcpyAsync(pinned, page, device->page_bytes, cudaMemcpyDeviceToHost, stream)
                   : cudaMemcpyAsync(page, pinned, device->page_bytes, cudaMemcpyHostToDevice, stream);
}

/* The event sleeps where waiting for the stream would spin. */
cudaError_t await_copies(const lks_device *device) {
    cudaError_t error = cudaEventRecord(device->lane.done, device->lane.stream);
    return error == cudaSuccess ? cudaEventSynchronize(device->lane.done) : error;
}

/* The driver never sees the host address, which another thread may be pinning just now. */
cudaError_t bounce(const lks_device *device, const lks_page_move &move, bool to_host) {
    if (!to_host)
        memcpy(device->lane.bounce, move.host, device->page_bytes);
    cudaError_t error = queue_copy(device, move.slot, device->lane.bounce, to_host);
    if (error == cudaSuccess)
        error = await_copies(device);
    if (error == cudaSuccess && to_host)
        memcpy(move.host, device->lane.bounce, device->page_bytes);
    return error;
}

} // namespace

bool attach_pages(lks_device *device, void *, size_t page_bytes, uint32_t n_slots, lks_fault *fault) {
    copy_lane &lane = device->lane;
    device->page_bytes = page_bytes;
    device->n_slots = n_slots;
    note(device, cudaMalloc(&device->pages, page_bytes * n_slots));
    note(device, cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
    note(device, cudaEventCreateWithFlags(&lane.done, cudaEventBlockingSync | cudaEventDisableTiming));
    note(device, cudaMallocHost(&lane.bounce, page_bytes));
    return report(device, "allocating the KV cache", fault);
}

bool copy_pages(lks_device *device, const lks_page_move *moves, uint32_t n_moves, bool to_host,
                lks_fault *fault) {
    for (uint32_t i = 0; i < n_moves; i++)
        if (moves[i].slot >= device->n_slots)
            return lks_fault_set(fault, LKS_STATUS_FAULT, "KV slot %u is past the %u there are",
                                 moves[i].slot, device->n_slots);
    cudaError_t error = cudaSetDevice(device->index);
    for (uint32_t i = 0; error == cudaSuccess && i < n_moves; i++)
        error = moves[i].is_pinned ? queue_copy(device, moves[i].slot, moves[i].host, to_host)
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
    cudaFree(device->pages);
}

} // namespace lks
