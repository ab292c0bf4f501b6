/* Attention over shuffled pages that start full of NaN. Each run of a sequence gets fresh pages. */
#include <stdio.h>

#include "tests/kernels/rig.h"

#define EPS 1e-6f
#define GAIN 1.1f
#define MAX_KEYS 704
#define N_SEQUENCES 3
#define N_SLOTS 320
/* Sanitized kernels are about 40 times slower, so there the wide shapes run only once. */
#ifdef __SANITIZE_ADDRESS__
#define WIDEST_REPEATED 24
#else
#define WIDEST_REPEATED 1024
#endif

typedef struct {
    uint32_t n_heads, n_kv_heads, head_dim, window;
    bool norms;
    float spread; /* of the inputs: a large one makes a few keys dominate */
} shape;

static const shape shapes[] = {
    {3, 3, 8, 0, false, 1},     {9, 3, 64, 0, false, 2},  {5, 1, 80, 100, true, 1},
    {2, 2, 100, 300, false, 1}, {4, 2, 128, 0, true, 1},  {2, 1, 256, 0, false, 1},
    {7, 1, 2, 1, false, 1},     {53, 1, 6, 64, false, 1}, {2, 1, 32, 257, false, 8}};
static const uint32_t lengths[N_SEQUENCES] = {650, 300, 131};

typedef struct {
    test_rig rig;
    shape shape;
    size_t in_cols, out_cols;
    const float *inputs[N_SEQUENCES], *frequencies, *q_norm, *k_norm;
    uint32_t slots[N_SLOTS], slots_used;
    char name[96];
    /* On the device. */
    lks_attention attention;
    const float *device_frequencies;
    lks_matrix *identity;
    float *y;
} bench;

typedef struct {
    const bench *bench;
    const float *qkv;
} attention_pass;

/* A sequence on its way through the steps. */
typedef struct {
    uint32_t sequence, width;
    uint32_t done;
    const uint32_t *pages;
    float *out;
} stream;

static void open_bench(bench *b, shape s) {
    *b = (bench){.shape = s, .out_cols = (size_t)s.n_heads * s.head_dim};
    test_rig *rig = &b->rig;
    b->in_cols = b->out_cols + (size_t)2 * s.n_kv_heads * s.head_dim;
    rig_open(rig, (lks_limits){RIG_MAX_ROWS, .max_cols = (uint32_t)b->out_cols, .n_heads = s.n_heads,
                               .n_kv_heads = s.n_kv_heads, .head_dim = s.head_dim});
    size_t layer_bytes = lks_kv_layer_bytes(s.n_kv_heads, s.head_dim);
    rig_attach_poisoned_pages(rig, 2 * layer_bytes, N_SLOTS);
    for (uint32_t i = 0; i < N_SLOTS; i++) {
        uint32_t other = rig_random(rig) % (i + 1);
        b->slots[i] = b->slots[other];
        b->slots[other] = i;
    }
    for (size_t i = 0; i < N_SEQUENCES; i++)
        b->inputs[i] = rig_randoms(rig, lengths[i] * b->in_cols, 0, s.spread);
    float *frequencies = rig_take(rig, s.head_dim / 2, sizeof(float));
    for (size_t i = 0; i < s.head_dim / 2; i++)
        frequencies[i] = powf(10000.0f, -2.0f * (float)i / (float)s.head_dim);
    b->frequencies = frequencies;
    b->device_frequencies = rig_upload(rig, frequencies, s.head_dim / 2);
    b->attention = (lks_attention){.norm_eps = EPS,
                                   .score_scale = 1 / sqrtf((float)s.head_dim),
                                   .window = s.window,
                                   .layer_offset = layer_bytes};
    if (s.norms) {
        b->q_norm = rig_randoms(rig, s.head_dim, 1, 0.5f);
        b->k_norm = rig_randoms(rig, s.head_dim, 1, 0.5f);
        b->attention.q_norm = rig_upload(rig, b->q_norm, s.head_dim);
        b->attention.k_norm = rig_upload(rig, b->k_norm, s.head_dim);
    }
    b->identity = rig_identity(rig, (uint32_t)b->out_cols);
    b->y = rig_upload(rig, NULL, RIG_MAX_ROWS * b->out_cols);
    (void)snprintf(b->name, sizeof b->name, "%u/%u heads of %u, window %u", s.n_heads, s.n_kv_heads,
                   s.head_dim, s.window);
}

