/* The products of experts. A table routes, with the row's number as its token, so that loads can be skewed.
 */
#include <stdio.h>

#include "tests/kernels/batches.h"
#include "tests/kernels/weights.h"

#define MOST_EXPERTS 16
#define SCALE 1.5f

#define TYPE_ENTRY(name, ...) LKS_TYPE_##name,
static const lks_type bank_types[] = {LKS_TYPE_F32, LKS_TYPE_F16, LKS_TYPE_BF16,
                                      LKS_QUANT_TYPES(TYPE_ENTRY) LKS_BANK_TYPES(TYPE_ENTRY)};

typedef struct {
    lks_type types[LKS_EXPERT_MATRICES];
    uint32_t hidden, ffn, n_experts, n_chosen;
    uint32_t n_rows, n_checked; /* against the reference */
    float limit;
    bool accumulates;
    bool skips_formula; /* which is slow */
    bool is_extreme;    /* every byte of codes is `fill`, and a row's inputs are all equal */
    int fill;
    bool has_tiny_scales; /* in MXFP4 down weights */
} expert_case;

typedef struct {
    test_rig rig;
    const expert_case *shape;
    const uint8_t *file_rows[LKS_EXPERT_MATRICES][MOST_EXPERTS];
    const float *host_x, *host_logits, *host_table, *before;
    float *x, *logits, *y, *operand;
    float *wide; /* one row of weights */
    lks_router router;
    lks_experts experts;
    lks_matmul sampler; /* shows whether the operand stays */
} expert_pass;

static void issue(void *model, const lks_step *step) {
    const expert_pass *pass = model;
    const lks_backend *backend = pass->rig.backend;
    backend->take_rows(pass->rig.device, pass->x, pass->shape->hidden);
    backend->matmul(pass->rig.device, pass->operand, &pass->sampler);
    backend->experts(pass->rig.device, pass->y, &pass->router, &pass->experts);
    backend->matmul(pass->rig.device, pass->operand + step->n_rows, &pass->sampler);
}

static void run_rows(void *subject, uint32_t first, uint32_t count, float *results) {
    expert_pass *pass = subject;
    test_rig *rig = &pass->rig;
    const size_t hidden = pass->shape->hidden, n_experts = pass->shape->n_experts;
    uint32_t tokens[RIG_MAX_ROWS];
    float operand[2 * RIG_MAX_ROWS];
    for (uint32_t i = 0; i < count; i++)
        tokens[i] = first + i;
    rig_write(rig, pass->x, pass->host_x + first * hidden, count * hidden);
    rig_write(rig, pass->logits, pass->host_logits + first * n_experts, count * n_experts);
    rig_write(rig, pass->y, pass->before ? pass->before + first * hidden : NULL, count * hidden);
    rig_write(rig, pass->y + count * hidden, NULL, RIG_GUARD);
    rig_run(rig, (lks_step){.tokens = tokens, .n_rows = count}, issue, pass, NULL);
    rig_read_guarded(rig, results, pass->y, count * hidden);
    rig_read(rig, operand, pass->operand, (size_t)2 * count);
    expect_same_rows(operand + count, operand, count, 1, "a product of the operand after the experts");
}

/* One row of an expert, as a matrix that lasts until the next call. */
static test_weights weight_row(const expert_pass *pass, size_t bank, size_t expert, size_t row) {
    const lks_type type = pass->shape->types[bank];
    const uint32_t cols = bank == LKS_DOWN ? pass->shape->ffn : pass->shape->hidden;
    const uint8_t *bytes = pass->file_rows[bank][expert] + row * lks_row_bytes(type, cols);
    lks_row_to_f32(type, bytes, cols, pass->wide);
    return (test_weights){lks_type_find(type), 1, cols, bytes, pass->wide, NULL};
}

/* A row's result so far, in f64 and as docs/arithmetic.md defines it, and the last expert's activations. */
typedef struct {
    estimate *sums;
    float *formula_sums, *activations, *formula_activations;
    double *errors;
    bool has_formula;
} expected_row;

