/* Hyper-connections. A row's results are the collapsed operand, the mean of the streams and the new streams.
 */
#include "tests/kernels/batches.h"

#define MEAN_GAP 5 /* floats between the rows of the means */

typedef struct {
    uint32_t dim, iterations, n_rows, n_large_rows;
    float eps, base_spread;
    bool is_head;
} stream_case;

typedef struct {
    test_rig rig;
    lks_mixer host, mixer;
    const float *host_streams, *host_added;
    float *streams, *added, *operand, *means;
    float *room; /* in host memory, for the widest output */
    lks_matmul viewer;
} stream_pass;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const stream_pass *pass = model;
    const lks_backend *backend = pass->rig.backend;
    const uint32_t dim = pass->mixer.dim;
    backend->collapse_streams(pass->rig.device, pass->streams, &pass->mixer);
    backend->matmul(pass->rig.device, pass->operand, &pass->viewer);
    if (pass->mixer.is_head)
        return;
    backend->average_streams(pass->rig.device, pass->means, dim + MEAN_GAP, pass->streams, dim);
    backend->expand_streams(pass->rig.device, pass->streams, pass->added, dim);
}

static size_t result_width(const lks_mixer *mixer) {
    return (size_t)(mixer->is_head ? 1 : 2 + LKS_STREAMS) * mixer->dim;
}

static void collect(stream_pass *pass, const float *device, size_t stride, size_t width, uint32_t n_rows,
                    float *results) {
    rig_read_guarded(&pass->rig, pass->room, device, n_rows * stride);
    for (size_t row = 0; row < n_rows; row++) {
        memcpy(results + row * result_width(&pass->mixer), pass->room + row * stride, width * sizeof(float));
        expect_poison(pass->room + row * stride + width, (stride - width) * sizeof(float), "between rows");
    }
}

/* A head finds its rows backwards, after one that it does not want. */
static void run_head(void *subject, uint32_t first, uint32_t count, float *results) {
    stream_pass *pass = subject;
    const size_t dim = pass->mixer.dim, width = LKS_STREAMS * dim;
    uint32_t output_rows[RIG_MAX_ROWS];
    rig_write(&pass->rig, pass->streams, NULL, width);
    for (uint32_t i = 0; i < count; i++) {
        output_rows[i] = count - i;
        rig_write(&pass->rig, pass->streams + output_rows[i] * width,
                  pass->host_streams + (first + i) * width, width);
    }
    rig_write(&pass->rig, pass->operand, NULL, count * dim + RIG_GUARD);
    rig_run(&pass->rig, (lks_step){.n_rows = count + 1, .output_rows = output_rows, .n_outputs = count},
            issue, pass, NULL);
    collect(pass, pass->operand, dim, dim, count, results);
}

static void run_layer(void *subject, uint32_t first, uint32_t count, float *results) {
    stream_pass *pass = subject;
    test_rig *rig = &pass->rig;
    const size_t dim = pass->mixer.dim, width = LKS_STREAMS * dim;
    rig_write(rig, pass->streams, pass->host_streams + first * width, count * width);
    rig_write(rig, pass->streams + count * width, NULL, RIG_GUARD);
    rig_write(rig, pass->added, pass->host_added + first * dim, count * dim);
    rig_write(rig, pass->operand, NULL, count * dim + RIG_GUARD);
    rig_write(rig, pass->means, NULL, count * (dim + MEAN_GAP) + RIG_GUARD);
    rig_run(rig, (lks_step){.n_rows = count}, issue, pass, NULL);
    collect(pass, pass->operand, dim, dim, count, results);
    collect(pass, pass->means, dim + MEAN_GAP, dim, count, results + dim);
    collect(pass, pass->streams, width, width, count, results + 2 * dim);
}

typedef struct {
    double pre[LKS_STREAMS], post[LKS_STREAMS], carry[LKS_STREAMS][LKS_STREAMS];
} exact_gates;

