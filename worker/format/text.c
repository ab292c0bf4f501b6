#include "worker/format/text.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "proto/log.h"
#include "worker/format/deepseek4_template.h"
#include "worker/format/gguf_value.h"

static void append(const lks_settings *settings, lks_buffer *out, const void *bytes, size_t size) {
    if (!lks_buffer_append(out, bytes, size))
        lks_settings_refuse(settings, LKS_ENOMEM, "no memory for its text settings");
}

/* Keeps what the buffer has, if anything: sources are read in their order of precedence. */
static void take_text(const lks_settings *settings, const char *key, lks_buffer *out) {
    const char *text = lks_setting_text(settings, key, NULL);
    if (text && out->size == 0)
        append(settings, out, text, json_string_length(lks_setting(settings, key)));
}

static lks_optional_real optional_real(const lks_settings *settings, const char *key) {
    return (lks_optional_real){lks_setting(settings, key) != NULL, lks_setting_real(settings, key, 0)};
}

static lks_optional_int optional_flag(const lks_settings *settings, const char *key) {
    return (lks_optional_int){lks_setting(settings, key) != NULL, lks_setting_flag(settings, key, false)};
}

/* Files spell "off" as -1. */
static lks_optional_int optional_top_k(const lks_settings *settings) {
    bool off = lks_setting_real(settings, "top_k", 0) < 0;
    return (lks_optional_int){lks_setting(settings, "top_k") != NULL,
                              off ? 0 : lks_setting_count(settings, "top_k", 0, 0, INT32_MAX)};
}

/* Files spell "none" as -1, signed or not. */
static lks_optional_int optional_id(const lks_settings *settings, const char *key) {
    double id = lks_setting_real(settings, key, -1);
    if (id < 0 || id == UINT32_MAX)
        return (lks_optional_int){0};
    return (lks_optional_int){true, lks_setting_count(settings, key, 0, 0, INT32_MAX)};
}

static lks_sampling_defaults sampling_defaults(const lks_settings *settings, const char *temperature_key,
                                               const char *penalty_key) {
    return (lks_sampling_defaults){
        .do_sample = optional_flag(settings, "do_sample"),
        .top_k = optional_top_k(settings),
        .temperature = optional_real(settings, temperature_key),
        .top_p = optional_real(settings, "top_p"),
        .min_p = optional_real(settings, "min_p"),
        .repetition_penalty = optional_real(settings, penalty_key),
    };
}

/* An id that the model cannot produce stops nothing, and is left out. */
static void take_stop_ids(const lks_settings *settings, uint32_t vocab, lks_buffer *out) {
    const json_t *value = lks_setting(settings, "eos_token_id");
    size_t count = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        uint64_t whole;
        if (!json_is_number(item))
            lks_settings_refuse(settings, LKS_EFORMAT, "eos_token_id must be a token id or a list of them");
        if (lks_json_whole(item, &whole) && whole < vocab)
            append(settings, out, &(int32_t){(int32_t)whole}, sizeof(int32_t));
    }
}

static bool drop_repeated_ids(const lks_source *source, uint32_t vocab, lks_buffer *list, lks_error *err) {
    bool *is_listed = calloc(vocab, sizeof *is_listed);
    if (!is_listed)
        return lks_fail(err, LKS_ENOMEM, "%s: no memory for its stop tokens", source->path.text);
    int32_t *ids = LKS_ITEMS(*list, int32_t);
    size_t n_kept = 0;
    for (size_t i = 0; i < LKS_N_ITEMS(*list, int32_t); i++) {
        if (!is_listed[ids[i]])
            ids[n_kept++] = ids[i];
        is_listed[ids[i]] = true;
    }
    lks_buffer_truncate(list, n_kept * sizeof *ids);
    free(is_listed);
    return true;
}

