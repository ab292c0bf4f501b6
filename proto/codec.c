#include "proto/codec.h"

#include <msgpack.h>
#include <string.h>

#define MAX_OBJECTS (1u << 20)
#define ENVELOPE_ITEMS 3

/* ---- Writing ---- */

static int write_bytes(void *out, const char *bytes, size_t size) {
    return lks_buffer_append(out, bytes, size) ? 0 : -1;
}

static bool pack_record(msgpack_packer *packer, const lks_record *record, const char *value);

static bool pack_buffer(msgpack_packer *packer, const lks_field *field, const lks_buffer *buffer) {
    if (buffer->failed || buffer->size > UINT32_MAX)
        return false;
    if (field->type == LKS_FIELD_BLOB)
        return msgpack_pack_bin(packer, buffer->size) == 0 &&
               msgpack_pack_bin_body(packer, buffer->data, buffer->size) == 0;
    bool ok = msgpack_pack_array(packer, buffer->size / field->record->size) == 0;
    for (size_t at = 0; ok && at < buffer->size; at += field->record->size)
        ok = pack_record(packer, field->record, buffer->data + at);
    return ok;
}

static bool pack_field(msgpack_packer *packer, const lks_field *field, const void *value) {
    switch (field->type) {
    case LKS_FIELD_BOOL:
        return (*(const bool *)value ? msgpack_pack_true(packer) : msgpack_pack_false(packer)) == 0;
    case LKS_FIELD_U32:
        return msgpack_pack_uint32(packer, *(const uint32_t *)value) == 0;
    case LKS_FIELD_U64:
        return msgpack_pack_uint64(packer, *(const uint64_t *)value) == 0;
    case LKS_FIELD_I64:
        return msgpack_pack_int64(packer, *(const int64_t *)value) == 0;
    case LKS_FIELD_F32:
        return msgpack_pack_float(packer, *(const float *)value) == 0;
    case LKS_FIELD_F64:
        return msgpack_pack_double(packer, *(const double *)value) == 0;
    case LKS_FIELD_TEXT: {
        size_t length = strnlen(value, field->size - 1);
        return msgpack_pack_str(packer, length) == 0 && msgpack_pack_str_body(packer, value, length) == 0;
    }
    case LKS_FIELD_RECORD:
        return pack_record(packer, field->record, value);
    default:
        return pack_buffer(packer, field, value);
    }
}

static bool pack_record(msgpack_packer *packer, const lks_record *record, const char *value) {
    bool ok = msgpack_pack_array(packer, record->n_fields) == 0;
    for (size_t i = 0; ok && i < record->n_fields; i++)
        ok = pack_field(packer, &record->fields[i], value + record->fields[i].offset);
    return ok;
}

bool lks_codec_encode(lks_buffer *out, uint32_t kind, const lks_record *record, const void *value,
                      lks_error *err) {
    msgpack_packer packer;
    msgpack_packer_init(&packer, out, write_bytes);
    lks_buffer_truncate(out, 0);
    if (msgpack_pack_array(&packer, ENVELOPE_ITEMS) == 0 &&
        msgpack_pack_uint32(&packer, LKS_PROTOCOL_VERSION) == 0 && msgpack_pack_uint32(&packer, kind) == 0 &&
        pack_record(&packer, record, value))
        return true;
    lks_buffer_free(out);
    return lks_fail(err, LKS_ENOMEM, "no host memory for a message between the daemon and a worker");
}

/* ---- The validating pass ----
 * msgpack-c allocates an array's items when it meets the header, so five bytes can claim gigabytes. This pass
 * proves that every announced item is present, and refuses the types that we never write. */

typedef enum { REFUSED, SCALAR, BYTES, ARRAY } form;

