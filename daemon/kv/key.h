/* daemon/kv/key.h: a page's key stands for every token up to its end. The hash is SHA-256, because a request
 * that could forge a collision could plant its pages in somebody else's prompt. Keys are stored on disk. */
#ifndef LKS_DAEMON_KV_KEY_H
#define LKS_DAEMON_KV_KEY_H

#include <stddef.h>

#include "proto/digest.h"

/* What comes before the first page: of requests with this salt, or of one request that shares nothing. */
lks_digest lks_key_of_salt(const void *salt, size_t size);
lks_digest lks_key_of_loner(uint64_t number);
/* tokens is a whole page. */
lks_digest lks_key_of_page(lks_digest before, const uint32_t *tokens);
/* For the checkpoint at the end of a page. No hash is needed: it is as hard to forge as the page's key. */
static inline lks_digest lks_key_of_checkpoint(lks_digest last_page) {
    return (lks_digest){.low = ~last_page.low, .high = ~last_page.high};
}

static inline lks_digest lks_key_of_last_page(lks_digest checkpoint) {
    return lks_key_of_checkpoint(checkpoint);
}

#endif