static bool take_numbers(const lks_source *source, const char *key, bool whole, lks_buffer *out,
                         lks_error *err) {
    lks_buffer doubles = {0};
    bool ok = lks_gguf_doubles(source, key, &doubles, err);
    for (size_t at = 0; ok && at < doubles.size; at += sizeof(double)) {
        double number;
        memcpy(&number, doubles.data + at, sizeof number);
        int32_t integer = fabs(number) <= INT32_MAX ? (int32_t)number : 0;
        float real = (float)number;
        ok = lks_buffer_append(out, whole ? (const void *)&integer : &real, sizeof real) ||
             lks_fail(err, LKS_ENOMEM, "%s: no memory for %s", source->path.text, key);
    }
    lks_buffer_free(&doubles);
    return ok;
}

static bool read_gguf(const lks_source *source, uint32_t vocab, lks_vocabulary *out, lks_error *err) {
    lks_error problem;
    lks_settings all = lks_source_settings(source, &problem), sampling = all, keys = all;
    sampling.prefix = "general.sampling";
    keys.prefix = "tokenizer.ggml";
    out->sampling = sampling_defaults(&sampling, "temp", "penalty_repeat");
    take_text(&all, "tokenizer.chat_template", &out->chat_template);
    take_text(&all, "tokenizer.chat_template.tool_use", &out->tool_use_template);
    const char *model = lks_setting_text(&keys, "model", "none");
    if (strcmp(model, "none") == 0 || strcmp(model, "no_vocab") == 0) {
        take_stop_ids(&keys, vocab, &out->stop_ids);
        return lks_settings_check(&all, err);
    }
    out->kind = LKS_VOCABULARY_GGUF;
    take_text(&keys, "model", &out->model);
    take_text(&keys, "pre", &out->pre);
    out->bos_id = optional_id(&keys, "bos_token_id");
    out->eos_id = optional_id(&keys, "eos_token_id");
    out->eot_id = optional_id(&keys, "eot_token_id");
    out->eom_id = optional_id(&keys, "eom_token_id");
    out->unk_id = optional_id(&keys, "unknown_token_id");
    out->add_bos = optional_flag(&keys, "add_bos_token");
    out->add_eos = optional_flag(&keys, "add_eos_token");
    out->add_space_prefix = optional_flag(&keys, "add_space_prefix");
    return lks_settings_check(&all, err) &&
           lks_gguf_strings(source, "tokenizer.ggml.tokens", &out->tokens, err) &&
           lks_gguf_strings(source, "tokenizer.ggml.merges", &out->merges, err) &&
           take_numbers(source, "tokenizer.ggml.token_type", true, &out->token_types, err) &&
           take_numbers(source, "tokenizer.ggml.scores", false, &out->scores, err);
}

static bool read_if_present(const char *folder, const char *name, lks_buffer *out, lks_error *err) {
    lks_file_path path;
    return !lks_folder_has(folder, name) || lks_file_read_text(lks_file_join(&path, folder, name), out, err);
}

typedef void settings_reader(const lks_settings *settings, uint32_t vocab, lks_vocabulary *out);

static void take_generation_config(const lks_settings *settings, uint32_t vocab, lks_vocabulary *out) {
    take_stop_ids(settings, vocab, &out->stop_ids);
    out->sampling = sampling_defaults(settings, "temperature", "repetition_penalty");
}

/* One template, or a list of named ones. */
static void take_templates(const lks_settings *settings, uint32_t vocab, lks_vocabulary *out) {
    (void)vocab;
    const json_t *list = lks_setting(settings, "chat_template");
    if (!json_is_array(list))
        take_text(settings, "chat_template", &out->chat_template);
    for (size_t i = 0; i < json_array_size(list); i++) {
        lks_settings entry = *settings;
        entry.object = json_array_get(list, i);
        const char *name = lks_setting_text(&entry, "name", "");
        if (strcmp(name, "default") == 0)
            take_text(&entry, "template", &out->chat_template);
        else if (strcmp(name, "tool_use") == 0)
            take_text(&entry, "template", &out->tool_use_template);
    }
}

