#include "client/cli/facts.h"

#include <string.h>

static bool is_true(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static bool is_unshaped(const json_t *sampling) {
    static const struct {
        const char *key;
        double neutral;
    } fields[] = {{"temperature", 1}, {"top_k", 0}, {"top_p", 1}, {"min_p", 0}, {"repetition_penalty", 1}};
    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        if (json_number_value(json_object_get(sampling, fields[i].key)) != fields[i].neutral)
            return false;
    return true;
}

lks_label lks_worker_label(const json_t *worker) {
    lks_label label = lks_text_label(worker, "device");
    size_t used = strlen(label.text);
    if (*lks_json_text(worker, "device_name"))
        snprintf(label.text + used, sizeof label.text - used, " (%.96s, %.24s, %.16s)",
                 lks_text_label(worker, "device_name").text, lks_text_label(worker, "architecture").text,
                 lks_text_label(worker, "math").text);
    return label;
}

static void add_worker(lks_facts *facts, const json_t *worker) {
    size_t used = strlen(facts->devices.text);
    snprintf(facts->devices.text + used, sizeof facts->devices.text - used, "%s%.200s", used ? ", " : "",
             lks_worker_label(worker).text);
    if (lks_json_count(worker, "threads") > facts->threads)
        facts->threads = (uint32_t)lks_json_count(worker, "threads");
    facts->n_computing += json_array_size(json_object_get(worker, "layers")) > 0;
    facts->all_ready &= strcmp(lks_json_text(worker, "state"), "ready") == 0;
    facts->restarts += lks_json_count(worker, "restarts");
    facts->has_gpu |= strncmp(lks_json_text(worker, "device"), "cpu", 3) != 0;
    facts->has_graphs |= is_true(worker, "has_graphs");
    facts->has_plain |= is_true(worker, "has_plain");
    facts->has_avx512 |= strcmp(lks_text_label(worker, "architecture").text, "avx512") == 0;
    facts->own_memory |= is_true(worker, "own_memory");
    facts->resident_bytes += lks_json_count(worker, "resident_bytes");
    facts->peak_resident_bytes += lks_json_count(worker, "peak_resident_bytes");
    uint64_t cache = lks_json_count(json_object_get(worker, "streaming"), "cache_bytes");
    if (cache && (!facts->expert_cache || cache < facts->expert_cache))
        facts->expert_cache = cache;
    const json_t *thresholds = json_object_get(worker, "thresholds");
    for (size_t i = 0; i < json_array_size(thresholds) && facts->n_thresholds < LKS_MAX_FACT_THRESHOLDS; i++)
        facts->thresholds[facts->n_thresholds++] =
            (uint32_t)json_integer_value(json_array_get(thresholds, i));
}

void lks_facts_read(lks_facts *facts, const json_t *status) {
    const json_t *model = json_object_get(status, "model"), *workers = json_object_get(status, "workers");
    const json_t *disk = json_object_get(status, "disk"), *device = json_object_get(status, "device");
    const json_t *draft = json_object_get(status, "draft");
    *facts = (lks_facts){
        .pid = lks_json_count(status, "pid"),
        .has_model = json_is_object(model),
        .has_tokenizer = is_true(model, "has_tokenizer"),
        .has_chat_template = is_true(model, "has_chat_template"),
        .samples_unshaped = is_unshaped(json_object_get(model, "sampling")),
        .name = lks_text_label(model, "name"),
        .vocabulary = (uint32_t)lks_json_count(model, "vocabulary"),
        .context = (uint32_t)lks_json_count(model, "context"),
        .layers = (uint32_t)lks_json_count(model, "layers"),
        .weight_bytes = lks_json_count(model, "weight_bytes"),
        .weight_bytes_per_token = lks_json_count(model, "bytes_per_token"),
        .kv_bytes_per_token = lks_json_count(model, "kv_bytes_per_token"),
        .checkpoint_bytes = lks_json_count(model, "checkpoint_bytes"),
        .checkpoints_saved = lks_json_count(status, "checkpoints_saved"),
        .checkpoint_rows = (uint32_t)lks_json_count(status, "checkpoint_rows"),
        .selects_from = (uint32_t)lks_json_count(model, "selects_from"),
        .expert_bytes = lks_json_count(model, "expert_bytes"),
        .least_expert_cache = lks_json_count(model, "least_expert_cache"),
        .expert_misses = lks_json_count(json_object_get(status, "experts"), "misses"),
        .chunk = (uint32_t)lks_json_count(status, "chunk"),
        .parallel = (uint32_t)lks_json_count(status, "parallel"),
        .graphs = is_true(status, "graphs"),
        .requests = lks_json_count(status, "running") + lks_json_count(status, "waiting"),
        .steps = lks_json_count(status, "steps"),
        .largest_batch = lks_json_count(status, "largest_batch"),
        .preemptions = lks_json_count(status, "preemptions"),
        .pages_reloaded = lks_json_count(status, "pages_reloaded"),
        .pages_cached = lks_json_count(json_object_get(status, "arena"), "pages_cached") +
                        lks_json_count(device, "pages_cached"),
        .pages_copying = lks_json_count(status, "pages_copying"),
        .has_disk = json_is_object(disk),
        .disk_is_ready = is_true(disk, "ready"),
        .disk_pending = lks_json_count(disk, "pending"),
        .disk_read = lks_json_count(disk, "read"),
        .speculates = json_is_object(draft),
        .has_drafter = json_is_object(draft) && strcmp(lks_json_text(draft, "kind"), "off") != 0,
        .drafter_has_weights = json_is_string(json_object_get(draft, "name")),
        .most_drafts = (uint32_t)lks_json_count(draft, "most"),
        .draft_width = (uint32_t)lks_json_count(draft, "width"),
        .all_ready = true,
        .device_kv_bytes = lks_json_count(device, "bytes"),
        .resident_bytes = lks_json_count(status, "resident_bytes"),
        .peak_resident_bytes = lks_json_count(status, "peak_resident_bytes"),
    };
    for (size_t i = 0; i < json_array_size(workers); i++)
        add_worker(facts, json_array_get(workers, i));
}
