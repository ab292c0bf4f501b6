/* The choice of experts and their weights. Expert e always gives the e-th unit vector, so that a row of the
 * result is the weight of every expert. */
#include "tests/kernels/batches.h"
#include "tests/kernels/weights.h"

#define FFN 32
#define VOCAB 50
#define SKIPPED_COLS 3
#define SATURATED 32.0f /* silu leaves it as it is */

typedef struct {
    uint32_t n_experts, n_chosen;
    lks_expert_score score;
    bool has_bias, has_table, normalizes;
} routing_case;

typedef struct {
    test_rig rig;
    lks_router host, router;
    lks_experts experts;
    uint32_t hidden;
    uint32_t tokens[RIG_MAX_ROWS];
    float *x, *logits, *y;
} routing_pass;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const routing_pass *pass = model;
    pass->rig.backend->take_rows(pass->rig.device, pass->x, pass->hidden);
    pass->rig.backend->experts(pass->rig.device, pass->y, &pass->router, &pass->experts);
}

static void run_rows(void *subject, uint32_t first, uint32_t count, float *results) {
    routing_pass *pass = subject;
    const size_t stride = pass->host.logits.stride;
    rig_write(&pass->rig, pass->logits, pass->host.logits.first - SKIPPED_COLS + first * stride,
              count * stride);
    rig_write(&pass->rig, pass->y, NULL, (size_t)count * pass->hidden + RIG_GUARD);
    rig_run(&pass->rig, (lks_step){.tokens = pass->tokens + first, .n_rows = count}, issue, pass, NULL);
    rig_read_guarded(&pass->rig, results, pass->y, (size_t)count * pass->hidden);
}

/* Every expert has one weight, in column 0: in row 0, or in the row of its own number. */
static lks_bank *make_sparse_bank(routing_pass *pass, uint32_t rows, uint32_t cols, float weight,
                                  bool moves) {
    const uint32_t n_experts = pass->host.n_experts;
    uint16_t *weights = rig_take(&pass->rig, (size_t)(n_experts + rows) * cols, sizeof *weights);
    const uint8_t *experts[LKS_MAX_EXPERTS];
    weights[(size_t)n_experts * cols] = lks_f32_to_f16(weight);
    for (size_t e = 0; e < n_experts; e++)
        experts[e] = (const uint8_t *)(weights + (n_experts - (moves ? e : 0)) * cols);
    return make_bank(&pass->rig, LKS_TYPE_F16, n_experts, rows, cols, experts);
}

/* Returns how far the last one chosen is ahead of the best other that does not tie with it. */
static double find_weights(const lks_router *router, size_t row, uint32_t token, double *weights) {
    const float *logits = router->logits.first + row * router->logits.stride;
    double scores[LKS_MAX_EXPERTS] = {0}, keys[LKS_MAX_EXPERTS] = {0}, mass = 0, total = 0, cut = 0,
           margin = INFINITY;
    bool is_taken[LKS_MAX_EXPERTS] = {0};
    for (size_t e = 0; e < router->n_experts; e++)
        mass += exp((double)logits[e]);
    for (size_t e = 0; e < router->n_experts; e++) {
        scores[e] = router->score == LKS_SCORE_SOFTMAX ? exp((double)logits[e]) / mass
                                                       : sqrt(log1p(exp((double)logits[e])));
        keys[e] = scores[e] + (router->bias ? router->bias[e] : 0);
        weights[e] = 0;
    }
    for (size_t slot = 0; slot < router->n_chosen; slot++) {
        size_t best = SIZE_MAX;
        for (size_t e = 0; e < router->n_experts; e++)
            best = !is_taken[e] && (best == SIZE_MAX || keys[e] > keys[best]) ? e : best;
        best = router->table ? (size_t)router->table[(size_t)token * router->n_chosen + slot] : best;
        require(best < router->n_experts, "too few experts");
        is_taken[best] = true;
        cut = keys[best];
        weights[best] += router->scale * scores[best];
        total += scores[best];
    }
    for (size_t e = 0; e < router->n_experts; e++) {
        weights[e] /= router->normalizes ? total : 1;
        if (!router->table && keys[e] != cut)
            margin = fmin(margin, fabs(keys[e] / cut - 1));
    }
    return margin;
}

/* Softmax weights by the formula. The tests of experts' products have the other kind of score. */
static void check_softmax(const lks_router *router, size_t row, const float *got) {
    const float *logits = router->logits.first + row * router->logits.stride;
    float top = -INFINITY, lanes[32] = {0};
    for (size_t e = 0; e < router->n_experts; e++)
        top = fmaxf(top, logits[e]);
    for (size_t e = 0; e < router->n_experts; e++)
        lanes[e % 32] += lks_exp2((logits[e] - top) * LKS_LOG2E);
    const float mass = portable_halve(lanes, 32);
    for (size_t e = 0; e < router->n_experts; e++)
        if (got[e] != 0)
            expect_near(got[e], router->scale * (lks_exp2((logits[e] - top) * LKS_LOG2E) / mass), 0.0,
                        rig_text("row %zu by the formula", row), e);
}

/* Rows are in turn ordinary, of three values, all equal, very low, and spread past softplus's straight part.
 */
static float draw_logit(test_rig *rig, size_t row) {
    const float u = rig_uniform(rig), kinds[] = {4 * u, rintf(u), 0.5f, 5 * u - 12, 30 * u};
    return kinds[row % COUNT(kinds)];
}

