#include "worker/experts/tier.h"

#include <stdlib.h>
#include <sys/param.h>

#define NO_SLOT UINT32_MAX
#define TRANSIT_SHARE 16 /* one slot in this many */
#define MOST_TRANSIT 64  /* enough to keep a copy engine busy during a layer's attention */
#define CANDIDATES 64    /* for an eviction: looking at all of them would cost more than a miss */
#define WORTHLESS (-1.0)

static void form_groups(lks_expert_tier *tier) {
    for (uint32_t layer = 0; layer < tier->census.n_layers; layer++) {
        uint32_t group = 0;
        while (group < tier->n_groups && tier->groups[group].slot_bytes != tier->census.expert_bytes[layer])
            group++;
        tier->n_groups = MAX(tier->n_groups, group + 1);
        tier->groups[group].slot_bytes = tier->census.expert_bytes[layer];
        tier->groups[group].n_layers++;
        tier->group_of[layer] = group;
    }
}

/* Every group keeps the same share of its experts. Returns the size of a transit slot. */
static size_t count_slots(lks_expert_tier *tier, uint64_t budget, uint32_t least_transit) {
    uint64_t one_of_each = 0, largest = 1;
    for (uint32_t layer = 0; layer < tier->census.n_layers; layer++) {
        one_of_each += tier->census.expert_bytes[layer];
        largest = MAX(largest, tier->census.expert_bytes[layer]);
    }
    if (budget < one_of_each * tier->census.n_experts)
        tier->n_transit = (uint32_t)MAX(MIN(budget / largest / TRANSIT_SHARE, MOST_TRANSIT), least_transit);
    uint64_t room = MIN(budget - tier->n_transit * largest, one_of_each * tier->census.n_experts);
    tier->n_slots = tier->n_transit;
    for (lks_slot_group *group = tier->groups; group < tier->groups + tier->n_groups; group++) {
        group->first = tier->n_slots;
        group->count = group->n_free = (uint32_t)(room * group->n_layers / MAX(one_of_each, 1));
        tier->n_slots += group->count;
    }
    return largest;
}

static void lay_out(lks_expert_tier *tier, uint32_t first, uint32_t count, size_t slot_bytes) {
    for (uint32_t i = 0; i < count; i++, tier->bytes += slot_bytes) {
        tier->slots[first + i] = (lks_expert_slot){.offset = tier->bytes, .expert = LKS_NO_EXPERT};
        tier->free_slots[first + i] = first + count - 1 - i;
    }
}

bool lks_tier_open(lks_expert_tier *tier, const lks_expert_census *census, const double *heat,
                   uint64_t budget, uint32_t least_transit) {
    size_t n_ids = (size_t)census->n_layers * census->n_experts;
    *tier = (lks_expert_tier){
        .census = *census,
        .heat = heat,
        .groups = calloc(census->n_layers, sizeof *tier->groups),
        .group_of = calloc(census->n_layers, sizeof *tier->group_of),
        .n_kept = calloc(census->n_layers, sizeof *tier->n_kept),
        .slot_of = calloc(n_ids, sizeof *tier->slot_of),
    };
    if (!tier->groups || !tier->group_of || !tier->n_kept || !tier->slot_of)
        return false;
    for (size_t id = 0; id < n_ids; id++)
        tier->slot_of[id] = NO_SLOT;
    form_groups(tier);
    size_t transit_bytes = count_slots(tier, budget, least_transit);
    tier->slots = calloc(tier->n_slots + 1, sizeof *tier->slots);
    tier->free_slots = calloc(tier->n_slots + 1, sizeof *tier->free_slots);
    if (!tier->slots || !tier->free_slots)
        return false;
    lay_out(tier, 0, tier->n_transit, transit_bytes);
    for (const lks_slot_group *group = tier->groups; group < tier->groups + tier->n_groups; group++)
        lay_out(tier, group->first, group->count, group->slot_bytes);
    return true;
}

