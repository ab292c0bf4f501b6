/* kernels/cpu/device.h: the CPU device's state, and the operations that spread kernels over its threads. */
#ifndef LKS_KERNELS_CPU_DEVICE_H
#define LKS_KERNELS_CPU_DEVICE_H

#include "kernels/cpu/bank.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/pool.h"

#define LKS_SPLIT_ROWS 4 /* steps up to this size also share out each row's keys */
#define LKS_SPLIT_PARTIALS 8192
#define LKS_SPLIT_LATENT_PARTS 64 /* of all the rows of such a step */
#define LKS_SAMPLING_THREADS 8
#define LKS_INDEX_BATCH 32 /* rows whose scores are held at once */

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

typedef struct {
    lks_pick *picks;         /* [row][slot] */
    uint32_t *chosen;        /* their experts alone */
    uint32_t *sorted;        /* indices of picks, by expert */
    uint8_t *int8_inputs[2]; /* [row], for blocks of 32 and of 256 */
    float *activations;      /* in sorted order, as are their int8 forms */
    uint8_t *int8_activations;
    float *outputs; /* [row][slot][hidden] */
} lks_moe_scratch;

struct lks_device {
    lks_pool *pool;
    lks_memory memory;
    const lks_cpu_kernels *fast_kernels, *avx2_kernels, *plain_kernels;
    uint32_t threads;
    lks_limits limits;
    bool reserved;

    uint8_t *arena;
    size_t page_bytes;
    uint32_t n_slots;
    lks_state_room state;
    uint8_t *seats;

    /* Scratch. */
    float *operand;
    lks_int8_operand int8[2]; /* for blocks of 32 and of 256 */
    float *angles;            /* [row][head_dim] */
    lks_row_place *places;
    lks_query_range *ranges;
    lks_partial *partials;
    float *latent_partials; /* [row][head][part] */
    lks_draw draws;         /* the scratch of all sampling threads */
    lks_moe_scratch moe;
    lks_stream_gates *gates; /* [row] */
    uint32_t gated_rows;     /* of the last collapse */
    lks_index_queries *index_queries;
    uint32_t *index_ranks;

    /* The running step. */
    const lks_step *step;
    lks_shape shape;
    const lks_cpu_kernels *kernels;
    lks_sample *samples;
    uint32_t operand_rows, operand_cols;
    bool slots_checked, writers_checked;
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

size_t lks_cpu_scratch_bytes(const lks_limits *limits);
bool lks_cpu_reserve(lks_device *device, const lks_limits *limits, lks_fault *fault);
bool lks_cpu_attach_state(lks_device *device, const lks_state_room *room, lks_fault *fault);
bool lks_cpu_run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
                 lks_fault *fault);

/* Fails the step, unless it has already failed, and returns false. */
bool lks_cpu_fail(lks_device *device, const char *format, ...) __attribute__((format(printf, 2, 3)));
uint32_t lks_cpu_step_threads(const lks_device *device);
/* Runs a loop on the step's threads; loop.threads, unless 0, is a further limit. */
void lks_cpu_parallel(const lks_device *device, lks_loop loop);
/* Gives the operand a new shape. False if the step has failed or the shape does not fit. */
bool lks_cpu_begin_operand(lks_device *device, uint32_t rows, uint32_t cols);

/* These fail the step if they return false. */

/* The span's pages exist, from the one that holds position `first` on. */
bool lks_cpu_check_pages(lks_device *device, const lks_span *span, uint32_t first);
/* The ring has rows of at least `width` words and fits, and every span's seat and checkpoints exist. */
bool lks_cpu_check_ring(lks_device *device, const lks_ring *ring, size_t width);
/* The span can read the ring from position `first` on. */
bool lks_cpu_check_reach(lks_device *device, const lks_ring *ring, const lks_span *span, uint32_t first);
bool lks_cpu_check_form(lks_device *device, const lks_latent_form *form, uint32_t dim);
/* Fills in all of `rows` but a span's pages. */
bool lks_cpu_find_paged_rows(lks_device *device, size_t page_offset, uint32_t ratio, uint32_t width,
                             lks_paged_rows *rows);

/* For the span that holds this row of the step. */
lks_ring_view lks_cpu_view_ring(const lks_device *device, const lks_ring *ring, size_t row);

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
void lks_cpu_rms_norm_columns(lks_device *device, lks_columns x, const float *weight, uint32_t dim,
                              float eps);
void lks_cpu_swiglu_columns(lks_device *device, lks_columns gate_up, uint32_t dim, float limit);
void lks_cpu_weighted_swiglu(lks_device *device, lks_columns gate_up, uint32_t dim);
void lks_cpu_experts(lks_device *device, float *y, const lks_router *router, const lks_experts *experts);
const uint32_t *lks_cpu_route(lks_device *device, const lks_router *router, const lks_loose_experts *experts);
lks_ticket lks_cpu_run_wave(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                            const lks_wave *wave, lks_ticket after_send);
void lks_cpu_add_picks(lks_device *device, float *y, const lks_router *router,
                       const lks_loose_experts *experts);
void lks_cpu_collapse_streams(lks_device *device, const float *streams, const lks_mixer *mixer);
void lks_cpu_expand_streams(lks_device *device, float *streams, const float *y, uint32_t dim);
void lks_cpu_average_streams(lks_device *device, float *y, uint32_t y_stride, const float *streams,
                             uint32_t dim);
void lks_cpu_compress(lks_device *device, const lks_latent_form *form, const lks_compressor *compressors,
                      uint32_t count);
void lks_cpu_choose_rows(lks_device *device, const lks_latent_form *form, const lks_indexer *indexer);
void lks_cpu_attend_latent(lks_device *device, const lks_latent_form *form,
                           const lks_latent_attention *attention);
void lks_cpu_recur(lks_device *device, const lks_recurrence *recurrence);
void lks_cpu_previous_rows(lks_device *device, float *y, const lks_ring *ring);
void lks_cpu_keep_rows(lks_device *device, const lks_ring *rings, uint32_t count);

#endif
