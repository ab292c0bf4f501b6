#include "client/hub/hub.h"

#include "client/hub/blob.h"
#include "client/hub/checkpoint.h"
#include "client/hub/progress.h"
#include "client/hub/quant.h"
#include "client/hub/remote.h"
#include "proto/buffer.h"

#include <string.h>
#include <sys/statvfs.h>

typedef struct {
    lks_hub_repository repository;
    lks_hub_http *http;
    lks_hub_revision revision;
    lks_hub_path snapshot;
    FILE *progress;
} pull;

static bool link_file(const pull *p, const lks_hub_file *file, lks_error *err) {
    lks_buffer target = {0};
    for (const char *slash = strchr(file->name, '/'); slash; slash = strchr(slash + 1, '/'))
        lks_buffer_puts(&target, "../");
    lks_hub_path link;
    bool ok = (lks_buffer_printf(&target, "../../blobs/%s", file->hash) ||
               lks_fail(err, LKS_ENOMEM, "no memory for a link")) &&
              lks_hub_path_set(&link, err, "%s/%s", p->snapshot.text, file->name) &&
              lks_hub_write_link(link.text, target.data, err);
    lks_buffer_free(&target);
    return ok;
}

static bool fetch_file(const pull *p, const lks_hub_file *file, lks_error *err) {
    lks_hub_path url;
    if (lks_hub_remote_file_url(&url, p->http, p->repository.id, p->revision.commit, file->name, err) &&
        lks_hub_blob_fetch(&p->repository, file, p->http, url.text, p->progress, err) &&
        link_file(p, file, err))
        return true;
    return lks_fail(err, err->code == LKS_EINVAL ? LKS_EIO : err->code, "%s: %s", file->name, err->text);
}

static bool check_room(const pull *p, uint64_t bytes, lks_error *err) {
    struct statvfs disk;
    if (!lks_hub_make_parents(p->snapshot.text, err))
        return false;
    /* Some network file systems report no size at all. */
    if (statvfs(p->repository.folder.text, &disk) != 0 || disk.f_blocks == 0)
        return true;
    uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return bytes <= available ||
           lks_fail(err, LKS_EIO, "needs %s, but the disk of %s has %s free; make room, or set HF_HUB_CACHE",
                    lks_hub_format_size(bytes).text, p->repository.folder.text,
                    lks_hub_format_size(available).text);
}

static bool fetch_files(const pull *p, const lks_hub_files *files, const char *what, lks_error *err) {
    uint64_t missing = 0;
    for (size_t i = 0; i < files->count; i++) {
        if (!lks_hub_remote_check_file(&files->items[i], err))
            return false;
        missing += lks_hub_blob_missing_bytes(&p->repository, &files->items[i]);
    }
    if (!check_room(p, missing, err))
        return false;
    if (missing > 0)
        lks_hub_note(p->progress, "fetching %s of %s (%s)", what, p->repository.id,
                     lks_hub_format_size(missing).text);
    for (size_t i = 0; i < files->count; i++)
        if (!fetch_file(p, &files->items[i], err))
            return false;
    return true;
}

/* The weights come last, so that a snapshot with all its weights has everything. */
static bool pull_checkpoint(const pull *p, lks_hub_path *path, lks_error *err) {
    const lks_hub_files *files = &p->revision.files;
    lks_hub_files settings = {0}, weights = {0};
    bool ok = lks_hub_checkpoint_settings(&settings, files, err) &&
              fetch_files(p, &settings, "the settings and tokenizer", err) &&
              lks_hub_checkpoint_mark_absent(&p->repository, p->revision.commit, files, err) &&
              lks_hub_checkpoint_weights(&weights, files, p->snapshot.text, err) &&
              fetch_files(p, &weights, "the weights", err);
    lks_hub_files_free(&settings);
    lks_hub_files_free(&weights);
    *path = p->snapshot;
    return ok;
}

static bool pull_gguf(const pull *p, const lks_hub_files *stems, lks_hub_path *path, lks_error *err) {
    const char *stem;
    if (!lks_hub_quant_choose(&stem, stems, p->repository.quant, err))
        return false;
    lks_hub_path quant;
    lks_hub_quant_name(&quant, stems, stem);
    lks_hub_files shards = {0};
    bool ok = lks_hub_gguf_files(&shards, &p->revision.files, stem, err) &&
              fetch_files(p, &shards, quant.text, err) &&
              lks_hub_path_set(path, err, "%s/%s", p->snapshot.text, shards.items[0].name);
    lks_hub_files_free(&shards);
    return ok;
}

static bool pull_chosen_model(const pull *p, const lks_hub_files *stems, lks_hub_path *path, lks_error *err) {
    bool has_checkpoint = lks_hub_is_checkpoint(&p->revision.files);
    if (has_checkpoint && !p->repository.quant)
        return pull_checkpoint(p, path, err);
    if (stems->count > 0)
        return pull_gguf(p, stems, path, err);
    if (has_checkpoint)
        return lks_fail(
            err, LKS_EUNSUPPORTED,
            "holds safetensors and no GGUF files: leave out :%s, and use --quant to quantize at load",
            p->repository.quant);
    return lks_fail(err, LKS_EUNSUPPORTED, "holds neither GGUF files nor config.json with model.safetensors");
}

/* The ref moves last, so that an update that fails leaves the older revision in use. */
static bool pull_newest(pull *p, lks_hub_path *path, lks_error *err) {
    lks_hub_files stems = {0};
    lks_hub_path ref;
    bool ok = lks_hub_http_open(&p->http, p->progress, err) &&
              lks_hub_remote_revision(&p->revision, p->http, p->repository.id, err) &&
              lks_hub_snapshot_folder(&p->snapshot, &p->repository, p->revision.commit, err) &&
              lks_hub_gguf_stems(&stems, &p->revision.files, err) &&
              pull_chosen_model(p, &stems, path, err) &&
              lks_hub_path_set(&ref, err, "%s/refs/main", p->repository.folder.text) &&
              lks_hub_write_text(ref.text, p->revision.commit, err);
    lks_hub_files_free(&stems);
    lks_hub_files_free(&p->revision.files);
    lks_hub_http_close(p->http);
    return ok;
}

bool lks_hub_pull(const char *name, FILE *progress, char **path, lks_error *err) {
    *path = NULL;
    pull p = {.progress = progress};
    lks_hub_path found;
    lks_error cause = {0};
    if (!lks_hub_repository_locate(&p.repository, name, err))
        return false;
    if (!pull_newest(&p, &found, &cause))
        return lks_fail(err, cause.code, "%s: %s", p.repository.id, cause.text);
    return lks_hub_path_copy(path, &found, err);
}
