/* daemon/text/grammar/characters.h: rules for characters and text, which are always valid UTF-8. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_CHARACTERS_H
#define LKS_DAEMON_TEXT_GRAMMAR_CHARACTERS_H

#include "daemon/text/grammar/grammar.h"

#define LKS_LAST_CHARACTER 0x10FFFF

typedef enum {
    LKS_SPELL_JSON,   /* as within the quotes of a JSON string */
    LKS_SPELL_BARE,   /* as they are */
    LKS_SPELL_NO_TAGS /* likewise but never '<', for text that a tag of ordinary tokens ends */
} lks_spelling;

/* One character from least to most. JSON gets only the usual escapes. */
lks_rule lks_characters(lks_grammar *grammar, uint32_t least, uint32_t most, lks_spelling spelling);
/* From least to most characters of any kind. */
lks_rule lks_any_text(lks_grammar *grammar, uint32_t least, uint32_t most, lks_spelling spelling);
/* Bare text that does not hold `ending`, whose first character may not recur in it. */
lks_rule lks_text_without(lks_grammar *grammar, const char *ending);
/* What may stand between JSON's tokens: enough to indent, and too little to get lost in. */
lks_rule lks_blank(lks_grammar *grammar);

#endif
