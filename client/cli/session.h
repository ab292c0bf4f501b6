/* client/cli/session.h: the daemon that a command works with, private or already running. */
#ifndef LKS_CLIENT_CLI_SESSION_H
#define LKS_CLIENT_CLI_SESSION_H

#include "client/cli/facts.h"
#include "client/lib/calls.h"
#include "client/lib/private_daemon.h"

typedef struct {
    lks_endpoint endpoint;
    lks_channel channel; /* cancelled by a signal */
    lks_private_daemon *daemon;
    json_t *status;
    lks_facts facts;    /* of status */
    bool reports_speed; /* after each answer */
} lks_session;

/* Returns when the model can serve; a command without a model does not wait for that. Close the session
 * whether or not this succeeds, and do not move it. */
bool lks_session_open(lks_session *session, const lks_options *options, lks_error *err);
bool lks_session_refresh(lks_session *session, lks_error *err);
/* Refreshes until the facts meet the condition, or the time is up: the caller looks which it was. */
bool lks_session_await(lks_session *session, bool (*condition)(const lks_facts *), unsigned seconds,
                       lks_error *err);
void lks_session_close(lks_session *session);

#endif