static void activate(const expert_pass *pass, size_t expert, const float *x, const expected_row *want) {
    const float limit = pass->shape->limit;
    for (size_t k = 0; k < pass->shape->ffn; k++) {
        estimate exact[2];
        float formula[2];
        for (size_t bank = LKS_GATE; bank <= LKS_UP; bank++) {
            const test_weights weights = weight_row(pass, bank, expert, k);
            exact[bank] = exact_product(&pass->rig, &weights, 0, x);
            formula[bank] = want->has_formula ? portable_product(&weights, 0, x) : 0;
        }
        want->activations[k] = (float)exact_swiglu(exact[LKS_GATE].value, exact[LKS_UP].value, limit);
        want->formula_activations[k] = lks_clamped_swiglu(formula[LKS_GATE], formula[LKS_UP], limit);
        want->errors[k] = 0;
        for (int corner = 0; corner < 4; corner++) {
            const double other =
                exact_swiglu(exact[LKS_GATE].value + (corner & 1 ? 1 : -1) * exact[LKS_GATE].tolerance,
                             exact[LKS_UP].value + (corner & 2 ? 1 : -1) * exact[LKS_UP].tolerance, limit);
            want->errors[k] = fmax(want->errors[k], fabs(other - want->activations[k]));
        }
    }
}

/* The activations' errors are independent, so they add as squares. */
static void project(const expert_pass *pass, size_t expert, double weight, float formula_weight,
                    const expected_row *want) {
    for (size_t i = 0; i < pass->shape->hidden; i++) {
        const test_weights weights = weight_row(pass, LKS_DOWN, expert, i);
        const estimate exact = exact_product(&pass->rig, &weights, 0, want->activations);
        double squares = exact.tolerance * exact.tolerance;
        for (size_t k = 0; k < weights.cols; k++)
            squares += weights.wide[k] * want->errors[k] * weights.wide[k] * want->errors[k];
        want->sums[i].value += weight * exact.value;
        want->sums[i].tolerance += weight * sqrt(squares);
        if (want->has_formula)
            want->formula_sums[i] =
                fmaf(formula_weight, portable_product(&weights, 0, want->formula_activations),
                     want->formula_sums[i]);
    }
}

static void check_row(expert_pass *pass, size_t row, const float *got) {
    const expert_case *shape = pass->shape;
    test_rig *rig = &pass->rig;
    const expected_row want = {
        rig_take(rig, shape->hidden, sizeof(estimate)), rig_take(rig, shape->hidden, sizeof(float)),
        rig_take(rig, shape->ffn, sizeof(float)),       rig_take(rig, shape->ffn, sizeof(float)),
        rig_take(rig, shape->ffn, sizeof(double)),      rig->portable && !shape->skips_formula};
    const float *chosen = pass->host_table + row * shape->n_chosen,
                *logits = pass->host_logits + row * shape->n_experts;
    double total = 0;
    float formula_total = 0;
    for (size_t slot = 0; slot < shape->n_chosen; slot++) {
        total += sqrt(log1p(exp((double)logits[(size_t)chosen[slot]])));
        formula_total += lks_sqrt_softplus(logits[(size_t)chosen[slot]]);
    }
    for (size_t slot = 0; slot < shape->n_chosen; slot++) {
        const size_t expert = (size_t)chosen[slot];
        activate(pass, expert, pass->host_x + row * shape->hidden, &want);
        project(pass, expert, SCALE * sqrt(log1p(exp((double)logits[expert]))) / total,
                SCALE * lks_sqrt_softplus(logits[expert]) / (formula_total + 1e-20f), &want);
    }
    const char *what = rig_text("row %zu of %u, whose first expert is %g", row, shape->n_rows, chosen[0]);
    for (size_t i = 0; i < shape->hidden; i++) {
        const float before = pass->before ? pass->before[row * shape->hidden + i] : 0;
        if (!shape->is_extreme) /* the estimate needs errors that are independent */
            expect_near(got[i], before + want.sums[i].value, want.sums[i].tolerance + 0x1p-22 * fabsf(before),
                        what, i);
        if (want.has_formula)
            expect_near(got[i], before + want.formula_sums[i], 0.0, what, i);
    }
}

/* Nearly every row starts with expert 1. The others are drawn with repeats, the low ones more often, and of
 * many experts the last is never drawn. */
static const float *make_table(test_rig *rig, const expert_case *shape) {
    float *table = rig_take(rig, (size_t)shape->n_rows * shape->n_chosen, sizeof *table);
    for (size_t i = 0; i < (size_t)shape->n_rows * shape->n_chosen; i++) {
        const float u = rig_uniform(rig), n_used = (float)(shape->n_experts - (shape->n_experts > 2));
        table[i] = i % shape->n_chosen == 0 && i % 11 != 10 ? 1 : floorf(u * u * (n_used - 0.01f));
    }
    return table;
}

