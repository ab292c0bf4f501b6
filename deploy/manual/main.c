/* write_manual FOLDER: fills FOLDER, which is laid out as /usr/share and already has its subfolders. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "deploy/manual/manual.h"

static bool report(const char *path) {
    fprintf(stderr, "write_manual: %s: %s\n", path, strerror(errno));
    return false;
}

static bool finish(FILE *out, const char *path) {
    bool has_failed = ferror(out);
    return (fclose(out) == 0 && !has_failed) || report(path);
}

static bool write_file(const char *path, void (*write_text)(FILE *)) {
    FILE *out = fopen(path, "we");
    if (!out)
        return report(path);
    write_text(out);
    return finish(out, path);
}

static bool write_page(lks_command command) {
    char name[LKS_MAX_PAGE_NAME], path[64];
    lks_name_page(name, command);
    snprintf(path, sizeof path, "man/man1/%s.1", name);
    FILE *out = fopen(path, "we");
    if (!out)
        return report(path);
    lks_write_command_page(out, command);
    return finish(out, path);
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fputs("Usage: write_manual FOLDER\n", stderr);
        return LKS_EXIT_USAGE;
    }
    bool ok = (chdir(argv[1]) == 0 || report(argv[1])) &&
              write_file("bash-completion/completions/lockstep", lks_write_bash_completion) &&
              write_file("zsh/site-functions/_lockstep", lks_write_zsh_completion) &&
              write_file("fish/vendor_completions.d/lockstep.fish", lks_write_fish_completion) &&
              write_file("man/man5/lockstep.conf.5", lks_write_config_page);
    for (int command = 0; ok && command <= LKS_COMMAND_NONE; command++)
        ok = write_page((lks_command)command);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
