#include "daemon/orphans.h"

#include <stdbool.h>
#include <sys/wait.h>
#include <unistd.h>

#define RETRY_MS 10

typedef struct {
    pid_t pid;
    bool is_spawned;
} child;

static void recognize(uv_handle_t *handle, void *context) {
    child *ended = context;
    if (handle->type == UV_PROCESS && uv_is_active(handle))
        ended->is_spawned |= ((uv_process_t *)handle)->pid == ended->pid;
}

/* libuv never learns of a worker's death if its status is taken, so each child is looked at first. A dead
 * worker hides the children behind it until libuv has reaped it. */
static void reap(uv_timer_t *retry) {
    for (;;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0)
            return;
        child ended = {.pid = info.si_pid};
        uv_walk(retry->loop, recognize, &ended);
        if (ended.is_spawned) {
            uv_timer_start(retry, reap, RETRY_MS, 0);
            return;
        }
        waitpid(ended.pid, NULL, WNOHANG);
    }
}

static void on_child_ended(uv_signal_t *handle, int number) {
    (void)number;
    reap(handle->data);
}

void lks_orphan_reaper_open(lks_orphan_reaper *reaper, uv_loop_t *loop) {
    uv_signal_init(loop, &reaper->child_ended);
    uv_timer_init(loop, &reaper->retry);
    reaper->child_ended.data = &reaper->retry;
    uv_unref((uv_handle_t *)&reaper->child_ended);
    uv_unref((uv_handle_t *)&reaper->retry);
    if (getpid() != 1)
        return;
    uv_signal_start(&reaper->child_ended, on_child_ended, SIGCHLD);
    reap(&reaper->retry); /* those that ended while the model was downloaded */
}

void lks_orphan_reaper_close(lks_orphan_reaper *reaper) {
    uv_close((uv_handle_t *)&reaper->child_ended, NULL);
    uv_close((uv_handle_t *)&reaper->retry, NULL);
}
