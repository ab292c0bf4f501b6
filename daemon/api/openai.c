#include "daemon/api/openai.h"

#include <string.h>

#include "daemon/text/json_write.h"

#define MOST_CHOICES 128

/* ---- Reading ---- */

/* Fields of OpenAI, vLLM and llama.cpp that would change the answer and are not implemented, each with the
 * values, as compact JSON between bars, that ask for nothing. Empty strings, lists and objects never do. */
static const struct {
    const char *name, *harmless;
} refused_fields[] = {
    {"function_call", "|\"auto\"|\"none\"|"},
    {"functions", ""},
    {"modalities", "|[\"text\"]|"},
    {"audio", ""},
    {"suffix", ""},
    {"use_beam_search", "|false|"},
    {"min_tokens", "|0|"},
    {"typical_p", "|1|1.0|"},
    {"mirostat", "|0|"},
    {"dry_multiplier", "|0|0.0|"},
    {"xtc_probability", "|0|0.0|"},
    {"repeat_penalty", "|1|1.0|"},
    {"grammar", ""},
    {"json_schema", ""},
    {"structured_outputs", ""},
    {"guided_json", ""},
    {"guided_regex", ""},
    {"guided_choice", ""},
    {"guided_grammar", ""},
    {"allowed_token_ids", ""},
    {"bad_words", ""},
    {"prompt_logprobs", ""},
    {"truncate_prompt_tokens", ""},
    {"include_stop_str_in_output", "|false|"},
    {"skip_special_tokens", "|true|"},
    {"chat_template", ""},
};

static bool is_harmless(const json_t *value, const char *harmless) {
    char text[40] = "|";
    size_t size = json_dumpb(value, text + 1, sizeof text - 3, JSON_COMPACT | JSON_ENCODE_ANY);
    if (size == 0 || size > sizeof text - 3)
        return false;
    text[size + 1] = '|';
    return strstr(harmless, text) || strstr("|\"\"|[]|{}|", text);
}

static bool refuse_unsupported(const json_t *body, lks_problem *problem) {
    for (size_t i = 0; i < LKS_COUNT(refused_fields); i++) {
        const char *name = refused_fields[i].name;
        const json_t *value = lks_field(body, name);
        if (value && !is_harmless(value, refused_fields[i].harmless))
            return lks_blame(problem, name, LKS_EUNSUPPORTED,
                             "%s is not supported with this value; leave it out", name);
    }
    return true;
}

static bool read_choices(lks_task *task, const json_t *body, lks_problem *problem) {
    uint32_t best_of = 1;
    if (!lks_read_count(body, "n", 1, MOST_CHOICES, &task->n_choices, problem) ||
        !lks_read_count(body, "best_of", 1, MOST_CHOICES, &best_of, problem))
        return false;
    return best_of <= task->n_choices || lks_blame(problem, "best_of", LKS_EUNSUPPORTED,
                                                   "best_of is not supported when it is larger than n");
}

bool lks_openai_read(lks_task *task, const json_t *body, lks_problem *problem) {
    json_t *stream_options = NULL;
    bool ok = refuse_unsupported(body, problem) && read_choices(task, body, problem) &&
              lks_read_max_tokens(task, body, "max_tokens", problem) &&
              lks_read_max_tokens(task, body, "max_completion_tokens", problem) &&
              lks_read_generation(task, body, problem) && lks_read_stops(task, body, "stop", problem) &&
              lks_read_typed(body, "stream_options", JSON_OBJECT, &stream_options, problem) &&
              lks_read_bool(stream_options, "include_usage", &task->include_usage, problem) &&
              lks_read_bool(body, "return_token_ids", &task->return_token_ids, problem);
    task->return_token_ids |= !task->wants_text;
    return ok;
}

/* ---- Writing ---- */

void lks_openai_begin(lks_call *call, const char *id_prefix, const char *object) {
    lks_buffer *envelope = &call->envelope;
    lks_buffer_printf(envelope, "%s{\"id\":\"%s%s\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                      call->task.stream ? "data: " : "", id_prefix, call->id, object,
                      (long long)call->created);
    lks_write_text(envelope, call->task.model->name);
    lks_buffer_puts(envelope, ",\"choices\":[");
    lks_buffer_puts(&call->headers, LKS_EVENT_HEADERS);
}

