/* client/cli/daemon_flags.h: turns a command's options into those of the daemon that it starts. */
#ifndef LKS_CLIENT_CLI_DAEMON_FLAGS_H
#define LKS_CLIENT_CLI_DAEMON_FLAGS_H

#include "proto/options.h"

typedef struct {
    char *model, *drafter;
} lks_model_files;

/* Changes options into those of a daemon for their model and drafter, which are downloaded if need be. Free
 * the files once done with the options, whether or not this succeeds. */
bool lks_resolve_model(lks_options *options, lks_model_files *files, lks_error *err);
void lks_model_files_free(lks_model_files *files);
/* Gives a count or a size, such as "parallel", a value that is in its range. */
void lks_override_number(lks_options *options, const char *name, uint64_t value);
/* Takes back a flag that has a path, a size or a count as its value. The caller clears its field. */
void lks_withdraw_flag(lks_options *options, const char *name);

#endif
