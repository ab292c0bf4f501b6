/* client/cli/commands.h: the commands of `lockstep`, a file each. main prints the error of one that fails. */
#ifndef LKS_CLIENT_CLI_COMMANDS_H
#define LKS_CLIENT_CLI_COMMANDS_H

#include "proto/options.h"

bool lks_command_run(const lks_options *options, lks_error *err);
bool lks_command_serve(const lks_options *options, lks_error *err);
bool lks_command_logits(const lks_options *options, lks_error *err);
bool lks_command_check(const lks_options *options, lks_error *err);
bool lks_command_bench(const lks_options *options, lks_error *err);
bool lks_command_status(const lks_options *options, lks_error *err);
bool lks_command_tokenize(const lks_options *options, lks_error *err);
bool lks_command_pull(const lks_options *options, lks_error *err);
bool lks_command_ls(const lks_options *options, lks_error *err);
bool lks_command_rm(const lks_options *options, lks_error *err);
bool lks_command_stop(const lks_options *options, lks_error *err);

#endif
