/* One worker's life: each process's handshake, the checks on a replacement, and what follows a death. */
#include <string.h>

#include "daemon/layout/arithmetic.h"
#include "daemon/workers/internal.h"

#define REOPEN_GRACE_MS 3000

static void start_process(uv_timer_t *timer);

static void enter(lks_worker *self, lks_phase phase) {
    self->phase = phase;
    self->view.state = phase == LKS_PHASE_DOWN      ? LKS_WORKER_DOWN
                       : phase == LKS_PHASE_SERVING ? LKS_WORKER_SERVING
                                                    : LKS_WORKER_LOADING;
}

/* ---- The handshake ---- */

static bool refuse(const char *what, lks_error *err) {
    return lks_fail(err, LKS_EFORMAT, "the replacement found %s than the first worker had", what);
}

static bool take_device(lks_worker *self, lks_link *link, lks_error *err) {
    lks_device_message *first = &self->view.facts, found = {0};
    bool is_replacement = self->group->has_started;
    bool ok = lks_link_read(link, LKS_MESSAGE_DEVICE, is_replacement ? &found : first, err);
    if (ok && is_replacement &&
        (!lks_same_arithmetic(&found, first) || found.own_memory != first->own_memory))
        ok = refuse("another arithmetic", err);
    lks_message_release(LKS_MESSAGE_DEVICE, &found);
    if (ok)
        enter(self, LKS_PHASE_OPENING_MODEL);
    return ok;
}

static bool is_same_model(const lks_model_message *a, const lks_model_message *b) {
    return a->parameters == b->parameters && a->weight_bytes == b->weight_bytes &&
           a->n_layers == b->n_layers && a->page_bytes == b->page_bytes &&
           a->checkpoint_bytes == b->checkpoint_bytes && a->handoff_row_bytes == b->handoff_row_bytes &&
           a->vocab == b->vocab && a->context == b->context && a->chunk == b->chunk &&
           strcmp(a->name, b->name) == 0;
}

static bool is_same_drafter(const lks_drafter_facts *a, const lks_drafter_facts *b) {
    return a->kind == b->kind && a->most_drafts == b->most_drafts && a->context == b->context &&
           a->page_bytes == b->page_bytes && a->weight_bytes == b->weight_bytes &&
           strcmp(a->name, b->name) == 0;
}

/* Another stamp is no reason to refuse: a file that was touched or restored has one. READY tells. */
static bool take_model(lks_worker *self, lks_link *link, lks_error *err) {
    if (!self->group->has_started) {
        if (!lks_link_read(link, LKS_MESSAGE_MODEL, &self->model, err))
            return false;
        enter(self, LKS_PHASE_DESCRIBED);
        return true;
    }
    lks_model_message found = {0};
    bool ok = lks_link_read(link, LKS_MESSAGE_MODEL, &found, err) &&
              (is_same_drafter(&found.drafter, &self->model.drafter) || refuse("another drafter", err)) &&
              (is_same_model(&found, &self->model) || refuse("another model", err));
    if (ok)
        lks_worker_load(self, found.stamp);
    lks_message_release(LKS_MESSAGE_MODEL, &found);
    return ok;
}

/* Other files may differ in layers that this worker does not read, so their hash would name other weights. */
static bool should_hash(lks_worker *self, lks_digest stamp) {
    lks_supervisor *group = self->group;
    if (!group->hash_folder || self->index != group->first_holder)
        return false;
    if (lks_same_digest(stamp, self->model.stamp))
        return true;
    lks_log(LKS_LOG_WARN, "%s changed before it was hashed, so --kv-dir is not used until the next start",
            group->demand.options->model);
    group->hash_folder = NULL;
    return false;
}

void lks_worker_load(lks_worker *worker, lks_digest stamp) {
    const lks_supervisor *group = worker->group;
    const lks_layout_worker *place = &group->layout.workers[worker->index];
    lks_load_message request = {
        .first_layer = place->first_layer,
        .n_layers = place->n_layers,
        .has_drafter = place->has_drafter,
        .arena_slots = group->layout.arena_slots,
        .device_slots = place->device_slots,
        .arena_bytes = group->layout.arena_bytes,
        .context = group->layout.context,
        .pins_all = group->demand.options->kv_size > 0,
        .n_seats = lks_seats_of(&group->layout, worker->index, group->layout.n_lanes),
        .arena_checkpoints = group->layout.arena_checkpoints,
        .device_checkpoints = place->device_checkpoints,
        .checkpoints_offset = group->layout.checkpoints_offset,
        .expert_cache = place->expert_cache,
        .expert_ram = place->expert_ram,
    };
    worker->is_hashing = should_hash(worker, stamp);
    if (worker->is_hashing)
        snprintf(request.hash_folder, sizeof request.hash_folder, "%s", group->hash_folder);
    enter(worker, LKS_PHASE_LOADING);
    lks_process_send(worker->process, LKS_CHANNEL_JOBS, LKS_MESSAGE_LOAD, &request);
}

