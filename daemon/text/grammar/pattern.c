#include "daemon/text/grammar/pattern.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <utf8proc.h>

#define MOST_RANGES 256
#define MOST_DEPTH 32
#define MOST_TRIED_REPEATS 16
#define NOT_ONE UINT32_MAX /* in place of a character, for an escape that stands for many */

typedef struct {
    lks_rule rule;
    double least, most; /* characters */
    bool is_plain;      /* it is one character, and may be any that a plain token has */
} piece;

typedef struct {
    lks_grammar *grammar;
    lks_spelling spelling;
    const char *at, *flaw;
    unsigned depth;
    /* Limits on the length are met through one repeat of a single character, on later readings. */
    unsigned n_stretchy, to_fit;
    double lacking, spare;
    double cap; /* If that is not enough, no repeat runs more than this far past its least. */
    bool is_in_negated_class;
} parser;

typedef struct {
    uint32_t least, most;
} range;

typedef struct {
    range ranges[MOST_RANGES];
    size_t count;
} character_set;

static void refuse(parser *p, const char *flaw) {
    p->flaw = p->flaw ? p->flaw : flaw;
    p->at = "";
}

static bool skip(parser *p, const char *text) {
    bool is_there = strncmp(p->at, text, strlen(text)) == 0;
    p->at += is_there ? strlen(text) : 0;
    return is_there;
}

/* ---- Characters ---- */

static void add_range(parser *p, character_set *set, range added) {
    if (set->count < MOST_RANGES)
        set->ranges[set->count++] = added;
    else
        refuse(p, "a class of so many ranges");
}

/* The ranges ascend by their starts. */
static void add_ranges(parser *p, character_set *set, const range *ranges, size_t count, bool is_negated) {
    uint32_t next = 0;
    for (size_t i = 0; i < count; i++) {
        if (!is_negated || ranges[i].least > next)
            add_range(p, set, is_negated ? (range){next, ranges[i].least - 1} : ranges[i]);
        next = MAX(next, ranges[i].most + 1);
    }
    if (is_negated)
        add_range(p, set, (range){next, LKS_LAST_CHARACTER});
}

static bool add_named_set(parser *p, character_set *set, char letter) {
    static const range digits[] = {{'0', '9'}}, word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    /* Validators disagree on a few spaces. Those are never written, as spaces or as anything else. */
#define WIDE_SPACES                                                                                          \
    {0xA0, 0xA0}, {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},  \
    {                                                                                                        \
        0x3000, 0x3000                                                                                       \
    }
    static const range spaces[] = {{'\t', '\r'}, {' ', ' '}, WIDE_SPACES};
    static const range disputed[] = {{'\t', '\r'}, {0x1C, ' '}, {0x85, 0x85}, WIDE_SPACES, {0xFEFF, 0xFEFF}};
    if (letter == 'd' || letter == 'D')
        add_ranges(p, set, digits, LKS_COUNT(digits), letter == 'D');
    else if (letter == 'w' || letter == 'W')
        add_ranges(p, set, word, LKS_COUNT(word), letter == 'W');
    else if ((letter == 's' || letter == 'S') && (letter == 'S') == p->is_in_negated_class)
        add_ranges(p, set, spaces, LKS_COUNT(spaces), letter == 'S');
    else if (letter == 's' || letter == 'S')
        add_ranges(p, set, disputed, LKS_COUNT(disputed), letter == 'S');
    else
        return false;
    return true;
}

static uint32_t take_hex(parser *p, size_t count) {
    char digits[5] = "";
    if (strspn(p->at, "0123456789abcdefABCDEF") < count) {
        refuse(p, "an escape that lacks digits");
        return 0;
    }
    memcpy(digits, p->at, count);
    p->at += count;
    return (uint32_t)strtoul(digits, NULL, 16);
}

/* Adds an escape that stands for many characters to the set, and then returns NOT_ONE. */
static uint32_t take_character(parser *p, character_set *set) {
    static const char letters[] = "tnvfr";
    bool is_escaped = skip(p, "\\");
    int32_t code = 0;
    if (*p->at == '\0') {
        refuse(p, "an unfinished class or escape");
        return 0;
    }
    p->at += utf8proc_iterate((const uint8_t *)p->at, -1, &code);
    if (!is_escaped || code > 0x7F || !isalnum(code))
        return (uint32_t)code;
    if (strchr(letters, code))
        return '\t' + (uint32_t)(strchr(letters, code) - letters);
    if (code == 'x' || code == 'u')
        return take_hex(p, code == 'x' ? 2 : 4);
    if (!add_named_set(p, set, (char)code))
        refuse(p, isdigit(code) || code == 'k' ? "a back reference"
                  : code == 'b' || code == 'B' ? "a word boundary"
                  : code == 'p' || code == 'P' ? "a Unicode property"
                                               : "an unknown escape");
    return NOT_ONE;
}