/* Sets *width to the bytes that follow the tag, and *count to a length that the tag itself holds. */
static form classify(uint8_t tag, size_t *width, uint64_t *count) {
    static const struct {
        uint8_t first, last, width; /* each later tag of a run doubles the width */
        form form;
    } runs[] = {
        {0xC2, 0xC3, 0, SCALAR}, {0xC4, 0xC6, 1, BYTES}, {0xCA, 0xCB, 4, SCALAR}, {0xCC, 0xCF, 1, SCALAR},
        {0xD0, 0xD3, 1, SCALAR}, {0xD9, 0xDB, 1, BYTES}, {0xDC, 0xDD, 2, ARRAY},
    };
    *width = 0;
    *count = 0;
    if (tag < 0x80 || tag >= 0xE0)
        return SCALAR;
    if (tag >= 0x90 && tag < 0xC0) {
        *count = tag & (tag < 0xA0 ? 0x0F : 0x1F);
        return tag < 0xA0 ? ARRAY : BYTES;
    }
    for (size_t i = 0; i < LKS_COUNT(runs); i++) {
        if (tag >= runs[i].first && tag <= runs[i].last) {
            *width = (size_t)runs[i].width << (tag - runs[i].first);
            return runs[i].form;
        }
    }
    return REFUSED;
}

static bool is_well_formed(const uint8_t *bytes, size_t size) {
    size_t at = 0;
    for (uint64_t seen = 0, announced = 1; seen < announced; seen++) {
        size_t width;
        uint64_t count;
        form found = at < size ? classify(bytes[at++], &width, &count) : REFUSED;
        if (found == REFUSED || width > size - at)
            return false;
        for (size_t i = 0; i < width; i++)
            count = count << 8 | bytes[at++];
        if (found != SCALAR && count > size - at)
            return false;
        at += found == BYTES ? count : 0;
        announced += found == ARRAY ? count : 0;
        if (announced > MAX_OBJECTS)
            return false;
    }
    return at == size;
}

/* ---- Reading ---- */

static bool read_record(const msgpack_object *object, const lks_record *record, char *value, lks_error *err);

static bool read_integer(const msgpack_object *object, const lks_field *field, void *value) {
    bool positive = object->type == MSGPACK_OBJECT_POSITIVE_INTEGER;
    if (field->type == LKS_FIELD_U32 && positive && object->via.u64 <= field->size)
        *(uint32_t *)value = (uint32_t)object->via.u64;
    else if (field->type == LKS_FIELD_U64 && positive)
        *(uint64_t *)value = object->via.u64;
    else if (field->type == LKS_FIELD_I64 &&
             (positive ? object->via.u64 <= INT64_MAX : object->type == MSGPACK_OBJECT_NEGATIVE_INTEGER))
        *(int64_t *)value = object->via.i64;
    else
        return false;
    return true;
}

