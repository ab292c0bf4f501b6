/* client/lib/http.h: HTTP exchanges with a daemon. All use of libcurl's transfers is behind this. */
#ifndef LKS_CLIENT_LIB_HTTP_H
#define LKS_CLIENT_LIB_HTTP_H

#include <stddef.h>

#include "client/lib/cancel.h"
#include "client/lib/endpoint.h"

/* What every call needs: whom to ask, and what stops the wait. */
typedef struct {
    const lks_endpoint *endpoint;
    lks_cancel cancel;
} lks_channel;

typedef struct {
    const char *route;
    const char *body;         /* NULL makes it a GET */
    unsigned timeout_seconds; /* 0 is none */
    void *context;
    /* Optional. Gets each header and trailer. */
    void (*on_header)(void *context, const char *name, const char *value);
    /* Gets the body of a successful reply, in pieces. False, with err set, ends every exchange. */
    bool (*on_body)(void *context, const char *bytes, size_t size, lks_error *err);
} lks_exchange;

/* Runs the exchanges at once, a connection each, until all end or one fails. The daemon's error replies
 * become err. Failing closes the connections, which cancels their requests. */
bool lks_http_run(lks_channel channel, const lks_exchange *exchanges, size_t count, lks_error *err);

#endif
