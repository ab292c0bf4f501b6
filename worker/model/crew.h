/* worker/model/crew.h: threads that work on numbered tasks while their owner does something else. */
#ifndef LKS_WORKER_MODEL_CREW_H
#define LKS_WORKER_MODEL_CREW_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define LKS_MAX_CREW 32

typedef void (*lks_crew_task)(void *context, uint32_t index);

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_done;
    uint32_t size; /* with its owner */
    pthread_t threads[LKS_MAX_CREW];
    uint32_t n_threads;
    lks_crew_task task;
    void *context;
    uint32_t n_tasks, n_taken, n_done;
    bool is_dismissed;
} lks_crew;

#define LKS_CREW_OF(count)                                                                                   \
    {                                                                                                        \
        .lock = PTHREAD_MUTEX_INITIALIZER, .has_work = PTHREAD_COND_INITIALIZER,                             \
        .is_done = PTHREAD_COND_INITIALIZER, .size = (count)                                                 \
    }

uint32_t lks_crew_size(uint32_t wanted); /* 0 wants one for each processor */
/* The last tasks must have been finished. Threads start when first needed, and it can do without them. */
void lks_crew_start(lks_crew *crew, lks_crew_task task, void *context, uint32_t n_tasks);
/* Does the tasks that nobody has taken, and waits for the others. */
void lks_crew_finish(lks_crew *crew);
void lks_crew_dismiss(lks_crew *crew);

#endif
