#include "proto/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

bool lks_arena_create(int *fd, lks_error *err) {
    *fd = memfd_create("lockstep-kv", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) == 0)
        return true;
    lks_error_set(err, LKS_EIO, "cannot create the KV arena: %s", strerror(errno));
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    return false;
}

bool lks_arena_grow(int fd, size_t bytes, lks_error *err) {
    /* A memfd counts as a file, and passing the limit would raise SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur)
        return lks_fail(err, LKS_ENOMEM,
                        "the KV arena needs %zu bytes and `ulimit -f` allows %llu; lower --kv-size", bytes,
                        (unsigned long long)limit.rlim_cur);
    if (ftruncate(fd, (off_t)bytes) != 0)
        return lks_fail(err, LKS_ENOMEM, "cannot size the KV arena to %zu bytes: %s", bytes, strerror(errno));
    return true;
}

static size_t past_system_page(size_t place) {
    return place % (size_t)sysconf(_SC_PAGESIZE);
}

bool lks_arena_map_part(lks_arena_view *view, int fd, size_t offset, size_t bytes, lks_error *err) {
    *view = (lks_arena_view){0};
    struct stat status;
    int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) != 0 || (size_t)status.st_size < offset ||
        (size_t)status.st_size - offset < bytes)
        return lks_fail(err, LKS_EINVAL, "descriptor %d is not a sealed KV arena of %zu bytes", fd,
                        offset + bytes);
    if (bytes == 0)
        return true;
    size_t lead = past_system_page(offset);
    char *start = mmap(NULL, lead + bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd,
                       (off_t)(offset - lead));
    if (start == MAP_FAILED)
        return lks_fail(err, LKS_ENOMEM, "cannot map the KV arena of %zu bytes (%s); lower --kv-size", bytes,
                        strerror(errno));
    /* A core dump would read, and so allocate, every slot. */
    madvise(start, lead + bytes, MADV_DONTDUMP);
    *view = (lks_arena_view){start + lead, bytes};
    return true;
}

bool lks_arena_map(lks_arena_view *view, int fd, size_t bytes, lks_error *err) {
    return lks_arena_map_part(view, fd, 0, bytes, err);
}

void lks_arena_unmap(lks_arena_view *view) {
    size_t lead = past_system_page((uintptr_t)view->base);
    if (view->base)
        munmap(view->base - lead, lead + view->bytes);
    *view = (lks_arena_view){0};
}
