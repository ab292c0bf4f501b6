/* kernels/gpu/matrix.cu: holds dense weights, and brings their rows to the kernels that repack them. */
#include <stdlib.h>

#include "kernels/gpu/ops.cuh"

namespace lks {

lks_matrix *new_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, size_t bytes,
                       lks_fault *fault) {
    if (lks_row_bytes(type, cols) * LKS_MATRIX_ROW_STEP > upload_bytes || lks_type_find(type)->banks_only) {
        lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, LKS_RUNTIME " cannot hold a matrix of %u columns in %s",
                      cols, lks_type_find(type)->name);
        return nullptr;
    }
    auto *tiles = static_cast<uint8_t *>(allocate(device, bytes, fault));
    if (!tiles)
        return nullptr;
    auto *matrix = static_cast<lks_matrix *>(malloc(sizeof(lks_matrix)));
    if (!matrix) {
        lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no host memory for a matrix");
        return nullptr;
    }
    *matrix = {device->matrices, type, rows, cols, tiles, nullptr, nullptr};
    return device->matrices = matrix;
}

void *lend_memory(size_t bytes) {
    void *memory = nullptr;
    if (allocate_pinned(&memory, bytes) == gpu_success)
        return memory;
    (void)GPU(GetLastError)();
    return nullptr;
}

bool write_rows(lks_device *device, lks_matrix *matrix, uint32_t first_row, uint32_t n_rows, const void *rows,
                lks_fault *fault) {
    constexpr size_t most_rows = 1 << 19; /* keeps the grid's height legal */
    size_t row_bytes = lks_row_bytes(matrix->type, matrix->cols);
    auto batch =
        (uint32_t)(min(upload_bytes / row_bytes, most_rows) / LKS_MATRIX_ROW_STEP * LKS_MATRIX_ROW_STEP);
    for (uint32_t done = 0; done < n_rows; done += batch) {
        upload in = {*matrix, device->upload, row_bytes, first_row + done, min(batch, n_rows - done)};
        note(device, GPU(MemcpyAsync)(device->upload, static_cast<const uint8_t *>(rows) + done * row_bytes,
                                      in.n_rows * row_bytes, GPU(MemcpyHostToDevice), device->stream));
        device->math.pack_rows(device, in);
    }
    note(device, GPU(StreamSynchronize)(device->stream));
    return report(device, "uploading weights", fault);
}

} // namespace lks
