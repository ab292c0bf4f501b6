/* Gives sequences their lanes and pages, oldest first. One that is short of pages takes them from paused and
 * then from younger sequences, and keeps younger ones from taking any. So the oldest always gets on. */
#include "daemon/sched/internal.h"

/* A lane's cost is counted in rows to compute. */
#define COST_OF_NEIGHBOUR 64
#define COST_OF_LOAD 1

/* What the pass has seen of the sequences before the present one. */
typedef struct {
    uint32_t n_growing[LKS_POOLS];
    lks_pool_set closed; /* those of a lane that one waits for: a newcomer there would soon be preempted */
    bool is_hand_over_blocked;
} older_ones;

typedef struct {
    uint32_t seats;
    uint64_t backlog; /* rows */
} lane_load;

typedef struct {
    uint32_t lane, stop, n_pages;
    lks_survey survey; /* with the needs of all n_pages */
    lks_pool_set lacking;
    uint64_t cost;
} offer;

static bool is_running(const lks_seq *seq) {
    return seq->lane != LKS_NO_LANE && seq->owner && !seq->is_paused;
}

static bool generates(const lks_seq *seq) {
    return seq->settings.end > seq->settings.n_prompt;
}

static bool is_at_stop(const lks_seq *seq) {
    return seq->n_computed == seq->stop && seq->stop < seq->settings.end && seq->n_arrived == seq->n_found;
}

/* ---- Making room ---- */

static bool computes_in(const lks_sched *sched, const lks_seq *seq, lks_pool_set pools) {
    return (sched->lanes[seq->lane].computes_in & pools) != 0;
}

static bool holds(const lks_sched *sched, const lks_seq *seq, lks_pool_set pools) {
    return seq->lane != LKS_NO_LANE &&
           (computes_in(sched, seq, pools) || ((pools >> LKS_ARENA & 1) && lks_pages_are_in_arena(seq)));
}

/* An older one that waits to be handed over gives way to one that grows, whose place it may be waiting for.
 */
static lks_seq *choose_victim(const lks_sched *sched, size_t needy, lks_pool_set lacking) {
    lks_seq *paused = NULL, *youngest = NULL;
    bool grows = sched->seqs[needy]->lane != LKS_NO_LANE && !is_at_stop(sched->seqs[needy]);
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        if (!holds(sched, seq, lacking))
            continue;
        if (!seq->owner || (seq->n_sent == seq->settings.end && !seq->is_paused && !seq->is_unsettled))
            return NULL; /* it is about to end */
        if (seq->is_paused)
            paused = seq;
        else if (i > needy || (grows && is_at_stop(seq)))
            youngest = seq;
    }
    return paused ? paused : youngest;
}

/* Takes pages from one sequence and returns true, or else has the needy one wait. A sequence for which the
 * arena is only a copy goes on without that copy, once it has loaded it. */
static bool make_room(lks_sched *sched, size_t needy, lks_pool_set lacking) {
    lks_seq *victim = choose_victim(sched, needy, lacking);
    for (uint32_t p = 0; p < LKS_POOLS; p++)
        if ((lacking >> p & 1) && lks_kv_pool_counts(sched->pools[p]).draining > 0)
            victim = NULL;
    if (victim && (victim->is_paused || computes_in(sched, victim, lacking))) {
        lks_sched_preempt(sched, victim);
    } else if (victim && victim->n_arrived == victim->n_found) {
        lks_pages_release_copies(sched, victim);
    } else {
        sched->short_pools |= lacking;
        return false;
    }
    return true;
}

static lks_pool_set find_lacking(const lks_sched *sched, const lks_lane_state *lane, const uint32_t *needs) {
    lks_pool_set lacking = 0;
    for (uint32_t h = 0; h < lane->n_homes; h++) {
        uint32_t pool = lane->homes[h].pool;
        if (lane->homes[h].segments && needs[pool] > lks_kv_pool_counts(sched->pools[pool]).available)
            lacking |= 1u << pool;
    }
    return lacking;
}

/* False if it has to wait. */
static bool grow(lks_sched *sched, size_t index) {
    lks_seq *seq = sched->seqs[index];
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    uint32_t n_pages = lks_pages_for(seq->n_sent + lks_rows_ready(sched, seq)), needs[LKS_POOLS];
    if (n_pages <= seq->n_pages || (lane->computes_in & sched->short_pools))
        return n_pages <= seq->n_pages;
    for (size_t p = 0; p < LKS_POOLS; p++)
        needs[p] = n_pages - seq->n_pages;
    for (lks_pool_set lacking; (lacking = find_lacking(sched, lane, needs));)
        if (!make_room(sched, index, lacking))
            return false;
    lks_pages_grow(sched, seq, n_pages);
    return true;
}

