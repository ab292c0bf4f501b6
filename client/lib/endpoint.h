/* client/lib/endpoint.h: where a daemon listens. Constant once set, so threads may share one. */
#ifndef LKS_CLIENT_LIB_ENDPOINT_H
#define LKS_CLIENT_LIB_ENDPOINT_H

#include "proto/error.h"
#include "proto/paths.h"

typedef struct {
    char socket[LKS_SOCKET_PATH_BYTES]; /* empty for TCP */
    char url[512];                      /* without a final slash */
    char authorization[1100];           /* a whole header, or empty */
    bool is_local;                      /* never to be reached through a proxy */
} lks_endpoint;

/* address is a socket's path, a URL or HOST:PORT; NULL and "default" are the default socket. */
bool lks_endpoint_parse(lks_endpoint *endpoint, const char *address, const char *api_key, lks_error *err);
/* path is a path however it is spelled, or NULL for the default socket. */
bool lks_endpoint_of_socket(lks_endpoint *endpoint, const char *path, const char *api_key, lks_error *err);
const char *lks_endpoint_name(const lks_endpoint *endpoint);

#endif
