/* Reads a request of Chat Completions into a dialogue. Templates expect messages in this very form, so they
 * are mended in place and keep whatever else they have. */
#include "daemon/api/dialogue.h"

static bool put(json_t *object, const char *name, json_t *value, lks_problem *problem) {
    return json_object_set_new(object, name, value) == 0 || lks_no_memory(problem);
}

/* ---- Messages ---- */

static bool read_role(json_t *message, size_t index, lks_problem *problem) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    const json_t *role = lks_field(message, "role");
    if (lks_is_text(role, "developer"))
        return put(message, "role", json_string("system"), problem);
    for (size_t i = 0; i < LKS_COUNT(roles); i++)
        if (lks_is_text(role, roles[i]))
            return true;
    return lks_invalid(
        problem, "messages",
        "messages[%zu] must be an object whose role is system, developer, user, assistant or tool", index);
}

static bool append_part(lks_buffer *joined, const json_t *part, size_t index, lks_problem *problem) {
    const json_t *type = lks_field(part, "type");
    bool is_refusal = lks_is_text(type, "refusal");
    const json_t *text = json_is_string(part) ? part : lks_field(part, is_refusal ? "refusal" : "text");
    if (json_is_string(type) && !is_refusal && !lks_is_text(type, "text") && !json_is_string(text))
        return lks_blame(problem, "messages", LKS_EUNSUPPORTED,
                         "messages[%zu].content: parts of type %.40s are not supported, only text", index,
                         json_string_value(type));
    if (!json_is_string(text))
        return lks_invalid(problem, "messages", "messages[%zu].content: each part needs a string as its text",
                           index);
    return lks_buffer_append(joined, json_string_value(text), json_string_length(text)) ||
           lks_no_memory(problem);
}

static bool read_content(json_t *message, size_t index, lks_problem *problem) {
    const json_t *content = lks_field(message, "content");
    if (json_is_string(content))
        return true;
    if (!json_is_array(content) && (content || !lks_is_text(lks_field(message, "role"), "assistant")))
        return lks_invalid(problem, "messages", "messages[%zu].content must be a string or a list of parts",
                           index);
    lks_buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(content); i++) {
        lks_buffer_puts(&joined, i > 0 ? "\n" : "");
        ok = append_part(&joined, json_array_get(content, i), index, problem);
    }
    ok = ok && put(message, "content", json_stringn(joined.data ? joined.data : "", joined.size), problem);
    lks_buffer_free(&joined);
    return ok;
}

static bool read_tool_call(json_t *call, lks_problem *problem) {
    const json_t *custom = lks_field(call, "custom");
    if (json_is_object(custom) && lks_is_text(lks_field(call, "type"), "custom"))
        return put(call, "function",
                   json_pack("{sO* s{sO*}}", "name", lks_field(custom, "name"), "arguments", "input",
                             lks_field(custom, "input")),
                   problem) &&
               put(call, "type", json_string("function"), problem);
    json_t *function = lks_field(call, "function");
    json_t *arguments = lks_field(function, "arguments");
    return !arguments || put(function, "arguments", lks_unquote_arguments(arguments), problem);
}

/* Templates ask whether a key is there, and SDKs send the unused ones as null or empty. */
static void drop_unused_members(json_t *message) {
    for (void *at = json_object_iter(message), *next = NULL; at; at = next) {
        next = json_object_iter_next(message, at);
        const json_t *value = json_object_iter_value(at);
        if (json_is_null(value) || (json_is_array(value) && json_array_size(value) == 0))
            json_object_del(message, json_object_iter_key(at));
    }
}

static bool read_message(json_t *message, size_t index, lks_problem *problem) {
    json_t *calls = NULL;
    if (!read_role(message, index, problem) || !read_content(message, index, problem) ||
        !lks_read_typed(message, "tool_calls", JSON_ARRAY, &calls, problem))
        return false;
    for (size_t i = 0; i < json_array_size(calls); i++)
        if (!read_tool_call(json_array_get(calls, i), problem))
            return false;
    drop_unused_members(message);
    json_t *reasoning = lks_field(message, "reasoning_content") ? NULL : lks_field(message, "reasoning");
    return !json_is_string(reasoning) || put(message, "reasoning_content", json_incref(reasoning), problem);
}

/* ---- Tools ---- */

/* Kinds that only a hosted service could run, such as web_search, are skipped. */
static bool read_tool(lks_dialogue *dialogue, const json_t *tool, size_t index, lks_problem *problem) {
    const json_t *type = lks_field(tool, "type");
    bool is_custom = lks_is_text(type, "custom");
    if (json_is_string(type) && !is_custom && !lks_is_text(type, "function"))
        return true;
    const char *member = is_custom ? "custom" : "function";
    json_t *definition = lks_field(tool, member);
    const char *name = json_string_value(lks_field(definition, "name"));
    if (!name)
        return lks_invalid(problem, "tools", "tools[%zu].%s.name must be a string", index, member);
    if (is_custom)
        lks_dialogue_add_custom(dialogue, name, definition);
    else
        lks_dialogue_add_function(dialogue, json_incref(definition));
    return true;
}

/* ---- The request ---- */

bool lks_read_chat_request(lks_dialogue *dialogue, json_t *body, lks_problem *problem) {
    lks_conversation *conversation = &dialogue->conversation;
    json_t *messages = lks_field(body, "messages"), *tools = NULL;
    bool continues = false;
    if (json_array_size(messages) == 0)
        return lks_invalid(problem, "messages", "messages must be a list of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!read_message(json_array_get(messages, i), i, problem))
            return false;
    conversation->messages = json_incref(messages);
    if (!lks_read_typed(body, "tools", JSON_ARRAY, &tools, problem) ||
        !lks_read_bool(body, "add_generation_prompt", &conversation->add_generation_prompt, problem) ||
        !lks_read_bool(lks_field(body, "chat_template_kwargs"), "add_generation_prompt",
                       &conversation->add_generation_prompt, problem) ||
        !lks_read_bool(body, "continue_final_message", &continues, problem))
        return false;
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (!read_tool(dialogue, json_array_get(tools, i), i, problem))
            return false;
    lks_dialogue_set_effort(dialogue, lks_field(body, "reasoning_effort"));
    if (lks_field(body, "documents"))
        lks_dialogue_set_variable(dialogue, "documents", json_incref(lks_field(body, "documents")));
    if (continues)
        lks_dialogue_continue_last(dialogue);
    dialogue->format_field = "response_format";
    return lks_dialogue_read_choice(dialogue, body, problem) &&
           lks_read_format(lks_field(body, "response_format"), "response_format", &dialogue->demands.schema,
                           problem);
}