/* ---- Choosing a lane ---- */

/* Only full pages can be handed over, so a lane that only prefills leaves the prompt's last rows to the next.
 */
static uint32_t choose_stop(const lks_sched *sched, const lks_seq *seq, const lks_lane_state *lane,
                            uint32_t start) {
    const lks_seq_settings *settings = &seq->settings;
    uint32_t stop = settings->end;
    if (!(lane->shape->roles & LKS_ROLE_VERIFY) && generates(seq))
        stop = lks_resume_point(sched, seq->n_known - 1);
    if (settings->reload && lane->n_homes > 1) {
        uint32_t stride = lks_smaller(settings->chunk, stop);
        stride = stride > lks_resume_rows(sched) ? stride : lks_resume_rows(sched);
        stop = lks_smaller(stop,
                           lks_resume_point(sched, (start > seq->furthest ? start : seq->furthest) + stride));
    }
    return stop;
}

/* It gets the pages for every token it has, so a prompt never starts that cannot end. It also leaves one for
 * each older sequence that will grow, or it would soon be preempted. */
static offer make_offer(const lks_sched *sched, const lks_seq *seq, uint32_t index, const older_ones *older,
                        lane_load load) {
    const lks_lane_state *lane = &sched->lanes[index];
    offer made = {.lane = index};
    lks_survey *survey = &made.survey;
    lks_pages_survey(sched, seq, index, survey);
    uint32_t start = survey->n_found * LKS_PAGE_ROWS;
    made.stop = choose_stop(sched, seq, lane, start);
    made.n_pages = lks_pages_for(lks_smaller(seq->n_known, made.stop));
    for (uint32_t p = 0; p < LKS_POOLS; p++)
        if (lane->computes_in >> p & 1)
            survey->needs[p] += made.n_pages - survey->n_found + older->n_growing[p];
    made.lacking = find_lacking(sched, lane, survey->needs);
    made.cost = seq->n_known - start + load.backlog + (uint64_t)load.seats * COST_OF_NEIGHBOUR +
                (uint64_t)(survey->n_loads + survey->n_reads) * COST_OF_LOAD;
    return made;
}

static lane_load measure(const lks_sched *sched, uint32_t lane) {
    lane_load load = {0};
    for (size_t i = 0; i < sched->n_seqs; i++) {
        const lks_seq *seq = sched->seqs[i];
        if (seq->lane == lane && is_running(seq)) {
            load.seats++;
            load.backlog += seq->n_known - lks_smaller(seq->n_computed, seq->n_known);
        }
    }
    return load;
}

static bool is_open(const lks_sched *sched, uint32_t index, const older_ones *older, lane_load load) {
    const lks_lane_state *lane = &sched->lanes[index];
    return lks_covers(sched->up, lane->shape->workers) && !(lane->computes_in & older->closed) &&
           load.seats < sched->layout->parallel;
}

/* The role that it needs next. With no full page left to compute, it has no use for a prefill lane. Every
 * waiter asks on every pass, so its last full page stands for all of them until the lane has a place. */
static unsigned role_of(const lks_sched *sched, const lks_seq *seq, const older_ones *older,
                        const lane_load *loads) {
    uint32_t n_full = lks_resume_point(sched, seq->n_known - 1) / LKS_PAGE_ROWS;
    if (seq->is_handed_over || (generates(seq) && n_full == 0))
        return LKS_ROLE_VERIFY;
    for (uint32_t l = 0; generates(seq) && l < sched->layout->n_lanes; l++) {
        const lks_lane *shape = sched->lanes[l].shape;
        lks_survey survey;
        if (shape->roles != LKS_ROLE_VERIFY || !lks_pages_can_find(sched, seq, l, n_full - 1))
            continue;
        if (lks_covers(sched->up, shape->workers) && !is_open(sched, l, older, loads[l]))
            return LKS_ROLE_VERIFY;
        lks_pages_survey(sched, seq, l, &survey);
        if (survey.n_found == n_full)
            return LKS_ROLE_VERIFY;
    }
    return LKS_ROLE_PREFILL;
}

/* The cheapest lane that has room, or else the cheapest. */
static bool find_offer(const lks_sched *sched, const lks_seq *seq, const older_ones *older,
                       const lane_load *loads, offer *best) {
    unsigned role = 0;
    bool has_offer = false;
    for (uint32_t l = 0; l < sched->layout->n_lanes; l++) {
        if (!is_open(sched, l, older, loads[l]))
            continue;
        role = role ? role : role_of(sched, seq, older, loads);
        if (!(sched->lanes[l].shape->roles & role))
            continue;
        offer made = make_offer(sched, seq, l, older, loads[l]);
        if (!has_offer || (!made.lacking != !best->lacking ? !made.lacking : made.cost < best->cost))
            *best = made;
        has_offer = true;
    }
    return has_offer;
}

