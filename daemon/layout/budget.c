#include "daemon/kv/budget.h"

#include <stdio.h>

#define MIB ((uint64_t)1 << 20)
#define HEADROOM (256 * MIB)      /* for the processes themselves, or for a driver and its graphs */
#define LEAST_DEFAULT (256 * MIB) /* even on a machine that is busy at this moment */
#define MAX_SLOTS (1u << 24)

/* One pool of slots, in bytes. */
typedef struct {
    const char *place, *flag;
    uint64_t given;     /* by the flag, or 0 */
    uint64_t most;      /* more than this cannot work */
    uint64_t preferred; /* the default, which leaves some for others */
} memory_pool;

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static uint64_t remainder_of(uint64_t whole, uint64_t part) {
    return whole > part ? whole - part : 0;
}

static uint64_t less_headroom(uint64_t bytes) {
    return bytes - smaller(HEADROOM, bytes / 8);
}

lks_size_text lks_size_as_text(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    double value = (double)bytes;
    for (; value >= 1024 && unit + 1 < LKS_COUNT(units); unit++)
        value /= 1024;
    lks_size_text size;
    snprintf(size.text, sizeof size.text, "%.4g %s", value, units[unit]);
    return size;
}

/* needed_pages must fit even where the default would be smaller. */
static bool choose_slots(const lks_kv_demand *demand, const memory_pool *pool, uint64_t needed_pages,
                         uint32_t *slots, lks_error *err) {
    uint64_t page = demand->page_bytes;
    if (pool->given > pool->most)
        return lks_fail(err, LKS_ENOMEM, "%s %s does not fit: %s has %s left for the KV cache", pool->flag,
                        lks_size_as_text(pool->given).text, pool->place, lks_size_as_text(pool->most).text);
    uint64_t pages = pool->given / page;
    if (!pool->given) {
        uint32_t context = demand->context ? demand->context : demand->model_context;
        pages = larger(larger(pool->preferred, LEAST_DEFAULT) / page, needed_pages);
        pages =
            smaller(smaller(pages, pool->most / page), (uint64_t)demand->parallel * lks_pages_for(context));
    }
    if (pages == 0)
        return lks_fail(err, LKS_ENOMEM, "%s gives the KV cache %s, less than one page of %d tokens (%s)",
                        pool->given ? pool->flag : pool->place,
                        lks_size_as_text(pool->given ? pool->given : pool->most).text, LKS_PAGE_ROWS,
                        lks_size_as_text(page).text);
    *slots = (uint32_t)smaller(pages, MAX_SLOTS);
    return true;
}

/* The pool that the worker computes in must hold a whole sequence. */
static bool choose_context(const lks_kv_demand *demand, const memory_pool *pool, uint32_t *slots,
                           uint32_t *context, lks_error *err) {
    uint32_t needed = lks_pages_for(demand->context);
    if (!choose_slots(demand, pool, larger(needed, 1), slots, err))
        return false;
    uint32_t held = *slots * LKS_PAGE_ROWS;
    if (*slots < needed)
        return lks_fail(err, LKS_ENOMEM, "--ctx %u needs %s of KV cache, and %s gives it %s, or %u tokens",
                        demand->context, lks_size_as_text(needed * demand->page_bytes).text,
                        pool->given ? pool->flag : pool->place,
                        lks_size_as_text(*slots * demand->page_bytes).text, held);
    *context = demand->context ? demand->context : (uint32_t)smaller(demand->model_context, held);
    return true;
}

bool lks_kv_budget(const lks_kv_demand *demand, lks_load_message *sizes, lks_error *err) {
    *sizes = (lks_load_message){0};
    if (demand->context > demand->model_context)
        return lks_fail(err, LKS_ECONTEXT, "--ctx %u is more than the %u tokens that %s supports",
                        demand->context, demand->model_context, demand->model);
    uint64_t host_room = less_headroom(demand->host.limit);
    uint64_t room = demand->own_memory ? less_headroom(demand->device_free) : host_room;
    if (demand->model_bytes > remainder_of(room, demand->page_bytes))
        return lks_fail(err, LKS_ENOMEM, "%s is too large for %s: it needs %s, and %s can be used",
                        demand->model, demand->device,
                        lks_size_as_text(demand->model_bytes + demand->page_bytes).text,
                        lks_size_as_text(room).text);
    uint64_t on_host = demand->own_memory ? 0 : demand->model_bytes;
    /* Behind a mirror the arena is only a copy, so it takes a smaller share. */
    memory_pool arena = {"host memory", "--kv-size", demand->kv_size, host_room - on_host,
                         remainder_of(demand->host.available, on_host) / 4 * (demand->own_memory ? 2 : 3)};
    if (!demand->own_memory)
        return choose_context(demand, &arena, &sizes->arena_slots, &sizes->context, err);
    uint64_t left = room - demand->model_bytes;
    memory_pool mirror = {demand->device, "--kv-device-size", demand->kv_device_size, left,
                          remainder_of(left - left / 10, HEADROOM)};
    return choose_context(demand, &mirror, &sizes->device_slots, &sizes->context, err) &&
           choose_slots(demand, &arena, 1, &sizes->arena_slots, err);
}
