/* kernels/cuda/ops.cuh: the entries of lks_backend, each defined in the file of its subject. */
#pragma once

#include "kernels/cuda/device.cuh"

namespace lks {

size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols);
lks_matrix *create_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, lks_fault *fault);
bool write_rows(lks_device *device, lks_matrix *matrix, uint32_t first_row, uint32_t n_rows, const void *rows,
                lks_fault *fault);

size_t bank_bytes(lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols);
lks_bank *create_bank(lks_device *device, lks_type type, uint32_t n_experts, uint32_t rows, uint32_t cols,
                      lks_fault *fault);
bool write_bank_rows(lks_device *device, lks_bank *bank, size_t first_row, size_t n_rows, const void *rows,
                     lks_fault *fault);

bool attach_pages(lks_device *device, void *arena, size_t page_bytes, uint32_t n_slots, lks_fault *fault);
bool attach_state(lks_device *device, const lks_state_room *room, lks_fault *fault);
bool copy_pages(lks_device *device, const lks_page_move *moves, uint32_t n_moves, bool to_host,
                lks_fault *fault);
bool pin(lks_device *device, void *host, size_t bytes, lks_fault *fault);
void close_pages(lks_device *device);

bool upload_plan(lks_device *device, const lks_step *step, lks_fault *fault);
bool run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
         lks_fault *fault);
void forget_graphs(lks_device *device);

void embed(lks_device *device, float *y, const lks_matrix *table);
void rope(lks_device *device, const float *frequencies, float gain);
void rms_norm(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
              lks_row_set rows);
void swiglu(lks_device *device, const float *gate_up, uint32_t dim);
void rms_norm_columns(lks_device *device, lks_columns x, const float *weight, uint32_t dim, float eps);
void swiglu_columns(lks_device *device, lks_columns gate_up, uint32_t dim, float limit);
void attention(lks_device *device, const lks_attention *attention);
void store_kv(lks_device *device, const lks_attention *attention);
void take_rows(lks_device *device, const float *x, uint32_t dim);
void copy_rows(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
               uint32_t dim);
void matmul(lks_device *device, float *y, const lks_matmul *matmul);
void sample(lks_device *device, const float *logits);

void experts(lks_device *device, float *y, const lks_router *router, const lks_experts *experts);
const uint32_t *route(lks_device *device, const lks_router *router, const lks_loose_experts *experts);
lks_ticket run_wave(lks_device *device, const lks_router *router, const lks_loose_experts *experts,
                    const lks_wave *wave, lks_ticket after_send);
void add_picks(lks_device *device, float *y, const lks_router *router, const lks_loose_experts *experts);
lks_ticket send(lks_device *device, void *target, const void *host, size_t bytes, lks_ticket after_wave);
void await_send(lks_device *device, lks_ticket send);
/* These order the pass against the sends. */
void begin_wave(lks_device *device, lks_ticket after_send);
lks_ticket end_wave(lks_device *device);
void close_sends(lks_device *device);

void collapse_streams(lks_device *device, const float *streams, const lks_mixer *mixer);
void expand_streams(lks_device *device, float *streams, const float *y, uint32_t dim);
void average_streams(lks_device *device, float *y, uint32_t y_stride, const float *streams, uint32_t dim);

void compress(lks_device *device, const lks_latent_form *form, const lks_compressor *compressors,
              uint32_t count);
void choose_rows(lks_device *device, const lks_latent_form *form, const lks_indexer *indexer);
void attend_latent(lks_device *device, const lks_latent_form *form, const lks_latent_attention *attention);
void previous_rows(lks_device *device, float *y, const lks_ring *ring);
void keep_rows(lks_device *device, const lks_ring *rings, uint32_t count);

size_t scratch_bytes(const lks_limits *limits);
bool reserve(lks_device *device, const lks_limits *limits, lks_fault *fault);

} // namespace lks
