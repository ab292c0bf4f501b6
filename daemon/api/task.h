/* daemon/api/task.h: what a request asks the engine for, whichever API it came through, and the readers of
 * the fields that the APIs share. A task is built off the loop. */
#ifndef LKS_DAEMON_API_TASK_H
#define LKS_DAEMON_API_TASK_H

#include "daemon/api/json_read.h"
#include "daemon/api/served_model.h"
#include "daemon/text/reply/constraint.h"

#define LKS_MOST_STOPS 256

typedef struct {
    lks_request_params params; /* max_tokens is already clamped */
    lks_buffer ids;            /* params.prompt */
    lks_buffer echo;           /* the prompt as valid UTF-8, if the reply repeats it */
    bool added_bos;            /* the first id is not in the client's text */
} lks_prompt;

typedef struct {
    const lks_served_model *model;
    lks_request_params params; /* what the next prompt added will run with */
    lks_prompt *prompts;
    size_t n_prompts, n_prompt_tokens, n_draft_tokens, n_biases;
    uint32_t n_choices; /* for each prompt */
    lks_reply_form form;
    lks_grammar grammar; /* if form.is_constrained */
    json_t *origins;     /* of the tools, as in lks_dialogue */
    lks_buffer stop_tokens;
    lks_buffer allocations; /* pointers from malloc, to which the prompts' params refer */
    bool wants_text;
    bool stream, include_usage, return_token_ids, echo;
} lks_task;

/* A greedy task with no prompts, no limit and no end tokens. */
void lks_task_init(lks_task *task, const lks_served_model *model);
void lks_task_free(lks_task *task);

/* Each of these adds a prompt that runs with task->params, and is the last of task->prompts on success.
 * `field` is where it came from. A prompt that leaves no room for a reply is a problem. */
bool lks_task_add_ids(lks_task *task, const json_t *ids, const char *field, lks_problem *problem);
/* Takes the ids and leaves the buffer empty. */
bool lks_task_add_encoded(lks_task *task, lks_buffer *ids, const char *field, lks_problem *problem);

/* Makes the replies meet the demands. It comes after lks_read_stops and before the prompts. `field` holds
 * the schema. */
bool lks_task_constrain(lks_task *task, lks_demands demands, const char *field, lks_problem *problem);

/* Appends the ids of a string, in which control tokens may be spelled. */
bool lks_encode_text(const lks_served_model *model, const json_t *text, bool add_special, lks_buffer *ids,
                     lks_problem *problem);
bool lks_encode_conversation(const lks_served_model *model, const lks_conversation *conversation,
                             const char *field, lks_buffer *ids, lks_problem *problem);
/* Appends the text of ids as valid UTF-8, with control tokens spelled out. */
bool lks_decode_ids(const lks_served_model *model, const lks_buffer *ids, lks_buffer *text,
                    lks_problem *problem);
bool lks_need_tokenizer(const lks_served_model *model, const char *field, lks_problem *problem);

/* ---- fields.c: these change task->params, so they come before the prompts ---- */

/* The fields below that all APIs name alike, and `stream`. Sampling starts from the model's defaults. */
bool lks_read_generation(lks_task *task, const json_t *object, lks_problem *problem);
/* An object whose type is text, json_object or json_schema, or NULL. *schema is borrowed, or stays NULL. */
bool lks_read_format(const json_t *format, const char *field, const json_t **schema, lks_problem *problem);
/* response_format, for a reply that has neither reasoning nor calls. */
bool lks_read_constraint(lks_task *task, const json_t *object, lks_problem *problem);
/* `name` is the API's name for the limit on generated tokens. */
bool lks_read_max_tokens(lks_task *task, const json_t *object, const char *name, lks_problem *problem);
/* temperature, top_k, top_p, min_p, seed, the penalties and logit_bias. */
bool lks_read_sampling(lks_task *task, const json_t *object, lks_problem *problem);
/* cache_salt, and cache_prompt, whose default is task->params as they are. */
bool lks_read_caching(lks_task *task, const json_t *object, lks_problem *problem);
/* Token ids that last as long as the task. */
bool lks_read_id_list(lks_task *task, const json_t *object, const char *name, const uint32_t **list,
                      size_t *count, lks_problem *problem);
/* draft_width, whose default is task->params as they are, and draft_tokens. */
bool lks_read_drafting(lks_task *task, const json_t *object, lks_problem *problem);
/* Stop strings under `name`, stop_token_ids and ignore_eos. */
bool lks_read_stops(lks_task *task, const json_t *object, const char *name, lks_problem *problem);

#endif