static void take_hash(lks_worker *self, lks_digest hash) {
    self->has_hash = self->is_hashing;
    self->hash = hash;
}

static void begin_serving(lks_worker *self) {
    const lks_supervisor *group = self->group;
    if (self->view.breakage.code != LKS_OK)
        lks_log(LKS_LOG_WARN, "%s serves again", self->name.text);
    self->view.breakage = (lks_error){0};
    self->serving_since = uv_now(self->respawn.loop);
    lks_backoff_note_serving(&self->backoff);
    enter(self, LKS_PHASE_SERVING);
    if (group->has_started)
        group->events.changed(group->events.context, self->index);
}

static bool take_ready(lks_worker *self, lks_link *link, lks_error *err) {
    const char *unlike = self->group->layout.workers[self->index].has_drafter
                             ? "other weights or settings in the model's or the drafter's files"
                             : "other weights or settings in the model's files";
    lks_ready_message ready = {0};
    bool ok =
        lks_link_read(link, LKS_MESSAGE_READY, &ready, err) &&
        (!self->group->has_started || lks_same_digest(ready.loaded, self->loaded) || refuse(unlike, err));
    if (!ok) {
        lks_message_release(LKS_MESSAGE_READY, &ready);
        return false;
    }
    lks_message_release(LKS_MESSAGE_DEVICE, &self->view.facts);
    self->view.facts = ready.device;
    self->view.experts = ready.experts;
    self->loaded = ready.loaded;
    if (ready.has_hash)
        take_hash(self, ready.hash);
    begin_serving(self);
    return true;
}

static bool take_notice(lks_worker *self, lks_link *link, lks_message_kind kind, lks_error *err) {
    lks_pinned_message pinned = {0};
    lks_digest hash = {0};
    if (!lks_link_read(link, kind, kind == LKS_MESSAGE_PINNED ? (void *)&pinned : &hash, err))
        return false;
    if (kind == LKS_MESSAGE_PINNED)
        self->view.pinned_slots = pinned.arena_slots;
    else
        take_hash(self, hash);
    return true;
}

static bool take_own_message(lks_worker *self, lks_link *link, lks_message_kind kind, lks_error *err) {
    if (kind == LKS_MESSAGE_PINNED || kind == LKS_MESSAGE_HASHED)
        return take_notice(self, link, kind, err);
    switch (self->phase) {
    case LKS_PHASE_OPENING_DEVICE:
        return take_device(self, link, err);
    case LKS_PHASE_OPENING_MODEL:
        return take_model(self, link, err);
    case LKS_PHASE_LOADING:
        return take_ready(self, link, err);
    default:
        return lks_fail(err, LKS_EFORMAT, "a message of kind %d came that nobody asked for", kind);
    }
}

static bool on_message(void *context, lks_channel channel, lks_link *link, lks_message_kind kind,
                       lks_error *err) {
    lks_worker *self = context;
    lks_supervisor *group = self->group;
    if (group->is_over)
        return true;
    self->watchdog.waited_ticks[channel] = 0;
    bool is_reply = kind == LKS_MESSAGE_RESULT || kind == LKS_MESSAGE_COPIED;
    if (is_reply && group->has_started && self->phase == LKS_PHASE_SERVING)
        return group->events.message(group->events.context, self->index, link, kind, err);
    if (!take_own_message(self, link, kind, err))
        return false;
    lks_group_advance(group);
    return true;
}

/* ---- Deaths ---- */

static void respawn_after(lks_worker *self, uint64_t wait_ms) {
    self->view.restarts++;
    uv_timer_start(&self->respawn, start_process, wait_ms, 0);
}

static void lose_replacement(lks_worker *self, const lks_error *cause, lks_ending ending) {
    const lks_supervisor *group = self->group;
    lks_error *breakage = &self->view.breakage;
    respawn_after(self, lks_backoff_after_loading(&self->backoff, ending == LKS_ENDING_KILLED));
    if (!lks_backoff_is_broken(&self->backoff)) {
        lks_log(LKS_LOG_WARN, "%s; starting another worker", cause->text);
        return;
    }
    bool was_broken = breakage->code != LKS_OK;
    lks_log(was_broken && strcmp(breakage->text, cause->text) == 0 ? LKS_LOG_DEBUG : LKS_LOG_ERROR,
            "%s; replacements keep failing, and are now tried further apart", cause->text);
    *breakage = *cause;
    if (!was_broken)
        group->events.changed(group->events.context, self->index);
}

