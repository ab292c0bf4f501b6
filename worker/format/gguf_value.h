/* worker/format/gguf_value.h: the numbers, strings and arrays that a GGUF header is made of. */
#ifndef LKS_WORKER_FORMAT_GGUF_VALUE_H
#define LKS_WORKER_FORMAT_GGUF_VALUE_H

#include "proto/vocabulary.h"
#include "worker/format/source.h"

/* A buffered position in a file. Every read is checked against the file's size before it allocates. */
typedef struct {
    const lks_file *file;
    lks_error *err;
    uint64_t at;
    uint64_t window_at, window_size;
    char window[1 << 15];
} lks_gguf_cursor;

bool lks_gguf_take(lks_gguf_cursor *cursor, void *out, size_t size);
/* Replaces what the buffer holds. On success its data is not NULL. */
bool lks_gguf_take_string(lks_gguf_cursor *cursor, lks_buffer *out, uint64_t most_bytes);
/* Reads a type and a value, which the caller owns. A number becomes a real, or a string if it is not finite.
 * An array stays in the file, and becomes an object that the functions below can follow. */
bool lks_gguf_take_value(lks_gguf_cursor *cursor, json_t **out);

/* Both append the array at a key of the source's settings, and do nothing if there is no such key. */
bool lks_gguf_strings(const lks_source *source, const char *key, lks_string_list *out, lks_error *err);
bool lks_gguf_doubles(const lks_source *source, const char *key, lks_buffer *out, lks_error *err);

#endif
