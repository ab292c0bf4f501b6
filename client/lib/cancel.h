/* client/lib/cancel.h: a flag that a thread or a signal handler raises, and that a wait can watch. */
#ifndef LKS_CLIENT_LIB_CANCEL_H
#define LKS_CLIENT_LIB_CANCEL_H

#include "proto/error.h"

typedef struct {
    int fd; /* readable while raised */
} lks_cancel;

#define LKS_NO_CANCEL ((lks_cancel){-1})

bool lks_cancel_open(lks_cancel *cancel, lks_error *err);
void lks_cancel_raise(lks_cancel cancel); /* Safe in a signal handler. */
void lks_cancel_lower(lks_cancel cancel);
/* Fails with LKS_ECANCELLED if it is raised. */
bool lks_cancel_check(lks_cancel cancel, lks_error *err);
/* Waits until fd can be read or has ended; fails with LKS_ECANCELLED if the flag is raised first. */
bool lks_cancel_wait(lks_cancel cancel, int fd, lks_error *err);
void lks_cancel_close(lks_cancel cancel);

#define lks_cancelled(err) lks_fail(err, LKS_ECANCELLED, "cancelled")

#endif
