/* daemon/text/jinja/syntax.h: the syntax tree. Each kind lists the fields that it uses. */
#ifndef LKS_DAEMON_TEXT_JINJA_SYNTAX_H
#define LKS_DAEMON_TEXT_JINJA_SYNTAX_H

#include "daemon/text/jinja/value.h"

typedef enum {
    /* Expressions */
    J_NODE_CONSTANT,    /* constant */
    J_NODE_NAME,        /* name; as a macro's parameter, its default is the subject */
    J_NODE_LIST,        /* items */
    J_NODE_TUPLE,       /* items */
    J_NODE_DICT,        /* items: a key, its value, a key, ... */
    J_NODE_ATTRIBUTE,   /* subject.name */
    J_NODE_ITEM,        /* subject[operand] */
    J_NODE_SLICE,       /* subject[items], of which there are three */
    J_NODE_CALL,        /* subject(items) */
    J_NODE_FILTER,      /* subject | name(items) */
    J_NODE_TEST,        /* subject is name(items) */
    J_NODE_KEYWORD,     /* the argument name=subject */
    J_NODE_SPREAD,      /* the argument *subject, or **subject if variant is set */
    J_NODE_NOT,         /* subject */
    J_NODE_SIGN,        /* +subject, or -subject if variant is set */
    J_NODE_OPERATION,   /* subject and operand; variant is a joperator */
    J_NODE_COMPARISON,  /* subject, then items, each a relation */
    J_NODE_RELATION,    /* operand; variant is a jrelation */
    J_NODE_LOGIC,       /* subject or operand, or `and` if variant is set */
    J_NODE_CONDITIONAL, /* subject if condition else otherwise */
    J_NODE_FUNCTION,    /* a macro: name, parameters in items, body; variant has J_TAKES flags */
    J_NODE_CAPTURED,    /* stands for the text of a block, as the subject of the block's filters */
    /* Statements */
    J_NODE_PRINT, /* subject */
    J_NODE_IF,    /* condition, body, otherwise; an elif is an `otherwise` with variant set */
    J_NODE_FOR,   /* for operand in subject if condition: body, otherwise */
    J_NODE_SET,   /* operand = subject */
    J_NODE_BLOCK, /* subject filters the text of body; that is assigned to operand, or else printed */
    J_NODE_SCOPE, /* items, each an assignment, then body */
    J_NODE_BREAK,
    J_NODE_CONTINUE,
} jnode_kind;

/* The special variables that a macro's body mentions, and that it therefore accepts. */
enum { J_TAKES_VARARGS = 1, J_TAKES_KWARGS = 2, J_TAKES_CALLER = 4 };

typedef struct jnode jnode;

struct jnode {
    jnode_kind kind;
    int line, variant;
    jvalue constant;
    const jtext *name;
    jnode *subject, *operand, *condition, *items, *body, *otherwise;
    jnode *next; /* within items or a body */
};

/* Returns the first statement, or NULL for an empty template. */
const jnode *lks_j_parse(jcontext *c, const char *source, size_t size);

#endif
