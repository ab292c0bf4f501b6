#include "client/hub/hub.h"

#include "client/hub/cache.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

static bool is_in_a_local_folder(const char *model) {
    lks_hub_path folder;
    struct stat status;
    return lks_hub_path_set(&folder, NULL, "%.*s", (int)strcspn(model, "/"), model) &&
           stat(folder.text, &status) == 0 && S_ISDIR(status.st_mode);
}

static bool names_a_model_file(const char *model) {
    return !strchr(model, ':') &&
           (lks_hub_ends_with(model, ".gguf") || lks_hub_ends_with(model, ".safetensors"));
}

/* A relative path of two parts has the form of a name, so the message covers both readings. */
static bool download(const char *model, FILE *progress, char **path, lks_error *err) {
    lks_error cause;
    if (lks_hub_pull(model, progress, path, &cause))
        return true;
    if (cause.code == LKS_EINVAL || is_in_a_local_folder(model))
        return lks_fail(err, cause.code, "%s (and there is no such file or folder here)", cause.text);
    return lks_fail(err, cause.code, "%s", cause.text);
}

static bool resolve_name(const char *model, FILE *progress, char **path, lks_error *err) {
    lks_hub_repository repository;
    lks_hub_path found;
    if (!lks_hub_repository_locate(&repository, model, err) || !lks_hub_cache_find(&found, &repository, err))
        return false;
    if (found.text[0])
        return lks_hub_path_copy(path, &found, err);
    if (names_a_model_file(model))
        return lks_fail(err, LKS_EINVAL, "%s: no such file or folder", model);
    return download(model, progress, path, err);
}

bool lks_hub_resolve(const char *model, FILE *progress, char **path, lks_error *err) {
    *path = NULL;
    struct stat status;
    lks_hub_path local;
    if (!model[0])
        return lks_fail(err, LKS_EINVAL, "MODEL is empty: give a GGUF file, a folder or owner/name[:quant]");
    if (stat(model, &status) == 0)
        return lks_hub_path_absolute(&local, model, err) && lks_hub_path_copy(path, &local, err);
    int cause = errno;
    if (lstat(model, &status) == 0)
        return lks_fail(err, LKS_EINVAL, "%s: cannot follow the link: %s", model, strerror(cause));
    if (lks_hub_is_name(model))
        return resolve_name(model, progress, path, err);
    if (cause != ENOENT)
        return lks_fail(err, LKS_EINVAL, "%s: %s", model, strerror(cause));
    bool bare = !strchr(model, '/') && !names_a_model_file(model), url = strstr(model, "://") != NULL;
    return lks_fail(err, LKS_EINVAL, "%s: no such file or folder%s", model,
                    bare || url ? " (a model on the hub is named owner/name[:quant])" : "");
}
