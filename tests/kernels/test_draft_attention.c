/* Attention as a drafter uses it: in a second shape, over K and V that store_kv wrote, in blocks. */
#include "tests/kernels/rig.h"

#define EPS 1e-6f
#define BLOCK 16
#define WALKED_ROWS 80 /* too many for any device to spread their keys */

typedef struct {
    lks_shape target, draft;
    uint32_t window;
    uint32_t position; /* of the block */
} setting;

/* The first target fills the padding of its drafter's queries, and the second is the smaller of the two. */
static const setting settings[] = {{{8, 4, 2, 128}, {8, 6, 2, 20}, 0, 250},
                                   {{8, 1, 1, 8}, {8, 8, 1, 128}, 0, 300},
                                   {{8, 2, 2, 64}, {8, 5, 1, 200}, 70, 505},
                                   {{8, 2, 1, 6}, {8, 3, 3, 64}, 5, 57},
                                   {{8, 2, 1, 64}, {8, 2, 1, 64}, 0, 0}};

typedef struct {
    test_rig rig;
    setting setting;
    size_t q_cols, kv_cols;
    const float *q, *kv, *frequencies, *norm; /* q and kv have a row for each position */
    uint32_t *pages[2];                       /* two sequences' */
    /* On the device. */
    lks_attention attention;
    float *input, *y;
    const float *device_frequencies;
    const lks_matrix *identity;
} bench;

static void open_bench(bench *b, setting s) {
    const uint32_t dim = s.draft.head_dim, length = s.position + WALKED_ROWS;
    const uint32_t n_pages = length / LKS_KV_PAGE_ROWS + 1;
    *b = (bench){.setting = s,
                 .q_cols = (size_t)s.draft.n_heads * dim,
                 .kv_cols = (size_t)2 * s.draft.n_kv_heads * dim};
    test_rig *rig = &b->rig;
    rig_open(rig, (lks_limits){RIG_MAX_ROWS, 1, 1024, s.target.vocab, s.target.n_heads, s.target.n_kv_heads,
                               s.target.head_dim, .draft = s.draft});
    size_t target_bytes = lks_kv_layer_bytes(s.target.n_kv_heads, s.target.head_dim);
    rig_attach_poisoned_pages(rig, target_bytes + lks_kv_layer_bytes(s.draft.n_kv_heads, dim), 2 * n_pages);
    for (uint32_t sequence = 0; sequence < 2; sequence++) {
        b->pages[sequence] = rig_take(rig, n_pages, sizeof(uint32_t));
        for (uint32_t page = 0; page < n_pages; page++)
            b->pages[sequence][page] = 2 * (n_pages - 1 - page) + sequence;
    }
    b->q = rig_randoms(rig, length * b->q_cols, 0, 1);
    b->kv = rig_randoms(rig, length * b->kv_cols, 0, 1);
    b->frequencies = rig_randoms(rig, LKS_MAX_HEAD_DIM / 2, 0.01f, 0.01f);
    b->norm = rig_randoms(rig, LKS_MAX_HEAD_DIM, 1, 0.5f);
    b->device_frequencies = rig_upload(rig, b->frequencies, LKS_MAX_HEAD_DIM / 2);
    size_t input_floats = RIG_MAX_ROWS * (b->q_cols + b->kv_cols + 1024);
    b->input = rig_upload(rig, rig_randoms(rig, input_floats, 0, 1), input_floats);
    const float *norm = rig_upload(rig, b->norm, LKS_MAX_HEAD_DIM);
    b->attention = (lks_attention){
        b->input, norm, norm, EPS, 1 / sqrtf((float)dim), s.window, .layer_offset = target_bytes};
    b->identity = rig_identity(rig, (uint32_t)b->q_cols);
    b->y = rig_upload(rig, NULL, RIG_MAX_ROWS * b->q_cols);
}

static void issue_attention(void *model, const lks_step *step) {
    const bench *b = model;
    lks_attention attention = b->attention;
    attention.layer_offset = step->is_draft ? attention.layer_offset : 0;
    b->rig.backend->rope(b->rig.device, b->device_frequencies, 1.0f);
    b->rig.backend->attention(b->rig.device, &attention);
    if (step->is_draft)
        b->rig.backend->matmul(b->rig.device, b->y, &(lks_matmul){{b->identity}, .n_parts = 1});
}

static void issue_store(void *model, const lks_step *step) {
    (void)step;
    const bench *b = model;
    b->rig.backend->rope(b->rig.device, b->device_frequencies, 1.0f);
    b->rig.backend->store_kv(b->rig.device, &b->attention);
}

