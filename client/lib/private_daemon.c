#include "client/lib/private_daemon.h"

#include <errno.h>
#include <ftw.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "client/lib/json.h"
#include "proto/private.h"

#define STOP_MILLISECONDS 30000

struct lks_private_daemon {
    pid_t pid;
    bool flushes; /* to --kv-dir, which may take long; the daemon gives up if that makes no progress */
    int lifeline; /* the daemon's standard input and output */
    char folder[LKS_SOCKET_PATH_BYTES];
};

static int prepare_files(posix_spawn_file_actions_t *actions, int lifeline) {
    int failure = posix_spawn_file_actions_adddup2(actions, lifeline, STDIN_FILENO);
    if (!failure)
        failure = posix_spawn_file_actions_adddup2(actions, lifeline, STDOUT_FILENO);
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 34
    if (!failure)
        failure = posix_spawn_file_actions_addclosefrom_np(actions, STDERR_FILENO + 1);
#endif
    return failure;
}

/* In a session of its own the daemon does not get the terminal's Ctrl-C, which may mean only "stop
 * answering". */
static void prepare_signals(posix_spawnattr_t *attributes) {
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_setsigmask(attributes, &none);
    posix_spawnattr_setsigdefault(attributes, &all);
    posix_spawnattr_setflags(attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
}

static bool spawn(lks_private_daemon *daemon, char *const *argv, lks_error *err) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return lks_fail(err, LKS_EIO, "cannot start %s: %s", argv[0], strerror(errno));
    daemon->lifeline = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_init(&actions);
    posix_spawnattr_init(&attributes);
    prepare_signals(&attributes);
    pid_t pid = 0;
    int failure = prepare_files(&actions, ends[1]);
    if (!failure)
        failure = posix_spawnp(&pid, argv[0], &actions, &attributes, argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (failure)
        return lks_fail(err, LKS_EIO, "cannot start %s: %s", argv[0], strerror(failure));
    daemon->pid = pid;
    return true;
}

/* Returns the wait status, or -1 if the program that uses the library has reaped the child itself. */
static int reap(lks_private_daemon *daemon) {
    int status = -1;
    for (uint64_t waited = 0; daemon->pid > 0; waited++) {
        if (waitpid(daemon->pid, &status, WNOHANG) != 0)
            daemon->pid = 0;
        else if (waited == STOP_MILLISECONDS && !daemon->flushes)
            kill(daemon->pid, SIGKILL);
        else
            nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL);
    }
    return status;
}

static bool explain_silence(lks_private_daemon *daemon, lks_error *err) {
    int status = reap(daemon);
    if (status != -1 && WIFSIGNALED(status))
        return lks_fail(err, LKS_EUNAVAILABLE, "lockstepd died while loading: %s",
                        strsignal(WTERMSIG(status)));
    return lks_fail(err, LKS_EUNAVAILABLE, "lockstepd stopped before the model had loaded");
}

static bool await_report(lks_private_daemon *daemon, lks_cancel cancel, lks_error *err) {
    char line[LKS_PRIVATE_REPORT_BYTES] = "";
    for (size_t size = 0; !strchr(line, '\n') && size < sizeof line - 1;) {
        if (!lks_cancel_wait(cancel, daemon->lifeline, err))
            return false;
        ssize_t count = read(daemon->lifeline, line + size, sizeof line - 1 - size);
        if (count > 0)
            size += (size_t)count;
        else if (count == 0 || errno != EINTR)
            return explain_silence(daemon, err);
    }
    return lks_private_parse(line, err);
}

/* The daemon would refuse flags that contradict each other before it could report why. */
static bool check_usage(char *const *argv, lks_error *err) {
    int argc = 0;
    while (argv[argc])
        argc++;
    lks_options parsed;
    if (!lks_options_parse(&parsed, LKS_COMMAND_DAEMON, argc, argv, err))
        return false;
    lks_options_free(&parsed);
    return true;
}

static bool launch(lks_private_daemon *daemon, const char *program, const lks_options *options,
                   lks_endpoint *endpoint, lks_error *err) {
    char folder[sizeof daemon->folder], path[sizeof folder + 16];
    if (!lks_private_folder(folder, sizeof folder, err))
        return false;
    memcpy(daemon->folder, folder, sizeof folder);
    snprintf(path, sizeof path, "%s/socket", folder);

    lks_options flags = *options;
    flags.command = LKS_COMMAND_DAEMON;
    if (!lks_endpoint_parse(endpoint, path, options->api_key, err) ||
        !lks_options_set(&flags, "socket", path, err) || !lks_options_set(&flags, "private", NULL, err))
        return false;
    char **argv = lks_options_daemon_argv(&flags, program);
    bool ok = argv ? check_usage(argv, err) && spawn(daemon, argv, err) : lks_out_of_memory(err);
    free((void *)argv);
    return ok;
}

bool lks_private_daemon_start(lks_private_daemon **out, const char *program, const lks_options *options,
                              lks_cancel cancel, lks_endpoint *endpoint, lks_error *err) {
    *out = NULL;
    lks_private_daemon *daemon = calloc(1, sizeof *daemon);
    if (!daemon)
        return lks_out_of_memory(err);
    daemon->lifeline = -1;
    daemon->flushes = options->kv_dir != NULL;
    if (!launch(daemon, program, options, endpoint, err) || !await_report(daemon, cancel, err)) {
        lks_private_daemon_stop(daemon);
        return false;
    }
    *out = daemon;
    return true;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    remove(path);
    return 0;
}

void lks_remove_folder(const char *path) {
    nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

void lks_private_daemon_stop(lks_private_daemon *daemon) {
    if (!daemon)
        return;
    /* Closing alone would not do if the owner has forked: its child holds the lifeline too. */
    if (daemon->lifeline >= 0)
        shutdown(daemon->lifeline, SHUT_WR);
    reap(daemon);
    if (daemon->lifeline >= 0)
        close(daemon->lifeline);
    if (*daemon->folder) /* A daemon that was killed could not remove it. */
        lks_remove_folder(daemon->folder);
    free(daemon);
}
