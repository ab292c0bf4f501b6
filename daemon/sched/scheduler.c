/* The scheduler's life, its line of sequences, and the loss of a worker. */
#include <stdlib.h>

#include "daemon/kv/key.h"
#include "daemon/sched/internal.h"

static void describe_lane(lks_lane_state *lane, const lks_layout *layout, const lks_lane *shape) {
    *lane = (lks_lane_state){.shape = shape, .homes = {{.pool = LKS_ARENA}}, .n_homes = 1};
    for (uint32_t stage = 0; stage < shape->n_stages; stage++) {
        const lks_layout_worker *worker = &layout->workers[shape->stages[stage]];
        uint32_t home = lane->stage_homes[stage] = worker->device_slots ? lane->n_homes++ : 0;
        if (worker->device_slots)
            lane->homes[home].pool = shape->stages[stage];
        lane->homes[home].segments |= worker->segments;
        lane->n_target_stages += worker->n_layers > 0;
        lane->computes_in |= 1u << lane->homes[home].pool;
    }
}

static bool open_checkpoint_pools(lks_sched *sched, lks_error *err) {
    const lks_layout *layout = sched->layout;
    for (uint32_t w = 0; w < layout->n_workers; w++) {
        uint32_t n_slots = layout->workers[w].device_checkpoints;
        if (sched->pools[w] &&
            !lks_kv_pool_open(&sched->checkpoints[w], LKS_CHECKPOINTS, n_slots, n_slots, err))
            return false;
    }
    return lks_kv_pool_open(&sched->checkpoints[LKS_ARENA], LKS_CHECKPOINTS, layout->arena_checkpoints,
                            layout->retained_checkpoints, err);
}

static bool set_up(lks_sched *sched, lks_error *err) {
    const lks_layout *layout = sched->layout;
    if (!lks_kv_pool_open(&sched->pools[LKS_ARENA], LKS_PAGES, layout->arena_slots, layout->retained_slots,
                          err))
        return false;
    for (uint32_t w = 0; w < layout->n_workers; w++) {
        uint32_t n_slots = layout->workers[w].device_slots;
        if (n_slots && !lks_kv_pool_open(&sched->pools[w], LKS_PAGES, n_slots, n_slots, err))
            return false;
    }
    if (lks_has_rings(layout) && !open_checkpoint_pools(sched, err))
        return false;
    for (uint32_t l = 0; l < layout->n_lanes; l++) {
        describe_lane(&sched->lanes[l], layout, &layout->lanes[l]);
        if (lks_has_rings(layout) &&
            !(sched->lanes[l].seat_holders = calloc(layout->parallel, sizeof(lks_seq *))))
            return lks_fail(err, LKS_ENOMEM, "no host memory for %u seats", layout->parallel);
        if (sched->lanes[l].n_homes > sched->most_homes)
            sched->most_homes = sched->lanes[l].n_homes;
    }
    return (lks_steps_open(sched) && lks_copies_open(sched)) ||
           lks_fail(err, LKS_ENOMEM, "no host memory to schedule %u pages", layout->arena_slots);
}

bool lks_sched_open(lks_sched **out, const lks_layout *layout, lks_disk_index disk, lks_error *err) {
    lks_sched *sched = *out = calloc(1, sizeof *sched);
    if (!sched)
        return lks_fail(err, LKS_ENOMEM, "no host memory for the scheduler");
    sched->layout = layout;
    sched->disk = disk;
    sched->up = (1u << layout->n_workers) - 1;
    if (set_up(sched, err))
        return true;
    lks_sched_close(sched);
    *out = NULL;
    return false;
}

static void free_seq(lks_seq *seq) {
    free(seq->keys);
    free(seq->slots);
    free(seq->checkpoints.is_fork);
    free(seq);
}