static void normalize(exact_gates *gates, bool by_column, double eps) {
    for (size_t line = 0; line < LKS_STREAMS; line++) {
        double sum = eps;
        for (size_t i = 0; i < LKS_STREAMS; i++)
            sum += by_column ? gates->carry[i][line] : gates->carry[line][i];
        for (size_t i = 0; i < LKS_STREAMS; i++)
            *(by_column ? &gates->carry[i][line] : &gates->carry[line][i]) /= sum;
    }
}

static exact_gates find_gates(const lks_mixer *mixer, const float *x) {
    const size_t width = (size_t)LKS_STREAMS * mixer->dim;
    double squares = 0, logits[LKS_STREAM_GATES] = {0};
    for (size_t i = 0; i < width; i++)
        squares += (double)x[i] * x[i];
    for (size_t g = 0; g < (mixer->is_head ? LKS_STREAMS : LKS_STREAM_GATES); g++) {
        double sum = 0;
        for (size_t i = 0; i < width; i++)
            sum += (double)mixer->projection[g * width + i] * x[i];
        sum /= sqrt(squares / (double)width + mixer->norm_eps);
        logits[g] = mixer->scales[g < 4 ? 0 : g < 8 ? 1 : 2] * sum + mixer->base[g];
    }
    exact_gates gates;
    for (size_t j = 0; j < LKS_STREAMS; j++) {
        gates.pre[j] = 1 / (1 + exp(-logits[j])) + mixer->eps;
        gates.post[j] = 2 / (1 + exp(-logits[4 + j]));
        const double *row = logits + 8 + 4 * j;
        for (size_t k = 0; k < LKS_STREAMS; k++)
            gates.carry[j][k] =
                exp(row[k]) / (exp(row[0]) + exp(row[1]) + exp(row[2]) + exp(row[3])) + mixer->eps;
    }
    for (uint32_t round = 0; round < mixer->iterations; round++) {
        if (round > 0)
            normalize(&gates, false, mixer->eps);
        normalize(&gates, true, mixer->eps);
    }
    return gates;
}

/* A gate's logit is a long f32 sum. This bounds its error, and so the gate's relative error. */
#define GATE_ERROR 1e-4

static void check_collapsed(const stream_pass *pass, const exact_gates *gates, const float *x,
                            const float *got, size_t row) {
    const size_t dim = pass->host.dim;
    const char *what = rig_text("row %zu collapsed", row);
    double squares = 0;
    for (int is_checking = 0; is_checking < 2; is_checking++)
        for (size_t i = 0; i < dim; i++) {
            double sum = 0, magnitude = 0;
            for (size_t j = 0; j < LKS_STREAMS; j++) {
                sum += gates->pre[j] * x[j * dim + i];
                magnitude += gates->pre[j] * fabsf(x[j * dim + i]);
            }
            if (!is_checking) {
                squares += sum * sum;
                continue;
            }
            const double gain = pass->host.norm[i] / sqrt(squares / (double)dim + pass->host.norm_eps);
            expect_near(got[i], sum * gain,
                        (GATE_ERROR + (pass->rig.portable ? 0 : 0x1p-10)) * magnitude * gain, what, i);
        }
}

static void check_row(const stream_pass *pass, size_t row, const float *got) {
    const size_t dim = pass->host.dim;
    const float *x = pass->host_streams + row * LKS_STREAMS * dim, *added = pass->host_added + row * dim;
    const exact_gates gates = find_gates(&pass->host, x);
    check_collapsed(pass, &gates, x, got, row);
    for (size_t k = 0; k <= LKS_STREAMS && !pass->host.is_head; k++) {
        const bool is_mean = k == LKS_STREAMS;
        const char *what =
            is_mean ? rig_text("row %zu averaged", row) : rig_text("row %zu, new stream %zu", row, k);
        for (size_t i = 0; i < dim; i++) {
            double sum = is_mean ? 0 : gates.post[k] * added[i], magnitude = fabs(sum);
            for (size_t j = 0; j < LKS_STREAMS; j++) {
                const double term = (is_mean ? 0.25 : gates.carry[j][k]) * x[j * dim + i];
                sum += term;
                magnitude += fabs(term);
            }
            expect_near(got[(is_mean ? 1 : 2 + k) * dim + i], sum,
                        (is_mean ? 0x1p-22 : GATE_ERROR) * magnitude + 1e-30, what, i);
        }
    }
}

