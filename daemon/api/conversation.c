#include "daemon/api/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/api/json_read.h"

static bool out_of_memory(lks_error *err) {
    return lks_fail(err, LKS_ENOMEM, "out of memory for the conversation");
}

/* ---- Rendering ---- */

static json_t *trusted_variables(const lks_tokenizer *tokenizer, bool add_generation_prompt) {
    return json_pack("{ss ss ss ss sb}", "bos_token", lks_tokenizer_role_text(tokenizer, LKS_ROLE_BOS),
                     "eos_token", lks_tokenizer_role_text(tokenizer, LKS_ROLE_EOS), "unk_token",
                     lks_tokenizer_role_text(tokenizer, LKS_ROLE_UNK), "pad_token",
                     lks_tokenizer_role_text(tokenizer, LKS_ROLE_PAD), "add_generation_prompt",
                     add_generation_prompt);
}

static bool render(const lks_chat_format *format, const lks_conversation *conversation, lks_rendering *out,
                   lks_error *err) {
    json_t *trusted = trusted_variables(format->tokenizer, conversation->add_generation_prompt);
    json_t *request = conversation->variables ? json_copy(conversation->variables) : json_object();
    bool built = trusted && json_object_set(request, "messages", conversation->messages) == 0 &&
                 (!conversation->tools || json_object_set(request, "tools", conversation->tools) == 0);
    bool rendered = built ? lks_template_render(format->compiled, trusted, request, time(NULL), out, err)
                          : out_of_memory(err);
    json_decref(trusted);
    json_decref(request);
    return rendered;
}

/* ---- Where a template takes system messages ----
 * Templates refuse, drop or move a system message that they do not expect, so each is tried once. */

/* roles has a letter for each message. True if all their texts come out, and if `in_order`, in order. */
static bool keeps_messages(const lks_chat_format *format, const char *roles, bool in_order) {
    lks_conversation probe = {.messages = json_array(), .add_generation_prompt = true};
    char marker[] = "lockstep-probe-?";
    char *serial = strchr(marker, '?');
    for (size_t i = 0; roles[i]; i++) {
        const char *role = roles[i] == 's' ? "system" : roles[i] == 'u' ? "user" : "assistant";
        *serial = (char)('a' + i);
        json_array_append_new(probe.messages, json_pack("{ss ss}", "role", role, "content", marker));
    }
    lks_rendering rendering = {0};
    lks_error ignored;
    const char *found = render(format, &probe, &rendering, &ignored) ? rendering.text : NULL;
    for (size_t i = 0; found && roles[i]; i++) {
        *serial = (char)('a' + i);
        found = strstr(in_order ? found : rendering.text, marker);
    }
    bool kept = found != NULL;
    lks_rendering_free(&rendering);
    json_decref(probe.messages);
    return kept;
}

static lks_system_support find_system_support(const lks_chat_format *format) {
    if (keeps_messages(format, "ssusaus", true) && keeps_messages(format, "us", true))
        return LKS_SYSTEM_ANYWHERE;
    /* A template that fails on a plain user message has told us nothing, so its input is changed least. */
    if (!keeps_messages(format, "u", false))
        return LKS_SYSTEM_ANYWHERE;
    return keeps_messages(format, "su", false) ? LKS_SYSTEM_FIRST : LKS_SYSTEM_NOWHERE;
}

/* ---- Fitting messages to such a template ----
 * Leading system messages become one. A later one becomes user text where it stands, since moving it to the
 * top would change the start of the prompt from turn to turn. */

static bool has_role(const json_t *messages, size_t index, const char *role) {
    return lks_is_text(json_object_get(json_array_get(messages, index), "role"), role);
}

static bool is_from_client(const json_t *messages, size_t index) {
    return has_role(messages, index, "system") || has_role(messages, index, "user");
}

static json_t *join_messages(const json_t *messages, size_t first, size_t end, const char *role) {
    lks_buffer text = {0};
    for (size_t i = first; i < end; i++) {
        const json_t *content = json_object_get(json_array_get(messages, i), "content");
        lks_buffer_puts(&text, i > first ? "\n\n" : "");
        lks_buffer_append(&text, json_string_value(content), json_string_length(content));
    }
    json_t *joined =
        text.failed ? NULL : json_pack("{ss ss%}", "role", role, "content", text.data, text.size);
    lks_buffer_free(&text);
    return joined;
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

static json_t *fit_messages(json_t *messages, lks_system_support support) {
    if (support == LKS_SYSTEM_ANYWHERE)
        return json_incref(messages);
    json_t *fitted = json_array();
    for (size_t first = 0, end = 0; first < json_array_size(messages); first = end) {
        if (json_array_append_new(fitted, next_fitted(messages, first, support, &end)) != 0) {
            json_decref(fitted);
            return NULL;
        }
    }
    return fitted;
}

/* ---- The format ---- */

void lks_chat_format_open(lks_chat_format *format, const lks_buffer *source, const lks_tokenizer *tokenizer) {
    *format = (lks_chat_format){.tokenizer = tokenizer};
    lks_error *error = &format->error;
    if (!tokenizer)
        lks_error_set(error, LKS_EUNSUPPORTED,
                      "the model has no tokenizer: send token ids to /v1/completions");
    else if (source->size == 0)
        lks_error_set(error, LKS_EUNSUPPORTED, "the model has no chat template: use /v1/completions");
    else if (!lks_template_compile(&format->compiled, source->data, source->size, error))
        lks_error_set(error, LKS_EUNSUPPORTED, "the model's chat template cannot be used: %s", error->text);
    else
        format->system = find_system_support(format);
}

void lks_chat_format_close(lks_chat_format *format) {
    lks_template_free(format->compiled);
    format->compiled = NULL;
}

static bool encode_rendering(const lks_tokenizer *tokenizer, const lks_rendering *rendering, int32_t **ids,
                             size_t *n_ids, lks_error *err) {
    lks_text_range *ranges = calloc(rendering->n_untrusted + 1, sizeof *ranges);
    if (!ranges)
        return out_of_memory(err);
    for (size_t i = 0; i < rendering->n_untrusted; i++)
        ranges[i] = (lks_text_range){rendering->untrusted[i].start, rendering->untrusted[i].end};
    /* The template writes its own BOS. */
    lks_encode_options options = {
        .parse_control = true, .untrusted = ranges, .n_untrusted = rendering->n_untrusted};
    bool encoded =
        lks_tokenizer_encode(tokenizer, rendering->text, rendering->length, &options, ids, n_ids, err);
    free(ranges);
    return encoded;
}

bool lks_chat_format_encode(const lks_chat_format *format, const lks_conversation *conversation,
                            int32_t **ids, size_t *n_ids, lks_error *err) {
    if (!format->compiled) {
        *err = format->error;
        return false;
    }
    lks_conversation fitted = *conversation;
    fitted.messages = fit_messages(conversation->messages, format->system);
    if (!fitted.messages)
        return out_of_memory(err);
    lks_rendering rendering = {0};
    bool encoded = render(format, &fitted, &rendering, err) &&
                   encode_rendering(format->tokenizer, &rendering, ids, n_ids, err);
    lks_rendering_free(&rendering);
    json_decref(fitted.messages);
    return encoded;
}
