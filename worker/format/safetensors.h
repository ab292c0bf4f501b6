/* worker/format/safetensors.h: a folder's model.safetensors, or the shards that its index lists. */
#ifndef LKS_WORKER_FORMAT_SAFETENSORS_H
#define LKS_WORKER_FORMAT_SAFETENSORS_H

#include "worker/format/source.h"

bool lks_safetensors_present(const char *folder);
/* Adds the files and their tensors to the source. */
bool lks_safetensors_read(lks_source *source, const char *folder, lks_error *err);

#endif
