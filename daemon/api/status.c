/* GET /lockstep/status */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "daemon/api/api.h"
#include "daemon/text/json_write.h"

static lks_buffer *member(lks_buffer *out, const char *name) {
    bool is_first = out->size == 0 || out->data[out->size - 1] == '{';
    lks_buffer_printf(out, "%s\"%s\":", is_first ? "" : ",", name);
    return out;
}

static void put_count(lks_buffer *out, const char *name, uint64_t value) {
    lks_write_count(member(out, name), value);
}

static void put_text(lks_buffer *out, const char *name, const char *text) {
    lks_write_text(member(out, name), text);
}

static void put_json(lks_buffer *out, const char *name, const char *json) {
    lks_buffer_puts(member(out, name), json);
}

static void put_memory(lks_buffer *out, int pid) {
    char line[256];
    snprintf(line, sizeof line, "/proc/%d/status", pid);
    FILE *file = fopen(line, "re");
    uint64_t resident = 0, peak = 0;
    while (file && fgets(line, sizeof line, file)) {
        uint64_t *kibibytes = strncmp(line, "VmRSS:", 6) == 0   ? &resident
                              : strncmp(line, "VmHWM:", 6) == 0 ? &peak
                                                                : NULL;
        if (kibibytes)
            *kibibytes = strtoull(line + 6, NULL, 10);
    }
    if (file)
        fclose(file);
    put_count(out, "resident_bytes", resident << 10);
    put_count(out, "peak_resident_bytes", peak << 10);
}

static void put_address(lks_buffer *out, const lks_http_address *address) {
    put_text(out, "socket", address->socket);
    put_text(out, "host", address->host[0] ? address->host : NULL);
    if (address->host[0])
        put_count(out, "port", address->port);
    else
        put_json(out, "port", "null");
}

static void put_sampling(lks_buffer *out, const lks_sampling *sampling) {
    put_json(out, "sampling", "{");
    lks_write_float(member(out, "temperature"), sampling->temperature);
    put_count(out, "top_k", sampling->top_k);
    lks_write_float(member(out, "top_p"), sampling->top_p);
    lks_write_float(member(out, "min_p"), sampling->min_p);
    lks_write_float(member(out, "repetition_penalty"), sampling->repetition_penalty);
    lks_buffer_puts(out, "}");
}

static void put_model(lks_buffer *out, const lks_served_model *model, const char *path) {
    put_json(out, "model", model ? "{" : "null");
    if (!model)
        return;
    const lks_engine_model *facts = model->facts;
    put_text(out, "name", model->name);
    put_text(out, "path", path);
    put_text(out, "architecture", facts->architecture);
    put_text(out, "weight_type", facts->weight_type);
    put_count(out, "layers", facts->n_layers);
    put_count(out, "vocabulary", facts->vocab);
    put_count(out, "context", facts->context);
    put_count(out, "model_context", facts->model_context);
    put_count(out, "parameters", facts->parameters);
    put_count(out, "weight_bytes", facts->weight_bytes);
    put_count(out, "bytes_per_token", facts->bytes_per_token);
    put_count(out, "kv_bytes_per_token", facts->kv_bytes_per_token);
    put_count(out, "checkpoint_bytes", facts->checkpoint_bytes);
    put_count(out, "selects_from", facts->selects_from);
    put_count(out, "expert_bytes", facts->expert_bytes);
    put_count(out, "least_expert_cache", facts->least_expert_cache);
    put_json(out, "has_tokenizer", lks_json_bool(model->tokenizer));
    put_json(out, "has_chat_template", lks_json_bool(model->chat.compiled));
    put_sampling(out, &model->sampling);
    lks_buffer_puts(out, "}");
}

static void put_roles(lks_buffer *out, unsigned roles) {
    static const struct {
        lks_role role;
        const char *name;
    } names[] = {{LKS_ROLE_PREFILL, "prefill"}, {LKS_ROLE_DRAFT, "draft"}, {LKS_ROLE_VERIFY, "verify"}};
    lks_buffer list = {0};
    for (size_t i = 0; i < LKS_COUNT(names); i++)
        if (roles & names[i].role)
            lks_write_text(lks_next_item(&list), names[i].name);
    lks_write_list(member(out, "roles"), "", &list);
    lks_buffer_free(&list);
}

