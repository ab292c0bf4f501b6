#include "daemon/api/task.h"

#include <stdlib.h>

#include "daemon/text/output.h"

/* The engine copies a prompt and its lists for each choice, so a small body could claim gigabytes. */
#define MOST_SEQUENCES 1024
#define MOST_PROMPT_TOKENS (1u << 24)
#define MOST_ECHOED_LOGPROBS (1u << 23)

void lks_task_init(lks_task *task, const lks_served_model *model) {
    *task = (lks_task){.model = model,
                       .n_choices = 1,
                       .form = {.tokenizer = model->tokenizer},
                       .params = {.max_tokens = UINT32_MAX, .sampling = LKS_SAMPLING_GREEDY}};
}

void lks_task_free(lks_task *task) {
    for (size_t i = 0; i < task->n_prompts; i++) {
        lks_buffer_free(&task->prompts[i].ids);
        lks_buffer_free(&task->prompts[i].echo);
    }
    free(task->prompts);
    for (size_t i = 0; i < task->allocations.size / sizeof(void *); i++)
        free(((void **)task->allocations.data)[i]);
    lks_buffer_free(&task->allocations);
    lks_buffer_free(&task->stop_tokens);
    lks_stops_free(&task->form.stops);
    json_decref(task->form.tools);
    json_decref(task->origins);
    lks_grammar_free(&task->grammar);
}

static bool check_list(const lks_task *task, size_t count, const char *field, lks_problem *problem) {
    return count * task->n_choices <= MOST_PROMPT_TOKENS ||
           lks_invalid(problem, field, "a request may have at most %u entries of %s over all its choices",
                       MOST_PROMPT_TOKENS, field);
}

static bool check_prompt(const lks_task *task, size_t n_ids, const char *field, lks_problem *problem) {
    uint32_t context = task->model->facts->context;
    if (n_ids == 0)
        return lks_invalid(problem, field, "%s has no tokens, and at least one is needed", field);
    if (n_ids + (task->params.max_tokens > 0) > context) {
        problem->n_prompt = n_ids, problem->context = context;
        return lks_blame(problem, field, LKS_ECONTEXT,
                         "the maximum context length is %u tokens, but the prompt has %zu tokens%s", context,
                         n_ids, n_ids == context ? ", which leaves no room for a reply" : "");
    }
    if (task->params.prompt_rows && task->params.logprobs &&
        (task->n_prompt_tokens + n_ids) * task->n_choices * (task->params.n_top + 1) > MOST_ECHOED_LOGPROBS)
        return lks_invalid(problem, field, "a request may echo at most %u logprobs, alternatives included",
                           MOST_ECHOED_LOGPROBS);
    if ((task->n_prompts + 1) * task->n_choices > MOST_SEQUENCES)
        return lks_invalid(problem, field, "a request may have at most %d choices over all its prompts",
                           MOST_SEQUENCES);
    if ((task->n_prompt_tokens + n_ids) * task->n_choices > MOST_PROMPT_TOKENS)
        return lks_invalid(problem, field, "a request may have at most %u prompt tokens over all its choices",
                           MOST_PROMPT_TOKENS);
    return check_list(task, task->n_draft_tokens + task->params.n_draft_tokens, "draft_tokens", problem) &&
           check_list(task, task->n_biases + task->params.n_logit_bias, "logit_bias", problem);
}

static bool make_room(lks_task *task, lks_problem *problem) {
    lks_prompt *prompts = realloc(task->prompts, (task->n_prompts + 1) * sizeof *prompts);
    if (!prompts)
        return lks_no_memory(problem);
    task->prompts = prompts;
    return true;
}

