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
#define REST_MICROSECONDS 1000 /* between slabs, so that a waiting step gets the driver's lock */

struct lks_pinner {
    const lks_session *session;
    lks_link *link;
    size_t system_page;
    uint32_t slab_slots, ahead_slots;
    atomic_uint pinned;
    lks_background background;
    uint32_t wanted; /* under the background's lock */
};

/* A slab ends where a slot and a page of the system both do, so that no copy spans two. */
static uint32_t slots_per_slab(size_t page_bytes, size_t system_page) {
    size_t unit = 1;
    while (unit * page_bytes % system_page != 0)
        unit *= 2;
    return (uint32_t)MAX(MIN(SLAB_BYTES / page_bytes, SLAB_SLOTS) / unit * unit, unit);
}

static bool await_demand(lks_pinner *pinner, uint32_t pinned) {
    lks_background *background = &pinner->background;
    pthread_mutex_lock(&background->lock);
    while (pinner->wanted <= pinned && !atomic_load(&background->stop))
        pthread_cond_wait(&background->changed, &background->lock);
    pthread_mutex_unlock(&background->lock);
    return !atomic_load(&background->stop);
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

static bool pin_slots(const lks_pinner *pinner, uint32_t first, uint32_t count) {
    const lks_session *session = pinner->session;
    char *start = session->arena.base + first * session->page_bytes;
    size_t bytes = howmany(count * session->page_bytes, pinner->system_page) * pinner->system_page;
    lks_fault fault = {0};
    if (!fault_in(pinner, start, bytes))
        return false;
    if (session->backend->pin(session->device, start, bytes, &fault))
        return true;
    lks_log(LKS_LOG_WARN, "cannot pin the KV arena past %zu MiB, so pages there are copied more slowly: %s",
            first * session->page_bytes >> 20, fault.text);
    return false;
}

static void *pin_slabs(void *context) {
    lks_pinner *pinner = context;
    uint32_t n_slots = pinner->session->sizes.arena_slots;
    for (uint32_t pinned = 0; pinned < n_slots && await_demand(pinner, pinned);) {
        uint32_t count = MIN(pinner->slab_slots, n_slots - pinned);
        if (!pin_slots(pinner, pinned, count))
            break;
        pinned += count;
        atomic_store(&pinner->pinned, pinned);
        lks_link_send(pinner->link, LKS_MESSAGE_PINNED, &(lks_pinned_message){pinned}, NULL);
        usleep(REST_MICROSECONDS);
    }
    return NULL;
}

bool lks_pinner_open(lks_pinner **out, const lks_session *session, lks_link *link, lks_error *err) {
    lks_pinner *pinner = *out = calloc(1, sizeof *pinner);
    if (!pinner)
        return lks_fail(err, LKS_ENOMEM, "no host memory to pin the KV arena");
    pinner->session = session;
    pinner->link = link;
    pinner->system_page = (size_t)sysconf(_SC_PAGESIZE);
    pinner->slab_slots = slots_per_slab(session->page_bytes, pinner->system_page);
    pinner->ahead_slots = (uint32_t)MIN(AHEAD_BYTES / session->page_bytes, AHEAD_SLOTS);
    pinner->wanted = session->sizes.pins_all ? UINT32_MAX : 1;
    if (lks_background_start(&pinner->background, pin_slabs, pinner, "pin the KV arena", err))
        return true;
    free(pinner);
    *out = NULL;
    return false;
}

uint32_t lks_pinner_slots(const lks_pinner *pinner) {
    return atomic_load(&pinner->pinned);
}

void lks_pinner_note_use(lks_pinner *pinner, uint32_t slot) {
    uint32_t wanted = (uint32_t)MIN((uint64_t)slot + 1 + pinner->ahead_slots, UINT32_MAX);
    pthread_mutex_lock(&pinner->background.lock);
    if (wanted > pinner->wanted) {
        pinner->wanted = wanted;
        pthread_cond_signal(&pinner->background.changed);
    }
    pthread_mutex_unlock(&pinner->background.lock);
}

bool lks_pinner_close(lks_pinner *pinner) {
    if (pinner && !lks_background_stop(&pinner->background))
        return false;
    free(pinner);
    return true;
}
