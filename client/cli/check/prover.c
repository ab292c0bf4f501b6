#include "client/cli/check/prover.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/random.h>
#include <time.h>

/* A short sequence is a prompt of 240 tokens, so its decoding crosses the page and attention edges at 256. */
#define SHORT_ROWS 300
#define LONG_DECODED_ROWS 16
#define NEIGHBOUR_TOKENS 8
#define REPLY_PROMPT 3
#define REPLY_ROWS 139 /* room for blocks that accept 0 to 15 drafts */
#define LOOP_ROWS 42
/* Neighbours with a prompt of about this length cross their first page edge while they decode. */
#define NEAR_PAGE_EDGE 60

_Static_assert(NEIGHBOUR_TOKENS <= LKS_CHECK_LEAST_TOKENS, "a neighbour fits the shortest check");

static uint64_t divide_up(uint64_t a, uint64_t b) {
    return b ? (a + b - 1) / b : 0;
}

static lks_reference plan(const char *name, uint32_t n_rows, uint32_t decoded_rows, bool sampled,
                          uint64_t *seed) {
    *seed = (*seed ^ *seed >> 29) * UINT64_C(0x2545F4914F6CDD1D) + 1;
    lks_reference made = {
        .n_prompt = n_rows - decoded_rows, .n_rows = n_rows, .sampled = sampled, .seed = *seed};
    snprintf(made.name, sizeof made.name, "%s", name);
    return made;
}

static bool plan_neighbours(lks_prover *prover, uint64_t *seed, lks_error *err) {
    uint32_t count = prover->session->facts.parallel;
    if (!(prover->neighbours = calloc((size_t)count + 1, sizeof *prover->neighbours)))
        return lks_out_of_memory(err);
    for (uint32_t i = 0; i < count; i++) {
        uint32_t n_prompt = i < LKS_CROWD && i % 8 == 1 ? NEAR_PAGE_EDGE + i / 8 : 1 + i % 5;
        uint32_t n_rows = MIN(n_prompt + NEIGHBOUR_TOKENS - 1, prover->long_one.n_rows);
        char name[24];
        snprintf(name, sizeof name, "neighbour %u", i);
        prover->neighbours[prover->n_neighbours++] =
            plan(name, n_rows, NEIGHBOUR_TOKENS - 1, i % 3 == 0, seed);
    }
    return true;
}

static bool run_replies(lks_prover *prover, uint64_t *seed, lks_error *err) {
    static const char *const names[2][2] = {{"greedy reply", "sampled reply"},
                                            {"greedy loop", "sampled loop"}};
    for (size_t i = 0; i < 4; i++) {
        bool loops = i / 2, sampled = i % 2;
        uint32_t n_rows = MIN(loops ? LOOP_ROWS : REPLY_ROWS, prover->long_one.n_rows);
        lks_reference *reference = &(loops ? prover->loops : prover->replies)[sampled];
        *reference = plan(names[loops][sampled], n_rows, n_rows - REPLY_PROMPT, sampled, seed);
        reference->loops = loops;
        if (!lks_reference_run(reference, prover->session, err))
            return false;
    }
    return true;
}

/* Logits that are all NaN are equal along every path, and prove nothing. */
static bool check_alive(const lks_reference *reference, lks_error *err) {
    for (uint32_t row = 2; row < reference->n_rows; row++)
        if (!json_equal(json_array_get(reference->digests, row), json_array_get(reference->digests, 1)))
            return true;
    return lks_fail(err, LKS_EFORMAT,
                    "the model gives the same logits at every position: its weights are damaged");
}

