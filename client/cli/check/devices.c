/* A device is found by starting a daemon on it. Each computes the same few sequences alone, and then pairs of
 * devices compute them together. */
#include "client/cli/check/devices.h"

#include <sys/param.h>

#include "client/cli/daemon_flags.h"

#define MAX_DEVICES (LKS_MAX_WORKERS + 1)
#define ALL_DEVICES "other devices"
/* These keep the CPU's share to a few hundred rows of prefill and some dozen of decoding. */
#define DECODED_ROWS 12
#define GREEDY_ROWS 262 /* its decoding crosses the page and attention edges at 256 */
#define SAMPLED_ROWS 15
/* Of weights for each token: a CPU gets through the long sequence too. */
#define SMALL_MODEL_BYTES ((uint64_t)512 << 20)
#define SPLIT_CHUNK 100

enum { GREEDY, SAMPLED, LONG, N_SEQUENCES };

typedef struct {
    lks_worker_option flag;
    lks_worker_text name;
    lks_label trouble; /* why it did not compute the sequences, or empty */
    lks_reference sequences[N_SEQUENCES];
    uint64_t steps; /* that they took */
} device;

typedef struct {
    lks_prover *prover;
    lks_report *report;
    size_t n_sequences;
    device devices[MAX_DEVICES]; /* the CPU, then the GPUs */
    size_t n_devices;
    lks_error absences;  /* why no more GPUs were found */
    device *standard;    /* what the others are compared with, or NULL */
    device first_layout; /* the standard, if no device holds the model alone */
} survey;

static bool add_skipped(survey *self, const char *name, const char *reason, lks_error *err) {
    lks_verdict verdict = {0};
    return lks_skip(&verdict, "%.255s", reason) && lks_report_add(self->report, name, &verdict, err);
}

/* ---- Daemons ---- */

/* The user's sizes and drafter were meant for the user's layout, and only a GPU alone keeps them. */
static bool flags_for(const survey *self, const lks_worker_list *workers, lks_options *flags,
                      lks_error *err) {
    if (!lks_inherit_flags(self->prover, flags, err) || !lks_options_set(flags, "math", "portable", err))
        return false;
    flags->workers.count = 0;
    for (uint32_t i = 0; i < workers->count; i++)
        if (!lks_options_set(flags, "worker", lks_worker_as_text(&workers->items[i]).text, err))
            return false;
    if (!lks_options_given(flags, "log-level") && !lks_options_set(flags, "log-level", "error", err))
        return false;
    if (workers->count == 1 && lks_is_gpu(workers->items)) {
        lks_override_number(flags, "parallel", self->prover->first.parallel);
        return true;
    }
    flags->kv_size = 0;
    lks_withdraw_flag(flags, "kv-size");
    return lks_options_set(flags, "draft", "ngram", err);
}

static bool start(survey *self, const lks_worker_list *workers, lks_options *flags, lks_error *err) {
    return flags_for(self, workers, flags, err) && lks_replace_daemon(self->prover, flags, err);
}

/* Such a daemon proves nothing. Any other that does not start is a fault. */
static bool is_ruled_out(const lks_error *err) {
    return err->code == LKS_ENOMEM || err->code == LKS_EUNSUPPORTED;
}

/* ---- Each device alone ---- */

static lks_reference plan(const lks_reference *like, uint32_t n_rows) {
    n_rows = MIN(n_rows, like->n_rows);
    lks_reference made = {.n_prompt = n_rows - MIN(DECODED_ROWS, n_rows / 2),
                          .n_rows = n_rows,
                          .sampled = like->sampled,
                          .prefills = true,
                          .seed = like->seed};
    snprintf(made.name, sizeof made.name, "%s", like->name);
    return made;
}

static bool compute_sequences(survey *self, device *one, lks_error *err) {
    const lks_prover *prover = self->prover;
    one->sequences[GREEDY] = plan(&prover->short_ones[0], GREEDY_ROWS);
    one->sequences[SAMPLED] = plan(&prover->short_ones[1], SAMPLED_ROWS);
    one->sequences[LONG] = plan(&prover->long_one, UINT32_MAX);
    for (size_t i = 0; i < self->n_sequences; i++)
        if (!lks_reference_run(&one->sequences[i], prover->session, err))
            return false;
    if (!lks_session_refresh(prover->session, err))
        return false;
    one->steps = prover->session->facts.steps;
    return prover->session->facts.restarts == 0 || lks_fail(err, LKS_EINTERNAL, "a worker died");
}

