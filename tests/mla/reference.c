#include <stdlib.h>

#include "tests/mla/trial.h"

static double dot(const uint16_t *a, const uint16_t *b) {
    double sum = 0;
    for (size_t i = 0; i < DIM; i++)
        sum += (double)lks_bf16_to_f32(a[i]) * lks_bf16_to_f32(b[i]);
    return sum;
}

static void add_scaled(float *to, double gain, const uint16_t *from) {
    for (size_t i = 0; i < DIM; i++)
        to[i] = (float)(to[i] + gain * lks_bf16_to_f32(from[i]));
}

/* Or -1. */
static int64_t row_of(const inputs *in, size_t token, size_t slot) {
    int64_t index = in->indices[token * in->is.topk + slot], first = 0;
    int64_t end = in->n_sequences ? 0 : (int64_t)in->is.rows;
    for (size_t s = 0; s < in->n_sequences; s++)
        if (in->token_starts[s] <= (int64_t)token && (int64_t)token < in->token_starts[s + 1])
            first = in->kv_starts[s], end = in->kv_starts[s + 1];
    return index >= 0 && first + index < end && first + index < (int64_t)in->is.rows ? first + index : -1;
}

typedef struct {
    size_t start; /* in kv */
    double score, product;
} key;

static void differentiate_head(const inputs *in, size_t token, size_t head, key *keys, outputs *out) {
    const size_t at = token * in->is.heads + head, width = in->is.width;
    const uint16_t *q = in->q + at * width, *d_o = in->d_o + at * DIM;
    const double sink = in->sink ? in->sink[head] : -INFINITY;
    double top = sink;
    key *end = keys;
    for (size_t slot = 0; slot < in->is.topk; slot++) {
        if (row_of(in, token, slot) < 0)
            continue;
        const size_t start = (size_t)row_of(in, token, slot) * width;
        *end = (key){start, in->scale * dot(q, in->kv + start), dot(d_o, in->kv + start)};
        top = fmax(top, end++->score);
    }
    out->values[LSE][at] = -INFINITY;
    if (top == -INFINITY)
        return;
    double total = exp(sink - top), delta = in->dlse ? -in->dlse[at] : 0;
    for (const key *one = keys; one < end; one++)
        total += exp(one->score - top);
    const double lse = top + log(total);
    for (const key *one = keys; one < end; one++)
        delta += exp(one->score - lse) * one->product;
    for (const key *one = keys; one < end; one++) {
        const double probability = exp(one->score - lse),
                     slope = in->scale * probability * (one->product - delta);
        add_scaled(out->values[O] + at * DIM, probability, in->kv + one->start);
        add_scaled(out->values[DQ] + at * width, slope, in->kv + one->start);
        add_scaled(out->values[DKV] + one->start, slope, q);
        add_scaled(out->values[DKV] + one->start, probability, d_o);
    }
    out->values[LSE][at] = (float)lse;
    if (in->sink)
        out->values[DSINK][head] -= (float)(exp(sink - lse) * delta);
}

outputs reference(const inputs *in) {
    outputs out = make_outputs(in->is);
    key *keys = calloc(in->is.topk + 1, sizeof *keys);
    for (size_t at = 0; keys && at < in->is.tokens * in->is.heads; at++)
        differentiate_head(in, at / in->is.heads, at % in->is.heads, keys, &out);
    free(keys);
    return out;
}
