/* Gives sequences their lanes and pages, oldest first, and moves them on from a lane where they are done. */
#include "daemon/sched/placement.h"

typedef struct {
    lks_older_ones older;
    lks_lane_load loads[LKS_MAX_LANES];
    bool are_loads_known;
} pass;

static void seat(lks_sched *sched, lks_seq *seq, const lks_offer *taken) {
    seq->lane = taken->lane;
    seq->stop = taken->stop;
    seq->is_starting = true;
    if (!seq->last_step) {
        seq->n_from_arena = taken->survey.n_loads;
        seq->n_from_disk = taken->survey.n_reads;
        seq->n_matched = taken->survey.n_matched;
        seq->checkpoints.is_fork[seq->n_matched * LKS_PAGE_ROWS / LKS_CHECKPOINT_ROWS] = true;
    }
    lks_seats_take(sched, seq);
    lks_pages_claim(sched, seq, taken->survey.n_found);
    lks_checkpoints_claim(sched, seq);
    lks_pages_grow(sched, seq, taken->n_pages);
}

static const lks_lane_load *loads_of(const lks_sched *sched, pass *state) {
    for (uint32_t l = 0; !state->are_loads_known && l < sched->layout->n_lanes; l++)
        state->loads[l] = lks_measure_lane(sched, l);
    state->are_loads_known = true;
    return state->loads;
}

/* False if the sequence has to wait, and then younger ones wait behind it. */
static bool clear_lane(lks_sched *sched, size_t index, const lks_offer *wanted, pass *state) {
    state->are_loads_known = false;
    if (lks_make_room(sched, index, wanted->lacking))
        return true;
    state->older.closed |= sched->lanes[wanted->lane].computes_in;
    return false;
}

static void admit(lks_sched *sched, size_t index, pass *state) {
    lks_seq *seq = sched->seqs[index];
    for (lks_offer best = {0};;) {
        if (!lks_find_offer(sched, seq, &state->older, loads_of(sched, state), &best) ||
            lks_should_follow(sched, index, best.survey.n_found))
            return;
        if (lks_seats_vacate(sched, best.lane))
            continue;
        if (!best.lacking) {
            seat(sched, seq, &best);
            state->are_loads_known = false;
            return;
        }
        if (!clear_lane(sched, index, &best, state))
            return;
    }
}

/* So that they must come back by way of the arena. */
static void forget_new_pages(lks_sched *sched, const lks_seq *seq, uint32_t lane, uint32_t first,
                             uint32_t end) {
    for (uint32_t h = 1; h < sched->lanes[lane].n_homes; h++) {
        uint32_t pool = sched->lanes[lane].homes[h].pool;
        for (uint32_t page = first; page < end; page++)
            lks_kv_pool_forget(sched->pools[pool], seq->keys[page]);
        lks_checkpoints_forget(sched, seq, pool, first * LKS_PAGE_ROWS, end * LKS_PAGE_ROWS);
    }
}

/* Whether a verify lane can take a finished prefill now. Where it holds pages in a pool that is short, it
 * has to let go of them to find out. */
static bool finds_verifier(lks_sched *sched, size_t index, pass *state) {
    lks_seq handed = *sched->seqs[index];
    handed.is_handed_over = true;
    for (lks_offer best = {0};
         lks_find_offer(sched, &handed, &state->older, loads_of(sched, state), &best);) {
        if (!best.lacking || lks_computes_in(sched, &handed, best.lacking) || (best.lacking >> LKS_ARENA & 1))
            return true;
        if (!clear_lane(sched, index, &best, state))
            break;
    }
    return false;
}

/* Its pages can only go by way of the arena, where others hold copies that they can do without. */
static void back_all_pages(lks_sched *sched, lks_seq *seq) {
    for (size_t i = sched->n_seqs; seq->n_backed < seq->n_published && i-- > 0;) {
        lks_seq *other = sched->seqs[i];
        if (other == seq || other->lane == LKS_NO_LANE || lks_computes_in(sched, other, 1u << LKS_ARENA) ||
            other->n_arrived < other->n_found)
            continue;
        lks_pages_release_copies(sched, other);
        lks_pages_publish(sched, seq);
    }
}

/* A finished prefill stays until a verify lane can take it, which keeps its pages safe and the prefill lane
 * from running ahead. */
static void move_on(lks_sched *sched, size_t index, pass *state) {
    lks_seq *seq = sched->seqs[index];
    bool hands_over = !(sched->lanes[seq->lane].shape->roles & LKS_ROLE_VERIFY) && lks_generates(seq) &&
                      seq->stop == lks_resume_point(sched, seq->n_known - 1);
    if (hands_over && (state->older.is_hand_over_blocked || !finds_verifier(sched, index, state))) {
        state->older.is_hand_over_blocked = true;
        return;
    }
    if (hands_over)
        back_all_pages(sched, seq);
    uint32_t lane = seq->lane, n_found = seq->n_found, n_backed = seq->n_backed;
    lks_unseat(sched, seq);
    seq->is_handed_over |= hands_over;
    if (seq->settings.reload)
        forget_new_pages(sched, seq, lane, n_found, n_backed);
}

/* Returns true if it has left its lane. */
static bool tend(lks_sched *sched, size_t index, pass *state) {
    lks_seq *seq = sched->seqs[index];
    if (!lks_pages_fetch(sched, seq)) {
        lks_unseat(sched, seq);
        seq->is_handed_over = false;
        return true;
    }
    lks_pages_publish(sched, seq);
    lks_checkpoints_back(sched, seq);
    if (seq->settings.preempt && seq->furthest - seq->preempted_at >= seq->settings.preempt) {
        seq->preempted_at = seq->furthest;
        lks_sched_preempt(sched, seq);
    } else if (lks_is_at_stop(seq)) {
        move_on(sched, index, state);
    }
    return seq->lane == LKS_NO_LANE;
}

static void advance_one(lks_sched *sched, size_t index, pass *state) {
    lks_seq *seq = sched->seqs[index];
    if (seq->lane == LKS_NO_LANE)
        admit(sched, index, state);
    while (seq->lane != LKS_NO_LANE && tend(sched, index, state)) {
        state->are_loads_known = false;
        admit(sched, index, state);
    }
    if (seq->lane == LKS_NO_LANE) {
        state->older.is_hand_over_blocked |= seq->is_handed_over;
        return;
    }
    uint64_t preemptions = sched->totals.preemptions;
    if (!lks_grow(sched, index))
        state->older.closed |= sched->lanes[seq->lane].computes_in;
    state->are_loads_known &= preemptions == sched->totals.preemptions;
    for (uint32_t p = 0; lks_pages_for(seq->stop) > seq->n_pages && p < LKS_POOLS; p++)
        state->older.n_growing[p] += sched->lanes[seq->lane].computes_in >> p & 1;
}

void lks_sched_advance(lks_sched *sched) {
    pass state = {0};
    sched->short_pools = 0;
    for (size_t i = 0; i < sched->n_seqs; i++)
        if (sched->seqs[i]->owner && !sched->seqs[i]->is_paused)
            advance_one(sched, i, &state);
    for (size_t i = 0; i < sched->n_seqs; i++)
        if (lks_is_running(sched->seqs[i]) && (sched->seqs[i]->n_drafts || sched->seqs[i]->n_wanted))
            lks_drafts_grow(sched, sched->seqs[i]);
}