static void on_ended(void *context, const lks_error *reason, lks_ending ending) {
    lks_worker *self = context;
    lks_supervisor *group = self->group;
    lks_phase reached = self->phase;
    self->process = NULL;
    self->view.pid = 0;
    self->view.pinned_slots = 0;
    self->is_hashing = self->has_hash = false;
    enter(self, LKS_PHASE_DOWN);
    if (group->is_over)
        return;
    if (self->is_reopening) {
        self->is_reopening = false;
        lks_worker_begin(self);
        return;
    }
    lks_error cause = *reason;
    if (ending == LKS_ENDING_REFUSED && group->flags.count > 1)
        lks_error_set(&cause, reason->code, "%s: %s", self->name.text, reason->text);
    if (!group->has_started) {
        lks_group_lose_first(group, self, reached, &cause, ending);
    } else if (reached == LKS_PHASE_SERVING) {
        uint64_t served_ms = uv_now(self->respawn.loop) - self->serving_since;
        lks_log(LKS_LOG_WARN, "%s; starting another worker", cause.text);
        respawn_after(self, lks_backoff_after_serving(&self->backoff, served_ms));
        group->events.lost(group->events.context, self->index, &cause);
    } else {
        lose_replacement(self, &cause, ending);
    }
}

void lks_worker_tick(lks_worker *worker) {
    lks_error verdict;
    if (!worker->process || lks_process_is_dying(worker->process) ||
        lks_watchdog_tick(&worker->watchdog, lks_process_take_pulse(worker->process),
                          worker->group->has_started, &verdict))
        return;
    lks_error_set(&verdict, verdict.code, "%s %s", worker->name.text, verdict.text);
    lks_process_kill(worker->process, &verdict);
}

/* ---- Births ---- */

/* A drafter's arithmetic decides no bit, so it need not have `tensor` to serve those that do. */
static const char *math_of(const lks_worker *self) {
    const char *asked = self->group->demand.options->math;
    if (self->group->portable >> self->index & 1 || (asked && strcmp(asked, "portable") == 0))
        return "portable";
    return asked && lks_holds_layers(&self->group->flags.items[self->index]) ? asked : "";
}

static void send_open(lks_worker *self) {
    const lks_supervisor *group = self->group;
    const lks_options *options = group->demand.options;
    const lks_worker_option *flag = &group->flags.items[self->index];
    const char *drafter = lks_drafter_path(options);
    lks_open_message request = {
        .device_index = flag->index,
        .threads = options->threads,
        .log_level = options->log_level,
        .n_sharing = 1,
        .chunk = options->chunk,
        .context = options->ctx,
        .parallel = lks_most_parallel(options),
        .want_vocabulary = !group->has_started && self->index == group->first_holder,
        .skips_kv_rounding = !options->kv_rounding,
    };
    for (uint32_t i = 0; i < group->flags.count; i++)
        request.n_sharing += i != self->index && (drafter || lks_holds_layers(&group->flags.items[i])) &&
                             strcmp(group->workers[i].view.device, self->view.device) == 0;
    snprintf(request.math, sizeof request.math, "%s", math_of(self));
    snprintf(request.model, sizeof request.model, "%s", options->model);
    snprintf(request.draft, sizeof request.draft, "%s", drafter ? drafter : "");
    snprintf(request.quant, sizeof request.quant, "%s", options->quant ? options->quant : "");
    lks_process_send(self->process, LKS_CHANNEL_JOBS, LKS_MESSAGE_OPEN, &request);
}

static void start_process(uv_timer_t *timer) {
    lks_worker *self = timer->data;
    const lks_supervisor *group = self->group;
    lks_process_events events = {self, on_message, on_ended};
    lks_error err;
    char program[LKS_PATH_BYTES];
    if (group->is_over)
        return;
    enter(self, LKS_PHASE_OPENING_DEVICE);
    lks_watchdog_new_process(&self->watchdog);
    if (!lks_worker_program(group->flags.items[self->index].backend, program, &err) ||
        !lks_process_start(&self->process, timer->loop, program, self->name.text, group->arena_fd, events,
                           &err)) {
        on_ended(self, &err, LKS_ENDING_REFUSED);
        return;
    }
    self->view.pid = lks_process_pid(self->process);
    send_open(self);
}

void lks_worker_begin(lks_worker *worker) {
    const lks_worker_list *flags = &worker->group->flags;
    lks_worker_view *view = &worker->view;
    worker->name = lks_name_worker(flags, worker->index);
    snprintf(view->device, sizeof view->device, "%.*s", (int)sizeof view->device - 1,
             lks_device_as_text(&flags->items[worker->index]).text);
    enter(worker, LKS_PHASE_OPENING_DEVICE);
    uv_timer_start(&worker->respawn, start_process, 0, 0);
}

void lks_worker_reopen(lks_worker *worker) {
    worker->is_reopening = true;
    enter(worker, LKS_PHASE_OPENING_DEVICE);
    lks_process_quit(worker->process, REOPEN_GRACE_MS);
}

void lks_worker_init(lks_worker *worker, lks_supervisor *group, uint32_t index, uv_loop_t *loop) {
    worker->group = group;
    worker->index = index;
    worker->watchdog.job_timeout = group->demand.options->job_timeout;
    uv_timer_init(loop, &worker->respawn);
    worker->respawn.data = worker;
}
