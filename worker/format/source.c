#include "worker/format/source.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "proto/utf8.h"
#include "worker/format/gguf.h"
#include "worker/format/safetensors.h"

#define MAX_TENSORS (1u << 20)
#define MAX_TENSOR_WEIGHTS (1ull << 48) /* keeps every size and offset far from overflow */

const lks_file *lks_source_add_file(lks_source *source, const char *path, lks_error *err) {
    lks_file *files = reallocarray(source->files, source->n_files + 1, sizeof *files);
    if (!files) {
        lks_error_set(err, LKS_ENOMEM, "no memory to open %s", path);
        return NULL;
    }
    source->files = files;
    return lks_file_open(&files[source->n_files], path, err) ? &files[source->n_files++] : NULL;
}

static bool measure_tensor(lks_tensor *tensor, const char *path, lks_error *err) {
    uint64_t weights = 1, cols = tensor->n_dims ? tensor->shape[tensor->n_dims - 1] : 1;
    for (uint32_t i = 0; i < tensor->n_dims; i++)
        if (__builtin_mul_overflow(weights, tensor->shape[i], &weights) || weights > MAX_TENSOR_WEIGHTS)
            return lks_fail(err, LKS_EFORMAT, "%s is damaged: tensor %s has a dimension of %" PRIu64, path,
                            tensor->name, tensor->shape[i]);
    const lks_type_info *type = tensor->type;
    if (type && cols % type->block_weights != 0)
        return lks_fail(err, LKS_EFORMAT, "%s: tensor %s has rows of %" PRIu64 ", but a %s block holds %u",
                        path, tensor->name, cols, type->name, type->block_weights);
    static const uint8_t raw_bytes[] = {
        [LKS_RAW_E4M3] = 1, [LKS_RAW_E8M0] = 1, [LKS_RAW_BYTE] = 1, [LKS_RAW_I32] = 4, [LKS_RAW_I64] = 8};
    tensor->bytes =
        type ? weights / type->block_weights * type->block_bytes : weights * raw_bytes[tensor->raw];
    return true;
}

bool lks_source_add_tensor(lks_source *source, const lks_tensor *tensor, lks_error *err) {
    lks_tensor copy = *tensor;
    copy.file = source->n_files - 1;
    const char *path = source->files[copy.file].path;
    if (!measure_tensor(&copy, path, err))
        return false;
    if (source->n_tensors == MAX_TENSORS)
        return lks_fail(err, LKS_EFORMAT, "%s: the model has more than %u tensors", path, MAX_TENSORS);
    if (source->n_tensors == source->tensor_capacity) {
        size_t capacity = 2 * source->tensor_capacity + 64;
        lks_tensor *tensors = reallocarray(source->tensors, capacity, sizeof *tensors);
        if (!tensors)
            return lks_fail(err, LKS_ENOMEM, "no memory to list the tensors of %s", path);
        source->tensors = tensors;
        source->tensor_capacity = capacity;
    }
    if (!(copy.name = strdup(tensor->name)))
        return lks_fail(err, LKS_ENOMEM, "no memory to list the tensors of %s", path);
    source->tensors[source->n_tensors++] = copy;
    return true;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const lks_tensor *)left)->name, ((const lks_tensor *)right)->name);
}

