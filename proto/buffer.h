/* proto/buffer.h: a growable run of bytes. A zeroed buffer is empty and ready. */
#ifndef LKS_PROTO_BUFFER_H
#define LKS_PROTO_BUFFER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    char *data; /* NULL until the first append, then always followed by a NUL */
    size_t size, capacity;
    bool failed; /* stays set once memory ran out, so a run of appends needs one check */
} lks_buffer;

/* A buffer that holds an array of `type`. */
#define LKS_ITEMS(buffer, type) ((type *)(void *)(buffer).data)
#define LKS_N_ITEMS(buffer, type) ((uint32_t)((buffer).size / sizeof(type)))

/* Adds `size` unwritten bytes and returns the first, or NULL. It may move data. */
void *lks_buffer_extend(lks_buffer *buffer, size_t size);
bool lks_buffer_append(lks_buffer *buffer, const void *bytes, size_t size);
bool lks_buffer_puts(lks_buffer *buffer, const char *text);
bool lks_buffer_printf(lks_buffer *buffer, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Keeps the first `size` bytes, and the allocation. */
void lks_buffer_truncate(lks_buffer *buffer, size_t size);
/* Removes the first `size` bytes. */
void lks_buffer_consume(lks_buffer *buffer, size_t size);
void lks_buffer_free(lks_buffer *buffer);

#endif
