/* kernels/gpu/vendor.cuh: one name for each thing that the CUDA and HIP runtimes both have. */
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#define LKS_RUNTIME "CUDA"
#define LKS_BACKEND_NAME "cuda"
/* Of a kernel's parameter that is indexed or whose address is taken: it is not copied for each thread. */
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define LKS_IN_PLACE const __grid_constant__
#else
#define LKS_IN_PLACE const
#endif
/* A kernel's threads in a block, and the blocks that should share an SM. */
#define LKS_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#else
#include <hip/hip_runtime.h>

#include <hip/hip_fp16.h>
#define GPU(name) hip##name
#define LKS_RUNTIME "HIP"
#define LKS_BACKEND_NAME "hip"
#define LKS_IN_PLACE const
#define LKS_BOUNDS(threads, blocks) __launch_bounds__(threads) /* its second argument means another thing */
#endif

namespace lks {

using gpu_error = GPU(Error_t);
constexpr gpu_error gpu_success = GPU(Success);

struct launch_grid {
    dim3 blocks;
    uint32_t cluster; /* blocks along x that see each other's shared memory, from sm_90 on */

    launch_grid(dim3 blocks, uint32_t cluster = 1) : blocks(blocks), cluster(cluster) {}
    launch_grid(uint32_t count) : launch_grid(dim3(count)) {}
};

struct launch_shape {
    launch_grid grid;
    uint32_t threads;
    size_t shared_bytes;
    bool starts_early; /* while the previous kernel still runs */
};

#ifdef __CUDACC__

using card_properties = cudaDeviceProp;
constexpr gpu_error gpu_no_memory = cudaErrorMemoryAllocation;
constexpr unsigned mapped_registration = cudaHostRegisterMapped;

template <class T> gpu_error allocate_pinned(T **memory, size_t bytes) {
    return cudaMallocHost(memory, bytes);
}

inline void free_pinned(void *memory) {
    cudaFreeHost(memory);
}

/* The pool packs allocations, where cudaMalloc rounds each up to 2 MiB. */
inline gpu_error allocate_packed(void **memory, size_t bytes, const card_properties &card,
                                 cudaStream_t stream) {
    return card.memoryPoolsSupported ? cudaMallocAsync(memory, bytes, stream) : cudaMalloc(memory, bytes);
}

template <class... Parameters, class... Arguments>
gpu_error launch_kernel(void (*kernel)(Parameters...), launch_shape shape, cudaStream_t stream,
                        const Arguments &...arguments) {
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {
        shape.grid.blocks, dim3(shape.threads), shape.shared_bytes, stream, attributes, 0};
    if (shape.starts_early) {
        attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.grid.cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {shape.grid.cluster, 1, 1};
    }
    gpu_error error = cudaSuccess;
    if (shape.shared_bytes > 0)
        error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     (int)shape.shared_bytes);
    return error == cudaSuccess ? cudaLaunchKernelEx(&config, kernel, arguments...) : error;
}

#else

using card_properties = hipDeviceProp_t;
constexpr gpu_error gpu_no_memory = hipErrorOutOfMemory;
constexpr unsigned mapped_registration = hipHostRegisterMapped;

template <class T> gpu_error allocate_pinned(T **memory, size_t bytes) {
    return hipHostMalloc(reinterpret_cast<void **>(memory), bytes, hipHostMallocDefault);
}

inline void free_pinned(void *memory) {
    (void)hipHostFree(memory);
}

inline gpu_error allocate_packed(void **memory, size_t bytes, const card_properties &, hipStream_t) {
    return hipMalloc(memory, bytes);
}

template <class... Parameters, class... Arguments>
gpu_error launch_kernel(void (*kernel)(Parameters...), launch_shape shape, hipStream_t stream,
                        const Arguments &...arguments) {
    (void)hipGetLastError(); /* It may hold an earlier call's failure, which has been handled. */
    hipLaunchKernelGGL(kernel, shape.grid.blocks, dim3(shape.threads), shape.shared_bytes, stream,
                       arguments...);
    return hipGetLastError();
}

/* On the host, HIP's own take only int. */
template <class T> __host__ __device__ constexpr T min(T a, T b) {
    return b < a ? b : a;
}

template <class T> __host__ __device__ constexpr T max(T a, T b) {
    return a < b ? b : a;
}

#endif

} // namespace lks
