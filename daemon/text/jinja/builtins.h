/* daemon/text/jinja/builtins.h: filters, tests, methods and global functions, and how they are called. */
#ifndef LKS_DAEMON_TEXT_JINJA_BUILTINS_H
#define LKS_DAEMON_TEXT_JINJA_BUILTINS_H

#include "daemon/text/jinja/value.h"

enum { J_MAX_PARAMETERS = 4 };

typedef struct {
    jlist *positional;
    jdict *named;
} jarguments;

typedef struct {
    jvalue self;                    /* what is filtered or tested, or whose method this is */
    jvalue given[J_MAX_PARAMETERS]; /* in the order of the parameters; absent if left out */
    jarguments all;
    int variant;
} jcall;

typedef struct {
    const char *name; /* NULL ends a table */
    jvalue (*run)(jcontext *c, const jcall *call);
    const char *parameters; /* a space after each name; NULL takes any arguments, through `all` */
    int required;
    int variant; /* tells apart the builtins that share a function */
} jbuiltin;

struct jfunction {
    const jbuiltin *builtin; /* NULL for a method of Python's that is outside the subset */
    const jtext *name;
    jvalue self;
};

extern const jbuiltin lks_j_text_filters[], lks_j_number_filters[], lks_j_sequence_filters[],
    lks_j_json_filters[];
extern const jbuiltin lks_j_tests[], lks_j_string_methods[], lks_j_loop_methods[], lks_j_globals[];

/* builtins.c */
const jbuiltin *lks_j_builtin(const jbuiltin *table, const jtext *name); /* or NULL */
const jbuiltin *lks_j_filter(const jtext *name);                         /* or NULL */
jvalue lks_j_function(jcontext *c, const jbuiltin *builtin, const jtext *name, jvalue self);
jvalue lks_j_call_builtin(jcontext *c, const jbuiltin *builtin, jvalue self, jarguments arguments);
jvalue lks_j_apply_filter(jcontext *c, const jtext *name, jvalue self, jarguments arguments);
jvalue lks_j_apply_test(jcontext *c, const jtext *name, jvalue self, jarguments arguments);

/* methods.c: the method bound to its owner, or an absent value. */
jvalue lks_j_method(jcontext *c, jvalue owner, const jtext *name);

/* string_methods.c */
jlist *lks_j_split_lines(jcontext *c, const jtext *text, bool keep_ends);
jvalue lks_j_strip(jcontext *c, const jcall *call);   /* the variant has J_LEFT, J_RIGHT or both */
jvalue lks_j_replace(jcontext *c, const jcall *call); /* old, new, count */
enum { J_LEFT = 1, J_RIGHT = 2 };
const jtext *lks_j_join(jcontext *c, const jtext *separator, const jlist *items);

/* casing.c. The title filter and Python's str.title differ in where a word starts. */
typedef enum { J_LOWER, J_UPPER, J_CAPITALIZE, J_TITLE, J_TITLE_FILTER } jcasing;

const jtext *lks_j_change_case(jcontext *c, const jtext *text, jcasing casing);
bool lks_j_has_case(jcontext *c, const jtext *text, jcasing casing); /* str.islower or str.isupper */

#endif
