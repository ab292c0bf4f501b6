#include "tests/fuzz/masks.h"

#include "tests/fuzz/vocabulary.h"

static bool allows(const uint32_t *mask, uint32_t token) {
    return mask[token / 32] >> token % 32 & 1;
}

static uint32_t closing_token(const uint32_t *mask) {
    static const uint32_t closers[] = {END_TOKEN, '}', ']', '"', ',', ':'};
    for (size_t i = 0; i < LKS_COUNT(closers); i++)
        if (allows(mask, closers[i]))
            return closers[i];
    return '!';
}

bool take_allowed_token(lks_follower *follower, span *choices, uint32_t *token) {
    /* Far less than the daemon gives a mask, so that the fuzzer moves on. */
    const size_t budget = 100000, n_tokens = follower->lexicon->n_tokens;
    uint32_t masks[2 * 16], draft = choices->size > 0 ? (uint8_t)choices->data[0] : 0;
    CHECK(2 * follower->lexicon->mask_words <= LKS_COUNT(masks));
    if (!lks_follower_prepare(follower, budget))
        return false;
    lks_follower_write_masks(follower, &draft, 1, budget, masks);
    *token = choices->size > 0 ? take_byte(choices) : closing_token(masks);
    size_t n_tried = 0;
    for (; n_tried < n_tokens && !allows(masks, *token); n_tried++)
        *token = (*token + 1) % n_tokens;
    if (n_tried == n_tokens)
        return false;
    lks_error err = {0};
    if (accepted(lks_follower_take(follower, *token, &err), &err))
        return true;
    CHECK(err.code != LKS_EINTERNAL);
    return false;
}