/* Some versions of msgpack-c write a whole-numbered float as an integer. */
static bool read_real(const msgpack_object *object, const lks_field *field, void *value) {
    double real;
    if (object->type == MSGPACK_OBJECT_FLOAT32 || object->type == MSGPACK_OBJECT_FLOAT64)
        real = object->via.f64;
    else if (object->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        real = (double)object->via.u64;
    else if (object->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        real = (double)object->via.i64;
    else
        return false;
    if (field->type == LKS_FIELD_F32)
        *(float *)value = (float)real;
    else
        *(double *)value = real;
    return true;
}

static bool read_scalar(const msgpack_object *object, const lks_field *field, void *value) {
    switch (field->type) {
    case LKS_FIELD_BOOL:
        *(bool *)value = object->type == MSGPACK_OBJECT_BOOLEAN && object->via.boolean;
        return object->type == MSGPACK_OBJECT_BOOLEAN;
    case LKS_FIELD_F32:
    case LKS_FIELD_F64:
        return read_real(object, field, value);
    case LKS_FIELD_TEXT:
        if (object->type != MSGPACK_OBJECT_STR || object->via.str.size >= field->size)
            return false;
        memset(value, 0, field->size);
        if (object->via.str.size > 0)
            memcpy(value, object->via.str.ptr, object->via.str.size);
        return true;
    default:
        return read_integer(object, field, value);
    }
}

static bool wrong_field(const lks_field *field, lks_error *err) {
    return lks_fail(err, LKS_EFORMAT, "damaged message: field %s has a wrong type or value", field->name);
}

static bool read_buffer(const msgpack_object *object, const lks_field *field, lks_buffer *buffer,
                        lks_error *err) {
    bool is_blob = field->type == LKS_FIELD_BLOB;
    if (is_blob ? object->type != MSGPACK_OBJECT_BIN || object->via.bin.size % field->size != 0
                : object->type != MSGPACK_OBJECT_ARRAY)
        return wrong_field(field, err);
    size_t size = is_blob ? object->via.bin.size : object->via.array.size * field->record->size;
    lks_buffer_truncate(buffer, 0);
    if (size == 0)
        return true;
    char *items = lks_buffer_extend(buffer, size);
    if (!items)
        return lks_fail(err, LKS_ENOMEM, "no host memory for %zu bytes of a message", size);
    if (is_blob) {
        memcpy(items, object->via.bin.ptr, size);
        return true;
    }
    memset(items, 0, size);
    for (uint32_t i = 0; i < object->via.array.size; i++)
        if (!read_record(&object->via.array.ptr[i], field->record, items + i * field->record->size, err))
            return false;
    return true;
}

static bool read_field(const msgpack_object *object, const lks_field *field, void *value, lks_error *err) {
    if (field->type == LKS_FIELD_RECORD)
        return read_record(object, field->record, value, err);
    if (field->type == LKS_FIELD_BLOB || field->type == LKS_FIELD_LIST)
        return read_buffer(object, field, value, err);
    return read_scalar(object, field, value) || wrong_field(field, err);
}

static bool read_record(const msgpack_object *object, const lks_record *record, char *value, lks_error *err) {
    if (object->type != MSGPACK_OBJECT_ARRAY || object->via.array.size != record->n_fields)
        return lks_fail(err, LKS_EFORMAT, "damaged message: expected a record of %zu fields",
                        record->n_fields);
    for (size_t i = 0; i < record->n_fields; i++) {
        const lks_field *field = &record->fields[i];
        if (!read_field(&object->via.array.ptr[i], field, value + field->offset, err))
            return false;
    }
    return true;
}

/* Versions and kinds stay below 128, so each is one byte, and every version can read these three. */
bool lks_codec_kind(const void *bytes, size_t size, uint32_t *kind, lks_error *err) {
    const uint8_t *head = bytes;
    if (size < ENVELOPE_ITEMS || head[0] != (0x90 | ENVELOPE_ITEMS) || head[1] >= 0x80 || head[2] >= 0x80)
        return lks_fail(err, LKS_EFORMAT, "damaged message: it does not start with a version and a kind");
    if (head[1] != LKS_PROTOCOL_VERSION)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "the daemon and its worker are from different builds (protocols %u and %d)", head[1],
                        LKS_PROTOCOL_VERSION);
    *kind = head[2];
    return true;
}

bool lks_codec_decode(const void *bytes, size_t size, uint32_t kind, const lks_record *record, void *value,
                      lks_error *err) {
    uint32_t found;
    if (!lks_codec_kind(bytes, size, &found, err))
        return false;
    if (found != kind)
        return lks_fail(err, LKS_EFORMAT, "unexpected message: kind %u where %u was due", found, kind);
    if (!is_well_formed(bytes, size))
        return lks_fail(err, LKS_EFORMAT, "damaged message: its %zu bytes are not one whole value", size);
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    bool ok = msgpack_unpack_next(&unpacked, bytes, size, NULL) == MSGPACK_UNPACK_SUCCESS
                  ? read_record(&unpacked.data.via.array.ptr[ENVELOPE_ITEMS - 1], record, value, err)
                  : lks_fail(err, LKS_EFORMAT, "damaged message: it is nested too deeply");
    msgpack_unpacked_destroy(&unpacked);
    return ok;
}

void lks_codec_release(const lks_record *record, void *value) {
    for (size_t i = 0; i < record->n_fields; i++) {
        const lks_field *field = &record->fields[i];
        void *member = (char *)value + field->offset;
        if (field->type == LKS_FIELD_RECORD)
            lks_codec_release(field->record, member);
        else if (field->type == LKS_FIELD_BLOB || field->type == LKS_FIELD_LIST)
            lks_buffer_free(member);
    }
}
