/* A config file. Saving it on Windows must change nothing, and its flags must reach a daemon intact. */
#include "proto/config.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/fuzz.h"

/* The settings or the error, as text. */
static lks_buffer describe(span file) {
    lks_buffer text = {0};
    lks_config *config = NULL;
    lks_error err = {0};
    if (!accepted(lks_config_parse(&config, "file", file.data, file.size, &err), &err))
        lks_buffer_puts(&text, err.text);
    for (size_t i = 0; config && i < config->count; i++) {
        const lks_setting *setting = &config->settings[i];
        lks_buffer_printf(&text, "%u %s %d %s\n", setting->line,
                          setting->flag ? setting->flag->name : "model", setting->is_off,
                          setting->value ? setting->value : "");
    }
    lks_config_free(config);
    return text;
}

static void check_line_ends(span file) {
    lks_buffer windows = {0};
    lks_buffer_puts(&windows, "\xEF\xBB\xBF");
    for (size_t i = 0; i < file.size; i++) {
        if (file.data[i] == '\n' && (i == 0 || file.data[i - 1] != '\r'))
            lks_buffer_puts(&windows, "\r");
        lks_buffer_append(&windows, file.data + i, 1);
    }
    lks_buffer expected = describe(file), found = describe((span){windows.data, windows.size});
    CHECK(are_equal(&expected, &found));
    lks_buffer_free(&windows);
    lks_buffer_free(&expected);
    lks_buffer_free(&found);
}

static void check_daemon_arguments(const lks_options *options) {
    char **first = lks_options_daemon_argv(options, "lockstepd");
    lks_options daemon;
    lks_error err;
    int count = 0;
    CHECK(first);
    while (first[count])
        count++;
    CHECK(lks_options_parse(&daemon, LKS_COMMAND_DAEMON, count, first, &err));
    char **second = lks_options_daemon_argv(&daemon, "lockstepd");
    CHECK(second);
    for (int i = 0; i < count; i++)
        CHECK(second[i] && strcmp(first[i], second[i]) == 0);
    lks_options_free(&daemon);
    free((void *)first);
    free((void *)second);
}

static void run(span input) {
    static const lks_command commands[] = {LKS_COMMAND_SERVE, LKS_COMMAND_RUN, LKS_COMMAND_BENCH};
    char *arguments[] = {"lockstep", "--config=file", NULL};
    check_line_ends(input);
    write_file("file", input);
    for (size_t i = 0; i < LKS_COUNT(commands); i++) {
        lks_options options;
        lks_error err = {0};
        if (!accepted(lks_options_parse(&options, commands[i], 2, arguments, &err), &err))
            continue;
        if (options.model)
            check_daemon_arguments(&options);
        lks_options_free(&options);
    }
}

const fuzz_target config_target = {"config", .run = run};
