/* The emulator must tell the wave widths apart, and catch the mistakes that it is there for. */
#include <algorithm>
#include <csetjmp>
#include <cstdarg>
#include <cstddef>

#include "tests/emulator/hip/hip_kernels.h"

extern "C" {
#include <cmocka.h>
}

namespace {

constexpr uint32_t threads = 128;

void test_a_ballot_is_as_wide_as_the_wave(void **) {
    for (uint32_t width : {32u, 64u}) {
        uint64_t votes[threads];
        assert_null(emulator::run_grid(1, threads, width,
                                       [&] { votes[threadIdx.x] = __ballot(threadIdx.x % 64 >= 16); }));
        assert_true(votes[0] == (width == 32 ? 0xFFFF0000u : ~uint64_t{0xFFFF}));
        assert_true(votes[threads - 1] == (width == 32 ? 0xFFFFFFFFu : ~uint64_t{0xFFFF}));
    }
}

void test_a_shuffle_over_64_lanes_needs_them(void **) {
    uint32_t got[threads];
    auto kernel = [&] { got[threadIdx.x] = __shfl_xor(threadIdx.x, 32, 64); };
    assert_non_null(emulator::run_grid(1, threads, 32, kernel));
    assert_null(emulator::run_grid(1, threads, 64, kernel));
    for (uint32_t i = 0; i < threads; i++)
        assert_int_equal(got[i], i ^ 32);
}

/* Each thread reads what the one `distance` away has written. */
uint32_t count_stale_reads(uint32_t distance, void (*wait)()) {
    bool is_written[threads] = {};
    uint32_t n_stale = 0;
    assert_null(emulator::run_grid(1, threads, 32, [&] {
        is_written[threadIdx.x] = true;
        wait();
        n_stale += !is_written[threadIdx.x ^ distance];
    }));
    return n_stale;
}

void test_a_missing_barrier_shows(void **) {
    assert_int_equal(count_stale_reads(1, [] {}), threads / 2);
    assert_int_equal(count_stale_reads(1, __builtin_amdgcn_wave_barrier), 0);
    assert_int_equal(count_stale_reads(32, __builtin_amdgcn_wave_barrier), threads / 2);
    assert_int_equal(count_stale_reads(32, __builtin_amdgcn_s_barrier), 0);
}

void test_a_barrier_that_some_threads_skip_is_reported(void **) {
    assert_non_null(emulator::run_grid(1, threads, 64, [] {
        if (threadIdx.x < 32)
            __builtin_amdgcn_s_barrier();
    }));
}

} // namespace

int main() {
    const CMUnitTest tests[] = {
        cmocka_unit_test(test_a_ballot_is_as_wide_as_the_wave),
        cmocka_unit_test(test_a_shuffle_over_64_lanes_needs_them),
        cmocka_unit_test(test_a_missing_barrier_shows),
        cmocka_unit_test(test_a_barrier_that_some_threads_skip_is_reported),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
