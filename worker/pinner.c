#include "worker/pinner.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "proto/log.h"
#include "worker/background.h"

/* Each size is also limited in slots, so that a model with small pages commits little memory. A slab is
 * small because the driver may hold up a step while it pins one. */
#define SLAB_BYTES ((size_t)64 << 20)
#define SLAB_SLOTS 64
#define AHEAD_BYTES ((size_t)2 << 30)
#define AHEAD_SLOTS 256
#define AHEAD_CHECKPOINTS 16
#define REST_MICROSECONDS 1000 /* between slabs, so that a waiting step gets the driver's lock */

/* In slots of one class. */
typedef struct {
    uint32_t slab, ahead, total;
    uint32_t pinned, wanted; /* under the background's lock */
} progress;

struct lks_pinner {
    const lks_session *session;
    lks_link *link;
    size_t system_page;
    progress classes[LKS_SLOT_CLASSES];
    lks_background background;
    bool has_ended; /* under its lock */
    lks_fault fault;
};

/* A slab ends where a slot and a page of the system both do, so that no copy spans two. */
static uint32_t slots_per_slab(size_t page_bytes, size_t system_page) {
    size_t unit = 1;
    while (unit * page_bytes % system_page != 0)
        unit *= 2;
    return (uint32_t)MAX(MIN(SLAB_BYTES / page_bytes, SLAB_SLOTS) / unit * unit, unit);
}

/* Of the classes that want more, the one with the lesser share pinned. LKS_SLOT_CLASSES if there is none. */
static lks_slot_class most_behind(const lks_pinner *pinner) {
    const progress *pages = &pinner->classes[LKS_PAGES], *checkpoints = &pinner->classes[LKS_CHECKPOINTS];
    bool wants_pages = pages->pinned < MIN(pages->wanted, pages->total);
    if (checkpoints->pinned >= MIN(checkpoints->wanted, checkpoints->total))
        return wants_pages ? LKS_PAGES : LKS_SLOT_CLASSES;
    bool are_pages_behind =
        (uint64_t)pages->pinned * checkpoints->total <= (uint64_t)checkpoints->pinned * pages->total;
    return wants_pages && are_pages_behind ? LKS_PAGES : LKS_CHECKPOINTS;
}

static bool await_demand(lks_pinner *pinner, lks_slot_class *class) {
    lks_background *background = &pinner->background;
    pthread_mutex_lock(&background->lock);
    while ((*class = most_behind(pinner)) == LKS_SLOT_CLASSES && !atomic_load(&background->stop))
        pthread_cond_wait(&background->changed, &background->lock);
    pthread_mutex_unlock(&background->lock);
    return *class != LKS_SLOT_CLASSES && !atomic_load(&background->stop);
}

/* Allocating the memory is most of the cost, and the driver would do it under its lock. Reading a memfd's
 * page allocates it, and cannot disturb a page that is in use. */
static bool fault_in(const lks_pinner *pinner, const volatile char *start, size_t bytes) {
    for (size_t at = 0; at < bytes; at += pinner->system_page) {
        if (atomic_load(&pinner->background.stop))
            return false;
        (void)start[at];
    }
    return true;
}

static bool pin_slots(lks_pinner *pinner, const lks_shelf *shelf, uint32_t first, uint32_t count) {
    const lks_session *session = pinner->session;
    char *start = shelf->view.base + first * shelf->slot_bytes;
    size_t bytes = howmany(count * shelf->slot_bytes, pinner->system_page) * pinner->system_page;
    if (!fault_in(pinner, start, bytes))
        return false;
    if (session->backend->pin(session->device, start, bytes, &pinner->fault))
        return true;
    if (session->info.own_memory)
        lks_log(LKS_LOG_WARN,
                "cannot pin the KV arena past %zu MiB, so pages there are copied more slowly: %s",
                first * shelf->slot_bytes >> 20, pinner->fault.text);
    else
        lks_log(LKS_LOG_WARN, "the GPU cannot reach the KV arena past %zu MiB, so lower --kv-size: %s",
                first * shelf->slot_bytes >> 20, pinner->fault.text);
    return false;
}

