/* The FP8 and FP4 roundings, bit for bit: by themselves, and as a compressor stores them. */
#include "kernels/rounding.h"
#include "tests/kernels/rig.h"
#include "tests/kernels/small_floats.h"

/* Rows this small leave a norm with an eps of 1 nothing to do but apply its weight. */
#define SHRINK 0x1p-50f
#define DIM LKS_MAX_LATENT_DIM
#define ROWS 400

static float largest_number(const small_float *format) {
    return (float)small_float_value(format, format->n_codes - 1);
}

static float nudged(float x, int ulps) {
    return x == 0 ? 0 : lks_f32_from_bits(lks_f32_bits(x) + (uint32_t)ulps);
}

/* Every number of the format and every tie between two, each with the floats on either side, of both signs.
 */
static int count_edges(const small_float *format) {
    return 6 * (2 * format->n_codes - 1);
}

static float edge(const small_float *format, int index) {
    const int half_code = index / 6;
    const double value =
        (small_float_value(format, half_code / 2) + small_float_value(format, (half_code + 1) / 2)) / 2;
    return nudged((float)(index % 2 && value > 0 ? -value : value), index / 2 % 3 - 1);
}

static void check_value(const small_float *format, float x, float largest) {
    const float got = format == &e4m3 ? lks_round_latent(x, largest) : lks_round_index(x, largest);
    const float want = (float)round_small_float(format, x, largest);
    require(lks_f32_bits(got) == lks_f32_bits(want), "%s of %a under %a is %a, not %a", format->name, x,
            largest, got, want);
}

static void test_the_formats_have_their_published_numbers(void **state) {
    (void)state;
    static const double numbers[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    for (int code = 0; code < e2m1.n_codes; code++)
        assert_true(small_float_value(&e2m1, code) == numbers[code]);
    assert_true(small_float_value(&e4m3, 1) == 0x1p-9);
    assert_true(small_float_value(&e4m3, 8) == 0x1p-6);
    assert_true(small_float_value(&e4m3, 0x38) == 1);
    assert_true(largest_number(&e4m3) == 448);
}

static void test_rounding_at_every_edge_and_scale(void **state) {
    const small_float *format = *(const small_float **)*state;
    for (int exponent = -135; exponent <= 118; exponent++)
        for (int ulps = -1; ulps <= 1; ulps++) {
            const float largest = nudged(ldexpf(largest_number(format), exponent), ulps);
            for (int i = 0; i < count_edges(format); i++)
                check_value(format, fmaxf(-largest, fminf(ldexpf(edge(format, i), exponent), largest)),
                            largest);
        }
    check_value(format, 0.0f, 0.0f);
    check_value(format, -0.0f, 0.0f);
    test_rig seed = {0};
    for (int i = 0; i < 100000; i++) {
        const float largest = ldexpf(1.5f + rig_uniform(&seed) / 2, i % 80 - 50);
        check_value(format, ldexpf(largest * rig_uniform(&seed), -(i % 19)), largest);
    }
}

typedef struct {
    test_rig rig;
    lks_latent_form form;
    lks_compressor compressor;
} storing_pass;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const storing_pass *pass = model;
    pass->rig.backend->compress(pass->rig.device, &pass->form, &pass->compressor, 1);
}

/* RoPE, with frequencies of 0, changes nothing either. */
static void check_stored(const float *x, const float *want, uint32_t dim, uint32_t rotated_dim,
                         bool is_index) {
    const size_t count = (size_t)ROWS * dim;
    storing_pass pass;
    test_rig *rig = &pass.rig;
    rig_open(rig, (lks_limits){.max_rows = ROWS, .latent = {.n_heads = 1, .dim = dim}});
    rig_attach_poisoned_pages(rig, 16, 1);
    rig_attach_poisoned_state(
        rig, (lks_state_room){.seat_bytes = 16, .n_seats = 1, .checkpoint_bytes = 16, .n_checkpoints = 1});
    float *rows = rig_take(rig, count, sizeof *rows);
    for (size_t i = 0; i < count; i++)
        rows[i] = x[i] * SHRINK;
    pass.form =
        (lks_latent_form){rig_upload(rig, rig_take(rig, dim, sizeof(float)), dim), rotated_dim, 1.0f, true};
    pass.compressor = (lks_compressor){.ratio = 1,
                                       .dim = dim,
                                       .source = {.fresh = {rig_upload(rig, rows, count), dim}, .width = dim},
                                       .norm = rig_upload(rig, rig_randoms(rig, dim, 1 / SHRINK, 0), dim),
                                       .is_index = is_index,
                                       .window_rows = rig_upload(rig, NULL, count / 2 + RIG_GUARD)};
    for (int plain = 0; plain < 2; plain++) {
        rig->path.plain = plain;
        rig_write(rig, pass.compressor.window_rows, NULL, count / 2);
        rig_run(rig, (lks_step){.n_rows = ROWS}, issue, &pass, NULL);
        rig_read_guarded(rig, rows, pass.compressor.window_rows, count / 2);
        for (size_t i = 0; i < count; i++) {
            uint16_t got;
            memcpy(&got, (const uint8_t *)rows + i * sizeof got, sizeof got);
            require(got == lks_f32_to_f16(want[i]),
                    "%u wide, %u turned, plain %d: [%zu][%zu], from %a, is %a, not %a", dim, rotated_dim,
                    plain, i / dim, i % dim, x[i], lks_f16_to_f32(got), want[i]);
        }
    }
    rig_close(rig);
}

