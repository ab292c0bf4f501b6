#include "daemon/text/jinja/value.h"

#include <math.h>

const char *lks_j_kind_name(jkind kind) {
    static const char *const names[] = {
        [J_ABSENT] = "nothing",    [J_UNDEFINED] = "undefined",
        [J_NONE] = "none",         [J_BOOL] = "bool",
        [J_INT] = "int",           [J_FLOAT] = "float",
        [J_STRING] = "str",        [J_LIST] = "list",
        [J_TUPLE] = "tuple",       [J_RANGE] = "range",
        [J_KEYS] = "dict_keys",    [J_VALUES] = "dict_values",
        [J_ITEMS] = "dict_items",  [J_GENERATOR] = "generator",
        [J_DICT] = "dict",         [J_NAMESPACE] = "namespace",
        [J_LOOP] = "loop",         [J_MACRO] = "macro",
        [J_FUNCTION] = "function",
    };
    return names[kind];
}

bool lks_j_has_length(jvalue value) {
    return value.kind == J_UNDEFINED || value.kind == J_STRING || value.kind == J_DICT ||
           (lks_j_has_list(value) && value.kind != J_GENERATOR);
}

static size_t length_of(jvalue value) {
    if (value.kind == J_STRING)
        return value.text->length;
    if (value.kind == J_DICT)
        return value.dict->count;
    return lks_j_has_list(value) ? value.list->count : 0;
}

size_t lks_j_length(jcontext *c, jvalue value) {
    if (!lks_j_has_length(value))
        lks_j_invalid(c, "%s has no length", lks_j_kind_name(value.kind));
    return length_of(value);
}

bool lks_j_truth(jvalue value) {
    if (lks_j_is_number(value))
        return lks_j_real(value) != 0;
    return lks_j_has_length(value) ? length_of(value) != 0 : lks_j_given(value);
}

void lks_j_need_defined(jcontext *c, jvalue value) {
    if (value.kind != J_UNDEFINED)
        return;
    if (value.text && value.owner)
        lks_j_invalid(c, "%s has no attribute '%.*s'", lks_j_kind_name(value.owner), J_SHOW(value.text));
    if (value.text)
        lks_j_invalid(c, "'%.*s' is undefined", J_SHOW(value.text));
    if (value.owner)
        lks_j_invalid(c, "%s has no such item", lks_j_kind_name(value.owner));
    lks_j_invalid(c, "a value is undefined");
}

const jtext *lks_j_need_string(jcontext *c, jvalue value, const char *what) {
    lks_j_need_defined(c, value);
    if (value.kind != J_STRING)
        lks_j_invalid(c, "%s must be a string, not %s", what, lks_j_kind_name(value.kind));
    return value.text;
}

int64_t lks_j_need_int(jcontext *c, jvalue value, const char *what) {
    lks_j_need_defined(c, value);
    if (!lks_j_is_integer(value))
        lks_j_invalid(c, "%s must be an integer, not %s", what, lks_j_kind_name(value.kind));
    return value.integer;
}

int64_t lks_j_optional_int(jcontext *c, jvalue value, int64_t otherwise, const char *what) {
    return lks_j_given(value) ? lks_j_need_int(c, value, what) : otherwise;
}

int64_t lks_j_truncate(jcontext *c, double real) {
    if (!(fabs(real) < 0x1p63))
        lks_j_unsupported(c, "%g does not fit a 64-bit integer", real);
    return (int64_t)real;
}

jlist *lks_j_list_view(jcontext *c, jvalue *items, size_t count) {
    return lks_j_duplicate(c, &(jlist){items, count, count}, sizeof(jlist));
}

jlist *lks_j_list(jcontext *c, size_t capacity) {
    jlist *list = lks_j_list_view(c, lks_j_allocate(c, capacity, sizeof(jvalue)), capacity);
    list->count = 0;
    return list;
}

void lks_j_push(jcontext *c, jlist *list, jvalue item) {
    list->items = lks_j_grow(c, list->items, list->count, &list->capacity, sizeof item);
    list->items[list->count++] = item;
}

void lks_j_reverse(jlist *list) {
    for (size_t i = 0; i < list->count / 2; i++) {
        jvalue item = list->items[i];
        list->items[i] = list->items[list->count - 1 - i];
        list->items[list->count - 1 - i] = item;
    }
}

static jlist *characters(jcontext *c, const jtext *text) {
    /* Equal ASCII characters share one string, which makes a long text's list a quarter of the size. */
    const jtext *ascii[2][128] = {0};
    jlist *list = lks_j_list(c, text->length);
    for (size_t at = 0, next = 0; at < text->size; at = next) {
        int32_t code = lks_j_next_char(text, &next);
        const jtext *unshared = NULL;
        const jtext **slot = code >= 0 && code < 128 ? &ascii[lks_j_untrusted_at(text, at)][code] : &unshared;
        if (!*slot)
            *slot = lks_j_substring(c, text, at, next);
        lks_j_push(c, list, lks_j_string(*slot));
    }
    return list;
}

jlist *lks_j_iterate(jcontext *c, jvalue value) {
    if (value.kind == J_UNDEFINED)
        return lks_j_list(c, 0);
    if (value.kind == J_STRING)
        return characters(c, value.text);
    if (value.kind == J_DICT)
        return lks_j_dict_view(c, value.dict, J_KEYS);
    if (!lks_j_has_list(value))
        lks_j_invalid(c, "%s is not iterable", lks_j_kind_name(value.kind));
    if (value.kind != J_GENERATOR)
        return value.list;
    jlist *rest = lks_j_list_view(c, value.list->items, value.list->count);
    value.list->count = 0;
    return rest;
}
