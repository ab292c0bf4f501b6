#include "daemon/text/grammar/lexicon.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "proto/utf8.h"

typedef struct {
    const char *bytes;
    uint32_t size, token;
} entry;

void lks_lexicon_add(lks_lexicon *lexicon, const char *prefix, const char *bytes, size_t size) {
    if (size > 0 && strlen(prefix) + size <= LKS_MOST_TOKEN_BYTES) {
        lks_buffer_puts(&lexicon->bytes, prefix);
        lks_buffer_append(&lexicon->bytes, bytes, size);
    }
    lks_buffer_append(&lexicon->ends, &(uint32_t){(uint32_t)lexicon->bytes.size}, sizeof(uint32_t));
    lexicon->n_tokens++;
}

const char *lks_lexicon_bytes(const lks_lexicon *lexicon, uint32_t token, size_t *size) {
    const uint32_t *ends = (const uint32_t *)(const void *)lexicon->ends.data;
    uint32_t start = token > 0 ? ends[token - 1] : 0;
    *size = ends[token] - start;
    return *size > 0 ? lexicon->bytes.data + start : "";
}

static bool is_plain(entry token) {
    size_t count = 0;
    for (size_t at = 0, length = 0; at < token.size; at += length, count++)
        if (lks_utf8_next(token.bytes + at, token.size - at, &length) != LKS_UTF8_VALID ||
            (unsigned char)token.bytes[at] < ' ' || token.bytes[at] == '"' || token.bytes[at] == '\\' ||
            (length == 3 && memcmp(token.bytes + at, "\xE2\x80", 2) == 0 &&
             (token.bytes[at + 2] & 0xFE) == 0xA8))
            return false;
    return count <= LKS_MOST_PLAIN_CHARACTERS;
}

static int by_bytes(const void *left, const void *right) {
    const entry *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, MIN(a->size, b->size));
    return order ? order : (int)a->size - (int)b->size;
}

static bool build_trie(lks_buffer *trie, const entry *sorted, size_t count) {
    uint32_t path[LKS_MOST_TOKEN_BYTES], n_nodes = 0, depth = 0;
    for (size_t i = 0; i <= count; i++) {
        uint32_t shared = 0, size = i < count ? sorted[i].size : 0;
        while (shared < depth && shared + 1 < size && sorted[i].bytes[shared] == sorted[i - 1].bytes[shared])
            shared++;
        while (depth > shared)
            ((lks_trie_node *)(void *)trie->data)[path[--depth]].after = n_nodes;
        for (; depth < size; path[depth++] = n_nodes++) {
            lks_trie_node node = {0, depth + 1 == size ? (int32_t)sorted[i].token : -1, (uint16_t)depth,
                                  (uint8_t)sorted[i].bytes[depth]};
            if (!lks_buffer_append(trie, &node, sizeof node))
                return false;
        }
    }
    return true;
}

static bool build_tries(lks_lexicon *lexicon, entry *entries) {
    size_t count = 0, n_others = 0, size = 0;
    for (uint32_t token = 0; token < lexicon->n_tokens; token++) {
        const char *bytes = lks_lexicon_bytes(lexicon, token, &size);
        if (size > 0)
            entries[count++] = (entry){bytes, (uint32_t)size, token};
    }
    qsort(entries, count, sizeof *entries, by_bytes);
    if (!build_trie(&lexicon->all, entries, count))
        return false;
    for (size_t i = 0; i < count; i++) {
        if (is_plain(entries[i]))
            lexicon->plain[entries[i].token / 32] |= 1u << entries[i].token % 32;
        else
            entries[n_others++] = entries[i];
    }
    return build_trie(&lexicon->not_plain, entries, n_others);
}

bool lks_lexicon_finish(lks_lexicon *lexicon) {
    lexicon->mask_words = (lexicon->n_tokens + 31) / 32;
    lexicon->plain = calloc(lexicon->mask_words + 1, sizeof *lexicon->plain);
    entry *entries = calloc(lexicon->n_tokens + 1, sizeof *entries);
    bool ok = lexicon->plain && entries && !lexicon->bytes.failed && !lexicon->ends.failed &&
              build_tries(lexicon, entries);
    free(entries);
    return ok;
}

void lks_lexicon_free(lks_lexicon *lexicon) {
    lks_buffer_free(&lexicon->bytes);
    lks_buffer_free(&lexicon->ends);
    lks_buffer_free(&lexicon->all);
    lks_buffer_free(&lexicon->not_plain);
    free(lexicon->plain);
    *lexicon = (lks_lexicon){0};
}
