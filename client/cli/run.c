#include <string.h>
#include <unistd.h>

#include "client/cli/answer.h"
#include "client/cli/chat.h"
#include "client/cli/commands.h"
#include "client/cli/io.h"

/* The final line end is the shell's or the editor's, so `echo Hi |` asks the same as the argument Hi. */
static bool read_prompt(const lks_options *options, lks_buffer *prompt, lks_error *err) {
    if (options->prompt) {
        if (!lks_buffer_puts(prompt, options->prompt))
            return lks_out_of_memory(err);
    } else {
        if (!lks_read_input("-", prompt, err))
            return false;
        lks_drop_byte_order_mark(prompt);
        for (const char *end = "\n\r"; *end && prompt->size > 0 && prompt->data[prompt->size - 1] == *end;
             end++)
            lks_buffer_truncate(prompt, prompt->size - 1);
    }
    return prompt->size > 0 || lks_fail(err, LKS_EINVAL, "the prompt is empty");
}

static bool check_model(const lks_session *session, const lks_options *options, bool chats, lks_error *err) {
    const lks_facts *facts = &session->facts;
    if (!facts->has_tokenizer)
        return lks_fail(err, LKS_EUNSUPPORTED, "%s has no tokenizer, so it takes only token ids",
                        facts->name.text);
    if (!facts->has_chat_template && (chats || options->system || lks_options_given(options, "think")))
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%s has no chat template: it can continue a prompt, without --system or --think",
                        facts->name.text);
    return true;
}

/* `run MODEL --connect ADDRESS` is valid usage, but rarely what was meant. */
static void warn_of_model_as_prompt(const lks_options *options, const lks_facts *facts) {
    const char *prompt = options->prompt;
    if (options->connect && prompt && strcmp(prompt, facts->name.text) == 0)
        lks_log(LKS_LOG_WARN, "--connect stands in place of the model, so '%s' is the prompt", prompt);
}

static bool answer_once(lks_session *session, json_t *body, const lks_buffer *prompt, lks_error *err) {
    const char *route = LKS_CHAT_ROUTE;
    if (!session->facts.has_chat_template) {
        lks_log(LKS_LOG_INFO, "%s has no chat template, so it continues the prompt",
                session->facts.name.text);
        route = LKS_COMPLETIONS_ROUTE;
        json_object_del(body, "messages");
        if (!lks_json_set_text(body, "prompt", prompt->data, prompt->size, "the prompt", err))
            return false;
    }
    lks_buffer text = {0};
    bool ok = lks_answer_stream(session, route, body, &text, err);
    lks_buffer_free(&text);
    return ok;
}

bool lks_command_run(const lks_options *options, lks_error *err) {
    bool chats = !options->prompt && isatty(STDIN_FILENO);
    json_t *body = json_object();
    lks_buffer prompt = {0};
    lks_session session = {0};
    bool ok = lks_answer_prepare(body, options, err);
    if (ok && !chats)
        ok = read_prompt(options, &prompt, err) &&
             lks_json_add_message(body, "user", prompt.data, prompt.size, err);
    ok = ok && lks_session_open(&session, options, err) && check_model(&session, options, chats, err);
    session.reports_speed = lks_options_given(options, "draft") || lks_options_given(options, "draft-width");
    if (ok)
        warn_of_model_as_prompt(options, &session.facts);
    ok = ok && lks_answer_temper(body, options, &session.facts, err) &&
         (chats ? lks_chat(&session, body, err) : answer_once(&session, body, &prompt, err));
    lks_session_close(&session);
    lks_buffer_free(&prompt);
    json_decref(body);
    return ok;
}
