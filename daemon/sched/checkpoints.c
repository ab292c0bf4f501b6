/* A sequence's checkpoints: the one that it starts from, and those that its jobs save. They only spare work,
 * so whatever finds no slot is left out, and nobody waits for one. */
#include "daemon/kv/eviction.h"
#include "daemon/kv/key.h"
#include "daemon/sched/internal.h"

#define STRIDE LKS_CHECKPOINT_ROWS
/* A prompt's last tokens open the reply, and a template may write them otherwise in the next turn. */
#define OPENING_ROWS 6

static uint32_t last_page(uint32_t position) {
    return position / LKS_PAGE_ROWS - 1;
}

static lks_digest key_at(const lks_seq *seq, uint32_t position) {
    return lks_key_of_checkpoint(seq->keys[last_page(position)]);
}

static lks_kv_pool *pool_of(const lks_sched *sched, const lks_lane_state *lane, uint32_t home) {
    return sched->checkpoints[lane->homes[home].pool];
}

static lks_slot *find(const lks_kv_pool *pool, lks_digest key) {
    uint32_t slot = pool ? lks_kv_pool_find(pool, key) : LKS_NO_SLOT;
    return slot == LKS_NO_SLOT ? NULL : lks_kv_pool_at(pool, slot);
}

static bool has_room(const lks_kv_pool *pool) {
    return lks_kv_pool_counts(pool).available > 0;
}

static void name(lks_kv_pool *pool, uint32_t slot, const lks_seq *seq, uint32_t position, bool is_interim) {
    const lks_slot *twin = find(pool, key_at(seq, position));
    lks_slot *entry = lks_kv_pool_at(pool, slot);
    entry->depth = last_page(position);
    entry->is_private = seq->settings.is_private;
    entry->is_interim = is_interim && (!twin || twin->is_interim);
    lks_kv_pool_name(pool, slot, key_at(seq, position));
}

/* It is worth as much as the last page before it. */
static void leave_in_cache(lks_kv_pool *pool, uint32_t slot, const lks_seq *seq) {
    lks_slot *entry = lks_kv_pool_at(pool, slot);
    lks_eviction_rate(entry, entry->depth, seq->last_step ? seq->n_cached : seq->n_found,
                      seq->n_known / LKS_PAGE_ROWS);
    lks_kv_pool_drop(pool, slot);
}

/* ---- Interim checkpoints ---- */

static void make_lasting(lks_sched *sched, lks_digest key) {
    for (uint32_t p = 0; p < LKS_POOLS; p++) {
        lks_slot *entry = find(sched->checkpoints[p], key);
        if (entry)
            entry->is_interim = false;
    }
    uint32_t slot = lks_kv_pool_find(sched->checkpoints[LKS_ARENA], key);
    if (slot != LKS_NO_SLOT)
        lks_copies_offer(sched, LKS_CHECKPOINTS, slot);
}

static void drop_previous(lks_sched *sched, lks_seq *seq) {
    for (uint32_t p = 0; seq->checkpoints.previous && p < LKS_POOLS; p++) {
        const lks_slot *entry = find(sched->checkpoints[p], key_at(seq, seq->checkpoints.previous));
        if (entry && entry->is_interim)
            lks_kv_pool_forget(sched->checkpoints[p], entry->key);
    }
    seq->checkpoints.previous = 0;
}

/* ---- Restoring ---- */

bool lks_checkpoints_can_find(const lks_sched *sched, const lks_seq *seq, const lks_lane_state *lane,
                              uint32_t position) {
    lks_whereabouts at;
    if (!lks_homes_locate(sched, lane, LKS_CHECKPOINTS, key_at(seq, position), &at) ||
        (at.needs_load && lks_shuns_loads(seq)))
        return false;
    for (uint32_t h = !at.uses_arena; h < lane->n_homes; h++)
        if (at.slots[h] == LKS_NO_SLOT && !has_room(pool_of(sched, lane, h)))
            return false;
    return true;
}

