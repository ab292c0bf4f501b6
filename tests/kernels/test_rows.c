/* Embeddings, RMS norm and SwiGLU. */
#include "tests/kernels/weights.h"

#define EPS 1e-5f
#define N_ROWS 37

typedef struct {
    test_rig *rig;
    uint32_t dim;
    const float *x, *norm; /* without a norm, x goes through SwiGLU */
    lks_row_set rows;
    const lks_matrix *matrix;
    float *y;
} row_pass;

static const uint32_t dims[] = {1, 7, 64, 100, 577, 2050};

static void issue_embed(void *model, const lks_step *step) {
    (void)step;
    const row_pass *pass = model;
    pass->rig->backend->embed(pass->rig->device, pass->y, pass->matrix);
}

static void issue_operand(void *model, const lks_step *step) {
    (void)step;
    const row_pass *pass = model;
    const lks_backend *backend = pass->rig->backend;
    if (pass->norm)
        backend->rms_norm(pass->rig->device, pass->x, pass->norm, pass->dim, EPS, pass->rows);
    else
        backend->swiglu(pass->rig->device, pass->x, pass->dim);
    backend->matmul(pass->rig->device, pass->y, &(lks_matmul){{pass->matrix}, .n_parts = 1});
}

static row_pass open_pass(test_rig *rig, uint32_t dim) {
    rig_open(rig, (lks_limits){.max_rows = N_ROWS, .max_outputs = 4, .max_cols = dim});
    return (row_pass){rig, dim, .matrix = rig_identity(rig, dim),
                      .y = rig_upload(rig, NULL, (size_t)N_ROWS * dim)};
}

static const float *observe(row_pass *pass, lks_step step) {
    rig_run(pass->rig, step, issue_operand, pass, NULL);
    return rig_download(pass->rig, pass->y, (size_t)N_ROWS * pass->dim);
}

/* Also checks that the first rows have the same bits by themselves and on every path. */
static const float *observe_all(row_pass *pass) {
    const float *y = observe(pass, (lks_step){.n_rows = N_ROWS});
    expect_same_bits(observe(pass, (lks_step){.n_rows = 1}), y, pass->dim, "a row alone");
    for (size_t p = 0; p < rig_count_paths(pass->rig); p++) {
        pass->rig->path = rig_paths[p];
        expect_same_bits(observe(pass, (lks_step){.n_rows = 8}), y, (size_t)8 * pass->dim, rig_paths[p].name);
    }
    return y;
}

/* In `tensor` the operand is f16, scaled by the row's largest value. */
static void expect_row(const test_rig *rig, const float *got, const double *want, size_t dim,
                       const char *what) {
    double floor = largest_magnitude(got, dim) * (rig->portable ? 0x1p-40 : 0x1p-24);
    for (size_t i = 0; i < dim; i++)
        expect_near(got[i], want[i], fabs(want[i]) * (rig->portable ? 0x1p-19 : 0x1p-10) + floor, what, i);
}

static void test_embed_gives_the_rows_of_every_type(void **state) {
    (void)state;
    static const uint32_t tokens[] = {0, 140, 7, 8, 31, 32, 64, 127, 128, 7, 23};
    for (size_t t = 0; t < COUNT(all_types); t++) {
        uint32_t block = lks_type_find(all_types[t])->block_weights, cols = block == 1 ? 131 : 3 * block;
        test_rig rig;
        rig_open(&rig, (lks_limits){.max_rows = COUNT(tokens), .max_cols = cols, .vocab = 141});
        test_weights table = make_weights(&rig, all_types[t], 141, cols, RANDOM_CODES);
        row_pass pass = {&rig, .matrix = rig_table(&rig, all_types[t], 141, cols, table.file_rows),
                         .y = rig_upload(&rig, NULL, COUNT(tokens) * cols)};
        rig_run(&rig, (lks_step){.tokens = tokens, .n_rows = COUNT(tokens)}, issue_embed, &pass, NULL);
        const float *y = rig_download(&rig, pass.y, COUNT(tokens) * cols);
        for (size_t row = 0; row < COUNT(tokens); row++) {
            const float *want = table.wide + (size_t)tokens[row] * cols;
            double tolerance =
                rig.portable || all_types[t] == LKS_TYPE_F32 ? 0.0 : 0x1p-9 * largest_magnitude(want, cols);
            for (size_t i = 0; i < cols; i++)
                expect_near(y[row * cols + i], want[i], tolerance, table.info->name, row * cols + i);
        }
        rig_close(&rig);
    }
}

