#include "daemon/text/jinja/context.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef __has_feature
#define __has_feature(feature) 0 /* gcc */
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
/* A block for each allocation lets the sanitizer see overruns, and uses after a region's end. */
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 64 * 1024 };
#endif
enum { ALIGNMENT = 8, BYTES_PER_STEP = 16 };

struct jblock {
    jblock *older;
    size_t start, capacity; /* start is the position of data[0] */
    _Alignas(ALIGNMENT) char data[];
};

bool lks_j_protect(jcontext *c, void (*work)(jcontext *, void *), void *data, lks_error *err) {
    c->err = err;
    if (setjmp(c->on_failure))
        return false;
    work(c, data);
    return true;
}

void lks_j_fail(jcontext *c, lks_code code, const char *format, ...) {
    char cause[sizeof c->err->text];
    va_list args;
    va_start(args, format);
    vsnprintf(cause, sizeof cause, format, args);
    va_end(args);
    if (c->line)
        lks_error_set(c->err, code, "chat template line %d: %s", c->line, cause);
    else
        lks_error_set(c->err, code, "chat template: %s", cause);
    longjmp(c->on_failure, 1);
}

void lks_j_fail_verbatim(jcontext *c, const char *message, int size) {
    lks_error_set(c->err, LKS_EINVAL, "%.*s", size, message);
    longjmp(c->on_failure, 1);
}

void lks_j_spend(jcontext *c, uint64_t steps) {
    if (steps > c->step_limit - c->steps)
        lks_j_fail(c, c->limit_code, "passed the limit of %llu steps", (unsigned long long)c->step_limit);
    c->steps += steps;
}

void lks_j_spend_bytes(jcontext *c, size_t bytes) {
    lks_j_spend(c, 1 + bytes / BYTES_PER_STEP);
}

void lks_j_enter(jcontext *c) {
    if (++c->depth > c->depth_limit)
        lks_j_fail(c, c->limit_code, "passed the limit of %u levels of nesting", c->depth_limit);
    lks_j_spend(c, 1);
}

void lks_j_leave(jcontext *c) {
    c->depth--;
}

void lks_j_need_memory(jcontext *c, size_t count, size_t size) {
    size_t bytes = 0;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > c->memory_limit ||
        bytes + c->position + 2 * c->output.size > c->memory_limit)
        lks_j_fail(c, c->limit_code, "passed the limit of %zu MiB of memory", c->memory_limit >> 20);
}

static jblock *add_block(jcontext *c, size_t bytes) {
    size_t capacity = bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES;
    jblock *block = c->spare;
    if (block && block->capacity == capacity)
        c->spare = NULL;
    else
        block = malloc(sizeof *block + capacity);
    if (!block)
        lks_j_fail(c, LKS_ENOMEM, "no host memory for %zu bytes", capacity);
    *block = (jblock){.older = c->blocks, .start = c->position, .capacity = capacity};
    c->blocks = block;
    return block;
}

void *lks_j_allocate(jcontext *c, size_t count, size_t size) {
    lks_j_need_memory(c, count, size);
    size_t bytes = (count * size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    lks_j_spend(c, bytes / BYTES_PER_STEP);
    jblock *block = c->blocks;
    if (!block || c->position - block->start + bytes > block->capacity)
        block = add_block(c, bytes);
    void *memory = block->data + (c->position - block->start);
    c->position += bytes;
    return memory;
}

void *lks_j_duplicate(jcontext *c, const void *source, size_t size) {
    return memcpy(lks_j_allocate(c, size, 1), source, size);
}

void *lks_j_grow(jcontext *c, void *array, size_t count, size_t *capacity, size_t size) {
    if (count < *capacity)
        return array;
    *capacity = count < 2 ? 4 : 2 * count;
    void *larger = lks_j_allocate(c, *capacity, size);
    return count ? memcpy(larger, array, count * size) : larger;
}

static void release_to(jcontext *c, size_t position) {
    while (c->blocks && c->blocks->start >= position) {
        jblock *block = c->blocks;
        c->blocks = block->older;
        if (!c->spare && block->capacity == BLOCK_BYTES)
            c->spare = block;
        else
            free(block);
    }
    c->position = position;
}

jregion lks_j_region_begin(jcontext *c) {
    jregion region = {c->position, c->oldest_change};
    c->oldest_change = SIZE_MAX;
    return region;
}

void lks_j_note_change(jcontext *c, size_t position) {
    if (position < c->oldest_change)
        c->oldest_change = position;
}

void lks_j_region_end(jcontext *c, jregion region) {
    if (c->oldest_change >= region.position)
        release_to(c, region.position);
    lks_j_note_change(c, region.oldest_change);
}

void lks_j_context_free(jcontext *c) {
    release_to(c, 0);
    free(c->spare);
    c->spare = NULL;
    lks_buffer_free(&c->output);
    lks_buffer_free(&c->marks);
}
