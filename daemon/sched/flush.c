/* At a clean stop, brings what only mirrors hold to the disk, as much at a time as the arena takes. What the
 * disk has evicted or refused is left out, or it would push out entries that rank higher. */
#include "daemon/sched/internal.h"

static bool is_owed_to_disk(const lks_sched *sched, const lks_slot *entry) {
    return entry->has_key && entry->valid && !entry->is_private && !entry->has_met_disk &&
           !lks_is_on_disk(sched, entry->key);
}

/* Fills in each pool's slot for the page, and returns the layers that they have between them. */
static lks_segments gather(const lks_sched *sched, lks_slot_class class, lks_digest key,
                           uint32_t slots[LKS_POOLS]) {
    lks_segments found = 0;
    for (uint32_t p = 0; p < LKS_POOLS; p++) {
        const lks_kv_pool *pool = lks_pool(sched, class, p);
        slots[p] = pool ? lks_kv_pool_find(pool, key) : LKS_NO_SLOT;
        if (slots[p] != LKS_NO_SLOT)
            found |= lks_kv_pool_at(pool, slots[p])->valid;
    }
    return found;
}

/* False if the arena has no room for it. */
static bool store(lks_sched *sched, lks_slot_class class, const lks_slot *entry,
                  const uint32_t slots[LKS_POOLS]) {
    lks_kv_pool *arena = lks_pool(sched, class, LKS_ARENA);
    uint32_t target = slots[LKS_ARENA];
    if (target != LKS_NO_SLOT) {
        lks_kv_pool_hold(arena, target);
    } else if (lks_kv_pool_counts(arena).available > 0) {
        target = lks_kv_pool_take(arena);
        lks_kv_pool_at(arena, target)->depth = entry->depth;
        lks_kv_pool_name(arena, target, entry->key);
    } else {
        return false;
    }
    for (uint32_t w = 0; w < sched->layout->n_workers; w++)
        if (slots[w] != LKS_NO_SLOT && lks_kv_pool_at(lks_pool(sched, class, w), slots[w])->valid)
            lks_copies_add(sched, w, true, (lks_page_copy){target, slots[w], class});
    lks_kv_pool_at(arena, target)->is_interim = false;
    lks_copies_offer(sched, class, target);
    lks_kv_pool_drop(arena, target);
    return true;
}

/* Returns whether any were left. */
static bool flush_mirror(lks_sched *sched, lks_slot_class class, const lks_kv_pool *mirror) {
    bool is_any_left = false;
    for (uint32_t slot = 0; mirror && slot < lks_kv_pool_counts(mirror).total; slot++) {
        const lks_slot *entry = lks_kv_pool_at(mirror, slot);
        uint32_t slots[LKS_POOLS];
        if (!is_owed_to_disk(sched, entry) ||
            gather(sched, class, entry->key, slots) != sched->layout->all_segments)
            continue;
        is_any_left = true;
        if (!store(sched, class, entry, slots))
            break;
    }
    return is_any_left;
}

bool lks_sched_flush_mirrors(lks_sched *sched) {
    bool is_any_left = false;
    for (uint32_t w = 0; sched->disk.has && w < sched->layout->n_workers; w++)
        for (lks_slot_class class = 0; class < LKS_SLOT_CLASSES; class ++)
            is_any_left |= flush_mirror(sched, class, lks_pool(sched, class, w));
    return is_any_left;
}
