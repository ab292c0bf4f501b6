/* daemon/text/grammar/follower.h: follows one reply through a grammar, and says which tokens may come next.
 * That depends only on the tokens taken, never on the drafts that it was asked about. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_FOLLOWER_H
#define LKS_DAEMON_TEXT_GRAMMAR_FOLLOWER_H

#include "daemon/text/grammar/automaton.h"
#include "daemon/text/grammar/lexicon.h"

#define LKS_KEPT_MASKS 16

/* Set the first four, which are borrowed, and zero the rest. */
typedef struct {
    const lks_grammar *grammar;
    const lks_lexicon *lexicon;
    const uint32_t *end_tokens; /* allowed only where the text is complete */
    size_t n_end_tokens;

    lks_automaton automaton;
    lks_state state; /* unknown until it is first used */
    uint32_t *masks;
    lks_state masked[LKS_KEPT_MASKS];
    size_t n_masked;
} lks_follower;

/* A budget counts steps through the trie, of a few nanoseconds each. A failure shows when the next token is
 * taken. One thread at a time may use a follower. */

/* Finds the next token's mask, and returns false if that takes more than the budget, which SIZE_MAX never
 * does. */
bool lks_follower_prepare(lks_follower *follower, size_t budget);
/* Writes that mask, and one for the token after each draft. Those after a draft that is not allowed mean
 * nothing. Where the budget for the drafts ends, it replaces one with a token that is not allowed. */
void lks_follower_write_masks(lks_follower *follower, uint32_t *drafts, uint32_t n_drafts, size_t budget,
                              uint32_t *masks);
bool lks_follower_take(lks_follower *follower, uint32_t token, lks_error *err);
void lks_follower_free(lks_follower *follower);

#endif
