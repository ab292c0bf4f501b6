#include "daemon/layout/budget.h"

#include <stdio.h>

#include "daemon/layout/experts.h"

#define MIB ((uint64_t)1 << 20)
#define HEADROOM (256 * MIB)      /* for the processes themselves, or for a driver and its graphs */
#define LEAST_DEFAULT (256 * MIB) /* even on a machine that is busy at this moment */
#define LEAST_CONTEXTS 16         /* the cache is worth having even where few requests run at once */
#define MAX_SLOTS (1u << 24)
#define ALIGNMENT ((uint64_t)1 << 16) /* a multiple of every system's page size */
#define CHECKPOINT_INTERVAL 4096
#define CHECKPOINTS_SHARE 3 /* they get one part in this many of a pool */
#define UNIFIED_SHARE 3

/* One pool of slots, in bytes. */
typedef struct {
    const char *place, *flag;
    uint64_t page_bytes, checkpoint_bytes;
    uint64_t given;     /* by the flag, or 0 */
    uint64_t most;      /* more than this cannot work */
    uint64_t preferred; /* the default, which leaves some for others */
} memory_pool;

/* What the workers that share some memory put into it. */
typedef struct {
    uint32_t n_workers;
    uint64_t model_bytes;                  /* weights and scratch */
    uint64_t seat_bytes;                   /* for all their lanes */
    uint64_t page_bytes, checkpoint_bytes; /* one slot of each */
} tenants;

typedef struct {
    uint32_t pages, checkpoints;
} slot_counts;

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

uint64_t lks_less_headroom(uint64_t bytes) {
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

/* Slots that take no memory are as many as there is a use for. */
static uint64_t slots_in(uint64_t bytes, uint64_t slot_bytes, uint64_t useful) {
    return slot_bytes ? bytes / slot_bytes : useful;
}

/* Checkpoints get their share unless the pages that are needed want it, and all that pages have no use for.
 */
static bool choose_slots(const lks_demand *demand, const lks_layout *layout, const memory_pool *pool,
                         uint64_t needed_pages, slot_counts *slots, lks_error *err) {
    uint64_t page = pool->page_bytes, checkpoint = pool->checkpoint_bytes, bytes = pool->given;
    uint32_t context = demand->options->ctx ? demand->options->ctx : demand->models[0]->context;
    uint64_t n_contexts = larger(layout->parallel, LEAST_CONTEXTS);
    uint64_t useful_pages = n_contexts * lks_pages_for(context);
    uint64_t useful_checkpoints = n_contexts * (LKS_CHECKPOINTS_PER_REQUEST + context / CHECKPOINT_INTERVAL);
    if (!pool->given)
        bytes = smaller(larger(larger(pool->preferred, LEAST_DEFAULT),
                               needed_pages * page + LKS_CHECKPOINTS_PER_REQUEST * checkpoint),
                        pool->most);
    if (bytes < page + checkpoint)
        return lks_fail(err, LKS_ENOMEM, "%s gives the KV cache %s, less than one page of %d tokens%s (%s)",
                        pool->given ? pool->flag : pool->place, lks_size_as_text(bytes).text, LKS_PAGE_ROWS,
                        checkpoint ? " and one checkpoint" : "", lks_size_as_text(page + checkpoint).text);
    uint64_t share = smaller(bytes / CHECKPOINTS_SHARE, lks_left_of(bytes, needed_pages * page));
    uint64_t checkpoints = larger(slots_in(share, checkpoint, 0), 1);
    if (!pool->given)
        checkpoints = smaller(checkpoints, useful_checkpoints);
    uint64_t pages = slots_in(bytes - checkpoints * checkpoint, page, useful_pages);
    pages = smaller(pool->given ? pages : smaller(pages, useful_pages), MAX_SLOTS);
    checkpoints = slots_in(bytes - pages * page, checkpoint, useful_checkpoints);
    checkpoints = smaller(pool->given ? checkpoints : smaller(checkpoints, useful_checkpoints), MAX_SLOTS);
    *slots = (slot_counts){(uint32_t)pages, lks_has_rings(layout) ? (uint32_t)checkpoints : 0};
    return true;
}

/* For a pool that must hold a whole sequence: it bounds the context. */
static bool fit_context(const lks_demand *demand, lks_layout *layout, const memory_pool *pool,
                        slot_counts *slots, lks_error *err) {
    uint32_t needed = lks_pages_for(demand->options->ctx);
    if (!choose_slots(demand, layout, pool, larger(needed, 1), slots, err))
        return false;
    uint32_t held = slots->pages * LKS_PAGE_ROWS;
    if (slots->pages < needed)
        return lks_fail(
            err, LKS_ENOMEM, "--ctx %u needs %s of KV cache, and %s gives it %s, or %u tokens",
            demand->options->ctx, lks_size_as_text(needed * pool->page_bytes + pool->checkpoint_bytes).text,
            pool->given ? pool->flag : pool->place,
            lks_size_as_text(slots->pages * pool->page_bytes + pool->checkpoint_bytes).text, held);
    layout->context = (uint32_t)smaller(layout->context, held);
    return true;
}

static lks_range_size size_of(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    return lks_size_of_worker(demand->models[worker], &layout->workers[worker]);
}

static bool share_device(const lks_demand *demand, uint32_t a, uint32_t b) {
    return lks_same_device(&demand->workers->items[a], &demand->workers->items[b]);
}

static tenants tenants_who(const lks_demand *demand, const lks_layout *layout, uint32_t worker,
                           bool (*share)(const lks_demand *, uint32_t, uint32_t)) {
    tenants all = {0};
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (!layout->workers[i].segments || !share(demand, worker, i))
            continue;
        lks_range_size size = size_of(demand, layout, i);
        all.n_workers++;
        all.model_bytes += size.weight_bytes + demand->models[i]->scratch_bytes;
        all.seat_bytes += size.seat_bytes * lks_seats_of(layout, i, layout->n_lanes);
        all.page_bytes += size.page_bytes;
        all.checkpoint_bytes += size.checkpoint_bytes;
    }
    return all;
}

