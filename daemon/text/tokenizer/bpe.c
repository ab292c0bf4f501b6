#include "daemon/text/tokenizer/bpe.h"

#include <stdlib.h>

#define NO_RANK UINT32_MAX
#define NO_SYMBOL UINT32_MAX

static int32_t find_joined(const lks_token_table *table, lks_slice left, lks_slice right) {
    char small[256];
    size_t size = left.size + right.size;
    char *joined = size <= sizeof small ? small : malloc(size);
    if (!joined)
        return LKS_NO_ID;
    memcpy(joined, left.data, left.size);
    memcpy(joined + left.size, right.data, right.size);
    int32_t id = lks_table_find(table, (lks_slice){joined, size});
    if (joined != small)
        free(joined);
    return id;
}

bool lks_bpe_add_merge(lks_bpe *bpe, const lks_token_table *table, lks_slice left, lks_slice right,
                       lks_error *err) {
    lks_merge merge = {lks_table_find(table, left), lks_table_find(table, right),
                       find_joined(table, left, right), (uint32_t)(bpe->pending.size / sizeof merge)};
    if (merge.left == LKS_NO_ID || merge.right == LKS_NO_ID || merge.result == LKS_NO_ID)
        return lks_fail(err, LKS_EFORMAT,
                        "the merge \"%.*s %.*s\" needs a token that is not in the vocabulary",
                        LKS_QUOTED(left), LKS_QUOTED(right));
    return lks_buffer_append(&bpe->pending, &merge, sizeof merge) || lks_tokenizer_no_memory(err);
}

bool lks_bpe_add_merge_line(lks_bpe *bpe, const lks_token_table *table, lks_slice line, lks_error *err) {
    if (lks_slice_starts(line, lks_slice_of("#version:")))
        return true;
    const char *space = line.size > 1 ? memchr(line.data + 1, ' ', line.size - 1) : NULL;
    if (!space)
        return lks_fail(err, LKS_EFORMAT, "the merge \"%.*s\" is not two tokens", LKS_QUOTED(line));
    size_t cut = (size_t)(space - line.data);
    return lks_bpe_add_merge(bpe, table, lks_slice_part(line, 0, cut),
                             lks_slice_part(line, cut + 1, line.size), err);
}

/* The slot of this pair, or the empty one where it belongs. */
static lks_merge *merge_slot(const lks_bpe *bpe, int32_t left, int32_t right) {
    uint64_t key = (uint64_t)(uint32_t)left << 32 | (uint32_t)right;
    for (uint64_t at = (key ^ key >> 19) * 0x9E3779B97F4A7C15U >> 32;; at++) {
        lks_merge *slot = &bpe->merges[at & (bpe->n_slots - 1)];
        if (slot->rank == NO_RANK || (slot->left == left && slot->right == right))
            return slot;
    }
}

static bool is_text(const lks_token_table *table, int32_t id) {
    return (lks_table_traits(table, id) & (LKS_TRAIT_LEARNED | LKS_TRAIT_CONTROL)) == LKS_TRAIT_LEARNED;
}

static int32_t find_text(const lks_bpe *bpe, lks_slice spelling) {
    int32_t id = lks_table_find(bpe->table, spelling);
    return is_text(bpe->table, id) ? id : LKS_NO_ID;
}

static const char hex_digits[16] = {'0', '1', '2', '3', '4', '5', '6', '7',
                                    '8', '9', 'A', 'B', 'C', 'D', 'E', 'F'};

int lks_bpe_fallback_byte(lks_slice spelling) {
    if (spelling.size != 6 || !lks_slice_starts(spelling, lks_slice_of("<0x")) || spelling.data[5] != '>')
        return -1;
    const char *high = memchr(hex_digits, spelling.data[3], 16),
               *low = memchr(hex_digits, spelling.data[4], 16);
    return high && low ? (int)((high - hex_digits) * 16 + (low - hex_digits)) : -1;
}

bool lks_bpe_finish(lks_bpe *bpe, const lks_token_table *table, lks_error *err) {
    bpe->table = table;
    for (int32_t code = 0; code < LKS_BYTE_ALPHABET_END; code++) {
        char storage[4];
        bpe->char_ids[code] = find_text(bpe, lks_char_encode(code, storage));
    }
    for (int byte = 0; byte < 256; byte++) {
        char spelling[] = {'<', '0', 'x', hex_digits[byte / 16], hex_digits[byte % 16], '>'};
        bpe->byte_ids[byte] =
            bpe->byte_fallback ? find_text(bpe, (lks_slice){spelling, sizeof spelling}) : LKS_NO_ID;
    }
    const lks_merge *pending = (const void *)bpe->pending.data;
    size_t n_pending = bpe->pending.size / sizeof *pending;
    for (bpe->n_slots = 1; bpe->n_slots <= 2 * n_pending;)
        bpe->n_slots *= 2;
    bpe->merges = malloc(bpe->n_slots * sizeof *bpe->merges);
    if (!bpe->merges)
        return lks_tokenizer_no_memory(err);
    memset(bpe->merges, 0xFF, bpe->n_slots * sizeof *bpe->merges); /* NO_RANK */
    for (size_t i = 0; i < n_pending; i++)
        if (is_text(table, pending[i].result))
            *merge_slot(bpe, pending[i].left, pending[i].right) = pending[i];
    lks_buffer_free(&bpe->pending);
    return true;
}

