/* worker/model/chunk.h: reads a weight from its files, checks and hashes it, and converts it to what the
 * device takes. A matrix or a bank is read a chunk of rows at a time, in slices that threads may share. */
#ifndef LKS_WORKER_MODEL_CHUNK_H
#define LKS_WORKER_MODEL_CHUNK_H

#include "worker/format/direct.h"
#include "worker/model/weights.h"

/* Both are part of the digest's definition. */
#define LKS_CHUNK_BYTES (16u << 20)
#define LKS_CHUNK_SLICES 32

/* Starts zeroed, and keeps its buffers from one plan to the next. */
typedef struct {
    const lks_source *source;
    const lks_weight *weight;
    size_t first_row, n_rows, slice_rows; /* rows are numbered through all the weight's parts */
    uint32_t n_slices;
    char *stored, *converted; /* the same, if the device takes the rows as they are */
    char *lent;               /* optional: LKS_CHUNK_BYTES that the device reads fast */
    lks_buffer own[2];
    struct {
        lks_digest digest;
        lks_error err;
    } slices[LKS_CHUNK_SLICES];
} lks_chunk;

size_t lks_stored_row_bytes(const lks_weight *weight); /* of a matrix or a bank, in its parts' type */

/* Makes room for the chunk that starts at first_row, which is 0 or the end of the one before. */
bool lks_chunk_plan(lks_chunk *chunk, const lks_source *source, const lks_weight *weight, size_t first_row,
                    lks_error *err);
void lks_chunk_read_slice(void *chunk, uint32_t slice);
/* Once every slice is read. Reports the first fault, or adds the rows to the digest. */
bool lks_chunk_finish(const lks_chunk *chunk, lks_digest *digest, lks_error *err);
void lks_chunk_free(lks_chunk *chunk);

/* One thread's. */
typedef struct {
    const lks_source *source;
    lks_direct *direct;
    lks_buffer stored; /* rows on their way to another type */
} lks_expert_reader;

/* Gives one matrix of a bank the bytes that loading the whole bank would, and hashes nothing. */
bool lks_read_expert(lks_expert_reader *reader, const lks_weight *bank, uint32_t expert, bool is_known_finite,
                     char *out, lks_error *err);

/* Widens a vector's parts into out, [lks_weight_rows], and adds them to the weights' digest. */
bool lks_read_vector(lks_weights *weights, const lks_weight *weight, float *out, lks_error *err);

#endif
