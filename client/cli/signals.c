#include "client/cli/signals.h"

#include <signal.h>

static lks_cancel raised = {-1};
static volatile sig_atomic_t interrupted, ending_signal;

static void note_signal(int number) {
    if (number == SIGINT)
        interrupted = 1;
    else
        ending_signal = number;
    lks_cancel_raise(raised);
}

bool lks_signals_catch(lks_cancel *cancel, lks_error *err) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    if (raised.fd < 0 && !lks_cancel_open(&raised, err))
        return false;
    for (size_t i = 0; i < LKS_COUNT(numbers); i++) {
        struct sigaction before, action = {.sa_handler = note_signal};
        if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN) /* as under nohup */
            sigaction(numbers[i], &action, NULL);
    }
    signal(SIGXFSZ, SIG_IGN); /* The write fails instead, and its file is removed. */
    *cancel = raised;
    return true;
}

bool lks_signals_forgive_interrupt(void) {
    lks_cancel_lower(raised);
    interrupted = 0;
    return ending_signal == 0;
}

void lks_signals_resend(void) {
    int number = ending_signal ? ending_signal : interrupted ? SIGINT : 0;
    if (number) {
        signal(number, SIG_DFL);
        raise(number);
    }
}
