/* daemon/api/fitting.h: rewrites messages that a chat template would refuse, drop or move. A message is
 * changed only where it stands, so the start of a prompt stays the same from turn to turn. */
#ifndef LKS_DAEMON_API_FITTING_H
#define LKS_DAEMON_API_FITTING_H

#include <jansson.h>
#include <stdbool.h>

typedef enum {
    LKS_SYSTEM_NOWHERE,
    LKS_SYSTEM_FIRST, /* one system message, at the start */
    LKS_SYSTEM_ANYWHERE,
} lks_system_support;

typedef struct {
    lks_system_support system;
    bool moves_system;   /* to the last user message, so that every turn would be read anew */
    bool ignores_tools;  /* so they are described in the messages */
    bool takes_one_call; /* in a message */
    bool refuses_user_after_tool;
    bool needs_object_arguments;
    bool needs_short_ids; /* of nine letters and digits */
} lks_template_habits;

/* tools may be NULL. The caller releases the result, which is NULL if memory ran out. Calls may change in
 * place. */
json_t *lks_fit_messages(json_t *messages, const json_t *tools, const lks_template_habits *habits);

#endif
