/* lockstepd: listens, loads the model, and serves it until it is told to stop. */
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "daemon/api/api.h"
#include "daemon/drain.h"
#include "daemon/orphans.h"
#include "proto/log.h"
#include "proto/paths.h"
#include "proto/private.h"

static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP};

typedef struct {
    uv_loop_t loop;
    lks_options options;
    lks_api api;
    uv_signal_t signals[LKS_COUNT(stop_signals)];
    lks_drain drain;
    lks_orphan_reaper reaper;
    uv_poll_t owner; /* standard input of a private daemon */
    bool watches_owner;
    uv_work_t preparation;
    lks_served_model model;
    lks_error model_error;
    bool has_text, has_weights; /* the tokenizer and templates are prepared while the worker loads */
    bool has_reported;          /* to the owner */
    int exit_status;
} supervisor;

/* ---- Stopping ---- */

static void stop(void *context) {
    supervisor *self = context;
    if (self->api.is_stopping)
        return;
    self->api.is_stopping = true;
    lks_drain_close(&self->drain);
    lks_http_stop(self->api.server);
    lks_engine_stop(self->api.engine);
    if (self->watches_owner)
        uv_close((uv_handle_t *)&self->owner, NULL);
}

static void fail(void *context, const lks_error *error) {
    supervisor *self = context;
    if (self->api.is_stopping)
        return;
    if (self->options.is_private && !self->has_reported)
        lks_private_report(error);
    else
        lks_log(LKS_LOG_ERROR, "%s", error->text);
    self->exit_status = EXIT_FAILURE;
    stop(self);
}

static void on_signal(uv_signal_t *handle, int number) {
    supervisor *self = handle->data;
    if (number == SIGTERM && self->options.drain_timeout > 0 && self->api.model)
        lks_drain_begin(&self->drain, &self->api);
    else
        stop(self);
}

/* The handlers outlast the stop, so that a second signal cannot cut it short. */
static void catch_signals(supervisor *self) {
    sigset_t caught;
    sigemptyset(&caught);
    for (size_t i = 0; i < LKS_COUNT(stop_signals); i++) {
        struct sigaction before;
        sigaction(stop_signals[i], NULL, &before);
        uv_signal_init(&self->loop, &self->signals[i]);
        self->signals[i].data = self;
        if (stop_signals[i] != SIGHUP || before.sa_handler != SIG_IGN) /* as under nohup */
            uv_signal_start(&self->signals[i], on_signal, stop_signals[i]);
        uv_unref((uv_handle_t *)&self->signals[i]);
        sigaddset(&caught, stop_signals[i]);
    }
    sigprocmask(SIG_UNBLOCK, &caught, NULL); /* as PID 1, `lockstep serve` has held them back */
    lks_orphan_reaper_open(&self->reaper, &self->loop);
}

static void release_signals(supervisor *self) {
    for (size_t i = 0; i < LKS_COUNT(stop_signals); i++) {
        uv_close((uv_handle_t *)&self->signals[i], NULL);
        signal(stop_signals[i], SIG_IGN);
    }
    lks_orphan_reaper_close(&self->reaper);
    uv_run(&self->loop, UV_RUN_DEFAULT);
}

static void on_owner_input(uv_poll_t *handle, int status, int events) {
    (void)events;
    char dropped[64];
    if (status != 0 || read(STDIN_FILENO, dropped, sizeof dropped) == 0)
        stop(handle->data);
}

static bool watch_owner(supervisor *self, lks_error *err) {
    if (uv_poll_init(&self->loop, &self->owner, STDIN_FILENO) != 0)
        return lks_fail(err, LKS_EINVAL, "--private needs a pipe or a socket as standard input");
    self->watches_owner = true;
    self->owner.data = self;
    uv_poll_start(&self->owner, UV_READABLE, on_owner_input);
    return true;
}

/* ---- Loading ---- */

/* "cpu (AMD EPYC) with layers 0-11, cuda:0 (H100) with layers 12-35" */
static void name_workers(const supervisor *self, lks_buffer *out) {
    lks_engine_status status;
    lks_engine_get_status(self->api.engine, &status);
    for (uint32_t i = 0; i < status.n_workers; i++) {
        const lks_worker_status *worker = &status.workers[i];
        unsigned roles = worker->roles & (LKS_ROLE_PREFILL | LKS_ROLE_VERIFY);
        lks_buffer_printf(out, "%s%s (%s)", i > 0 ? ", " : "", worker->device, worker->device_name);
        if (roles != (LKS_ROLE_PREFILL | LKS_ROLE_VERIFY))
            lks_buffer_printf(out, " to %s",
                              roles == LKS_ROLE_PREFILL ? "prefill"
                              : roles                   ? "verify"
                                                        : "draft");
        if (worker->n_layers > 0 && worker->n_layers < self->model.facts->n_layers)
            lks_buffer_printf(out, " with layers %u-%u", worker->first_layer,
                              worker->first_layer + worker->n_layers - 1);
    }
}

/* "drafting with ngram", "drafting with Qwen3-8B-DFlash-b16 (dflash)" */
static void name_drafter(const lks_engine_model *facts, char *text, size_t size) {
    if (facts->drafter_name)
        snprintf(text, size, "drafting with %s (%s)", facts->drafter_name, facts->drafter);
    else if (strcmp(facts->drafter, "off") != 0)
        snprintf(text, size, "drafting with %s", facts->drafter);
    else
        snprintf(text, size, "not drafting");
}

