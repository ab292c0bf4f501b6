/* Completion for zsh. */
#include "deploy/manual/manual.h"

static const char head[] = "#compdef lockstep lockstepd\n\n"
                           "local context state state_descr line program=$words[1]\n"
                           "local -A opt_args\n\n"
                           "_lockstep_models() {\n"
                           "    local -a names expl\n"
                           "    names=(${${(f)\"$(_call_program models $program ls 2>/dev/null)\"}%% *})\n"
                           "    _wanted models expl model compadd -a names\n"
                           "}\n\n";

static const char tail[] = "if [[ $service == lockstepd ]]; then\n"
                           "    _lockstep_arguments lockstepd\n"
                           "else\n"
                           "    _lockstep_arguments lockstep && return\n"
                           "    [[ $state == arguments ]] && _lockstep_arguments $words[1]\n"
                           "fi\n";

static void write_text(FILE *out, const char *text) {
    lks_write_quoted(out, text, "[]:\\$\"`", "'\\''");
}

static void write_flag(FILE *out, const lks_flag *flag) {
    fprintf(out, " \\\n        '%s--%s%s[", flag->kind == LKS_FLAG_WORKER ? "*" : "", flag->name,
            flag->value ? "=" : "");
    write_text(out, flag->help);
    fputc(']', out);
    if (flag->value) {
        lks_offers offers = lks_offers_for(flag);
        const char *paths = offers.files ? "_files" : offers.folders ? "_directories" : "";
        fprintf(out, ":%s:", flag->name);
        if (*offers.words) {
            fputs("{compadd ", out);
            write_text(out, offers.words);
            fprintf(out, "; %s}", paths);
        } else {
            fputs(paths, out);
        }
    }
    fputc('\'', out);
}

static void write_words(FILE *out, lks_command command) {
    if (lks_commands[command].takes_model)
        fprintf(out, " \\\n        '1:model:{%s%s}'",
                lks_takes_model_name(command) ? "_lockstep_models; " : "",
                lks_takes_model_path(command) ? "_files" : "");
    if (lks_commands[command].takes_prompt)
        fputs(" '2:prompt:'", out);
    if (command != LKS_COMMAND_NONE)
        return;
    fputs(" \\\n        '1:command:((", out);
    for (const lks_command_row *row = lks_commands; row < lks_commands + LKS_COMMAND_DAEMON; row++) {
        fprintf(out, " %s\\:\"", row->name);
        write_text(out, row->summary);
        fputc('"', out);
    }
    fputs("))' '*::argument:->arguments'", out);
}

void lks_write_zsh_completion(FILE *out) {
    /* Without the first line, zsh would put back the words that _arguments drops before a command's name. */
    fprintf(out, "%s_lockstep_arguments() {\n    compstate[restore]=\n    case $1 in\n", head);
    for (int command = 0; command <= LKS_COMMAND_NONE; command++) {
        const lks_command_row *row = &lks_commands[command];
        fprintf(out, "    %s) _arguments -S", *row->name ? row->name : row->title);
        for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
            if (lks_flag_belongs(flag, (lks_command)command))
                write_flag(out, flag);
        write_words(out, (lks_command)command);
        fputs(" ;;\n", out);
    }
    fprintf(out, "    esac\n}\n\n%s", tail);
}