void lks_tier_close(lks_expert_tier *tier) {
    free(tier->slots);
    free(tier->groups);
    free(tier->group_of);
    free(tier->n_kept);
    free(tier->slot_of);
    free(tier->free_slots);
    *tier = (lks_expert_tier){0};
}

lks_expert_slot *lks_tier_find(const lks_expert_tier *tier, uint32_t expert) {
    return tier->slot_of[expert] == NO_SLOT ? NULL : &tier->slots[tier->slot_of[expert]];
}

bool lks_tier_is_transit(const lks_expert_tier *tier, const lks_expert_slot *slot) {
    return slot < tier->slots + tier->n_transit;
}

static double worth(const lks_expert_tier *tier, uint32_t expert) {
    const lks_expert_slot *copy = tier->above ? lks_tier_find(tier->above, expert) : NULL;
    return copy && !lks_tier_is_transit(tier->above, copy) ? WORTHLESS : tier->heat[expert];
}

/* The least of the next candidates, if it is worth less than `bar`. */
static lks_expert_slot *find_victim(lks_expert_tier *tier, lks_slot_group *group, double bar) {
    lks_expert_slot *victim = NULL;
    for (uint32_t i = 0; i < MIN(group->count, CANDIDATES); i++) {
        group->hand = (group->hand + 1) % group->count;
        lks_expert_slot *slot = &tier->slots[group->first + group->hand];
        if (slot->holds == 0 && slot->expert != LKS_NO_EXPERT && worth(tier, slot->expert) < bar) {
            victim = slot;
            bar = worth(tier, slot->expert);
        }
    }
    return victim;
}

static lks_expert_slot *take_kept(lks_expert_tier *tier, uint32_t expert, bool may_evict) {
    uint32_t layer = expert / tier->census.n_experts;
    lks_slot_group *group = &tier->groups[tier->group_of[layer]];
    if (group->n_free == 0 || (!may_evict && tier->n_kept[layer] >= howmany(group->count, group->n_layers))) {
        lks_expert_slot *victim = find_victim(tier, group, may_evict ? tier->heat[expert] : 0);
        if (!victim)
            return NULL;
        lks_tier_forget(tier, victim);
    }
    tier->n_kept[layer]++;
    return &tier->slots[tier->free_slots[group->first + --group->n_free]];
}

static lks_expert_slot *take_transit(lks_expert_tier *tier) {
    lks_expert_slot *oldest = NULL;
    for (lks_expert_slot *slot = tier->slots; slot < tier->slots + tier->n_transit; slot++)
        if (slot->holds == 0 && (!oldest || slot->last_use < oldest->last_use))
            oldest = slot;
    if (oldest)
        lks_tier_forget(tier, oldest);
    return oldest;
}

lks_expert_slot *lks_tier_take(lks_expert_tier *tier, uint32_t expert, bool may_evict) {
    lks_expert_slot *slot = take_kept(tier, expert, may_evict);
    if (!slot && !(slot = take_transit(tier)))
        return NULL;
    *slot = (lks_expert_slot){slot->offset, expert, .holds = 1, .send = slot->send, .wave = slot->wave};
    tier->slot_of[expert] = (uint32_t)(slot - tier->slots);
    return slot;
}

void lks_tier_release(lks_expert_tier *tier, lks_expert_slot *slot) {
    slot->holds--;
    slot->last_use = ++tier->clock;
}

void lks_tier_forget(lks_expert_tier *tier, lks_expert_slot *slot) {
    if (slot->expert == LKS_NO_EXPERT)
        return;
    if (!lks_tier_is_transit(tier, slot)) {
        uint32_t layer = slot->expert / tier->census.n_experts;
        lks_slot_group *group = &tier->groups[tier->group_of[layer]];
        tier->free_slots[group->first + group->n_free++] = (uint32_t)(slot - tier->slots);
        tier->n_kept[layer]--;
    }
    tier->slot_of[slot->expert] = NO_SLOT;
    slot->expert = LKS_NO_EXPERT;
}
