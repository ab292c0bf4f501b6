/* daemon/text/jinja/evaluator.h: runs a syntax tree. */
#ifndef LKS_DAEMON_TEXT_JINJA_EVALUATOR_H
#define LKS_DAEMON_TEXT_JINJA_EVALUATOR_H

#include "daemon/text/jinja/builtins.h"
#include "daemon/text/jinja/syntax.h"

/* The template, a macro's call, a block and each round of a loop have their own variables. */
typedef struct jscope jscope;

struct jscope {
    const jscope *outer;
    jdict *variables;
    const jtext *captured; /* the text of the block that this scope belongs to */
};

struct jmacro {
    const jnode *definition;
    const jscope *scope;
};

typedef enum { J_FLOW_ON, J_FLOW_BREAK, J_FLOW_CONTINUE } jflow;

/* expression.c */
jvalue lks_j_evaluate(jcontext *c, const jscope *scope, const jnode *node);

/* statement.c */
jscope *lks_j_scope(jcontext *c, const jscope *outer);
jflow lks_j_execute(jcontext *c, const jscope *scope, const jnode *first);
void lks_j_assign(jcontext *c, const jscope *scope, const jnode *target, jvalue value);
jvalue lks_j_call_macro(jcontext *c, const jmacro *macro, jarguments arguments);

/* loop.c */
jflow lks_j_execute_loop(jcontext *c, const jscope *scope, const jnode *node);
jvalue lks_j_loop_attribute(jcontext *c, jloop *loop, const jtext *name); /* or an absent value */

#endif
