/* kernels/cpu/device.h: the CPU device's state, and the operations that spread kernels over its threads. */
#ifndef LKS_KERNELS_CPU_DEVICE_H
#define LKS_KERNELS_CPU_DEVICE_H

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/pool.h"

#define LKS_SPLIT_ROWS 4 /* steps up to this size also share out each row's keys */
#define LKS_SPLIT_PARTIALS 8192
#define LKS_SAMPLING_THREADS 8

/* The operand rounded to int8 for one block width, when a matmul first needs it. */
typedef struct {
    lks_int8_tile all; /* tiles follow each other in its arrays */
    bool current;
} lks_int8_operand;

typedef struct {
    const lks_span *span;
    uint32_t position;
} lks_row_place;

/* Queries [first, first + count) of a span, numbered by row and then by head within the KV head's group. */
typedef struct {
    uint32_t span_row; /* the span's first row in the step */
    uint32_t first, count;
} lks_query_range;

struct lks_device {
    lks_pool *pool;
    lks_memory memory;
    const lks_cpu_kernels *fast_kernels, *plain_kernels;
    uint32_t threads;
    lks_limits limits;
    bool reserved;

    uint8_t *arena;
    size_t page_bytes;
    uint32_t n_slots;

    /* Scratch. */
    float *operand;
    lks_int8_operand int8[2]; /* for blocks of 32 and of 256 */
    float *angles;            /* [row][head_dim] */
    lks_row_place *places;
    lks_query_range *ranges;
    lks_partial *partials;
    lks_draw draws; /* the scratch of all sampling threads */

    /* The running step. */
    const lks_step *step;
    lks_shape shape;
    const lks_cpu_kernels *kernels;
    lks_sample *samples;
    uint32_t operand_rows, operand_cols;
    lks_fault fault; /* after the first, operations do nothing */
};

/* The padding keeps rows out of each other's cache sets. */
static inline size_t lks_operand_stride(size_t cols) {
    return (cols + 15) / 16 * 16 + 16;
}

static inline float *lks_operand_row(const lks_device *device, size_t row) {
    return device->operand + row * lks_operand_stride(device->operand_cols);
}

static inline bool lks_cpu_failed(const lks_device *device) {
    return device->fault.status != LKS_STATUS_OK;
}

/* Runs a loop on the step's threads; loop.threads, unless 0, is a further limit. */
void lks_cpu_parallel(const lks_device *device, lks_loop loop);
/* Gives the operand a new shape. False if the step has failed or the shape does not fit. */
bool lks_cpu_begin_operand(lks_device *device, uint32_t rows, uint32_t cols);

void lks_cpu_embed(lks_device *device, float *y, const lks_matrix *table);
void lks_cpu_rope(lks_device *device, const float *frequencies, float gain);
void lks_cpu_rms_norm(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
                      lks_row_set rows);
void lks_cpu_swiglu(lks_device *device, const float *gate_up, uint32_t dim);
void lks_cpu_attention(lks_device *device, const lks_attention *attention);
void lks_cpu_store_kv(lks_device *device, const lks_attention *attention);
void lks_cpu_take_rows(lks_device *device, const float *x, uint32_t dim);
void lks_cpu_copy_rows(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
                       uint32_t dim);
void lks_cpu_matmul(lks_device *device, float *y, const lks_matmul *matmul);
void lks_cpu_sample(lks_device *device, const float *logits);

#endif
