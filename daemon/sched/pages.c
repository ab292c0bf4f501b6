/* A sequence's pages: finding them in the cache, bringing them to its lane, and giving them back. Every pool
 * is a cache by key, so reuse, preemption, hand-overs and recovery are all a release followed by a survey. */
#include "daemon/kv/eviction.h"
#include "daemon/sched/internal.h"

static lks_kv_pool *pool_of(const lks_sched *sched, const lks_lane_state *lane, uint32_t home) {
    return sched->pools[lane->homes[home].pool];
}

static void name(lks_kv_pool *pool, uint32_t slot, const lks_seq *seq, uint32_t page) {
    lks_slot *entry = lks_kv_pool_at(pool, slot);
    entry->depth = page;
    entry->is_private = seq->settings.is_private;
    lks_kv_pool_name(pool, slot, seq->keys[page]);
}

/* ---- Finding ---- */

static bool can_use(const lks_sched *sched, const lks_seq *seq, const lks_lane_state *lane, uint32_t page,
                    lks_whereabouts *at) {
    return page < seq->next_output / LKS_PAGE_ROWS &&
           lks_homes_locate(sched, lane, LKS_PAGES, seq->keys[page], at) &&
           !(at->needs_load && lks_shuns_loads(seq));
}

bool lks_pages_can_find(const lks_sched *sched, const lks_seq *seq, uint32_t lane, uint32_t page) {
    lks_whereabouts at;
    return can_use(sched, seq, &sched->lanes[lane], page, &at);
}

static bool takes_a_slot(const lks_kv_pool *pool, uint32_t slot) {
    return slot == LKS_NO_SLOT || lks_kv_pool_at(pool, slot)->users + lks_kv_pool_at(pool, slot)->pins == 0;
}

static void survey_up_to(const lks_sched *sched, const lks_seq *seq, const lks_lane_state *lane,
                         uint32_t most, lks_survey *survey) {
    /* Where the arena is only a copy it may be small, so a hit is cut to fit and never waits for it. */
    uint32_t arena_room = lane->homes[0].segments ? UINT32_MAX
                          : sched->short_pools >> LKS_ARENA & 1
                              ? 0
                              : lks_kv_pool_counts(sched->pools[LKS_ARENA]).available;
    *survey = (lks_survey){0};
    for (lks_whereabouts at; survey->n_found < most && can_use(sched, seq, lane, survey->n_found, &at);
         survey->n_found++) {
        bool takes_arena = at.uses_arena && takes_a_slot(sched->pools[LKS_ARENA], at.slots[0]);
        if (takes_arena && survey->needs[LKS_ARENA] == arena_room)
            break;
        survey->needs[LKS_ARENA] += takes_arena;
        for (uint32_t h = 1; h < lane->n_homes; h++)
            survey->needs[lane->homes[h].pool] += takes_a_slot(pool_of(sched, lane, h), at.slots[h]);
        survey->n_loads += at.needs_load && !at.needs_read;
        survey->n_reads += at.needs_read;
    }
}

/* Compressed rows are of no use without the rings that follow them, so such a hit ends at a checkpoint. */
void lks_pages_survey(const lks_sched *sched, const lks_seq *seq, uint32_t index, lks_survey *survey) {
    const lks_lane_state *lane = &sched->lanes[index];
    survey_up_to(sched, seq, lane, UINT32_MAX, survey);
    uint32_t n_matched = survey->n_found, start = lks_resume_point(sched, n_matched * LKS_PAGE_ROWS);
    while (lks_has_rings(sched->layout) && start > 0 && !lks_checkpoints_can_find(sched, seq, lane, start))
        start -= LKS_CHECKPOINT_ROWS;
    if (start / LKS_PAGE_ROWS < n_matched)
        survey_up_to(sched, seq, lane, start / LKS_PAGE_ROWS, survey);
    survey->n_matched = n_matched;
}

/* All that is shared is held before any slot is taken, since taking one may evict. */
void lks_pages_claim(lks_sched *sched, lks_seq *seq, uint32_t n_found) {
    static const uint32_t to_take = LKS_NO_SLOT - 1;
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    for (uint32_t page = 0; page < n_found; page++) {
        lks_whereabouts at;
        lks_homes_locate(sched, lane, LKS_PAGES, seq->keys[page], &at);
        for (uint32_t h = 0; h < lane->n_homes; h++) {
            bool is_new = at.slots[h] == LKS_NO_SLOT && (h > 0 || at.uses_arena);
            lks_table(seq, h)[page] = is_new ? to_take : at.slots[h];
            if (at.slots[h] != LKS_NO_SLOT)
                lks_kv_pool_hold(pool_of(sched, lane, h), at.slots[h]);
        }
    }
    for (uint32_t h = 0; h < lane->n_homes; h++) {
        for (uint32_t page = 0, *table = lks_table(seq, h); page < n_found; page++) {
            if (table[page] != to_take)
                continue;
            table[page] = lks_kv_pool_take(pool_of(sched, lane, h));
            name(pool_of(sched, lane, h), table[page], seq, page);
            if (h == 0)
                lks_copies_add_read(sched, LKS_PAGES, table[page]);
        }
    }
    seq->n_pages = seq->n_found = seq->n_published = n_found;
    seq->n_sent = seq->n_computed = seq->n_read = n_found * LKS_PAGE_ROWS;
}