/* Gates come out near the limit, except in rows that are huge, tiny or zero. */
static const float *make_operand(expert_pass *pass) {
    static const float row_scales[] = {1, 1, 1e-4f, 1, 1e3f, 0, 1};
    const size_t hidden = pass->shape->hidden, count = pass->shape->n_rows * hidden;
    const test_weights weights = weight_row(pass, LKS_GATE, 0, 0);
    float squares = 0;
    for (size_t i = 0; i < hidden; i++)
        squares += weights.wide[i] * weights.wide[i];
    float *x = rig_randoms(&pass->rig, count, 0, 4 / sqrtf(squares));
    for (size_t i = 0; i < count; i++)
        x[i] = pass->shape->is_extreme ? (i / hidden % 2 ? 0.01f : -0.01f)
                                       : x[i] * row_scales[i / hidden % COUNT(row_scales)];
    return x;
}

static void make_experts(expert_pass *pass) {
    const expert_case *shape = pass->shape;
    const lks_bank *banks[LKS_EXPERT_MATRICES];
    for (size_t b = 0; b < LKS_EXPERT_MATRICES; b++) {
        const uint32_t rows = b == LKS_DOWN ? shape->hidden : shape->ffn,
                       cols = b == LKS_DOWN ? shape->ffn : shape->hidden;
        for (size_t e = 0; e < shape->n_experts; e++) {
            uint8_t *bytes = make_file_rows(&pass->rig, shape->types[b], rows, cols,
                                            shape->is_extreme ? shape->fill : RANDOM_CODES);
            for (size_t block = 0;
                 shape->has_tiny_scales && b == LKS_DOWN && block < (size_t)rows * cols / 32; block++)
                bytes[block * lks_row_bytes(LKS_TYPE_MXFP4, 32)] = (uint8_t)(rig_random(&pass->rig) % 4);
            pass->file_rows[b][e] = bytes;
        }
        banks[b] = make_bank(&pass->rig, shape->types[b], shape->n_experts, rows, cols, pass->file_rows[b]);
    }
    pass->experts =
        (lks_experts){banks[LKS_GATE], banks[LKS_UP], banks[LKS_DOWN], shape->limit, shape->accumulates};
}

static void check_experts(const expert_case *shape) {
    const size_t n_rows = shape->n_rows, count = n_rows * shape->hidden;
    expert_pass pass = {.shape = shape};
    test_rig *rig = &pass.rig;
    rig_open(rig, (lks_limits){.max_rows = shape->n_rows,
                               .max_cols = shape->hidden,
                               .vocab = shape->n_rows,
                               .experts = {shape->n_experts, shape->n_chosen, shape->hidden, shape->ffn}});
    make_experts(&pass);
    pass.wide = rig_take(rig, shape->hidden + shape->ffn, sizeof(float));
    pass.host_x = make_operand(&pass);
    pass.host_logits = rig_randoms(rig, n_rows * shape->n_experts, 0, 3);
    pass.host_table = make_table(rig, shape);
    pass.before = shape->accumulates ? rig_randoms(rig, count, 0, 5) : NULL;
    pass.x = rig_upload(rig, NULL, count);
    pass.logits = rig_upload(rig, NULL, n_rows * shape->n_experts);
    pass.y = rig_upload(rig, NULL, count + RIG_GUARD);
    pass.operand = rig_upload(rig, NULL, 2 * n_rows);
    pass.sampler = (lks_matmul){
        .parts = {make_weights(rig, LKS_TYPE_Q8_0, 1, shape->hidden, RANDOM_CODES).matrix}, .n_parts = 1};
    pass.router = (lks_router){.logits = {pass.logits, shape->n_experts},
                               .n_experts = shape->n_experts,
                               .n_chosen = shape->n_chosen,
                               .score = LKS_SCORE_SQRT_SOFTPLUS,
                               .table = rig_upload(rig, pass.host_table, n_rows * shape->n_chosen),
                               .normalizes = true,
                               .scale = SCALE};
    const batched_rows rows = {rig, shape->n_rows, shape->hidden, run_rows, &pass};
    const float *y = run_whole_batch(&rows);
    for (size_t i = 0; i < shape->n_checked; i++) {
        const size_t row = i * 43 % n_rows;
        check_row(&pass, row, y + row * shape->hidden);
    }
    expect_same_in_any_batch(&rows, y);
    rig_close(rig);
}

static void test_experts(void **state) {
    check_experts(*state);
}

/* The largest codes and scales against the largest activations: where a CPU's 16-bit sum would overflow. */
static void test_experts_with_extreme_codes(void **state) {
    (void)state;
    static const int fills[] = {0x00, 0x77, 0x80, 0xFF};
    for (size_t i = 0; i < COUNT(bank_types) * COUNT(fills); i++) {
        const lks_type type = bank_types[i / COUNT(fills)];
        if (lks_type_find(type)->block_weights > 1)
            check_experts(&(expert_case){.types = {type, type, LKS_TYPE_Q8_0},
                                         .hidden = 256,
                                         .ffn = 32,
                                         .n_experts = 2,
                                         .n_chosen = 1,
                                         .n_rows = 9,
                                         .n_checked = 2,
                                         .is_extreme = true,
                                         .fill = fills[i % COUNT(fills)]});
    }
}

