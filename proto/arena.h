/* proto/arena.h: the host memory that holds KV pages and checkpoints. It is a memfd that the daemon owns and
 * workers map. Memory is taken only as slots are first written. */
#ifndef LKS_PROTO_ARENA_H
#define LKS_PROTO_ARENA_H

#include <stddef.h>

#include "proto/error.h"

/* An empty arena, so that a worker can inherit it before the size is known. The caller closes *fd. */
bool lks_arena_create(int *fd, lks_error *err);
/* The arena is sealed against shrinking, so no mapping of it can raise SIGBUS. */
bool lks_arena_grow(int fd, size_t bytes, lks_error *err);

typedef struct {
    char *base;
    size_t bytes;
} lks_arena_view;

/* Refuses a descriptor that is unsealed or too small. */
bool lks_arena_map(lks_arena_view *view, int fd, size_t bytes, lks_error *err);
/* Maps only the bytes from `offset` on, which is where view->base then points. */
bool lks_arena_map_part(lks_arena_view *view, int fd, size_t offset, size_t bytes, lks_error *err);
void lks_arena_unmap(lks_arena_view *view); /* Accepts a zeroed view. */

#endif
