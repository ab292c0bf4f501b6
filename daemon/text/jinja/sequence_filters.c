/* The filters that read or make sequences, and `default`. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/lexer.h"
#include "daemon/text/jinja/print.h"

static jvalue default_value(jcontext *c, const jcall *call) {
    if (call->self.kind != J_UNDEFINED && (lks_j_truth(call->self) || !lks_j_truth(call->given[1])))
        return call->self;
    return call->given[0].kind == J_ABSENT ? lks_j_string(lks_j_text(c, "", 0, false)) : call->given[0];
}

static jvalue length(jcontext *c, const jcall *call) {
    return lks_j_int((int64_t)lks_j_length(c, call->self));
}

static jvalue to_list(jcontext *c, const jcall *call) {
    return lks_j_tainted(lks_j_sequence(J_LIST, lks_j_iterate(c, call->self)), call->self.untrusted);
}

/* The variant is 0 for `first` and -1 for `last`. */
static jvalue first_or_last(jcontext *c, const jcall *call) {
    jvalue self = call->self;
    if (self.kind != J_GENERATOR)
        return lks_j_item(c, self.kind == J_STRING ? self : to_list(c, call), lks_j_int(call->variant));
    if (call->variant)
        lks_j_invalid(c, "a generator has no last item; use 'list' first");
    if (!self.list->count)
        return lks_j_undefined(NULL);
    self.list->count--;
    return *self.list->items++;
}

static jvalue reverse(jcontext *c, const jcall *call) {
    bool is_string = call->self.kind == J_STRING;
    jvalue reversed =
        lks_j_slice(c, is_string ? call->self : to_list(c, call), lks_j_none(), lks_j_none(), lks_j_int(-1));
    if (!is_string && call->self.kind != J_GENERATOR)
        reversed.kind = J_GENERATOR;
    return reversed;
}

static jvalue items(jcontext *c, const jcall *call) {
    if (call->self.kind == J_UNDEFINED)
        return lks_j_sequence(J_GENERATOR, lks_j_list(c, 0));
    if (call->self.kind != J_DICT)
        lks_j_invalid(c, "'items' needs a dict, not %s", lks_j_kind_name(call->self.kind));
    return lks_j_sequence(J_GENERATOR, lks_j_dict_view(c, call->self.dict, J_ITEMS));
}

/* Follows a path such as 'function.name' or 'calls.0'. A fallback stands in for what is undefined. */
static jvalue follow(jcontext *c, jvalue item, jvalue path, jvalue fallback) {
    static const jtext dot = J_LITERAL(".");
    for (size_t from = 0; lks_j_given(path);) {
        jvalue key = path;
        size_t to = J_NOT_FOUND;
        if (path.kind == J_STRING) {
            to = lks_j_find(c, path.text, from, path.text->size, &dot);
            key.text = lks_j_substring(c, path.text, from, to == J_NOT_FOUND ? path.text->size : to);
            if (key.text->size && lks_j_scan_digits(key.text, &(size_t){0}, 10) == key.text->size)
                key = lks_j_int(lks_j_digits_value(c, key.text, 0, key.text->size, 10));
        }
        item = lks_j_item(c, item, key);
        if (item.kind == J_UNDEFINED && lks_j_given(fallback))
            item = fallback;
        if (to == J_NOT_FOUND)
            break;
        from = to + 1;
    }
    lks_j_spend(c, 1);
    return item;
}

static jlist *follow_all(jcontext *c, const jlist *list, jvalue path, jvalue fallback) {
    jlist *found = lks_j_list(c, list->count);
    for (size_t i = 0; i < list->count; i++)
        lks_j_push(c, found, follow(c, list->items[i], path, fallback));
    return found;
}

static jvalue join(jcontext *c, const jcall *call) {
    const jtext *separator =
        lks_j_to_text(c, call->given[0].kind == J_ABSENT ? lks_j_undefined(NULL) : call->given[0]);
    return lks_j_string(
        lks_j_join(c, separator, follow_all(c, lks_j_iterate(c, call->self), call->given[1], lks_j_none())));
}

