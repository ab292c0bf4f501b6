#include "daemon/engine/supervisor.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "daemon/kv/budget.h"
#include "proto/arena.h"

#define MAX_FAILED_STARTS 5
#define FIRST_BACKOFF_MS 50
#define MAX_BACKOFF_DOUBLINGS 7
#define STEADY_MS 10000 /* a worker that served this long is replaced at once */
#define IDLE_GRACE_MS 3000
#define BUSY_GRACE_MS 200

static const lks_worker_option cpu_worker = {"cpu", 0}, first_gpu_worker = {"cuda", 0};

static void start_process(uv_timer_t *timer);

static bool find_program(const lks_worker_option *choice, char *path, lks_error *err) {
    char name[32];
    snprintf(name, sizeof name, "lockstep-worker-%s", choice->backend);
    return lks_sibling_program(path, LKS_PATH_BYTES, name, err);
}

static void choose(lks_supervisor *self, lks_worker_option choice) {
    bool is_cpu = strcmp(choice.backend, cpu_worker.backend) == 0;
    self->choice = choice;
    snprintf(self->device, sizeof self->device, is_cpu ? "%s" : "%s:%u", choice.backend, choice.index);
}

/* ---- The handshake ---- */

static bool different_from_before(const lks_supervisor *self, const char *what, lks_error *err) {
    return lks_fail(err, LKS_EFORMAT, "the new %s worker found another %s than the first one had",
                    self->device, what);
}

static bool take_device(lks_supervisor *self, lks_link *link, lks_error *err) {
    if (!self->has_served)
        return lks_link_read(link, LKS_MESSAGE_DEVICE, &self->facts, err);
    lks_device_message found = {0};
    bool ok = lks_link_read(link, LKS_MESSAGE_DEVICE, &found, err);
    if (ok &&
        (found.kernel_version != self->facts.kernel_version || strcmp(found.math, self->facts.math) != 0 ||
         strcmp(found.architecture, self->facts.architecture) != 0))
        ok = different_from_before(self, "arithmetic", err);
    lks_message_release(LKS_MESSAGE_DEVICE, &found);
    return ok;
}

static bool check_same_model(const lks_supervisor *self, lks_link *link, lks_error *err) {
    const lks_model_message *first = &self->model;
    lks_model_message found = {0};
    bool ok = lks_link_read(link, LKS_MESSAGE_MODEL, &found, err);
    if (ok && (found.parameters != first->parameters || found.weight_bytes != first->weight_bytes ||
               found.page_bytes != first->page_bytes || found.vocab != first->vocab ||
               found.context != first->context || found.chunk != first->chunk ||
               strcmp(found.name, first->name) != 0))
        ok = different_from_before(self, "model", err);
    lks_message_release(LKS_MESSAGE_MODEL, &found);
    return ok;
}

static bool size_memory(lks_supervisor *self, lks_error *err) {
    const lks_options *options = self->options;
    const lks_model_message *model = &self->model;
    if (model->page_bytes == 0 || model->vocab == 0 || model->context == 0 || model->chunk == 0)
        return lks_fail(err, LKS_EFORMAT, "%s: the worker describes an empty model", options->model);
    if (options->kv_device_size && !self->facts.own_memory)
        lks_log(LKS_LOG_WARN, "--kv-device-size has no effect on %s, whose cache is set by --kv-size",
                self->device);
    lks_kv_demand demand = {
        .model = options->model,
        .device = self->device,
        .host = lks_host_memory_read(""),
        .own_memory = self->facts.own_memory,
        .device_free = self->facts.free_bytes,
        .model_bytes = model->device_bytes,
        .page_bytes = model->page_bytes,
        .model_context = model->context,
        .parallel = self->parallel,
        .context = options->ctx,
        .kv_size = options->kv_size,
        .kv_device_size = options->kv_device_size,
    };
    return lks_kv_budget(&demand, &self->sizes, err) &&
           lks_arena_grow(self->arena_fd, self->sizes.arena_slots * model->page_bytes, err);
}

