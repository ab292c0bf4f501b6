/* A worker: one process for one device. Only lockstepd starts it. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "proto/log.h"
#include "worker/background.h"
#include "worker/experts/store.h"
#include "worker/hasher.h"
#include "worker/mirror.h"
#include "worker/pulse.h"
#include "worker/runner.h"

#define PROGRAM "lockstep-worker"
#define EXIT_USAGE 2
/* Longer than a round trip to the daemon. Waking a sleeping thread would leave a GPU idle. */
#define SPIN_NANOSECONDS 300000
/* Larger steps come in runs, and would not fit the socket, so they are read while the one before runs. */
#define MOST_POLLED_BYTES (64u << 10)
#define HASH_WAIT_MILLISECONDS 200 /* lets a small model use its disk cache from the first request */

typedef struct {
    lks_link *jobs, *copies;
    lks_session session;
    lks_hasher *hasher;
    lks_pinner *pinner;
    lks_mirror *mirror;
    lks_runner *runner;
    bool was_told_to_quit;
} worker;

/* False after QUIT too. A CPU worker never spins: it shares its cores with the daemon. */
static bool next_message(worker *self, lks_error *err) {
    lks_message_kind kind = LKS_MESSAGE_KINDS;
    int64_t end = lks_nanoseconds() + SPIN_NANOSECONDS;
    while (self->pinner && !lks_link_poll(self->jobs) && lks_nanoseconds() < end) {
    }
    lks_link_state state = lks_link_receive(self->jobs, true, &kind, err);
    lks_link_set_polled(self->jobs, self->pinner && lks_link_last_size(self->jobs) <= MOST_POLLED_BYTES);
    self->was_told_to_quit = state == LKS_LINK_MESSAGE && kind == LKS_MESSAGE_QUIT;
    return state == LKS_LINK_MESSAGE && !self->was_told_to_quit;
}

static bool send_device(worker *self, lks_error *err) {
    lks_device_message device;
    lks_session_describe_device(&self->session, &device);
    bool ok = lks_link_send(self->jobs, LKS_MESSAGE_DEVICE, &device, err);
    lks_message_release(LKS_MESSAGE_DEVICE, &device);
    return ok;
}

static bool describe(worker *self, lks_error *err) {
    lks_open_message request;
    if (!next_message(self, err) || !lks_link_read(self->jobs, LKS_MESSAGE_OPEN, &request, err))
        return false;
    lks_log_setup(PROGRAM, (lks_log_level)request.log_level);
    lks_model_message model = {0};
    bool ok = lks_session_open_device(&self->session, &request, err) && send_device(self, err) &&
              lks_session_open_model(&self->session, &request, &model, err) &&
              lks_link_send(self->jobs, LKS_MESSAGE_MODEL, &model, err);
    lks_message_release(LKS_MESSAGE_MODEL, &model);
    return ok;
}

static bool send_ready(worker *self, lks_error *err) {
    lks_ready_message ready = {.loaded = self->session.loaded};
    lks_session_describe_device(&self->session, &ready.device);
    const lks_expert_store *experts = lks_model_expert_store(self->session.model);
    if (experts)
        ready.experts = lks_expert_store_setup(experts);
    ready.has_hash = self->hasher && lks_hasher_wait(self->hasher, HASH_WAIT_MILLISECONDS, &ready.hash);
    bool ok = lks_link_send(self->jobs, LKS_MESSAGE_READY, &ready, err);
    lks_message_release(LKS_MESSAGE_READY, &ready);
    return ok;
}

static bool load(worker *self, lks_error *err) {
    lks_session *session = &self->session;
    lks_load_message request;
    if (!next_message(self, err) || !lks_link_read(self->jobs, LKS_MESSAGE_LOAD, &request, err))
        return false;
    if (request.hash_folder[0] &&
        !lks_hasher_open(&self->hasher, lks_model_files(session->model), lks_session_drafter_files(session),
                         request.hash_folder, self->copies, err))
        return false;
    if (!lks_session_load(session, &request, err))
        return false;
    bool mirrors = session->info.own_memory && lks_session_works(session);
    bool pins = mirrors || (session->info.needs_pins && lks_session_works(session));
    return (!pins || lks_pinner_open(&self->pinner, session, self->copies, err)) &&
           (!mirrors || lks_mirror_open(&self->mirror, session, self->pinner, self->copies, err)) &&
           lks_runner_open(&self->runner, session, self->pinner, self->jobs, err) && send_ready(self, err);
}

static bool serve(worker *self) {
    lks_error err = {0};
    if (describe(self, &err) && load(self, &err))
        while (next_message(self, &err) && lks_runner_step(self->runner, &err)) {
        }
    if (self->was_told_to_quit)
        return true;
    /* The daemon reports the error. Leaving before it says so could lose the message. */
    if (lks_link_send(self->jobs, LKS_MESSAGE_FAILURE, &err, NULL))
        while (next_message(self, NULL)) {
        }
    return false;
}

/* Without its daemon a worker has nothing to save, and its main thread may be deep in a step. */
static void leave_at_once(void) {
    _exit(EXIT_FAILURE);
}

/* The worker removes the folder itself, before it lets the daemon's death kill it, so that none is left
 * whenever either is killed. */
static bool connect_to_daemon(worker *self, const char *folder, long daemon_pid) {
    lks_error err;
    for (char byte; read(STDIN_FILENO, &byte, 1) > 0;) {
    }
    bool connected = lks_link_dial(&self->copies, folder, LKS_COPIES_SOCKET, &err) &&
                     lks_link_dial(&self->jobs, folder, LKS_JOBS_SOCKET, &err);
    lks_link_remove_folder(folder);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != daemon_pid)
        return false;
    if (connected)
        lks_link_on_lost(self->jobs, leave_at_once);
    else
        lks_log(LKS_LOG_ERROR, "%s", err.text);
    return connected;
}

/* False if a background thread is stuck. It may then touch anything that is left, until the process ends. */
static bool close_worker(worker *self) {
    lks_runner_close(self->runner);
    lks_mirror_close(self->mirror);
    if (!lks_pinner_close(self->pinner) || !lks_hasher_close(self->hasher))
        return false;
    lks_link_close(self->jobs);
    lks_link_close(self->copies);
    lks_session_close(&self->session);
    return true;
}

int main(int argc, char **argv) {
    signal(SIGINT, SIG_IGN); /* the daemon decides when work ends */
    signal(SIGPIPE, SIG_IGN);
    lks_log_setup(PROGRAM, LKS_LOG_INFO);
    long daemon_pid = argc == 3 ? strtol(argv[2], NULL, 10) : 0;
    if (daemon_pid <= 0) {
        lks_log(LKS_LOG_ERROR, "lockstepd starts this program; try `lockstep --help`");
        return EXIT_USAGE;
    }
    lks_error err;
    if (!lks_pulse_start(&err)) {
        lks_log(LKS_LOG_ERROR, "%s", err.text);
        return EXIT_FAILURE;
    }
    worker self = {0};
    int status = connect_to_daemon(&self, argv[1], daemon_pid) && serve(&self) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (!close_worker(&self))
        _exit(status);
    return status;
}
