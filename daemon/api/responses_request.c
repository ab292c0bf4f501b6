/* Reads a request of OpenAI's Responses API into a dialogue. */
#include <stdio.h>
#include <string.h>

#include "daemon/api/dialogue.h"

#define MOST_NAME_BYTES 256

typedef struct {
    char text[MOST_NAME_BYTES + 1];
} flat_name;

/* A model sees one list of tools, so a namespace becomes part of the name. */
static bool flatten(const json_t *space, const json_t *name, const char *field, flat_name *flat,
                    lks_problem *problem) {
    const char *prefix = lks_text_of(space),
               *joint = prefix[0] && prefix[strlen(prefix) - 1] != '_' ? "__" : "";
    int size = snprintf(flat->text, sizeof flat->text, "%s%s%s", prefix, joint, lks_text_of(name));
    return (json_is_string(name) && size <= MOST_NAME_BYTES) ||
           lks_invalid(problem, field, "%s: a tool's name must be a string of at most %d bytes", field,
                       MOST_NAME_BYTES);
}

/* ---- Input ---- */

static bool read_content(lks_dialogue *dialogue, const json_t *content, size_t index, lks_problem *problem) {
    if (json_is_string(content))
        lks_dialogue_add_text(dialogue, json_string_value(content), json_string_length(content));
    else if (!json_is_array(content))
        return lks_invalid(problem, "input",
                           "input[%zu] needs a string or a list of parts as its content or output", index);
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *part = json_array_get(content, i), *type = lks_field(part, "type");
        const json_t *text = lks_field(part, lks_is_text(type, "refusal") ? "refusal" : "text");
        if (!json_is_string(text))
            return lks_blame(problem, "input", LKS_EUNSUPPORTED,
                             "input[%zu]: parts of type \"%.40s\" are not supported, only text", index,
                             lks_text_of(type));
        lks_dialogue_add_text(dialogue, json_string_value(text), json_string_length(text));
    }
    return true;
}

static bool read_message(lks_dialogue *dialogue, const json_t *item, size_t index, lks_problem *problem) {
    const json_t *given = lks_field(item, "role");
    bool is_system = lks_is_text(given, "system") || lks_is_text(given, "developer");
    if (!is_system && !lks_is_text(given, "user") && !lks_is_text(given, "assistant"))
        return lks_invalid(problem, "input",
                           "input[%zu] must be an object whose role is system, developer, user or assistant",
                           index);
    if (is_system)
        lks_dialogue_end_message(dialogue);
    lks_dialogue_speak(dialogue, is_system ? "system" : lks_is_text(given, "user") ? "user" : "assistant");
    return read_content(dialogue, lks_field(item, "content"), index, problem);
}

static bool read_call(lks_dialogue *dialogue, const json_t *item, bool is_custom, lks_problem *problem) {
    flat_name name;
    if (!flatten(lks_field(item, "namespace"), lks_field(item, "name"), "input", &name, problem))
        return false;
    lks_dialogue_add_call(dialogue, lks_field(item, "call_id"), name.text,
                          is_custom ? json_pack("{sO*}", "input", lks_field(item, "input"))
                                    : lks_unquote_arguments(lks_field(item, "arguments")));
    return true;
}

/* What only a hosted tool could have left, such as a web_search_call, is skipped. */
static bool read_item(lks_dialogue *dialogue, const json_t *item, size_t index, lks_problem *problem) {
    const json_t *type = lks_field(item, "type");
    if (lks_is_text(type, "item_reference"))
        return lks_blame(problem, "input", LKS_EUNSUPPORTED,
                         "input[%zu]: no item is stored here, so send it whole", index);
    if (!json_is_string(type) || lks_is_text(type, "message"))
        return read_message(dialogue, item, index, problem);
    if (lks_is_text(type, "function_call") || lks_is_text(type, "custom_tool_call"))
        return read_call(dialogue, item, lks_is_text(type, "custom_tool_call"), problem);
    if (lks_is_text(type, "function_call_output") || lks_is_text(type, "custom_tool_call_output")) {
        lks_dialogue_begin_result(dialogue, lks_field(item, "call_id"));
        return read_content(dialogue, lks_field(item, "output"), index, problem);
    }
    const json_t *thoughts =
        lks_field(item, json_array_size(lks_field(item, "content")) > 0 ? "content" : "summary");
    for (size_t i = 0; lks_is_text(type, "reasoning") && i < json_array_size(thoughts); i++)
        lks_dialogue_add_reasoning(dialogue, lks_field(json_array_get(thoughts, i), "text"));
    return true;
}

