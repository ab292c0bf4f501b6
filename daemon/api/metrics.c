/* Routers read the names that vLLM has, so what means the same has the same name. */
#include "daemon/api/metrics.h"

#include <math.h>
#include <stdio.h>

#include "daemon/text/output.h"

static const double bounds[LKS_HISTOGRAM_BUCKETS] = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1,
                                                     2.5,   5,    10,    30,   60,  120,  600, INFINITY};

void lks_histogram_add(lks_histogram *histogram, double seconds) {
    size_t bucket = 0;
    while (seconds > bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += seconds;
}

void lks_metrics_count(lks_metrics *metrics, const char *route, int status) {
    for (struct lks_tally *tally = metrics->tallies; tally < metrics->tallies + LKS_MOST_TALLIES; tally++) {
        if (!tally->route || (tally->route == route && tally->status == status)) {
            *tally = (struct lks_tally){route, status, tally->count + 1};
            return;
        }
    }
}

typedef struct {
    lks_buffer *out;
    const char *label; /* that every sample has */
    const char *name;  /* of the family that is being written */
} page;

static void write_label(lks_buffer *label, const char *model) {
    lks_buffer valid = {0};
    lks_utf8_repair(&valid, model, strlen(model), true);
    lks_buffer_puts(label, "model_name=\"");
    for (size_t i = 0; i < valid.size; i++) {
        lks_buffer_puts(label, strchr("\"\\\n", valid.data[i]) ? "\\" : "");
        lks_buffer_append(label, valid.data[i] == '\n' ? "n" : valid.data + i, 1);
    }
    lks_buffer_puts(label, "\"");
    lks_buffer_free(&valid);
}

static void family(page *to, const char *type, const char *name, const char *help) {
    lks_buffer_printf(to->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
    to->name = name;
}

static void sample(page *to, const char *suffix, const char *labels, double value) {
    lks_buffer_printf(to->out, "%s%s{%s%s} %.15g\n", to->name, suffix, to->label, labels, value);
}

static void single(page *to, const char *type, const char *name, double value, const char *help) {
    family(to, type, name, help);
    sample(to, "", "", value);
}

static void write_histogram(page *to, const char *name, const lks_histogram *histogram, const char *help) {
    family(to, "histogram", name, help);
    uint64_t total = 0;
    for (size_t i = 0; i < LKS_HISTOGRAM_BUCKETS; i++) {
        char bound[32] = ",le=\"+Inf\"";
        if (isfinite(bounds[i]))
            snprintf(bound, sizeof bound, ",le=\"%g\"", bounds[i]);
        sample(to, "_bucket", bound, total += histogram->counts[i]);
    }
    sample(to, "_sum", "", histogram->sum);
    sample(to, "_count", "", total);
}

/* Where there are GPUs, it is their pages that limit what can run. */
static void write_cache(page *to, const lks_engine_status *status) {
    const lks_kv_status *pool = status->device.pages > 0 ? &status->device : &status->arena;
    double pages = pool->pages > 0 ? pool->pages : 1;
    char labels[80];
    single(to, "gauge", "vllm:kv_cache_usage_perc", pool->pages_used / pages,
           "The share of the KV cache that requests hold, from 0 to 1.");
    single(to, "gauge", "vllm:gpu_cache_usage_perc", pool->pages_used / pages,
           "The same, under its older name.");
    single(to, "gauge", "lockstep_kv_cache_kept_ratio", pool->pages_cached / pages,
           "The share that is kept for later requests.");
    family(to, "gauge", "vllm:cache_config_info", "The tokens of a page, and the count of pages.");
    snprintf(labels, sizeof labels, ",block_size=\"%u\",num_gpu_blocks=\"%u\"", status->page_rows,
             pool->pages);
    sample(to, "", labels, 1);
    single(to, "counter", "vllm:prefix_cache_queries_total", status->prompt_tokens,
           "Prompt tokens that were looked up.");
    single(to, "counter", "vllm:prefix_cache_hits_total", status->cached_tokens,
           "Prompt tokens that came from the cache.");
    single(to, "gauge", "lockstep_disk_cache_bytes", status->disk.bytes,
           "The size of the cache in --kv-dir.");
    single(to, "counter", "lockstep_disk_cache_damaged_total", status->disk.damaged,
           "Its entries that were dropped as damaged.");
}

static void write_workers(page *to, const lks_engine_status *status) {
    static const char *const families[][3] = {
        {"gauge", "lockstep_worker_up", "Whether the worker is ready."},
        {"counter", "lockstep_worker_restarts_total", "How often it was replaced."},
        {"counter", "lockstep_worker_rows_total", "Rows that it has computed."},
        {"counter", "lockstep_expert_hits_total", "Streaming experts that were in its cache."},
        {"counter", "lockstep_expert_misses_total", "Streaming experts that it had to fetch."}};
    for (size_t f = 0; f < LKS_COUNT(families); f++) {
        family(to, families[f][0], families[f][1], families[f][2]);
        for (uint32_t i = 0; i < status->n_workers; i++) {
            const lks_worker_status *worker = &status->workers[i];
            const uint64_t values[] = {strcmp(worker->state, "ready") == 0, worker->restarts, worker->rows,
                                       worker->experts.counts.hits, worker->experts.counts.misses};
            char labels[80];
            snprintf(labels, sizeof labels, ",worker=\"%u\",device=\"%s\"", i, worker->device);
            sample(to, "", labels, values[f]);
        }
    }
}

static void write_requests(page *to, const lks_metrics *metrics) {
    write_histogram(to, "vllm:time_to_first_token_seconds", &metrics->first_token,
                    "From a request's last byte to its first token.");
    write_histogram(to, "vllm:e2e_request_latency_seconds", &metrics->whole_request,
                    "From a request's last byte to its last token.");
    family(to, "counter", "lockstep_http_requests_total",
           "Requests that have ended. Status 499 is a client that left.");
    for (size_t i = 0; i < LKS_MOST_TALLIES && metrics->tallies[i].route; i++) {
        char labels[100];
        snprintf(labels, sizeof labels, ",route=\"%s\",status=\"%d\"", metrics->tallies[i].route,
                 metrics->tallies[i].status);
        sample(to, "", labels, metrics->tallies[i].count);
    }
}

void lks_write_metrics(lks_buffer *out, const lks_metrics *metrics, const lks_engine_status *status,
                       const char *model) {
    lks_buffer label = {0};
    write_label(&label, model);
    out->failed |= label.failed;
    page to = {out, label.failed ? "" : label.data, ""};
    single(&to, "gauge", "lockstep_ready", status->ready, "Whether the model can serve.");
    single(&to, "gauge", "vllm:num_requests_running", status->running, "Sequences that run.");
    single(&to, "gauge", "vllm:num_requests_waiting", status->waiting, "Sequences that wait.");
    single(&to, "counter", "vllm:prompt_tokens_total", status->prompt_tokens,
           "Prompt tokens, cached ones included.");
    single(&to, "counter", "vllm:generation_tokens_total", status->generated_tokens, "Generated tokens.");
    single(&to, "counter", "vllm:num_preemptions_total", status->preemptions,
           "Sequences that had to give up their pages.");
    single(&to, "counter", "vllm:spec_decode_num_drafts_total", status->draft_cycles,
           "Steps of a sequence that verified drafts.");
    single(&to, "counter", "vllm:spec_decode_num_draft_tokens_total", status->drafted_tokens,
           "Drafted tokens.");
    single(&to, "counter", "vllm:spec_decode_num_accepted_tokens_total", status->accepted_tokens,
           "Drafted tokens that were accepted.");
    write_cache(&to, status);
    write_workers(&to, status);
    write_requests(&to, metrics);
    lks_buffer_free(&label);
}
