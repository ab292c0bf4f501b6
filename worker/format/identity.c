#include "worker/format/identity.h"

#include <stdlib.h>
#include <sys/param.h>
#include <xxhash.h>

/* Part of the hash's definition: another size would orphan every disk cache. */
#define BLOCK_BYTES ((size_t)1 << 20)

lks_digest lks_hash_bytes(const void *bytes, size_t size, uint64_t seed) {
    XXH128_hash_t hash = XXH3_128bits_withSeed(bytes, size, seed);
    return (lks_digest){hash.low64, hash.high64};
}

void lks_digest_chain(lks_digest *chain, lks_digest next) {
    lks_digest both[] = {*chain, next};
    *chain = lks_hash_bytes(both, sizeof both, 0);
}

void lks_digest_add(lks_digest *sum, lks_digest part) {
    sum->low += part.low;
    sum->high += part.high;
}

lks_digest lks_source_stamp(const lks_source *source) {
    lks_digest stamp = {0};
    for (uint32_t i = 0; i < source->n_files; i++)
        lks_digest_chain(&stamp, lks_hash_bytes(&source->files[i].stamp, sizeof(lks_file_stamp), 0));
    return stamp;
}

lks_digest lks_joint_stamp(const lks_source *source, const lks_source *drafter) {
    lks_digest stamp = lks_source_stamp(source);
    if (drafter)
        lks_digest_chain(&stamp, lks_source_stamp(drafter));
    return stamp;
}

const lks_file *lks_first_changed(const lks_file *files, uint32_t n_files) {
    for (uint32_t i = 0; i < n_files; i++)
        if (!lks_file_is_unchanged(&files[i]))
            return &files[i];
    return NULL;
}

static bool hash_start(const lks_file *file, uint64_t bytes, const atomic_bool *stop, lks_digest *out,
                       lks_error *err) {
    char *block = malloc(BLOCK_BYTES);
    bool ok = block || lks_fail(err, LKS_ENOMEM, "no memory to hash %s", file->path);
    *out = (lks_digest){0};
    for (uint64_t at = 0; ok && at < bytes; at += BLOCK_BYTES) {
        size_t size = MIN(BLOCK_BYTES, bytes - at);
        if (stop && atomic_load(stop))
            ok = lks_fail(err, LKS_ECANCELLED, "hashing %s was cancelled", file->path);
        else if ((ok = lks_file_read(file, at, block, size, err)))
            lks_digest_chain(out, lks_hash_bytes(block, size, 0));
    }
    free(block);
    return ok;
}

bool lks_source_hash_settings(const lks_source *source, lks_digest *out, lks_error *err) {
    uint64_t end = source->files[0].size;
    for (size_t i = 0; i < source->n_tensors; i++)
        if (source->tensors[i].file == 0)
            end = MIN(end, source->tensors[i].offset);
    return hash_start(&source->files[0], end, NULL, out, err);
}

bool lks_hash_files(const lks_file *files, uint32_t n_files, const atomic_bool *stop, lks_digest *out,
                    lks_error *err) {
    *out = (lks_digest){0};
    for (uint32_t i = 0; i < n_files; i++) {
        lks_digest file;
        if (!hash_start(&files[i], files[i].size, stop, &file, err))
            return false;
        lks_digest_add(out, file);
    }
    return true;
}
