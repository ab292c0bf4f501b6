/* worker/pulse.h: shows the daemon that this process is running, however long its other threads take. */
#ifndef LKS_WORKER_PULSE_H
#define LKS_WORKER_PULSE_H

#include "proto/error.h"

/* Beats on LKS_PULSE_FD for the life of the process. Call it before opening anything, with SIGPIPE ignored.
 */
bool lks_pulse_start(lks_error *err);

#endif