void lks_bpe_free(lks_bpe *bpe) {
    lks_buffer_free(&bpe->pending);
    free(bpe->merges);
    bpe->merges = NULL;
}

/* ---- Encoding: a linked list of symbols, and a heap of the merges open to them ---- */

typedef struct {
    int32_t id;
    uint32_t previous, next;
    uint32_t rank; /* of the merge with the next symbol */
    int32_t result;
} symbol;

typedef struct {
    const lks_bpe *bpe;
    symbol *symbols;
    uint32_t n_symbols;
    uint64_t *heap; /* rank, then position. An entry is stale once its symbol has another rank. */
    size_t n_heap;
} word_state;

static void heap_push(word_state *word, uint64_t key) {
    size_t at = word->n_heap++;
    for (; at > 0 && word->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        word->heap[at] = word->heap[(at - 1) / 2];
    word->heap[at] = key;
}

static uint64_t heap_pop(word_state *word) {
    uint64_t least = word->heap[0], last = word->heap[--word->n_heap];
    size_t at = 0;
    for (size_t child = 1; child < word->n_heap; at = child, child = 2 * child + 1) {
        child += child + 1 < word->n_heap && word->heap[child + 1] < word->heap[child];
        if (word->heap[child] >= last)
            break;
        word->heap[at] = word->heap[child];
    }
    word->heap[at] = last;
    return least;
}

static void offer_merge(word_state *word, uint32_t at) {
    symbol *left = &word->symbols[at];
    left->rank = NO_RANK;
    if (left->next == word->n_symbols)
        return;
    const lks_merge *merge = merge_slot(word->bpe, left->id, word->symbols[left->next].id);
    left->rank = merge->rank;
    left->result = merge->result;
    if (merge->rank != NO_RANK)
        heap_push(word, (uint64_t)merge->rank << 32 | at);
}

static void merge_all(word_state *word) {
    for (uint32_t at = 0; at < word->n_symbols; at++)
        offer_merge(word, at);
    while (word->n_heap > 0) {
        uint64_t key = heap_pop(word);
        uint32_t at = (uint32_t)key;
        symbol *left = &word->symbols[at];
        if (left->rank != key >> 32)
            continue;
        symbol *right = &word->symbols[left->next];
        right->rank = NO_RANK;
        left->id = left->result;
        left->next = right->next;
        if (left->next < word->n_symbols)
            word->symbols[left->next].previous = at;
        if (left->previous != NO_SYMBOL)
            offer_merge(word, left->previous);
        offer_merge(word, at);
    }
}

static void add_symbol(word_state *word, int32_t id) {
    uint32_t at = word->n_symbols++;
    word->symbols[at] = (symbol){.id = id, .previous = at > 0 ? at - 1 : NO_SYMBOL, .next = at + 1};
}

static bool add_fallback(word_state *word, lks_slice character) {
    const int32_t *byte_ids = word->bpe->byte_ids;
    for (size_t i = 0; i < character.size; i++)
        if (byte_ids[(unsigned char)character.data[i]] == LKS_NO_ID)
            return false;
    for (size_t i = 0; i < character.size; i++)
        add_symbol(word, byte_ids[(unsigned char)character.data[i]]);
    return true;
}

/* Returns the number of characters dropped. */
static size_t add_characters(word_state *word, lks_slice text) {
    const lks_bpe *bpe = word->bpe;
    size_t n_dropped = 0;
    for (size_t start = 0, end = 0; start < text.size; start = end) {
        uint32_t code = (uint32_t)lks_char_next(text, &end);
        lks_slice character = lks_slice_part(text, start, end);
        int32_t id = code < LKS_BYTE_ALPHABET_END ? bpe->char_ids[code] : find_text(bpe, character);
        if (id != LKS_NO_ID)
            add_symbol(word, id);
        else if (add_fallback(word, character))
            continue;
        else if (bpe->unknown == LKS_NO_ID)
            n_dropped++;
        else if (!bpe->fuse_unknown || word->n_symbols == 0 ||
                 word->symbols[word->n_symbols - 1].id != bpe->unknown)
            add_symbol(word, bpe->unknown);
    }
    return n_dropped;
}

static void *reuse(lks_buffer *buffer, size_t size) {
    return size <= buffer->size || lks_buffer_extend(buffer, size - buffer->size) ? buffer->data : NULL;
}

bool lks_bpe_encode(const lks_bpe *bpe, lks_slice text, lks_bpe_scratch *scratch, lks_buffer *ids) {
    int32_t whole = bpe->ignore_merges ? find_text(bpe, text) : LKS_NO_ID;
    if (whole != LKS_NO_ID)
        return lks_buffer_append(ids, &whole, sizeof whole);
    word_state word = {.bpe = bpe};
    word.symbols = text.size < NO_SYMBOL ? reuse(&scratch->symbols, (text.size + 1) * sizeof(symbol)) : NULL;
    if (!word.symbols)
        return false;
    scratch->n_dropped += add_characters(&word, text);
    /* Each merge takes one entry off the heap and puts at most two on it. */
    word.heap = reuse(&scratch->queue, (2 * (size_t)word.n_symbols + 1) * sizeof *word.heap);
    if (!word.heap)
        return false;
    merge_all(&word);
    for (uint32_t at = 0; at < word.n_symbols; at = word.symbols[at].next)
        lks_buffer_append(ids, &word.symbols[at].id, sizeof(int32_t));
    return !ids->failed;
}
