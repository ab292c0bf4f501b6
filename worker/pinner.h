/* worker/pinner.h: pins each class of slot from 0 upwards, a slab at a time, and counts pages with PINNED.
 * Pinning commits memory and is slow, so it has a thread of its own and stays just ahead of what is used. */
#ifndef LKS_WORKER_PINNER_H
#define LKS_WORKER_PINNER_H

#include "proto/link.h"
#include "worker/session.h"

typedef struct lks_pinner lks_pinner;

/* The session is loaded; it and the link outlive the pinner. */
bool lks_pinner_open(lks_pinner **out, const lks_session *session, lks_link *link, lks_error *err);
/* Returns whether the slot lies in one pinned range. It does not wait for pinning. */
bool lks_pinner_note_use(lks_pinner *pinner, lks_slot_class class, uint32_t slot);
/* For a device that computes in the arena: waits until the slot is pinned. */
bool lks_pinner_await(lks_pinner *pinner, lks_slot_class class, uint32_t slot, lks_error *err);
/* Accepts NULL. False if its thread is still in the driver, and so still uses the session and the link. */
bool lks_pinner_close(lks_pinner *pinner);

#endif
