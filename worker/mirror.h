/* worker/mirror.h: moves pages and checkpoints between the arena and a device with its own memory. Copies
 * have their own thread and link, so no step waits for one. */
#ifndef LKS_WORKER_MIRROR_H
#define LKS_WORKER_MIRROR_H

#include "worker/pinner.h"

typedef struct lks_mirror lks_mirror;

/* Starts answering COPY on the link. The session is loaded; it, the pinner and the link outlive the mirror.
 */
bool lks_mirror_open(lks_mirror **out, const lks_session *session, lks_pinner *pinner, lks_link *link,
                     lks_error *err);
void lks_mirror_close(lks_mirror *mirror); /* Shuts the link. Accepts NULL. */

#endif
