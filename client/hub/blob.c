#include "client/hub/blob.h"

#include "client/hub/progress.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define PARTIAL_SUFFIX ".incomplete"

/* An open file, with the hash of its first sink.received bytes. */
typedef struct {
    lks_hub_sink sink;
    const lks_hub_file *file;
    lks_hub_path whole, partial;
    int fd;
    EVP_MD_CTX *hash;
    FILE *out;
    lks_hub_progress progress;
} blob;

static bool blob_path(lks_hub_path *path, const lks_hub_repository *repository, const lks_hub_file *file,
                      const char *suffix, lks_error *err) {
    return lks_hub_path_set(path, err, "%s/blobs/%s%s", repository->folder.text, file->hash, suffix);
}

uint64_t lks_hub_blob_missing_bytes(const lks_hub_repository *repository, const lks_hub_file *file) {
    static const char *const suffixes[] = {"", PARTIAL_SUFFIX};
    for (size_t i = 0; i < LKS_COUNT(suffixes); i++) {
        lks_hub_path path;
        struct stat status;
        if (blob_path(&path, repository, file, suffixes[i], NULL) && stat(path.text, &status) == 0 &&
            (uint64_t)status.st_size <= file->size)
            return file->size - (uint64_t)status.st_size;
    }
    return file->size;
}

static bool uses_sha256(const blob *b) {
    return strlen(b->file->hash) == LKS_HUB_SHA256_DIGITS;
}

static bool start_hash(blob *b, lks_error *err) {
    b->sink.received = 0;
    if (!b->hash || !EVP_DigestInit_ex(b->hash, uses_sha256(b) ? EVP_sha256() : EVP_sha1(), NULL))
        return lks_fail(err, LKS_EINTERNAL, "OpenSSL cannot compute the checksum");
    if (!uses_sha256(b)) {
        /* Git hashes a header, with its NUL, before the contents. */
        char header[32];
        int length = snprintf(header, sizeof header, "blob %llu", (unsigned long long)b->file->size);
        EVP_DigestUpdate(b->hash, header, (size_t)length + 1);
    }
    return true;
}

static void add_to_hash(blob *b, const char *bytes, size_t size) {
    EVP_DigestUpdate(b->hash, bytes, size);
    b->sink.received += size;
    lks_hub_progress_update(&b->progress, b->sink.received);
}

/* Ends the hash. */
static bool is_intact(blob *b) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    char hex[2 * EVP_MAX_MD_SIZE + 1] = "";
    unsigned length = 0;
    EVP_DigestFinal_ex(b->hash, digest, &length);
    for (size_t i = 0; i < length; i++)
        snprintf(hex + 2 * i, 3, "%02x", digest[i]);
    return b->sink.received == b->file->size && strcmp(hex, b->file->hash) == 0;
}

static bool hash_contents(blob *b, const char *path, lks_error *err) {
    if (!start_hash(b, err))
        return false;
    char chunk[1 << 16];
    ssize_t got;
    lks_hub_progress_begin(&b->progress, b->out, "checking", b->file->name, 0, b->file->size);
    while ((got = pread(b->fd, chunk, sizeof chunk, (off_t)b->sink.received)) > 0)
        add_to_hash(b, chunk, (size_t)got);
    bool ok = got == 0 || lks_hub_fail_errno(err, "read", path);
    lks_hub_progress_end(&b->progress);
    return ok;
}

static bool restart_blob(lks_hub_sink *sink, lks_error *err) {
    blob *b = (blob *)sink;
    return (ftruncate(b->fd, 0) == 0 || lks_hub_fail_errno(err, "write", b->partial.text)) &&
           start_hash(b, err);
}

static bool write_blob(lks_hub_sink *sink, const char *bytes, size_t size, lks_error *err) {
    blob *b = (blob *)sink;
    if (size > b->file->size - sink->received)
        return restart_blob(sink, err) &&
               lks_fail(err, LKS_EFORMAT, "the server sent more than its %llu bytes",
                        (unsigned long long)b->file->size);
    for (size_t done = 0; done < size;) {
        ssize_t wrote = pwrite(b->fd, bytes + done, size - done, (off_t)sink->received);
        if (wrote < 0)
            return lks_hub_fail_errno(err, "write", b->partial.text);
        add_to_hash(b, bytes + done, (size_t)wrote);
        done += (size_t)wrote;
    }
    return true;
}

