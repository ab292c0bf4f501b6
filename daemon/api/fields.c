/* The fields that limit, sample, cache, draft and end a reply. */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/api/task.h"

#define MOST_BIAS 100
#define MOST_STOP_BYTES 4096
#define MOST_SALT_BYTES 1024

/* Zeroed, and freed with the task. NULL if memory ran out. */
static void *allocate(lks_task *task, size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (memory && lks_buffer_append(&task->allocations, (const void *)&memory, sizeof memory))
        return memory;
    free(memory);
    return NULL;
}

bool lks_read_max_tokens(lks_task *task, const json_t *object, const char *name, lks_problem *problem) {
    int64_t limit = task->params.max_tokens;
    if (!lks_read_integer(object, name, 0, INT64_MAX, &limit, problem))
        return false;
    task->params.max_tokens = limit < UINT32_MAX ? (uint32_t)limit : UINT32_MAX;
    return true;
}

static bool read_bias(const char *key, const json_t *value, uint32_t vocab, lks_logit_bias *bias,
                      lks_problem *problem) {
    char *end = NULL;
    unsigned long long token = strtoull(key, &end, 10);
    if (!isdigit((unsigned char)key[0]) || *end != '\0' || token >= vocab)
        return lks_invalid(problem, "logit_bias", "logit_bias: \"%.40s\" is not a token id from 0 to %u", key,
                           vocab - 1);
    if (!json_is_number(value) || fabs(json_number_value(value)) > MOST_BIAS)
        return lks_invalid(problem, "logit_bias",
                           "logit_bias: the bias of %llu must be a number from -%d to %d", token, MOST_BIAS,
                           MOST_BIAS);
    *bias = (lks_logit_bias){.token = (uint32_t)token, .bias = (float)json_number_value(value)};
    return true;
}

static bool read_logit_bias(lks_task *task, const json_t *object, lks_problem *problem) {
    json_t *map = NULL;
    if (!lks_read_typed(object, "logit_bias", JSON_OBJECT, &map, problem))
        return false;
    if (json_object_size(map) == 0)
        return true;
    lks_logit_bias *list = allocate(task, json_object_size(map), sizeof *list);
    if (!list)
        return lks_no_memory(problem);
    task->params.logit_bias = list;
    task->params.n_logit_bias = json_object_size(map);
    for (void *at = json_object_iter(map); at; at = json_object_iter_next(map, at))
        if (!read_bias(json_object_iter_key(at), json_object_iter_value(at), task->model->facts->vocab,
                       list++, problem))
            return false;
    return true;
}

bool lks_read_sampling(lks_task *task, const json_t *object, lks_problem *problem) {
    lks_sampling *sampling = &task->params.sampling;
    int64_t top_k = sampling->top_k, seed = 0;
    if (!lks_read_float(object, "temperature", 0, LKS_MOST_TEMPERATURE, &sampling->temperature, problem) ||
        !lks_read_integer(object, "top_k", -1, INT64_MAX, &top_k, problem) ||
        !lks_read_float(object, "top_p", 0, 1, &sampling->top_p, problem) ||
        !lks_read_float(object, "min_p", 0, 1, &sampling->min_p, problem) ||
        !lks_read_integer(object, "seed", INT64_MIN, INT64_MAX, &seed, problem) ||
        !lks_read_float(object, "repetition_penalty", LKS_LEAST_REPETITION_PENALTY,
                        LKS_MOST_REPETITION_PENALTY, &sampling->repetition_penalty, problem) ||
        !lks_read_float(object, "frequency_penalty", -2, 2, &sampling->frequency_penalty, problem) ||
        !lks_read_float(object, "presence_penalty", -2, 2, &sampling->presence_penalty, problem))
        return false;
    sampling->top_k = top_k > 0 && top_k <= UINT32_MAX ? (uint32_t)top_k : 0;
    sampling->seed = (uint64_t)seed;
    task->params.has_seed = lks_field(object, "seed") != NULL;
    return read_logit_bias(task, object, problem);
}

bool lks_read_caching(lks_task *task, const json_t *object, lks_problem *problem) {
    json_t *salt = NULL;
    bool caches = !task->params.bypasses_cache;
    if (!lks_read_typed(object, "cache_salt", JSON_STRING, &salt, problem) ||
        !lks_read_bool(object, "cache_prompt", &caches, problem))
        return false;
    task->params.bypasses_cache = !caches;
    size_t size = json_string_length(salt);
    if (size > MOST_SALT_BYTES)
        return lks_invalid(problem, "cache_salt", "cache_salt may have at most %d bytes, not %zu",
                           MOST_SALT_BYTES, size);
    if (size == 0)
        return true;
    char *copy = allocate(task, size, 1);
    if (!copy)
        return lks_no_memory(problem);
    task->params.cache_salt = memcpy(copy, json_string_value(salt), size);
    task->params.cache_salt_size = size;
    return true;
}

static bool read_draft_width(lks_task *task, const json_t *object, lks_problem *problem) {
    const json_t *given = lks_field(object, "draft_width");
    uint32_t width = LKS_DRAFT_AUTO;
    if (!given)
        return true;
    if (!lks_is_text(given, "auto") &&
        !lks_read_count(object, "draft_width", 0, LKS_MAX_DRAFTS, &width, problem))
        return lks_invalid(problem, "draft_width", "draft_width must be \"auto\" or an integer from 0 to %d",
                           LKS_MAX_DRAFTS);
    task->params.draft_width = width > 0 ? width : LKS_DRAFT_OFF;
    return true;
}

