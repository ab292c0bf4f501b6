/* The man pages: one for each program and command, and one for the config file. */
#include <ctype.h>

#include "deploy/manual/manual.h"
#include "proto/config.h"

static const char environment[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.B " LKS_API_KEY_VARIABLE "\nThe API key, unless a flag or the config file gives one.\n"
    ".TP\n.B XDG_RUNTIME_DIR\nHolds the default socket, lockstep/lockstep.sock.\n"
    ".TP\n.BR HF_HOME \", \" HF_HUB_CACHE\nWhere downloaded models are kept.\n"
    ".TP\n.BR HF_TOKEN \", \" HF_ENDPOINT \", \" HF_HUB_OFFLINE\nHow the hub is reached, and whether it "
    "is.\n";

static const char config_syntax[] =
    ".SH DESCRIPTION\n"
    "The file of\n.B \\-\\-config\nis UTF\\-8 text with one\n.I key = value\non each line.\n"
    "A key is the name of a flag, or\n.BR model .\nOnly\n.B worker\nmay be repeated.\n"
    "A # at the start of a line or after a space starts a comment, unless the value is in quotes.\n"
    ".PP\nThe command line overrides the file, and a command passes over the keys that it has no use for.\n"
    "An unknown key or a wrong value is an error that names its line.\n"
    ".SH FILES\n.TP\n.I /etc/lockstep/lockstep.conf\nThe file that lockstep.service names.\n"
    "No file is read without\n.BR \\-\\-config .\n";

static void write_text(FILE *out, const char *text) {
    lks_write_quoted(out, text, "-\\", "\\(aq");
}

static void write_line(FILE *out, const char *before, const char *text, const char *after) {
    fputs(before, out);
    write_text(out, text);
    fputs(after, out);
}

/* A page has no date, so that a build can be reproduced. */
static void write_head(FILE *out, const char *name, int section, const char *summary) {
    fputs(".TH ", out);
    for (const char *letter = name; *letter; letter++)
        fputc(toupper((unsigned char)*letter), out);
    fprintf(out, " %d \"\" \"Lockstep " LKS_VERSION "\"\n.nh\n.ad l\n", section);
    write_line(out, ".SH NAME\n", name, " \\- ");
    write_line(out, "", summary, "\n");
}

static void write_item(FILE *out, const char *dashes, const char *name, const char *sign, const char *value,
                       const char *help) {
    fprintf(out, ".TP\n\\fB%s", dashes);
    write_line(out, "", name, "\\fR");
    if (value && *value) {
        fputs(sign, out);
        write_line(out, "\\fI", value, "\\fR");
    }
    write_line(out, "\n", help, "\n");
}

static void write_commands(FILE *out) {
    fputs(".SH COMMANDS\nEach has a page of its own, such as\n.BR lockstep\\-run (1).\n", out);
    for (const lks_command_row *row = lks_commands; row < lks_commands + LKS_COMMAND_DAEMON; row++)
        write_item(out, "", row->name, " ", row->arguments, row->summary);
}

void lks_name_page(char name[static LKS_MAX_PAGE_NAME], lks_command command) {
    const lks_command_row *row = &lks_commands[command];
    snprintf(name, LKS_MAX_PAGE_NAME, "%s%s", *row->name ? "lockstep-" : row->title, row->name);
}

void lks_write_command_page(FILE *out, lks_command command) {
    const lks_command_row *row = &lks_commands[command];
    char name[LKS_MAX_PAGE_NAME];
    lks_name_page(name, command);
    write_head(out, name, 1, row->summary);
    write_line(out, ".SH SYNOPSIS\n.B ", row->title, "\n");
    write_line(out, "", row->arguments, *row->arguments ? " [FLAGS]\n" : "[FLAGS]\n");
    if (*lks_command_notes(command))
        write_line(out, ".SH DESCRIPTION\n", lks_command_notes(command), "");
    if (command == LKS_COMMAND_NONE)
        write_commands(out);
    fputs(".SH OPTIONS\n", out);
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (lks_flag_belongs(flag, command))
            write_item(out, "\\-\\-", flag->name, " ", flag->value, flag->help);
    if (command == LKS_COMMAND_NONE)
        fputs(environment, out);
    fputs(".SH EXIT STATUS\n0 when done, 1 on failure and 2 for wrong usage.\n", out);
    fprintf(out, ".SH SEE ALSO\n.BR %s (1),\n.BR lockstep.conf (5)\n",
            command == LKS_COMMAND_NONE ? "lockstepd" : "lockstep");
}

void lks_write_config_page(FILE *out) {
    write_head(out, "lockstep.conf", 5, "the config file of lockstep and lockstepd");
    fprintf(out, "%s.SH KEYS\n", config_syntax);
    write_item(out, "", "model", " = ", "MODEL", "the model, unless the command line names one");
    for (const lks_flag *flag = lks_flags; flag < lks_flags + lks_n_flags; flag++)
        if (lks_is_config_key(flag))
            write_item(out, "", flag->name, " = ", flag->value ? flag->value : "on|off", flag->help);
    fputs(".SH SEE ALSO\n.BR lockstep (1),\n.BR lockstepd (1)\n", out);
}
