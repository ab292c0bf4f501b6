/* daemon/api/api.h: the daemon's routes, over its HTTP server and its engine. Use it from the loop's thread.
 */
#ifndef LKS_DAEMON_API_API_H
#define LKS_DAEMON_API_API_H

#include <time.h>

#include "daemon/api/metrics.h"
#include "daemon/api/served_model.h"
#include "daemon/http/server.h"

/* The owner fills this in as the daemon starts, and keeps it until the loop has ended. */
typedef struct {
    uv_loop_t *loop;
    const lks_options *options;
    lks_http_server *server;
    lks_engine *engine;
    const lks_served_model *model; /* NULL while loading */
    time_t started;
    bool is_draining, is_stopping;
    void *context;
    void (*stop)(void *context); /* a client has asked the daemon to stop */

    /* These start zeroed. */
    size_t n_admitted; /* requests that are being read, and sequences in the engine */
    lks_metrics metrics;
} lks_api;

lks_http_handlers lks_api_handlers(lks_api *api);

/* status.c */
void lks_api_write_status(const lks_api *api, lks_buffer *out);

/* tokens.c: for a model with a tokenizer */
void lks_api_write_tokenizer_info(const lks_served_model *model, lks_buffer *out);

#endif
