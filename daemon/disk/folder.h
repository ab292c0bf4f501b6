/* daemon/disk/folder.h: the folders that hold the entries. Everything here blocks, and is safe from any
 * thread. Files are reached by path and no folder is held open, because a user may delete or replace any of
 * them. */
#ifndef LKS_DAEMON_DISK_FOLDER_H
#define LKS_DAEMON_DISK_FOLDER_H

#include "daemon/disk/format.h"
#include "proto/error.h"
#include "proto/paths.h"

#define LKS_DISK_ROOT_BYTES (LKS_PATH_BYTES - 256) /* leaves room for the names below it */

typedef struct {
    char root[LKS_DISK_ROOT_BYTES]; /* absolute; ours alone, inside the folder that the user named */
    char hashes[LKS_PATH_BYTES];
} lks_disk_folder;

/* A zeroed list is empty. The caller frees `items`. */
typedef struct {
    lks_disk_entry *items;
    size_t count, capacity;
} lks_disk_entries;

bool lks_disk_entries_add(lks_disk_entries *entries, const lks_disk_entry *entry);

/* Creates what is missing. A full disk and a read-only one that holds a cache are accepted. */
bool lks_disk_folder_open(lks_disk_folder *folder, const char *given, lks_error *err);
/* Creates the shard, and whatever is missing above it. 0 or an errno. */
int lks_disk_folder_make_shard(const lks_disk_folder *folder, unsigned shard);
/* UINT64_MAX if the file system does not say. */
uint64_t lks_disk_folder_free_bytes(const lks_disk_folder *folder);

void lks_disk_folder_entry_path(const lks_disk_folder *folder, const lks_disk_entry *entry,
                                char path[LKS_PATH_BYTES]);
/* A new file, which lks_disk_folder_sweep spares until the descriptor is closed. -1 and errno on failure. */
int lks_disk_folder_open_temporary(const lks_disk_folder *folder, char path[LKS_PATH_BYTES]);
/* Deletes the temporary files that killed daemons have left. */
void lks_disk_folder_sweep(const lks_disk_folder *folder);
/* Frees an entry's name, whatever stands there. It follows no link, and loses nothing that a folder holds. */
void lks_disk_folder_drop(const char *path);

/* Appends a shard's entries. What has an entry's name but cannot be one is dropped, and added to *damaged.
 * False if the list may be incomplete. */
bool lks_disk_folder_list(const lks_disk_folder *folder, unsigned shard, lks_disk_entries *entries,
                          uint64_t *damaged);

#endif
