/* kernels/gpu/ops.cuh: the entries of lks_backend, each defined in the file of its subject. */
#pragma once

#include "kernels/gpu/device.cuh"

namespace lks {

/* Each vendor has its own of these three. */
bool count_cards(int *count, lks_fault *fault);
bool identify_card(lks_device *device, lks_fault *fault);
/* The shared memory that each block should ask for, so that the blocks spread evenly. */
size_t spreading_bytes(const lks_device *device, uint32_t blocks);

lks_backend portable_table();
bool open_device(lks_device **out, const arithmetic &math, uint32_t index, lks_fault *fault);
void close_device(lks_device *device);
void describe(lks_device *device, lks_device_info *info);
float *floats(lks_device *device, size_t count, const float *initial, lks_fault *fault);
bool copy_floats(lks_device *device, float *to, const float *from, size_t count, lks_fault *fault);

lks_matrix *new_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols, size_t bytes,
                       lks_fault *fault);
void *lend_memory(size_t bytes);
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
/* For kernels. NULL if there is no such slot, or if it lies in the arena and is not pinned. */
uint8_t *slot_address(const lks_device *device, const slot_array &slots, uint32_t slot);
void close_pages(lks_device *device);

bool pin(lks_device *device, void *host, size_t bytes, lks_fault *fault);
/* Only with unified memory. NULL if it is not pinned. */
uint8_t *device_address(const lks_device *device, const void *host);
void close_pins(lks_device *device);

/* The parts of keys that a step's items would walk, over all KV heads. */
uint64_t count_item_parts(const lks_shape &shape, const lks_step *step, uint32_t item_pairs);
bool upload_plan(lks_device *device, const lks_step *step, lks_fault *fault);
bool run(lks_device *device, const lks_step *step, lks_pass pass, void *model, lks_sample *samples,
         lks_fault *fault);
void forget_graphs(lks_device *device);

void rope(lks_device *device, const float *frequencies, float gain);
void copy_rows(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
               uint32_t dim);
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

void expand_streams(lks_device *device, float *streams, const float *y, uint32_t dim);
void average_streams(lks_device *device, float *y, uint32_t y_stride, const float *streams, uint32_t dim);

void compress(lks_device *device, const lks_latent_form *form, const lks_compressor *compressors,
              uint32_t count);
void choose_rows(lks_device *device, const lks_latent_form *form, const lks_indexer *indexer);
void previous_rows(lks_device *device, float *y, const lks_ring *ring);
void keep_rows(lks_device *device, const lks_ring *rings, uint32_t count);

size_t scratch_bytes(const arithmetic &math, const lks_limits *limits);
bool reserve(lks_device *device, const lks_limits *limits, lks_fault *fault);

} // namespace lks
