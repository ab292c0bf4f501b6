#include "client/hub/cache.h"

#include "client/hub/checkpoint.h"
#include "client/hub/hub.h"
#include "client/hub/quant.h"

#include <stdlib.h>
#include <string.h>

/* A repository's complete models, each from the most preferred commit that has all of it. */
typedef struct {
    lks_hub_path checkpoint; /* empty if there is none */
    uint64_t checkpoint_bytes;
    lks_hub_files stems; /* with the size of all shards */
    lks_hub_files paths; /* for each stem, its first shard */
} holdings;

static void free_holdings(holdings *held) {
    lks_hub_files_free(&held->stems);
    lks_hub_files_free(&held->paths);
}

static void note_checkpoint(holdings *held, const lks_hub_path *folder, const lks_hub_files *files) {
    lks_hub_files needed = {0};
    if (lks_hub_checkpoint_settings(&needed, files, NULL) &&
        lks_hub_checkpoint_weights(&needed, files, folder->text, NULL)) {
        held->checkpoint = *folder;
        held->checkpoint_bytes = lks_hub_files_bytes(&needed);
    }
    lks_hub_files_free(&needed);
}

static bool note_gguf(holdings *held, const lks_hub_path *folder, const lks_hub_files *files,
                      const char *stem, lks_error *err) {
    lks_hub_files shards = {0};
    lks_hub_path path;
    bool ok = true;
    if (!lks_hub_files_find(&held->stems, stem) && lks_hub_gguf_files(&shards, files, stem, NULL))
        ok = lks_hub_path_set(&path, err, "%s/%s", folder->text, shards.items[0].name) &&
             lks_hub_files_add(&held->paths, path.text, 0, NULL, err) &&
             lks_hub_files_add(&held->stems, stem, lks_hub_files_bytes(&shards), NULL, err);
    lks_hub_files_free(&shards);
    return ok;
}

static bool note_snapshot(holdings *held, const lks_hub_repository *repository, const char *commit,
                          lks_error *err) {
    lks_hub_path folder;
    lks_hub_files files = {0}, stems = {0};
    bool ok = lks_hub_snapshot_folder(&folder, repository, commit, err) &&
              lks_hub_files_scan(&files, folder.text, err) && lks_hub_gguf_stems(&stems, &files, err);
    if (ok && !held->checkpoint.text[0] && lks_hub_is_checkpoint(&files) &&
        lks_hub_checkpoint_has_text_files(repository, commit, &files))
        note_checkpoint(held, &folder, &files);
    for (size_t i = 0; ok && i < stems.count; i++)
        ok = note_gguf(held, &folder, &files, stems.items[i].name, err);
    lks_hub_files_free(&stems);
    lks_hub_files_free(&files);
    return ok;
}

static bool read_holdings(holdings *held, const lks_hub_repository *repository, lks_error *err) {
    lks_hub_files commits = {0};
    bool ok = lks_hub_main_commits(&commits, repository, err);
    for (size_t i = 0; ok && i < commits.count; i++)
        ok = note_snapshot(held, repository, commits.items[i].name, err);
    lks_hub_files_free(&commits);
    return ok;
}

bool lks_hub_cache_find(lks_hub_path *path, const lks_hub_repository *repository, lks_error *err) {
    holdings held = {0};
    const char *stem;
    bool ok = read_holdings(&held, repository, err);
    path->text[0] = '\0';
    if (ok && !repository->quant && held.checkpoint.text[0]) {
        *path = held.checkpoint;
    } else if (ok && lks_hub_quant_choose(&stem, &held.stems, repository->quant, NULL)) {
        for (size_t i = 0; i < held.stems.count; i++)
            if (held.stems.items[i].name == stem)
                ok = lks_hub_path_set(path, err, "%s", held.paths.items[i].name);
    }
    free_holdings(&held);
    return ok;
}

static bool add_model(lks_hub_models *models, const char *name, const char *path, const char *format,
                      uint64_t bytes, lks_error *err) {
    lks_hub_model *items = realloc(models->items, (models->count + 1) * sizeof *items);
    if (items) {
        models->items = items;
        lks_hub_model *model = &items[models->count++];
        *model = (lks_hub_model){strdup(name), strdup(path), format, bytes};
        if (model->name && model->path)
            return true;
    }
    return lks_fail(err, LKS_ENOMEM, "no memory for the list of models");
}

static bool list_repository(lks_hub_models *models, const char *id, lks_error *err) {
    lks_hub_repository repository;
    holdings held = {0};
    bool ok = lks_hub_repository_locate(&repository, id, err) && read_holdings(&held, &repository, err);
    if (ok && held.checkpoint.text[0] && lks_hub_checkpoint_generates_text(held.checkpoint.text))
        ok = add_model(models, id, held.checkpoint.text, "safetensors", held.checkpoint_bytes, err);
    for (size_t i = 0; ok && i < held.stems.count; i++) {
        lks_hub_path quant, name;
        lks_hub_quant_name(&quant, &held.stems, held.stems.items[i].name);
        ok = lks_hub_path_set(&name, err, "%s:%s", id, quant.text) &&
             add_model(models, name.text, held.paths.items[i].name, "gguf", held.stems.items[i].size, err);
    }
    free_holdings(&held);
    return ok;
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const lks_hub_model *)a)->name, ((const lks_hub_model *)b)->name);
}

bool lks_hub_list(lks_hub_models *out, lks_error *err) {
    *out = (lks_hub_models){0};
    lks_hub_files ids = {0};
    bool ok = lks_hub_cached_ids(&ids, err);
    for (size_t i = 0; ok && i < ids.count; i++)
        ok = list_repository(out, ids.items[i].name, err);
    lks_hub_files_free(&ids);
    if (!ok)
        lks_hub_models_free(out);
    else if (out->count > 1)
        qsort(out->items, out->count, sizeof *out->items, by_name);
    return ok;
}

void lks_hub_models_free(lks_hub_models *models) {
    for (size_t i = 0; i < models->count; i++) {
        free(models->items[i].name);
        free(models->items[i].path);
    }
    free(models->items);
    *models = (lks_hub_models){0};
}
