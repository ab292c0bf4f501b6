/* usage: test_mla_DEVICE [PATTERN [INDEX]]. Each case is compared with the definition in every math, and bit
 * for bit between a math's paths. The small ones are quick enough to emulate. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/mla/trial.h"

#include <cmocka.h>

#define SKIP 77
#define LEAST_DECIBELS 40

static const char *const names[N_OUTPUTS] = {"o", "lse", "dq", "dkv", "dsink"};
static place device;

static void expect_close(const outputs *wanted, const outputs *got, const char *math) {
    for (size_t i = 0; i < N_OUTPUTS; i++) {
        double signal = 0, error = 0;
        for (size_t at = 0; at < got->counts[i]; at++) {
            const double want = wanted->values[i][at], value = got->values[i][at];
            signal += isfinite(want) ? want * want : 0;
            error += want == value ? 0 : (want - value) * (want - value);
        }
        if (!(error <= signal * pow(10, -LEAST_DECIBELS / 10.0)))
            fail_msg("%s: %s has %.1f dB", math, names[i], 10 * log10(signal / error));
    }
}

static void expect_same(const outputs *wanted, const inputs *in, settings with, const char *path) {
    outputs got;
    assert_true(run_passes(in, with, &got));
    for (size_t i = 0; i < N_OUTPUTS; i++)
        for (size_t at = 0; at < got.counts[i]; at++)
            if (lks_f32_bits(wanted->values[i][at]) != lks_f32_bits(got.values[i][at]))
                fail_msg("%s: %s[%zu] is %a, not %a", path, names[i], at, got.values[i][at],
                         wanted->values[i][at]);
    free_outputs(&got);
}

/* Frees the inputs. The second run of each math has batches of one token, or with `bytes` of a few. */
static void try_with(inputs in, size_t bytes) {
    outputs wanted = reference(&in), got;
    assert_true(run_passes(&in, (settings){.on = &host, .threads = 3}, &got));
    expect_close(&wanted, &got, "the CPU");
    expect_same(&got, &in, (settings){&device, LOCKSTEP_MLA_PORTABLE, true, 1, bytes}, "portable");
    free_outputs(&got);
    if (run_passes(&in, (settings){.on = &device, .math = LOCKSTEP_MLA_TENSOR}, &got)) {
        expect_close(&wanted, &got, "tensor");
        expect_same(&got, &in, (settings){&device, LOCKSTEP_MLA_TENSOR, true, 0, bytes}, "plain tensor");
    }
    free_outputs(&got);
    free_outputs(&wanted);
    free_inputs(&in);
}

static void try(inputs in) {
    try_with(in, 1);
}

static void fill_slots(inputs *in, size_t token, size_t first, size_t end, int32_t index) {
    for (size_t slot = first; slot < end; slot++)
        in->indices[token * in->is.topk + slot] = index;
}

static void test_small_odd_sizes(void **state) {
    (void)state;
    try(make_inputs((shape){3, 19, 300, 70, 576, true, true}));
    try(make_inputs((shape){12, 1, 5, 3, 512, false, false}));
    try(make_inputs((shape){1, 70, 9, 40, 512, true, false}));
}

static void test_small_masked_tiles_and_rows(void **state) {
    (void)state;
    for (int has_sink = 0; has_sink < 2; has_sink++) {
        inputs in = make_inputs((shape){5, 17, 40, 320, 512, has_sink, false});
        fill_slots(&in, 0, 0, 64, -1);
        fill_slots(&in, 1, 0, 320, -1);
        fill_slots(&in, 2, 0, 300, -1);
        fill_slots(&in, 3, 64, 320, -1);
        fill_slots(&in, 4, 64, 192, -1);
        try(in);
    }
}

static void test_small_empty_arrays(void **state) {
    (void)state;
    try(make_inputs((shape){0, 32, 4, 64, 512, true, false}));
    try(make_inputs((shape){2, 32, 0, 64, 576, true, true}));
    try(make_inputs((shape){2, 32, 4, 0, 512, false, true}));
}

static void test_small_indices_that_name_no_row(void **state) {
    (void)state;
    static const int32_t wild[] = {256, 257, INT32_MAX, -2, INT32_MIN, 65536};
    inputs in = make_inputs((shape){2, 16, 256, 64, 576, true, false});
    for (size_t i = 0; i < 2 * in.is.topk; i += 3)
        in.indices[i] = wild[draw(sizeof wild / sizeof *wild)];
    try(in);
}

static void test_small_repeated_indices(void **state) {
    (void)state;
    inputs in = make_inputs((shape){3, 16, 3, 128, 512, true, false});
    fill_slots(&in, 1, 0, 127, 2);
    try_with(in, 0);
}

/* The first token is in no sequence, the second sequence has no token, and the last claims rows past kv. */
static void test_small_sequences(void **state) {
    (void)state;
    inputs in = make_inputs((shape){8, 16, 30, 64, 512, true, false});
    in.n_sequences = 4;
    in.token_starts = (const int32_t[]){1, 3, 3, 4, 7};
    in.kv_starts = (const int32_t[]){0, 9, 12, 20, 1000};
    try_with(in, 0);
}