static void test_rms_norm_matches_the_reference(void **state) {
    (void)state;
    static const float scales[] = {1.0f, 1e6f, 1e-4f, 0.0f};
    for (size_t d = 0; d < COUNT(dims); d++) {
        const size_t dim = dims[d];
        test_rig rig;
        row_pass pass = open_pass(&rig, dims[d]);
        float *x = rig_randoms(&rig, N_ROWS * dim, 0, 1), *norm = rig_randoms(&rig, dim, 1, 2);
        for (size_t i = 0; i < N_ROWS * dim; i++)
            x[i] *= scales[i / dim % COUNT(scales)];
        pass.x = rig_upload(&rig, x, N_ROWS * dim);
        pass.norm = rig_upload(&rig, norm, dim);
        const float *y = observe_all(&pass);
        double *exact = rig_take(&rig, dim, sizeof *exact);
        float *formula = rig_take(&rig, dim, sizeof *formula);
        for (size_t row = 0; row < N_ROWS; row++) {
            exact_rms_norm(exact, x + row * dim, norm, dim, EPS);
            expect_row(&rig, y + row * dim, exact, dim, "rms_norm");
            portable_rms_norm(formula, x + row * dim, norm, dim, EPS);
            for (size_t i = 0; i < dim && rig.portable; i++)
                expect_near(y[row * dim + i], formula[i], 0.0, "the formula of rms_norm", i);
        }
        rig_close(&rig);
    }
}

static void test_output_rows_come_from_this_step_or_the_last(void **state) {
    (void)state;
    static const uint32_t chosen[] = {36, 0, 17, 17};
    const size_t dim = 100;
    test_rig rig;
    row_pass pass = open_pass(&rig, dim);
    pass.x = rig_upload(&rig, rig_randoms(&rig, N_ROWS * dim, 0, 1), N_ROWS * dim);
    pass.norm = rig_upload(&rig, rig_randoms(&rig, dim, 1, 1), dim);
    const float *all = observe(&pass, (lks_step){.n_rows = N_ROWS});
    pass.rows = LKS_OUTPUT_ROWS;
    expect_same_bits(observe(&pass, (lks_step){.n_rows = N_ROWS}), all, N_ROWS * dim, "no outputs");
    const float *first = observe(&pass, (lks_step){.n_rows = N_ROWS, .output_rows = chosen, .n_outputs = 1});
    expect_same_bits(first, all + chosen[0] * dim, dim, "this step");
    const float *more = observe(&pass, (lks_step){.output_rows = chosen + 1, .n_outputs = 3});
    for (size_t i = 0; i < 3; i++)
        expect_same_bits(more + i * dim, all + chosen[i + 1] * dim, dim, "the last step");
    rig_close(&rig);
}

static void test_swiglu_matches_the_reference(void **state) {
    (void)state;
    static const float scales[] = {1.0f, 8.0f, 1e-3f, 1e4f};
    for (size_t d = 0; d < COUNT(dims); d++) {
        const size_t dim = dims[d];
        test_rig rig;
        row_pass pass = open_pass(&rig, dims[d]);
        float *x = rig_randoms(&rig, 2 * dim * N_ROWS, 0, 1);
        for (size_t i = 0; i < 2 * dim * N_ROWS; i++)
            x[i] = (i % (2 * dim) == 0 ? 1.0f : x[i]) * scales[i / (2 * dim) % COUNT(scales)];
        pass.x = rig_upload(&rig, x, 2 * dim * N_ROWS);
        const float *y = observe_all(&pass);
        double *exact = rig_take(&rig, dim, sizeof *exact);
        for (size_t row = 0; row < N_ROWS; row++, x += 2 * dim, y += dim) {
            for (size_t i = 0; i < dim; i++)
                exact[i] = exact_swiglu(x[i], x[dim + i], 0);
            expect_row(&rig, y, exact, dim, "swiglu");
            for (size_t i = 0; i < dim && rig.portable; i++)
                expect_near(y[i], lks_swiglu(x[i], x[dim + i]), 0.0, "the formula of swiglu", i);
        }
        rig_close(&rig);
    }
}

int run_row_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_embed_gives_the_rows_of_every_type),
        cmocka_unit_test(test_rms_norm_matches_the_reference),
        cmocka_unit_test(test_output_rows_come_from_this_step_or_the_last),
        cmocka_unit_test(test_swiglu_matches_the_reference),
    };
    return cmocka_run_group_tests_name("rows", tests, NULL, NULL);
}
