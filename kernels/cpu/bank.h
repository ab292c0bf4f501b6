/* kernels/cpu/bank.h: experts' weights, which stay in the file's layout. */
#ifndef LKS_KERNELS_CPU_BANK_H
#define LKS_KERNELS_CPU_BANK_H

#include "kernels/backend.h"

struct lks_bank {
    const lks_type_info *info;
    uint32_t n_experts, rows, cols;
    size_t row_bytes;
    uint8_t *experts[]; /* kernels assume nothing about where these lie, and read nothing past their ends */
};

size_t lks_cpu_bank_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols);
lks_bank *lks_cpu_bank(lks_device *device, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                       lks_fault *fault);
bool lks_cpu_write_bank_rows(lks_device *device, lks_bank *bank, size_t first_row, size_t n_rows,
                             const void *rows, lks_fault *fault);

#endif
