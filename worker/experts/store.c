/* Sets the tiers up, and begins and ends steps. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#include "worker/experts/internal.h"
#include "worker/format/direct.h"
#include "worker/model/crew.h"
#include "worker/model/upload.h"

#define GAIN_GROWTH 1.0219 /* a use counts half after 32 steps */
#define MOST_GAIN 1e100
#define LEAST_RAM_TRANSIT 4
#define TOUCH_BYTES ((size_t)64 << 20)
#define PICKS_TO_USE_ALL 3 /* for each expert: then one in twenty is left out */

static size_t host_bytes(const lks_expert_store *store) {
    return roundup(store->landing->bytes + LKS_EXPERT_OVERREAD, (size_t)getpagesize());
}

static bool open_tiers(lks_expert_store *store, const lks_expert_room *room, bool own_memory,
                       lks_error *err) {
    const lks_expert_census *census = &store->catalog.census;
    uint64_t largest = 1;
    for (uint32_t i = 0; i < census->n_layers; i++)
        largest = MAX(largest, census->expert_bytes[i]);
    if (room->cache_bytes < largest * census->n_chosen || (own_memory && room->ram_bytes < largest))
        return lks_fail(err, LKS_EFORMAT, "damaged message: too little room for experts of %" PRIu64 " bytes",
                        largest);
    store->heat = calloc((size_t)census->n_layers * census->n_experts, sizeof *store->heat);
    store->landing = own_memory ? &store->ram : &store->cache;
    if (!store->heat ||
        !lks_tier_open(&store->cache, census, store->heat, room->cache_bytes, census->n_chosen) ||
        (own_memory && !lks_tier_open(&store->ram, census, store->heat, room->ram_bytes,
                                      (uint32_t)MIN(room->ram_bytes / largest, LEAST_RAM_TRANSIT))))
        return lks_fail(err, LKS_ENOMEM, "no memory to keep track of experts");
    store->ram.above = &store->cache;
    store->setup.cache_slots = store->cache.n_slots;
    store->setup.ram_slots = store->ram.n_slots;
    return true;
}

static void touch(void *context, uint32_t index) {
    const lks_expert_store *store = context;
    size_t end = MIN((index + 1) * TOUCH_BYTES, host_bytes(store)), page = (size_t)getpagesize();
    for (size_t at = index * TOUCH_BYTES; at < end; at += page)
        store->host_memory[at] = 0;
}

/* As one range, which no copy can straddle. The driver would take the page faults on a single thread. */
static bool pin_host_memory(lks_expert_store *store, uint32_t threads, lks_fault *fault) {
    lks_crew crew = LKS_CREW_OF(threads);
    lks_crew_start(&crew, touch, store, (uint32_t)howmany(host_bytes(store), TOUCH_BYTES));
    lks_crew_finish(&crew);
    lks_crew_dismiss(&crew);
    return store->backend->pin(store->device, store->host_memory, host_bytes(store), fault);
}

