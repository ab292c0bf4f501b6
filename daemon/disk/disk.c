#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/disk/internal.h"
#include "proto/log.h"

#define FIRST_PAUSE_MS 250
#define LONGEST_PAUSE_MS 30000
#define WARNING_INTERVAL_MS 3600000
#define GIVE_BACK_SHARE 8 /* A full disk gets back one part in this many of the cache. */

typedef struct {
    lks_disk_work work;
    lks_disk *disk;
    lks_disk_entry entry;
    void *target;
    const void *source;
    size_t size;
    uint32_t ticket;
    lks_disk_verdict verdict;
    int error;
} transfer;

/* ---- Life ---- */

bool lks_disk_open(lks_disk **out, uv_loop_t *loop, const char *folder, uint64_t limit,
                   lks_disk_events events, lks_error *err) {
    *out = NULL;
    lks_disk *disk = calloc(1, sizeof *disk);
    if (!disk)
        return lks_fail(err, LKS_ENOMEM, "out of memory for the disk cache");
    if (!lks_disk_folder_open(&disk->folder, folder, err) ||
        !lks_disk_threads_open(&disk->threads, loop, err)) {
        lks_disk_free(disk);
        return false;
    }
    disk->events = events;
    disk->has_default_limit = limit == 0;
    disk->counts.limit = limit ? limit : lks_disk_default_limit(lks_disk_folder_free_bytes(&disk->folder), 0);
    lks_disk_keep_up(disk);
    *out = disk;
    return true;
}

const char *lks_disk_hash_folder(const lks_disk *disk) {
    return disk->folder.hashes;
}

lks_disk_counts lks_disk_get_counts(const lks_disk *disk) {
    lks_disk_counts counts = disk->counts;
    counts.bytes = disk->index.bytes;
    counts.entries = disk->index.entries;
    return counts;
}

void lks_disk_stop(lks_disk *disk) {
    if (!disk)
        return;
    disk->is_stopping = true;
    lks_disk_threads_stop(disk->threads);
}

void lks_disk_free(lks_disk *disk) {
    if (!disk)
        return;
    lks_disk_threads_free(disk->threads);
    lks_entry_index_free(&disk->index);
    free(disk);
}

static bool is_serving(const lks_disk *disk) {
    return disk->is_listed && !disk->is_stopping;
}

static void end_transfer(transfer *task, bool is_write) {
    lks_disk *disk = task->disk;
    if (!disk->is_stopping)
        disk->events.ended(disk->events.context, task->ticket, is_write, task->verdict == LKS_DISK_SOUND);
    free(task);
    lks_disk_keep_up(disk);
}

/* ---- Uses ---- */

/* Moves the tail to the front, over the one at `replaced`. */
static void put_tail(lks_disk *disk, size_t replaced, lks_disk_tail tail) {
    memmove(disk->tails + 1, disk->tails, replaced * sizeof tail);
    disk->tails[0] = tail;
}

/* A page must not look newer than its predecessor, or a sequence would lose its head first. If no request has
 * named the page, as while a reply is generated, the latest sequence that ends just before it is the best
 * guess. */
static lks_disk_use use_of_new_page(lks_disk *disk, lks_digest model, uint32_t depth) {
    size_t i = 0;
    while (i < LKS_DISK_RECENT_TAILS &&
           !(depth > 0 && disk->tails[i].depth == depth && lks_same_digest(disk->tails[i].model, model)))
        i++;
    lks_disk_use use = {0};
    if (i < LKS_DISK_RECENT_TAILS)
        use = disk->tails[i].use;
    else
        use.time = disk->latest_use = lks_disk_now(disk);
    put_tail(disk, i < LKS_DISK_RECENT_TAILS ? i : i - 1, (lks_disk_tail){model, depth + 1, use});
    return use;
}

static void add_use(lks_disk *disk, lks_disk_node *node, lks_disk_use use) {
    lks_disk_entry entry = node->entry;
    entry.use = lks_disk_merge_uses(entry.use, use);
    lks_entry_index_set(&disk->index, entry, node->state);
    if (node->state == LKS_DISK_STORED || node->state == LKS_DISK_WRITING)
        lks_entry_index_add_touch(&disk->index, node);
}