static void put_pool(lks_buffer *out, const char *name, const lks_kv_status *pool) {
    put_json(out, name, "{");
    put_count(out, "bytes", pool->bytes);
    put_count(out, "pages", pool->pages);
    put_count(out, "pages_used", pool->pages_used);
    put_count(out, "pages_cached", pool->pages_cached);
    put_count(out, "checkpoints", pool->checkpoints);
    put_count(out, "checkpoints_used", pool->checkpoints_used);
    put_count(out, "checkpoints_cached", pool->checkpoints_cached);
    lks_buffer_puts(out, "}");
}

static void put_expert_counts(lks_buffer *out, const lks_expert_counts *counts) {
    put_count(out, "hits", counts->hits);
    put_count(out, "misses", counts->misses);
    put_count(out, "bytes_read", counts->bytes_read);
    put_count(out, "ram_hits", counts->ram_hits);
    put_count(out, "bytes_sent", counts->bytes_sent);
    put_count(out, "waves", counts->waves);
}

static void put_streaming(lks_buffer *out, const lks_expert_status *experts) {
    static const char *const readings[] = {
        [LKS_READING_URING] = "io_uring", [LKS_READING_PREAD] = "pread", [LKS_READING_BUFFERED] = "buffered"};
    put_json(out, "streaming", experts->cache_bytes ? "{" : "null");
    if (!experts->cache_bytes)
        return;
    put_count(out, "experts", experts->count);
    put_count(out, "cache_bytes", experts->cache_bytes);
    put_count(out, "cache_slots", experts->setup.cache_slots);
    put_count(out, "ram_bytes", experts->ram_bytes);
    put_count(out, "ram_slots", experts->setup.ram_slots);
    put_json(out, "pinned", lks_json_bool(experts->setup.is_pinned));
    put_text(out, "reads", readings[experts->setup.reading]);
    put_expert_counts(out, &experts->counts);
    lks_buffer_puts(out, "}");
}

static void put_experts(lks_buffer *out, const lks_engine_status *status) {
    lks_expert_counts sum = {0};
    for (uint32_t i = 0; i < status->n_workers; i++)
        lks_add_expert_counts(&sum, &status->workers[i].experts.counts);
    put_json(out, "experts", "{");
    put_expert_counts(out, &sum);
    lks_buffer_puts(out, "}");
}

static void write_worker(lks_buffer *out, const lks_worker_status *worker) {
    uint32_t layers[] = {worker->first_layer, worker->first_layer + worker->n_layers - 1};
    lks_buffer_puts(out, "{");
    put_count(out, "pid", (uint64_t)worker->pid);
    put_text(out, "device", worker->device);
    put_roles(out, worker->roles);
    lks_write_ids(member(out, "layers"), layers, worker->n_layers > 0 ? LKS_COUNT(layers) : 0);
    put_count(out, "restarts", worker->restarts);
    put_text(out, "state", worker->state);
    put_text(out, "device_name", worker->device_name);
    put_text(out, "architecture", worker->architecture);
    put_text(out, "math", worker->math);
    put_count(out, "threads", worker->threads);
    put_json(out, "has_graphs", lks_json_bool(worker->has_graphs));
    put_json(out, "has_plain", lks_json_bool(worker->has_plain));
    put_json(out, "own_memory", lks_json_bool(worker->own_memory));
    lks_write_ids(member(out, "thresholds"), worker->thresholds, worker->n_thresholds);
    put_pool(out, "mirror", &worker->mirror);
    put_count(out, "pages_pinned", worker->pages_pinned);
    put_streaming(out, &worker->experts);
    put_count(out, "steps", worker->steps);
    put_count(out, "rows", worker->rows);
    put_memory(out, worker->pid);
    lks_buffer_puts(out, "}");
}

