/* Finds one page or checkpoint among the tiers, and brings it to the pools that a lane computes in. */
#include "daemon/sched/internal.h"

static bool is_there_or_coming(const lks_kv_pool *pool, uint32_t slot, lks_segments segments) {
    const lks_slot *entry = slot == LKS_NO_SLOT ? NULL : lks_kv_pool_at(pool, slot);
    return entry && lks_covers(entry->valid | entry->filling, segments);
}

bool lks_homes_locate(const lks_sched *sched, const lks_lane_state *lane, lks_slot_class class,
                      lks_digest key, lks_whereabouts *at) {
    const lks_kv_pool *arena = lks_pool(sched, class, LKS_ARENA);
    lks_segments from_arena = lane->homes[0].segments;
    at->needs_load = false;
    for (uint32_t h = 1; h < lane->n_homes; h++) {
        const lks_kv_pool *pool = lks_pool(sched, class, lane->homes[h].pool);
        at->slots[h] = lks_kv_pool_find(pool, key);
        if (!is_there_or_coming(pool, at->slots[h], lane->homes[h].segments)) {
            from_arena |= lane->homes[h].segments;
            at->needs_load = true;
        }
    }
    at->uses_arena = from_arena != 0;
    at->slots[0] = at->uses_arena ? lks_kv_pool_find(arena, key) : LKS_NO_SLOT;
    at->needs_read = at->uses_arena && !is_there_or_coming(arena, at->slots[0], from_arena);
    if (at->needs_read) /* a damaged entry must not spoil the layers that another slot has */
        at->slots[0] = LKS_NO_SLOT;
    return !at->needs_read || lks_is_on_disk(sched, key);
}

static lks_arrival fetch_to(lks_sched *sched, lks_home home, lks_page_copy copy) {
    const lks_kv_pool *arena = lks_pool(sched, copy.slot_class, LKS_ARENA);
    const lks_kv_pool *pool = lks_pool(sched, copy.slot_class, home.pool);
    if (!home.segments || lks_covers(lks_kv_pool_at(pool, copy.device_slot)->valid, home.segments))
        return LKS_THERE;
    if (is_there_or_coming(pool, copy.device_slot, home.segments))
        return LKS_COMING;
    if (!is_there_or_coming(arena, copy.arena_slot, home.segments))
        return LKS_LOST;
    if (lks_covers(lks_kv_pool_at(arena, copy.arena_slot)->valid, home.segments))
        lks_copies_add(sched, home.pool, false, copy);
    return LKS_COMING;
}

lks_arrival lks_homes_fetch(lks_sched *sched, const lks_lane_state *lane, lks_slot_class class,
                            const uint32_t *slots, size_t stride) {
    lks_arrival least = LKS_THERE;
    for (uint32_t h = 0; h < lane->n_homes; h++) {
        lks_page_copy copy = {slots[0], slots[h * stride], class};
        least = (lks_arrival)lks_smaller(least, fetch_to(sched, lane->homes[h], copy));
    }
    return least;
}
