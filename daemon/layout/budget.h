/* daemon/layout/budget.h: chooses the sizes of the arena, the mirrors and the context. Pure arithmetic. */
#ifndef LKS_DAEMON_LAYOUT_BUDGET_H
#define LKS_DAEMON_LAYOUT_BUDGET_H

#include "daemon/layout/demand.h"

/* Besides those at intervals: a fork, the prompt's, the reply's and its successor. */
#define LKS_CHECKPOINTS_PER_REQUEST 4
#define LKS_SEATS_SHARE 4 /* by default they take at most one part in this many of what weights leave */

static inline uint64_t lks_left_of(uint64_t whole, uint64_t part) {
    return whole > part ? whole - part : 0;
}

/* Completes a layout that has its lanes. Refuses, with the numbers, a model or a flag that does not fit. */
bool lks_budget(const lks_demand *demand, lks_layout *layout, lks_error *err);

/* What is left of some memory, or of a worker's card, beside the processes themselves. */
uint64_t lks_less_headroom(uint64_t bytes);
uint64_t lks_card_room(const lks_demand *demand, uint32_t worker, uint32_t n_workers);
/* What the lanes' hand-off buffers may take of host memory. */
uint64_t lks_most_handoff_bytes(const lks_demand *demand, const lks_layout *layout);

typedef struct {
    char text[24];
} lks_size_text;

/* "512 B", "1.5 GiB" */
lks_size_text lks_size_as_text(uint64_t bytes);

#endif
