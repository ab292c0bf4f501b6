/* Pages and checkpoints on their way between the devices, the arena and the disk. A transfer pins both of its
 * slots from the moment it is queued. A write to disk pins its slot only while it runs, so a slow disk holds
 * up nobody. */
#include <stdlib.h>
#include <string.h>

#include "daemon/sched/internal.h"

enum { LOADS, STORES };

/* ---- Queues ---- */

static bool queue_open(lks_transfer_queue *queue, uint32_t capacity) {
    queue->capacity = capacity;
    queue->items = calloc(capacity, sizeof *queue->items);
    return queue->items != NULL;
}

static void push(lks_transfer_queue *queue, lks_transfer transfer) {
    queue->items[(queue->first + queue->count++) % queue->capacity] = transfer;
}

static lks_transfer pop(lks_transfer_queue *queue) {
    lks_transfer transfer = queue->items[queue->first];
    queue->first = --queue->count ? (queue->first + 1) % queue->capacity : 0;
    return transfer;
}

bool lks_copies_open(lks_sched *sched) {
    const lks_layout *layout = sched->layout;
    uint32_t n_in_arena = layout->arena_slots + layout->arena_checkpoints;
    for (uint32_t w = 0; w < layout->n_workers; w++) {
        lks_transfer_queue *waiting = sched->copiers[w].waiting;
        uint32_t n_on_device = layout->workers[w].device_slots + layout->workers[w].device_checkpoints;
        if (sched->pools[w] &&
            !(queue_open(&waiting[LOADS], n_on_device) && queue_open(&waiting[STORES], n_in_arena)))
            return false;
    }
    if (!sched->disk.has)
        return true;
    if (!queue_open(&sched->reads, n_in_arena) || !queue_open(&sched->writes, n_in_arena) ||
        !(sched->is_write_queued[LKS_PAGES] = calloc(n_in_arena, sizeof(bool))))
        return false;
    sched->is_write_queued[LKS_CHECKPOINTS] = sched->is_write_queued[LKS_PAGES] + layout->arena_slots;
    return true;
}

void lks_copies_close(lks_sched *sched) {
    for (size_t w = 0; w < LKS_COUNT(sched->copiers); w++) {
        free(sched->copiers[w].waiting[LOADS].items);
        free(sched->copiers[w].waiting[STORES].items);
    }
    free(sched->reads.items);
    free(sched->writes.items);
    free(sched->is_write_queued[LKS_PAGES]);
}

/* ---- Devices ---- */

static lks_slot *in_arena(const lks_sched *sched, lks_slot_class class, uint32_t slot) {
    return lks_kv_pool_at(lks_pool(sched, class, LKS_ARENA), slot);
}

static lks_slot *target_of(const lks_sched *sched, uint32_t worker, bool to_arena, lks_page_copy page) {
    return to_arena ? in_arena(sched, page.slot_class, page.arena_slot)
                    : lks_kv_pool_at(lks_pool(sched, page.slot_class, worker), page.device_slot);
}

/* Lanes with other cuts may store some of the same layers at once, but they store the same bytes. */
void lks_copies_add(lks_sched *sched, uint32_t worker, bool to_arena, lks_page_copy page) {
    lks_transfer_queue *queue = &sched->copiers[worker].waiting[to_arena];
    lks_slot *target = target_of(sched, worker, to_arena, page);
    lks_transfer transfer = {page,
                             sched->layout->workers[worker].segments & ~(target->valid | target->filling)};
    if (!transfer.filling || queue->count == queue->capacity)
        return;
    target->filling |= transfer.filling;
    lks_kv_pool_pin(lks_pool(sched, page.slot_class, LKS_ARENA), page.arena_slot);
    lks_kv_pool_pin(lks_pool(sched, page.slot_class, worker), page.device_slot);
    push(queue, transfer);
    sched->totals.pages_copying++;
}

