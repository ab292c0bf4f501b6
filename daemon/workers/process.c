#include "daemon/workers/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "proto/log.h"

/* A longer step would gain under 1%. */
#define BUSY_WAIT_MS 25

struct lks_process {
    uv_process_t child;
    uv_timer_t deadline;
    uv_idle_t busy_wait;
    uint64_t busy_until;
    uv_poll_t polls[LKS_CHANNELS];
    lks_link *links[LKS_CHANNELS];
    unsigned n_polls, n_handles;
    lks_process_events events;
    const char *name;
    int pulse_fd;
    char folder[LKS_SOCKET_PATH_BYTES];
    lks_error cause; /* why we killed it */
    lks_ending ending;
    bool is_quitting;
};

bool lks_process_is_dying(const lks_process *process) {
    return process->cause.code != LKS_OK;
}

static void kill_for(lks_process *process, const lks_error *cause, lks_ending ending) {
    if (!lks_process_is_dying(process)) {
        process->cause = *cause;
        process->ending = ending;
    }
    uv_process_kill(&process->child, SIGKILL);
}

void lks_process_kill(lks_process *process, const lks_error *cause) {
    kill_for(process, cause, LKS_ENDING_KILLED);
}

static bool handle_message(lks_process *process, lks_channel channel, lks_message_kind kind, lks_error *err) {
    lks_link *link = process->links[channel];
    if (kind != LKS_MESSAGE_FAILURE)
        return process->events.message(process->events.context, channel, link, kind, err);
    lks_error reported;
    if (!lks_link_read(link, kind, &reported, err))
        return false;
    return lks_fail(err, reported.code == LKS_OK ? LKS_EINTERNAL : reported.code, "%s", reported.text);
}

/* One message a turn, so that the next step is planned before the result after this one is read. */
static void on_readable(uv_poll_t *poll, int status, int events) {
    (void)status;
    (void)events;
    lks_process *process = poll->data;
    lks_channel channel = (lks_channel)(poll - process->polls);
    lks_message_kind kind;
    lks_error err = {0};
    lks_link_state state = lks_link_receive(process->links[channel], false, &kind, &err);
    if (state == LKS_LINK_EMPTY || process->is_quitting || lks_process_is_dying(process))
        return;
    if (state == LKS_LINK_BROKEN || !handle_message(process, channel, kind, &err))
        kill_for(process, &err, LKS_ENDING_REFUSED);
}

static void on_busy_turn(uv_idle_t *idle) {
    lks_process *process = idle->data;
    lks_link *link = process->links[LKS_CHANNEL_JOBS];
    if (uv_now(idle->loop) < process->busy_until) {
        lks_link_poll(link);
        return;
    }
    uv_idle_stop(idle);
    lks_link_set_polled(link, false);
}

void lks_process_busy_wait(lks_process *process, bool is_wanted) {
    process->busy_until = is_wanted ? uv_now(process->busy_wait.loop) + BUSY_WAIT_MS : 0;
    if (is_wanted && !uv_is_active((uv_handle_t *)&process->busy_wait)) {
        lks_link_set_polled(process->links[LKS_CHANNEL_JOBS], true);
        uv_idle_start(&process->busy_wait, on_busy_turn);
    }
}

static void on_closed(uv_handle_t *handle) {
    lks_process *process = handle->data;
    if (--process->n_handles == 0)
        free(process);
}

static void close_handle(lks_process *process, void *handle) {
    ((uv_handle_t *)handle)->data = process;
    process->n_handles++;
    uv_close(handle, on_closed);
}

static void release(lks_process *process) {
    close_handle(process, &process->deadline);
    close_handle(process, &process->busy_wait);
    if (process->child.data)
        close_handle(process, &process->child);
    for (unsigned i = 0; i < process->n_polls; i++)
        close_handle(process, &process->polls[i]);
    for (unsigned i = 0; i < LKS_CHANNELS; i++)
        lks_link_close(process->links[i]);
    if (process->pulse_fd >= 0)
        close(process->pulse_fd);
    if (process->folder[0])
        lks_link_remove_folder(process->folder);
}

static void on_child_exit(uv_process_t *child, int64_t status, int signal_number) {
    lks_process *process = child->data;
    if (!lks_process_is_dying(process)) {
        process->ending = signal_number ? LKS_ENDING_KILLED : LKS_ENDING_EXITED;
        if (signal_number)
            lks_error_set(&process->cause, LKS_EDEVICE, "%s was killed by signal %d (%s)", process->name,
                          signal_number, strsignal(signal_number));
        else
            lks_error_set(&process->cause, LKS_EDEVICE, "%s exited with status %d", process->name,
                          (int)status);
    }
    if (process->is_quitting && status != 0)
        lks_log(LKS_LOG_DEBUG, "%s", process->cause.text);
    release(process);
    process->events.ended(process->events.context, &process->cause, process->ending);
}

