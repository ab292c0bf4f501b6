#include "daemon/api/writing.h"

#include "daemon/text/json_write.h"

void lks_open_event(lks_call *call, const char *type) {
    call->n_events++;
    lks_buffer_printf(&call->out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

void lks_close_event(lks_call *call, const char *rest) {
    lks_buffer_printf(&call->out, "%s}\n\n", rest);
}

void lks_write_part_id(lks_buffer *out, const char *prefix, const lks_choice *choice, const lks_part *part) {
    lks_buffer_printf(out, "\"%s%s%03zx%zx\"", prefix, choice->call->id, choice->index, part->index);
}

const json_t *lks_origin_of(const lks_task *task, const lks_part *call) {
    return json_object_get(task->origins, call->name.data);
}

bool lks_is_custom_call(const lks_task *task, const lks_part *part) {
    return part->kind == LKS_PART_CALL && lks_field(lks_origin_of(task, part), "custom");
}

void lks_write_whole_arguments(lks_buffer *out, const lks_part *call) {
    lks_buffer_append(out, call->text.data, call->is_whole ? call->text.size : call->sound_size);
    lks_buffer_puts(out, call->is_whole ? "" : "}");
}

/* A model that has given the one argument another name still means it. */
void lks_write_custom_input(lks_buffer *out, const lks_part *call) {
    json_t *arguments = call->is_whole ? lks_parse_json(call->text.data, call->text.size, NULL) : NULL;
    const json_t *input = json_object_size(arguments) == 1
                              ? json_object_iter_value(json_object_iter(arguments))
                              : lks_field(arguments, "input");
    if (json_is_string(input) || (arguments && json_object_size(arguments) == 0))
        lks_write_string(out, json_string_value(input), json_string_length(input));
    else
        lks_write_string(out, call->text.data, call->text.size);
    json_decref(arguments);
}
