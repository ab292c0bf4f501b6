/* The choice of compressed rows. Rows go in batches, which bounds the memory for scores, and threads share
 * out runs of index rows, so that even one row keeps them all busy. */
#include "kernels/cpu/device.h"

#define RUN_ROWS 256
#define DIGIT_BITS 8

typedef struct {
    const lks_device *device;
    const lks_latent_form *form;
    const lks_indexer *indexer;
    lks_paged_rows index_rows;
    uint32_t rows[LKS_INDEX_BATCH], n_rows; /* those of the step that must choose */
    uint32_t longest, n_runs;
} choosing;

static uint32_t count_candidates(const lks_device *device, size_t row) {
    return (device->places[row].position + 1) / LKS_INDEXED_RATIO;
}

static uint32_t *ranks_of(const choosing *job, size_t member) {
    return job->device->index_ranks + member * job->longest;
}

static void prepare_queries(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const choosing *job = context;
    const lks_device *device = job->device;
    for (size_t member = begin; member < end; member++)
        device->kernels->prepare_index_queries(&device->index_queries[member], job->form, job->indexer,
                                               job->rows[member], device->places[job->rows[member]].position);
}

static void rank_runs(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const choosing *job = context;
    const lks_device *device = job->device;
    for (uint32_t item = begin; item < end; item++) {
        const uint32_t member = item / job->n_runs, first = item % job->n_runs * RUN_ROWS;
        const uint32_t count = count_candidates(device, job->rows[member]);
        lks_paged_rows index_rows = job->index_rows;
        index_rows.pages = device->places[job->rows[member]].span->pages;
        device->kernels->rank_index_rows(ranks_of(job, member), &device->index_queries[member], &index_rows,
                                         first, (uint32_t)lks_min_size(first + RUN_ROWS, count));
    }
}

/* Finds the lowest rank that is kept, a digit at a time, and then how many of that rank are. */
static void keep_best(const uint32_t *ranks, uint32_t count, uint32_t n_chosen, uint32_t *chosen) {
    uint32_t cut = 0, known = 0, at_cut = n_chosen;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        uint32_t counts[1 << DIGIT_BITS] = {0}, digit = (1u << DIGIT_BITS) - 1;
        for (uint32_t j = 0; j < count; j++)
            if ((ranks[j] & known) == cut)
                counts[ranks[j] >> shift & digit]++;
        known |= digit << shift;
        for (; digit > 0 && counts[digit] < at_cut; digit--)
            at_cut -= counts[digit];
        cut |= digit << shift;
    }
    for (uint32_t j = 0; j < count; j++)
        if (ranks[j] > cut || (ranks[j] == cut && at_cut > 0)) {
            at_cut -= ranks[j] == cut;
            *chosen++ = j;
        }
}

static void choose_members(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const choosing *job = context;
    const uint32_t n_chosen = job->indexer->n_chosen;
    for (size_t member = begin; member < end; member++)
        keep_best(ranks_of(job, member), count_candidates(job->device, job->rows[member]), n_chosen,
                  job->indexer->chosen + (size_t)job->rows[member] * n_chosen);
}

static void choose_batch(choosing *job) {
    const size_t query_floats = (size_t)job->indexer->n_heads * LKS_INDEX_DIM;
    job->n_runs = (job->longest + RUN_ROWS - 1) / RUN_ROWS;
    lks_cpu_parallel(job->device, (lks_loop){prepare_queries, job, job->n_rows, 4 * query_floats, 0});
    lks_cpu_parallel(job->device,
                     (lks_loop){rank_runs, job, job->n_rows * job->n_runs, query_floats * RUN_ROWS / 16, 0});
    lks_cpu_parallel(job->device,
                     (lks_loop){choose_members, job, job->n_rows, (size_t)8 * job->longest + 1000, 0});
    job->n_rows = job->longest = 0;
}

void lks_cpu_choose_rows(lks_device *device, const lks_latent_form *form, const lks_indexer *indexer) {
    choosing job = {device, form, .indexer = indexer};
    if (indexer->n_heads == 0 || indexer->n_heads > LKS_MAX_INDEX_HEADS || indexer->n_chosen == 0)
        lks_cpu_fail(device, "an indexer has %u heads and chooses %u rows, need 1 to %d and at least 1",
                     indexer->n_heads, indexer->n_chosen, LKS_MAX_INDEX_HEADS);
    if (device->step->n_rows == 0 || !lks_cpu_check_form(device, form, LKS_INDEX_DIM) ||
        !lks_cpu_find_paged_rows(device, indexer->page_offset, LKS_INDEXED_RATIO,
                                 lks_latent_width(form->rounds, LKS_INDEX_DIM), &job.index_rows))
        return;
    for (uint32_t row = 0; row < device->step->n_rows; row++) {
        const uint32_t count = count_candidates(device, row);
        if (count <= indexer->n_chosen)
            continue;
        if (count > device->limits.latent.most_indexed) {
            lks_cpu_fail(device, "an indexer has %u rows to choose among, with room for %u", count,
                         device->limits.latent.most_indexed);
            return;
        }
        job.rows[job.n_rows++] = row;
        job.longest = count > job.longest ? count : job.longest;
        if (job.n_rows == LKS_INDEX_BATCH)
            choose_batch(&job);
    }
    choose_batch(&job);
}
