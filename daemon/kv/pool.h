/* daemon/kv/pool.h: the KV cache as reference-counted pages. Use a pool from one thread.
 * A page id is logical. The pool gives it a slot where the worker computes: on the device if that has its
 * own memory (a mirror), else in the arena. A mirrored page gets an arena slot as well when it is stored. */
#ifndef LKS_DAEMON_KV_POOL_H
#define LKS_DAEMON_KV_POOL_H

#include "proto/messages.h"

typedef struct lks_kv_pool lks_kv_pool;

typedef struct {
    uint32_t free;     /* pages that can be taken now */
    uint32_t draining; /* dropped, and free once the jobs and copies that name them have ended */
    uint32_t arena_used, device_used;
    bool is_mirrored;
} lks_kv_counts;

typedef enum { LKS_PAGE_UNSTORED, LKS_PAGE_STORING, LKS_PAGE_STORED } lks_page_state;

/* device_slots is 0 without a mirror. The caller owns *out, which is NULL on failure. */
bool lks_kv_pool_open(lks_kv_pool **out, uint32_t arena_slots, uint32_t device_slots, lks_error *err);
void lks_kv_pool_close(lks_kv_pool *pool); /* Accepts NULL. */
lks_kv_counts lks_kv_pool_counts(const lks_kv_pool *pool);

/* Needs a free page. The caller holds one reference. The slot freed last is reused first, so the memory
 * that the arena touches follows the most pages ever in use. */
uint32_t lks_kv_pool_take(lks_kv_pool *pool);
void lks_kv_pool_drop(lks_kv_pool *pool, uint32_t page);
/* A job pins the pages that it names. A page is reused only without references and pins. */
void lks_kv_pool_pin(lks_kv_pool *pool, uint32_t page);
void lks_kv_pool_unpin(lks_kv_pool *pool, uint32_t page);
/* Where the worker computes. */
uint32_t lks_kv_pool_slot(const lks_kv_pool *pool, uint32_t page);

/* The rest is for a mirror. */
lks_page_state lks_kv_pool_state(const lks_kv_pool *pool, uint32_t page);
bool lks_kv_pool_can_store(const lks_kv_pool *pool);
/* Needs can_store. Gives a full, unstored page its arena slot, and pins it until end_store. */
lks_page_copy lks_kv_pool_begin_store(lks_kv_pool *pool, uint32_t page);
void lks_kv_pool_end_store(lks_kv_pool *pool, uint32_t page, bool succeeded);
/* Gives a stored, unpinned page another device slot, if one is free. The copy must run before any job
 * that is planned later. */
lks_page_copy lks_kv_pool_move(lks_kv_pool *pool, uint32_t page);

#endif
