/* Gated DeltaNet against the formulas of docs/arithmetic.md, on every course. Both arithmetics share them. */
#include "tests/kernels/courses.h"
#include "tests/kernels/weights.h"

#define MAX_ROWS 300
#define EPS 1e-6f
#define OFFSET 32 /* of the layer in a seat and a checkpoint */

typedef struct {
    lks_recurrent_shape shape;
    uint32_t end;
    bool is_brief;
} recurrence_case;

typedef struct {
    test_rig rig;
    track way;
    lks_recurrence on_host, op;
    lks_recurrent_sizes sizes;
    lks_matmul viewer;
    float *projected, *y, *host;
    float *outputs, *gated, *saved; /* as they should be, by position and by checkpoint */
} recurrent_layer;

static float input(uint32_t position, size_t col) {
    return 2 * course_input((course_row){.position = position}, col);
}

static float chained_dot(const float *a, const float *b, size_t dim) {
    float sums[LKS_RECURRENT_CHAINS] = {0};
    for (size_t i = 0; i < dim; i++)
        sums[i % COUNT(sums)] = fmaf(a[i], b[i], sums[i % COUNT(sums)]);
    return portable_halve(sums, COUNT(sums)) + 0.0f;
}

static void mix(const recurrent_layer *layer, uint32_t position, float *mixed) {
    const lks_recurrent_shape shape = layer->op.shape;
    for (size_t col = 0; col < layer->sizes.conv_cols; col++) {
        float sum = 0;
        for (uint32_t tap = 0; tap < shape.conv_taps; tap++)
            if (position + tap + 1 >= shape.conv_taps)
                sum = fmaf(layer->on_host.conv[col * shape.conv_taps + tap],
                           input(position + tap + 1 - shape.conv_taps, col), sum);
        mixed[col] = lks_swiglu(sum, 1);
    }
    for (uint32_t head = 0; head < 2 * shape.n_key_heads; head++, mixed += shape.key_dim) {
        float gain = 1 / sqrtf(portable_dot(mixed, mixed, shape.key_dim) + 1e-6f);
        gain = head < shape.n_key_heads ? gain / sqrtf((float)shape.key_dim) : gain;
        for (size_t i = 0; i < shape.key_dim; i++)
            mixed[i] *= gain;
    }
}

static void advance(recurrent_layer *layer, uint32_t position, size_t head, const float *mixed,
                    float *matrix) {
    const lks_recurrent_shape shape = layer->op.shape;
    const lks_recurrent_sizes *sizes = &layer->sizes;
    const size_t key_head =
        shape.is_tiled ? head % shape.n_key_heads : head * shape.n_key_heads / shape.n_heads;
    const size_t first = head * shape.value_dim, logits = sizes->conv_cols + sizes->value_cols + head;
    const float *query = mixed + key_head * shape.key_dim, *key = query + sizes->key_cols;
    const float step =
        lks_softplus(input(position, logits + shape.n_heads) + layer->on_host.step_biases[head]);
    const float decay = lks_exp2(layer->on_host.rates[head] * step * LKS_LOG2E);
    float *outputs = layer->outputs + (size_t)position * sizes->value_cols + first;
    float *gated = layer->gated + (outputs - layer->outputs);
    for (size_t j = 0; j < shape.value_dim; j++) {
        float *cells = matrix + (first + j) * shape.key_dim;
        for (size_t i = 0; i < shape.key_dim; i++)
            cells[i] *= decay;
        const float change =
            (mixed[(size_t)2 * sizes->key_cols + first + j] - chained_dot(cells, key, shape.key_dim)) *
            lks_sigmoid(input(position, logits));
        for (size_t i = 0; i < shape.key_dim; i++)
            cells[i] = fmaf(key[i], change, cells[i]);
        outputs[j] = chained_dot(cells, query, shape.key_dim);
    }
    portable_rms_norm(gated, outputs, layer->on_host.norm, shape.value_dim, EPS);
    for (size_t j = 0; j < shape.value_dim; j++)
        gated[j] = lks_swiglu(input(position, sizes->conv_cols + first + j), gated[j]);
}

static size_t matrix_floats(const recurrent_layer *layer) {
    return (size_t)layer->sizes.value_cols * layer->op.shape.key_dim;
}

static void work_out_results(recurrent_layer *layer) {
    test_rig *rig = &layer->rig;
    const size_t end = layer->way.end, count = matrix_floats(layer);
    float *mixed = rig_take(rig, layer->sizes.conv_cols, sizeof(float));
    float *matrix = rig_take(rig, count, sizeof(float));
    layer->outputs = rig_take(rig, end * layer->sizes.value_cols, sizeof(float));
    layer->gated = rig_take(rig, end * layer->sizes.value_cols, sizeof(float));
    layer->saved = rig_take(rig, (end / LKS_KV_CHECKPOINT_ROWS + 1) * count, sizeof(float));
    for (uint32_t position = 0; position < end; position++) {
        mix(layer, position, mixed);
        for (size_t head = 0; head < layer->op.shape.n_heads; head++)
            advance(layer, position, head, mixed, matrix);
        if ((position + 1) % LKS_KV_CHECKPOINT_ROWS == 0)
            memcpy(layer->saved + (position + 1) / LKS_KV_CHECKPOINT_ROWS * count, matrix,
                   count * sizeof *matrix);
    }
}

static void issue(void *model, const lks_step *step) {
    (void)step;
    const recurrent_layer *layer = model;
    layer->rig.backend->recur(layer->rig.device, &layer->op);
    layer->rig.backend->matmul(layer->rig.device, layer->y, &layer->viewer);
}

