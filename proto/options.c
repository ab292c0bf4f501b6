#include "proto/options.h"

#include <stdlib.h>
#include <string.h>

#include "proto/config.h"

#define MAX_WORDS 3 /* a model, a prompt, and one too many */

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

static const lks_flag *flag_named(const char *name) {
    return lks_flag_find(name, strlen(name));
}

static bool was_given(const lks_options *options, const lks_flag *flag) {
    return options->given >> (flag - lks_flags) & 1;
}

/* --help, --version and --config are for the program that they are given to. */
static bool reaches_daemon(const lks_flag *flag) {
    return lks_flag_belongs(flag, LKS_COMMAND_DAEMON) && !lks_flag_belongs(flag, LKS_COMMAND_NONE);
}

bool lks_options_given(const lks_options *options, const char *name) {
    const lks_flag *flag = flag_named(name);
    return flag && was_given(options, flag);
}

bool lks_is_engine_flag(const char *name) {
    const lks_flag *flag = flag_named(name);
    return flag && reaches_daemon(flag) && lks_flag_belongs(flag, LKS_COMMAND_RUN);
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
    const lks_flag *flag = flag_named(name);
    if (!flag || !lks_flag_belongs(flag, options->command))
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
    const lks_flag *flag = argument[1] == '-' ? lks_flag_find(argument + 2, length - 2) : NULL;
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

/* Where the config file names a model or a daemon, the one word of `run` is its prompt. */
static bool names_model(const lks_options *options, const word_list *words) {
    return words->count > (size_t)lks_commands[options->command].takes_prompt;
}

static bool place_words(lks_options *options, const word_list *words, lks_error *err) {
    const lks_command_row *command = &lks_commands[options->command];
    size_t used = 0;
    if (command->takes_model && !options->connect) {
        const lks_setting *configured = lks_config_find(options->config, NULL);
        if (configured && !names_model(options, words))
            options->model = configured->value;
        else if (words->count > 0 && *words->items[0])
            options->model = words->items[used++];
        else if (options->config)
            return lks_fail(err, LKS_EINVAL, "%s needs a model, and %s names none", command->title,
                            options->config_path);
        else
            return lks_fail(err, LKS_EINVAL, "%s needs a model", command->title);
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
    return !reaches_daemon(flag) || field == offsetof(lks_options, api_key) ||
           (is_path && options->command == LKS_COMMAND_LOGITS) ||
           (is_width && options->command == LKS_COMMAND_RUN);
}

/* One file serves every command, so what does not apply is passed over, where a flag would be refused. */
static bool applies(const lks_options *typed, const lks_options *changed, const lks_flag *flag) {
    if (!lks_flag_belongs(flag, typed->command) || was_given(typed, flag))
        return false;
    if (flag->offset == offsetof(lks_options, draft_width) && lks_drafts_are_off(typed))
        return false;
    return !changed->connect || works_with_connect(changed, flag);
}

static void apply_setting(lks_options *options, const lks_options *typed, const lks_setting *setting) {
    lks_options changed = *options;
    if (!setting->flag || setting->is_off || !set_flag(&changed, setting->flag, setting->value, NULL) ||
        !applies(typed, &changed, setting->flag))
        return;
    if (setting->flag->offset == offsetof(lks_options, api_key))
        changed.given = options->given;
    *options = changed;
}

static bool apply_config(lks_options *options, const word_list *words, lks_error *err) {
    if (!lks_config_load(&options->config, options->config_path, err))
        return false;
    const lks_options typed = *options;
    const lks_config *config = options->config;
    /* It comes first, because it decides which of the others apply. */
    const lks_setting *connect = lks_config_find(config, flag_named("connect"));
    if (connect && !names_model(options, words) && !options->socket)
        apply_setting(options, &typed, connect);
    for (const lks_setting *setting = config->settings; setting < config->settings + config->count; setting++)
        if (setting != connect)
            apply_setting(options, &typed, setting);
    return true;
}

/* A private daemon wants only the key that its owner gives it, whatever environment it has inherited. */
static bool read_key_variable(lks_options *options, lks_error *err) {
    const char *key = secure_getenv(LKS_API_KEY_VARIABLE);
    if (!key || !*key || options->api_key || options->is_private ||
        !lks_flag_belongs(flag_named("api-key"), options->command))
        return true;
    options->api_key = key;
    return !strpbrk(key, "\r\n") || lks_fail(err, LKS_EINVAL, LKS_API_KEY_VARIABLE " holds a line end");
}

/* typed has only what the command line says, so that a key of the config file is named with its line. */
static bool refuse_alone(const lks_options *options, const lks_options *typed, const char *name,
                         const char *needs, lks_error *err) {
    const lks_setting *setting = lks_config_find(options->config, flag_named(name));
    if (setting && !lks_options_given(typed, name))
        return lks_fail(err, LKS_EINVAL, "%s:%u: %s needs %s", options->config_path, setting->line, name,
                        needs);
    return lks_fail(err, LKS_EINVAL, "--%s needs %s", name, needs);
}

static bool check_together(const lks_options *options, const lks_options *typed, lks_error *err) {
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++) {
        if (!was_given(options, flag))
            continue;
        if (!lks_flag_belongs(flag, options->command))
            return refuse_flag(options, flag->name, err);
        if (options->connect && !works_with_connect(options, flag))
            return lks_fail(err, LKS_EINVAL, "--%s cannot be used with --connect%s", flag->name,
                            flag->offset == offsetof(lks_options, draft)
                                ? ": a daemon keeps the drafter that it started with"
                                : "");
    }
    if (options->host && options->port < 0)
        return refuse_alone(options, typed, "host", "--port", err);
    if (options->kv_dir_size && !options->kv_dir)
        return refuse_alone(options, typed, "kv-dir-size", "--kv-dir", err);
    if (options->draft_width && lks_drafts_are_off(options))
        return refuse_alone(options, typed, "draft-width", "a drafter, and --draft is off", err);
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
    const lks_options typed = *options;
    bool ok = (!options->config_path || apply_config(options, &words, err)) &&
              read_key_variable(options, err) && place_words(options, &words, err) &&
              check_together(options, &typed, err);
    if (!ok)
        lks_options_free(options);
    return ok;
}

void lks_options_free(lks_options *options) {
    lks_config_free(options->config);
    options->config = NULL;
}

static size_t add_word(lks_buffer *words, const char *word) {
    lks_buffer_append(words, word, strlen(word) + 1);
    return 1;
}

char **lks_options_daemon_argv(const lks_options *options, const char *program) {
    lks_buffer words = {0};
    size_t count = add_word(&words, program);
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (was_given(options, flag) && reaches_daemon(flag))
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
