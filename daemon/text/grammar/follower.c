#include "daemon/text/grammar/follower.h"

#include <stdlib.h>
#include <string.h>

static void walk_trie(lks_automaton *automaton, lks_state state, const lks_buffer *trie, uint32_t *mask) {
    const lks_trie_node *nodes = (const lks_trie_node *)(const void *)trie->data;
    lks_state path[LKS_MOST_TOKEN_BYTES + 1] = {state};
    for (size_t at = 0; at < trie->size / sizeof *nodes;) {
        const lks_trie_node node = nodes[at];
        lks_state next = lks_automaton_step(automaton, path[node.depth], node.byte);
        path[node.depth + 1] = next;
        at = next == LKS_DEAD_STATE ? node.after : at + 1;
        if (next != LKS_DEAD_STATE && node.token >= 0)
            mask[node.token / 32] |= 1u << node.token % 32;
    }
}

static void find_mask(lks_follower *follower, lks_state state, uint32_t *mask) {
    const lks_lexicon *lexicon = follower->lexicon;
    lks_automaton *automaton = &follower->automaton;
    const bool is_plain = lks_row_of(automaton, state)->is_plain;
    const bool is_complete = lks_row_of(automaton, state)->is_complete;
    for (size_t i = 0; i < lexicon->mask_words; i++)
        mask[i] = is_plain ? lexicon->plain[i] : 0;
    automaton->work = 0;
    walk_trie(automaton, state, is_plain ? &lexicon->not_plain : &lexicon->all, mask);
    for (size_t i = 0; i < follower->n_end_tokens; i++) {
        uint32_t token = follower->end_tokens[i], bit = 1u << token % 32;
        mask[token / 32] = is_complete ? mask[token / 32] | bit : mask[token / 32] & ~bit;
    }
}

static const uint32_t *mask_of(lks_follower *follower, lks_state state) {
    size_t slot = 0, words = follower->lexicon->mask_words;
    while (slot < LKS_KEPT_MASKS && follower->masked[slot] != state)
        slot++;
    if (slot == LKS_KEPT_MASKS) {
        slot = follower->n_masked++ % LKS_KEPT_MASKS;
        follower->masked[slot] = state;
        find_mask(follower, state, follower->masks + slot * words);
    }
    return follower->masks + slot * words;
}

static lks_state after_token(lks_follower *follower, lks_state state, uint32_t token) {
    size_t size = 0;
    const char *bytes = lks_lexicon_bytes(follower->lexicon, token, &size);
    follower->automaton.work = 0;
    for (size_t i = 0; i < size && state != LKS_DEAD_STATE; i++)
        state = lks_automaton_step(&follower->automaton, state, (uint8_t)bytes[i]);
    return size > 0 ? state : LKS_DEAD_STATE;
}

/* A request that still waits holds no memory for this. */
static bool is_sound(lks_follower *follower) {
    if (follower->state == LKS_UNKNOWN_STATE) {
        follower->state = lks_automaton_open(&follower->automaton, follower->grammar);
        follower->masks = malloc(LKS_KEPT_MASKS * follower->lexicon->mask_words * sizeof *follower->masks);
        if (!follower->masks)
            lks_error_set(&follower->automaton.error, LKS_ENOMEM, "out of memory for following the schema");
    }
    return follower->masks && follower->automaton.error.code == LKS_OK;
}

void lks_follower_write_masks(lks_follower *follower, const uint32_t *drafts, uint32_t n_drafts,
                              uint32_t *masks) {
    const size_t words = follower->lexicon->mask_words;
    memset(masks, 0xFF, (n_drafts + 1) * words * sizeof *masks);
    if (!is_sound(follower))
        return;
    lks_state state = follower->state;
    for (uint32_t row = 0; row <= n_drafts && state != LKS_DEAD_STATE; row++) {
        memcpy(masks + row * words, mask_of(follower, state), words * sizeof *masks);
        state = row < n_drafts ? after_token(follower, state, drafts[row]) : state;
    }
}

static bool is_end_token(const lks_follower *follower, uint32_t token) {
    for (size_t i = 0; i < follower->n_end_tokens; i++)
        if (follower->end_tokens[i] == token)
            return true;
    return false;
}

bool lks_follower_take(lks_follower *follower, uint32_t token, lks_error *err) {
    lks_automaton *automaton = &follower->automaton;
    if (is_sound(follower) && !is_end_token(follower, token))
        follower->state = after_token(follower, follower->state, token);
    else if (is_sound(follower) && !lks_row_of(automaton, follower->state)->is_complete)
        follower->state = LKS_DEAD_STATE;
    if (follower->state != LKS_DEAD_STATE && lks_automaton_trim(automaton, &follower->state))
        memset(follower->masked, 0, sizeof follower->masked);
    if (automaton->error.code != LKS_OK)
        return lks_fail(err, automaton->error.code, "%s", automaton->error.text);
    return follower->state != LKS_DEAD_STATE ||
           lks_fail(err, LKS_EINTERNAL,
                    "the model has no token, or no finite logit, that fits the format here");
}

void lks_follower_free(lks_follower *follower) {
    lks_automaton_free(&follower->automaton);
    free(follower->masks);
    follower->masks = NULL;
}
