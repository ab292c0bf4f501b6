/* proto/codec.h: turns structs into msgpack and back, led by tables of their fields.
 * A message is the array [version, kind, [fields...]], and a nested record is an array of its fields. */
#ifndef LKS_PROTO_CODEC_H
#define LKS_PROTO_CODEC_H

#include <stdint.h>

#include "proto/buffer.h"
#include "proto/error.h"

/* Raise it with any change to a table: a daemon and a worker of different builds must not half agree. */
#define LKS_PROTOCOL_VERSION 7

typedef enum {
    LKS_FIELD_BOOL,
    LKS_FIELD_U32, /* uint32_t or an enum; `size` is the largest value */
    LKS_FIELD_U64,
    LKS_FIELD_I64,
    LKS_FIELD_F32,
    LKS_FIELD_F64,
    LKS_FIELD_TEXT,   /* char[size], ended by NUL */
    LKS_FIELD_BLOB,   /* an lks_buffer of plain items of `size` bytes, in the host's byte order */
    LKS_FIELD_RECORD, /* a nested struct */
    LKS_FIELD_LIST,   /* an lks_buffer of structs that hold no buffer themselves */
} lks_field_type;

typedef struct lks_record lks_record;

typedef struct {
    const char *name;
    lks_field_type type;
    size_t offset, size;
    const lks_record *record;
} lks_field;

struct lks_record {
    const lks_field *fields;
    size_t n_fields, size;
};

/* Replaces the contents of out. Fails if memory ran out, here or earlier in one of value's buffers. */
bool lks_codec_encode(lks_buffer *out, uint32_t kind, const lks_record *record, const void *value,
                      lks_error *err);
/* Checks the version and reads the kind, without looking at the fields. */
bool lks_codec_kind(const void *bytes, size_t size, uint32_t *kind, lks_error *err);
/* value is zeroed, or an earlier value whose buffers are reused. Release it after a failure too. */
bool lks_codec_decode(const void *bytes, size_t size, uint32_t kind, const lks_record *record, void *value,
                      lks_error *err);
/* Frees the buffers in value. */
void lks_codec_release(const lks_record *record, void *value);

#endif
