#include "daemon/api/dialogue.h"

#include <string.h>

#include "daemon/text/json_write.h"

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

/* ---- From a dialogue to a task ---- */

static bool read_and_encode(const lks_served_model *model, lks_dialogue_reader *read, json_t *body,
                            lks_dialogue *dialogue, lks_buffer *ids, lks_problem *problem) {
    lks_conversation *conversation = &dialogue->conversation;
    json_t *variables = NULL;
    *dialogue = (lks_dialogue){.conversation = {.variables = json_object(), .add_generation_prompt = true},
                               .origins = json_object(),
                               .messages_field = "messages"};
    if (!lks_read_typed(body, "chat_template_kwargs", JSON_OBJECT, &variables, problem) ||
        !lks_read_bool(body, "raw_reply", &dialogue->is_raw, problem) || !read(dialogue, body, problem))
        return false;
    lks_dialogue_end_message(dialogue);
    if (dialogue->is_out_of_memory ||
        (variables && json_object_update(conversation->variables, variables) != 0))
        return lks_no_memory(problem);
    const char *field = dialogue->messages_field;
    if (json_array_size(conversation->messages) == 0)
        return lks_invalid(problem, field, "%s must have at least one message", field);
    if (dialogue->hides_tools) {
        json_decref(conversation->tools);
        conversation->tools = NULL;
    }
    return lks_encode_conversation(model, conversation, field, ids, problem);
}

static void free_dialogue(lks_dialogue *dialogue) {
    const lks_conversation *conversation = &dialogue->conversation;
    json_t *values[] = {conversation->messages, conversation->tools, conversation->variables,
                        conversation->opening,  dialogue->origins,   dialogue->calls,
                        dialogue->call_id};
    for (size_t i = 0; i < LKS_COUNT(values); i++)
        json_decref(values[i]);
    lks_buffer_free(&dialogue->text);
    lks_buffer_free(&dialogue->reasoning);
}

bool lks_encode_dialogue(const lks_served_model *model, lks_dialogue_reader *read, json_t *body,
                         lks_buffer *ids, lks_problem *problem) {
    lks_dialogue dialogue;
    bool ok = read_and_encode(model, read, body, &dialogue, ids, problem);
    free_dialogue(&dialogue);
    return ok;
}

static bool list_schemas(lks_reply_form *form, const json_t *tools, bool *are_strict) {
    bool ok = !tools || (form->tools = json_object());
    *are_strict = tools != NULL;
    for (size_t i = 0; ok && i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i), *function = lks_field(tool, "function");
        json_t *schema = lks_field(function, "parameters");
        *are_strict &= json_is_true(lks_field(function, "strict"));
        ok = json_object_set_new(form->tools, name_of_tool(tool),
                                 schema ? json_incref(schema) : json_pack("{s{}}", "properties")) == 0;
    }
    return ok;
}

static bool meet_demands(lks_task *task, const lks_dialogue *dialogue, bool are_strict,
                         lks_problem *problem) {
    const lks_demands demands = dialogue->demands;
    const char *field = demands.must_call ? "tool_choice" : dialogue->format_field;
    if (demands.must_call && !task->form.tools)
        return lks_invalid(problem, field,
                           "tool_choice asks for a call, but there is no function or custom tool");
    if (demands.tool && !json_object_get(task->form.tools, demands.tool))
        return lks_invalid(problem, field, "tool_choice names %.100s, which is not among the tools",
                           demands.tool);
    if ((demands.must_call || demands.schema) && dialogue->conversation.opening)
        return lks_blame(problem, field, LKS_EUNSUPPORTED,
                         "%s cannot be enforced on a reply that has already begun", field);
    if (demands.must_call || demands.schema)
        return lks_task_constrain(task, demands, field, problem);
    /* Agents mark tools as strict whose schemas no server can enforce, so that is no reason to refuse. */
    if (are_strict && task->form.syntax->style != LKS_CALLS_BARE &&
        !lks_task_constrain(task, demands, "tools", &(lks_problem){0}))
        lks_grammar_free(&task->grammar);
    return true;
}

static bool shape_replies(lks_task *task, const lks_dialogue *dialogue, const lks_buffer *ids,
                          lks_problem *problem) {
    const lks_conversation *conversation = &dialogue->conversation;
    lks_reply_form *form = &task->form;
    bool are_strict = false;
    form->syntax = &lks_format_for(task->model, conversation)->syntax;
    form->starts_text = !conversation->opening;
    form->thought = conversation->opening ? LKS_THOUGHT_OVER
                                          : lks_thought_after(form->syntax, (const uint32_t *)ids->data,
                                                              ids->size / sizeof(uint32_t));
    form->takes_one_call = dialogue->takes_one_call;
    task->origins = json_incref(dialogue->origins);
    if (!list_schemas(form, conversation->tools, &are_strict))
        return lks_no_memory(problem);
    if (!meet_demands(task, dialogue, are_strict, problem))
        return false;
    if (dialogue->is_raw) {
        json_decref(form->tools);
        form->tools = NULL, form->syntax = NULL;
    }
    return true;
}

bool lks_task_add_dialogue(lks_task *task, lks_dialogue_reader *read, json_t *body, lks_problem *problem) {
    lks_dialogue dialogue;
    lks_buffer ids = {0};
    bool ok = read_and_encode(task->model, read, body, &dialogue, &ids, problem) &&
              shape_replies(task, &dialogue, &ids, problem) &&
              lks_task_add_encoded(task, &ids, dialogue.messages_field, problem);
    free_dialogue(&dialogue);
    lks_buffer_free(&ids);
    return ok;
}

/* ---- Calls in a reply ---- */

const json_t *lks_origin_of(const lks_task *task, const lks_part *call) {
    return json_object_get(task->origins, call->name.data);
}

void lks_write_whole_arguments(lks_buffer *out, const lks_part *call) {
    lks_buffer_append(out, call->text.data, call->text.size);
    lks_buffer_puts(out, call->lacking ? call->lacking : "");
}

/* A model that has given the one argument another name still means it. */
void lks_write_custom_input(lks_buffer *out, const lks_part *call) {
    lks_buffer whole = {0};
    lks_write_whole_arguments(&whole, call);
    json_t *arguments = lks_parse_json(whole.data, whole.size, NULL);
    const json_t *input = json_object_size(arguments) == 1
                              ? json_object_iter_value(json_object_iter(arguments))
                              : lks_field(arguments, "input");
    if (json_is_string(input) || json_object_size(arguments) == 0)
        lks_write_string(out, json_string_value(input), json_string_length(input));
    else
        lks_write_string(out, whole.data, whole.size);
    out->failed |= whole.failed;
    json_decref(arguments);
    lks_buffer_free(&whole);
}
