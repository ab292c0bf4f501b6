/* The paths that need other daemons than the first: a restart, and the layouts. One daemon runs at a time. */
#include <string.h>

#include "client/cli/check/prover.h"
#include "client/cli/daemon_flags.h"

#define HASHING_SECONDS 3600
#define SPARE_DISK_BYTES ((uint64_t)16 << 20)
#define DISK_CHECKPOINTS 16
#define PARALLEL 8
#define NARROW_CHUNK 37 /* so that a short prompt keeps every stage busy */
#define WIDE_CHUNK 500
#define DRAFTED_TOKENS 24

bool lks_inherit_flags(const lks_prover *prover, lks_options *flags, lks_error *err) {
    *flags = prover->flags;
    flags->command = LKS_COMMAND_DAEMON;
    flags->model = lks_json_text(json_object_get(prover->first_status, "model"), "path");
    lks_override_number(flags, "ctx", prover->long_one.n_rows + 1);
    lks_override_number(flags, "parallel",
                        prover->first.parallel < PARALLEL ? prover->first.parallel : PARALLEL);
    return lks_options_set(flags, "name", prover->flags.model, err);
}

bool lks_replace_daemon(lks_prover *prover, const lks_options *flags, lks_error *err) {
    lks_session_close(prover->session);
    return lks_session_open(prover->session, flags, err);
}

/* ---- The context's end inside a block ---- */

/* The replies fill the context, one through whole blocks and one through blocks that are mostly rejected. */
bool lks_try_context_end(lks_prover *prover, lks_verdict *verdict, lks_error *err) {
    lks_reference *replies = prover->replies;
    uint32_t n_prompt = replies->n_rows > DRAFTED_TOKENS ? replies->n_rows - DRAFTED_TOKENS / 2 : 0;
    lks_trial trials[] = {
        {&replies[0],
         {.n_prompt = n_prompt, .decodes = true, .last_row_only = true, .guess = {15, 2, {0, 2}}}},
        {&replies[1], {.decodes = true, .last_row_only = true, .guess = {15, 1, {LKS_ALWAYS_RIGHT}}}},
    };
    lks_options flags;
    if (!lks_inherit_flags(prover, &flags, err))
        return false;
    lks_override_number(&flags, "ctx", replies->n_rows + 1);
    return lks_replace_daemon(prover, &flags, err) &&
           lks_trials_run(&trials[0], 1, prover->session, &verdict->comparison, err) &&
           lks_trials_run(&trials[1], 1, prover->session, &verdict->comparison, err);
}

/* ---- From disk after a restart ---- */

static bool has_disk_ready(const lks_facts *facts) {
    return facts->disk_is_ready;
}

static bool restart(lks_prover *prover, const lks_options *flags, lks_error *err) {
    return lks_replace_daemon(prover, flags, err) &&
           lks_session_await(prover->session, has_disk_ready, HASHING_SECONDS, err);
}

static bool run_across_restart(lks_prover *prover, const char *folder, lks_verdict *verdict, lks_error *err) {
    lks_reference *reference = prover->flags.full ? &prover->long_one : &prover->short_ones[1];
    if (reference->n_prompt <= lks_hit_rows(&prover->first))
        return lks_skip(verdict, "the prompt fills no page");
    lks_options flags;
    if (!lks_inherit_flags(prover, &flags, err) || !lks_options_set(&flags, "kv-dir", folder, err))
        return false;
    lks_override_number(&flags, "kv-dir-size",
                        2 * prover->first.kv_bytes_per_token * reference->n_rows +
                            DISK_CHECKPOINTS * prover->first.checkpoint_bytes + SPARE_DISK_BYTES);
    lks_label salt = lks_prover_new_salt(prover);
    lks_trial trial = {reference, {.salt = salt.text, .decodes = true, .last_row_only = true}};
    lks_session *session = prover->session;
    return restart(prover, &flags, err) &&
           lks_reference_plant(reference, reference->n_prompt, UINT32_MAX, salt.text, session, err) &&
           restart(prover, &flags, err) && lks_trials_run(&trial, 1, session, &verdict->comparison, err) &&
           ((verdict->comparison.cached_tokens > 0 && session->facts.disk_read > 0) ||
            lks_skip(verdict, "no page came back from the disk"));
}

