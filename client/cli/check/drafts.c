/* The paths through speculation. A scripted one counts only if the daemon verified and accepted what its
 * guesses were made for, which lks_prover_try sees to. */
#include <inttypes.h>

#include "client/cli/check/prover.h"

#define PAGE LKS_CHECK_PAGE_ROWS
#define WIDTH 15
#define MOST_BUDGET 33
#define WRONG_TOKENS 20 /* some whole blocks, and then one of every smaller width */
#define LATEST_STOP 8

static const lks_guess every_length = {WIDTH, 16, {7, 0, 10, 3, 12, 1, 9, 14, 5, 2, 11, 8, 4, 13, 6, 15}};
static const lks_guess always_right = {WIDTH, 1, {LKS_ALWAYS_RIGHT}}, always_wrong = {WIDTH, 1, {0}};

typedef struct {
    lks_prover *prover;
    lks_verdict *verdict;
    lks_error *err;
} attempt;

/* As a real request. It ends after max_tokens, if the reference's reply is longer. */
static lks_trial guessing(lks_reference *reference, lks_guess guess, uint32_t max_tokens) {
    return (lks_trial){reference,
                       {.decodes = true, .last_row_only = true, .max_tokens = max_tokens, .guess = guess}};
}

static bool run_all(const attempt *a, const lks_trial *trials, size_t count) {
    return lks_trials_run(trials, count, a->prover->session, &a->verdict->comparison, a->err);
}

static bool run(const attempt *a, lks_trial trial) {
    return run_all(a, &trial, 1);
}

/* For trials whose drafts are the daemon's choice. */
static bool run_for_any_drafts(const attempt *a, lks_trial trial) {
    uint64_t before = a->verdict->comparison.drafts.drafted;
    return run(a, trial) && (a->verdict->comparison.drafts.drafted > before ||
                             lks_skip(a->verdict, "nothing was drafted for '%s'", trial.reference->name));
}

static bool run_both_replies(const attempt *a, lks_guess guess, uint32_t max_tokens) {
    lks_reference *replies = a->prover->replies;
    return run(a, guessing(&replies[0], guess, max_tokens)) &&
           run(a, guessing(&replies[1], guess, max_tokens));
}

/* Says why the path is skipped, if the replies are too short for it. */
static bool lacks_tokens(const attempt *a, uint32_t needed) {
    uint32_t length = lks_reply_length(&a->prover->replies[0]);
    return length < needed && lks_skip(a->verdict, "the reply has %u tokens, not %u", length, needed);
}

/* Several workers divide the requests among their steps. With one, no request may have sat a step out. */
static bool run_in_shared_steps(const attempt *a, const lks_trial *trials, size_t count) {
    const lks_facts *facts = &a->prover->session->facts;
    const lks_comparison *c = &a->verdict->comparison;
    uint32_t prompt_rows = 0;
    for (size_t i = 0; i < count; i++)
        prompt_rows += trials[i].reference->n_prompt;
    if (!run_all(a, trials, count))
        return false;
    if (count == 1 || facts->n_computing > 1 ||
        c->steps <= c->longest_steps + (prompt_rows - 1) / facts->chunk)
        return true;
    return lks_skip(a->verdict, "the requests did not all share steps (%" PRIu64 " steps, not %u)", c->steps,
                    c->longest_steps);
}

/* Twice, the requests' blocks add up to `rows`: first half accepted, and then whole. */
static bool try_rows(const attempt *a, uint32_t rows, uint32_t count) {
    lks_trial trials[LKS_CROWD];
    for (uint32_t i = 0; i < count; i++) {
        uint8_t width = (uint8_t)((rows + i) / count - 1);
        lks_guess guess = {width, 2, {width / 2, width}};
        if (lacks_tokens(a, lks_guess_length(&guess)))
            return true;
        trials[i] = guessing(&a->prover->replies[(rows + i) % 2], guess, lks_guess_length(&guess));
    }
    return run_in_shared_steps(a, trials, count);
}

/* The prompts end 16 rows before the edge. Blocks end on it, start just before it and on it, and then reach
 * over it with rejected rows and with accepted ones. */
static bool try_edges(const attempt *a) {
    static const lks_guess guesses[] = {{WIDTH, 3, {14, 0, 15}}, {WIDTH, 4, {7, 3, 15, 15}}};
    lks_reference *shorts = a->prover->short_ones;
    if (shorts->n_prompt + WIDTH + 1 != LKS_CHECK_PART_KEYS)
        return lks_skip(a->verdict, "the sequence has %u tokens", shorts->n_rows);
    return run(a, guessing(&shorts[0], guesses[0], lks_guess_length(&guesses[0]))) &&
           run(a, guessing(&shorts[1], guesses[1], lks_guess_length(&guesses[1])));
}

static bool try_budgets(const attempt *a) {
    if (lacks_tokens(a, MOST_BUDGET + 1))
        return true;
    for (uint32_t budget = 1; budget <= MOST_BUDGET; budget++)
        if (!run(a, guessing(&a->prover->replies[budget % 2], always_right, budget)))
            return false;
    return true;
}

/* The length of the reply up to a token in its first block that has not come before, or 0. */
static uint32_t find_stop(const lks_reference *reference) {
    for (uint32_t at = LATEST_STOP; at > 0; at--) {
        const json_t *token = json_array_get(reference->ids, reference->n_prompt + at);
        uint32_t first = 0;
        while (!json_equal(json_array_get(reference->ids, reference->n_prompt + first), token))
            first++;
        if (first == at)
            return at + 1;
    }
    return 0;
}

