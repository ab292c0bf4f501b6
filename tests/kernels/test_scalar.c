/* kernels/scalar.h, and the fma for CPUs without one, against the C library. */
#include "kernels/cpu/isa/lanes.h"
#include "tests/kernels/rig.h"

static double ulp_of(double value) {
    return ldexp(1.0, ilogb(fmax(fabs(value), 0x1p-126)) - 23);
}

static void test_every_f16_widens_exactly_and_comes_back(void **state) {
    (void)state;
    for (uint32_t bits = 0; bits <= 0xFFFF; bits++) {
        int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
        float got = lks_f16_to_f32((uint16_t)bits);
        assert_int_equal(signbit(got) != 0, bits >> 15);
        if (exponent == 31) {
            assert_true(fraction ? isnan(got) : isinf(got));
            assert_int_equal(lks_f32_to_f16(got), fraction ? 0xFBFF : (bits & 0x8000) | 0x7BFF);
            continue;
        }
        double want = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
        expect_near(fabsf(got), want, 0.0, "f16", bits);
        assert_int_equal(lks_f32_to_f16(got), bits);
    }
}

static void test_f16_rounds_to_nearest_even_and_saturates(void **state) {
    (void)state;
    for (uint16_t below = 0; below < 0x7BFF; below++) {
        float tie = (lks_f16_to_f32(below) + lks_f16_to_f32(below + 1)) / 2;
        assert_int_equal(lks_f32_to_f16(tie), below + below % 2);
        assert_int_equal(lks_f32_to_f16(nextafterf(tie, 0)), below);
        assert_int_equal(lks_f32_to_f16(-nextafterf(tie, INFINITY)), 0x8000 | (below + 1));
    }
    assert_int_equal(lks_f32_to_f16(65520.0f), 0x7BFF);
    assert_int_equal(lks_f32_to_f16(-3e38f), 0xFBFF);
    assert_int_equal(lks_f32_to_f16(1e-45f), 0);
}

static void test_exp2_is_within_two_ulp(void **state) {
    (void)state;
    for (uint32_t bits = 0; bits <= lks_f32_bits(125.0f); bits += 997)
        for (uint32_t sign = 0; sign < 2; sign++) {
            float x = lks_f32_from_bits(bits | sign << 31);
            expect_near(lks_exp2(x), exp2((double)x), 2 * ulp_of(exp2((double)x)), "exp2", bits);
        }
    for (int n = -125; n <= 126; n++)
        expect_near(lks_exp2((float)n), ldexp(1.0, n), 0.0, "exp2 of a whole number", 0);
    assert_true(lks_exp2(-125.5f) == 0 && lks_exp2(-INFINITY) == 0 && lks_exp2(NAN) == 0);
    assert_true(lks_exp2(INFINITY) == 0x1p126f);
}

static void test_ln_is_within_three_ulp(void **state) {
    (void)state;
    for (uint32_t bits = lks_f32_bits(0x1p-126f); bits < lks_f32_bits(INFINITY);) {
        float x = lks_f32_from_bits(bits);
        expect_near(lks_ln(x), log((double)x), 3 * ulp_of(log((double)x)), "ln", bits);
        bits += x > 0.99f && x < 1.01f ? 1 : 997;
    }
    assert_true(lks_ln(1.0f) == 0.0f);
}

/* Rounding gate * log2(e) costs an error that grows with the gate. */
static void test_swiglu_follows_its_definition(void **state) {
    (void)state;
    for (int step = -8000; step <= 8000; step++) {
        float gate = (float)step / 100;
        double want = gate / (1 + exp(-(double)gate)) * -1.5;
        expect_near(lks_swiglu(gate, -1.5f), want, (4 + 2 * fabsf(gate)) * ulp_of(want), "swiglu", 0);
    }
    assert_true(lks_swiglu(1e6f, 2.0f) == 2e6f && fabsf(lks_swiglu(-1e6f, 2.0f)) < 1e-30f);
}

static void test_rope_angles_hold_at_a_million_positions(void **state) {
    (void)state;
    for (uint32_t position = 0; position < 1u << 20; position += position < 300 ? 1 : 211)
        for (int i = 0; i < 64; i++) {
            float frequency = powf(1e6f, (float)-i / 64), cosine, sine;
            double angle = (float)position * frequency;
            lks_rope_angle(position, frequency, 2.0f, &cosine, &sine);
            expect_near(cosine, 2 * cos(angle), 0x1p-23, "cosine", position);
            expect_near(sine, 2 * sin(angle), 0x1p-23, "sine", position);
        }
}

/* The first triples lie just beside a tie, where rounding twice goes wrong. */
static void test_fma_rounds_once(void **state) {
    (void)state;
    const lks_lanes above = lks_lanes_all(1 + 0x1p-23f), below = lks_lanes_all(1 - 0x1p-23f);
    lks_lanes a = above * (lks_lanes){1, -1, 1, -1, 0x1p-75f, -0x1p-75f, INFINITY, 0};
    lks_lanes b = below * (lks_lanes){1, 1, 1, 1, 0x1p-75f, 0x1p-75f, 1, -1};
    lks_lanes c = {0x1p24f + 2, 0x1p24f + 2, -0x1p24f - 2, -0x1p24f - 2, 0x1p-127f + 0x1p-149f,
                   0x1p-149f,   1,           -0.0f};
    test_rig rig = {0};
    for (int round = 0; round < 100000; round++) {
        lks_lanes got = lks_lanes_fma(a, b, c);
        for (size_t i = 0; i < LKS_LANES; i++) {
            assert_int_equal(lks_f32_bits(got[i]), lks_f32_bits(fmaf(a[i], b[i], c[i])));
            a[i] = rig_uniform(&rig) * lks_pow2(round % 200 - 126);
            b[i] = rig_uniform(&rig);
            c[i] = i == 0 ? -a[i] * b[i] : rig_uniform(&rig) * a[i] * lks_pow2(8 * (int)i - 30);
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_f16_widens_exactly_and_comes_back),
        cmocka_unit_test(test_f16_rounds_to_nearest_even_and_saturates),
        cmocka_unit_test(test_exp2_is_within_two_ulp),
        cmocka_unit_test(test_ln_is_within_three_ulp),
        cmocka_unit_test(test_swiglu_follows_its_definition),
        cmocka_unit_test(test_rope_angles_hold_at_a_million_positions),
        cmocka_unit_test(test_fma_rounds_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
