#include "daemon/kv/pool.h"

#include <assert.h>
#include <stdlib.h>

/* Hands out the numbers below `total`, and touches no memory for those never used. */
typedef struct {
    uint32_t total, n_ever_used, n_returned;
    uint32_t *returned;
} number_stack;

typedef struct {
    uint32_t references, pins;
    lks_page_copy slots;
    lks_page_state state;
} page_entry;

struct lks_kv_pool {
    number_stack ids, arena, device;
    page_entry *pages;
    uint32_t n_draining;
};

static bool stack_open(number_stack *stack, uint32_t total) {
    stack->total = total;
    stack->returned = calloc((size_t)total + 1, sizeof *stack->returned);
    return stack->returned != NULL;
}

static uint32_t stack_used(const number_stack *stack) {
    return stack->n_ever_used - stack->n_returned;
}

static uint32_t stack_free(const number_stack *stack) {
    return stack->total - stack_used(stack);
}

static uint32_t stack_take(number_stack *stack) {
    assert(stack_free(stack) > 0);
    return stack->n_returned > 0 ? stack->returned[--stack->n_returned] : stack->n_ever_used++;
}

static void stack_return(number_stack *stack, uint32_t number) {
    stack->returned[stack->n_returned++] = number;
}

static bool is_mirrored(const lks_kv_pool *pool) {
    return pool->device.total > 0;
}

bool lks_kv_pool_open(lks_kv_pool **out, uint32_t arena_slots, uint32_t device_slots, lks_error *err) {
    *out = NULL;
    uint32_t n_pages = device_slots ? device_slots : arena_slots;
    if (arena_slots == 0)
        return lks_fail(err, LKS_EINVAL, "kv pool: the arena has no slot");
    lks_kv_pool *pool = calloc(1, sizeof *pool);
    if (pool && (pool->pages = calloc(n_pages, sizeof *pool->pages)) && stack_open(&pool->ids, n_pages) &&
        stack_open(&pool->arena, arena_slots) && stack_open(&pool->device, device_slots)) {
        *out = pool;
        return true;
    }
    lks_kv_pool_close(pool);
    return lks_fail(err, LKS_ENOMEM, "kv pool: no host memory to track %u pages", n_pages);
}

void lks_kv_pool_close(lks_kv_pool *pool) {
    if (!pool)
        return;
    free(pool->ids.returned);
    free(pool->arena.returned);
    free(pool->device.returned);
    free(pool->pages);
    free(pool);
}

lks_kv_counts lks_kv_pool_counts(const lks_kv_pool *pool) {
    return (lks_kv_counts){
        .free = stack_free(&pool->ids),
        .draining = pool->n_draining,
        .arena_used = stack_used(&pool->arena),
        .device_used = stack_used(&pool->device),
        .is_mirrored = is_mirrored(pool),
    };
}

uint32_t lks_kv_pool_take(lks_kv_pool *pool) {
    uint32_t page = stack_take(&pool->ids);
    page_entry *entry = &pool->pages[page];
    *entry = (page_entry){.references = 1};
    if (is_mirrored(pool)) {
        entry->slots.device_slot = stack_take(&pool->device);
    } else {
        entry->slots.arena_slot = stack_take(&pool->arena);
        entry->state = LKS_PAGE_STORED;
    }
    return page;
}

static void reclaim_if_idle(lks_kv_pool *pool, uint32_t page) {
    const page_entry *entry = &pool->pages[page];
    if (entry->references > 0 || entry->pins > 0)
        return;
    if (is_mirrored(pool))
        stack_return(&pool->device, entry->slots.device_slot);
    if (entry->state == LKS_PAGE_STORED)
        stack_return(&pool->arena, entry->slots.arena_slot);
    stack_return(&pool->ids, page);
    pool->n_draining--;
}

void lks_kv_pool_drop(lks_kv_pool *pool, uint32_t page) {
    assert(pool->pages[page].references > 0);
    pool->n_draining += --pool->pages[page].references == 0;
    reclaim_if_idle(pool, page);
}

void lks_kv_pool_pin(lks_kv_pool *pool, uint32_t page) {
    assert(pool->pages[page].references > 0);
    pool->pages[page].pins++;
}

void lks_kv_pool_unpin(lks_kv_pool *pool, uint32_t page) {
    assert(pool->pages[page].pins > 0);
    pool->pages[page].pins--;
    reclaim_if_idle(pool, page);
}

uint32_t lks_kv_pool_slot(const lks_kv_pool *pool, uint32_t page) {
    lks_page_copy slots = pool->pages[page].slots;
    return is_mirrored(pool) ? slots.device_slot : slots.arena_slot;
}

lks_page_state lks_kv_pool_state(const lks_kv_pool *pool, uint32_t page) {
    return pool->pages[page].state;
}

bool lks_kv_pool_can_store(const lks_kv_pool *pool) {
    return is_mirrored(pool) && stack_free(&pool->arena) > 0;
}

lks_page_copy lks_kv_pool_begin_store(lks_kv_pool *pool, uint32_t page) {
    page_entry *entry = &pool->pages[page];
    assert(entry->state == LKS_PAGE_UNSTORED);
    entry->slots.arena_slot = stack_take(&pool->arena);
    entry->state = LKS_PAGE_STORING;
    lks_kv_pool_pin(pool, page);
    return entry->slots;
}

void lks_kv_pool_end_store(lks_kv_pool *pool, uint32_t page, bool succeeded) {
    page_entry *entry = &pool->pages[page];
    assert(entry->state == LKS_PAGE_STORING);
    entry->state = succeeded ? LKS_PAGE_STORED : LKS_PAGE_UNSTORED;
    if (!succeeded)
        stack_return(&pool->arena, entry->slots.arena_slot);
    lks_kv_pool_unpin(pool, page);
}

lks_page_copy lks_kv_pool_move(lks_kv_pool *pool, uint32_t page) {
    page_entry *entry = &pool->pages[page];
    assert(entry->state == LKS_PAGE_STORED && entry->pins == 0);
    if (stack_free(&pool->device) > 0) {
        uint32_t old = entry->slots.device_slot;
        entry->slots.device_slot = stack_take(&pool->device);
        stack_return(&pool->device, old);
    }
    return entry->slots;
}
