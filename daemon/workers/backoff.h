/* daemon/workers/backoff.h: how long a dead worker waits for its replacement, and when it counts as broken.
 * A zeroed state is ready. The functions for a death return the wait in milliseconds. */
#ifndef LKS_DAEMON_WORKERS_BACKOFF_H
#define LKS_DAEMON_WORKERS_BACKOFF_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint32_t quick_deaths; /* while serving, since the last progress */
    /* Since a process last served: */
    uint32_t failed_starts, killed_starts;
    uint32_t retries; /* as a broken worker */
} lks_backoff;

uint64_t lks_backoff_after_serving(lks_backoff *backoff, uint64_t served_ms);
/* A process that a signal ended says little about the next one, unlike one that failed or was refused. */
uint64_t lks_backoff_after_loading(lks_backoff *backoff, bool was_killed);
void lks_backoff_note_serving(lks_backoff *backoff);
void lks_backoff_note_progress(lks_backoff *backoff);
bool lks_backoff_is_broken(const lks_backoff *backoff);

#endif