static void issue(void *model, const lks_step *step) {
    (void)step;
    const attention_pass *pass = model;
    const bench *b = pass->bench;
    lks_attention attention = b->attention;
    attention.qkv = pass->qkv;
    b->rig.backend->rope(b->rig.device, b->device_frequencies, GAIN);
    b->rig.backend->attention(b->rig.device, &attention);
    b->rig.backend->matmul(b->rig.device, b->y, &(lks_matmul){{b->identity}, .n_parts = 1});
}

/* Takes up to `width` rows of each stream that has any left. False if none has. */
static bool run_step(bench *b, stream *streams, size_t n_streams, float *staging) {
    lks_span spans[N_SEQUENCES];
    lks_step step = {.spans = spans};
    stream *taken[N_SEQUENCES];
    for (stream *s = streams; s < streams + n_streams; s++) {
        uint32_t left = lengths[s->sequence] - s->done, n_rows = left < s->width ? left : s->width;
        if (n_rows == 0)
            continue;
        memcpy(staging + step.n_rows * b->in_cols, b->inputs[s->sequence] + s->done * b->in_cols,
               n_rows * b->in_cols * sizeof(float));
        taken[step.n_spans] = s;
        spans[step.n_spans++] = (lks_span){n_rows, s->done, .pages = s->pages};
        step.n_rows += n_rows;
    }
    if (step.n_rows == 0)
        return false;
    /* A new address, so no recording is replayed. */
    attention_pass *pass = rig_take(&b->rig, 1, sizeof *pass);
    *pass = (attention_pass){b, rig_upload(&b->rig, staging, step.n_rows * b->in_cols)};
    for (int repeat = b->rig.path.graphs ? 2 : 1; repeat > 0; repeat--)
        rig_run(&b->rig, step, issue, pass, NULL);
    const float *y = rig_download(&b->rig, b->y, step.n_rows * b->out_cols);
    for (size_t i = 0; i < step.n_spans; y += spans[i++].n_rows * b->out_cols) {
        memcpy(taken[i]->out + taken[i]->done * b->out_cols, y,
               spans[i].n_rows * b->out_cols * sizeof(float));
        taken[i]->done += spans[i].n_rows;
    }
    return true;
}

static void run_streams(bench *b, stream *streams, size_t n_streams) {
    for (stream *s = streams; s < streams + n_streams; s++) {
        s->pages = b->slots + b->slots_used;
        b->slots_used += (lengths[s->sequence] + LKS_KV_PAGE_ROWS - 1) / LKS_KV_PAGE_ROWS;
        require(b->slots_used <= N_SLOTS, "the test needs more than %d slots", N_SLOTS);
        s->out = rig_take(&b->rig, lengths[s->sequence] * b->out_cols, sizeof(float));
    }
    float *staging = rig_take(&b->rig, RIG_MAX_ROWS * b->in_cols, sizeof(float));
    while (run_step(b, streams, n_streams, staging))
        continue;
}

static stream run_alone(bench *b, uint32_t sequence, uint32_t width) {
    stream alone = {.sequence = sequence, .width = width};
    run_streams(b, &alone, 1);
    return alone;
}

static const float *input_head(const bench *b, size_t position, size_t head) {
    return b->inputs[0] + position * b->in_cols + head * b->shape.head_dim;
}

