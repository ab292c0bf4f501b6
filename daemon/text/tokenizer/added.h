/* daemon/text/tokenizer/added.h: finds added tokens in a text. This is the only place where text becomes a
 * control token. A zeroed set is empty and ready. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_ADDED_H
#define LKS_DAEMON_TEXT_TOKENIZER_ADDED_H

#include "daemon/text/tokenizer/unicode.h"

typedef struct {
    uint32_t roots[256]; /* of a trie, by first byte; 0 is no node */
    lks_buffer nodes;
} lks_added_set;

/* `pattern` is the token's spelling, normalized if the text will be. Returns false if memory ran out. */
bool lks_added_put(lks_added_set *set, const lks_token_table *table, int32_t id, lks_slice pattern);
void lks_added_free(lks_added_set *set);

typedef struct {
    size_t start, end; /* with the white space that the token swallows */
    int32_t id;
} lks_added_match;

/* The leftmost, then longest, token at or after `from`; past the last, LKS_NO_ID at the end of the text.
 * A control token needs `allow_control` and a spelling without untrusted bytes. */
lks_added_match lks_added_next(const lks_added_set *set, lks_marked in, size_t from, bool allow_control);

#endif
