/* Turns OpenAI's messages and tools into a conversation. The request's JSON is changed in place. */
#include "daemon/api/openai.h"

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

/* On the wire, arguments are JSON in a string; templates want the object. Anything else is left as it came.
 */
static bool read_tool_call(json_t *call, lks_problem *problem) {
    const json_t *custom = lks_field(call, "custom");
    if (json_is_object(custom) && lks_is_text(lks_field(call, "type"), "custom"))
        return put(call, "function",
                   json_pack("{sO* s{sO*}}", "name", lks_field(custom, "name"), "arguments", "input",
                             lks_field(custom, "input")),
                   problem) &&
               put(call, "type", json_string("function"), problem);
    json_t *function = lks_field(call, "function");
    const json_t *text = lks_field(function, "arguments");
    if (!json_is_string(text))
        return true;
    size_t size = json_string_length(text);
    json_t *arguments = size == 0 ? json_object() : lks_parse_json(json_string_value(text), size, NULL);
    if (json_is_object(arguments))
        return put(function, "arguments", arguments, problem);
    json_decref(arguments);
    return true;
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
    return true;
}

/* ---- Tools ---- */

/* A custom tool takes free text. Templates know only functions, so it becomes one with a single string. */
static json_t *custom_as_function(const json_t *custom) {
    return json_pack("{ss s{sO sO* s{ss s{s{ss}} s[s]}}}", "type", "function", "function", "name",
                     lks_field(custom, "name"), "description", lks_field(custom, "description"), "parameters",
                     "type", "object", "properties", "input", "type", "string", "required", "input");
}

/* Kinds that only a hosted service could run, such as web_search, are skipped. */
static bool add_tool(json_t *tools, json_t *tool, size_t index, lks_problem *problem) {
    const json_t *type = lks_field(tool, "type");
    bool is_custom = lks_is_text(type, "custom");
    if (json_is_string(type) && !is_custom && !lks_is_text(type, "function"))
        return true;
    const char *member = is_custom ? "custom" : "function";
    const json_t *definition = lks_field(tool, member);
    if (!json_is_string(lks_field(definition, "name")))
        return lks_invalid(problem, "tools", "tools[%zu].%s.name must be a string", index, member);
    return json_array_append_new(tools, is_custom ? custom_as_function(definition) : json_incref(tool)) ==
               0 ||
           lks_no_memory(problem);
}

static bool read_tools(const json_t *body, json_t *tools, lks_problem *problem) {
    json_t *given = NULL;
    if (!lks_read_typed(body, "tools", JSON_ARRAY, &given, problem))
        return false;
    if (lks_is_text(lks_field(body, "tool_choice"), "none"))
        return true;
    for (size_t i = 0; i < json_array_size(given); i++)
        if (!add_tool(tools, json_array_get(given, i), i, problem))
            return false;
    return true;
}

/* ---- The conversation ---- */

static bool read_variables(const json_t *body, lks_conversation *conversation, lks_problem *problem) {
    static const char *const passed_on[] = {"reasoning_effort", "documents"};
    json_t *given = NULL;
    if (!lks_read_typed(body, "chat_template_kwargs", JSON_OBJECT, &given, problem) ||
        !lks_read_bool(body, "add_generation_prompt", &conversation->add_generation_prompt, problem) ||
        !lks_read_bool(given, "add_generation_prompt", &conversation->add_generation_prompt, problem))
        return false;
    for (size_t i = 0; i < LKS_COUNT(passed_on); i++) {
        json_t *value = lks_field(body, passed_on[i]);
        if (value && !put(conversation->variables, passed_on[i], json_incref(value), problem))
            return false;
    }
    return !given || json_object_update(conversation->variables, given) == 0 || lks_no_memory(problem);
}

bool lks_openai_encode_chat(const lks_served_model *model, json_t *body, lks_buffer *ids,
                            lks_problem *problem) {
    json_t *messages = lks_field(body, "messages");
    if (json_array_size(messages) == 0)
        return lks_invalid(problem, "messages", "messages must be a list of at least one message");
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (!read_message(json_array_get(messages, i), i, problem))
            return false;
    json_t *tools = json_array();
    lks_conversation conversation = {
        .messages = messages, .variables = json_object(), .add_generation_prompt = true};
    bool ok = read_tools(body, tools, problem) && read_variables(body, &conversation, problem);
    conversation.tools = json_array_size(tools) > 0 ? tools : NULL;
    ok = ok && lks_encode_conversation(model, &conversation, ids, problem);
    json_decref(tools);
    json_decref(conversation.variables);
    return ok;
}