static tenants tenants_beside(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    return tenants_who(demand, layout, worker, lks_share_memory);
}

uint64_t lks_card_room(const lks_demand *demand, uint32_t worker, uint32_t n_workers) {
    uint64_t room = lks_card_free_bytes(demand, worker);
    for (uint32_t i = 0; i < n_workers; i++)
        room = lks_less_headroom(room);
    return room;
}

/* What the flags ask of the pool that these workers compute in. */
static uint64_t asked_kv_bytes(const lks_demand *demand, const lks_layout *layout, uint32_t worker,
                               tenants all) {
    const lks_options *options = demand->options;
    bool has_mirror = demand->devices[worker]->own_memory;
    uint64_t given = has_mirror ? options->kv_device_size * all.n_workers : options->kv_size;
    uint64_t needed =
        lks_pages_for(options->ctx) * all.page_bytes + LKS_CHECKPOINTS_PER_REQUEST * all.checkpoint_bytes;
    return (given ? given : needed) +
           (has_mirror ? 0 : lks_most_handoff_bytes(demand, layout) + lks_expert_ram_bytes(layout));
}

static void fit_seats(const lks_demand *demand, lks_layout *layout, uint32_t worker, tenants all,
                      uint64_t room) {
    uint64_t left = lks_left_of(room, all.model_bytes);
    uint64_t share =
        smaller(left / LKS_SEATS_SHARE, lks_left_of(left, asked_kv_bytes(demand, layout, worker, all)));
    if (all.seat_bytes > share)
        layout->parallel = (uint32_t)larger(share / (all.seat_bytes / layout->parallel), 1);
}

static void choose_parallel(const lks_demand *demand, lks_layout *layout) {
    layout->parallel = lks_most_parallel(demand->options);
    for (uint32_t i = 0; !demand->options->parallel && i < layout->n_workers; i++) {
        tenants all = tenants_beside(demand, layout, i);
        fit_seats(demand, layout, i, all,
                  demand->devices[i]->own_memory ? lks_card_room(demand, i, all.n_workers)
                                                 : lks_less_headroom(demand->host.limit));
        fit_seats(demand, layout, i, tenants_who(demand, layout, i, share_device),
                  lks_less_headroom(lks_reach(demand, i)));
    }
}

static bool check_room(const lks_demand *demand, const char *place, const tenants *all, uint64_t needed,
                       uint64_t room, lks_error *err) {
    char sharing[32] = "", seats[96] = "";
    if (all->n_workers > 1)
        snprintf(sharing, sizeof sharing, " with %u workers", all->n_workers);
    if (all->seat_bytes && demand->options->parallel)
        snprintf(seats, sizeof seats, "; --parallel %u takes %s of that", demand->options->parallel,
                 lks_size_as_text(all->seat_bytes).text);
    return needed <= room ||
           lks_fail(err, LKS_ENOMEM, "%s%s is too large for %s%s: it needs %s, and %s can be used%s",
                    demand->options->model, lks_drafter_path(demand->options) ? " with its drafter" : "",
                    place, sharing, lks_size_as_text(needed).text, lks_size_as_text(room).text, seats);
}

