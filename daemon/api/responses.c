/* POST /v1/responses. Each part of the reply is one output item. */
#include <stdio.h>

#include "daemon/api/dialogue.h"
#include "daemon/api/writing.h"
#include "daemon/text/json_write.h"

/* ---- Reading ---- */

static void repeat_settings(lks_buffer *out, const json_t *body) {
    static const char *const settings[][2] = {
        {"instructions", "null"},    {"max_output_tokens", "null"},
        {"metadata", "{}"},          {"parallel_tool_calls", "true"},
        {"reasoning", "null"},       {"temperature", "null"},
        {"tool_choice", "\"auto\""}, {"tools", "[]"},
        {"top_p", "null"},           {"text", "{\"format\":{\"type\":\"text\"}}"}};
    for (size_t i = 0; i < LKS_COUNT(settings); i++) {
        const json_t *given = lks_field(body, settings[i][0]);
        lks_buffer_printf(out, "\"%s\":%s", settings[i][0], given ? "" : settings[i][1]);
        if (given)
            lks_write_json(out, given);
        lks_buffer_puts(out, ",");
    }
}

static bool read_request(lks_call *call, json_t *body, lks_problem *problem) {
    lks_task *task = &call->task;
    repeat_settings(&call->envelope, body);
    if (json_number_value(lks_field(body, "top_logprobs")) > 0)
        return lks_blame(problem, "top_logprobs", LKS_EUNSUPPORTED,
                         "top_logprobs is supported only by the two Completions routes");
    return lks_read_generation(task, body, problem) &&
           lks_read_max_tokens(task, body, "max_output_tokens", problem) &&
           lks_read_stops(task, body, "stop", problem) &&
           lks_task_add_dialogue(task, lks_read_responses_request, body, problem);
}

/* ---- Items ---- */

typedef struct {
    const char *type, *id_prefix;
    const char *stem, *member; /* of the events about its text, and the member that has all of it */
} item_kind;

static item_kind kind_of(const lks_call *call, const lks_part *part) {
    static const item_kind kinds[] = {
        [LKS_PART_TEXT] = {"message", "msg_", "output_text", "text"},
        [LKS_PART_REASONING] = {"reasoning", "rs_", "reasoning_text", "text"},
        [LKS_PART_CALL] = {"function_call", "fc_", "function_call_arguments", "arguments"}};
    return lks_is_custom_call(&call->task, part)
               ? (item_kind){"custom_tool_call", "ctc_", "custom_tool_call_input", "input"}
               : kinds[part->kind];
}

static void write_whole_text(lks_call *call, const lks_part *part, bool is_filled) {
    lks_buffer_printf(&call->out, ",\"%s\":", kind_of(call, part).member);
    if (is_filled && lks_is_custom_call(&call->task, part))
        lks_write_custom_input(&call->out, part);
    else
        lks_write_string(&call->out, part->text.data, is_filled ? part->text.size : 0);
}

static void write_content_part(lks_call *call, const lks_part *part, bool is_filled) {
    lks_buffer_printf(&call->out, "{\"type\":\"%s\"", kind_of(call, part).stem);
    write_whole_text(call, part, is_filled);
    lks_buffer_puts(&call->out, part->kind == LKS_PART_TEXT ? ",\"annotations\":[],\"logprobs\":[]}" : "}");
}

static void write_name(lks_call *call, const lks_part *part) {
    const json_t *origin = lks_origin_of(&call->task, part), *space = lks_field(origin, "namespace");
    lks_buffer_puts(&call->out, ",\"name\":");
    lks_write_text(&call->out, space ? lks_text_of(lks_field(origin, "name")) : part->name.data);
    if (space && lks_buffer_puts(&call->out, ",\"namespace\":"))
        lks_write_json(&call->out, space);
}