static void *pin_slabs(void *context) {
    lks_pinner *pinner = context;
    for (lks_slot_class class; await_demand(pinner, &class);) {
        progress *at = &pinner->classes[class];
        uint32_t count = MIN(at->slab, at->total - at->pinned);
        if (!pin_slots(pinner, &pinner->session->shelves[class], at->pinned, count))
            break;
        pthread_mutex_lock(&pinner->background.lock);
        at->pinned += count;
        pthread_cond_broadcast(&pinner->background.changed);
        pthread_mutex_unlock(&pinner->background.lock);
        if (class == LKS_PAGES && pinner->session->info.own_memory)
            lks_link_send(pinner->link, LKS_MESSAGE_PINNED, &(lks_pinned_message){at->pinned}, NULL);
        usleep(REST_MICROSECONDS);
    }
    pthread_mutex_lock(&pinner->background.lock);
    pinner->has_ended = true;
    pthread_cond_broadcast(&pinner->background.changed);
    pthread_mutex_unlock(&pinner->background.lock);
    return NULL;
}

bool lks_pinner_open(lks_pinner **out, const lks_session *session, lks_link *link, lks_error *err) {
    lks_pinner *pinner = *out = calloc(1, sizeof *pinner);
    if (!pinner)
        return lks_fail(err, LKS_ENOMEM, "no host memory to pin the KV arena");
    pinner->session = session;
    pinner->link = link;
    pinner->system_page = (size_t)sysconf(_SC_PAGESIZE);
    for (size_t i = 0; i < LKS_SLOT_CLASSES; i++) {
        const lks_shelf *shelf = &session->shelves[i];
        if (shelf->own_bytes == 0)
            continue;
        pinner->classes[i] = (progress){
            .slab = slots_per_slab(shelf->slot_bytes, pinner->system_page),
            .ahead = (uint32_t)MIN(AHEAD_BYTES / shelf->slot_bytes,
                                   i == LKS_PAGES ? AHEAD_SLOTS : AHEAD_CHECKPOINTS),
            .total = shelf->arena_slots,
            .wanted = session->sizes.pins_all ? UINT32_MAX : 1,
        };
    }
    if (lks_background_start(&pinner->background, pin_slabs, pinner, "pin the KV arena", err))
        return true;
    free(pinner);
    *out = NULL;
    return false;
}

bool lks_pinner_note_use(lks_pinner *pinner, lks_slot_class class, uint32_t slot) {
    progress *at = &pinner->classes[class];
    uint32_t wanted = (uint32_t)MIN((uint64_t)slot + 1 + at->ahead, UINT32_MAX);
    pthread_mutex_lock(&pinner->background.lock);
    bool is_pinned = slot < at->pinned;
    if (wanted > at->wanted) {
        at->wanted = wanted;
        pthread_cond_signal(&pinner->background.changed);
    }
    pthread_mutex_unlock(&pinner->background.lock);
    return is_pinned;
}

bool lks_pinner_await(lks_pinner *pinner, lks_slot_class class, uint32_t slot, lks_error *err) {
    const progress *at = &pinner->classes[class];
    if (slot >= at->total || lks_pinner_note_use(pinner, class, slot))
        return true;
    pthread_mutex_lock(&pinner->background.lock);
    while (slot >= at->pinned && !pinner->has_ended)
        pthread_cond_wait(&pinner->background.changed, &pinner->background.lock);
    uint32_t pinned = at->pinned;
    pthread_mutex_unlock(&pinner->background.lock);
    return slot < pinned ||
           lks_fail(err, LKS_ENOMEM, "the GPU cannot reach the KV arena past %zu MiB, so lower --kv-size: %s",
                    pinned * pinner->session->shelves[class].slot_bytes >> 20, pinner->fault.text);
}

bool lks_pinner_close(lks_pinner *pinner) {
    if (pinner && !lks_background_stop(&pinner->background))
        return false;
    free(pinner);
    return true;
}
