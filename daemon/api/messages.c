/* POST /v1/messages and POST /v1/messages/count_tokens, as Anthropic's API has them. */

#include "daemon/api/dialogue.h"
#include "daemon/api/writing.h"
#include "daemon/text/json_write.h"

/* Nothing checks it, but clients drop a thinking block that has none. */
#define SIGNATURE "\"signature\":\"lockstep\""

static bool read_request(lks_call *call, json_t *body, lks_problem *problem) {
    lks_task *task = &call->task;
    return lks_read_generation(task, body, problem) &&
           lks_read_max_tokens(task, body, "max_tokens", problem) &&
           lks_read_stops(task, body, "stop_sequences", problem) &&
           lks_task_add_dialogue(task, lks_read_messages_request, body, problem);
}

/* ---- Pieces ---- */

static void write_block(lks_call *call, const lks_part *part, bool is_filled) {
    lks_buffer *out = &call->out;
    if (part->kind == LKS_PART_CALL) {
        lks_buffer_puts(out, "{\"type\":\"tool_use\",\"id\":");
        lks_write_part_id(out, "toolu_", call->choices, part);
        lks_buffer_puts(out, ",\"name\":");
        lks_write_text(out, part->name.data);
        lks_buffer_puts(out, is_filled ? ",\"input\":" : ",\"input\":{}");
        if (is_filled)
            lks_write_whole_arguments(out, part);
    } else {
        bool is_text = part->kind == LKS_PART_TEXT;
        lks_buffer_puts(out,
                        is_text ? "{\"type\":\"text\",\"text\":" : "{\"type\":\"thinking\",\"thinking\":");
        lks_write_string(out, part->text.data, is_filled ? part->text.size : 0);
        lks_buffer_puts(out, is_text ? "" : is_filled ? "," SIGNATURE : ",\"signature\":\"\"");
    }
    lks_buffer_puts(out, "}");
}

/* The SDKs mend unfinished JSON and run the tool, unless the reply ends as one that was cut. */
static bool seems_cut(const lks_choice *choice) {
    const lks_reply *reply = &choice->reader.reply;
    for (size_t i = 0; i < reply->n_parts; i++)
        if (lks_part_at(reply, i)->kind == LKS_PART_CALL && !lks_part_at(reply, i)->is_whole)
            return true;
    return choice->end == LKS_END_LENGTH;
}

static void write_ending(lks_call *call) {
    const lks_choice *choice = call->choices;
    const lks_stop *stop = choice->reader.stopped_by;
    const char *reason = choice->end == LKS_END_NOT_YET     ? NULL
                         : seems_cut(choice)                ? "max_tokens"
                         : choice->reader.reply.n_calls > 0 ? "tool_use"
                         : stop                             ? "stop_sequence"
                                                            : "end_turn";
    lks_buffer_puts(&call->out, "\"stop_reason\":");
    lks_write_text(&call->out, reason);
    lks_buffer_puts(&call->out, ",\"stop_sequence\":");
    if (stop)
        lks_write_string(&call->out, stop->text, stop->size);
    else
        lks_buffer_puts(&call->out, "null");
}

static void write_usage(lks_call *call) {
    const lks_usage usage = lks_call_usage(call);
    lks_buffer_printf(
        &call->out,
        ",\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,\"cache_read_input_tokens\":%zu,"
        "\"output_tokens\":%zu}",
        usage.prompt - usage.cached, usage.cached, usage.generated);
}

static void write_message(lks_call *call) {
    lks_buffer *out = &call->out;
    const lks_reply *reply = &call->choices->reader.reply;
    lks_buffer_printf(out,
                      "{\"id\":\"msg_%s\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", call->id);
    lks_write_text(out, call->task.model->name);
    lks_buffer_puts(out, ",\"content\":[");
    for (size_t i = 0; i < reply->n_parts; i++) {
        lks_buffer_puts(out, i > 0 ? "," : "");
        write_block(call, lks_part_at(reply, i), true);
    }
    lks_buffer_puts(out, "],");
    write_ending(call);
    write_usage(call);
    lks_buffer_puts(out, "}");
}