static void write_item(lks_call *call, const lks_part *part, bool is_filled) {
    const lks_choice *choice = call->choices;
    lks_buffer *out = &call->out;
    bool is_last = part->index + 1 == choice->reader.reply.n_parts;
    bool is_cut = part->kind == LKS_PART_CALL ? !part->is_whole : is_last && choice->end == LKS_END_LENGTH;
    lks_buffer_printf(out, "{\"type\":\"%s\",\"status\":\"%s\",\"id\":", kind_of(call, part).type,
                      !is_filled ? "in_progress"
                      : is_cut   ? "incomplete"
                                 : "completed");
    lks_write_part_id(out, kind_of(call, part).id_prefix, choice, part);
    if (part->kind == LKS_PART_CALL) {
        lks_buffer_puts(out, ",\"call_id\":");
        lks_write_part_id(out, "call_", choice, part);
        write_name(call, part);
        write_whole_text(call, part, is_filled);
        lks_buffer_puts(out, "}");
        return;
    }
    lks_buffer_puts(out, part->kind == LKS_PART_TEXT ? ",\"role\":\"assistant\",\"content\":["
                                                     : ",\"summary\":[],\"content\":[");
    if (is_filled)
        write_content_part(call, part, true);
    lks_buffer_puts(out, "]}");
}

/* ---- The response ---- */

/* Leaves the object open. */
static void open_response(lks_call *call, const char *status, bool has_settings) {
    lks_buffer *out = &call->out;
    lks_buffer_printf(
        out,
        "{\"id\":\"resp_%s\",\"object\":\"response\",\"created_at\":%lld,\"status\":\"%s\",\"store\":false,",
        call->id, (long long)call->created, status);
    lks_buffer_append(out, call->envelope.data, has_settings ? call->envelope.size : 0);
    lks_buffer_puts(out, "\"model\":");
    lks_write_text(out, call->task.model->name);
}

static const char *final_status(const lks_call *call) {
    return call->choices->end == LKS_END_LENGTH ? "incomplete" : "completed";
}

static void write_final_response(lks_call *call) {
    const lks_reply *reply = &call->choices->reader.reply;
    const lks_usage usage = lks_call_usage(call);
    open_response(call, final_status(call), true);
    lks_buffer_printf(&call->out, ",\"error\":null,\"incomplete_details\":%s,\"output\":[",
                      call->choices->end == LKS_END_LENGTH ? "{\"reason\":\"max_output_tokens\"}" : "null");
    for (size_t i = 0; i < reply->n_parts; i++) {
        lks_buffer_puts(&call->out, i > 0 ? "," : "");
        write_item(call, lks_part_at(reply, i), true);
    }
    lks_buffer_printf(
        &call->out,
        "],\"usage\":{\"input_tokens\":%zu,"
        "\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},"
        "\"output_tokens\":%zu,\"output_tokens_details\":{\"reasoning_tokens\":%zu},\"total_tokens\":%zu}}",
        usage.prompt, usage.cached, usage.generated, usage.reasoning, usage.prompt + usage.generated);
}

/* ---- Streams ---- */

static void open_event(lks_call *call, const char *stem, const char *last) {
    char type[64];
    snprintf(type, sizeof type, "response.%s%s%s", stem, last[0] ? "." : "", last);
    lks_open_event(call, type);
    lks_buffer_printf(&call->out, ",\"sequence_number\":%zu", call->n_events - 1);
}

static void send_progress(lks_call *call, const char *stem, bool has_settings) {
    open_event(call, stem, "");
    lks_buffer_puts(&call->out, ",\"response\":");
    open_response(call, "in_progress", has_settings);
    lks_close_event(call, ",\"error\":null,\"incomplete_details\":null,\"output\":[],\"usage\":null}");
}

static void send_item(lks_call *call, const lks_part *part, bool is_done) {
    open_event(call, "output_item", is_done ? "done" : "added");
    lks_buffer_printf(&call->out, ",\"output_index\":%zu,\"item\":", part->index);
    write_item(call, part, is_done);
    lks_close_event(call, "");
}

