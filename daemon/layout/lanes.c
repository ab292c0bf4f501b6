#include "daemon/layout/lanes.h"

#include "daemon/layout/demand.h"

#define NOBODY UINT32_MAX

typedef struct {
    const lks_worker_list *flags;
    const lks_layout_worker *workers;
    uint32_t n_layers;
} roster;

typedef struct {
    char text[32];
} range_text;

static range_text name_range(uint32_t first, uint32_t end) {
    range_text range;
    snprintf(range.text, sizeof range.text, end - first == 1 ? "layer %u" : "layers %u-%u", first, end - 1);
    return range;
}

static uint32_t end_of(const lks_layout_worker *worker) {
    return worker->first_layer + worker->n_layers;
}

static lks_worker_set with_role(const roster *all, unsigned role) {
    lks_worker_set set = 0;
    for (uint32_t i = 0; i < all->flags->count; i++)
        set |= all->workers[i].roles & role ? 1u << i : 0;
    return set;
}

/* The first of the set that holds the layer. */
static uint32_t find_holder(const roster *all, lks_worker_set set, uint32_t layer) {
    for (uint32_t i = 0; i < all->flags->count; i++)
        if (set >> i & 1 && all->workers[i].first_layer <= layer && layer < end_of(&all->workers[i]))
            return i;
    return NOBODY;
}

/* ---- Reasons to refuse ---- */

/* `scope` names the role, where the two roles have different workers. */
static bool check_no_gap(const roster *all, lks_worker_set set, const char *scope, lks_error *err) {
    uint32_t first = 0;
    while (first < all->n_layers && find_holder(all, set, first) != NOBODY)
        first++;
    if (first == all->n_layers)
        return true;
    uint32_t end = first;
    while (end < all->n_layers && find_holder(all, set, end) == NOBODY)
        end++;
    uint32_t neighbour = find_holder(all, set, first ? first - 1 : end);
    return lks_fail(err, LKS_EINVAL, "the layout has a gap %s %s: no worker holds %s%s",
                    first ? "after" : "before", lks_name_worker(all->flags, neighbour).text,
                    name_range(first, end).text, scope);
}

/* Whether some worker of the set takes over at the cut, or, looking back, hands over there. */
static bool meets(const roster *all, lks_worker_set set, uint32_t cut, bool looks_back) {
    for (uint32_t i = 0; i < all->flags->count; i++)
        if (set >> i & 1 && (looks_back ? end_of(&all->workers[i]) : all->workers[i].first_layer) == cut)
            return true;
    return cut == (looks_back ? 0 : all->n_layers);
}

static bool refuse_overlap(const roster *all, uint32_t a, uint32_t b, lks_error *err) {
    const lks_layout_worker *one = &all->workers[a], *other = &all->workers[b];
    uint32_t first = one->first_layer > other->first_layer ? one->first_layer : other->first_layer;
    uint32_t end = end_of(one) < end_of(other) ? end_of(one) : end_of(other);
    return lks_fail(err, LKS_EINVAL, "%s and %s overlap in %s",
                    lks_name_worker(all->flags, a < b ? a : b).text,
                    lks_name_worker(all->flags, a < b ? b : a).text, name_range(first, end).text);
}

/* The workers that are left over form no lane, so one of them has a loose end. */
static bool check_none_left(const roster *all, lks_worker_set set, lks_worker_set left, const char *scope,
                            lks_error *err) {
    for (uint32_t i = 0; i < all->flags->count; i++) {
        const lks_layout_worker *worker = &all->workers[i];
        bool looks_back = !meets(all, left, worker->first_layer, true);
        uint32_t cut = looks_back ? worker->first_layer : end_of(worker);
        if (!(left >> i & 1) || meets(all, left, cut, looks_back))
            continue;
        if (!meets(all, set, cut, looks_back))
            return refuse_overlap(all, i, find_holder(all, set, looks_back ? cut - 1 : cut), err);
        return lks_fail(err, LKS_EINVAL, "%s is in no lane%s: no worker is left to hold %s for it",
                        lks_name_worker(all->flags, i).text, scope,
                        (looks_back ? name_range(0, cut) : name_range(cut, all->n_layers)).text);
    }
    return true;
}

