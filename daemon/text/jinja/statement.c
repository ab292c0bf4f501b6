#include "daemon/text/jinja/evaluator.h"
#include "daemon/text/jinja/print.h"

jscope *lks_j_scope(jcontext *c, const jscope *outer) {
    return lks_j_duplicate(c, &(jscope){.outer = outer, .variables = lks_j_dict(c)}, sizeof(jscope));
}

static void unpack(jcontext *c, const jscope *scope, const jnode *targets, jvalue value) {
    const jlist *items = lks_j_iterate(c, value);
    size_t count = 0;
    for (const jnode *target = targets; target; target = target->next)
        count++;
    if (count != items->count)
        lks_j_invalid(c, "cannot unpack %zu values into %zu variables", items->count, count);
    const jvalue *item = items->items;
    for (const jnode *target = targets; target; target = target->next)
        lks_j_assign(c, scope, target, *item++);
}

void lks_j_assign(jcontext *c, const jscope *scope, const jnode *target, jvalue value) {
    lks_j_enter(c);
    if (target->kind == J_NODE_TUPLE) {
        unpack(c, scope, target->items, value);
    } else if (target->kind == J_NODE_ATTRIBUTE) {
        jvalue owner = lks_j_evaluate(c, scope, target->subject);
        if (owner.kind != J_NAMESPACE)
            lks_j_invalid(c, "cannot set '%.*s' on %s, only on a namespace", J_SHOW(target->name),
                          lks_j_kind_name(owner.kind));
        lks_j_dict_set(c, owner.dict, lks_j_string(target->name), value);
    } else {
        lks_j_dict_set(c, scope->variables, lks_j_string(target->name), value);
    }
    lks_j_leave(c);
}

static jflow execute_if(jcontext *c, const jscope *scope, const jnode *branch) {
    while (!lks_j_truth(lks_j_evaluate(c, scope, branch->condition))) {
        branch = branch->otherwise;
        if (!branch || branch->kind != J_NODE_IF || !branch->variant)
            return lks_j_execute(c, scope, branch);
    }
    return lks_j_execute(c, scope, branch->body);
}

static jflow execute_block(jcontext *c, const jscope *scope, const jnode *node) {
    jscope *inner = lks_j_scope(c, scope);
    size_t start = c->output.size;
    jflow flow = lks_j_execute(c, inner, node->body);
    inner->captured = lks_j_take(c, start);
    if (flow != J_FLOW_ON)
        return flow;
    jvalue value = lks_j_evaluate(c, inner, node->subject);
    if (node->operand)
        lks_j_assign(c, scope, node->operand, value);
    else
        lks_j_write_value(c, value);
    return J_FLOW_ON;
}

static jflow execute_scope(jcontext *c, const jscope *scope, const jnode *node) {
    const jscope *inner = lks_j_scope(c, scope);
    for (const jnode *assignment = node->items; assignment; assignment = assignment->next)
        lks_j_assign(c, inner, assignment->operand, lks_j_evaluate(c, scope, assignment->subject));
    return lks_j_execute(c, inner, node->body);
}

static void execute_print(jcontext *c, const jscope *scope, const jnode *node) {
    jregion region = lks_j_region_begin(c);
    lks_j_write_value(c, lks_j_evaluate(c, scope, node->subject));
    lks_j_region_end(c, region);
}

static jflow execute_node(jcontext *c, const jscope *scope, const jnode *node) {
    switch (node->kind) {
    case J_NODE_IF:
        return execute_if(c, scope, node);
    case J_NODE_FOR:
        return lks_j_execute_loop(c, scope, node);
    case J_NODE_BLOCK:
        return execute_block(c, scope, node);
    case J_NODE_SCOPE:
        return execute_scope(c, scope, node);
    case J_NODE_BREAK:
        return J_FLOW_BREAK;
    case J_NODE_CONTINUE:
        return J_FLOW_CONTINUE;
    case J_NODE_SET:
        lks_j_assign(c, scope, node->operand, lks_j_evaluate(c, scope, node->subject));
        return J_FLOW_ON;
    default:
        execute_print(c, scope, node);
        return J_FLOW_ON;
    }
}

