/* proto/private.h: the one message from a private daemon to its owner, on the daemon's standard output. */
#ifndef LKS_PROTO_PRIVATE_H
#define LKS_PROTO_PRIVATE_H

#include <stddef.h>

#include "proto/error.h"

#define LKS_PRIVATE_REPORT_BYTES 600

/* failure is NULL when the daemon is listening and its model can serve. */
void lks_private_report(const lks_error *failure);
/* Reads the line that lks_private_report wrote. True means ready; otherwise err has the daemon's error. */
bool lks_private_parse(const char *line, lks_error *err);

#endif