/* ---- Lanes ---- */

/* Extends the lane from `layer` to the model's end, trying workers in the order of their flags. */
static bool complete(const roster *all, lks_worker_set unused, uint32_t layer, lks_lane *lane) {
    for (uint32_t i = 0; i < all->flags->count; i++) {
        if (!(unused >> i & 1) || all->workers[i].first_layer != layer)
            continue;
        lane->stages[lane->n_stages++] = i;
        if (complete(all, unused, end_of(&all->workers[i]), lane)) {
            lane->workers |= 1u << i;
            return true;
        }
        lane->n_stages--;
    }
    return layer == all->n_layers;
}

/* Returns the workers that it has used. */
static lks_worker_set add_lanes(const roster *all, lks_worker_set set, unsigned roles, lks_layout *layout) {
    for (lks_worker_set used = 0;;) {
        lks_lane lane = {.roles = roles};
        if (!complete(all, set & ~used, 0, &lane))
            return used;
        layout->lanes[layout->n_lanes++] = lane;
        used |= lane.workers;
    }
}

static void cut_segments(uint32_t n_layers, lks_layout *layout) {
    lks_segments segment = 1;
    for (uint32_t layer = 0; layer < n_layers; layer++) {
        bool is_cut = false;
        for (uint32_t i = 0; i < layout->n_workers; i++)
            is_cut |= layer > 0 && layout->workers[i].first_layer == layer;
        segment <<= is_cut;
        layout->all_segments |= segment;
        for (lks_layout_worker *worker = layout->workers; worker < layout->workers + layout->n_workers;
             worker++)
            worker->segments |= worker->first_layer <= layer && layer < end_of(worker) ? segment : 0;
    }
}

bool lks_form_lanes(const lks_worker_list *workers, uint32_t n_layers, lks_layout *layout, lks_error *err) {
    static const struct {
        lks_role role;
        const char *scope;
    } roles[] = {{LKS_ROLE_PREFILL, " in the prefill role"}, {LKS_ROLE_VERIFY, " in the verify role"}};
    roster all = {workers, layout->workers, n_layers};
    lks_worker_set prefillers = with_role(&all, LKS_ROLE_PREFILL),
                   verifiers = with_role(&all, LKS_ROLE_VERIFY);
    if (!prefillers || !verifiers)
        return lks_fail(err, LKS_EINVAL, "no worker has the %s role; add it to some worker's roles=",
                        prefillers ? "verify" : "prefill");
    /* Lanes that serve both roles come first, since a request that stays in one hands nothing over. */
    lks_worker_set in_both = add_lanes(&all, prefillers & verifiers, LKS_LANE_ROLES, layout);
    for (size_t i = 0; i < LKS_COUNT(roles); i++) {
        const char *scope = prefillers == verifiers ? "" : roles[i].scope;
        lks_worker_set set = with_role(&all, roles[i].role), left = set & ~in_both;
        left &= ~add_lanes(&all, left, roles[i].role, layout);
        if (!check_no_gap(&all, set, scope, err) || !check_none_left(&all, set, left, scope, err))
            return false;
    }
    cut_segments(n_layers, layout);
    return true;
}

bool lks_assign_layers(const lks_worker_list *workers, uint32_t n_layers, lks_layout *layout,
                       lks_error *err) {
    *layout = (lks_layout){.n_workers = workers->count};
    for (uint32_t i = 0; i < workers->count; i++) {
        const lks_worker_option *flag = &workers->items[i];
        lks_layout_worker *worker = &layout->workers[i];
        *worker = (lks_layout_worker){.roles = flag->roles,
                                      .is_gpu = lks_is_gpu(flag),
                                      .n_layers = lks_holds_layers(flag) ? n_layers : 0};
        if (flag->layers != LKS_LAYERS_GIVEN)
            continue;
        if (flag->last_layer >= n_layers)
            return lks_fail(err, LKS_EINVAL, "%s is given layer %u, and the model has only %s",
                            lks_name_worker(workers, i).text, flag->last_layer, name_range(0, n_layers).text);
        worker->first_layer = flag->first_layer;
        worker->n_layers = flag->last_layer - flag->first_layer + 1;
    }
    return true;
}
