#include "daemon/kv/pool.h"

#include <stdlib.h>
#include <sys/param.h>

#include "daemon/kv/eviction.h"

#define SHORT_PAGES_SHARE 16 /* the pages of shorter requests keep one part in this many */
#define TURN_CHECKPOINTS 3   /* a prompt's, its reply's, and the reply's before it */

/* Memory for slots that were never used is never touched. */
struct lks_kv_pool {
    lks_slot_class class;
    uint32_t total, retained, n_touched;
    uint32_t n_cached, n_draining;
    lks_slot *slots;
    uint32_t *freed, n_freed; /* a stack, so that the memory that is touched follows the most ever in use */
    uint32_t *buckets; /* `total` chains. Here and in next_in_bucket, 0 ends one and s + 1 is slot s. */
    lks_eviction eviction;
};

bool lks_kv_pool_open(lks_kv_pool **out, lks_slot_class class, uint32_t n_slots, uint32_t retained,
                      lks_error *err) {
    *out = NULL;
    if (n_slots == 0)
        return lks_fail(err, LKS_EINVAL, "kv pool: there is no slot");
    lks_kv_pool *pool = calloc(1, sizeof *pool);
    if (pool && (pool->slots = calloc(n_slots, sizeof *pool->slots)) &&
        (pool->freed = calloc(n_slots, sizeof *pool->freed)) &&
        (pool->buckets = calloc(n_slots, sizeof *pool->buckets)) &&
        lks_eviction_open(&pool->eviction, pool->slots, n_slots)) {
        pool->class = class;
        pool->total = n_slots;
        pool->retained = retained < n_slots ? retained : n_slots;
        *out = pool;
        return true;
    }
    lks_kv_pool_close(pool);
    return lks_fail(err, LKS_ENOMEM, "kv pool: no host memory to track %u pages", n_slots);
}

void lks_kv_pool_close(lks_kv_pool *pool) {
    if (!pool)
        return;
    lks_eviction_close(&pool->eviction);
    free(pool->buckets);
    free(pool->freed);
    free(pool->slots);
    free(pool);
}

lks_kv_counts lks_kv_pool_counts(const lks_kv_pool *pool) {
    return (lks_kv_counts){
        .total = pool->total,
        .available = pool->total - pool->n_touched + pool->n_freed + pool->n_cached,
        .cached = pool->n_cached,
        .draining = pool->n_draining,
    };
}

lks_slot *lks_kv_pool_at(const lks_kv_pool *pool, uint32_t slot) {
    return &pool->slots[slot];
}

/* ---- Keys ---- */

/* The link that leads to the key's slot, or the end of its chain. */
static uint32_t *link_to(const lks_kv_pool *pool, lks_digest key) {
    uint32_t *link = &pool->buckets[key.low % pool->total];
    while (*link && !lks_same_digest(pool->slots[*link - 1].key, key))
        link = &pool->slots[*link - 1].next_in_bucket;
    return link;
}

uint32_t lks_kv_pool_find(const lks_kv_pool *pool, lks_digest key) {
    uint32_t link = *link_to(pool, key);
    return link ? link - 1 : LKS_NO_SLOT;
}

static void remove_key(lks_kv_pool *pool, uint32_t slot) {
    lks_slot *entry = &pool->slots[slot];
    if (entry->users == 0)
        lks_eviction_remove(&pool->eviction, slot);
    *link_to(pool, entry->key) = entry->next_in_bucket;
    entry->has_key = false;
}

/* ---- Counts: every change to a slot that is not free stands between these two ---- */

static void uncount(lks_kv_pool *pool, uint32_t slot) {
    const lks_slot *entry = &pool->slots[slot];
    if (entry->users == 0)
        --*(entry->pins > 0 ? &pool->n_draining : &pool->n_cached);
}

static void recount(lks_kv_pool *pool, uint32_t slot) {
    const lks_slot *entry = &pool->slots[slot];
    if (entry->users > 0)
        return;
    if (entry->pins > 0) {
        pool->n_draining++;
    } else if (entry->has_key && entry->valid) {
        pool->n_cached++;
    } else {
        if (entry->has_key)
            remove_key(pool, slot);
        pool->freed[pool->n_freed++] = slot;
    }
}

/* ---- Slots ---- */

static void forget_slot(lks_kv_pool *pool, uint32_t slot) {
    uncount(pool, slot);
    remove_key(pool, slot);
    recount(pool, slot);
}

/* A conversation's newest checkpoint counts as a short request's until the next turn has found it. */
static uint32_t short_ones_share(const lks_kv_pool *pool) {
    if (pool->class == LKS_PAGES)
        return pool->n_touched / SHORT_PAGES_SHARE;
    return MIN(MAX(pool->n_touched / 2, TURN_CHECKPOINTS), pool->n_touched - 1);
}

uint32_t lks_kv_pool_take(lks_kv_pool *pool) {
    if (pool->n_freed == 0 && pool->n_cached > 0 && pool->n_touched >= pool->retained)
        forget_slot(pool, lks_eviction_choose(&pool->eviction, short_ones_share(pool)));
    uint32_t slot = pool->n_freed > 0 ? pool->freed[--pool->n_freed] : pool->n_touched++;
    pool->slots[slot] = (lks_slot){.users = 1};
    return slot;
}

void lks_kv_pool_hold(lks_kv_pool *pool, uint32_t slot) {
    uncount(pool, slot);
    if (pool->slots[slot].users++ == 0 && pool->slots[slot].has_key)
        lks_eviction_remove(&pool->eviction, slot);
}

void lks_kv_pool_drop(lks_kv_pool *pool, uint32_t slot) {
    if (--pool->slots[slot].users == 0 && pool->slots[slot].has_key)
        lks_eviction_add(&pool->eviction, slot);
    recount(pool, slot);
}

void lks_kv_pool_pin(lks_kv_pool *pool, uint32_t slot) {
    uncount(pool, slot);
    pool->slots[slot].pins++;
    recount(pool, slot);
}

void lks_kv_pool_unpin(lks_kv_pool *pool, uint32_t slot) {
    uncount(pool, slot);
    pool->slots[slot].pins--;
    recount(pool, slot);
}

void lks_kv_pool_name(lks_kv_pool *pool, uint32_t slot, lks_digest key) {
    lks_slot *entry = &pool->slots[slot];
    uint32_t before = lks_kv_pool_find(pool, key);
    entry->key = key;
    lks_eviction_welcome(&pool->eviction, entry, before == LKS_NO_SLOT ? NULL : &pool->slots[before]);
    if (before != LKS_NO_SLOT)
        forget_slot(pool, before);
    entry->has_key = true;
    entry->next_in_bucket = 0;
    *link_to(pool, key) = slot + 1;
}

void lks_kv_pool_forget(lks_kv_pool *pool, lks_digest key) {
    uint32_t slot = lks_kv_pool_find(pool, key);
    if (slot != LKS_NO_SLOT)
        forget_slot(pool, slot);
}

void lks_kv_pool_forget_all(lks_kv_pool *pool) {
    for (uint32_t slot = 0; slot < pool->n_touched; slot++)
        if (pool->slots[slot].has_key)
            forget_slot(pool, slot);
}
