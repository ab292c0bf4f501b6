/* daemon/text/jinja/variables.h: turns the caller's JSON into a template's variables. */
#ifndef LKS_DAEMON_TEXT_JINJA_VARIABLES_H
#define LKS_DAEMON_TEXT_JINJA_VARIABLES_H

#include <jansson.h>

#include "daemon/text/jinja/value.h"

/* Strings are borrowed from the JSON. The context's budgets grow with the size of what is read. */
void lks_j_import_variables(jcontext *c, jdict *variables, const json_t *trusted, const json_t *request);

#endif
