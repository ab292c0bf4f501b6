#include "daemon/sched/plan.h"

static uint32_t smaller(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

/* With every known token sent, one more row can go: its token is what the step under way will sample. */
static uint32_t rows_ready(const lks_seq *seq) {
    if (seq->n_sent >= seq->end)
        return 0;
    return seq->n_sent < seq->n_known ? seq->n_known - seq->n_sent : 1;
}

static bool is_decoding(const lks_seq *seq) {
    return seq->n_sent >= seq->n_prompt && rows_ready(seq) == 1;
}

static bool same_path(const lks_seq *a, const lks_seq *b) {
    return a->path.threads == b->path.threads && a->path.no_graphs == b->path.no_graphs &&
           a->path.plain == b->path.plain;
}

/* A paused sequence gives way first, then the youngest. So the oldest always gets on. */
static size_t choose_victim(const lks_seq *const *seqs, size_t n, size_t needy, uint32_t shortfall) {
    size_t paused = LKS_NO_VICTIM, younger = LKS_NO_VICTIM;
    uint32_t ending = 0;
    for (size_t i = 0; i < n; i++) {
        if (seqs[i]->n_pages > 0 && seqs[i]->is_paused)
            paused = i;
        else if (rows_ready(seqs[i]) == 0)
            ending += seqs[i]->n_pages;
        else if (seqs[i]->n_pages > 0 && i > needy)
            younger = i;
    }
    return ending >= shortfall ? LKS_NO_VICTIM : paused != LKS_NO_VICTIM ? paused : younger;
}

/* Sets rows[i] to all that seqs[i] could run. In order of age, each is promised the pages for every token it
 * has, so a prompt never starts that cannot end, and a large one is never overtaken by small ones. */
static size_t promise_pages(const lks_seq *const *seqs, size_t n, lks_plan_limits limits, uint32_t *rows) {
    uint32_t free_pages = limits.free_pages, n_active = 0, n_growing = 0;
    bool is_short = false;
    for (size_t i = 0; i < n; i++) {
        const lks_seq *seq = seqs[i];
        uint32_t ready = seq->is_paused ? 0 : rows_ready(seq);
        rows[i] = 0;
        if (ready == 0 || n_active == limits.parallel)
            continue;
        uint32_t pages = lks_pages_for(seq->n_sent + ready), needed = pages - seq->n_pages;
        /* A newcomer leaves a page for each that will grow, or it would soon be preempted. */
        bool is_newcomer = seq->n_pages == 0 && n_active > 0;
        if (needed + (is_newcomer ? n_growing : 0) <= free_pages) {
            free_pages -= needed;
            rows[i] = seq->is_settling ? 0 : ready;
        } else if (!is_short) {
            uint32_t expected = free_pages + limits.draining_pages;
            size_t victim = is_newcomer || needed <= expected ? LKS_NO_VICTIM
                                                              : choose_victim(seqs, n, i, needed - expected);
            if (victim != LKS_NO_VICTIM)
                return victim;
            is_short = true;
            free_pages = 0;
        }
        n_active++;
        n_growing += lks_pages_for(seq->end) > pages;
    }
    return LKS_NO_VICTIM;
}

/* Of the kernel paths that are wanted, keeps the one that has waited longest. */
static void keep_one_path(const lks_seq *const *seqs, size_t n, uint32_t *rows) {
    const lks_seq *chosen = NULL;
    uint64_t chosen_last = 0;
    for (size_t i = 0; i < n; i++) {
        if (rows[i] == 0 || (chosen && same_path(chosen, seqs[i])))
            continue;
        uint64_t last = 0;
        for (size_t j = 0; j < n; j++)
            if (rows[j] > 0 && same_path(seqs[i], seqs[j]) && seqs[j]->last_step > last)
                last = seqs[j]->last_step;
        if (!chosen || last < chosen_last) {
            chosen = seqs[i];
            chosen_last = last;
        }
    }
    for (size_t i = 0; chosen && i < n; i++)
        if (!same_path(chosen, seqs[i]))
            rows[i] = 0;
}

/* Decodes go first, so a long prompt cannot stall a live stream. */
static void share_rows(const lks_seq *const *seqs, size_t n, uint32_t chunk, uint32_t *rows) {
    uint32_t n_decodes = 0;
    for (size_t i = 0; i < n; i++)
        n_decodes += rows[i] > 0 && is_decoding(seqs[i]);
    uint32_t budget = chunk > n_decodes ? chunk - n_decodes : 1;
    for (size_t i = 0; i < n; i++) {
        if (rows[i] == 0 || is_decoding(seqs[i]))
            continue;
        rows[i] = smaller(rows[i], seqs[i]->chunk ? smaller(seqs[i]->chunk, budget) : budget);
        budget -= rows[i];
    }
}

size_t lks_sched_plan(const lks_seq *const *seqs, size_t n, lks_plan_limits limits, uint32_t *rows) {
    size_t victim = promise_pages(seqs, n, limits, rows);
    if (victim == LKS_NO_VICTIM) {
        keep_one_path(seqs, n, rows);
        share_rows(seqs, n, limits.chunk, rows);
    }
    return victim;
}
