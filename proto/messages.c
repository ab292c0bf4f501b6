#include "proto/messages.h"

#include "proto/log.h"

/* Each table first defines OWNER as the struct that it describes. */
#define FIELD(member, type, size, record)                                                                    \
    { #member, LKS_FIELD_##type, offsetof(OWNER, member), size, record }
#define PLAIN(member, type) FIELD(member, type, 0, NULL)
#define U32(member) FIELD(member, U32, UINT32_MAX, NULL)
#define ENUM(member, last) FIELD(member, U32, last, NULL)
#define TEXT(member) FIELD(member, TEXT, sizeof(((OWNER *)0)->member), NULL)
#define BLOB(member, item) FIELD(member, BLOB, sizeof(item), NULL)
#define NESTED(member, record) FIELD(member, RECORD, 0, &(record))
#define LIST(member, record) FIELD(member, LIST, 0, &(record))
#define RECORD(name, ...)                                                                                    \
    static const lks_field name##_fields[] = {__VA_ARGS__};                                                  \
    static const lks_record name = {name##_fields, LKS_COUNT(name##_fields), sizeof(OWNER)}

_Static_assert(sizeof(lks_code) == sizeof(uint32_t), "enums travel as uint32_t");

static const lks_record nothing = {0};

#define OWNER lks_error
RECORD(failure, ENUM(code, LKS_EINTERNAL), TEXT(text));
#undef OWNER

#define OWNER lks_digest
RECORD(digest, PLAIN(low, U64), PLAIN(high, U64));
#undef OWNER

#define OWNER lks_open_message
RECORD(opening, U32(device_index), U32(threads), ENUM(log_level, LKS_LOG_DEBUG), U32(n_sharing), TEXT(math),
       TEXT(model), TEXT(quant), TEXT(draft), U32(chunk), U32(context), U32(parallel),
       PLAIN(want_vocabulary, BOOL), PLAIN(skips_kv_rounding, BOOL));
#undef OWNER

#define OWNER lks_device_message
RECORD(device, TEXT(name), TEXT(architecture), TEXT(math), U32(kernel_version), U32(threads), U32(host_cores),
       PLAIN(own_memory, BOOL), PLAIN(has_graphs, BOOL), PLAIN(has_plain, BOOL), PLAIN(free_bytes, U64),
       BLOB(thresholds, uint32_t));
#undef OWNER

#define OWNER lks_optional_int
RECORD(maybe_int, PLAIN(present, BOOL), PLAIN(value, I64));
#undef OWNER

#define OWNER lks_optional_real
RECORD(maybe_real, PLAIN(present, BOOL), PLAIN(value, F64));
#undef OWNER

#define OWNER lks_string_list
RECORD(strings, BLOB(bytes, char), BLOB(ends, uint32_t));
#undef OWNER

#define OWNER lks_sampling_defaults
RECORD(defaults, NESTED(do_sample, maybe_int), NESTED(top_k, maybe_int), NESTED(temperature, maybe_real),
       NESTED(top_p, maybe_real), NESTED(min_p, maybe_real), NESTED(repetition_penalty, maybe_real));
#undef OWNER

#define OWNER lks_vocabulary
RECORD(vocabulary, ENUM(kind, LKS_VOCABULARY_GGUF), BLOB(tokenizer_json, char),
       BLOB(tokenizer_config_json, char), BLOB(special_tokens_map_json, char), BLOB(model, char),
       BLOB(pre, char), NESTED(tokens, strings), NESTED(merges, strings), BLOB(token_types, int32_t),
       BLOB(scores, float), NESTED(bos_id, maybe_int), NESTED(eos_id, maybe_int), NESTED(eot_id, maybe_int),
       NESTED(eom_id, maybe_int), NESTED(unk_id, maybe_int), NESTED(add_bos, maybe_int),
       NESTED(add_eos, maybe_int), NESTED(add_space_prefix, maybe_int), BLOB(chat_template, char),
       BLOB(tool_use_template, char), BLOB(stop_ids, int32_t), NESTED(sampling, defaults));
#undef OWNER

#define OWNER lks_drafter_facts
RECORD(drafter, ENUM(kind, LKS_DRAFTER_MTP), TEXT(name), ENUM(most_drafts, LKS_MAX_DRAFTS), U32(context),
       PLAIN(reads_features, BOOL), PLAIN(is_sequential, BOOL), PLAIN(page_bytes, U64),
       PLAIN(weight_bytes, U64), PLAIN(borrows_tables, BOOL), PLAIN(seat_bytes, U64),
       PLAIN(checkpoint_bytes, U64));
#undef OWNER

#define OWNER lks_model_message
RECORD(model, TEXT(name), TEXT(family), TEXT(weight_type), U32(n_layers), U32(vocab), U32(context),
       U32(chunk), PLAIN(parameters, U64), PLAIN(page_bytes, U64), PLAIN(weight_bytes, U64),
       PLAIN(bytes_per_token, U64), BLOB(layers, lks_layer_size), PLAIN(first_bytes, U64),
       PLAIN(last_bytes, U64), PLAIN(tied_bytes, U64), PLAIN(scratch_bytes, U64),
       PLAIN(handoff_row_bytes, U64), NESTED(stamp, digest), PLAIN(checkpoint_bytes, U64),
       PLAIN(rounds_kv, BOOL), U32(selects_from), U32(n_experts), U32(n_chosen), NESTED(drafter, drafter),
       NESTED(vocabulary, vocabulary));
#undef OWNER

#define OWNER lks_load_message
RECORD(load, U32(first_layer), U32(n_layers), PLAIN(has_drafter, BOOL), U32(arena_slots), U32(device_slots),
       PLAIN(arena_bytes, U64), U32(context), PLAIN(pins_all, BOOL), TEXT(hash_folder), U32(n_seats),
       U32(arena_checkpoints), U32(device_checkpoints), PLAIN(checkpoints_offset, U64),
       PLAIN(expert_cache, U64), PLAIN(expert_ram, U64));
#undef OWNER

#define OWNER lks_expert_setup
RECORD(expert_setup, U32(cache_slots), U32(ram_slots), ENUM(reading, LKS_READING_BUFFERED),
       PLAIN(is_pinned, BOOL));
#undef OWNER

#define OWNER lks_ready_message
RECORD(ready, NESTED(device, device), NESTED(loaded, digest), PLAIN(has_hash, BOOL), NESTED(hash, digest),
       NESTED(experts, expert_setup));
#undef OWNER

#define OWNER lks_sampling
RECORD(sampling, PLAIN(temperature, F32), U32(top_k), PLAIN(top_p, F32), PLAIN(min_p, F32), PLAIN(seed, U64),
       U32(choice), PLAIN(repetition_penalty, F32), PLAIN(frequency_penalty, F32),
       PLAIN(presence_penalty, F32));
#undef OWNER

#define OWNER lks_job_state
RECORD(state, U32(seat), PLAIN(restores, BOOL), U32(from), U32(save_at), U32(to));
#undef OWNER

#define OWNER lks_job
RECORD(job, U32(position), U32(n_rows), U32(feedback), U32(n_outputs), U32(next_token), U32(n_uses),
       PLAIN(is_masked, BOOL), NESTED(sampling, sampling), PLAIN(logprobs, BOOL),
       ENUM(n_top, LKS_TOP_LOGPROBS), ENUM(logits, LKS_LOGITS_FULL), ENUM(n_drafts, LKS_MAX_DRAFTS),
       U32(drafts_from), PLAIN(drafter_reads, BOOL), U32(n_lagging), PLAIN(defers_reading, BOOL),
       ENUM(n_wanted, LKS_MAX_DRAFTS), U32(n_kept), U32(anchor), PLAIN(shows_draft_logits, BOOL),
       NESTED(state, state));
#undef OWNER

#define OWNER lks_kernel_path
RECORD(path, U32(threads), PLAIN(no_graphs, BOOL), PLAIN(plain, BOOL), PLAIN(no_avx512, BOOL),
       ENUM(expert_reads, LKS_READ_LAYERS), PLAIN(starts_cold, BOOL), PLAIN(shuffles_reads, BOOL));
#undef OWNER

#define OWNER lks_step_message
RECORD(step, PLAIN(id, U64), NESTED(path, path), PLAIN(handoff, U64), LIST(jobs, job), BLOB(tokens, uint32_t),
       BLOB(lagging, uint32_t), BLOB(slots, uint32_t), BLOB(uses, lks_token_use), BLOB(masks, uint32_t));
#undef OWNER

#define OWNER lks_job_failure
RECORD(job_failure, U32(job), NESTED(error, failure));
#undef OWNER

#define OWNER lks_expert_counts
RECORD(expert_counts, PLAIN(hits, U64), PLAIN(misses, U64), PLAIN(ram_hits, U64), PLAIN(bytes_read, U64),
       PLAIN(bytes_sent, U64), PLAIN(waves, U64));
#undef OWNER

#define OWNER lks_result_message
RECORD(result, PLAIN(step, U64), PLAIN(is_last, BOOL), BLOB(outputs, lks_output), BLOB(top_tokens, uint32_t),
       BLOB(top_logprobs, float), BLOB(logits, float), LIST(failures, job_failure),
       NESTED(experts, expert_counts), BLOB(drafts, uint32_t), BLOB(draft_logits, float),
       PLAIN(draft_nanoseconds, U64), PLAIN(other_nanoseconds, U64));
#undef OWNER

#define OWNER lks_copy_message
RECORD(copy, PLAIN(to_arena, BOOL), BLOB(pages, lks_page_copy));
#undef OWNER

#define OWNER lks_pinned_message
RECORD(pinned, U32(arena_slots));
#undef OWNER

const lks_record *lks_message_record(lks_message_kind kind) {
    static const lks_record *const records[LKS_MESSAGE_KINDS] = {
        [LKS_MESSAGE_FAILURE] = &failure, [LKS_MESSAGE_OPEN] = &opening,  [LKS_MESSAGE_DEVICE] = &device,
        [LKS_MESSAGE_MODEL] = &model,     [LKS_MESSAGE_LOAD] = &load,     [LKS_MESSAGE_READY] = &ready,
        [LKS_MESSAGE_STEP] = &step,       [LKS_MESSAGE_RESULT] = &result, [LKS_MESSAGE_COPY] = &copy,
        [LKS_MESSAGE_COPIED] = &nothing,  [LKS_MESSAGE_PINNED] = &pinned, [LKS_MESSAGE_HASHED] = &digest,
        [LKS_MESSAGE_QUIT] = &nothing,
    };
    return records[kind];
}

void lks_message_release(lks_message_kind kind, void *message) {
    lks_codec_release(lks_message_record(kind), message);
}
