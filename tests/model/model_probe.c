/* Shows the tests what the loader knows but no command prints. It writes one JSON object.
 *   model_probe describe MODEL [QUANT]    sizes and text settings
 *   model_probe load MODEL [FIRST COUNT THREADS]   the progress reports and the digest of loading layers
 *   model_probe touch MODEL               sets the file's times at the first report
 *   model_probe cancel MODEL              cancels the load at its first report
 *   model_probe cut MODEL                 truncates the file at the first report
 *   model_probe damage MODEL FILE BYTES   opens it with each of the first BYTES of FILE changed in turn */
#include <fcntl.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "worker/model/model.h"

static json_t *text(const lks_buffer *buffer) {
    return buffer->size ? json_stringn(buffer->data, buffer->size) : json_null();
}

static json_t *strings(const lks_string_list *list) {
    json_t *array = json_array();
    for (uint32_t i = 0; i < lks_string_list_count(list); i++) {
        size_t size;
        const char *bytes = lks_string_list_get(list, i, &size);
        json_array_append_new(array, json_stringn(bytes, size));
    }
    return array;
}

static json_t *numbers(const lks_buffer *buffer, bool whole) {
    json_t *array = json_array();
    for (size_t i = 0; i < buffer->size / 4; i++)
        json_array_append_new(array, whole ? json_integer(((const int32_t *)buffer->data)[i])
                                           : json_real(((const float *)buffer->data)[i]));
    return array;
}

static json_t *integer(lks_optional_int number) {
    return number.present ? json_integer(number.value) : json_null();
}

static json_t *real(lks_optional_real number) {
    return number.present ? json_real(number.value) : json_null();
}

static json_t *digest(lks_digest value) {
    return json_sprintf("%016" PRIx64 "%016" PRIx64, value.high, value.low);
}

static json_t *describe(const lks_model *model, lks_error *err) {
    const lks_model_info *info = lks_model_describe(model);
    lks_vocabulary v;
    if (!lks_model_read_vocabulary(model, &v, err))
        return NULL;
    const struct {
        const char *key;
        json_t *value;
    } fields[] = {
        {"name", json_string(info->name)},
        {"family", json_string(info->family)},
        {"weight_type", json_string(info->weight_type)},
        {"context", json_integer(info->context)},
        {"parameters", json_integer((json_int_t)info->parameters)},
        {"page_bytes", json_integer((json_int_t)info->page_bytes)},
        {"checkpoint_bytes", json_integer((json_int_t)info->checkpoint_bytes)},
        {"weight_bytes", json_integer((json_int_t)info->weight_bytes)},
        {"bytes_per_token", json_integer((json_int_t)info->bytes_per_token)},
        {"has_tokenizer", json_boolean(v.kind != LKS_VOCABULARY_NONE)},
        {"tokenizer_json", text(&v.tokenizer_json)},
        {"pre", text(&v.pre)},
        {"tokens", strings(&v.tokens)},
        {"merges", strings(&v.merges)},
        {"token_types", numbers(&v.token_types, true)},
        {"scores", numbers(&v.scores, false)},
        {"bos_id", integer(v.bos_id)},
        {"eos_id", integer(v.eos_id)},
        {"add_bos", integer(v.add_bos)},
        {"chat_template", text(&v.chat_template)},
        {"tool_use_template", text(&v.tool_use_template)},
        {"stop_ids", numbers(&v.stop_ids, true)},
        {"do_sample", integer(v.sampling.do_sample)},
        {"top_k", integer(v.sampling.top_k)},
        {"temperature", real(v.sampling.temperature)},
        {"top_p", real(v.sampling.top_p)},
        {"min_p", real(v.sampling.min_p)},
        {"repetition_penalty", real(v.sampling.repetition_penalty)},
    };
    json_t *result = json_object();
    for (size_t i = 0; i < LKS_COUNT(fields); i++)
        json_object_set_new(result, fields[i].key, fields[i].value);
    lks_vocabulary_free(&v);
    return result;
}

typedef struct {
    const char *action, *path;
    json_t *reports;
} watcher;