static void exact_rotation(const bench *b, double *y, const float *x, const float *norm, size_t position) {
    const size_t half = b->shape.head_dim / 2;
    for (size_t i = 0; i < 2 * half; i++)
        y[i] = x[i];
    if (norm)
        exact_rms_norm(y, x, norm, 2 * half, EPS);
    for (size_t i = 0; i < half; i++) {
        double angle = (float)position * b->frequencies[i], first = y[i], second = y[half + i];
        y[i] = GAIN * (first * cos(angle) - second * sin(angle));
        y[half + i] = GAIN * (second * cos(angle) + first * sin(angle));
    }
}

static void portable_rotation(const bench *b, float *y, const float *x, const float *norm,
                              uint32_t position) {
    const size_t half = b->shape.head_dim / 2;
    memcpy(y, x, 2 * half * sizeof *y);
    if (norm)
        portable_rms_norm(y, x, norm, 2 * half, EPS);
    for (size_t i = 0; i < half; i++) {
        float cosine, sine, first = y[i], second = y[half + i];
        lks_rope_angle(position, b->frequencies[i], GAIN, &cosine, &sine);
        y[i] = fmaf(first, cosine, -(second * sine));
        y[half + i] = fmaf(second, cosine, first * sine);
    }
}

/* Checks one row of a page and widens it. Heads of V follow those of K. */
static void read_row(const bench *b, const uint16_t *stored, uint32_t position, size_t head, float *wide) {
    const size_t dim = b->shape.head_dim;
    const float *x = input_head(b, position, b->shape.n_heads + head);
    double exact[LKS_MAX_HEAD_DIM] = {0};
    float formula[LKS_MAX_HEAD_DIM] = {0};
    exact_rotation(b, exact, x, b->k_norm, position);
    portable_rotation(b, formula, x, b->k_norm, position);
    for (size_t i = 0; i < dim; i++) {
        wide[i] = lks_f16_to_f32(stored[i]);
        if (head >= b->shape.n_kv_heads) {
            assert_int_equal(stored[i], lks_f32_to_f16(x[i]));
            continue;
        }
        expect_near(wide[i], exact[i], 0x1p-11 * fabs(exact[i]) + 1e-5 * b->shape.spread, "a stored key",
                    position);
        assert_true(!b->rig.portable || stored[i] == lks_f32_to_f16(formula[i]));
    }
    for (size_t i = dim; i < lks_kv_row_width(b->shape.head_dim); i++)
        assert_int_equal(stored[i], 0);
}

/* Returns the cache as [head of K or V][MAX_KEYS][head_dim], having checked that nothing else was written. */
static const float *read_cache(bench *b, const stream *run) {
    const size_t dim = b->shape.head_dim, width = lks_kv_row_width(b->shape.head_dim),
                 heads = 2 * (size_t)b->shape.n_kv_heads;
    float *cache = rig_take(&b->rig, heads * MAX_KEYS * dim, sizeof(float));
    for (uint32_t first = 0; first < run->done; first += LKS_KV_PAGE_ROWS) {
        const uint16_t *row = rig_page(&b->rig, run->pages[first / LKS_KV_PAGE_ROWS]);
        for (size_t list = 0; list < 2 * heads; list++)
            for (uint32_t position = first; position < first + LKS_KV_PAGE_ROWS; position++, row += width) {
                if (list >= heads && position < run->done)
                    read_row(b, row, position, list - heads,
                             cache + ((list - heads) * MAX_KEYS + position) * dim);
                else
                    assert_true(row[0] == 0xFFFF && row[width - 1] == 0xFFFF);
            }
    }
    return cache;
}

typedef struct {
    const float *x, *keys, *values;
    uint32_t first, position;
} query;

