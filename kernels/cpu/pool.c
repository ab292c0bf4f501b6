#include "kernels/cpu/pool.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#define SPIN_NANOSECONDS 200000
#define SHARE_CYCLES 4096 /* the least work that repays a claim */
#define STACK_BYTES ((size_t)2 << 20)

typedef struct {
    _Alignas(64) atomic_bool asleep;
    sem_t alarm;
    pthread_t id;
    lks_pool *pool;
    uint32_t index;
} member;

/* One atomic word, so that a claim is valid whichever loop it lands in. */
typedef struct {
    _Alignas(8) uint32_t unclaimed;
    uint16_t threads, least_share;
} offer;

struct lks_pool {
    _Alignas(64) _Atomic offer offer;
    atomic_bool closing;
    const lks_loop *loop; /* read only while holding a claim */
    _Alignas(64) atomic_uint unfinished;
    uint32_t n_members;
    member members[]; /* the first is the caller */
};

typedef bool (*condition)(const member *self);

static bool has_work(const member *self) {
    offer now = atomic_load(&self->pool->offer);
    return (now.unclaimed > 0 && self->index < now.threads) || atomic_load(&self->pool->closing);
}

static bool loop_is_done(const member *self) {
    return atomic_load(&self->pool->unfinished) == 0;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool spin_until(const member *self, condition ready) {
    int64_t deadline = 0;
    for (unsigned turn = 1; !ready(self); turn++) {
        relax();
        if (turn % 64 != 0)
            continue;
        if (deadline == 0)
            deadline = nanoseconds() + SPIN_NANOSECONDS;
        else if (nanoseconds() > deadline)
            return false;
    }
    return true;
}

/* Whoever clears `asleep` decides: a waker then posts exactly once, and the sleeper must take that post. */
static void wait_until(member *self, condition ready) {
    while (!spin_until(self, ready)) {
        atomic_store(&self->asleep, true);
        if (ready(self) && atomic_exchange(&self->asleep, false))
            return;
        while (sem_wait(&self->alarm) != 0 && errno == EINTR)
            continue;
    }
}

static void wake(member *other) {
    if (atomic_load(&other->asleep) && atomic_exchange(&other->asleep, false))
        sem_post(&other->alarm);
}

/* Shares shrink as the loop runs out: long runs of memory first, an even finish last. */
static void work(const member *self) {
    lks_pool *pool = self->pool;
    offer now = atomic_load(&pool->offer);
    while (now.unclaimed > 0 && self->index < now.threads) {
        uint32_t share = now.unclaimed / (2u * now.threads);
        share = share > now.least_share ? share : now.least_share;
        share = share < now.unclaimed ? share : now.unclaimed;
        offer rest = {now.unclaimed - share, now.threads, now.least_share};
        if (!atomic_compare_exchange_weak(&pool->offer, &now, rest))
            continue;
        const lks_loop *loop = pool->loop;
        uint32_t begin = loop->n_items - now.unclaimed;
        loop->body(loop->context, begin, begin + share, self->index);
        if (atomic_fetch_sub(&pool->unfinished, share) == share)
            wake(&pool->members[0]);
        now = atomic_load(&pool->offer);
    }
}

static void *serve(void *argument) {
    member *self = argument;
    while (!atomic_load(&self->pool->closing)) {
        wait_until(self, has_work);
        work(self);
    }
    return NULL;
}

void lks_pool_run(lks_pool *pool, const lks_loop *loop) {
    uint32_t least_share = (uint32_t)(SHARE_CYCLES / (loop->item_cost + 1)) + 1;
    uint32_t threads = loop->n_items / least_share;
    threads = threads < loop->threads ? threads : loop->threads;
    threads = threads < pool->n_members ? threads : pool->n_members;
    if (threads <= 1) {
        if (loop->n_items > 0)
            loop->body(loop->context, 0, loop->n_items, 0);
        return;
    }
    pool->loop = loop;
    atomic_store(&pool->unfinished, loop->n_items);
    offer all = {loop->n_items, (uint16_t)threads, (uint16_t)least_share};
    atomic_store(&pool->offer, all);
    for (uint32_t i = 1; i < threads; i++)
        wake(&pool->members[i]);
    work(&pool->members[0]);
    wait_until(&pool->members[0], loop_is_done);
}

/* Signals stay with the program's own threads. */
static int start_thread(member *self) {
    pthread_attr_t attributes;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&self->id, &attributes, serve, self);
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

bool lks_pool_open(lks_pool **out, uint32_t threads, lks_fault *fault) {
    *out = NULL;
    if (threads == 0 || threads > LKS_POOL_MAX_THREADS)
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "cpu: %u threads asked for, the range is 1 to %d",
                             threads, LKS_POOL_MAX_THREADS);
    size_t bytes = sizeof(lks_pool) + threads * sizeof(member);
    lks_pool *pool = aligned_alloc(_Alignof(lks_pool), bytes);
    if (!pool)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "cpu: no memory for %u threads", threads);
    memset(pool, 0, bytes);
    for (uint32_t i = 0; i < threads; i++) {
        member *self = &pool->members[i];
        self->pool = pool;
        self->index = i;
        sem_init(&self->alarm, 0, 0);
        int error = i > 0 ? start_thread(self) : 0;
        if (error) {
            lks_pool_close(pool);
            return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "cpu: cannot start thread %u of %u: %s", i + 1,
                                 threads, strerror(error));
        }
        pool->n_members++;
    }
    *out = pool;
    return true;
}

void lks_pool_close(lks_pool *pool) {
    if (!pool)
        return;
    atomic_store(&pool->closing, true);
    for (uint32_t i = 1; i < pool->n_members; i++) {
        wake(&pool->members[i]);
        pthread_join(pool->members[i].id, NULL);
    }
    for (uint32_t i = 0; i < pool->n_members; i++)
        sem_destroy(&pool->members[i].alarm);
    free(pool);
}
