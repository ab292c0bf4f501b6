/* kernels/gpu/pins.cu: the ranges of host memory that the device can reach, and its addresses for them. One
 * thread adds ranges while another looks them up, so a range never changes once it is listed. */
#include <stdlib.h>

#include "kernels/gpu/ops.cuh"

namespace lks {

struct pinned_range {
    pinned_range *next;
    uint8_t *host, *on_device;
    size_t bytes;
};

bool pin(lks_device *device, void *host, size_t bytes, lks_fault *fault) {
    auto *range = static_cast<pinned_range *>(malloc(sizeof(pinned_range)));
    if (!range)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory to track a pinned range");
    void *on_device = nullptr;
    gpu_error error = GPU(SetDevice)(device->index);
    if (error == gpu_success)
        error = GPU(HostRegister)(host, bytes, device->is_unified ? mapped_registration : 0);
    if (error == gpu_success && device->is_unified &&
        (error = GPU(HostGetDevicePointer)(&on_device, host, 0)) != gpu_success)
        (void)GPU(HostUnregister)(host);
    if (!check(error, "pinning host memory", fault)) {
        free(range);
        return false;
    }
    *range = {device->pinned, static_cast<uint8_t *>(host), static_cast<uint8_t *>(on_device), bytes};
    __atomic_store_n(&device->pinned, range, __ATOMIC_RELEASE);
    return true;
}

uint8_t *device_address(const lks_device *device, const void *host) {
    for (pinned_range *range = __atomic_load_n(&device->pinned, __ATOMIC_ACQUIRE); range; range = range->next)
        if (size_t offset = (uintptr_t)host - (uintptr_t)range->host; offset < range->bytes)
            return range->on_device + offset;
    return nullptr;
}

void close_pins(lks_device *device) {
    while (pinned_range *range = device->pinned) {
        device->pinned = range->next;
        (void)GPU(HostUnregister)(range->host);
        free(range);
    }
}

} // namespace lks
