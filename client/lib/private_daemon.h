/* client/lib/private_daemon.h: a lockstepd that lives no longer than its owner. */
#ifndef LKS_CLIENT_LIB_PRIVATE_DAEMON_H
#define LKS_CLIENT_LIB_PRIVATE_DAEMON_H

#include "client/lib/cancel.h"
#include "client/lib/endpoint.h"
#include "proto/options.h"

typedef struct lks_private_daemon lks_private_daemon;

/* Starts `program` on options->model, a local path, and waits until it can serve at *endpoint. On failure
 * nothing is left of it, and err holds the daemon's own error. */
bool lks_private_daemon_start(lks_private_daemon **out, const char *program, const lks_options *options,
                              lks_cancel cancel, lks_endpoint *endpoint, lks_error *err);
/* Returns once the daemon has exited and its folder is gone. Accepts NULL. */
void lks_private_daemon_stop(lks_private_daemon *daemon);
/* Removes a private folder and all that it holds. Follows no link. */
void lks_remove_folder(const char *path);

#endif
