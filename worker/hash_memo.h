/* worker/hash_memo.h: the hash of a model's files, remembered in a folder under their stamp.
 * A memo only saves time, so a damaged one is ignored and one that cannot be written is no error. */
#ifndef LKS_WORKER_HASH_MEMO_H
#define LKS_WORKER_HASH_MEMO_H

#include "proto/digest.h"

#define LKS_MAX_HASH_MEMOS 64

bool lks_hash_memo_read(const char *folder, lks_digest stamp, lks_digest *hash);
/* Also removes the memos that were used longest ago, beyond LKS_MAX_HASH_MEMOS. */
void lks_hash_memo_write(const char *folder, lks_digest stamp, lks_digest hash);

#endif
