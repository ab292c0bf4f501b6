#include "kernels/cpu/device.h"

size_t lks_cpu_bank_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols) {
    size_t bytes = 0;
    if (lks_type_find(type) &&
        __builtin_mul_overflow(lks_row_bytes(type, cols), (size_t)n_experts * rows, &bytes))
        return SIZE_MAX;
    return bytes;
}

lks_bank *lks_cpu_bank(lks_device *device, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                       lks_fault *fault) {
    const lks_type_info *info = lks_type_find(type);
    size_t bytes = lks_cpu_bank_bytes(type, n_experts, rows, cols);
    if (!info || bytes == 0 || bytes > SIZE_MAX / 2 || n_experts > LKS_MAX_EXPERTS ||
        cols % lks_max_size(info->block_weights, LKS_GROUP_WEIGHTS) != 0) {
        lks_fault_set(fault, LKS_STATUS_UNSUPPORTED,
                      "cpu: cannot hold %u experts, each a %u x %u matrix of %s", n_experts, rows, cols,
                      info ? info->name : "an unknown type");
        return NULL;
    }
    lks_bank *bank =
        lks_memory_take(&device->memory, sizeof *bank + n_experts * sizeof bank->experts[0], fault);
    uint8_t *weights = bank ? lks_memory_take_huge(&device->memory, bytes, fault) : NULL;
    if (!weights)
        return NULL;
    *bank = (lks_bank){info, n_experts, rows, cols, lks_row_bytes(type, cols)};
    for (size_t expert = 0; expert < n_experts; expert++)
        bank->experts[expert] = weights + expert * rows * bank->row_bytes;
    return bank;
}

typedef struct {
    const lks_bank *bank;
    const uint8_t *rows;
    size_t first_row, n_rows;
} writing;

static void write_strips(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const writing *job = context;
    const lks_bank *bank = job->bank;
    for (size_t i = (size_t)begin * LKS_STRIP_ROWS;
         i < lks_min_size((size_t)end * LKS_STRIP_ROWS, job->n_rows); i++) {
        size_t row = job->first_row + i;
        memcpy(bank->experts[row / bank->rows] + row % bank->rows * bank->row_bytes,
               job->rows + i * bank->row_bytes, bank->row_bytes);
    }
}

bool lks_cpu_write_bank_rows(lks_device *device, lks_bank *bank, size_t first_row, size_t n_rows,
                             const void *rows, lks_fault *fault) {
    size_t all_rows = (size_t)bank->n_experts * bank->rows;
    if (first_row > all_rows || n_rows > all_rows - first_row || n_rows > UINT32_MAX)
        return lks_fault_set(fault, LKS_STATUS_FAULT,
                             "cpu: cannot write %zu rows at row %zu of a bank with %zu", n_rows, first_row,
                             all_rows);
    lks_pool_run(device->pool,
                 &(lks_loop){write_strips, &(writing){bank, rows, first_row, n_rows},
                             lks_count_strips((uint32_t)n_rows), 4 * bank->row_bytes, device->threads});
    return true;
}
