#include "daemon/workers/watchdog.h"

#define TICKS_PER_SECOND (1000 / LKS_TICK_MS)
#define SILENCE_SECONDS 5
#define START_SILENCE_SECONDS 120
#define BASE_SECONDS 30
#define MOST_SECONDS 1e7
#define MAX_DOUBLINGS 16
/* Far below any real device, even under a sanitizer: the pulse catches a frozen process much sooner. */
#define CPU_PRODUCTS_PER_SECOND 2e7
#define GPU_PRODUCTS_PER_SECOND 2e11
#define COPY_BYTES_PER_SECOND 2e7
#define DISK_BYTES_PER_SECOND 2e8
#define PRODUCTS_PER_KV_BYTE 8 /* up to 16 query heads read each f16 value */
#define WEIGHTS_PER_BYTE 4     /* more than any format packs */

void lks_watchdog_new_process(lks_watchdog *watchdog) {
    *watchdog = (lks_watchdog){.job_timeout = watchdog->job_timeout, .doublings = watchdog->doublings};
}

static uint64_t default_seconds(const lks_job_size *size, const lks_model_message *model, bool is_gpu) {
    double page_bytes = (double)model->page_bytes;
    /* A drafter's own row may go through the target's head, so it counts as a row of both. */
    double parameters = (double)model->parameters + (double)model->drafter.weight_bytes * WEIGHTS_PER_BYTE;
    double products = (double)(size->rows + size->draft_rows) * parameters +
                      (double)size->keys * page_bytes / LKS_PAGE_ROWS * PRODUCTS_PER_KV_BYTE;
    double seconds = BASE_SECONDS + products / (is_gpu ? GPU_PRODUCTS_PER_SECOND : CPU_PRODUCTS_PER_SECOND) +
                     (double)size->pages * page_bytes / COPY_BYTES_PER_SECOND;
    if (size->streams_experts) /* it may read every one ahead of need */
        seconds += (double)model->weight_bytes / DISK_BYTES_PER_SECOND;
    return (uint64_t)(seconds < MOST_SECONDS ? seconds : MOST_SECONDS);
}

void lks_watchdog_expect(lks_watchdog *watchdog, lks_channel channel, const lks_job_size *size,
                         const lks_model_message *model, bool is_gpu) {
    uint64_t seconds = !size                   ? 0
                       : watchdog->job_timeout ? watchdog->job_timeout
                                               : default_seconds(size, model, is_gpu);
    watchdog->allowed_ticks[channel] = seconds * TICKS_PER_SECOND << watchdog->doublings;
    watchdog->waited_ticks[channel] = 0;
}

static uint32_t silence_seconds(const lks_watchdog *watchdog, bool has_started) {
    if (!has_started)
        return START_SILENCE_SECONDS;
    /* The first pulse has to wait for the program and its libraries to be read. */
    bool is_strict = watchdog->has_pulsed && watchdog->job_timeout && watchdog->job_timeout < SILENCE_SECONDS;
    return is_strict ? watchdog->job_timeout : SILENCE_SECONDS;
}

bool lks_watchdog_tick(lks_watchdog *watchdog, bool had_pulse, bool has_started, lks_error *err) {
    watchdog->has_pulsed |= had_pulse;
    watchdog->silent_ticks = had_pulse ? 0 : watchdog->silent_ticks + 1;
    uint32_t patience = silence_seconds(watchdog, has_started);
    if (watchdog->silent_ticks >= (uint64_t)patience * TICKS_PER_SECOND)
        return lks_fail(err, LKS_EDEVICE, "gave no sign of life for %u s, and was killed", patience);
    for (int channel = 0; channel < LKS_CHANNELS; channel++) {
        uint64_t allowed = watchdog->allowed_ticks[channel];
        if (allowed == 0 || (channel == LKS_CHANNEL_JOBS && watchdog->is_held))
            watchdog->waited_ticks[channel] = 0;
        else if (++watchdog->waited_ticks[channel] > allowed) {
            watchdog->doublings += watchdog->doublings < MAX_DOUBLINGS;
            return lks_fail(err, LKS_EDEVICE,
                            "did not finish a %s in %llu s (see --job-timeout), and was killed",
                            channel == LKS_CHANNEL_JOBS ? "step" : "copy",
                            (unsigned long long)(allowed / TICKS_PER_SECOND));
        }
    }
    return true;
}