static void open_text_event(lks_call *call, const lks_part *part, const char *stem, const char *last) {
    open_event(call, stem, last);
    lks_buffer_printf(&call->out, ",\"output_index\":%zu%s,\"item_id\":", part->index,
                      part->kind == LKS_PART_CALL ? "" : ",\"content_index\":0");
    lks_write_part_id(&call->out, kind_of(call, part).id_prefix, call->choices, part);
}

static void send_content_part(lks_call *call, const lks_part *part, bool is_done) {
    if (part->kind == LKS_PART_CALL)
        return;
    open_text_event(call, part, "content_part", is_done ? "done" : "added");
    lks_buffer_puts(&call->out, ",\"part\":");
    write_content_part(call, part, is_done);
    lks_close_event(call, "");
}

/* A custom tool's text is known only once its call is whole. */
static void send_delta(lks_call *call, const lks_reply_event *news) {
    const lks_part *part = news->part;
    if (lks_is_custom_call(&call->task, part) != (news->change == LKS_PART_CLOSES))
        return;
    open_text_event(call, part, kind_of(call, part).stem, "delta");
    lks_buffer_puts(&call->out, ",\"delta\":");
    if (lks_is_custom_call(&call->task, part))
        lks_write_custom_input(&call->out, part);
    else
        lks_write_string(&call->out, news->bytes, news->size);
    lks_close_event(call, part->kind == LKS_PART_TEXT ? ",\"logprobs\":[]" : "");
}

static void send_done(lks_call *call, const lks_part *part) {
    open_text_event(call, part, kind_of(call, part).stem, "done");
    if (part->kind == LKS_PART_CALL)
        write_name(call, part);
    write_whole_text(call, part, true);
    lks_close_event(call, part->kind == LKS_PART_TEXT ? ",\"logprobs\":[]" : "");
    send_content_part(call, part, true);
    send_item(call, part, true);
}

static void begin(lks_call *call) {
    lks_buffer_puts(&call->headers, LKS_EVENT_HEADERS);
    if (!call->task.stream)
        return;
    send_progress(call, "created", true);
    send_progress(call, "in_progress", true);
}

static void event(lks_call *call, lks_choice *choice, const lks_row *row) {
    (void)row;
    for (lks_reply_event news; call->task.stream && lks_reply_next(&choice->reader.reply, &news);) {
        if (news.change == LKS_PART_OPENS) {
            send_item(call, news.part, false);
            send_content_part(call, news.part, false);
            continue;
        }
        send_delta(call, &news);
        if (news.change == LKS_PART_CLOSES)
            send_done(call, news.part);
    }
}

static void end(lks_call *call) {
    if (call->task.stream) {
        open_event(call, final_status(call), "");
        lks_buffer_puts(&call->out, ",\"response\":");
    }
    write_final_response(call);
    if (call->task.stream)
        lks_close_event(call, "");
}

/* Codex retries a code that it does not know, which helps only if the fault is the daemon's. */
static void abort_stream(lks_call *call, const lks_problem *problem) {
    lks_code code = problem->error.code;
    open_event(call, "failed", "");
    lks_buffer_puts(&call->out, ",\"response\":");
    open_response(call, "failed", true);
    lks_buffer_printf(
        &call->out,
        ",\"incomplete_details\":null,\"output\":[],\"usage\":null,\"error\":{\"code\":\"%s\",\"message\":",
        code == LKS_ECONTEXT       ? lks_problem_code(problem)
        : code == LKS_EUNSUPPORTED ? "invalid_prompt"
                                   : "server_error");
    lks_write_text(&call->out, problem->error.text);
    lks_close_event(call, "}}");
}

/* Codex does not count comments. An agent's settings are tens of kilobytes, so they are left out. */
static void keep_alive(lks_call *call) {
    send_progress(call, "in_progress", false);
}

const lks_dialect lks_responses_dialect = {.read = read_request,
                                           .begin = begin,
                                           .event = event,
                                           .end = end,
                                           .abort = abort_stream,
                                           .keep_alive = keep_alive,
                                           .streams_overflow = true};
