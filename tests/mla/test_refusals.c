/* A bad call names its cause and writes nothing. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include "lockstep_mla.h"

#include <cmocka.h>

static _Alignas(16) uint16_t q[512], kv[512], o[512], dq[512], dkv[512];
static _Alignas(16) char workspace[1 << 20];
static int32_t indices[2];
static float lse, sink, dsink;
static lockstep_mla_problem problem;
static lockstep_mla_gradients gradients;

static int reset(void **state) {
    (void)state;
    problem = (lockstep_mla_problem){.size = sizeof problem,
                                     .n_tokens = 1,
                                     .n_heads = 1,
                                     .n_kv_rows = 1,
                                     .topk = 1,
                                     .width = 512,
                                     .scale = 1,
                                     .q = q,
                                     .kv = kv,
                                     .indices = indices};
    gradients = (lockstep_mla_gradients){sizeof gradients, o, o, &lse, NULL, dq, dkv, NULL, workspace,
                                         sizeof workspace};
    o[0] = dq[0] = dkv[0] = 7;
    return 0;
}

static void expect_refusal(lockstep_mla_code got, lockstep_mla_code code, const char *cause) {
    if (got != code || !strstr(lockstep_mla_error(), cause))
        fail_msg("wanted %d with '%s', got %d with '%s'", code, cause, got, lockstep_mla_error());
    assert_true(o[0] == 7 && dq[0] == 7 && dkv[0] == 7);
}

static void expect_bad_gradients(const char *cause) {
    expect_refusal(lockstep_mla_backward(&problem, &gradients), LOCKSTEP_MLA_INVALID, cause);
    reset(NULL);
}

static void expect_bad_problem(const char *cause) {
    expect_refusal(lockstep_mla_forward(&problem, o, &lse), LOCKSTEP_MLA_INVALID, cause);
    expect_bad_gradients(cause);
}

static void test_bad_problems(void **state) {
    (void)state;
    problem.size = 0, expect_bad_problem("set it to sizeof(lockstep_mla_problem)");
    problem.device = 3, expect_bad_problem("device is 3");
    problem.math = -1, expect_bad_problem("math is -1");
    problem.threads = -1, expect_bad_problem("threads is -1");
    problem.n_heads = 0, expect_bad_problem("n_heads is 0, but must be from 1 to 4096");
    problem.n_tokens = -1, expect_bad_problem("n_tokens is -1");
    problem.n_heads = 128, problem.n_tokens = 1 << 24, expect_bad_problem("to 16777215");
    problem.n_kv_rows = (int64_t)1 << 32, expect_bad_problem("n_kv_rows is 4294967296");
    problem.topk = 1 << 21, expect_bad_problem("topk is 2097152");
    problem.width = 128, expect_bad_problem("width is 128, but must be 512 or 576");
    problem.scale = NAN, expect_bad_problem("scale is");
    problem.q = NULL, expect_bad_problem("q is NULL");
    problem.kv = kv + 1, expect_bad_problem("kv is not aligned to 16 bytes");
    problem.indices = NULL, expect_bad_problem("indices is NULL");
    problem.n_sequences = 1, problem.kv_starts = indices, expect_bad_problem("token_starts is NULL");
    problem.kv_starts = indices, expect_bad_problem("n_sequences is 0");
    expect_refusal(lockstep_mla_forward(NULL, o, &lse), LOCKSTEP_MLA_INVALID, "is NULL");
    expect_refusal(lockstep_mla_forward(&problem, o, NULL), LOCKSTEP_MLA_INVALID, "lse is NULL");
}

static void test_bad_gradients(void **state) {
    (void)state;
    gradients.size = 8, expect_bad_gradients("sizeof(lockstep_mla_gradients)");
    gradients.d_o = NULL, expect_bad_gradients("d_o is NULL");
    gradients.workspace = workspace + 4, expect_bad_gradients("workspace is not aligned");
    problem.sink = &sink, expect_bad_gradients("dsink is NULL");
    gradients.dsink = &dsink, expect_bad_gradients("no sink");
    assert_int_equal(lockstep_mla_workspace(&problem, &gradients.workspace_bytes, NULL), LOCKSTEP_MLA_OK);
    gradients.workspace_bytes--, expect_bad_gradients("but needs at least");
}

static void test_what_a_device_lacks(void **state) {
    (void)state;
    problem.math = LOCKSTEP_MLA_TENSOR;
    expect_refusal(lockstep_mla_forward(&problem, o, &lse), LOCKSTEP_MLA_UNSUPPORTED,
                   "only the portable math");
    for (problem.device = LOCKSTEP_MLA_CUDA; problem.device <= LOCKSTEP_MLA_HIP; problem.device++)
        if (!lockstep_mla_is_built_for(problem.device))
            expect_refusal(lockstep_mla_forward(&problem, o, &lse), LOCKSTEP_MLA_UNSUPPORTED,
                           "built without");
}

static void test_the_struct_of_a_later_release(void **state) {
    (void)state;
    struct {
        lockstep_mla_problem known;
        int64_t added;
    } later = {problem, 1};
    later.known.size = sizeof later;
    expect_refusal(lockstep_mla_forward(&later.known, o, &lse), LOCKSTEP_MLA_INVALID, "does not have");
    later.added = 0;
    assert_int_equal(lockstep_mla_forward(&later.known, o, &lse), LOCKSTEP_MLA_OK);
    assert_int_equal(o[0], 0);
}

/* The manual's formula, for pro at 40,960 tokens. */
static void test_the_workspace_is_bounded(void **state) {
    (void)state;
    problem.device = LOCKSTEP_MLA_CUDA, problem.n_tokens = 40960, problem.n_kv_rows = 51200;
    problem.n_heads = 128, problem.topk = 1152;
    size_t least = 0, good = 0, fixed = (size_t)2048 * 51200 + (size_t)4 * 40960 * 128 + (256 << 10);
    assert_int_equal(lockstep_mla_workspace(&problem, &least, &good), LOCKSTEP_MLA_OK);
    assert_int_equal(least, fixed + (size_t)1152 * (1040 + 4 * 128));
    assert_in_range(good, least, fixed + (512 << 20));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_bad_problems, reset),
        cmocka_unit_test_setup(test_bad_gradients, reset),
        cmocka_unit_test_setup(test_what_a_device_lacks, reset),
        cmocka_unit_test_setup(test_the_struct_of_a_later_release, reset),
        cmocka_unit_test_setup(test_the_workspace_is_bounded, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
