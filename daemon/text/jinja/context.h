/* daemon/text/jinja/context.h: the memory, budgets and failure path of one compilation or rendering.
 *
 * Everything that the interpreter allocates belongs to its context. So a failure needs no clean-up on
 * the way out, and lks_j_fail jumps straight back to lks_j_protect, the only place that returns it. */
#ifndef LKS_DAEMON_TEXT_JINJA_CONTEXT_H
#define LKS_DAEMON_TEXT_JINJA_CONTEXT_H

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "proto/buffer.h"
#include "proto/error.h"

typedef struct jblock jblock;

typedef struct {
    jblock *blocks;       /* newest first */
    jblock *spare;        /* saves a loop from taking and freeing a block in every round */
    size_t position;      /* bytes of the arena in use; later allocations have higher positions */
    size_t oldest_change; /* see lks_j_note_change */
    size_t memory_limit;
    uint64_t steps, step_limit;
    unsigned depth, depth_limit;
    lks_code limit_code; /* what running past a limit is reported as */
    /* The output, and for each byte 1 if it is untrusted. Strings are built at its end, then taken off. */
    lks_buffer output, marks;
    time_t now;
    int line;
    lks_error *err;
    jmp_buf on_failure;
} jcontext;

/* Runs work, and returns false with *err set if it called lks_j_fail. */
bool lks_j_protect(jcontext *c, void (*work)(jcontext *, void *), void *data, lks_error *err);
void lks_j_context_free(jcontext *c);

/* The message gets the current line in front of it. */
void lks_j_fail(jcontext *c, lks_code code, const char *format, ...)
    __attribute__((noreturn, format(printf, 3, 4)));
void lks_j_fail_verbatim(jcontext *c, const char *message, int size) __attribute__((noreturn));
#define lks_j_invalid(c, ...) lks_j_fail(c, LKS_EINVAL, __VA_ARGS__)
#define lks_j_unsupported(c, ...) lks_j_fail(c, LKS_EUNSUPPORTED, __VA_ARGS__)

/* A step is about the time that one syntax node takes. All work that grows with its input pays. */
void lks_j_spend(jcontext *c, uint64_t steps);
void lks_j_spend_bytes(jcontext *c, size_t bytes); /* for a fast scan or copy */
/* Every recursion goes between these two. */
void lks_j_enter(jcontext *c);
void lks_j_leave(jcontext *c);

/* Fails unless count * size more bytes fit in the budget. */
void lks_j_need_memory(jcontext *c, size_t count, size_t size);
/* Unwritten memory for count * size bytes. */
void *lks_j_allocate(jcontext *c, size_t count, size_t size) __attribute__((returns_nonnull));
void *lks_j_duplicate(jcontext *c, const void *source, size_t size) __attribute__((returns_nonnull));
/* Returns array, or a larger copy, with room for one more than count elements. */
void *lks_j_grow(jcontext *c, void *array, size_t count, size_t *capacity, size_t size)
    __attribute__((returns_nonnull));

/* A region, such as one round of a loop, gives its memory back when it ends, unless an older object
 * may point into it. Whoever stores a pointer in an object says so with the object's position. */
typedef struct {
    size_t position, oldest_change;
} jregion;

jregion lks_j_region_begin(jcontext *c);
void lks_j_note_change(jcontext *c, size_t position);
void lks_j_region_end(jcontext *c, jregion region);

#endif