static int by_start(const void *a, const void *b) {
    return (int)((const range *)a)->least - (int)((const range *)b)->least;
}

static void take_class(parser *p, character_set *set) {
    bool is_negated = p->is_in_negated_class = skip(p, "^");
    character_set listed = {.count = 0};
    while (!p->flaw && !skip(p, "]")) {
        uint32_t least = take_character(p, &listed), most = least;
        if (least != NOT_ONE && p->at[0] == '-' && p->at[1] != ']' && skip(p, "-"))
            most = take_character(p, &listed);
        if (least > most || (least != NOT_ONE && most == NOT_ONE))
            refuse(p, "a range that does not ascend");
        else if (least != NOT_ONE)
            add_range(p, &listed, (range){least, most});
    }
    p->is_in_negated_class = false;
    qsort(listed.ranges, listed.count, sizeof(range), by_start);
    add_ranges(p, set, listed.ranges, listed.count, is_negated);
}

/* Plain tokens have no control character, and none that Unicode calls a line end (lexicon.h). */
static bool takes_plain_tokens(const character_set *set) {
    uint32_t next = ' ';
    for (size_t i = 0; i < set->count; i++) {
        next += next == '"' || next == '\\' ? 1 : next == 0x2028 ? 2 : 0;
        if (set->ranges[i].least <= next)
            next = MAX(next, set->ranges[i].most + 1);
    }
    return next > LKS_LAST_CHARACTER;
}

static piece take_one_character(parser *p) {
    static const range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};
    character_set set = {.count = 0};
    if (skip(p, "[")) {
        take_class(p, &set);
    } else if (skip(p, ".")) {
        add_ranges(p, &set, line_ends, LKS_COUNT(line_ends), true);
    } else {
        uint32_t code = take_character(p, &set);
        if (code != NOT_ONE)
            add_range(p, &set, (range){code, code});
    }
    lks_rule rule = LKS_NEVER;
    for (size_t i = 0; i < set.count; i++)
        rule = lks_either(p->grammar, rule,
                          lks_characters(p->grammar, set.ranges[i].least, set.ranges[i].most, p->spelling));
    return (piece){rule, 1, 1, p->spelling != LKS_SPELL_NO_TAGS && takes_plain_tokens(&set)};
}

/* ---- Structure ---- */

static piece take_alternatives(parser *p);

static piece take_group(parser *p) {
    bool is_named = strncmp(p->at, "?<", 2) == 0 && isalpha((unsigned char)p->at[2]) && strchr(p->at, '>');
    if (is_named)
        p->at = strchr(p->at, '>') + 1;
    else if (!skip(p, "?:") && *p->at == '?')
        refuse(p, "a lookaround or a flag");
    if (++p->depth > MOST_DEPTH)
        refuse(p, "groups that are nested so deep");
    piece inner = take_alternatives(p);
    p->depth--;
    if (!skip(p, ")"))
        refuse(p, "a group that is not closed");
    return inner;
}

static uint32_t as_count(double count) {
    return count < LKS_UNBOUNDED ? (uint32_t)count : LKS_UNBOUNDED;
}

static piece repeated(parser *p, piece body, double least, double most) {
    if (body.least == 1 && body.most == 1 && least < most && ++p->n_stretchy == p->to_fit) {
        most = fmin(most, least + p->spare);
        least += p->lacking;
    }
    most = fmin(most, least + p->cap);
    lks_rule rule = least > most ? LKS_NEVER
                                 : (body.is_plain ? lks_repeat_plain : lks_repeat)(
                                       p->grammar, body.rule, as_count(least), as_count(most));
    return (piece){rule, body.least * least, most > 0 && body.most > 0 ? body.most * most : 0, false};
}

static double take_count(parser *p) {
    char *end = NULL;
    double count = (double)strtoull(p->at, &end, 10);
    p->at = end;
    return count;
}

