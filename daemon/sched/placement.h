/* daemon/sched/placement.h: what the files that place sequences share. */
#ifndef LKS_DAEMON_SCHED_PLACEMENT_H
#define LKS_DAEMON_SCHED_PLACEMENT_H

#include "daemon/sched/internal.h"

/* What the pass has seen of the sequences before the present one. */
typedef struct {
    uint32_t n_growing[LKS_POOLS];
    lks_pool_set closed; /* those of a lane that one waits for: a newcomer there would soon be preempted */
    bool is_hand_over_blocked;
} lks_older_ones;

typedef struct {
    uint32_t seats;
    uint64_t backlog; /* rows */
} lks_lane_load;

typedef struct {
    uint32_t lane, stop, n_pages;
    lks_survey survey; /* with the needs of all n_pages */
    lks_pool_set lacking;
    uint64_t cost;
} lks_offer;

static inline bool lks_is_running(const lks_seq *seq) {
    return seq->lane != LKS_NO_LANE && seq->owner && !seq->is_paused;
}

static inline bool lks_generates(const lks_seq *seq) {
    return seq->settings.end > seq->settings.n_prompt;
}

static inline bool lks_is_at_stop(const lks_seq *seq) {
    return seq->n_computed == seq->stop && seq->stop < seq->settings.end && seq->n_arrived == seq->n_found;
}

static inline bool lks_computes_in(const lks_sched *sched, const lks_seq *seq, lks_pool_set pools) {
    return (sched->lanes[seq->lane].computes_in & pools) != 0;
}

/* room.c */
/* The lane's pools that have fewer available slots than `needs` says. */
lks_pool_set lks_find_lacking(const lks_sched *sched, const lks_lane_state *lane, const uint32_t *needs);
/* Takes pages from one sequence and returns true, or else has the needy one wait. */
bool lks_make_room(lks_sched *sched, size_t needy, lks_pool_set lacking);
/* Gets it the pages for the rows that it has ready. False if it has to wait. */
bool lks_grow(lks_sched *sched, size_t index);

/* offers.c */
lks_lane_load lks_measure_lane(const lks_sched *sched, uint32_t lane);
/* The cheapest lane that has room, or else the cheapest. */
bool lks_find_offer(const lks_sched *sched, const lks_seq *seq, const lks_older_ones *older,
                    const lks_lane_load *loads, lks_offer *best);

/* following.c */
/* Whether it waits for another sequence, which is about to compute what follows its n_found pages. */
bool lks_should_follow(lks_sched *sched, size_t index, uint32_t n_found);

#endif
