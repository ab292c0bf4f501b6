/* worker/format/direct.h: reads past the page cache, which would only hold a second copy of what is read. */
#ifndef LKS_WORKER_FORMAT_DIRECT_H
#define LKS_WORKER_FORMAT_DIRECT_H

#include "worker/format/file.h"

#define LKS_DIRECT_BYTES (3u << 20) /* that one reader asks of the disk at once */

typedef struct lks_direct lks_direct; /* one thread's */

/* False if its file system has no direct reads. They then go through the page cache. */
bool lks_direct_allow(lks_file *file);

lks_direct *lks_direct_open(void); /* NULL without memory */
/* False where the kernel lacks io_uring or a container forbids it. Reads then use pread. */
bool lks_direct_has_ring(const lks_direct *direct);
/* As lks_file_read, which it is if `direct` is NULL. Nothing needs to be aligned. */
bool lks_direct_read(lks_direct *direct, const lks_file *file, uint64_t offset, void *out, size_t size,
                     lks_error *err);
void lks_direct_close(lks_direct *direct); /* Accepts NULL. */

#endif
