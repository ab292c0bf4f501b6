/* daemon/workers/watchdog.h: tells when a process has frozen or a job is overdue. It counts ticks and reads
 * no clock, so time in which the daemon itself was suspended or stalled is held against nobody. */
#ifndef LKS_DAEMON_WORKERS_WATCHDOG_H
#define LKS_DAEMON_WORKERS_WATCHDOG_H

#include "daemon/workers/supervisor.h"

#define LKS_TICK_MS LKS_PULSE_MS

typedef struct {
    uint32_t job_timeout; /* --job-timeout, or 0 */
    uint32_t doublings;   /* of deadlines: one for each expiry, until its owner sees progress and clears it */
    /* The rest is about the present process. */
    bool has_pulsed, is_held;
    uint64_t silent_ticks;
    uint64_t waited_ticks[LKS_CHANNELS],
        allowed_ticks[LKS_CHANNELS]; /* none are allowed to an idle channel */
} lks_watchdog;

void lks_watchdog_new_process(lks_watchdog *watchdog);
/* size is NULL for an idle channel. */
void lks_watchdog_expect(lks_watchdog *watchdog, lks_channel channel, const lks_job_size *size,
                         const lks_model_message *model, bool is_gpu);
/* False if the process is to be killed. The error goes on from the worker's name. Before the daemon has
 * started, a death would end it, so silence is borne much longer. */
bool lks_watchdog_tick(lks_watchdog *watchdog, bool had_pulse, bool has_started, lks_error *err);

#endif
