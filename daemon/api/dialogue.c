#include "daemon/api/dialogue.h"

#include <string.h>

static void put(lks_dialogue *dialogue, json_t *object, const char *key, json_t *value) {
    dialogue->is_out_of_memory |= json_object_set_new(object, key, value) != 0;
}

static void append(lks_dialogue *dialogue, json_t **list, json_t *value) {
    *list = *list ? *list : json_array();
    dialogue->is_out_of_memory |= json_array_append_new(*list, value) != 0;
}

/* ---- Messages ---- */

static json_t *take_text(lks_buffer *text) {
    json_t *string = text->failed ? NULL : json_stringn_nocheck(text->data ? text->data : "", text->size);
    lks_buffer_free(text);
    return string;
}

void lks_dialogue_end_message(lks_dialogue *dialogue) {
    if (!dialogue->role)
        return;
    json_t *message =
        json_pack("{ss so so* so*}", "role", dialogue->role, "content", take_text(&dialogue->text),
                  "tool_calls", dialogue->calls, "tool_call_id", dialogue->call_id);
    if (dialogue->reasoning.size > 0 || dialogue->reasoning.failed)
        put(dialogue, message, "reasoning_content", take_text(&dialogue->reasoning));
    append(dialogue, &dialogue->conversation.messages, message);
    dialogue->role = NULL;
    dialogue->calls = dialogue->call_id = NULL;
}

void lks_dialogue_speak(lks_dialogue *dialogue, const char *role) {
    if (dialogue->role && strcmp(dialogue->role, role) != 0)
        lks_dialogue_end_message(dialogue);
    dialogue->role = role;
}

static void add_piece(lks_buffer *whole, const char *text, size_t size) {
    lks_buffer_puts(whole, whole->size > 0 && size > 0 ? "\n\n" : "");
    lks_buffer_append(whole, text, size);
}

void lks_dialogue_add_text(lks_dialogue *dialogue, const char *text, size_t size) {
    add_piece(&dialogue->text, text, size);
}

void lks_dialogue_add_reasoning(lks_dialogue *dialogue, const json_t *text) {
    if (json_string_length(text) == 0)
        return;
    lks_dialogue_speak(dialogue, "assistant");
    add_piece(&dialogue->reasoning, json_string_value(text), json_string_length(text));
}

void lks_dialogue_add_call(lks_dialogue *dialogue, const json_t *id, const char *name, json_t *arguments) {
    lks_dialogue_speak(dialogue, "assistant");
    append(dialogue, &dialogue->calls,
           json_pack("{ss ss s{ss so}}", "id", lks_text_of(id), "type", "function", "function", "name", name,
                     "arguments", arguments));
}

void lks_dialogue_begin_result(lks_dialogue *dialogue, const json_t *id) {
    lks_dialogue_end_message(dialogue);
    dialogue->role = "tool";
    dialogue->call_id = json_string(lks_text_of(id));
}

void lks_dialogue_continue_last(lks_dialogue *dialogue) {
    lks_conversation *conversation = &dialogue->conversation;
    lks_dialogue_end_message(dialogue);
    size_t count = json_array_size(conversation->messages);
    const json_t *last = count > 1 ? json_array_get(conversation->messages, count - 1) : NULL;
    if (!lks_is_text(lks_field(last, "role"), "assistant") || lks_field(last, "tool_calls"))
        return;
    if (json_string_length(lks_field(last, "content")) > 0) {
        conversation->opening = json_incref(lks_field(last, "content"));
        lks_dialogue_set_variable(dialogue, "enable_thinking", json_false());
    }
    conversation->add_generation_prompt = true;
    json_array_remove(conversation->messages, count - 1);
}

json_t *lks_unquote_arguments(json_t *arguments) {
    if (!arguments || lks_is_text(arguments, ""))
        return json_object();
    json_t *parsed = json_is_string(arguments)
                         ? lks_parse_json(json_string_value(arguments), json_string_length(arguments), NULL)
                         : NULL;
    if (json_is_object(parsed))
        return parsed;
    json_decref(parsed);
    return json_incref(arguments);
}

/* ---- Tools and settings ---- */

void lks_dialogue_add_function(lks_dialogue *dialogue, json_t *function) {
    append(dialogue, &dialogue->conversation.tools,
           json_pack("{ss so}", "type", "function", "function", function));
}