static jvalue sum(jcontext *c, const jcall *call) {
    const jlist *terms = follow_all(c, lks_j_iterate(c, call->self), call->given[0], lks_j_none());
    jvalue total = call->given[1].kind == J_ABSENT ? lks_j_int(0) : call->given[1];
    for (size_t i = 0; i < terms->count; i++)
        total = lks_j_operate(c, J_ADD, total, terms->items[i]);
    return total;
}

static jarguments arguments_after(jcontext *c, const jcall *call, size_t skipped) {
    const jlist *all = call->all.positional;
    if (all->count < skipped)
        lks_j_invalid(c, "the name of an attribute or a filter is missing");
    return (jarguments){lks_j_list_view(c, all->items + skipped, all->count - skipped), call->all.named};
}

static jvalue map_attribute(jcontext *c, const jcall *call) {
    return lks_j_sequence(J_GENERATOR,
                          follow_all(c, lks_j_iterate(c, call->self), call->given[0], call->given[1]));
}

static jvalue map(jcontext *c, const jcall *call) {
    static const jbuiltin by_attribute = {"map", map_attribute, "attribute default ", 1, 0};
    jlist *mapped = lks_j_list(c, 0);
    if (!lks_j_truth(call->self))
        return lks_j_sequence(J_GENERATOR, mapped);
    if (!call->all.positional->count)
        return lks_j_call_builtin(c, &by_attribute, call->self, call->all);
    const jtext *name = lks_j_need_string(c, call->all.positional->items[0], "a filter's name");
    jarguments arguments = arguments_after(c, call, 1);
    const jlist *list = lks_j_iterate(c, call->self);
    for (size_t i = 0; i < list->count; i++)
        lks_j_push(c, mapped, lks_j_apply_filter(c, name, list->items[i], arguments));
    return lks_j_sequence(J_GENERATOR, mapped);
}

enum { REJECT = 1, BY_ATTRIBUTE = 2 };

static jvalue select_items(jcontext *c, const jcall *call) {
    jlist *kept = lks_j_list(c, 0);
    if (!lks_j_truth(call->self))
        return lks_j_sequence(J_GENERATOR, kept);
    const jlist *given = call->all.positional;
    size_t test_index = call->variant & BY_ATTRIBUTE ? 1 : 0;
    const jtext *test =
        given->count > test_index ? lks_j_need_string(c, given->items[test_index], "a test's name") : NULL;
    jarguments arguments = arguments_after(c, call, test_index + (test != NULL));
    const jlist *list = lks_j_iterate(c, call->self);
    for (size_t i = 0; i < list->count; i++) {
        jvalue subject = follow(c, list->items[i], test_index ? given->items[0] : lks_j_none(), lks_j_none());
        if (lks_j_truth(test ? lks_j_apply_test(c, test, subject, arguments) : subject) !=
            (call->variant & REJECT))
            lks_j_push(c, kept, list->items[i]);
    }
    return lks_j_sequence(J_GENERATOR, kept);
}

/* Pairs each item with what it is compared by. */
static jentry *keyed(jcontext *c, const jlist *list, jvalue case_sensitive, jvalue path) {
    jentry *entries = lks_j_allocate(c, list->count, sizeof *entries);
    for (size_t i = 0; i < list->count; i++) {
        jvalue key = follow(c, list->items[i], path, lks_j_none());
        if (key.kind == J_STRING && !lks_j_truth(case_sensitive))
            key.text = lks_j_change_case(c, key.text, J_LOWER);
        entries[i] = (jentry){key, list->items[i]};
    }
    return entries;
}

