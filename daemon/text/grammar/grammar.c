#include "daemon/text/grammar/grammar.h"

#include <stdlib.h>
#include <string.h>

#define MOST_NODES 500000
#define MOST_PASSES 500

static size_t count_nodes(const lks_grammar *grammar) {
    return grammar->nodes.size / sizeof(lks_node);
}

static lks_rule add(lks_grammar *grammar, lks_node node) {
    static const lks_node fixed[] = {
        [LKS_NEVER] = {.kind = LKS_NODE_EITHER}, [LKS_EMPTY] = {.is_live = true}};
    if (grammar->nodes.size == 0)
        lks_buffer_append(&grammar->nodes, fixed, sizeof fixed);
    grammar->is_full |= count_nodes(grammar) >= MOST_NODES;
    if (grammar->is_full || !lks_buffer_append(&grammar->nodes, &node, sizeof node))
        return LKS_NEVER;
    return (lks_rule)count_nodes(grammar) - 1;
}

lks_rule lks_bytes(lks_grammar *grammar, unsigned least, unsigned most) {
    return least > most ? LKS_NEVER
                        : add(grammar, (lks_node){.kind = LKS_NODE_BYTES, .least = least, .most = most});
}

lks_rule lks_both(lks_grammar *grammar, lks_rule first, lks_rule second) {
    if (first == LKS_NEVER || second == LKS_EMPTY)
        return first;
    if (second == LKS_NEVER || first == LKS_EMPTY)
        return second;
    return add(grammar, (lks_node){.kind = LKS_NODE_BOTH, .first = first, .second = second});
}

lks_rule lks_either(lks_grammar *grammar, lks_rule first, lks_rule second) {
    if (first == LKS_NEVER || second == LKS_NEVER)
        return first == LKS_NEVER ? second : first;
    return add(grammar, (lks_node){.kind = LKS_NODE_EITHER, .first = first, .second = second});
}

lks_rule lks_maybe(lks_grammar *grammar, lks_rule rule) {
    return lks_either(grammar, rule, LKS_EMPTY);
}

lks_rule lks_chain(lks_grammar *grammar, const lks_rule *rules, size_t count) {
    lks_rule rest = LKS_EMPTY;
    while (count > 0)
        rest = lks_both(grammar, rules[--count], rest);
    return rest;
}

lks_rule lks_literal(lks_grammar *grammar, const char *bytes, size_t size) {
    lks_rule rest = LKS_EMPTY;
    while (size-- > 0)
        rest = lks_both(grammar, lks_bytes(grammar, (uint8_t)bytes[size], (uint8_t)bytes[size]), rest);
    return rest;
}

lks_rule lks_word(lks_grammar *grammar, const char *text) {
    return lks_literal(grammar, text, strlen(text));
}

lks_rule lks_repeat(lks_grammar *grammar, lks_rule rule, uint32_t least, uint32_t most) {
    if (least > most)
        return LKS_NEVER;
    return add(grammar, (lks_node){.kind = LKS_NODE_REPEAT, .first = rule, .least = least, .most = most});
}

lks_rule lks_repeat_plain(lks_grammar *grammar, lks_rule rule, uint32_t least, uint32_t most) {
    lks_rule repeated = lks_repeat(grammar, rule, least, most);
    if (repeated != LKS_NEVER)
        lks_node_of(grammar, repeated)->is_plain = true;
    return repeated;
}

static size_t shared_bytes(const lks_buffer *a, const lks_buffer *b, size_t from) {
    while (from < a->size && from < b->size && a->data[from] == b->data[from])
        from++;
    return from;
}

static int compare_texts(const void *left, const void *right) {
    const lks_buffer *a = left, *b = right;
    size_t at = shared_bytes(a, b, 0);
    return (at < a->size ? (uint8_t)a->data[at] : -1) - (at < b->size ? (uint8_t)b->data[at] : -1);
}

/* The texts agree before `from`. A branch at depth d takes d^2 / 2 bytes of them, which bounds the stack. */
static lks_rule branch_out(lks_grammar *grammar, const lks_buffer *texts, size_t count, size_t from) {
    size_t fork = shared_bytes(&texts[0], &texts[count - 1], from), first = 0;
    while (first < count && texts[first].size == fork)
        first++;
    lks_rule branches = first > 0 ? LKS_EMPTY : LKS_NEVER;
    for (size_t end = first; first < count; first = end) {
        while (end < count && texts[end].data[fork] == texts[first].data[fork])
            end++;
        branches = lks_either(grammar, branches, branch_out(grammar, texts + first, end - first, fork));
    }
    return fork > from ? lks_both(grammar, lks_literal(grammar, texts[0].data + from, fork - from), branches)
                       : branches;
}

lks_rule lks_one_of(lks_grammar *grammar, lks_buffer *texts, size_t count) {
    if (count == 0)
        return LKS_NEVER;
    qsort(texts, count, sizeof *texts, compare_texts);
    return branch_out(grammar, texts, count, 0);
}

lks_rule lks_declare(lks_grammar *grammar) {
    return add(grammar, (lks_node){.kind = LKS_NODE_EITHER});
}

void lks_define(lks_grammar *grammar, lks_rule declared, lks_rule rule) {
    if (declared != LKS_NEVER)
        lks_node_of(grammar, declared)->first = rule;
}

static bool is_live(const lks_grammar *grammar, const lks_node *node) {
    bool first = lks_node_of(grammar, node->first)->is_live,
         second = lks_node_of(grammar, node->second)->is_live;
    return node->kind == LKS_NODE_BOTH     ? first && second
           : node->kind == LKS_NODE_EITHER ? first || second
           : node->kind == LKS_NODE_REPEAT ? first || node->least == 0
                                           : true;
}

/* An automaton enters only live rules, so whatever it has taken can be completed. */
static bool can_match(lks_grammar *grammar, lks_rule rule) {
    bool has_changed = true;
    for (unsigned pass = 0; has_changed && pass < MOST_PASSES; pass++) {
        has_changed = false;
        for (lks_rule each = 0; each < count_nodes(grammar); each++) {
            lks_node *node = lks_node_of(grammar, each);
            if (!node->is_live && is_live(grammar, node))
                node->is_live = has_changed = true;
        }
    }
    return rule < count_nodes(grammar) && lks_node_of(grammar, rule)->is_live;
}

bool lks_grammar_finish(lks_grammar *grammar, lks_rule root, lks_error *err) {
    if (grammar->nodes.failed)
        return lks_fail(err, LKS_ENOMEM, "out of memory for the schema");
    if (grammar->is_full)
        return lks_fail(err, LKS_EUNSUPPORTED, "the schema is too large: it needs over %d rules", MOST_NODES);
    if (!can_match(grammar, root))
        return lks_fail(err, LKS_EINVAL, "the schema allows no value that can be written");
    grammar->root = root;
    return true;
}

void lks_grammar_free(lks_grammar *grammar) {
    lks_buffer_free(&grammar->nodes);
    *grammar = (lks_grammar){0};
}
