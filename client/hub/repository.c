#include "client/hub/repository.h"

#include "client/hub/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define FOLDER_PREFIX "models--"

/* The hub's own rule, which keeps "--" free to separate the parts of a folder's name. */
static size_t name_part_length(const char *text) {
    size_t length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-.");
    if (length == 0 || length > LKS_HUB_MOST_NAME_PART || strchr("-.", text[0]) ||
        strchr("-.", text[length - 1]) || memmem(text, length, "--", 2) || memmem(text, length, "..", 2))
        return 0;
    return length;
}

bool lks_hub_is_name(const char *name) {
    size_t owner = name_part_length(name);
    size_t model = owner > 0 && name[owner] == '/' ? name_part_length(name + owner + 1) : 0;
    if (model == 0)
        return false;
    const char *rest = name + owner + 1 + model;
    return rest[0] == '\0' || (rest[0] == ':' && rest[1] != '\0');
}

bool lks_hub_repository_locate(lks_hub_repository *repository, const char *name, lks_error *err) {
    if (!lks_hub_is_name(name))
        return lks_fail(err, LKS_EINVAL, "'%s' is not a model name of the form owner/name[:quant]", name);
    int id_length = (int)strcspn(name, ":"), owner_length = (int)strcspn(name, "/");
    snprintf(repository->id, sizeof repository->id, "%.*s", id_length, name);
    repository->quant = name[id_length] ? name + id_length + 1 : NULL;
    lks_hub_path cache, folder;
    return lks_hub_cache_folder(&cache, err) &&
           lks_hub_path_set(&folder, err, FOLDER_PREFIX "%.*s--%s", owner_length, name,
                            repository->id + owner_length + 1) &&
           lks_hub_path_set(&repository->folder, err, "%s/%s", cache.text, folder.text) &&
           lks_hub_path_set(&repository->locks, err, "%s/.locks/%s", cache.text, folder.text);
}

static bool add_id(lks_hub_files *ids, const char *folder, lks_error *err) {
    if (strncmp(folder, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) != 0)
        return true;
    const char *owner = folder + strlen(FOLDER_PREFIX), *separator = strstr(owner, "--");
    if (!separator)
        return true;
    lks_hub_path id;
    return lks_hub_path_set(&id, err, "%.*s/%s", (int)(separator - owner), owner, separator + 2) &&
           (!lks_hub_is_name(id.text) || lks_hub_files_add(ids, id.text, 0, NULL, err));
}

bool lks_hub_cached_ids(lks_hub_files *ids, lks_error *err) {
    lks_hub_path cache;
    lks_hub_files folders = {0};
    bool ok = lks_hub_cache_folder(&cache, err) && lks_hub_subfolders(&folders, cache.text, err);
    for (size_t i = 0; ok && i < folders.count; i++)
        ok = add_id(ids, folders.items[i].name, err);
    lks_hub_files_free(&folders);
    return ok;
}

bool lks_hub_snapshot_folder(lks_hub_path *folder, const lks_hub_repository *repository, const char *commit,
                             lks_error *err) {
    return lks_hub_path_set(folder, err, "%s/snapshots/%s", repository->folder.text, commit);
}

bool lks_hub_absence_marker(lks_hub_path *marker, const lks_hub_repository *repository, const char *commit,
                            const char *file, lks_error *err) {
    return lks_hub_path_set(marker, err, "%s/.no_exist/%s/%s", repository->folder.text, commit, file);
}

/* Each branch or tag, with its commit as the hash. */
static bool read_refs(lks_hub_files *refs, const lks_hub_repository *repository, lks_error *err) {
    lks_hub_path folder, path;
    if (!lks_hub_path_set(&folder, err, "%s/refs", repository->folder.text) ||
        !lks_hub_files_scan(refs, folder.text, err))
        return false;
    for (size_t i = 0; i < refs->count; i++) {
        lks_hub_file *ref = &refs->items[i];
        if (!lks_hub_path_set(&path, err, "%s/%s", folder.text, ref->name))
            return false;
        if (!lks_hub_read_text(path.text, ref->hash, sizeof ref->hash))
            ref->hash[0] = '\0';
    }
    return true;
}

/* Higher is preferred. 0 is for another branch's commit, whose weights may be a different model. */
static uint64_t commit_rank(const lks_hub_repository *repository, const lks_hub_files *refs,
                            const char *commit) {
    const lks_hub_file *main_ref = lks_hub_files_find(refs, "main");
    if (main_ref && strcmp(main_ref->hash, commit) == 0)
        return UINT64_MAX;
    for (size_t i = 0; i < refs->count; i++)
        if (strcmp(refs->items[i].hash, commit) == 0)
            return 0;
    lks_hub_path folder;
    struct stat status;
    if (!lks_hub_snapshot_folder(&folder, repository, commit, NULL) || stat(folder.text, &status) != 0)
        return 0;
    return (uint64_t)status.st_mtim.tv_sec * 1000000000 + (uint64_t)status.st_mtim.tv_nsec + 1;
}

static int by_falling_size(const void *a, const void *b) {
    const lks_hub_file *left = a, *right = b;
    return (left->size < right->size) - (left->size > right->size);
}

bool lks_hub_main_commits(lks_hub_files *commits, const lks_hub_repository *repository, lks_error *err) {
    lks_hub_path snapshots;
    lks_hub_files refs = {0}, all = {0};
    bool ok = read_refs(&refs, repository, err) && lks_hub_snapshot_folder(&snapshots, repository, "", err) &&
              lks_hub_subfolders(&all, snapshots.text, err);
    for (size_t i = 0; ok && i < all.count; i++) {
        uint64_t rank = commit_rank(repository, &refs, all.items[i].name);
        ok = rank == 0 || lks_hub_files_add(commits, all.items[i].name, rank, NULL, err);
    }
    if (commits->count > 1)
        qsort(commits->items, commits->count, sizeof *commits->items, by_falling_size);
    lks_hub_files_free(&refs);
    lks_hub_files_free(&all);
    return ok;
}