/* `tensor` holds scales as f16, and so has none this small. */
static void test_experts_with_subnormal_mxfp4_scales(void **state) {
    (void)state;
    test_rig probe;
    rig_open(&probe, (lks_limits){0});
    rig_close(&probe);
    if (!probe.portable)
        skip();
    check_experts(&(expert_case){.types = {LKS_TYPE_MXFP4, LKS_TYPE_MXFP4, LKS_TYPE_MXFP4},
                                 .hidden = 64,
                                 .ffn = 64,
                                 .n_experts = 2,
                                 .n_chosen = 1,
                                 .n_rows = 9,
                                 .n_checked = 1,
                                 .has_tiny_scales = true});
}

/* The widths are no multiple of a GPU's tile where the type allows that, and long enough to wrap its ring. */
static expert_case case_of_type(lks_type type) {
    const bool is_wide = lks_type_find(type)->block_weights == 256;
    return (expert_case){.types = {type, type, type},
                         .hidden = is_wide ? rig_size(512, 2304) : rig_size(288, 2208),
                         .ffn = is_wide ? 256 : 96,
                         .n_experts = 5,
                         .n_chosen = 2,
                         .n_rows = rig_size(40, 300),
                         .n_checked = rig_size(2, 7),
                         .limit = 3};
}

static int run_every_type(void) {
    char names[COUNT(bank_types)][64];
    expert_case cases[COUNT(bank_types)];
    struct CMUnitTest tests[COUNT(bank_types)];
    for (size_t t = 0; t < COUNT(bank_types); t++) {
        (void)snprintf(names[t], sizeof names[t], "test_experts_of_type_%s",
                       lks_type_find(bank_types[t])->name);
        cases[t] = case_of_type(bank_types[t]);
        tests[t] =
            (struct CMUnitTest){.name = names[t], .test_func = test_experts, .initial_state = &cases[t]};
    }
    return cmocka_run_group_tests_name("expert types", tests, NULL, NULL);
}

#define EXPERTS(title, gate, up, down, ...)                                                                  \
    RIG_CASE("test_experts_" title, test_experts, expert_case,                                               \
             .types = {LKS_TYPE_##gate, LKS_TYPE_##up, LKS_TYPE_##down}, __VA_ARGS__)
#define SIZES(width, inner, experts, chosen, rows, checked)                                                  \
    .hidden = (width), .ffn = (inner), .n_experts = (experts), .n_chosen = (chosen), .n_rows = (rows),       \
    .n_checked = (checked)
/* A CPU takes one real width at a time. */
#define REAL_SIZES(width, inner, small_width, small_inner)                                                   \
    SIZES(rig_size(small_width, width), rig_size(small_inner, inner), rig_size(2, 8), rig_size(2, 6),        \
          rig_size(5, 300), 1),                                                                              \
        .limit = 3, .skips_formula = rig_is_large

int run_expert_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_experts_with_extreme_codes),
        cmocka_unit_test(test_experts_with_subnormal_mxfp4_scales),
        EXPERTS("sweep_matches_the_reference", IQ2_XXS, IQ2_XXS, MXFP4, SIZES(256, 32, 4, 2, 140, 7),
                .limit = 3),
        EXPERTS("sweep_of_mixed_types", MXFP4, Q2_K, BF16, SIZES(256, 160, 3, 3, 140, 7),
                .accumulates = true),
        EXPERTS("of_floats_match_the_reference", F16, F32, Q8_0, SIZES(32, 32, 2, 1, 20, 7), .limit = 1),
        EXPERTS("with_skewed_loads", Q4_K, Q4_K, Q4_0, SIZES(256, 64, MOST_EXPERTS, 6, 700, 7), .limit = 3),
        EXPERTS("of_flash_in_2_bits", IQ2_XXS, IQ2_XXS, Q2_K, REAL_SIZES(4096, 2048, 4096, 256)),
        EXPERTS("of_flash_in_4_bits", MXFP4, MXFP4, MXFP4, REAL_SIZES(4096, 2048, 64, 2048)),
        EXPERTS("of_pro_in_2_bits", IQ2_XXS, IQ2_XXS, Q2_K, REAL_SIZES(7168, 3072, 256, 3072)),
        EXPERTS("of_pro_in_4_bits", MXFP4, MXFP4, MXFP4, REAL_SIZES(7168, 3072, 7168, 64)),
    };
    return run_every_type() + cmocka_run_group_tests_name("experts", tests, NULL, NULL);
}