/* A score that errs by e moves the result by at most 2e times the largest value. */
static void check_against_f64(const bench *b, query q, const float *got) {
    const size_t dim = b->shape.head_dim;
    double rotated[LKS_MAX_HEAD_DIM] = {0}, out[LKS_MAX_HEAD_DIM] = {0}, mass = 0.0, widest = 0.0;
    exact_rotation(b, rotated, q.x, b->q_norm, q.position);
    for (size_t key = q.first; key <= q.position; key++) {
        double score = 0.0, squares = 0.0;
        for (size_t i = 0; i < dim; i++) {
            double term = rotated[i] * q.keys[key * dim + i] * b->attention.score_scale;
            score += term;
            squares += term * term;
        }
        widest = fmax(widest, squares);
        double weight = exp(score);
        mass += weight;
        for (size_t i = 0; i < dim; i++)
            out[i] += weight * q.values[key * dim + i];
    }
    double tolerance = (b->rig.portable ? 0x1p-20 : 0x1p-10) * (2 + 2 * sqrt(widest)) * b->shape.spread;
    for (size_t i = 0; i < dim; i++)
        expect_near(got[i], out[i] / mass, tolerance, b->name, q.position);
}

typedef struct {
    float top, mass[8], out[LKS_MAX_HEAD_DIM];
} running_sums;

static void add_portable_tile(running_sums *part, const float *rotated, query q, size_t dim, size_t tile) {
    size_t begin = tile * 64 > q.first ? tile * 64 : q.first,
           end = tile * 64 + 63 < q.position ? tile * 64 + 63 : q.position;
    float scores[64] = {0}, top = part->top;
    for (size_t key = begin; key <= end; key++) {
        for (size_t i = 0; i < dim; i++)
            scores[key % 64] = fmaf(rotated[i], q.keys[key * dim + i], scores[key % 64]);
        top = fmaxf(top, ceilf(scores[key % 64]));
    }
    for (size_t i = 0; i < 8; i++)
        part->mass[i] *= lks_exp2(part->top - top);
    for (size_t i = 0; i < dim; i++)
        part->out[i] *= lks_exp2(part->top - top);
    part->top = top;
    for (size_t key = begin; key <= end; key++) {
        float weight = lks_exp2(scores[key % 64] - top);
        part->mass[key % 8] += weight;
        for (size_t i = 0; i < dim; i++)
            part->out[i] = fmaf(weight, q.values[key * dim + i], part->out[i]);
    }
}

static void check_against_formula(const bench *b, query q, const float *got) {
    const size_t dim = b->shape.head_dim;
    float rotated[LKS_MAX_HEAD_DIM] = {0};
    portable_rotation(b, rotated, q.x, b->q_norm, q.position);
    for (size_t i = 0; i < dim; i++)
        rotated[i] *= b->attention.score_scale * LKS_LOG2E;
    running_sums total = {.top = -INFINITY}, part = total;
    for (size_t tile = q.first / 64; tile <= q.position / 64; tile++) {
        add_portable_tile(&part, rotated, q, dim, tile);
        if (tile % 4 != 3 && tile != q.position / 64)
            continue;
        float top = fmaxf(total.top, part.top), old = lks_exp2(total.top - top),
              new = lks_exp2(part.top - top);
        total.mass[0] = fmaf(portable_halve(part.mass, 8), new, total.mass[0] * old);
        for (size_t i = 0; i < dim; i++)
            total.out[i] = fmaf(part.out[i], new, total.out[i] * old);
        total.top = top;
        part = (running_sums){.top = -INFINITY};
    }
    for (size_t i = 0; i < dim; i++)
        expect_near(got[i], total.out[i] / total.mass[0], 0.0, b->name, q.position);
}

static void test_attention_matches_the_reference(void **state) {
    (void)state;
    for (const shape *s = shapes; s < shapes + COUNT(shapes); s++) {
        bench b;
        open_bench(&b, *s);
        stream run = run_alone(&b, 0, RIG_MAX_ROWS);
        const float *cache = read_cache(&b, &run);
        for (uint32_t position = 0; position < run.done; position++) {
            if ((position + 1) % 64 > 1 && position % 29 != 1)
                continue;
            for (size_t head = 0; head < s->n_heads; head++) {
                const float *keys = cache + head / (s->n_heads / s->n_kv_heads) * MAX_KEYS * s->head_dim;
                query q = {input_head(&b, position, head), keys,
                           keys + (size_t)s->n_kv_heads * MAX_KEYS * s->head_dim,
                           s->window && position >= s->window ? position + 1 - s->window : 0, position};
                const float *got = run.out + position * b.out_cols + head * s->head_dim;
                check_against_f64(&b, q, got);
                if (b.rig.portable)
                    check_against_formula(&b, q, got);
            }
        }
        rig_close(&b.rig);
    }
}

