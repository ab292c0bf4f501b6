/* daemon/api/openai.h: what the Completions and Chat Completions formats share. */
#ifndef LKS_DAEMON_API_OPENAI_H
#define LKS_DAEMON_API_OPENAI_H

#include "daemon/api/writing.h"

/* The uses of lks_choice.lists. Logprobs take the first four, in either format's way. */
enum { LKS_LIST_LOGPROBS, LKS_LIST_TOKENS, LKS_LIST_TOP, LKS_LIST_OFFSETS, LKS_LIST_IDS };

/* Writes the members of a choice that hold its text and logprobs, each with a comma after it, and empties the
 * lists that it used. */
typedef void lks_openai_content(lks_call *call, lks_choice *choice);

/* Reads the fields that both routes have. It comes before the prompts. */
bool lks_openai_read(lks_task *task, const json_t *body, lks_problem *problem);
void lks_openai_begin(lks_call *call, const char *id_prefix, const char *object);
/* Notes a generated token and, in a stream, writes a chunk with all that the choice has gathered. */
void lks_openai_event(lks_call *call, lks_choice *choice, const lks_row *row, lks_openai_content *content);
void lks_openai_end(lks_call *call, lks_openai_content *content);
void lks_openai_abort(lks_call *call, const lks_problem *problem);
void lks_openai_keep_alive(lks_call *call);

#endif