static bool visit_if_present(const char *folder, const char *name, settings_reader *take, uint32_t vocab,
                             lks_vocabulary *out, lks_error *err) {
    if (!lks_folder_has(folder, name))
        return true;
    lks_file_path path;
    lks_error problem = {0};
    json_t *object = lks_json_read_object(lks_file_join(&path, folder, name), err);
    if (!object)
        return false;
    lks_settings settings = {.object = object, .path = path.text, .problem = &problem};
    take(&settings, vocab, out);
    json_decref(object);
    return lks_settings_check(&settings, err);
}

static bool read_tokenizer_files(const char *folder, lks_vocabulary *out, lks_error *err) {
    if (!lks_folder_has(folder, "tokenizer.json")) {
        if (lks_folder_has(folder, "tokenizer.model") || lks_folder_has(folder, "vocab.json"))
            lks_log(LKS_LOG_WARN, "%s has a tokenizer but no tokenizer.json, so it takes only token ids",
                    folder);
        return true;
    }
    out->kind = LKS_VOCABULARY_JSON;
    return read_if_present(folder, "tokenizer.json", &out->tokenizer_json, err) &&
           read_if_present(folder, "tokenizer_config.json", &out->tokenizer_config_json, err) &&
           read_if_present(folder, "special_tokens_map.json", &out->special_tokens_map_json, err);
}

static bool read_folder(const lks_source *source, uint32_t vocab, lks_vocabulary *out, lks_error *err) {
    const char *folder = source->path.text;
    lks_error problem;
    lks_settings config = lks_source_settings(source, &problem);
    lks_settings text_config = lks_setting_group(&config, "text_config");
    take_stop_ids(&config, vocab, &out->stop_ids);
    take_stop_ids(&text_config, vocab, &out->stop_ids);
    return lks_settings_check(&config, err) && read_tokenizer_files(folder, out, err) &&
           visit_if_present(folder, "generation_config.json", take_generation_config, vocab, out, err) &&
           read_if_present(folder, "chat_template.jinja", &out->chat_template, err) &&
           read_if_present(folder, "additional_chat_templates/tool_use.jinja", &out->tool_use_template,
                           err) &&
           visit_if_present(folder, "tokenizer_config.json", take_templates, vocab, out, err) &&
           visit_if_present(folder, "chat_template.json", take_templates, vocab, out, err);
}

/* DeepSeek publishes V4's prompt form as a program, not as a template. The releases that came with DSpark
 * read reasoning_effort otherwise than the first. */
static bool supply_missing_template(const lks_source *source, lks_vocabulary *out, lks_error *err) {
    lks_error problem;
    lks_settings settings = lks_source_settings(source, &problem);
    bool is_gguf = source->format == LKS_FORMAT_GGUF;
    const char *family = lks_setting_text(&settings, is_gguf ? "general.architecture" : "model_type", "");
    if (out->kind == LKS_VOCABULARY_NONE || out->chat_template.size > 0 ||
        strcmp(family, is_gguf ? "deepseek4" : "deepseek_v4") != 0)
        return true;
    lks_buffer_printf(&out->chat_template, "{%%- set is_first_release = %s -%%}%s",
                      lks_setting(&settings, "dspark_block_size") ? "false" : "true", lks_deepseek4_template);
    return !out->chat_template.failed ||
           lks_fail(err, LKS_ENOMEM, "%s: no memory for its chat template", source->path.text);
}

bool lks_source_read_vocabulary(const lks_source *source, uint32_t vocab, lks_vocabulary *out,
                                lks_error *err) {
    *out = (lks_vocabulary){0};
    if ((source->format == LKS_FORMAT_GGUF ? read_gguf : read_folder)(source, vocab, out, err) &&
        drop_repeated_ids(source, vocab, &out->stop_ids, err) && supply_missing_template(source, out, err))
        return true;
    lks_vocabulary_free(out);
    return false;
}
