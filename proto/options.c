#include "proto/options.h"

#include <stdlib.h>
#include <string.h>

#include "proto/option_table.h"

#define HELP_COLUMN 26
#define MAX_WORDS 4 /* the command, a model, a prompt, and one too many */

typedef struct {
    const char *items[MAX_WORDS];
    size_t count;
} word_list;

void lks_options_init(lks_options *options, lks_command command) {
    *options = (lks_options){
        .command = command,
        .graphs = true,
        .kv_rounding = true,
        .compare = true,
        .log_level = LKS_LOG_INFO,
        .port = -1,
        .temperature = -1,
        .top_p = -1,
        .min_p = -1,
        .top_k = -1,
        .seed = -1,
        .decode_tokens = 128,
        .repeats = 3,
        .depths = {{0}, 1},
        .streams = {{1}, 1},
    };
}

const char *lks_command_title(lks_command command) {
    return lks_commands[command].title;
}

static const lks_flag *find_flag(const char *name, size_t length) {
    for (size_t i = 0; i < lks_n_flags; i++)
        if (strlen(lks_flags[i].name) == length && memcmp(lks_flags[i].name, name, length) == 0)
            return &lks_flags[i];
    return NULL;
}

static bool belongs(const lks_flag *flag, lks_command command) {
    return flag->commands >> command & 1;
}

static bool was_given(const lks_options *options, const lks_flag *flag) {
    return options->given >> (flag - lks_flags) & 1;
}

bool lks_options_given(const lks_options *options, const char *name) {
    const lks_flag *flag = find_flag(name, strlen(name));
    return flag && was_given(options, flag);
}

bool lks_is_engine_flag(const char *name) {
    const lks_flag *flag = find_flag(name, strlen(name));
    return flag && belongs(flag, LKS_COMMAND_DAEMON) && belongs(flag, LKS_COMMAND_RUN) &&
           !belongs(flag, LKS_COMMAND_NONE);
}

static bool set_flag(lks_options *options, const lks_flag *flag, const char *value, lks_error *err) {
    if (!lks_flag_read(flag, value, options, err))
        return false;
    options->given |= UINT64_C(1) << (flag - lks_flags);
    return true;
}

static bool refuse_flag(const lks_options *options, const char *name, lks_error *err) {
    return lks_fail(err, LKS_EINVAL, "--%s is not a flag of %s", name, lks_command_title(options->command));
}

bool lks_options_set(lks_options *options, const char *name, const char *value, lks_error *err) {
    const lks_flag *flag = find_flag(name, strlen(name));
    if (!flag || !belongs(flag, options->command))
        return refuse_flag(options, name, err);
    return set_flag(options, flag, value, err);
}

/* A prompt such as "-5 plus 3?" is not a flag: a flag's name holds no white space. */
static bool looks_like_flag(const char *argument) {
    return argument[0] == '-' && argument[1] && strcspn(argument, " \t\n") >= strcspn(argument, "=");
}

/* Reads the flag at argv[*at], and moves *at to its last argument. */
static bool read_flag(lks_options *options, int argc, char *const *argv, int *at, lks_error *err) {
    const char *argument = strcmp(argv[*at], "-h") == 0 ? "--help" : argv[*at];
    size_t length = strcspn(argument, "=");
    const lks_flag *flag = argument[1] == '-' ? find_flag(argument + 2, length - 2) : NULL;
    if (!flag)
        return lks_fail(err, LKS_EINVAL, "unknown flag %.*s", (int)length, argument);
    const char *value = argument[length] ? argument + length + 1 : NULL;
    if (!value && flag->kind != LKS_FLAG_SWITCH && *at + 1 < argc) {
        /* "--system --seed 1" lacks a value; "--system=--seed" gives an odd one. */
        const char *next = argv[*at + 1];
        if (strncmp(next, "--", 2) != 0 || !looks_like_flag(next))
            value = argv[++*at];
    }
    return set_flag(options, flag, value, err);
}

static bool read_command(lks_options *options, const char *word, lks_error *err) {
    for (int command = 0; command < LKS_COMMAND_DAEMON; command++) {
        if (strcmp(lks_commands[command].name, word) == 0) {
            options->command = (lks_command)command;
            return true;
        }
    }
    if (strcmp(word, "help") != 0)
        return lks_fail(err, LKS_EINVAL, "unknown command '%s'", word);
    options->help = true;
    return true;
}

static bool read_arguments(lks_options *options, int argc, char *const *argv, word_list *words,
                           lks_error *err) {
    bool flags_ended = false;
    for (int at = 1; at < argc; at++) {
        if (!flags_ended && strcmp(argv[at], "--") == 0) {
            flags_ended = true;
        } else if (!flags_ended && looks_like_flag(argv[at])) {
            if (!read_flag(options, argc, argv, &at, err))
                return false;
        } else if (options->command == LKS_COMMAND_NONE) {
            if (!read_command(options, argv[at], err))
                return false;
        } else if (words->count < MAX_WORDS) {
            words->items[words->count++] = argv[at];
        }
    }
    return true;
}

static bool place_words(lks_options *options, const word_list *words, lks_error *err) {
    const lks_command_row *command = &lks_commands[options->command];
    size_t used = 0;
    if (command->takes_model && !options->connect) {
        if (words->count == 0 || !*words->items[0])
            return lks_fail(err, LKS_EINVAL, "%s needs a model", command->title);
        options->model = words->items[used++];
    }
    if (command->takes_prompt && used < words->count)
        options->prompt = words->items[used++];
    if (used == words->count)
        return true;
    const char *hint = "";
    if (command->takes_model && options->connect)
        hint = ": --connect stands in place of the model";
    else if (command->takes_prompt)
        hint = ": put the prompt in quotes";
    return lks_fail(err, LKS_EINVAL, "unexpected argument '%s'%s", words->items[used], hint);
}

