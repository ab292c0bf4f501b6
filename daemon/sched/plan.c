#include "daemon/sched/plan.h"

static uint32_t smaller(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

static bool is_decoding(const lks_seq *seq, uint32_t rows) {
    return seq->n_sent >= seq->settings.n_prompt && rows == 1;
}

static bool same_path(const lks_seq *a, const lks_seq *b) {
    const lks_kernel_path *x = &a->settings.path, *y = &b->settings.path;
    return x->threads == y->threads && x->no_graphs == y->no_graphs && x->plain == y->plain;
}

/* Those that come back from a pause may find their places taken. */
static void keep_oldest(size_t n, uint32_t parallel, uint32_t *rows) {
    uint32_t n_running = 0;
    for (size_t i = 0; i < n; i++)
        if (rows[i] > 0 && ++n_running > parallel)
            rows[i] = 0;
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
        n_decodes += is_decoding(seqs[i], rows[i]);
    uint32_t budget = chunk > n_decodes ? chunk - n_decodes : 1;
    for (size_t i = 0; i < n; i++) {
        if (rows[i] == 0 || is_decoding(seqs[i], rows[i]))
            continue;
        uint32_t own = seqs[i]->settings.chunk;
        rows[i] = smaller(rows[i], own ? smaller(own, budget) : budget);
        budget -= rows[i];
    }
}

void lks_sched_plan(const lks_seq *const *seqs, size_t n, uint32_t chunk, uint32_t parallel, uint32_t *rows) {
    keep_oldest(n, parallel, rows);
    keep_one_path(seqs, n, rows);
    share_rows(seqs, n, chunk, rows);
}
