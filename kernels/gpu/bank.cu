/* kernels/gpu/bank.cu: holds experts as the file has them, behind a table of addresses. */
#include <stdlib.h>

#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

size_t padded_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols) {
    return round_up(lks_row_bytes(type, cols) * rows * n_experts + LKS_EXPERT_OVERREAD, size_t{16});
}

__global__ void list_addresses(const uint8_t **addresses, const uint8_t *first, size_t expert_bytes) {
    addresses[threadIdx.x] = first + threadIdx.x * expert_bytes;
}

} // namespace

size_t bank_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols) {
    return padded_bytes(type, n_experts, rows, cols) + n_experts * sizeof(void *);
}

lks_bank *create_bank(lks_device *device, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                      lks_fault *fault) {
    const lks_type_info *info = lks_type_find(type);
    if (!info || n_experts == 0 || n_experts > LKS_MAX_EXPERTS || rows == 0 || cols == 0 ||
        cols % max(info->block_weights, 32u) != 0) {
        lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, LKS_RUNTIME " cannot hold %u experts of %u x %u in %s",
                      n_experts, rows, cols, info ? info->name : "an unknown type");
        return nullptr;
    }
    auto *memory = static_cast<uint8_t *>(allocate(device, bank_bytes(type, n_experts, rows, cols), fault));
    if (!memory)
        return nullptr;
    auto *bank = static_cast<lks_bank *>(malloc(sizeof(lks_bank)));
    if (!bank) {
        lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory for a bank of experts");
        return nullptr;
    }
    auto *addresses = reinterpret_cast<const uint8_t **>(memory + padded_bytes(type, n_experts, rows, cols));
    *bank = {device->banks, type, n_experts, rows, cols, memory, addresses};
    device->banks = bank;
    launch_alone(device, list_addresses, 1, n_experts, addresses, memory, lks_row_bytes(type, cols) * rows);
    return report(device, "listing experts", fault) ? bank : nullptr;
}

bool write_bank_rows(lks_device *device, lks_bank *bank, size_t first_row, size_t n_rows, const void *rows,
                     lks_fault *fault) {
    size_t row_bytes = lks_row_bytes(bank->type, bank->cols), all_rows = (size_t)bank->n_experts * bank->rows;
    if (first_row > all_rows || n_rows > all_rows - first_row)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "cannot write %zu rows at row %zu of a bank with %zu",
                             n_rows, first_row, all_rows);
    note(device, GPU(MemcpyAsync)(bank->memory + first_row * row_bytes, rows, n_rows * row_bytes,
                                  GPU(MemcpyHostToDevice), device->stream));
    note(device, GPU(StreamSynchronize)(device->stream));
    return report(device, "uploading experts", fault);
}

} // namespace lks