static void make_router(routing_pass *pass, const routing_case *shape, uint32_t n_rows) {
    test_rig *rig = &pass->rig;
    const uint32_t n_experts = shape->n_experts, stride = n_experts + 8;
    float *logits = rig_randoms(rig, (size_t)n_rows * stride, 90, 1) + SKIPPED_COLS;
    float *bias = rig_take(rig, n_experts, sizeof *bias),
          *table = rig_take(rig, (size_t)VOCAB * shape->n_chosen, sizeof *table);
    for (size_t e = 0; e < n_experts; e++)
        bias[e] = 0.3f * rintf(2 * rig_uniform(rig));
    require(n_experts >= 2, "too few experts");
    /* Every third token names only two experts, and so names one again. */
    for (size_t i = 0; i < (size_t)VOCAB * shape->n_chosen; i++)
        table[i] = (float)(n_experts - 1 - rig_random(rig) % (i / shape->n_chosen % 3 ? n_experts : 2));
    pass->router = pass->host = (lks_router){.logits = {logits, stride},
                                             .n_experts = n_experts,
                                             .n_chosen = shape->n_chosen,
                                             .score = shape->score,
                                             .bias = shape->has_bias ? bias : NULL,
                                             .table = shape->has_table ? table : NULL,
                                             .normalizes = shape->normalizes,
                                             .scale = 1.5f};
    double weights[LKS_MAX_EXPERTS];
    for (size_t row = 0; row < n_rows; row++) {
        pass->tokens[row] = rig_random(rig) % VOCAB;
        do /* again, if f32 could not tell the experts at the cut apart */
            for (size_t e = 0; e < n_experts; e++)
                logits[row * stride + e] = draw_logit(rig, row);
        while (find_weights(&pass->host, row, pass->tokens[row], weights) < 2e-5);
    }
    pass->logits = rig_upload(rig, NULL, (size_t)n_rows * stride);
    pass->router.logits.first = pass->logits + SKIPPED_COLS;
    pass->router.bias = shape->has_bias ? rig_upload(rig, bias, n_experts) : NULL;
    pass->router.table = shape->has_table ? rig_upload(rig, table, (size_t)VOCAB * shape->n_chosen) : NULL;
}

static void test_routing(void **state) {
    const routing_case *shape = *state;
    const uint32_t n_rows = rig_size(shape->n_experts > 100 ? 20 : 140, 700),
                   hidden = (shape->n_experts + 31) / 32 * 32;
    routing_pass pass = {.hidden = hidden};
    test_rig *rig = &pass.rig;
    rig_open(rig, (lks_limits){.max_rows = n_rows,
                               .max_cols = hidden,
                               .vocab = VOCAB,
                               .experts = {shape->n_experts, shape->n_chosen, hidden, FFN}});
    make_router(&pass, shape, n_rows);
    pass.experts.gate = make_sparse_bank(&pass, FFN, hidden, SATURATED, false);
    pass.experts.up = make_sparse_bank(&pass, FFN, hidden, 1 / SATURATED, false);
    pass.experts.down = make_sparse_bank(&pass, hidden, FFN, 1, true);
    pass.x = rig_upload(rig, rig_randoms(rig, (size_t)n_rows * hidden, 1, 0), (size_t)n_rows * hidden);
    pass.y = rig_upload(rig, NULL, (size_t)n_rows * hidden + RIG_GUARD);
    const batched_rows rows = {rig, n_rows, hidden, run_rows, &pass};
    const float *y = run_whole_batch(&rows);
    for (size_t row = 0; row < n_rows; row++) {
        double weights[LKS_MAX_EXPERTS] = {0};
        find_weights(&pass.host, row, pass.tokens[row], weights);
        const char *what =
            rig_text("the experts' weights in row %zu (of kind %zu) of %u", row, row % 5, n_rows);
        for (size_t e = 0; e < hidden; e++)
            expect_near(y[row * hidden + e], weights[e], 3e-5 * weights[e], what, e);
        if (rig->portable && shape->score == LKS_SCORE_SOFTMAX && !shape->normalizes)
            check_softmax(&pass.host, row, y + row * hidden);
    }
    expect_same_in_any_batch(&rows, y);
    rig_close(rig);
}

#define ROUTING(title, n, chosen, ...)                                                                       \
    RIG_CASE("test_routing_" title, test_routing, routing_case, .n_experts = (n), .n_chosen = (chosen),      \
             __VA_ARGS__)
#define V4_SCORES .score = LKS_SCORE_SQRT_SOFTPLUS, .normalizes = true

int run_routing_tests(void) {
    const struct CMUnitTest tests[] = {
        ROUTING("sweep_matches_the_reference", 13, 3, V4_SCORES, .has_bias = true),
        ROUTING("by_table_sweep_matches_the_reference", 13, 3, V4_SCORES, .has_table = true),
        ROUTING("by_softmax_sweep_matches_the_reference", 37, 4, .score = LKS_SCORE_SOFTMAX),
        ROUTING("without_normalizing", 9, 1, .score = LKS_SCORE_SQRT_SOFTPLUS),
        ROUTING("to_every_expert", 16, 16, V4_SCORES),
        ROUTING("of_qwen3", 128, 8, .score = LKS_SCORE_SOFTMAX, .normalizes = true),
        ROUTING("of_flash", 256, 6, V4_SCORES, .has_bias = true),
        ROUTING("of_flash_by_table", 256, 6, V4_SCORES, .has_table = true),
        ROUTING("of_pro", 384, 6, V4_SCORES, .has_bias = true),
        ROUTING("among_the_most_experts", LKS_MAX_EXPERTS, LKS_MAX_CHOSEN_EXPERTS, V4_SCORES),
    };
    return cmocka_run_group_tests_name("routing", tests, NULL, NULL);
}
