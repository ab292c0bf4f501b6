/* Moves one expert a tier up, and starts on later layers' while the device is busy. */
#include "worker/experts/internal.h"

/* A band that uses this many of a layer's experts, in percent, loses less by reading a few in vain than by
 * waiting for the router. */
#define NEARLY_ALL 95

static size_t bytes_of(const lks_expert_store *store, uint32_t expert) {
    return store->catalog.expert_bytes[expert / store->catalog.census.n_experts];
}

lks_expert_slot *lks_start_read(lks_expert_store *store, uint32_t expert, bool may_evict) {
    lks_expert_slot *slot =
        lks_readers_have_room(store->readers) ? lks_tier_take(store->landing, expert, may_evict) : NULL;
    if (!slot)
        return NULL;
    if (slot->send)
        store->backend->await_send(store->device, slot->send);
    slot->send = 0;
    slot->is_being_read = slot->is_unused = true;
    slot->holds++; /* the read's own */
    lks_readers_start(store->readers, expert, store->host_memory + slot->offset);
    return slot;
}

void lks_end_read(lks_expert_store *store, const lks_finished_read *read) {
    lks_expert_slot *slot = lks_tier_find(store->landing, read->expert);
    slot->is_being_read = false;
    lks_tier_release(store->landing, slot);
    if (read->err.code == LKS_OK)
        store->counts.bytes_read +=
            store->catalog.layers[read->expert / store->catalog.census.n_experts].stored_bytes;
    else
        lks_tier_forget(store->landing, slot);
}

lks_expert_slot *lks_start_send(lks_expert_store *store, lks_expert_slot *in_ram, bool may_evict) {
    lks_expert_slot *slot = lks_tier_take(&store->cache, in_ram->expert, may_evict);
    if (!slot)
        return NULL;
    size_t bytes = bytes_of(store, in_ram->expert);
    slot->send = in_ram->send = store->backend->send(store->device, store->cache_memory + slot->offset,
                                                     store->host_memory + in_ram->offset, bytes, slot->wave);
    slot->is_unused = true;
    store->counts.bytes_sent += bytes;
    store->counts.ram_hits += !in_ram->is_unused;
    in_ram->is_unused = false;
    return slot;
}

/* Slots are held until all of it is under way, so that nothing fetched ahead pushes out something sooner. */
typedef struct {
    struct {
        lks_expert_tier *tier;
        lks_expert_slot *slot;
    } held[2 * LKS_MAX_EXPERTS];
    uint32_t n_held;
} foresight;

static void keep_held(foresight *ahead, lks_expert_tier *tier, lks_expert_slot *slot) {
    if (!slot)
        return;
    ahead->held[ahead->n_held].tier = tier;
    ahead->held[ahead->n_held++].slot = slot;
}

static void fetch_one(lks_expert_store *store, foresight *ahead, uint32_t expert, bool may_evict) {
    lks_expert_slot *slot = lks_tier_find(&store->cache, expert), *sent;
    lks_expert_tier *tier = slot ? &store->cache : store->landing;
    if (!slot && !(slot = lks_tier_find(tier, expert))) {
        keep_held(ahead, tier, lks_start_read(store, expert, may_evict));
    } else if (tier == &store->ram && !slot->is_being_read &&
               (sent = lks_start_send(store, slot, may_evict))) {
        keep_held(ahead, &store->cache, sent);
    } else {
        slot->holds++;
        keep_held(ahead, tier, slot);
    }
}

static bool reads_whole_layer(const lks_expert_store *store, uint32_t n_used) {
    lks_expert_reads reads = store->step->path.expert_reads;
    return reads == LKS_READ_LAYERS ||
           (reads == LKS_READ_AUTO && 100 * n_used >= NEARLY_ALL * store->catalog.census.n_experts);
}

void lks_fetch_ahead(lks_expert_store *store, uint32_t layer, uint32_t n_used) {
    const lks_expert_census *census = &store->catalog.census;
    foresight ahead;
    ahead.n_held = 0;
    for (uint32_t l = layer;
         l < census->n_layers && ahead.n_held + census->n_experts <= LKS_COUNT(ahead.held); l++) {
        lks_expert_demand demand[LKS_MAX_EXPERTS];
        bool is_known = store->catalog.layers[l].table && store->step->path.expert_reads != LKS_READ_LAYERS;
        if (is_known)
            lks_count_demand(store, l, NULL, demand);
        else if (l > layer || !reads_whole_layer(store, n_used))
            break;
        for (uint32_t i = 0; i < census->n_experts; i++)
            if (!is_known || demand[i].is_wanted)
                fetch_one(store, &ahead, l * census->n_experts + i, is_known && demand[i].is_decoded);
    }
    for (uint32_t i = 0; i < ahead.n_held; i++)
        lks_tier_release(ahead.held[i].tier, ahead.held[i].slot);
}
