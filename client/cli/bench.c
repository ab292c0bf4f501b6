#include <inttypes.h>
#include <stdlib.h>

#include "client/cli/commands.h"
#include "client/cli/daemon_flags.h"
#include "client/cli/timing.h"

#define GPU_PROMPT_TOKENS 2048
#define CPU_PROMPT_TOKENS 512
#define WARM_UP_TOKENS 8
#define DRAFTS 15

typedef struct {
    const lks_options *options;
    lks_timer timer;
    const lks_facts *facts;
    json_t *results;
    double *samples;
} bench;

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the samples. */
static double median(double *samples, size_t count) {
    qsort(samples, count, sizeof *samples, compare_doubles);
    return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}

/* Turns the sampled seconds into rates, in result and on a line of the table that the caller ends. */
static bool add_rates(bench *b, json_t *result, const char *title, double tokens, lks_error *err) {
    uint32_t count = b->options->repeats;
    double rate = tokens / median(b->samples, count);
    double least = tokens / b->samples[count - 1], most = tokens / b->samples[0];
    if (!b->options->json)
        printf("%-34s %10.1f tokens/s  (%.1f to %.1f)", title, rate, least, most);
    json_t *rates = json_pack("{sfsfsf}", "tokens_per_second", rate, "slowest", least, "fastest", most);
    return json_object_update_new(result, rates) == 0 || lks_out_of_memory(err);
}

static bool end_line(const bench *b, lks_error *err) {
    if (!b->options->json)
        putchar('\n');
    return lks_flush_output(err);
}

static bool measure_prefill(bench *b, uint32_t tokens, lks_error *err) {
    for (uint32_t run = 0; run <= b->options->repeats; run++) /* The first is a warm-up. */
        if (!lks_time_prefill(&b->timer, tokens, &b->samples[run ? run - 1 : 0], err))
            return false;
    char title[64];
    snprintf(title, sizeof title, "prefill, %" PRIu32 " tokens", tokens);
    json_t *result = json_pack("{sI}", "tokens", (json_int_t)tokens);
    return lks_json_set(b->results, "prefill", result, err) && add_rates(b, result, title, tokens, err) &&
           end_line(b, err);
}

/* Sets into[key], unless the daemon did not draft as it was asked to. `decoding` is the plain figure. */
static bool measure_drafting(bench *b, const json_t *decoding, lks_drafting drafting, json_t *into,
                             const char *key, lks_error *err) {
    uint32_t depth = (uint32_t)lks_json_count(decoding, "depth"), tokens = b->options->decode_tokens;
    char title[64] = "  with wrong drafts, width auto";
    if (drafting.width > 0)
        snprintf(title, sizeof title, "  %s %" PRIu32 " rows",
                 drafting.uses_drafter ? "draft and verify" : "verify", drafting.width + 1);
    if (!lks_time_drafting(&b->timer, drafting, 0, 1, b->samples, err)) /* a warm-up */
        return false;
    for (uint32_t run = 0; run < b->options->repeats; run++) {
        if (!lks_time_drafting(&b->timer, drafting, depth, tokens, &b->samples[run], err))
            return false;
        if (b->samples[run] == 0) {
            lks_log(LKS_LOG_INFO, "no figure for \"%s\": the context or a step has no room for the drafts",
                    title + 2);
            return true;
        }
    }
    double step_ms = median(b->samples, b->options->repeats) * 1e3;
    double cost = step_ms / json_real_value(json_object_get(decoding, "step_ms"));
    if (!b->options->json)
        printf("%-34s %10.2f decode steps  %.2f ms a step", title, cost, step_ms);
    json_t *result =
        json_pack("{sIsfsf}", "depth", (json_int_t)depth, "step_ms", step_ms, "decode_steps", cost);
    return lks_json_set(into, key, result, err) &&
           (drafting.width == 0 || lks_json_set(result, "rows", json_integer(drafting.width + 1), err)) &&
           end_line(b, err);
}

