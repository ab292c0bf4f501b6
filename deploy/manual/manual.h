/* deploy/manual/manual.h: the man pages and the shells' completions, written at build time from the table of
 * flags. */
#ifndef LKS_DEPLOY_MANUAL_MANUAL_H
#define LKS_DEPLOY_MANUAL_MANUAL_H

#include "proto/option_table.h"

#define LKS_MAX_OFFERED 256
#define LKS_MAX_PAGE_NAME 32

/* What a shell offers as the value of a flag. */
typedef struct {
    char words[LKS_MAX_OFFERED]; /* split by spaces */
    bool files, folders;         /* files lead through folders too */
} lks_offers;

lks_offers lks_offers_for(const lks_flag *flag);

/* Whether a command's MODEL may be a local path, and whether it may be a name that `lockstep ls` lists. */
static inline bool lks_takes_model_path(lks_command command) {
    return lks_commands[command].takes_model && command != LKS_COMMAND_PULL && command != LKS_COMMAND_RM;
}

static inline bool lks_takes_model_name(lks_command command) {
    return lks_commands[command].takes_model && command != LKS_COMMAND_DAEMON;
}

/* "lockstep-run" for a command, and its own name for a program. */
void lks_name_page(char name[static LKS_MAX_PAGE_NAME], lks_command command);

/* Writes text with a backslash before each character of `special`, and with `quote` in place of each '. */
void lks_write_quoted(FILE *out, const char *text, const char *special, const char *quote);

void lks_write_command_page(FILE *out, lks_command command);
void lks_write_config_page(FILE *out);
void lks_write_bash_completion(FILE *out);
void lks_write_zsh_completion(FILE *out);
void lks_write_fish_completion(FILE *out);

#endif
