/* daemon/text/reply/syntax.h: how a model marks its reasoning and its tool calls.
 *
 * A marker that the vocabulary has as a control token counts only as that token. So the reader and the
 * grammars see such a token as LKS_MARK, which no UTF-8 holds, and then its spelling. */
#ifndef LKS_DAEMON_TEXT_REPLY_SYNTAX_H
#define LKS_DAEMON_TEXT_REPLY_SYNTAX_H

#include "daemon/text/grammar/lexicon.h"
#include "daemon/text/tokenizer/tokenizer.h"

#define LKS_MARK "\xFF"

typedef enum {
    LKS_CALLS_BARE,   /* Llama 3: the reply is {"name": ..., "parameters": ...} */
    LKS_CALLS_HERMES, /* Qwen: such an object within <tool_call> */
    LKS_CALLS_XML,    /* Qwen3-Coder: <function=NAME> and <parameter=NAME> within <tool_call> */
    LKS_CALLS_LIST,   /* Mistral: [TOOL_CALLS], then a list of objects */
    LKS_CALLS_NAMED,  /* later Mistrals: [TOOL_CALLS]NAME[ARGS]{...} */
    LKS_CALLS_DSML,   /* DeepSeek V4 */
} lks_call_style;

typedef char lks_marker[48]; /* empty if the model has none */

typedef struct {
    const lks_tokenizer *tokenizer;
    lks_call_style style;
    bool is_said_to_think; /* by its template, and not just by its vocabulary */
    lks_marker think, think_end;
    lks_marker calls, calls_end;
    lks_marker function, function_end, parameter, parameter_end; /* of XML and DSML */
    lks_marker call_id, arguments;                               /* of Mistral */
} lks_syntax;

/* The style that a chat template writes. */
lks_call_style lks_find_call_style(const char *template_source);
void lks_syntax_init(lks_syntax *syntax, const lks_tokenizer *tokenizer, const char *template_source,
                     lks_call_style style);

bool lks_is_marker(const lks_tokenizer *tokenizer, int32_t token);
/* Appends marked bytes as a reply shows them: a marker as its spelling, or as nothing if it is special. */
void lks_append_unmarked(const lks_tokenizer *tokenizer, lks_buffer *out, const char *bytes, size_t size);
/* Control tokens other than markers are left out, so no grammar allows them. False if memory ran out. */
bool lks_fill_lexicon(lks_lexicon *lexicon, const lks_tokenizer *tokenizer, uint32_t vocab);

typedef enum { LKS_THOUGHT_POSSIBLE, LKS_THOUGHT_BEGUN, LKS_THOUGHT_OVER } lks_thought;

/* Where the end of a prompt leaves the reply. */
lks_thought lks_thought_after(const lks_syntax *syntax, const uint32_t *prompt, size_t n_prompt);

#endif
