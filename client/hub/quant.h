/* client/hub/quant.h: the GGUF models in a list of files, told apart by their names alone.
 * A model's stem is its file name without ".gguf" and without a shard number such as "-00001-of-00003". */
#ifndef LKS_CLIENT_HUB_QUANT_H
#define LKS_CLIENT_HUB_QUANT_H

#include "client/hub/disk.h"

/* Appends each model's stem once. Vision projectors and importance matrices are not models. */
bool lks_hub_gguf_stems(lks_hub_files *stems, const lks_hub_files *files, lks_error *err);
bool lks_hub_gguf_has_stem(const char *file, const char *stem);
/* Appends the stem's file, or all its shards in order. Fails if a shard is missing. */
bool lks_hub_gguf_files(lks_hub_files *out, const lks_hub_files *files, const char *stem, lks_error *err);

/* The one stem that `quant` names, or the default if it is NULL. The error lists the choices. */
bool lks_hub_quant_choose(const char **stem, const lks_hub_files *stems, const char *quant, lks_error *err);
/* The shortest usual way to name the stem among the others, such as "Q4_K_M". */
void lks_hub_quant_name(lks_hub_path *name, const lks_hub_files *stems, const char *stem);

#endif
