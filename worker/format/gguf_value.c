#include "worker/format/gguf_value.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "model files are read in the host's byte order");

#define MAX_STRING_BYTES (256u << 20) /* a whole tokenizer.json may be one value */
#define MAX_ARRAY_ITEMS (1u << 24)
#define MAX_ARRAY_DEPTH 8

enum { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, N_VALUE_TYPES };

/* For strings and arrays, the least that one can take. */
static const uint8_t value_bytes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

static bool damaged(const lks_gguf_cursor *cursor, const char *what, uint64_t value) {
    return lks_fail(cursor->err, LKS_EFORMAT, "%s is damaged: the %s before byte %" PRIu64 " is %" PRIu64,
                    cursor->file->path, what, cursor->at, value);
}

static bool has_room(const lks_gguf_cursor *cursor, uint64_t size) {
    return size <= cursor->file->size - cursor->at ||
           lks_file_truncated(cursor->file, "its header", cursor->at + size, cursor->err);
}

static bool skip(lks_gguf_cursor *cursor, uint64_t size) {
    if (!has_room(cursor, size))
        return false;
    cursor->at += size;
    return true;
}

bool lks_gguf_take(lks_gguf_cursor *cursor, void *out, size_t size) {
    uint64_t at = cursor->at, left = cursor->file->size - at;
    if (!skip(cursor, size))
        return false;
    if (size > sizeof cursor->window)
        return lks_file_read(cursor->file, at, out, size, cursor->err);
    if (at + size > cursor->window_at + cursor->window_size) {
        cursor->window_at = at;
        cursor->window_size = left < sizeof cursor->window ? left : sizeof cursor->window;
        if (!lks_file_read(cursor->file, at, cursor->window, cursor->window_size, cursor->err))
            return false;
    }
    memcpy(out, cursor->window + (at - cursor->window_at), size);
    return true;
}

static bool take_count(lks_gguf_cursor *cursor, const char *what, uint64_t most, uint64_t *count) {
    return lks_gguf_take(cursor, count, sizeof *count) && (*count <= most || damaged(cursor, what, *count));
}

static bool take_type(lks_gguf_cursor *cursor, uint32_t *type) {
    if (!lks_gguf_take(cursor, type, sizeof *type))
        return false;
    return *type < N_VALUE_TYPES || damaged(cursor, "value type", *type);
}

static bool no_memory(const lks_gguf_cursor *cursor) {
    return lks_fail(cursor->err, LKS_ENOMEM, "no memory for the metadata of %s", cursor->file->path);
}

bool lks_gguf_take_string(lks_gguf_cursor *cursor, lks_buffer *out, uint64_t most_bytes) {
    uint64_t size;
    if (!take_count(cursor, "string length", most_bytes, &size) || !has_room(cursor, size))
        return false;
    lks_buffer_truncate(out, 0);
    char *bytes = lks_buffer_extend(out, size);
    return bytes ? lks_gguf_take(cursor, bytes, size) : no_memory(cursor);
}

static bool take_number(lks_gguf_cursor *cursor, uint32_t type, double *out) {
    union {
        uint64_t u64;
        int64_t i64;
        int32_t i32;
        int16_t i16;
        int8_t i8;
        float f32;
        double f64;
    } raw = {0};
    if (!lks_gguf_take(cursor, &raw, value_bytes[type]))
        return false;
    *out = type == F32   ? raw.f32
           : type == F64 ? raw.f64
           : type == I8  ? raw.i8
           : type == I16 ? raw.i16
           : type == I32 ? raw.i32
           : type == I64 ? (double)raw.i64
                         : (double)raw.u64;
    return true;
}

static bool take_array_head(lks_gguf_cursor *cursor, uint32_t *type, uint64_t *count) {
    return take_type(cursor, type) && take_count(cursor, "array length", MAX_ARRAY_ITEMS, count) &&
           has_room(cursor, *count * value_bytes[*type]);
}

static bool skip_array(lks_gguf_cursor *cursor, unsigned depth) {
    uint32_t type;
    uint64_t count, size;
    if (depth > MAX_ARRAY_DEPTH)
        return damaged(cursor, "depth of arrays", depth);
    if (!take_array_head(cursor, &type, &count))
        return false;
    if (type != STRING && type != ARRAY)
        return skip(cursor, count * value_bytes[type]);
    for (uint64_t i = 0; i < count; i++)
        if (type == ARRAY
                ? !skip_array(cursor, depth + 1)
                : !take_count(cursor, "string length", MAX_STRING_BYTES, &size) || !skip(cursor, size))
            return false;
    return true;
}

bool lks_gguf_take_value(lks_gguf_cursor *cursor, json_t **out) {
    uint32_t type;
    double number;
    *out = NULL;
    if (!take_type(cursor, &type))
        return false;
    if (type == ARRAY) {
        json_int_t at = (json_int_t)cursor->at;
        if (!skip_array(cursor, 1))
            return false;
        *out = json_pack("{s:I}", "array_at", at);
    } else if (type == STRING) {
        lks_buffer text = {0};
        bool ok = lks_gguf_take_string(cursor, &text, MAX_STRING_BYTES);
        *out = ok ? json_stringn_nocheck(text.data, text.size) : NULL;
        lks_buffer_free(&text);
        if (!ok)
            return false;
    } else if (!take_number(cursor, type, &number)) {
        return false;
    } else if (type == BOOL) {
        *out = json_boolean(number != 0);
    } else {
        *out = isfinite(number) ? json_real(number) : json_string(isnan(number) ? "NaN" : "Infinity");
    }
    return *out || no_memory(cursor);
}

/* Moves to the first item. A missing key is an array of none. */
static bool enter_array(lks_gguf_cursor *cursor, const lks_source *source, const char *key, bool strings,
                        uint32_t *type, uint64_t *count) {
    const json_t *value = json_object_get(source->settings, key);
    *count = 0;
    if (!value)
        return true;
    cursor->at = (uint64_t)json_integer_value(json_object_get(value, "array_at"));
    if (json_is_object(value) && !take_array_head(cursor, type, count))
        return false;
    if (!json_is_object(value) || (*count > 0 && (*type == ARRAY || (*type == STRING) != strings)))
        return lks_fail(cursor->err, LKS_EFORMAT, "%s: %s is not a list of %s", cursor->file->path, key,
                        strings ? "strings" : "numbers");
    return true;
}

bool lks_gguf_strings(const lks_source *source, const char *key, lks_string_list *out, lks_error *err) {
    lks_gguf_cursor cursor = {.file = &source->files[0], .err = err};
    lks_buffer text = {0};
    uint32_t type;
    uint64_t count;
    bool ok = enter_array(&cursor, source, key, true, &type, &count);
    for (uint64_t i = 0; ok && i < count; i++)
        ok = lks_gguf_take_string(&cursor, &text, MAX_STRING_BYTES) &&
             (lks_string_list_add(out, text.data, text.size) || no_memory(&cursor));
    lks_buffer_free(&text);
    return ok;
}

bool lks_gguf_doubles(const lks_source *source, const char *key, lks_buffer *out, lks_error *err) {
    lks_gguf_cursor cursor = {.file = &source->files[0], .err = err};
    uint32_t type = U8;
    uint64_t count;
    double number;
    bool ok = enter_array(&cursor, source, key, false, &type, &count);
    for (uint64_t i = 0; ok && i < count; i++)
        ok = take_number(&cursor, type, &number) &&
             (lks_buffer_append(out, &number, sizeof number) || no_memory(&cursor));
    return ok;
}