/* The rows that a sequence in a lane will finish there, as things stand. */
static uint32_t promised_rows(const lks_seq *seq) {
    uint32_t end = lks_smaller(seq->n_known, is_running(seq) ? seq->stop : seq->n_sent);
    return seq->lane == LKS_NO_LANE ? 0 : lks_smaller(end, seq->n_pages * LKS_PAGE_ROWS);
}

/* Whether the first page that it lacks is the next that another sequence will finish. */
static bool awaits_page(const lks_sched *sched, const lks_seq *seq, uint32_t page) {
    for (size_t i = 0; page < seq->next_output / LKS_PAGE_ROWS && i < sched->n_seqs; i++) {
        const lks_seq *other = sched->seqs[i];
        if (other->n_published == page && page < promised_rows(other) / LKS_PAGE_ROWS &&
            lks_same_digest(other->keys[page], seq->keys[page]))
            return true;
    }
    return false;
}

/* Of their first `most`. A key stands for all the pages before it too. */
static uint32_t count_common_pages(const lks_seq *a, const lks_seq *b, uint32_t most) {
    uint32_t least = 0;
    while (least < most) {
        uint32_t middle = least + (most - least) / 2;
        if (lks_same_digest(a->keys[middle], b->keys[middle]))
            least = middle + 1;
        else
            most = middle;
    }
    return least;
}

/* Has an older sequence that is on its way to where the two part save a checkpoint there. That may find no
 * slot, so waiting for younger ones too might never end. */
static bool awaits_checkpoint(lks_sched *sched, size_t index, uint32_t n_found) {
    const lks_seq *seq = sched->seqs[index];
    for (size_t i = 0; i < index; i++) {
        lks_seq *other = sched->seqs[i];
        uint32_t most = lks_smaller(seq->next_output, promised_rows(other)) / LKS_PAGE_ROWS;
        uint32_t fork = lks_resume_point(sched, count_common_pages(seq, other, most) * LKS_PAGE_ROWS);
        if (fork > n_found * LKS_PAGE_ROWS && fork > other->n_computed) {
            other->checkpoints.is_fork[fork / LKS_CHECKPOINT_ROWS] = true;
            return true;
        }
    }
    return false;
}

static bool should_follow(lks_sched *sched, size_t index, uint32_t n_found) {
    return lks_has_rings(sched->layout) ? awaits_checkpoint(sched, index, n_found)
                                        : awaits_page(sched, sched->seqs[index], n_found);
}

static void seat(lks_sched *sched, lks_seq *seq, const offer *taken) {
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

/* ---- The pass ---- */

typedef struct {
    older_ones older;
    lane_load loads[LKS_MAX_LANES];
    bool are_loads_known;
} pass;

static const lane_load *loads_of(const lks_sched *sched, pass *state) {
    for (uint32_t l = 0; !state->are_loads_known && l < sched->layout->n_lanes; l++)
        state->loads[l] = measure(sched, l);
    state->are_loads_known = true;
    return state->loads;
}

/* False if the sequence has to wait, and then younger ones wait behind it. */
static bool clear_lane(lks_sched *sched, size_t index, const offer *wanted, pass *state) {
    state->are_loads_known = false;
    if (make_room(sched, index, wanted->lacking))
        return true;
    state->older.closed |= sched->lanes[wanted->lane].computes_in;
    return false;
}

static void admit(lks_sched *sched, size_t index, pass *state) {
    lks_seq *seq = sched->seqs[index];
    for (offer best = {0};;) {
        if (!find_offer(sched, seq, &state->older, loads_of(sched, state), &best) ||
            should_follow(sched, index, best.survey.n_found))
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
    for (offer best = {0}; find_offer(sched, &handed, &state->older, loads_of(sched, state), &best);) {
        if (!best.lacking || computes_in(sched, &handed, best.lacking) || (best.lacking >> LKS_ARENA & 1))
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
        if (other == seq || other->lane == LKS_NO_LANE || computes_in(sched, other, 1u << LKS_ARENA) ||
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
    bool hands_over = !(sched->lanes[seq->lane].shape->roles & LKS_ROLE_VERIFY) && generates(seq) &&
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
    } else if (is_at_stop(seq)) {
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
    if (!grow(sched, index))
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
        if (is_running(sched->seqs[i]) && (sched->seqs[i]->n_drafts || sched->seqs[i]->n_wanted))
            lks_drafts_grow(sched, sched->seqs[i]);
}