static bool read_input(lks_dialogue *dialogue, const json_t *body, lks_problem *problem) {
    const json_t *input = lks_field(body, "input");
    json_t *instructions = NULL;
    if (!lks_read_typed(body, "instructions", JSON_STRING, &instructions, problem))
        return false;
    if (json_string_length(instructions) > 0) {
        lks_dialogue_speak(dialogue, "system");
        read_content(dialogue, instructions, 0, problem);
    }
    if (json_is_string(input)) {
        lks_dialogue_speak(dialogue, "user");
        return read_content(dialogue, input, 0, problem);
    }
    if (!json_is_array(input))
        return lks_invalid(problem, "input", "input must be a string or a list of items");
    for (size_t i = 0; i < json_array_size(input); i++)
        if (!read_item(dialogue, json_array_get(input, i), i, problem))
            return false;
    return true;
}

/* ---- Tools ---- */

/* Hosted kinds are skipped. */
static bool read_tools(lks_dialogue *dialogue, const json_t *tools, json_t *space, lks_problem *problem) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *type = lks_field(tool, "type");
        json_t *name = lks_field(tool, "name");
        flat_name flat;
        if (!space && lks_is_text(type, "namespace") &&
            !read_tools(dialogue, lks_field(tool, "tools"), name ? name : json_null(), problem))
            return false;
        if (!lks_is_text(type, "function") && !lks_is_text(type, "custom"))
            continue;
        if (!flatten(space, name, "tools", &flat, problem))
            return false;
        if (lks_is_text(type, "custom"))
            lks_dialogue_add_custom(dialogue, flat.text, tool);
        else
            lks_dialogue_add_function(
                dialogue,
                json_pack("{ss sO* sO* sO*}", "name", flat.text, "description",
                          lks_field(tool, "description"), "parameters", lks_field(tool, "parameters"),
                          "strict", json_is_true(lks_field(tool, "strict")) ? json_true() : NULL));
        if (json_is_string(space)) {
            lks_dialogue_note_origin(dialogue, flat.text, "namespace", json_incref(space));
            lks_dialogue_note_origin(dialogue, flat.text, "name", json_incref(name));
        }
    }
    return true;
}

bool lks_read_responses_request(lks_dialogue *dialogue, json_t *body, lks_problem *problem) {
    static const char *const stateful[] = {"previous_response_id", "conversation", "prompt", "background"};
    for (size_t i = 0; i < LKS_COUNT(stateful); i++)
        if (lks_field(body, stateful[i]) && !json_is_false(lks_field(body, stateful[i])))
            return lks_blame(problem, stateful[i], LKS_EUNSUPPORTED,
                             "%s is not supported, because nothing is stored here: send the whole input",
                             stateful[i]);
    json_t *tools = NULL;
    dialogue->messages_field = "input", dialogue->format_field = "text.format";
    lks_dialogue_set_effort(dialogue, lks_field(lks_field(body, "reasoning"), "effort"));
    return read_input(dialogue, body, problem) &&
           lks_read_typed(body, "tools", JSON_ARRAY, &tools, problem) &&
           read_tools(dialogue, tools, NULL, problem) && lks_dialogue_read_choice(dialogue, body, problem) &&
           lks_read_format(lks_field(lks_field(body, "text"), "format"), "text.format",
                           &dialogue->demands.schema, problem);
}