void lks_pages_grow(lks_sched *sched, lks_seq *seq, uint32_t n_pages) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    for (; seq->n_pages < n_pages; seq->n_pages++)
        for (uint32_t h = 0; h < lane->n_homes; h++)
            lks_table(seq, h)[seq->n_pages] =
                lane->homes[h].segments ? lks_kv_pool_take(pool_of(sched, lane, h)) : LKS_NO_SLOT;
}

/* ---- Fetching ---- */

/* The last page has arrived only with the checkpoint that follows it. */
bool lks_pages_fetch(lks_sched *sched, lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    for (uint32_t page = seq->n_arrived; page < seq->n_found; page++) {
        lks_arrival least =
            lks_homes_fetch(sched, lane, LKS_PAGES, seq->slots + page, lks_pages_for(seq->settings.end));
        if (page + 1 == seq->n_found && seq->checkpoints.must_restore)
            least = (lks_arrival)lks_smaller(
                least, lks_homes_fetch(sched, lane, LKS_CHECKPOINTS, seq->checkpoints.source, 1));
        if (least == LKS_LOST)
            return false;
        seq->n_arrived += least == LKS_THERE && seq->n_arrived == page;
    }
    return true;
}

/* ---- Publishing ---- */

/* The sequence holds the arena's copy too, so that it is there should a worker die. */
static bool write_through(lks_sched *sched, lks_seq *seq, uint32_t page) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    lks_kv_pool *arena = sched->pools[LKS_ARENA];
    uint32_t *slot = &lks_table(seq, 0)[page];
    if (*slot == LKS_NO_SLOT) {
        uint32_t found = lks_kv_pool_find(arena, seq->keys[page]);
        if ((sched->short_pools >> LKS_ARENA & 1) ||
            (found == LKS_NO_SLOT && lks_kv_pool_counts(arena).available == 0))
            return false;
        *slot = found == LKS_NO_SLOT ? lks_kv_pool_take(arena) : found;
        if (found == LKS_NO_SLOT)
            name(arena, *slot, seq, page);
        else
            lks_kv_pool_hold(arena, found);
    }
    for (uint32_t h = 1; h < lane->n_homes; h++)
        lks_copies_add(sched, lane->homes[h].pool, true,
                       (lks_page_copy){*slot, lks_table(seq, h)[page], LKS_PAGES});
    lks_copies_offer(sched, LKS_PAGES, *slot);
    return true;
}

/* A page that was computed twice takes the key from its twin, which is freed once nobody uses it. */
void lks_pages_publish(lks_sched *sched, lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    for (; seq->n_published < lks_smaller(seq->n_computed, seq->n_known) / LKS_PAGE_ROWS;
         seq->n_published++) {
        for (uint32_t h = 0; h < lane->n_homes; h++) {
            if (!lane->homes[h].segments)
                continue;
            uint32_t slot = lks_table(seq, h)[seq->n_published];
            lks_kv_pool_at(pool_of(sched, lane, h), slot)->valid = lane->homes[h].segments;
            name(pool_of(sched, lane, h), slot, seq, seq->n_published);
        }
    }
    while (seq->n_arrived == seq->n_found && seq->n_backed < seq->n_published &&
           write_through(sched, seq, seq->n_backed))
        seq->n_backed++;
}

/* ---- Releasing ---- */

/* The twin that took its key may have been evicted since. */
static void leave_in_cache(lks_kv_pool *pool, uint32_t slot, const lks_seq *seq, uint32_t page) {
    lks_slot *entry = lks_kv_pool_at(pool, slot);
    if (!entry->has_key && entry->valid && lks_kv_pool_find(pool, seq->keys[page]) == LKS_NO_SLOT)
        name(pool, slot, seq, page);
    lks_eviction_rate(entry, page, seq->last_step ? seq->n_cached : seq->n_found, seq->n_published);
}

/* The last pages go first, so that they are evicted first: a page is useless without those before it. */
static void release_home(lks_sched *sched, lks_seq *seq, uint32_t home) {
    lks_kv_pool *pool = pool_of(sched, &sched->lanes[seq->lane], home);
    for (uint32_t page = seq->n_pages, *table = lks_table(seq, home); page-- > 0; table[page] = LKS_NO_SLOT) {
        if (table[page] == LKS_NO_SLOT)
            continue;
        if (page < seq->n_published)
            leave_in_cache(pool, table[page], seq, page);
        if (page < seq->n_published && home > 0)
            lks_kv_pool_at(pool, table[page])->has_met_disk = lks_is_on_disk(sched, seq->keys[page]);
        lks_kv_pool_drop(pool, table[page]);
    }
}

bool lks_pages_are_in_arena(const lks_seq *seq) {
    for (uint32_t page = 0; page < seq->n_pages; page++)
        if (lks_table(seq, 0)[page] != LKS_NO_SLOT)
            return true;
    return false;
}

void lks_pages_release_copies(lks_sched *sched, lks_seq *seq) {
    release_home(sched, seq, 0);
    seq->n_backed = 0;
}

void lks_pages_release(lks_sched *sched, lks_seq *seq) {
    for (uint32_t h = 0; h < sched->lanes[seq->lane].n_homes; h++)
        release_home(sched, seq, h);
    seq->n_pages = seq->n_found = seq->n_arrived = seq->n_published = seq->n_backed = 0;
    seq->n_sent = seq->n_computed = 0;
}
