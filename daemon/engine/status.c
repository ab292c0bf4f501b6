/* Gathers the engine's figures. */
#include <stdio.h>

#include "daemon/engine/internal.h"
#include "daemon/layout/demand.h"

static lks_kv_status describe_pools(const lks_kv_pool *page_pool, uint64_t page_bytes,
                                    const lks_kv_pool *checkpoint_pool, uint64_t checkpoint_bytes) {
    lks_kv_counts pages = page_pool ? lks_kv_pool_counts(page_pool) : (lks_kv_counts){0};
    lks_kv_counts checkpoints = checkpoint_pool ? lks_kv_pool_counts(checkpoint_pool) : (lks_kv_counts){0};
    return (lks_kv_status){
        .bytes = pages.total * page_bytes + checkpoints.total * checkpoint_bytes,
        .pages = pages.total,
        .pages_used = pages.total - pages.available,
        .pages_cached = pages.cached,
        .checkpoints = checkpoints.total,
        .checkpoints_used = checkpoints.total - checkpoints.available,
        .checkpoints_cached = checkpoints.cached,
    };
}

static void describe_process(const lks_worker_view *view, lks_worker_status *status) {
    static const char *const states[] = {
        [LKS_WORKER_DOWN] = "down", [LKS_WORKER_LOADING] = "loading", [LKS_WORKER_SERVING] = "ready"};
    const lks_device_message *facts = &view->facts;
    *status = (lks_worker_status){
        .pid = view->pid,
        .state = states[view->state],
        .restarts = view->restarts,
        .threads = facts->threads,
        .has_graphs = facts->has_graphs,
        .has_plain = facts->has_plain,
        .own_memory = facts->own_memory,
        .pages_pinned = view->pinned_slots,
    };
    snprintf(status->device, sizeof status->device, "%s", view->device);
    snprintf(status->device_name, sizeof status->device_name, "%s", facts->name);
    snprintf(status->architecture, sizeof status->architecture, "%s", facts->architecture);
    snprintf(status->math, sizeof status->math, "%s", facts->math);
    for (uint32_t i = 0; i < LKS_N_ITEMS(facts->thresholds, uint32_t) && i < LKS_THRESHOLDS; i++)
        status->thresholds[status->n_thresholds++] = LKS_ITEMS(facts->thresholds, uint32_t)[i];
}

static void describe_worker(const lks_engine *engine, uint32_t index, lks_worker_status *status) {
    const lks_worker_list *asked = &engine->options->workers;
    describe_process(lks_supervisor_worker(engine->supervisor, index), status);
    status->roles = index < asked->count ? asked->items[index].roles : LKS_ALL_ROLES;
    status->steps = engine->workers[index].steps;
    status->rows = engine->workers[index].rows;
    if (!engine->layout)
        return;
    const lks_layout_worker *place = &engine->layout->workers[index];
    const lks_model_message *model = lks_supervisor_model(engine->supervisor);
    status->first_layer = place->first_layer;
    status->n_layers = place->n_layers;
    status->experts = (lks_expert_status){
        lks_count_experts(model, place), place->expert_cache, place->expert_ram,
        lks_supervisor_worker(engine->supervisor, index)->experts, engine->workers[index].experts};
    status->has_graphs &= place->expert_cache == 0;
    lks_range_size own = lks_size_of_worker(model, place);
    if (engine->sched)
        status->mirror =
            describe_pools(lks_sched_mirror(engine->sched, LKS_PAGES, index), own.page_bytes,
                           lks_sched_mirror(engine->sched, LKS_CHECKPOINTS, index), own.checkpoint_bytes);
}

static void add_schedule(const lks_engine *engine, lks_engine_status *status) {
    lks_sched_totals totals = lks_sched_get_totals(engine->sched);
    status->arena =
        describe_pools(lks_sched_arena(engine->sched, LKS_PAGES), engine->layout->page_bytes,
                       lks_sched_arena(engine->sched, LKS_CHECKPOINTS), engine->layout->checkpoint_bytes);
    status->checkpoint_rows = lks_has_rings(engine->layout) ? LKS_CHECKPOINT_ROWS : 0;
    status->checkpoints_saved = totals.checkpoints_saved;
    status->checkpoints_restored = totals.checkpoints_restored;
    status->checkpoints_skipped = totals.checkpoints_skipped;
    status->pages_written = totals.pages_stored;
    status->pages_reloaded = totals.pages_loaded;
    status->pages_copying = totals.pages_copying;
    status->disk.pending = totals.pages_saving;
    status->steps = totals.steps;
    status->preemptions = totals.preemptions;
    status->cached_tokens = totals.cached_tokens;
    status->recomputed_tokens = totals.recomputed_tokens;
    status->most_stages_busy = totals.most_stages_busy;
    status->largest_batch = totals.largest_batch;
    size_t n;
    lks_seq *const *seqs = lks_sched_seqs(engine->sched, &n);
    for (size_t i = 0; i < n; i++)
        if (seqs[i]->owner)
            ++*(seqs[i]->lane == LKS_NO_LANE ? &status->waiting : &status->running);
}

static lks_disk_status describe_disk(const lks_engine *engine) {
    lks_disk_counts counts = lks_disk_get_counts(engine->disk);
    return (lks_disk_status){
        .is_on = true,
        .is_ready = engine->is_listed && engine->is_identified,
        .bytes = counts.bytes,
        .limit = counts.limit,
        .entries = counts.entries,
        .read = counts.read,
        .written = counts.written,
        .damaged = counts.damaged,
        .failed = counts.failed,
    };
}

void lks_engine_get_status(const lks_engine *engine, lks_engine_status *status) {
    uint32_t asked = lks_most_parallel(engine->options);
    *status = (lks_engine_status){
        .n_workers = lks_supervisor_count(engine->supervisor),
        .parallel = engine->layout ? engine->layout->parallel : asked,
        .page_rows = LKS_PAGE_ROWS,
        .prompt_tokens = engine->prompt_tokens,
        .computed_prompt_tokens = engine->computed_prompt_tokens,
        .generated_tokens = engine->generated_tokens,
        .drafted_tokens = engine->drafting.drafted,
        .accepted_tokens = engine->drafting.accepted,
        .draft_cycles = engine->drafting.cycles,
    };
    lks_worker_set serving = 0;
    for (uint32_t w = 0; w < status->n_workers; w++) {
        describe_worker(engine, w, &status->workers[w]);
        const lks_kv_status *mirror = &status->workers[w].mirror;
        status->device.bytes += mirror->bytes;
        status->device.pages += mirror->pages;
        status->device.pages_used += mirror->pages_used;
        status->device.pages_cached += mirror->pages_cached;
        status->device.checkpoints += mirror->checkpoints;
        status->device.checkpoints_used += mirror->checkpoints_used;
        status->device.checkpoints_cached += mirror->checkpoints_cached;
        serving |= (lks_worker_set)(lks_supervisor_worker(engine->supervisor, w)->state == LKS_WORKER_SERVING)
                   << w;
    }
    for (uint32_t l = 0; engine->layout && l < engine->layout->n_lanes; l++)
        if (l == 0 || engine->layout->lanes[l].chunk < status->chunk)
            status->chunk = engine->layout->lanes[l].chunk;
    status->ready = engine->is_ready && !engine->is_stopping && lks_sched_can_serve(engine->layout, serving);
    if (engine->disk)
        status->disk = describe_disk(engine);
    if (engine->layout && engine->sched)
        add_schedule(engine, status);
}
