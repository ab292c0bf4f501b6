/* worker/format/file.h: a model's file, read with pread. It is never mapped, so cutting it raises no SIGBUS.
 */
#ifndef LKS_WORKER_FORMAT_FILE_H
#define LKS_WORKER_FORMAT_FILE_H

#include <limits.h>
#include <stdint.h>

#include "proto/buffer.h"
#include "proto/error.h"

/* What tells one state of a file from another without reading it. It has no padding. */
typedef struct {
    uint64_t device, inode, size;
    int64_t modified_seconds, modified_nanoseconds, changed_seconds, changed_nanoseconds;
} lks_file_stamp;

typedef struct {
    char *path; /* NULL unless it is open */
    int fd;
    int direct_fd; /* -1, or the same file past the page cache: see worker/format/direct.h */
    uint64_t size;
    lks_file_stamp stamp; /* from before anything was read */
} lks_file;

/* Refuses an empty file, and what a failed download leaves: a Git LFS pointer or a web page. */
bool lks_file_open(lks_file *file, const char *path, lks_error *err);
/* The same open file, whatever its path names by now. The caller closes the copy. */
bool lks_file_duplicate(lks_file *copy, const lks_file *file, lks_error *err);
/* False if the file no longer has its stamp, or cannot be asked. */
bool lks_file_is_unchanged(const lks_file *file);
/* Likewise, but renaming, linking and deleting it are no change. */
bool lks_file_is_unwritten(const lks_file *file);
/* Reads all `size` bytes or fails. Safe from any thread. */
bool lks_file_read(const lks_file *file, uint64_t offset, void *out, size_t size, lks_error *err);
/* Asks the kernel to start reading a range that is needed soon. */
void lks_file_prefetch(const lks_file *file, uint64_t offset, uint64_t size);
/* Reports that `what` needs a file of `needed` bytes, and returns false. */
bool lks_file_truncated(const lks_file *file, const char *what, uint64_t needed, lks_error *err);
void lks_file_close(lks_file *file); /* Accepts a zeroed value. */

/* Both read a whole text file into an empty buffer, without its byte order mark. */
bool lks_file_text(const lks_file *file, lks_buffer *out, lks_error *err);
bool lks_file_read_text(const char *path, lks_buffer *out, lks_error *err);

/* A path too long to hold is cut to PATH_MAX bytes, which no system call accepts. */
typedef struct {
    char text[PATH_MAX + 1];
} lks_file_path;

/* Returns path->text. */
const char *lks_file_join(lks_file_path *path, const char *folder, const char *name);
/* True for a dangling link too, so that opening it reports the fault. */
bool lks_folder_has(const char *folder, const char *name);
const char *lks_file_name(const char *path); /* what follows the last slash */
bool lks_ends_with(const char *text, const char *suffix);

#endif
