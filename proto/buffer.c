#include "proto/buffer.h"

#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool reserve(lks_buffer *buffer, size_t extra) {
    if (buffer->failed || extra > SIZE_MAX / 4 - buffer->size)
        return false;
    size_t needed = buffer->size + extra + 1;
    if (buffer->data && needed <= buffer->capacity)
        return true;
    size_t capacity = buffer->capacity * 2 + 32 > needed ? buffer->capacity * 2 + 32 : needed;
    char *data = realloc(buffer->data, capacity);
    if (!data)
        return false;
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void *lks_buffer_extend(lks_buffer *buffer, size_t size) {
    if (!reserve(buffer, size)) {
        buffer->failed = true;
        return NULL;
    }
    char *start = buffer->data + buffer->size;
    buffer->size += size;
    start[size] = '\0';
    return start;
}

bool lks_buffer_append(lks_buffer *buffer, const void *bytes, size_t size) {
    void *start = lks_buffer_extend(buffer, size);
    if (start && size > 0)
        memcpy(start, bytes, size);
    return start != NULL;
}

bool lks_buffer_puts(lks_buffer *buffer, const char *text) {
    return lks_buffer_append(buffer, text, strlen(text));
}

bool lks_buffer_printf(lks_buffer *buffer, const char *format, ...) {
    va_list args;
    va_start(args, format);
    int length = vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *start = lks_buffer_extend(buffer, length < 0 ? SIZE_MAX : (size_t)length);
    if (!start)
        return false;
    va_start(args, format);
    vsnprintf(start, (size_t)length + 1, format, args);
    va_end(args);
    return true;
}

void lks_buffer_truncate(lks_buffer *buffer, size_t size) {
    if (size >= buffer->size)
        return;
    buffer->size = size;
    buffer->data[size] = '\0';
}

void lks_buffer_consume(lks_buffer *buffer, size_t size) {
    size_t kept = size < buffer->size ? buffer->size - size : 0;
    if (kept > 0)
        memmove(buffer->data, buffer->data + size, kept);
    lks_buffer_truncate(buffer, kept);
}

void lks_buffer_free(lks_buffer *buffer) {
    free(buffer->data);
    *buffer = (lks_buffer){0};
}
