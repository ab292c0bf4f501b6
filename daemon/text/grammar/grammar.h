/* daemon/text/grammar/grammar.h: a context-free grammar over bytes. Once it is finished it never changes, so
 * any number of replies may follow it. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_GRAMMAR_H
#define LKS_DAEMON_TEXT_GRAMMAR_GRAMMAR_H

#include <stdint.h>

#include "proto/buffer.h"
#include "proto/error.h"

#define LKS_UNBOUNDED UINT32_MAX

typedef uint32_t lks_rule;
enum { LKS_NEVER, LKS_EMPTY }; /* the rules that match no text, and only the empty one */

typedef enum {
    LKS_NODE_EMPTY,
    LKS_NODE_BYTES,
    LKS_NODE_BOTH,
    LKS_NODE_EITHER,
    LKS_NODE_REPEAT
} lks_node_kind;

typedef struct {
    uint8_t kind;
    bool is_live;  /* some text matches it */
    bool is_plain; /* it repeats a rule that takes every character of a plain token (lexicon.h) */
    lks_rule first, second;
    uint32_t least, most; /* a byte's value, or the count of repeats */
} lks_node;

/* Starts zeroed. When it runs out of room, new rules are LKS_NEVER, and lks_grammar_finish says so. */
typedef struct {
    lks_buffer nodes;
    lks_rule root; /* LKS_NEVER until it is finished */
    bool is_full;
    size_t work; /* that its schemas have taken to compile */
} lks_grammar;

static inline lks_node *lks_node_of(const lks_grammar *grammar, lks_rule rule) {
    return (lks_node *)(void *)grammar->nodes.data + rule;
}

lks_rule lks_bytes(lks_grammar *grammar, unsigned least, unsigned most);
lks_rule lks_literal(lks_grammar *grammar, const char *bytes, size_t size);
lks_rule lks_word(lks_grammar *grammar, const char *text);
lks_rule lks_both(lks_grammar *grammar, lks_rule first, lks_rule second);
lks_rule lks_either(lks_grammar *grammar, lks_rule first, lks_rule second);
lks_rule lks_maybe(lks_grammar *grammar, lks_rule rule);
lks_rule lks_repeat(lks_grammar *grammar, lks_rule rule, uint32_t least, uint32_t most);
lks_rule lks_repeat_plain(lks_grammar *grammar, lks_rule rule, uint32_t least, uint32_t most);
/* Any one of the texts, which it sorts. They share their beginnings, so thousands cost little to follow. */
lks_rule lks_one_of(lks_grammar *grammar, lks_buffer *texts, size_t count);

lks_rule lks_chain(lks_grammar *grammar, const lks_rule *rules, size_t count);
#define LKS_CHAIN(grammar, ...)                                                                              \
    lks_chain(grammar, (const lks_rule[]){__VA_ARGS__},                                                      \
              sizeof((const lks_rule[]){__VA_ARGS__}) / sizeof(lks_rule))

/* A rule that may be used before it is defined. A rule may not come back to itself before its first byte,
 * unless nothing follows it there. */
lks_rule lks_declare(lks_grammar *grammar);
void lks_define(lks_grammar *grammar, lks_rule declared, lks_rule rule);

bool lks_grammar_finish(lks_grammar *grammar, lks_rule root, lks_error *err);
void lks_grammar_free(lks_grammar *grammar);

#endif
