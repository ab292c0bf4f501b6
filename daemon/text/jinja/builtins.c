#include "daemon/text/jinja/builtins.h"

#include <string.h>

enum { CALL_STEPS = 4 };

const jbuiltin *lks_j_builtin(const jbuiltin *table, const jtext *name) {
    for (; name->size && table->name; table++)
        if (table->name[0] == name->bytes[0] && lks_j_text_is(name, table->name))
            return table;
    return NULL;
}

const jbuiltin *lks_j_filter(const jtext *name) {
    static const jbuiltin *const tables[] = {lks_j_sequence_filters, lks_j_text_filters, lks_j_json_filters,
                                             lks_j_number_filters};
    const jbuiltin *filter = NULL;
    for (size_t i = 0; !filter && i < LKS_COUNT(tables); i++)
        filter = lks_j_builtin(tables[i], name);
    return filter;
}

jvalue lks_j_function(jcontext *c, const jbuiltin *builtin, const jtext *name, jvalue self) {
    return (jvalue){.kind = J_FUNCTION,
                    .function = lks_j_duplicate(c, &(jfunction){builtin, name, self}, sizeof(jfunction))};
}

static void bind_arguments(jcontext *c, const jbuiltin *builtin, jcall *call) {
    const jlist *positional = call->all.positional;
    size_t index = 0;
    size_t named_used = 0;
    const char *name = builtin->parameters;
    for (const char *end = NULL; (end = strchr(name, ' ')) != NULL; name = end + 1, index++) {
        jtext key = {.bytes = name, .size = (size_t)(end - name)};
        const jvalue *named = lks_j_dict_find(c, call->all.named, lks_j_string(&key));
        if (index < positional->count) {
            call->given[index] = positional->items[index];
        } else if (named) {
            call->given[index] = *named;
            named_used++;
        } else if (index < (size_t)builtin->required) {
            lks_j_invalid(c, "'%s' needs the argument '%.*s'", builtin->name, J_SHOW(&key));
        }
    }
    if (positional->count > index)
        lks_j_invalid(c, "'%s' takes at most %zu arguments, not %zu", builtin->name, index,
                      positional->count);
    if (named_used < call->all.named->count)
        lks_j_invalid(c, "'%s' got an unknown or repeated named argument", builtin->name);
}

jvalue lks_j_call_builtin(jcontext *c, const jbuiltin *builtin, jvalue self, jarguments arguments) {
    jcall call = {.self = self, .all = arguments, .variant = builtin->variant};
    lks_j_spend(c, CALL_STEPS);
    if (builtin->parameters)
        bind_arguments(c, builtin, &call);
    lks_j_enter(c); /* `map` calls filters, itself among them */
    jvalue result = builtin->run(c, &call);
    lks_j_leave(c);
    return result;
}

jvalue lks_j_apply_filter(jcontext *c, const jtext *name, jvalue self, jarguments arguments) {
    const jbuiltin *filter = lks_j_filter(name);
    if (!filter)
        lks_j_unsupported(c, "the filter '%.*s' is not supported", J_SHOW(name));
    return lks_j_call_builtin(c, filter, self, arguments);
}

jvalue lks_j_apply_test(jcontext *c, const jtext *name, jvalue self, jarguments arguments) {
    const jbuiltin *test = lks_j_builtin(lks_j_tests, name);
    if (!test)
        lks_j_unsupported(c, "the test '%.*s' is not supported", J_SHOW(name));
    return lks_j_call_builtin(c, test, self, arguments);
}
