#include "client/cli/daemon_flags.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "client/hub/hub.h"

static bool resolve_drafter(lks_options *options, char **path, lks_error *err) {
    if (options->command == LKS_COMMAND_LOGITS || options->command == LKS_COMMAND_TOKENIZE) {
        options->draft = NULL; /* They generate nothing. */
        lks_withdraw_flag(options, "draft");
    }
    if (!lks_drafter_path(options))
        return true;
    if (!strpbrk(options->draft, "/.") && access(options->draft, F_OK) != 0)
        return lks_fail(err, LKS_EINVAL,
                        "--draft takes ngram, off, a path or owner/name on the hub, not '%s'",
                        options->draft);
    if (!lks_hub_resolve(options->draft, stderr, path, err))
        return lks_fail(err, err->code, "--draft: %s", err->text);
    options->draft = *path;
    return true;
}

/* The drafter comes first, so that a slip in its name does not show only after the larger download. */
bool lks_resolve_model(lks_options *options, lks_model_files *files, lks_error *err) {
    *files = (lks_model_files){0};
    if (!resolve_drafter(options, &files->drafter, err))
        return false;
    options->command = LKS_COMMAND_DAEMON;
    if (!options->name && !lks_options_set(options, "name", options->model, err))
        return false;
    if (!lks_hub_resolve(options->model, stderr, &files->model, err))
        return false;
    options->model = files->model;
    return true;
}

void lks_model_files_free(lks_model_files *files) {
    free(files->model);
    free(files->drafter);
}

void lks_override_number(lks_options *options, const char *name, uint64_t value) {
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, value);
    lks_options_set(options, name, text, NULL);
}

void lks_withdraw_flag(lks_options *options, const char *name) {
    lks_options only;
    lks_options_init(&only, LKS_COMMAND_DAEMON);
    lks_options_set(&only, name, "1", NULL);
    options->given &= ~only.given;
}
