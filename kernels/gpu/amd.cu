/* kernels/gpu/amd.cu: finds an AMD card, and this build's code for it. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

__global__ void do_nothing() {}

} // namespace

bool count_cards(int *count, lks_fault *fault) {
    hipError_t error = hipGetDeviceCount(count);
    if (error == hipSuccess && *count > 0)
        return true;
    if (access("/dev/kfd", R_OK | W_OK) != 0)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE,
                             errno == ENOENT
                                 ? "no AMD GPU driver is loaded: /dev/kfd is missing"
                                 : "this user may not open /dev/kfd: join the groups render and video");
    if (error == hipSuccess || error == hipErrorNoDevice)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "ROCm finds no AMD GPU");
    return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "ROCm cannot start: %s", hipGetErrorString(error));
}

bool identify_card(lks_device *device, lks_fault *fault) {
    const char *target = device->properties.gcnArchName; /* "gfx90a:sramecc+:xnack-" */
    snprintf(device->architecture, sizeof device->architecture, "%.*s", (int)strcspn(target, ":"), target);
    return launch_kernel(do_nothing, {1, 1, 0, false}, device->stream) == hipSuccess ||
           lks_fault_set(fault, LKS_STATUS_UNSUPPORTED,
                         "this build has no code for %s: configure it with -DCMAKE_HIP_ARCHITECTURES=%s",
                         device->properties.name, device->architecture);
}

size_t spreading_bytes(const lks_device *, uint32_t) {
    return 0;
}

} // namespace lks
