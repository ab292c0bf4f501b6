#include "client/lib/cancel.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

bool lks_cancel_open(lks_cancel *cancel, lks_error *err) {
    cancel->fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return cancel->fd >= 0 || lks_fail(err, LKS_EIO, "cannot create an eventfd: %s", strerror(errno));
}

void lks_cancel_raise(lks_cancel cancel) {
    int saved = errno;
    eventfd_write(cancel.fd, 1);
    errno = saved;
}

void lks_cancel_lower(lks_cancel cancel) {
    eventfd_t count = 0;
    eventfd_read(cancel.fd, &count);
}

bool lks_cancel_check(lks_cancel cancel, lks_error *err) {
    struct pollfd watch = {.fd = cancel.fd, .events = POLLIN};
    return poll(&watch, 1, 0) <= 0 || lks_cancelled(err);
}

bool lks_cancel_wait(lks_cancel cancel, int fd, lks_error *err) {
    struct pollfd watches[] = {{.fd = cancel.fd, .events = POLLIN}, {.fd = fd, .events = POLLIN}};
    while (poll(watches, LKS_COUNT(watches), -1) < 0)
        if (errno != EINTR)
            return lks_fail(err, LKS_EIO, "poll: %s", strerror(errno));
    return !watches[0].revents || lks_cancelled(err);
}

void lks_cancel_close(lks_cancel cancel) {
    if (cancel.fd >= 0)
        close(cancel.fd);
}
