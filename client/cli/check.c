#include <inttypes.h>

#include "client/cli/check/devices.h"
#include "client/cli/commands.h"
#include "client/cli/daemon_flags.h"

#define DEFAULT_TOKENS 2100
#define SELECTING_TOKENS 900 /* so many that attention leaves out a good share of its rows */
#define DEFAULT_PARALLEL 129 /* room for batches on both sides of a threshold at 128 rows */
#define LEAST_CHUNK 1024     /* room for the prompts of such a batch in one step */

static bool try_paths(lks_prover *prover, const lks_options *options, lks_error *err) {
    lks_report report;
    bool ok = lks_report_open(&report, options->json, err) &&
              lks_report_paths(&report, prover, options->chunk, NULL, err) &&
              (!options->compare || lks_compare_devices(prover, &report, err)) &&
              lks_report_conclude(&report, prover, err);
    lks_report_close(&report);
    return ok;
}

/* The context must also hold the token that the last row samples. */
static bool fit_context(const lks_facts *facts, uint32_t *tokens, lks_error *err) {
    if (facts->context <= LKS_CHECK_LEAST_TOKENS)
        return lks_fail(err, LKS_ECONTEXT, "the check needs a context of %d tokens, and has %" PRIu32,
                        LKS_CHECK_LEAST_TOKENS + 1, facts->context);
    if (*tokens >= facts->context) {
        lks_log(LKS_LOG_WARN,
                "the context is %" PRIu32 " tokens, so the sequence has %" PRIu32 " and not %" PRIu32,
                facts->context, facts->context - 1, *tokens);
        *tokens = facts->context - 1;
    }
    return true;
}

bool lks_command_check(const lks_options *options, lks_error *err) {
    uint32_t tokens = options->tokens ? options->tokens : DEFAULT_TOKENS;
    lks_options flags = *options;
    lks_override_number(&flags, "chunk", tokens > LEAST_CHUNK ? tokens : LEAST_CHUNK);
    if (!options->max_parallel)
        lks_override_number(&flags, "max-parallel", DEFAULT_PARALLEL);
    /* The check's pages must not push the user's out of their folder. */
    flags.kv_dir = NULL;
    flags.kv_dir_size = 0;
    lks_withdraw_flag(&flags, "kv-dir");
    lks_withdraw_flag(&flags, "kv-dir-size");

    lks_session session;
    lks_prover prover = {0};
    bool ok = lks_session_open(&session, &flags, err);
    if (ok && !options->tokens && session.facts.selects_from + SELECTING_TOKENS > tokens)
        tokens = session.facts.selects_from + SELECTING_TOKENS;
    ok = ok && fit_context(&session.facts, &tokens, err);
    if (ok)
        lks_log(LKS_LOG_INFO, "checking %s on %s; first, %" PRIu32 " tokens one by one",
                session.facts.name.text, session.facts.devices.text, tokens);
    ok = ok && lks_prover_open(&prover, &session, &flags, tokens, err) && try_paths(&prover, options, err);
    lks_prover_close(&prover);
    lks_session_close(&session);
    return ok;
}
