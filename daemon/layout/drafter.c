#include "daemon/layout/drafter.h"

static bool has_draft_only_worker(const lks_worker_list *workers) {
    for (uint32_t i = 0; i < workers->count; i++)
        if (!lks_holds_layers(&workers->items[i]))
            return true;
    return false;
}

bool lks_may_host_drafter(const lks_demand *demand, uint32_t worker) {
    unsigned roles = demand->workers->items[worker].roles;
    if (!lks_drafter_path(demand->options))
        return false;
    /* Having every role is the default, which gives way to a worker that was named for drafting. */
    if (has_draft_only_worker(demand->workers))
        return roles & LKS_ROLE_DRAFT && roles != LKS_ALL_ROLES;
    return roles & LKS_ROLE_DRAFT || !(roles & LKS_ROLE_VERIFY);
}

/* The first one from *turn on, going round. There must be one. */
static uint32_t deal_draft_only_worker(const lks_worker_list *workers, uint32_t *turn) {
    while (lks_holds_layers(&workers->items[*turn % workers->count]))
        ++*turn;
    return (*turn)++ % workers->count;
}

bool lks_place_drafter(const lks_demand *demand, lks_layout *layout, lks_error *err) {
    if (!lks_drafter_path(demand->options))
        return true;
    layout->has_drafter = true;
    layout->drafter_reads_features = demand->models[0]->drafter.reads_features;
    lks_segments segment = layout->all_segments + 1;
    layout->all_segments |= segment;
    uint32_t turn = 0;
    for (lks_lane *lane = layout->lanes; lane < layout->lanes + layout->n_lanes; lane++) {
        uint32_t host = lane->stages[lane->n_stages - 1];
        if (!lks_may_host_drafter(demand, host)) {
            if (!has_draft_only_worker(demand->workers))
                return lks_fail(err, LKS_EINVAL,
                                "--draft %s has nowhere to run: %s holds the last layer and lacks the draft "
                                "role; add it, or add a worker with roles=draft",
                                demand->options->draft, lks_name_worker(demand->workers, host).text);
            host = deal_draft_only_worker(demand->workers, &turn);
            lane->stages[lane->n_stages++] = host;
            lane->workers |= 1u << host;
        }
        layout->workers[host].has_drafter = true;
        layout->workers[host].segments |= segment;
    }
    return true;
}
