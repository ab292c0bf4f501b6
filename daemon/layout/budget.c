#include "daemon/layout/budget.h"

#include <stdio.h>

#define MIB ((uint64_t)1 << 20)
#define HEADROOM (256 * MIB)      /* for the processes themselves, or for a driver and its graphs */
#define LEAST_DEFAULT (256 * MIB) /* even on a machine that is busy at this moment */
#define LEAST_CONTEXTS 16         /* the cache is worth having even where few requests run at once */
#define MAX_SLOTS (1u << 24)
#define HANDOFF_ALIGNMENT ((uint64_t)1 << 16) /* a multiple of every system's page size */

/* One pool of slots, in bytes. */
typedef struct {
    const char *place, *flag;
    uint64_t page_bytes;
    uint64_t given;     /* by the flag, or 0 */
    uint64_t most;      /* more than this cannot work */
    uint64_t preferred; /* the default, which leaves some for others */
} memory_pool;

/* What the workers that share some memory put into it. */
typedef struct {
    uint32_t n_workers;
    uint64_t model_bytes; /* weights and scratch */
    uint64_t page_bytes;  /* one slot of each */
} tenants;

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

static bool choose_slots(const lks_demand *demand, const lks_layout *layout, const memory_pool *pool,
                         uint64_t needed_pages, uint32_t *slots, lks_error *err) {
    uint64_t page = pool->page_bytes, pages = pool->given / page;
    if (!pool->given) {
        uint32_t context = demand->options->ctx ? demand->options->ctx : demand->models[0]->context;
        pages = larger(larger(pool->preferred, LEAST_DEFAULT) / page, needed_pages);
        pages = smaller(smaller(pages, pool->most / page),
                        larger(layout->parallel, LEAST_CONTEXTS) * lks_pages_for(context));
    }
    if (pages == 0)
        return lks_fail(err, LKS_ENOMEM, "%s gives the KV cache %s, less than one page of %d tokens (%s)",
                        pool->given ? pool->flag : pool->place,
                        lks_size_as_text(pool->given ? pool->given : pool->most).text, LKS_PAGE_ROWS,
                        lks_size_as_text(page).text);
    *slots = (uint32_t)smaller(pages, MAX_SLOTS);
    return true;
}

/* For a pool that must hold a whole sequence: it bounds the context. */
static bool fit_context(const lks_demand *demand, lks_layout *layout, const memory_pool *pool,
                        uint32_t *slots, lks_error *err) {
    uint32_t needed = lks_pages_for(demand->options->ctx);
    if (!choose_slots(demand, layout, pool, larger(needed, 1), slots, err))
        return false;
    uint32_t held = *slots * LKS_PAGE_ROWS;
    if (*slots < needed)
        return lks_fail(err, LKS_ENOMEM, "--ctx %u needs %s of KV cache, and %s gives it %s, or %u tokens",
                        demand->options->ctx, lks_size_as_text(needed * pool->page_bytes).text,
                        pool->given ? pool->flag : pool->place,
                        lks_size_as_text(*slots * pool->page_bytes).text, held);
    layout->context = (uint32_t)smaller(layout->context, held);
    return true;
}

static lks_range_size size_of(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    return lks_size_of_worker(demand->models[worker], &layout->workers[worker]);
}

static tenants tenants_beside(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    tenants all = {0};
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (!layout->workers[i].segments || !lks_share_memory(demand, worker, i))
            continue;
        lks_range_size size = size_of(demand, layout, i);
        all.n_workers++;
        all.model_bytes += size.weight_bytes + demand->models[i]->scratch_bytes;
        all.page_bytes += size.page_bytes;
    }
    return all;
}

static bool check_room(const lks_demand *demand, const char *place, uint32_t n_workers, uint64_t needed,
                       uint64_t room, lks_error *err) {
    char sharing[32] = "";
    if (n_workers > 1)
        snprintf(sharing, sizeof sharing, " with %u workers", n_workers);
    return needed <= room ||
           lks_fail(err, LKS_ENOMEM, "%s%s is too large for %s%s: it needs %s, and %s can be used",
                    demand->options->model, lks_drafter_path(demand->options) ? " with its drafter" : "",
                    place, sharing, lks_size_as_text(needed).text, lks_size_as_text(room).text);
}

static bool size_mirror(const lks_demand *demand, lks_layout *layout, uint32_t worker, lks_error *err) {
    lks_worker_text card = lks_device_as_text(&demand->workers->items[worker]);
    tenants all = tenants_beside(demand, layout, worker);
    uint64_t room = lks_card_free_bytes(demand, worker), given = demand->options->kv_device_size;
    for (uint32_t i = 0; i < all.n_workers; i++)
        room = less_headroom(room);
    if (!check_room(demand, card.text, all.n_workers, all.model_bytes + all.page_bytes, room, err))
        return false;
    uint64_t left = room - all.model_bytes, page = size_of(demand, layout, worker).page_bytes;
    if (given > left / larger(all.n_workers, 1))
        return lks_fail(err, LKS_ENOMEM,
                        "--kv-device-size %s does not fit: %s has %s left for the KV cache%s",
                        lks_size_as_text(given).text, card.text, lks_size_as_text(left).text,
                        all.n_workers > 1 ? ", and the size is for each of its workers" : "");
    /* By default the workers on a card get equally many slots. */
    uint64_t preferred = remainder_of(left - left / 10, HEADROOM), slot_of_each = larger(all.page_bytes, 1);
    memory_pool mirror = {card.text, "--kv-device-size",         page,
                          given,     left / slot_of_each * page, preferred / slot_of_each * page};
    return fit_context(demand, layout, &mirror, &layout->workers[worker].device_slots, err);
}

