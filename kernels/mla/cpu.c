/* kernels/mla/cpu.c: shares a call out over threads, which last as long as it does. */
#include <stdlib.h>

#include "kernels/cpu/host.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/pool.h"
#include "kernels/mla/cpu_tokens.h"

#define LARGE_COST 1000000 /* of any item here */

typedef struct {
    const lks_mla_job *job;
    const lks_mla_cpu_kernels *kernels;
    lks_pool *pool;
    uint8_t *scratch;
    uint32_t threads;
    uint32_t first_token, n_tokens; /* of the batch */
} crew;

static const lks_mla_cpu_kernels *choose_kernels(bool plain) {
#if defined(__x86_64__)
    const lks_cpu_kernels *set = lks_cpu_choose_kernels(plain ? LKS_UP_TO_PLAIN_C : LKS_UP_TO_AVX2);
    return set == &lks_avx2_kernels ? &lks_avx2_mla : set == &lks_fma_kernels ? &lks_fma_mla : &lks_plain_mla;
#else
    (void)plain;
    return &lks_plain_mla;
#endif
}

static void close_crew(crew *all) {
    lks_pool_close(all->pool);
    free(all->scratch);
}

static bool open_crew(crew *all, const lks_mla_job *job, lks_fault *fault) {
    size_t threads = lks_min_size(job->threads ? job->threads : lks_host_cores(), LKS_POOL_MAX_THREADS);
    *all = (crew){.job = job, .kernels = choose_kernels(job->plain), .threads = (uint32_t)threads};
    if (!lks_pool_open(&all->pool, all->threads, fault))
        return false;
    if ((all->scratch = aligned_alloc(64, threads * all->kernels->scratch_bytes)))
        return true;
    close_crew(all);
    lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "no memory for the scratch of %zu threads", threads);
    return false;
}

static void share_out(const crew *all, lks_loop_body body, uint32_t n_items) {
    lks_pool_run(all->pool, &(lks_loop){body, all, n_items, LARGE_COST, all->threads});
}

static lks_mla_scratch *scratch_of(const crew *all, uint32_t thread) {
    return (lks_mla_scratch *)(all->scratch + thread * all->kernels->scratch_bytes);
}

static uint32_t count_head_blocks(const lks_mla_job *job) {
    return (job->n_heads + LKS_BLOCK_HEADS - 1) / LKS_BLOCK_HEADS;
}

static void attend(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    const crew *all = context;
    const uint32_t blocks = count_head_blocks(all->job);
    for (uint32_t item = begin; item < end; item++)
        all->kernels->attend(all->job, item / blocks, item % blocks * LKS_BLOCK_HEADS,
                             scratch_of(all, thread));
}

static void differentiate(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    const crew *all = context;
    for (uint32_t place = begin; place < end; place++)
        all->kernels->differentiate(all->job, all->first_token + place, place, scratch_of(all, thread));
}

/* An item has the rows that equal it modulo the thread count, so each row's partials stay in order. */
static void add_partials(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const crew *all = context;
    const lks_mla_job *job = all->job;
    for (uint32_t place = 0; place < all->n_tokens; place++) {
        const lks_mla_rows rows = lks_mla_rows_of(job, all->first_token + place);
        for (uint32_t slot = 0; slot < job->topk; slot++) {
            const uint32_t row = lks_mla_row(rows, lks_mla_index(job, all->first_token + place, slot));
            if (row == LKS_MLA_NO_ROW || row % all->threads < begin || row % all->threads >= end)
                continue;
            const uint16_t *partial = job->partials + ((size_t)place * job->slots + slot) * LKS_MLA_DIM;
            float *sums = job->sums + (size_t)row * LKS_MLA_DIM;
            for (size_t i = 0; i < LKS_MLA_DIM; i++)
                sums[i] += lks_bf16_to_f32(partial[i]);
        }
    }
}

static void finish(const crew *all) {
    const lks_mla_job *job = all->job;
    for (size_t row = 0; row < job->n_kv_rows; row++)
        for (size_t i = 0; i < job->width; i++)
            job->dkv[row * job->width + i] =
                i < LKS_MLA_DIM ? lks_f32_to_bf16(job->sums[row * LKS_MLA_DIM + i]) : 0;
    for (uint32_t head = 0; job->sink && head < job->n_heads; head++)
        job->dsink[head] = all->kernels->dsink(job, head);
}

bool lks_mla_cpu_forward(const lks_mla_job *job, lks_fault *fault) {
    crew all;
    if (!open_crew(&all, job, fault))
        return false;
    share_out(&all, attend, job->n_tokens * count_head_blocks(job));
    close_crew(&all);
    return true;
}

bool lks_mla_cpu_backward(const lks_mla_job *job, lks_fault *fault) {
    crew all;
    if (!open_crew(&all, job, fault))
        return false;
    memset(job->sums, 0, (size_t)job->n_kv_rows * LKS_MLA_DIM * sizeof(float));
    for (; all.first_token < job->n_tokens; all.first_token += all.n_tokens) {
        all.n_tokens = (uint32_t)lks_min_size(job->batch_tokens, job->n_tokens - all.first_token);
        share_out(&all, differentiate, all.n_tokens);
        share_out(&all, add_partials, all.threads);
    }
    finish(&all);
    close_crew(&all);
    return true;
}
