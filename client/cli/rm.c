#include "client/cli/commands.h"
#include "client/cli/io.h"
#include "client/hub/hub.h"

bool lks_command_rm(const lks_options *options, lks_error *err) {
    uint64_t freed = 0;
    if (!lks_hub_remove(options->model, &freed, err))
        return false;
    lks_log(LKS_LOG_INFO, "removed %s and freed %s", options->model, lks_size_label(freed).text);
    return true;
}
