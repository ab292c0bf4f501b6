#include "worker/format/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SINGLE_FILE "model.safetensors"
#define INDEX_FILE "model.safetensors.index.json"
#define MAX_HEADER_BYTES 100000000u /* the format's own limit */

static const lks_type_info *find_type(const char *dtype) {
    static const lks_type floats[] = {LKS_TYPE_F32, LKS_TYPE_F16, LKS_TYPE_BF16};
    for (size_t i = 0; i < LKS_COUNT(floats); i++)
        if (strcmp(dtype, lks_type_find(floats[i])->name) == 0)
            return lks_type_find(floats[i]);
    return NULL;
}

static lks_raw_type find_raw_type(const char *dtype) {
    static const struct {
        const char *dtype;
        lks_raw_type raw;
    } known[] = {{"F8_E4M3", LKS_RAW_E4M3}, {"F8_E8M0", LKS_RAW_E8M0}, {"I8", LKS_RAW_BYTE},
                 {"U8", LKS_RAW_BYTE},      {"I32", LKS_RAW_I32},      {"I64", LKS_RAW_I64}};
    for (size_t i = 0; i < LKS_COUNT(known); i++)
        if (strcmp(dtype, known[i].dtype) == 0)
            return known[i].raw;
    return LKS_RAW_NONE;
}

static bool read_wholes(const json_t *list, uint64_t *out, size_t most) {
    if (!json_is_array(list) || json_array_size(list) > most)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!lks_json_whole(json_array_get(list, i), &out[i]))
            return false;
    return true;
}

static bool add_tensor(lks_source *source, const lks_file *file, const char *name, const json_t *entry,
                       uint64_t data_start, lks_error *err) {
    const char *dtype = json_string_value(json_object_get(entry, "dtype"));
    const json_t *shape = json_object_get(entry, "shape"), *offsets = json_object_get(entry, "data_offsets");
    lks_tensor tensor = {.name = (char *)name, .n_dims = (uint32_t)json_array_size(shape)};
    uint64_t range[2] = {0};
    if (!dtype || !read_wholes(shape, tensor.shape, LKS_MAX_TENSOR_DIMS) || json_array_size(offsets) != 2 ||
        !read_wholes(offsets, range, 2) || range[1] < range[0])
        return lks_fail(err, LKS_EFORMAT,
                        "%s is damaged: tensor %s lacks a valid dtype, shape or data_offsets", file->path,
                        name);
    tensor.type = find_type(dtype);
    tensor.raw = find_raw_type(dtype);
    tensor.offset = data_start + range[0];
    snprintf(tensor.type_name, sizeof tensor.type_name, "%s", dtype);
    if (!lks_source_add_tensor(source, &tensor, err))
        return false;
    uint64_t bytes = source->tensors[source->n_tensors - 1].bytes;
    if ((tensor.type || tensor.raw != LKS_RAW_NONE) && bytes != range[1] - range[0])
        return lks_fail(err, LKS_EFORMAT,
                        "%s is damaged: tensor %s has %" PRIu64 " bytes, but its shape needs %" PRIu64,
                        file->path, name, range[1] - range[0], bytes);
    return true;
}

static bool read_header_size(const lks_file *file, uint64_t *size, lks_error *err) {
    if (file->size < sizeof *size)
        return lks_file_truncated(file, "its header", sizeof *size, err);
    if (!lks_file_read(file, 0, size, sizeof *size, err))
        return false;
    if (*size < 2 || *size > MAX_HEADER_BYTES)
        return lks_fail(err, LKS_EFORMAT,
                        "%s is not a safetensors file: it claims a header of %" PRIu64 " bytes", file->path,
                        *size);
    return *size <= file->size - sizeof *size ||
           lks_file_truncated(file, "its header", sizeof *size + *size, err);
}

static bool read_file(lks_source *source, const char *folder, const char *file_name, lks_error *err) {
    lks_file_path path;
    uint64_t size = 0;
    const lks_file *file = lks_source_add_file(source, lks_file_join(&path, folder, file_name), err);
    if (!file || !read_header_size(file, &size, err))
        return false;
    char *text = malloc(size + 1);
    if (!text)
        return lks_fail(err, LKS_ENOMEM, "no memory for the header of %s", file->path);
    json_t *header = NULL, *entry;
    if (lks_file_read(file, sizeof size, text, size, err))
        header = lks_json_parse_object(file->path, text, size, err);
    free(text);
    bool ok = header != NULL;
    const char *name;
    json_object_foreach(header, name, entry) {
        if (ok && strcmp(name, "__metadata__") != 0)
            ok = add_tensor(source, file, name, entry, sizeof size + size, err);
    }
    json_decref(header);
    return ok;
}

static bool is_open(const lks_source *source, const char *file_name) {
    for (uint32_t i = source->n_files; i-- > 0;)
        if (strcmp(lks_file_name(source->files[i].path), file_name) == 0)
            return true;
    return false;
}

static bool read_shards(lks_source *source, const char *folder, const char *index_path, json_t *weight_map,
                        lks_error *err) {
    const char *tensor;
    json_t *value;
    if (json_object_size(weight_map) == 0)
        return lks_fail(err, LKS_EFORMAT, "%s has no weight_map", index_path);
    json_object_foreach(weight_map, tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || strchr(shard, '/'))
            return lks_fail(err, LKS_EFORMAT, "%s: the shard of %s is not a file name in this folder",
                            index_path, tensor);
        if (is_open(source, shard))
            continue;
        if (!lks_folder_has(folder, shard))
            return lks_fail(err, LKS_EIO, "shard %s is missing: %s lists it", shard, index_path);
        if (!read_file(source, folder, shard, err))
            return false;
    }
    return true;
}

bool lks_safetensors_present(const char *folder) {
    return lks_folder_has(folder, SINGLE_FILE) || lks_folder_has(folder, INDEX_FILE);
}

bool lks_safetensors_read(lks_source *source, const char *folder, lks_error *err) {
    if (lks_folder_has(folder, SINGLE_FILE))
        return read_file(source, folder, SINGLE_FILE, err);
    lks_file_path path;
    json_t *index = lks_json_read_object(lks_file_join(&path, folder, INDEX_FILE), err);
    bool ok = index && read_shards(source, folder, path.text, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return ok;
}
