/* tests/mla/trial.h: seeded inputs, and both passes on them. */
#ifndef LKS_TESTS_MLA_TRIAL_H
#define LKS_TESTS_MLA_TRIAL_H

#include "kernels/scalar.h"
#include "tests/mla/place.h"

#define DIM ((size_t)512)

typedef struct {
    size_t tokens, heads, rows, topk, width;
    bool has_sink, has_dlse;
} shape;

typedef struct {
    shape is;
    double scale;
    uint16_t *q, *kv, *d_o; /* the padding of q and kv is NaN */
    int32_t *indices;       /* any rows, with one slot in eight empty */
    float *sink, *dlse;
    size_t n_sequences;
    const int32_t *token_starts, *kv_starts;
} inputs;

enum { O, LSE, DQ, DKV, DSINK, N_OUTPUTS };

typedef struct {
    float *values[N_OUTPUTS];
    size_t counts[N_OUTPUTS];
} outputs;

typedef struct {
    const place *on;
    lockstep_mla_math math;
    bool plain;
    int threads;
    size_t workspace_bytes; /* raised to the least; 0 for the good size */
} settings;

extern const place host;

uint32_t draw(uint32_t below);
inputs make_inputs(shape is);
void free_inputs(inputs *in);
outputs make_outputs(shape is);
void free_outputs(outputs *out);
/* Returns false if the device lacks the math. Every output and the workspace start as NaN. */
bool run_passes(const inputs *in, settings with, outputs *out);
/* In f64, straight from the definition. */
outputs reference(const inputs *in);

#endif
