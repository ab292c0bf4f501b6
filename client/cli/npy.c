#include "client/cli/npy.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HEADER_BYTES 128
#define PREAMBLE_BYTES 10

static bool cannot_write(const lks_npy *npy, int cause, lks_error *err) {
    return lks_fail(err, LKS_EIO, "cannot write %s: %s", npy->name, strerror(cause));
}

bool lks_npy_prepare(lks_npy *npy, const char *path, lks_error *err) {
    *npy = (lks_npy){.name = path};
    struct stat info;
    bool exists = stat(path, &info) == 0;
    if (exists ? S_ISDIR(info.st_mode) : path[strlen(path) - 1] == '/')
        return cannot_write(npy, EISDIR, err);
    if (exists && access(path, W_OK) != 0)
        return cannot_write(npy, errno, err);
    npy->in_place = exists && !S_ISREG(info.st_mode);
    if (npy->in_place)
        return true;
    /* Through a symbolic link, it is the file that is replaced and not the link. */
    if (!realpath(path, npy->target) &&
        (size_t)snprintf(npy->target, sizeof npy->target, "%s", path) >= sizeof npy->target)
        return cannot_write(npy, ENAMETOOLONG, err);
    char copy[sizeof npy->target];
    memcpy(copy, npy->target, sizeof copy);
    snprintf(npy->folder, sizeof npy->folder, "%s", dirname(copy));
    return access(npy->folder, W_OK | X_OK) == 0 || cannot_write(npy, errno, err);
}

/* A file without a name vanishes even if the process is killed. Not every file system has them. */
static FILE *create_unnamed(const lks_npy *npy) {
    int fd = open(npy->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    FILE *file = fd >= 0 ? fdopen(fd, "wb") : NULL;
    if (fd >= 0 && !file)
        close(fd);
    return file;
}

static bool give_name(lks_npy *npy) {
    char source[32];
    snprintf(source, sizeof source, "/proc/self/fd/%d", fileno(npy->file));
    npy->has_name = linkat(AT_FDCWD, source, AT_FDCWD, npy->temporary, AT_SYMLINK_FOLLOW) == 0;
    return npy->has_name;
}

static FILE *create(lks_npy *npy) {
    if (npy->in_place)
        return fopen(npy->name, "wbe");
    snprintf(npy->temporary, sizeof npy->temporary, "%s.%d.part", npy->target, (int)getpid());
    FILE *file = access("/proc/self/fd", X_OK) == 0 ? create_unnamed(npy) : NULL;
    if (!file) {
        file = fopen(npy->temporary, "wbxe");
        npy->has_name = file != NULL;
    }
    return file;
}

static bool write_header(FILE *file, size_t rows, size_t columns) {
    char shape[HEADER_BYTES];
    snprintf(shape, sizeof shape, "{'descr': '<f4', 'fortran_order': False, 'shape': (%zu, %zu), }", rows,
             columns);
    int length = HEADER_BYTES - PREAMBLE_BYTES;
    return fprintf(file, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, length, 0, length - 1, shape) == HEADER_BYTES;
}

bool lks_npy_write_row(void *context, const lks_logits_row *row, lks_error *err) {
    lks_npy *npy = context;
    if (!npy->file && !((npy->file = create(npy)) && write_header(npy->file, row->n_rows, row->vocabulary)))
        return cannot_write(npy, errno, err);
    return fwrite(row->logits, sizeof(float), row->vocabulary, npy->file) == row->vocabulary ||
           cannot_write(npy, errno, err);
}

bool lks_npy_commit(lks_npy *npy, lks_error *err) {
    if (!npy->in_place && !npy->has_name && !give_name(npy))
        return cannot_write(npy, errno, err);
    FILE *file = npy->file;
    npy->file = NULL;
    if (fclose(file) != 0 || (!npy->in_place && rename(npy->temporary, npy->target) != 0))
        return cannot_write(npy, errno, err);
    npy->has_name = false;
    return true;
}

void lks_npy_close(lks_npy *npy) {
    if (npy->file)
        fclose(npy->file);
    if (npy->has_name)
        unlink(npy->temporary);
}
