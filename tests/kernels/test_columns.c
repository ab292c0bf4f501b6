/* The operations that take some columns of wider rows: grouped matmuls, norms and clamped SwiGLU. */
#include "tests/kernels/batches.h"
#include "tests/kernels/weights.h"

#define SKIPPED_COLS 3
#define NORM_EPS 1e-3f

typedef struct {
    lks_type type;
    uint32_t n_groups, rows, cols; /* of a group */
    uint32_t n_rows, n_large_rows;
} grouped_case;

typedef struct {
    test_rig rig;
    lks_pass issue;
    uint32_t dim, stride;
    size_t width;
    float limit;
    const float *host_x;
    float *x, *norm, *y;
    lks_matmul matmul;
} column_pass;

static void run_rows(void *subject, uint32_t first, uint32_t count, float *results) {
    column_pass *pass = subject;
    rig_write(&pass->rig, pass->x, pass->host_x + (size_t)first * pass->stride, (size_t)count * pass->stride);
    rig_write(&pass->rig, pass->y, NULL, count * pass->width + RIG_GUARD);
    rig_run(&pass->rig, (lks_step){.n_rows = count}, pass->issue, pass, NULL);
    rig_read_guarded(&pass->rig, results, pass->y, count * pass->width);
}

static batched_rows prepare_rows(column_pass *pass, uint32_t n_rows) {
    rig_open(&pass->rig, (lks_limits){.max_rows = n_rows, .max_cols = pass->dim});
    pass->host_x = rig_randoms(&pass->rig, (size_t)n_rows * pass->stride, 0, 14);
    pass->x = rig_upload(&pass->rig, NULL, (size_t)n_rows * pass->stride);
    pass->y = rig_upload(&pass->rig, NULL, n_rows * pass->width + RIG_GUARD);
    return (batched_rows){&pass->rig, n_rows, pass->width, run_rows, pass};
}

static void issue_grouped(void *model, const lks_step *step) {
    (void)step;
    const column_pass *pass = model;
    pass->rig.backend->take_rows(pass->rig.device, pass->x, pass->dim);
    pass->rig.backend->matmul(pass->rig.device, pass->y, &pass->matmul);
}

static void test_grouped(void **state) {
    const grouped_case *shape = *state;
    column_pass pass = {.issue = issue_grouped,
                        .dim = shape->n_groups * shape->cols,
                        .stride = shape->n_groups * shape->cols,
                        .width = (size_t)shape->n_groups * shape->rows,
                        .matmul = {.n_parts = shape->n_groups, .is_grouped = true}};
    const batched_rows rows = prepare_rows(&pass, rig_size(shape->n_rows, shape->n_large_rows));
    test_weights groups[LKS_MAX_MATMUL_PARTS];
    for (size_t g = 0; g < shape->n_groups; g++) {
        groups[g] = make_weights(&pass.rig, shape->type, shape->rows, shape->cols, RANDOM_CODES);
        pass.matmul.parts[g] = groups[g].matrix;
    }
    const float *y = run_whole_batch(&rows);
    for (size_t out = 0; out < pass.width; out += 1 + shape->rows / 100) {
        const size_t row = out % rows.n_rows, g = out / shape->rows;
        const float *x = pass.host_x + row * pass.stride + g * shape->cols, got = y[row * pass.width + out];
        const char *what = rig_text("row %zu of %u, group %zu", row, rows.n_rows, g);
        const estimate want = exact_product(&pass.rig, &groups[g], out % shape->rows, x);
        expect_near(got, want.value, want.tolerance, what, out);
        if (pass.rig.portable)
            expect_near(got, portable_product(&groups[g], out % shape->rows, x), 0.0, what, out);
    }
    expect_same_in_any_batch(&rows, y);
    rig_close(&pass.rig);
}

static void issue_columns(void *model, const lks_step *step) {
    (void)step;
    const column_pass *pass = model;
    const lks_columns x = {pass->x + SKIPPED_COLS, pass->stride};
    if (pass->norm)
        pass->rig.backend->rms_norm_columns(pass->rig.device, x, pass->norm, pass->dim, NORM_EPS);
    else
        pass->rig.backend->swiglu_columns(pass->rig.device, x, pass->dim, pass->limit);
    pass->rig.backend->matmul(pass->rig.device, pass->y, &pass->matmul);
}

static void check_columns(uint32_t dim, uint32_t n_rows, bool is_norm, float limit) {
    column_pass pass = {
        .issue = issue_columns, .dim = dim, .stride = 2 * dim + 7, .width = dim, .limit = limit};
    const batched_rows rows = prepare_rows(&pass, n_rows);
    const float *norm = rig_randoms(&pass.rig, dim, 1, 0.5f);
    pass.norm = is_norm ? rig_upload(&pass.rig, norm, dim) : NULL;
    pass.matmul = rig_viewer(&pass.rig, dim);
    const float *y = run_whole_batch(&rows);
    double *want = rig_take(&pass.rig, dim, sizeof *want);
    for (size_t row = 0; row < n_rows; row++) {
        const float *x = pass.host_x + row * pass.stride + SKIPPED_COLS;
        const char *what =
            rig_text("%s of %u, limit %g, row %zu", is_norm ? "norm" : "SwiGLU", dim, limit, row);
        exact_rms_norm(want, x, norm, dim, NORM_EPS);
        for (size_t i = 0; i < dim; i++) {
            if (!is_norm)
                want[i] = exact_swiglu(x[i], x[dim + i], limit);
            expect_near(y[row * dim + i], want[i], (pass.rig.portable ? 4e-6 : 1e-3) * fabs(want[i]) + 1e-8,
                        what, i);
        }
    }
    expect_same_in_any_batch(&rows, y);
    rig_close(&pass.rig);
}

static void test_norm_of_columns_matches_the_reference(void **state) {
    (void)state;
    check_columns(37, 140, true, 0);
    check_columns(1536, rig_size(3, 140), true, 0);
}

static void test_clamped_swiglu_matches_the_reference(void **state) {
    (void)state;
    check_columns(37, 140, false, 10);
    check_columns(37, 5, false, 0);
    check_columns(3072, rig_size(3, 140), false, 10);
}

#define GROUPED(title, ...) RIG_CASE("test_grouped_matmul_" title, test_grouped, grouped_case, __VA_ARGS__)

int run_column_tests(void) {
    const uint32_t rank = rig_size(32, 1024); /* it changes how a GPU cuts a sum */
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_norm_of_columns_matches_the_reference),
        cmocka_unit_test(test_clamped_swiglu_matches_the_reference),
        GROUPED("sweep_matches_the_reference", LKS_TYPE_Q8_0, 3, 45, 384, 140, 300),
        GROUPED("of_floats", LKS_TYPE_BF16, 16, 7, 128, 140, 300),
        GROUPED("of_wide_blocks", LKS_TYPE_Q4_K, 2, 130, 768, 140, 300),
        GROUPED("of_flash", LKS_TYPE_Q8_0, 8, rank, 4096, 5, 300),
        GROUPED("of_pro", LKS_TYPE_BF16, 16, rank, 4096, 5, 300),
    };
    return cmocka_run_group_tests_name("columns", tests, NULL, NULL);
}