/* Each group has a scale of its own, from below the floor to the top of f16, and its largest value anywhere.
 */
static void test_sweep_of_stored_fp8_matches_the_reference(void **state) {
    (void)state;
    static const uint32_t shapes[][2] = {{DIM, 64}, {128, 64}, {192, 22}, {64, 0}};
    static float x[ROWS * DIM], want[ROWS * DIM];
    test_rig seed = {0};
    for (size_t first = 0; first < COUNT(x); first += e4m3.group) {
        const int exponent = (int)(rig_random(&seed) % 33) - 26;
        for (size_t i = first; i < first + e4m3.group; i++)
            x[i] = ldexpf(edge(&e4m3, (int)(i % (size_t)(count_edges(&e4m3) - 6))), exponent);
        x[first + rig_random(&seed) % e4m3.group] =
            nudged(ldexpf(-448, exponent), (int)(rig_random(&seed) % 3) - 1);
    }
    memset(x + DIM, 0, DIM * sizeof *x);
    for (size_t s = 0; s < COUNT(shapes); s++) {
        const uint32_t dim = shapes[s][0], rotated_dim = shapes[s][1];
        memcpy(want, x, sizeof x);
        for (size_t row = 0; row < ROWS; row++)
            round_groups(&e4m3, want + row * dim, dim - rotated_dim);
        check_stored(x, want, dim, rotated_dim, false);
    }
}

/* The butterflies are exact on whole numbers, and on a single value, which can so be aimed at an edge. */
static void test_sweep_of_stored_fp4_matches_the_reference(void **state) {
    (void)state;
    static const float targets[] = {3, 3.5f, 5, 6};
    static float x[ROWS][LKS_INDEX_DIM], want[ROWS][LKS_INDEX_DIM];
    const float gain = (float)sqrt(1.0 / LKS_INDEX_DIM);
    test_rig seed = {0};
    for (int row = 0; row < ROWS; row++) {
        const int exponent = (int)(rig_random(&seed) % 16) - 14;
        double sums[LKS_INDEX_DIM];
        for (size_t i = 0; i < LKS_INDEX_DIM; i++) {
            const float single = nudged(targets[row % 4] / gain, row / 4 % 5 - 2);
            const int whole = (int)(rig_random(&seed) % 2001) - 1000;
            sums[i] = x[row][i] = ldexpf(row >= LKS_INDEX_DIM ? (float)(row > LKS_INDEX_DIM ? whole : 0)
                                         : i == (size_t)row   ? single
                                                              : 0,
                                         exponent);
        }
        exact_hadamard(sums);
        for (size_t i = 0; i < LKS_INDEX_DIM; i++)
            want[row][i] = (float)sums[i] * gain;
        round_groups(&e2m1, want[row], LKS_INDEX_DIM);
    }
    check_stored((const float *)x, (const float *)want, LKS_INDEX_DIM, 64, true);
}

int run_rounding_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_formats_have_their_published_numbers),
        RIG_CASE("test_fp8_at_every_edge_and_scale", test_rounding_at_every_edge_and_scale,
                 const small_float *, &e4m3),
        RIG_CASE("test_fp4_at_every_edge_and_scale", test_rounding_at_every_edge_and_scale,
                 const small_float *, &e2m1),
        cmocka_unit_test(test_sweep_of_stored_fp8_matches_the_reference),
        cmocka_unit_test(test_sweep_of_stored_fp4_matches_the_reference),
    };
    return cmocka_run_group_tests_name("rounding", tests, NULL, NULL);
}
