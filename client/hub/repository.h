/* client/hub/repository.h: a model's name, and its place in the Hugging Face cache:
 *   models--OWNER--NAME/blobs/HASH               a file's contents
 *   models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to a blob
 *   models--OWNER--NAME/refs/main                the newest commit that was fetched
 *   models--OWNER--NAME/.no_exist/COMMIT/FILE    says that the commit has no such file
 *   .locks/models--OWNER--NAME/HASH.lock         flocked while the blob is written */
#ifndef LKS_CLIENT_HUB_REPOSITORY_H
#define LKS_CLIENT_HUB_REPOSITORY_H

#include "client/hub/disk.h"

#define LKS_HUB_MOST_NAME_PART 96

typedef struct {
    char id[2 * LKS_HUB_MOST_NAME_PART + 2]; /* owner/name */
    const char *quant;                       /* NULL, or borrowed from the name */
    lks_hub_path folder, locks;
} lks_hub_repository;

/* Whether the text has the form owner/name[:quant]. */
bool lks_hub_is_name(const char *name);
/* Touches no file. */
bool lks_hub_repository_locate(lks_hub_repository *repository, const char *name, lks_error *err);
/* Appends the owner/name of every model repository in the cache. */
bool lks_hub_cached_ids(lks_hub_files *ids, lks_error *err);

bool lks_hub_snapshot_folder(lks_hub_path *folder, const lks_hub_repository *repository, const char *commit,
                             lks_error *err);
bool lks_hub_absence_marker(lks_hub_path *marker, const lks_hub_repository *repository, const char *commit,
                            const char *file, lks_error *err);
/* The cached commits of the main branch: the one in refs/main, then older ones, latest download first. */
bool lks_hub_main_commits(lks_hub_files *commits, const lks_hub_repository *repository, lks_error *err);

#endif
