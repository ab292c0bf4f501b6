/* How long the supervisor waits: for a pulse, for a job, and before a replacement. */
#include "tests/engine/check.h"

#include <string.h>

#include "daemon/workers/backoff.h"
#include "daemon/workers/internal.h"
#include "daemon/workers/watchdog.h"

#define NEVER 5000

static const lks_model_message model = {.parameters = 8000000000, .page_bytes = 10000000};
static const lks_job_size one_row = {.rows = 1};

/* The whole seconds until it gives up. */
static uint32_t seconds_borne(lks_watchdog *watchdog, bool has_pulse, bool has_started, const char *cause) {
    lks_error err;
    for (uint32_t ms = LKS_TICK_MS; ms < NEVER * 1000; ms += LKS_TICK_MS) {
        if (!lks_watchdog_tick(watchdog, has_pulse, has_started, &err)) {
            EXPECT(strstr(err.text, cause), "%s", err.text);
            return ms / 1000;
        }
    }
    return NEVER;
}

static void test_silence(void **state) {
    (void)state;
    static const struct {
        const char *name;
        lks_watchdog watchdog;
        bool has_started;
        uint32_t seconds;
    } cases[] = {
        {"by default", {.has_pulsed = true}, true, 5},
        {"a shorter --job-timeout", {.job_timeout = 2, .has_pulsed = true}, true, 2},
        {"a longer --job-timeout", {.job_timeout = 60, .has_pulsed = true}, true, 5},
        {"while held", {.has_pulsed = true, .is_held = true}, true, 5},
        {"before the first pulse", {.job_timeout = 1}, true, 5},
        {"at the first start", {.job_timeout = 1, .has_pulsed = true}, false, 120},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_watchdog watchdog = cases[i].watchdog;
        uint32_t seconds = seconds_borne(&watchdog, false, cases[i].has_started, "no sign of life");
        EXPECT(seconds == cases[i].seconds, "%s: %u s", cases[i].name, seconds);
    }
}

static void test_deadlines(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t job_timeout;
        lks_job_size size;
        bool is_gpu;
        uint32_t seconds;
    } cases[] = {
        {"a decode on a GPU", 0, {.rows = 1}, true, 30},
        {"a chunk on a GPU", 0, {.rows = 2000}, true, 110},
        {"deep in a context", 0, {.rows = 2000, .keys = 16000000}, true, 210},
        {"a decode on a CPU", 0, {.rows = 1}, false, 430},
        {"a copy", 0, {.pages = 16}, true, 38},
        {"--job-timeout", 7, {.rows = 2000}, false, 7},
    };
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_watchdog watchdog = {.job_timeout = cases[i].job_timeout};
        bool is_copy = cases[i].size.pages;
        lks_watchdog_expect(&watchdog, is_copy ? LKS_CHANNEL_COPIES : LKS_CHANNEL_JOBS, &cases[i].size,
                            &model, cases[i].is_gpu);
        uint32_t seconds = seconds_borne(&watchdog, true, true, is_copy ? "a copy" : "a step");
        EXPECT(seconds == cases[i].seconds, "%s: %u s", cases[i].name, seconds);
    }
}

static void test_a_drafter_lengthens_a_deadline(void **state) {
    (void)state;
    lks_model_message with_drafter = model;
    with_drafter.drafter.weight_bytes = 500000000;
    lks_watchdog watchdog = {0};
    lks_watchdog_expect(&watchdog, LKS_CHANNEL_JOBS, &(lks_job_size){.rows = 1, .draft_rows = 1999},
                        &with_drafter, true);
    assert_int_equal(seconds_borne(&watchdog, true, true, "a step"), 130);
}

static void test_an_expiry_doubles_the_next_deadline(void **state) {
    (void)state;
    lks_watchdog watchdog = {.job_timeout = 3};
    for (uint32_t seconds = 3; seconds <= 12; seconds *= 2) {
        lks_watchdog_expect(&watchdog, LKS_CHANNEL_JOBS, &one_row, &model, true);
        assert_int_equal(seconds_borne(&watchdog, true, true, "a step"), seconds);
        lks_watchdog_new_process(&watchdog);
        assert_int_equal(seconds_borne(&watchdog, true, true, ""), NEVER);
    }
}

