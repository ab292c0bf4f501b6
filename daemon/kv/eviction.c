#include "daemon/kv/eviction.h"

#include <stdlib.h>
#include <string.h>

#define PROVEN LKS_WORTHS
#define CONVERSATION_PAGES 16 /* a sequence this long that comes back is no side request */
#define GHOSTS_PER_SLOT 4     /* which form a bucket */
#define FIRST_RETURN_GAIN 2

bool lks_eviction_open(lks_eviction *eviction, lks_slot *slots, uint32_t n_slots) {
    *eviction = (lks_eviction){.slots = slots, .n_buckets = n_slots};
    for (size_t i = 0; i < LKS_COUNT(eviction->lists); i++)
        eviction->lists[i] = (lks_slot_list){LKS_NO_SLOT, LKS_NO_SLOT, 0};
    eviction->ghosts = calloc(eviction->n_buckets * GHOSTS_PER_SLOT, sizeof *eviction->ghosts);
    return eviction->ghosts != NULL;
}

void lks_eviction_close(lks_eviction *eviction) {
    free(eviction->ghosts);
}

static lks_slot_list *list_of(lks_eviction *eviction, const lks_slot *slot) {
    return &eviction->lists[slot->is_proven ? PROVEN : slot->worth];
}

void lks_eviction_add(lks_eviction *eviction, uint32_t slot) {
    lks_slot *entry = &eviction->slots[slot];
    lks_slot_list *list = list_of(eviction, entry);
    entry->last_use = ++eviction->clock;
    entry->older = list->newest;
    entry->newer = LKS_NO_SLOT;
    *(list->count++ ? &eviction->slots[list->newest].newer : &list->oldest) = slot;
    list->newest = slot;
}

void lks_eviction_remove(lks_eviction *eviction, uint32_t slot) {
    const lks_slot *entry = &eviction->slots[slot];
    lks_slot_list *list = list_of(eviction, entry);
    *(entry->older == LKS_NO_SLOT ? &list->oldest : &eviction->slots[entry->older].newer) = entry->newer;
    *(entry->newer == LKS_NO_SLOT ? &list->newest : &eviction->slots[entry->newer].older) = entry->older;
    list->count--;
}

/* Among the first n_lists. *count gets all that they hold. */
static uint32_t oldest_unpinned(const lks_eviction *eviction, uint32_t n_lists, uint32_t *count) {
    const lks_slot *slots = eviction->slots;
    uint32_t oldest = LKS_NO_SLOT;
    *count = 0;
    for (uint32_t i = 0; i < n_lists; i++) {
        uint32_t slot = eviction->lists[i].oldest;
        while (slot != LKS_NO_SLOT && slots[slot].pins > 0)
            slot = slots[slot].newer;
        if (slot != LKS_NO_SLOT && (oldest == LKS_NO_SLOT || slots[slot].last_use < slots[oldest].last_use))
            oldest = slot;
        *count += eviction->lists[i].count;
    }
    return oldest;
}

/* The key's ghost in its bucket, or else the oldest there, which is the last. */
static uint64_t *ghost_of(const lks_eviction *eviction, lks_digest key, uint64_t **bucket) {
    uint64_t *ghost = *bucket = eviction->ghosts + key.high % eviction->n_buckets * GHOSTS_PER_SLOT;
    while (ghost < *bucket + GHOSTS_PER_SLOT - 1 && *ghost / LKS_WORTHS != key.low / LKS_WORTHS)
        ghost++;
    return ghost;
}

/* A page that returns after its eviction shows that the share was too small for it. Without a gain in worth,
 * long conversations that have ended would keep their room for ever. With a large one, side requests would
 * flush a live conversation just by coming twice. */
static void leave_ghost(lks_eviction *eviction, const lks_slot *slot) {
    uint64_t *bucket, *ghost = ghost_of(eviction, slot->key, &bucket);
    uint32_t worth = slot->worth + (slot->has_returned ? 1 : FIRST_RETURN_GAIN);
    memmove(bucket + 1, bucket, (size_t)(ghost - bucket) * sizeof *bucket);
    *bucket = slot->key.low / LKS_WORTHS * LKS_WORTHS + (worth < LKS_WORTHS ? worth : LKS_WORTHS - 1);
}

uint32_t lks_eviction_choose(lks_eviction *eviction, uint32_t short_ones_share) {
    uint32_t count, victim = oldest_unpinned(eviction, PROVEN + 1, &count);
    for (;;) {
        uint32_t lesser = oldest_unpinned(eviction, eviction->slots[victim].worth, &count);
        if (lesser == LKS_NO_SLOT || count < short_ones_share)
            break;
        victim = lesser;
    }
    leave_ghost(eviction, &eviction->slots[victim]);
    return victim;
}

static void raise_worth(lks_slot *slot, uint8_t worth) {
    slot->worth = worth > slot->worth ? worth : slot->worth;
}

/* A request counts by what it added, so a long system prompt does not make a side request long. */
void lks_eviction_rate(lks_slot *slot, uint32_t depth, uint32_t n_found, uint32_t n_pages) {
    uint8_t worth = 0;
    for (uint32_t pages = depth < n_found ? n_pages : n_pages - n_found; pages > 1; pages /= 2)
        worth++;
    raise_worth(slot, worth);
    slot->is_proven |= depth < n_found && n_pages >= CONVERSATION_PAGES;
}

void lks_eviction_welcome(const lks_eviction *eviction, lks_slot *slot, const lks_slot *predecessor) {
    uint64_t *bucket, ghost = *ghost_of(eviction, slot->key, &bucket);
    if (ghost / LKS_WORTHS == slot->key.low / LKS_WORTHS) {
        raise_worth(slot, (uint8_t)(ghost % LKS_WORTHS));
        slot->has_returned = true;
    }
    if (predecessor) {
        raise_worth(slot, predecessor->worth);
        slot->is_proven |= predecessor->is_proven;
    }
}