static void interrupt_blob(lks_hub_sink *sink) {
    lks_hub_progress_end(&((blob *)sink)->progress);
}

static bool download_rest(blob *b, lks_hub_http *http, const char *url, lks_error *err) {
    if (b->sink.received >= b->file->size)
        return true;
    if (b->sink.received > 0)
        lks_hub_note(b->out, "resuming %s after %s", b->file->name,
                     lks_hub_format_size(b->sink.received).text);
    lks_hub_progress_begin(&b->progress, b->out, "downloading", b->file->name, b->sink.received,
                           b->file->size);
    bool ok = lks_hub_http_get(http, url, &b->sink, err);
    lks_hub_progress_end(&b->progress);
    if (ok && b->sink.received != b->file->size)
        return lks_fail(err, LKS_EFORMAT, "the server sent %llu of its %llu bytes",
                        (unsigned long long)b->sink.received, (unsigned long long)b->file->size);
    return ok;
}

static bool download(blob *b, lks_hub_http *http, const char *url, lks_error *err) {
    b->fd = open(b->partial.text, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (b->fd < 0)
        return lks_hub_fail_errno(err, "create", b->partial.text);
    if (!hash_contents(b, b->partial.text, err))
        return false;
    for (bool resumed = b->sink.received > 0;; resumed = false) {
        if (!download_rest(b, http, url, err))
            return false;
        if (is_intact(b))
            break;
        if (!restart_blob(&b->sink, err))
            return false;
        if (!resumed)
            return lks_fail(err, LKS_EFORMAT, "the download's %s is not the hub's %s; it was discarded",
                            uses_sha256(b) ? "SHA-256" : "SHA-1", b->file->hash);
        lks_hub_note(b->out, "the earlier part of %s was damaged; starting again", b->file->name);
    }
    /* After a power cut, a blob that has its name must have its contents. */
    return (fdatasync(b->fd) == 0 && rename(b->partial.text, b->whole.text) == 0) ||
           lks_hub_fail_errno(err, "write", b->whole.text);
}

static bool is_cached(blob *b) {
    b->fd = open(b->whole.text, O_RDONLY | O_CLOEXEC);
    if (b->fd < 0)
        return false;
    bool intact = hash_contents(b, b->whole.text, NULL) && is_intact(b);
    close(b->fd);
    b->fd = -1;
    if (!intact)
        lks_hub_note(b->out, "the cached %s is damaged; fetching it again", b->file->name);
    return intact;
}

/* Closing *fd unlocks. Where flock is unsupported, two writers only put the same bytes at the same offsets.
 */
static bool lock_blob(int *fd, const lks_hub_repository *repository, const blob *b, lks_error *err) {
    lks_hub_path path;
    if (!lks_hub_path_set(&path, err, "%s/%s.lock", repository->locks.text, b->file->hash) ||
        !lks_hub_make_parents(path.text, err))
        return false;
    *fd = open(path.text, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (*fd < 0)
        return lks_hub_fail_errno(err, "create", path.text);
    if (flock(*fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return true;
    lks_hub_note(b->out, "waiting for another download of %s", b->file->name);
    return flock(*fd, LOCK_EX) == 0 || lks_hub_fail_errno(err, "lock", path.text);
}

bool lks_hub_blob_fetch(const lks_hub_repository *repository, const lks_hub_file *file, lks_hub_http *http,
                        const char *url, FILE *progress, lks_error *err) {
    blob b = {
        .sink = {.resumable = true,
                 .restart = restart_blob,
                 .write = write_blob,
                 .interrupted = interrupt_blob},
        .file = file,
        .fd = -1,
        .hash = EVP_MD_CTX_new(),
        .out = progress,
    };
    int lock = -1;
    bool ok = blob_path(&b.whole, repository, file, "", err) &&
              blob_path(&b.partial, repository, file, PARTIAL_SUFFIX, err) &&
              lks_hub_make_parents(b.whole.text, err) && lock_blob(&lock, repository, &b, err) &&
              (is_cached(&b) || download(&b, http, url, err));
    if (b.fd >= 0) {
        if (!ok && lseek(b.fd, 0, SEEK_END) == 0)
            unlink(b.partial.text);
        close(b.fd);
    }
    if (lock >= 0)
        close(lock);
    EVP_MD_CTX_free(b.hash);
    return ok;
}
