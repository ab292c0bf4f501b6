#include "client/cli/editor.h"

#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>
#include <wchar.h>

#include "client/lib/json.h"
#include "proto/buffer.h"

#define HISTORY_LINES 1000
#define REPLACEMENT_CHARACTER L'\xFFFD'

struct lks_editor {
    EditLine *line;
    History *history;
    lks_cancel cancel;
    /* Not left to libedit, whose handlers work once and pass each signal on to the whole process group. */
    sigset_t terminal_signals;
    int signal_fd;
    bool marks_pastes;
    lks_buffer message;
};

static char *prompt(EditLine *line) {
    (void)line;
    static char text[] = "> ";
    return text;
}

static void mark_pastes(const lks_editor *editor, bool on) {
    if (editor->marks_pastes)
        fputs(on ? "\033[?2004h" : "\033[?2004l", stderr);
}

/* The shell gets the terminal as it left it. */
static void suspend(const lks_editor *editor) {
    mark_pastes(editor, false);
    el_set(editor->line, EL_PREP_TERM, 0);
    raise(SIGTSTP);
    sigprocmask(SIG_UNBLOCK, &editor->terminal_signals, NULL);
    sigprocmask(SIG_BLOCK, &editor->terminal_signals, NULL);
    el_set(editor->line, EL_PREP_TERM, 1);
    mark_pastes(editor, true);
    el_resize(editor->line);
    el_set(editor->line, EL_REFRESH);
}

/* False if the wait was cancelled. */
static bool await_key(const lks_editor *editor) {
    struct pollfd watches[] = {{.fd = STDIN_FILENO, .events = POLLIN},
                               {.fd = editor->signal_fd, .events = POLLIN},
                               {.fd = editor->cancel.fd, .events = POLLIN}};
    while (poll(watches, LKS_COUNT(watches), -1) >= 0 || errno == EINTR) {
        struct signalfd_siginfo info;
        if (!lks_cancel_check(editor->cancel, NULL))
            return false;
        if (read(editor->signal_fd, &info, sizeof info) == sizeof info) {
            if (info.ssi_signo == SIGTSTP)
                suspend(editor);
            else
                el_resize(editor->line);
        } else if (watches[0].revents) {
            return true;
        }
    }
    return false;
}

/* In place of libedit's reader, which misses a signal that comes just before it blocks. */
static int read_character(EditLine *line, wchar_t *character) {
    lks_editor *editor = NULL;
    el_get(line, EL_CLIENTDATA, &editor);
    mbstate_t state = {0};
    *character = L'\0';
    while (await_key(editor)) {
        char byte = 0;
        ssize_t count = read(STDIN_FILENO, &byte, 1);
        if (count < 0 && (errno == EINTR || errno == EAGAIN))
            continue;
        if (count <= 0)
            return 0;
        size_t result = mbrtowc(character, &byte, 1, &state);
        if (result == (size_t)-1)
            *character = REPLACEMENT_CHARACTER;
        if (result != (size_t)-2)
            return 1;
    }
    errno = EINTR;
    return -1;
}

/* Takes everything up to the terminal's end-of-paste mark as text, line ends included. */
static unsigned char insert_paste(EditLine *line, int key) {
    (void)key;
    static const wchar_t end_mark[] = L"\033[201~";
    size_t mark_length = wcslen(end_mark);
    wchar_t character[2] = {0}, previous = 0;
    for (size_t matched = 0; matched < mark_length && read_character(line, character) == 1;) {
        wchar_t typed = character[0];
        matched = typed == end_mark[matched] ? matched + 1 : typed == end_mark[0];
        if (typed == L'\r')
            character[0] = L'\n';
        if (typed != L'\n' || previous != L'\r')
            el_winsertstr(line, character);
        previous = typed;
        if (matched == mark_length)
            el_deletestr(line, (int)mark_length);
    }
    return CC_REFRESH;
}

/* libedit drops what the locale cannot spell, and containers often have no locale. */
static void use_utf8(void) {
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0)
        setlocale(LC_CTYPE, "C.UTF-8");
}

static void configure(lks_editor *editor) {
    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LINES);
    history(editor->history, &event, H_SETUNIQUE, 1);
    EditLine *line = editor->line;
    el_set(line, EL_CLIENTDATA, editor);
    el_set(line, EL_EDITOR, "emacs");
    el_set(line, EL_PROMPT, prompt);
    el_set(line, EL_HIST, history, editor->history);
    el_set(line, EL_GETCFN, read_character);
    el_wset(line, EL_ADDFN, L"paste", L"Insert pasted text", insert_paste);
    el_set(line, EL_BIND, "\033[200~", "paste", NULL);
    el_set(line, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_set(line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    const char *terminal = getenv("TERM");
    editor->marks_pastes =
        isatty(STDOUT_FILENO) && isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0;
}

static bool acquire(lks_editor *editor, lks_error *err) {
    sigemptyset(&editor->terminal_signals);
    sigaddset(&editor->terminal_signals, SIGTSTP);
    sigaddset(&editor->terminal_signals, SIGWINCH);
    editor->signal_fd = signalfd(-1, &editor->terminal_signals, SFD_CLOEXEC | SFD_NONBLOCK);
    if (editor->signal_fd < 0)
        return lks_fail(err, LKS_EIO, "cannot create a signalfd: %s", strerror(errno));
    editor->history = history_init();
    editor->line = el_init("lockstep", stdin, stderr, stderr);
    return (editor->history && editor->line) || lks_out_of_memory(err);
}

bool lks_editor_open(lks_editor **out, lks_cancel cancel, lks_error *err) {
    use_utf8();
    lks_editor *editor = *out = calloc(1, sizeof *editor);
    if (!editor)
        return lks_out_of_memory(err);
    if (!acquire(editor, err)) {
        lks_editor_close(editor);
        *out = NULL;
        return false;
    }
    editor->cancel = cancel;
    configure(editor);
    return true;
}

const char *lks_editor_read(lks_editor *editor) {
    sigprocmask(SIG_BLOCK, &editor->terminal_signals, NULL);
    mark_pastes(editor, true);
    int size = 0;
    const char *typed = el_gets(editor->line, &size);
    mark_pastes(editor, false);
    sigprocmask(SIG_UNBLOCK, &editor->terminal_signals, NULL);
    if (!lks_cancel_check(editor->cancel, NULL))
        return "";
    lks_buffer *message = &editor->message;
    lks_buffer_truncate(message, 0);
    if (!typed || !*typed || !lks_buffer_puts(message, typed)) {
        fputc('\n', stderr);
        return NULL;
    }
    if (message->data[message->size - 1] == '\n')
        lks_buffer_truncate(message, message->size - 1);
    HistEvent event;
    if (message->size > 0)
        history(editor->history, &event, H_ENTER, message->data);
    return message->data;
}

void lks_editor_close(lks_editor *editor) {
    if (!editor)
        return;
    if (editor->line)
        el_end(editor->line);
    if (editor->history)
        history_end(editor->history);
    if (editor->signal_fd >= 0)
        close(editor->signal_fd);
    lks_buffer_free(&editor->message);
    free(editor);
}
