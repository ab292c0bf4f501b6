/* Prints --help. */
#include "proto/option_table.h"

#define HELP_COLUMN 26
#define ANY_MODEL "MODEL is a GGUF file, a Hugging Face folder, or owner/name[:quant] on the hub.\n"

const char *lks_command_notes(lks_command command) {
    if (command == LKS_COMMAND_PULL || command == LKS_COMMAND_RM)
        return "MODEL is owner/name[:quant] on the Hugging Face hub.\n";
    if (command == LKS_COMMAND_RUN || command == LKS_COMMAND_SERVE || command == LKS_COMMAND_CHECK ||
        command == LKS_COMMAND_BENCH)
        return ANY_MODEL "So is the PATH of --draft. Drafts change the speed, and never the answer.\n";
    if (command == LKS_COMMAND_NONE || (lks_commands[command].takes_model && command != LKS_COMMAND_DAEMON))
        return ANY_MODEL;
    return "";
}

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
    if (*lks_command_notes(command))
        fprintf(stream, "\n%s", lks_command_notes(command));
    if (command == LKS_COMMAND_NONE)
        fputs("`lockstep COMMAND --help` lists a command's flags.\n", stream);
}
