/* Loads a model onto a device that only writes down what it is given.
 *   weights_dump MODEL OUT [QUANT [THREADS]]
 * OUT gets the bytes of every allocation in turn. Standard output gets a line for each: TYPE SHAPE... */
#include <stdio.h>
#include <stdlib.h>

#include "worker/model/model.h"

struct lks_device {
    FILE *out;
    size_t row_bytes, next_row; /* of the last allocation */
};

static float *take_floats(lks_device *device, size_t count, const float *initial, lks_fault *fault) {
    static float nowhere;
    if (!initial)
        return &nowhere;
    printf("F32 %zu\n", count);
    return fwrite(initial, sizeof *initial, count, device->out) == count ||
                   lks_fault_set(fault, LKS_STATUS_FAULT, "cannot write the dump")
               ? &nowhere
               : NULL;
}

static void *start_rows(lks_device *device, lks_type type, uint32_t cols) {
    device->row_bytes = lks_row_bytes(type, cols);
    device->next_row = 0;
    return device;
}

static lks_matrix *take_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols,
                               lks_fault *fault) {
    (void)fault;
    printf("%s %u %u\n", lks_type_find(type)->name, rows, cols);
    return start_rows(device, type, cols);
}

static lks_bank *take_bank(lks_device *device, lks_type type, uint32_t n_experts, uint32_t rows,
                           uint32_t cols, lks_fault *fault) {
    (void)fault;
    printf("%s %u %u %u\n", lks_type_find(type)->name, n_experts, rows, cols);
    return start_rows(device, type, cols);
}

static bool take_bank_rows(lks_device *device, lks_bank *bank, size_t first_row, size_t n_rows,
                           const void *rows, lks_fault *fault) {
    (void)bank;
    if (first_row != device->next_row)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "row %zu came before row %zu", first_row,
                             device->next_row);
    device->next_row += n_rows;
    return fwrite(rows, device->row_bytes, n_rows, device->out) == n_rows ||
           lks_fault_set(fault, LKS_STATUS_FAULT, "cannot write the dump");
}

static bool take_rows(lks_device *device, lks_matrix *matrix, uint32_t first_row, uint32_t n_rows,
                      const void *rows, lks_fault *fault) {
    (void)matrix;
    return (first_row % LKS_MATRIX_ROW_STEP == 0 ||
            lks_fault_set(fault, LKS_STATUS_FAULT, "row %u starts no step", first_row)) &&
           take_bank_rows(device, NULL, first_row, n_rows, rows, fault);
}

static size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols) {
    return rows * lks_row_bytes(type, cols);
}

static size_t bank_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols) {
    return n_experts * matrix_bytes(type, rows, cols);
}

static const lks_backend recorder = {
    .name = "dump",
    .matrix_bytes = matrix_bytes,
    .bank_bytes = bank_bytes,
    .floats = take_floats,
    .matrix = take_matrix,
    .write_rows = take_rows,
    .bank = take_bank,
    .write_bank_rows = take_bank_rows,
};

int main(int argc, char **argv) {
    lks_device device = {.out = argc >= 3 ? fopen(argv[2], "wb") : NULL};
    if (!device.out)
        return 2;
    lks_model_options options = {.path = argv[1], .quant = argc > 3 ? argv[3] : NULL};
    lks_model *model;
    lks_error err = {0};
    if (lks_model_open(&model, &recorder, &options, &err)) {
        lks_model_load_options load = {.layers = {0, lks_model_describe(model)->n_layers},
                                       .capacity = {1, 1},
                                       .threads = argc > 4 ? (uint32_t)strtoul(argv[4], NULL, 10) : 0};
        lks_model_load(model, &device, &load, &err);
    }
    lks_model_close(model);
    if (err.code != LKS_OK)
        fprintf(stderr, "%s\n", err.text);
    return fclose(device.out) != 0 || err.code != LKS_OK;
}
