/* daemon/api/access.h: who may use the daemon. */
#ifndef LKS_DAEMON_API_ACCESS_H
#define LKS_DAEMON_API_ACCESS_H

#include "daemon/http/server.h"

/* Each answers the exchange if it is refused, and otherwise does nothing. */
void lks_require_key(lks_http_exchange *exchange, const char *key);
/* For a daemon without a key, which any page in the user's browser could otherwise drive. own_name is the
 * name that it was told to listen on, or NULL. */
void lks_refuse_web_pages(lks_http_exchange *exchange, bool on_loopback, const char *own_name);

#endif