static bool allocate(lks_expert_store *store, const lks_expert_room *room, bool needs_pins, lks_error *err) {
    void *memory = mmap(NULL, host_bytes(store), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return lks_fail(err, LKS_ENOMEM, "no host memory for %zu bytes of experts", host_bytes(store));
    (void)madvise(memory, host_bytes(store), MADV_HUGEPAGE);
    (void)madvise(memory, host_bytes(store), MADV_DONTDUMP);
    store->cache_memory = store->host_memory = memory;
    lks_fault fault;
    if (store->landing == &store->cache)
        return !needs_pins || pin_host_memory(store, room->threads, &fault) ||
               lks_upload_fault(store->catalog.source, "the expert cache", &fault, err);
    store->cache_memory = (char *)store->backend->floats(
        store->device, (store->cache.bytes + LKS_EXPERT_OVERREAD) / sizeof(float), NULL, &fault);
    if (!store->cache_memory)
        return lks_upload_fault(store->catalog.source, "the expert cache", &fault, err);
    store->setup.is_pinned = pin_host_memory(store, room->threads, &fault);
    return true;
}

static bool start_readers(lks_expert_store *store, lks_source *source, lks_error *err) {
    bool is_direct = true;
    for (uint32_t i = 0; i < source->n_files; i++)
        is_direct &= lks_direct_allow(&source->files[i]);
    if (!lks_readers_open(&store->readers, &store->catalog, err))
        return false;
    store->setup.reading = !is_direct                               ? LKS_READING_BUFFERED
                           : lks_readers_have_rings(store->readers) ? LKS_READING_URING
                                                                    : LKS_READING_PREAD;
    return true;
}

bool lks_expert_store_open(lks_expert_store **out, lks_weights *weights, lks_source *source,
                           const lks_expert_room *room, lks_error *err) {
    lks_expert_store *store = *out = calloc(1, sizeof *store);
    if (!store)
        return lks_fail(err, LKS_ENOMEM, "no memory to keep track of experts");
    *store = (lks_expert_store){.backend = room->backend, .device = room->device, .gain = 1};
    if (!lks_catalog_take(&store->catalog, weights, err))
        return false;
    if (store->catalog.census.n_layers == 0) {
        lks_expert_store_close(store);
        *out = NULL;
        return true;
    }
    for (uint32_t i = 0; i < store->catalog.census.n_layers; i++) {
        lks_mixture *mixture = store->catalog.layers[i].banks->mixture;
        mixture->store = store;
        mixture->layer_in_store = i;
    }
    lks_device_info info;
    room->backend->describe(room->device, &info);
    return open_tiers(store, room, info.own_memory, err) && allocate(store, room, info.needs_pins, err) &&
           start_readers(store, source, err);
}

lks_expert_setup lks_expert_store_setup(const lks_expert_store *store) {
    return store->setup;
}

static void end_reads(lks_expert_store *store, lks_collecting how) {
    for (lks_finished_read read; lks_readers_collect(store->readers, how, &read);)
        lks_end_read(store, &read);
}

static void forget_all(lks_expert_tier *tier) {
    for (uint32_t i = tier->n_slots; i-- > 0;)
        lks_tier_forget(tier, &tier->slots[i]);
}

static void let_time_pass(lks_expert_store *store) {
    store->gain *= GAIN_GROWTH;
    if (store->gain < MOST_GAIN)
        return;
    for (size_t i = 0; i < (size_t)store->catalog.census.n_layers * store->catalog.census.n_experts; i++)
        store->heat[i] /= store->gain;
    store->gain = 1;
}

void lks_expert_store_begin(lks_expert_store *store, const lks_step_message *step) {
    const lks_expert_census *census = &store->catalog.census;
    uint32_t n_jobs = LKS_N_ITEMS(step->jobs, lks_job);
    store->step = step;
    lks_buffer_truncate(&store->has_failed, 0);
    char *has_failed = lks_buffer_extend(&store->has_failed, n_jobs * sizeof(bool));
    if (has_failed)
        memset(has_failed, 0, n_jobs * sizeof(bool));
    bool decodes = false, starts = false;
    for (const lks_job *job = LKS_ITEMS(step->jobs, lks_job); n_jobs > 0; job++, n_jobs--) {
        decodes |= lks_is_decoding(job);
        starts |= job->position == 0;
    }
    if (decodes)
        let_time_pass(store);
    bool forgets = starts && step->path.starts_cold;
    end_reads(store, forgets ? LKS_COLLECT_NEXT : LKS_COLLECT_READY);
    if (forgets) {
        forget_all(&store->cache);
        forget_all(&store->ram);
    }
    size_t n_picks = (size_t)LKS_N_ITEMS(step->tokens, uint32_t) * census->n_chosen;
    lks_fetch_ahead(store, 0,
                    n_picks >= (size_t)PICKS_TO_USE_ALL * census->n_experts ? census->n_experts : 0);
}

void lks_expert_store_report(lks_expert_store *store, lks_result_message *result) {
    end_reads(store, LKS_COLLECT_READY);
    result->experts = store->counts;
    store->counts = (lks_expert_counts){0};
    lks_buffer_append(&result->failures, store->failures.data, store->failures.size);
    result->failures.failed |= store->failures.failed || store->has_failed.failed;
    lks_buffer_truncate(&store->failures, 0);
}

void lks_expert_store_close(lks_expert_store *store) {
    if (!store)
        return;
    lks_readers_close(store->readers);
    if (store->host_memory)
        munmap(store->host_memory, host_bytes(store));
    lks_tier_close(&store->cache);
    lks_tier_close(&store->ram);
    lks_catalog_free(&store->catalog);
    lks_buffer_free(&store->has_failed);
    lks_buffer_free(&store->failures);
    free(store->heat);
    free(store);
}