void lks_checkpoints_claim(lks_sched *sched, lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    lks_seq_checkpoints *own = &seq->checkpoints;
    uint32_t position = seq->n_sent;
    lks_whereabouts at;
    if (!lks_has_rings(sched->layout) || position == 0)
        return;
    lks_homes_locate(sched, lane, LKS_CHECKPOINTS, key_at(seq, position), &at);
    for (uint32_t h = 0; h < lane->n_homes; h++) {
        lks_kv_pool *pool = pool_of(sched, lane, h);
        own->source[h] = at.slots[h];
        if (at.slots[h] != LKS_NO_SLOT) {
            lks_kv_pool_hold(pool, at.slots[h]);
        } else if (h > 0 || at.uses_arena) {
            own->source[h] = lks_kv_pool_take(pool);
            name(pool, own->source[h], seq, position, false);
        }
    }
    if (at.needs_read)
        lks_copies_add_read(sched, LKS_CHECKPOINTS, own->source[0]);
    make_lasting(sched, key_at(seq, position));
    own->must_restore = true;
    own->latest = position;
}

static void release_source(lks_sched *sched, lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    for (uint32_t h = 0; seq->checkpoints.must_restore && h < lane->n_homes; h++)
        if (seq->checkpoints.source[h] != LKS_NO_SLOT)
            leave_in_cache(pool_of(sched, lane, h), seq->checkpoints.source[h], seq);
    seq->checkpoints.must_restore = false;
}

/* ---- Choosing where to save ---- */

/* A later prompt may resume here. One at the prompt's very end would cost its last job a second step. */
static bool is_lasting(const lks_sched *sched, const lks_seq *seq, uint32_t position) {
    uint32_t n_prompt = seq->settings.n_prompt;
    bool is_near_end = position >= lks_resume_point(sched, n_prompt - lks_smaller(n_prompt, OPENING_ROWS));
    return (is_near_end && position < n_prompt) || seq->checkpoints.is_fork[position / STRIDE] ||
           (position % sched->layout->checkpoint_interval == 0 && position != n_prompt);
}

static bool is_wanted(const lks_sched *sched, const lks_seq *seq, uint32_t position) {
    bool is_reply_end = position > seq->settings.n_prompt && position + STRIDE >= seq->n_known;
    bool leaves_lane = position == seq->stop && position < seq->settings.end;
    return is_reply_end || leaves_lane || seq->settings.preempt || is_lasting(sched, seq, position);
}

/* The first position in (after, end] to save at, or 0. */
static uint32_t next_wanted(const lks_sched *sched, const lks_seq *seq, uint32_t after, uint32_t end) {
    for (uint32_t at = after - after % STRIDE + STRIDE; lks_has_rings(sched->layout) && at <= end;
         at += STRIDE)
        if (is_wanted(sched, seq, at))
            return at;
    return 0;
}

uint32_t lks_checkpoints_cut(const lks_sched *sched, const lks_seq *seq, uint32_t n_rows) {
    uint32_t end = seq->n_sent + n_rows, first = next_wanted(sched, seq, seq->n_sent, end);
    uint32_t second = first ? next_wanted(sched, seq, first, end) : 0;
    return second ? second - 1 - seq->n_sent : n_rows;
}

/* Enough for one from each step under way, and then for one that is wanted. */
static bool has_slots_to_spare(const lks_sched *sched, const lks_lane_state *lane) {
    for (uint32_t h = 0; h < lane->n_homes; h++) {
        lks_kv_counts counts = lks_kv_pool_counts(pool_of(sched, lane, h));
        if (counts.available <= lks_lane_depth(lane->shape) || 2 * counts.available < counts.total)
            return false;
    }
    return true;
}

/* A prefill may be cancelled at any step, and its seat is then lost. So a job that is wanted to save nowhere
 * saves as late as it can. */
