/* The paths on which experts stream. A cold path starts a daemon, and the paths after it use that one. */
#include <sys/param.h>

#include "client/cli/check/prover.h"
#include "client/cli/daemon_flags.h"

/* Every token may read gigabytes, so the replies are short. */
#define REPLY_TOKENS 4
#define DRAFTED_TOKENS 12
#define MOST_RAM ((uint64_t)2 << 30)

/* The references may have streamed too. Then half of their cache is sure to fit. */
static uint64_t cache_for(const lks_facts *first, bool is_smallest) {
    uint64_t held =
        first->expert_cache ? first->expert_cache : first->expert_bytes / MAX(first->n_computing, 1);
    return is_smallest ? first->least_expert_cache : MAX(held / 2, first->least_expert_cache);
}

static bool start_daemon(lks_prover *prover, bool is_smallest, lks_error *err) {
    uint64_t cache = cache_for(&prover->first, is_smallest);
    lks_options flags;
    if (!lks_inherit_flags(prover, &flags, err))
        return false;
    lks_override_number(&flags, "expert-cache", cache);
    if (prover->first.own_memory)
        lks_override_number(&flags, "expert-ram", MIN(cache, MOST_RAM));
    return lks_replace_daemon(prover, &flags, err);
}

static bool run_trials(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err) {
    lks_way way = path->way;
    way.decodes = true;
    way.max_tokens = REPLY_TOKENS;
    lks_trial trials[] = {{&prover->replies[0], way},    {&prover->replies[0], way},
                          {&prover->replies[1], way},    {&prover->short_ones[prover->turn++ % 2], way},
                          {&prover->neighbours[0], way}, {&prover->long_one, way}};
    trials[0].way.n_prompt = MIN(9, prover->replies[0].n_rows);
    trials[1].way.n_prompt = MIN(10, prover->replies[0].n_rows);
    trials[2].way.max_tokens = DRAFTED_TOKENS;
    trials[2].way.guess = (lks_guess){7, 3, {2, 7, 0}};
    for (size_t i = 0; i < LKS_COUNT(trials); i++) {
        bool is_wanted = trials[i].reference != &prover->long_one || lks_prover_wants_long_one(prover, path);
        if (is_wanted && trials[i].reference->digests &&
            !lks_trials_run(&trials[i], 1, prover->session, &verdict->comparison, err))
            return false;
    }
    return true;
}

bool lks_try_experts(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err) {
    lks_session *session = prover->session;
    if (path->way.cold_experts && !start_daemon(prover, path->method == LKS_BY_SMALLEST_CACHE, err))
        return err->code == LKS_ENOMEM ? lks_skip(verdict, "%.255s", err->text)
                                       : lks_fail(err, err->code, "%s: %s", path->name, err->text);
    if (!session->status || !session->facts.expert_cache)
        return lks_skip(verdict, "no daemon streams its experts");
    uint64_t misses = session->facts.expert_misses;
    return run_trials(prover, path, verdict, err) &&
           (session->facts.restarts == 0 || lks_fail(err, LKS_EINTERNAL, "%s: a worker died", path->name)) &&
           (session->facts.expert_misses > misses ||
            lks_skip(verdict, "no expert was missing from the cache"));
}