static void issue_store_before_matmul(void *model, const lks_step *step) {
    const bench *b = model;
    b->rig.backend->take_rows(b->rig.device, b->input, (uint32_t)b->q_cols);
    if (step->is_draft)
        issue_store(model, step);
    b->rig.backend->matmul(b->rig.device, b->y, &(lks_matmul){{b->identity}, .n_parts = 1});
}

/* Gives the step its rows, with queries of `q_cols` floats. */
static void load_rows(bench *b, lks_step *step, size_t q_cols) {
    const size_t cols = q_cols + b->kv_cols;
    for (size_t s = 0; s < step->n_spans; s++)
        step->n_rows += step->spans[s].n_rows;
    float *rows = rig_take(&b->rig, step->n_rows * cols, sizeof *rows), *row = rows;
    for (const lks_span *span = step->spans; span < step->spans + step->n_spans; span++)
        for (size_t position = span->position; position < span->position + span->n_rows; position++) {
            memcpy(row, b->q + position * b->q_cols, q_cols * sizeof *row);
            memcpy(row + q_cols, b->kv + position * b->kv_cols, b->kv_cols * sizeof *row);
            row += cols;
        }
    rig_write(&b->rig, b->input, rows, step->n_rows * cols);
}

static void store(bench *b, size_t sequence, uint32_t length, uint32_t width) {
    for (uint32_t done = 0; done < length; done += width) {
        lks_span span = {length - done < width ? length - done : width, done, .pages = b->pages[sequence]};
        lks_step step = {.spans = &span, .n_spans = 1, .is_draft = true, .may_finish_late = true};
        load_rows(b, &step, 0);
        rig_run(&b->rig, step, issue_store, b, NULL);
    }
}

static const float *attend(bench *b, const lks_span *spans, uint32_t n_spans, bool is_block) {
    lks_step step = {.spans = spans, .n_spans = n_spans, .is_draft = true, .is_block = is_block};
    load_rows(b, &step, b->q_cols);
    for (int repeat = b->rig.path.graphs ? 2 : 1; repeat > 0; repeat--)
        rig_run(&b->rig, step, issue_attention, b, NULL);
    return rig_download(&b->rig, b->y, step.n_rows * b->q_cols);
}

static void run_target(bench *b) {
    lks_step step = {.n_rows = BLOCK, .spans = &(lks_span){BLOCK, 0, .pages = b->pages[1]}, .n_spans = 1};
    for (int repeat = 0; repeat < 2; repeat++)
        rig_run(&b->rig, step, issue_attention, b, NULL);
}

static void rotate(const bench *b, double *y, const float *x, size_t position) {
    const size_t half = b->setting.draft.head_dim / 2;
    exact_rms_norm(y, x, b->norm, 2 * half, EPS);
    for (size_t i = 0; i < half; i++) {
        double angle = (float)position * b->frequencies[i], first = y[i], second = y[half + i];
        y[i] = first * cos(angle) - second * sin(angle);
        y[half + i] = second * cos(angle) + first * sin(angle);
    }
}

static void check_head(const bench *b, size_t position, size_t head, const float *got) {
    const setting s = b->setting;
    const size_t dim = s.draft.head_dim, kv_head = head / (s.draft.n_heads / s.draft.n_kv_heads);
    double query[LKS_MAX_HEAD_DIM] = {0}, key[LKS_MAX_HEAD_DIM] = {0}, out[LKS_MAX_HEAD_DIM] = {0},
           mass = 0.0;
    rotate(b, query, b->q + position * b->q_cols + head * dim, position);
    for (size_t at = s.window && position >= s.window ? position + 1 - s.window : 0; at < s.position + BLOCK;
         at++) {
        const float *kv = b->kv + at * b->kv_cols + kv_head * dim;
        rotate(b, key, kv, at);
        double score = 0.0;
        for (size_t i = 0; i < dim; i++)
            score += query[i] * key[i];
        double weight = exp(score * b->attention.score_scale);
        mass += weight;
        for (size_t i = 0; i < dim; i++)
            out[i] += weight * kv[b->kv_cols / 2 + i];
    }
    for (size_t i = 0; i < dim; i++) /* K and V are rounded to f16. */
        expect_near(got[i], out[i] / mass, 0x1p-8, "a block", position);
}

static void test_sweep_of_blocks_against_f64(void **state) {
    (void)state;
    for (const setting *s = settings; s < settings + COUNT(settings); s++) {
        bench b;
        open_bench(&b, *s);
        run_target(&b);
        store(&b, 0, s->position, RIG_MAX_ROWS);
        const float *y = attend(&b, &(lks_span){BLOCK, s->position, .pages = b.pages[0]}, 1, true);
        for (size_t row = 0; row < BLOCK; row += 3)
            for (size_t head = 0; head < s->draft.n_heads; head++)
                check_head(&b, s->position + row, head, y + row * b.q_cols + head * s->draft.head_dim);
        rig_close(&b.rig);
    }
}