bool lks_read_id_list(lks_task *task, const json_t *object, const char *name, const uint32_t **list,
                      size_t *count, lks_problem *problem) {
    const json_t *given = lks_field(object, name);
    lks_buffer ids = {0};
    bool ok = !given || lks_read_ids(given, name, task->model->facts->vocab, &ids, problem);
    void *copy = ok && ids.size > 0 ? allocate(task, ids.size, 1) : NULL;
    if (copy) {
        *list = memcpy(copy, ids.data, ids.size);
        *count = ids.size / sizeof(uint32_t);
    } else if (ok && ids.size > 0) {
        ok = lks_no_memory(problem);
    }
    lks_buffer_free(&ids);
    return ok;
}

bool lks_read_drafting(lks_task *task, const json_t *object, lks_problem *problem) {
    lks_request_params *params = &task->params;
    return read_draft_width(task, object, problem) &&
           lks_read_id_list(task, object, "draft_tokens", &params->draft_tokens, &params->n_draft_tokens,
                            problem);
}

static bool add_stop(lks_task *task, const json_t *stop, const char *name, lks_problem *problem) {
    const char *text = json_string_value(stop);
    size_t size = json_string_length(stop);
    if (!text)
        return lks_invalid(problem, name, "%s must be a string or a list of strings", name);
    if (size > MOST_STOP_BYTES || task->form.stops.count == LKS_MOST_STOPS)
        return lks_invalid(problem, name, "%s may have at most %d strings, each of at most %d bytes", name,
                           LKS_MOST_STOPS, MOST_STOP_BYTES);
    if (size == 0)
        return true;
    if (!lks_need_tokenizer(task->model, name, problem))
        return false;
    /* A special token has no text in a reply, so its spelling would never be met. */
    const lks_tokenizer *tokenizer = task->model->tokenizer;
    int32_t token = strlen(text) == size ? lks_tokenizer_find(tokenizer, text) : LKS_NO_ID;
    if (lks_tokenizer_is_special(tokenizer, token) && (uint32_t)token < task->model->facts->vocab)
        lks_buffer_append(&task->stop_tokens, &token, sizeof token);
    return lks_stops_add(&task->form.stops, text, (uint32_t)size) || lks_no_memory(problem);
}

bool lks_read_stops(lks_task *task, const json_t *object, const char *name, lks_problem *problem) {
    const lks_served_model *model = task->model;
    const json_t *stops = lks_field(object, name), *ids = lks_field(object, "stop_token_ids");
    if (stops && !json_is_array(stops) && !add_stop(task, stops, name, problem))
        return false;
    for (size_t i = 0; i < json_array_size(stops); i++)
        if (!add_stop(task, json_array_get(stops, i), name, problem))
            return false;
    if (json_array_size(ids) > LKS_MOST_STOPS)
        return lks_invalid(problem, "stop_token_ids", "stop_token_ids may have at most %d ids",
                           LKS_MOST_STOPS);
    bool ignore_eos = false;
    if ((ids && !lks_read_ids(ids, "stop_token_ids", model->facts->vocab, &task->stop_tokens, problem)) ||
        !lks_read_bool(object, "ignore_eos", &ignore_eos, problem))
        return false;
    if (!ignore_eos)
        lks_buffer_append(&task->stop_tokens, model->end_tokens.data, model->end_tokens.size);
    task->params.stop_tokens = (const uint32_t *)task->stop_tokens.data;
    task->params.n_stop_tokens = task->stop_tokens.size / sizeof(uint32_t);
    return !task->stop_tokens.failed || lks_no_memory(problem);
}

bool lks_read_generation(lks_task *task, const json_t *object, lks_problem *problem) {
    task->params.sampling = task->model->sampling;
    task->wants_text = task->model->tokenizer != NULL;
    return lks_read_bool(object, "stream", &task->stream, problem) &&
           lks_read_sampling(task, object, problem) && lks_read_caching(task, object, problem) &&
           lks_read_drafting(task, object, problem);
}

/* Chat Completions has the schema one level deeper than the other two. */
bool lks_read_format(const json_t *format, const char *field, const json_t **schema, lks_problem *problem) {
    const json_t *type = lks_field(format, "type"), *inner = lks_field(format, "json_schema");
    if (!format || lks_is_text(type, "text") || (json_is_object(format) && json_object_size(format) == 0))
        return true;
    if (!lks_is_text(type, "json_object") && !lks_is_text(type, "json_schema"))
        return lks_invalid(problem, field,
                           "%s must be an object whose type is text, json_object or json_schema", field);
    *schema = lks_field(inner ? inner : format, "schema");
    if (!*schema && lks_is_text(type, "json_object"))
        *schema = json_null();
    return *schema || lks_invalid(problem, field, "%s of the type json_schema needs a schema", field);
}

bool lks_read_constraint(lks_task *task, const json_t *object, lks_problem *problem) {
    const char *field = "response_format";
    lks_demands demands = {0};
    return lks_read_format(lks_field(object, field), field, &demands.schema, problem) &&
           (!demands.schema || lks_task_constrain(task, demands, field, problem));
}
