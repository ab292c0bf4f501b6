#include "daemon/api/fitting.h"

#include <ctype.h>
#include <stdlib.h>
#include <xxhash.h>

#include "daemon/text/json_parse.h"
#include "daemon/text/json_write.h"

#define SHORT_ID 9

static bool has_role(const json_t *messages, size_t index, const char *role) {
    return lks_is_text(json_object_get(json_array_get(messages, index), "role"), role);
}

static void append_content(lks_buffer *text, const json_t *messages, size_t index) {
    const json_t *content = json_object_get(json_array_get(messages, index), "content");
    lks_buffer_append(text, json_string_value(content), json_string_length(content));
}

static json_t *take_message(const char *role, lks_buffer *text) {
    json_t *message = text->failed ? NULL
                                   : json_pack("{ss ss%}", "role", role, "content",
                                               text->data ? text->data : "", text->size);
    lks_buffer_free(text);
    return message;
}

/* Takes the message. If memory has run out, it releases the list and returns NULL. */
static json_t *appended(json_t *list, json_t *message) {
    if (json_array_append_new(list, message) == 0)
        return list;
    json_decref(list);
    return NULL;
}

/* ---- System messages ----
 * Leading ones become one, and a later one becomes user text. */

static bool is_from_client(const json_t *messages, size_t index) {
    return has_role(messages, index, "system") || has_role(messages, index, "user");
}

static json_t *join_messages(const json_t *messages, size_t first, size_t end, const char *role) {
    lks_buffer text = {0};
    for (size_t i = first; i < end; i++) {
        lks_buffer_puts(&text, i > first ? "\n\n" : "");
        append_content(&text, messages, i);
    }
    return take_message(role, &text);
}

/* The message that stands for messages[first, *end). */
static json_t *next_fitted(const json_t *messages, size_t first, lks_system_support support, size_t *end) {
    *end = first + 1;
    if (first == 0 && support == LKS_SYSTEM_FIRST && has_role(messages, 0, "system")) {
        while (has_role(messages, *end, "system"))
            ++*end;
        return join_messages(messages, 0, *end, "system");
    }
    while (is_from_client(messages, *end - 1) && is_from_client(messages, *end) &&
           (has_role(messages, *end - 1, "system") || has_role(messages, *end, "system")))
        ++*end;
    if (*end - first > 1 || has_role(messages, first, "system"))
        return join_messages(messages, first, *end, "user");
    return json_incref(json_array_get(messages, first));
}

static json_t *fit_system_messages(json_t *messages, lks_system_support support) {
    if (support == LKS_SYSTEM_ANYWHERE)
        return json_incref(messages);
    json_t *fitted = json_array();
    for (size_t first = 0, end = 0; fitted && first < json_array_size(messages); first = end)
        fitted = appended(fitted, next_fitted(messages, first, support, &end));
    return fitted;
}

/* ---- Tools, for a template that knows none ---- */

static void append_json(lks_buffer *text, const json_t *value) {
    char *dumped = json_dumps(value, JSON_ENCODE_ANY);
    text->failed |= !dumped;
    lks_buffer_puts(text, dumped ? dumped : "");
    free(dumped);
}

static json_t *describe_tools(const json_t *messages, const json_t *tools) {
    lks_buffer text = {0};
    if (has_role(messages, 0, "system"))
        append_content(&text, messages, 0);
    lks_buffer_puts(&text, text.size > 0 ? "\n\nYou can call these tools:\n" : "You can call these tools:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        append_json(&text, lks_field(json_array_get(tools, i), "function"));
        lks_buffer_puts(&text, "\n");
    }
    lks_buffer_puts(
        &text,
        "\nTo call one, write:\n<tool_call>\n{\"name\": \"NAME\", \"arguments\": {...}}\n</tool_call>\n"
        "Its result comes back within <tool_response>.");
    return take_message("system", &text);
}

static json_t *spell_calls(const json_t *messages, size_t index) {
    const json_t *calls = lks_field(json_array_get(messages, index), "tool_calls");
    lks_buffer text = {0};
    append_content(&text, messages, index);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *function = lks_field(json_array_get(calls, i), "function"),
                     *arguments = lks_field(function, "arguments");
        lks_buffer_puts(&text, text.size > 0 ? "\n<tool_call>\n{\"name\": " : "<tool_call>\n{\"name\": ");
        lks_write_text(&text, lks_text_of(lks_field(function, "name")));
        lks_buffer_puts(&text, ", \"arguments\": ");
        append_json(&text, arguments ? arguments : json_null());
        lks_buffer_puts(&text, "}\n</tool_call>");
    }
    return take_message("assistant", &text);
}

/* Moves *index to the last message that it takes. */
static json_t *spell_results(const json_t *messages, size_t *index) {
    lks_buffer text = {0};
    for (; has_role(messages, *index, "tool"); ++*index) {
        lks_buffer_puts(&text, text.size > 0 ? "\n<tool_response>\n" : "<tool_response>\n");
        append_content(&text, messages, *index);
        lks_buffer_puts(&text, "\n</tool_response>");
    }
    if (has_role(messages, *index, "user") && lks_buffer_puts(&text, "\n\n"))
        append_content(&text, messages, *index);
    else
        --*index;
    return take_message("user", &text);
}

static json_t *spell_out_tools(json_t *messages, const json_t *tools) {
    json_t *fitted = appended(json_array(), describe_tools(messages, tools));
    for (size_t i = has_role(messages, 0, "system"); fitted && i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        fitted = appended(fitted, has_role(messages, i, "tool")      ? spell_results(messages, &i)
                                  : lks_field(message, "tool_calls") ? spell_calls(messages, i)
                                                                     : json_incref(message));
    }
    return fitted;
}

