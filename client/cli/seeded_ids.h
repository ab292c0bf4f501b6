/* client/cli/seeded_ids.h: token ids that depend on a seed and on nothing else. */
#ifndef LKS_CLIENT_CLI_SEEDED_IDS_H
#define LKS_CLIENT_CLI_SEEDED_IDS_H

#include "client/lib/json.h"

/* An array of `count` ids, or NULL if memory ran out. Advances *state. */
json_t *lks_seeded_ids(uint64_t *state, uint32_t count, uint32_t vocabulary);

#endif