static void test_a_held_or_idle_link_has_no_deadline(void **state) {
    (void)state;
    lks_watchdog watchdog = {.job_timeout = 3, .is_held = true};
    lks_watchdog_expect(&watchdog, LKS_CHANNEL_JOBS, &one_row, &model, true);
    lks_watchdog_expect(&watchdog, LKS_CHANNEL_COPIES, &one_row, &model, true);
    lks_watchdog_expect(&watchdog, LKS_CHANNEL_COPIES, NULL, &model, true);
    assert_int_equal(seconds_borne(&watchdog, true, true, ""), NEVER);
    watchdog.is_held = false;
    assert_int_equal(seconds_borne(&watchdog, true, true, "a step"), 3);
}

static void test_quick_deaths_wait_longer_until_there_is_progress(void **state) {
    (void)state;
    static const uint64_t waits[] = {0, 50, 150, 350, 750, 1550, 3150, 6350, 6350};
    lks_backoff backoff = {0};
    for (size_t i = 0; i < LKS_COUNT(waits); i++) {
        lks_backoff_note_serving(&backoff);
        assert_int_equal(lks_backoff_after_serving(&backoff, 9999), waits[i]);
    }
    assert_false(lks_backoff_is_broken(&backoff));
    assert_int_equal(lks_backoff_after_serving(&backoff, 10000), 0);
    lks_backoff_note_progress(&backoff);
    assert_int_equal(lks_backoff_after_serving(&backoff, 1), 0);
}

static void test_failed_starts_break_a_worker_sooner_than_killed_ones(void **state) {
    (void)state;
    static const uint64_t retries[] = {500, 1000, 2000, 4000, 8000, 16000, 30000, 30000};
    lks_backoff backoff = {0};
    for (int was_killed = 0; was_killed < 2; was_killed++) {
        for (int n = 1; n < (was_killed ? 20 : 3); n++) {
            assert_true(lks_backoff_after_loading(&backoff, was_killed) < 400);
            assert_false(lks_backoff_is_broken(&backoff));
        }
        for (size_t i = 0; i < LKS_COUNT(retries); i++) {
            assert_int_equal(lks_backoff_after_loading(&backoff, was_killed), retries[i]);
            assert_true(lks_backoff_is_broken(&backoff));
        }
        lks_backoff_note_serving(&backoff);
    }
}

static void test_busy_waiting_is_for_gpus_and_a_spare_core(void **state) {
    (void)state;
    const lks_worker_option cpu = {.backend = "cpu"}, gpu = {.backend = "cuda"};
    const lks_worker_list one = {{gpu}, 1}, two = {{gpu, gpu}, 2}, mixed = {{gpu, cpu}, 2};
    assert_true(lks_should_busy_wait(NULL, &one, 3));
    assert_false(lks_should_busy_wait(NULL, &one, 2));
    assert_true(lks_should_busy_wait("auto", &two, 4));
    assert_false(lks_should_busy_wait("auto", &two, 3));
    assert_false(lks_should_busy_wait("auto", &mixed, 64));
    assert_true(lks_should_busy_wait("on", &mixed, 1));
    assert_false(lks_should_busy_wait("off", &one, 64));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_silence),
        cmocka_unit_test(test_deadlines),
        cmocka_unit_test(test_a_drafter_lengthens_a_deadline),
        cmocka_unit_test(test_an_expiry_doubles_the_next_deadline),
        cmocka_unit_test(test_a_held_or_idle_link_has_no_deadline),
        cmocka_unit_test(test_quick_deaths_wait_longer_until_there_is_progress),
        cmocka_unit_test(test_failed_starts_break_a_worker_sooner_than_killed_ones),
        cmocka_unit_test(test_busy_waiting_is_for_gpus_and_a_spare_core),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
