/* worker/format/identity.h: hashes that tell one model's files from another's. All are XXH3, 128 bits. */
#ifndef LKS_WORKER_FORMAT_IDENTITY_H
#define LKS_WORKER_FORMAT_IDENTITY_H

#include <stdatomic.h>

#include "proto/digest.h"
#include "worker/format/source.h"

lks_digest lks_hash_bytes(const void *bytes, size_t size, uint64_t seed);
/* Appends `next` to a hash of hashes. The order matters. */
void lks_digest_chain(lks_digest *chain, lks_digest next);
/* Adds a part to a hash of parts that come in any order, and so must each cover their own place. */
void lks_digest_add(lks_digest *sum, lks_digest part);

/* Of the files' identities, sizes and times when they were opened. */
lks_digest lks_source_stamp(const lks_source *source);
/* The same with a drafter's files too, unless that is NULL. */
lks_digest lks_joint_stamp(const lks_source *source, const lks_source *drafter);
/* The first file that no longer has its stamp, or NULL. */
const lks_file *lks_first_changed(const lks_file *files, uint32_t n_files);
/* Of config.json, or of the first GGUF shard up to its tensors. */
bool lks_source_hash_settings(const lks_source *source, lks_digest *out, lks_error *err);
/* Of the files' bytes, whatever their names and order. Fails with LKS_ECANCELLED soon after *stop is set. */
bool lks_hash_files(const lks_file *files, uint32_t n_files, const atomic_bool *stop, lks_digest *out,
                    lks_error *err);

#endif
