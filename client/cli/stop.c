#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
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

/* A descriptor that is readable once the socket's listener has exited, or -1. The kernel names the process,
 * since the pid in the status means another one if the daemon is in a container. */
static int watch_listener(const lks_endpoint *endpoint) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, endpoint->socket, sizeof endpoint->socket);
    int probe = *endpoint->socket ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
    if (probe < 0)
        return -1;
    struct ucred peer = {0};
    if (connect(probe, (const struct sockaddr *)&address, sizeof address) == 0)
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    close(probe);
    return (int)syscall(SYS_pidfd_open, peer.pid, 0);
}

/* A flush has no time limit here: the daemon gives up on one that makes no progress. */
static bool await_exit(const lks_session *session, int process, bool flushes, lks_error *err) {
    if (flushes)
        return lks_cancel_wait(session->channel.cancel, process, err);
    poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, EXIT_MILLISECONDS);
    return true;
}

static bool stop(lks_session *session, lks_error *err) {
    /* The daemon stops listening before it has flushed its cache and freed its devices. Where its process can
     * be watched, wait for that too, so that the next command finds the pages on disk and the memory free. */
    int process = watch_listener(&session->endpoint);
    bool flushes = session->facts.has_disk;
    json_t *body = json_object(), *reply = NULL;
    bool ok = (body || lks_out_of_memory(err)) &&
              lks_call(session->channel, "/lockstep/stop", body, &reply, err) && await_silence(session, err);
    json_decref(body);
    json_decref(reply);
    if (ok && process >= 0)
        ok = await_exit(session, process, flushes, err);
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
