/* The hyper-connections of one row. */
#include "kernels/cpu/isa/lanes.h"

_Static_assert(LKS_STREAMS == 4, "sums are written out for four streams");

#define POST_GATES LKS_STREAMS
#define CARRY_GATES (2 * LKS_STREAMS)

static float halve_four(const float *values, size_t stride) {
    return (values[0] + values[2 * stride]) + (values[stride] + values[3 * stride]);
}

/* Rows with a stride of 1, columns with one of LKS_STREAMS. */
static void divide_by_sums(float *carry, size_t stride, float eps) {
    for (size_t line = 0; line < LKS_STREAMS; line++) {
        float *values = carry + line * (LKS_STREAMS / stride);
        const float sum = halve_four(values, stride) + eps;
        for (size_t i = 0; i < LKS_STREAMS; i++)
            values[i * stride] /= sum;
    }
}

static void balance(float *carry, const lks_mixer *mixer) {
    for (size_t j = 0; j < LKS_STREAMS; j++) {
        float *row = carry + j * LKS_STREAMS, top = -INFINITY;
        for (size_t k = 0; k < LKS_STREAMS; k++)
            top = row[k] > top ? row[k] : top;
        for (size_t k = 0; k < LKS_STREAMS; k++)
            row[k] = lks_exp2((row[k] - top) * LKS_LOG2E);
        const float mass = halve_four(row, 1);
        for (size_t k = 0; k < LKS_STREAMS; k++)
            row[k] = row[k] / mass + mixer->eps;
    }
    divide_by_sums(carry, LKS_STREAMS, mixer->eps);
    for (uint32_t round = 1; round < mixer->iterations; round++) {
        divide_by_sums(carry, 1, mixer->eps);
        divide_by_sums(carry, LKS_STREAMS, mixer->eps);
    }
}

static void open_gates(lks_stream_gates *gates, const lks_mixer *mixer) {
    const float inverse = lks_inverse_rms(gates->squares, (size_t)LKS_STREAMS * mixer->dim, mixer->norm_eps);
    for (size_t g = 0; g < (mixer->is_head ? POST_GATES : LKS_STREAM_GATES); g++) {
        const size_t kind = g < POST_GATES ? 0 : g < CARRY_GATES ? 1 : 2;
        const float z = fmaf(gates->values[g] * inverse, mixer->scales[kind], mixer->base[g]);
        gates->values[g] = kind == 0 ? lks_sigmoid(z) + mixer->eps : kind == 1 ? 2.0f * lks_sigmoid(z) : z;
    }
    if (!mixer->is_head)
        balance(gates->values + CARRY_GATES, mixer);
}

void LKS_ISA(collapse)(float *restrict y, const float *restrict streams, const lks_mixer *mixer,
                       lks_stream_gates *gates) {
    const size_t dim = mixer->dim;
    open_gates(gates, mixer);
    const lks_stream_gates pre = *gates;
    for (size_t i = 0; i < dim; i++) {
        float sum = 0.0f;
        for (size_t j = 0; j < LKS_STREAMS; j++)
            sum = fmaf(pre.values[j], streams[j * dim + i], sum);
        y[i] = sum;
    }
    LKS_ISA(rms_norm)(y, y, mixer->norm, dim, mixer->norm_eps);
}

/* Pointers of their own tell the compiler that the streams do not overlap. */
static void expand_four(float *restrict a, float *restrict b, float *restrict c, float *restrict d,
                        const float *restrict y, const float *restrict gates, size_t dim) {
    for (size_t i = 0; i < dim; i++) {
        const float before[LKS_STREAMS] = {a[i], b[i], c[i], d[i]};
        float after[LKS_STREAMS];
        for (size_t k = 0; k < LKS_STREAMS; k++) {
            after[k] = gates[POST_GATES + k] * y[i];
            for (size_t j = 0; j < LKS_STREAMS; j++)
                after[k] = fmaf(gates[CARRY_GATES + j * LKS_STREAMS + k], before[j], after[k]);
        }
        a[i] = after[0];
        b[i] = after[1];
        c[i] = after[2];
        d[i] = after[3];
    }
}

void LKS_ISA(expand)(float *streams, const float *y, const lks_stream_gates *gates, size_t dim) {
    expand_four(streams, streams + dim, streams + 2 * dim, streams + 3 * dim, y, gates->values, dim);
}
