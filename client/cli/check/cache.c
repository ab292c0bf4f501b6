/* The paths through the prefix cache. Each has a salt of its own, so it finds only what it has planted. */
#include "client/cli/check/prover.h"

#define PAGE LKS_CHECK_PAGE_ROWS
#define SETTLING_SECONDS 60 /* a daemon that serves others may never settle */
#define SHARERS 3
#define ROWS_BEFORE_PAGE_EDGE 27

typedef struct {
    lks_session *session;
    lks_verdict *verdict;
    lks_trial trial; /* as a real request, under the salt */
} attempt;

static bool has_copied(const lks_facts *facts) {
    return facts->pages_copying == 0;
}

bool lks_await_copies(lks_session *session, lks_error *err) {
    return lks_session_await(session, has_copied, SETTLING_SECONDS, err);
}

static bool has_written(const lks_facts *facts) {
    return facts->disk_is_ready && facts->pages_copying == 0 && facts->disk_pending == 0;
}

/* The most that a hit can cover. */
static uint32_t cacheable(const attempt *a) {
    uint32_t stride = lks_hit_rows(&a->session->facts);
    return (a->trial.reference->n_prompt - 1) / stride * stride;
}

static bool run(const attempt *a, const lks_trial *trials, size_t count, lks_error *err) {
    return lks_trials_run(trials, count, a->session, &a->verdict->comparison, err);
}

static bool expect_hit(const attempt *a, const lks_trial *trials, size_t count, uint32_t least,
                       lks_error *err) {
    uint64_t before = a->verdict->comparison.cached_tokens;
    if (!run(a, trials, count, err))
        return false;
    uint32_t cached = (uint32_t)(a->verdict->comparison.cached_tokens - before);
    return cached >= least || lks_skip(a->verdict, "%u tokens came from the cache, not %u", cached, least);
}

static bool plant(const attempt *a, uint32_t n_same, lks_error *err) {
    return lks_reference_plant(a->trial.reference, a->trial.reference->n_prompt, n_same, a->trial.way.salt,
                               a->session, err) &&
           lks_await_copies(a->session, err);
}

static bool try_miss(const attempt *a, lks_error *err) {
    uint64_t before = a->verdict->comparison.cached_tokens;
    if (!run(a, &a->trial, 1, err) || !lks_await_copies(a->session, err))
        return false;
    if (a->verdict->comparison.cached_tokens > before)
        return lks_fail(err, LKS_EINTERNAL,
                        "the daemon found cached tokens under a salt that it had never seen");
    return a->session->facts.pages_cached > 0 || lks_skip(a->verdict, "no page stayed in the cache");
}

static bool try_hit_on_reply(attempt *a, lks_error *err) {
    uint32_t stride = lks_hit_rows(&a->session->facts),
             edge = (a->trial.reference->n_prompt / stride + 1) * stride;
    if (edge >= a->trial.reference->n_rows)
        return lks_skip(a->verdict, "the reply fills no page");
    if (!run(a, &a->trial, 1, err) || !lks_await_copies(a->session, err))
        return false;
    a->trial.way.n_prompt = edge + 1;
    return expect_hit(a, &a->trial, 1, edge, err);
}

/* The cached prompt differs from inside the last page that could have been hit. */
static bool try_partial_hit(const attempt *a, lks_error *err) {
    uint32_t end = cacheable(a);
    if (end < 2 * PAGE)
        return lks_skip(a->verdict, "the prompt fills only one page");
    return plant(a, end - ROWS_BEFORE_PAGE_EDGE, err) && expect_hit(a, &a->trial, 1, end - PAGE, err);
}

static bool try_sharing(const attempt *a, lks_error *err) {
    if (a->session->facts.parallel < SHARERS)
        return lks_skip(a->verdict, "the daemon's --parallel is %u", a->session->facts.parallel);
    lks_trial trials[SHARERS] = {a->trial, a->trial, a->trial};
    return expect_hit(a, trials, SHARERS, cacheable(a), err);
}

/* Another sequence goes first and takes the slots that the prompt has just lost, which still hold its values.
 */
static bool try_tier(attempt *a, lks_reference *other, bool is_disk, lks_error *err) {
    const lks_facts *facts = &a->session->facts;
    if (!plant(a, UINT32_MAX, err) ||
        (is_disk && !lks_session_await(a->session, has_written, SETTLING_SECONDS, err)))
        return false;
    uint64_t before = is_disk ? facts->disk_read : facts->pages_reloaded;
    a->trial.way.from = is_disk ? "disk" : "arena";
    lks_trial trials[] = {{other, {.decodes = true, .last_row_only = true}}, a->trial};
    return expect_hit(a, trials, LKS_COUNT(trials), PAGE, err) &&
           ((is_disk ? facts->disk_read : facts->pages_reloaded) > before ||
            lks_skip(a->verdict, "no page came back from the %s", a->trial.way.from));
}

/* Several times with the cache to resume from, and then once in the reply without it. */
static bool try_preemption(const attempt *a, lks_error *err) {
    const lks_reference *reference = a->trial.reference;
    lks_trial trials[] = {a->trial, a->trial};
    trials[0].way.preempt = trials[0].way.chunk = reference->n_rows * 2 / 7;
    trials[1].way.preempt = (reference->n_prompt + reference->n_rows) / 2;
    trials[1].way.salt = NULL;
    for (size_t i = 0; i < LKS_COUNT(trials); i++) {
        uint64_t before = a->session->facts.preemptions;
        if (!run(a, &trials[i], 1, err))
            return false;
        if (a->session->facts.preemptions == before)
            return lks_skip(a->verdict, "the request was not preempted");
    }
    return true;
}

bool lks_try_cache(lks_prover *prover, lks_method method, lks_reference *reference, lks_verdict *verdict,
                   lks_error *err) {
    lks_label salt = lks_prover_new_salt(prover);
    attempt a = {
        prover->session, verdict, {reference, {.salt = salt.text, .decodes = true, .last_row_only = true}}};
    if (method == LKS_BY_PREEMPTION)
        return try_preemption(&a, err);
    if (method == LKS_BY_HIT_ON_REPLY)
        return try_hit_on_reply(&a, err);
    if (cacheable(&a) == 0)
        return lks_skip(verdict, "the prompt fills no page");
    switch (method) {
    case LKS_BY_MISS:
        return try_miss(&a, err);
    case LKS_BY_HIT:
        return plant(&a, UINT32_MAX, err) && expect_hit(&a, &a.trial, 1, cacheable(&a), err);
    case LKS_BY_PARTIAL_HIT:
        return try_partial_hit(&a, err);
    case LKS_BY_SHARING:
        return try_sharing(&a, err);
    default:
        return try_tier(&a, &prover->short_ones[!reference->sampled], method == LKS_BY_DISK, err);
    }
}
