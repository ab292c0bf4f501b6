#include "daemon/text/grammar/characters.h"

#include <sys/param.h>
#include <utf8proc.h>

#define MOST_INDENT 32

/* The range is split until each byte of a piece can vary by itself. */
static lks_rule encode_range(lks_grammar *grammar, uint32_t least, uint32_t most) {
    static const uint32_t last_of_kind[] = {0x7F, 0x7FF, 0xD7FF, 0xDFFF, 0xFFFF};
    uint32_t cut = most;
    if (least > most || (least >= 0xD800 && most <= 0xDFFF))
        return LKS_NEVER;
    for (size_t i = 0; i < LKS_COUNT(last_of_kind) && cut == most; i++)
        cut = least <= last_of_kind[i] && last_of_kind[i] < most ? last_of_kind[i] : most;
    for (uint32_t low = 0x3F; least > 0x7F && cut == most && (least | low) != (most | low);
         low = low << 6 | 0x3F)
        cut = (least & low) != 0 ? least | low : (most & low) != low ? (most & ~low) - 1 : most;
    if (cut < most)
        return lks_either(grammar, encode_range(grammar, least, cut), encode_range(grammar, cut + 1, most));
    uint8_t first[4], last[4];
    utf8proc_encode_char((int32_t)most, last);
    lks_rule rest = LKS_EMPTY;
    for (utf8proc_ssize_t at = utf8proc_encode_char((int32_t)least, first); at-- > 0;)
        rest = lks_both(grammar, lks_bytes(grammar, first[at], last[at]), rest);
    return rest;
}

/* `left_out` ascends. */
static lks_rule encode_except(lks_grammar *grammar, uint32_t least, uint32_t most, const uint32_t *left_out,
                              size_t count) {
    lks_rule rule = LKS_NEVER;
    for (size_t i = 0; i < count; i++) {
        rule = lks_either(grammar, rule, encode_range(grammar, least, MIN(most, left_out[i] - 1)));
        least = MAX(least, left_out[i] + 1);
    }
    return lks_either(grammar, rule, encode_range(grammar, least, most));
}

lks_rule lks_characters(lks_grammar *grammar, uint32_t least, uint32_t most, lks_spelling spelling) {
    static const uint8_t escapes[][2] = {{'"', '"'},  {'\\', '\\'}, {'\b', 'b'}, {'\f', 'f'},
                                         {'\n', 'n'}, {'\r', 'r'},  {'\t', 't'}};
    if (spelling != LKS_SPELL_JSON)
        return encode_except(grammar, least, most, (const uint32_t[]){'<'}, spelling == LKS_SPELL_NO_TAGS);
    lks_rule letters = LKS_NEVER;
    for (size_t i = 0; i < LKS_COUNT(escapes); i++)
        if (least <= escapes[i][0] && escapes[i][0] <= most)
            letters = lks_either(grammar, letters, lks_bytes(grammar, escapes[i][1], escapes[i][1]));
    lks_rule bare = encode_except(grammar, MAX(least, ' '), most, (const uint32_t[]){'"', '\\'}, 2);
    return letters == LKS_NEVER
               ? bare
               : lks_either(grammar, bare, lks_both(grammar, lks_word(grammar, "\\"), letters));
}

static lks_rule hex_digit(lks_grammar *grammar, unsigned least, unsigned most) {
    lks_rule digit = lks_bytes(grammar, '0' + least, '0' + MIN(most, 9));
    for (const char *ten = "aA"; most >= 10 && *ten; ten++)
        digit = lks_either(grammar, digit, lks_bytes(grammar, *ten + MAX(least, 10) - 10, *ten + most - 10));
    return digit;
}

/* Surrogates come only in pairs. */
static lks_rule numbered_escape(lks_grammar *grammar) {
    lks_rule start = lks_word(grammar, "\\u"), any = hex_digit(grammar, 0, 15),
             d = hex_digit(grammar, 13, 13);
    lks_rule not_d = lks_either(grammar, hex_digit(grammar, 0, 12), hex_digit(grammar, 14, 15));
    lks_rule high_and_low =
        LKS_CHAIN(grammar, hex_digit(grammar, 8, 11), any, any, start, d, hex_digit(grammar, 12, 15));
    lks_rule after_d = lks_either(grammar, hex_digit(grammar, 0, 7), high_and_low);
    lks_rule head = lks_either(grammar, lks_both(grammar, not_d, any), lks_both(grammar, d, after_d));
    return LKS_CHAIN(grammar, start, head, any, any);
}

lks_rule lks_any_text(lks_grammar *grammar, uint32_t least, uint32_t most, lks_spelling spelling) {
    lks_rule character = lks_characters(grammar, 0, LKS_LAST_CHARACTER, spelling);
    if (spelling == LKS_SPELL_JSON)
        character = lks_either(grammar, character,
                               lks_either(grammar, numbered_escape(grammar), lks_word(grammar, "\\/")));
    return (spelling == LKS_SPELL_NO_TAGS ? lks_repeat : lks_repeat_plain)(grammar, character, least, most);
}

lks_rule lks_text_without(lks_grammar *grammar, const char *ending) {
    int32_t characters[64];
    utf8proc_ssize_t count =
        utf8proc_decompose((const uint8_t *)ending, 0, characters, LKS_COUNT(characters), UTF8PROC_NULLTERM);
    if (count <= 0) /* No text holds what is not UTF-8, such as a marker. */
        return lks_any_text(grammar, 0, LKS_UNBOUNDED, LKS_SPELL_BARE);
    const uint32_t opening = (uint32_t)characters[0];
    lks_rule outside = lks_declare(grammar), opened = lks_declare(grammar), further = LKS_NEVER;
    lks_rule reopening =
        lks_maybe(grammar, lks_both(grammar, encode_range(grammar, opening, opening), opened));
    for (size_t i = MIN((size_t)count, LKS_COUNT(characters)); i-- > 1;) {
        const uint32_t next = (uint32_t)characters[i], both[] = {MIN(opening, next), MAX(opening, next)};
        lks_rule leaving = lks_both(grammar, encode_except(grammar, 0, LKS_LAST_CHARACTER, both, 2), outside);
        further = lks_both(grammar, encode_range(grammar, next, next), further);
        further = lks_either(grammar, further, lks_either(grammar, leaving, reopening));
    }
    lks_define(grammar, opened, further);
    lks_rule staying = lks_both(grammar, encode_except(grammar, 0, LKS_LAST_CHARACTER, &opening, 1), outside);
    lks_define(grammar, outside, lks_either(grammar, staying, reopening));
    return outside;
}

lks_rule lks_blank(lks_grammar *grammar) {
    lks_rule space = lks_word(grammar, " ");
    lks_rule indent =
        lks_repeat(grammar, lks_either(grammar, space, lks_word(grammar, "\t")), 0, MOST_INDENT);
    lks_rule new_line = lks_both(grammar, lks_repeat(grammar, lks_word(grammar, "\n"), 1, 2), indent);
    return lks_maybe(grammar, lks_either(grammar, space, new_line));
}