static uint32_t choose_save(const lks_sched *sched, const lks_seq *seq, const lks_sched_job *job) {
    uint32_t end = job->position + job->n_rows, wanted = next_wanted(sched, seq, job->position, end);
    uint32_t last = end - end % STRIDE;
    if (wanted || !lks_has_rings(sched->layout) || last <= job->position || end >= seq->n_known)
        return wanted;
    return has_slots_to_spare(sched, &sched->lanes[seq->lane]) ? last : 0;
}

/* ---- Jobs ---- */

/* One slot in each pool that the lane computes in, or none at all. */
static bool take_targets(lks_sched *sched, const lks_lane_state *lane, uint32_t targets[LKS_POOLS]) {
    for (uint32_t h = 0; h < lane->n_homes; h++)
        if (lane->homes[h].segments && !has_room(pool_of(sched, lane, h)))
            return false;
    for (uint32_t h = 0; h < lane->n_homes; h++)
        if (lane->homes[h].segments)
            targets[h] = lks_kv_pool_take(pool_of(sched, lane, h));
    return true;
}

void lks_checkpoints_plan(lks_sched *sched, lks_seq *seq, const lks_sched_job *job, lks_job_state *states) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    uint32_t targets[LKS_POOLS] = {0}, save_at = choose_save(sched, seq, job);
    if (save_at && !take_targets(sched, lane, targets)) {
        sched->totals.checkpoints_skipped++;
        save_at = 0;
    }
    for (uint32_t stage = 0; stage < lane->shape->n_stages; stage++) {
        uint32_t home = lane->stage_homes[stage];
        lks_job_state *state = &states[(size_t)stage * sched->layout->parallel];
        *state = (lks_job_state){
            .seat = lks_seats_of(sched->layout, lane->shape->stages[stage], seq->lane) + seq->seat,
            .restores = seq->checkpoints.must_restore,
            .from = seq->checkpoints.must_restore ? seq->checkpoints.source[home] : 0,
            .save_at = save_at,
            .to = targets[home],
        };
        if (state->restores)
            lks_kv_pool_pin(pool_of(sched, lane, home), state->from);
        if (save_at)
            lks_kv_pool_pin(pool_of(sched, lane, home), state->to);
    }
    for (uint32_t h = 0; save_at && h < lane->n_homes; h++)
        if (lane->homes[h].segments)
            lks_kv_pool_drop(pool_of(sched, lane, h), targets[h]);
    sched->totals.checkpoints_restored += seq->checkpoints.must_restore;
    release_source(sched, seq);
}

void lks_checkpoints_unpin(lks_kv_pool *pool, lks_job_state state) {
    if (state.restores)
        lks_kv_pool_unpin(pool, state.from);
    if (state.save_at)
        lks_kv_pool_unpin(pool, state.to);
}

static void release_backup(lks_sched *sched, lks_seq *seq) {
    if (seq->checkpoints.holds_backup)
        leave_in_cache(sched->checkpoints[LKS_ARENA], seq->checkpoints.backup, seq);
    seq->checkpoints.holds_backup = false;
}

void lks_checkpoints_publish(lks_sched *sched, lks_seq *seq, const lks_job_state *states) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    lks_seq_checkpoints *own = &seq->checkpoints;
    uint32_t position = states->save_at;
    if (position == 0 || position > seq->n_published * LKS_PAGE_ROWS) /* it may follow a rejected draft */
        return;
    bool is_interim = !is_lasting(sched, seq, position);
    for (uint32_t stage = 0; stage < lane->shape->n_stages; stage++) {
        uint32_t home = lane->stage_homes[stage], slot = states[(size_t)stage * sched->layout->parallel].to;
        lks_kv_pool *pool = pool_of(sched, lane, home);
        if (lks_kv_pool_at(pool, slot)->valid) /* stages in the arena share it */
            continue;
        lks_kv_pool_hold(pool, slot);
        lks_kv_pool_at(pool, slot)->valid = lane->homes[home].segments;
        name(pool, slot, seq, position, is_interim);
        leave_in_cache(pool, slot, seq);
    }
    if (!is_interim)
        make_lasting(sched, key_at(seq, position));
    drop_previous(sched, seq);
    own->previous = own->latest;
    own->latest = position;
    own->is_backed = false;
    sched->totals.checkpoints_saved++;
    lks_checkpoints_back(sched, seq);
}