bool lks_prover_open(lks_prover *prover, lks_session *session, const lks_options *flags, uint32_t n_rows,
                     lks_error *err) {
    uint32_t short_rows = MIN(n_rows, SHORT_ROWS);
    uint64_t seed = flags->seed < 0 ? 0 : (uint64_t)flags->seed;
    *prover = (lks_prover){.session = session,
                           .flags = *flags,
                           .first_status = json_incref(session->status),
                           .first = session->facts};
    if (getrandom(&prover->salt, sizeof prover->salt, 0) < 0)
        prover->salt = (uint64_t)time(NULL) << 20;
    prover->long_one = plan("long", n_rows, MIN(LONG_DECODED_ROWS, n_rows / 2), false, &seed);
    prover->short_ones[0] = plan("greedy", short_rows, short_rows / 5, false, &seed);
    prover->short_ones[1] = plan("sampled", short_rows, short_rows / 5, true, &seed);
    return plan_neighbours(prover, &seed, err) && lks_reference_run(&prover->short_ones[0], session, err) &&
           check_alive(&prover->short_ones[0], err) &&
           lks_reference_run(&prover->short_ones[1], session, err) &&
           lks_reference_run(&prover->long_one, session, err) && run_replies(prover, &seed, err);
}

lks_label lks_prover_new_salt(lks_prover *prover) {
    lks_label salt;
    snprintf(salt.text, sizeof salt.text, "check %016" PRIx64, prover->salt++);
    return salt;
}

bool lks_prover_wants_long_one(const lks_prover *prover, const lks_path *path) {
    return path->subject == LKS_ON_LONG || path->subject == LKS_ON_BOTH ||
           (path->subject == LKS_ON_SHORT && prover->flags.full);
}

/* The fewest steps that the trials can take if no two ever share one. */
static uint64_t steps_apart(const lks_trial *trials, size_t count) {
    uint64_t steps = 0;
    for (size_t i = 0; i < count; i++) {
        const lks_reference *reference = trials[i].reference;
        steps += (trials[i].way.chunk ? divide_up(reference->n_prompt, trials[i].way.chunk) : 1) +
                 reference->n_rows - reference->n_prompt;
    }
    return steps;
}

/* The most steps that the trials can take if none waits for another to finish. For neighbours alone, whose
 * prompts fit one step, it is so few that some step must have held a decoding row of each. */
static uint64_t steps_together(const lks_trial *trials, size_t count, uint32_t daemon_chunk) {
    uint64_t prompt_rows = 0, longest = 0;
    for (size_t i = 0; i < count; i++) {
        const lks_reference *reference = trials[i].reference;
        uint64_t steps =
            divide_up(reference->n_prompt, trials[i].way.chunk) + reference->n_rows - reference->n_prompt;
        longest = steps > longest ? steps : longest;
        prompt_rows += reference->n_prompt;
    }
    return divide_up(prompt_rows, daemon_chunk) + longest + NEIGHBOUR_TOKENS - 3;
}

/* Runs the subject, if there is one, in the middle of the path's neighbours. */
static bool try_together(lks_prover *prover, const lks_trial *subject, uint32_t count, lks_verdict *verdict,
                         lks_error *err) {
    lks_trial *trials = calloc(count, sizeof *trials);
    if (!trials)
        return lks_out_of_memory(err);
    uint32_t shift = prover->turn++; /* so that a neighbour does not get the pages that it had before */
    for (uint32_t i = 0; i < count; i++)
        trials[i] = (lks_trial){&prover->neighbours[(i + shift) % count], {.decodes = true}};
    if (subject)
        trials[subject->way.chunk ? count / 2 : count - 1] = *subject;
    uint64_t steps_before = verdict->comparison.steps;
    bool ok = lks_trials_run(trials, count, prover->session, &verdict->comparison, err);
    const lks_facts *facts = &prover->session->facts;
    uint64_t steps = verdict->comparison.steps - steps_before;
    /* Several workers divide the requests among lanes and stages, so only some are meant to share a step. */
    bool shared = facts->n_computing > 1
                      ? steps < steps_apart(trials, count)
                      : facts->largest_batch >= count && steps <= steps_together(trials, count, facts->chunk);
    free(trials);
    return ok && (shared || lks_skip(verdict,
                                     "the requests did not all share steps (%" PRIu64
                                     " steps, batches of up to %" PRIu64 ")",
                                     steps, facts->largest_batch));
}