static uint64_t aligned(uint64_t bytes) {
    return (bytes + HANDOFF_ALIGNMENT - 1) / HANDOFF_ALIGNMENT * HANDOFF_ALIGNMENT;
}

/* Returns the bytes of all the hand-off buffers. Their offsets count from the first, for now. */
static uint64_t size_lanes(const lks_demand *demand, lks_layout *layout) {
    uint64_t total = 0;
    for (lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++) {
        lane->chunk = UINT32_MAX;
        for (uint32_t i = 0; i < lane->n_stages; i++)
            lane->chunk = (uint32_t)smaller(lane->chunk, demand->models[lane->stages[i]]->chunk);
        if (lane->n_stages == 1)
            continue;
        lane->handoff_offset = total;
        lane->handoff_bytes =
            aligned(larger(lane->chunk, layout->parallel) * demand->models[0]->handoff_row_bytes);
        total += lks_lane_depth(lane) * lane->handoff_bytes;
    }
    return total;
}

static void place_handoffs(lks_layout *layout, uint64_t handoff_bytes) {
    uint64_t pages_end = layout->arena_slots * layout->page_bytes;
    layout->arena_bytes = handoff_bytes ? aligned(pages_end) + handoff_bytes : pages_end;
    for (lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++)
        lane->handoff_offset += lane->n_stages > 1 ? aligned(pages_end) : 0;
}

static bool hands_pages_over(const lks_layout *layout) {
    for (uint32_t i = 0; i < layout->n_lanes; i++)
        if (layout->lanes[i].roles != LKS_LANE_ROLES)
            return true;
    return false;
}

/* The pages are touched only later, when passing a cgroup's limit would get some process killed. */
static bool refuse_kv_size(const lks_demand *demand, uint64_t taken, uint64_t left, lks_error *err) {
    uint64_t given = demand->options->kv_size, in_use = given + taken;
    return lks_fail(
        err, LKS_ENOMEM,
        "--kv-size %s does not fit: host memory has %s left for the KV cache; its limit is %s, and "
        "%s is needed",
        lks_size_as_text(given).text, lks_size_as_text(left).text, lks_size_as_text(demand->host.limit).text,
        lks_size_as_text(in_use + smaller(HEADROOM, in_use / 7 + 1)).text);
}

static bool size_arena(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    tenants all = {0};
    lks_worker_text place = {"host memory"};
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (layout->workers[i].segments && !demand->devices[i]->own_memory) {
            all = tenants_beside(demand, layout, i);
            place = lks_device_as_text(&demand->workers->items[i]);
        }
    }
    uint64_t handoff_bytes = size_lanes(demand, layout), taken = all.model_bytes + handoff_bytes;
    uint64_t room = less_headroom(demand->host.limit), given = demand->options->kv_size;
    if (!check_room(demand, place.text, all.n_workers, taken + layout->page_bytes, room, err))
        return false;
    if (given > room - taken)
        return refuse_kv_size(demand, taken, room - taken, err);
    /* Behind mirrors the arena is only a copy, so it takes a smaller share. */
    uint64_t preferred = remainder_of(demand->host.available, taken) / 4 * (all.n_workers ? 3 : 2);
    memory_pool arena = {"host memory", "--kv-size", layout->page_bytes, given, room - taken, preferred};
    if (all.n_workers || hands_pages_over(layout)
            ? !fit_context(demand, layout, &arena, &layout->arena_slots, err)
            : !choose_slots(demand, layout, &arena, 1, &layout->arena_slots, err))
        return false;
    /* Nobody asked for a default arena, so pages that are only cached may not make all of it resident. */
    uint64_t retained = larger(layout->arena_slots / 2, lks_pages_for(layout->context));
    layout->retained_slots = given ? layout->arena_slots : (uint32_t)smaller(retained, layout->arena_slots);
    place_handoffs(layout, handoff_bytes);
    return true;
}

bool lks_budget(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    const lks_options *options = demand->options;
    const lks_model_message *model = demand->models[0];
    if (options->ctx > model->context)
        return lks_fail(err, LKS_ECONTEXT, "--ctx %u is more than the %u tokens that %s supports",
                        options->ctx, model->context, options->model);
    layout->context = options->ctx ? options->ctx : model->context;
    layout->parallel = options->parallel ? options->parallel : LKS_DEFAULT_PARALLEL;
    layout->page_bytes = model->page_bytes;
    for (uint32_t i = 0; i < layout->n_workers; i++)
        if (layout->workers[i].segments && demand->devices[i]->own_memory &&
            !size_mirror(demand, layout, i, err))
            return false;
    return size_arena(demand, layout, err);
}
