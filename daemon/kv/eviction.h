/* daemon/kv/eviction.h: which cached page goes first. It is the least recently used one, except that pages of
 * shorter requests go in its place once they hold their share of the pool. So no number of them can flush a
 * long conversation. */
#ifndef LKS_DAEMON_KV_EVICTION_H
#define LKS_DAEMON_KV_EVICTION_H

#include "daemon/kv/slot.h"

#define LKS_WORTHS 32

typedef struct {
    uint32_t oldest, newest, count;
} lks_slot_list;

typedef struct {
    lks_slot *slots;
    lks_slot_list lists[LKS_WORTHS + 1]; /* by worth, and then the proven */
    uint64_t clock;
    uint64_t *ghosts; /* of pages evicted lately: a part of the key, and below it the worth on a return */
    size_t n_buckets;
} lks_eviction;

/* slots is borrowed. False if memory ran out. */
bool lks_eviction_open(lks_eviction *eviction, lks_slot *slots, uint32_t n_slots);
void lks_eviction_close(lks_eviction *eviction);

/* A slot is a candidate while it has a key and no user. */
void lks_eviction_add(lks_eviction *eviction, uint32_t slot);
void lks_eviction_remove(lks_eviction *eviction, uint32_t slot);
/* Some candidate has no pin. It stays a candidate until it is removed. Those of shorter requests give way
 * early once they have their share of slots. */
uint32_t lks_eviction_choose(lks_eviction *eviction, uint32_t short_ones_share);

/* These two are for a slot that is no candidate. A sequence of n_pages, of which it found n_found in the
 * cache, has used the slot for its page `depth`. */
void lks_eviction_rate(lks_slot *slot, uint32_t depth, uint32_t n_found, uint32_t n_pages);
/* The slot has just got its key, and `predecessor` had it before, if it is not NULL. */
void lks_eviction_welcome(const lks_eviction *eviction, lks_slot *slot, const lks_slot *predecessor);

#endif
