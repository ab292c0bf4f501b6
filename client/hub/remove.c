#include "client/hub/hub.h"

#include "client/hub/quant.h"
#include "client/hub/repository.h"

#include <string.h>
#include <unistd.h>

/* The files of every snapshot are named COMMIT/FILE. */
static const char *name_in_snapshot(const lks_hub_file *file) {
    const char *slash = strchr(file->name, '/');
    return slash ? slash + 1 : "";
}

static bool find_stems(lks_hub_files *stems, const lks_hub_files *links, lks_error *err) {
    lks_hub_files names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < links->count; i++)
        ok = lks_hub_files_add(&names, name_in_snapshot(&links->items[i]), 0, NULL, err);
    ok = ok && lks_hub_gguf_stems(stems, &names, err);
    lks_hub_files_free(&names);
    return ok;
}

static bool is_needed_by_others(const lks_hub_files *links, const char *stem, const char *hash) {
    for (size_t i = 0; i < links->count; i++)
        if (strcmp(links->items[i].hash, hash) == 0 &&
            !lks_hub_gguf_has_stem(name_in_snapshot(&links->items[i]), stem))
            return true;
    return false;
}

static bool delete_stem(const lks_hub_repository *repository, const lks_hub_files *links, const char *stem,
                        uint64_t *bytes, lks_error *err) {
    for (size_t i = 0; i < links->count; i++) {
        const lks_hub_file *link = &links->items[i];
        lks_hub_path path;
        if (!lks_hub_gguf_has_stem(name_in_snapshot(link), stem))
            continue;
        if (!lks_hub_snapshot_folder(&path, repository, link->name, err) ||
            !lks_hub_delete(path.text, bytes, err))
            return false;
        if (!link->hash[0] || is_needed_by_others(links, stem, link->hash))
            continue;
        if (!lks_hub_path_set(&path, err, "%s/blobs/%s", repository->folder.text, link->hash) ||
            !lks_hub_delete(path.text, bytes, err))
            return false;
    }
    return true;
}

static bool delete_repository(const lks_hub_repository *repository, uint64_t *bytes, lks_error *err) {
    return lks_hub_delete(repository->folder.text, bytes, err) &&
           lks_hub_delete(repository->locks.text, bytes, err);
}

static bool delete_if_emptied(const lks_hub_repository *repository, uint64_t *bytes, lks_error *err) {
    lks_hub_path blobs, snapshots;
    lks_hub_files left = {0};
    bool ok = lks_hub_path_set(&blobs, err, "%s/blobs", repository->folder.text) &&
              lks_hub_snapshot_folder(&snapshots, repository, ".", err) &&
              lks_hub_files_scan(&left, blobs.text, err) && lks_hub_files_scan(&left, snapshots.text, err) &&
              (left.count > 0 || delete_repository(repository, bytes, err));
    lks_hub_files_free(&left);
    return ok;
}

static bool delete_quant(const lks_hub_repository *repository, uint64_t *bytes, lks_error *err) {
    lks_hub_path snapshots;
    lks_hub_files links = {0}, stems = {0};
    const char *stem;
    bool ok = lks_hub_snapshot_folder(&snapshots, repository, ".", err) &&
              lks_hub_files_scan(&links, snapshots.text, err) && find_stems(&stems, &links, err) &&
              lks_hub_quant_choose(&stem, &stems, repository->quant, err) &&
              delete_stem(repository, &links, stem, bytes, err) && delete_if_emptied(repository, bytes, err);
    if (!ok && err)
        lks_error_set(err, err->code, "%s in the cache: %s", repository->id, err->text);
    lks_hub_files_free(&stems);
    lks_hub_files_free(&links);
    return ok;
}

bool lks_hub_remove(const char *name, uint64_t *bytes_freed, lks_error *err) {
    *bytes_freed = 0;
    lks_hub_repository repository;
    if (!lks_hub_repository_locate(&repository, name, err))
        return false;
    if (access(repository.folder.text, F_OK) != 0)
        return lks_fail(err, LKS_EINVAL, "%s is not in the cache; lockstep ls shows what is", repository.id);
    return repository.quant ? delete_quant(&repository, bytes_freed, err)
                            : delete_repository(&repository, bytes_freed, err);
}
