/* Matrix products of every dense type. */
#include "tests/kernels/weights.h"

/* Rows this small leave an RMS norm with an eps of 1 nothing to do but apply its weight, so the operand is
 * exactly the rows that a test chose. */
#define SHRINK 0x1p-50f

typedef struct {
    test_rig *rig;
    test_weights parts[LKS_MAX_MATMUL_PARTS];
    size_t n_parts;
    const float *bias, *before; /* host memory, or NULL */
} problem;

typedef struct {
    const test_rig *rig;
    float *x, *norm, *y;
    uint32_t cols;
    lks_matmul matmul;
} matmul_pass;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const matmul_pass *pass = model;
    pass->rig->backend->rms_norm(pass->rig->device, pass->x, pass->norm, pass->cols, 1.0f, LKS_ALL_ROWS);
    pass->rig->backend->matmul(pass->rig->device, pass->y, &pass->matmul);
}

static size_t width_of(const problem *task) {
    size_t width = 0;
    for (size_t i = 0; i < task->n_parts; i++)
        width += task->parts[i].rows;
    return width;
}

/* Also checks that nothing is written past the last row. */
static float *multiply(const problem *task, const float *x, uint32_t n_rows) {
    test_rig *rig = task->rig;
    const size_t cols = task->parts[0].cols, count = n_rows * width_of(task);
    float *shrunk = rig_take(rig, n_rows * cols, sizeof(float)),
          *y = rig_randoms(rig, count + RIG_GUARD, 7, 1);
    for (size_t i = 0; i < n_rows * cols; i++)
        shrunk[i] = x[i] * SHRINK;
    if (task->before)
        memcpy(y, task->before, count * sizeof *y);
    matmul_pass *pass = rig_take(rig, 1, sizeof *pass); /* a new address, so no recording is replayed */
    *pass = (matmul_pass){rig,
                          rig_upload(rig, shrunk, n_rows * cols),
                          rig_upload(rig, rig_randoms(rig, cols, 1 / SHRINK, 0), cols),
                          rig_upload(rig, y, count + RIG_GUARD),
                          (uint32_t)cols,
                          {.n_parts = (uint32_t)task->n_parts, .accumulate = task->before != NULL}};
    pass->matmul.bias = task->bias ? rig_upload(rig, task->bias, width_of(task)) : NULL;
    for (size_t i = 0; i < task->n_parts; i++)
        pass->matmul.parts[i] = task->parts[i].matrix;
    for (int repeat = rig->path.graphs && !task->before ? 3 : 1; repeat > 0; repeat--)
        rig_run(rig, (lks_step){.n_rows = n_rows}, issue, pass, NULL);
    float *result = rig_download(rig, pass->y, count + RIG_GUARD);
    expect_same_bits(result + count, y + count, RIG_GUARD, "past the end of y");
    return result;
}

static const char *describe(const problem *task, const test_weights *part, uint32_t n_rows) {
    return rig_text("%s %u x %u, %u rows, %s", part->info->name, part->rows, part->cols, n_rows,
                    task->rig->path.name);
}

static void check_part(const problem *task, const test_weights *part, size_t first_col, const float *x,
                       const float *y, uint32_t n_rows) {
    const char *what = describe(task, part, n_rows);
    for (size_t row = 0; row < n_rows; row++, x += part->cols)
        for (size_t out = 0; out < part->rows; out++) {
            size_t at = row * width_of(task) + first_col + out;
            float bias = task->bias ? task->bias[first_col + out] : 0,
                  before = task->before ? task->before[at] : 0;
            estimate want = exact_product(task->rig, part, out, x);
            double tolerance = want.tolerance + 0x1p-22 * (fabsf(bias) + fabsf(before));
            expect_near(y[at], want.value + bias + before, tolerance, what, at);
            if (task->rig->portable)
                expect_near(y[at], before + (portable_product(part, out, x) + bias), 0.0, what, at);
        }
}

static void check_product(const problem *task, const float *x, uint32_t n_rows) {
    const float *y = multiply(task, x, n_rows);
    for (size_t i = 0, col = 0; i < task->n_parts; col += task->parts[i++].rows)
        check_part(task, &task->parts[i], col, x, y, n_rows);
}

