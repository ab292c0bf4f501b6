/* daemon/engine/history.h: the distinct tokens that a request's penalties and bias apply to. */
#ifndef LKS_DAEMON_ENGINE_HISTORY_H
#define LKS_DAEMON_ENGINE_HISTORY_H

#include "proto/messages.h"

/* Starts zeroed. */
typedef struct {
    lks_buffer uses; /* lks_token_use, as a job carries them */
    uint32_t *table; /* open addressing: 0, or one more than an index of uses */
    uint32_t table_bits;
} lks_history;

/* Adds the counts and the bias to those that the token has. False if memory ran out. */
bool lks_history_add(lks_history *history, lks_token_use use);
void lks_history_free(lks_history *history);

#endif