/* Templates know only functions, so it becomes one with a single string. Its grammar is shown, not enforced.
 */
void lks_dialogue_add_custom(lks_dialogue *dialogue, const char *name, const json_t *custom) {
    const json_t *format = lks_field(custom, "format"), *inner = lks_field(format, "grammar");
    const char *grammar = lks_text_of(lks_field(inner ? inner : format, "definition"));
    json_t *input = grammar[0] ? json_pack("{ss ss+}", "type", "string", "description",
                                           "Text in this grammar:\n", grammar)
                               : json_pack("{ss}", "type", "string");
    lks_dialogue_add_function(dialogue,
                              json_pack("{ss sO* s{ss s{so} s[s]}}", "name", name, "description",
                                        lks_field(custom, "description"), "parameters", "type", "object",
                                        "properties", "input", input, "required", "input"));
    lks_dialogue_note_origin(dialogue, name, "custom", json_true());
}

void lks_dialogue_note_origin(lks_dialogue *dialogue, const char *tool, const char *key, json_t *value) {
    if (!json_object_get(dialogue->origins, tool))
        put(dialogue, dialogue->origins, tool, json_object());
    put(dialogue, json_object_get(dialogue->origins, tool), key, value);
}

void lks_dialogue_set_variable(lks_dialogue *dialogue, const char *name, json_t *value) {
    put(dialogue, dialogue->conversation.variables, name, value);
}

void lks_dialogue_set_effort(lks_dialogue *dialogue, json_t *effort) {
    if (!effort)
        return;
    lks_dialogue_set_variable(dialogue, "reasoning_effort", json_incref(effort));
    lks_dialogue_set_variable(dialogue, "enable_thinking",
                              json_boolean(!lks_is_text(effort, "none") && !lks_is_text(effort, "minimal")));
}

static const char *name_of_tool(const json_t *tool) {
    return lks_text_of(lks_field(lks_field(tool, "function"), "name"));
}

/* Chat Completions has the name one level deeper than Responses. */
static const char *chosen_name(const json_t *choice) {
    const json_t *inner = lks_field(choice, lks_text_of(lks_field(choice, "type")));
    return json_string_value(lks_field(json_is_object(inner) ? inner : choice, "name"));
}

static void keep_allowed_tools(lks_dialogue *dialogue, const json_t *allowed) {
    json_t *names = json_object(), *tools = dialogue->conversation.tools;
    for (size_t i = 0; i < json_array_size(allowed); i++)
        if (chosen_name(json_array_get(allowed, i)))
            put(dialogue, names, chosen_name(json_array_get(allowed, i)), json_true());
    dialogue->conversation.tools = NULL;
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_object_get(names, name_of_tool(json_array_get(tools, i))))
            append(dialogue, &dialogue->conversation.tools, json_incref(json_array_get(tools, i)));
    json_decref(tools);
    json_decref(names);
}

bool lks_dialogue_read_choice(lks_dialogue *dialogue, const json_t *body, lks_problem *problem) {
    const json_t *choice = lks_field(body, "tool_choice");
    bool is_parallel = true;
    if (!lks_read_bool(body, "parallel_tool_calls", &is_parallel, problem))
        return false;
    if (lks_is_text(lks_field(choice, "type"), "allowed_tools")) {
        choice = lks_field(choice, "allowed_tools") ? lks_field(choice, "allowed_tools") : choice;
        keep_allowed_tools(dialogue, lks_field(choice, "tools"));
        choice = lks_field(choice, "mode");
    }
    dialogue->hides_tools = lks_is_text(choice, "none");
    dialogue->demands.tool = chosen_name(choice);
    dialogue->demands.must_call = dialogue->demands.tool || lks_is_text(choice, "required");
    dialogue->takes_one_call = !is_parallel || dialogue->demands.tool;
    bool asks_nothing = !choice || lks_is_text(choice, "auto") || lks_is_text(choice, "") ||
                        (json_is_object(choice) && json_object_size(choice) == 0);
    return asks_nothing || dialogue->hides_tools || dialogue->demands.must_call ||
           lks_invalid(problem, "tool_choice",
                       "tool_choice must be auto, none or required, or name a function or a custom tool");
}
