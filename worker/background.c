#include "worker/background.h"

#include <string.h>

#define STOP_MILLISECONDS 50

struct timespec lks_time_after(clockid_t clock, uint32_t milliseconds) {
    struct timespec now;
    clock_gettime(clock, &now);
    int64_t nanoseconds = now.tv_nsec + milliseconds * 1000000LL;
    return (struct timespec){now.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
}

bool lks_background_start(lks_background *background, void *(*work)(void *), void *context, const char *what,
                          lks_error *err) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&background->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&background->lock, NULL);
    int status = pthread_create(&background->thread, NULL, work, context);
    background->is_started = status == 0;
    return status == 0 ||
           lks_fail(err, LKS_ENOMEM, "cannot start a thread to %s: %s", what, strerror(status));
}

bool lks_background_stop(lks_background *background) {
    if (!background->is_started)
        return true;
    pthread_mutex_lock(&background->lock);
    atomic_store(&background->stop, true);
    pthread_cond_broadcast(&background->changed);
    pthread_mutex_unlock(&background->lock);
    struct timespec deadline = lks_time_after(CLOCK_REALTIME, STOP_MILLISECONDS);
    if (pthread_timedjoin_np(background->thread, NULL, &deadline) != 0)
        return false;
    pthread_cond_destroy(&background->changed);
    pthread_mutex_destroy(&background->lock);
    background->is_started = false;
    return true;
}

int64_t lks_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}