static void check_operand(const recurrent_layer *layer, const float *got, const float *want,
                          const char *what) {
    const float largest = largest_magnitude(want, layer->sizes.value_cols);
    for (size_t col = 0; col < layer->sizes.value_cols; col++)
        expect_near(got[col], want[col], layer->rig.portable ? 0 : 1e-3 * largest, what, col);
}

static void take_step(void *subject, lks_step step, const course_row *rows, const char *what) {
    recurrent_layer *layer = subject;
    const size_t stride = layer->sizes.row_cols, cols = layer->sizes.value_cols;
    for (size_t i = 0; i < step.n_rows * stride; i++)
        layer->host[i] = 2 * course_input(rows[i / stride], i % stride);
    rig_write(&layer->rig, layer->projected, layer->host, step.n_rows * stride);
    rig_write(&layer->rig, layer->op.work, NULL, step.n_rows * stride + RIG_GUARD);
    rig_run(&layer->rig, step, issue, layer, NULL);
    rig_read_guarded(&layer->rig, layer->host, layer->op.work, step.n_rows * stride);
    for (size_t i = 0; i < step.n_rows; i++)
        if (!rows[i].is_decoy)
            expect_same_bits(layer->host + (i + 1) * stride - cols, layer->outputs + rows[i].position * cols,
                             cols, what);
    rig_read(&layer->rig, layer->host, layer->y, step.n_rows * cols);
    for (size_t i = 0; i < step.n_rows; i++)
        if (!rows[i].is_decoy)
            check_operand(layer, layer->host + i * cols, layer->gated + rows[i].position * cols, what);
    for (const lks_span *span = step.spans; span < step.spans + step.n_spans; rows += span++->n_rows) {
        if (!span->state.save_at || rows->is_decoy)
            continue;
        rig_copy_checkpoint(&layer->rig, span->state.to, true);
        expect_same_bits((const float *)(rig_checkpoint(&layer->rig, span->state.to) + OFFSET),
                         layer->saved + span->state.save_at / LKS_KV_CHECKPOINT_ROWS * matrix_floats(layer),
                         matrix_floats(layer), rig_text("%s: the saved matrices", what));
    }
}

static const float *draw_weights(test_rig *rig, const float **host, size_t count, float middle,
                                 float spread) {
    return rig_upload(rig, *host = rig_randoms(rig, count, middle, spread), count);
}

static void test_recurrence(void **state) {
    const recurrence_case *given = *state;
    const lks_recurrent_shape shape = given->shape;
    recurrent_layer layer = {.sizes = lks_size_recurrence(shape)};
    test_rig *rig = &layer.rig;
    lks_recurrence *host = &layer.on_host;
    const size_t count = (size_t)MAX_ROWS * layer.sizes.row_cols;
    rig_open(rig, (lks_limits){.max_rows = MAX_ROWS, .max_cols = layer.sizes.value_cols});
    layer.way = (track){
        .rig = rig, .end = given->end, .max_rows = MAX_ROWS, .take_step = take_step, .subject = &layer};
    layer.op =
        (lks_recurrence){.shape = shape, .norm_eps = EPS, .seat_offset = OFFSET, .checkpoint_offset = OFFSET};
    layer.op.projected = layer.projected = rig_upload(rig, NULL, count);
    layer.op.work = rig_upload(rig, NULL, count + RIG_GUARD);
    layer.op.conv = draw_weights(rig, &host->conv, (size_t)layer.sizes.conv_cols * shape.conv_taps, 0, 1);
    layer.op.rates = draw_weights(rig, &host->rates, shape.n_heads, -0.05f, 0.05f);
    layer.op.step_biases = draw_weights(rig, &host->step_biases, shape.n_heads, -2, 3);
    layer.op.norm = draw_weights(rig, &host->norm, shape.value_dim, 1, 0.5f);
    layer.y = rig_upload(rig, NULL, count);
    layer.host = rig_take(rig, count, sizeof(float));
    layer.viewer = rig_viewer(rig, layer.sizes.value_cols);
    work_out_results(&layer);
    /* A course fills its rings with NaN, and this one covers all the layer's state. */
    add_ring(&layer.way, (lks_ring){.width = (uint32_t)(layer.sizes.seat_bytes / sizeof(float) / 128 + 1),
                                    .reach = 128,
                                    .n_saved = 128});
    rig_attach_poisoned_pages(rig, 16, 1);
    attach_rings(&layer.way);
    run_course(&layer.way, &whole_course);
    for (const course *plan = other_courses; plan < other_courses + COUNT(other_courses); plan++)
        if (!given->is_brief || (plan->takes_back && plan->resumes && plan->n_sequences == 1))
            run_course(&layer.way, plan);
    rig_close(rig);
}

int run_recurrence_tests(void) {
    const struct CMUnitTest tests[] = {
        RIG_CASE("test_recurrence_of_odd_sizes_against_reference", test_recurrence, recurrence_case,
                 {1, 2, 24, 35, 3, false}, 140, true),
        RIG_CASE("test_recurrence_of_shared_keys", test_recurrence, recurrence_case, {2, 6, 16, 12, 4, false},
                 270, false),
        RIG_CASE("test_recurrence_of_tiled_keys", test_recurrence, recurrence_case, {2, 4, 8, 5, 4, true},
                 270, false),
        RIG_CASE("test_recurrence_without_a_convolution", test_recurrence, recurrence_case,
                 {1, 1, 8, 8, 1, true}, 140, false),
        RIG_CASE("test_recurrence_of_real_heads", test_recurrence, recurrence_case,
                 {rig_size(1, 16), rig_size(1, 48), 128, 128, 4, true}, 140, !rig_is_large),
    };
    return cmocka_run_group_tests_name("recurrence", tests, NULL, NULL);
}