bool lks_try_restart(lks_prover *prover, lks_verdict *verdict, lks_error *err) {
    char folder[LKS_SOCKET_PATH_BYTES];
    if (!lks_private_folder(folder, sizeof folder, err))
        return false;
    bool ok = run_across_restart(prover, folder, verdict, err);
    lks_session_close(prover->session);
    lks_remove_folder(folder);
    return ok;
}

/* ---- Layouts ---- */

typedef struct {
    const char *names[LKS_MAX_WORKERS], *math;
    uint32_t count;
} device_list;

static bool same_text(const json_t *a, const json_t *b, const char *key) {
    return strcmp(lks_json_text(a, key), lks_json_text(b, key)) == 0;
}

/* The distinct devices that computed the references, or the only one twice. False if their bits differ. */
static bool list_devices(const json_t *workers, device_list *devices) {
    const json_t *first = NULL;
    *devices = (device_list){0};
    for (size_t i = 0; i < json_array_size(workers) && i < LKS_MAX_WORKERS; i++) {
        const json_t *worker = json_array_get(workers, i);
        if (json_array_size(json_object_get(worker, "layers")) == 0)
            continue;
        first = first ? first : worker;
        devices->math = lks_json_text(first, "math");
        if (!same_text(worker, first, "math") ||
            (strcmp(devices->math, "portable") != 0 && !same_text(worker, first, "architecture")))
            return false;
        uint32_t at = 0;
        while (at < devices->count && strcmp(devices->names[at], lks_json_text(worker, "device")) != 0)
            at++;
        if (at == devices->count)
            devices->names[devices->count++] = lks_json_text(worker, "device");
    }
    if (devices->count == 1)
        devices->names[devices->count++] = devices->names[0];
    return devices->count > 0;
}

static bool lay_out(lks_options *flags, lks_method method, const device_list *devices, uint32_t n_layers,
                    lks_error *err) {
    flags->workers.count = 0;
    uint32_t count = method == LKS_BY_SELF_DRAFTING ? 1 : method == LKS_BY_DRAFT_WORKER ? 2 : devices->count;
    for (uint32_t i = 0; i < count; i++) {
        char detail[40] = "", worker[80];
        if (method == LKS_BY_SPLIT)
            snprintf(detail, sizeof detail, ",layers=%u-%u", n_layers * i / devices->count,
                     n_layers * (i + 1) / devices->count - 1);
        else if (method == LKS_BY_AUTO_SPLIT)
            snprintf(detail, sizeof detail, ",layers=auto");
        else if (method == LKS_BY_ROLES)
            snprintf(detail, sizeof detail, ",roles=%s+draft", i == 0 ? "prefill" : "verify");
        else if (method == LKS_BY_DRAFT_WORKER)
            snprintf(detail, sizeof detail, ",roles=%s", i == 0 ? "prefill+verify" : "draft");
        snprintf(worker, sizeof worker, "%s%s", devices->names[i], detail);
        if (!lks_options_set(flags, "worker", worker, err))
            return false;
    }
    return lks_options_set(flags, "math", devices->math, err);
}

bool lks_check_workers(const lks_session *session, lks_verdict *verdict, lks_error *err) {
    if (session->facts.restarts > 0)
        return lks_fail(err, LKS_EINTERNAL, "a worker died");
    const json_t *workers = json_object_get(session->status, "workers");
    for (size_t i = 0; i < json_array_size(workers); i++)
        if (lks_json_count(json_array_get(workers, i), "steps") == 0)
            return lks_skip(verdict, "worker %zu took no step", i);
    return true;
}

