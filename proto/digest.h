/* proto/digest.h: a 128-bit hash, which names a page, a model's weights or their files. */
#ifndef LKS_PROTO_DIGEST_H
#define LKS_PROTO_DIGEST_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t low, high;
} lks_digest;

static inline bool lks_same_digest(lks_digest a, lks_digest b) {
    return a.low == b.low && a.high == b.high;
}

#endif
