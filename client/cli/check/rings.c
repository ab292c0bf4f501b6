/* The paths for a model with rings: at the edges of its groups of 4 and of 128 positions, where the rows that
 * a sequence carries are compressed, and where checkpoints lie. */
#include "client/cli/check/prover.h"
#include "proto/job.h"

#define EDGE LKS_CHECKPOINT_ROWS
#define WIDTH 15
#define LATE_PROMPT (EDGE - 8)
#define REPLY_TOKENS 4
#define LONG_PROMPT (2 * EDGE + 32)

typedef struct {
    lks_prover *prover;
    lks_verdict *verdict;
    lks_error *err;
} attempt;

static bool run(const attempt *a, lks_reference *reference, lks_way way, uint32_t n_cached) {
    lks_comparison *comparison = &a->verdict->comparison;
    uint64_t before = comparison->cached_tokens;
    way.decodes = way.last_row_only = true;
    if (!lks_trials_run(&(lks_trial){reference, way}, 1, a->prover->session, comparison, a->err) ||
        !lks_await_copies(a->prover->session, a->err))
        return false;
    uint32_t found = (uint32_t)(comparison->cached_tokens - before);
    return found == n_cached ||
           lks_skip(a->verdict, "%u tokens came from the cache, not %u", found, n_cached);
}

/* The first block of drafts starts after the prompt's successor, and is right up to `first_wrong`. */
static lks_way rejecting(uint32_t n_prompt, uint32_t first_wrong) {
    lks_guess guess = {WIDTH, 2, {(uint8_t)(first_wrong - n_prompt - 1), REPLY_TOKENS}};
    return (lks_way){.n_prompt = n_prompt, .guess = guess, .max_tokens = lks_guess_length(&guess)};
}

/* The late ones leave a checkpoint from among or after the rejected rows, and a hit then resumes from it. */
bool lks_try_rejections(lks_prover *prover, lks_verdict *verdict, lks_error *err) {
    const attempt a = {prover, verdict, err};
    lks_reference *reference = &prover->replies[0];
    if (reference->n_rows < EDGE + 2 * REPLY_TOKENS)
        return lks_skip(verdict, "the sequence has %u tokens", reference->n_rows);
    for (uint32_t first_wrong = 4; first_wrong < 8; first_wrong++)
        if (!run(&a, reference, rejecting(reference->n_prompt, first_wrong), 0))
            return false;
    for (uint32_t first_wrong = EDGE - 1; first_wrong <= EDGE + 1; first_wrong++) {
        lks_label salt = lks_prover_new_salt(prover);
        lks_way way = rejecting(LATE_PROMPT, first_wrong);
        way.salt = salt.text;
        if (!run(&a, reference, way, 0) ||
            !run(&a, reference, (lks_way){.salt = salt.text, .n_prompt = EDGE + 1}, EDGE))
            return false;
    }
    return true;
}

/* Each cached prompt is just long enough to leave the last checkpoint that the two have in common. */
bool lks_try_partings(lks_prover *prover, lks_verdict *verdict, lks_error *err) {
    static const uint32_t distances[] = {3, 4, 5, EDGE - 1, EDGE, EDGE + 1};
    const attempt a = {prover, verdict, err};
    lks_reference *reference = &prover->short_ones[0];
    if (reference->n_rows < LONG_PROMPT)
        return lks_skip(verdict, "the sequence has %u tokens", reference->n_rows);
    for (size_t i = 0; i < LKS_COUNT(distances); i++) {
        lks_label salt = lks_prover_new_salt(prover);
        uint32_t n_same = EDGE + distances[i];
        lks_way way = {.salt = salt.text, .n_prompt = LONG_PROMPT, .max_tokens = REPLY_TOKENS};
        if (!lks_reference_plant(reference, n_same + 1, n_same, salt.text, prover->session, err) ||
            !lks_await_copies(prover->session, err) || !run(&a, reference, way, n_same - n_same % EDGE))
            return false;
    }
    return true;
}

/* The first prompt's checkpoint lies past the common tokens, so only the second can leave one among them. */
bool lks_try_fork(lks_prover *prover, lks_verdict *verdict, lks_error *err) {
    const attempt a = {prover, verdict, err};
    lks_reference *reference = &prover->short_ones[0];
    lks_label salt = lks_prover_new_salt(prover);
    if (reference->n_rows < LONG_PROMPT)
        return lks_skip(verdict, "the sequence has %u tokens", reference->n_rows);
    for (uint32_t n_same = EDGE + 1; n_same <= EDGE + 2; n_same++)
        if (!lks_reference_plant(reference, LONG_PROMPT, n_same, salt.text, prover->session, err) ||
            !lks_await_copies(prover->session, err))
            return false;
    return run(&a, reference, (lks_way){.salt = salt.text}, EDGE);
}
