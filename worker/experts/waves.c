/* Runs one layer. Its experts run in waves, in whatever order they reach the cache. Each writes outputs of
 * its own, and those are added in the order of the choice once all have run. */
#include <stdlib.h>
#include <sys/param.h>

#include "worker/experts/internal.h"

#define WAVES_IN_TRANSIT 4 /* so that the others are loaded while one runs */

/* An expert that has yet to run. It holds at most one slot. */
typedef struct {
    uint32_t expert; /* its id */
    lks_expert_demand demand;
    lks_expert_tier *tier;
    lks_expert_slot *slot;
} need;

typedef struct {
    lks_expert_store *store;
    const lks_router *router;
    const lks_loose_experts *form;
    const uint32_t *chosen;
    need needs[LKS_MAX_EXPERTS];
    uint32_t n_needs;
} layer_run;

static void add_need(layer_run *run, uint32_t expert, lks_expert_demand demand) {
    lks_expert_store *store = run->store;
    lks_expert_slot *cached = lks_tier_find(&store->cache, expert);
    need *item = &run->needs[run->n_needs++];
    *item = (need){expert, demand, cached ? &store->cache : store->landing, NULL};
    if ((item->slot = lks_tier_find(item->tier, expert)))
        item->slot->holds++;
    if (demand.is_wanted)
        ++*(cached && !cached->is_unused ? &store->counts.hits : &store->counts.misses);
    if (demand.is_decoded)
        store->heat[expert] += store->gain;
}

/* Returns how many experts the rows chose. */
static uint32_t list_needs(layer_run *run, uint32_t layer) {
    const lks_expert_store *store = run->store;
    uint32_t n_experts = store->catalog.census.n_experts, n_used = 0;
    lks_expert_demand demand[LKS_MAX_EXPERTS];
    lks_count_demand(store, layer, run->chosen, demand);
    run->n_needs = 0;
    for (uint32_t i = 0; i < n_experts; i++) {
        n_used += demand[i].is_wanted;
        if (demand[i].is_wanted || store->step->path.expert_reads == LKS_READ_LAYERS)
            add_need(run, layer * n_experts + i, demand[i]);
    }
    return n_used;
}

static void drop_need(layer_run *run, need *item) {
    lks_tier_release(item->tier, item->slot);
    *item = run->needs[--run->n_needs];
}

static bool collect(layer_run *run, lks_collecting how) {
    lks_finished_read read;
    if (!lks_readers_collect(run->store->readers, how, &read))
        return false;
    for (uint32_t i = 0; read.err.code != LKS_OK && i < run->n_needs; i++) {
        if (run->needs[i].expert == read.expert) {
            lks_fail_users(run->store, run->chosen, read.expert % run->router->n_experts, &read.err);
            drop_need(run, &run->needs[i]);
        }
    }
    lks_end_read(run->store, &read);
    return true;
}

static void bring_nearer(lks_expert_store *store, need *item) {
    lks_expert_slot *sent;
    if (!item->slot) {
        item->slot = lks_start_read(store, item->expert, item->demand.is_decoded);
    } else if (item->tier == &store->ram && !item->slot->is_being_read &&
               (sent = lks_start_send(store, item->slot, item->demand.is_decoded))) {
        lks_tier_release(item->tier, item->slot);
        item->tier = &store->cache;
        item->slot = sent;
    }
}

/* Moves those that can run to the end of the list, and counts them. */
static uint32_t gather_ready(layer_run *run) {
    uint32_t first_ready = run->n_needs;
    for (uint32_t i = run->n_needs; i-- > 0;) {
        need item = run->needs[i];
        if (item.slot && item.tier == &run->store->cache && !item.slot->is_being_read) {
            run->needs[i] = run->needs[--first_ready];
            run->needs[first_ready] = item;
        }
    }
    return run->n_needs - first_ready;
}

/* Last comes what arrives first, and among equals what is in transit, since others wait for its slot. */
static int by_urgency(const void *left, const void *right) {
    const lks_expert_slot *a = ((const need *)left)->slot, *b = ((const need *)right)->slot;
    return a->send != b->send ? (a->send < b->send) - (a->send > b->send) : (a < b) - (a > b);
}

static void run_wave(layer_run *run, uint32_t n_ready) {
    lks_expert_store *store = run->store;
    uint32_t n_transit = store->cache.n_transit;
    uint32_t count =
        MIN(n_ready, n_transit ? MAX(n_transit / WAVES_IN_TRANSIT, run->router->n_chosen) : LKS_MAX_WAVE);
    qsort(&run->needs[run->n_needs - n_ready], n_ready, sizeof(need), by_urgency);
    lks_wave wave;
    wave.count = 0;
    lks_ticket last_send = 0, ticket = 0;
    for (const need *item = &run->needs[run->n_needs - count]; item < run->needs + run->n_needs; item++) {
        if (!item->demand.is_wanted)
            continue;
        wave.members[wave.count++] =
            (lks_wave_member){item->expert % run->router->n_experts, item->demand.n_picks,
                              (const uint8_t *)store->cache_memory + item->slot->offset};
        last_send = MAX(last_send, item->slot->send);
    }
    if (wave.count > 0)
        ticket = store->backend->run_wave(store->device, run->router, run->form, &wave, last_send);
    store->counts.waves += wave.count > 0;
    for (; count > 0; count--) {
        need *item = &run->needs[run->n_needs - 1];
        item->slot->wave = MAX(item->slot->wave, ticket);
        item->slot->is_unused &= !item->demand.is_wanted;
        drop_need(run, item);
    }
}

void lks_expert_store_run(lks_expert_store *store, uint32_t layer, float *y, const lks_router *router) {
    layer_run run;
    run.store = store;
    run.router = router;
    run.form = &store->catalog.layers[layer].form;
    if (!(run.chosen = store->backend->route(store->device, router, run.form)))
        return;
    uint32_t n_used = list_needs(&run, layer);
    bool shuffles = store->step->path.shuffles_reads;
    while (run.n_needs > 0) {
        while (!shuffles && collect(&run, LKS_COLLECT_READY)) {
        }
        for (uint32_t i = 0; i < run.n_needs; i++)
            bring_nearer(store, &run.needs[i]);
        uint32_t n_ready = gather_ready(&run);
        if (n_ready > 0)
            run_wave(&run, n_ready);
        else
            collect(&run, shuffles ? LKS_COLLECT_ANY_ONE : LKS_COLLECT_NEXT);
    }
    lks_fetch_ahead(store, layer + 1, n_used);
    store->backend->add_picks(store->device, y, router, run.form);
}
