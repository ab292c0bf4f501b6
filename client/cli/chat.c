#include "client/cli/chat.h"

#include <string.h>

#include "client/cli/answer.h"
#include "client/cli/editor.h"
#include "client/cli/signals.h"

#define BLANKS " \t\n"
#define KEYS "Ctrl-C stops an answer, /clear starts over, Ctrl-D or /exit leaves."

typedef enum { MESSAGE, NOTHING, CLEAR, EXIT, HELP } line_kind;

/* A lone /word is meant for the program, even one that it does not know, such as /quit. */
static line_kind classify(const char *line) {
    line += strspn(line, BLANKS);
    if (*line != '/')
        return *line ? MESSAGE : NOTHING;
    size_t length = 1 + strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?");
    if (line[length + strspn(line + length, BLANKS)])
        return MESSAGE;
    if (length == strlen("/clear") && strncmp(line, "/clear", length) == 0)
        return CLEAR;
    return length == strlen("/exit") && strncmp(line, "/exit", length) == 0 ? EXIT : HELP;
}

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
    fprintf(stderr, "Chatting with %s.\n" KEYS "\n", session->facts.name.text);
    size_t opening = count_messages(body);
    bool ok = true;
    while (ok && lks_signals_forgive_interrupt()) {
        fputc('\n', stderr);
        const char *line = lks_editor_read(editor);
        line_kind kind = line ? classify(line) : EXIT;
        if (kind == EXIT)
            break;
        if (kind == CLEAR)
            keep_messages(body, opening);
        else if (kind == HELP)
            fputs(KEYS "\n", stderr);
        else if (kind == MESSAGE)
            ok = take_turn(session, body, line, err);
    }
    lks_editor_close(editor);
    return ok;
}
