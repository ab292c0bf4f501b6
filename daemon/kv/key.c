#include "daemon/kv/key.h"

/* The older interface allocates nothing, and so cannot fail. */
#define OPENSSL_API_COMPAT 10101
#include <openssl/sha.h>
#include <string.h>

#include "proto/job.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "stored keys hash little-endian numbers");

static lks_digest hash(char kind, lks_digest before, const void *bytes, size_t size) {
    unsigned char sum[SHA256_DIGEST_LENGTH];
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, &kind, sizeof kind);
    SHA256_Update(&context, &before, sizeof before);
    SHA256_Update(&context, bytes, size);
    SHA256_Final(sum, &context);
    lks_digest key;
    memcpy(&key, sum, sizeof key);
    return key;
}

lks_digest lks_key_of_salt(const void *salt, size_t size) {
    return hash('S', (lks_digest){0}, salt, size);
}

lks_digest lks_key_of_loner(uint64_t number) {
    return hash('L', (lks_digest){0}, &number, sizeof number);
}

lks_digest lks_key_of_page(lks_digest before, const uint32_t *tokens) {
    return hash('P', before, tokens, LKS_PAGE_ROWS * sizeof *tokens);
}
