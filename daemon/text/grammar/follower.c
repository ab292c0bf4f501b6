#include "daemon/text/grammar/follower.h"

#include <stdlib.h>
#include <string.h>

#define MOST_WORK 400000000 /* for one mask: some seconds */

/* These return false or NULL once the automaton's work has passed the budget, or it has failed. */
static bool walk_trie(lks_automaton *automaton, lks_state state, const lks_buffer *trie, size_t budget,
                      uint32_t *mask) {
    const lks_trie_node *nodes = (const lks_trie_node *)(const void *)trie->data;
    lks_state path[LKS_MOST_TOKEN_BYTES + 1] = {state};
    for (size_t at = 0; at < trie->size / sizeof *nodes;) {
        if (++automaton->work > budget)
            return false;
        const lks_trie_node node = nodes[at];
        lks_state next = lks_automaton_step(automaton, path[node.depth], node.byte);
        path[node.depth + 1] = next;
        at = next == LKS_DEAD_STATE ? node.after : at + 1;
        if (next != LKS_DEAD_STATE && node.token >= 0)
            mask[node.token / 32] |= 1u << node.token % 32;
    }
    return automaton->error.code == LKS_OK;
}

static bool find_mask(lks_follower *follower, lks_state state, size_t budget, uint32_t *mask) {
    const lks_lexicon *lexicon = follower->lexicon;
    lks_automaton *automaton = &follower->automaton;
    const bool is_plain = lks_row_of(automaton, state)->is_plain;
    const bool is_complete = lks_row_of(automaton, state)->is_complete;
    for (size_t i = 0; i < lexicon->mask_words; i++)
        mask[i] = is_plain ? lexicon->plain[i] : 0;
    if (!walk_trie(automaton, state, is_plain ? &lexicon->not_plain : &lexicon->all, budget, mask))
        return false;
    for (size_t i = 0; i < follower->n_end_tokens; i++) {
        uint32_t token = follower->end_tokens[i], bit = 1u << token % 32;
        mask[token / 32] = is_complete ? mask[token / 32] | bit : mask[token / 32] & ~bit;
    }
    return true;
}

/* The mask of the follower's own state is never the one to make room. */
static const uint32_t *mask_of(lks_follower *follower, lks_state state, size_t budget) {
    size_t slot = 0, words = follower->lexicon->mask_words;
    while (slot < LKS_KEPT_MASKS && follower->masked[slot] != state)
        slot++;
    if (slot < LKS_KEPT_MASKS)
        return follower->masks + slot * words;
    follower->n_masked += follower->masked[follower->n_masked % LKS_KEPT_MASKS] == follower->state;
    slot = follower->n_masked % LKS_KEPT_MASKS;
    bool is_found = find_mask(follower, state, budget, follower->masks + slot * words);
    follower->masked[slot] = is_found ? state : LKS_UNKNOWN_STATE;
    follower->n_masked += is_found;
    return is_found ? follower->masks + slot * words : NULL;
}

static lks_state after_token(lks_follower *follower, lks_state state, uint32_t token) {
    size_t size = 0;
    const char *bytes = lks_lexicon_bytes(follower->lexicon, token, &size);
    for (size_t i = 0; i < size && state != LKS_DEAD_STATE; i++)
        state = lks_automaton_step(&follower->automaton, state, (uint8_t)bytes[i]);
    return size > 0 ? state : LKS_DEAD_STATE;
}

static bool is_sound(lks_follower *follower) {
    if (follower->state == LKS_UNKNOWN_STATE) {
        follower->state = lks_automaton_open(&follower->automaton, follower->grammar);
        follower->masks = malloc(LKS_KEPT_MASKS * follower->lexicon->mask_words * sizeof *follower->masks);
        if (!follower->masks)
            lks_error_set(&follower->automaton.error, LKS_ENOMEM, "out of memory for following the schema");
    }
    return follower->masks && follower->automaton.error.code == LKS_OK;
}

bool lks_follower_prepare(lks_follower *follower, size_t budget) {
    if (!is_sound(follower))
        return true;
    follower->automaton.work = 0;
    if (mask_of(follower, follower->state, budget < MOST_WORK ? budget : MOST_WORK) ||
        follower->automaton.error.code)
        return true;
    if (budget >= MOST_WORK)
        lks_automaton_give_up(&follower->automaton);
    return budget >= MOST_WORK;
}

static bool find_forbidden_token(const lks_lexicon *lexicon, const uint32_t *mask, uint32_t *token) {
    for (uint32_t each = 0; each < lexicon->n_tokens; each++) {
        if (!(mask[each / 32] >> each % 32 & 1)) {
            *token = each;
            return true;
        }
    }
    return false;
}

void lks_follower_write_masks(lks_follower *follower, uint32_t *drafts, uint32_t n_drafts, size_t budget,
                              uint32_t *masks) {
    const size_t words = follower->lexicon->mask_words;
    memset(masks, 0xFF, (n_drafts + 1) * words * sizeof *masks);
    lks_follower_prepare(follower, SIZE_MAX);
    if (!is_sound(follower))
        return;
    lks_state state = follower->state;
    memcpy(masks, mask_of(follower, state, SIZE_MAX), words * sizeof *masks);
    follower->automaton.work = 0;
    for (uint32_t row = 0; row < n_drafts; row++, masks += words) {
        state = after_token(follower, state, drafts[row]);
        const uint32_t *mask = state != LKS_DEAD_STATE ? mask_of(follower, state, budget) : NULL;
        bool is_impossible = state == LKS_DEAD_STATE && !follower->automaton.error.code;
        follower->automaton.error.code = LKS_OK; /* The reply may never come this way. */
        if (!mask && !is_impossible && !find_forbidden_token(follower->lexicon, masks, &drafts[row]) &&
            state != LKS_DEAD_STATE)
            mask = mask_of(follower, state, MOST_WORK);
        if (!mask)
            return;
        memcpy(masks + words, mask, words * sizeof *masks);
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