static bool open_links(lks_process *process, uv_loop_t *loop, lks_error *err) {
    static const char *const names[LKS_CHANNELS] = {LKS_JOBS_SOCKET, LKS_COPIES_SOCKET};
    if (!lks_make_private_folder(process->folder, err)) {
        process->folder[0] = '\0';
        return false;
    }
    for (unsigned i = 0; i < LKS_CHANNELS; i++) {
        if (!lks_link_listen(&process->links[i], process->folder, names[i], err))
            return false;
        int status = uv_poll_init(loop, &process->polls[i], lks_link_fd(process->links[i]));
        if (status != 0)
            return lks_fail(err, LKS_EIO, "cannot watch a worker's socket: %s", uv_strerror(status));
        process->polls[process->n_polls++].data = process;
        uv_poll_start(&process->polls[i], UV_READABLE, on_readable);
    }
    return true;
}

static bool spawn(lks_process *process, uv_loop_t *loop, const char *program, int arena_fd, int gate_fd,
                  lks_error *err) {
    int pulse[2];
    if (pipe2(pulse, O_CLOEXEC) != 0)
        return lks_fail(err, LKS_EIO, "cannot make a pipe for a worker: %s", strerror(errno));
    process->pulse_fd = pulse[0];
    fcntl(pulse[0], F_SETFL, O_NONBLOCK);
    char pid[24];
    snprintf(pid, sizeof pid, "%d", (int)getpid());
    char *arguments[] = {(char *)program, process->folder, pid, NULL};
    uv_stdio_container_t streams[] = {
        [STDIN_FILENO] = {.flags = UV_INHERIT_FD, .data.fd = gate_fd},
        [STDERR_FILENO] = {.flags = UV_INHERIT_FD, .data.fd = STDERR_FILENO},
        [LKS_ARENA_FD] = {.flags = UV_INHERIT_FD, .data.fd = arena_fd},
        [LKS_PULSE_FD] = {.flags = UV_INHERIT_FD, .data.fd = pulse[1]},
    };
    uv_process_options_t options = {
        .exit_cb = on_child_exit,
        .file = program,
        .args = arguments,
        .flags = UV_PROCESS_DETACHED, /* out of reach of the terminal's signals from its first instruction */
        .stdio_count = LKS_COUNT(streams),
        .stdio = streams,
    };
    int status = uv_spawn(loop, &process->child, &options);
    close(pulse[1]);
    process->child.data = process; /* the handle needs closing after a failure too */
    return status == 0 || lks_fail(err, LKS_EIO, "cannot start %s: %s", program, uv_strerror(status));
}

/* The folder is made only once the worker is there to remove it, so none is left if the daemon is killed. */
static bool launch(lks_process *process, uv_loop_t *loop, const char *program, int arena_fd, lks_error *err) {
    int gate[2];
    if (!lks_name_private_folder(process->folder, sizeof process->folder, err))
        return false;
    if (pipe2(gate, O_CLOEXEC) != 0)
        return lks_fail(err, LKS_EIO, "cannot make a pipe for a worker: %s", strerror(errno));
    bool has_started = spawn(process, loop, program, arena_fd, gate[0], err);
    lks_error cause;
    if (has_started && !open_links(process, loop, &cause))
        kill_for(process, &cause, LKS_ENDING_REFUSED);
    close(gate[0]);
    close(gate[1]);
    return has_started;
}

bool lks_process_start(lks_process **out, uv_loop_t *loop, const char *program, const char *name,
                       int arena_fd, lks_process_events events, lks_error *err) {
    lks_process *process = *out = calloc(1, sizeof *process);
    if (!process)
        return lks_fail(err, LKS_ENOMEM, "no host memory to start a worker");
    process->events = events;
    process->name = name;
    process->pulse_fd = -1;
    uv_timer_init(loop, &process->deadline);
    uv_idle_init(loop, &process->busy_wait);
    process->deadline.data = process->busy_wait.data = process;
    if (launch(process, loop, program, arena_fd, err))
        return true;
    release(process);
    *out = NULL;
    return false;
}

int lks_process_pid(const lks_process *process) {
    return process->child.pid;
}

void lks_process_send(lks_process *process, lks_channel channel, lks_message_kind kind, const void *message) {
    lks_error err;
    if (!lks_process_is_dying(process) && !lks_link_send(process->links[channel], kind, message, &err))
        kill_for(process, &err, LKS_ENDING_REFUSED);
}

void lks_process_hold(lks_process *process, bool is_held) {
    uv_poll_t *poll = &process->polls[LKS_CHANNEL_JOBS];
    if (process->n_polls <= LKS_CHANNEL_JOBS)
        return;
    if (is_held)
        uv_poll_stop(poll);
    else if (!uv_is_active((uv_handle_t *)poll))
        uv_poll_start(poll, UV_READABLE, on_readable);
}

bool lks_process_take_pulse(lks_process *process) {
    char beats[256];
    bool has_pulse = false;
    while (read(process->pulse_fd, beats, sizeof beats) > 0)
        has_pulse = true;
    return has_pulse;
}

static void on_deadline(uv_timer_t *timer) {
    lks_process *process = timer->data;
    uv_process_kill(&process->child, SIGKILL);
}

void lks_process_quit(lks_process *process, uint64_t grace_ms) {
    process->is_quitting = true;
    lks_process_hold(process, false);
    lks_process_send(process, LKS_CHANNEL_JOBS, LKS_MESSAGE_QUIT, NULL);
    uv_timer_start(&process->deadline, on_deadline, grace_ms, 0);
}
