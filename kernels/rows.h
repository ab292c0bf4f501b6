/* kernels/rows.h: how operations name a step's rows, and the rows that a sequence carries between steps. */
#ifndef LKS_KERNELS_ROWS_H
#define LKS_KERNELS_ROWS_H

#include <stdbool.h>
#include <stddef.h>

#include "kernels/scalar.h"

#define LKS_KV_PAGE_ROWS 64
#define LKS_KV_CHECKPOINT_ROWS 128
#define LKS_MAX_TAKEN_BACK 31 /* of a span's last rows, which its sequence's next span may run again */
#define LKS_MAX_RINGS 3       /* in one operation */

typedef enum { LKS_ALL_ROWS, LKS_OUTPUT_ROWS } lks_row_set;

/* Some columns of wider rows, one for each row of the step. */
typedef struct {
    const float *first;
    uint32_t stride; /* in floats */
} lks_columns;

/* Where a span's sequence keeps what pages cannot hold. A seat is private and changes with every step. A
 * checkpoint is what a seat needs in order to go on from a multiple of LKS_KV_CHECKPOINT_ROWS. */
typedef struct {
    uint32_t seat;
    bool restores; /* the rows before the span are in checkpoint `from`, and the seat holds anything */
    uint32_t from;
    /* Unless save_at is 0, it is a position in (the span's first, its end], to save in checkpoint `to`. */
    uint32_t save_at, to;
    uint32_t n_guessed; /* of its last rows: a recurrence can take back only these */
} lks_span_state;

LKS_SHARED bool lks_guesses_fit(uint32_t n_rows, lks_span_state state) {
    return state.n_guessed == 0 || (state.n_guessed < n_rows && state.n_guessed <= LKS_MAX_TAKEN_BACK);
}

/* Rows of which a seat keeps the latest. Position p is at index p % lks_ring_rows there, so taking rows back
 * moves nothing. A checkpoint at B holds positions [B - n_saved, B), in order. An operation that reads a ring
 * finds position p in `fresh` if p is in the span, and otherwise in the checkpoint that the span restores, or
 * else in its seat. */
typedef struct {
    lks_columns fresh;
    uint32_t width; /* in words of 4 bytes */
    uint32_t reach; /* no row reads further back */
    /* No row from a checkpoint's position on reads further back than that position less this. */
    uint32_t n_saved;
    size_t seat_offset, checkpoint_offset; /* in bytes, multiples of 16 */
} lks_ring;

LKS_SHARED uint32_t lks_ring_rows(uint32_t reach) {
    return reach + LKS_MAX_TAKEN_BACK;
}

#endif
