/* worker/runner.h: runs steps on a loaded session and sends their results. */
#ifndef LKS_WORKER_RUNNER_H
#define LKS_WORKER_RUNNER_H

#include "proto/link.h"
#include "worker/pinner.h"
#include "worker/session.h"

typedef struct lks_runner lks_runner;

/* Borrows its arguments. The pinner may be NULL unless the device needs_pins. */
bool lks_runner_open(lks_runner **out, const lks_session *session, lks_pinner *pinner, lks_link *link,
                     lks_error *err);
/* Runs the STEP that the link has just received. */
bool lks_runner_step(lks_runner *runner, lks_error *err);
void lks_runner_close(lks_runner *runner); /* Accepts NULL. */

#endif
