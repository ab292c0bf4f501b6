#include "daemon/text/reply/arguments.h"

#include <ctype.h>
#include <string.h>

#include "daemon/text/json_write.h"

bool lks_is_written_as_text(unsigned types) {
    return (types & ~(unsigned)LKS_JSON_NULL) == LKS_JSON_STRING;
}

void lks_arguments_open(lks_arguments *arguments, lks_part *call, const json_t *schema) {
    arguments->call = call;
    arguments->schema = schema;
    lks_buffer_puts(&call->text, "{");
    call->sound_size = 1;
}

/* With the spacing of the templates' tojson. */
static void write_name(lks_arguments *arguments) {
    lks_buffer *out = &arguments->call->text;
    lks_buffer_puts(out, out->size > 1 ? ", " : "");
    lks_write_string(out, arguments->name.data, arguments->name.size);
    lks_buffer_puts(out, ": ");
}

void lks_arguments_begin_value(lks_arguments *arguments, const char *name, size_t size,
                               lks_value_claim claim) {
    lks_buffer_truncate(&arguments->name, 0);
    lks_buffer_truncate(&arguments->value, 0);
    lks_buffer_append(&arguments->name, name, size);
    unsigned types = arguments->types = lks_property_types(arguments->schema, size > 0 ? name : "");
    arguments->claim = claim;
    arguments->is_in_value = true;
    arguments->is_streaming = claim == LKS_SAID_STRING
                                  ? types & LKS_JSON_STRING
                                  : claim == LKS_SAID_NOTHING && types == LKS_JSON_STRING;
    if (!arguments->is_streaming)
        return;
    write_name(arguments);
    lks_buffer_puts(&arguments->call->text, "\"");
}

void lks_arguments_add(lks_arguments *arguments, const char *bytes, size_t size) {
    if (arguments->is_streaming)
        lks_write_escaped(&arguments->call->text, bytes, size);
    else
        lks_buffer_append(&arguments->value, bytes, size);
}

static bool is_taken_as_json(const lks_arguments *arguments, unsigned type) {
    if (arguments->claim == LKS_SAID_NOTHING && lks_is_written_as_text(arguments->types))
        return type == LKS_JSON_NULL;
    if (type & arguments->types)
        return true;
    /* A null in place of a string means that there is none. */
    return arguments->claim != LKS_SAID_STRING &&
           (type == LKS_JSON_NULL || !(arguments->types & LKS_JSON_STRING));
}

/* Templates that print a value with Python's str() have taught models its constants. */
static void write_held_value(const lks_arguments *arguments, lks_buffer *out) {
    static const char *const constants[][2] = {{"True", "true"}, {"False", "false"}, {"None", "null"}};
    const char *text = arguments->value.size > 0 ? arguments->value.data : "";
    size_t size = arguments->value.size;
    while (size > 0 && isspace((unsigned char)text[size - 1]))
        size--;
    while (size > 0 && isspace((unsigned char)text[0]))
        text++, size--;
    const bool is_text = arguments->claim == LKS_SAID_NOTHING ? lks_is_written_as_text(arguments->types)
                                                              : arguments->claim == LKS_SAID_STRING;
    for (size_t i = 0; i < LKS_COUNT(constants) && !(is_text && arguments->types & LKS_JSON_STRING); i++)
        if (size == strlen(constants[i][0]) && memcmp(text, constants[i][0], size) == 0)
            text = constants[i][1];
    json_t *value = size > 0 && isascii(text[0]) ? lks_parse_json(text, size, NULL) : NULL;
    if (value ? is_taken_as_json(arguments, lks_type_of(value)) : arguments->is_constrained && !is_text)
        lks_buffer_append(out, text, size);
    else
        lks_write_string(out, arguments->value.data, arguments->value.size);
    json_decref(value);
}

void lks_arguments_end_value(lks_arguments *arguments) {
    lks_part *call = arguments->call;
    if (arguments->is_streaming) {
        lks_buffer_puts(&call->text, "\"");
    } else {
        write_name(arguments);
        write_held_value(arguments, &call->text);
    }
    call->text.failed |= arguments->name.failed || arguments->value.failed;
    call->sound_size = call->text.size;
    arguments->is_in_value = arguments->is_streaming = false;
}

void lks_arguments_close(lks_arguments *arguments) {
    if (arguments->is_in_value) {
        lks_arguments_abandon(arguments);
        return;
    }
    lks_buffer_puts(&arguments->call->text, "}");
    arguments->call->is_whole = true;
    arguments->call = NULL;
}

void lks_arguments_abandon(lks_arguments *arguments) {
    arguments->call->sound_size = 1;
    arguments->call = NULL;
    arguments->is_in_value = arguments->is_streaming = false;
}

void lks_arguments_free(lks_arguments *arguments) {
    lks_buffer_free(&arguments->name);
    lks_buffer_free(&arguments->value);
}
