#include "daemon/api/conversation.h"

#include <stdlib.h>
#include <string.h>

#include "daemon/text/json_parse.h"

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

/* ---- How it takes tools ---- */

#define PROBE_USER "{\"role\": \"user\", \"content\": \"lockstep-probe-user\"}"
#define PROBE_CALL_WITH(id, given)                                                                           \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": {\"name\": \"" id                            \
    "\", \"arguments\": " given "}}"
#define PROBE_CALL(id) PROBE_CALL_WITH(id, "{}")
#define PROBE_TURN(calls) "{\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [" calls "]}"
#define PROBE_RESULT "{\"role\": \"tool\", \"tool_call_id\": \"probecall\", \"content\": \"\"}"

static bool shows(const lks_chat_format *format, const char *messages, const char *wanted) {
    lks_conversation probe = {.messages = json_loads(messages, 0, NULL),
                              .tools = json_pack("[{ss s{ss ss s{ss s{}}}}]", "type", "function", "function",
                                                 "name", "lockstep-probe-tool", "description", "",
                                                 "parameters", "type", "object", "properties"),
                              .add_generation_prompt = true};
    lks_rendering rendering = {0};
    lks_error ignored;
    bool is_shown = render(format, &probe, &rendering, &ignored) && strstr(rendering.text, wanted);
    lks_rendering_free(&rendering);
    json_decref(probe.messages);
    json_decref(probe.tools);
    return is_shown;
}

static void find_tool_support(lks_chat_format *format, const char *source) {
    static const char one_call[] =
        "[" PROBE_USER "," PROBE_TURN(PROBE_CALL("probecall")) "," PROBE_RESULT "]";
    static const char two_calls[] =
        "[" PROBE_USER "," PROBE_TURN(PROBE_CALL("probecall") "," PROBE_CALL("probenext")) "," PROBE_RESULT
                                                                                           "]";
    static const char more_text[] =
        "[" PROBE_USER "," PROBE_TURN(PROBE_CALL("probecall")) "," PROBE_RESULT "," PROBE_USER "]";
    static const char text_call[] =
        "[" PROBE_USER "," PROBE_TURN(PROBE_CALL_WITH("probecall", "\"text\"")) "," PROBE_RESULT "]";
    lks_template_habits *habits = &format->habits;
    habits->ignores_tools =
        shows(format, "[" PROBE_USER "]", "") && !shows(format, "[" PROBE_USER "]", "lockstep-probe-tool");
    bool shows_calls = shows(format, one_call, "probecall");
    habits->takes_one_call = shows_calls && !shows(format, two_calls, "probenext");
    habits->refuses_user_after_tool = shows_calls && !shows(format, more_text, "");
    habits->needs_object_arguments = shows_calls && !shows(format, text_call, "");
    lks_syntax_init(&format->syntax, format->tokenizer, source,
                    habits->ignores_tools ? LKS_CALLS_HERMES : lks_find_call_style(source));
    habits->needs_short_ids =
        format->syntax.style == LKS_CALLS_LIST || format->syntax.style == LKS_CALLS_NAMED;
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
    if (!format->compiled)
        return;
    format->habits.system = find_system_support(format);
    format->habits.moves_system =
        keeps_messages(format, "suau", false) && !keeps_messages(format, "suau", true);
    find_tool_support(format, source->data);
}

void lks_chat_format_close(lks_chat_format *format) {
    lks_template_free(format->compiled);
    format->compiled = NULL;
}

static bool encode_rendering(const lks_tokenizer *tokenizer, lks_rendering *rendering, const json_t *opening,
                             int32_t **ids, size_t *n_ids, lks_error *err) {
    const size_t length = rendering->length + json_string_length(opening);
    char *text = realloc(rendering->text, length + 1);
    rendering->text = text ? text : rendering->text;
    lks_text_range *ranges = text ? calloc(rendering->n_untrusted + 1, sizeof *ranges) : NULL;
    if (!ranges)
        return out_of_memory(err);
    memcpy(text + rendering->length, lks_text_of(opening), json_string_length(opening) + 1);
    ranges[rendering->n_untrusted] = (lks_text_range){rendering->length, length};
    for (size_t i = 0; i < rendering->n_untrusted; i++)
        ranges[i] = (lks_text_range){rendering->untrusted[i].start, rendering->untrusted[i].end};
    /* The template writes its own BOS. */
    lks_encode_options options = {
        .parse_control = true, .untrusted = ranges, .n_untrusted = rendering->n_untrusted + 1};
    bool encoded = lks_tokenizer_encode(tokenizer, text, length, &options, ids, n_ids, err);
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
    fitted.messages = lks_fit_messages(conversation->messages, conversation->tools, &format->habits);
    if (!fitted.messages)
        return out_of_memory(err);
    lks_rendering rendering = {0};
    bool encoded = render(format, &fitted, &rendering, err) &&
                   encode_rendering(format->tokenizer, &rendering, conversation->opening, ids, n_ids, err);
    lks_rendering_free(&rendering);
    json_decref(fitted.messages);
    return encoded;
}