void lks_sched_close(lks_sched *sched) {
    if (!sched)
        return;
    for (size_t i = 0; i < sched->n_seqs; i++)
        free_seq(sched->seqs[i]);
    for (size_t p = 0; p < LKS_POOLS; p++) {
        lks_kv_pool_close(sched->pools[p]);
        lks_kv_pool_close(sched->checkpoints[p]);
    }
    for (size_t l = 0; l < LKS_MAX_LANES; l++)
        free(sched->lanes[l].seat_holders);
    lks_steps_close(sched);
    lks_copies_close(sched);
    free(sched->seqs);
    free(sched->rows);
    free(sched);
}

lks_sched_totals lks_sched_get_totals(const lks_sched *sched) {
    lks_sched_totals totals = sched->totals;
    totals.pages_saving = sched->writes.count + sched->n_writing;
    return totals;
}

const lks_kv_pool *lks_sched_arena(const lks_sched *sched, lks_slot_class class) {
    return lks_pool(sched, class, LKS_ARENA);
}

const lks_kv_pool *lks_sched_mirror(const lks_sched *sched, lks_slot_class class, uint32_t worker) {
    return lks_pool(sched, class, worker);
}

/* ---- Sequences ---- */

static bool lengthen_line(lks_sched *sched) {
    if (sched->n_seqs < sched->capacity)
        return true;
    size_t capacity = sched->capacity * 2 + sched->layout->parallel;
    lks_seq **seqs = reallocarray(sched->seqs, capacity, sizeof(lks_seq *));
    sched->seqs = seqs ? seqs : sched->seqs;
    uint32_t *rows = reallocarray(sched->rows, capacity, sizeof *rows);
    sched->rows = rows ? rows : sched->rows;
    if (seqs && rows)
        sched->capacity = capacity;
    return seqs && rows;
}

static void add_key(lks_seq *seq, const uint32_t *tokens, uint32_t page) {
    lks_digest before = page > 0 ? seq->keys[page - 1] : seq->settings.root;
    seq->keys[page] = lks_key_of_page(before, tokens + (size_t)page * LKS_PAGE_ROWS);
}

lks_seq *lks_sched_add(lks_sched *sched, void *owner, const lks_seq_settings *settings,
                       const uint32_t *prompt) {
    lks_seq *seq = lengthen_line(sched) ? malloc(sizeof *seq) : NULL;
    if (!seq)
        return NULL;
    size_t n_pages = lks_pages_for(settings->end);
    *seq = (lks_seq){
        .settings = *settings,
        .next_output = settings->n_prompt - 1,
        .owner = owner,
        .n_known = settings->n_prompt,
        .keys = calloc(n_pages, sizeof *seq->keys),
        .lane = LKS_NO_LANE,
        .slots = calloc(n_pages * sched->most_homes, sizeof *seq->slots),
        .checkpoints.is_fork = calloc(settings->end / LKS_CHECKPOINT_ROWS + 1, sizeof(bool)),
    };
    if (!seq->keys || !seq->slots || !seq->checkpoints.is_fork) {
        free_seq(seq);
        return NULL;
    }
    for (uint32_t page = 0; page < seq->n_known / LKS_PAGE_ROWS; page++)
        add_key(seq, prompt, page);
    return sched->seqs[sched->n_seqs++] = seq;
}

void lks_sched_add_token(lks_seq *seq, const uint32_t *tokens) {
    seq->n_drafts = 0;
    if (++seq->n_known % LKS_PAGE_ROWS == 0)
        add_key(seq, tokens, seq->n_known / LKS_PAGE_ROWS - 1);
}

void lks_sched_forget(lks_sched *sched, const lks_seq *seq, bool in_arena_too) {
    for (uint32_t p = 0; p < (in_arena_too ? LKS_POOLS : LKS_ARENA); p++) {
        for (uint32_t page = 0; sched->pools[p] && page < seq->n_known / LKS_PAGE_ROWS; page++)
            lks_kv_pool_forget(sched->pools[p], seq->keys[page]);
        lks_checkpoints_forget(sched, seq, p, 0, seq->n_known);
    }
}