size_t lks_disk_count_known(const lks_disk *disk, lks_digest model, const lks_digest *keys, size_t n) {
    size_t n_known = 0;
    while (n_known < n && lks_entry_index_find(&disk->index, model, keys[n_known]))
        n_known++;
    return n_known;
}

static lks_disk_use lengthen(lks_disk_use use, size_t n_pages) {
    while (use.length_class + 1 < LKS_DISK_LENGTH_CLASSES && n_pages >> (use.length_class + 1))
        use.length_class++;
    return use;
}

/* New pages count by their own number, so a long system prompt does not make a side request long. */
void lks_disk_note_use(lks_disk *disk, lks_digest model, const lks_digest *keys, size_t n, size_t n_known) {
    if (!is_serving(disk) || n == 0)
        return;
    disk->latest_use = lks_disk_now(disk);
    lks_disk_use use = lengthen((lks_disk_use){.time = disk->latest_use}, n - n_known);
    put_tail(disk, LKS_DISK_RECENT_TAILS - 1, (lks_disk_tail){model, (uint32_t)n, use});
    /* Backwards, so that each page is protected at least as well as those that need it. */
    for (size_t i = n; i-- > 0;) {
        if (i < n_known)
            use = lengthen(use, n);
        lks_disk_node *node = lks_entry_index_find(&disk->index, model, keys[i]);
        if (node) {
            use = lks_disk_merge_uses(use, node->entry.use);
            add_use(disk, node, use);
        } else {
            lks_disk_entry entry = {.model = model, .key = keys[i], .use = use, .depth = (uint32_t)i};
            lks_entry_index_set(&disk->index, entry, LKS_DISK_EXPECTED);
        }
    }
    lks_disk_keep_up(disk);
}

void lks_disk_share_use(lks_disk *disk, lks_digest model, lks_digest page, lks_digest key, bool is_coming) {
    lks_disk_node *node = lks_entry_index_find(&disk->index, model, key);
    const lks_disk_node *leader = node || is_coming ? lks_entry_index_find(&disk->index, model, page) : NULL;
    if (!leader || !is_serving(disk))
        return;
    lks_disk_entry entry = {
        .model = model, .key = key, .use = leader->entry.use, .depth = leader->entry.depth};
    if (node)
        add_use(disk, node, entry.use);
    else
        lks_entry_index_set(&disk->index, entry, LKS_DISK_EXPECTED);
    lks_disk_keep_up(disk);
}

/* ---- Reading ---- */

static lks_disk_node *find_stored(const lks_disk *disk, lks_digest model, lks_digest key) {
    lks_disk_node *node = lks_entry_index_find(&disk->index, model, key);
    return node && node->state == LKS_DISK_STORED ? node : NULL;
}

bool lks_disk_has(const lks_disk *disk, lks_digest model, lks_digest key) {
    return find_stored(disk, model, key) != NULL;
}

static void run_read(lks_disk_work *work) {
    transfer *task = (transfer *)work;
    task->verdict = lks_disk_file_read(&task->disk->folder, &task->entry, task->target, task->size);
}

static void end_read(lks_disk_work *work) {
    transfer *task = (transfer *)work;
    lks_disk *disk = task->disk;
    lks_disk_node *node = find_stored(disk, task->entry.model, task->entry.key);
    if (task->verdict == LKS_DISK_SOUND) {
        disk->counts.read++;
        if (node)
            add_use(disk, node, (lks_disk_use){.was_read = true});
    } else if (node) {
        lks_entry_index_set(&disk->index, node->entry, LKS_DISK_EXPECTED);
    }
    if (task->verdict == LKS_DISK_DAMAGED) {
        char path[LKS_PATH_BYTES];
        lks_disk_folder_entry_path(&disk->folder, &task->entry, path);
        lks_log(disk->has_warned_of_damage ? LKS_LOG_DEBUG : LKS_LOG_WARN,
                "dropped the damaged cache entry %s", path);
        disk->has_warned_of_damage = true;
        disk->counts.damaged++;
        disk->is_listing_stale = true;
    }
    disk->must_list |= node && task->verdict == LKS_DISK_MISSING;
    end_transfer(task, false);
}

