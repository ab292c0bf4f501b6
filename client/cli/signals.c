#include "client/cli/signals.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#define SIGNAL_STATUS 128 /* plus the number: how a shell reports a death by signal */

static const int stop_signals[] = {SIGINT, SIGTERM, SIGHUP};
static lks_cancel raised = {-1};
static volatile sig_atomic_t interrupted, ending_signal;

/* A reader that has stalled would block the tidying up for ever, so a signal cuts its pipe off. */
static int piped_output = -1, nowhere = -1;

static void prepare_to_cut_output(void) {
    struct stat output;
    if (piped_output >= 0 || fstat(STDOUT_FILENO, &output) != 0 ||
        !(S_ISFIFO(output.st_mode) || S_ISSOCK(output.st_mode)))
        return;
    piped_output = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    nowhere = piped_output < 0 ? -1 : open("/dev/null", O_WRONLY | O_CLOEXEC);
}

static void note_signal(int number) {
    int saved_errno = errno;
    if (nowhere >= 0)
        dup2(nowhere, STDOUT_FILENO);
    errno = saved_errno;
    if (number == SIGINT)
        interrupted = 1;
    else
        ending_signal = number;
    lks_cancel_raise(raised);
}

static void handle(int number, void (*handler)(int)) {
    struct sigaction before, action = {.sa_handler = handler};
    if (sigaction(number, NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
        sigaction(number, &action, NULL);
}

static void end_as_if_killed(int number) {
    _exit(SIGNAL_STATUS + number);
}

void lks_signals_obey_as_init(void) {
    for (size_t i = 0; getpid() == 1 && i < LKS_COUNT(stop_signals); i++)
        handle(stop_signals[i], end_as_if_killed);
}

void lks_signals_hold_for_daemon(void) {
    sigset_t held;
    sigemptyset(&held);
    for (size_t i = 0; getpid() == 1 && i < LKS_COUNT(stop_signals); i++)
        sigaddset(&held, stop_signals[i]);
    sigprocmask(SIG_BLOCK, &held, NULL);
}

bool lks_signals_catch(lks_cancel *cancel, lks_error *err) {
    if (raised.fd < 0 && !lks_cancel_open(&raised, err))
        return false;
    prepare_to_cut_output();
    for (size_t i = 0; i < LKS_COUNT(stop_signals); i++)
        handle(stop_signals[i], note_signal);
    handle(SIGPIPE, note_signal);
    signal(SIGXFSZ, SIG_IGN); /* The write fails instead, and its file is removed. */
    *cancel = raised;
    return true;
}

bool lks_signals_forgive_interrupt(void) {
    lks_cancel_lower(raised);
    interrupted = 0;
    /* Last, or a second Ctrl-C could be forgotten with the output still cut off. */
    if (nowhere >= 0 && ending_signal == 0)
        dup2(piped_output, STDOUT_FILENO);
    return ending_signal == 0;
}

void lks_signals_resend(void) {
    int number = ending_signal ? ending_signal : interrupted ? SIGINT : 0;
    if (number) {
        signal(number, SIG_DFL);
        raise(number);
        end_as_if_killed(number); /* PID 1 survives that. */
    }
}