bool lks_task_add_encoded(lks_task *task, lks_buffer *ids, const char *field, lks_problem *problem) {
    size_t n_ids = ids->size / sizeof(uint32_t);
    if (!check_prompt(task, n_ids, field, problem) || !make_room(task, problem))
        return false;
    lks_prompt *prompt = &task->prompts[task->n_prompts++];
    *prompt = (lks_prompt){.params = task->params, .ids = *ids};
    *ids = (lks_buffer){0};
    prompt->params.prompt = (const uint32_t *)prompt->ids.data;
    prompt->params.n_prompt = n_ids;
    uint32_t room = task->model->facts->context - (uint32_t)n_ids;
    if (prompt->params.max_tokens > room)
        prompt->params.max_tokens = room;
    task->n_prompt_tokens += n_ids;
    task->n_draft_tokens += task->params.n_draft_tokens;
    task->n_biases += task->params.n_logit_bias;
    return true;
}

bool lks_task_add_ids(lks_task *task, const json_t *ids, const char *field, lks_problem *problem) {
    lks_buffer read = {0};
    bool added = lks_read_ids(ids, field, task->model->facts->vocab, &read, problem) &&
                 lks_task_add_encoded(task, &read, field, problem);
    lks_buffer_free(&read);
    return added;
}

bool lks_task_constrain(lks_task *task, lks_demands demands, const char *field, lks_problem *problem) {
    const lks_buffer *ends = &task->model->end_tokens;
    bool is_tools_fault = false;
    if (!lks_need_tokenizer(task->model, field, problem))
        return false;
    if (ends->size == 0)
        return lks_blame(problem, field, LKS_EUNSUPPORTED, "%s: the model has no token that ends a reply",
                         field);
    if (!lks_constrain_reply(&task->grammar, &task->form, demands, &is_tools_fault, &problem->error)) {
        field = is_tools_fault ? "tools" : field;
        return lks_blame(problem, field, problem->error.code, "%s: %s", field, problem->error.text);
    }
    task->form.is_constrained = true;
    task->form.is_calls_or_text = demands.schema != NULL;
    if (!lks_buffer_append(&task->stop_tokens, ends->data, ends->size)) /* whatever ignore_eos says */
        return lks_no_memory(problem);
    task->params.stop_tokens = (const uint32_t *)task->stop_tokens.data;
    task->params.n_stop_tokens = task->stop_tokens.size / sizeof(uint32_t);
    return true;
}

bool lks_need_tokenizer(const lks_served_model *model, const char *field, lks_problem *problem) {
    return model->tokenizer ||
           lks_blame(problem, field, LKS_EUNSUPPORTED,
                     "%s: the model has no tokenizer, so it works with token ids only", field);
}

static bool keep_ids(int32_t *encoded, size_t n_ids, lks_buffer *ids, lks_problem *problem) {
    bool kept = lks_buffer_append(ids, encoded, n_ids * sizeof *encoded);
    free(encoded);
    return kept || lks_no_memory(problem);
}

bool lks_encode_text(const lks_served_model *model, const json_t *text, bool add_special, lks_buffer *ids,
                     lks_problem *problem) {
    lks_encode_options options = {.add_special = add_special, .parse_control = true};
    int32_t *encoded = NULL;
    size_t n_ids = 0;
    return lks_need_tokenizer(model, "prompt", problem) &&
           lks_tokenizer_encode(model->tokenizer, json_string_value(text), json_string_length(text), &options,
                                &encoded, &n_ids, &problem->error) &&
           keep_ids(encoded, n_ids, ids, problem);
}

bool lks_encode_conversation(const lks_served_model *model, const lks_conversation *conversation,
                             const char *field, lks_buffer *ids, lks_problem *problem) {
    int32_t *encoded = NULL;
    size_t n_ids = 0;
    if (lks_chat_format_encode(lks_format_for(model, conversation), conversation, &encoded, &n_ids,
                               &problem->error))
        return keep_ids(encoded, n_ids, ids, problem);
    problem->param = field;
    return false;
}

bool lks_decode_ids(const lks_served_model *model, const lks_buffer *ids, lks_buffer *text,
                    lks_problem *problem) {
    lks_buffer bytes = {0};
    bool decoded = lks_tokenizer_decode(model->tokenizer, (const int32_t *)ids->data,
                                        ids->size / sizeof(int32_t), true, &bytes);
    lks_utf8_repair(text, bytes.data, bytes.size, true);
    lks_buffer_free(&bytes);
    return (decoded && !text->failed) || lks_no_memory(problem);
}
