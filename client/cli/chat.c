#include "client/cli/chat.h"

#include <string.h>

#include "client/cli/answer.h"
#include "client/cli/editor.h"
#include "client/cli/signals.h"

static size_t count_messages(const json_t *body) {
    return json_array_size(json_object_get(body, "messages"));
}

static void keep_messages(json_t *body, size_t count) {
    while (count_messages(body) > count)
        json_array_remove(json_object_get(body, "messages"), count);
}

/* An answer that Ctrl-C stopped stays in the conversation; a question that got no answer leaves it. */
static bool take_turn(lks_session *session, json_t *body, const char *line, lks_error *err) {
    size_t before = count_messages(body);
    lks_buffer answer = {0};
    bool ok = lks_json_add_message(body, "user", line, strlen(line), err) &&
              lks_answer_stream(session, LKS_CHAT_ROUTE, body, &answer, err);
    if (!(ok || answer.size > 0) || !lks_json_add_message(body, "assistant", answer.data, answer.size, NULL))
        keep_messages(body, before);
    lks_buffer_free(&answer);
    if (ok || err->code == LKS_ECANCELLED)
        return true;
    if (err->code != LKS_ECONTEXT && err->code != LKS_EINVAL)
        return false;
    lks_log(LKS_LOG_ERROR, "%s%s", err->text, err->code == LKS_ECONTEXT ? "; /clear starts over" : "");
    return true;
}

bool lks_chat(lks_session *session, json_t *body, lks_error *err) {
    lks_editor *editor = NULL;
    if (!lks_editor_open(&editor, session->channel.cancel, err))
        return false;
    fprintf(stderr, "Chatting with %s. Ctrl-C stops an answer, /clear starts over, Ctrl-D leaves.\n",
            session->facts.name.text);
    size_t opening = count_messages(body);
    bool ok = true;
    while (ok && lks_signals_forgive_interrupt()) {
        fputc('\n', stderr);
        const char *line = lks_editor_read(editor);
        if (!line || strcmp(line, "/exit") == 0)
            break;
        if (strcmp(line, "/clear") == 0)
            keep_messages(body, opening);
        else if (line[strspn(line, " \t\n")])
            ok = take_turn(session, body, line, err);
    }
    lks_editor_close(editor);
    return ok;
}
