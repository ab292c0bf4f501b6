/* What drafts add to a sequence's jobs. They get only pages that are to spare, and are cut to fit them. */
#include "daemon/sched/internal.h"

static uint32_t room_between(uint32_t from, uint32_t to) {
    return to > from ? to - from : 0;
}

uint32_t lks_drafts_ready(const lks_seq *seq, uint32_t n_rows) {
    bool is_anchor = n_rows == 1 && seq->n_sent + 1 == seq->n_known && seq->n_known > seq->settings.n_prompt;
    return is_anchor ? lks_smaller(seq->n_drafts, seq->stop - seq->n_known) : 0;
}

void lks_drafts_grow(lks_sched *sched, lks_seq *seq) {
    const lks_lane_state *lane = &sched->lanes[seq->lane];
    uint32_t n_rows = lks_rows_ready(sched, seq);
    if (n_rows == 0 || seq->n_sent + n_rows < seq->n_known || (lane->computes_in & sched->short_pools))
        return;
    uint32_t n_pages =
        lks_smaller(lks_job_pages(seq->n_sent, n_rows + lks_drafts_ready(seq, n_rows), seq->n_wanted),
                    lks_pages_for(seq->settings.end));
    for (uint32_t p = 0; p < LKS_POOLS; p++)
        if (lane->computes_in >> p & 1)
            n_pages = lks_smaller(n_pages, seq->n_pages + lks_kv_pool_counts(sched->pools[p]).available);
    lks_pages_grow(sched, seq, n_pages);
}

static const lks_seq **deferring_in_lane(lks_sched *sched, const lks_seq *seq) {
    return &sched->deferring[sched->lanes[seq->lane].shape->stages[0]];
}

void lks_drafts_stop_deferring(lks_sched *sched, const lks_seq *seq) {
    if (*deferring_in_lane(sched, seq) == seq)
        *deferring_in_lane(sched, seq) = NULL;
}

/* Reading features costs a pass over some of the drafter's weights, which only a lone row has to pay in full.
 * A worker keeps one sequence's. In a pipeline, another lane's step could overtake the one that reads them.
 */
static bool can_defer(lks_sched *sched, const lks_seq *seq, const lks_sched_job *job) {
    const lks_seq *holder = *deferring_in_lane(sched, seq);
    return sched->layout->drafter_reads_features && sched->lanes[seq->lane].shape->n_stages == 1 &&
           job->n_rows == 1 && (!holder || holder == seq);
}

/* A page enters the cache with the drafter's part, so a drafter that may lag catches up whenever one can
 * fill. Its rings can be restored only by the job that names the checkpoint. */
void lks_drafts_plan(lks_sched *sched, lks_seq *seq, lks_sched_job *job, bool is_alone) {
    const lks_layout *layout = sched->layout;
    uint32_t end = job->position + job->n_rows;
    job->samples = end >= seq->n_known;
    job->n_drafts = job->position < seq->n_known ? room_between(seq->n_known, end) : 0;
    job->drafts_from = job->n_drafts > 0 && seq->are_drafts_promised ? seq->last_job + 1 : 0;
    if (job->samples && layout->has_drafter) {
        uint32_t reach =
            lks_smaller(lks_smaller(seq->n_pages * LKS_PAGE_ROWS, layout->context), seq->draft_context);
        uint32_t usable = room_between(end - job->n_drafts + 1, seq->settings.end);
        job->n_wanted = lks_smaller(lks_smaller(seq->n_wanted, usable), room_between(end + 1, reach));
    }
    bool is_due = job->n_wanted > 0 || seq->checkpoints.must_restore ||
                  end / LKS_PAGE_ROWS > seq->n_read / LKS_PAGE_ROWS;
    job->drafter_reads = layout->has_drafter && (layout->drafter_reads_features || is_due);
    job->defers_reading = job->drafter_reads && !is_due && is_alone && can_defer(sched, seq, job);
    if (job->defers_reading) {
        *deferring_in_lane(sched, seq) = seq;
    } else if (job->drafter_reads) {
        lks_drafts_stop_deferring(sched, seq);
        job->n_lagging = job->position - seq->n_read;
        seq->n_read = end;
    }
    seq->is_unsettled = job->n_drafts > 0 || job->n_wanted > 0;
}

/* The owner has added the accepted drafts and one token more, or fewer if the reply ended among them. */
void lks_drafts_settle(const lks_lane_state *lane, lks_sched_job *job) {
    lks_seq *seq = job->seq;
    job->n_kept = job->n_rows - job->n_drafts;
    if (!seq || job->n_drafts + job->n_wanted == 0)
        return;
    if (job->n_drafts > 0) {
        job->n_kept += room_between(job->position + 2, seq->n_known);
        seq->n_sent = job->position + job->n_kept;
        seq->n_read = lks_smaller(seq->n_read, seq->n_sent);
    }
    seq->are_drafts_promised = job->n_wanted > 0 && lane->shape->n_stages == 1 && !seq->is_masked;
    seq->is_unsettled = job->n_wanted > 0 && !seq->are_drafts_promised;
    if (seq->are_drafts_promised)
        seq->n_drafts = job->n_wanted;
}

void lks_drafts_arrive(const lks_sched_step *step, const lks_sched_job *job) {
    lks_seq *seq = job->seq;
    if (job->n_wanted == 0)
        return;
    seq->n_drafts = job->n_wanted;
    seq->are_drafts_promised = false;
    seq->is_unsettled &= seq->last_step != step->id;
}
