/* Calls client/hub/hub.h from the command line, so that tests can see the paths that it returns. */
#include "client/hub/hub.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool list(lks_error *err) {
    lks_hub_models models;
    if (!lks_hub_list(&models, err))
        return false;
    for (size_t i = 0; i < models.count; i++) {
        const lks_hub_model *model = &models.items[i];
        printf("%s\t%s\t%" PRIu64 "\t%s\n", model->name, model->format, model->bytes, model->path);
    }
    lks_hub_models_free(&models);
    return true;
}

static bool run(const char *command, const char *name, lks_error *err) {
    if (strcmp(command, "rm") == 0) {
        uint64_t bytes;
        return lks_hub_remove(name, &bytes, err) && printf("%" PRIu64, bytes) > 0;
    }
    char *path;
    bool ok = (strcmp(command, "pull") == 0 ? lks_hub_pull : lks_hub_resolve)(name, stderr, &path, err);
    if (ok)
        fputs(path, stdout);
    free(path);
    return ok;
}

/* hub_tool [pull | resolve | rm NAME]; without arguments it lists the cache. */
int main(int argc, char **argv) {
    lks_error err = {0};
    if (argc == 3 ? run(argv[1], argv[2], &err) : list(&err))
        return 0;
    fprintf(stderr, "%s\n", err.text);
    return 1;
}
