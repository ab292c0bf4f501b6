#include "daemon/disk/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define TEMPORARY_FOLDER "tmp"
#define TEMPORARY_PREFIX "lockstep-"
#define TEMPORARY_SUFFIX ".part"

bool lks_disk_entries_add(lks_disk_entries *entries, const lks_disk_entry *entry) {
    if (entries->count == entries->capacity) {
        size_t capacity = entries->capacity ? 2 * entries->capacity : 4;
        lks_disk_entry *items = realloc(entries->items, capacity * sizeof *items);
        if (!items)
            return false;
        entries->items = items;
        entries->capacity = capacity;
    }
    entries->items[entries->count++] = *entry;
    return true;
}

/* ---- Creating ---- */

static int make_folder(const char *path) {
    return mkdir(path, 0700) == 0 || errno == EEXIST ? 0 : errno;
}

static int make_parents(const char *root) {
    char path[LKS_PATH_BYTES];
    snprintf(path, sizeof path, "%s", root);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        int error = access(path, F_OK) == 0 ? 0 : make_folder(path);
        if (error)
            return error;
        *slash = '/';
    }
    return 0;
}

/* Some file systems show one owner for all files, so ours is whoever owns a file that we create. */
static int check_owner(const lks_disk_folder *folder, uid_t owner) {
    char path[LKS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/" TEMPORARY_PREFIX "XXXXXX", folder->root);
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd < 0)
        return errno;
    struct stat info;
    bool is_ours = fstat(fd, &info) == 0 && info.st_uid == owner;
    close(fd);
    unlink(path);
    return is_ours ? 0 : EPERM;
}