/* Each run reads its prompt anew, so the blocks are timed only at the first depth. */
static bool measure_speculation(bench *b, json_t *decoding, lks_error *err) {
    const lks_facts *facts = b->facts;
    bool is_first = lks_json_count(decoding, "depth") == b->options->depths.items[0];
    uint32_t width = facts->draft_width ? facts->draft_width : DRAFTS;
    lks_drafting verifying = {DRAFTS, false}, controlled = {0, true};
    lks_drafting cycle = {width < facts->most_drafts ? width : facts->most_drafts, true};
    if (is_first && !measure_drafting(b, decoding, verifying, b->results, "verify", err))
        return false;
    return !facts->drafter_has_weights ||
           ((!is_first || measure_drafting(b, decoding, cycle, b->results, "cycle", err)) &&
            measure_drafting(b, decoding, controlled, decoding, "wrong_drafts", err));
}

static bool measure_decode(bench *b, uint32_t streams, uint32_t depth, lks_error *err) {
    uint32_t tokens = b->options->decode_tokens;
    if (!lks_time_decode(&b->timer, streams, 0, tokens < WARM_UP_TOKENS ? tokens : WARM_UP_TOKENS, b->samples,
                         err))
        return false;
    for (uint32_t run = 0; run < b->options->repeats; run++)
        if (!lks_time_decode(&b->timer, streams, depth, tokens, &b->samples[run], err))
            return false;
    double step = median(b->samples, b->options->repeats);
    double weights = (double)b->facts->weight_bytes_per_token / step / 1e9;
    double cache = (double)b->facts->kv_bytes_per_token * streams * (depth + tokens / 2.0) / step / 1e9;
    bool reads_all = b->facts->checkpoint_rows == 0; /* otherwise a step reads windows and chosen rows */
    json_t *result = json_pack("{sIsIsIsfsfso*}", "streams", (json_int_t)streams, "depth", (json_int_t)depth,
                               "tokens", (json_int_t)tokens, "step_ms", step * 1e3, "weight_gb_per_second",
                               weights, "kv_gb_per_second", reads_all ? json_real(cache) : NULL);
    if (json_array_append_new(json_object_get(b->results, "decode"), result) != 0)
        return lks_out_of_memory(err);
    char title[64];
    snprintf(title, sizeof title, "decode, %" PRIu32 " stream%s at depth %" PRIu32, streams,
             streams == 1 ? "" : "s", depth);
    if (!add_rates(b, result, title, streams, err))
        return false;
    if (!b->options->json)
        printf("  %.2f ms a step, %.1f GB/s of weights", step * 1e3, weights);
    if (!b->options->json && reads_all)
        printf(" + %.1f of KV", cache);
    return end_line(b, err) && (streams > 1 || !b->facts->speculates || measure_speculation(b, result, err));
}

static bool report_experts(bench *b, lks_error *err) {
    json_t *counts = json_object_get(b->timer.session->status, "experts");
    uint64_t hits = lks_json_count(counts, "hits"), uses = hits + lks_json_count(counts, "misses");
    if (!b->options->json && uses > 0)
        printf("experts stream: %.0f%% hits, %s read\n", 100.0 * (double)hits / (double)uses,
               lks_size_label(lks_json_count(counts, "bytes_read")).text);
    return lks_json_set(b->results, "experts", uses > 0 ? json_incref(counts) : json_null(), err);
}

static bool report_memory(bench *b, lks_error *err) {
    const lks_facts *facts = b->facts;
    if (!b->options->json) {
        printf("weights: %s, of which a token reads %s; KV: %s a token\n",
               lks_size_label(facts->weight_bytes).text, lks_size_label(facts->weight_bytes_per_token).text,
               lks_size_label(facts->kv_bytes_per_token).text);
        if (facts->checkpoint_bytes > 0)
            printf("checkpoints: %s each, %" PRIu64 " saved\n", lks_size_label(facts->checkpoint_bytes).text,
                   facts->checkpoints_saved);
        printf("memory: %s resident on the host, %s at most", lks_size_label(facts->resident_bytes).text,
               lks_size_label(facts->peak_resident_bytes).text);
        if (facts->own_memory)
            printf("; %s of KV pages on the device", lks_size_label(facts->device_kv_bytes).text);
    }
    json_t *memory =
        json_pack("{sIsIsIsIsIsIsIsI}", "weight_bytes", (json_int_t)facts->weight_bytes,
                  "weight_bytes_per_token", (json_int_t)facts->weight_bytes_per_token, "kv_bytes_per_token",
                  (json_int_t)facts->kv_bytes_per_token, "resident_bytes", (json_int_t)facts->resident_bytes,
                  "peak_resident_bytes", (json_int_t)facts->peak_resident_bytes, "device_kv_bytes",
                  (json_int_t)facts->device_kv_bytes, "checkpoint_bytes", (json_int_t)facts->checkpoint_bytes,
                  "checkpoints_saved", (json_int_t)facts->checkpoints_saved);
    return lks_json_set(b->results, "memory", memory, err) && end_line(b, err);
}