/* The three kinds of step share a pass and a row count, so only their flags tell their recordings apart. */
static void test_a_block_has_the_same_bits_in_any_company_and_path(void **state) {
    (void)state;
    for (const setting *s = settings; s < settings + COUNT(settings); s++) {
        bench b;
        open_bench(&b, *s);
        store(&b, 0, s->position, RIG_MAX_ROWS);
        const lks_span spans[] = {{BLOCK, s->position, .pages = b.pages[0]},
                                  {WALKED_ROWS, 0, .pages = b.pages[1]}};
        const size_t count = BLOCK * b.q_cols, last = count - b.q_cols;
        const float *block = attend(&b, spans, 1, true), *causal = attend(&b, spans, 1, false);
        expect_same_bits(block + last, causal + last, b.q_cols, "the last row, which sees the same keys");
        assert_memory_not_equal(block, causal, b.q_cols * sizeof *block);
        expect_same_bits(attend(&b, spans, 2, true), block, count, "beside another block");
        for (size_t p = 0; p < rig_count_paths(&b.rig); p++) {
            b.rig.path = rig_paths[p];
            run_target(&b);
            expect_same_bits(attend(&b, spans, 1, false), causal, count, rig_paths[p].name);
            expect_same_bits(attend(&b, spans, 1, true), block, count, rig_paths[p].name);
        }
        rig_close(&b.rig);
    }
}

static void test_sweep_of_stores_that_equal_those_of_attention(void **state) {
    (void)state;
    for (const setting *s = settings; s < settings + COUNT(settings); s++) {
        bench b;
        open_bench(&b, *s);
        const uint32_t length = s->position + BLOCK;
        attend(&b, &(lks_span){length, 0, .pages = b.pages[0]}, 1, false);
        b.rig.path.graphs = true;
        store(&b, 1, length, 61);
        /* The last page first, since its rows may still be on their way. */
        for (size_t page = (length - 1) / LKS_KV_PAGE_ROWS + 1; page-- > 0;) {
            const uint16_t *stored = rig_page(&b.rig, b.pages[1][page]);
            assert_memory_equal(stored, rig_page(&b.rig, b.pages[0][page]), b.rig.page_bytes);
        }
        lks_step step = {.n_rows = 3, .spans = &(lks_span){3, 0, .pages = b.pages[1]}, .n_spans = 1};
        rig_run(&b.rig, step, issue_store_before_matmul, &b, NULL);
        const float *alone = rig_download(&b.rig, b.y, 3 * b.q_cols);
        step.is_draft = true;
        rig_run(&b.rig, step, issue_store_before_matmul, &b, NULL);
        expect_same_bits(rig_download(&b.rig, b.y, 3 * b.q_cols), alone, 3 * b.q_cols, "the operand");
        rig_close(&b.rig);
    }
}

/* A GPU spreads the keys of four of the five spans over blocks, which takes nearly all its room for parts. */
static void test_sweep_of_short_spans_at_32k_keys(void **state) {
    (void)state;
    enum { POSITION = 33000, N_SPANS = WALKED_ROWS / BLOCK };
    bench b;
    open_bench(&b, (setting){{8, 1, 1, 2}, {8, 2, 1, 8}, 0, POSITION});
    store(&b, 0, POSITION, RIG_MAX_ROWS);
    const float *walked = attend(&b, &(lks_span){WALKED_ROWS, POSITION, .pages = b.pages[0]}, 1, false);
    lks_span spans[N_SPANS];
    for (uint32_t i = 0; i < N_SPANS; i++)
        spans[i] = (lks_span){BLOCK, POSITION + i * BLOCK, .pages = b.pages[0]};
    expect_same_bits(attend(&b, spans, N_SPANS, false), walked, WALKED_ROWS * b.q_cols, "five spans");
    expect_same_bits(attend(&b, spans, 1, false), walked, BLOCK * b.q_cols, "one span");
    rig_close(&b.rig);
}

int run_draft_attention_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sweep_of_blocks_against_f64),
        cmocka_unit_test(test_a_block_has_the_same_bits_in_any_company_and_path),
        cmocka_unit_test(test_sweep_of_stores_that_equal_those_of_attention),
        cmocka_unit_test(test_sweep_of_short_spans_at_32k_keys),
    };
    return cmocka_run_group_tests_name("draft attention", tests, NULL, NULL);
}
