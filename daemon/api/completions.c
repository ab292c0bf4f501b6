/* POST /v1/completions */
#include <string.h>

#include "daemon/api/openai.h"
#include "daemon/text/json_write.h"
#include "proto/utf8.h"

#define DEFAULT_MAX_TOKENS 16

/* ---- Reading ---- */

static bool starts_with(const json_t *text, const char *prefix) {
    return strncmp(json_string_value(text), prefix, strlen(prefix)) == 0;
}

static bool add_text(lks_task *task, const json_t *text, bool add_special, lks_problem *problem) {
    lks_buffer ids = {0};
    bool added = lks_encode_text(task->model, text, add_special, &ids, problem) &&
                 lks_task_add_encoded(task, &ids, "prompt", problem);
    lks_buffer_free(&ids);
    if (!added || !task->echo)
        return added;
    const lks_tokenizer *tokenizer = task->model->tokenizer;
    lks_prompt *prompt = &task->prompts[task->n_prompts - 1];
    prompt->added_bos = (int32_t)prompt->params.prompt[0] == lks_tokenizer_role_id(tokenizer, LKS_ROLE_BOS) &&
                        !starts_with(text, lks_tokenizer_role_text(tokenizer, LKS_ROLE_BOS));
    return lks_buffer_append(&prompt->echo, json_string_value(text), json_string_length(text)) ||
           lks_no_memory(problem);
}

static bool add_prompt(lks_task *task, const json_t *given, bool add_special, lks_problem *problem) {
    if (json_is_string(given))
        return add_text(task, given, add_special, problem);
    if (!json_is_array(given))
        return lks_invalid(problem, "prompt",
                           "prompt must be a string, a list of token ids, or a list of either");
    if (!lks_task_add_ids(task, given, "prompt", problem))
        return false;
    lks_prompt *prompt = &task->prompts[task->n_prompts - 1];
    return !task->echo || !task->wants_text ||
           lks_decode_ids(task->model, &prompt->ids, &prompt->echo, problem);
}

static bool read_request(lks_call *call, json_t *body, lks_problem *problem) {
    lks_task *task = &call->task;
    lks_request_params *params = &task->params;
    bool add_special = true;
    params->max_tokens = DEFAULT_MAX_TOKENS;
    params->logprobs = lks_field(body, "logprobs") && !json_is_false(lks_field(body, "logprobs"));
    if (!lks_openai_read(task, body, problem) || !lks_read_bool(body, "echo", &task->echo, problem) ||
        !lks_read_bool(body, "add_special_tokens", &add_special, problem) ||
        (params->logprobs && !lks_read_count(body, "logprobs", 0, LKS_TOP_LOGPROBS, &params->n_top, problem)))
        return false;
    params->prompt_rows = task->echo && params->logprobs;
    if (!lks_read_constraint(task, body, problem))
        return false;

    const json_t *given = lks_field(body, "prompt");
    if (json_array_size(given) == 0 || json_is_number(json_array_get(given, 0)))
        return add_prompt(task, given, add_special, problem);
    for (size_t i = 0; i < json_array_size(given); i++)
        if (!add_prompt(task, json_array_get(given, i), add_special, problem))
            return false;
    return true;
}

/* ---- Logprobs ---- */

static size_t count_characters(const char *bytes, size_t size) {
    size_t count = 0;
    for (size_t i = 0; i < size; i++)
        count += ((unsigned char)bytes[i] & 0xC0) != 0x80;
    return count;
}

static bool is_utf8(const char *bytes, size_t size) {
    for (size_t at = 0, length = 0; at < size; at += length)
        if (lks_utf8_next(bytes + at, size - at, &length) != LKS_UTF8_VALID)
            return false;
    return true;
}

/* A token is named by its text, as OpenAI does. `by_id` is for one whose text is already taken. */
static void write_token_name(lks_buffer *out, const lks_served_model *model, uint32_t token, bool by_id) {
    size_t size = 0;
    const char *bytes = lks_token_bytes(model, token, &size);
    if (by_id || size == 0) {
        lks_buffer_printf(out, "\"token_id:%u\"", token);
    } else if (is_utf8(bytes, size)) {
        lks_write_string(out, bytes, size);
    } else {
        lks_buffer_puts(out, "\"bytes:");
        for (size_t i = 0; i < size; i++)
            lks_buffer_printf(out, "\\\\x%02x", (unsigned char)bytes[i]);
        lks_buffer_puts(out, "\"");
    }
}

static bool are_twins(const lks_served_model *model, uint32_t one, uint32_t other) {
    size_t size = 0, other_size = 0;
    const char *bytes = lks_token_bytes(model, one, &size),
               *other_bytes = lks_token_bytes(model, other, &other_size);
    return one != other && size == other_size && memcmp(bytes, other_bytes, size) == 0;
}

