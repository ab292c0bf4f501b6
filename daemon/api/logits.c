/* POST /lockstep/logits. Rows are numbered by the token that they follow, one less than the engine's
 * position. */
#include <inttypes.h>

#include "daemon/api/call.h"
#include "daemon/text/json_write.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows are sent as they lie in memory");

enum { TOKENS, DIGESTS };

static bool read_tier(lks_tier *tier, const json_t *name, lks_problem *problem) {
    *tier = lks_is_text(name, "disk")    ? LKS_TIER_DISK
            : lks_is_text(name, "arena") ? LKS_TIER_ARENA
                                         : LKS_TIER_DEVICE;
    return !name || *tier != LKS_TIER_DEVICE || lks_is_text(name, "device") ||
           lks_invalid(problem, "from", "from must be \"device\", \"arena\" or \"disk\"");
}

static bool read_expert_reads(lks_expert_reads *reads, const json_t *name, lks_problem *problem) {
    *reads = lks_is_text(name, "layers")   ? LKS_READ_LAYERS
             : lks_is_text(name, "chosen") ? LKS_READ_CHOSEN
                                           : LKS_READ_AUTO;
    return !name || *reads != LKS_READ_AUTO || lks_is_text(name, "auto") ||
           lks_invalid(problem, "expert_reads", "expert_reads must be \"auto\", \"chosen\" or \"layers\"");
}

static bool read_path(lks_request_path *path, const json_t *sequence, lks_problem *problem) {
    json_t *given = NULL;
    bool graphs = true, avx512 = true;
    bool ok = lks_read_typed(sequence, "path", JSON_OBJECT, &given, problem) &&
              lks_read_count(given, "chunk", 0, UINT32_MAX, &path->chunk, problem) &&
              lks_read_count(given, "threads", 0, UINT32_MAX, &path->kernels.threads, problem) &&
              lks_read_bool(given, "graphs", &graphs, problem) &&
              lks_read_bool(given, "plain", &path->kernels.plain, problem) &&
              lks_read_bool(given, "avx512", &avx512, problem) &&
              read_expert_reads(&path->kernels.expert_reads, lks_field(given, "expert_reads"), problem) &&
              lks_read_bool(given, "cold_experts", &path->kernels.starts_cold, problem) &&
              lks_read_bool(given, "shuffle_reads", &path->kernels.shuffles_reads, problem) &&
              lks_read_bool(given, "reload", &path->reload, problem) &&
              lks_read_count(given, "preempt", 0, UINT32_MAX, &path->preempt, problem) &&
              read_tier(&path->from, lks_field(given, "from"), problem);
    path->kernels.no_graphs = !graphs;
    path->kernels.no_avx512 = !avx512;
    return ok;
}

static bool read_stop_tokens(lks_task *task, const json_t *sequence, lks_problem *problem) {
    const char *name = "stop_token_ids";
    lks_request_params *params = &task->params;
    if (!lks_read_id_list(task, sequence, name, &params->stop_tokens, &params->n_stop_tokens, problem))
        return false;
    if (params->n_stop_tokens > LKS_MOST_STOPS)
        return lks_invalid(problem, name, "%s may have at most %d ids", name, LKS_MOST_STOPS);
    return params->n_stop_tokens == 0 || !task->stream ||
           lks_invalid(problem, name, "the format \"f32\" states its rows in advance, so it takes no %s",
                       name);
}

static bool add_sequence(lks_task *task, const json_t *sequence, lks_problem *problem) {
    lks_request_params *params = &task->params;
    *params = (lks_request_params){.sampling = LKS_SAMPLING_GREEDY,
                                   .logits = task->stream ? LKS_LOGITS_FULL : LKS_LOGITS_DIGEST,
                                   .bypasses_cache = !lks_field(sequence, "cache_salt"),
                                   .draft_width = LKS_DRAFT_OFF};
    return lks_read_max_tokens(task, sequence, "max_tokens", problem) &&
           lks_read_sampling(task, sequence, problem) && lks_read_caching(task, sequence, problem) &&
           lks_read_drafting(task, sequence, problem) && read_stop_tokens(task, sequence, problem) &&
           lks_read_bool(sequence, "prompt_rows", &params->prompt_rows, problem) &&
           read_path(&params->path, sequence, problem) &&
           lks_task_add_ids(task, lks_field(sequence, "ids"), "ids", problem);
}

