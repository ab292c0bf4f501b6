#include "daemon/disk/threads.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define READERS 4

typedef struct {
    lks_disk_work *first, *last;
} work_list;

typedef struct {
    lks_disk_threads *owner;
    work_list waiting;
    pthread_cond_t changed;
} work_queue;

struct lks_disk_threads {
    pthread_mutex_t lock; /* guards the next three lines */
    work_queue reads, others;
    work_list finished;
    bool must_exit;
    pthread_t threads[READERS + 1];
    size_t n_threads, n_unended;
    uv_async_t wake;
    bool is_stopping;
};

static void append(work_list *list, lks_disk_work *work) {
    work->next = NULL;
    *(list->first ? &list->last->next : &list->first) = work;
    list->last = work;
}

static void *serve(void *argument) {
    work_queue *queue = argument;
    lks_disk_threads *threads = queue->owner;
    /* A write past `ulimit -f` then fails with EFBIG, and does not end the process. */
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &blocked, NULL);

    pthread_mutex_lock(&threads->lock);
    while (!threads->must_exit) {
        lks_disk_work *work = queue->waiting.first;
        if (!work) {
            pthread_cond_wait(&queue->changed, &threads->lock);
            continue;
        }
        queue->waiting.first = work->next;
        pthread_mutex_unlock(&threads->lock);
        work->run(work);
        pthread_mutex_lock(&threads->lock);
        append(&threads->finished, work);
        uv_async_send(&threads->wake); /* under the lock, or the loop could close the handle first */
    }
    pthread_mutex_unlock(&threads->lock);
    return NULL;
}

static void close_if_idle(lks_disk_threads *threads) {
    if (threads->is_stopping && threads->n_unended == 0 && !uv_is_closing((uv_handle_t *)&threads->wake))
        uv_close((uv_handle_t *)&threads->wake, NULL);
}

static void on_wake(uv_async_t *handle) {
    lks_disk_threads *threads = handle->data;
    pthread_mutex_lock(&threads->lock);
    lks_disk_work *work = threads->finished.first;
    threads->finished.first = NULL;
    pthread_mutex_unlock(&threads->lock);
    for (lks_disk_work *next; work; work = next) {
        next = work->next;
        work->end(work);
        threads->n_unended--;
    }
    close_if_idle(threads);
}

bool lks_disk_threads_open(lks_disk_threads **out, uv_loop_t *loop, lks_error *err) {
    *out = NULL;
    lks_disk_threads *threads = calloc(1, sizeof *threads);
    if (!threads)
        return lks_fail(err, LKS_ENOMEM, "out of memory for the disk cache");
    pthread_mutex_init(&threads->lock, NULL);
    pthread_cond_init(&threads->reads.changed, NULL);
    pthread_cond_init(&threads->others.changed, NULL);
    threads->reads.owner = threads->others.owner = threads;
    int error = 0;
    while (!error && threads->n_threads < LKS_COUNT(threads->threads)) {
        work_queue *queue = threads->n_threads < READERS ? &threads->reads : &threads->others;
        error = pthread_create(&threads->threads[threads->n_threads], NULL, serve, queue);
        threads->n_threads += !error;
    }
    if (error || (error = -uv_async_init(loop, &threads->wake, on_wake))) {
        lks_disk_threads_free(threads);
        return lks_fail(err, LKS_ENOMEM, "cannot start the disk cache's threads: %s", strerror(error));
    }
    threads->wake.data = threads;
    *out = threads;
    return true;
}

void lks_disk_threads_submit(lks_disk_threads *threads, lks_disk_work *work, bool is_read) {
    work_queue *queue = is_read ? &threads->reads : &threads->others;
    threads->n_unended++;
    pthread_mutex_lock(&threads->lock);
    append(&queue->waiting, work);
    pthread_cond_signal(&queue->changed);
    pthread_mutex_unlock(&threads->lock);
}

void lks_disk_threads_stop(lks_disk_threads *threads) {
    threads->is_stopping = true;
    close_if_idle(threads);
}

void lks_disk_threads_free(lks_disk_threads *threads) {
    if (!threads)
        return;
    pthread_mutex_lock(&threads->lock);
    threads->must_exit = true;
    pthread_cond_broadcast(&threads->reads.changed);
    pthread_cond_broadcast(&threads->others.changed);
    pthread_mutex_unlock(&threads->lock);
    for (size_t i = 0; i < threads->n_threads; i++)
        pthread_join(threads->threads[i], NULL);
    pthread_cond_destroy(&threads->reads.changed);
    pthread_cond_destroy(&threads->others.changed);
    pthread_mutex_destroy(&threads->lock);
    free(threads);
}
