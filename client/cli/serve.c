#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/daemon_flags.h"
#include "client/cli/signals.h"
#include "proto/paths.h"

/* Returns only if it fails. */
static void become(const char *program, const lks_options *flags, lks_error *err) {
    char **argv = lks_options_daemon_argv(flags, program);
    lks_signals_hold_for_daemon();
    /* A key that is not among the arguments must still reach the daemon. */
    if (argv && (!flags->api_key || setenv(LKS_API_KEY_VARIABLE, flags->api_key, 1) == 0))
        execv(program, argv);
    lks_error_set(err, LKS_EIO, "cannot run %s: %s", program, strerror(errno));
    free((void *)argv);
}

bool lks_command_serve(const lks_options *options, lks_error *err) {
    lks_options flags = *options;
    char program[LKS_PATH_BYTES];
    lks_model_files files = {0};
    if (lks_sibling_program(program, sizeof program, "lockstepd", err) &&
        lks_resolve_model(&flags, &files, err))
        become(program, &flags, err);
    lks_model_files_free(&files);
    return false;
}
