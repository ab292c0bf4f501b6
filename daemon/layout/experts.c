#include "daemon/layout/experts.h"

#include <inttypes.h>
#include <sys/param.h>

#include "daemon/layout/budget.h"

#define LEAST_CONTEXT 8192 /* experts stream rather than leave the KV cache less than this */
/* Beside streaming experts, the KV cache gets one part in KV_SHARE, up to the larger of these two. */
#define KV_SHARE 5
#define AMPLE_KV_BYTES ((uint64_t)4 << 30)
#define AMPLE_CONTEXT 65536

/* Of one worker's layers. */
typedef struct {
    uint64_t largest, all;
} expert_sizes;

/* The workers that compute in one memory. */
typedef struct {
    lks_worker_set workers;
    bool is_card;
    uint64_t room;        /* that they may count on */
    uint64_t fixed_bytes; /* buffers, and the weights that cannot stream */
    uint64_t bank_bytes;  /* the weights that can */
    uint64_t least_kv, ample_kv;
} household;

static uint64_t share_of(uint64_t bytes, uint64_t part, uint64_t whole) {
    return (uint64_t)((double)bytes * (double)part / (double)MAX(whole, 1));
}

static expert_sizes sizes_of(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    const lks_model_message *model = demand->models[worker];
    const lks_layout_worker *place = &layout->workers[worker];
    expert_sizes sizes = {0};
    for (uint32_t i = place->first_layer; i < place->first_layer + place->n_layers; i++) {
        uint64_t bytes = LKS_ITEMS(model->layers, lks_layer_size)[i].expert_bytes;
        sizes.largest = MAX(sizes.largest, bytes);
        sizes.all += bytes * model->n_experts;
    }
    return sizes;
}

static uint64_t context_bytes(const lks_demand *demand, lks_range_size size, uint32_t wished) {
    uint32_t context = demand->options->ctx ? demand->options->ctx : MIN(wished, demand->models[0]->context);
    return lks_pages_for(context) * size.page_bytes + LKS_CHECKPOINTS_PER_REQUEST * size.checkpoint_bytes;
}

/* Its slots hold every layer, whoever computes in it. */
static uint64_t arena_bytes(const lks_demand *demand, uint32_t wished) {
    const lks_model_message *model = demand->models[0];
    lks_range_size whole = {.page_bytes = model->page_bytes, .checkpoint_bytes = model->checkpoint_bytes};
    return context_bytes(demand, whole, wished);
}

/* Without --parallel, the budget gives seats their share of all that the weights leave. */
static uint64_t with_seats(const lks_demand *demand, uint64_t kv_bytes, uint64_t seat_bytes) {
    uint32_t parallel = demand->options->parallel;
    return kv_bytes + (parallel ? parallel * seat_bytes
                                : MIN(lks_most_parallel(demand->options) * seat_bytes,
                                      MAX(seat_bytes, kv_bytes / (LKS_SEATS_SHARE - 1) + 1)));
}

static household household_of(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    household home = {.is_card = demand->devices[worker]->own_memory};
    uint64_t least = 0, ample = 0, seat_bytes = 0, reach = 0;
    uint32_t n_workers = 0;
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        const lks_layout_worker *place = &layout->workers[i];
        if (!place->segments || !lks_share_memory(demand, worker, i))
            continue;
        lks_range_size size =
            lks_size_of_range(demand->models[i], place->first_layer, place->n_layers, place->has_drafter);
        home.workers |= 1u << i;
        home.fixed_bytes += size.weight_bytes - size.bank_bytes + demand->models[i]->scratch_bytes;
        home.bank_bytes += size.bank_bytes;
        least += context_bytes(demand, size, LEAST_CONTEXT);
        ample += context_bytes(demand, size, AMPLE_CONTEXT);
        for (uint32_t l = 0; l < layout->n_lanes; l++)
            seat_bytes += (layout->lanes[l].workers >> i & 1) * size.seat_bytes;
        reach = MAX(reach, lks_reach(demand, i));
        n_workers++;
    }
    if (!home.is_card) {
        home.fixed_bytes += lks_most_handoff_bytes(demand, layout);
        least = arena_bytes(demand, LEAST_CONTEXT);
        ample = arena_bytes(demand, AMPLE_CONTEXT);
    }
    uint64_t given = home.is_card ? n_workers * demand->options->kv_device_size : demand->options->kv_size;
    home.room = home.is_card ? lks_card_room(demand, worker, n_workers)
                             : lks_less_headroom(MIN(demand->host.available, reach));
    home.least_kv = with_seats(demand, given ? given : least, seat_bytes);
    home.ample_kv = given ? home.least_kv : MAX(with_seats(demand, ample, seat_bytes), AMPLE_KV_BYTES);
    return home;
}

static bool refuse_small(const char *flag, uint64_t given, const char *what, uint64_t needed,
                         lks_error *err) {
    return lks_fail(err, LKS_EINVAL, "%s %s is too small: %s %" PRIu64 " bytes (%s)", flag,
                    lks_size_as_text(given).text, what, needed, lks_size_as_text(needed).text);
}

