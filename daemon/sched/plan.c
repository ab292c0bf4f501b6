#include "daemon/sched/plan.h"

static uint32_t smaller(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

static bool is_decoding(const lks_seq *seq, uint32_t rows) {
    return rows > 0 && seq->n_sent >= seq->settings.n_prompt && seq->n_sent + 1 >= seq->n_known;
}

static bool same_path(const lks_seq *a, const lks_seq *b) {
    const lks_kernel_path *x = &a->settings.path, *y = &b->settings.path;
    return x->threads == y->threads && x->no_graphs == y->no_graphs && x->plain == y->plain &&
           x->expert_reads == y->expert_reads && x->starts_cold == y->starts_cold &&
           x->shuffles_reads == y->shuffles_reads;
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

/* Every stream's first draft is worth more than any stream's second. Returns the drafts that stay. */
static uint32_t share_drafts(const lks_seq *const *seqs, size_t n, uint32_t budget, uint32_t *rows) {
    uint32_t n_drafts = 0, most = 0;
    for (uint32_t n_more = 1; n_more > 0; most++, n_drafts += n_more) {
        n_more = 0;
        for (size_t i = 0; i < n; i++)
            n_more += is_decoding(seqs[i], rows[i]) && rows[i] > most + 1;
        if (n_drafts + n_more > budget)
            break;
    }
    for (size_t i = 0; i < n; i++)
        if (is_decoding(seqs[i], rows[i]))
            rows[i] = smaller(rows[i], most + 1);
    return n_drafts;
}

/* Decodes go first, so a long prompt cannot stall a live stream. Their drafts leave half of the rest to
 * prompts. */
static void share_rows(const lks_seq *const *seqs, size_t n, uint32_t chunk, uint32_t *rows) {
    uint32_t n_decodes = 0, n_prompt_rows = 0;
    for (size_t i = 0; i < n; i++) {
        n_decodes += is_decoding(seqs[i], rows[i]);
        n_prompt_rows = smaller(chunk, n_prompt_rows + (is_decoding(seqs[i], rows[i]) ? 0 : rows[i]));
    }
    uint32_t spare = chunk > n_decodes ? chunk - n_decodes : 0;
    spare -= share_drafts(seqs, n, spare - smaller(n_prompt_rows, (spare + 1) / 2), rows);
    uint32_t budget = spare ? spare : 1;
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
