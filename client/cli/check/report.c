#include "client/cli/check/report.h"

#include <inttypes.h>
#include <stdlib.h>

#include "proto/utf8.h"

#define NAME_COLUMNS 38

static const char *const result_names[LKS_RESULTS] = {"equal", "different", "skipped"};

bool lks_report_open(lks_report *report, bool is_json, lks_error *err) {
    *report = (lks_report){.paths = is_json ? json_array() : NULL};
    return report->paths || !is_json || lks_out_of_memory(err);
}

void lks_report_close(lks_report *report) {
    json_decref(report->paths);
}

static void print_work(const lks_comparison *c) {
    printf("%" PRIu64 " rows in %" PRIu64 " step%s", c->rows, c->steps, c->steps == 1 ? "" : "s");
    if (c->cached_tokens > 0)
        printf(", after %" PRIu64 " cached", c->cached_tokens);
    if (c->drafts.drafted > 0)
        printf(", %" PRIu64 " of %" PRIu64 " drafts accepted", c->drafts.accepted, c->drafts.drafted);
    putchar('\n');
}

static void print_verdict(const char *name, const lks_verdict *verdict, lks_result outcome) {
    const lks_comparison *c = &verdict->comparison;
    printf("%-9s  %-*s  ", outcome == LKS_DIFFERENT ? "DIFFERENT" : result_names[outcome], NAME_COLUMNS,
           name);
    if (outcome == LKS_DIFFERENT)
        printf("first at position %" PRIu32 " of sequence '%s'%s\n", c->position, c->culprit->name,
               c->in_sampling ? ", in the sampled token" : "");
    else if (outcome == LKS_SKIPPED)
        puts(verdict->skipped.text);
    else
        print_work(c);
}

bool lks_report_add(lks_report *report, const char *name, const lks_verdict *verdict, lks_error *err) {
    const lks_comparison *c = &verdict->comparison;
    lks_result outcome = c->culprit ? LKS_DIFFERENT : *verdict->skipped.text ? LKS_SKIPPED : LKS_EQUAL;
    report->counts[outcome]++;
    if (!report->paths) {
        print_verdict(name, verdict, outcome);
        return lks_flush_output(err);
    }
    json_t *entry = json_pack("{sssssIsIsIsIsI}", "name", name, "result", result_names[outcome], "rows",
                              (json_int_t)c->rows, "steps", (json_int_t)c->steps, "cached_tokens",
                              (json_int_t)c->cached_tokens, "drafted", (json_int_t)c->drafts.drafted,
                              "accepted", (json_int_t)c->drafts.accepted);
    if (json_array_append_new(report->paths, entry) != 0)
        return lks_out_of_memory(err);
    if (outcome == LKS_DIFFERENT)
        return lks_json_set(entry, "first_difference",
                            json_pack("{sssIss}", "sequence", c->culprit->name, "position",
                                      (json_int_t)c->position, "in", c->in_sampling ? "token" : "logits"),
                            err);
    lks_label reason = verdict->skipped;
    lks_utf8_clean_line(reason.text); /* It may have been cut inside a character. */
    return outcome == LKS_EQUAL || lks_json_set(entry, "reason", json_string(reason.text), err);
}

bool lks_report_conclude(const lks_report *report, const lks_prover *prover, lks_error *err) {
    if (report->paths) {
        json_t *all =
            json_pack("{sbsssOsIsO}", "exact", report->counts[LKS_DIFFERENT] == 0, "model",
                      prover->first.name.text, "workers", json_object_get(prover->first_status, "workers"),
                      "tokens", (json_int_t)prover->long_one.n_rows, "paths", report->paths);
        if (!all)
            return lks_out_of_memory(err);
        lks_print_json(all);
        json_decref(all);
    } else {
        printf("%u paths equal, %u different, %u skipped\n", report->counts[LKS_EQUAL],
               report->counts[LKS_DIFFERENT], report->counts[LKS_SKIPPED]);
    }
    return lks_flush_output(err) &&
           (report->counts[LKS_DIFFERENT] == 0 ||
            lks_fail(err, LKS_EINTERNAL, "%u of %u paths differ from their references",
                     report->counts[LKS_DIFFERENT],
                     report->counts[LKS_DIFFERENT] + report->counts[LKS_EQUAL]));
}

/* The others are the daemon's work, and the same in every arithmetic. */
static bool tries_kernels(const lks_path *path) {
    return path->method < LKS_BY_KILLING || path->method >= LKS_BY_HALF_CACHE;
}

bool lks_report_paths(lks_report *report, lks_prover *prover, uint32_t extra_width, const char *title,
                      lks_error *err) {
    lks_paths *paths = malloc(sizeof *paths);
    if (!paths)
        return lks_out_of_memory(err);
    lks_paths_list(paths, &prover->first, extra_width, prover->flags.model != NULL);
    bool ok = true;
    for (const lks_path *path = paths->items; ok && path < paths->items + paths->count; path++) {
        if (title && !tries_kernels(path))
            continue;
        lks_label name;
        lks_verdict verdict;
        snprintf(name.text, sizeof name.text, "%s%s%.64s", title ? title : "", title ? ": " : "", path->name);
        ok = lks_prover_try(prover, path, &verdict, err) && lks_report_add(report, name.text, &verdict, err);
    }
    free(paths);
    return ok;
}
