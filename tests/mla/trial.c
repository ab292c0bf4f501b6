#include "tests/mla/trial.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define MOST_ARRAYS 16

static bool copy_on_host(void *to, const void *from, size_t bytes) {
    return memcpy(to, from, bytes) == to;
}

const place host = {LOCKSTEP_MLA_CPU, NULL, malloc, free, copy_on_host};

static uint64_t state;

uint32_t draw(uint32_t below) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)((state >> 32) * below >> 32);
}

/* With a variance of 1. */
static float noise(void) {
    return (float)(draw(4096) + draw(4096) + draw(4096)) / 2048 - 3;
}

static void *zeros(size_t count, size_t bytes) {
    void *memory = calloc(count + 1, bytes);
    assert_non_null(memory);
    return memory;
}

static uint16_t *noisy_rows(size_t n_rows, size_t width) {
    uint16_t *rows = zeros(n_rows * width, sizeof *rows);
    for (size_t i = 0; i < n_rows * width; i++)
        rows[i] = lks_f32_to_bf16(i % width < DIM ? noise() : NAN);
    return rows;
}

static float *noisy_floats(size_t count) {
    float *values = zeros(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = noise();
    return values;
}

inputs make_inputs(shape is) {
    state = is.tokens * is.heads + is.rows; /* so that a case is the same whichever others run */
    inputs in = {.is = is, .scale = 1 / sqrt(DIM), .indices = zeros(is.tokens * is.topk, sizeof(int32_t))};
    in.q = noisy_rows(is.tokens * is.heads, is.width);
    in.kv = noisy_rows(is.rows, is.width);
    in.d_o = noisy_rows(is.tokens * is.heads, DIM);
    in.sink = is.has_sink ? noisy_floats(is.heads) : NULL;
    in.dlse = is.has_dlse ? noisy_floats(is.tokens * is.heads) : NULL;
    for (size_t i = 0; i < is.tokens * is.topk; i++)
        in.indices[i] = draw(8) ? (int32_t)draw((uint32_t)is.rows) : -1;
    return in;
}

void free_inputs(inputs *in) {
    free(in->q), free(in->kv), free(in->d_o), free(in->indices), free(in->sink), free(in->dlse);
}

outputs make_outputs(shape is) {
    const size_t n_heads = is.tokens * is.heads;
    outputs out = {
        .counts = {n_heads * DIM, n_heads, n_heads * is.width, is.rows * is.width, is.has_sink * is.heads}};
    for (size_t i = 0; i < N_OUTPUTS; i++)
        out.values[i] = zeros(out.counts[i], sizeof(float));
    return out;
}

void free_outputs(outputs *out) {
    for (size_t i = 0; i < N_OUTPUTS; i++)
        free(out->values[i]);
}

typedef struct {
    const place *on;
    void *arrays[MOST_ARRAYS];
    size_t count;
} holdings;

static void *upload(holdings *held, const void *from, size_t bytes) {
    if (!from || bytes == 0)
        return NULL;
    void *array = held->arrays[held->count++] = held->on->allocate(bytes);
    assert_true(array && held->on->copy(array, from, bytes));
    return array;
}

static void *spoilt(holdings *held, size_t bytes) {
    void *ones = memset(zeros(bytes, 1), 0xFF, bytes), *array = upload(held, ones, bytes);
    free(ones);
    return array;
}

static size_t element_bytes(size_t output) {
    return output == LSE || output == DSINK ? sizeof(float) : sizeof(uint16_t);
}

static void download(const place *on, const void *array, size_t output, outputs *out) {
    const size_t count = out->counts[output];
    uint16_t *halves = zeros(count, sizeof *halves);
    const bool is_bf16 = element_bytes(output) == sizeof *halves;
    assert_true(count == 0 || on->copy(is_bf16 ? (void *)halves : out->values[output], array,
                                       count * element_bytes(output)));
    for (size_t i = 0; is_bf16 && i < count; i++)
        out->values[output][i] = lks_bf16_to_f32(halves[i]);
    free(halves);
}

static lockstep_mla_problem upload_problem(holdings *held, const inputs *in, settings with) {
    const shape is = in->is;
    const size_t starts_bytes = (in->n_sequences + 1) * sizeof(int32_t);
    lockstep_mla_problem problem = {.size = sizeof problem,
                                    .device = with.on->device,
                                    .math = with.math,
                                    .plain = with.plain,
                                    .threads = with.threads,
                                    .stream = with.on->stream,
                                    .n_tokens = is.tokens,
                                    .n_heads = is.heads,
                                    .n_kv_rows = is.rows,
                                    .topk = is.topk,
                                    .width = is.width,
                                    .scale = in->scale,
                                    .n_sequences = in->n_sequences};
    problem.q = upload(held, in->q, is.tokens * is.heads * is.width * sizeof *in->q);
    problem.kv = upload(held, in->kv, is.rows * is.width * sizeof *in->kv);
    problem.indices = upload(held, in->indices, is.tokens * is.topk * sizeof *in->indices);
    problem.sink = upload(held, in->sink, is.heads * sizeof *in->sink);
    problem.token_starts = upload(held, in->token_starts, starts_bytes);
    problem.kv_starts = upload(held, in->kv_starts, starts_bytes);
    return problem;
}

bool run_passes(const inputs *in, settings with, outputs *out) {
    holdings held = {.on = with.on};
    const lockstep_mla_problem problem = upload_problem(&held, in, with);
    *out = make_outputs(in->is);
    void *arrays[N_OUTPUTS];
    for (size_t i = 0; i < N_OUTPUTS; i++)
        arrays[i] = spoilt(&held, out->counts[i] * element_bytes(i));
    size_t least = 0, good = 0;
    assert_int_equal(lockstep_mla_workspace(&problem, &least, &good), LOCKSTEP_MLA_OK);
    lockstep_mla_gradients gradients = {.size = sizeof gradients,
                                        .o = arrays[O],
                                        .lse = arrays[LSE],
                                        .dq = arrays[DQ],
                                        .dkv = arrays[DKV],
                                        .dsink = arrays[DSINK]};
    gradients.d_o = upload(&held, in->d_o, out->counts[O] * sizeof *in->d_o);
    gradients.dlse = upload(&held, in->dlse, out->counts[LSE] * sizeof *in->dlse);
    gradients.workspace_bytes = !with.workspace_bytes          ? good
                                : with.workspace_bytes < least ? least
                                                               : with.workspace_bytes;
    gradients.workspace = spoilt(&held, gradients.workspace_bytes);

    lockstep_mla_code code = lockstep_mla_forward(&problem, arrays[O], arrays[LSE]);
    code = code ? code : lockstep_mla_backward(&problem, &gradients);
    if (code != LOCKSTEP_MLA_OK && (code != LOCKSTEP_MLA_UNSUPPORTED || with.math != LOCKSTEP_MLA_TENSOR))
        fail_msg("%s", lockstep_mla_error());
    for (size_t i = 0; i < N_OUTPUTS; i++)
        download(with.on, arrays[i], i, out);
    while (held.count > 0)
        with.on->release(held.arrays[--held.count]);
    return code == LOCKSTEP_MLA_OK;
}
