/* daemon/text/grammar/schema.h: a JSON schema as a rule. Whatever the rule matches is valid, though not all
 * that is valid matches: docs/constraints.md lists the keywords and the choices. */
#ifndef LKS_DAEMON_TEXT_GRAMMAR_SCHEMA_H
#define LKS_DAEMON_TEXT_GRAMMAR_SCHEMA_H

#include "daemon/text/grammar/grammar.h"
#include "daemon/text/grammar/types.h"

/* The ways to write one property's value. Any of them may match nothing. */
typedef struct {
    lks_rule text; /* a string, without quotes or escapes */
    lks_rule json, null;
} lks_value_rules;

/* For an object that is written as one tagged parameter after another. */
typedef struct {
    const void *context;
    lks_rule (*parameter)(const void *context, const char *name, lks_value_rules value);
    const char *ending; /* of a value, which its text may not hold */
} lks_parameter_form;

/* Each fails with a line that names the keyword at fault. `types` limits those of the whole value. */
bool lks_schema_rule(lks_grammar *grammar, const json_t *schema, unsigned types, lks_rule *rule,
                     lks_error *err);
bool lks_parameters_rule(lks_grammar *grammar, const json_t *schema, const lks_parameter_form *form,
                         lks_rule *rule, lks_error *err);

#endif