static void expect_same_run(const bench *b, stream got, stream want) {
    expect_same_rows(got.out, want.out, want.done, b->out_cols,
                     rig_text("%s, chunks of %u, %s", b->name, got.width, b->rig.path.name));
}

static void test_attention_has_the_same_bits_in_any_chunks_and_path(void **state) {
    (void)state;
    static const uint32_t widths[] = {3, 17, 64, 129, RIG_MAX_ROWS};
    for (const shape *s = shapes; s < shapes + COUNT(shapes); s++) {
        if (s->n_heads * s->head_dim > WIDEST_REPEATED)
            continue;
        bench b;
        open_bench(&b, *s);
        stream single = run_alone(&b, 0, 1), shorter = run_alone(&b, 1, 1);
        for (size_t i = 0; i < COUNT(widths); i++)
            expect_same_run(&b, run_alone(&b, 0, widths[i]), single);
        for (size_t i = 0; i < (size_t)2 * b.rig.info.n_thresholds; i++)
            expect_same_run(&b, run_alone(&b, 1, b.rig.info.thresholds[i / 2] + i % 2), shorter);
        for (size_t p = 0; p < rig_count_paths(&b.rig); p++) {
            b.rig.path = rig_paths[p];
            expect_same_run(&b, run_alone(&b, 1, 2), shorter);
            expect_same_run(&b, run_alone(&b, 0, 200), single);
        }
        rig_close(&b.rig);
    }
}

/* The second chunk is short and starts past a part's edge, so a GPU spreads it over blocks. */
static void test_sweep_of_attention(void **state) {
    (void)state;
    for (const shape *s = shapes; s < shapes + COUNT(shapes); s++) {
        bench b;
        open_bench(&b, *s);
        stream whole = run_alone(&b, 1, RIG_MAX_ROWS);
        expect_same_run(&b, run_alone(&b, 1, 280), whole);
        rig_close(&b.rig);
    }
}

static void test_attention_has_the_same_bits_among_other_sequences(void **state) {
    (void)state;
    static const uint32_t mixes[][N_SEQUENCES] = {{2, 1, 1}, {70, 1, 13}, {5, 300, 2}};
    for (const shape *s = shapes; s < shapes + COUNT(shapes); s++) {
        if (s->n_heads * s->head_dim > WIDEST_REPEATED)
            continue;
        bench b;
        open_bench(&b, *s);
        stream alone[N_SEQUENCES], together[N_SEQUENCES];
        for (uint32_t i = 0; i < N_SEQUENCES; i++)
            alone[i] = run_alone(&b, i, RIG_MAX_ROWS);
        for (size_t m = 0; m < COUNT(mixes); m++) {
            for (uint32_t i = 0; i < N_SEQUENCES; i++)
                together[(i + m) % N_SEQUENCES] = (stream){.sequence = i, .width = mixes[m][i]};
            run_streams(&b, together, N_SEQUENCES);
            for (size_t i = 0; i < N_SEQUENCES; i++)
                expect_same_run(&b, together[i], alone[together[i].sequence]);
        }
        rig_close(&b.rig);
    }
}