/* The alternatives and the row's own token. Keys must differ, or a reader would keep only the last. */
static void write_top(lks_buffer *out, const lks_served_model *model, const lks_row *row) {
    bool has_own = false;
    for (uint32_t i = 0; i <= row->n_top; i++) {
        bool is_extra = i == row->n_top;
        uint32_t token = is_extra ? row->token : row->top_tokens[i];
        if (is_extra && has_own)
            break;
        has_own |= token == row->token;
        bool taken = are_twins(model, token, row->token);
        for (uint32_t before = 0; before < i && token != row->token; before++)
            taken |= are_twins(model, token, row->top_tokens[before]);
        lks_buffer_puts(out, i == 0 ? "{" : ",");
        write_token_name(out, model, token, taken);
        lks_buffer_puts(out, ":");
        lks_write_float(out, is_extra ? row->logprob : row->top_logprobs[i]);
    }
    lks_buffer_puts(out, "}");
}

static void note_token(lks_choice *choice, uint32_t token, bool is_shown, bool starts_text) {
    const lks_served_model *model = choice->call->task.model;
    write_token_name(lks_next_item(&choice->lists[LKS_LIST_TOKENS]), model, token, false);
    lks_write_count(lks_next_item(&choice->lists[LKS_LIST_OFFSETS]), choice->text_offset);
    if (!is_shown || !model->tokenizer)
        return;
    size_t size = 0;
    const char *bytes = lks_tokenizer_bytes(model->tokenizer, (int32_t)token, starts_text, &size);
    choice->text_offset += count_characters(bytes, size);
}

static void note_logprobs(lks_choice *choice, const lks_row *row) {
    const lks_served_model *model = choice->call->task.model;
    const lks_prompt *prompt = choice->prompt;
    if (row->position == prompt->params.n_prompt)
        choice->text_offset = count_characters(prompt->echo.data, prompt->echo.size);
    bool is_hidden = !row->in_prompt && model->tokenizer &&
                     lks_tokenizer_is_special(model->tokenizer, (int32_t)row->token);
    note_token(choice, row->token, !is_hidden, row->in_prompt && row->position == 1 && prompt->added_bos);
    lks_write_float(lks_next_item(&choice->lists[LKS_LIST_LOGPROBS]), row->logprob);
    write_top(lks_next_item(&choice->lists[LKS_LIST_TOP]), model, row);
}

/* ---- Writing ---- */

static void write_content(lks_call *call, lks_choice *choice) {
    lks_buffer *out = &call->out;
    for (lks_reply_event news; lks_reply_next(&choice->reader.reply, &news);)
        lks_buffer_append(&choice->text, news.bytes, news.size);
    lks_buffer_puts(out, "\"text\":");
    lks_write_string(out, choice->text.data, choice->text.size);
    if (!choice->prompt->params.logprobs) {
        lks_buffer_puts(out, ",\"logprobs\":null,");
        return;
    }
    lks_write_list(out, ",\"logprobs\":{\"tokens\":", &choice->lists[LKS_LIST_TOKENS]);
    lks_write_list(out, ",\"token_logprobs\":", &choice->lists[LKS_LIST_LOGPROBS]);
    lks_write_list(out, ",\"top_logprobs\":", &choice->lists[LKS_LIST_TOP]);
    lks_write_list(out, ",\"text_offset\":", &choice->lists[LKS_LIST_OFFSETS]);
    lks_buffer_puts(out, "},");
}

static void begin(lks_call *call) {
    lks_openai_begin(call, "cmpl-", "text_completion");
    for (size_t i = 0; call->task.echo && i < call->n_choices; i++) {
        lks_choice *choice = &call->choices[i];
        const lks_prompt *prompt = choice->prompt;
        lks_buffer_append(&choice->text, prompt->echo.data, prompt->echo.size);
        if (!prompt->params.logprobs)
            continue;
        /* Nothing comes before the first token, so it has no row. */
        note_token(choice, prompt->params.prompt[0], !prompt->added_bos, true);
        lks_buffer_puts(&choice->lists[LKS_LIST_LOGPROBS], "null");
        lks_buffer_puts(&choice->lists[LKS_LIST_TOP], "null");
    }
}

static void event(lks_call *call, lks_choice *choice, const lks_row *row) {
    if (row && choice->prompt->params.logprobs)
        note_logprobs(choice, row);
    lks_openai_event(call, choice, row, write_content);
}

static void end(lks_call *call) {
    lks_openai_end(call, write_content);
}

const lks_dialect lks_completions_dialect = {.read = read_request,
                                             .begin = begin,
                                             .event = event,
                                             .end = end,
                                             .abort = lks_openai_abort,
                                             .keep_alive = lks_openai_keep_alive};
