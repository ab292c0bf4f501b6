/* client/hub/blob.h: one file's contents in the cache. A blob gets its name only once it is verified. */
#ifndef LKS_CLIENT_HUB_BLOB_H
#define LKS_CLIENT_HUB_BLOB_H

#include "client/hub/http.h"
#include "client/hub/repository.h"

/* The bytes that a fetch still has to download, judged by sizes alone. */
uint64_t lks_hub_blob_missing_bytes(const lks_hub_repository *repository, const lks_hub_file *file);
/* Checks the blob if it is there, and otherwise downloads it, going on from an earlier attempt. */
bool lks_hub_blob_fetch(const lks_hub_repository *repository, const lks_hub_file *file, lks_hub_http *http,
                        const char *url, FILE *progress, lks_error *err);

#endif