/* ---- Writing through ---- */

/* The sequence holds the arena's copy, unless that would leave less than half of the slots to others. */
static bool write_through(lks_sched *sched, lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    lks_seq_checkpoints *own = &seq->checkpoints;
    lks_kv_pool *arena = sched->checkpoints[LKS_ARENA];
    lks_digest key = key_at(seq, own->latest);
    lks_whereabouts at;
    if (!lks_homes_locate(sched, lane, LKS_CHECKPOINTS, key, &at) || at.needs_read)
        return false;
    uint32_t slot = lks_kv_pool_find(arena, key);
    if (slot == LKS_NO_SLOT && !has_room(arena))
        return false;
    if (slot == LKS_NO_SLOT)
        name(arena, slot = lks_kv_pool_take(arena), seq, own->latest,
             find(pool_of(sched, lane, 1), key)->is_interim);
    else
        lks_kv_pool_hold(arena, slot);
    for (uint32_t h = 1; h < lane->n_homes; h++)
        if (at.slots[h] != LKS_NO_SLOT && lks_kv_pool_at(pool_of(sched, lane, h), at.slots[h])->valid)
            lks_copies_add(sched, lane->homes[h].pool, true,
                           (lks_page_copy){slot, at.slots[h], LKS_CHECKPOINTS});
    lks_copies_offer(sched, LKS_CHECKPOINTS, slot);
    release_backup(sched, seq);
    own->backup = slot;
    own->holds_backup = true;
    if (2 * lks_kv_pool_counts(arena).available < lks_kv_pool_counts(arena).total)
        release_backup(sched, seq);
    return true;
}

static bool is_in_arena(const lks_sched *sched, const lks_seq *seq, uint32_t position) {
    const lks_slot *entry = find(sched->checkpoints[LKS_ARENA], key_at(seq, position));
    return entry && entry->valid == sched->layout->all_segments;
}

void lks_checkpoints_back(lks_sched *sched, lks_seq *seq) {
    lks_seq_checkpoints *own = &seq->checkpoints;
    if (own->latest && !own->is_backed && seq->n_arrived == seq->n_found)
        own->is_backed = write_through(sched, seq);
    if (own->previous && is_in_arena(sched, seq, own->latest))
        drop_previous(sched, seq);
}

/* ---- Releasing ---- */

/* A worker may have died with the latest, so the one before it stays unless the latest is safe. */
void lks_checkpoints_release(lks_sched *sched, lks_seq *seq) {
    lks_seq_checkpoints *own = &seq->checkpoints;
    if (own->previous && (!seq->owner || is_in_arena(sched, seq, own->latest)))
        drop_previous(sched, seq);
    if (own->previous)
        make_lasting(sched, key_at(seq, own->previous));
    if (own->latest)
        make_lasting(sched, key_at(seq, own->latest));
    release_source(sched, seq);
    release_backup(sched, seq);
    *own = (lks_seq_checkpoints){.is_fork = own->is_fork};
}

void lks_checkpoints_forget(lks_sched *sched, const lks_seq *seq, uint32_t pool, uint32_t from, uint32_t to) {
    for (uint32_t at = from - from % STRIDE + STRIDE; sched->checkpoints[pool] && at <= to; at += STRIDE)
        lks_kv_pool_forget(sched->checkpoints[pool], key_at(seq, at));
}
