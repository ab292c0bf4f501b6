/* Listing, eviction and the recording of uses. Each goes in small batches, one at a time, so that neither the
 * loop nor a write waits long. They share the writes' thread, so a listing shows all the changes that ended
 * before it, and none of those whose nodes still say "writing" or "deleting". */
#include <stdlib.h>

#include "daemon/disk/internal.h"
#include "proto/log.h"

#define BATCH_ENTRIES 256
#define LISTING_ENTRIES 2048
#define MOST_DEFAULT_LIMIT ((uint64_t)64 << 30)
/* Another daemon's entries show only in a listing. There is one after each such share of the limit is
 * written, and otherwise, while the cache is in use, as often as the two numbers below allow. */
#define LISTING_SHARE 16
#define LISTING_INTERVAL_MS 5000
#define LISTING_REST_FACTOR 100

typedef struct {
    lks_disk_work work;
    lks_disk *disk;
    lks_disk_entries entries;
    bool is_trim;     /* of deletions */
    bool misses_file; /* of touches */
    unsigned first_shard, end_shard;
    bool is_whole;
    uint64_t damaged, free_bytes, took;
} batch;

uint64_t lks_disk_now(const lks_disk *disk) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    uint64_t now = lks_disk_use_from_time(time).time;
    return now > disk->latest_use ? now : disk->latest_use + 1;
}

lks_disk_use lks_disk_merge_uses(lks_disk_use a, lks_disk_use b) {
    return (lks_disk_use){.time = a.time > b.time ? a.time : b.time,
                          .length_class = a.length_class > b.length_class ? a.length_class : b.length_class,
                          .was_read = a.was_read || b.was_read};
}

/* What the cache holds counts as free, or the limit would shrink as the cache grows. */
uint64_t lks_disk_default_limit(uint64_t free_bytes, uint64_t held_bytes) {
    uint64_t quarter = free_bytes / 4 + held_bytes / 4;
    return quarter < MOST_DEFAULT_LIMIT ? quarter : MOST_DEFAULT_LIMIT;
}

static batch *new_batch(lks_disk *disk, void (*run)(lks_disk_work *), void (*end)(lks_disk_work *)) {
    batch *task = malloc(sizeof *task);
    if (task)
        *task = (batch){.work = {.run = run, .end = end}, .disk = disk};
    return task;
}

static void free_batch(batch *task) {
    free(task->entries.items);
    free(task);
}

/* Takes the task. False if it has nothing to do. */
static bool submit_entries(batch *task) {
    if (task->entries.count == 0) {
        free_batch(task);
        return false;
    }
    lks_disk_threads_submit(task->disk->threads, &task->work, false);
    return true;
}

static void finish(batch *task) {
    lks_disk *disk = task->disk;
    free_batch(task);
    lks_disk_keep_up(disk);
}

/* ---- Eviction ---- */

static void run_deletions(lks_disk_work *work) {
    const batch *task = (batch *)work;
    for (size_t i = 0; i < task->entries.count; i++)
        lks_disk_file_delete(&task->disk->folder, &task->entries.items[i]);
}

static void end_deletions(lks_disk_work *work) {
    batch *task = (batch *)work;
    lks_entry_index *index = &task->disk->index;
    for (size_t i = 0; i < task->entries.count; i++) {
        const lks_disk_entry *entry = &task->entries.items[i];
        lks_disk_node *node = lks_entry_index_find(index, entry->model, entry->key);
        if (!node || node->state != LKS_DISK_DELETING)
            continue;
        if (node->entry.use.time) /* A request has named it since. */
            lks_entry_index_set(index, node->entry, LKS_DISK_EXPECTED);
        else
            lks_entry_index_remove(index, node);
    }
    if (task->is_trim)
        task->disk->is_trimming = false;
    finish(task);
}

static bool evict_one(batch *task, const lks_disk_entry *newcomer) {
    lks_disk *disk = task->disk;
    const lks_disk_node *victim =
        lks_entry_index_victim(&disk->index, newcomer, disk->counts.limit, lks_disk_now(disk));
    if (!victim || !lks_disk_entries_add(&task->entries, &victim->entry))
        return false;
    lks_disk_entry entry = victim->entry;
    uint64_t cost = lks_disk_cost(&entry);
    disk->bytes_to_give_back -= cost < disk->bytes_to_give_back ? cost : disk->bytes_to_give_back;
    entry.use = (lks_disk_use){0};
    lks_entry_index_set(&disk->index, entry, LKS_DISK_DELETING);
    return true;
}

bool lks_disk_make_room(lks_disk *disk, const lks_disk_entry *entry) {
    /* An excess that was there before is left to the trim. */
    uint64_t allowed = disk->index.bytes > disk->counts.limit ? disk->index.bytes : disk->counts.limit;
    uint64_t most = allowed - lks_disk_cost(entry);
    if (disk->index.bytes <= most)
        return true;
    batch *task = new_batch(disk, run_deletions, end_deletions);
    if (!task)
        return false;
    while (disk->index.bytes > most && evict_one(task, entry))
        continue;
    submit_entries(task);
    return disk->index.bytes <= most;
}

static bool has_excess(const lks_disk *disk) {
    return disk->index.bytes > disk->counts.limit || disk->bytes_to_give_back > 0;
}

static void trim(lks_disk *disk) {
    batch *task = new_batch(disk, run_deletions, end_deletions);
    if (!task)
        return;
    task->is_trim = true;
    while (has_excess(disk) && task->entries.count < BATCH_ENTRIES && evict_one(task, NULL))
        continue;
    disk->is_trimming = submit_entries(task);
    if (!disk->is_trimming)
        disk->bytes_to_give_back = 0;
}