static void settle(lks_sched *sched, uint32_t worker, bool to_arena, lks_transfer transfer, bool succeeded) {
    lks_page_copy page = transfer.page;
    lks_slot *target = target_of(sched, worker, to_arena, page);
    target->filling &= ~transfer.filling;
    if (succeeded) {
        target->valid |= sched->layout->workers[worker].segments;
        *(to_arena ? &sched->totals.pages_stored : &sched->totals.pages_loaded) +=
            page.slot_class == LKS_PAGES;
        if (to_arena)
            lks_copies_offer(sched, page.slot_class, page.arena_slot);
    }
    lks_kv_pool_unpin(lks_pool(sched, page.slot_class, LKS_ARENA), page.arena_slot);
    lks_kv_pool_unpin(lks_pool(sched, page.slot_class, worker), page.device_slot);
    sched->totals.pages_copying--;
}

/* Loads go first, since a request waits for them. */
bool lks_sched_begin_copy(lks_sched *sched, uint32_t worker, lks_sched_copy *copy) {
    lks_copier *copier = &sched->copiers[worker];
    copy->to_arena = copier->waiting[LOADS].count == 0;
    lks_transfer_queue *queue = &copier->waiting[copy->to_arena];
    if (copier->n_sent == LKS_COPIES_IN_FLIGHT || queue->count == 0)
        return false;
    copy->n_pages = lks_smaller(queue->count, LKS_COPY_PAGES);
    for (uint32_t i = 0; i < copy->n_pages; i++) {
        lks_transfer transfer = copier->sent[copier->n_sent].pages[i] = pop(queue);
        copy->pages[i] = transfer.page;
    }
    copier->sent[copier->n_sent].to_arena = copy->to_arena;
    copier->sent[copier->n_sent++].n_pages = copy->n_pages;
    return true;
}

uint32_t lks_sched_copies_under_way(const lks_sched *sched, uint32_t worker) {
    return sched->copiers[worker].n_sent;
}

static void end_copy(lks_sched *sched, uint32_t worker, bool succeeded) {
    lks_copier *copier = &sched->copiers[worker];
    for (uint32_t i = 0; i < copier->sent[0].n_pages; i++)
        settle(sched, worker, copier->sent[0].to_arena, copier->sent[0].pages[i], succeeded);
    memmove(copier->sent, copier->sent + 1, --copier->n_sent * sizeof *copier->sent);
}

void lks_sched_end_copy(lks_sched *sched, uint32_t worker) {
    end_copy(sched, worker, true);
}

static void drop_waiting(lks_sched *sched, uint32_t worker, bool drops_all) {
    for (int to_arena = LOADS; to_arena <= STORES; to_arena++) {
        lks_transfer_queue *queue = &sched->copiers[worker].waiting[to_arena];
        for (uint32_t left = queue->count; left > 0; left--) {
            lks_transfer transfer = pop(queue);
            const lks_slot *target = target_of(sched, worker, to_arena, transfer.page);
            if (!drops_all && (target->users > 0 || (to_arena && target->has_key)))
                push(queue, transfer);
            else
                settle(sched, worker, to_arena, transfer, false);
        }
    }
}

void lks_copies_drop_unwanted(lks_sched *sched) {
    for (uint32_t w = 0; w < sched->layout->n_workers; w++)
        drop_waiting(sched, w, false);
}

void lks_copies_abandon(lks_sched *sched, uint32_t worker) {
    while (sched->copiers[worker].n_sent > 0)
        end_copy(sched, worker, false);
    drop_waiting(sched, worker, true);
}

/* ---- The disk ---- */

bool lks_is_on_disk(const lks_sched *sched, lks_digest key) {
    return sched->disk.has && sched->disk.has(sched->disk.context, key);
}

static lks_transfer disk_transfer(lks_slot_class class, uint32_t arena_slot) {
    return (lks_transfer){.page = {.arena_slot = arena_slot, .slot_class = class}};
}

static const lks_slot *pop_for_disk(const lks_sched *sched, lks_transfer_queue *queue, lks_disk_page *page) {
    lks_page_copy next = pop(queue).page;
    const lks_slot *entry = in_arena(sched, next.slot_class, next.arena_slot);
    *page = (lks_disk_page){next.slot_class, next.arena_slot, entry->depth, entry->key};
    return entry;
}

