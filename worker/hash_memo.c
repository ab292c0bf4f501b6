#include "worker/hash_memo.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "proto/log.h"
#include "worker/format/identity.h"

#define PREFIX "weights-"
#define VERSION 1 /* of this layout, and of lks_hash_files */

typedef struct {
    char magic[8];
    uint64_t version;
    lks_digest stamp, hash;
    lks_digest checksum; /* of all above */
} memo;

static memo make_memo(lks_digest stamp, lks_digest hash) {
    memo made = {.magic = "LKSHASH", .version = VERSION, .stamp = stamp, .hash = hash};
    made.checksum = lks_hash_bytes(&made, offsetof(memo, checksum), 0);
    return made;
}

static char *memo_path(lks_file_path *path, const char *folder, lks_digest stamp, const char *suffix) {
    char name[64];
    snprintf(name, sizeof name, PREFIX "%016" PRIx64 "%016" PRIx64 "%s", stamp.high, stamp.low, suffix);
    lks_file_join(path, folder, name);
    return path->text;
}

bool lks_hash_memo_read(const char *folder, lks_digest stamp, lks_digest *hash) {
    lks_file_path path;
    int fd = open(memo_path(&path, folder, stamp, ""), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    memo found = {0};
    bool is_whole = read(fd, &found, sizeof found) == sizeof found;
    memo sound = make_memo(stamp, found.hash);
    bool ok = is_whole && memcmp(&found, &sound, sizeof found) == 0;
    if (ok) {
        *hash = found.hash;
        futimens(fd, NULL); /* marks it as used */
    }
    close(fd);
    return ok;
}

typedef struct {
    struct timespec used;
    char name[NAME_MAX + 1];
} listed_memo;

static int newest_first(const void *left, const void *right) {
    struct timespec a = ((const listed_memo *)left)->used, b = ((const listed_memo *)right)->used;
    return a.tv_sec != b.tv_sec ? (a.tv_sec < b.tv_sec) - (a.tv_sec > b.tv_sec)
                                : (a.tv_nsec < b.tv_nsec) - (a.tv_nsec > b.tv_nsec);
}

/* What a killed writer left counts as a memo, and so goes in its turn. */
static void keep_newest(const char *folder, size_t most) {
    DIR *listing = opendir(folder);
    if (!listing)
        return;
    lks_buffer list = {0};
    for (const struct dirent *entry; (entry = readdir(listing));) {
        struct stat status;
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) != 0 ||
            fstatat(dirfd(listing), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) != 0)
            continue;
        listed_memo item = {.used = status.st_mtim};
        snprintf(item.name, sizeof item.name, "%s", entry->d_name);
        lks_buffer_append(&list, &item, sizeof item);
    }
    listed_memo *items = (void *)list.data;
    size_t count = list.size / sizeof *items;
    if (count > most)
        qsort(items, count, sizeof *items, newest_first);
    for (size_t i = most; i < count; i++)
        unlinkat(dirfd(listing), items[i].name, 0);
    lks_buffer_free(&list);
    closedir(listing);
}

/* There is no fsync: the checksum exposes a memo that a power cut tore. */
void lks_hash_memo_write(const char *folder, lks_digest stamp, lks_digest hash) {
    lks_file_path path, draft;
    memo made = make_memo(stamp, hash);
    keep_newest(folder, LKS_MAX_HASH_MEMOS - 1);
    int fd = mkostemp(memo_path(&draft, folder, stamp, ".XXXXXX"), O_CLOEXEC);
    bool ok = fd >= 0 && write(fd, &made, sizeof made) == sizeof made &&
              rename(draft.text, memo_path(&path, folder, stamp, "")) == 0;
    if (!ok)
        lks_log(LKS_LOG_DEBUG, "cannot remember the hash of the weights in %s: %s", folder, strerror(errno));
    if (fd >= 0)
        close(fd);
    if (fd >= 0 && !ok)
        unlink(draft.text);
}
