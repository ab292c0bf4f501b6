/* client/hub/checkpoint.h: the files that a safetensors model needs, among those of its repository. */
#ifndef LKS_CLIENT_HUB_CHECKPOINT_H
#define LKS_CLIENT_HUB_CHECKPOINT_H

#include "client/hub/repository.h"

/* Whether the list holds a config and safetensors weights. */
bool lks_hub_is_checkpoint(const lks_hub_files *files);
/* Appends the small files: config, tokenizer, template, generation defaults and the index of shards. */
bool lks_hub_checkpoint_settings(lks_hub_files *out, const lks_hub_files *files, lks_error *err);
/* Appends the weights. The index of shards, if one is needed, is read from `folder`. */
bool lks_hub_checkpoint_weights(lks_hub_files *out, const lks_hub_files *files, const char *folder,
                                lks_error *err);

/* Other tools fetch weights without a tokenizer, so a snapshot is whole only if it has one or is known to
 * have none. The first function records that knowledge from the repository's files, the second checks it. */
bool lks_hub_checkpoint_mark_absent(const lks_hub_repository *repository, const char *commit,
                                    const lks_hub_files *files, lks_error *err);
bool lks_hub_checkpoint_has_text_files(const lks_hub_repository *repository, const char *commit,
                                       const lks_hub_files *files);

/* False for the encoders, vision and speech models that share the cache. A drafter counts. */
bool lks_hub_checkpoint_generates_text(const char *folder);

#endif
