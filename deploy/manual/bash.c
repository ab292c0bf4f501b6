/* Completion for bash. It does not need the package bash-completion, which only loads it. */
#include "deploy/manual/manual.h"

/* bash splits words at = and :, and replaces only the part after the last of them. */
static const char script[] =
    "_lockstep() {\n"
    "    local typed word current flag command=lockstep words='' flags='' paths='' models='' count=0\n"
    "    read -ra typed <<<\"${COMP_LINE:0:COMP_POINT}.\"\n"
    "    current=${typed[-1]%.}\n"
    "    [[ ${1##*/} != lockstepd ]] || command=lockstepd\n"
    "    for word in \"${typed[@]:1:${#typed[@]}-2}\"; do\n"
    "        if [[ $flag ]]; then flag=\n"
    "        elif [[ $word == -* ]]; then ! _lockstep_value \"$word\" || flag=$word\n"
    "        elif [[ $command == lockstep ]]; then command=$word\n"
    "        else count=$((count + 1))\n"
    "        fi\n"
    "    done\n"
    "    words='' paths=''\n"
    "    [[ $current != --*=* ]] || flag=${current%%=*} current=${current#*=}\n"
    "    if [[ $flag ]]; then\n"
    "        _lockstep_value \"$flag\"\n"
    "    else\n"
    "        _lockstep_command \"$command\"\n"
    "        if [[ $current == -* ]] || ((count > 0)); then words=$flags paths='' models=''; fi\n"
    "        [[ ! $models ]] || words=$(\"${1/#\\~/$HOME}\" ls 2>/dev/null | cut -d ' ' -f 1)\n"
    "    fi\n"
    "    COMPREPLY=()\n"
    "    [[ ! $paths ]] || mapfile -t COMPREPLY < <(compgen \"$paths\" -- \"$current\")\n"
    "    ((${#COMPREPLY[@]} == 0)) || compopt -o filenames 2>/dev/null\n"
    "    for word in $words; do\n"
    "        [[ $word != \"$current\"* ]] || COMPREPLY+=(\"$word\")\n"
    "    done\n"
    "    [[ $current != *:* || $COMP_WORDBREAKS != *:* ]] || "
    "COMPREPLY=(\"${COMPREPLY[@]#\"${current%:*}:\"}\")\n"
    "}\n"
    "complete -F _lockstep lockstep lockstepd\n";

static void write_values(FILE *out) {
    fputs("_lockstep_value() {\n    case $1 in\n", out);
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++) {
        lks_offers offers = lks_offers_for(flag);
        const char *paths = offers.files ? "-f" : offers.folders ? "-d" : "";
        if (flag->value)
            fprintf(out, "    --%s) words='%s' paths='%s' ;;\n", flag->name, offers.words, paths);
    }
    fputs("    *) return 1 ;;\n    esac\n}\n\n", out);
}

static void write_command(FILE *out, lks_command command) {
    const lks_command_row *row = &lks_commands[command];
    fprintf(out, "    %s) paths='%s' models='%s' words='", *row->name ? row->name : row->title,
            lks_takes_model_path(command) ? "-f" : "", lks_takes_model_name(command) ? "yes" : "");
    for (int other = 0; command == LKS_COMMAND_NONE && other < LKS_COMMAND_DAEMON; other++)
        fprintf(out, " %s", lks_commands[other].name);
    fputs("' flags='", out);
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (lks_flag_belongs(flag, command))
            fprintf(out, " --%s", flag->name);
    fputs("' ;;\n", out);
}

void lks_write_bash_completion(FILE *out) {
    fputs("# shellcheck shell=bash\n", out);
    write_values(out);
    fputs("_lockstep_command() {\n    case $1 in\n", out);
    for (int command = 0; command <= LKS_COMMAND_NONE; command++)
        write_command(out, (lks_command)command);
    fprintf(out, "    esac\n}\n\n%s", script);
}
