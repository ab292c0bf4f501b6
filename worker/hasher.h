/* worker/hasher.h: finds the hash of a model's files: in a memo, or by reading them in the background. */
#ifndef LKS_WORKER_HASHER_H
#define LKS_WORKER_HASHER_H

#include "proto/link.h"
#include "worker/format/source.h"

typedef struct lks_hasher lks_hasher;

/* Call it before the weights are read. drafter may be NULL. It keeps descriptors of its own; the link
 * outlives it. */
bool lks_hasher_open(lks_hasher **out, const lks_source *source, const lks_source *drafter,
                     const char *memo_folder, lks_link *link, lks_error *err);
/* Once. Waits for the hash up to a limit. After false, HASHED follows on the link, unless the files change
 * or cannot be read. */
bool lks_hasher_wait(lks_hasher *hasher, uint32_t milliseconds, lks_digest *hash);
/* Accepts NULL. False if its thread is still in a read, and so may still use the link. */
bool lks_hasher_close(lks_hasher *hasher);

#endif
