#include "worker/draft/reader.h"

#include <sys/param.h>

static size_t deferred_count(const lks_feature_reader *reader) {
    return (size_t)LKS_PAGE_ROWS * reader->width;
}

uint64_t lks_reader_bytes(const lks_feature_reader *reader) {
    return deferred_count(reader) * sizeof(float);
}

bool lks_reader_prepare(lks_feature_reader *reader, const lks_backend *backend,
                        const lks_drafter_place *place, lks_fault *fault) {
    reader->backend = backend;
    reader->device = place->device;
    reader->rows = reader->of_step = place->features;
    reader->deferred = backend->floats(place->device, deferred_count(reader), NULL, fault);
    return reader->deferred != NULL;
}

static void defer_pass(void *state, const lks_step *step) {
    (void)step;
    const lks_feature_reader *reader = state;
    uint32_t width = reader->width;
    reader->backend->copy_rows(reader->device, reader->kept, width, reader->rows, width, width);
}

static const float *step_row(const lks_feature_reader *reader, uint32_t row) {
    return reader->of_step + (size_t)row * reader->width;
}

static float *deferred_row(const lks_feature_reader *reader, uint32_t position) {
    return reader->deferred + (size_t)(position % LKS_PAGE_ROWS) * reader->width;
}

/* A recorded pass has its addresses in it, so only one that reads from the step's first row may be recorded.
 */
static bool run_queued(lks_feature_reader *reader, lks_draft_queue *queue, const lks_draft_step *step,
                       bool defers, const float *rows, lks_fault *fault) {
    reader->rows = rows;
    queue->how = (lks_draft_pass){
        .pass = defers ? defer_pass : reader->pass,
        .model = defers ? reader : reader->drafter,
        .may_finish_late = lks_most_wanted(step) == 0, /* else it would be timed as proposing */
        .path = step->path,
    };
    queue->how.path.no_graphs |= defers || rows != reader->of_step;
    bool ok = lks_draft_queue_run(queue, fault);
    reader->rows = reader->of_step;
    return ok;
}

static bool defer(lks_feature_reader *reader, lks_draft_queue *queue, const lks_draft_step *step,
                  const lks_draft_job *job, lks_fault *fault) {
    reader->kept = deferred_row(reader, job->asked->position);
    lks_draft_queue_add(queue, job, job->asked->position, job->tokens[0]);
    return run_queued(reader, queue, step, true, step_row(reader, job->first_row), fault);
}

static bool catch_up(lks_feature_reader *reader, lks_draft_queue *queue, const lks_draft_step *step,
                     const lks_draft_job *job, lks_fault *fault) {
    uint32_t first = job->asked->position - job->asked->n_lagging;
    uint32_t end = MIN(job->asked->position, reader->context);
    for (uint32_t position = first; position < end;) {
        const float *rows = deferred_row(reader, position);
        for (; position < end && queue->n_rows < queue->capacity.max_rows; position++)
            lks_draft_queue_add(queue, job, position, job->lagging[position - first]);
        if (!run_queued(reader, queue, step, false, rows, fault))
            return false;
    }
    return true;
}

/* A checkpoint is lent for one step. So a row that restores one is read at once, and again with the rest. */
static bool reads_now(const lks_feature_reader *reader, const lks_draft_job *job) {
    return job->asked->drafter_reads &&
           (!job->asked->defers_reading || (reader->has_rings && job->state.restores));
}

/* One pass for each unbroken stretch of rows. Rejected rows are read too, since they are overwritten. */
static bool read_own_rows(lks_feature_reader *reader, lks_draft_queue *queue, const lks_draft_step *step,
                          lks_fault *fault) {
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++) {
        const lks_job *asked = job->asked;
        uint32_t count = 0, n_rows = reads_now(reader, job) ? asked->n_rows : 0;
        for (; count < n_rows && asked->position + count < reader->context; count++)
            lks_draft_queue_add(queue, job, asked->position + count, job->tokens[count]);
        if (count > 0 && reader->has_rings)
            lks_draft_queue_follow_checkpoints(queue, job);
        bool ends_stretch = count < asked->n_rows || job + 1 == step->jobs + step->n_jobs;
        const float *rows = step_row(reader, job->first_row + count - queue->n_rows);
        if (ends_stretch && !run_queued(reader, queue, step, false, rows, fault))
            return false;
    }
    return true;
}

bool lks_reader_read(lks_feature_reader *reader, lks_draft_queue *queue, const lks_draft_step *step,
                     lks_fault *fault) {
    for (const lks_draft_job *job = step->jobs; job < step->jobs + step->n_jobs; job++)
        if (!(job->asked->defers_reading ? defer : catch_up)(reader, queue, step, job, fault))
            return false;
    return read_own_rows(reader, queue, step, fault);
}
