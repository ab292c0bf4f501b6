/* The engine's life. Whatever changes its state only wakes it: steps are planned, and a stop is carried out,
 * in a turn of their own, outside every callback. */
#include <stdlib.h>
#include <sys/param.h>

#include "daemon/engine/internal.h"
#include "daemon/layout/budget.h"

#define STALL_MS 15000
#define HASHED_BYTES_PER_MS 100000 /* from a slow disk */

/* ---- Stopping ---- */

static void shut_down(lks_engine *engine) {
    uv_close((uv_handle_t *)&engine->turn, NULL);
    uv_close((uv_handle_t *)&engine->patience, NULL);
    uv_close((uv_handle_t *)&engine->stall, NULL);
    lks_worker_set busy = 0;
    for (uint32_t w = 0; engine->sched && w < engine->layout->n_workers; w++)
        if (lks_sched_step_at(engine->sched, w, 0) || lks_sched_copies_under_way(engine->sched, w) > 0)
            busy |= 1u << w;
    if (engine->supervisor)
        lks_supervisor_stop(engine->supervisor, busy);
    lks_disk_stop(engine->disk);
}

/* Their replies may have ended, but their pages are cached only once the drafter is done. */
static uint32_t count_drafting_steps(const lks_engine *engine) {
    uint32_t count = 0;
    const lks_sched_step *step;
    for (uint32_t w = 0; w < engine->layout->n_workers; w++)
        for (uint32_t i = 0; (step = lks_sched_step_at(engine->sched, w, i)); i++)
            count += step->has_sampled;
    return count;
}

static uint32_t count_unflushed(const lks_engine *engine) {
    if (!engine->disk || !engine->sched)
        return 0;
    lks_sched_totals totals = lks_sched_get_totals(engine->sched);
    return totals.pages_copying + totals.pages_saving + count_drafting_steps(engine);
}

static void on_stalled(uv_timer_t *timer) {
    lks_engine *engine = timer->data;
    lks_log(LKS_LOG_WARN, "stopping with pages unwritten in %s: %s", engine->options->kv_dir,
            engine->is_identified ? "the flush has stalled" : "the weights could not be hashed in time");
    shut_down(engine);
}

static void restart_stall_timer(lks_engine *engine) {
    uint64_t hashing = engine->is_identified ? 0 : engine->model.weight_bytes / HASHED_BYTES_PER_MS;
    uv_timer_start(&engine->stall, on_stalled, STALL_MS + hashing, 0);
}

static void begin_flush(lks_engine *engine) {
    engine->is_flushing = true;
    lks_requests_fail(engine, NULL, &(lks_error){LKS_EUNAVAILABLE, "the daemon is stopping"});
    if (count_unflushed(engine) > 0)
        lks_log(LKS_LOG_INFO, "flushing the cache to %s", engine->options->kv_dir);
    restart_stall_timer(engine);
}

/* If no page could be queued, the arena is held by steps or reads, whose end wakes the engine. */
static void go_on_flushing(lks_engine *engine) {
    if (!engine->sched || !lks_sched_flush_mirrors(engine->sched))
        shut_down(engine);
    else if (count_unflushed(engine) > 0)
        lks_engine_wake(engine);
}

void lks_engine_note_flushed(lks_engine *engine) {
    if (uv_is_active((uv_handle_t *)&engine->stall))
        restart_stall_timer(engine);
    lks_engine_wake(engine);
}

void lks_engine_stop(lks_engine *engine) {
    if (!engine)
        return;
    engine->is_stopping = true;
    lks_engine_wake(engine);
}

/* ---- Turns ---- */

static void on_turn(uv_idle_t *turn) {
    lks_engine *engine = turn->data;
    uv_idle_stop(turn);
    if (engine->is_stopping && !engine->is_flushing)
        begin_flush(engine);
    if (engine->sched) {
        lks_dispatch_send(engine);
        lks_spill_run(engine);
    }
    if (engine->is_flushing && count_unflushed(engine) == 0)
        go_on_flushing(engine);
}

void lks_engine_wake(lks_engine *engine) {
    if (!uv_is_closing((uv_handle_t *)&engine->turn))
        uv_idle_start(&engine->turn, on_turn);
}

/* ---- Starting ---- */

static void on_failed(void *context, const lks_error *error) {
    lks_engine *engine = context;
    if (engine->is_stopping)
        return;
    lks_engine_stop(engine);
    engine->events.failed(engine->events.context, error);
}

static void on_described(void *context) {
    lks_engine *engine = context;
    const lks_model_message *model = lks_supervisor_model(engine->supervisor);
    engine->layout = lks_supervisor_layout(engine->supervisor);
    engine->model = (lks_engine_model){
        .name = model->name,
        .architecture = model->family,
        .weight_type = model->weight_type,
        .vocab = model->vocab,
        .n_layers = model->n_layers,
        .context = engine->layout->context,
        .model_context = model->context,
        .parameters = model->parameters,
        .weight_bytes = model->weight_bytes,
        .bytes_per_token = model->bytes_per_token,
        .kv_bytes_per_token = model->page_bytes / LKS_PAGE_ROWS,
        .checkpoint_bytes = model->checkpoint_bytes,
        .selects_from = model->selects_from,
        .vocabulary = &model->vocabulary,
    };
    for (uint32_t i = 0; i < model->n_layers; i++) {
        uint64_t bytes = LKS_ITEMS(model->layers, lks_layer_size)[i].expert_bytes;
        engine->model.expert_bytes += bytes * model->n_experts;
        engine->model.least_expert_cache = MAX(engine->model.least_expert_cache, bytes * model->n_chosen);
    }
    lks_speculation_describe(engine);
    if (!engine->is_stopping)
        engine->events.described(engine->events.context);
}

