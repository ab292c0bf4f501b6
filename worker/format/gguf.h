/* worker/format/gguf.h: GGUF files of version 2 and 3, whole or in shards. */
#ifndef LKS_WORKER_FORMAT_GGUF_H
#define LKS_WORKER_FORMAT_GGUF_H

#include "worker/format/source.h"

/* Fills in an empty source. path may be any of the shards. */
bool lks_gguf_read(lks_source *source, const char *path, lks_error *err);
/* The length of a path without its ".gguf" or "-00002-of-00005.gguf". */
size_t lks_gguf_stem_length(const char *path);

#endif
