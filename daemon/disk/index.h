/* daemon/disk/index.h: what the folder holds, and the order in which it is evicted. No clock and no file.
 * Every operation is logarithmic, or limited to one of the 256 shards. */
#ifndef LKS_DAEMON_DISK_INDEX_H
#define LKS_DAEMON_DISK_INDEX_H

#include <sys/queue.h>

#include "daemon/disk/format.h"

/* After this long unused, length protects no entry. */
#define LKS_DISK_STALE_MS ((uint64_t)24 * 3600 * 1000)
#define LKS_DISK_MAX_EXPECTED 65536

typedef enum {
    LKS_DISK_EXPECTED, /* no file, but a use to give to one that is written later */
    LKS_DISK_WRITING,
    LKS_DISK_STORED,
    LKS_DISK_DELETING,
} lks_disk_state;

typedef struct lks_disk_node {
    lks_disk_entry entry; /* this and `state` change only through lks_entry_index_set */
    uint8_t state;
    bool is_listed, needs_touch;
    uint32_t position; /* in its heap */
    struct lks_disk_node *next;
    LIST_ENTRY(lks_disk_node) touches;
} lks_disk_node;

typedef struct {
    lks_disk_node **items;
    uint32_t count, capacity;
    uint64_t bytes;
} lks_disk_heap;

typedef struct {
    lks_disk_node **buckets;
    uint32_t count, n_buckets;
} lks_disk_table;

/* A zeroed index is empty. It must not move. */
typedef struct {
    lks_disk_table tables[LKS_DISK_SHARDS];
    lks_disk_heap stored[LKS_DISK_LENGTH_CLASSES][2]; /* by length class and was_read */
    lks_disk_heap expected;
    LIST_HEAD(, lks_disk_node) touches;
    uint64_t bytes, entries; /* stored or being written */
} lks_entry_index;

/* Whole blocks, as on the disk. */
static inline uint64_t lks_disk_cost(const lks_disk_entry *entry) {
    return (entry->file_bytes + 4095) / 4096 * 4096;
}

lks_disk_node *lks_entry_index_find(const lks_entry_index *index, lks_digest model, lks_digest key);
/* Adds the entry, or changes the one of its model and key. NULL if there is no memory to add it. Adding may
 * remove the oldest node that is only expected. */
lks_disk_node *lks_entry_index_set(lks_entry_index *index, lks_disk_entry entry, lks_disk_state state);
void lks_entry_index_remove(lks_entry_index *index, lks_disk_node *node);
/* Removes the shard's stored nodes that lack is_listed, and clears that mark on the rest. */
void lks_entry_index_keep_listed(lks_entry_index *index, unsigned shard);

/* The nodes whose files do not show their latest use. */
void lks_entry_index_add_touch(lks_entry_index *index, lks_disk_node *node);
lks_disk_node *lks_entry_index_take_touch(lks_entry_index *index);

/* The stored node to evict next. NULL if there is none, or if `newcomer`, which may be NULL, would go first.
 */
lks_disk_node *lks_entry_index_victim(const lks_entry_index *index, const lks_disk_entry *newcomer,
                                      uint64_t limit, uint64_t now);

void lks_entry_index_free(lks_entry_index *index);

#endif