static bool try_stops(const attempt *a) {
    if (lacks_tokens(a, WIDTH + 2))
        return true;
    for (size_t i = 0; i < LKS_COUNT(a->prover->replies); i++) {
        lks_reference *reference = &a->prover->replies[i];
        lks_trial trial = guessing(reference, always_right, find_stop(reference));
        trial.way.stops = true;
        if (trial.way.max_tokens > 0 && !run(a, trial))
            return false;
    }
    return a->verdict->comparison.rows > 0 || lks_skip(a->verdict, "the replies repeat one token");
}

static bool try_masks(const attempt *a) {
    static const lks_guess mixed = {WIDTH, 3, {7, 0, WIDTH}};
    const lks_reference *like = &a->prover->replies[1];
    if (!a->prover->session->facts.has_tokenizer)
        return lks_skip(a->verdict, "the model has no tokenizer");
    if (lacks_tokens(a, lks_guess_length(&mixed)))
        return true;
    lks_reference json = {.name = "JSON reply",
                          .n_prompt = like->n_prompt,
                          .n_rows = like->n_prompt + lks_guess_length(&mixed) - 1,
                          .sampled = true,
                          .is_json = true,
                          .seed = like->seed};
    bool ok = lks_reference_run(&json, a->prover->session, a->err)
                  ? run(a, guessing(&json, mixed, 0))
                  : a->err->code == LKS_EUNSUPPORTED && lks_skip(a->verdict, "%.200s", a->err->text);
    lks_reference_free(&json);
    return ok;
}

static bool try_crowd(const attempt *a) {
    lks_trial trials[LKS_CROWD];
    for (uint8_t i = 0; i < LKS_CROWD; i++)
        trials[i] = guessing(&a->prover->neighbours[i], (lks_guess){WIDTH, 2, {i % 7, 3}}, 0);
    trials[LKS_CROWD / 2] = guessing(&a->prover->replies[0], every_length, MOST_BUDGET);
    trials[LKS_CROWD - 1] = guessing(&a->prover->replies[1], always_right, MOST_BUDGET);
    return run_in_shared_steps(a, trials, LKS_CROWD);
}

/* Good guesses make it draft, and a stretch of bad ones makes it stop and start again. It never verifies
 * guesses that are always wrong, so only the whole path must have drafts. */
static bool try_controller(const attempt *a) {
    static const lks_guess lapsing = {LKS_AUTO_WIDTH, 12, {60}};
    lks_guess mixed = every_length;
    mixed.width = LKS_AUTO_WIDTH;
    lks_trial own = lks_own_drafter_trial(a->prover, false);
    own.way.guess.width = LKS_AUTO_WIDTH;
    return run(a, guessing(&a->prover->replies[0], lapsing, 0)) &&
           run(a, guessing(&a->prover->replies[1], mixed, PAGE)) &&
           (!a->prover->first.has_drafter || run(a, own)) &&
           (a->verdict->comparison.drafts.drafted > 0 ||
            lks_skip(a->verdict, "it found that no draft would pay"));
}

/* Rejected rows were written to the page and past its end before it filled. */
static bool try_hit(const attempt *a) {
    uint32_t edge = lks_hit_rows(&a->prover->first);
    if (lacks_tokens(a, edge == PAGE ? PAGE + WIDTH : edge))
        return true;
    lks_label salt = lks_prover_new_salt(a->prover);
    lks_trial trial = guessing(&a->prover->replies[0], every_length, edge + WIDTH);
    trial.way.salt = salt.text;
    if (!run(a, trial) || !lks_await_copies(a->prover->session, a->err))
        return false;
    trial.way.n_prompt = edge + 1;
    trial.way.max_tokens = WIDTH;
    return run(a, trial) && (a->verdict->comparison.cached_tokens == edge ||
                             lks_skip(a->verdict, "the page did not come from the cache"));
}

/* A drafter may be wrong every time, so the wider its blocks, the shorter the reply. */
lks_trial lks_own_drafter_trial(lks_prover *prover, bool sampled) {
    lks_reference *reference = prover->session->facts.drafter_has_weights ? prover->replies : prover->loops;
    return guessing(&reference[sampled], (lks_guess){.width = sampled ? 3 : WIDTH},
                    sampled || reference == prover->loops ? 2 * WRONG_TOKENS : WRONG_TOKENS);
}

bool lks_try_drafts(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err) {
    const attempt a = {prover, verdict, err};
    switch (path->method) {
    case LKS_BY_EVERY_LENGTH:
        return lacks_tokens(&a, lks_guess_length(&every_length)) ||
               run_both_replies(&a, every_length, lks_guess_length(&every_length));
    case LKS_BY_VERIFIED_ROWS:
        return try_rows(&a, path->verified_rows, path->requests);
    case LKS_BY_BLOCKS_AT_EDGES:
        return try_edges(&a);
    case LKS_BY_LONG_BLOCKS:
        return run(&a, guessing(&prover->long_one, (lks_guess){WIDTH, 3, {3, 0, WIDTH}}, 0));
    case LKS_BY_BUDGETS:
        return try_budgets(&a);
    case LKS_BY_STOPS:
        return try_stops(&a);
    case LKS_BY_WRONG_DRAFTS:
        return run_both_replies(&a, always_wrong, WRONG_TOKENS);
    case LKS_BY_MASKED_DRAFTS:
        return try_masks(&a);
    case LKS_BY_DRAFTING_CROWD:
        return try_crowd(&a);
    case LKS_BY_CONTROLLER:
        return try_controller(&a);
    case LKS_BY_HIT_ON_DRAFTS:
        return try_hit(&a);
    default:
        return run_for_any_drafts(&a, lks_own_drafter_trial(prover, false)) &&
               run_for_any_drafts(&a, lks_own_drafter_trial(prover, true));
    }
}
