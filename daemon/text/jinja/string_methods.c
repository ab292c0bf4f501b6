/* The methods of Python's str. Results are made of pieces of their inputs, which keep their marks. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/print.h"

#include <utf8proc.h>

static bool strips(jcontext *c, const jtext *text, size_t from, size_t to, const jtext *chars) {
    return lks_j_find(c, chars, 0, chars->size, &(jtext){.bytes = text->bytes + from, .size = to - from}) !=
           J_NOT_FOUND;
}

jvalue lks_j_strip(jcontext *c, const jcall *call) {
    const jtext *text = lks_j_to_text(c, call->self);
    const jtext *chars =
        lks_j_given(call->given[0]) ? lks_j_need_string(c, call->given[0], "what to strip") : NULL;
    size_t from = !chars && (call->variant & J_LEFT) ? lks_j_skip_space(text, 0) : 0;
    size_t to = !chars && (call->variant & J_RIGHT) && from < text->size
                    ? lks_j_skip_space_back(text, text->size)
                    : text->size;
    for (size_t next = 0; chars && (call->variant & J_LEFT) && from < to; from = next) {
        lks_j_next_char(text, &next);
        if (!strips(c, text, from, next, chars))
            break;
    }
    while (chars && (call->variant & J_RIGHT) && from < to &&
           strips(c, text, lks_j_previous_offset(text, to), to, chars))
        to = lks_j_previous_offset(text, to);
    lks_j_spend(c, (text->size - (to - from)) / 2);
    return (jvalue){
        .kind = J_STRING, .markup = call->self.markup, .text = lks_j_substring(c, text, from, to)};
}

static void push_part(jcontext *c, jlist *parts, const jtext *text, size_t from, size_t to) {
    lks_j_push(c, parts, lks_j_string(lks_j_substring(c, text, from, to)));
}

static void split_on_text(jcontext *c, jlist *parts, const jtext *text, const jtext *separator, int64_t most,
                          bool backwards) {
    if (!separator->size)
        lks_j_invalid(c, "the separator is empty");
    size_t from = 0;
    size_t to = text->size;
    while (most < 0 || parts->count < (size_t)most) {
        size_t at = (backwards ? lks_j_find_last : lks_j_find)(c, text, from, to, separator);
        if (at == J_NOT_FOUND)
            break;
        if (backwards) {
            push_part(c, parts, text, at + separator->size, to);
            to = at;
        } else {
            push_part(c, parts, text, from, at);
            from = at + separator->size;
        }
    }
    push_part(c, parts, text, from, to);
}

/* The far end of the word that starts, or ends, at the offset. */
static size_t skip_word(const jtext *text, size_t offset, bool backwards) {
    while (backwards ? offset > 0 : offset < text->size) {
        size_t start = backwards ? lks_j_previous_offset(text, offset) : offset;
        size_t end = start;
        if (lks_j_is_space(lks_j_next_char(text, &end)))
            break;
        offset = backwards ? start : end;
    }
    return offset;
}

static void split_on_space(jcontext *c, jlist *parts, const jtext *text, int64_t most, bool backwards) {
    size_t limit = backwards ? 0 : text->size;
    lks_j_spend(c, text->size / 2);
    for (size_t at = text->size - limit;
         (at = (backwards ? lks_j_skip_space_back : lks_j_skip_space)(text, at)) != limit;) {
        size_t far = most >= 0 && parts->count == (size_t)most ? limit : skip_word(text, at, backwards);
        push_part(c, parts, text, backwards ? far : at, backwards ? at : far);
        at = far;
    }
}

static jvalue split(jcontext *c, const jcall *call) {
    jlist *parts = lks_j_list(c, 0);
    int64_t most = lks_j_optional_int(c, call->given[1], -1, "maxsplit");
    bool backwards = call->variant == J_RIGHT;
    if (lks_j_given(call->given[0]))
        split_on_text(c, parts, call->self.text, lks_j_need_string(c, call->given[0], "the separator"), most,
                      backwards);
    else
        split_on_space(c, parts, call->self.text, most, backwards);
    if (backwards)
        lks_j_reverse(parts);
    return lks_j_sequence(J_LIST, parts);
}

static jvalue partition(jcontext *c, const jcall *call) {
    const jtext *text = call->self.text;
    const jtext *separator = lks_j_need_string(c, call->given[0], "the separator");
    if (!separator->size)
        lks_j_invalid(c, "the separator is empty");
    size_t from =
        (call->variant == J_RIGHT ? lks_j_find_last : lks_j_find)(c, text, 0, text->size, separator);
    size_t to = from + separator->size;
    if (from == J_NOT_FOUND)
        from = to = call->variant == J_RIGHT ? 0 : text->size;
    jlist *parts = lks_j_list(c, 3);
    push_part(c, parts, text, 0, from);
    push_part(c, parts, text, from, to);
    push_part(c, parts, text, to, text->size);
    return lks_j_sequence(J_TUPLE, parts);
}

