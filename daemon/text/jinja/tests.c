/* What can follow `is`. */
#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/print.h"

#define KIND(kind) (1 << (kind))

enum {
    NUMBERS = KIND(J_BOOL) | KIND(J_INT) | KIND(J_FLOAT),
    /* Jinja asks only for a length and subscripts, which dicts and undefined values have too. */
    SEQUENCES =
        KIND(J_UNDEFINED) | KIND(J_STRING) | KIND(J_LIST) | KIND(J_TUPLE) | KIND(J_RANGE) | KIND(J_DICT),
    ITERABLES = SEQUENCES | KIND(J_KEYS) | KIND(J_VALUES) | KIND(J_ITEMS) | KIND(J_GENERATOR) | KIND(J_LOOP),
    CALLABLES = KIND(J_UNDEFINED) | KIND(J_LOOP) | KIND(J_MACRO) | KIND(J_FUNCTION),
};

static jvalue has_kind(jcontext *c, const jcall *call) {
    (void)c;
    return lks_j_bool(call->variant & KIND(call->self.kind));
}

static jvalue is_boolean(jcontext *c, const jcall *call) {
    (void)c;
    return lks_j_bool(call->self.kind == J_BOOL && call->self.integer == call->variant);
}

static jvalue related(jcontext *c, const jcall *call) {
    return lks_j_bool(lks_j_related(c, (jrelation)call->variant, call->self, call->given[0]));
}

static jvalue same_as(jcontext *c, const jcall *call) {
    jvalue other = call->given[0];
    if (call->self.kind != other.kind || other.kind == J_UNDEFINED)
        return lks_j_bool(false);
    return lks_j_bool(other.kind <= J_STRING ? lks_j_equal(c, call->self, other)
                                             : call->self.list == other.list);
}

static jvalue has_remainder(jcontext *c, const jcall *call) {
    jvalue divisor = call->given[0].kind == J_ABSENT ? lks_j_int(2) : call->given[0];
    return lks_j_bool(
        lks_j_equal(c, lks_j_operate(c, J_MODULO, call->self, divisor), lks_j_int(call->variant)));
}

static jvalue has_case(jcontext *c, const jcall *call) {
    return lks_j_bool(lks_j_has_case(c, lks_j_to_text(c, call->self), (jcasing)call->variant));
}

static jvalue names_builtin(jcontext *c, const jcall *call) {
    const jtext *name = lks_j_to_text(c, call->self);
    return lks_j_bool((call->variant ? lks_j_filter(name) : lks_j_builtin(lks_j_tests, name)) != NULL);
}

const jbuiltin lks_j_tests[] = {
    {"defined", has_kind, "", 0, ~KIND(J_UNDEFINED)},
    {"undefined", has_kind, "", 0, KIND(J_UNDEFINED)},
    {"none", has_kind, "", 0, KIND(J_NONE)},
    {"string", has_kind, "", 0, KIND(J_STRING)},
    {"mapping", has_kind, "", 0, KIND(J_DICT)},
    {"boolean", has_kind, "", 0, KIND(J_BOOL)},
    {"integer", has_kind, "", 0, KIND(J_INT)},
    {"float", has_kind, "", 0, KIND(J_FLOAT)},
    {"number", has_kind, "", 0, NUMBERS},
    {"sequence", has_kind, "", 0, SEQUENCES},
    {"iterable", has_kind, "", 0, ITERABLES},
    {"callable", has_kind, "", 0, CALLABLES},
    {"true", is_boolean, "", 0, true},
    {"false", is_boolean, "", 0, false},
    {"equalto", related, "other ", 1, J_EQ},
    {"eq", related, "other ", 1, J_EQ},
    {"==", related, "other ", 1, J_EQ},
    {"ne", related, "other ", 1, J_NE},
    {"!=", related, "other ", 1, J_NE},
    {"lessthan", related, "other ", 1, J_LT},
    {"lt", related, "other ", 1, J_LT},
    {"<", related, "other ", 1, J_LT},
    {"le", related, "other ", 1, J_LE},
    {"<=", related, "other ", 1, J_LE},
    {"greaterthan", related, "other ", 1, J_GT},
    {"gt", related, "other ", 1, J_GT},
    {">", related, "other ", 1, J_GT},
    {"ge", related, "other ", 1, J_GE},
    {">=", related, "other ", 1, J_GE},
    {"in", related, "seq ", 1, J_IN},
    {"sameas", same_as, "other ", 1, 0},
    {"even", has_remainder, "", 0, 0},
    {"odd", has_remainder, "", 0, 1},
    {"divisibleby", has_remainder, "num ", 1, 0},
    {"lower", has_case, "", 0, J_LOWER},
    {"upper", has_case, "", 0, J_UPPER},
    {"filter", names_builtin, "", 0, true},
    {"test", names_builtin, "", 0, false},
    {0},
};
