#include "worker/format/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_TEXT_BYTES (256u << 20)

static bool check_contents(const lks_file *file, lks_error *err) {
    static const struct {
        const char *start, *problem;
    } impostors[] = {
        {"version https://git-lfs", "a Git LFS pointer, not the file itself: run `git lfs pull`"},
        {"<!doctype html", "an HTML page, not a model file: download it again from the file's own address"},
        {"<html", "an HTML page, not a model file: download it again from the file's own address"},
    };
    char head[128] = "";
    if (file->size == 0)
        return lks_fail(err, LKS_EFORMAT, "%s is empty (0 bytes)", file->path);
    if (!lks_file_read(file, 0, head, file->size < sizeof head ? file->size : sizeof head - 1, err))
        return false;
    const char *start = head + strspn(head, " \t\r\n\xEF\xBB\xBF");
    for (size_t i = 0; i < LKS_COUNT(impostors); i++)
        if (strncasecmp(start, impostors[i].start, strlen(impostors[i].start)) == 0)
            return lks_fail(err, LKS_EFORMAT, "%s (%" PRIu64 " bytes) is %s", file->path, file->size,
                            impostors[i].problem);
    return true;
}

static lks_file_stamp stamp_of(const struct stat *status) {
    return (lks_file_stamp){
        .device = status->st_dev,
        .inode = status->st_ino,
        .size = (uint64_t)status->st_size,
        .modified_seconds = status->st_mtim.tv_sec,
        .modified_nanoseconds = status->st_mtim.tv_nsec,
        .changed_seconds = status->st_ctim.tv_sec,
        .changed_nanoseconds = status->st_ctim.tv_nsec,
    };
}

static bool measure(lks_file *file, lks_error *err) {
    struct stat status;
    if (fstat(file->fd, &status) != 0)
        return lks_fail(err, LKS_EIO, "cannot read %s: %s", file->path, strerror(errno));
    if (!S_ISREG(status.st_mode))
        return lks_fail(err, LKS_EINVAL, "%s is not a regular file", file->path);
    file->stamp = stamp_of(&status);
    file->size = file->stamp.size;
    return true;
}

bool lks_file_open(lks_file *file, const char *path, lks_error *err) {
    *file = (lks_file){.fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), /* A FIFO must not block. */
                       .direct_fd = -1};
    if (file->fd < 0)
        return lks_fail(err, LKS_EIO, "cannot open %s: %s", path, strerror(errno));
    if (!(file->path = strdup(path))) {
        close(file->fd);
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", path);
    }
    if (measure(file, err) && check_contents(file, err))
        return true;
    lks_file_close(file);
    return false;
}

bool lks_file_duplicate(lks_file *copy, const lks_file *file, lks_error *err) {
    *copy = (lks_file){
        .fd = fcntl(file->fd, F_DUPFD_CLOEXEC, 0), .direct_fd = -1, .size = file->size, .stamp = file->stamp};
    if (copy->fd < 0)
        return lks_fail(err, LKS_EIO, "cannot keep %s open: %s", file->path, strerror(errno));
    if ((copy->path = strdup(file->path)))
        return true;
    close(copy->fd);
    return lks_fail(err, LKS_ENOMEM, "no memory to keep %s open", file->path);
}

bool lks_file_is_unchanged(const lks_file *file) {
    struct stat status;
    if (fstat(file->fd, &status) != 0)
        return false;
    lks_file_stamp now = stamp_of(&status);
    return memcmp(&now, &file->stamp, sizeof now) == 0;
}

bool lks_file_is_unwritten(const lks_file *file) {
    struct stat status;
    return fstat(file->fd, &status) == 0 && (uint64_t)status.st_size == file->stamp.size &&
           status.st_mtim.tv_sec == file->stamp.modified_seconds &&
           status.st_mtim.tv_nsec == file->stamp.modified_nanoseconds;
}

bool lks_file_read(const lks_file *file, uint64_t offset, void *out, size_t size, lks_error *err) {
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(file->fd, (char *)out + done, size - done, (off_t)(offset + done));
        if (got < 0 && errno == EINTR)
            continue;
        if (got <= 0)
            return lks_fail(err, LKS_EIO, "cannot read %s at byte %" PRIu64 " of %" PRIu64 ": %s", file->path,
                            offset + done, file->size,
                            got < 0 ? strerror(errno) : "the file was truncated after it was opened");
        done += (size_t)got;
    }
    return true;
}

void lks_file_prefetch(const lks_file *file, uint64_t offset, uint64_t size) {
    if (size > 0) /* 0 would mean the rest of the file. */
        (void)posix_fadvise(file->fd, (off_t)offset, (off_t)size, POSIX_FADV_WILLNEED);
}

bool lks_file_truncated(const lks_file *file, const char *what, uint64_t needed, lks_error *err) {
    return lks_fail(err, LKS_EFORMAT,
                    "%s is truncated or damaged: it has %" PRIu64 " bytes, but %s needs at least %" PRIu64,
                    file->path, file->size, what, needed);
}

void lks_file_close(lks_file *file) {
    if (file->path)
        close(file->fd);
    if (file->path && file->direct_fd >= 0)
        close(file->direct_fd);
    free(file->path);
    *file = (lks_file){0};
}

bool lks_file_text(const lks_file *file, lks_buffer *out, lks_error *err) {
    if (file->size > MAX_TEXT_BYTES)
        return lks_fail(err, LKS_EFORMAT, "%s has %" PRIu64 " bytes, and the limit for a text file is %u",
                        file->path, file->size, MAX_TEXT_BYTES);
    char *text = lks_buffer_extend(out, file->size);
    if (!text)
        return lks_fail(err, LKS_ENOMEM, "no memory for the %" PRIu64 " bytes of %s", file->size, file->path);
    if (!lks_file_read(file, 0, text, file->size, err))
        return false;
    if (strncmp(text, "\xFF\xFE", 2) == 0 || strncmp(text, "\xFE\xFF", 2) == 0)
        return lks_fail(err, LKS_EFORMAT, "%s is UTF-16 text: save it as UTF-8", file->path);
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        lks_buffer_consume(out, 3);
    return true;
}

bool lks_file_read_text(const char *path, lks_buffer *out, lks_error *err) {
    lks_file file;
    bool ok = lks_file_open(&file, path, err) && lks_file_text(&file, out, err);
    lks_file_close(&file);
    return ok;
}

const char *lks_file_join(lks_file_path *path, const char *folder, const char *name) {
    snprintf(path->text, sizeof path->text, "%s%s%s", folder, lks_ends_with(folder, "/") ? "" : "/", name);
    return path->text;
}

bool lks_folder_has(const char *folder, const char *name) {
    lks_file_path path;
    struct stat status;
    return lstat(lks_file_join(&path, folder, name), &status) == 0;
}

const char *lks_file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool lks_ends_with(const char *text, const char *suffix) {
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}