static bool breaks_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1C && code <= 0x1E) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

jlist *lks_j_split_lines(jcontext *c, const jtext *text, bool keep_ends) {
    jlist *lines = lks_j_list(c, 0);
    size_t from = 0;
    lks_j_spend(c, text->size / 2);
    for (size_t at = 0, next = 0; at < text->size; at = next) {
        int32_t code = lks_j_next_char(text, &next);
        next += code == '\r' && next < text->size && text->bytes[next] == '\n';
        if (breaks_line(code)) {
            push_part(c, lines, text, from, keep_ends ? next : at);
            from = next;
        }
    }
    if (from < text->size)
        push_part(c, lines, text, from, text->size);
    return lines;
}

static jvalue split_lines(jcontext *c, const jcall *call) {
    return lks_j_sequence(J_LIST, lks_j_split_lines(c, call->self.text, lks_j_truth(call->given[0])));
}

/* The offset to search on from after a match, which is past the end after an empty match at the end. */
static size_t past_match(const jtext *text, size_t at, const jtext *needle) {
    if (needle->size || at == text->size)
        return at + (needle->size ? needle->size : 1);
    lks_j_next_char(text, &at);
    return at;
}

jvalue lks_j_replace(jcontext *c, const jcall *call) {
    const jtext *text = lks_j_to_text(c, call->self);
    const jtext *old = lks_j_to_text(c, call->given[0]);
    const jtext *replacement = lks_j_to_text(c, call->given[1]);
    int64_t left = lks_j_optional_int(c, call->given[2], -1, "count");
    size_t start = c->output.size;
    size_t written = 0;
    for (size_t at = 0; left && at <= text->size; left -= left > 0) {
        at = lks_j_find(c, text, at, text->size, old);
        if (at == J_NOT_FOUND)
            break;
        lks_j_write_part(c, text, written, at);
        lks_j_write(c, replacement);
        written = at + old->size;
        at = past_match(text, at, old);
    }
    lks_j_write_part(c, text, written, text->size);
    return lks_j_string(lks_j_take(c, start));
}

static jvalue replace(jcontext *c, const jcall *call) {
    lks_j_need_string(c, call->given[0], "what to replace");
    lks_j_need_string(c, call->given[1], "the replacement");
    return lks_j_replace(c, call);
}

/* The part that a search's start and end select, or NULL if it starts after it ends. */
static const jtext *search_window(jcontext *c, const jcall *call, int64_t *first) {
    int64_t length = (int64_t)call->self.text->length;
    int64_t end = lks_j_optional_int(c, call->given[2], length, "end");
    *first = lks_j_optional_int(c, call->given[1], 0, "start");
    if (*first < 0)
        *first = *first < -length ? 0 : *first + length;
    if (end < 0)
        end = end < -length ? 0 : end + length;
    if (*first > end || *first > length)
        return NULL;
    return lks_j_slice(c, call->self, lks_j_int(*first), lks_j_int(end), lks_j_none()).text;
}

static bool has_affix(jcontext *c, const jtext *text, const jtext *affix, int side) {
    lks_j_spend(c, 1);
    if (!text || affix->size > text->size)
        return false;
    jtext end = {.bytes = text->bytes + (side == J_RIGHT ? text->size - affix->size : 0),
                 .size = affix->size};
    return lks_j_related(c, J_EQ, lks_j_string(&end), lks_j_string(affix));
}

static jvalue starts_or_ends_with(jcontext *c, const jcall *call) {
    jvalue affix = call->given[0];
    const jlist *affixes = affix.kind == J_TUPLE ? affix.list : lks_j_list_view(c, &affix, 1);
    const jtext *text = search_window(c, call, &(int64_t){0});
    for (size_t i = 0; i < affixes->count; i++)
        if (has_affix(c, text, lks_j_need_string(c, affixes->items[i], "a prefix or suffix"), call->variant))
            return lks_j_bool(true);
    return lks_j_bool(false);
}

static jvalue remove_affix(jcontext *c, const jcall *call) {
    const jtext *text = call->self.text;
    const jtext *affix = lks_j_need_string(c, call->given[0], "a prefix or suffix");
    if (!has_affix(c, text, affix, call->variant))
        return call->self;
    size_t from = call->variant == J_LEFT ? affix->size : 0;
    return lks_j_string(lks_j_substring(c, text, from, from + text->size - affix->size));
}

enum { MUST_FIND = 4 };

static jvalue find(jcontext *c, const jcall *call) {
    const jtext *needle = lks_j_need_string(c, call->given[0], "what to find");
    int64_t first = 0;
    const jtext *text = search_window(c, call, &first);
    size_t at = text
                    ? (call->variant & J_RIGHT ? lks_j_find_last : lks_j_find)(c, text, 0, text->size, needle)
                    : J_NOT_FOUND;
    if (at != J_NOT_FOUND)
        return lks_j_int(first + (int64_t)lks_j_substring(c, text, 0, at)->length);
    if (call->variant & MUST_FIND)
        lks_j_invalid(c, "'%.*s' is not in the string", J_SHOW(needle));
    return lks_j_int(-1);
}

