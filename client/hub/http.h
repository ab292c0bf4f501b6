/* client/hub/http.h: GET requests to the hub, with redirects, retries and errors in users' words. */
#ifndef LKS_CLIENT_HUB_HTTP_H
#define LKS_CLIENT_HUB_HTTP_H

#include "client/hub/disk.h"

#include <stdio.h>

typedef struct lks_hub_http lks_hub_http;

/* Where a body goes. A retry of a resumable body asks only for what is missing. */
typedef struct lks_hub_sink {
    bool resumable;
    uint64_t received; /* the sink keeps this up to date */
    /* Forgets what was received: the body starts again from its first byte. */
    bool (*restart)(struct lks_hub_sink *sink, lks_error *err);
    bool (*write)(struct lks_hub_sink *sink, const char *bytes, size_t size, lks_error *err);
    void (*interrupted)(struct lks_hub_sink *sink); /* may be NULL; called before a note on a retry */
} lks_hub_sink;

/* Notes on retries go to `notes`, which may be NULL. The caller owns *out, which is NULL on failure. */
bool lks_hub_http_open(lks_hub_http **out, FILE *notes, lks_error *err);
void lks_hub_http_close(lks_hub_http *http);

const char *lks_hub_http_endpoint(const lks_hub_http *http);
/* The token goes only to the endpoint's own scheme, host and port. An answer that may mean "no such model"
 * fails with LKS_EINVAL. */
bool lks_hub_http_get(lks_hub_http *http, const char *url, lks_hub_sink *sink, lks_error *err);
/* The page after the last answer, or the empty string. The next request overwrites it. */
const char *lks_hub_http_next_page(const lks_hub_http *http);

#endif