/* A running daemon has its own settings, but for one request `logits` can choose its path, and `run` how much
 * is drafted. */
static bool works_with_connect(const lks_options *options, const lks_flag *flag) {
    size_t field = flag->offset;
    bool is_path = field == offsetof(lks_options, chunk) || field == offsetof(lks_options, threads) ||
                   field == offsetof(lks_options, graphs);
    bool is_width = field == offsetof(lks_options, draft_width) ||
                    (field == offsetof(lks_options, draft) && lks_drafts_are_off(options));
    return !belongs(flag, LKS_COMMAND_DAEMON) || field == offsetof(lks_options, api_key) ||
           (is_path && options->command == LKS_COMMAND_LOGITS) ||
           (is_width && options->command == LKS_COMMAND_RUN);
}

static bool check_together(const lks_options *options, lks_error *err) {
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++) {
        if (!was_given(options, flag))
            continue;
        if (!belongs(flag, options->command))
            return refuse_flag(options, flag->name, err);
        if (options->connect && !works_with_connect(options, flag))
            return lks_fail(err, LKS_EINVAL, "--%s cannot be used with --connect%s", flag->name,
                            flag->offset == offsetof(lks_options, draft)
                                ? ": a daemon keeps the drafter that it started with"
                                : "");
    }
    if (options->host && options->port < 0)
        return lks_fail(err, LKS_EINVAL, "--host needs --port");
    if (options->kv_dir_size && !options->kv_dir)
        return lks_fail(err, LKS_EINVAL, "--kv-dir-size needs --kv-dir");
    if (options->draft_width && lks_drafts_are_off(options))
        return lks_fail(err, LKS_EINVAL, "--draft-width needs a drafter, and --draft is off");
    if (options->is_private && !options->socket)
        return lks_fail(err, LKS_EINVAL, "--private needs --socket");
    if (options->command == LKS_COMMAND_LOGITS && (!options->ids || !options->out))
        return lks_fail(err, LKS_EINVAL, "lockstep logits needs --%s", options->ids ? "out" : "ids");
    return true;
}

bool lks_options_parse(lks_options *options, lks_command command, int argc, char *const *argv,
                       lks_error *err) {
    lks_options_init(options, command);
    word_list words = {0};
    if (!read_arguments(options, argc, argv, &words, err))
        return false;
    if (options->help || options->version)
        return true;
    if (options->command == LKS_COMMAND_NONE)
        return lks_fail(err, LKS_EINVAL, "no command given");
    if (options->is_private && !lks_options_given(options, "log-level"))
        options->log_level = LKS_LOG_WARN;
    return place_words(options, &words, err) && check_together(options, err);
}

static void print_row(FILE *stream, const char *left, const char *right) {
    if (strlen(left) < HELP_COLUMN - 1)
        fprintf(stream, "  %-*s%s\n", HELP_COLUMN, left, right);
    else
        fprintf(stream, "  %s\n  %*s%s\n", left, HELP_COLUMN, "", right);
}

void lks_options_print_help(lks_command command, FILE *stream) {
    const lks_command_row *row = &lks_commands[command];
    char left[96];
    fprintf(stream, "%s: %s\n\nUsage: %s%s%s [FLAGS]\n\n", row->title, row->summary, row->title,
            *row->arguments ? " " : "", row->arguments);
    for (int other = 0; command == LKS_COMMAND_NONE && other < LKS_COMMAND_DAEMON; other++) {
        snprintf(left, sizeof left, "%s %s", lks_commands[other].name, lks_commands[other].arguments);
        print_row(stream, left, lks_commands[other].summary);
    }
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++) {
        snprintf(left, sizeof left, "--%s %s", flag->name, flag->value ? flag->value : "");
        if (belongs(flag, command))
            print_row(stream, left, flag->help);
    }
    if (command == LKS_COMMAND_PULL || command == LKS_COMMAND_RM)
        fputs("\nMODEL is owner/name[:quant] on the Hugging Face hub.\n", stream);
    else if (command == LKS_COMMAND_NONE || (row->takes_model && command != LKS_COMMAND_DAEMON))
        fputs("\nMODEL is a GGUF file, a Hugging Face folder, or owner/name[:quant] on the hub.\n", stream);
    if (command == LKS_COMMAND_RUN || command == LKS_COMMAND_SERVE || command == LKS_COMMAND_CHECK ||
        command == LKS_COMMAND_BENCH)
        fputs("So is the PATH of --draft. Drafts change the speed, and never the answer.\n", stream);
    if (command == LKS_COMMAND_NONE)
        fputs("`lockstep COMMAND --help` lists a command's flags.\n", stream);
}

static size_t add_word(lks_buffer *words, const char *word) {
    lks_buffer_append(words, word, strlen(word) + 1);
    return 1;
}

char **lks_options_daemon_argv(const lks_options *options, const char *program) {
    lks_buffer words = {0};
    size_t count = add_word(&words, program);
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (was_given(options, flag) && belongs(flag, LKS_COMMAND_DAEMON))
            count += lks_flag_write(flag, options, &words);
    count += add_word(&words, "--");
    count += add_word(&words, options->model);

    char **argv = words.failed ? NULL : (char **)malloc((count + 1) * sizeof *argv + words.size);
    if (argv) {
        char *word = memcpy(argv + count + 1, words.data, words.size);
        for (size_t i = 0; i < count; i++, word += strlen(word) + 1)
            argv[i] = word;
        argv[count] = NULL;
    }
    lks_buffer_free(&words);
    return argv;
}
