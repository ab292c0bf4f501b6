/* kernels/gpu/nvidia.cu: finds an NVIDIA card, and this build's code for it. */
#include <stdio.h>

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

constexpr int oldest_card = 61; /* the first with dp4a */

/* What the code that the driver picked for this card was compiled for. */
#ifdef __CUDA_ARCH__
__device__ int compiled_for = __CUDA_ARCH__;
#else
__device__ int compiled_for;
#endif

} // namespace

bool count_cards(int *count, lks_fault *fault) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t error = cudaGetDeviceCount(count);
    if (driver == 0)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "no NVIDIA driver is installed");
    if (error == cudaErrorInsufficientDriver)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE,
                             "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d",
                             driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    return error == cudaSuccess ||
           lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "%s", cudaGetErrorString(error));
}

bool identify_card(lks_device *device, lks_fault *fault) {
    const cudaDeviceProp &card = device->properties;
    int generation = 10 * card.major + card.minor, code = 0;
    snprintf(device->architecture, sizeof device->architecture, "sm_%d", generation);
    if (generation < oldest_card)
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED,
                             "%s is sm_%d, and the CUDA worker needs sm_%d or later", card.name, generation,
                             oldest_card);
    if (cudaMemcpyFromSymbol(&code, compiled_for, sizeof code) != cudaSuccess)
        return lks_fault_set(
            fault, LKS_STATUS_UNSUPPORTED,
            "this build has no code for %s: configure it with -DCMAKE_CUDA_ARCHITECTURES=%d%s", card.name,
            generation, card.major == 9 ? "a" : "");
    device->has_tensor_cores = code >= 800;
    device->overlaps_kernels = code >= 900;
    return true;
}

/* Blocks that start early go wherever there is room, and so crowd onto a few SMs. Asking for more shared
 * memory than a block needs caps each SM at its fair share. */
size_t spreading_bytes(const lks_device *device, uint32_t blocks) {
    size_t fair_share = ceil_div(blocks, (uint32_t)device->properties.multiProcessorCount);
    return device->overlaps_kernels ? device->properties.sharedMemPerMultiprocessor / (fair_share + 1) : 0;
}

} // namespace lks