/* The first reply takes the drafter itself to the end of the context, after a prompt that it has to read. */
static bool run_drafter(lks_prover *prover, lks_reference *reference, lks_verdict *verdict, lks_error *err) {
    uint32_t n_prompt = reference->n_rows > DRAFTED_TOKENS ? reference->n_rows - DRAFTED_TOKENS / 2 : 0;
    lks_trial trials[] = {
        {reference, {.n_prompt = n_prompt, .decodes = true, .last_row_only = true, .guess.width = 7}},
        lks_own_drafter_trial(prover, true),
    };
    return lks_trials_run(trials, LKS_COUNT(trials), prover->session, &verdict->comparison, err) &&
           lks_check_workers(prover->session, verdict, err) &&
           (verdict->comparison.drafts.drafted > 0 || lks_skip(verdict, "nothing was drafted"));
}

/* Enough requests at once for every lane to get some: with every row and without, through the cache and past
 * it, with drafts and without. */
static bool run_layout(lks_prover *prover, const lks_path *path, uint32_t n_workers, lks_verdict *verdict,
                       lks_error *err) {
    lks_label salt = lks_prover_new_salt(prover);
    lks_trial trials[5 + LKS_MAX_WORKERS] = {
        {&prover->short_ones[0], {.chunk = NARROW_CHUNK, .decodes = true}},
        {&prover->short_ones[1], {.salt = salt.text, .decodes = true, .last_row_only = true}},
        {&prover->replies[0], {.decodes = true, .max_tokens = DRAFTED_TOKENS, .guess = {7, 3, {2, 7, 0}}}},
    };
    size_t count = 3;
    if (prover->first.has_drafter)
        trials[count++] = lks_own_drafter_trial(prover, true);
    if (lks_prover_wants_long_one(prover, path))
        trials[count++] = (lks_trial){&prover->long_one, {.chunk = WIDE_CHUNK, .decodes = true}};
    for (uint32_t i = 0; i < prover->n_neighbours && i < n_workers; i++)
        if (prover->neighbours[i].digests) /* Another's reference would be this layout's own work. */
            trials[count++] = (lks_trial){&prover->neighbours[i], {.decodes = true}};
    return lks_trials_run(trials, count, prover->session, &verdict->comparison, err) &&
           lks_check_workers(prover->session, verdict, err);
}

bool lks_try_layout(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err) {
    device_list devices;
    uint32_t n_layers = prover->first.layers;
    if (!list_devices(json_object_get(prover->first_status, "workers"), &devices))
        return lks_skip(verdict, "the workers' arithmetics differ, so another layout has other bits");
    if ((path->method == LKS_BY_SPLIT || path->method == LKS_BY_AUTO_SPLIT) && n_layers < devices.count)
        return lks_skip(verdict, "the model has too few layers for %u workers", devices.count);
    lks_options flags;
    if (!lks_inherit_flags(prover, &flags, err) || !lay_out(&flags, path->method, &devices, n_layers, err))
        return false;
    bool drafts_itself = path->method == LKS_BY_SELF_DRAFTING;
    bool is_for_drafter = drafts_itself || path->method == LKS_BY_DRAFT_WORKER;
    lks_reference *to_the_end = prover->flags.full ? &prover->long_one : &prover->replies[0];
    if (is_for_drafter)
        lks_override_number(&flags, "ctx", to_the_end->n_rows + 1);
    if (drafts_itself && !lks_options_set(&flags, "draft", flags.model, err))
        return false;
    bool started = lks_replace_daemon(prover, &flags, err);
    if (!started && (err->code == LKS_ENOMEM || (drafts_itself && err->code == LKS_EUNSUPPORTED)))
        return lks_skip(verdict, "%.255s", err->text);
    return (started && (is_for_drafter ? run_drafter(prover, to_the_end, verdict, err)
                                       : run_layout(prover, path, devices.count, verdict, err))) ||
           lks_fail(err, err->code, "%s: %s", path->name, err->text);
}
