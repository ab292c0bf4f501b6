/* transformers' tojson, which is Python's json.dumps. jansson spells floats and spaces differently. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/print.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    jcontext *c;
    jescaper *escaper;
    const jtext *indent;                         /* NULL keeps all on one line */
    const jtext *item_separator, *key_separator; /* NULL for the usual ones */
    bool sort_keys;
} writer;

static const char *escape_ascii(int32_t code, char scratch[J_ESCAPE_BYTES]) {
    if (lks_j_short_escape(code, "\"\\\b\f\n\r\t", scratch))
        return scratch;
    if (code >= ' ' && code <= '~')
        return NULL;
    unsigned high = 0xD800 | ((unsigned)(code - 0x10000) >> 10 & 0x3FF);
    if (code < 0x10000)
        snprintf(scratch, J_ESCAPE_BYTES, "\\u%04x", (unsigned)code);
    else
        snprintf(scratch, J_ESCAPE_BYTES, "\\u%04x\\u%04x", high, 0xDC00 | ((unsigned)code & 0x3FF));
    return scratch;
}

static const char *escape_unicode(int32_t code, char scratch[J_ESCAPE_BYTES]) {
    return code > '~' ? NULL : escape_ascii(code, scratch);
}

static void write_scalar(const writer *w, jvalue value) {
    if (value.kind == J_STRING) {
        bool untrusted = value.untrusted || lks_j_any_untrusted(value.text);
        lks_j_write_word(w->c, "\"", untrusted);
        lks_j_write_escaped(w->c, value.text, w->escaper);
        lks_j_write_word(w->c, "\"", untrusted);
    } else if (value.kind == J_NONE) {
        lks_j_write_word(w->c, "null", value.untrusted);
    } else if (value.kind == J_BOOL) {
        lks_j_write_word(w->c, value.integer ? "true" : "false", value.untrusted);
    } else if (value.kind == J_FLOAT && isinf(value.real)) {
        lks_j_write_word(w->c, value.real < 0 ? "-Infinity" : "Infinity", value.untrusted);
    } else if (value.kind == J_FLOAT && isnan(value.real)) {
        lks_j_write_word(w->c, "NaN", value.untrusted);
    } else if (lks_j_is_number(value)) {
        lks_j_write_repr(w->c, value);
    } else {
        lks_j_need_defined(w->c, value);
        lks_j_invalid(w->c, "%s cannot be written as JSON here", lks_j_kind_name(value.kind));
    }
}

static void write_separator(const writer *w, const jtext *given, const char *usual, bool untrusted) {
    if (given)
        lks_j_write(w->c, given);
    else
        lks_j_write_word(w->c, usual, untrusted);
}

static void write_break(const writer *w, int level, bool untrusted) {
    if (w->indent) {
        lks_j_write_word(w->c, "\n", untrusted);
        lks_j_write_repeated(w->c, w->indent, level);
    }
}

static void write_key(const writer *w, jvalue key, bool untrusted) {
    const char *quote = key.kind == J_STRING ? "" : "\"";
    lks_j_write_word(w->c, quote, key.untrusted);
    write_scalar(w, key);
    lks_j_write_word(w->c, quote, key.untrusted);
    write_separator(w, w->key_separator, ": ", untrusted);
}

static const jlist *members(const writer *w, jvalue value) {
    if (value.kind != J_DICT)
        return value.list;
    const jlist *pairs = lks_j_dict_view(w->c, value.dict, J_ITEMS);
    if (!w->sort_keys)
        return pairs;
    jentry *entries = lks_j_allocate(w->c, pairs->count, sizeof *entries);
    for (size_t i = 0; i < pairs->count; i++)
        entries[i] = (jentry){value.dict->entries[i].key, pairs->items[i]};
    return lks_j_sort(w->c, entries, pairs->count, false);
}

static void write_json(const writer *w, jvalue value, int level) {
    bool is_dict = value.kind == J_DICT;
    if (!is_dict && value.kind != J_LIST && value.kind != J_TUPLE) {
        write_scalar(w, value);
        return;
    }
    lks_j_enter(w->c);
    jregion region = lks_j_region_begin(w->c);
    const jlist *list = members(w, value);
    lks_j_write_word(w->c, is_dict ? "{" : "[", value.untrusted);
    for (size_t i = 0; i < list->count; i++) {
        if (i)
            write_separator(w, w->item_separator, w->indent ? "," : ", ", value.untrusted);
        write_break(w, level + 1, value.untrusted);
        if (is_dict)
            write_key(w, list->items[i].list->items[0], value.untrusted);
        write_json(w, is_dict ? list->items[i].list->items[1] : list->items[i], level + 1);
    }
    if (list->count)
        write_break(w, level, value.untrusted);
    lks_j_write_word(w->c, is_dict ? "}" : "]", value.untrusted);
    lks_j_region_end(w->c, region);
    lks_j_leave(w->c);
}

static jvalue tojson(jcontext *c, const jcall *call) {
    writer w = {.c = c,
                .escaper = lks_j_truth(call->given[0]) ? escape_ascii : escape_unicode,
                .sort_keys = lks_j_truth(call->given[3])};
    if (lks_j_given(call->given[1]))
        w.indent = lks_j_indentation(c, call->given[1]);
    if (lks_j_given(call->given[2])) {
        const jlist *separators = lks_j_iterate(c, call->given[2]);
        if (separators->count != 2)
            lks_j_invalid(c, "'tojson' needs 2 separators, not %zu", separators->count);
        w.item_separator = lks_j_need_string(c, separators->items[0], "a separator");
        w.key_separator = lks_j_need_string(c, separators->items[1], "a separator");
    }
    size_t start = c->output.size;
    write_json(&w, call->self, 0);
    return lks_j_string(lks_j_take(c, start));
}

const jbuiltin lks_j_json_filters[] = {{"tojson", tojson, "ensure_ascii indent separators sort_keys ", 0, 0},
                                       {0}};
