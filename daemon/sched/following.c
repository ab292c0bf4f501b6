/* Sequences that share a prefix compute it once: the others wait until it is in the cache. */
#include "daemon/sched/placement.h"

/* The rows that a sequence in a lane will finish there, as things stand. */
static uint32_t promised_rows(const lks_seq *seq) {
    uint32_t end = lks_smaller(seq->n_known, lks_is_running(seq) ? seq->stop : seq->n_sent);
    return seq->lane == LKS_NO_LANE ? 0 : lks_smaller(end, seq->n_pages * LKS_PAGE_ROWS);
}

/* Whether the first page that it lacks is the next that another sequence will finish. */
static bool awaits_page(const lks_sched *sched, const lks_seq *seq, uint32_t page) {
    for (size_t i = 0; page < seq->next_output / LKS_PAGE_ROWS && i < sched->n_seqs; i++) {
        const lks_seq *other = sched->seqs[i];
        if (other->n_published == page && page < promised_rows(other) / LKS_PAGE_ROWS &&
            lks_same_digest(other->keys[page], seq->keys[page]))
            return true;
    }
    return false;
}

/* Of their first `most`. A key stands for all the pages before it too. */
static uint32_t count_common_pages(const lks_seq *a, const lks_seq *b, uint32_t most) {
    uint32_t least = 0;
    while (least < most) {
        uint32_t middle = least + (most - least) / 2;
        if (lks_same_digest(a->keys[middle], b->keys[middle]))
            least = middle + 1;
        else
            most = middle;
    }
    return least;
}

/* Has an older sequence that is on its way to where the two part save a checkpoint there. That may find no
 * slot, so waiting for younger ones too might never end. */
static bool awaits_checkpoint(lks_sched *sched, size_t index, uint32_t n_found) {
    const lks_seq *seq = sched->seqs[index];
    for (size_t i = 0; i < index; i++) {
        lks_seq *other = sched->seqs[i];
        uint32_t most = lks_smaller(seq->next_output, promised_rows(other)) / LKS_PAGE_ROWS;
        uint32_t fork = lks_resume_point(sched, count_common_pages(seq, other, most) * LKS_PAGE_ROWS);
        if (fork > n_found * LKS_PAGE_ROWS && fork > other->n_computed) {
            other->checkpoints.is_fork[fork / LKS_CHECKPOINT_ROWS] = true;
            return true;
        }
    }
    return false;
}

bool lks_should_follow(lks_sched *sched, size_t index, uint32_t n_found) {
    return lks_has_rings(sched->layout) ? awaits_checkpoint(sched, index, n_found)
                                        : awaits_page(sched, sched->seqs[index], n_found);
}