static bool refuse_large(const char *flag, uint64_t given, const char *place, uint64_t left, bool is_shared,
                         lks_error *err) {
    return lks_fail(err, LKS_ENOMEM, "%s %s does not fit: %s has %s left for experts%s", flag,
                    lks_size_as_text(given).text, place, lks_size_as_text(left).text,
                    is_shared ? ", and the size is for each worker" : "");
}

static bool give_caches(const lks_demand *demand, lks_layout *layout, const household *home, lks_error *err) {
    uint64_t given = demand->options->expert_cache, taken = 0;
    uint64_t room = home->is_card ? home->room : lks_less_headroom(demand->host.limit);
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (!(home->workers >> i & 1))
            continue;
        expert_sizes sizes = sizes_of(demand, layout, i);
        uint64_t least = sizes.largest * demand->models[i]->n_chosen;
        if (given < least)
            return refuse_small("--expert-cache", given, "one token's experts of one layer need", least, err);
        layout->workers[i].expert_cache = given < sizes.all ? given : 0;
        taken += MIN(given, sizes.all);
        if (home->fixed_bytes < room && taken > room - home->fixed_bytes)
            return refuse_large("--expert-cache", given, lks_device_as_text(&demand->workers->items[i]).text,
                                room - home->fixed_bytes, taken > given, err);
    }
    return true;
}

/* `rivals` are the experts that GPUs would like to keep in the same memory. A cache that is too large even at
 * its smallest is left for the budget to refuse. */
static void choose_caches(const lks_demand *demand, lks_layout *layout, const household *home,
                          uint64_t rivals) {
    uint64_t spare = lks_left_of(home->room, home->fixed_bytes);
    if (home->bank_bytes + home->least_kv <= spare)
        return;
    spare = lks_left_of(spare, MAX(home->least_kv, MIN(spare / KV_SHARE, home->ample_kv)));
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (!(home->workers >> i & 1))
            continue;
        expert_sizes sizes = sizes_of(demand, layout, i);
        uint64_t bytes = MAX(share_of(spare, sizes.all, home->bank_bytes + rivals),
                             sizes.largest * demand->models[i]->n_chosen);
        layout->workers[i].expert_cache = bytes < sizes.all ? bytes : 0;
    }
}

/* Of the workers that stream to a device with its own memory. */
static uint64_t bytes_behind_cards(const lks_demand *demand, const lks_layout *layout) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < layout->n_workers; i++)
        if (layout->workers[i].expert_cache && demand->devices[i]->own_memory)
            bytes += sizes_of(demand, layout, i).all;
    return bytes;
}

static bool place_on(const lks_demand *demand, lks_layout *layout, bool cards, lks_error *err) {
    lks_worker_set done = 0;
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (done >> i & 1 || demand->devices[i]->own_memory != cards)
            continue;
        household home = household_of(demand, layout, i);
        done |= home.workers;
        if (!demand->options->expert_cache)
            choose_caches(demand, layout, &home, cards ? 0 : bytes_behind_cards(demand, layout));
        else if (!give_caches(demand, layout, &home, err))
            return false;
    }
    return true;
}

/* Pinned memory cannot be swapped out, so the default leaves a third of what is free, or more if the arena
 * may need it for --ctx. */
static uint64_t default_ram(const lks_demand *demand, uint64_t taken) {
    uint64_t spare = lks_left_of(lks_less_headroom(demand->host.available), taken);
    return MIN(spare / 3 * 2, lks_left_of(spare, demand->options->kv_size ? 0 : arena_bytes(demand, 0)));
}

static bool size_ram(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    uint64_t given = demand->options->expert_ram, wanted = bytes_behind_cards(demand, layout),
             taken = demand->options->kv_size + lks_most_handoff_bytes(demand, layout);
    for (uint32_t i = 0; i < layout->n_workers; i++)
        if (layout->workers[i].segments && !demand->devices[i]->own_memory)
            taken += lks_size_of_worker(demand->models[i], &layout->workers[i]).weight_bytes +
                     demand->models[i]->scratch_bytes;
    uint64_t spare = default_ram(demand, taken);
    uint64_t most = lks_left_of(lks_less_headroom(demand->host.limit), taken);
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        if (!layout->workers[i].expert_cache || !demand->devices[i]->own_memory)
            continue;
        expert_sizes sizes = sizes_of(demand, layout, i);
        if (given && given < sizes.largest)
            return refuse_small("--expert-ram", given, "one expert needs", sizes.largest, err);
        uint64_t bytes = given ? given : MAX(share_of(spare, sizes.all, wanted), sizes.largest);
        layout->workers[i].expert_ram = MIN(bytes, sizes.all);
        if (given && lks_expert_ram_bytes(layout) > most)
            return refuse_large("--expert-ram", given, "host memory", most, wanted > sizes.all, err);
    }
    return true;
}

bool lks_place_experts(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    return demand->models[0]->n_experts == 0 ||
           (place_on(demand, layout, true, err) && place_on(demand, layout, false, err) &&
            size_ram(demand, layout, err));
}

uint64_t lks_expert_ram_bytes(const lks_layout *layout) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < layout->n_workers; i++)
        bytes += layout->workers[i].expert_ram;
    return bytes;
}
