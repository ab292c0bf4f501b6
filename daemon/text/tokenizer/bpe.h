/* daemon/text/tokenizer/bpe.h: byte-pair encoding of one word, in O(n log n). It never yields a control
 * token, except the unknown token for a character that the vocabulary cannot spell. */
#ifndef LKS_DAEMON_TEXT_TOKENIZER_BPE_H
#define LKS_DAEMON_TEXT_TOKENIZER_BPE_H

#include "daemon/text/tokenizer/unicode.h"

typedef struct {
    int32_t left, right, result;
    uint32_t rank; /* the lowest merges first; among equals, the leftmost */
} lks_merge;

typedef struct {
    /* Set by the loader. */
    bool byte_fallback; /* spell an unknown character with <0xNN> tokens */
    bool fuse_unknown;  /* one unknown token for a run of unknown characters */
    bool ignore_merges; /* a word that is a token needs no merges */
    int32_t unknown;
    lks_buffer pending; /* lks_merge each, until lks_bpe_finish */

    const lks_token_table *table;
    lks_merge *merges; /* open addressing, at most half full */
    size_t n_slots;
    int32_t char_ids[LKS_BYTE_ALPHABET_END], byte_ids[256];
} lks_bpe;

/* Adds the merge of two spellings, below all earlier ones in rank. */
bool lks_bpe_add_merge(lks_bpe *bpe, const lks_token_table *table, lks_slice left, lks_slice right,
                       lks_error *err);
/* The same for "left right". */
bool lks_bpe_add_merge_line(lks_bpe *bpe, const lks_token_table *table, lks_slice line, lks_error *err);
/* Call it once the table's traits are final. The table is borrowed from then on. */
bool lks_bpe_finish(lks_bpe *bpe, const lks_token_table *table, lks_error *err);
void lks_bpe_free(lks_bpe *bpe);

/* The byte that a spelling such as <0x0A> names, or -1. */
int lks_bpe_fallback_byte(lks_slice spelling);

/* One thread's working memory. Zero it to start. */
typedef struct {
    lks_buffer symbols, queue;
    size_t n_dropped; /* characters that had no token, no fallback and no unknown token */
} lks_bpe_scratch;

/* Appends an int32_t to ids for each token. Returns false if memory ran out. */
bool lks_bpe_encode(const lks_bpe *bpe, lks_slice text, lks_bpe_scratch *scratch, lks_buffer *ids);

#endif
