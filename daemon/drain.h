/* daemon/drain.h: the wait for running requests before a stop. Use it from the loop's thread. */
#ifndef LKS_DAEMON_DRAIN_H
#define LKS_DAEMON_DRAIN_H

#include "daemon/api/api.h"

/* Starts zeroed, and must outlive the loop. */
typedef struct {
    uv_timer_t clock;
    lks_api *api;
    uint64_t deadline;
} lks_drain;

/* Refuses new requests, and calls api->stop once the others are answered or --drain-timeout has passed.
 * A second call changes nothing. */
void lks_drain_begin(lks_drain *drain, lks_api *api);
/* Ends the wait, if there is one. Call it once, when the daemon stops. */
void lks_drain_close(lks_drain *drain);

#endif
