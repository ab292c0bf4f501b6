#include "daemon/disk/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* A file of at least this size goes to the device piece by piece, and then leaves the page cache. For a
 * smaller one, the wait would cost more than the memory is worth. */
#define PIECE_BYTES ((size_t)512 << 10)
#define WRITE_ATTEMPTS 3

/* ---- Reading ---- */

static bool read_at(int fd, void *bytes, size_t size, off_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t n = pread(fd, (char *)bytes + done, size - done, offset + (off_t)done);
        if (n == 0 || (n < 0 && errno != EINTR))
            return false;
        done += n > 0 ? (size_t)n : 0;
    }
    return true;
}

/* Without O_NONBLOCK, a FIFO under the name would hold the thread for ever. */
static int open_entry(const char *path) {
    return open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
}

static bool holds_newer(int fd) {
    uint8_t prelude[LKS_DISK_PRELUDE_BYTES];
    return read_at(fd, prelude, sizeof prelude, 0) && lks_disk_is_newer(prelude);
}

static bool names_newer(const char *path) {
    int fd = open_entry(path);
    if (fd < 0)
        return false;
    bool is_newer = holds_newer(fd);
    close(fd);
    return is_newer;
}

static lks_disk_verdict read_opened(int fd, const lks_disk_entry *entry, void *payload, size_t size) {
    struct stat info;
    uint8_t header[LKS_DISK_HEADER_BYTES];
    if (fstat(fd, &info) != 0)
        return LKS_DISK_FAILED;
    if (!S_ISREG(info.st_mode))
        return LKS_DISK_DAMAGED;
    if ((uint64_t)info.st_size == sizeof header + size && read_at(fd, header, sizeof header, 0) &&
        read_at(fd, payload, size, sizeof header) && lks_disk_is_sound(header, entry, payload, size))
        return LKS_DISK_SOUND;
    return holds_newer(fd) ? LKS_DISK_NEWER : LKS_DISK_DAMAGED;
}

static lks_disk_verdict judge_open_error(int error) {
    if (error == ENOENT || error == ENOTDIR)
        return LKS_DISK_MISSING;
    bool is_about_file = error == ELOOP || error == ENXIO || error == EACCES || error == EIO;
    return is_about_file ? LKS_DISK_DAMAGED : LKS_DISK_FAILED;
}

lks_disk_verdict lks_disk_file_read(const lks_disk_folder *folder, const lks_disk_entry *entry, void *payload,
                                    size_t size) {
    char path[LKS_PATH_BYTES];
    lks_disk_folder_entry_path(folder, entry, path);
    int fd = open_entry(path);
    lks_disk_verdict verdict = fd < 0 ? judge_open_error(errno) : read_opened(fd, entry, payload, size);
    if (fd >= 0) {
        posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED); /* The arena holds it now. */
        close(fd);
    }
    if (verdict == LKS_DISK_DAMAGED)
        lks_disk_folder_drop(path);
    return verdict;
}

/* ---- Writing ---- */

static int write_at(int fd, const void *bytes, size_t size, off_t offset) {
    for (size_t done = 0; done < size;) {
        size_t piece = size - done < PIECE_BYTES ? size - done : PIECE_BYTES;
        ssize_t n = pwrite(fd, (const char *)bytes + done, piece, offset + (off_t)done);
        if (n == 0 || (n < 0 && errno != EINTR))
            return n == 0 ? ENOSPC : errno;
        done += n > 0 ? (size_t)n : 0;
        if (size >= PIECE_BYTES)
            sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    return 0;
}

/* Only clean pages can be dropped. This is no fsync: after a power cut, the checksum finds what was lost. */
static int leave_page_cache(int fd) {
    unsigned flags = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (sync_file_range(fd, 0, 0, flags) != 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT))
        return errno;
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    return 0;
}

static int write_and_rename(const lks_disk_folder *folder, const lks_disk_entry *entry, const char *path,
                            const void *payload, size_t size) {
    char temporary[LKS_PATH_BYTES];
    int fd = lks_disk_folder_open_temporary(folder, temporary);
    if (fd < 0)
        return errno;
    uint8_t header[LKS_DISK_HEADER_BYTES];
    lks_disk_make_header(header, entry, payload, size);
    int error = write_at(fd, header, sizeof header, 0);
    if (!error)
        error = write_at(fd, payload, size, sizeof header);
    if (!error && size >= PIECE_BYTES)
        error = leave_page_cache(fd);
    if (!error) {
        futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, lks_disk_use_to_time(entry->use)});
        error = rename(temporary, path) == 0 ? 0 : errno;
    }
    if (error == ENOENT && lks_disk_folder_make_shard(folder, lks_disk_shard(entry->key)) == 0)
        error = rename(temporary, path) == 0 ? 0 : errno;
    if (error)
        unlink(temporary);
    close(fd);
    return error;
}

lks_disk_verdict lks_disk_file_write(const lks_disk_folder *folder, const lks_disk_entry *entry,
                                     const void *payload, size_t size, int *error) {
    char path[LKS_PATH_BYTES];
    lks_disk_folder_entry_path(folder, entry, path);
    if (names_newer(path))
        return LKS_DISK_NEWER;
    for (int attempt = 0; attempt < WRITE_ATTEMPTS; attempt++) {
        *error = write_and_rename(folder, entry, path, payload, size);
        if (*error == EISDIR)
            lks_disk_folder_drop(path);
        else if (*error != ENOENT ||
                 (*error = lks_disk_folder_make_shard(folder, lks_disk_shard(entry->key))))
            return *error ? LKS_DISK_FAILED : LKS_DISK_SOUND;
    }
    *error = *error ? *error : ENOENT;
    return LKS_DISK_FAILED;
}

bool lks_disk_file_touch(const lks_disk_folder *folder, const lks_disk_entry *entry) {
    char path[LKS_PATH_BYTES];
    lks_disk_folder_entry_path(folder, entry, path);
    struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, lks_disk_use_to_time(entry->use)};
    return utimensat(AT_FDCWD, path, times, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT;
}

void lks_disk_file_delete(const lks_disk_folder *folder, const lks_disk_entry *entry) {
    char path[LKS_PATH_BYTES];
    lks_disk_folder_entry_path(folder, entry, path);
    if (!names_newer(path))
        unlink(path);
}