/* ---- Calls and their results ---- */

static const char *id_of(const json_t *holder, const char *key) {
    return lks_text_of(lks_field(holder, key));
}

/* Results are paired by id, or by their order if the ids do not tell. Moves *index to the last of them. */
static json_t *add_pairs(json_t *fitted, const json_t *messages, size_t *index) {
    json_t *turn = json_array_get(messages, *index), *calls = lks_field(turn, "tool_calls"),
           *by_id = json_object();
    size_t first = *index + 1, n_calls = json_array_size(calls), n_results = 0, n_matched = 0;
    for (; has_role(messages, first + n_results, "tool"); n_results++)
        json_object_set(by_id, id_of(json_array_get(messages, first + n_results), "tool_call_id"),
                        json_array_get(messages, first + n_results));
    for (size_t n = 0; n < n_calls; n++)
        n_matched += json_object_get(by_id, id_of(json_array_get(calls, n), "id")) != NULL;
    bool ids_tell = n_matched == n_results && json_object_size(by_id) == n_results;
    for (size_t n = 0; fitted && n < n_calls; n++) {
        json_t *call = json_array_get(calls, n);
        json_t *result = ids_tell        ? json_object_get(by_id, id_of(call, "id"))
                         : n < n_results ? json_array_get(messages, first + n)
                                         : NULL;
        json_t *text = n == 0 ? json_incref(lks_field(turn, "content")) : json_string("");
        fitted = appended(
            fitted, json_pack("{ss so s[O]}", "role", "assistant", "content", text, "tool_calls", call));
        if (fitted && result)
            fitted = appended(fitted, json_incref(result));
    }
    json_decref(by_id);
    *index += n_results < n_calls ? n_results : n_calls;
    return fitted;
}

/* Each call gets a message of its own, and then its result. The turn's text goes with the first. */
static json_t *part_calls(json_t *messages) {
    json_t *fitted = json_array();
    for (size_t i = 0; fitted && i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        bool has_several = json_array_size(lks_field(message, "tool_calls")) > 1;
        fitted = has_several ? add_pairs(fitted, messages, &i) : appended(fitted, json_incref(message));
    }
    return fitted;
}

static json_t *join_text_to_results(json_t *messages) {
    json_t *fitted = json_array();
    for (size_t first = 0, end = 0; fitted && first < json_array_size(messages); first = end) {
        for (end = first + 1; has_role(messages, first, "tool") && has_role(messages, end, "user");)
            end++;
        json_t *message = json_array_get(messages, first);
        json_t *joined = end > first + 1 ? join_messages(messages, first, end, "tool") : json_incref(message);
        json_object_update_missing(joined, message);
        fitted = appended(fitted, joined);
    }
    return fitted;
}

static bool shorten_id(json_t *holder, const char *key) {
    static const char letters[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
    const char *id = lks_text_of(lks_field(holder, key));
    size_t size = json_string_length(lks_field(holder, key)), n_fine = 0;
    while (isalnum((unsigned char)id[n_fine]))
        n_fine++;
    if (!json_is_object(holder) || (size == SHORT_ID && n_fine == size))
        return true;
    char short_id[SHORT_ID];
    uint64_t hash = XXH3_64bits(id, size);
    for (size_t i = 0; i < SHORT_ID; i++, hash /= sizeof letters - 1)
        short_id[i] = letters[hash % (sizeof letters - 1)];
    return json_object_set_new(holder, key, json_stringn(short_id, SHORT_ID)) == 0;
}

static json_t *shorten_ids(json_t *messages) {
    bool ok = true;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i), *calls = lks_field(message, "tool_calls");
        ok &= !has_role(messages, i, "tool") || shorten_id(message, "tool_call_id");
        for (size_t n = 0; n < json_array_size(calls); n++)
            ok &= shorten_id(json_array_get(calls, n), "id");
    }
    return ok ? json_incref(messages) : NULL;
}

/* An unfinished call comes back with arguments that are no object. */
static json_t *wrap_arguments(json_t *messages) {
    bool ok = true;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *calls = lks_field(json_array_get(messages, i), "tool_calls");
        for (size_t n = 0; n < json_array_size(calls); n++) {
            json_t *function = lks_field(json_array_get(calls, n), "function");
            json_t *given = lks_field(function, "arguments");
            if (given && !json_is_object(given))
                ok &= json_object_set_new(function, "arguments", json_pack("{sO}", "arguments", given)) == 0;
        }
    }
    return ok ? json_incref(messages) : NULL;
}

static json_t *replaced(json_t *old, json_t *fitted) {
    json_decref(old);
    return fitted;
}

json_t *lks_fit_messages(json_t *messages, const json_t *tools, const lks_template_habits *habits) {
    json_t *fitted =
        tools && habits->ignores_tools ? spell_out_tools(messages, tools) : json_incref(messages);
    if (fitted)
        fitted =
            replaced(fitted, fit_system_messages(fitted, tools && habits->moves_system ? LKS_SYSTEM_NOWHERE
                                                                                       : habits->system));
    if (fitted && habits->takes_one_call)
        fitted = replaced(fitted, part_calls(fitted));
    if (fitted && habits->refuses_user_after_tool)
        fitted = replaced(fitted, join_text_to_results(fitted));
    if (fitted && habits->needs_object_arguments)
        fitted = replaced(fitted, wrap_arguments(fitted));
    return fitted && habits->needs_short_ids ? replaced(fitted, shorten_ids(fitted)) : fitted;
}
