/* worker/experts/readers.h: threads that read experts from the model's files. One thread gives them orders.
 */
#ifndef LKS_WORKER_EXPERTS_READERS_H
#define LKS_WORKER_EXPERTS_READERS_H

#include "worker/experts/catalog.h"

typedef struct lks_readers lks_readers;

typedef struct {
    uint32_t expert; /* its id */
    lks_error err;   /* LKS_OK, or why its memory holds nonsense */
} lks_finished_read;

/* Borrows the catalog. The caller closes *out, after a failure too. */
bool lks_readers_open(lks_readers **out, const lks_catalog *catalog, lks_error *err);
bool lks_readers_have_rings(const lks_readers *readers);
/* A read has room from its start until it is collected. */
bool lks_readers_have_room(const lks_readers *readers);
void lks_readers_start(lks_readers *readers, uint32_t expert, char *memory);

typedef enum {
    LKS_COLLECT_READY,   /* the oldest that has finished, if any */
    LKS_COLLECT_NEXT,    /* the same, or else the next to finish */
    LKS_COLLECT_ANY_ONE, /* waits for all, and picks one at random */
} lks_collecting;

/* False if there is none. */
bool lks_readers_collect(lks_readers *readers, lks_collecting how, lks_finished_read *out);
void lks_readers_close(lks_readers *readers); /* Accepts NULL. */

#endif