/* By default the workers on a card get equally many slots. */
static uint64_t share_of_card(uint64_t bytes, const tenants *all, lks_range_size own) {
    if (all->checkpoint_bytes == 0)
        return bytes / larger(all->page_bytes, 1) * own.page_bytes;
    uint64_t spare = lks_left_of(bytes, all->page_bytes + all->checkpoint_bytes);
    uint64_t for_pages = all->page_bytes ? spare - spare / CHECKPOINTS_SHARE : 0;
    return (1 + slots_in(for_pages, all->page_bytes, 0)) * own.page_bytes +
           (1 + (spare - for_pages) / all->checkpoint_bytes) * own.checkpoint_bytes;
}

static bool size_mirror(const lks_demand *demand, lks_layout *layout, uint32_t worker, lks_error *err) {
    lks_worker_text card = lks_device_as_text(&demand->workers->items[worker]);
    tenants all = tenants_beside(demand, layout, worker);
    uint64_t room = lks_card_room(demand, worker, all.n_workers), taken = all.model_bytes + all.seat_bytes;
    if (!check_room(demand, card.text, &all, taken + all.page_bytes + all.checkpoint_bytes, room, err))
        return false;
    uint64_t left = room - taken, given = demand->options->kv_device_size;
    if (given > left / larger(all.n_workers, 1))
        return lks_fail(err, LKS_ENOMEM,
                        "--kv-device-size %s does not fit: %s has %s left for the KV cache%s",
                        lks_size_as_text(given).text, card.text, lks_size_as_text(left).text,
                        all.n_workers > 1 ? ", and the size is for each of its workers" : "");
    lks_range_size own = size_of(demand, layout, worker);
    memory_pool mirror = {
        .place = card.text,
        .flag = "--kv-device-size",
        .page_bytes = own.page_bytes,
        .checkpoint_bytes = own.checkpoint_bytes,
        .given = given,
        .most = share_of_card(left, &all, own),
        .preferred = share_of_card(lks_left_of(left - left / 10, HEADROOM), &all, own),
    };
    slot_counts slots = {0};
    if (!fit_context(demand, layout, &mirror, &slots, err))
        return false;
    layout->workers[worker].device_slots = slots.pages;
    layout->workers[worker].device_checkpoints = slots.checkpoints;
    return true;
}