static void put_disk(lks_buffer *out, const lks_disk_status *disk) {
    put_json(out, "disk", disk->is_on ? "{" : "null");
    if (!disk->is_on)
        return;
    put_json(out, "ready", lks_json_bool(disk->is_ready));
    put_count(out, "bytes", disk->bytes);
    put_count(out, "limit", disk->limit);
    put_count(out, "entries", disk->entries);
    put_count(out, "pending", disk->pending);
    put_count(out, "read", disk->read);
    put_count(out, "written", disk->written);
    put_count(out, "damaged", disk->damaged);
    put_count(out, "failed", disk->failed);
    lks_buffer_puts(out, "}");
}

static void put_draft(lks_buffer *out, const lks_api *api, const lks_engine_status *status) {
    put_json(out, "draft", api->model ? "{" : "null");
    if (!api->model)
        return;
    const lks_engine_model *facts = api->model->facts;
    put_text(out, "kind", facts->drafter);
    put_text(out, "name", facts->drafter_name);
    put_count(out, "most", facts->most_drafts);
    if (api->options->draft_width > 0)
        put_count(out, "width", MIN(api->options->draft_width, facts->most_drafts));
    else
        put_text(out, "width", "auto");
    put_count(out, "drafted", status->drafted_tokens);
    put_count(out, "accepted", status->accepted_tokens);
    put_count(out, "cycles", status->draft_cycles);
    lks_buffer_puts(out, "}");
}

static void put_engine(lks_buffer *out, const lks_engine_status *status) {
    put_count(out, "chunk", status->chunk);
    put_count(out, "parallel", status->parallel);
    put_count(out, "page_rows", status->page_rows);
    put_count(out, "checkpoint_rows", status->checkpoint_rows);
    put_pool(out, "arena", &status->arena);
    put_pool(out, "device", &status->device);
    put_disk(out, &status->disk);
    put_count(out, "pages_copying", status->pages_copying);
    put_count(out, "pages_written", status->pages_written);
    put_count(out, "pages_reloaded", status->pages_reloaded);
    put_count(out, "checkpoints_saved", status->checkpoints_saved);
    put_count(out, "checkpoints_restored", status->checkpoints_restored);
    put_count(out, "checkpoints_skipped", status->checkpoints_skipped);
    put_count(out, "running", status->running);
    put_count(out, "waiting", status->waiting);
    put_count(out, "steps", status->steps);
    put_count(out, "preemptions", status->preemptions);
    put_count(out, "prompt_tokens", status->prompt_tokens);
    put_count(out, "generated_tokens", status->generated_tokens);
    put_count(out, "cached_tokens", status->cached_tokens);
    put_count(out, "computed_prompt_tokens", status->computed_prompt_tokens);
    put_count(out, "recomputed_tokens", status->recomputed_tokens);
    put_count(out, "most_stages_busy", status->most_stages_busy);
    put_count(out, "largest_batch", status->largest_batch);
}

void lks_api_write_status(const lks_api *api, lks_buffer *out) {
    lks_engine_status status;
    lks_engine_get_status(api->engine, &status);
    lks_buffer_puts(out, "{");
    put_text(out, "version", LKS_VERSION);
    put_count(out, "pid", (uint64_t)getpid());
    put_text(out, "state", api->is_draining ? "draining" : api->model && status.ready ? "ready" : "loading");
    put_memory(out, getpid());
    put_address(out, lks_http_get_address(api->server));
    put_model(out, api->model, api->options->model);
    put_json(out, "workers", "[");
    for (uint32_t i = 0; i < status.n_workers; i++) {
        lks_buffer_puts(out, i > 0 ? "," : "");
        write_worker(out, &status.workers[i]);
    }
    lks_buffer_puts(out, "]");
    put_experts(out, &status);
    put_json(out, "graphs", lks_json_bool(api->options->graphs));
    put_draft(out, api, &status);
    put_engine(out, &status);
    lks_buffer_puts(out, "}");
}
