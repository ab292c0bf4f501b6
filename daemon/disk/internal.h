/* daemon/disk/internal.h: what disk.c, which reads and writes, shares with upkeep.c, which lists, evicts and
 * records uses. Tasks hold copies of entries: a node may be gone by the time that its task ends. */
#ifndef LKS_DAEMON_DISK_INTERNAL_H
#define LKS_DAEMON_DISK_INTERNAL_H

#include "daemon/disk/disk.h"
#include "daemon/disk/file.h"
#include "daemon/disk/index.h"
#include "daemon/disk/threads.h"

#define LKS_DISK_RECENT_TAILS 256

/* A page of this model and depth, if no request has named it yet, is taken to continue this use. */
typedef struct {
    lks_digest model;
    uint32_t depth;
    lks_disk_use use;
} lks_disk_tail;

/* Times named `_at` are milliseconds of lks_disk_uptime. */
struct lks_disk {
    lks_disk_folder folder; /* constant, and the only part that the threads see */
    lks_disk_events events;
    lks_disk_threads *threads;
    lks_entry_index index;
    lks_disk_counts counts; /* but for bytes and entries, which the index has */
    bool has_default_limit, is_listed, is_stopping;

    uint64_t latest_use;
    lks_disk_tail tails[LKS_DISK_RECENT_TAILS]; /* the latest first */

    uint64_t pause, resume_at, warn_at; /* after failed writes */
    bool has_warned_of_size, has_warned_of_damage;
    uint64_t bytes_to_give_back; /* to a full disk */

    bool is_listing, must_list, is_touching, is_trimming;
    bool is_listing_stale; /* a read has dropped a file that the listing under way may have seen */
    unsigned next_shard;
    uint64_t listing_took, list_at, written_since_listing;
};

static inline uint64_t lks_disk_uptime(void) {
    return uv_hrtime() / 1000000;
}

/* The time for a use: later than every use so far, even if the system's clock has been set back. */
uint64_t lks_disk_now(const lks_disk *disk);
lks_disk_use lks_disk_merge_uses(lks_disk_use a, lks_disk_use b);
uint64_t lks_disk_default_limit(uint64_t free_bytes, uint64_t held_bytes);

/* Evicts until the entry fits. False if the rest deserve the space more. */
bool lks_disk_make_room(lks_disk *disk, const lks_disk_entry *entry);
/* Starts whichever listing, eviction and recording of uses is due. */
void lks_disk_keep_up(lks_disk *disk);

#endif