static void announce(supervisor *self) {
    const lks_http_address *address = lks_http_get_address(self->api.server);
    if (self->options.is_private)
        lks_private_report(NULL);
    self->has_reported = true;
    bool is_v6 = strchr(address->host, ':') != NULL;
    char url[100] = "", drafter[320];
    name_drafter(self->model.facts, drafter, sizeof drafter);
    if (address->host[0])
        snprintf(url, sizeof url, " and http://%s%s%s:%u", is_v6 ? "[" : "", address->host, is_v6 ? "]" : "",
                 address->port);
    lks_buffer workers = {0};
    name_workers(self, &workers);
    lks_log(LKS_LOG_INFO, "serving %s (%s, context %u) on %s, %s, at %s%s", self->model.name,
            self->model.facts->weight_type, self->model.facts->context, workers.data ? workers.data : "",
            drafter, address->socket, url);
    lks_buffer_free(&workers);
    if (address->host[0] && !address->loopback && !self->options.api_key)
        lks_log(LKS_LOG_WARN, "anyone who can reach %s port %u can use%s the daemon; see --api-key",
                address->host, address->port, self->options.drain_timeout > 0 ? "" : " or stop");
}

static void prepare_model(uv_work_t *work) {
    supervisor *self = work->data;
    const lks_options *options = &self->options;
    lks_error *err = &self->model_error;
    if (!lks_served_model_open(&self->model, options->name ? options->name : options->model,
                               self->model.facts, err))
        lks_error_set(err, err->code, "%s: %s", options->model, err->text);
}

static void serve_if_loaded(supervisor *self) {
    const lks_served_model *model = &self->model;
    if (self->api.is_stopping || !self->has_text || !self->has_weights)
        return;
    if (model->tokenizer && model->facts->vocabulary->chat_template.size > 0 && !model->chat.compiled)
        lks_log(LKS_LOG_WARN, "%s: %s", self->options.model, model->chat.error.text);
    self->api.model = model;
    announce(self);
}

static void after_preparing(uv_work_t *work, int status) {
    (void)status; /* it is never cancelled */
    supervisor *self = work->data;
    if (self->model_error.code != LKS_OK)
        fail(self, &self->model_error);
    self->has_text = true;
    serve_if_loaded(self);
}

static void on_model_described(void *context) {
    supervisor *self = context;
    self->model.facts = lks_engine_get_model(self->api.engine);
    self->preparation.data = self;
    uv_queue_work(&self->loop, &self->preparation, prepare_model, after_preparing);
}

static void on_engine_ready(void *context) {
    supervisor *self = context;
    self->has_weights = true;
    serve_if_loaded(self);
}

/* ---- Starting ---- */

static bool start_listening(supervisor *self, lks_error *err) {
    const lks_options *options = &self->options;
    lks_http_server *server =
        lks_http_open(&self->loop, LKS_HTTP_DEFAULT_LIMITS, lks_api_handlers(&self->api));
    self->api.server = server;
    if (!server)
        return lks_fail(err, LKS_ENOMEM, "out of memory for the HTTP server");
    char default_socket[LKS_PATH_BYTES];
    if (!options->socket && !lks_default_socket(default_socket, sizeof default_socket, err))
        return false;
    return lks_http_listen_unix(server, options->socket ? options->socket : default_socket, err) &&
           (options->port < 0 || lks_http_listen_tcp(server, options->host ? options->host : "127.0.0.1",
                                                     (unsigned)options->port, err));
}

static bool start(supervisor *self, lks_error *err) {
    lks_engine_events events = {
        .context = self, .described = on_model_described, .ready = on_engine_ready, .failed = fail};
    return (!self->options.is_private || watch_owner(self, err)) && start_listening(self, err) &&
           lks_engine_open(&self->api.engine, &self->loop, &self->options, events, err);
}

static void prepare_process(void) {
    /* A socket that landed on a closed standard stream would receive the log. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            break;
    signal(SIGPIPE, SIG_IGN);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        rlim_t wanted = 2 * (rlim_t)LKS_HTTP_DEFAULT_LIMITS.connections;
        if (files.rlim_cur < wanted)
            files.rlim_cur = wanted < files.rlim_max ? wanted : files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    json_object_seed(0); /* before there are threads */
}

static void remove_private_folder(const char *socket) {
    char path[LKS_PATH_BYTES];
    snprintf(path, sizeof path, "%s", socket);
    rmdir(dirname(path));
}

static int serve(supervisor *self) {
    prepare_process();
    int status = uv_loop_init(&self->loop);
    if (status != 0) {
        lks_log(LKS_LOG_ERROR, "cannot create the event loop: %s", uv_strerror(status));
        return EXIT_FAILURE;
    }
    self->api = (lks_api){
        .loop = &self->loop, .options = &self->options, .started = time(NULL), .context = self, .stop = stop};
    catch_signals(self);
    lks_error error;
    if (!start(self, &error))
        fail(self, &error);
    uv_run(&self->loop, UV_RUN_DEFAULT);

    release_signals(self);
    lks_served_model_close(&self->model);
    lks_engine_free(self->api.engine);
    lks_http_free(self->api.server);
    uv_loop_close(&self->loop);
    if (self->options.is_private && self->options.socket)
        remove_private_folder(self->options.socket);
    return self->exit_status;
}

int main(int argc, char **argv) {
    supervisor self = {0};
    lks_error error;
    bool parsed = lks_options_parse(&self.options, LKS_COMMAND_DAEMON, argc, argv, &error);
    lks_log_setup("lockstepd", self.options.log_level);
    if (!parsed) {
        lks_log(LKS_LOG_ERROR, "%s", error.text);
        return LKS_EXIT_USAGE;
    }
    int status = EXIT_SUCCESS;
    if (self.options.help)
        lks_options_print_help(LKS_COMMAND_DAEMON, stdout);
    else if (self.options.version)
        puts("lockstepd " LKS_VERSION);
    else
        status = serve(&self);
    lks_options_free(&self.options);
    return status;
}