static bool watch(void *context, uint64_t done_bytes, uint64_t total_bytes) {
    const watcher *self = context;
    json_array_append_new(self->reports, json_pack("[I,I]", (json_int_t)done_bytes, (json_int_t)total_bytes));
    if (strcmp(self->action, "cut") == 0)
        return truncate(self->path, 100) == 0;
    if (strcmp(self->action, "touch") == 0)
        return utimensat(AT_FDCWD, self->path, (struct timespec[2]){0}, 0) == 0;
    return strcmp(self->action, "cancel") != 0;
}

static json_t *load(lks_model *model, int argc, char **argv, lks_error *err) {
    watcher self = {argv[1], argv[2], json_array()};
    lks_model_load_options options = {.layers = {0, lks_model_describe(model)->n_layers},
                                      .capacity = {8, 8},
                                      .progress = watch,
                                      .progress_context = &self};
    if (argc == 6) {
        options.layers.first = (uint32_t)strtoul(argv[3], NULL, 10);
        options.layers.count = (uint32_t)strtoul(argv[4], NULL, 10);
        options.threads = (uint32_t)strtoul(argv[5], NULL, 10);
    }
    lks_device *device;
    lks_fault fault;
    bool ok =
        (lks_backend_get()->open(&device, 0, 1, 1, &fault) || lks_fail(err, LKS_EDEVICE, "%s", fault.text)) &&
        lks_model_load(model, device, &options, err);
    lks_backend_get()->close(device);
    json_t *result =
        ok ? json_pack("{s:O,s:o}", "reports", self.reports, "loaded", digest(lks_model_loaded_digest(model)))
           : NULL;
    json_decref(self.reports);
    return result;
}

static bool opens(const char *path, lks_error *err) {
    lks_model *model;
    json_t *description = NULL;
    if (lks_model_open(&model, lks_backend_get(), &(lks_model_options){.path = path}, err))
        description = describe(model, err);
    lks_model_close(model);
    bool ok = description != NULL;
    json_decref(description);
    return ok;
}

/* Counts the outcomes. A refusal must name the model, and must not blame memory. */
static json_t *damage(const char *path, const char *file, off_t bytes) {
    static const uint8_t flips[] = {0x01, 0x80};
    int fd = open(file, O_RDWR), opened = 0, refused = 0;
    json_t *unclear = json_array();
    uint8_t original;
    for (off_t at = 0; fd >= 0 && at < bytes && pread(fd, &original, 1, at) == 1; at++) {
        for (size_t i = 0; i <= LKS_COUNT(flips); i++) {
            lks_error err = {0};
            uint8_t changed = i < LKS_COUNT(flips) ? original ^ flips[i] : original;
            if (pwrite(fd, &changed, 1, at) != 1 || changed == original)
                break;
            if (opens(path, &err))
                opened++;
            else if (strstr(err.text, path) && err.code != LKS_ENOMEM && err.code != LKS_EINTERNAL)
                refused++;
            else
                json_array_append_new(unclear, json_string(err.text));
        }
    }
    if (fd >= 0)
        close(fd);
    return json_pack("{s:i,s:i,s:o}", "opened", opened, "refused", refused, "unclear", unclear);
}

int main(int argc, char **argv) {
    lks_model *model = NULL;
    lks_error err = {0};
    json_t *result = NULL;
    if (argc < 3)
        return 2;
    lks_model_options options = {.path = argv[2], .quant = argc == 4 ? argv[3] : NULL};
    if (strcmp(argv[1], "damage") == 0 && argc == 5)
        result = damage(argv[2], argv[3], strtol(argv[4], NULL, 10));
    else if (lks_model_open(&model, lks_backend_get(), &options, &err))
        result = strcmp(argv[1], "describe") == 0 ? describe(model, &err) : load(model, argc, argv, &err);
    lks_model_close(model);
    if (!result)
        result = json_pack("{s:s}", "error", err.text);
    json_dumpf(result, stdout, 0);
    json_decref(result);
    return err.code != LKS_OK;
}
