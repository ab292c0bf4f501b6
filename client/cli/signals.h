/* client/cli/signals.h: turns the signals that end a program into a cancellation, so that it can tidy up
 * first. */
#ifndef LKS_CLIENT_CLI_SIGNALS_H
#define LKS_CLIENT_CLI_SIGNALS_H

#include "client/lib/cancel.h"

/* *cancel stays valid for the life of the process. */
bool lks_signals_catch(lks_cancel *cancel, lks_error *err);
/* Forgets a Ctrl-C. False if another signal has come, and the program must end. */
bool lks_signals_forgive_interrupt(void);
/* Dies of the signal that was caught, if any, so that the shell sees why. */
void lks_signals_resend(void);

/* The kernel drops the signals that PID 1 has no handler for. This lets them end it, as in a download. */
void lks_signals_obey_as_init(void);
/* An exec removes those handlers, so until lockstepd has its own, the signals are kept pending. */
void lks_signals_hold_for_daemon(void);

#endif
