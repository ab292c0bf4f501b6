#include "daemon/layout/split.h"

#include <math.h>
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/layout/drafter.h"

#define PAGES_PER_CHECKPOINT 32 /* about what the budget gives a real model */

/* The best way found for some stages to hold the layers before a cut. */
typedef struct {
    double pages;         /* that the tightest of them has room for; negative if its weights do not fit */
    uint32_t first_layer; /* of the last of them */
} partial_split;

static bool is_auto(const lks_worker_list *workers, uint32_t worker) {
    return workers->items[worker].layers == LKS_LAYERS_AUTO;
}

static unsigned lane_roles(const lks_worker_list *workers, uint32_t worker) {
    return workers->items[worker].roles & LKS_LANE_ROLES;
}

/* The workers that divide the layers with this one, itself included; none unless it has layers=auto. */
static lks_worker_set split_of(const lks_worker_list *workers, uint32_t worker) {
    lks_worker_set split = 0;
    for (uint32_t i = 0; i < workers->count; i++)
        if (is_auto(workers, worker) && is_auto(workers, i) &&
            lane_roles(workers, i) == lane_roles(workers, worker))
            split |= 1u << i;
    return split;
}

bool lks_split_check_flags(const lks_worker_list *workers, lks_error *err) {
    for (uint32_t a = 0; a < workers->count; a++) {
        for (uint32_t b = 0; is_auto(workers, a) && b < workers->count; b++) {
            if (workers->items[b].layers == LKS_LAYERS_ALL || split_of(workers, a) >> b & 1 ||
                !(lane_roles(workers, a) & lane_roles(workers, b)))
                continue;
            return lks_fail(err, LKS_EINVAL, "%s and %s share a role, so %s",
                            lks_name_worker(workers, a).text, lks_name_worker(workers, b).text,
                            is_auto(workers, b) ? "with layers=auto they need the same roles"
                                                : "give layers=auto to both, or a range to both");
        }
    }
    return true;
}

/* What a worker in one lane needs whatever the size of its cache. */
static double fixed_bytes(const lks_demand *demand, lks_range_size size) {
    uint32_t parallel = lks_most_parallel(demand->options);
    return (double)size.weight_bytes + (double)size.seat_bytes * parallel;
}

/* A CPU adds no memory to that of unified GPUs, and is slower. So it gets a share for one layer, beside the
 * embedding or the head, and whatever they cannot reach. */
static double share_of_host(const lks_demand *demand, uint32_t worker, lks_worker_set sharing, double room) {
    const lks_model_message *model = demand->models[worker];
    double n_gpus = 0, n_cpus = 0;
    for (uint32_t i = 0; i < demand->workers->count; i++) {
        n_gpus += sharing >> i & 1 && lks_is_unified(demand, i);
        n_cpus += sharing >> i & 1 && !lks_is_unified(demand, i);
    }
    double table = (double)MAX(model->first_bytes, model->last_bytes);
    double for_gpus = MAX(room - n_cpus * (table + room / model->n_layers), 0), for_cpus = room;
    for (uint32_t i = 0; i < demand->workers->count; i++) {
        if (!(sharing >> i & 1) || !lks_is_unified(demand, i))
            continue;
        double n_alike = 0;
        for (uint32_t j = 0; j < demand->workers->count; j++)
            n_alike +=
                sharing >> j & 1 && lks_same_device(&demand->workers->items[i], &demand->workers->items[j]);
        double share = MIN(for_gpus / n_gpus,
                           (double)lks_reach(demand, i) / n_alike - (double)demand->models[i]->scratch_bytes);
        if (i == worker)
            return share;
        for_cpus -= share;
    }
    return for_cpus / n_cpus;
}