static problem open_problem(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, uint32_t max_rows) {
    rig_open(rig, (lks_limits){.max_rows = max_rows, .max_cols = cols});
    problem task = {.rig = rig};
    task.parts[task.n_parts++] = make_weights(rig, type, rows, cols, RANDOM_CODES);
    return task;
}

/* The nearest width at or above `cols` that the type can have. */
static uint32_t fit_cols(lks_type type, uint32_t cols) {
    uint32_t block = lks_type_find(type)->block_weights;
    return (cols + block - 1) / block * block;
}

static void test_every_type_matches_the_reference(void **state) {
    (void)state;
    static const struct {
        uint32_t rows, cols, n_rows;
    } shapes[] = {{1, 1, 1},     {7, 33, 3},    {67, 577, 1},  {33, 100, 37},
                  {200, 256, 5}, {9, 2049, 18}, {3, 300, 140}, {35, 18944, 2}};
    for (size_t t = 0; t < COUNT(all_types); t++)
        for (size_t s = 0; s < COUNT(shapes); s++) {
            test_rig rig;
            uint32_t cols = fit_cols(all_types[t], shapes[s].cols), n_rows = shapes[s].n_rows;
            problem task = open_problem(&rig, all_types[t], shapes[s].rows, cols, n_rows);
            check_product(&task, rig_randoms(&rig, (size_t)n_rows * cols, 0, 2), n_rows);
            rig_close(&rig);
        }
}

static void test_parts_of_mixed_types_with_bias_and_accumulation(void **state) {
    (void)state;
    static const lks_type mixes[][3] = {{LKS_TYPE_Q4_K, LKS_TYPE_Q4_K, LKS_TYPE_Q6_K},
                                        {LKS_TYPE_Q8_0, LKS_TYPE_BF16, LKS_TYPE_Q2_K},
                                        {LKS_TYPE_F32, LKS_TYPE_IQ4_XS, LKS_TYPE_Q5_1}};
    static const uint32_t row_counts[] = {1, 12, 70};
    for (size_t m = 0; m < COUNT(mixes); m++) {
        test_rig rig;
        problem task = open_problem(&rig, mixes[m][0], 45, 512, 70);
        task.parts[task.n_parts++] = make_weights(&rig, mixes[m][1], 3, 512, RANDOM_CODES);
        task.parts[task.n_parts++] = make_weights(&rig, mixes[m][2], 32, 512, RANDOM_CODES);
        for (size_t variant = 0; variant < 4 * COUNT(row_counts); variant++) {
            uint32_t n_rows = row_counts[variant / 4];
            task.bias = variant & 1 ? rig_randoms(&rig, width_of(&task), 0, 50) : NULL;
            task.before = variant & 2 ? rig_randoms(&rig, n_rows * width_of(&task), 0, 50) : NULL;
            check_product(&task, rig_randoms(&rig, (size_t)n_rows * 512, 0, 1), n_rows);
        }
        rig_close(&rig);
    }
}

static void test_huge_tiny_and_zero_rows_side_by_side(void **state) {
    (void)state;
    enum { COLS = 512, ROWS = 5 };
    static const float row_scales[ROWS] = {1e6f, 1e-6f, 0.0f, 1.0f, 1.0f};
    for (size_t t = 0; t < COUNT(all_types); t++) {
        test_rig rig;
        problem task = open_problem(&rig, all_types[t], 40, COLS, ROWS);
        float *x = rig_randoms(&rig, (size_t)ROWS * COLS, 0, 1);
        for (size_t i = 0; i < (size_t)ROWS * COLS; i++)
            x[i] *= row_scales[i / COLS];
        x[3 * COLS + 77] = -1e6f;
        check_product(&task, x, ROWS);
        rig_close(&rig);
    }
}

