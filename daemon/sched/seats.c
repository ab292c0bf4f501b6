/* Which sequence has which of a lane's seats. Every worker runs a lane's steps in order, so a seat may be
 * given away while the jobs of its last holder are still under way. */
#include "daemon/sched/internal.h"

static bool is_free(const lks_seq *holder) {
    return !holder || !holder->owner;
}

bool lks_seats_vacate(lks_sched *sched, uint32_t lane) {
    lks_seq **holders = sched->lanes[lane].seat_holders, *paused = NULL;
    for (uint32_t seat = 0; holders && seat < sched->layout->parallel; seat++) {
        if (is_free(holders[seat]))
            return false;
        if (holders[seat]->is_paused && (!paused || holders[seat]->last_step < paused->last_step))
            paused = holders[seat];
    }
    if (paused)
        lks_sched_preempt(sched, paused);
    return paused != NULL;
}

void lks_seats_take(lks_sched *sched, lks_seq *seq) {
    lks_seq **holders = sched->lanes[seq->lane].seat_holders;
    if (!holders)
        return;
    for (seq->seat = 0; !is_free(holders[seq->seat]);)
        seq->seat++;
    holders[seq->seat] = seq;
}

void lks_seats_leave(lks_sched *sched, const lks_seq *seq) {
    lks_seq **holders = sched->lanes[seq->lane].seat_holders;
    if (holders && holders[seq->seat] == seq)
        holders[seq->seat] = NULL;
}
