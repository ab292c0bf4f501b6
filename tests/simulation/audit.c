/* Counts every slot's users and pins anew, from the sequences and from the work that is under way or queued.
 */
#include "tests/simulation/world.h"

#include "daemon/sched/internal.h"

/* The functions below take one for each class. */
typedef struct {
    uint32_t users[LKS_POOLS][MOST_SLOTS], pins[LKS_POOLS][MOST_SLOTS];
    bool is_open[LKS_POOLS][MOST_SLOTS]; /* a sequence still writes it */
} census;

static void count_sequence(const lks_sched *sched, const lks_seq *seq, census *found) {
    EXPECT(seq->lane != LKS_NO_LANE || seq->n_pages == 0, "a waiting sequence holds pages");
    for (uint32_t p = 0; p < seq->n_pages; p++) {
        for (uint32_t h = 0; h < sched->lanes[seq->lane].n_homes; h++) {
            uint32_t pool = sched->lanes[seq->lane].homes[h].pool, slot = lks_table(seq, h)[p];
            if (slot == LKS_NO_SLOT)
                continue;
            found->users[pool][slot]++;
            found->is_open[pool][slot] |= p >= seq->n_published;
        }
    }
    const lks_seq_checkpoints *own = &seq->checkpoints;
    for (uint32_t h = 0; own->must_restore && h < sched->lanes[seq->lane].n_homes; h++)
        if (own->source[h] != LKS_NO_SLOT)
            found[LKS_CHECKPOINTS].users[sched->lanes[seq->lane].homes[h].pool][own->source[h]]++;
    found[LKS_CHECKPOINTS].users[LKS_ARENA][own->backup] += own->holds_backup;
}

static void count_step(const lks_sched *sched, const lks_step_state *step, census *found) {
    const lks_lane_state *lane = &sched->lanes[step->shown.lane];
    size_t stride = (size_t)sched->layout->parallel * lks_pages_for(sched->layout->context);
    for (uint32_t stage = 0; stage < lane->shape->n_stages; stage++) {
        uint32_t pool = lane->homes[lane->stage_homes[stage]].pool;
        for (uint32_t i = 0; i < step->shown.n_slots; i++)
            found->pins[pool][step->tables[stage * stride + i]]++;
        for (uint32_t j = 0; j < step->shown.n_jobs; j++) {
            lks_job_state state = step->states[stage * sched->layout->parallel + j];
            found[LKS_CHECKPOINTS].pins[pool][state.from] += state.restores;
            found[LKS_CHECKPOINTS].pins[pool][state.to] += state.save_at > 0;
        }
    }
}

static void count_copy(lks_page_copy copy, uint32_t pool, census *found) {
    found[copy.slot_class].pins[LKS_ARENA][copy.arena_slot]++;
    found[copy.slot_class].pins[pool][copy.device_slot] += pool != LKS_ARENA;
}

static void count_queue(const lks_transfer_queue *queue, uint32_t pool, census *found) {
    for (uint32_t i = 0; i < queue->count; i++)
        count_copy(queue->items[(queue->first + i) % queue->capacity].page, pool, found);
}

static void count_copies(const world *w, uint32_t index, census *found) {
    const worker *self = &w->workers[index];
    for (const lks_sched_copy *copy = self->copies; copy < self->copies + self->n_copies; copy++)
        for (uint32_t i = 0; i < copy->n_pages; i++)
            count_copy(copy->pages[i], index, found);
    count_queue(&w->sched->copiers[index].waiting[0], index, found);
    count_queue(&w->sched->copiers[index].waiting[1], index, found);
}

static void compare(const lks_kv_pool *pool, uint32_t index, const census *found) {
    lks_kv_counts counts = lks_kv_pool_counts(pool), expected = {0};
    for (uint32_t slot = 0; slot < counts.total; slot++) {
        const lks_slot *entry = lks_kv_pool_at(pool, slot);
        EXPECT(entry->users == found->users[index][slot] && entry->pins == found->pins[index][slot],
               "pool %u, slot %u: %u users and %u pins, but %u and %u were found", index, slot, entry->users,
               entry->pins, found->users[index][slot], found->pins[index][slot]);
        EXPECT(!found->is_open[index][slot] || (entry->users == 1 && !entry->has_key),
               "a page is shared before it is full");
        EXPECT(!entry->has_key || lks_kv_pool_find(pool, entry->key) == slot, "a key leads elsewhere");
        EXPECT(!entry->filling || entry->pins > 0, "a slot waits for a copy that has ended");
        expected.available += entry->users + entry->pins == 0;
        expected.cached += entry->users + entry->pins == 0 && entry->has_key;
        expected.draining += entry->users == 0 && entry->pins > 0;
    }
    EXPECT(counts.available == expected.available && counts.cached == expected.cached &&
               counts.draining == expected.draining,
           "the counts of pool %u are wrong", index);
}

void audit(const world *w) {
    const lks_sched *sched = w->sched;
    census found[LKS_SLOT_CLASSES] = {0};
    for (size_t i = 0; i < sched->n_seqs; i++)
        count_sequence(sched, sched->seqs[i], found);
    for (uint32_t i = 0; i < sched->n_steps; i++)
        if (w->steps[i].is_under_way)
            count_step(sched, &sched->steps[i], found);
    for (uint32_t i = 0; i < w->layout.n_workers; i++)
        count_copies(w, i, found);
    count_queue(&sched->reads, LKS_ARENA, found);
    for (uint32_t i = 0; i < w->n_tasks; i++)
        found[w->tasks[i].page.slot_class].pins[LKS_ARENA][w->tasks[i].page.arena_slot]++;
    for (uint32_t p = 0; p < LKS_POOLS; p++)
        for (lks_slot_class class = 0; class < LKS_SLOT_CLASSES; class ++)
            if (lks_pool(sched, class, p))
                compare(lks_pool(sched, class, p), p, found + class);
}