/* ---- Streams ---- */

static void open_block_event(lks_call *call, const char *type, const lks_part *part) {
    lks_open_event(call, type);
    lks_buffer_printf(&call->out, ",\"index\":%zu", part->index);
}

static void send_delta(lks_call *call, const lks_part *part, const char *bytes, size_t size) {
    static const char *const kinds[] = {[LKS_PART_TEXT] = "\"text_delta\",\"text\"",
                                        [LKS_PART_REASONING] = "\"thinking_delta\",\"thinking\"",
                                        [LKS_PART_CALL] = "\"input_json_delta\",\"partial_json\""};
    open_block_event(call, "content_block_delta", part);
    lks_buffer_printf(&call->out, ",\"delta\":{\"type\":%s:", kinds[part->kind]);
    lks_write_string(&call->out, bytes, size);
    lks_close_event(call, "}");
}

static void send_stop(lks_call *call, const lks_part *part) {
    if (part->kind == LKS_PART_REASONING) {
        open_block_event(call, "content_block_delta", part);
        lks_close_event(call, ",\"delta\":{\"type\":\"signature_delta\"," SIGNATURE "}");
    }
    open_block_event(call, "content_block_stop", part);
    lks_close_event(call, "");
}

static void begin(lks_call *call) {
    lks_buffer_puts(&call->headers, LKS_EVENT_HEADERS);
    if (!call->task.stream)
        return;
    lks_open_event(call, "message_start");
    lks_buffer_puts(&call->out, ",\"message\":");
    write_message(call);
    lks_close_event(call, "");
}

static void event(lks_call *call, lks_choice *choice, const lks_row *row) {
    (void)row;
    for (lks_reply_event next; call->task.stream && lks_reply_next(&choice->reader.reply, &next);) {
        if (next.change == LKS_PART_GROWS) {
            send_delta(call, next.part, next.bytes, next.size);
        } else if (next.change == LKS_PART_CLOSES) {
            send_stop(call, next.part);
        } else {
            open_block_event(call, "content_block_start", next.part);
            lks_buffer_puts(&call->out, ",\"content_block\":");
            write_block(call, next.part, false);
            lks_close_event(call, "");
        }
    }
}

static void end(lks_call *call) {
    if (!call->task.stream) {
        write_message(call);
        return;
    }
    lks_open_event(call, "message_delta");
    lks_buffer_puts(&call->out, ",\"delta\":{");
    write_ending(call);
    lks_buffer_puts(&call->out, "}");
    write_usage(call);
    lks_close_event(call, "");
    lks_open_event(call, "message_stop");
    lks_close_event(call, "");
}

static void abort_stream(lks_call *call, const lks_problem *problem) {
    lks_buffer_puts(&call->out, "event: error\ndata: ");
    lks_write_anthropic_problem(&call->out, problem);
    lks_buffer_puts(&call->out, "\n\n");
}

/* Some releases of Claude Code do not count a ping. */
static void keep_alive(lks_call *call) {
    const lks_part *open = lks_reply_open_part(&call->choices->reader.reply);
    lks_open_event(call, "ping");
    lks_close_event(call, "");
    if (open)
        send_delta(call, open, "", 0);
}

const lks_dialect lks_messages_dialect = {.read = read_request,
                                          .begin = begin,
                                          .event = event,
                                          .end = end,
                                          .abort = abort_stream,
                                          .keep_alive = keep_alive};

static bool count_tokens(lks_call *call, json_t *body, lks_problem *problem) {
    lks_buffer ids = {0};
    bool ok = lks_encode_dialogue(call->task.model, lks_read_messages_request, body, &ids, problem);
    lks_buffer_printf(&call->out, "{\"input_tokens\":%zu}", ids.size / sizeof(uint32_t));
    lks_buffer_free(&ids);
    return ok;
}

const lks_dialect lks_count_tokens_dialect = {.read = count_tokens};
