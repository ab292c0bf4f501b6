#include "daemon/sched/plan.h"

#define LONG_STEPS 4
#define SHORTER_BY 4

static bool is_decoding(const lks_seq *seq, uint32_t rows) {
    return rows > 0 && seq->n_sent >= seq->settings.n_prompt && seq->n_sent + 1 >= seq->n_known;
}

static bool same_path(const lks_seq *a, const lks_seq *b) {
    const lks_kernel_path *x = &a->settings.path, *y = &b->settings.path;
    return x->threads == y->threads && x->no_graphs == y->no_graphs && x->plain == y->plain &&
           x->no_avx512 == y->no_avx512 && x->expert_reads == y->expert_reads &&
           x->starts_cold == y->starts_cold && x->shuffles_reads == y->shuffles_reads;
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
            rows[i] = lks_smaller(rows[i], most + 1);
    return n_drafts;
}

static uint32_t rows_left(const lks_seq *seq) {
    return seq->n_known > seq->n_sent ? seq->n_known - seq->n_sent : 0;
}

static uint32_t rows_wanted(const lks_seq *seq, uint32_t rows) {
    return is_decoding(seq, rows) ? 0 : seq->settings.chunk ? lks_smaller(rows, seq->settings.chunk) : rows;
}

/* Oldest first. But one that needs several more steps leaves up to half of each to those much shorter. */
static void share_prompt_rows(const lks_seq *const *seqs, size_t n, uint32_t budget, uint32_t *rows) {
    size_t oldest = 0;
    while (oldest < n && rows_wanted(seqs[oldest], rows[oldest]) == 0)
        oldest++;
    uint32_t longest_short = oldest < n && rows_left(seqs[oldest]) / LONG_STEPS > budget
                                 ? rows_left(seqs[oldest]) / SHORTER_BY
                                 : 0;
    uint32_t kept = 0; /* for the short ones that are still to come */
    for (size_t i = oldest; i < n; i++)
        if (rows_left(seqs[i]) <= longest_short)
            kept = lks_smaller(budget / 2, kept + lks_smaller(budget, rows_wanted(seqs[i], rows[i])));
    for (size_t i = oldest; i < n; i++) {
        if (is_decoding(seqs[i], rows[i]))
            continue;
        bool is_short = rows_left(seqs[i]) <= longest_short;
        rows[i] = lks_smaller(rows_wanted(seqs[i], rows[i]), is_short ? budget : budget - kept);
        budget -= rows[i];
        kept -= is_short ? lks_smaller(kept, rows[i]) : 0;
    }
}

/* Decodes go first, so a long prompt cannot stall a live stream. Their drafts leave half of the rest to
 * prompts. */
static void share_rows(const lks_seq *const *seqs, size_t n, uint32_t chunk, uint32_t *rows) {
    uint32_t n_decodes = 0, n_prompt_rows = 0;
    for (size_t i = 0; i < n; i++) {
        n_decodes += is_decoding(seqs[i], rows[i]);
        n_prompt_rows = lks_smaller(chunk, n_prompt_rows + (is_decoding(seqs[i], rows[i]) ? 0 : rows[i]));
    }
    uint32_t spare = chunk > n_decodes ? chunk - n_decodes : 0;
    spare -= share_drafts(seqs, n, spare - lks_smaller(n_prompt_rows, (spare + 1) / 2), rows);
    share_prompt_rows(seqs, n, spare ? spare : 1, rows);
}

void lks_sched_plan(const lks_seq *const *seqs, size_t n, uint32_t chunk, uint32_t parallel, uint32_t *rows) {
    keep_oldest(n, parallel, rows);
    keep_one_path(seqs, n, rows);
    share_rows(seqs, n, chunk, rows);
}
