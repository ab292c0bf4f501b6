/* daemon/text/tokenizer/pattern.h: literal strings and regular expressions, matched as the `tokenizers`
 * library matches them. Threads may share a pattern, but each needs its own lks_matcher. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_PATTERN_H
#define LKS_DAEMON_TEXT_TOKENIZER_PATTERN_H

#include "daemon/text/tokenizer/table.h"

typedef struct lks_pattern lks_pattern;
typedef struct lks_matcher lks_matcher;

/* A regular expression is in Oniguruma's syntax. What PCRE2 reads differently is translated or refused. */
bool lks_pattern_open(lks_pattern **out, lks_slice source, bool is_regex, lks_error *err);
void lks_pattern_close(lks_pattern *pattern); /* Accepts NULL. */

lks_matcher *lks_matcher_open(void);          /* NULL if memory ran out */
void lks_matcher_close(lks_matcher *matcher); /* Accepts NULL. */

/* Zero it to start at the beginning of a text. */
typedef struct {
    size_t start, end;
    bool found;
} lks_match;

/* Replaces *match with the next one in the text, which is valid UTF-8. Past the last, `found` is false and
 * the match is the empty end of the text. Returns false only on an error. */
bool lks_pattern_next(const lks_pattern *pattern, lks_matcher *matcher, lks_slice text, lks_match *match,
                      lks_error *err);

#endif
