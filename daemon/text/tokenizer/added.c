#include "daemon/text/tokenizer/added.h"

typedef struct {
    uint32_t child, sibling; /* a node's number is its index plus 1 */
    int32_t id;              /* of the token that ends here */
    uint32_t traits;
    uint32_t n_spelled; /* the last bytes of the pattern, without what the normalizer put before them */
    char byte;
} node;

static node *node_at(const lks_added_set *set, uint32_t number) {
    return (node *)(void *)set->nodes.data + (number - 1);
}

static uint32_t find_child(const lks_added_set *set, uint32_t parent, char byte) {
    uint32_t child = parent ? node_at(set, parent)->child : set->roots[(unsigned char)byte];
    while (child && node_at(set, child)->byte != byte)
        child = node_at(set, child)->sibling;
    return child;
}

static uint32_t add_child(lks_added_set *set, uint32_t parent, char byte) {
    node *made = lks_buffer_extend(&set->nodes, sizeof *made);
    if (!made)
        return 0;
    uint32_t *first = parent ? &node_at(set, parent)->child : &set->roots[(unsigned char)byte];
    *made = (node){.sibling = *first, .id = LKS_NO_ID, .byte = byte};
    *first = (uint32_t)(set->nodes.size / sizeof *made);
    return *first;
}

bool lks_added_put(lks_added_set *set, const lks_token_table *table, int32_t id, lks_slice pattern) {
    uint32_t at = 0;
    for (size_t i = 0; i < pattern.size; i++) {
        uint32_t child = find_child(set, at, pattern.data[i]);
        at = child ? child : add_child(set, at, pattern.data[i]);
        if (!at)
            return false;
    }
    if (at && node_at(set, at)->id == LKS_NO_ID) {
        lks_slice spelling = lks_table_spelling(table, id);
        node *last = node_at(set, at);
        last->id = id;
        last->traits = lks_table_traits(table, id);
        last->n_spelled = (uint32_t)(lks_slice_ends(pattern, spelling) ? spelling.size : pattern.size);
    }
    return true;
}

void lks_added_free(lks_added_set *set) {
    lks_buffer_free(&set->nodes);
}

static const node *longest_at(const lks_added_set *set, lks_marked in, size_t start, bool allow_control,
                              size_t *end) {
    const node *longest = NULL;
    uint32_t at = 0;
    for (size_t next = start; next < in.text.size;) {
        at = find_child(set, at, in.text.data[next++]);
        if (!at)
            break;
        const node *token = node_at(set, at);
        if (token->id == LKS_NO_ID)
            continue;
        if (token->traits & LKS_TRAIT_CONTROL &&
            (!allow_control || lks_marked_is_untrusted(lks_marked_part(in, next - token->n_spelled, next))))
            continue;
        longest = token;
        *end = next;
    }
    return longest;
}

static bool touches_word(lks_slice text, size_t start, size_t end) {
    return (start > 0 && lks_char_is_word(lks_char_previous(text, &start))) ||
           (end < text.size && lks_char_is_word(lks_char_next(text, &end)));
}

static void swallow_space(lks_slice text, size_t from, uint32_t traits, lks_added_match *match) {
    size_t start = match->start, end = match->end;
    while (traits & LKS_TRAIT_STRIP_LEFT && start > from &&
           lks_char_is_space(lks_char_previous(text, &start)))
        match->start = start;
    while (traits & LKS_TRAIT_STRIP_RIGHT && end < text.size && lks_char_is_space(lks_char_next(text, &end)))
        match->end = end;
}

lks_added_match lks_added_next(const lks_added_set *set, lks_marked in, size_t from, bool allow_control) {
    for (size_t start = from, end = 0; start < in.text.size && set->nodes.size > 0; start = end) {
        end = start + 1;
        const node *token = longest_at(set, in, start, allow_control, &end);
        if (!token || (token->traits & LKS_TRAIT_SINGLE_WORD && touches_word(in.text, start, end)))
            continue;
        lks_added_match match = {start, end, token->id};
        swallow_space(in.text, from, token->traits, &match);
        return match;
    }
    return (lks_added_match){in.text.size, in.text.size, LKS_NO_ID};
}
