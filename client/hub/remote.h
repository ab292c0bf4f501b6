/* client/hub/remote.h: a repository as the hub describes it. */
#ifndef LKS_CLIENT_HUB_REMOTE_H
#define LKS_CLIENT_HUB_REMOTE_H

#include "client/hub/http.h"

typedef struct {
    char commit[LKS_HUB_SHA1_DIGITS + 1];
    lks_hub_files files; /* as the hub sent them: check one before it is used */
} lks_hub_revision;

/* The main branch's newest commit. The caller frees out->files, on failure too. */
bool lks_hub_remote_revision(lks_hub_revision *out, lks_hub_http *http, const char *id, lks_error *err);
/* Refuses a name or hash that could lead out of the cache or could not be verified. */
bool lks_hub_remote_check_file(const lks_hub_file *file, lks_error *err);
bool lks_hub_remote_file_url(lks_hub_path *url, const lks_hub_http *http, const char *id, const char *commit,
                             const char *file, lks_error *err);

#endif
