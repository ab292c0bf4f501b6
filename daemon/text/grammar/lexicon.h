/* daemon/text/grammar/lexicon.h: a model's tokens as tries of their bytes, for a follower to walk. Once it is
 * finished it never changes.
 *
 * Most tokens are plain: a few whole characters, none of which JSON escapes or is U+2028 or U+2029. Where a
 * grammar takes any such text, a follower copies their mask and walks only the others. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_LEXICON_H
#define LKS_DAEMON_TEXT_GRAMMAR_LEXICON_H

#include <stdint.h>

#include "proto/buffer.h"

#define LKS_MOST_PLAIN_CHARACTERS 16
#define LKS_MOST_TOKEN_BYTES 1024 /* a longer token is never allowed */

/* In the order of a walk. Tokens with the same bytes have a last node each. */
typedef struct {
    uint32_t after; /* the next node that is not below this one */
    int32_t token;  /* that ends here, or -1 */
    uint16_t depth; /* the bytes before this one */
    uint8_t byte;
} lks_trie_node;

/* Starts zeroed. */
typedef struct {
    lks_buffer bytes, ends;    /* of every token; the ends are uint32_t */
    lks_buffer all, not_plain; /* lks_trie_node */
    uint32_t *plain;           /* a mask */
    size_t n_tokens, mask_words;
} lks_lexicon;

/* Adds the next token, whose bytes are those of both pieces. One without any is never allowed. */
void lks_lexicon_add(lks_lexicon *lexicon, const char *prefix, const char *bytes, size_t size);
bool lks_lexicon_finish(lks_lexicon *lexicon); /* False if memory ran out at any time. */
const char *lks_lexicon_bytes(const lks_lexicon *lexicon, uint32_t token, size_t *size);
void lks_lexicon_free(lks_lexicon *lexicon);

#endif
