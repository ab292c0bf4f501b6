#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/workers/internal.h"
#include "proto/arena.h"

#define IDLE_GRACE_MS 3000
#define BUSY_GRACE_MS 200

static void on_tick(uv_timer_t *timer) {
    lks_supervisor *self = timer->data;
    for (uint32_t i = 0; i < self->flags.count; i++)
        lks_worker_tick(&self->workers[i]);
}

static bool check_path(const char *path, const char *owner, lks_error *err) {
    return !path || strlen(path) < LKS_PATH_BYTES ||
           lks_fail(err, LKS_EINVAL, "%s path has %zu bytes, and the limit is %d", owner, strlen(path),
                    LKS_PATH_BYTES - 1);
}

bool lks_supervisor_open(lks_supervisor **out, uv_loop_t *loop, const lks_options *options,
                         const char *hash_folder, lks_supervisor_events events, lks_error *err) {
    *out = NULL;
    lks_supervisor *self = calloc(1, sizeof *self);
    if (!self)
        return lks_fail(err, LKS_ENOMEM, "no host memory to supervise workers");
    self->events = events;
    self->hash_folder = hash_folder;
    self->demand = (lks_demand){.options = options, .workers = &self->flags};
    for (uint32_t i = 0; i < LKS_MAX_WORKERS; i++) {
        self->demand.devices[i] = &self->workers[i].view.facts;
        self->demand.models[i] = &self->workers[i].model;
    }
    if (!check_path(options->model, "the model's", err) ||
        !check_path(options->draft, "the drafter's", err) ||
        !check_path(hash_folder, "the cache folder's", err) || !lks_group_choose_workers(self, err) ||
        !lks_arena_create(&self->arena_fd, err)) {
        free(self);
        return false;
    }
    for (uint32_t i = 0; i < self->flags.count; i++) {
        lks_worker_init(&self->workers[i], self, i, loop);
        lks_worker_begin(&self->workers[i]);
    }
    uv_timer_init(loop, &self->tick);
    self->tick.data = self;
    uv_timer_start(&self->tick, on_tick, LKS_TICK_MS, LKS_TICK_MS);
    *out = self;
    return true;
}

uint32_t lks_supervisor_count(const lks_supervisor *supervisor) {
    return supervisor->flags.count;
}

const lks_worker_view *lks_supervisor_worker(const lks_supervisor *supervisor, uint32_t worker) {
    return &supervisor->workers[worker].view;
}

const lks_model_message *lks_supervisor_model(const lks_supervisor *supervisor) {
    return &supervisor->workers[supervisor->first_holder].model;
}

const lks_layout *lks_supervisor_layout(const lks_supervisor *supervisor) {
    return &supervisor->layout;
}

int lks_supervisor_arena(const lks_supervisor *supervisor) {
    return supervisor->arena_fd;
}

static lks_worker *if_serving(lks_supervisor *self, uint32_t worker) {
    return !self->is_over && self->workers[worker].phase == LKS_PHASE_SERVING ? &self->workers[worker] : NULL;
}

void lks_supervisor_send(lks_supervisor *supervisor, uint32_t worker, lks_channel channel,
                         lks_message_kind kind, const void *message) {
    lks_worker *target = if_serving(supervisor, worker);
    if (target)
        lks_process_send(target->process, channel, kind, message);
}

void lks_supervisor_expect(lks_supervisor *supervisor, uint32_t worker, lks_channel channel,
                           const lks_job_size *size) {
    lks_worker *target = if_serving(supervisor, worker);
    if (target)
        lks_watchdog_expect(&target->watchdog, channel, size, &target->model,
                            lks_is_gpu(&supervisor->flags.items[worker]));
}

void lks_supervisor_note_progress(lks_supervisor *supervisor, uint32_t worker) {
    lks_backoff_note_progress(&supervisor->workers[worker].backoff);
    supervisor->workers[worker].watchdog.doublings = 0;
}

void lks_supervisor_hurry(lks_supervisor *supervisor, uint32_t worker, bool is_urgent) {
    lks_worker *target = if_serving(supervisor, worker);
    if (target && supervisor->busy_waits)
        lks_process_busy_wait(target->process, is_urgent && !target->watchdog.is_held);
}

void lks_supervisor_hold(lks_supervisor *supervisor, uint32_t worker, bool is_held) {
    lks_worker *target = if_serving(supervisor, worker);
    if (!target)
        return;
    target->watchdog.is_held = is_held;
    lks_process_hold(target->process, is_held);
}

void lks_supervisor_stop(lks_supervisor *supervisor, lks_worker_set busy) {
    if (uv_is_closing((uv_handle_t *)&supervisor->tick))
        return;
    supervisor->is_over = true;
    uv_close((uv_handle_t *)&supervisor->tick, NULL);
    for (uint32_t i = 0; i < supervisor->flags.count; i++) {
        lks_worker *worker = &supervisor->workers[i];
        bool is_idle = worker->phase == LKS_PHASE_SERVING && !(busy >> i & 1);
        uv_close((uv_handle_t *)&worker->respawn, NULL);
        if (worker->process)
            lks_process_quit(worker->process, is_idle ? IDLE_GRACE_MS : BUSY_GRACE_MS);
    }
}

void lks_supervisor_free(lks_supervisor *supervisor) {
    if (!supervisor)
        return;
    for (uint32_t i = 0; i < supervisor->flags.count; i++) {
        lks_message_release(LKS_MESSAGE_DEVICE, &supervisor->workers[i].view.facts);
        lks_message_release(LKS_MESSAGE_MODEL, &supervisor->workers[i].model);
    }
    close(supervisor->arena_fd);
    free(supervisor);
}
