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

typedef struct {
    uint32_t width;    /* 0: the controller's */
    bool uses_drafter; /* otherwise the request brings its drafts */
} lks_drafting;

double lks_now(void); /* in seconds */

/* From sending a prompt to its first token. */
bool lks_time_prefill(lks_timer *timer, uint32_t tokens, double *seconds, lks_error *err);
/* The mean time between a stream's tokens, while every stream is decoding. */
bool lks_time_decode(lks_timer *timer, uint32_t streams, uint32_t depth, uint32_t tokens, double *seconds,
                     lks_error *err);
/* The mean time of one stream's steps, whose drafts are wrong. It is 0 if the blocks had less than the width,
 * or the context did not hold the reply. */
bool lks_time_drafting(lks_timer *timer, lks_drafting drafting, uint32_t depth, uint32_t tokens,
                       double *seconds, lks_error *err);

#endif
