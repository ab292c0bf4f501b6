/* daemon/api/conversation.h: a conversation, in any API, as the model's chat template wants it.
 * A format never changes once it is open, so any number of threads may use it. */
#ifndef LKS_DAEMON_API_CONVERSATION_H
#define LKS_DAEMON_API_CONVERSATION_H

#include "daemon/api/fitting.h"
#include "daemon/text/jinja/template.h"
#include "daemon/text/reply/syntax.h"

typedef struct {
    lks_template *compiled; /* NULL if it cannot be used; `error` then says why */
    lks_error error;
    lks_template_habits habits;
    lks_syntax syntax;
    const lks_tokenizer *tokenizer;
} lks_chat_format;

typedef struct {
    /* Objects with a role (system, user, assistant or tool) and a string as content, and what else the
     * template may read, such as tool_calls. */
    json_t *messages;
    json_t *tools;     /* function tools in OpenAI's form, or NULL */
    json_t *variables; /* more for the template, or NULL */
    json_t *opening;   /* a string with which the reply has begun, or NULL */
    bool add_generation_prompt;
} lks_conversation;

/* Never fails: a format that cannot be used fails each conversation instead. tokenizer is borrowed. */
void lks_chat_format_open(lks_chat_format *format, const lks_buffer *source, const lks_tokenizer *tokenizer);
void lks_chat_format_close(lks_chat_format *format);
/* The caller frees *ids. Nothing in the conversation becomes a control token. */
bool lks_chat_format_encode(const lks_chat_format *format, const lks_conversation *conversation,
                            int32_t **ids, size_t *n_ids, lks_error *err);

#endif