/* With every known token sent, a single stage can take one more row: its token is what the step under way
 * will sample. In a pipeline, the first stage would not know it. */
uint32_t lks_rows_ready(const lks_sched *sched, const lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    bool is_in_latest_step = seq->last_step == lane->last_step; /* a worker feeds back no other */
    if (seq->n_sent >= seq->stop || seq->is_unsettled || seq->is_held ||
        (seq->are_drafts_promised && !is_in_latest_step))
        return 0;
    if (seq->n_sent < seq->n_known)
        return lks_smaller(seq->n_known, seq->stop) - seq->n_sent;
    return seq->n_sent == seq->n_known && lane->n_target_stages == 1 && is_in_latest_step && !seq->n_drafts &&
           !seq->is_never_queued;
}

void lks_unseat(lks_sched *sched, lks_seq *seq) {
    if (seq->lane == LKS_NO_LANE)
        return;
    lks_steps_discard_jobs(sched, seq);
    lks_checkpoints_release(sched, seq);
    lks_pages_release(sched, seq);
    lks_seats_leave(sched, seq);
    lks_drafts_stop_deferring(sched, seq);
    seq->lane = LKS_NO_LANE;
    if (seq->are_drafts_promised)
        seq->n_drafts = 0;
    seq->is_unsettled = seq->are_drafts_promised = false;
}

void lks_sweep(lks_sched *sched) {
    size_t n_kept = 0;
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        if (seq->owner || seq->n_computed < seq->n_sent) {
            sched->seqs[n_kept++] = seq;
            continue;
        }
        lks_unseat(sched, seq);
        if (seq->settings.is_private)
            lks_sched_forget(sched, seq, true);
        free_seq(seq);
    }
    if (n_kept < sched->n_seqs)
        lks_copies_drop_unwanted(sched);
    sched->n_seqs = n_kept;
}

void lks_sched_remove(lks_sched *sched, lks_seq *seq) {
    seq->owner = NULL;
    lks_sweep(sched);
}

void lks_sched_disown_jobs(lks_sched *sched, lks_seq *seq) {
    lks_unseat(sched, seq);
}

void lks_sched_preempt(lks_sched *sched, lks_seq *seq) {
    lks_unseat(sched, seq);
    seq->is_handed_over = false;
    sched->totals.preemptions++;
}

lks_seq *const *lks_sched_seqs(const lks_sched *sched, size_t *n) {
    *n = sched->n_seqs;
    return sched->seqs;
}

/* ---- Workers ---- */

void lks_sched_lose_worker(lks_sched *sched, uint32_t worker) {
    lks_blame(sched, worker);
    sched->up &= ~(1u << worker);
    for (size_t i = 0; i < sched->n_seqs; i++) {
        lks_seq *seq = sched->seqs[i];
        if (seq->lane != LKS_NO_LANE && (sched->lanes[seq->lane].shape->workers >> worker & 1)) {
            lks_unseat(sched, seq);
            seq->is_handed_over = false;
        }
    }
    lks_steps_abandon(sched, worker);
    lks_copies_abandon(sched, worker);
    for (lks_slot_class class = 0; class < LKS_SLOT_CLASSES; class ++)
        if (lks_pool(sched, class, worker))
            lks_kv_pool_forget_all(lks_pool(sched, class, worker));
    lks_sweep(sched);
}

void lks_sched_regain_worker(lks_sched *sched, uint32_t worker) {
    sched->up |= 1u << worker;
}

bool lks_sched_can_serve(const lks_layout *layout, lks_worker_set workers) {
    unsigned roles = 0;
    for (uint32_t l = 0; l < layout->n_lanes; l++)
        roles |= lks_covers(workers, layout->lanes[l].workers) ? layout->lanes[l].roles : 0;
    return lks_covers(roles, LKS_ROLE_PREFILL | LKS_ROLE_VERIFY);
}
