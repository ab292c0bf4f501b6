/* Turns a dialogue into a prompt, and into the form and the grammar of its replies. */
#include "daemon/api/dialogue.h"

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
        const json_t *function = lks_field(json_array_get(tools, i), "function");
        json_t *schema = lks_field(function, "parameters");
        *are_strict &= json_is_true(lks_field(function, "strict"));
        ok = json_object_set_new(form->tools, lks_text_of(lks_field(function, "name")),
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
