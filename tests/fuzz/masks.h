/* tests/fuzz/masks.h: a model that writes whatever a grammar lets it. */
#ifndef LKS_TESTS_FUZZ_MASKS_H
#define LKS_TESTS_FUZZ_MASKS_H

#include "daemon/text/grammar/follower.h"
#include "tests/fuzz/fuzz.h"

/* Takes a token that the mask allows, chosen by the next byte. Once the choices are used up, it prefers
 * tokens that bring the text to its end. False if the follower has given up, or allows nothing. */
bool take_allowed_token(lks_follower *follower, span *choices, uint32_t *token);

#endif
