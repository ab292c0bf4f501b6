#include <poll.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/session.h"

#define PATIENCE_SECONDS 60
#define POLLS_PER_SECOND 50
#define EXIT_MILLISECONDS 10000

/* A supervisor may start another daemon on the same address at once, so the pid is compared too. */
static bool await_silence(lks_session *session, lks_error *err) {
    uint64_t pid = session->facts.pid;
    for (int i = 0; i < PATIENCE_SECONDS * POLLS_PER_SECOND; i++) {
        if (!lks_session_refresh(session, err))
            return err->code != LKS_ECANCELLED;
        if (session->facts.pid != pid)
            return true;
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / POLLS_PER_SECOND}, NULL);
    }
    return lks_fail(err, LKS_EUNAVAILABLE, "the daemon at %s is still stopping after %d seconds",
                    lks_endpoint_name(&session->endpoint), PATIENCE_SECONDS);
}

static bool stop(lks_session *session, lks_error *err) {
    /* The daemon stops listening before it has freed its devices. Where its process can be watched, wait for
     * that too, so that the next command finds the memory free. */
    int process = *session->endpoint.socket ? (int)syscall(SYS_pidfd_open, (pid_t)session->facts.pid, 0) : -1;
    json_t *body = json_object(), *reply = NULL;
    bool ok = (body || lks_out_of_memory(err)) &&
              lks_call(session->channel, "/lockstep/stop", body, &reply, err) && await_silence(session, err);
    json_decref(body);
    json_decref(reply);
    if (ok && process >= 0)
        poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, EXIT_MILLISECONDS);
    if (process >= 0)
        close(process);
    return ok;
}

bool lks_command_stop(const lks_options *options, lks_error *err) {
    lks_session session;
    bool ok = lks_session_open(&session, options, err) && stop(&session, err);
    lks_session_close(&session);
    return ok;
}
