/* A range that a direct read does not deliver in full is asked for again in the ordinary way. That either
 * works, as on a disk with larger blocks, or names the byte and the cause. */
#include "worker/format/direct.h"

#include <errno.h>
#include <fcntl.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#define BLOCK_BYTES 4096u
#define PIECE_BYTES (256u << 10)
#define BUFFER_BYTES (LKS_DIRECT_BYTES + BLOCK_BYTES)
#define MOST_PIECES howmany(BUFFER_BYTES, PIECE_BYTES)

struct lks_direct {
    struct io_uring ring;
    bool has_ring;
    char *buffer; /* NULL once a ring has failed */
};

/* The whole blocks around a range, which go to the buffer. */
typedef struct {
    const lks_file *file;
    uint64_t start;
    size_t skew, end; /* of the range in the buffer */
    char *out;
} window;

bool lks_direct_allow(lks_file *file) {
    char path[32]; /* its own path may name another file by now */
    snprintf(path, sizeof path, "/proc/self/fd/%d", file->fd);
    if (file->direct_fd < 0)
        file->direct_fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT);
    return file->direct_fd >= 0;
}

lks_direct *lks_direct_open(void) {
    lks_direct *direct = calloc(1, sizeof *direct);
    void *buffer = direct
                       ? mmap(NULL, BUFFER_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                       : MAP_FAILED;
    if (buffer == MAP_FAILED) {
        free(direct);
        return NULL;
    }
    direct->buffer = buffer;
    direct->has_ring = io_uring_queue_init(MOST_PIECES, &direct->ring, 0) == 0;
    return direct;
}

bool lks_direct_has_ring(const lks_direct *direct) {
    return direct->has_ring;
}

/* `length` bytes were asked for at `at` in the buffer, and `got` came. False if that is too few. */
static bool deliver(const lks_direct *direct, const window *range, size_t at, size_t length, ssize_t got) {
    size_t from = MAX(at, range->skew), to = MIN(at + length, range->end);
    if (got < 0 || at + (size_t)got < to)
        return false;
    memcpy(range->out + (from - range->skew), direct->buffer + from, to - from);
    return true;
}

static bool read_with_pread(const lks_direct *direct, const window *range) {
    size_t length = roundup(range->end, BLOCK_BYTES);
    return deliver(direct, range, 0, length,
                   pread(range->file->direct_fd, direct->buffer, length, (off_t)range->start));
}

/* The buffer stays mapped, as the kernel may still write to its addresses. */
static bool give_up_ring(lks_direct *direct) {
    io_uring_queue_exit(&direct->ring);
    *direct = (lks_direct){0};
    return false;
}

/* A piece is copied out while the disk works on the others. */
static bool read_with_ring(lks_direct *direct, const window *range) {
    size_t length = roundup(range->end, BLOCK_BYTES);
    int n_pieces = 0;
    for (size_t at = 0; at < length; at += PIECE_BYTES, n_pieces++) {
        struct io_uring_sqe *request = io_uring_get_sqe(&direct->ring);
        io_uring_prep_read(request, range->file->direct_fd, direct->buffer + at,
                           (unsigned)MIN(PIECE_BYTES, length - at), range->start + at);
        request->user_data = at;
    }
    if (io_uring_submit(&direct->ring) != n_pieces)
        return give_up_ring(direct);
    bool ok = true;
    while (n_pieces > 0) {
        struct io_uring_cqe *done;
        int status = io_uring_wait_cqe(&direct->ring, &done);
        if (status == -EINTR)
            continue;
        if (status < 0)
            return give_up_ring(direct);
        ok = ok && deliver(direct, range, done->user_data, PIECE_BYTES, done->res);
        io_uring_cqe_seen(&direct->ring, done);
        n_pieces--;
    }
    return ok;
}

bool lks_direct_read(lks_direct *direct, const lks_file *file, uint64_t offset, void *out, size_t size,
                     lks_error *err) {
    for (size_t done = 0; done < size; done += LKS_DIRECT_BYTES) {
        if (!direct || !direct->buffer || file->direct_fd < 0)
            return lks_file_read(file, offset + done, (char *)out + done, size - done, err);
        size_t skew = (offset + done) % BLOCK_BYTES;
        window range = {file, offset + done - skew, skew, skew + MIN(size - done, LKS_DIRECT_BYTES),
                        (char *)out + done};
        if (!(direct->has_ring ? read_with_ring(direct, &range) : read_with_pread(direct, &range)) &&
            !lks_file_read(file, offset + done, range.out, range.end - skew, err))
            return false;
    }
    return true;
}

void lks_direct_close(lks_direct *direct) {
    if (direct && direct->has_ring)
        io_uring_queue_exit(&direct->ring);
    if (direct && direct->buffer)
        munmap(direct->buffer, BUFFER_BYTES);
    free(direct);
}
