/* worker/background.h: a thread whose work is optional, so that nothing waits long for it. */
#ifndef LKS_WORKER_BACKGROUND_H
#define LKS_WORKER_BACKGROUND_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#include "proto/error.h"

/* Starts zeroed. */
typedef struct {
    pthread_t thread;
    bool is_started;
    atomic_bool stop; /* the work looks at it often */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* signalled with `stop`, and as its owner likes; on CLOCK_MONOTONIC */
} lks_background;

/* `what` names the work in an error. */
bool lks_background_start(lks_background *background, void *(*work)(void *), void *context, const char *what,
                          lks_error *err);
/* False if the thread is stuck in a long call. Then nothing that it uses may be freed. */
bool lks_background_stop(lks_background *background);

struct timespec lks_time_after(clockid_t clock, uint32_t milliseconds);
int64_t lks_nanoseconds(void); /* on the monotonic clock */

#endif
