/* kernels/gpu/device.cu: opens a GPU and owns its memory. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <initializer_list>

#include "kernels/gpu/ops.cuh"

namespace lks {

bool check(gpu_error error, const char *doing, lks_fault *fault) {
    if (error == gpu_success)
        return true;
    (void)GPU(GetLastError)();
    return lks_fault_set(fault, error == gpu_no_memory ? LKS_STATUS_NO_MEMORY : LKS_STATUS_FAULT,
                         LKS_RUNTIME " failed while %s: %s", doing, GPU(GetErrorString)(error));
}

bool report(lks_device *device, const char *doing, lks_fault *fault) {
    gpu_error error = device->error;
    const char *refusal = device->refusal;
    device->error = gpu_success;
    device->refusal = nullptr;
    return refusal ? lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, LKS_RUNTIME ": %s", refusal)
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
    if (note(device, allocate_packed(&entry->memory, bytes, device->properties, device->stream)))
        note(device, GPU(MemsetAsync)(entry->memory, 0, bytes, device->stream));
    char doing[48];
    snprintf(doing, sizeof doing, "allocating %zu bytes", bytes);
    return report(device, doing, fault) ? entry->memory : nullptr;
}

void close_device(lks_device *device) {
    if (!device)
        return;
    if (device->stream)
        (void)GPU(StreamSynchronize)(device->stream);
    forget_graphs(device);
    close_sends(device);
    close_pages(device);
    close_pins(device);
    free_pinned(device->chosen_on_host);
    free_pinned(device->samples);
    free_pinned(device->plan_host);
    (void)GPU(Free)(device->plan_device);
    while (allocation *entry = device->allocations) {
        device->allocations = entry->next;
        (void)GPU(Free)(entry->memory);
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
    for (GPU(Event_t) event : {device->plan_copied, device->finished})
        if (event)
            (void)GPU(EventDestroy)(event);
    if (device->stream)
        (void)GPU(StreamDestroy)(device->stream);
    free(device);
}

/* An integrated GPU for which the firmware has set most of the memory aside is used like a card. */
static bool shares_host_memory(const card_properties &card) {
    size_t host_bytes = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)getpagesize();
    return card.integrated && card.canMapHostMemory && card.totalGlobalMem <= host_bytes;
}

static bool start(lks_device *device, lks_fault *fault) {
    if (!check(GPU(GetDeviceProperties)(&device->properties, device->index), "describing the GPU", fault) ||
        !check(GPU(SetDevice)(device->index), "opening the GPU", fault) ||
        !check(GPU(StreamCreateWithFlags)(&device->stream, GPU(StreamNonBlocking)), "opening the GPU", fault))
        return false;
    for (GPU(Event_t) * event : {&device->plan_copied, &device->finished})
        if (!check(GPU(EventCreateWithFlags)(event, GPU(EventDisableTiming)), "opening the GPU", fault))
            return false;
    if (!identify_card(device, fault) || (device->math.start && !device->math.start(device, fault)))
        return false;
    device->is_unified = shares_host_memory(device->properties);
    device->upload = static_cast<uint8_t *>(allocate(device, upload_bytes, fault));
    return device->upload != nullptr;
}

bool open_device(lks_device **out, const arithmetic &math, uint32_t index, lks_fault *fault) {
    *out = nullptr;
    int count = 0;
    if (!count_cards(&count, fault))
        return false;
    if (index >= (uint32_t)count)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "there is no GPU %u: this machine has %d", index,
                             count);
    auto *device = static_cast<lks_device *>(calloc(1, sizeof(lks_device)));
    if (!device)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory for a device");
    device->index = (int)index;
    device->math = math;
    if (!start(device, fault)) {
        close_device(device);
        return false;
    }
    *out = device;
    return true;
}

void describe(lks_device *device, lks_device_info *info) {
    *info = {};
    snprintf(info->name, sizeof info->name, "%.95s", device->properties.name);
    snprintf(info->architecture, sizeof info->architecture, "%s", device->architecture);
    info->math = device->math.name;
    info->kernel_version = device->math.version;
    info->own_memory = !device->is_unified;
    info->needs_pins = device->is_unified;
    info->has_graphs = true;
    info->has_plain = device->has_tensor_cores;
    info->default_rows = 2048;
    size_t free_bytes = 0, total_bytes = 0;
    (void)GPU(MemGetInfo)(&free_bytes, &total_bytes);
    info->free_bytes = free_bytes;
    for (uint32_t rows : device->math.thresholds)
        if (rows > 0)
            info->thresholds[info->n_thresholds++] = rows;
}

bool copy_floats(lks_device *device, float *to, const float *from, size_t count, lks_fault *fault) {
    note(device, GPU(MemcpyAsync)(to, from, count * sizeof(float), GPU(MemcpyDefault), device->stream));
    note(device, GPU(StreamSynchronize)(device->stream));
    return report(device, "copying floats", fault);
}

float *floats(lks_device *device, size_t count, const float *initial, lks_fault *fault) {
    auto *memory = static_cast<float *>(allocate(device, max(count, size_t{1}) * sizeof(float), fault));
    return memory && (!initial || copy_floats(device, memory, initial, count, fault)) ? memory : nullptr;
}

} // namespace lks
