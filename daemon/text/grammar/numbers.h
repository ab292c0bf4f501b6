/* daemon/text/grammar/numbers.h: rules for JSON's numbers. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_NUMBERS_H
#define LKS_DAEMON_TEXT_GRAMMAR_NUMBERS_H

#include "daemon/text/grammar/grammar.h"

/* Both ends belong to the range, and may be infinite. Digits are limited, so that a number ends. */
lks_rule lks_number(lks_grammar *grammar, double least, double most, bool has_fraction);

#endif
