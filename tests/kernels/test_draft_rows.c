/* A drafter's features, from copy_rows through take_rows to a matmul, and its own vocabulary. */
#include "tests/kernels/weights.h"

#define TAPS 5
#define MOST_ROWS 40
#define OUTPUTS 9
#define GAP 3 /* floats between the rows of a tap */

typedef struct {
    test_rig *rig;
    uint32_t dim;
    float *taps[TAPS], *features, *y;
    const lks_matrix *matrix;
} feature_pass;

static void issue_features(void *model, const lks_step *step) {
    (void)step;
    const feature_pass *pass = model;
    const lks_backend *backend = pass->rig->backend;
    /* Backwards, so that a copy that ran past its end would spoil another. */
    for (size_t tap = TAPS; tap-- > 0;)
        backend->copy_rows(pass->rig->device, pass->features + tap * pass->dim, TAPS * pass->dim,
                           pass->taps[tap], pass->dim + GAP, pass->dim);
    backend->take_rows(pass->rig->device, pass->features, TAPS * pass->dim);
    backend->matmul(pass->rig->device, pass->y, &(lks_matmul){{pass->matrix}, .n_parts = 1});
}

static const float *project(feature_pass *pass, uint32_t n_rows) {
    for (int repeat = pass->rig->path.graphs ? 2 : 1; repeat > 0; repeat--)
        rig_run(pass->rig, (lks_step){.n_rows = n_rows}, issue_features, pass, NULL);
    return rig_download(pass->rig, pass->y, (size_t)n_rows * OUTPUTS);
}

/* Returns the taps side by side. Every third row has an outlier beyond f16's range. */
static const float *upload_taps(feature_pass *pass) {
    const size_t dim = pass->dim, cols = TAPS * dim, stride = dim + GAP;
    float *x = rig_randoms(pass->rig, MOST_ROWS * cols, 0, 2);
    for (size_t row = 0; row < MOST_ROWS; row += 3)
        x[row * cols + cols - 1 - row * 997 % cols] = -2e5f;
    for (size_t tap = 0; tap < TAPS; tap++) {
        float *rows = rig_randoms(pass->rig, MOST_ROWS * stride, 7, 1);
        for (size_t row = 0; row < MOST_ROWS; row++)
            memcpy(rows + row * stride, x + row * cols + tap * dim, dim * sizeof *x);
        pass->taps[tap] = rig_upload(pass->rig, rows, MOST_ROWS * stride);
    }
    return x;
}

static void check_features(lks_type type, uint32_t dim) {
    static const uint32_t batches[] = {1, 16, 17};
    const size_t cols = (size_t)TAPS * dim, count = MOST_ROWS * cols;
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_rows = MOST_ROWS, .max_cols = TAPS * dim});
    test_weights weights = make_weights(&rig, type, OUTPUTS, TAPS * dim, RANDOM_CODES);
    feature_pass pass = {&rig, dim, .features = rig_upload(&rig, NULL, count + 1),
                         .y = rig_upload(&rig, NULL, (size_t)MOST_ROWS * OUTPUTS), .matrix = weights.matrix};
    const float *x = upload_taps(&pass), *y = project(&pass, MOST_ROWS);
    const float *features = rig_download(&rig, pass.features, count + 1);
    expect_same_bits(features, x, count, "copied rows");
    assert_true(isnan(features[count]));
    for (size_t at = 0; at < (size_t)4 * OUTPUTS; at++) {
        const float *row = x + at / OUTPUTS * cols;
        estimate want = exact_product(&rig, &weights, at % OUTPUTS, row);
        expect_near(y[at], want.value, want.tolerance, weights.info->name, at);
        if (rig.portable)
            expect_near(y[at], portable_product(&weights, at % OUTPUTS, row), 0.0, weights.info->name, at);
    }
    rig.path.graphs = true;
    for (size_t i = 0; i < COUNT(batches); i++)
        expect_same_bits(project(&pass, batches[i]), y, (size_t)batches[i] * OUTPUTS, "fewer rows");
    rig.path = (rig_path){"plain", .plain = true};
    expect_same_bits(project(&pass, MOST_ROWS), y, (size_t)MOST_ROWS * OUTPUTS, "plain");
    rig_close(&rig);
}

static void test_sweep_of_features(void **state) {
    (void)state;
    check_features(LKS_TYPE_F32, 7);
    check_features(LKS_TYPE_BF16, 4096);
    check_features(LKS_TYPE_Q4_K, 4096);
    check_features(LKS_TYPE_Q8_0, 5120); /* wider than a GPU keeps in registers */
}

static void issue_sample(void *model, const lks_step *step) {
    (void)step;
    const feature_pass *pass = model;
    pass->rig->backend->sample(pass->rig->device, pass->y);
}

/* Logits rise by one nat at a time, so with top_k = 1 each row's last token wins. */
static void check_vocabularies(uint32_t target, uint32_t draft) {
    enum { WIDEST = 3001 };
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_outputs = OUTPUTS, .vocab = target, .draft = {draft, 1, 1, 2}});
    float *logits = rig_take(&rig, (size_t)OUTPUTS * WIDEST, sizeof *logits);
    for (size_t i = 0; i < (size_t)OUTPUTS * WIDEST; i++)
        logits[i] = (float)i;
    feature_pass pass = {&rig, .y = rig_upload(&rig, logits, (size_t)OUTPUTS * WIDEST)};
    lks_sampler samplers[OUTPUTS];
    for (size_t i = 0; i < OUTPUTS; i++)
        samplers[i] =
            (lks_sampler){.temperature = (float)(i % 2), .top_p = 1, .top_k = 1, .forced = LKS_NO_TOKEN};
    rig.path.graphs = true;
    for (int turn = 0; turn < 6; turn++) {
        lks_sample samples[OUTPUTS];
        lks_step step = {.n_rows = 1, .samplers = samplers, .n_outputs = OUTPUTS, .is_draft = turn % 2};
        rig_run(&rig, step, issue_sample, &pass, samples);
        for (size_t i = 0; i < OUTPUTS; i++)
            assert_int_equal(samples[i].token, (step.is_draft ? draft : target) - 1);
    }
    rig_close(&rig);
}

static void test_sweep_of_a_drafters_vocabulary(void **state) {
    (void)state;
    check_vocabularies(50, 3001);
    check_vocabularies(3001, 50);
}

static void test_a_drafters_step_needs_its_shape(void **state) {
    (void)state;
    test_rig rig;
    rig_open(&rig, (lks_limits){0});
    feature_pass pass = {.rig = &rig};
    assert_false(rig_try(&rig, (lks_step){.n_rows = 1, .is_draft = true}, issue_sample, &pass, NULL));
    assert_non_null(strstr(rig.fault.text, "no room was reserved"));
    rig_close(&rig);
}

int run_draft_row_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sweep_of_features),
        cmocka_unit_test(test_sweep_of_a_drafters_vocabulary),
        cmocka_unit_test(test_a_drafters_step_needs_its_shape),
    };
    return cmocka_run_group_tests_name("draft rows", tests, NULL, NULL);
}
