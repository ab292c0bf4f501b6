#include "daemon/draft/ngram.h"

#include <stdlib.h>

#define LEAST_BITS 12
#define MOST_CANDIDATES 32
#define LONG_ENOUGH 32 /* no longer match is looked for */

bool lks_ngram_open(lks_ngram *ngram, uint32_t n_prompt, uint32_t most_tokens) {
    *ngram = (lks_ngram){.bits = LEAST_BITS, .n_indexed = LKS_NGRAM_LEAST};
    while (n_prompt >> ngram->bits)
        ngram->bits++;
    ngram->latest = calloc((size_t)1 << ngram->bits, sizeof *ngram->latest);
    ngram->earlier = calloc(most_tokens, sizeof *ngram->earlier);
    return ngram->latest && ngram->earlier;
}

void lks_ngram_close(lks_ngram *ngram) {
    free(ngram->latest);
    free(ngram->earlier);
}

static uint32_t *bucket_before(const lks_ngram *ngram, const uint32_t *tokens, uint32_t position) {
    uint64_t hash = 0;
    for (uint32_t i = position - LKS_NGRAM_LEAST; i < position; i++)
        hash = (hash + tokens[i] + 1) * UINT64_C(0x9E3779B97F4A7C15);
    return &ngram->latest[hash >> (64 - ngram->bits)];
}

static uint32_t match_length(const uint32_t *tokens, uint32_t source, uint32_t n_tokens) {
    uint32_t length = 0;
    while (length < source && length < LONG_ENOUGH &&
           tokens[source - 1 - length] == tokens[n_tokens - 1 - length])
        length++;
    return length;
}

/* A match that goes on is kept unless another is longer, so a copy keeps its place among repeated lines. */
void lks_ngram_look_up(lks_ngram *ngram, const uint32_t *tokens, uint32_t n_tokens) {
    for (; ngram->n_indexed < n_tokens; ngram->n_indexed++) {
        uint32_t *bucket = bucket_before(ngram, tokens, ngram->n_indexed);
        ngram->earlier[ngram->n_indexed] = *bucket;
        *bucket = ngram->n_indexed;
    }
    for (; ngram->length > 0 && ngram->n_tokens < n_tokens; ngram->n_tokens++)
        ngram->length = tokens[ngram->source++] == tokens[ngram->n_tokens] ? ngram->length + 1 : 0;
    ngram->n_tokens = n_tokens;
    uint32_t candidate = n_tokens > LKS_NGRAM_LEAST ? *bucket_before(ngram, tokens, n_tokens) : 0;
    for (uint32_t tried = 0; candidate && tried < MOST_CANDIDATES && ngram->length < LONG_ENOUGH; tried++) {
        uint32_t length = match_length(tokens, candidate, n_tokens);
        if (length >= LKS_NGRAM_LEAST && length > ngram->length) {
            ngram->source = candidate;
            ngram->length = length;
        }
        candidate = ngram->earlier[candidate];
    }
}

uint32_t lks_ngram_guess(const lks_ngram *ngram, const uint32_t *tokens, uint32_t ahead) {
    return tokens[ngram->source + ahead % (ngram->n_tokens - ngram->source)];
}
