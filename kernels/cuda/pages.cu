/* kernels/cuda/pages.cu: the device's mirror of KV pages, and copies to and from the arena.
 * Copies go through a pinned page of our own, so the arena is never pinned and grows only as it is used. */
#include "kernels/cuda/ops.cuh"

namespace lks {

bool attach_pages(lks_device *device, void *, size_t page_bytes, uint32_t n_slots, lks_fault *fault) {
    note(device, cudaMalloc(&device->pages, page_bytes * n_slots));
    device->page_bytes = page_bytes;
    device->n_slots = n_slots;
    for (copy_lane &lane : device->lanes) {
        note(device, cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
        note(device, cudaEventCreateWithFlags(&lane.done, cudaEventBlockingSync | cudaEventDisableTiming));
        note(device, cudaMallocHost(&lane.pinned, page_bytes));
    }
    return report(device, "allocating the KV cache", fault);
}

bool copy_page(lks_device *device, uint32_t slot, void *host_page, bool to_host, lks_fault *fault) {
    if (slot >= device->n_slots)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "KV slot %u is past the %u there are", slot,
                             device->n_slots);
    const copy_lane &lane = device->lanes[to_host];
    const char *doing = to_host ? "storing a KV page" : "loading a KV page";
    void *page = device->pages + slot * device->page_bytes;
    if (!to_host)
        memcpy(lane.pinned, host_page, device->page_bytes);
    if (!check(cudaSetDevice(device->index), doing, fault) ||
        !check(cudaMemcpyAsync(to_host ? lane.pinned : page, to_host ? page : lane.pinned, device->page_bytes,
                               cudaMemcpyDefault, lane.stream),
               doing, fault) ||
        !check(cudaEventRecord(lane.done, lane.stream), doing, fault) ||
        !check(cudaEventSynchronize(lane.done), doing, fault))
        return false;
    if (to_host)
        memcpy(host_page, lane.pinned, device->page_bytes);
    return true;
}

void close_pages(lks_device *device) {
    for (copy_lane &lane : device->lanes) {
        if (lane.stream)
            cudaStreamDestroy(lane.stream);
        if (lane.done)
            cudaEventDestroy(lane.done);
        cudaFreeHost(lane.pinned);
    }
    cudaFree(device->pages);
}

} // namespace lks