static void announce(const lks_engine *engine) {
    const lks_engine_model *model = &engine->model;
    const lks_layout *layout = engine->layout;
    if (!engine->options->ctx && model->context < model->model_context)
        lks_log(LKS_LOG_WARN, "the context is %u tokens, not the model's %u, because the KV cache has %s%s",
                model->context, model->model_context,
                lks_size_as_text(lks_pages_for(model->context) * layout->page_bytes).text,
                lks_has_rings(layout) ? " beside its checkpoints" : "");
    lks_log(LKS_LOG_DEBUG, "loaded %s (%s, %s); context %u tokens, KV arena up to %s", model->name,
            model->weight_type, lks_size_as_text(model->weight_bytes).text, model->context,
            lks_size_as_text(layout->arena_slots * layout->page_bytes +
                             layout->arena_checkpoints * layout->checkpoint_bytes)
                .text);
}

/* The first request after a restart must find what is on disk. */
void lks_engine_start_if_ready(lks_engine *engine) {
    if (!engine->sched || engine->is_stopping || (engine->disk && !engine->is_listed))
        return;
    engine->is_ready = true;
    announce(engine);
    engine->events.ready(engine->events.context);
}

static void on_started(void *context) {
    lks_engine *engine = context;
    lks_error err;
    lks_disk_index index;
    lks_sched *sched = NULL;
    if (lks_spill_attach(engine, &index, &err) && lks_sched_open(&sched, engine->layout, index, &err) &&
        (((engine->sent = calloc(lks_sched_most_steps(sched), sizeof *engine->sent)) &&
          lks_speculation_start(engine)) ||
         lks_fail(&err, LKS_ENOMEM, "no host memory for the engine"))) {
        engine->sched = sched;
        lks_engine_start_if_ready(engine);
    } else {
        lks_sched_close(sched);
        on_failed(engine, &err);
    }
}

/* ---- Replacements ---- */

bool lks_engine_has_hope(const lks_engine *engine, lks_error *err) {
    const lks_error *breakage = NULL;
    lks_worker_set sound = 0;
    for (uint32_t w = 0; w < engine->layout->n_workers; w++) {
        const lks_worker_view *view = lks_supervisor_worker(engine->supervisor, w);
        if (view->breakage.code == LKS_OK)
            sound |= 1u << w;
        else if (engine->layout->workers[w].segments)
            breakage = &view->breakage;
    }
    return !breakage || lks_sched_can_serve(engine->layout, sound) ||
           lks_fail(err, LKS_EUNAVAILABLE, "no worker can serve: %s", breakage->text);
}

static void on_worker_changed(void *context, uint32_t worker) {
    lks_engine *engine = context;
    lks_error error;
    if (!engine->sched)
        return;
    if (lks_supervisor_worker(engine->supervisor, worker)->state == LKS_WORKER_SERVING)
        lks_sched_regain_worker(engine->sched, worker);
    else if (!lks_engine_has_hope(engine, &error))
        lks_requests_fail(engine, NULL, &error);
    lks_engine_wake(engine);
}

/* ---- The interface ---- */

bool lks_engine_open(lks_engine **out, uv_loop_t *loop, const lks_options *options, lks_engine_events events,
                     lks_error *err) {
    lks_engine *engine = *out = calloc(1, sizeof *engine);
    if (!engine)
        return lks_fail(err, LKS_ENOMEM, "no host memory for the engine");
    engine->events = events;
    engine->options = options;
    uv_idle_init(loop, &engine->turn);
    uv_timer_init(loop, &engine->patience);
    uv_timer_init(loop, &engine->stall);
    engine->turn.data = engine->patience.data = engine->stall.data = engine;
    lks_supervisor_events handlers = {
        .context = engine,
        .described = on_described,
        .started = on_started,
        .message = lks_results_receive,
        .lost = lks_results_recover,
        .changed = on_worker_changed,
        .identified = lks_spill_identify,
        .failed = on_failed,
    };
    return lks_spill_open(engine, loop, err) &&
           lks_supervisor_open(&engine->supervisor, loop, options,
                               engine->disk ? lks_disk_hash_folder(engine->disk) : NULL, handlers, err);
}

void lks_engine_free(lks_engine *engine) {
    if (!engine)
        return;
    for (uint32_t i = 0; engine->sched && i < lks_sched_most_steps(engine->sched); i++)
        lks_message_release(LKS_MESSAGE_STEP, &engine->sent[i].message);
    free(engine->sent);
    free(engine->drafting.paces);
    lks_sched_close(engine->sched);
    lks_message_release(LKS_MESSAGE_RESULT, &engine->result);
    lks_message_release(LKS_MESSAGE_COPY, &engine->copy);
    lks_disk_free(engine->disk);
    lks_arena_unmap(&engine->arena);
    lks_supervisor_free(engine->supervisor);
    free(engine);
}

const lks_engine_model *lks_engine_get_model(const lks_engine *engine) {
    return engine->model.vocabulary ? &engine->model : NULL;
}
