/* The for statement and its `loop` variable. */
#include "daemon/text/jinja/evaluator.h"

/* A loop's `if` is asked about an item only when that is needed, as in Jinja: it may read a namespace
 * that the body sets. */
struct jloop {
    const jnode *node;
    const jscope *scope;
    const jlist *source;
    size_t examined; /* how much of the source */
    jvalue *items;   /* those that passed */
    size_t count, index;
    jlist *last_changed;
    size_t position;
};

static bool passes(jcontext *c, const jloop *loop, jvalue item) {
    jregion region = lks_j_region_begin(c);
    const jscope *scope = lks_j_scope(c, loop->scope);
    lks_j_assign(c, scope, loop->node->operand, item);
    bool passed = lks_j_truth(lks_j_evaluate(c, scope, loop->node->condition));
    lks_j_region_end(c, region);
    return passed;
}

static bool has_item(jcontext *c, jloop *loop, size_t index) {
    while (index >= loop->count && loop->examined < loop->source->count) {
        jvalue item = loop->source->items[loop->examined++];
        if (passes(c, loop, item))
            loop->items[loop->count++] = item;
    }
    return index < loop->count;
}

static jloop *begin_loop(jcontext *c, const jscope *scope, const jnode *node) {
    const jlist *source = lks_j_iterate(c, lks_j_evaluate(c, scope, node->subject));
    jloop loop = {.node = node, .scope = scope, .source = source, .position = c->position};
    loop.items = node->condition ? lks_j_allocate(c, source->count, sizeof(jvalue)) : source->items;
    loop.count = loop.examined = node->condition ? 0 : source->count;
    return lks_j_duplicate(c, &loop, sizeof loop);
}

jflow lks_j_execute_loop(jcontext *c, const jscope *scope, const jnode *node) {
    static const jtext name = J_LITERAL("loop");
    jregion whole = lks_j_region_begin(c);
    jloop *loop = begin_loop(c, scope, node);
    bool finished_a_round = false; /* Jinja runs `else` if every round ended in break or continue, too. */
    jflow flow = J_FLOW_ON;
    for (size_t index = 0; flow != J_FLOW_BREAK && has_item(c, loop, index); index++) {
        jregion round = lks_j_region_begin(c);
        const jscope *inner = lks_j_scope(c, scope);
        loop->index = index;
        lks_j_assign(c, inner, node->operand, loop->items[index]);
        lks_j_dict_set(c, inner->variables, lks_j_string(&name), (jvalue){.kind = J_LOOP, .loop = loop});
        flow = lks_j_execute(c, inner, node->body);
        finished_a_round |= flow == J_FLOW_ON;
        lks_j_region_end(c, round);
    }
    flow = finished_a_round ? J_FLOW_ON : lks_j_execute(c, lks_j_scope(c, scope), node->otherwise);
    lks_j_region_end(c, whole);
    return flow;
}

jvalue lks_j_loop_attribute(jcontext *c, jloop *loop, const jtext *name) {
    size_t index = loop->index;
    if (lks_j_text_among(name, "index0 index "))
        return lks_j_int((int64_t)index + lks_j_text_is(name, "index"));
    if (lks_j_text_is(name, "first"))
        return lks_j_bool(index == 0);
    if (lks_j_text_is(name, "last"))
        return lks_j_bool(!has_item(c, loop, index + 1));
    if (lks_j_text_is(name, "previtem"))
        return index ? loop->items[index - 1] : lks_j_undefined(name);
    if (lks_j_text_is(name, "nextitem"))
        return has_item(c, loop, index + 1) ? loop->items[index + 1] : lks_j_undefined(name);
    if (lks_j_text_among(name, "depth0 depth "))
        return lks_j_int(lks_j_text_is(name, "depth"));
    if (lks_j_text_among(name, "length revindex revindex0 ")) {
        has_item(c, loop, SIZE_MAX);
        size_t passed = lks_j_text_is(name, "length") ? 0 : index + lks_j_text_is(name, "revindex0");
        return lks_j_int((int64_t)(loop->count - passed));
    }
    return lks_j_method(c, (jvalue){.kind = J_LOOP, .loop = loop}, name);
}

static jvalue cycle(jcontext *c, const jcall *call) {
    const jlist *choices = call->all.positional;
    if (!choices->count)
        lks_j_invalid(c, "'cycle' needs an argument");
    return choices->items[call->self.loop->index % choices->count];
}

static jvalue changed(jcontext *c, const jcall *call) {
    jloop *loop = call->self.loop;
    if (loop->last_changed && lks_j_equal(c, lks_j_sequence(J_TUPLE, loop->last_changed),
                                          lks_j_sequence(J_TUPLE, call->all.positional)))
        return lks_j_bool(false);
    loop->last_changed = call->all.positional;
    lks_j_note_change(c, loop->position);
    return lks_j_bool(true);
}

const jbuiltin lks_j_loop_methods[] = {{"cycle", cycle, NULL, 0, 0}, {"changed", changed, NULL, 0, 0}, {0}};