static bool take_model(lks_supervisor *self, lks_link *link, lks_error *err) {
    if (self->has_served
            ? !check_same_model(self, link, err)
            : !lks_link_read(link, LKS_MESSAGE_MODEL, &self->model, err) || !size_memory(self, err))
        return false;
    lks_process_send(self->process, LKS_CHANNEL_JOBS, LKS_MESSAGE_LOAD, &self->sizes);
    if (!self->has_served)
        self->events.described(self->events.context);
    return true;
}

static bool on_message(void *context, lks_link *link, lks_message_kind kind, lks_error *err) {
    lks_supervisor *self = context;
    if (self->phase == LKS_WORKER_SERVING)
        return self->events.message(self->events.context, link, kind, err);
    if (!(self->phase == LKS_WORKER_OPENING_DEVICE ? take_device(self, link, err)
          : self->phase == LKS_WORKER_OPENING_MODEL
              ? take_model(self, link, err)
              : lks_link_read(link, LKS_MESSAGE_READY, &self->facts, err)))
        return false;
    if (++self->phase == LKS_WORKER_SERVING) {
        self->has_served = true;
        self->n_failed_starts = 0;
        self->serving_since = uv_now(self->respawn.loop);
        self->events.serving(self->events.context);
    }
    return true;
}

/* ---- Deaths ---- */

static void respawn_later(lks_supervisor *self, const lks_error *cause) {
    uint32_t doublings =
        self->n_quick_deaths < MAX_BACKOFF_DOUBLINGS ? self->n_quick_deaths : MAX_BACKOFF_DOUBLINGS;
    self->n_quick_deaths++;
    self->restarts++;
    lks_log(LKS_LOG_WARN, "%s; starting another worker", cause->text);
    uv_timer_start(&self->respawn, start_process,
                   ((uint64_t)FIRST_BACKOFF_MS << doublings) - FIRST_BACKOFF_MS, 0);
}

/* The usual killer is the kernel, short of memory. */
static void fail_while_loading(lks_supervisor *self, const lks_error *death) {
    lks_error error;
    lks_error_set(&error, death->code, "%s: %s while loading %s of weights; %s of host memory is available",
                  self->options->model, death->text, lks_size_as_text(self->model.weight_bytes).text,
                  lks_size_as_text(lks_host_memory_read("").available).text);
    self->events.failed(self->events.context, &error);
}

static void on_ended(void *context, const lks_error *cause, bool is_unexplained) {
    lks_supervisor *self = context;
    lks_worker_phase reached = self->phase;
    self->process = NULL;
    self->phase = LKS_WORKER_DOWN;
    if (self->is_stopping)
        return;
    if (reached == LKS_WORKER_SERVING) {
        if (uv_now(self->respawn.loop) - self->serving_since >= STEADY_MS)
            self->n_quick_deaths = 0;
        respawn_later(self, cause);
        self->events.lost(self->events.context, cause);
    } else if (self->has_served && ++self->n_failed_starts < MAX_FAILED_STARTS) {
        respawn_later(self, cause);
    } else if (!self->has_served && self->may_fall_back && reached == LKS_WORKER_OPENING_DEVICE) {
        lks_log(LKS_LOG_WARN, "running on the CPU, because %s cannot be used: %s", self->device, cause->text);
        self->may_fall_back = false;
        choose(self, cpu_worker);
        uv_timer_start(&self->respawn, start_process, 0, 0);
    } else if (is_unexplained && reached == LKS_WORKER_LOADING) {
        fail_while_loading(self, cause);
    } else {
        self->events.failed(self->events.context, cause);
    }
}

static void start_process(uv_timer_t *timer) {
    lks_supervisor *self = timer->data;
    const lks_options *options = self->options;
    lks_process_events events = {self, on_message, on_ended};
    lks_error err;
    char program[LKS_PATH_BYTES];
    self->phase = LKS_WORKER_OPENING_DEVICE;
    if (!find_program(&self->choice, program, &err) ||
        !lks_process_start(&self->process, timer->loop, program, self->device, self->arena_fd, events,
                           &err)) {
        on_ended(self, &err, false);
        return;
    }
    lks_open_message request = {
        .device_index = self->choice.index,
        .threads = options->threads,
        .log_level = options->log_level,
        .chunk = options->chunk,
        .context = options->ctx,
        .parallel = self->parallel,
        .want_vocabulary = !self->has_served,
    };
    snprintf(request.math, sizeof request.math, "%s", options->math ? options->math : "");
    snprintf(request.model, sizeof request.model, "%s", options->model);
    snprintf(request.quant, sizeof request.quant, "%s", options->quant ? options->quant : "");
    lks_process_send(self->process, LKS_CHANNEL_JOBS, LKS_MESSAGE_OPEN, &request);
}

