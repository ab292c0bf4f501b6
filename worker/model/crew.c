#include "worker/model/crew.h"

#include <sched.h>
#include <sys/param.h>

/* Enters and leaves with the lock held. */
static void take_tasks(lks_crew *crew) {
    while (crew->n_taken < crew->n_tasks) {
        uint32_t index = crew->n_taken++;
        pthread_mutex_unlock(&crew->lock);
        crew->task(crew->context, index);
        pthread_mutex_lock(&crew->lock);
        if (++crew->n_done == crew->n_tasks)
            pthread_cond_signal(&crew->is_done);
    }
}

static void *serve(void *argument) {
    lks_crew *crew = argument;
    pthread_mutex_lock(&crew->lock);
    for (take_tasks(crew); !crew->is_dismissed; take_tasks(crew))
        pthread_cond_wait(&crew->has_work, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
    return NULL;
}

uint32_t lks_crew_size(uint32_t wanted) {
    cpu_set_t cpus;
    if (wanted == 0)
        wanted = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (uint32_t)CPU_COUNT(&cpus) : LKS_MAX_CREW;
    return MAX(MIN(wanted, LKS_MAX_CREW), 1);
}

void lks_crew_start(lks_crew *crew, lks_crew_task task, void *context, uint32_t n_tasks) {
    pthread_mutex_lock(&crew->lock);
    crew->task = task;
    crew->context = context;
    crew->n_tasks = n_tasks;
    crew->n_taken = crew->n_done = 0;
    pthread_mutex_unlock(&crew->lock);
    if (n_tasks > 1)
        pthread_cond_broadcast(&crew->has_work);
    while (crew->n_threads + 1 < crew->size && crew->n_threads + 1 < n_tasks &&
           pthread_create(&crew->threads[crew->n_threads], NULL, serve, crew) == 0)
        crew->n_threads++;
}

void lks_crew_finish(lks_crew *crew) {
    pthread_mutex_lock(&crew->lock);
    take_tasks(crew);
    while (crew->n_done < crew->n_tasks)
        pthread_cond_wait(&crew->is_done, &crew->lock);
    pthread_mutex_unlock(&crew->lock);
}

void lks_crew_dismiss(lks_crew *crew) {
    pthread_mutex_lock(&crew->lock);
    crew->is_dismissed = true;
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_broadcast(&crew->has_work);
    for (uint32_t i = 0; i < crew->n_threads; i++)
        pthread_join(crew->threads[i], NULL);
}
