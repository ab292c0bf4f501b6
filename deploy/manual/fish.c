/* Completion for fish. */
#include "deploy/manual/manual.h"

static void begin_line(FILE *out, lks_command command) {
    if (command == LKS_COMMAND_DAEMON)
        fputs("complete -c lockstepd", out);
    else if (command == LKS_COMMAND_NONE)
        fputs("complete -c lockstep -n __fish_use_subcommand", out);
    else
        fprintf(out, "complete -c lockstep -n '__fish_seen_subcommand_from %s'", lks_commands[command].name);
}

static void end_line(FILE *out, const char *description) {
    fputs(" -d '", out);
    lks_write_quoted(out, description, "\\", "\\'");
    fputs("'\n", out);
}

static void write_flag(FILE *out, lks_command command, const lks_flag *flag) {
    lks_offers offers = lks_offers_for(flag);
    begin_line(out, command);
    fprintf(out, " -l %s", flag->name);
    if (flag->value)
        fprintf(out, " %s -a '%s'", offers.files ? "-r -F" : "-x",
                offers.folders ? "(__fish_complete_directories)" : offers.words);
    end_line(out, flag->help);
}

static void write_command(FILE *out, lks_command command) {
    const lks_command_row *row = &lks_commands[command];
    if (*row->name) {
        begin_line(out, LKS_COMMAND_NONE);
        fprintf(out, " -a %s", row->name);
        end_line(out, row->summary);
    }
    if (!lks_takes_model_path(command)) {
        begin_line(out, command);
        fputs(" -f\n", out);
    }
    if (lks_takes_model_name(command)) {
        begin_line(out, command);
        fputs(" -a '(lockstep ls 2>/dev/null | string split -f 1 \" \")'", out);
        end_line(out, "a downloaded model");
    }
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (lks_flag_belongs(flag, command))
            write_flag(out, command, flag);
}

void lks_write_fish_completion(FILE *out) {
    for (int command = 0; command <= LKS_COMMAND_NONE; command++)
        write_command(out, (lks_command)command);
}
