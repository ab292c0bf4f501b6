/* POST /v1/chat/completions */
#include "daemon/api/json_write.h"
#include "daemon/api/openai.h"

static bool read_logprobs(lks_request_params *params, const json_t *body, lks_problem *problem) {
    if (!lks_read_bool(body, "logprobs", &params->logprobs, problem) ||
        !lks_read_count(body, "top_logprobs", 0, LKS_TOP_LOGPROBS, &params->n_top, problem))
        return false;
    return params->logprobs || params->n_top == 0 ||
           lks_invalid(problem, "top_logprobs", "top_logprobs needs \"logprobs\": true");
}

static bool read_request(lks_call *call, json_t *body, lks_problem *problem) {
    lks_task *task = &call->task;
    task->starts_text = true;
    if (json_is_true(lks_field(body, "echo")))
        return lks_blame(problem, "echo", LKS_EUNSUPPORTED, "echo is supported only by /v1/completions");
    lks_buffer ids = {0};
    bool ok = lks_openai_read(task, body, problem) && read_logprobs(&task->params, body, problem) &&
              lks_openai_encode_chat(task->model, body, &ids, problem) &&
              lks_task_add_encoded(task, &ids, "messages", problem);
    lks_buffer_free(&ids);
    return ok;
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

static void write_content(lks_call *call, lks_choice *choice) {
    lks_buffer *out = &call->out, *logprobs = &choice->lists[LKS_LIST_LOGPROBS];
    lks_buffer_puts(out, call->task.stream ? "\"delta\":{" : "\"message\":{");
    lks_buffer_puts(out, choice->is_announced ? "\"content\":" : "\"role\":\"assistant\",\"content\":");
    lks_write_string(out, choice->text.data, choice->text.size);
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