static void test_small_wild_starts_stay_within_kv(void **state) {
    (void)state;
    static const int32_t wild[] = {INT32_MIN, -1, 0, 2, 5, 9, INT32_MAX};
    inputs in = make_inputs((shape){4, 2, 6, 8, 512, true, false});
    int32_t starts[2][4];
    in.n_sequences = 3, in.token_starts = starts[0], in.kv_starts = starts[1];
    for (int round = 0; round < 6; round++) {
        for (size_t i = 0; i < 8; i++)
            starts[i / 4][i % 4] = wild[draw(sizeof wild / sizeof *wild)];
        outputs got;
        assert_true(run_passes(&in, (settings){.on = &host}, &got));
        expect_same(&got, &in, (settings){.on = &device, .math = LOCKSTEP_MLA_PORTABLE}, "portable");
        for (size_t at = 0; at < got.counts[DKV]; at++)
            assert_true(isfinite(got.values[DKV][at]));
        free_outputs(&got);
    }
    free_inputs(&in);
}

/* One column moves all of a head's scores by about 900. */
static void test_small_huge_scores(void **state) {
    (void)state;
    inputs in = make_inputs((shape){2, 18, 50, 100, 512, false, false});
    for (size_t row = 0; row < in.is.rows; row++)
        in.kv[row * DIM] = lks_f32_to_bf16(1.0f);
    for (size_t head = 0; head < in.is.tokens * in.is.heads; head++)
        in.q[head * DIM] = lks_f32_to_bf16(head % 2 ? 20000.0f : -20000.0f);
    try(in);
}

static void test_small_nan_is_not_hidden(void **state) {
    (void)state;
    inputs in = make_inputs((shape){2, 32, 9, 64, 512, true, false});
    in.q[5 * DIM + 77] = lks_f32_to_bf16(NAN);
    for (lockstep_mla_math math = LOCKSTEP_MLA_FASTEST; math <= LOCKSTEP_MLA_PORTABLE; math++) {
        outputs got;
        assert_true(run_passes(&in, (settings){.on = &device, .math = math}, &got));
        for (size_t head = 0; head < got.counts[LSE]; head++)
            assert_true(isfinite(got.values[LSE][head]) == (head != 5) &&
                        isfinite(got.values[O][head * DIM]) == (head != 5) &&
                        isfinite(got.values[DQ][head * DIM]) == (head != 5));
        free_outputs(&got);
    }
    free_inputs(&in);
}

/* Its sort takes several blocks, and a row's partials come from several batches. */
static void test_small_batches_of_many_slots(void **state) {
    (void)state;
    try_with(make_inputs((shape){7, 6, 600, 576, 512, true, false}), 5 << 20);
}

static void test_flash_and_pro_with_topk_384(void **state) {
    (void)state;
    try(make_inputs((shape){3, 64, 500, 384, 576, true, false}));
    try(make_inputs((shape){2, 128, 500, 384, 512, true, true}));
}

/* A GPU's blocks then take several items each, some of them with an empty first or last tile. */
static void test_more_tokens_than_blocks(void **state) {
    (void)state;
    inputs in = make_inputs((shape){290, 17, 100, 70, 512, true, false});
    for (size_t token = 0; token < in.is.tokens; token += 1 + draw(3))
        fill_slots(&in, token, draw(2) ? 0 : 64, draw(2) ? 64 : 70, -1);
    try_with(in, 30 << 20);
}

/* sm_90a keeps a token's heads in shared memory, up to 128 of them. With one tile, its warpgroups take every
 * other item. */
static void test_heads_around_what_a_block_holds(void **state) {
    (void)state;
    try_with(make_inputs((shape){140, 65, 50, 9, 512, true, false}), 0);
    try(make_inputs((shape){2, 129, 50, 130, 512, true, false}));
}

static void test_rows_past_16_bits(void **state) {
    (void)state;
    inputs in = make_inputs((shape){4, 1, 65600, 64, 512, false, false});
    for (size_t i = 0; i < in.is.tokens * in.is.topk; i += 2)
        in.indices[i] = (int32_t)(draw(2) * 65536 + draw(8));
    try_with(in, 0);
}

int main(int argc, char **argv) {
    if (!open_place(&device, argc > 2 ? (int)strtol(argv[2], NULL, 10) : 0)) {
        puts("skipped: there is no such device");
        return SKIP;
    }
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_small_odd_sizes),
        cmocka_unit_test(test_small_masked_tiles_and_rows),
        cmocka_unit_test(test_small_empty_arrays),
        cmocka_unit_test(test_small_indices_that_name_no_row),
        cmocka_unit_test(test_small_repeated_indices),
        cmocka_unit_test(test_small_sequences),
        cmocka_unit_test(test_small_wild_starts_stay_within_kv),
        cmocka_unit_test(test_small_huge_scores),
        cmocka_unit_test(test_small_nan_is_not_hidden),
        cmocka_unit_test(test_small_batches_of_many_slots),
        cmocka_unit_test(test_flash_and_pro_with_topk_384),
        cmocka_unit_test(test_more_tokens_than_blocks),
        cmocka_unit_test(test_heads_around_what_a_block_holds),
        cmocka_unit_test(test_rows_past_16_bits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