static int make_root(const lks_disk_folder *folder) {
    int error = make_parents(folder->root);
    if (error || (error = make_folder(folder->root)))
        return error;
    struct stat info;
    if (lstat(folder->root, &info) != 0)
        return errno;
    if (!S_ISDIR(info.st_mode))
        return ENOTDIR;
    if (info.st_uid != geteuid() && (error = check_owner(folder, info.st_uid)))
        return error;
    if (info.st_mode & 077)
        chmod(folder->root, info.st_mode & 0700); /* fails only where there are no modes */
    char path[LKS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/" TEMPORARY_FOLDER, folder->root);
    if ((error = make_folder(path)) || (error = make_folder(folder->hashes)))
        return error;
    return access(folder->root, R_OK | W_OK | X_OK) == 0 ? 0 : errno;
}

int lks_disk_folder_make_shard(const lks_disk_folder *folder, unsigned shard) {
    char path[LKS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/%02x", folder->root, shard);
    int error = make_root(folder);
    return error ? error : make_folder(path);
}

static const char *find_home(void) {
    const char *home = getenv("HOME");
    if (home && *home)
        return home;
    const struct passwd *user = getpwuid(getuid());
    return user ? user->pw_dir : NULL;
}

/* A shell does not expand the tilde of --kv-dir=~/kv, and nor does a service file. */
static bool set_paths(lks_disk_folder *folder, const char *given, lks_error *err) {
    char current[LKS_PATH_BYTES] = "";
    if (!*given)
        return lks_fail(err, LKS_EINVAL, "--kv-dir needs the path of a folder");
    bool is_in_home = given[0] == '~' && (given[1] == '/' || given[1] == '\0');
    const char *home = is_in_home ? find_home() : "", *rest = given + is_in_home;
    if (!home)
        return lks_fail(err, LKS_EINVAL, "--kv-dir %s: there is no home folder; set HOME", given);
    if (*(*home ? home : rest) != '/' && !getcwd(current, sizeof current))
        return lks_fail(err, LKS_EIO, "--kv-dir %s: cannot find the working folder: %s", given,
                        strerror(errno));
    int n_kept = (int)strnlen(rest, LKS_PATH_BYTES);
    while (n_kept > 0 && rest[n_kept - 1] == '/')
        n_kept--;
    int length = snprintf(folder->root, sizeof folder->root, "%s%s%s%.*s/" LKS_DISK_ROOT, current,
                          *current ? "/" : "", home, n_kept, rest);
    if (length < 0 || (size_t)length >= sizeof folder->root)
        return lks_fail(err, LKS_EINVAL, "--kv-dir %s: the path is too long", given);
    snprintf(folder->hashes, sizeof folder->hashes, "%s/hashes", folder->root);
    return true;
}

bool lks_disk_folder_open(lks_disk_folder *folder, const char *given, lks_error *err) {
    if (!set_paths(folder, given, err))
        return false;
    int error = make_root(folder);
    struct stat info;
    bool exists = lstat(folder->root, &info) == 0;
    if (exists && S_ISLNK(info.st_mode))
        return lks_fail(err, LKS_EIO, "--kv-dir: %s is a link; name the folder that holds its target",
                        folder->root);
    if (exists && (error == EPERM || error == EACCES) && info.st_uid != geteuid())
        return lks_fail(err, LKS_EIO, "--kv-dir: %s belongs to user %u; name a folder of your own",
                        folder->root, (unsigned)info.st_uid);
    if (error && error != ENOSPC && error != EDQUOT && !(error == EROFS && exists))
        return lks_fail(err, LKS_EIO, "--kv-dir: cannot use %s: %s", folder->root, strerror(error));
    return true;
}

uint64_t lks_disk_folder_free_bytes(const lks_disk_folder *folder) {
    struct statvfs info;
    if (statvfs(folder->root, &info) != 0 || info.f_blocks == 0)
        return UINT64_MAX;
    return (uint64_t)info.f_bavail * info.f_frsize;
}

/* ---- Files ---- */

void lks_disk_folder_entry_path(const lks_disk_folder *folder, const lks_disk_entry *entry,
                                char path[LKS_PATH_BYTES]) {
    char name[LKS_DISK_NAME_BYTES];
    lks_disk_make_name(name, entry);
    snprintf(path, LKS_PATH_BYTES, "%s/%02x/%s", folder->root, lks_disk_shard(entry->key), name);
}

int lks_disk_folder_open_temporary(const lks_disk_folder *folder, char path[LKS_PATH_BYTES]) {
    snprintf(path, LKS_PATH_BYTES, "%s/" TEMPORARY_FOLDER "/" TEMPORARY_PREFIX "XXXXXX" TEMPORARY_SUFFIX,
             folder->root);
    int fd = mkostemps(path, sizeof TEMPORARY_SUFFIX - 1, O_CLOEXEC);
    /* If a sweep comes first, the rename fails and the write is repeated. */
    if (fd >= 0)
        flock(fd, LOCK_EX | LOCK_NB);
    return fd;
}

static DIR *open_below(const lks_disk_folder *folder, const char *name) {
    char path[LKS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder->root, name);
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (fd >= 0 && !listing)
        close(fd);
    return listing;
}

void lks_disk_folder_sweep(const lks_disk_folder *folder) {
    DIR *listing = open_below(folder, TEMPORARY_FOLDER);
    if (!listing)
        return;
    int at = dirfd(listing);
    for (const struct dirent *item; at >= 0 && (item = readdir(listing));) {
        if (fnmatch(TEMPORARY_PREFIX "??????" TEMPORARY_SUFFIX, item->d_name, 0) != 0)
            continue;
        int fd = openat(at, item->d_name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (fd < 0)
            continue;
        if (flock(fd, LOCK_SH | LOCK_NB) == 0 || errno != EWOULDBLOCK)
            unlinkat(at, item->d_name, 0);
        close(fd);
    }
    closedir(listing);
}

void lks_disk_folder_drop(const char *path) {
    if (unlink(path) == 0 || errno == ENOENT || rmdir(path) == 0 || (errno != ENOTEMPTY && errno != EEXIST))
        return;
    char aside[LKS_PATH_BYTES + 16];
    snprintf(aside, sizeof aside, "%s.moved-XXXXXX", path);
    if (mkdtemp(aside) && rename(path, aside) != 0)
        rmdir(aside);
}

bool lks_disk_folder_list(const lks_disk_folder *folder, unsigned shard, lks_disk_entries *entries,
                          uint64_t *damaged) {
    char name[16];
    snprintf(name, sizeof name, "%02x", shard);
    DIR *listing = open_below(folder, name);
    if (!listing)
        return errno == ENOENT || errno == ENOTDIR;
    int at = dirfd(listing);
    bool is_whole = at >= 0;
    for (const struct dirent *item; is_whole && (item = readdir(listing));) {
        lks_disk_entry entry = {0};
        struct stat info;
        if (!lks_disk_parse_name(item->d_name, &entry) || lks_disk_shard(entry.key) != shard ||
            fstatat(at, item->d_name, &info, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        if (S_ISREG(info.st_mode) && info.st_size >= LKS_DISK_PRELUDE_BYTES) {
            entry.file_bytes = (uint64_t)info.st_size;
            entry.use = lks_disk_use_from_time(info.st_mtim);
            is_whole = lks_disk_entries_add(entries, &entry);
        } else {
            char path[LKS_PATH_BYTES];
            lks_disk_folder_entry_path(folder, &entry, path);
            lks_disk_folder_drop(path);
            ++*damaged;
        }
    }
    closedir(listing);
    return is_whole;
}
