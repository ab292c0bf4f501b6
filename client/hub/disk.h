/* client/hub/disk.h: paths, folders and lists of files. */
#ifndef LKS_CLIENT_HUB_DISK_H
#define LKS_CLIENT_HUB_DISK_H

#include "proto/error.h"

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define LKS_HUB_SHA1_DIGITS 40
#define LKS_HUB_SHA256_DIGITS 64

typedef struct {
    char text[PATH_MAX];
} lks_hub_path;

typedef struct {
    char *name; /* relative to the repository's or the folder's root */
    uint64_t size;
    /* SHA-256 for a Git LFS file, else git's SHA-1; it names the blob. Empty if not known. */
    char hash[LKS_HUB_SHA256_DIGITS + 1];
} lks_hub_file;

/* A zeroed list is empty. It owns its names. */
typedef struct {
    lks_hub_file *items;
    size_t count;
} lks_hub_files;

/* Copies the name and the hash, which may be NULL. */
bool lks_hub_files_add(lks_hub_files *files, const char *name, uint64_t size, const char *hash,
                       lks_error *err);
const lks_hub_file *lks_hub_files_find(const lks_hub_files *files, const char *name);
uint64_t lks_hub_files_bytes(const lks_hub_files *files);
void lks_hub_files_free(lks_hub_files *files);

/* Appends the files below a folder, which need not exist, in order of name. A link counts with its target's
 * size, and its hash is its target's name; a broken link is left out. */
bool lks_hub_files_scan(lks_hub_files *files, const char *folder, lks_error *err);
/* Appends the names of a folder's direct subfolders. */
bool lks_hub_subfolders(lks_hub_files *names, const char *folder, lks_error *err);

bool lks_hub_path_set(lks_hub_path *path, lks_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Prefixes the working folder if needed, and drops trailing slashes. Links are kept. */
bool lks_hub_path_absolute(lks_hub_path *path, const char *given, lks_error *err);
bool lks_hub_path_copy(char **copy, const lks_hub_path *path, lks_error *err); /* the caller frees it */
const char *lks_hub_base_name(const char *path);
bool lks_hub_ends_with(const char *text, const char *suffix); /* ignores case */
bool lks_hub_is_hex(const char *text, size_t digits);

/* Sets "cannot ACTION PATH: cause" from errno. */
void lks_hub_errno(lks_error *err, const char *action, const char *path);
#define lks_hub_fail_errno(...) (lks_hub_errno(__VA_ARGS__), false)

bool lks_hub_make_parents(const char *path, lks_error *err);
/* Both replace the path atomically, and make its parents. */
bool lks_hub_write_text(const char *path, const char *text, lks_error *err);
bool lks_hub_write_link(const char *path, const char *target, lks_error *err);
/* A small file without its BOM and outer white space. False, with errno, if it cannot be read whole. */
bool lks_hub_read_text(const char *path, char *text, size_t capacity);
/* Deletes a file, link or folder, if it exists, and adds its size to *bytes. It never follows a link. */
bool lks_hub_delete(const char *path, uint64_t *bytes, lks_error *err);

#endif
