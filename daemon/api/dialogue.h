/* daemon/api/dialogue.h: a request for the next turn of a conversation, which all three chat APIs are read
 * into. It is built off the loop, while the request's JSON is alive. */
#ifndef LKS_DAEMON_API_DIALOGUE_H
#define LKS_DAEMON_API_DIALOGUE_H

#include "daemon/api/task.h"

typedef struct {
    lks_conversation conversation; /* its members are owned */
    json_t *origins;               /* by a tool's name: "custom", and "namespace" with the "name" within it */
    lks_demands demands;
    const char *messages_field, *format_field;
    bool hides_tools, takes_one_call;
    bool is_raw; /* the reply is not parsed */

    /* The message that is being gathered. */
    const char *role;
    lks_buffer text, reasoning;
    json_t *calls, *call_id;
    bool is_out_of_memory; /* shows when it is encoded */
} lks_dialogue;

/* Reads an API's fields into a dialogue. */
typedef bool lks_dialogue_reader(lks_dialogue *dialogue, json_t *body, lks_problem *problem);

/* Adds the dialogue's prompt, and sets how replies are read and constrained. */
bool lks_task_add_dialogue(lks_task *task, lks_dialogue_reader *read, json_t *body, lks_problem *problem);
/* Only appends the prompt's ids. */
bool lks_encode_dialogue(const lks_served_model *model, lks_dialogue_reader *read, json_t *body,
                         lks_buffer *ids, lks_problem *problem);

/* ---- For the readers. What one role says in a row becomes one message, except for system messages. ---- */

/* role is a string literal. Pieces of text are parted by an empty line. */
void lks_dialogue_speak(lks_dialogue *dialogue, const char *role);
void lks_dialogue_add_text(lks_dialogue *dialogue, const char *text, size_t size);
void lks_dialogue_add_reasoning(lks_dialogue *dialogue, const json_t *text);
/* Takes the arguments. */
void lks_dialogue_add_call(lks_dialogue *dialogue, const json_t *id, const char *name, json_t *arguments);
/* Its text follows. */
void lks_dialogue_begin_result(lks_dialogue *dialogue, const json_t *id);
void lks_dialogue_end_message(lks_dialogue *dialogue);
/* If the last message is the assistant's text, the reply goes on from it. */
void lks_dialogue_continue_last(lks_dialogue *dialogue);

/* A function in OpenAI's form, which it takes. `custom` is the definition of a tool that takes free text. */
void lks_dialogue_add_function(lks_dialogue *dialogue, json_t *function);
void lks_dialogue_add_custom(lks_dialogue *dialogue, const char *name, const json_t *custom);
/* Takes the value. */
void lks_dialogue_note_origin(lks_dialogue *dialogue, const char *tool, const char *key, json_t *value);
void lks_dialogue_set_variable(lks_dialogue *dialogue, const char *name, json_t *value);
/* effort may be NULL. "none" and "minimal" turn thinking off, and others turn it on. */
void lks_dialogue_set_effort(lks_dialogue *dialogue, json_t *effort);
/* OpenAI's tool_choice and parallel_tool_calls. It comes after the tools. */
bool lks_dialogue_read_choice(lks_dialogue *dialogue, const json_t *body, lks_problem *problem);

/* On the wire, arguments are JSON in a string, and templates want the object. Anything else is left as it
 * came. The caller releases the result. */
json_t *lks_unquote_arguments(json_t *arguments);

lks_dialogue_reader lks_read_chat_request, lks_read_responses_request, lks_read_messages_request;

#endif