/* Whether the first daemon has already taken the device along every path in this arithmetic. */
static bool was_checked(const survey *self, const device *one) {
    const json_t *workers = json_object_get(self->prover->first_status, "workers");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i);
        if (strcmp(lks_json_text(worker, "device"), one->name.text) == 0 &&
            strcmp(lks_json_text(worker, "math"), "portable") == 0 &&
            json_array_size(json_object_get(worker, "layers")) > 0)
            return true;
    }
    return false;
}

static bool try_own_paths(survey *self, const device *one, const lks_options *flags, lks_error *err) {
    lks_label title;
    snprintf(title.text, sizeof title.text, "%s portable", one->name.text);
    lks_prover own;
    bool ok = lks_prover_open(&own, self->prover->session, flags, self->prover->long_one.n_rows, err) &&
              lks_report_paths(self->report, &own, 0, title.text, err);
    lks_prover_close(&own);
    return ok;
}

static bool try_alone(survey *self, device *one, lks_error *err) {
    lks_options flags;
    if (!start(self, &(lks_worker_list){{one->flag}, 1}, &flags, err)) {
        snprintf(one->trouble.text, sizeof one->trouble.text, "%.255s", err->text);
        return is_ruled_out(err);
    }
    lks_log(LKS_LOG_INFO, "comparing %s", self->prover->session->facts.devices.text);
    return (compute_sequences(self, one, err) &&
            (!lks_is_gpu(&one->flag) || was_checked(self, one) || try_own_paths(self, one, &flags, err))) ||
           lks_fail(err, err->code, "%s: %s", one->name.text, err->text);
}

static device *add_device(survey *self, const char *backend, uint32_t index) {
    device *one = &self->devices[self->n_devices++];
    *one = (device){.flag = {.index = index, .roles = LKS_ALL_ROLES}};
    snprintf(one->flag.backend, sizeof one->flag.backend, "%.*s", (int)sizeof one->flag.backend - 1, backend);
    one->name = lks_device_as_text(&one->flag);
    return one;
}

static bool is_listed(const survey *self, const char *backend, uint32_t index) {
    for (const device *one = self->devices; one < self->devices + self->n_devices; one++)
        if (one->flag.index == index && strcmp(one->flag.backend, backend) == 0)
            return true;
    return false;
}

static bool try_named_gpus(survey *self, lks_error *err) {
    const lks_worker_list *named = &self->prover->flags.workers;
    for (const lks_worker_option *flag = named->items; flag < named->items + named->count; flag++)
        if (!is_listed(self, flag->backend, flag->index) &&
            !try_alone(self, add_device(self, flag->backend, flag->index), err))
            return false;
    return true;
}

/* The GPUs of a kind end with the first that is missing. */
static bool try_other_gpus(survey *self, const char *backend, lks_error *err) {
    char program[LKS_PATH_BYTES];
    if (!lks_worker_program(backend, program, NULL))
        return true;
    for (uint32_t index = 0; self->n_devices < MAX_DEVICES; index++) {
        if (is_listed(self, backend, index) || try_alone(self, add_device(self, backend, index), err))
            continue;
        if (err->code != LKS_ENODEVICE)
            return false;
        self->n_devices--;
        lks_error_set(&self->absences, err->code, "%s; %s", self->absences.text, err->text);
        break;
    }
    return true;
}

static bool compare_alone(survey *self, lks_error *err) {
    for (device *one = self->devices; one < self->devices + self->n_devices; one++) {
        lks_label name;
        lks_verdict verdict = {.comparison.steps = one->steps, .skipped = one->trouble};
        if (*one->trouble.text) {
            snprintf(name.text, sizeof name.text, "%s alone", one->name.text);
        } else if (self->standard) {
            snprintf(name.text, sizeof name.text, "%s against %s", one->name.text, self->standard->name.text);
            for (size_t i = 0; i < self->n_sequences; i++)
                lks_reference_compare(&self->standard->sequences[i], &one->sequences[i], &verdict.comparison);
        } else {
            self->standard = one;
            continue;
        }
        if (!lks_report_add(self->report, name.text, &verdict, err))
            return false;
    }
    return self->n_sequences > LONG ||
           add_skipped(self, "the long sequence on each device", "it is slow on a CPU; --full runs it", err);
}

/* ---- Two devices together ---- */

static bool run_together(survey *self, bool is_split, lks_verdict *verdict, lks_error *err) {
    if (!self->standard) {
        self->standard = &self->first_layout;
        return compute_sequences(self, self->standard, err) &&
               lks_skip(verdict, "no device holds the model alone, so this layout gives the references");
    }
    /* A prefill worker takes only the rows whose logits nobody wants. */
    lks_reference *sequences = self->standard->sequences;
    lks_way way = {.chunk = is_split ? SPLIT_CHUNK : 0, .decodes = true, .last_row_only = !is_split};
    lks_trial trials[] = {{&sequences[GREEDY], way}, {&sequences[SAMPLED], way}, {&sequences[LONG], way}};
    lks_session *session = self->prover->session;
    return lks_trials_run(trials, self->prover->flags.full ? N_SEQUENCES : LONG, session,
                          &verdict->comparison, err) &&
           lks_check_workers(session, verdict, err);
}

