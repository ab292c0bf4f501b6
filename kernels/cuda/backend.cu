/* kernels/cuda/backend.cu: opens a GPU, owns its memory, and lists the back end's functions. */
#include <stdio.h>
#include <stdlib.h>

#include <initializer_list>

#include "kernels/cuda/ops.cuh"

namespace lks {

bool check(cudaError_t error, const char *doing, lks_fault *fault) {
    if (error == cudaSuccess)
        return true;
    cudaGetLastError();
    return lks_fault_set(fault, error == cudaErrorMemoryAllocation ? LKS_STATUS_NO_MEMORY : LKS_STATUS_FAULT,
                         "CUDA failed while %s: %s", doing, cudaGetErrorString(error));
}

bool report(lks_device *device, const char *doing, lks_fault *fault) {
    cudaError_t error = device->error;
    const char *refusal = device->refusal;
    device->error = cudaSuccess;
    device->refusal = nullptr;
    return refusal ? lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "CUDA: %s", refusal)
                   : check(error, doing, fault);
}

void *allocate(lks_device *device, size_t bytes, lks_fault *fault) {
    auto *entry = static_cast<allocation *>(calloc(1, sizeof(allocation)));
    if (!entry) {
        lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory to track an allocation");
        return nullptr;
    }
    entry->next = device->allocations;
    device->allocations = entry;
    /* The pool packs allocations, where cudaMalloc rounds each up to 2 MiB. */
    bool pooled = device->properties.memoryPoolsSupported;
    if (note(device, pooled ? cudaMallocAsync(&entry->memory, bytes, device->stream)
                            : cudaMalloc(&entry->memory, bytes)))
        note(device, cudaMemsetAsync(entry->memory, 0, bytes, device->stream));
    char doing[48];
    snprintf(doing, sizeof doing, "allocating %zu bytes", bytes);
    return report(device, doing, fault) ? entry->memory : nullptr;
}

namespace {

constexpr uint32_t kernel_version = 1;

/* What the code that the driver picked for this card was compiled for. */
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
__device__ int2 compiled_for = {__CUDA_ARCH__, true};
#elif defined(__CUDA_ARCH__)
__device__ int2 compiled_for = {__CUDA_ARCH__, false};
#else
__device__ int2 compiled_for;
#endif

void close(lks_device *device) {
    if (!device)
        return;
    if (device->stream)
        cudaStreamSynchronize(device->stream);
    forget_graphs(device);
    close_sends(device);
    close_pages(device);
    cudaFreeHost(device->chosen_on_host);
    cudaFreeHost(device->samples);
    cudaFreeHost(device->plan_host);
    cudaFree(device->plan_device);
    while (allocation *entry = device->allocations) {
        device->allocations = entry->next;
        cudaFree(entry->memory);
        free(entry);
    }
    while (lks_matrix *matrix = device->matrices) {
        device->matrices = matrix->next;
        free(matrix);
    }
    while (lks_bank *bank = device->banks) {
        device->banks = bank->next;
        free(bank);
    }
    for (cudaEvent_t event : {device->plan_copied, device->finished})
        if (event)
            cudaEventDestroy(event);
    if (device->stream)
        cudaStreamDestroy(device->stream);
    free(device);
}

bool find_card(uint32_t index, lks_fault *fault) {
    int count = 0, driver = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t error = cudaGetDeviceCount(&count);
    if (driver == 0)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "no NVIDIA driver is installed");
    if (error == cudaErrorInsufficientDriver)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE,
                             "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d",
                             driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    if (error != cudaSuccess)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "%s", cudaGetErrorString(error));
    if (index >= (uint32_t)count)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "there is no GPU %u: this machine has %d", index,
                             count);
    return true;
}

bool start(lks_device *device, lks_fault *fault) {
    const cudaDeviceProp &card = device->properties;
    if (!check(cudaGetDeviceProperties(&device->properties, device->index), "describing the GPU", fault))
        return false;
    if (card.major < 8)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE,
                             "%s is sm_%d%d, and the CUDA worker needs sm_80 or later", card.name, card.major,
                             card.minor);
    if (!check(cudaSetDevice(device->index), "opening the GPU", fault) ||
        !check(cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking), "opening the GPU", fault))
        return false;
    for (cudaEvent_t *event : {&device->plan_copied, &device->finished})
        if (!check(cudaEventCreateWithFlags(event, cudaEventDisableTiming), "opening the GPU", fault))
            return false;
    int2 code;
    if (cudaMemcpyFromSymbol(&code, compiled_for, sizeof code) != cudaSuccess)
        return lks_fault_set(
            fault, LKS_STATUS_NO_DEVICE,
            "this build has no code for %s: configure it with -DCMAKE_CUDA_ARCHITECTURES=%d%d%s", card.name,
            card.major, card.minor, card.major == 9 ? "a" : "");
    device->code_arch = code.x;
    device->has_wgmma = code.y;
    device->upload = static_cast<uint8_t *>(allocate(device, upload_bytes, fault));
    return device->upload != nullptr;
}