static void divide_line(float *line, size_t stride, float eps) {
    const float sum =
        portable_halve((float[]){line[0], line[stride], line[2 * stride], line[3 * stride]}, 4) + eps;
    for (size_t i = 0; i < 4; i++)
        line[i * stride] /= sum;
}

static void portable_gates(const lks_mixer *mixer, const float *x, float *gates) {
    const size_t dim = mixer->dim;
    for (size_t g = 0; g < (mixer->is_head ? LKS_STREAMS : LKS_STREAM_GATES); g++) {
        float sum = 0, squares = 0;
        for (size_t j = 0; j < LKS_STREAMS; j++) {
            sum += portable_dot(mixer->projection + (g * LKS_STREAMS + j) * dim, x + j * dim, dim);
            squares += portable_dot(x + j * dim, x + j * dim, dim);
        }
        const float z = fmaf(sum * (1 / sqrtf(squares / (float)(4 * dim) + mixer->norm_eps)),
                             mixer->scales[g < 8 ? g / 4 : 2], mixer->base[g]);
        gates[g] = g < 4 ? lks_sigmoid(z) + mixer->eps : g < 8 ? 2 * lks_sigmoid(z) : z;
    }
    for (float *row = gates + 8; row < gates + LKS_STREAM_GATES; row += 4) {
        const float top = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
        for (size_t k = 0; k < 4; k++)
            row[k] = lks_exp2((row[k] - top) * LKS_LOG2E);
        divide_line(row, 1, 0);
        for (size_t k = 0; k < 4; k++)
            row[k] += mixer->eps;
    }
    for (size_t round = 1; round < (size_t)2 * mixer->iterations; round++)
        for (size_t line = 0; line < 4; line++)
            divide_line(gates + 8 + (round % 2 ? line : 4 * line), round % 2 ? 4 : 1, mixer->eps);
}

static void check_formulas(const stream_pass *pass, size_t row, const float *got) {
    const size_t dim = pass->host.dim;
    const float *x = pass->host_streams + row * LKS_STREAMS * dim;
    float gates[LKS_STREAM_GATES] = {0}, *want = pass->room;
    portable_gates(&pass->host, x, gates);
    for (size_t i = 0; i < dim; i++) {
        want[i] = 0;
        for (size_t j = 0; j < LKS_STREAMS; j++)
            want[i] = fmaf(gates[j], x[j * dim + i], want[i]);
        want[dim + i] = (x[i] + x[dim + i] + x[2 * dim + i] + x[3 * dim + i]) / 4;
        for (size_t k = 0; k < LKS_STREAMS; k++) {
            float *sum = &want[(2 + k) * dim + i];
            *sum = gates[4 + k] * pass->host_added[row * dim + i];
            for (size_t j = 0; j < LKS_STREAMS; j++)
                *sum = fmaf(gates[8 + 4 * j + k], x[j * dim + i], *sum);
        }
    }
    portable_rms_norm(want, want, pass->host.norm, dim, pass->host.norm_eps);
    const char *what = rig_text("row %zu by the formulas", row);
    for (size_t i = 0; i < result_width(&pass->host); i++)
        expect_near(got[i], want[i], 0.0, what, i);
}

