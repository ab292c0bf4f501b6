/* Chooses a lane for a sequence that has none. */
#include "daemon/sched/placement.h"

/* A lane's cost is counted in rows to compute. */
#define COST_OF_NEIGHBOUR 64
#define COST_OF_LOAD 1

/* Only full pages can be handed over, so a lane that only prefills leaves the prompt's last rows to the next.
 */
static uint32_t choose_stop(const lks_sched *sched, const lks_seq *seq, const lks_lane_state *lane,
                            uint32_t start) {
    const lks_seq_settings *settings = &seq->settings;
    uint32_t stop = settings->end;
    if (!(lane->shape->roles & LKS_ROLE_VERIFY) && lks_generates(seq))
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
static lks_offer make_offer(const lks_sched *sched, const lks_seq *seq, uint32_t index,
                            const lks_older_ones *older, lks_lane_load load) {
    const lks_lane_state *lane = &sched->lanes[index];
    lks_offer made = {.lane = index};
    lks_survey *survey = &made.survey;
    lks_pages_survey(sched, seq, index, survey);
    uint32_t start = survey->n_found * LKS_PAGE_ROWS;
    made.stop = choose_stop(sched, seq, lane, start);
    made.n_pages = lks_pages_for(lks_smaller(seq->n_known, made.stop));
    for (uint32_t p = 0; p < LKS_POOLS; p++)
        if (lane->computes_in >> p & 1)
            survey->needs[p] += made.n_pages - survey->n_found + older->n_growing[p];
    made.lacking = lks_find_lacking(sched, lane, survey->needs);
    made.cost = seq->n_known - start + load.backlog + (uint64_t)load.seats * COST_OF_NEIGHBOUR +
                (uint64_t)(survey->n_loads + survey->n_reads) * COST_OF_LOAD;
    return made;
}

lks_lane_load lks_measure_lane(const lks_sched *sched, uint32_t lane) {
    lks_lane_load load = {0};
    for (size_t i = 0; i < sched->n_seqs; i++) {
        const lks_seq *seq = sched->seqs[i];
        if (seq->lane == lane && lks_is_running(seq)) {
            load.seats++;
            load.backlog += seq->n_known - lks_smaller(seq->n_computed, seq->n_known);
        }
    }
    return load;
}

static bool is_open(const lks_sched *sched, uint32_t index, const lks_older_ones *older, lks_lane_load load) {
    const lks_lane_state *lane = &sched->lanes[index];
    return lks_covers(sched->up, lane->shape->workers) && !(lane->computes_in & older->closed) &&
           load.seats < sched->layout->parallel;
}

/* The role that it needs next. With no full page left to compute, it has no use for a prefill lane. Every
 * waiter asks on every pass, so its last full page stands for all of them until the lane has a place. */
static unsigned role_of(const lks_sched *sched, const lks_seq *seq, const lks_older_ones *older,
                        const lks_lane_load *loads) {
    uint32_t n_full = lks_resume_point(sched, seq->n_known - 1) / LKS_PAGE_ROWS;
    if (seq->is_handed_over || (lks_generates(seq) && n_full == 0))
        return LKS_ROLE_VERIFY;
    for (uint32_t l = 0; lks_generates(seq) && l < sched->layout->n_lanes; l++) {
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

bool lks_find_offer(const lks_sched *sched, const lks_seq *seq, const lks_older_ones *older,
                    const lks_lane_load *loads, lks_offer *best) {
    unsigned role = 0;
    bool has_offer = false;
    for (uint32_t l = 0; l < sched->layout->n_lanes; l++) {
        if (!is_open(sched, l, older, loads[l]))
            continue;
        role = role ? role : role_of(sched, seq, older, loads);
        if (!(sched->lanes[l].shape->roles & role))
            continue;
        lks_offer made = make_offer(sched, seq, l, older, loads[l]);
        if (!has_offer || (!made.lacking != !best->lacking ? !made.lacking : made.cost < best->cost))
            *best = made;
        has_offer = true;
    }
    return has_offer;
}
