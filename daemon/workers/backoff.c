#include "daemon/workers/backoff.h"

#define STEADY_MS 10000 /* a worker that served this long is replaced at once */
#define FIRST_MS 50
#define MOST_MS 6400
#define KILLED_START_MS 20
#define MAX_FAILED_STARTS 3
#define MAX_KILLED_STARTS 20
#define FIRST_RETRY_MS 500
#define MOST_RETRY_MS 30000

static uint64_t doubled(uint64_t wait, uint32_t times, uint64_t most) {
    for (; times > 0 && wait < most; times--)
        wait *= 2;
    return wait < most ? wait : most;
}

uint64_t lks_backoff_after_serving(lks_backoff *backoff, uint64_t served_ms) {
    if (served_ms >= STEADY_MS)
        backoff->quick_deaths = 0;
    return doubled(FIRST_MS, backoff->quick_deaths++, MOST_MS) - FIRST_MS;
}

uint64_t lks_backoff_after_loading(lks_backoff *backoff, bool was_killed) {
    uint64_t in_a_row = was_killed ? ++backoff->killed_starts : ++backoff->failed_starts;
    if (lks_backoff_is_broken(backoff))
        return doubled(FIRST_RETRY_MS, backoff->retries++, MOST_RETRY_MS);
    return in_a_row * (was_killed ? KILLED_START_MS : FIRST_MS);
}

void lks_backoff_note_serving(lks_backoff *backoff) {
    *backoff = (lks_backoff){.quick_deaths = backoff->quick_deaths};
}

void lks_backoff_note_progress(lks_backoff *backoff) {
    backoff->quick_deaths = 0;
}

bool lks_backoff_is_broken(const lks_backoff *backoff) {
    return backoff->failed_starts >= MAX_FAILED_STARTS || backoff->killed_starts >= MAX_KILLED_STARTS;
}