/* For weights and pages: a share of what the workers with fixed layers leave. */
static double room_of(const lks_demand *demand, const lks_layout *layout, uint32_t worker) {
    bool is_card = demand->devices[worker]->own_memory;
    double room = (double)(is_card ? lks_card_free_bytes(demand, worker) : demand->host.available);
    lks_worker_set sharing = 0;
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        const lks_layout_worker *other = &layout->workers[i];
        bool is_at_end =
            other->n_layers == 0 || other->first_layer + other->n_layers == demand->models[i]->n_layers;
        bool has_drafter = is_at_end && lks_may_host_drafter(demand, i);
        if (!(other->n_layers || has_drafter) || !lks_share_memory(demand, worker, i))
            continue;
        room -= (double)demand->models[i]->scratch_bytes;
        if (is_auto(demand->workers, i))
            sharing |= 1u << i;
        else
            room -= fixed_bytes(demand, lks_size_of_range(demand->models[i], other->first_layer,
                                                          other->n_layers, has_drafter));
    }
    return is_card ? room / __builtin_popcount(sharing) : share_of_host(demand, worker, sharing, room);
}

/* before[cut] is what the earlier stages achieve with the layers up to the cut. */
static partial_split best_ending_at(const lks_demand *demand, uint32_t worker, double room, bool has_drafter,
                                    const partial_split *before, uint32_t end) {
    partial_split best = {-INFINITY, 0};
    for (uint32_t first = 0; first < end; first++) {
        lks_range_size size = lks_size_of_range(demand->models[worker], first, end - first, has_drafter);
        double pages = (room - fixed_bytes(demand, size)) /
                       ((double)size.page_bytes + (double)size.checkpoint_bytes / PAGES_PER_CHECKPOINT);
        if (before[first].pages < pages)
            pages = before[first].pages;
        if (pages > best.pages)
            best = (partial_split){pages, first};
    }
    return best;
}

static bool divide(const lks_demand *demand, lks_worker_set split, lks_layout *layout, lks_error *err) {
    uint32_t stages[LKS_MAX_WORKERS], n_stages = 0, n_layers = demand->models[0]->n_layers;
    for (uint32_t i = 0; i < layout->n_workers; i++)
        if (split >> i & 1)
            stages[n_stages++] = i;
    if (n_stages > n_layers)
        return lks_fail(err, LKS_EINVAL, "layers=auto leaves no layer for %s: the model has only %u",
                        lks_name_worker(demand->workers, stages[n_layers]).text, n_layers);
    size_t n_cuts = (size_t)n_layers + 1;
    partial_split *table = calloc((n_stages + 1) * n_cuts, sizeof *table); /* [stages so far][cut] */
    if (!table)
        return lks_fail(err, LKS_ENOMEM, "no host memory to split %u layers", n_layers);
    for (uint32_t cut = 0; cut < n_cuts; cut++)
        table[cut].pages = cut == 0 ? INFINITY : -INFINITY;
    for (uint32_t i = 0; i < n_stages; i++) {
        double room = room_of(demand, layout, stages[i]);
        bool has_drafter = i + 1 == n_stages && lks_may_host_drafter(demand, stages[i]);
        for (uint32_t cut = 0; cut < n_cuts; cut++)
            table[(i + 1) * n_cuts + cut] =
                best_ending_at(demand, stages[i], room, has_drafter, &table[i * n_cuts], cut);
    }
    for (uint32_t i = n_stages, end = n_layers; i > 0; i--) {
        lks_layout_worker *worker = &layout->workers[stages[i - 1]];
        worker->first_layer = table[i * n_cuts + end].first_layer;
        worker->n_layers = end - worker->first_layer;
        end = worker->first_layer;
    }
    free(table);
    return true;
}

bool lks_split_by_memory(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    lks_worker_set done = 0;
    for (uint32_t i = 0; i < layout->n_workers; i++) {
        lks_worker_set split = split_of(demand->workers, i);
        if (split & ~done && !divide(demand, split, layout, err))
            return false;
        done |= split;
    }
    return true;
}
