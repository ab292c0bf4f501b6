#include "daemon/text/jinja/evaluator.h"

static jvalue look_up(jcontext *c, const jscope *scope, const jtext *name) {
    for (; scope; scope = scope->outer) {
        const jvalue *value = lks_j_dict_find(c, scope->variables, lks_j_string(name));
        if (value)
            return *value;
        lks_j_spend(c, 1);
    }
    const jbuiltin *global = lks_j_builtin(lks_j_globals, name);
    return global ? lks_j_function(c, global, name, lks_j_none()) : lks_j_undefined(name);
}

static jlist *evaluate_items(jcontext *c, const jscope *scope, const jnode *first) {
    jlist *list = lks_j_list(c, 0);
    for (const jnode *item = first; item; item = item->next)
        lks_j_push(c, list, lks_j_evaluate(c, scope, item));
    return list;
}

static jvalue evaluate_dict(jcontext *c, const jscope *scope, const jnode *node) {
    const jlist *items = evaluate_items(c, scope, node->items);
    jdict *dict = lks_j_dict(c);
    for (size_t i = 0; i < items->count; i += 2)
        lks_j_dict_set(c, dict, items->items[i], items->items[i + 1]);
    return lks_j_mapping(J_DICT, dict);
}

static void add_named(jcontext *c, jdict *named, jvalue name, jvalue value) {
    const jtext *text = lks_j_need_string(c, name, "an argument's name");
    if (lks_j_dict_find(c, named, name))
        lks_j_invalid(c, "the argument '%.*s' is given twice", J_SHOW(text));
    lks_j_dict_set(c, named, name, value);
}

static void spread(jcontext *c, jarguments arguments, jvalue value, bool named) {
    if (named && value.kind != J_DICT)
        lks_j_invalid(c, "** needs a dict, not %s", lks_j_kind_name(value.kind));
    const jlist *items = lks_j_iterate(c, value);
    for (size_t i = 0; i < items->count; i++) {
        if (named)
            add_named(c, arguments.named, items->items[i], value.dict->entries[i].value);
        else
            lks_j_push(c, arguments.positional, items->items[i]);
    }
}

static jarguments evaluate_arguments(jcontext *c, const jscope *scope, const jnode *first) {
    jarguments arguments = {lks_j_list(c, 0), lks_j_dict(c)};
    for (const jnode *item = first; item; item = item->next) {
        if (item->kind == J_NODE_KEYWORD)
            add_named(c, arguments.named, lks_j_string(item->name), lks_j_evaluate(c, scope, item->subject));
        else if (item->kind == J_NODE_SPREAD)
            spread(c, arguments, lks_j_evaluate(c, scope, item->subject), item->variant);
        else
            lks_j_push(c, arguments.positional, lks_j_evaluate(c, scope, item));
    }
    return arguments;
}

static jvalue evaluate_call(jcontext *c, const jscope *scope, const jnode *node) {
    jvalue subject = lks_j_evaluate(c, scope, node->subject);
    jarguments arguments = evaluate_arguments(c, scope, node->items);
    if (node->kind == J_NODE_FILTER)
        return lks_j_apply_filter(c, node->name, subject, arguments);
    if (node->kind == J_NODE_TEST)
        return lks_j_apply_test(c, node->name, subject, arguments);
    if (subject.kind == J_MACRO)
        return lks_j_call_macro(c, subject.macro, arguments);
    lks_j_need_defined(c, subject);
    if (subject.kind != J_FUNCTION)
        lks_j_invalid(c, "%s is not callable", lks_j_kind_name(subject.kind));
    const jfunction *function = subject.function;
    if (!function->builtin)
        lks_j_unsupported(c, "the method '%.*s' is not supported", J_SHOW(function->name));
    return lks_j_call_builtin(c, function->builtin, function->self, arguments);
}

static jvalue evaluate_comparison(jcontext *c, const jscope *scope, const jnode *node) {
    jvalue left = lks_j_evaluate(c, scope, node->subject);
    for (const jnode *link = node->items; link; link = link->next) {
        jvalue right = lks_j_evaluate(c, scope, link->operand);
        if (!lks_j_related(c, (jrelation)link->variant, left, right))
            return lks_j_bool(false);
        left = right;
    }
    return lks_j_bool(true);
}

static jvalue evaluate_on_subject(jcontext *c, const jscope *scope, const jnode *node) {
    jvalue subject = lks_j_evaluate(c, scope, node->subject);
    switch (node->kind) {
    case J_NODE_ATTRIBUTE:
        return lks_j_attribute(c, subject, node->name);
    case J_NODE_ITEM:
        return lks_j_item(c, subject, lks_j_evaluate(c, scope, node->operand));
    case J_NODE_SLICE: {
        const jvalue *bounds = evaluate_items(c, scope, node->items)->items;
        return lks_j_slice(c, subject, bounds[0], bounds[1], bounds[2]);
    }
    case J_NODE_NOT:
        return lks_j_bool(!lks_j_truth(subject));
    case J_NODE_SIGN:
        return lks_j_signed(c, subject, node->variant);
    case J_NODE_LOGIC:
        return lks_j_truth(subject) == node->variant ? lks_j_evaluate(c, scope, node->operand) : subject;
    default:
        return lks_j_operate(c, (joperator)node->variant, subject, lks_j_evaluate(c, scope, node->operand));
    }
}

static jvalue evaluate_node(jcontext *c, const jscope *scope, const jnode *node) {
    switch (node->kind) {
    case J_NODE_CONSTANT:
        return node->constant;
    case J_NODE_NAME:
        return look_up(c, scope, node->name);
    case J_NODE_LIST:
    case J_NODE_TUPLE:
        return lks_j_sequence(node->kind == J_NODE_LIST ? J_LIST : J_TUPLE,
                              evaluate_items(c, scope, node->items));
    case J_NODE_DICT:
        return evaluate_dict(c, scope, node);
    case J_NODE_CALL:
    case J_NODE_FILTER:
    case J_NODE_TEST:
        return evaluate_call(c, scope, node);
    case J_NODE_COMPARISON:
        return evaluate_comparison(c, scope, node);
    case J_NODE_CONDITIONAL:
        return lks_j_evaluate(c, scope,
                              lks_j_truth(lks_j_evaluate(c, scope, node->condition)) ? node->subject
                                                                                     : node->otherwise);
    case J_NODE_FUNCTION:
        return (jvalue){.kind = J_MACRO, .macro = lks_j_duplicate(c, &(jmacro){node, scope}, sizeof(jmacro))};
    case J_NODE_CAPTURED:
        return lks_j_string(scope->captured);
    default:
        return evaluate_on_subject(c, scope, node);
    }
}

jvalue lks_j_evaluate(jcontext *c, const jscope *scope, const jnode *node) {
    int outer_line = c->line;
    c->line = node->line;
    lks_j_enter(c);
    jvalue value = evaluate_node(c, scope, node);
    lks_j_leave(c);
    c->line = outer_line;
    return value;
}
