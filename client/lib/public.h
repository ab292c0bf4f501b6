/* client/lib/public.h: what the files behind client/lockstep.h share. */
#ifndef LKS_CLIENT_LIB_PUBLIC_H
#define LKS_CLIENT_LIB_PUBLIC_H

#include "client/lib/calls.h"
#include "client/lib/private_daemon.h"
#include "client/lockstep.h"

struct lockstep_client {
    lks_endpoint endpoint;
    lks_private_daemon *daemon; /* or NULL */
};

/* Unless ok, keeps err for lockstep_error. */
lockstep_code lks_public_result(bool ok, const lks_error *err);
lockstep_code lks_public_null(const char *function);
lockstep_code lks_public_no_memory(void);

#endif
