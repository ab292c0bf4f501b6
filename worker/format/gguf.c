#include "worker/format/gguf.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "worker/format/gguf_value.h"

#define MAX_KEYS (1u << 16)
#define MAX_NAME_BYTES 65535
#define MAX_DIMS 4
#define MAX_OFFSET (1ull << 60)
#define MAX_SHARDS 99999
#define TYPE_I32 26
#define TYPE_I64 27
#define SHARD_SUFFIX "-#####-of-#####.gguf"

static void name_type(lks_tensor *tensor, uint32_t id) {
    static const char *const unsupported[] = {
        [9] = "Q8_1",      [15] = "Q8_K",  [17] = "IQ2_XS", [18] = "IQ3_XXS",  [19] = "IQ1_S",
        [21] = "IQ3_S",    [22] = "IQ2_S", [24] = "I8",     [25] = "I16",      [26] = "I32",
        [27] = "I64",      [28] = "F64",   [29] = "IQ1_M",  [31] = "Q4_0_4_4", [32] = "Q4_0_4_8",
        [33] = "Q4_0_8_8", [34] = "TQ1_0", [35] = "TQ2_0",  [40] = "NVFP4",    [41] = "Q1_0",
        [42] = "Q2_0",
    };
    tensor->type = lks_type_find(id);
    tensor->raw = id == TYPE_I32 ? LKS_RAW_I32 : id == TYPE_I64 ? LKS_RAW_I64 : LKS_RAW_NONE;
    const char *name = tensor->type                  ? tensor->type->name
                       : id < LKS_COUNT(unsupported) ? unsupported[id]
                                                     : NULL;
    if (name)
        snprintf(tensor->type_name, sizeof tensor->type_name, "%s", name);
    else
        snprintf(tensor->type_name, sizeof tensor->type_name, "%u", id);
}

static bool read_counts(lks_gguf_cursor *cursor, uint64_t *n_tensors, uint64_t *n_keys) {
    const char *path = cursor->file->path;
    unsigned char magic[4];
    uint32_t version;
    if (!lks_gguf_take(cursor, magic, sizeof magic))
        return false;
    if (memcmp(magic, "GGUF", sizeof magic) != 0)
        return lks_fail(cursor->err, LKS_EFORMAT, "%s is not a GGUF file: it starts with %02x %02x %02x %02x",
                        path, magic[0], magic[1], magic[2], magic[3]);
    if (!lks_gguf_take(cursor, &version, sizeof version))
        return false;
    if (version != 0 && (version & 0xFFFFFF) == 0)
        return lks_fail(cursor->err, LKS_EUNSUPPORTED, "%s is a big-endian GGUF, which is not supported",
                        path);
    if (version != 2 && version != 3)
        return lks_fail(cursor->err, LKS_EUNSUPPORTED,
                        "%s is GGUF version %u, and only 2 and 3 are supported", path, version);
    if (!lks_gguf_take(cursor, n_tensors, sizeof *n_tensors) ||
        !lks_gguf_take(cursor, n_keys, sizeof *n_keys))
        return false;
    if (*n_keys > MAX_KEYS || *n_tensors > UINT32_MAX)
        return lks_fail(cursor->err, LKS_EFORMAT,
                        "%s is damaged: it claims %" PRIu64 " tensors and %" PRIu64 " keys in %" PRIu64
                        " bytes",
                        path, *n_tensors, *n_keys, cursor->file->size);
    return true;
}

static bool read_key(lks_gguf_cursor *cursor, lks_buffer *key, json_t *metadata) {
    json_t *value;
    if (!lks_gguf_take_string(cursor, key, MAX_NAME_BYTES))
        return false;
    if (json_object_get(metadata, key->data))
        return lks_fail(cursor->err, LKS_EFORMAT, "%s is damaged: key \"%s\" appears twice",
                        cursor->file->path, key->data);
    if (!lks_gguf_take_value(cursor, &value))
        return false;
    return json_object_set_new_nocheck(metadata, key->data, value) == 0 ||
           lks_fail(cursor->err, LKS_ENOMEM, "no memory for the keys of %s", cursor->file->path);
}

static bool read_tensor(lks_gguf_cursor *cursor, lks_buffer *name, uint32_t alignment, lks_source *source) {
    lks_tensor tensor = {0};
    uint32_t type;
    if (!lks_gguf_take_string(cursor, name, MAX_NAME_BYTES) ||
        !lks_gguf_take(cursor, &tensor.n_dims, sizeof tensor.n_dims))
        return false;
    tensor.name = name->data;
    if (tensor.n_dims > MAX_DIMS)
        return lks_fail(cursor->err, LKS_EFORMAT, "%s is damaged: tensor %s has %u dimensions",
                        cursor->file->path, tensor.name, tensor.n_dims);
    for (uint32_t i = tensor.n_dims; i-- > 0;)
        if (!lks_gguf_take(cursor, &tensor.shape[i], sizeof tensor.shape[i]))
            return false;
    if (!lks_gguf_take(cursor, &type, sizeof type) ||
        !lks_gguf_take(cursor, &tensor.offset, sizeof tensor.offset))
        return false;
    if (tensor.offset > MAX_OFFSET || tensor.offset % alignment != 0)
        return lks_fail(cursor->err, LKS_EFORMAT,
                        "%s is damaged: tensor %s has offset %" PRIu64 ", with an alignment of %u",
                        cursor->file->path, tensor.name, tensor.offset, alignment);
    name_type(&tensor, type);
    return lks_source_add_tensor(source, &tensor, cursor->err);
}