static bool read_request(lks_call *call, json_t *body, lks_problem *problem) {
    lks_task *task = &call->task;
    const json_t *format = lks_field(body, "format"), *sequences = lks_field(body, "sequences");
    size_t n_sequences = json_array_size(sequences);
    task->stream = lks_is_text(format, "f32");
    if (format && !task->stream && !lks_is_text(format, "digests"))
        return lks_invalid(problem, "format", "format must be \"digests\" or \"f32\"");
    if (!lks_read_constraint(task, body, problem))
        return false;
    if (n_sequences == 0)
        return lks_invalid(problem, "sequences", "sequences must be a list of at least one sequence");
    if (task->stream && n_sequences > 1)
        return lks_invalid(problem, "sequences", "the format \"f32\" takes one sequence, not %zu",
                           n_sequences);
    for (size_t i = 0; i < n_sequences; i++)
        if (!add_sequence(task, json_array_get(sequences, i), problem))
            return false;
    return true;
}

static size_t first_row(const lks_request_params *params) {
    return params->prompt_rows ? 0 : params->n_prompt - 1;
}

static size_t count_rows(const lks_request_params *params) {
    if (params->max_tokens == 0)
        return params->prompt_rows ? params->n_prompt : 0;
    return params->n_prompt - 1 + params->max_tokens - first_row(params);
}

static void begin(lks_call *call) {
    lks_buffer_printf(&call->headers,
                      "Content-Type: application/octet-stream\r\nTrailer: Lockstep-Error\r\n"
                      "Lockstep-Rows: %zu\r\nLockstep-Vocabulary: %u\r\n",
                      count_rows(&call->task.prompts[0].params), call->task.model->facts->vocab);
}

static void event(lks_call *call, lks_choice *choice, const lks_row *row) {
    if (!row)
        return;
    if (call->task.stream) {
        lks_buffer_append(&call->out, row->logits, call->task.model->facts->vocab * sizeof(float));
        return;
    }
    lks_buffer_printf(lks_next_item(&choice->lists[DIGESTS]), "\"%016" PRIx64 "\"", row->digest);
    if (!row->in_prompt)
        lks_write_count(lks_next_item(&choice->lists[TOKENS]), row->token);
}

static void end(lks_call *call) {
    lks_buffer *out = &call->out;
    if (call->task.stream)
        return;
    lks_buffer_printf(out, "{\"vocabulary\":%u,\"sequences\":[", call->task.model->facts->vocab);
    for (size_t i = 0; i < call->n_choices; i++) {
        lks_choice *choice = &call->choices[i];
        lks_write_list(out, i > 0 ? ",{\"tokens\":" : "{\"tokens\":", &choice->lists[TOKENS]);
        lks_buffer_printf(out, ",\"first_row\":%zu,\"cached_tokens\":%u", first_row(&choice->prompt->params),
                          choice->n_cached);
        lks_buffer_printf(out, ",\"accepted\":%u,\"rejected\":%u,\"cycles\":%u", choice->drafts.accepted,
                          choice->drafts.rejected, choice->drafts.cycles);
        lks_write_list(out, ",\"digests\":", &choice->lists[DIGESTS]);
        lks_buffer_puts(out, "}");
    }
    lks_buffer_puts(out, "]}");
}

/* An error's text has no control characters, so it cannot end the line. */
static void abort_rows(lks_call *call, const lks_problem *problem) {
    lks_buffer_printf(&call->trailers, "Lockstep-Error: %s\r\n", problem->error.text);
}

const lks_dialect lks_logits_dialect = {
    .read = read_request, .begin = begin, .event = event, .end = end, .abort = abort_rows};
