/* daemon/orphans.h: the duty of a container's first process, which inherits every process that has lost its
 * parent, such as what a health check or a shell leaves behind. */
#ifndef LKS_DAEMON_ORPHANS_H
#define LKS_DAEMON_ORPHANS_H

#include <uv.h>

typedef struct {
    uv_signal_t child_ended;
    uv_timer_t retry;
} lks_orphan_reaper;

/* In PID 1, reaps the children that the loop did not start. It does not keep the loop running. */
void lks_orphan_reaper_open(lks_orphan_reaper *reaper, uv_loop_t *loop);
/* The loop must run once more before the reaper goes away. */
void lks_orphan_reaper_close(lks_orphan_reaper *reaper);

#endif
