/* daemon/kv/pool.h: the slots of the arena or of one device, and the cache of full pages in them. It keeps
 * only the books: no page's bytes pass through it. Use a pool from one thread. */
#ifndef LKS_DAEMON_KV_POOL_H
#define LKS_DAEMON_KV_POOL_H

#include "daemon/kv/slot.h"
#include "proto/job.h"

typedef struct lks_kv_pool lks_kv_pool;

typedef struct {
    uint32_t total;
    uint32_t available; /* can be taken now: free or cached */
    uint32_t cached;    /* kept only for their keys */
    uint32_t draining;  /* available once the jobs and copies that name them have ended */
} lks_kv_counts;

/* Once `retained` slots have been touched, a cached page is evicted rather than another slot touched.
 * The caller owns *out, which is NULL on failure. */
bool lks_kv_pool_open(lks_kv_pool **out, lks_slot_class class, uint32_t n_slots, uint32_t retained,
                      lks_error *err);
void lks_kv_pool_close(lks_kv_pool *pool); /* Accepts NULL. */
lks_kv_counts lks_kv_pool_counts(const lks_kv_pool *pool);
lks_slot *lks_kv_pool_at(const lks_kv_pool *pool, uint32_t slot);

/* Needs an available slot, which it empties. The caller is its one user. */
uint32_t lks_kv_pool_take(lks_kv_pool *pool);
/* A slot is reused only without users and pins. If it then has a key and valid layers, it is cached. Of slots
 * that are dropped together, the first is the first to be evicted. */
void lks_kv_pool_hold(lks_kv_pool *pool, uint32_t slot);
void lks_kv_pool_drop(lks_kv_pool *pool, uint32_t slot);
void lks_kv_pool_pin(lks_kv_pool *pool, uint32_t slot);
void lks_kv_pool_unpin(lks_kv_pool *pool, uint32_t slot);

uint32_t lks_kv_pool_find(const lks_kv_pool *pool, lks_digest key); /* or LKS_NO_SLOT */
/* The slot has a user and no key. Any other slot loses this key. */
void lks_kv_pool_name(lks_kv_pool *pool, uint32_t slot, lks_digest key);
/* Those who use a forgotten page keep it. */
void lks_kv_pool_forget(lks_kv_pool *pool, lks_digest key);
void lks_kv_pool_forget_all(lks_kv_pool *pool);

#endif
