/* worker/mirror.h: moves pages between the arena and a device with its own memory. Stores have their own
 * thread and link, so no step waits for one. */
#ifndef LKS_WORKER_MIRROR_H
#define LKS_WORKER_MIRROR_H

#include "proto/link.h"
#include "worker/session.h"

typedef struct lks_mirror lks_mirror;

/* Starts answering STORE on the link. The session is loaded; it and the link outlive the mirror. */
bool lks_mirror_open(lks_mirror **out, const lks_session *session, lks_link *link, lks_error *err);
/* From the arena to the device. Call it between steps. */
bool lks_mirror_load(lks_mirror *mirror, lks_page_copy copy, lks_error *err);
void lks_mirror_close(lks_mirror *mirror); /* Shuts the link. Accepts NULL. */

#endif
