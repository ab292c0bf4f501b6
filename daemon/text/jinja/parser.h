/* daemon/text/jinja/parser.h: what the parsers of statements and of expressions share. */
#ifndef LKS_DAEMON_TEXT_JINJA_PARSER_H
#define LKS_DAEMON_TEXT_JINJA_PARSER_H

#include "daemon/text/jinja/lexer.h"
#include "daemon/text/jinja/syntax.h"

typedef struct {
    jcontext *c;
    const jtoken *token; /* the next one */
    bool in_loop;
    int mentioned; /* the J_TAKES flags of the names seen in this macro */
} jparser;

/* A spelling is that of a word or a symbol. */
bool lks_j_token_is(const jtoken *token, const char *spelling);
bool lks_j_accept(jparser *p, const char *spelling);
void lks_j_expect(jparser *p, const char *spelling);
const jtext *lks_j_expect_word(jparser *p);
void lks_j_unexpected(jparser *p, const char *wanted) __attribute__((noreturn));
/* A node on the line of the last token read. */
jnode *lks_j_node(jparser *p, jnode_kind kind, jnode *subject);
/* Adds node to a list through its tail pointer, and returns the new tail. */
jnode **lks_j_append(jnode **tail, jnode *node);

typedef jnode *jrule(jparser *p);

jnode *lks_j_parse_expression(jparser *p);
jnode *lks_j_parse_or(jparser *p); /* an expression that stops at `if` */
/* One element, or a tuple if there is a comma. */
jnode *lks_j_parse_tuple(jparser *p, jrule *element);
/* Elements with commas between them, up to and with the closer. */
jnode *lks_j_parse_items(jparser *p, jrule *element, const char *closer);
/* The part of a filter after its bar. */
jnode *lks_j_parse_filter(jparser *p, jnode *subject);

#endif
