/* Prints --help. */
#include "proto/option_table.h"

#define HELP_COLUMN 26

static void print_row(FILE *stream, const char *left, const char *right) {
    if (strlen(left) < HELP_COLUMN - 1)
        fprintf(stream, "  %-*s%s\n", HELP_COLUMN, left, right);
    else
        fprintf(stream, "  %s\n  %*s%s\n", left, HELP_COLUMN, "", right);
}

void lks_options_print_help(lks_command command, FILE *stream) {
    const lks_command_row *row = &lks_commands[command];
    char left[96];
    fprintf(stream, "%s: %s\n\nUsage: %s%s%s [FLAGS]\n\n", row->title, row->summary, row->title,
            *row->arguments ? " " : "", row->arguments);
    for (int other = 0; command == LKS_COMMAND_NONE && other < LKS_COMMAND_DAEMON; other++) {
        snprintf(left, sizeof left, "%s %s", lks_commands[other].name, lks_commands[other].arguments);
        print_row(stream, left, lks_commands[other].summary);
    }
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++) {
        snprintf(left, sizeof left, "--%s %s", flag->name, flag->value ? flag->value : "");
        if (lks_flag_belongs(flag, command))
            print_row(stream, left, flag->help);
    }
    if (command == LKS_COMMAND_PULL || command == LKS_COMMAND_RM)
        fputs("\nMODEL is owner/name[:quant] on the Hugging Face hub.\n", stream);
    else if (command == LKS_COMMAND_NONE || (row->takes_model && command != LKS_COMMAND_DAEMON))
        fputs("\nMODEL is a GGUF file, a Hugging Face folder, or owner/name[:quant] on the hub.\n", stream);
    if (command == LKS_COMMAND_RUN || command == LKS_COMMAND_SERVE || command == LKS_COMMAND_CHECK ||
        command == LKS_COMMAND_BENCH)
        fputs("So is the PATH of --draft. Drafts change the speed, and never the answer.\n", stream);
    if (command == LKS_COMMAND_NONE)
        fputs("`lockstep COMMAND --help` lists a command's flags.\n", stream);
}
