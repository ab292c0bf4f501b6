#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/check/prover.h"
#include "client/cli/commands.h"

#define DEFAULT_TOKENS 2100
#define SELECTING_TOKENS 900 /* so many that attention leaves out a good share of its rows */
#define DEFAULT_PARALLEL 129 /* room for batches on both sides of a threshold at 128 rows */
#define LEAST_CHUNK 1024     /* room for the prompts of such a batch in one step */

typedef enum { EQUAL, DIFFERENT, SKIPPED, N_RESULTS } result;

static const char *const result_names[N_RESULTS] = {"equal", "different", "skipped"};

typedef struct {
    json_t *paths; /* NULL when lines are printed instead */
    unsigned counts[N_RESULTS];
} report;

static void print_work(const lks_comparison *c) {
    printf("%" PRIu64 " rows in %" PRIu64 " step%s", c->rows, c->steps, c->steps == 1 ? "" : "s");
    if (c->cached_tokens > 0)
        printf(", after %" PRIu64 " cached", c->cached_tokens);
    if (c->drafts.drafted > 0)
        printf(", %" PRIu64 " of %" PRIu64 " drafts accepted", c->drafts.accepted, c->drafts.drafted);
    putchar('\n');
}

static void print_verdict(const lks_path *path, const lks_verdict *verdict, result outcome) {
    const lks_comparison *c = &verdict->comparison;
    printf("%-9s  %-38s  ", outcome == DIFFERENT ? "DIFFERENT" : result_names[outcome], path->name);
    if (outcome == DIFFERENT)
        printf("first at position %" PRIu32 " of sequence '%s'%s\n", c->position, c->culprit->name,
               c->in_sampling ? ", in the sampled token" : "");
    else if (outcome == SKIPPED)
        puts(verdict->skipped.text);
    else
        print_work(c);
}

static bool record(report *r, const lks_path *path, const lks_verdict *verdict, lks_error *err) {
    const lks_comparison *c = &verdict->comparison;
    result outcome = c->culprit ? DIFFERENT : *verdict->skipped.text ? SKIPPED : EQUAL;
    r->counts[outcome]++;
    if (!r->paths) {
        print_verdict(path, verdict, outcome);
        return lks_flush_output(err);
    }
    json_t *entry = json_pack("{sssssIsIsIsIsI}", "name", path->name, "result", result_names[outcome], "rows",
                              (json_int_t)c->rows, "steps", (json_int_t)c->steps, "cached_tokens",
                              (json_int_t)c->cached_tokens, "drafted", (json_int_t)c->drafts.drafted,
                              "accepted", (json_int_t)c->drafts.accepted);
    if (json_array_append_new(r->paths, entry) != 0)
        return lks_out_of_memory(err);
    if (outcome == DIFFERENT)
        return lks_json_set(entry, "first_difference",
                            json_pack("{sssIss}", "sequence", c->culprit->name, "position",
                                      (json_int_t)c->position, "in", c->in_sampling ? "token" : "logits"),
                            err);
    return outcome == EQUAL || lks_json_set(entry, "reason", json_string(verdict->skipped.text), err);
}

static bool conclude(const report *r, const lks_prover *prover, lks_error *err) {
    if (r->paths) {
        json_t *all =
            json_pack("{sbsssOsIsO}", "exact", r->counts[DIFFERENT] == 0, "model", prover->first.name.text,
                      "workers", json_object_get(prover->first_status, "workers"), "tokens",
                      (json_int_t)prover->long_one.n_rows, "paths", r->paths);
        if (!all)
            return lks_out_of_memory(err);
        lks_print_json(all);
        json_decref(all);
    } else {
        printf("%u paths equal, %u different, %u skipped\n", r->counts[EQUAL], r->counts[DIFFERENT],
               r->counts[SKIPPED]);
    }
    return lks_flush_output(err) &&
           (r->counts[DIFFERENT] == 0 ||
            lks_fail(err, LKS_EINTERNAL, "%u of %u paths differ from token-by-token decoding",
                     r->counts[DIFFERENT], r->counts[DIFFERENT] + r->counts[EQUAL]));
}

static bool try_paths(lks_prover *prover, const lks_options *options, lks_error *err) {
    lks_paths *paths = malloc(sizeof *paths);
    report r = {.paths = options->json ? json_array() : NULL};
    bool ok = (paths && (r.paths || !options->json)) || lks_out_of_memory(err);
    if (ok)
        lks_paths_list(paths, &prover->first, options->chunk, options->model != NULL);
    for (size_t i = 0; ok && i < paths->count; i++) {
        lks_verdict verdict;
        ok = lks_prover_try(prover, &paths->items[i], &verdict, err) &&
             record(&r, &paths->items[i], &verdict, err);
    }
    ok = ok && conclude(&r, prover, err);
    json_decref(r.paths);
    free(paths);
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
    lks_override_count(&flags, "chunk", tokens > LEAST_CHUNK ? tokens : LEAST_CHUNK);
    if (!options->parallel)
        lks_override_count(&flags, "parallel", DEFAULT_PARALLEL);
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
