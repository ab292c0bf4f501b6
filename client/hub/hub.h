/* client/hub/hub.h: models named owner/name[:quant], kept in the Hugging Face cache.
 * Settings come from the variables that the hub's own tools read (see docs/hub.md).
 * `progress` receives progress lines and notes; pass stderr, or NULL for silence. */
#ifndef LKS_CLIENT_HUB_HUB_H
#define LKS_CLIENT_HUB_HUB_H

#include "proto/error.h"

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    char *name;         /* owner/name or owner/name:quant, as the functions below accept it */
    char *path;         /* the folder, or the GGUF file (the first shard) */
    const char *format; /* "safetensors" or "gguf" */
    uint64_t bytes;     /* of all the files that the model needs */
} lks_hub_model;

typedef struct {
    lks_hub_model *items;
    size_t count;
} lks_hub_models;

/* Turns a command's MODEL into an absolute local path, which the caller frees. A path that exists wins,
 * then the cache, without any network; only then is the model downloaded. Symbolic links are not
 * followed, since shards and companion files are found beside the link. */
bool lks_hub_resolve(const char *model, FILE *progress, char **path, lks_error *err);

/* Fetches what is missing of the model's newest revision. The caller frees *path. */
bool lks_hub_pull(const char *name, FILE *progress, char **path, lks_error *err);

/* The complete, runnable models in the cache, sorted by name. A cache that does not exist is empty. */
bool lks_hub_list(lks_hub_models *out, lks_error *err);
void lks_hub_models_free(lks_hub_models *models);

/* Deletes a cached model (owner/name) or one of its quants (owner/name:quant), and nothing else. */
bool lks_hub_remove(const char *name, uint64_t *bytes_freed, lks_error *err);

#endif
