/* daemon/disk/file.h: one entry's file. Everything here blocks, and is safe from any thread or process. A
 * file that a later release wrote is never replaced or deleted. */
#ifndef LKS_DAEMON_DISK_FILE_H
#define LKS_DAEMON_DISK_FILE_H

#include "daemon/disk/folder.h"

/* Drops the file if it is damaged. */
lks_disk_verdict lks_disk_file_read(const lks_disk_folder *folder, const lks_disk_entry *entry, void *payload,
                                    size_t size);
/* LKS_DISK_SOUND, LKS_DISK_NEWER, or LKS_DISK_FAILED with an errno in *error. */
lks_disk_verdict lks_disk_file_write(const lks_disk_folder *folder, const lks_disk_entry *entry,
                                     const void *payload, size_t size, int *error);
/* Records entry->use. False if the file is missing. */
bool lks_disk_file_touch(const lks_disk_folder *folder, const lks_disk_entry *entry);
void lks_disk_file_delete(const lks_disk_folder *folder, const lks_disk_entry *entry);

#endif