static int by_place(const void *left, const void *right) {
    const lks_tensor *a = left, *b = right;
    if (a->file != b->file)
        return a->file < b->file ? -1 : 1;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

/* Walks backwards, so that a cut file is reported with the full size that it should have. */
static bool check_places(lks_source *source, lks_error *err) {
    qsort(source->tensors, source->n_tensors, sizeof *source->tensors, by_place);
    for (size_t i = source->n_tensors; i-- > 0;) {
        const lks_tensor *tensor = &source->tensors[i], *next = tensor + 1;
        const lks_file *file = &source->files[tensor->file];
        uint64_t end = tensor->offset + tensor->bytes;
        if (end > file->size)
            return lks_file_truncated(file, "its tensor data", end, err);
        if (i + 1 < source->n_tensors && next->file == tensor->file && end > next->offset)
            return lks_fail(err, LKS_EFORMAT, "%s is damaged: tensors %s and %s overlap at byte %" PRIu64,
                            file->path, tensor->name, next->name, next->offset);
    }
    return true;
}

static bool index_tensors(lks_source *source, lks_error *err) {
    if (source->n_tensors == 0)
        return lks_fail(err, LKS_EFORMAT, "%s holds no tensors", source->path.text);
    if (!check_places(source, err))
        return false;
    qsort(source->tensors, source->n_tensors, sizeof *source->tensors, by_name);
    for (size_t i = 1; i < source->n_tensors; i++)
        if (by_name(&source->tensors[i - 1], &source->tensors[i]) == 0)
            return lks_fail(err, LKS_EFORMAT, "%s: tensor %s appears twice",
                            source->files[source->tensors[i].file].path, source->tensors[i].name);
    return true;
}

/* What a folder without model.safetensors or its index holds instead. Each name is "" if there is none. */
typedef struct {
    char gguf[NAME_MAX + 1], other_gguf[NAME_MAX + 1], safetensors[NAME_MAX + 1], pickle[NAME_MAX + 1];
} folder_survey;

static bool same_model(const char *a, const char *b) {
    size_t stem = lks_gguf_stem_length(a);
    return strlen(a) == strlen(b) && stem == lks_gguf_stem_length(b) && strncmp(a, b, stem) == 0;
}

static char *survey_slot(folder_survey *survey, const char *name) {
    if (name[0] == '.' || strstr(name, "mmproj")) /* A vision projector is no model. */
        return NULL;
    if (lks_ends_with(name, ".gguf"))
        return !survey->gguf[0] || same_model(survey->gguf, name) ? survey->gguf : survey->other_gguf;
    if (lks_ends_with(name, ".safetensors"))
        return survey->safetensors;
    bool pickle =
        (strstr(name, "pytorch_model") && lks_ends_with(name, ".bin")) || lks_ends_with(name, ".pth");
    return pickle ? survey->pickle : NULL;
}

static bool survey_folder(const char *folder, folder_survey *survey, lks_error *err) {
    DIR *listing = opendir(folder);
    if (!listing)
        return lks_fail(err, LKS_EIO, "cannot list %s: %s", folder, strerror(errno));
    for (const struct dirent *entry; (entry = readdir(listing));) {
        char *slot = survey_slot(survey, entry->d_name);
        if (slot)
            snprintf(slot, NAME_MAX + 1, "%s", entry->d_name);
    }
    closedir(listing);
    return true;
}

/* The hub's cache keeps owner/name in models--owner--name/snapshots/COMMIT. */
static void name_after_folder(lks_source *source, const char *folder) {
    static const char marker[] = "/models--";
    char real[PATH_MAX];
    const char *path = realpath(folder, real) ? real : folder, *owner = strstr(path, marker);
    owner = owner ? owner + strlen(marker) : "";
    const char *dashes = strstr(owner, "--"), *end = strstr(owner, "/snapshots/");
    if (dashes && end && dashes < end)
        snprintf(source->name, sizeof source->name, "%.*s/%.*s", (int)(dashes - owner), owner,
                 (int)(end - dashes - 2), dashes + 2);
    else
        snprintf(source->name, sizeof source->name, "%.255s", lks_file_name(path));
}

static bool open_hugging_face(lks_source *source, const char *folder, lks_error *err) {
    source->format = LKS_FORMAT_HUGGING_FACE;
    snprintf(source->path.text, sizeof source->path.text, "%s", folder);
    name_after_folder(source, folder);
    const lks_file *config =
        lks_source_add_file(source, lks_file_join(&source->settings_path, folder, "config.json"), err);
    lks_buffer text = {0};
    if (config && lks_file_text(config, &text, err))
        source->settings = lks_json_parse_object(config->path, text.data, text.size, err);
    lks_buffer_free(&text);
    return source->settings && lks_safetensors_read(source, folder, err);
}

static bool open_folder(lks_source *source, const char *folder, lks_error *err) {
    bool has_config = lks_folder_has(folder, "config.json"), has_weights = lks_safetensors_present(folder);
    if (has_config && has_weights)
        return open_hugging_face(source, folder, err);
    folder_survey found = {0};
    lks_file_path path;
    if (!survey_folder(folder, &found, err))
        return false;
    if (found.other_gguf[0])
        return lks_fail(err, LKS_EINVAL, "%s holds several GGUF models, such as %s and %s: name one", folder,
                        found.gguf, found.other_gguf);
    if (found.gguf[0])
        return lks_gguf_read(source, lks_file_join(&path, folder, found.gguf), err);
    if (!has_config)
        return lks_fail(err, LKS_EFORMAT, "%s has no config.json and no GGUF file", folder);
    if (found.safetensors[0])
        return lks_fail(err, LKS_EFORMAT,
                        "%s has %s, but no model.safetensors or model.safetensors.index.json", folder,
                        found.safetensors);
    if (found.pickle[0])
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "%s has only PyTorch weights (%s): convert them to safetensors or GGUF", folder,
                        found.pickle);
    return lks_fail(err, LKS_EFORMAT,
                    "%s has config.json but no weights: no model.safetensors and no GGUF file", folder);
}

