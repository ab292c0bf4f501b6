/* daemon/text/grammar/pattern.h: a schema's regular expression, in ECMA-262's syntax, as a rule. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_PATTERN_H
#define LKS_DAEMON_TEXT_GRAMMAR_PATTERN_H

#include "daemon/text/grammar/characters.h"

typedef struct {
    const char *text; /* valid UTF-8 that ends in NUL */
    lks_spelling spelling;
    uint32_t least, most; /* characters */
} lks_regex;

/* A match starts at the text's first character, and anything may follow it unless it ends in $. On failure,
 * *flaw names what cannot be enforced. */
lks_rule lks_regex_rule(lks_grammar *grammar, lks_regex pattern, const char **flaw);

#endif