/* The largest codes and scales against the largest activations: where a 16-bit sum would saturate. */
static void test_extreme_codes_do_not_overflow(void **state) {
    (void)state;
    static const int fills[] = {0x00, 0x7F, 0x80, 0xFF};
    enum { MANY = 66 }; /* rows, which take a GPU's wide kernels */
    float x[MANY * 256];
    for (size_t i = 0; i < COUNT(x); i++)
        x[i] = i / 256 % 2 ? -3.0f : 3.0f;
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_rows = MANY, .max_cols = 256});
    for (size_t i = 0; i < COUNT(all_types) * COUNT(fills); i++) {
        test_weights weights =
            make_weights(&rig, all_types[i / COUNT(fills)], 8, 256, fills[i % COUNT(fills)]);
        problem task = {&rig, {weights}, .n_parts = 1};
        for (uint32_t n_rows = 1; n_rows <= 2; n_rows++) {
            const float *y = multiply(&task, x, n_rows);
            /* Equal terms err alike, so the bound is that of one term against the block's largest weight. */
            double tolerance = 0x1p-9 * 256 * 3 * largest_magnitude(weights.wide, (size_t)8 * 256);
            for (size_t at = 0; at < (size_t)8 * n_rows; at++)
                expect_near(y[at], exact_product(&rig, &weights, at % 8, x + at / 8 * 256).value, tolerance,
                            describe(&task, &weights, n_rows), at);
            rig.path.no_avx512 = true;
            expect_same_bits(multiply(&task, x, n_rows), y, (size_t)8 * n_rows,
                             describe(&task, &weights, n_rows));
            rig.path.no_avx512 = false;
            expect_same_bits(multiply(&task, x, MANY), y, (size_t)8 * n_rows,
                             describe(&task, &weights, MANY));
        }
    }
    rig_close(&rig);
}

static void check_batch(const problem *task, const float *x, const float *alone, uint32_t first,
                        uint32_t n_rows) {
    const test_weights *part = &task->parts[0];
    expect_same_bits(multiply(task, x + (size_t)first * part->cols, n_rows),
                     alone + (size_t)first * part->rows, (size_t)n_rows * part->rows,
                     describe(task, part, n_rows));
}

static void check_invariance(lks_type type, uint32_t rows, uint32_t cols) {
    test_rig rig;
    problem task = open_problem(&rig, type, rows, cols, RIG_MAX_ROWS);
    task.bias = rig_randoms(&rig, rows, 0, 1);
    uint32_t most = 40;
    for (size_t i = 0; i < rig.info.n_thresholds; i++)
        most = rig.info.thresholds[i] + 4 > most ? rig.info.thresholds[i] + 4 : most;
    require(most <= RIG_MAX_ROWS, "a threshold lies past %d rows", RIG_MAX_ROWS);
    const float *x = rig_randoms(&rig, (size_t)most * cols, 0, 2);
    float *alone = rig_take(&rig, (size_t)most * rows, sizeof *alone);
    for (size_t row = 0; row < most; row++)
        memcpy(alone + row * rows, multiply(&task, x + row * cols, 1), rows * sizeof *alone);

    check_batch(&task, x, alone, 0, most);
    for (uint32_t n_rows = 2; n_rows <= 13; n_rows++)
        check_batch(&task, x, alone, n_rows, n_rows);
    for (size_t i = 0; i < rig.info.n_thresholds; i++) {
        check_batch(&task, x, alone, 1, rig.info.thresholds[i]);
        check_batch(&task, x, alone, 3, rig.info.thresholds[i] + 1);
    }
    for (size_t p = 0; p < rig_count_paths(&rig); p++) {
        rig.path = rig_paths[p];
        check_batch(&task, x, alone, 5, 1);
        check_batch(&task, x, alone, 2, 9);
        check_batch(&task, x, alone, 0, most);
    }
    rig_close(&rig);
}

static void test_a_row_has_the_same_bits_in_any_batch_and_path(void **state) {
    (void)state;
    for (size_t t = 0; t < COUNT(all_types); t++) {
        check_invariance(all_types[t], 150, fit_cols(all_types[t], 600));
        check_invariance(all_types[t], 19, fit_cols(all_types[t], 4300));
    }
}

