#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "tests/emulator/hip/hip_runtime.h"

struct emulated_graph {
    std::vector<std::function<hipError_t()>> work;
};

struct emulated_stream {
    uint32_t wave_width;
    emulated_graph *recording;
};

struct emulated_event {};

namespace {

constexpr size_t memory_bytes = size_t{2} << 30, most_poisoned_bytes = size_t{1} << 20;

struct mapping {
    char *start;
    size_t bytes;
};

struct address_book {
    std::mutex lock;
    std::map<void *, mapping> allocated, registered;
};

address_book &book() {
    static address_book only;
    return only;
}

thread_local int current_device;
thread_local hipError_t last_error;
const char *last_mistake;

uint32_t wave_width(int device) {
    return device == 0 ? 32 : 64;
}

hipError_t queue(hipStream_t stream, std::function<hipError_t()> work) {
    if (!stream->recording)
        return work();
    stream->recording->work.push_back(std::move(work));
    return hipSuccess;
}

/* Most scratch memory is cleared and never used, so whole pages of zeros are left to the system. */
void fill(char *to, int value, size_t bytes) {
    size_t page = getpagesize(), head = -reinterpret_cast<uintptr_t>(to) % page;
    size_t whole = value == 0 && bytes > head ? (bytes - head) / page * page : 0;
    if (whole == 0 || madvise(to + head, whole, MADV_DONTNEED) != 0)
        head = whole = 0;
    memset(to, value, head);
    memset(to + head + whole, value, bytes - head - whole);
}

hipError_t unless_recording(hipStream_t stream) {
    return stream->recording ? hipErrorNotSupported : hipSuccess;
}

} // namespace

void emulator::launch(hipStream_t stream, dim3 grid, uint32_t threads, std::function<void()> kernel) {
    last_error = queue(stream, [=, width = stream->wave_width, kernel = std::move(kernel)] {
        const char *mistake = run_grid(grid, threads, width, kernel);
        last_mistake = mistake ? mistake : last_mistake;
        return mistake ? hipErrorLaunchFailure : hipSuccess;
    });
}

hipError_t hipGetDeviceCount(int *count) {
    *count = 2;
    return hipSuccess;
}

hipError_t hipSetDevice(int index) {
    current_device = index;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int index) {
    *properties = {"", "", 2, index == 0, true, memory_bytes};
    (void)snprintf(properties->name, sizeof properties->name, "Emulated GPU with waves of %u",
                   wave_width(index));
    (void)snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "wave%u:xnack-",
                   wave_width(index));
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    std::lock_guard<std::mutex> held(book().lock);
    *free_bytes = *total_bytes = memory_bytes;
    for (const auto &[memory, whole] : book().allocated)
        *free_bytes -= std::min(*free_bytes, whole.bytes);
    return hipSuccess;
}

hipError_t hipGetLastError() {
    return std::exchange(last_error, hipSuccess);
}

const char *hipGetErrorString(hipError_t error) {
    static const char *const texts[] = {"no error", "out of memory", "no device", "not supported",
                                        "invalid value"};
    return error == hipErrorLaunchFailure ? last_mistake : texts[error];
}

/* It holds NaN, and a page that faults follows it. */
hipError_t hipMalloc(void **memory, size_t bytes) {
    size_t page = getpagesize(), used = (bytes + 15) / 16 * 16,
           whole = (used + page - 1) / page * page + page;
    auto *start = static_cast<char *>(
        mmap(nullptr, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (start == MAP_FAILED)
        return hipErrorOutOfMemory;
    mprotect(start + whole - page, page, PROT_NONE);
    *memory = memset(start + whole - page - used, 0xFF, std::min(used, most_poisoned_bytes));
    std::lock_guard<std::mutex> held(book().lock);
    book().allocated[*memory] = {start, whole};
    return hipSuccess;
}

hipError_t hipFree(void *memory) {
    std::lock_guard<std::mutex> held(book().lock);
    auto entry = book().allocated.extract(memory);
    if (entry)
        munmap(entry.mapped().start, entry.mapped().bytes);
    return entry || !memory ? hipSuccess : hipErrorInvalidValue;
}

/* Shared memory gets an address of its own on the device, as it may on a real one. */
hipError_t hipHostRegister(void *host, size_t bytes, unsigned) {
    std::lock_guard<std::mutex> held(book().lock);
    for (const auto &[other, range] : book().registered)
        if (host < static_cast<char *>(other) + range.bytes && other < static_cast<char *>(host) + bytes)
            return hipErrorInvalidValue;
    void *again = mremap(host, 0, bytes, MREMAP_MAYMOVE);
    book().registered[host] = {static_cast<char *>(again == MAP_FAILED ? host : again), bytes};
    return hipSuccess;
}

hipError_t hipHostGetDevicePointer(void **on_device, void *host, unsigned) {
    std::lock_guard<std::mutex> held(book().lock);
    auto entry = book().registered.find(host);
    if (entry == book().registered.end())
        return hipErrorInvalidValue;
    *on_device = entry->second.start;
    return hipSuccess;
}

hipError_t hipHostUnregister(void *host) {
    std::lock_guard<std::mutex> held(book().lock);
    auto entry = book().registered.extract(host);
    if (entry && entry.mapped().start != host)
        munmap(entry.mapped().start, entry.mapped().bytes);
    return entry ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind, hipStream_t stream) {
    return queue(stream, [=] {
        std::copy_n(static_cast<const char *>(from), bytes, static_cast<char *>(to));
        return hipSuccess;
    });
}

hipError_t hipMemsetAsync(void *to, int value, size_t bytes, hipStream_t stream) {
    return queue(stream, [=] {
        fill(static_cast<char *>(to), value, bytes);
        return hipSuccess;
    });
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned) {
    *stream = new emulated_stream{wave_width(current_device), nullptr};
    return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    delete stream;
    return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
    return unless_recording(stream);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
    return event ? unless_recording(stream) : hipErrorInvalidValue;
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned) {
    *event = new emulated_event;
    return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
    delete event;
    return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    return event ? unless_recording(stream) : hipErrorInvalidValue;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
    return event ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) {
    stream->recording = new emulated_graph;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    *graph = std::exchange(stream->recording, nullptr);
    return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *ready, hipGraph_t graph, unsigned long long) {
    *ready = new emulated_graph(*graph);
    return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t graph, hipStream_t) {
    for (const auto &work : graph->work)
        if (hipError_t error = work(); error != hipSuccess)
            return error;
    return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
    delete graph;
    return hipSuccess;
}
