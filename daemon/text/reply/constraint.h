/* daemon/text/reply/constraint.h: the grammar of a whole reply: free reasoning, and then JSON or calls in the
 * model's own syntax. The reader turns whatever it allows into valid values. */
#ifndef LKS_DAEMON_TEXT_REPLY_CONSTRAINT_H
#define LKS_DAEMON_TEXT_REPLY_CONSTRAINT_H

#include "daemon/text/grammar/grammar.h"
#include "daemon/text/reply/reader.h"

typedef struct {
    const json_t *schema; /* of the answer. JSON's null: any object. NULL: free text. */
    bool must_call;
    const char *tool; /* the only one that may be called, or NULL */
} lks_demands;

/* Without form->syntax, the reply is only the answer. *is_tools_fault says whose schema failed. */
bool lks_constrain_reply(lks_grammar *grammar, const lks_reply_form *form, lks_demands demands,
                         bool *is_tools_fault, lks_error *err);

#endif