/* The sweeps reach every kernel in few launches, for sanitizers that slow each one. K wraps every ring. */
static void test_sweep_of_matmuls(void **state) {
    (void)state;
    enum { ROWS = 19, COLS = 6400, MOST = 40 };
    static const uint32_t batches[] = {1, 9, 17};
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_rows = MOST, .max_cols = COLS});
    const float *x = rig_randoms(&rig, (size_t)MOST * COLS, 0, 2);
    for (size_t t = 0; t < COUNT(all_types); t++) {
        problem task = {.rig = &rig};
        task.parts[task.n_parts++] = make_weights(&rig, all_types[t], ROWS, COLS, RANDOM_CODES);
        rig.path.plain = true;
        const float *want = multiply(&task, x, MOST);
        rig.path.plain = false;
        check_batch(&task, x, want, 0, MOST);
        for (size_t i = 0; i < COUNT(batches); i++)
            check_batch(&task, x, want, 2, batches[i]);
    }
    rig_close(&rig);
}

/* With the large sizes, a GPU's blocks each take several patches, alone and in pairs. */
static void test_sweep_of_crowded_matmuls(void **state) {
    (void)state;
    const uint32_t n_rows = rig_size(5, 700), cols = rig_size(256, 1280);
    for (size_t t = 0; t < COUNT(all_types); t++) {
        test_rig rig;
        problem task = open_problem(&rig, all_types[t], rig_size(20, t % 2 ? 2900 : 3000), cols, n_rows);
        const float *x = rig_randoms(&rig, (size_t)n_rows * cols, 0, 2);
        task.bias = rig_randoms(&rig, width_of(&task), 0, 1);
        task.before = t % 3 ? rig_randoms(&rig, n_rows * width_of(&task), 0, 1) : NULL;
        rig.path.plain = true;
        const float *want = multiply(&task, x, n_rows);
        rig.path.plain = false;
        check_batch(&task, x, want, 0, n_rows);
        rig_close(&rig);
    }
}

/* Beside blocks of 32, `portable` leaves blocks of 256 to the kernel that older cards have. */
static void test_every_type_has_the_same_bits_beside_another(void **state) {
    (void)state;
    enum { ROWS = 40, COLS = 512, N_ROWS = 70 };
    for (size_t t = 0; t < COUNT(all_types); t++) {
        test_rig rig;
        problem task = open_problem(&rig, all_types[t], ROWS, COLS, N_ROWS);
        const float *x = rig_randoms(&rig, (size_t)N_ROWS * COLS, 0, 2), *alone = multiply(&task, x, N_ROWS);
        task.parts[task.n_parts++] = make_weights(&rig, LKS_TYPE_Q8_0, 1, COLS, RANDOM_CODES);
        const float *y = multiply(&task, x, N_ROWS);
        for (size_t row = 0; row < N_ROWS; row++)
            expect_same_bits(y + row * width_of(&task), alone + row * ROWS, ROWS,
                             describe(&task, task.parts, N_ROWS));
        rig_close(&rig);
    }
}

static void test_a_nan_row_spoils_no_other(void **state) {
    (void)state;
    for (size_t t = 0; t < COUNT(all_types); t++) {
        test_rig rig;
        problem task = open_problem(&rig, all_types[t], 20, 256, 3);
        float *x = rig_randoms(&rig, (size_t)3 * 256, 0, 1);
        const float *clean = multiply(&task, x, 3);
        x[256 + 9] = NAN;
        const float *y = multiply(&task, x, 3);
        expect_same_bits(y, clean, 20, "the row before");
        assert_true(isnan(y[20]));
        expect_same_bits(y + 40, clean + 40, 20, "the row after");
        rig_close(&rig);
    }
}

int run_matmul_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_type_matches_the_reference),
        cmocka_unit_test(test_parts_of_mixed_types_with_bias_and_accumulation),
        cmocka_unit_test(test_huge_tiny_and_zero_rows_side_by_side),
        cmocka_unit_test(test_extreme_codes_do_not_overflow),
        cmocka_unit_test(test_a_row_has_the_same_bits_in_any_batch_and_path),
        cmocka_unit_test(test_sweep_of_matmuls),
        cmocka_unit_test(test_sweep_of_crowded_matmuls),
        cmocka_unit_test(test_every_type_has_the_same_bits_beside_another),
        cmocka_unit_test(test_a_nan_row_spoils_no_other),
    };
    return cmocka_run_group_tests_name("matmul", tests, NULL, NULL);
}