void lks_copies_add_read(lks_sched *sched, lks_slot_class class, uint32_t arena_slot) {
    in_arena(sched, class, arena_slot)->filling = sched->layout->all_segments;
    lks_kv_pool_pin(lks_pool(sched, class, LKS_ARENA), arena_slot);
    push(&sched->reads, disk_transfer(class, arena_slot));
}

static void settle_read(lks_sched *sched, lks_slot_class class, uint32_t arena_slot, bool succeeded) {
    lks_slot *entry = in_arena(sched, class, arena_slot);
    entry->valid = succeeded ? entry->filling : 0;
    entry->filling = 0;
    lks_kv_pool_unpin(lks_pool(sched, class, LKS_ARENA), arena_slot);
}

/* The pages after a damaged one are of no use, but they are still read: an entry is written again only once
 * a read has found it damaged too. */
bool lks_sched_begin_read(lks_sched *sched, lks_disk_page *page) {
    while (sched->reads.count > 0 && sched->n_reading < LKS_READS_IN_FLIGHT) {
        const lks_slot *entry = pop_for_disk(sched, &sched->reads, page);
        bool is_doubtful = sched->n_doubtful > 0;
        sched->n_doubtful -= is_doubtful;
        if (entry->users > 0 || is_doubtful) {
            sched->n_reading++;
            return true;
        }
        settle_read(sched, page->slot_class, page->arena_slot, false);
    }
    return false;
}

void lks_sched_end_read(lks_sched *sched, lks_slot_class class, uint32_t arena_slot, bool succeeded) {
    const lks_kv_pool *arena = lks_pool(sched, class, LKS_ARENA);
    lks_digest key = lks_kv_pool_at(arena, arena_slot)->key;
    settle_read(sched, class, arena_slot, succeeded);
    sched->n_reading--;
    if (succeeded)
        return;
    sched->n_doubtful = sched->reads.count;
    uint32_t twin = lks_kv_pool_find(arena, key); /* computed while the disk still seemed to have the page */
    if (twin != LKS_NO_SLOT)
        lks_copies_offer(sched, class, twin);
}

static bool belongs_on_disk(const lks_sched *sched, const lks_slot *entry) {
    return sched->disk.has && entry->has_key && !entry->is_private && !entry->is_interim &&
           entry->valid == sched->layout->all_segments && !lks_is_on_disk(sched, entry->key);
}

void lks_copies_offer(lks_sched *sched, lks_slot_class class, uint32_t arena_slot) {
    if (!belongs_on_disk(sched, in_arena(sched, class, arena_slot)) ||
        sched->is_write_queued[class][arena_slot])
        return;
    sched->is_write_queued[class][arena_slot] = true;
    push(&sched->writes, disk_transfer(class, arena_slot));
}

/* By its turn the slot may hold another page, or none. It stays marked until the write ends. */
bool lks_sched_begin_write(lks_sched *sched, lks_disk_page *page) {
    while (sched->writes.count > 0 && sched->n_writing < LKS_WRITES_IN_FLIGHT) {
        if (belongs_on_disk(sched, pop_for_disk(sched, &sched->writes, page))) {
            lks_kv_pool_pin(lks_pool(sched, page->slot_class, LKS_ARENA), page->arena_slot);
            sched->n_writing++;
            return true;
        }
        sched->is_write_queued[page->slot_class][page->arena_slot] = false;
    }
    return false;
}

static void mark_in_mirrors(lks_sched *sched, lks_slot_class class, lks_digest key) {
    for (uint32_t w = 0; w < sched->layout->n_workers; w++) {
        lks_kv_pool *mirror = lks_pool(sched, class, w);
        uint32_t slot = mirror ? lks_kv_pool_find(mirror, key) : LKS_NO_SLOT;
        if (slot != LKS_NO_SLOT)
            lks_kv_pool_at(mirror, slot)->has_met_disk = true;
    }
}

void lks_sched_end_write(lks_sched *sched, lks_slot_class class, uint32_t arena_slot) {
    mark_in_mirrors(sched, class, in_arena(sched, class, arena_slot)->key);
    sched->is_write_queued[class][arena_slot] = false;
    lks_kv_pool_unpin(lks_pool(sched, class, LKS_ARENA), arena_slot);
    sched->n_writing--;
}
