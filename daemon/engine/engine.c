/* The engine's life and status. Whatever changes its state only wakes it: steps are planned, and a stop is
 * carried out, in a turn of their own, outside every callback. */
#include <stdlib.h>

#include "daemon/engine/internal.h"
#include "daemon/kv/budget.h"

static void fail_requests(lks_engine *engine, const lks_error *error) {
    for (size_t n = engine->sched != NULL; n > 0;) {
        lks_seq *const *seqs = lks_sched_seqs(engine->sched, &n);
        if (n > 0)
            lks_request_fail(seqs[n - 1]->owner, error);
    }
}

static void shut_down(lks_engine *engine) {
    uv_close((uv_handle_t *)&engine->turn, NULL);
    uv_close((uv_handle_t *)&engine->patience, NULL);
    fail_requests(engine, &(lks_error){LKS_EUNAVAILABLE, "the daemon is stopping"});
    lks_supervisor_stop(&engine->supervisor, engine->sched && lks_sched_step_at(engine->sched, 0));
}

static void on_turn(uv_idle_t *turn) {
    lks_engine *engine = turn->data;
    uv_idle_stop(turn);
    if (engine->is_stopping)
        shut_down(engine);
    else if (engine->sched && engine->supervisor.phase == LKS_WORKER_SERVING)
        lks_dispatch_send(engine);
}

void lks_engine_wake(lks_engine *engine) {
    if (!uv_is_closing((uv_handle_t *)&engine->turn))
        uv_idle_start(&engine->turn, on_turn);
}

static void on_failed(void *context, const lks_error *error) {
    lks_engine *engine = context;
    if (engine->is_stopping)
        return;
    lks_engine_stop(engine);
    fail_requests(engine, error);
    engine->events.failed(engine->events.context, error);
}

static void on_described(void *context) {
    lks_engine *engine = context;
    const lks_model_message *model = &engine->supervisor.model;
    engine->model = (lks_engine_model){
        .name = model->name,
        .architecture = model->family,
        .weight_type = model->weight_type,
        .vocab = model->vocab,
        .n_layers = model->n_layers,
        .context = engine->supervisor.sizes.context,
        .model_context = model->context,
        .parameters = model->parameters,
        .weight_bytes = model->weight_bytes,
        .bytes_per_token = model->bytes_per_token,
        .kv_bytes_per_token = model->page_bytes / LKS_PAGE_ROWS,
        .vocabulary = &model->vocabulary,
    };
    if (!engine->is_stopping)
        engine->events.described(engine->events.context);
}

static void announce(const lks_engine *engine) {
    const lks_supervisor *supervisor = &engine->supervisor;
    const lks_engine_model *model = &engine->model;
    lks_size_text cache =
        lks_size_as_text(lks_kv_pool_counts(engine->pool).free * supervisor->model.page_bytes);
    if (!supervisor->options->ctx && model->context < model->model_context)
        lks_log(LKS_LOG_WARN, "the context is %u tokens, not the model's %u, because the KV cache has %s",
                model->context, model->model_context, cache.text);
    lks_log(LKS_LOG_DEBUG, "loaded %s (%s, %s) on %s (%s); context %u tokens, KV cache up to %s", model->name,
            model->weight_type, lks_size_as_text(model->weight_bytes).text, supervisor->device,
            supervisor->facts.name, model->context, cache.text);
}

static void on_serving(void *context) {
    lks_engine *engine = context;
    const lks_supervisor *supervisor = &engine->supervisor;
    lks_engine_wake(engine);
    if (engine->sched || engine->is_stopping)
        return;
    lks_error err;
    if (!lks_kv_pool_open(&engine->pool, supervisor->sizes.arena_slots, supervisor->sizes.device_slots,
                          &err) ||
        !lks_sched_open(&engine->sched, engine->pool, supervisor->model.chunk, supervisor->parallel, &err)) {
        on_failed(engine, &err);
        return;
    }
    announce(engine);
    engine->events.ready(engine->events.context);
}

static void on_lost(void *context, const lks_error *cause) {
    lks_engine *engine = context;
    if (engine->sched)
        lks_dispatch_recover(engine, cause);
}

bool lks_engine_open(lks_engine **out, uv_loop_t *loop, const lks_options *options, lks_engine_events events,
                     lks_error *err) {
    lks_engine *engine = *out = calloc(1, sizeof *engine);
    if (!engine)
        return lks_fail(err, LKS_ENOMEM, "no host memory for the engine");
    lks_supervisor_events handlers = {engine,  on_described, on_serving, lks_dispatch_receive,
                                      on_lost, on_failed};
    if (!lks_supervisor_open(&engine->supervisor, loop, options, handlers, err)) {
        free(engine);
        *out = NULL;
        return false;
    }
    engine->events = events;
    uv_idle_init(loop, &engine->turn);
    uv_timer_init(loop, &engine->patience);
    engine->turn.data = engine->patience.data = engine;
    return true;
}

void lks_engine_stop(lks_engine *engine) {
    if (!engine)
        return;
    engine->is_stopping = true;
    lks_engine_wake(engine);
}

void lks_engine_free(lks_engine *engine) {
    if (!engine)
        return;
    lks_sched_close(engine->sched);
    lks_kv_pool_close(engine->pool);
    for (size_t i = 0; i < LKS_STEPS_IN_FLIGHT; i++)
        lks_message_release(LKS_MESSAGE_STEP, &engine->sent[i]);
    lks_message_release(LKS_MESSAGE_RESULT, &engine->result);
    lks_supervisor_free(&engine->supervisor);
    free(engine);
}

const lks_engine_model *lks_engine_get_model(const lks_engine *engine) {
    return engine->model.vocabulary ? &engine->model : NULL;
}

static void add_schedule(const lks_engine *engine, lks_engine_status *status) {
    const lks_load_message *sizes = &engine->supervisor.sizes;
    uint64_t page_bytes = engine->supervisor.model.page_bytes;
    lks_kv_counts counts = lks_kv_pool_counts(engine->pool);
    lks_sched_totals totals = lks_sched_get_totals(engine->sched);
    status->arena = (lks_kv_status){sizes->arena_slots * page_bytes, sizes->arena_slots, counts.arena_used};
    status->device =
        (lks_kv_status){sizes->device_slots * page_bytes, sizes->device_slots, counts.device_used};
    status->pages_written = totals.pages_stored;
    status->pages_reloaded = totals.pages_reloaded;
    status->steps = totals.steps;
    status->preemptions = totals.preemptions;
    status->largest_batch = totals.largest_batch;
    size_t n;
    lks_seq *const *seqs = lks_sched_seqs(engine->sched, &n);
    for (size_t i = 0; i < n; i++)
        status->running += seqs[i]->n_pages > 0;
    status->waiting = (uint32_t)n - status->running;
}

void lks_engine_get_status(const lks_engine *engine, lks_engine_status *status) {
    const lks_supervisor *supervisor = &engine->supervisor;
    *status = (lks_engine_status){
        .ready = engine->sched && !engine->is_stopping && supervisor->phase == LKS_WORKER_SERVING,
        .n_workers = 1,
        .chunk = supervisor->model.chunk,
        .parallel = supervisor->parallel,
        .page_rows = LKS_PAGE_ROWS,
        .prompt_tokens = engine->prompt_tokens,
        .generated_tokens = engine->generated_tokens,
    };
    lks_supervisor_get_status(supervisor, &status->workers[0]);
    if (engine->sched)
        add_schedule(engine, status);
}
