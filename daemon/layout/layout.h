/* daemon/layout/layout.h: which worker holds which layers, and the lanes that they form. Plain data. */
#ifndef LKS_DAEMON_LAYOUT_LAYOUT_H
#define LKS_DAEMON_LAYOUT_LAYOUT_H

#include "proto/options.h"

#define LKS_MAX_LANES (2 * LKS_MAX_WORKERS)
#define LKS_LANE_ROLES (LKS_ROLE_PREFILL | LKS_ROLE_VERIFY)

/* Every worker's first layer cuts the model into segments, and a drafter's state is one more, after them. A
 * set of them is a bit mask. */
typedef uint32_t lks_segments;
typedef uint32_t lks_worker_set; /* bit i is worker i */

typedef struct {
    unsigned roles; /* lks_role bits */
    bool is_gpu;
    uint32_t first_layer, n_layers; /* none for a worker that only drafts */
    bool has_drafter;               /* then it has the last layer, or none */
    lks_segments segments;          /* none: it idles */
    uint32_t device_slots;          /* 0: it computes in the arena */
    uint32_t device_checkpoints;
    uint64_t expert_cache, expert_ram; /* in bytes; 0 unless its experts stream */
} lks_layout_worker;

/* Workers that hold every layer once, in order: the way that a step goes. A worker that holds only some
 * layers may be in two lanes, one that prefills and one that verifies. With a drafter, every lane's last
 * stage has it. That may be a worker without layers, which may be in any number of lanes. */
typedef struct {
    unsigned roles; /* LKS_ROLE_PREFILL, LKS_ROLE_VERIFY or both */
    uint32_t stages[LKS_MAX_WORKERS], n_stages;
    lks_worker_set workers;
    uint32_t chunk; /* the rows that every stage has room for, and at least `parallel` decodes fit as well */
    /* With several stages, lks_lane_depth buffers of handoff_bytes each lie in the arena from this offset on.
     */
    uint64_t handoff_offset, handoff_bytes;
} lks_lane;

/* Some lane has each of the two roles, and every worker with layers is in a lane. */
typedef struct {
    lks_layout_worker workers[LKS_MAX_WORKERS];
    uint32_t n_workers;
    lks_lane lanes[LKS_MAX_LANES];
    uint32_t n_lanes;
    lks_segments all_segments;
    uint32_t arena_slots;
    uint32_t retained_slots; /* past this many, a cached page is evicted rather than a new slot touched */
    uint64_t page_bytes, arena_bytes;
    uint32_t context;  /* every pool that a worker computes in holds a sequence this long */
    uint32_t parallel; /* sequences in one lane */
    bool has_drafter, drafter_reads_features;
    /* Zero unless the model has rings. Then every pool has room for at least one checkpoint. */
    uint32_t arena_checkpoints, retained_checkpoints;
    uint32_t checkpoint_interval; /* in positions */
    uint64_t checkpoint_bytes, checkpoints_offset;
} lks_layout;

static inline bool lks_has_rings(const lks_layout *layout) {
    return layout->checkpoint_bytes > 0;
}

/* A worker has `parallel` seats for each of its lanes. These are its seats for the first n_lanes of the
 * layout. */
static inline uint32_t lks_seats_of(const lks_layout *layout, uint32_t worker, uint32_t n_lanes) {
    uint32_t n_seats = 0;
    for (uint32_t l = 0; lks_has_rings(layout) && l < n_lanes; l++)
        n_seats += (layout->lanes[l].workers >> worker & 1) * layout->parallel;
    return n_seats;
}

/* Steps under way in a lane: one for each stage, and one that waits. */
static inline uint32_t lks_lane_depth(const lks_lane *lane) {
    return lane->n_stages + 1;
}

#endif