/* The halves are a fixed cut. Where one of them does not fit, memory decides. */
static bool start_split(survey *self, lks_worker_list pair, lks_error *err) {
    lks_options flags;
    uint32_t n_layers = self->prover->first.layers;
    pair.items[0].layers = pair.items[1].layers = LKS_LAYERS_GIVEN;
    pair.items[0].last_layer = n_layers / 2 - 1;
    pair.items[1].first_layer = n_layers / 2;
    pair.items[1].last_layer = n_layers - 1;
    if (start(self, &pair, &flags, err))
        return true;
    pair.items[0].layers = pair.items[1].layers = LKS_LAYERS_AUTO;
    return err->code == LKS_ENOMEM && start(self, &pair, &flags, err);
}

static bool start_roles(survey *self, lks_worker_list pair, lks_error *err) {
    lks_options flags;
    pair.items[0].roles = LKS_ROLE_PREFILL;
    pair.items[1].roles = LKS_ROLE_VERIFY;
    return start(self, &pair, &flags, err);
}

static bool try_pair(survey *self, const device *first, const device *second, bool is_split, lks_error *err) {
    lks_label name;
    snprintf(name.text, sizeof name.text,
             is_split ? "layers on %s, then on %s" : "prefill on %s, decoding on %s", first->name.text,
             second->name.text);
    if (is_split && self->prover->first.layers < 2)
        return add_skipped(self, name.text, "the model has only one layer", err);
    lks_verdict verdict = {0};
    bool started =
        (is_split ? start_split : start_roles)(self, (lks_worker_list){{first->flag, second->flag}, 2}, err);
    if (!started && is_ruled_out(err))
        return add_skipped(self, name.text, err->text, err);
    if (!started || !run_together(self, is_split, &verdict, err))
        return lks_fail(err, err->code, "%s: %s", name.text, err->text);
    return lks_report_add(self->report, name.text, &verdict, err);
}

/* Each device meets the next, and the last meets the CPU. Of up to three devices, that is every pair. */
static bool try_pairs(survey *self, lks_error *err) {
    for (size_t i = 0; i < (self->n_devices == 2 ? 1 : self->n_devices); i++) {
        const device *one = &self->devices[i], *next = &self->devices[(i + 1) % self->n_devices];
        if (!try_pair(self, one, next, true, err) || !try_pair(self, next, one, true, err) ||
            !try_pair(self, one, next, false, err) || !try_pair(self, next, one, false, err))
            return false;
    }
    return true;
}

/* ---- The whole ---- */

static bool run_survey(survey *self, lks_error *err) {
    device *cpu = add_device(self, "cpu", 0);
    if (!try_named_gpus(self, err))
        return false;
    for (size_t i = 0; i < LKS_GPU_KINDS; i++)
        if (!try_other_gpus(self, lks_gpu_kinds[i].backend, err))
            return false;
    if (self->n_devices > 1)
        return try_alone(self, cpu, err) && compare_alone(self, err) && try_pairs(self, err);
    lks_error_set(&self->absences, LKS_ENODEVICE, "only the CPU was found%s", self->absences.text);
    return add_skipped(self, ALL_DEVICES, self->absences.text, err);
}

static void free_sequences(device *one) {
    for (size_t i = 0; i < N_SEQUENCES; i++)
        lks_reference_free(&one->sequences[i]);
}

bool lks_compare_devices(lks_prover *prover, lks_report *report, lks_error *err) {
    const lks_options *flags = &prover->flags;
    bool takes_long_one = flags->full || prover->first.weight_bytes_per_token <= SMALL_MODEL_BYTES ||
                          prover->long_one.n_rows <= prover->short_ones[0].n_rows;
    survey self = {.prover = prover, .report = report, .n_sequences = takes_long_one ? N_SEQUENCES : LONG};
    if (!flags->model)
        return add_skipped(&self, ALL_DEVICES, "it needs daemons of its own, not --connect", err);
    if (flags->math && strcmp(flags->math, "portable") != 0)
        return add_skipped(&self, ALL_DEVICES, "only --math portable has the same bits on each", err);
    bool ok = run_survey(&self, err);
    for (size_t i = 0; i < self.n_devices; i++)
        free_sequences(&self.devices[i]);
    free_sequences(&self.first_layout);
    return ok;
}