typedef struct {
    uint32_t index, count; /* index counts from 0; a whole file is shard 0 of 1 */
} shard_place;

/* Adds the file and its tensors to the source, and its keys to `metadata`. */
static bool read_file(lks_source *source, const char *path, json_t *metadata, shard_place *place,
                      lks_error *err) {
    lks_gguf_cursor cursor = {.file = lks_source_add_file(source, path, err), .err = err};
    lks_error problem = {0};
    lks_settings settings = {.object = metadata, .path = path, .problem = &problem};
    lks_buffer name = {0};
    uint64_t n_tensors = 0, n_keys = 0;
    bool ok = cursor.file && read_counts(&cursor, &n_tensors, &n_keys);
    for (uint64_t i = 0; ok && i < n_keys; i++)
        ok = read_key(&cursor, &name, metadata);
    uint32_t alignment = lks_setting_count(&settings, "general.alignment", 32, 1, 1u << 30);
    uint32_t n_shards = lks_setting_count(&settings, "split.count", 1, 0, MAX_SHARDS);
    /* Merging shards leaves a count of 0. */
    *place =
        (shard_place){lks_setting_count(&settings, "split.no", 0, 0, MAX_SHARDS), n_shards ? n_shards : 1};
    ok = ok && lks_settings_check(&settings, err);
    size_t first = source->n_tensors;
    for (uint64_t i = 0; ok && i < n_tensors; i++)
        ok = read_tensor(&cursor, &name, alignment, source);
    for (size_t i = first; i < source->n_tensors; i++)
        source->tensors[i].offset += (cursor.at + alignment - 1) / alignment * alignment;
    lks_buffer_free(&name);
    return ok;
}

/* The suffix of a shard's path, or NULL. */
static const char *shard_suffix(const char *path) {
    size_t length = strlen(path), tail = strlen(SHARD_SUFFIX);
    if (length < tail)
        return NULL;
    const char *suffix = path + length - tail;
    for (size_t i = 0; i < tail; i++)
        if (SHARD_SUFFIX[i] == '#' ? suffix[i] < '0' || suffix[i] > '9' : suffix[i] != SHARD_SUFFIX[i])
            return NULL;
    return suffix;
}

size_t lks_gguf_stem_length(const char *path) {
    return strlen(path) - strlen(shard_suffix(path)             ? SHARD_SUFFIX
                                 : lks_ends_with(path, ".gguf") ? ".gguf"
                                                                : "");
}

static bool read_shard(lks_source *source, const char *any_shard, shard_place wanted, lks_error *err) {
    lks_file_path path;
    snprintf(path.text, sizeof path.text, "%.*s-%05u-of-%05u.gguf", (int)lks_gguf_stem_length(any_shard),
             any_shard, wanted.index + 1, wanted.count);
    if (access(path.text, F_OK) != 0)
        return lks_fail(err, LKS_EIO, "shard %u of %u is missing: %s", wanted.index + 1, wanted.count,
                        path.text);
    json_t *metadata = wanted.index == 0 ? json_incref(source->settings) : json_object();
    shard_place place;
    bool ok = read_file(source, path.text, metadata, &place, err);
    json_decref(metadata);
    if (ok && (place.index != wanted.index || place.count != wanted.count))
        return lks_fail(err, LKS_EFORMAT, "%s holds shard %u of %u, not %u of %u", path.text, place.index + 1,
                        place.count, wanted.index + 1, wanted.count);
    return ok;
}

/* Shards of different splits could lose a tensor that a model may do without, such as its head. */
static bool check_tensor_count(const lks_source *source, lks_error *err) {
    uint64_t stated;
    if (!lks_json_whole(json_object_get(source->settings, "split.tensors.count"), &stated) ||
        stated == source->n_tensors)
        return true;
    return lks_fail(err, LKS_EFORMAT, "%s promises %" PRIu64 " tensors, but its %u shards hold %zu",
                    source->files[0].path, stated, source->n_files, source->n_tensors);
}

static bool read_files(lks_source *source, const char *path, lks_error *err) {
    const char *suffix = shard_suffix(path);
    shard_place place = {.count = suffix ? (uint32_t)strtoul(suffix + strlen("-#####-of-"), NULL, 10) : 1};
    if (place.count > 1) {
        for (; place.index < place.count; place.index++)
            if (!read_shard(source, path, place, err))
                return false;
        return check_tensor_count(source, err);
    }
    if (!read_file(source, path, source->settings, &place, err))
        return false;
    return place.count == 1 ||
           lks_fail(err, LKS_EFORMAT, "%s is shard %u of %u, so its name must end in -%05u-of-%05u.gguf",
                    path, place.index + 1, place.count, place.index + 1, place.count);
}

bool lks_gguf_read(lks_source *source, const char *path, lks_error *err) {
    source->format = LKS_FORMAT_GGUF;
    if (!(source->settings = json_object()))
        return lks_fail(err, LKS_ENOMEM, "no memory to open %s", path);
    if (!read_files(source, path, err))
        return false;
    snprintf(source->path.text, sizeof source->path.text, "%s", source->files[0].path);
    source->settings_path = source->path;

    /* general.name is often a commit hash or the name of a temporary folder. */
    const char *name = lks_file_name(path);
    snprintf(source->name, sizeof source->name, "%.*s", (int)lks_gguf_stem_length(name), name);
    return true;
}
