#include "client/hub/disk.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool lks_hub_files_add(lks_hub_files *files, const char *name, uint64_t size, const char *hash,
                       lks_error *err) {
    lks_hub_file file = {.name = strdup(name), .size = size};
    lks_hub_file *items = file.name ? realloc(files->items, (files->count + 1) * sizeof *items) : NULL;
    if (!items) {
        free(file.name);
        return lks_fail(err, LKS_ENOMEM, "no memory for a list of %zu files", files->count + 1);
    }
    if (hash && strlen(hash) < sizeof file.hash)
        memcpy(file.hash, hash, strlen(hash));
    items[files->count++] = file;
    files->items = items;
    return true;
}

const lks_hub_file *lks_hub_files_find(const lks_hub_files *files, const char *name) {
    for (size_t i = 0; i < files->count; i++)
        if (strcmp(files->items[i].name, name) == 0)
            return &files->items[i];
    return NULL;
}

uint64_t lks_hub_files_bytes(const lks_hub_files *files) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < files->count; i++)
        bytes += files->items[i].size;
    return bytes;
}

void lks_hub_files_free(lks_hub_files *files) {
    for (size_t i = 0; i < files->count; i++)
        free(files->items[i].name);
    free(files->items);
    *files = (lks_hub_files){0};
}

typedef bool visit_entry(const char *path, void *context, lks_error *err);

static int is_child(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static bool each_entry(const char *folder, visit_entry *visit, void *context, lks_error *err) {
    struct dirent **entries;
    int count = scandir(folder, &entries, is_child, alphasort);
    if (count < 0)
        return errno == ENOENT || lks_hub_fail_errno(err, "read", folder);
    bool ok = true;
    for (int i = 0; i < count; i++) {
        lks_hub_path path;
        ok = ok && lks_hub_path_set(&path, err, "%s/%s", folder, entries[i]->d_name) &&
             visit(path.text, context, err);
        free(entries[i]);
    }
    free(entries);
    return ok;
}

typedef struct {
    lks_hub_files *files;
    size_t root_length;
} scan;

static bool scan_entry(const char *path, void *context, lks_error *err) {
    scan *state = context;
    struct stat status;
    if (lstat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return each_entry(path, scan_entry, state, err);
    if (stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return true;
    lks_hub_path target = {0};
    bool is_link = readlink(path, target.text, sizeof target.text - 1) > 0;
    return lks_hub_files_add(state->files, path + state->root_length + 1, (uint64_t)status.st_size,
                             is_link ? lks_hub_base_name(target.text) : NULL, err);
}

bool lks_hub_files_scan(lks_hub_files *files, const char *folder, lks_error *err) {
    return each_entry(folder, scan_entry, &(scan){files, strlen(folder)}, err);
}

static bool add_subfolder(const char *path, void *names, lks_error *err) {
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return true;
    return lks_hub_files_add(names, lks_hub_base_name(path), 0, NULL, err);
}

bool lks_hub_subfolders(lks_hub_files *names, const char *folder, lks_error *err) {
    return each_entry(folder, add_subfolder, names, err);
}

bool lks_hub_path_set(lks_hub_path *path, lks_error *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t length = (size_t)vsnprintf(path->text, sizeof path->text, format, args);
    va_end(args);
    return length < sizeof path->text || lks_fail(err, LKS_EINVAL, "%.200s...: name too long", path->text);
}

bool lks_hub_path_absolute(lks_hub_path *path, const char *given, lks_error *err) {
    lks_hub_path here = {0};
    bool relative = given[0] != '/';
    if (relative && !getcwd(here.text, sizeof here.text))
        return lks_hub_fail_errno(err, "find the folder of", given);
    if (!lks_hub_path_set(path, err, "%s%s%s", here.text, strlen(here.text) > 1 ? "/" : "", given))
        return false;
    for (size_t end = strlen(path->text); end > 1 && path->text[end - 1] == '/'; end--)
        path->text[end - 1] = '\0';
    return true;
}

bool lks_hub_path_copy(char **copy, const lks_hub_path *path, lks_error *err) {
    *copy = strdup(path->text);
    return *copy || lks_fail(err, LKS_ENOMEM, "no memory for a path");
}

const char *lks_hub_base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool lks_hub_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(text + length - suffix_length, suffix) == 0;
}

bool lks_hub_is_hex(const char *text, size_t digits) {
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

void lks_hub_errno(lks_error *err, const char *action, const char *path) {
    bool full = errno == ENOSPC || errno == EDQUOT;
    lks_error_set(err, LKS_EIO, "cannot %s %s: %s%s", action, path, strerror(errno),
                  full ? "; free some space, or set HF_HUB_CACHE to a folder on another disk" : "");
}

bool lks_hub_make_parents(const char *path, lks_error *err) {
    lks_hub_path parent;
    if (!lks_hub_path_set(&parent, err, "%s", path))
        return false;
    for (char *slash = strchr(parent.text + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(parent.text, 0777) != 0 && errno != EEXIST)
            return lks_hub_fail_errno(err, "create", parent.text);
        *slash = '/';
    }
    return true;
}

static bool begin_replacement(lks_hub_path *temporary, const char *path, lks_error *err) {
    if (!lks_hub_make_parents(path, err) || !lks_hub_path_set(temporary, err, "%s.%d.tmp", path, getpid()))
        return false;
    unlink(temporary->text);
    return true;
}

static bool end_replacement(const lks_hub_path *temporary, bool written, const char *path, lks_error *err) {
    if (written && rename(temporary->text, path) == 0)
        return true;
    lks_hub_errno(err, "write", path);
    unlink(temporary->text);
    return false;
}

bool lks_hub_write_text(const char *path, const char *text, lks_error *err) {
    lks_hub_path temporary;
    if (!begin_replacement(&temporary, path, err))
        return false;
    FILE *file = fopen(temporary.text, "wxe");
    bool written = file && fputs(text, file) >= 0;
    if (file && fclose(file) != 0)
        written = false;
    return end_replacement(&temporary, written, path, err);
}

bool lks_hub_write_link(const char *path, const char *target, lks_error *err) {
    lks_hub_path temporary;
    return begin_replacement(&temporary, path, err) &&
           end_replacement(&temporary, symlink(target, temporary.text) == 0, path, err);
}

bool lks_hub_read_text(const char *path, char *text, size_t capacity) {
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    size_t end = fread(text, 1, capacity, file);
    int cause = ferror(file) ? EIO : end == capacity ? EFBIG : 0;
    fclose(file);
    if (cause != 0) {
        errno = cause;
        return false;
    }
    size_t start = end >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    while (start < end && isspace((unsigned char)text[start]))
        start++;
    while (end > start && isspace((unsigned char)text[end - 1]))
        end--;
    memmove(text, text + start, end - start);
    text[end - start] = '\0';
    return true;
}

static bool delete_entry(const char *path, void *bytes, lks_error *err) {
    struct stat status;
    if (lstat(path, &status) != 0)
        return errno == ENOENT || lks_hub_fail_errno(err, "delete", path);
    if (S_ISDIR(status.st_mode) && !each_entry(path, delete_entry, bytes, err))
        return false;
    if (remove(path) != 0)
        return lks_hub_fail_errno(err, "delete", path);
    if (S_ISREG(status.st_mode))
        *(uint64_t *)bytes += (uint64_t)status.st_size;
    return true;
}

bool lks_hub_delete(const char *path, uint64_t *bytes, lks_error *err) {
    return delete_entry(path, bytes, err);
}