bool lks_disk_read(lks_disk *disk, lks_digest model, lks_digest key, void *bytes, size_t size,
                   uint32_t ticket) {
    const lks_disk_node *node = find_stored(disk, model, key);
    transfer *task = node && is_serving(disk) ? malloc(sizeof *task) : NULL;
    if (!task)
        return false;
    *task = (transfer){.work = {.run = run_read, .end = end_read},
                       .disk = disk,
                       .entry = node->entry,
                       .target = bytes,
                       .size = size,
                       .ticket = ticket};
    lks_disk_threads_submit(disk->threads, &task->work, true);
    return true;
}

/* ---- Writing ---- */

static void back_off(lks_disk *disk, int error) {
    uint64_t now = lks_disk_uptime();
    if (now < disk->resume_at) /* It was under way when an earlier one failed. */
        return;
    disk->pause = disk->pause ? 2 * disk->pause : FIRST_PAUSE_MS;
    disk->pause = disk->pause < LONGEST_PAUSE_MS ? disk->pause : LONGEST_PAUSE_MS;
    disk->resume_at = now + disk->pause;
    if (error == ENOSPC || error == EDQUOT)
        disk->bytes_to_give_back = disk->index.bytes / GIVE_BACK_SHARE;
    if (now >= disk->warn_at) {
        disk->warn_at = now + WARNING_INTERVAL_MS;
        lks_log(LKS_LOG_WARN, "cannot write to the disk cache in %s: %s; it will be tried again",
                disk->folder.root, strerror(error));
    }
}

static void run_write(lks_disk_work *work) {
    transfer *task = (transfer *)work;
    task->verdict =
        lks_disk_file_write(&task->disk->folder, &task->entry, task->source, task->size, &task->error);
}

static void end_write(lks_disk_work *work) {
    transfer *task = (transfer *)work;
    lks_disk *disk = task->disk;
    bool succeeded = task->verdict == LKS_DISK_SOUND;
    const lks_disk_node *node = lks_entry_index_find(&disk->index, task->entry.model, task->entry.key);
    lks_entry_index_set(&disk->index, node->entry, succeeded ? LKS_DISK_STORED : LKS_DISK_EXPECTED);
    if (succeeded) {
        disk->counts.written++;
        disk->written_since_listing += lks_disk_cost(&task->entry);
        disk->pause = disk->resume_at = 0;
    } else if (task->verdict == LKS_DISK_FAILED) {
        disk->counts.failed++;
        back_off(disk, task->error);
    }
    end_transfer(task, true);
}

static bool fits_limit(lks_disk *disk, const lks_disk_entry *entry) {
    if (lks_disk_cost(entry) <= disk->counts.limit)
        return true;
    if (!disk->has_warned_of_size)
        lks_log(LKS_LOG_WARN,
                "the disk cache cannot hold an entry of %" PRIu64 " bytes: --kv-dir-size is %" PRIu64 "%s",
                lks_disk_cost(entry), disk->counts.limit,
                disk->has_default_limit ? ", a quarter of the free space" : "");
    disk->has_warned_of_size = true;
    return false;
}

bool lks_disk_write(lks_disk *disk, lks_digest model, lks_digest key, uint32_t depth, const void *bytes,
                    size_t size, uint32_t ticket) {
    const lks_disk_node *node = lks_entry_index_find(&disk->index, model, key);
    if (!is_serving(disk) || (node && (node->state == LKS_DISK_STORED || node->state == LKS_DISK_WRITING)))
        return false;
    lks_disk_entry entry = {
        .model = model, .key = key, .file_bytes = LKS_DISK_HEADER_BYTES + size, .depth = depth};
    entry.use = node && node->entry.use.time ? node->entry.use : use_of_new_page(disk, model, depth);
    if (lks_disk_uptime() < disk->resume_at) {
        disk->counts.failed++;
        return false;
    }
    if (!fits_limit(disk, &entry) || !lks_disk_make_room(disk, &entry))
        return false;
    transfer *task = malloc(sizeof *task);
    if (!task || !lks_entry_index_set(&disk->index, entry, LKS_DISK_WRITING)) {
        free(task);
        return false;
    }
    *task = (transfer){.work = {.run = run_write, .end = end_write},
                       .disk = disk,
                       .entry = entry,
                       .source = bytes,
                       .size = size,
                       .ticket = ticket};
    lks_disk_threads_submit(disk->threads, &task->work, false);
    return true;
}
