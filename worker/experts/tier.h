/* worker/experts/tier.h: decides which experts some memory holds, and where. It touches none of that memory.
 * Kept slots go to the experts that decoding uses most. The others pass through a few transit slots. */
#ifndef LKS_WORKER_EXPERTS_TIER_H
#define LKS_WORKER_EXPERTS_TIER_H

#include "kernels/experts.h"

#define LKS_NO_EXPERT UINT32_MAX

/* An expert's id is its layer * n_experts + its number there. */
typedef struct {
    uint32_t n_layers, n_experts, n_chosen;
    const size_t *expert_bytes; /* of one expert, for each layer */
} lks_expert_census;

typedef struct {
    size_t offset;
    uint32_t expert;
    uint32_t holds; /* while it has any, the slot is given to no other expert */
    uint64_t last_use;
    /* For the tier's owner. Only the tickets outlive the expert's stay. */
    bool is_being_read, is_unused;
    lks_ticket send, wave;
} lks_expert_slot;

/* The kept slots of one size. */
typedef struct {
    size_t slot_bytes;
    uint32_t n_layers, first, count;
    uint32_t n_free, hand;
} lks_slot_group;

typedef struct lks_expert_tier {
    lks_expert_census census;
    const double *heat;                  /* by id */
    const struct lks_expert_tier *above; /* or NULL. What that one keeps is the first to leave this one. */
    lks_expert_slot *slots;              /* by ascending offset, the transit slots first */
    uint32_t n_slots, n_transit, n_groups;
    size_t bytes;
    lks_slot_group *groups;
    uint32_t *group_of, *n_kept; /* by layer */
    uint32_t *slot_of;           /* by id */
    uint32_t *free_slots;        /* a stack for each group, from its `first` on */
    uint64_t clock;
} lks_expert_tier;

/* Takes at most `budget` bytes, which hold at least least_transit of the largest expert, or all experts.
 * False without memory. Close it after a failure too. */
bool lks_tier_open(lks_expert_tier *tier, const lks_expert_census *census, const double *heat,
                   uint64_t budget, uint32_t least_transit);
void lks_tier_close(lks_expert_tier *tier); /* Accepts a zeroed value. */

lks_expert_slot *lks_tier_find(const lks_expert_tier *tier, uint32_t expert); /* or NULL */
bool lks_tier_is_transit(const lks_expert_tier *tier, const lks_expert_slot *slot);
/* A slot with one hold, for an expert that has none, or NULL while every one that it may have is held.
 * Without may_evict no kept expert is lost, and a layer gets only its share of the free slots. */
lks_expert_slot *lks_tier_take(lks_expert_tier *tier, uint32_t expert, bool may_evict);
void lks_tier_release(lks_expert_tier *tier, lks_expert_slot *slot);
void lks_tier_forget(lks_expert_tier *tier, lks_expert_slot *slot); /* its expert, if any. It has no holds. */

#endif
