/* The methods of dicts and lists, and which type has which. */
#include "daemon/text/jinja/builtins.h"

static jvalue get(jcontext *c, const jcall *call) {
    lks_j_need_hashable(c, call->given[0]);
    const jvalue *found = lks_j_dict_find(c, call->self.dict, call->given[0]);
    if (found)
        return *found;
    return call->given[1].kind == J_ABSENT ? lks_j_none() : call->given[1];
}

static jvalue view(jcontext *c, const jcall *call) {
    jkind kind = (jkind)call->variant;
    return lks_j_tainted(lks_j_sequence(kind, lks_j_dict_view(c, call->self.dict, kind)),
                         call->self.untrusted);
}

/* Nothing can change a list or a dict, so it serves as its own copy. */
static jvalue copy(jcontext *c, const jcall *call) {
    (void)c;
    return call->self;
}

static jvalue index_or_count(jcontext *c, const jcall *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list->count; i++) {
        count += lks_j_related(c, J_EQ, call->self.list->items[i], call->given[0]);
        if (count && call->variant)
            return lks_j_int((int64_t)i);
    }
    if (call->variant)
        lks_j_invalid(c, "the item is not in the %s", lks_j_kind_name(call->self.kind));
    return lks_j_int(count);
}

static const jbuiltin dict_methods[] = {
    {"get", get, "key default ", 1, 0}, {"items", view, "", 0, J_ITEMS}, {"keys", view, "", 0, J_KEYS},
    {"values", view, "", 0, J_VALUES},  {"copy", copy, "", 0, 0},        {0},
};

static const jbuiltin list_methods[] = {
    {"index", index_or_count, "value ", 1, true},
    {"count", index_or_count, "value ", 1, false},
    {"copy", copy, "", 0, 0},
    {0},
};

static const jbuiltin *methods_of(jvalue owner) {
    switch (owner.kind) {
    case J_STRING:
        return lks_j_string_methods;
    case J_DICT:
        return dict_methods;
    case J_LOOP:
        return lks_j_loop_methods;
    default:
        return lks_j_is_indexed(owner) ? list_methods : NULL;
    }
}

/* Jinja's sandbox makes these undefined, even where a dict has a key of the same name. */
static bool would_mutate(jvalue owner, const jtext *name) {
    return owner.kind == J_DICT && lks_j_text_among(name, "clear pop popitem setdefault update ");
}

jvalue lks_j_method(jcontext *c, jvalue owner, const jtext *name) {
    static const char other_string_methods[] =
        "casefold center encode expandtabs format_map isascii isidentifier isnumeric isprintable istitle "
        "ljust maketrans rjust swapcase translate zfill ";
    const jbuiltin *table = methods_of(owner);
    const jbuiltin *method = table ? lks_j_builtin(table, name) : NULL;
    if (method || (owner.kind == J_STRING && lks_j_text_among(name, other_string_methods)))
        return lks_j_function(c, method, name, owner);
    return would_mutate(owner, name) ? lks_j_undefined(name) : (jvalue){0};
}
