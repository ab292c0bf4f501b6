/* proto/error.h: the one error type. The code is for programs, the text for people. */
#ifndef LKS_PROTO_ERROR_H
#define LKS_PROTO_ERROR_H

#include <stdbool.h>

#define LKS_COUNT(array) (sizeof(array) / sizeof((array)[0]))

typedef enum {
    LKS_OK,
    LKS_EINVAL,       /* a bad argument or request */
    LKS_ENOMEM,       /* host or device memory is short */
    LKS_EIO,          /* a file, socket or download failed */
    LKS_EFORMAT,      /* a file or message is damaged */
    LKS_EUNSUPPORTED, /* valid input that Lockstep cannot run */
    LKS_ECONTEXT,     /* the prompt does not fit the context */
    LKS_EDEVICE,      /* a device has failed */
    LKS_EUNAVAILABLE, /* the daemon is loading, stopping or gone */
    LKS_ECANCELLED,
    LKS_ENODEVICE, /* a device, its driver or its worker is missing, or cannot be opened */
    LKS_EINTERNAL,
} lks_code;

typedef struct {
    lks_code code;
    char text[512]; /* one line of valid UTF-8, without control characters */
} lks_error;

/* Fills in err, which may be NULL. Arguments may point into err->text, to add context to a cause.
 * A line that is too long loses its middle. */
void lks_error_set(lks_error *err, lks_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Sets the error and yields false. A macro, so that static analysis sees the result. */
#define lks_fail(...) (lks_error_set(__VA_ARGS__), false)

#endif
