/* Kills the workers of a private daemon in the middle of a stream. Digests come only at a request's end, so
 * this path streams whole rows and hashes them itself. */
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <xxhash.h>

#include "client/cli/check/prover.h"

/* More than the daemon and the socket buffer, so a request with this much unread cannot have ended. */
#define UNREAD_BYTES (1u << 20)
#define CHUNK 16
#define RESTART_SECONDS 600

typedef struct {
    lks_session *session;
    const lks_reference *reference;
    lks_comparison *comparison;
    uint32_t fatal_row;
    bool was_running; /* still, once the workers were dead */
} watch;

static bool kill_workers(watch *w, lks_error *err) {
    const json_t *workers = json_object_get(w->session->status, "workers");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        pid_t pid = (pid_t)lks_json_count(json_array_get(workers, i), "pid");
        if (pid > 0)
            kill(pid, SIGKILL);
    }
    bool ok = lks_session_refresh(w->session, err);
    w->was_running = w->session->facts.requests > 0;
    return ok;
}

static bool take_row(void *context, const lks_logits_row *row, lks_error *err) {
    watch *w = context;
    char digest[17];
    snprintf(digest, sizeof digest, "%016" PRIx64,
             (uint64_t)XXH3_64bits(row->logits, row->vocabulary * sizeof(float)));
    const char *wanted = json_string_value(json_array_get(w->reference->digests, row->index));
    if (!w->comparison->culprit && (!wanted || strcmp(digest, wanted) != 0)) {
        w->comparison->culprit = w->reference;
        w->comparison->position = (uint32_t)row->index;
    }
    w->comparison->rows++;
    return row->index != w->fatal_row || (lks_session_refresh(w->session, err) && kill_workers(w, err));
}

static bool has_recovered(const lks_facts *facts) {
    return facts->all_ready;
}

bool lks_try_killing(lks_prover *prover, lks_verdict *verdict, lks_error *err) {
    lks_session *session = prover->session;
    const lks_facts *facts = &session->facts;
    /* As the reply starts if its rows are large enough, and otherwise earlier. */
    uint32_t rows_left = UNREAD_BYTES / sizeof(float) / facts->vocabulary + 3 * CHUNK;
    lks_reference *reference =
        rows_left < prover->short_ones[1].n_rows ? &prover->short_ones[1] : &prover->long_one;
    uint32_t latest = reference->n_rows > rows_left ? reference->n_rows - rows_left : 0;
    watch w = {session, reference, &verdict->comparison,
               latest < reference->n_prompt ? latest : reference->n_prompt, false};
    if (!lks_session_refresh(session, err))
        return false;
    lks_facts before = *facts;
    lks_log(LKS_LOG_INFO, "killing the workers on purpose");
    json_t *sequence =
        lks_trial_describe(&(lks_trial){reference, {.chunk = CHUNK, .decodes = true}}, facts->vocabulary);
    bool ok = sequence ? lks_logits(session->channel, sequence, take_row, &w, err) : lks_out_of_memory(err);
    json_decref(sequence);
    if (!ok || !lks_session_await(session, has_recovered, RESTART_SECONDS, err))
        return false;
    verdict->comparison.steps = facts->steps - before.steps;
    if (verdict->comparison.rows != reference->n_rows)
        return lks_fail(err, LKS_EINTERNAL, "the daemon returned %" PRIu64 " rows, not %u",
                        verdict->comparison.rows, reference->n_rows);
    return (w.was_running && facts->restarts > before.restarts) ||
           lks_skip(verdict, "the request had ended before the kill");
}
