#include "worker/pulse.h"

#include <fcntl.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "proto/messages.h"

static void *beat(void *unused) {
    for (;;) {
        ssize_t written = write(LKS_PULSE_FD, ".", 1);
        (void)written; /* A full or broken pipe means only that nobody is listening. */
        usleep(LKS_PULSE_MS * 1000);
    }
    return unused;
}

bool lks_pulse_start(lks_error *err) {
    /* If it is not open, its number will soon belong to something else. */
    if (fcntl(LKS_PULSE_FD, F_SETFL, O_NONBLOCK) != 0)
        return true;
    pthread_t thread;
    int status = pthread_create(&thread, NULL, beat, NULL);
    if (status != 0)
        return lks_fail(err, LKS_ENOMEM, "cannot start a thread: %s", strerror(status));
    pthread_detach(thread);
    return true;
}
