/* daemon/disk/disk.h: the disk tier, a size-limited folder of pages that outlives the daemon. Use it from its
 * loop's thread; file work runs on threads of its own. No callback runs inside the call that caused it. */
#ifndef LKS_DAEMON_DISK_DISK_H
#define LKS_DAEMON_DISK_DISK_H

#include <uv.h>

#include "proto/digest.h"
#include "proto/error.h"

typedef struct lks_disk lks_disk;

typedef struct {
    void *context;
    /* Once: the folder has been listed, so lks_disk_has knows what earlier daemons left. */
    void (*listed)(void *context);
    /* A read or a write has ended. After a failed read, lks_disk_has no longer finds the key. */
    void (*ended)(void *context, uint32_t ticket, bool is_write, bool succeeded);
} lks_disk_events;

typedef struct {
    uint64_t bytes, limit, entries; /* of the whole folder, whichever model they belong to */
    uint64_t read, written;         /* since the start */
    uint64_t damaged, failed;       /* entries that were dropped, and writes that failed */
} lks_disk_counts;

/* Creates the folder if need be, and refuses one that cannot be used. A limit of 0 picks the default. On
 * failure *out is NULL and nothing is left on the loop. */
bool lks_disk_open(lks_disk **out, uv_loop_t *loop, const char *folder, uint64_t limit,
                   lks_disk_events events, lks_error *err);
/* Where workers may remember the hashes of weights. It exists, unless the disk is full or a user deleted it.
 */
const char *lks_disk_hash_folder(const lks_disk *disk);
lks_disk_counts lks_disk_get_counts(const lks_disk *disk);

/* An entry is named by `model`, which stands for the weights and the arithmetic, and by `key`. The rest of
 * these functions are for after `listed`. */
bool lks_disk_has(const lks_disk *disk, lks_digest model, lks_digest key);
/* `bytes` is borrowed until `ended`. False means that nothing was started, and no event follows. A failed
 * read may have written to `bytes`. */
bool lks_disk_read(lks_disk *disk, lks_digest model, lks_digest key, void *bytes, size_t size,
                   uint32_t ticket);
/* `depth` is the page's index in its sequence. False is final: the page is there or on its way, the limit has
 * no room for it, or writes are paused after a failure. */
bool lks_disk_write(lks_disk *disk, lks_digest model, lks_digest key, uint32_t depth, const void *bytes,
                    size_t size, uint32_t ticket);
/* How many of the first pages are there, or were named by an earlier request. */
size_t lks_disk_count_known(const lks_disk *disk, lks_digest model, const lks_digest *keys, size_t n);
/* A request has used these pages, first to last. Some may not be written yet, or ever. Call it when the
 * request starts, so that its own writes do not evict the pages that it found, and again when it ends.
 * n_known is the count above from before the first call. */
void lks_disk_note_use(lks_disk *disk, lks_digest model, const lks_digest *keys, size_t n, size_t n_known);
/* The entry `key` is of use only with that page, so it gets the page's uses so far. If it is not there, they
 * are kept only if it is about to be written. */
void lks_disk_share_use(lks_disk *disk, lks_digest model, lks_digest page, lks_digest key, bool is_coming);

/* No event follows. The work under way ends, and then the handles close. Accepts NULL. */
void lks_disk_stop(lks_disk *disk);
void lks_disk_free(lks_disk *disk); /* Once the loop has ended. Accepts NULL. */

#endif