static void write_choice(lks_call *call, lks_choice *choice, lks_openai_content *content) {
    static const char *const reasons[] = {[LKS_END_NOT_YET] = "null",
                                          [LKS_END_TOKEN] = "\"stop\"",
                                          [LKS_END_STRING] = "\"stop\"",
                                          [LKS_END_LENGTH] = "\"length\""};
    lks_buffer *out = &call->out;
    lks_buffer_puts(out, "{\"index\":");
    lks_write_count(out, choice->index);
    lks_buffer_puts(out, ",");
    content(call, choice);
    lks_buffer_puts(out, "\"finish_reason\":");
    bool has_called =
        choice->reader.reply.n_calls > 0 && (choice->end == LKS_END_TOKEN || choice->end == LKS_END_STRING);
    lks_buffer_puts(out, has_called ? "\"tool_calls\"" : reasons[choice->end]);
    if (call->task.return_token_ids)
        lks_write_list(out, ",\"token_ids\":", &choice->lists[LKS_LIST_IDS]);
    if (call->task.return_token_ids && !choice->is_announced) {
        lks_buffer_puts(out, ",\"prompt_token_ids\":");
        lks_write_ids(out, choice->prompt->params.prompt, choice->prompt->params.n_prompt);
    }
    lks_buffer_puts(out, "}");
    out->failed |= choice->text.failed;
    lks_buffer_truncate(&choice->text, 0);
    choice->is_announced = true;
}

static void write_envelope(lks_call *call) {
    lks_buffer_append(&call->out, call->envelope.data, call->envelope.size);
}

void lks_openai_event(lks_call *call, lks_choice *choice, const lks_row *row, lks_openai_content *content) {
    if (row && row->in_prompt)
        return;
    if (row && call->task.return_token_ids)
        lks_write_count(lks_next_item(&choice->lists[LKS_LIST_IDS]), row->token);
    if (!call->task.stream)
        return;
    write_envelope(call);
    write_choice(call, choice, content);
    lks_buffer_puts(&call->out, call->task.include_usage ? "],\"usage\":null}\n\n" : "]}\n\n");
}

static void write_usage(lks_call *call) {
    const lks_usage usage = lks_call_usage(call);
    lks_buffer_printf(&call->out,
                      "],\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
                      "\"prompt_tokens_details\":{\"cached_tokens\":%zu},"
                      "\"completion_tokens_details\":{\"accepted_prediction_tokens\":%zu,\"rejected_"
                      "prediction_tokens\":%zu",
                      usage.prompt, usage.generated, usage.prompt + usage.generated, usage.cached,
                      usage.accepted, usage.rejected);
    if (usage.reasoning > 0)
        lks_buffer_printf(&call->out, ",\"reasoning_tokens\":%zu", usage.reasoning);
    lks_buffer_puts(&call->out, "}}}");
}

void lks_openai_end(lks_call *call, lks_openai_content *content) {
    if (!call->task.stream) {
        write_envelope(call);
        for (size_t i = 0; i < call->n_choices; i++) {
            lks_buffer_puts(&call->out, i > 0 ? "," : "");
            write_choice(call, &call->choices[i], content);
        }
        write_usage(call);
        return;
    }
    if (call->task.include_usage) {
        write_envelope(call);
        write_usage(call);
        lks_buffer_puts(&call->out, "\n\n");
    }
    lks_buffer_puts(&call->out, "data: [DONE]\n\n");
}

void lks_openai_abort(lks_call *call, const lks_problem *problem) {
    lks_buffer_puts(&call->out, "data: ");
    lks_write_problem(&call->out, problem);
    lks_buffer_puts(&call->out, "\n\n");
}

void lks_openai_keep_alive(lks_call *call) {
    lks_buffer_puts(&call->out, ": keep-alive\n\n");
}
