/* kernels/cpu/cached_rows.h: where one span finds the rows of a ring, and its compressed rows. */
#ifndef LKS_KERNELS_CPU_CACHED_ROWS_H
#define LKS_KERNELS_CPU_CACHED_ROWS_H

#include "kernels/backend.h"

static inline const float *lks_columns_row(lks_columns columns, size_t row) {
    return columns.first + row * columns.stride;
}

/* Of the `count` positions before `position`, the first that exists. */
static inline uint32_t lks_positions_back(uint32_t position, uint32_t count) {
    return position > count ? position - count : 0;
}

typedef struct {
    const lks_ring *ring;
    lks_columns fresh;  /* from the span's first row on */
    uint32_t position;  /* of that row */
    const float *saved; /* the checkpoint's rows, if the span restores one */
    float *seat;
} lks_ring_view;

static inline float *lks_seat_row(const lks_ring_view *view, uint32_t position) {
    return view->seat + (size_t)(position % lks_ring_rows(view->ring->reach)) * view->ring->width;
}

static inline const float *lks_ring_row(const lks_ring_view *view, uint32_t position) {
    if (position >= view->position)
        return lks_columns_row(view->fresh, position - view->position);
    if (view->saved)
        return view->saved + (size_t)(view->ring->n_saved - (view->position - position)) * view->ring->width;
    return lks_seat_row(view, position);
}

typedef struct {
    uint8_t *first; /* in slot 0 */
    const uint32_t *pages;
    size_t page_bytes, row_bytes;
    uint32_t ratio;
} lks_paged_rows;

static inline void *lks_paged_row(const lks_paged_rows *rows, uint32_t j) {
    return rows->first + rows->pages[lks_compressed_page(j, rows->ratio)] * rows->page_bytes +
           j % lks_compressed_per_page(rows->ratio) * rows->row_bytes;
}

/* The vectors that one row attends to, in order. */
typedef struct {
    lks_ring_view window;
    uint32_t first_position, n_window;
    lks_paged_rows compressed;
    const uint32_t *chosen; /* NULL for all */
    uint32_t n_compressed;
} lks_latent_list;

static inline uint32_t lks_list_length(const lks_latent_list *list) {
    return list->n_window + list->n_compressed;
}

static inline const void *lks_list_entry(const lks_latent_list *list, uint32_t entry) {
    if (entry < list->n_window)
        return lks_ring_row(&list->window, list->first_position + entry);
    entry -= list->n_window;
    return lks_paged_row(&list->compressed, list->chosen ? list->chosen[entry] : entry);
}

#endif