/* Rows are in turn ordinary, huge, small enough for the norms' eps to count, and zero. */
static void make_inputs(stream_pass *pass, const stream_case *shape, uint32_t n_rows) {
    static const float row_scales[] = {1, 1e5f, 1e-3f, 3, 0}, scales[] = {0.7f, -1.1f, 1.6f};
    test_rig *rig = &pass->rig;
    const size_t dim = shape->dim, width = LKS_STREAMS * dim,
                 n_gates = shape->is_head ? LKS_STREAMS : LKS_STREAM_GATES;
    float *streams = rig_randoms(rig, n_rows * width, 0, 1);
    for (size_t i = 0; i < n_rows * width; i++)
        streams[i] *= row_scales[i / width % COUNT(row_scales)];
    pass->host_streams = streams;
    pass->host_added = rig_randoms(rig, n_rows * dim, 0, 1);
    pass->mixer = pass->host =
        (lks_mixer){.projection = rig_randoms(rig, n_gates * width, 0, 2 / sqrtf((float)width)),
                    .base = rig_randoms(rig, n_gates, 0, shape->base_spread),
                    .scales = scales,
                    .norm = rig_randoms(rig, dim, 1, 0.5f),
                    .dim = shape->dim,
                    .iterations = shape->iterations,
                    .eps = shape->eps,
                    .norm_eps = 2e-6f,
                    .is_head = shape->is_head};
    pass->mixer.projection = rig_upload(rig, pass->host.projection, n_gates * width);
    pass->mixer.base = rig_upload(rig, pass->host.base, n_gates);
    pass->mixer.scales = rig_upload(rig, scales, shape->is_head ? 1 : COUNT(scales));
    pass->mixer.norm = rig_upload(rig, pass->host.norm, dim);
}

static void test_streams(void **state) {
    const stream_case *shape = *state;
    const uint32_t n_rows = rig_size(shape->n_rows, shape->n_large_rows);
    const size_t dim = shape->dim, room = (n_rows + 1) * (LKS_STREAMS * dim + MEAN_GAP) + RIG_GUARD;
    stream_pass pass;
    test_rig *rig = &pass.rig;
    rig_open(rig, (lks_limits){.max_rows = n_rows + 1,
                               .max_outputs = n_rows,
                               .max_cols = shape->dim,
                               .stream_dim = shape->dim});
    make_inputs(&pass, shape, n_rows);
    pass.streams = rig_upload(rig, NULL, room);
    pass.added = rig_upload(rig, NULL, n_rows * dim);
    pass.operand = rig_upload(rig, NULL, n_rows * dim + RIG_GUARD);
    pass.means = rig_upload(rig, NULL, n_rows * (dim + MEAN_GAP) + RIG_GUARD);
    pass.room = rig_take(rig, room, sizeof(float));
    pass.viewer = rig_viewer(rig, shape->dim);
    const batched_rows rows = {rig, n_rows, result_width(&pass.host), shape->is_head ? run_head : run_layer,
                               &pass};
    const float *results = run_whole_batch(&rows);
    for (size_t row = 0; row < n_rows; row++) {
        check_row(&pass, row, results + row * rows.width);
        if (rig->portable)
            check_formulas(&pass, row, results + row * rows.width);
    }
    expect_same_in_any_batch(&rows, results);
    rig_close(rig);
}

#define STREAMS(title, ...) RIG_CASE("test_streams_" title, test_streams, stream_case, __VA_ARGS__)

int run_stream_tests(void) {
    const struct CMUnitTest tests[] = {
        STREAMS("sweep_matches_the_reference", 132, 20, 140, 300, 1e-6f, 1, false),
        STREAMS("head_sweep_matches_the_reference", 132, 20, 140, 300, 1e-2f, 1, true),
        STREAMS("with_one_iteration_match_the_reference", 36, 1, 9, 70, 1e-2f, 1, false),
        STREAMS("with_a_large_eps_match_the_reference", 12, 3, 9, 70, 3e-2f, 3, false),
        STREAMS("with_saturated_gates_match_the_reference", 64, 20, 9, 70, 1e-6f, 100, false),
        STREAMS("of_flash", 4096, 20, 19, 300, 1e-6f, 1, false),
        STREAMS("of_pro", 7168, 20, 5, 300, 1e-6f, 1, false),
        STREAMS("head_of_flash", 4096, 20, 5, 140, 1e-6f, 1, true),
        STREAMS("head_of_pro", 7168, 20, 5, 140, 1e-6f, 1, true),
    };
    return cmocka_run_group_tests_name("streams", tests, NULL, NULL);
}