bool open(lks_device **out, uint32_t index, uint32_t, uint32_t, lks_fault *fault) {
    *out = nullptr;
    if (!find_card(index, fault))
        return false;
    auto *device = static_cast<lks_device *>(calloc(1, sizeof(lks_device)));
    if (!device)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory for a device");
    device->index = (int)index;
    if (!start(device, fault)) {
        close(device);
        return false;
    }
    *out = device;
    return true;
}

void describe(lks_device *device, lks_device_info *info) {
    *info = {};
    snprintf(info->name, sizeof info->name, "%.95s", device->properties.name);
    snprintf(info->architecture, sizeof info->architecture, "sm_%d",
             10 * device->properties.major + device->properties.minor);
    info->math = "tensor";
    info->kernel_version = kernel_version;
    info->own_memory = info->has_graphs = true;
    info->has_plain = device->code_arch >= 900;
    info->default_rows = 2048;
    size_t free_bytes = 0, total_bytes = 0;
    cudaMemGetInfo(&free_bytes, &total_bytes);
    info->free_bytes = free_bytes;
    for (uint32_t rows : {8u, 16u, narrow_max_rows, graph_max_rows, wide_tile_rows})
        info->thresholds[info->n_thresholds++] = rows;
}

bool copy_floats(lks_device *device, float *to, const float *from, size_t count, lks_fault *fault) {
    note(device, cudaMemcpyAsync(to, from, count * sizeof(float), cudaMemcpyDefault, device->stream));
    note(device, cudaStreamSynchronize(device->stream));
    return report(device, "copying floats", fault);
}

float *floats(lks_device *device, size_t count, const float *initial, lks_fault *fault) {
    auto *memory = static_cast<float *>(allocate(device, max(count, size_t{1}) * sizeof(float), fault));
    return memory && (!initial || copy_floats(device, memory, initial, count, fault)) ? memory : nullptr;
}

} // namespace
} // namespace lks

const lks_backend *lks_backend_get(void) {
    static const lks_backend backend = {
        .name = "cuda",
        .open = lks::open,
        .close = lks::close,
        .describe = lks::describe,
        .matrix_bytes = lks::matrix_bytes,
        .bank_bytes = lks::bank_bytes,
        .scratch_bytes = lks::scratch_bytes,
        .reserve = lks::reserve,
        .floats = lks::floats,
        .matrix = lks::create_matrix,
        .write_rows = lks::write_rows,
        .bank = lks::create_bank,
        .write_bank_rows = lks::write_bank_rows,
        .attach_pages = lks::attach_pages,
        .attach_state = lks::attach_state,
        .copy_pages = lks::copy_pages,
        .pin = lks::pin,
        .run = lks::run,
        .read_floats = lks::copy_floats,
        .write_floats = lks::copy_floats,
        .embed = lks::embed,
        .rope = lks::rope,
        .rms_norm = lks::rms_norm,
        .swiglu = lks::swiglu,
        .rms_norm_columns = lks::rms_norm_columns,
        .swiglu_columns = lks::swiglu_columns,
        .attention = lks::attention,
        .store_kv = lks::store_kv,
        .take_rows = lks::take_rows,
        .copy_rows = lks::copy_rows,
        .matmul = lks::matmul,
        .sample = lks::sample,
        .experts = lks::experts,
        .route = lks::route,
        .run_wave = lks::run_wave,
        .add_picks = lks::add_picks,
        .send = lks::send,
        .await_send = lks::await_send,
        .collapse_streams = lks::collapse_streams,
        .expand_streams = lks::expand_streams,
        .average_streams = lks::average_streams,
        .compress = lks::compress,
        .choose_rows = lks::choose_rows,
        .attend_latent = lks::attend_latent,
        .previous_rows = lks::previous_rows,
        .keep_rows = lks::keep_rows,
    };
    return &backend;
}