static jvalue count(jcontext *c, const jcall *call) {
    const jtext *needle = lks_j_need_string(c, call->given[0], "what to count");
    const jtext *text = search_window(c, call, &(int64_t){0});
    int64_t found = 0;
    for (size_t at = 0;
         text && at <= text->size && (at = lks_j_find(c, text, at, text->size, needle)) != J_NOT_FOUND;
         found++)
        at = past_match(text, at, needle);
    return lks_j_int(found);
}

const jtext *lks_j_join(jcontext *c, const jtext *separator, const jlist *items) {
    size_t start = c->output.size;
    lks_j_spend(c, items->count);
    for (size_t i = 0; i < items->count; i++) {
        if (i)
            lks_j_write(c, separator);
        lks_j_write_value(c, items->items[i]);
    }
    return lks_j_take(c, start);
}

static jvalue join(jcontext *c, const jcall *call) {
    const jlist *items = lks_j_iterate(c, call->given[0]);
    for (size_t i = 0; i < items->count; i++)
        lks_j_need_string(c, items->items[i], "an item to join");
    return lks_j_string(lks_j_join(c, call->self.text, items));
}

static jvalue change_case(jcontext *c, const jcall *call) {
    return lks_j_string(lks_j_change_case(c, call->self.text, (jcasing)call->variant));
}

static jvalue has_case(jcontext *c, const jcall *call) {
    return lks_j_bool(lks_j_has_case(c, call->self.text, (jcasing)call->variant));
}

enum { SPACES = 1, LETTERS = 2, DIGITS = 4 };

static jvalue consists_of(jcontext *c, const jcall *call) {
    const jtext *text = call->self.text;
    for (size_t at = 0; at < text->size; lks_j_spend(c, 1)) {
        int32_t code = lks_j_next_char(text, &at);
        utf8proc_category_t category = utf8proc_category(code);
        bool letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
        if (!(call->variant & (lks_j_is_space(code) * SPACES | letter * LETTERS |
                               (category == UTF8PROC_CATEGORY_ND) * DIGITS)))
            return lks_j_bool(false);
    }
    return lks_j_bool(text->size > 0);
}

static jvalue format(jcontext *c, const jcall *call) {
    return lks_j_string(lks_j_format_braces(c, call->self.text, call->all.positional, call->all.named));
}

const jbuiltin lks_j_string_methods[] = {
    {"strip", lks_j_strip, "chars ", 0, J_LEFT | J_RIGHT},
    {"lstrip", lks_j_strip, "chars ", 0, J_LEFT},
    {"rstrip", lks_j_strip, "chars ", 0, J_RIGHT},
    {"split", split, "sep maxsplit ", 0, J_LEFT},
    {"rsplit", split, "sep maxsplit ", 0, J_RIGHT},
    {"splitlines", split_lines, "keepends ", 0, 0},
    {"partition", partition, "sep ", 1, J_LEFT},
    {"rpartition", partition, "sep ", 1, J_RIGHT},
    {"startswith", starts_or_ends_with, "prefix start end ", 1, J_LEFT},
    {"endswith", starts_or_ends_with, "suffix start end ", 1, J_RIGHT},
    {"removeprefix", remove_affix, "prefix ", 1, J_LEFT},
    {"removesuffix", remove_affix, "suffix ", 1, J_RIGHT},
    {"replace", replace, "old new count ", 2, 0},
    {"find", find, "sub start end ", 1, J_LEFT},
    {"rfind", find, "sub start end ", 1, J_RIGHT},
    {"index", find, "sub start end ", 1, J_LEFT | MUST_FIND},
    {"rindex", find, "sub start end ", 1, J_RIGHT | MUST_FIND},
    {"count", count, "sub start end ", 1, 0},
    {"join", join, "iterable ", 1, 0},
    {"format", format, NULL, 0, 0},
    {"lower", change_case, "", 0, J_LOWER},
    {"upper", change_case, "", 0, J_UPPER},
    {"capitalize", change_case, "", 0, J_CAPITALIZE},
    {"title", change_case, "", 0, J_TITLE},
    {"islower", has_case, "", 0, J_LOWER},
    {"isupper", has_case, "", 0, J_UPPER},
    {"isspace", consists_of, "", 0, SPACES},
    {"isalpha", consists_of, "", 0, LETTERS},
    {"isdigit", consists_of, "", 0, DIGITS},
    {"isdecimal", consists_of, "", 0, DIGITS},
    {"isalnum", consists_of, "", 0, LETTERS | DIGITS},
    {0},
};