static uint64_t aligned(uint64_t bytes) {
    return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static uint32_t chunk_of(const lks_demand *demand, const lks_lane *lane) {
    uint32_t chunk = UINT32_MAX;
    for (uint32_t i = 0; i < lane->n_stages; i++)
        chunk = (uint32_t)smaller(chunk, demand->models[lane->stages[i]]->chunk);
    return chunk;
}

static uint64_t handoff_bytes_of(const lks_demand *demand, const lks_lane *lane, uint32_t parallel) {
    uint64_t n_rows = lane->n_stages > 1 ? larger(chunk_of(demand, lane), parallel) : 0;
    return aligned(n_rows * demand->models[0]->handoff_row_bytes);
}

uint64_t lks_most_handoff_bytes(const lks_demand *demand, const lks_layout *layout) {
    uint32_t parallel = lks_most_parallel(demand->options);
    uint64_t total = 0;
    for (const lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++)
        total += lks_lane_depth(lane) * handoff_bytes_of(demand, lane, parallel);
    return total;
}

/* Returns the bytes of all the hand-off buffers. Their offsets count from the first until place_in_arena. */
static uint64_t size_lanes(const lks_demand *demand, lks_layout *layout) {
    uint64_t total = 0;
    for (lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++) {
        lane->chunk = chunk_of(demand, lane);
        if (lane->n_stages == 1)
            continue;
        lane->handoff_offset = total;
        lane->handoff_bytes = handoff_bytes_of(demand, lane, layout->parallel);
        total += lks_lane_depth(lane) * lane->handoff_bytes;
    }
    return total;
}

static void place_in_arena(lks_layout *layout, uint64_t handoff_bytes) {
    uint64_t end = layout->arena_slots * layout->page_bytes;
    if (lks_has_rings(layout)) {
        layout->checkpoints_offset = aligned(end);
        end = layout->checkpoints_offset + layout->arena_checkpoints * layout->checkpoint_bytes;
    }
    layout->arena_bytes = handoff_bytes ? aligned(end) + handoff_bytes : end;
    for (lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++)
        lane->handoff_offset += lane->n_stages > 1 ? aligned(end) : 0;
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

/* A unified GPU pins the whole arena, and pinned memory is lost to the system even while it is empty. So the
 * default is a third of the usual, or what one context needs of that, within what the GPU can reach. */
static bool narrow_for_unified(const lks_demand *demand, const lks_layout *layout, uint32_t worker,
                               uint64_t usual, uint64_t *preferred, lks_error *err) {
    tenants all = tenants_who(demand, layout, worker, share_device);
    uint64_t reach = lks_less_headroom(lks_reach(demand, worker)), taken = all.model_bytes + all.seat_bytes;
    uint64_t context = lks_pages_for(layout->context) * layout->page_bytes;
    if (lks_has_rings(layout))
        context += context / (CHECKPOINTS_SHARE - 1);
    *preferred =
        smaller(smaller(*preferred, larger(usual / UNIFIED_SHARE, context)), lks_left_of(reach, taken));
    lks_worker_text device = lks_device_as_text(&demand->workers->items[worker]);
    uint64_t given = demand->options->kv_size;
    return check_room(demand, device.text, &all, taken, reach, err) &&
           (given <= reach - taken ||
            lks_fail(err, LKS_ENOMEM, "--kv-size %s does not fit: beside the model, %s can reach only %s",
                     lks_size_as_text(given).text, device.text, lks_size_as_text(reach - taken).text));
}

static bool size_arena(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    tenants all = {0};
    lks_worker_text place = {"host memory"};
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (layout->workers[i].segments && !demand->devices[i]->own_memory) {
            all = tenants_beside(demand, layout, i);
            if (tenants_who(demand, layout, i, share_device).n_workers == all.n_workers)
                place = lks_device_as_text(&demand->workers->items[i]);
        }
    }
    uint64_t handoff_bytes = size_lanes(demand, layout),
             taken = all.model_bytes + all.seat_bytes + handoff_bytes + lks_expert_ram_bytes(layout);
    uint64_t room = lks_less_headroom(demand->host.limit), given = demand->options->kv_size;
    if (!check_room(demand, place.text, &all, taken + layout->page_bytes + layout->checkpoint_bytes, room,
                    err))
        return false;
    if (given > room - taken)
        return refuse_kv_size(demand, taken, room - taken, err);
    /* Behind mirrors the arena is only a copy, so it takes a smaller share. */
    uint64_t usual = lks_left_of(demand->host.available, taken) / 4 * (all.n_workers ? 3 : 2),
             preferred = usual;
    for (uint32_t i = 0; i < layout->n_workers; i++)
        if (layout->workers[i].segments && lks_is_unified(demand, i) &&
            !narrow_for_unified(demand, layout, i, usual, &preferred, err))
            return false;
    memory_pool arena = {"host memory", "--kv-size",  layout->page_bytes, layout->checkpoint_bytes,
                         given,         room - taken, preferred};
    slot_counts slots = {0};
    if (all.n_workers || hands_pages_over(layout) ? !fit_context(demand, layout, &arena, &slots, err)
                                                  : !choose_slots(demand, layout, &arena, 1, &slots, err))
        return false;
    layout->arena_slots = slots.pages;
    layout->arena_checkpoints = slots.checkpoints;
    /* Nobody asked for a default arena, so pages that are only cached may not make all of it resident. */
    uint64_t retained = larger(layout->arena_slots / 2, lks_pages_for(layout->context));
    layout->retained_slots = given ? layout->arena_slots : (uint32_t)smaller(retained, layout->arena_slots);
    layout->retained_checkpoints = given ? slots.checkpoints : (slots.checkpoints + 1) / 2;
    place_in_arena(layout, handoff_bytes);
    return true;
}

bool lks_budget(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    const lks_options *options = demand->options;
    const lks_model_message *model = demand->models[0];
    if (options->ctx > model->context)
        return lks_fail(err, LKS_ECONTEXT, "--ctx %u is more than the %u tokens that %s supports",
                        options->ctx, model->context, options->model);
    layout->context = options->ctx ? options->ctx : model->context;
    layout->page_bytes = model->page_bytes;
    layout->checkpoint_bytes = model->checkpoint_bytes;
    layout->checkpoint_interval = lks_has_rings(layout) ? CHECKPOINT_INTERVAL : 0;
    choose_parallel(demand, layout);
    for (uint32_t i = 0; i < layout->n_workers; i++)
        if (layout->workers[i].segments && demand->devices[i]->own_memory &&
            !size_mirror(demand, layout, i, err))
            return false;
    return size_arena(demand, layout, err);
}