/* ---- Uses ---- */

static void run_touches(lks_disk_work *work) {
    batch *task = (batch *)work;
    for (size_t i = 0; i < task->entries.count; i++)
        task->misses_file |= !lks_disk_file_touch(&task->disk->folder, &task->entries.items[i]);
}

static void end_touches(lks_disk_work *work) {
    batch *task = (batch *)work;
    task->disk->is_touching = false;
    task->disk->must_list |= task->misses_file;
    finish(task);
}

static void touch(lks_disk *disk) {
    batch *task = new_batch(disk, run_touches, end_touches);
    if (!task)
        return;
    const lks_disk_node *node;
    while (task->entries.count < BATCH_ENTRIES && (node = lks_entry_index_take_touch(&disk->index)))
        if (node->state == LKS_DISK_STORED || node->state == LKS_DISK_WRITING)
            lks_disk_entries_add(&task->entries, &node->entry);
    disk->is_touching = submit_entries(task);
}

/* ---- Listing ---- */

static void run_listing(lks_disk_work *work) {
    batch *task = (batch *)work;
    const lks_disk_folder *folder = &task->disk->folder;
    uint64_t start = lks_disk_uptime();
    if (task->first_shard == 0)
        lks_disk_folder_sweep(folder);
    task->is_whole = true;
    task->end_shard = task->first_shard;
    while (task->end_shard < LKS_DISK_SHARDS && task->entries.count < LISTING_ENTRIES)
        task->is_whole &= lks_disk_folder_list(folder, task->end_shard++, &task->entries, &task->damaged);
    task->free_bytes = lks_disk_folder_free_bytes(folder);
    task->took = lks_disk_uptime() - start;
}

/* A key has one depth, so one of two such files was misnamed. If this was the other, its read will tell. */
static void drop_twin(lks_disk *disk, const lks_disk_entry *entry) {
    batch *task = new_batch(disk, run_deletions, end_deletions);
    if (!task)
        return;
    lks_disk_entries_add(&task->entries, entry);
    disk->counts.damaged += submit_entries(task);
}

static void take_listed(lks_disk *disk, lks_disk_entry entry) {
    lks_disk_node *node = lks_entry_index_find(&disk->index, entry.model, entry.key);
    if (node && (node->state == LKS_DISK_WRITING || node->state == LKS_DISK_DELETING))
        return;
    if (node && node->state == LKS_DISK_EXPECTED && disk->is_listing_stale)
        return;
    if (node && node->state == LKS_DISK_STORED && node->entry.depth != entry.depth) {
        drop_twin(disk, &entry);
        return;
    }
    if (entry.use.time > disk->latest_use)
        disk->latest_use = entry.use.time;
    if (!node || node->state != LKS_DISK_STORED || entry.use.time > node->entry.use.time) {
        entry.use = node ? lks_disk_merge_uses(node->entry.use, entry.use) : entry.use;
        node = lks_entry_index_set(&disk->index, entry, LKS_DISK_STORED);
    }
    if (node)
        node->is_listed = true;
}

static void announce(lks_disk *disk) {
    disk->is_listed = true;
    lks_log(LKS_LOG_INFO, "the disk cache in %s holds %.1f of at most %.1f MiB", disk->folder.root,
            (double)disk->index.bytes / (1 << 20), (double)disk->counts.limit / (1 << 20));
    if (!disk->is_stopping)
        disk->events.listed(disk->events.context);
}

static void end_listing(lks_disk_work *work) {
    batch *task = (batch *)work;
    lks_disk *disk = task->disk;
    for (size_t i = 0; i < task->entries.count; i++)
        take_listed(disk, task->entries.items[i]);
    for (unsigned shard = task->first_shard; task->is_whole && shard < task->end_shard; shard++)
        lks_entry_index_keep_listed(&disk->index, shard);
    disk->counts.damaged += task->damaged;
    disk->listing_took += task->took;
    disk->next_shard = task->end_shard % LKS_DISK_SHARDS;
    disk->is_listing = false;
    if (disk->next_shard == 0) {
        disk->list_at = lks_disk_uptime() + LISTING_INTERVAL_MS + LISTING_REST_FACTOR * disk->listing_took;
        if (disk->has_default_limit && task->free_bytes != UINT64_MAX)
            disk->counts.limit = lks_disk_default_limit(task->free_bytes, disk->index.bytes);
        if (!disk->is_listed)
            announce(disk);
    }
    finish(task);
}

static bool is_listing_due(const lks_disk *disk) {
    return disk->next_shard > 0 || disk->must_list || lks_disk_uptime() >= disk->list_at ||
           disk->written_since_listing > disk->counts.limit / LISTING_SHARE;
}

static void list(lks_disk *disk) {
    batch *task = new_batch(disk, run_listing, end_listing);
    if (!task)
        return;
    task->first_shard = disk->next_shard;
    if (task->first_shard == 0) {
        disk->must_list = false;
        disk->written_since_listing = disk->listing_took = 0;
    }
    disk->is_listing = true;
    disk->is_listing_stale = false;
    lks_disk_threads_submit(disk->threads, &task->work, false);
}

void lks_disk_keep_up(lks_disk *disk) {
    if (!disk->is_touching && !LIST_EMPTY(&disk->index.touches))
        touch(disk);
    if (!disk->is_trimming && disk->is_listed && has_excess(disk))
        trim(disk);
    if (!disk->is_listing && !disk->is_stopping && is_listing_due(disk))
        list(disk);
}
