/* client/cli/timing.h: single measurements through /v1/completions, on fresh ids and with sampling. */
#ifndef LKS_CLIENT_CLI_TIMING_H
#define LKS_CLIENT_CLI_TIMING_H

#include "client/cli/session.h"

/* A stream's clock starts at its second token after all have started: the first may come from the step that
 * ended the last prompt. */
#define LKS_SETTLING_TOKENS 2

typedef struct {
    lks_session *session;
    uint64_t random;
} lks_timer;

/* From sending a prompt to its first token. */
bool lks_time_prefill(lks_timer *timer, uint32_t tokens, double *seconds, lks_error *err);
/* The mean time between a stream's tokens, while every stream is decoding. */
bool lks_time_decode(lks_timer *timer, uint32_t streams, uint32_t depth, uint32_t tokens, double *seconds,
                     lks_error *err);
/* A whole request that scores every one of `rows` ids. */
bool lks_time_scoring(lks_timer *timer, uint32_t rows, double *seconds, lks_error *err);

#endif