static bool open_path(lks_source *source, const char *path, lks_error *err) {
    struct stat status;
    if (stat(path, &status) != 0)
        return lks_fail(err, LKS_EIO, "cannot open %s: %s", path, strerror(errno));
    if (S_ISDIR(status.st_mode))
        return open_folder(source, path, err);
    if (lks_ends_with(path, ".safetensors") || lks_ends_with(path, ".json"))
        return lks_fail(err, LKS_EINVAL, "%s is one part of a Hugging Face model: name its folder", path);
    return lks_gguf_read(source, path, err);
}

bool lks_source_open(lks_source **out, const char *path, lks_error *err) {
    *out = NULL;
    lks_source *source = calloc(1, sizeof *source);
    if (!source)
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", path);
    if (!open_path(source, path, err) || !index_tensors(source, err)) {
        lks_source_close(source);
        return false;
    }
    lks_utf8_clean_line(source->name);
    *out = source;
    return true;
}

const lks_tensor *lks_source_find(const lks_source *source, const char *name) {
    lks_tensor key = {.name = (char *)name};
    return bsearch(&key, source->tensors, source->n_tensors, sizeof key, by_name);
}

lks_settings lks_source_settings(const lks_source *source, lks_error *problem) {
    *problem = (lks_error){0};
    return (lks_settings){.object = source->settings, .path = source->settings_path.text, .problem = problem};
}

/* llama.cpp gives such a file its target's architecture, and leaves out the target's layers. */
static bool holds_only_mtp(const lks_source *source) {
    if (lks_source_find(source, "blk.0.attn_norm.weight"))
        return false;
    for (size_t i = 0; i < source->n_tensors; i++)
        if (lks_ends_with(source->tensors[i].name, ".nextn.eh_proj.weight"))
            return true;
    return false;
}

const char *lks_source_drafter_architecture(const lks_source *source) {
    static const char *const marks[] = {"dflash", "dspark", "eagle", "mtp"};
    const char *name =
        json_string_value(source->format == LKS_FORMAT_GGUF
                              ? json_object_get(source->settings, "general.architecture")
                              : json_array_get(json_object_get(source->settings, "architectures"), 0));
    for (size_t i = 0; name && i < LKS_COUNT(marks); i++)
        if (strcasestr(name, marks[i]))
            return name;
    return holds_only_mtp(source) ? "MTP" : NULL;
}

void lks_source_close(lks_source *source) {
    if (!source)
        return;
    for (size_t i = 0; i < source->n_tensors; i++)
        free(source->tensors[i].name);
    for (uint32_t i = 0; i < source->n_files; i++)
        lks_file_close(&source->files[i]);
    free(source->tensors);
    free(source->files);
    json_decref(source->settings);
    free(source);
}
