#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/commands.h"
#include "client/cli/session.h"

bool lks_command_serve(const lks_options *options, lks_error *err) {
    lks_options flags = *options;
    char program[LKS_PATH_BYTES], *path = NULL;
    if (!lks_sibling_program(program, sizeof program, "lockstepd", err) ||
        !lks_resolve_model(&flags, &path, err))
        return false;
    char **argv = lks_options_daemon_argv(&flags, program);
    if (argv)
        execv(program, argv);
    lks_error_set(err, LKS_EIO, "cannot run %s: %s", program, strerror(errno));
    free((void *)argv);
    free(path);
    return false;
}
