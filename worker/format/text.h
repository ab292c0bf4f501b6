/* worker/format/text.h: collects what a model's files say about text, for the daemon to interpret. */
#ifndef LKS_WORKER_FORMAT_TEXT_H
#define LKS_WORKER_FORMAT_TEXT_H

#include "proto/vocabulary.h"
#include "worker/format/source.h"

/* vocab is the number of ids that the model can produce. The caller owns *out, which is zeroed on failure. */
bool lks_source_read_vocabulary(const lks_source *source, uint32_t vocab, lks_vocabulary *out,
                                lks_error *err);

#endif