static jvalue sort(jcontext *c, const jcall *call) {
    static const jtext comma = J_LITERAL(",");
    jvalue path = call->given[2];
    if (path.kind == J_STRING && lks_j_related(c, J_IN, lks_j_string(&comma), path))
        lks_j_unsupported(c, "'sort' by several attributes is not supported");
    const jlist *list = lks_j_iterate(c, call->self);
    jentry *entries = keyed(c, list, call->given[1], path);
    /* Jinja compares lists of keys, so equal keys need no order of their own. */
    for (size_t i = 0; i < list->count; i++)
        entries[i].key = lks_j_sequence(
            J_LIST, lks_j_list_view(c, lks_j_duplicate(c, &entries[i].key, sizeof(jvalue)), 1));
    return lks_j_sequence(J_LIST, lks_j_sort(c, entries, list->count, lks_j_truth(call->given[0])));
}

static jvalue dictsort(jcontext *c, const jcall *call) {
    lks_j_need_defined(c, call->self);
    if (call->self.kind != J_DICT)
        lks_j_invalid(c, "'dictsort' needs a dict, not %s", lks_j_kind_name(call->self.kind));
    const jtext *by = call->given[1].kind == J_ABSENT ? NULL : lks_j_need_string(c, call->given[1], "by");
    if (by && !lks_j_text_among(by, "key value "))
        lks_j_invalid(c, "'dictsort' sorts by 'key' or 'value', not '%.*s'", J_SHOW(by));
    const jlist *pairs = lks_j_dict_view(c, call->self.dict, J_ITEMS);
    jentry *entries = keyed(c, pairs, call->given[0], lks_j_int(by && lks_j_text_is(by, "value")));
    return lks_j_sequence(J_LIST, lks_j_sort(c, entries, pairs->count, lks_j_truth(call->given[2])));
}

static jvalue unique(jcontext *c, const jcall *call) {
    const jlist *list = lks_j_iterate(c, call->self);
    const jentry *entries = keyed(c, list, call->given[0], call->given[1]);
    jdict *seen = lks_j_dict(c);
    for (size_t i = 0; i < list->count; i++)
        if (!lks_j_dict_find(c, seen, entries[i].key))
            lks_j_dict_set(c, seen, entries[i].key, entries[i].value);
    return lks_j_sequence(J_GENERATOR, lks_j_dict_view(c, seen, J_VALUES));
}

static jvalue extreme(jcontext *c, const jcall *call) {
    const jlist *list = lks_j_iterate(c, call->self);
    const jentry *entries = keyed(c, list, call->given[0], call->given[1]);
    size_t best = 0;
    for (size_t i = 1; i < list->count; i++)
        if (lks_j_related(c, (jrelation)call->variant, entries[i].key, entries[best].key))
            best = i;
    return list->count ? entries[best].value : lks_j_undefined(NULL);
}

const jbuiltin lks_j_sequence_filters[] = {
    {"default", default_value, "default_value boolean ", 0, 0},
    {"d", default_value, "default_value boolean ", 0, 0},
    {"length", length, "", 0, 0},
    {"count", length, "", 0, 0},
    {"list", to_list, "", 0, 0},
    {"first", first_or_last, "", 0, 0},
    {"last", first_or_last, "", 0, -1},
    {"reverse", reverse, "", 0, 0},
    {"items", items, "", 0, 0},
    {"join", join, "d attribute ", 0, 0},
    {"sum", sum, "attribute start ", 0, 0},
    {"map", map, NULL, 0, 0},
    {"select", select_items, NULL, 0, 0},
    {"reject", select_items, NULL, 0, REJECT},
    {"selectattr", select_items, NULL, 0, BY_ATTRIBUTE},
    {"rejectattr", select_items, NULL, 0, BY_ATTRIBUTE | REJECT},
    {"sort", sort, "reverse case_sensitive attribute ", 0, 0},
    {"dictsort", dictsort, "case_sensitive by reverse ", 0, 0},
    {"unique", unique, "case_sensitive attribute ", 0, 0},
    {"min", extreme, "case_sensitive attribute ", 0, J_LT},
    {"max", extreme, "case_sensitive attribute ", 0, J_GT},
    {0},
};
