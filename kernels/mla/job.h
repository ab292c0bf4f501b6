/* kernels/mla/job.h: a checked call, and the formulas that every device shares.
 *
 * The backward pass takes the tokens in batches. For each token it finds dq and the weights of its slots,
 * then each slot's partial dkv, and adds the partials to their rows' sums by ascending token and slot. */
#ifndef LKS_KERNELS_MLA_JOB_H
#define LKS_KERNELS_MLA_JOB_H

#include "kernels/backend.h"
#include "kernels/mla/lockstep_mla.h"
#include "kernels/scalar.h"

#ifdef __cplusplus
extern "C" {
#endif

#define LKS_MLA_DIM 512
#define LKS_MLA_TILE_SLOTS 64
#define LKS_MLA_HEAD_UNIT 32
#define LKS_MLA_NO_ROW UINT32_MAX
#define LKS_MLA_SORT_COUNTS (256 * 256)
#define LKS_MLA_SCORE_LIMIT 1e30f

typedef struct {
    uint32_t row, partial;
} lks_mla_entry;

typedef struct {
    uint32_t n_tokens, n_heads, n_kv_rows, topk, width, n_sequences;
    uint32_t slots;       /* topk in whole tiles, at least one */
    uint32_t weight_rows; /* two for each head, in whole units */
    float scale;
    const uint16_t *q, *kv;
    const int32_t *indices, *token_starts, *kv_starts;
    const float *sink;
    uint16_t *o; /* only the forward pass writes these two */
    float *lse;

    const uint16_t *d_o;
    const float *dlse;
    uint16_t *dq, *dkv;
    float *dsink;
    /* In the workspace. */
    float *sums;               /* [kv row][column] */
    float *deltas;             /* [token][head] */
    uint16_t *weights;         /* [token of the batch][lks_mla_weight_row][slot] */
    uint16_t *partials;        /* [token of the batch][slot][column] */
    lks_mla_entry *entries[2]; /* one for each partial */
    uint32_t *counts;
    uint32_t batch_tokens;

    lockstep_mla_math math;
    bool plain;
    uint32_t threads;
    void *stream;
} lks_mla_job;

typedef bool lks_mla_pass(const lks_mla_job *job, lks_fault *fault);
lks_mla_pass lks_mla_cpu_forward, lks_mla_cpu_backward, lks_mla_cuda_forward, lks_mla_cuda_backward,
    lks_mla_hip_forward, lks_mla_hip_backward;

/* The rows of kv that a token's indices can name. */
typedef struct {
    uint32_t first, count;
} lks_mla_rows;

LKS_SHARED uint32_t lks_mla_clamp(int32_t start, uint32_t most) {
    return start < 0 ? 0 : (uint32_t)start < most ? (uint32_t)start : most;
}

/* The starts may be on a GPU, where the host cannot check them, so any values give rows within kv. */
LKS_SHARED lks_mla_rows lks_mla_rows_of(const lks_mla_job *job, uint32_t token) {
    lks_mla_rows rows = {0, job->n_sequences ? 0 : job->n_kv_rows};
    uint32_t low = 0, high = job->n_sequences;
    while (high - low > 1) {
        uint32_t middle = (low + high) / 2;
        if (job->token_starts[middle] <= (int32_t)token)
            low = middle;
        else
            high = middle;
    }
    if (high == 0 || job->token_starts[low] > (int32_t)token || job->token_starts[high] <= (int32_t)token)
        return rows;
    uint32_t end = lks_mla_clamp(job->kv_starts[high], job->n_kv_rows);
    rows.first = lks_mla_clamp(job->kv_starts[low], end);
    rows.count = end - rows.first;
    return rows;
}

/* A negative index is past every count. */
LKS_SHARED uint32_t lks_mla_index(const lks_mla_job *job, uint32_t token, uint32_t slot) {
    return slot < job->topk ? (uint32_t)job->indices[(size_t)token * job->topk + slot] : LKS_MLA_NO_ROW;
}

LKS_SHARED uint32_t lks_mla_row(lks_mla_rows rows, uint32_t index) {
    return index < rows.count ? rows.first + index : LKS_MLA_NO_ROW;
}

/* Of the weights that meet a head's q. Those that meet its d_o lie 8 rows on, where an mma pairs them. */
LKS_SHARED uint32_t lks_mla_weight_row(uint32_t head) {
    return head / 8 * 16 + head % 8;
}

typedef struct {
    float top, mass; /* the softmax's total is mass * 2^top */
} lks_mla_total;

LKS_SHARED lks_mla_total lks_mla_sink_total(const lks_mla_job *job, uint32_t head) {
    float score = job->sink ? job->sink[head] * LKS_LOG2E : -INFINITY;
    lks_mla_total total = {-LKS_MLA_SCORE_LIMIT, score < 0.0f ? 0.0f : score}; /* which keeps a NaN */
    if (score >= -LKS_MLA_SCORE_LIMIT) {
        score = fminf(score, LKS_MLA_SCORE_LIMIT);
        total.top = ceilf(score);
        total.mass = lks_exp2(score - total.top);
    }
    return total;
}

LKS_SHARED float lks_mla_lse(float top, float mass) {
    return mass > 0.0f ? fmaf(top, LKS_LN2, lks_ln(mass)) : mass == 0.0f ? -INFINITY : mass;
}

/* Without keys or a sink, the sums are zeros too. */
LKS_SHARED float lks_mla_divisor(float mass) {
    return mass == 0.0f ? 1.0f : mass;
}

/* log2 of a probability. At huge scores the rounding of lse could put it far above 0. */
LKS_SHARED float lks_mla_exponent(float score, float lse) {
    float exponent = fmaf(lse, -LKS_LOG2E, score);
    return exponent > 0.0f ? 0.0f : exponent;
}

/* Of the loss by q . kv, where `product` is d_o . kv. */
LKS_SHARED float lks_mla_slope(float probability, float product, float delta, float scale) {
    return probability * (product - delta) * scale;
}

LKS_SHARED float lks_mla_add_to_dsink(float sum, float sink, float lse, float delta) {
    return fmaf(lks_exp2(lks_mla_exponent(sink * LKS_LOG2E, lse)), -delta, sum);
}

#ifdef __cplusplus
}
#endif

#endif
