#include "kernels/gpu/vendor.cuh"
#include "tests/mla/place.h"

namespace {

GPU(Stream_t) stream;

void *allocate(size_t bytes) {
    void *memory = nullptr;
    return GPU(Malloc)(&memory, bytes) == lks::gpu_success ? memory : nullptr;
}

void release(void *memory) {
    (void)GPU(Free)(memory);
}

bool copy(void *to, const void *from, size_t bytes) {
    return GPU(MemcpyAsync)(to, from, bytes, GPU(MemcpyDefault), stream) == lks::gpu_success &&
           GPU(StreamSynchronize)(stream) == lks::gpu_success;
}

} // namespace

bool open_place(place *out, int index) {
    int count = 0;
    if (GPU(GetDeviceCount)(&count) != lks::gpu_success || index >= count ||
        GPU(SetDevice)(index) != lks::gpu_success ||
        GPU(StreamCreateWithFlags)(&stream, GPU(StreamNonBlocking)) != lks::gpu_success)
        return false;
#ifdef __CUDACC__
    *out = {LOCKSTEP_MLA_CUDA, stream, allocate, release, copy};
#else
    *out = {LOCKSTEP_MLA_HIP, stream, allocate, release, copy};
#endif
    return true;
}