static piece take_repeats(parser *p, piece body) {
    double least = 0, most = INFINITY;
    if (p->at[0] == '{' && isdigit((unsigned char)p->at[1]) && skip(p, "{")) {
        least = most = take_count(p);
        if (skip(p, ","))
            most = isdigit((unsigned char)*p->at) ? take_count(p) : INFINITY;
        if (!skip(p, "}") || least > most)
            refuse(p, "a malformed count");
    } else if (skip(p, "+")) {
        least = 1;
    } else if (skip(p, "?")) {
        most = 1;
    } else if (!skip(p, "*")) {
        return body;
    }
    skip(p, "?"); /* A lazy repeat takes the same texts. */
    return repeated(p, body, least, most);
}

static piece joined(parser *p, piece first, piece second) {
    return (piece){lks_both(p->grammar, first.rule, second.rule), first.least + second.least,
                   first.most + second.most, false};
}

static piece take_sequence(parser *p) {
    piece sequence = {LKS_EMPTY, 0, 0, false};
    bool is_outermost = p->depth == 0;
    if (is_outermost)
        skip(p, "^");
    while (*p->at && *p->at != '|' && *p->at != ')') {
        if (is_outermost && (p->at[1] == '\0' || p->at[1] == '|') && skip(p, "$"))
            return sequence;
        if (strchr("^$*+?", *p->at))
            refuse(p, strchr("^$", *p->at) ? "an anchor that is not at an end" : "a repeat of nothing");
        else
            sequence =
                joined(p, sequence, take_repeats(p, skip(p, "(") ? take_group(p) : take_one_character(p)));
    }
    if (!is_outermost)
        return sequence;
    piece anything = {lks_characters(p->grammar, 0, LKS_LAST_CHARACTER, p->spelling), 1, 1,
                      p->spelling != LKS_SPELL_NO_TAGS};
    return joined(p, sequence, repeated(p, anything, 0, INFINITY));
}

static piece take_alternatives(parser *p) {
    piece all = take_sequence(p);
    while (skip(p, "|")) {
        piece next = take_sequence(p);
        all = (piece){lks_either(p->grammar, all.rule, next.rule), fmin(all.least, next.least),
                      fmax(all.most, next.most), false};
    }
    return all;
}

/* Only to learn the lengths: a full grammar takes no rule. */
static piece measure(parser p) {
    p.grammar = &(lks_grammar){.is_full = true, .nodes.failed = true};
    return take_alternatives(&p);
}

/* A repeat in a group that may be left out does not lengthen the shortest text. */
static unsigned repeat_to_lengthen(parser p, unsigned last, double lacking, double least) {
    p.lacking = lacking, p.spare = INFINITY;
    for (p.to_fit = last; p.to_fit > 0 && last - p.to_fit < MOST_TRIED_REPEATS; p.to_fit--)
        if (measure(p).least >= least)
            return p.to_fit;
    return last;
}

static void fit_lengths(parser *p, double least, double most) {
    parser first = *p;
    first.grammar = &(lks_grammar){.is_full = true, .nodes.failed = true};
    const piece given = take_alternatives(&first);
    if (given.least >= least && given.most <= most)
        return;
    const double lacking = fmax(least - given.least, 0);
    p->to_fit = repeat_to_lengthen(*p, first.n_stretchy, lacking, least);
    double rest = measure(*p).most;
    p->lacking = lacking;
    p->spare = rest + p->lacking > most || most == INFINITY ? INFINITY : most - rest;
    if (p->spare < INFINITY || most == INFINITY)
        return;
    uint64_t fits = 0;
    for (uint64_t bit = 1u << 31; bit > 0; bit >>= 1) {
        p->cap = (double)(fits | bit);
        fits |= p->cap <= most && measure(*p).most <= most ? bit : 0;
    }
    p->cap = (double)fits;
}

lks_rule lks_regex_rule(lks_grammar *grammar, lks_regex pattern, const char **flaw) {
    const double most = pattern.most == LKS_UNBOUNDED ? INFINITY : (double)pattern.most;
    parser p = {.grammar = grammar, .spelling = pattern.spelling, .at = pattern.text, .cap = INFINITY};
    fit_lengths(&p, pattern.least, most);
    piece whole = take_alternatives(&p);
    if (*p.at)
        refuse(&p, "a group that is not opened");
    if (whole.least < pattern.least || whole.most > most)
        refuse(&p, "these limits of minLength and maxLength");
    *flaw = p.flaw;
    return whole.rule;
}