jflow lks_j_execute(jcontext *c, const jscope *scope, const jnode *first) {
    int outer_line = c->line;
    jflow flow = J_FLOW_ON;
    lks_j_enter(c);
    for (const jnode *node = first; node && flow == J_FLOW_ON; node = node->next) {
        c->line = node->line;
        flow = execute_node(c, scope, node);
    }
    lks_j_leave(c);
    c->line = outer_line;
    return flow;
}

static void bind_parameters(jcontext *c, const jscope *scope, const jnode *definition, jarguments arguments) {
    static const jtext varargs = J_LITERAL("varargs");
    const jlist *positional = arguments.positional;
    size_t used = 0;
    for (const jnode *parameter = definition->items; parameter; parameter = parameter->next)
        if (used < positional->count)
            lks_j_assign(c, scope, parameter, positional->items[used++]);
    if (definition->variant & J_TAKES_VARARGS) {
        jlist *rest = lks_j_list_view(c, positional->items + used, positional->count - used);
        if (!lks_j_dict_find(c, scope->variables, lks_j_string(&varargs)))
            lks_j_dict_set(c, scope->variables, lks_j_string(&varargs), lks_j_sequence(J_TUPLE, rest));
    } else if (used < positional->count) {
        lks_j_invalid(c, "'%.*s' takes at most %zu arguments, not %zu", J_SHOW(definition->name), used,
                      positional->count);
    }
}

static bool accepts(jcontext *c, const jnode *definition, jvalue name) {
    for (const jnode *parameter = definition->items; parameter; parameter = parameter->next)
        if (lks_j_related(c, J_EQ, lks_j_string(parameter->name), name))
            return true;
    return (definition->variant & J_TAKES_CALLER) && lks_j_text_is(name.text, "caller");
}

static void bind_named(jcontext *c, const jscope *scope, const jnode *definition, const jdict *named) {
    static const jtext kwargs = J_LITERAL("kwargs");
    jdict *rest = lks_j_dict(c);
    for (size_t i = 0; i < named->count; i++) {
        jentry entry = named->entries[i];
        if (accepts(c, definition, entry.key) && !lks_j_dict_find(c, scope->variables, entry.key))
            lks_j_dict_set(c, scope->variables, entry.key, entry.value);
        else if (definition->variant & J_TAKES_KWARGS)
            lks_j_dict_set(c, rest, entry.key, entry.value);
        else
            lks_j_invalid(c, "'%.*s' takes no argument '%.*s'", J_SHOW(definition->name),
                          J_SHOW(entry.key.text));
    }
    if ((definition->variant & J_TAKES_KWARGS) && !accepts(c, definition, lks_j_string(&kwargs)))
        lks_j_dict_set(c, scope->variables, lks_j_string(&kwargs), lks_j_mapping(J_DICT, rest));
}

jvalue lks_j_call_macro(jcontext *c, const jmacro *macro, jarguments arguments) {
    const jnode *definition = macro->definition;
    const jscope *scope = lks_j_scope(c, macro->scope);
    bind_parameters(c, scope, definition, arguments);
    bind_named(c, scope, definition, arguments.named);
    for (const jnode *parameter = definition->items; parameter; parameter = parameter->next)
        if (!lks_j_dict_find(c, scope->variables, lks_j_string(parameter->name)))
            lks_j_assign(c, scope, parameter,
                         parameter->subject ? lks_j_evaluate(c, scope, parameter->subject)
                                            : lks_j_undefined(parameter->name));
    size_t start = c->output.size;
    lks_j_execute(c, scope, definition->body);
    return lks_j_string(lks_j_take(c, start));
}