/* ---- The interface ---- */

static bool choose_device(lks_supervisor *self, lks_error *err) {
    const lks_worker_list *workers = &self->options->workers;
    char program[LKS_PATH_BYTES];
    if (workers->count > 1)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "--worker was given %u times, and only one worker is supported", workers->count);
    self->may_fall_back = workers->count == 0 && find_program(&first_gpu_worker, program, NULL);
    choose(self, workers->count ? workers->items[0] : self->may_fall_back ? first_gpu_worker : cpu_worker);
    lks_error cause;
    return find_program(&self->choice, program, &cause) ||
           lks_fail(err, LKS_EDEVICE, "this build has no worker for %s: %s", self->device, cause.text);
}

bool lks_supervisor_open(lks_supervisor *supervisor, uv_loop_t *loop, const lks_options *options,
                         lks_supervisor_events events, lks_error *err) {
    supervisor->options = options;
    supervisor->events = events;
    supervisor->parallel = options->parallel ? options->parallel : LKS_DEFAULT_PARALLEL;
    if (strlen(options->model) >= LKS_PATH_BYTES)
        return lks_fail(err, LKS_EINVAL, "the model's path has %zu bytes, and the limit is %d",
                        strlen(options->model), LKS_PATH_BYTES - 1);
    if (!choose_device(supervisor, err) || !lks_arena_create(&supervisor->arena_fd, err))
        return false;
    uv_timer_init(loop, &supervisor->respawn);
    supervisor->respawn.data = supervisor;
    uv_timer_start(&supervisor->respawn, start_process, 0, 0);
    return true;
}

void lks_supervisor_get_status(const lks_supervisor *supervisor, lks_worker_status *status) {
    const lks_device_message *facts = &supervisor->facts;
    *status = (lks_worker_status){
        .pid = supervisor->process ? lks_process_pid(supervisor->process) : 0,
        .state = supervisor->phase == LKS_WORKER_SERVING ? "ready"
                 : supervisor->phase == LKS_WORKER_DOWN  ? "down"
                                                         : "loading",
        .roles = LKS_ROLE_PREFILL | LKS_ROLE_DRAFT | LKS_ROLE_VERIFY,
        .n_layers = supervisor->model.n_layers,
        .restarts = supervisor->restarts,
        .threads = facts->threads,
        .has_graphs = facts->has_graphs,
        .has_plain = facts->has_plain,
        .own_memory = facts->own_memory,
    };
    snprintf(status->device, sizeof status->device, "%s", supervisor->device);
    snprintf(status->device_name, sizeof status->device_name, "%s", facts->name);
    snprintf(status->architecture, sizeof status->architecture, "%s", facts->architecture);
    snprintf(status->math, sizeof status->math, "%s", facts->math);
    for (uint32_t i = 0; i < LKS_N_ITEMS(facts->thresholds, uint32_t) && i < LKS_THRESHOLDS; i++)
        status->thresholds[status->n_thresholds++] = LKS_ITEMS(facts->thresholds, uint32_t)[i];
}

void lks_supervisor_stop(lks_supervisor *supervisor, bool is_busy) {
    supervisor->is_stopping = true;
    uv_close((uv_handle_t *)&supervisor->respawn, NULL);
    if (supervisor->process)
        lks_process_quit(supervisor->process,
                         is_busy || supervisor->phase != LKS_WORKER_SERVING ? BUSY_GRACE_MS : IDLE_GRACE_MS);
}

void lks_supervisor_free(lks_supervisor *supervisor) {
    lks_message_release(LKS_MESSAGE_DEVICE, &supervisor->facts);
    lks_message_release(LKS_MESSAGE_MODEL, &supervisor->model);
    close(supervisor->arena_fd);
}
