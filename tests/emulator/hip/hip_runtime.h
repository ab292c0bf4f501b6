/* tests/emulator/hip/hip_runtime.h: the part of HIP's runtime that kernels/gpu uses, on the CPU. Device 0 has
 * waves of 32 and unified memory, and device 1 waves of 64 and its own. Work is done as soon as it is queued.
 */
#pragma once

#include <cstddef>
#include <tuple>

#include "tests/emulator/hip/hip_kernels.h"

enum hipError_t {
    hipSuccess,
    hipErrorOutOfMemory,
    hipErrorNoDevice,
    hipErrorNotSupported,
    hipErrorInvalidValue,
    hipErrorLaunchFailure
};
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost, hipMemcpyDefault };
enum hipStreamCaptureMode { hipStreamCaptureModeThreadLocal };

/* None changes anything here. */
constexpr unsigned hipHostMallocDefault = 0, hipHostRegisterMapped = 2, hipStreamNonBlocking = 1,
                   hipEventBlockingSync = 1, hipEventDisableTiming = 2;

using hipStream_t = struct emulated_stream *;
using hipGraph_t = struct emulated_graph *;
using hipGraphExec_t = hipGraph_t;
using hipEvent_t = struct emulated_event *;

struct hipDeviceProp_t {
    char name[64], gcnArchName[16];
    int multiProcessorCount, integrated, canMapHostMemory;
    size_t totalGlobalMem;
};

hipError_t hipGetDeviceCount(int *count);
hipError_t hipSetDevice(int index);
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int index);
hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total_bytes);
hipError_t hipGetLastError();
const char *hipGetErrorString(hipError_t error);

hipError_t hipMalloc(void **memory, size_t bytes);
hipError_t hipFree(void *memory);
hipError_t hipHostRegister(void *host, size_t bytes, unsigned flags);
hipError_t hipHostGetDevicePointer(void **on_device, void *host, unsigned flags);
hipError_t hipHostUnregister(void *host);
hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t stream);
hipError_t hipMemsetAsync(void *to, int value, size_t bytes, hipStream_t stream);

template <class T> hipError_t hipMalloc(T **memory, size_t bytes) {
    return hipMalloc(reinterpret_cast<void **>(memory), bytes);
}
inline hipError_t hipHostMalloc(void **memory, size_t bytes, unsigned) {
    return hipMalloc(memory, bytes);
}
inline hipError_t hipHostFree(void *memory) {
    return hipFree(memory);
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamSynchronize(hipStream_t stream);
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags);
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventSynchronize(hipEvent_t event);

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *ready, hipGraph_t graph, unsigned long long flags);
hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);
inline hipError_t hipGraphExecDestroy(hipGraphExec_t graph) {
    return hipGraphDestroy(graph);
}

namespace emulator {
void launch(hipStream_t stream, dim3 grid, uint32_t threads, std::function<void()> kernel);
}

template <class... Parameters, class... Arguments>
void hipLaunchKernelGGL(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t, hipStream_t stream,
                        const Arguments &...arguments) {
    emulator::launch(stream, grid, block.x, [kernel, copies = std::tuple<Parameters...>(arguments...)] {
        std::apply(kernel, copies);
    });
}
