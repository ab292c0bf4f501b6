/* POST /v1/chat/completions */
#include "daemon/api/dialogue.h"
#include "daemon/api/openai.h"
#include "daemon/text/json_write.h"

static bool read_logprobs(lks_request_params *params, const json_t *body, lks_problem *problem) {
    if (!lks_read_bool(body, "logprobs", &params->logprobs, problem) ||
        !lks_read_count(body, "top_logprobs", 0, LKS_TOP_LOGPROBS, &params->n_top, problem))
        return false;
    return params->logprobs || params->n_top == 0 ||
           lks_invalid(problem, "top_logprobs", "top_logprobs needs \"logprobs\": true");
}

static bool read_request(lks_call *call, json_t *body, lks_problem *problem) {
    lks_task *task = &call->task;
    if (json_is_true(lks_field(body, "echo")))
        return lks_blame(problem, "echo", LKS_EUNSUPPORTED, "echo is supported only by /v1/completions");
    return lks_openai_read(task, body, problem) && read_logprobs(&task->params, body, problem) &&
           lks_task_add_dialogue(task, lks_read_chat_request, body, problem);
}

/* Leaves the object open. */
static void write_logprob(lks_buffer *out, const lks_served_model *model, uint32_t token, float logprob) {
    size_t size = 0;
    const char *bytes = lks_token_bytes(model, token, &size);
    lks_buffer_puts(out, "{\"token\":");
    lks_write_string(out, bytes, size);
    lks_buffer_puts(out, ",\"logprob\":");
    lks_write_float(out, logprob);
    lks_buffer_puts(out, ",\"bytes\":[");
    for (size_t i = 0; i < size; i++) {
        lks_buffer_puts(out, i > 0 ? "," : "");
        lks_write_count(out, (unsigned char)bytes[i]);
    }
    lks_buffer_puts(out, "]");
}

static void note_logprobs(lks_buffer *out, const lks_served_model *model, const lks_row *row) {
    write_logprob(out, model, row->token, row->logprob);
    lks_buffer_puts(out, ",\"top_logprobs\":[");
    for (uint32_t i = 0; i < row->n_top; i++) {
        lks_buffer_puts(out, i > 0 ? "," : "");
        write_logprob(out, model, row->top_tokens[i], row->top_logprobs[i]);
        lks_buffer_puts(out, "}");
    }
    lks_buffer_puts(out, "]}");
}

/* The two lists that chat's logprobs leave free. */
enum { REASONING = LKS_LIST_TOKENS, CALLS = LKS_LIST_TOP };

/* A call whole, or what a stream has not yet had of it. */
static void note_call(lks_choice *choice, const lks_part *part, bool is_new, const char *arguments,
                      size_t size) {
    const lks_task *task = &choice->call->task;
    bool is_custom = lks_is_custom_call(task, part);
    const char *type = is_custom ? "custom" : "function";
    lks_buffer *out = lks_next_item(&choice->lists[CALLS]);
    lks_buffer_puts(out, "{");
    if (task->stream)
        lks_buffer_printf(out, "\"index\":%zu,", part->call_index);
    if (is_new && lks_buffer_printf(out, "\"type\":\"%s\",\"id\":", type))
        lks_write_part_id(out, "call_", choice, part);
    lks_buffer_printf(out, "%s\"%s\":{", is_new ? "," : "", type);
    if (is_new && lks_buffer_puts(out, "\"name\":"))
        lks_write_text(out, part->name.data);
    lks_buffer_printf(out, "%s\"%s\":", is_new ? "," : "", is_custom ? "input" : "arguments");
    if (is_custom)
        lks_write_custom_input(out, part);
    else
        lks_write_string(out, arguments, size);
    lks_buffer_puts(out, "}}");
}

/* A call's first piece has its name and its first bytes. One to a custom tool waits until it is whole. */
static void gather_news(lks_choice *choice) {
    for (lks_reply_event news; lks_reply_next(&choice->reader.reply, &news);) {
        const lks_part *part = news.part;
        bool is_custom = lks_is_custom_call(&choice->call->task, part);
        if (part->kind != LKS_PART_CALL)
            lks_buffer_append(part->kind == LKS_PART_TEXT ? &choice->text : &choice->lists[REASONING],
                              news.bytes, news.size);
        else if (news.change == (is_custom ? LKS_PART_CLOSES : LKS_PART_GROWS))
            note_call(choice, part, is_custom || news.bytes == part->text.data, news.bytes, news.size);
    }
}

/* Leaves the object open. */
static void write_message(lks_call *call, lks_choice *choice) {
    lks_buffer *out = &call->out, *reasoning = &choice->lists[REASONING], *calls = &choice->lists[CALLS];
    gather_news(choice);
    lks_buffer_puts(out, call->task.stream ? "\"delta\":{" : "\"message\":{");
    lks_buffer_puts(out, choice->is_announced ? "\"content\":" : "\"role\":\"assistant\",\"content\":");
    if (choice->text.size == 0 && (calls->size > 0 || (call->task.stream && reasoning->size > 0)))
        lks_buffer_puts(out, "null");
    else
        lks_write_string(out, choice->text.data, choice->text.size);
    if (reasoning->size > 0 && lks_buffer_puts(out, ",\"reasoning_content\":"))
        lks_write_string(out, reasoning->data, reasoning->size);
    out->failed |= reasoning->failed || calls->failed;
    lks_buffer_truncate(reasoning, 0);
    if (calls->size > 0)
        lks_write_list(out, ",\"tool_calls\":", calls);
}

static void write_content(lks_call *call, lks_choice *choice) {
    lks_buffer *out = &call->out, *logprobs = &choice->lists[LKS_LIST_LOGPROBS];
    write_message(call, choice);
    if (logprobs->size == 0 && !logprobs->failed) {
        lks_buffer_puts(out, "},\"logprobs\":null,");
        return;
    }
    lks_write_list(out, "},\"logprobs\":{\"content\":", logprobs);
    lks_buffer_puts(out, "},");
}

static void begin(lks_call *call) {
    lks_openai_begin(call, "chatcmpl-", call->task.stream ? "chat.completion.chunk" : "chat.completion");
    for (size_t i = 0; i < call->n_choices; i++)
        lks_openai_event(call, &call->choices[i], NULL, write_content);
}

static void event(lks_call *call, lks_choice *choice, const lks_row *row) {
    if (row && choice->prompt->params.logprobs)
        note_logprobs(lks_next_item(&choice->lists[LKS_LIST_LOGPROBS]), call->task.model, row);
    lks_openai_event(call, choice, row, write_content);
}

static void end(lks_call *call) {
    lks_openai_end(call, write_content);
}

const lks_dialect lks_chat_dialect = {.read = read_request,
                                      .begin = begin,
                                      .event = event,
                                      .end = end,
                                      .abort = lks_openai_abort,
                                      .keep_alive = lks_openai_keep_alive};
