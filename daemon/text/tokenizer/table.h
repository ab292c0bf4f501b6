/* daemon/text/tokenizer/table.h: tokens by id and by spelling. A zeroed table is empty and ready. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_TABLE_H
#define LKS_DAEMON_TEXT_TOKENIZER_TABLE_H

#include <string.h>

#include "daemon/text/tokenizer/tokenizer.h"

/* Bounds what one id in a damaged file can allocate. */
#define LKS_MAX_TOKENS (1 << 22)

/* Borrowed bytes. */
typedef struct {
    const char *data;
    size_t size;
} lks_slice;

static inline lks_slice lks_slice_of(const char *text) {
    return (lks_slice){text, strlen(text)};
}

static inline lks_slice lks_slice_of_buffer(const lks_buffer *buffer) {
    return (lks_slice){buffer->data ? buffer->data : "", buffer->size};
}

static inline lks_slice lks_slice_part(lks_slice text, size_t start, size_t end) {
    return (lks_slice){text.data + start, end - start};
}

static inline bool lks_slice_starts(lks_slice text, lks_slice prefix) {
    return text.size >= prefix.size && memcmp(text.data, prefix.data, prefix.size) == 0;
}

static inline bool lks_slice_ends(lks_slice text, lks_slice suffix) {
    return text.size >= suffix.size &&
           memcmp(text.data + text.size - suffix.size, suffix.data, suffix.size) == 0;
}

static inline bool lks_slice_is(lks_slice text, const char *other) {
    return text.size == strlen(other) && memcmp(text.data, other, text.size) == 0;
}

/* The arguments of a "%.*s" that quotes a slice in an error. */
#define LKS_QUOTED(slice) (int)((slice).size < 120 ? (slice).size : 120), (slice).data

static inline bool lks_tokenizer_no_memory(lks_error *err) {
    return lks_fail(err, LKS_ENOMEM, "the tokenizer ran out of memory");
}

enum {
    LKS_TRAIT_LEARNED = 1 << 0, /* in the BPE model's own vocabulary */
    LKS_TRAIT_ADDED = 1 << 1,   /* matched by its spelling, before BPE */
    LKS_TRAIT_CONTROL = 1 << 2,
    LKS_TRAIT_SPECIAL = 1 << 3,
    LKS_TRAIT_STRIP_LEFT = 1 << 4, /* swallows the white space before it */
    LKS_TRAIT_STRIP_RIGHT = 1 << 5,
    LKS_TRAIT_SINGLE_WORD = 1 << 6, /* does not match inside a word */
    LKS_TRAIT_NORMALIZED = 1 << 7,  /* matched after the normalizer, not before */
};

typedef struct {
    uint32_t offset, size;
    uint32_t traits; /* 0 for an id that no token has */
} lks_table_entry;

typedef struct {
    int32_t id;
    uint32_t hash; /* spares most probes a look at the spelling */
} lks_table_slot;

typedef struct {
    lks_buffer spellings; /* each followed by a NUL */
    lks_table_entry *entries;
    uint32_t count, capacity;
    lks_table_slot *slots; /* open addressing, at most half full */
    uint32_t n_slots, n_used;
} lks_token_table;

/* Fails if the id is taken. Where two tokens share a spelling, look-up finds the first. */
bool lks_table_put(lks_token_table *table, int64_t id, lks_slice spelling, uint32_t traits, lks_error *err);
int32_t lks_table_find(const lks_token_table *table, lks_slice spelling);
/* These two accept any id. */
lks_slice lks_table_spelling(const lks_token_table *table, int64_t id);
uint32_t lks_table_traits(const lks_token_table *table, int64_t id);
void lks_table_free(lks_token_table *table);

#endif
