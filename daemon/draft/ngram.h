/* daemon/draft/ngram.h: finds where a sequence's last tokens occurred before. What followed them there is a
 * guess at what follows now. */
#ifndef LKS_DAEMON_DRAFT_NGRAM_H
#define LKS_DAEMON_DRAFT_NGRAM_H

#include <stdbool.h>
#include <stdint.h>

#define LKS_NGRAM_LEAST 3

typedef struct {
    uint32_t *latest;  /* by the hash of LKS_NGRAM_LEAST tokens: the position after them, or 0 */
    uint32_t *earlier; /* by such a position: the one before with the same hash */
    uint32_t bits, n_indexed;
    uint32_t n_tokens;       /* at the last lookup */
    uint32_t source, length; /* the `length` tokens before `source` are the last ones; 0 without a match */
} lks_ngram;

/* False if memory ran out. Close it either way. */
bool lks_ngram_open(lks_ngram *ngram, uint32_t n_prompt, uint32_t most_tokens);
void lks_ngram_close(lks_ngram *ngram); /* Accepts a zeroed one. */

/* Call it whenever the sequence has grown. Takes constant time for each new token. */
void lks_ngram_look_up(lks_ngram *ngram, const uint32_t *tokens, uint32_t n_tokens);
/* Needs a match. One that runs into the present repeats itself. */
uint32_t lks_ngram_guess(const lks_ngram *ngram, const uint32_t *tokens, uint32_t ahead);

#endif
