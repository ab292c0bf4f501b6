#include <stdlib.h>

#include "client/cli/commands.h"
#include "client/hub/hub.h"

bool lks_command_pull(const lks_options *options, lks_error *err) {
    char *path = NULL;
    if (!lks_hub_pull(options->model, stderr, &path, err))
        return false;
    puts(path);
    free(path);
    return true;
}