static bool try_subject(lks_prover *prover, const lks_path *path, lks_reference *reference,
                        lks_verdict *verdict, lks_error *err) {
    if (path->method != LKS_BY_WAY)
        return lks_try_cache(prover, path->method, reference, verdict, err);
    lks_trial trial = {reference, path->way};
    const lks_facts *facts = &prover->session->facts;
    trial.way.chunk = MIN(trial.way.chunk, facts->chunk);
    trial.way.threads = MIN(trial.way.threads, facts->threads);
    if (path->requests > 0)
        return try_together(prover, &trial, path->requests, verdict, err);
    return lks_trials_run(&trial, 1, prover->session, &verdict->comparison, err);
}

static lks_reference *choose_short_one(lks_prover *prover, lks_subject subject) {
    if (subject == LKS_ON_GREEDY || subject == LKS_ON_SAMPLED)
        return &prover->short_ones[subject == LKS_ON_SAMPLED];
    return &prover->short_ones[prover->turn++ % 2];
}

static bool try_path(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err) {
    const lks_facts *facts = &prover->session->facts;
    if (!lks_path_applies(path, &prover->first, prover->long_one.n_rows, &verdict->skipped))
        return true;
    if (path->method >= LKS_BY_KILLING && !prover->flags.model)
        return lks_skip(verdict, "it needs a daemon of its own, not --connect");
    if (path->method == LKS_BY_REJECTIONS)
        return lks_try_rejections(prover, verdict, err);
    if (path->method == LKS_BY_PARTINGS)
        return lks_try_partings(prover, verdict, err);
    if (path->method == LKS_BY_FORK)
        return lks_try_fork(prover, verdict, err);
    if (path->method == LKS_BY_KILLING)
        return lks_try_killing(prover, verdict, err);
    if (path->method == LKS_BY_CONTEXT_END)
        return lks_try_context_end(prover, verdict, err);
    if (path->method == LKS_BY_RESTART)
        return lks_try_restart(prover, verdict, err);
    if (path->method >= LKS_BY_HALF_CACHE)
        return lks_try_experts(prover, path, verdict, err);
    if (path->method > LKS_BY_RESTART)
        return lks_try_layout(prover, path, verdict, err);
    if (path->method > LKS_BY_WAY && path->method < LKS_BY_MISS)
        return lks_try_drafts(prover, path, verdict, err);
    lks_subject subject = path->subject;
    if (subject == LKS_ON_NEIGHBOURS)
        return try_together(prover, NULL, path->requests, verdict, err);

    uint64_t reloaded_before = facts->pages_reloaded;
    if (subject != LKS_ON_LONG && !try_subject(prover, path, choose_short_one(prover, subject), verdict, err))
        return false;
    if (lks_prover_wants_long_one(prover, path) &&
        !try_subject(prover, path, &prover->long_one, verdict, err))
        return false;
    return !path->way.reload || facts->pages_reloaded != reloaded_before ||
           lks_skip(verdict, "no page came back from the arena");
}

bool lks_prover_try(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err) {
    *verdict = (lks_verdict){0};
    const lks_draft_tally *missing = &verdict->comparison.missing_drafts;
    if (!try_path(prover, path, verdict, err))
        return false;
    return *verdict->skipped.text || (missing->drafted == 0 && missing->accepted == 0) ||
           lks_skip(verdict,
                    "%" PRIu64 " fewer drafts were verified, and %" PRIu64 " fewer accepted, than planned",
                    missing->drafted, missing->accepted);
}

void lks_prover_close(lks_prover *prover) {
    lks_reference_free(&prover->long_one);
    for (size_t i = 0; i < 2; i++) {
        lks_reference_free(&prover->short_ones[i]);
        lks_reference_free(&prover->replies[i]);
        lks_reference_free(&prover->loops[i]);
    }
    for (uint32_t i = 0; i < prover->n_neighbours; i++)
        lks_reference_free(&prover->neighbours[i]);
    free(prover->neighbours);
    json_decref(prover->first_status);
}
