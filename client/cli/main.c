#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/io.h"
#include "client/cli/signals.h"

static bool (*const commands[])(const lks_options *, lks_error *) = {
    [LKS_COMMAND_RUN] = lks_command_run,
    [LKS_COMMAND_SERVE] = lks_command_serve,
    [LKS_COMMAND_LOGITS] = lks_command_logits,
    [LKS_COMMAND_CHECK] = lks_command_check,
    [LKS_COMMAND_BENCH] = lks_command_bench,
    [LKS_COMMAND_STATUS] = lks_command_status,
    [LKS_COMMAND_TOKENIZE] = lks_command_tokenize,
    [LKS_COMMAND_PULL] = lks_command_pull,
    [LKS_COMMAND_LS] = lks_command_ls,
    [LKS_COMMAND_RM] = lks_command_rm,
    [LKS_COMMAND_STOP] = lks_command_stop,
};

/* Otherwise a socket could take the number of a closed stream, and get the answer written into it. */
static void fill_closed_streams(void) {
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            return;
}

static bool dispatch(const lks_options *options, lks_error *err) {
    if (options->help)
        lks_options_print_help(options->command, stdout);
    else if (options->version)
        puts("lockstep " LKS_VERSION);
    else if (!commands[options->command](options, err))
        return false;
    return lks_flush_output(err);
}

int main(int argc, char **argv) {
    lks_signals_obey_as_init();
    fill_closed_streams();
    lks_log_setup("lockstep", LKS_LOG_INFO);
    if (argc < 2) {
        lks_options_print_help(LKS_COMMAND_NONE, stderr);
        return LKS_EXIT_USAGE;
    }
    lks_options options;
    lks_error err = {0};
    if (!lks_options_parse(&options, LKS_COMMAND_NONE, argc, argv, &err)) {
        lks_log(LKS_LOG_ERROR, "%s (see %s --help)", err.text, lks_command_title(options.command));
        return LKS_EXIT_USAGE;
    }
    bool ok = dispatch(&options, &err);
    lks_options_free(&options);
    lks_signals_resend();
    if (!ok)
        lks_log(LKS_LOG_ERROR, "%s", err.text);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
