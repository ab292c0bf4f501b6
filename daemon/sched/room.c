/* A sequence that is short of pages takes them from paused and then from younger ones, and keeps younger ones
 * from taking any. So the oldest always gets on. */
#include "daemon/sched/placement.h"

static bool holds(const lks_sched *sched, const lks_seq *seq, lks_pool_set pools) {
    return seq->lane != LKS_NO_LANE &&
           (lks_computes_in(sched, seq, pools) || ((pools >> LKS_ARENA & 1) && lks_pages_are_in_arena(seq)));
}

/* An older one that waits to be handed over gives way to one that grows, whose place it may be waiting for.
 */
static lks_seq *choose_victim(const lks_sched *sched, size_t needy, lks_pool_set lacking) {
    lks_seq *paused = NULL, *youngest = NULL;
    bool grows = sched->seqs[needy]->lane != LKS_NO_LANE && !lks_is_at_stop(sched->seqs[needy]);
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        if (!holds(sched, seq, lacking))
            continue;
        if (!seq->owner || (seq->n_sent == seq->settings.end && !seq->is_paused && !seq->is_unsettled))
            return NULL; /* it is about to end */
        if (seq->is_paused)
            paused = seq;
        else if (i > needy || (grows && lks_is_at_stop(seq)))
            youngest = seq;
    }
    return paused ? paused : youngest;
}

/* A sequence for which the arena is only a copy goes on without that copy, once it has loaded it. */
bool lks_make_room(lks_sched *sched, size_t needy, lks_pool_set lacking) {
    lks_seq *victim = choose_victim(sched, needy, lacking);
    for (uint32_t p = 0; p < LKS_POOLS; p++)
        if ((lacking >> p & 1) && lks_kv_pool_counts(sched->pools[p]).draining > 0)
            victim = NULL;
    if (victim && (victim->is_paused || lks_computes_in(sched, victim, lacking))) {
        lks_sched_preempt(sched, victim);
    } else if (victim && victim->n_arrived == victim->n_found) {
        lks_pages_release_copies(sched, victim);
    } else {
        sched->short_pools |= lacking;
        return false;
    }
    return true;
}

lks_pool_set lks_find_lacking(const lks_sched *sched, const lks_lane_state *lane, const uint32_t *needs) {
    lks_pool_set lacking = 0;
    for (uint32_t h = 0; h < lane->n_homes; h++) {
        uint32_t pool = lane->homes[h].pool;
        if (lane->homes[h].segments && needs[pool] > lks_kv_pool_counts(sched->pools[pool]).available)
            lacking |= 1u << pool;
    }
    return lacking;
}

bool lks_grow(lks_sched *sched, size_t index) {
    lks_seq *seq = sched->seqs[index];
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    uint32_t n_pages = lks_pages_for(seq->n_sent + lks_rows_ready(sched, seq)), needs[LKS_POOLS];
    if (n_pages <= seq->n_pages || (lane->computes_in & sched->short_pools))
        return n_pages <= seq->n_pages;
    for (size_t p = 0; p < LKS_POOLS; p++)
        needs[p] = n_pages - seq->n_pages;
    for (lks_pool_set lacking; (lacking = lks_find_lacking(sched, lane, needs));)
        if (!lks_make_room(sched, index, lacking))
            return false;
    lks_pages_grow(sched, seq, n_pages);
    return true;
}