static uint32_t largest(const lks_count_list *list) {
    uint32_t most = 0;
    for (uint32_t i = 0; i < list->count; i++)
        most = list->items[i] > most ? list->items[i] : most;
    return most;
}

/* Everything is refused before anything is measured. */
static bool check_fit(const lks_options *options, const lks_facts *facts, uint32_t prompt_tokens,
                      lks_error *err) {
    uint32_t depth = largest(&options->depths), streams = largest(&options->streams);
    uint64_t needed = (uint64_t)(depth ? depth : 1) + options->decode_tokens + LKS_SETTLING_TOKENS;
    if (prompt_tokens >= facts->context)
        return lks_fail(err, LKS_ECONTEXT,
                        "--prompt-tokens %" PRIu32 " leaves no room in a context of %" PRIu32, prompt_tokens,
                        facts->context);
    if (options->decode_tokens > 0 && needed > facts->context)
        return lks_fail(err, LKS_ECONTEXT,
                        "--depth %" PRIu32 " and --decode-tokens %" PRIu32 " need a context of %" PRIu64
                        ", not %" PRIu32,
                        depth, options->decode_tokens, needed, facts->context);
    if (options->decode_tokens > 0 && streams > facts->parallel)
        return lks_fail(err, LKS_EINVAL,
                        "--streams %" PRIu32 " is more than the daemon's --parallel %" PRIu32, streams,
                        facts->parallel);
    return true;
}

static uint32_t choose_prompt_tokens(const lks_options *options, const lks_facts *facts) {
    if (lks_options_given(options, "prompt-tokens"))
        return options->prompt_tokens;
    uint32_t usual = facts->has_gpu ? GPU_PROMPT_TOKENS : CPU_PROMPT_TOKENS;
    return usual < facts->context ? usual : facts->context - 1;
}

static bool measure(bench *b, lks_error *err) {
    const lks_options *options = b->options;
    uint32_t prompt_tokens = choose_prompt_tokens(options, b->facts);
    if (!check_fit(options, b->facts, prompt_tokens, err))
        return false;
    if (!options->json)
        printf("%s on %s, median of %" PRIu32, b->facts->name.text, b->facts->devices.text, options->repeats);
    if (!end_line(b, err) || (prompt_tokens > 0 && !measure_prefill(b, prompt_tokens, err)))
        return false;
    for (uint32_t s = 0; options->decode_tokens > 0 && s < options->streams.count; s++)
        for (uint32_t d = 0; d < options->depths.count; d++)
            if (!measure_decode(b, options->streams.items[s], options->depths.items[d], err))
                return false;
    return lks_session_refresh(b->timer.session, err) && report_experts(b, err) && report_memory(b, err);
}

bool lks_command_bench(const lks_options *options, lks_error *err) {
    lks_options flags = *options;
    if (!options->parallel && largest(&options->streams) > LKS_DEFAULT_PARALLEL)
        lks_override_number(&flags, "parallel", largest(&options->streams));
    lks_session session;
    bench b = {.options = options, .timer = {&session, 1}, .facts = &session.facts};
    bool ok = lks_session_open(&session, &flags, err);
    if (ok) {
        b.samples = calloc(options->repeats, sizeof *b.samples);
        b.results = json_pack("{sssOsIsns[]snsn}", "model", session.facts.name.text, "workers",
                              json_object_get(session.status, "workers"), "repeats",
                              (json_int_t)options->repeats, "prefill", "decode", "verify", "cycle");
        ok = b.samples && b.results ? measure(&b, err) : lks_out_of_memory(err);
    }
    if (ok && options->json)
        lks_print_json(b.results);
    json_decref(b.results);
    free(b.samples);
    lks_session_close(&session);
    return ok;
}
