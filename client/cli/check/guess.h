/* client/cli/check/guess.h: drafts that are right and wrong at chosen places. */
#ifndef LKS_CLIENT_CLI_CHECK_GUESS_H
#define LKS_CLIENT_CLI_CHECK_GUESS_H

#include "client/lib/calls.h"

#define LKS_AUTO_WIDTH UINT32_MAX
#define LKS_ALWAYS_RIGHT UINT8_MAX

/* After the reply's first token come runs of right guesses, each followed by one wrong guess, and then the
 * same runs again. So a run is what one block accepts, unless it is longer than the width. */
typedef struct {
    uint32_t width; /* 0: no drafts */
    uint8_t n_runs; /* 0: the daemon's drafter guesses */
    uint8_t runs[16];
} lks_guess;

/* Puts the guess in one of the "sequences" of /lockstep/logits, whose reply is ids[first] and the rest. */
bool lks_guess_describe(const lks_guess *guess, const json_t *ids, uint32_t first, uint32_t vocabulary,
                        json_t *sequence, lks_error *err);
/* The least that a reply of n_tokens must count. It is zero where the daemon chooses drafts or widths. */
lks_draft_tally lks_guess_foresee(const lks_guess *guess, uint32_t n_tokens);
/* The length of a reply that has each run once. */
uint32_t lks_guess_length(const lks_guess *guess);

#endif
