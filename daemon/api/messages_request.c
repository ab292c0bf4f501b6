/* Reads a request of Anthropic's Messages API into a dialogue. */
#include <string.h>

#include "daemon/api/dialogue.h"

/* Claude Code's first line differs between conversations, and would keep them from sharing the cache. */
#define BILLING_LINE "x-anthropic-billing-header:"

static void add_text(lks_dialogue *dialogue, const json_t *string) {
    const char *text = json_string_value(string);
    size_t skipped = 0;
    if (strcmp(dialogue->role, "system") == 0 && strncmp(text, BILLING_LINE, strlen(BILLING_LINE)) == 0) {
        skipped = strcspn(text, "\n");
        skipped += strspn(text + skipped, "\n");
    }
    lks_dialogue_add_text(dialogue, text + skipped, json_string_length(string) - skipped);
}

static bool read_text_block(lks_dialogue *dialogue, const json_t *block, const char *field,
                            lks_problem *problem) {
    const json_t *type = lks_field(block, "type"), *source = lks_field(block, "source"),
                 *text = lks_field(block, "text");
    if (lks_is_text(type, "document") && lks_is_text(lks_field(source, "type"), "text"))
        text = lks_field(source, "data");
    else if (lks_is_text(type, "tool_reference"))
        text = lks_field(block, "tool_name");
    if (!json_is_string(text))
        return lks_blame(problem, field, LKS_EUNSUPPORTED,
                         "%s: a block of type \"%.40s\" without text is not supported", field,
                         lks_text_of(type));
    add_text(dialogue, text);
    return true;
}

static bool read_texts(lks_dialogue *dialogue, const json_t *content, const char *field,
                       lks_problem *problem) {
    if (json_is_string(content))
        add_text(dialogue, content);
    else if (content && !json_is_array(content))
        return lks_invalid(problem, field, "%s: content must be a string or a list of blocks", field);
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!read_text_block(dialogue, json_array_get(content, i), field, problem))
            return false;
    return true;
}

/* What only Anthropic's own servers could have written, or could read. */
static bool is_hosted(const json_t *type) {
    return lks_is_text(type, "redacted_thinking") || strstr(lks_text_of(type), "_tool_use") ||
           strstr(lks_text_of(type), "_tool_result");
}

static bool read_block(lks_dialogue *dialogue, const char *role, const json_t *block, lks_problem *problem) {
    const json_t *type = lks_field(block, "type");
    if (lks_is_text(type, "tool_result")) {
        lks_dialogue_begin_result(dialogue, lks_field(block, "tool_use_id"));
        return read_texts(dialogue, lks_field(block, "content"), "messages", problem);
    }
    if (lks_is_text(type, "tool_use")) {
        lks_dialogue_add_call(dialogue, lks_field(block, "id"), lks_text_of(lks_field(block, "name")),
                              lks_unquote_arguments(lks_field(block, "input")));
    } else if (lks_is_text(type, "thinking")) {
        lks_dialogue_add_reasoning(dialogue, lks_field(block, "thinking"));
    } else if (!is_hosted(type)) {
        lks_dialogue_speak(dialogue, role);
        return read_text_block(dialogue, block, "messages", problem);
    }
    return true;
}

static bool read_message(lks_dialogue *dialogue, const json_t *message, size_t index, lks_problem *problem) {
    const json_t *given = lks_field(message, "role"), *content = lks_field(message, "content");
    bool is_system = lks_is_text(given, "system") || lks_is_text(given, "developer");
    const char *role = is_system ? "system" : lks_is_text(given, "user") ? "user" : "assistant";
    if (!is_system && !lks_is_text(given, role))
        return lks_invalid(problem, "messages",
                           "messages[%zu] must be an object whose role is user, assistant or system", index);
    if (is_system)
        lks_dialogue_end_message(dialogue);
    if (json_array_size(content) == 0) {
        lks_dialogue_speak(dialogue, role);
        return read_texts(dialogue, content ? content : json_null(), "messages", problem);
    }
    for (size_t i = 0; i < json_array_size(content); i++)
        if (!read_block(dialogue, role, json_array_get(content, i), problem))
            return false;
    return true;
}

static bool read_messages(lks_dialogue *dialogue, const json_t *body, lks_problem *problem) {
    const json_t *messages = lks_field(body, "messages");
    lks_dialogue_speak(dialogue, "system");
    if (!read_texts(dialogue, lks_field(body, "system"), "system", problem))
        return false;
    if (dialogue->text.size == 0)
        dialogue->role = NULL;
    if (json_array_size(messages) == 0)
        return lks_invalid(problem, "messages", "messages must be a list of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!read_message(dialogue, json_array_get(messages, i), i, problem))
            return false;
    lks_dialogue_continue_last(dialogue);
    return true;
}

/* A tool with a type of Anthropic's own has no schema here, and is skipped. */
static bool read_tools(lks_dialogue *dialogue, const json_t *body, lks_problem *problem) {
    json_t *tools = NULL;
    if (!lks_read_typed(body, "tools", JSON_ARRAY, &tools, problem))
        return false;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = lks_field(tool, "type");
        if (json_is_string(type) && !lks_is_text(type, "custom"))
            continue;
        if (!json_is_string(lks_field(tool, "name")))
            return lks_invalid(problem, "tools", "tools[%zu].name must be a string", i);
        lks_dialogue_add_function(
            dialogue, json_pack("{sO sO* sO* sO*}", "name", lks_field(tool, "name"), "description",
                                lks_field(tool, "description"), "parameters", lks_field(tool, "input_schema"),
                                "strict", json_is_true(lks_field(tool, "strict")) ? json_true() : NULL));
    }
    return true;
}

static bool read_choice(lks_dialogue *dialogue, const json_t *choice, lks_problem *problem) {
    const json_t *type = lks_field(choice, "type");
    dialogue->hides_tools = lks_is_text(type, "none");
    dialogue->demands.tool = lks_is_text(type, "tool") ? json_string_value(lks_field(choice, "name")) : NULL;
    dialogue->demands.must_call = dialogue->demands.tool || lks_is_text(type, "any");
    dialogue->takes_one_call =
        dialogue->demands.tool || json_is_true(lks_field(choice, "disable_parallel_tool_use"));
    return !choice || lks_is_text(type, "auto") || dialogue->hides_tools || dialogue->demands.must_call ||
           lks_invalid(problem, "tool_choice",
                       "tool_choice must have the type auto, none or any, or tool with a name");
}

bool lks_read_messages_request(lks_dialogue *dialogue, json_t *body, lks_problem *problem) {
    const json_t *thinking = lks_field(body, "thinking"), *config = lks_field(body, "output_config");
    const json_t *format = lks_field(config, "format");
    dialogue->format_field = format ? "output_config.format" : "output_format";
    lks_dialogue_set_effort(dialogue, lks_field(config, "effort"));
    lks_dialogue_set_variable(
        dialogue, "enable_thinking",
        json_boolean(thinking && !lks_is_text(lks_field(thinking, "type"), "disabled")));
    return read_messages(dialogue, body, problem) && read_tools(dialogue, body, problem) &&
           read_choice(dialogue, lks_field(body, "tool_choice"), problem) &&
           lks_read_format(format ? format : lks_field(body, "output_format"), dialogue->format_field,
                           &dialogue->demands.schema, problem);
}
