/* daemon/disk/threads.h: runs file work away from the loop. Reads have several threads. All other tasks share
 * one, so they run and end in the order of their submission. */
#ifndef LKS_DAEMON_DISK_THREADS_H
#define LKS_DAEMON_DISK_THREADS_H

#include <uv.h>

#include "proto/error.h"

typedef struct lks_disk_threads lks_disk_threads;

typedef struct lks_disk_work {
    void (*run)(struct lks_disk_work *work); /* on a thread */
    void (*end)(struct lks_disk_work *work); /* then on the loop, where it may submit more */
    struct lks_disk_work *next;
} lks_disk_work;

/* On failure *out is NULL and nothing is left on the loop. */
bool lks_disk_threads_open(lks_disk_threads **out, uv_loop_t *loop, lks_error *err);
/* `work` is borrowed until its end. */
void lks_disk_threads_submit(lks_disk_threads *threads, lks_disk_work *work, bool is_read);
/* Lets the loop end once all work has ended. From here on, only an `end` may submit. */
void lks_disk_threads_stop(lks_disk_threads *threads);
void lks_disk_threads_free(lks_disk_threads *threads); /* Once the loop has ended. Accepts NULL. */

#endif