static void expect_same_together(shape s, const uint32_t widths[N_SEQUENCES], uint32_t width_alone) {
    if (s.n_heads * s.head_dim > WIDEST_REPEATED)
        return;
    bench b;
    open_bench(&b, s);
    stream together[N_SEQUENCES];
    for (uint32_t i = 0; i < N_SEQUENCES; i++)
        together[i] = (stream){.sequence = i, .width = widths[i]};
    run_streams(&b, together, N_SEQUENCES);
    for (uint32_t i = 0; i < N_SEQUENCES; i++)
        expect_same_run(&b, together[i], run_alone(&b, i, width_alone));
    rig_close(&b.rig);
}

/* Only a step with more pairs of a row and a head than a GPU has room for takes its largest blocks. */
static void test_attention_has_the_same_bits_in_crowded_steps(void **state) {
    (void)state;
    static const shape crowded[] = {
        {9, 3, 64, 0, false, 2}, {14, 2, 72, 0, true, 1}, {7, 1, 130, 200, false, 1}};
    for (const shape *s = crowded; s < crowded + COUNT(crowded); s++)
        expect_same_together(*s, (const uint32_t[]){330, 280, 3}, 16);
}

/* With more parts of keys than SMs, a GPU's blocks take several each, and fetch ahead from one into the next.
 */
static void test_attention_has_the_same_bits_with_many_parts(void **state) {
    (void)state;
    expect_same_together((shape){100, 100, 8, 0, false, 2}, (const uint32_t[]){13, 8, 3}, RIG_MAX_ROWS);
    expect_same_together((shape){100, 100, 6, 70, false, 1}, (const uint32_t[]){13, 8, 3}, RIG_MAX_ROWS);
    expect_same_together((shape){14, 14, 72, 0, true, 1}, (const uint32_t[]){128, 8, 3}, RIG_MAX_ROWS);
}

/* A GPU may fetch a span's earlier keys at once, unless another span of the step is still to write them. */
static void test_a_span_sees_what_another_writes_in_the_same_step(void **state) {
    (void)state;
    bench b;
    open_bench(&b, (shape){2, 2, 8, 0, false, 1});
    stream whole = run_alone(&b, 1, RIG_MAX_ROWS), halves[2] = {whole, whole};
    float *staging = rig_take(&b.rig, RIG_MAX_ROWS * b.in_cols, sizeof(float));
    halves[0].out = halves[1].out = rig_take(&b.rig, whole.done * b.out_cols, sizeof(float));
    halves[0].pages = halves[1].pages = b.slots + b.slots_used;
    halves[0].width = halves[1].width = 10;
    for (uint32_t done = 0; done < whole.done; done += 20) {
        halves[0].done = done, halves[1].done = done + 10;
        run_step(&b, halves, 2, staging);
    }
    expect_same_run(&b, halves[1], whole);
    rig_close(&b.rig);
}

/* Values past the range of f16 saturate in the cache, and scores this far apart must not overflow. */
static void test_attention_stays_finite_on_huge_inputs(void **state) {
    (void)state;
    bench b;
    open_bench(&b, (shape){4, 2, 64, 0, false, 1e5f});
    stream whole = run_alone(&b, 1, RIG_MAX_ROWS);
    for (size_t i = 0; i < whole.done * b.out_cols; i++)
        expect_near(whole.out[i], 0.0, 1.01 * LKS_F16_MAX, b.name, i);
    expect_same_run(&b, run_alone(&b, 1, 1), whole);
    rig_close(&b.rig);
}

int run_attention_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_attention_matches_the_reference),
        cmocka_unit_test(test_attention_has_the_same_bits_in_any_chunks_and_path),
        cmocka_unit_test(test_sweep_of_attention),
        cmocka_unit_test(test_attention_has_the_same_bits_among_other_sequences),
        cmocka_unit_test(test_attention_has_the_same_bits_in_crowded_steps),
        cmocka_unit_test(test_attention_has_the_same_bits_with_many_parts),
        cmocka_unit_test(test_a_span_sees_what_another_writes_in_the_same_step),
        cmocka_unit_test(test_attention_stays_finite_on_huge_inputs),
    };
    return cmocka_run_group_tests_name("attention", tests, NULL, NULL);
}
