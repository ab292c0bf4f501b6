/* A byte for the route and a byte for the model's template. Then sections: the body, and what the model
 * writes. The target plays the part of daemon/api/call.c, and all that the route sends must be JSON. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/api/call.h"
#include "tests/fuzz/masks.h"
#include "tests/fuzz/vocabulary.h"
#include "worker/format/file.h"

#define MOST_TOKENS 120
#define MOST_CHOICES 2

static const lks_served_model *model_for(uint8_t choice) {
    static const char *const templates[] = {
        "tests/jinja/templates/smollm2.jinja",   "tests/jinja/templates/qwen3.jinja",
        "tests/jinja/templates/llama-3.1.jinja", "tests/jinja/templates/mistral-nemo.jinja",
        "tests/serving/templates/xml.jinja",     "tests/serving/templates/named.jinja",
        "worker/format/deepseek4.jinja",         NULL /* and no tokenizer */};
    static struct {
        lks_vocabulary vocabulary;
        lks_engine_model facts;
        lks_served_model served;
    } models[LKS_COUNT(templates)];
    size_t i = choice % LKS_COUNT(templates);
    if (models[i].served.name)
        return &models[i].served;
    lks_error err;
    char path[PATH_MAX];
    if (templates[i]) {
        models[i].vocabulary = byte_vocabulary(true);
        snprintf(path, sizeof path, "%s/%s", LKS_SOURCE_FOLDER, templates[i]);
        CHECK(lks_file_read_text(path, &models[i].vocabulary.chat_template, &err));
    }
    models[i].facts = (lks_engine_model){.vocab = 288, .context = 2048, .vocabulary = &models[i].vocabulary};
    CHECK(lks_served_model_open(&models[i].served, "fuzz", &models[i].facts, &err));
    return &models[i].served;
}

static void check_json(const char *text, size_t size) {
    lks_error err;
    json_t *value = lks_parse_json(text, size, &err);
    /* These are valid JSON, which our parser does not take. */
    CHECK(value || strstr(err.text, "NUL byte in object key") || strstr(err.text, "real number overflow") ||
          strstr(err.text, "nested"));
    json_decref(value);
}

static void check_events(const lks_buffer *stream) {
    for (const char *line = stream->data, *end; line && (end = strchr(line, '\n')); line = end + 1)
        if (strncmp(line, "data: {", strlen("data: {")) == 0)
            check_json(strchr(line, '{'), (size_t)(end - strchr(line, '{')));
        else
            CHECK(line == end || strncmp(line, "event: ", strlen("event: ")) == 0 ||
                  strcmp(line, "data: [DONE]\n\n") == 0);
}

static void send_row(lks_choice *choice, uint32_t position, uint32_t token, bool in_prompt) {
    static const uint32_t top_tokens[LKS_TOP_LOGPROBS] = {'a', 0xC3, END_TOKEN, 287};
    static const float numbers[288] = {-0.5f};
    lks_row row = {.position = position,
                   .token = token,
                   .in_prompt = in_prompt,
                   .is_stop = !in_prompt && token == END_TOKEN,
                   .n_top = choice->prompt->params.n_top,
                   .top_tokens = top_tokens,
                   .top_logprobs = numbers,
                   .logits = numbers};
    if (!in_prompt)
        lks_choice_read(choice, &row);
    choice->call->dialect->event(choice->call, choice, &row);
}

/* Bytes 0x80 to 0x8F, which start no character, stand for the tokens past the bytes. */
static uint32_t take_free_token(span *written) {
    if (written->size == 0)
        return END_TOKEN;
    uint32_t byte = take_byte(written);
    return byte >= 0x80 && byte < 0x90 ? byte - 0x80 + END_TOKEN : byte;
}

static void generate(lks_choice *choice, span written) {
    const lks_task *task = &choice->call->task;
    const lks_request_params *params = &choice->prompt->params;
    for (uint32_t at = 1; params->prompt_rows && at < params->n_prompt && at < MOST_TOKENS; at++)
        send_row(choice, at, params->prompt[at], true);
    while (choice->end == LKS_END_NOT_YET) {
        uint32_t token = task->form.is_constrained ? 0 : take_free_token(&written);
        if (choice->n_generated == params->max_tokens || choice->n_generated == MOST_TOKENS ||
            (task->form.is_constrained && !take_allowed_token(&choice->follower, &written, &token))) {
            choice->end = LKS_END_LENGTH;
            lks_choice_read(choice, NULL);
            choice->call->dialect->event(choice->call, choice, NULL);
            return;
        }
        if (token == END_TOKEN)
            choice->end = LKS_END_TOKEN;
        send_row(choice, (uint32_t)params->n_prompt + choice->n_generated++, token, false);
    }
}

static void answer(lks_call *call, span written) {
    static const uint32_t end_token = END_TOKEN;
    const lks_task *task = &call->task;
    lks_choice choices[MOST_CHOICES];
    const size_t n_choices = task->n_prompts * task->n_choices;
    call->choices = choices, call->n_choices = n_choices;
    for (size_t i = 0; i < n_choices; i++) {
        choices[i] =
            (lks_choice){.call = call,
                         .index = i,
                         .prompt = &task->prompts[i / task->n_choices],
                         .follower = {&task->grammar, &task->model->lexicon, &end_token, .n_end_tokens = 1}};
        CHECK(lks_reader_init(&choices[i].reader, &task->form));
    }
    if (call->dialect->begin)
        call->dialect->begin(call);
    for (size_t i = 0; i < n_choices; i++)
        generate(&choices[i], written);
    if (call->dialect->end)
        call->dialect->end(call);
    for (size_t i = 0; i < n_choices; i++)
        lks_choice_free(&choices[i]);
    call->choices = NULL;
    CHECK(!call->out.failed);
    if (!task->stream)
        check_json(call->out.data, call->out.size);
    else if (call->dialect != &lks_logits_dialect)
        check_events(&call->out);
}

static void run(span input) {
    static const lks_dialect *const dialects[] = {
        &lks_chat_dialect,         &lks_responses_dialect, &lks_messages_dialect,   &lks_completions_dialect,
        &lks_count_tokens_dialect, &lks_tokenize_dialect,  &lks_detokenize_dialect, &lks_logits_dialect};
    lks_call call = {.dialect = dialects[take_byte(&input) % LKS_COUNT(dialects)],
                     .id = "0123456789abcdef01234567"};
    lks_task_init(&call.task, model_for(take_byte(&input)));
    span text = take_section(&input);
    json_t *body = lks_parse_json(text.data, text.size, NULL);
    bool was_read =
        json_is_object(body) && accepted(call.dialect->read(&call, body, &call.problem), &call.problem.error);
    json_decref(body); /* a task may not point into it */
    if (was_read && call.task.n_prompts * call.task.n_choices <= MOST_CHOICES)
        answer(&call, input);
    lks_task_free(&call.task);
    lks_buffer *buffers[] = {&call.out, &call.headers, &call.trailers, &call.envelope};
    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        lks_buffer_free(buffers[i]);
}

const fuzz_target request_target = {"request", .run = run};
