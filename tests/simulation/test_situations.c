/* The scheduler in set situations, with workers that never fail unless a test says so. */
#include "tests/engine/check.h"

#include "daemon/kv/key.h"
#include "daemon/sched/scheduler.h"

#define PAGE LKS_PAGE_ROWS
#define CONTEXT_PAGES 32
#define MOST_ROUNDS 10000

typedef struct {
    lks_layout layout;
    lks_sched *sched;
    uint32_t n_finished;
    bool is_all_on_disk;
    uint64_t n_lookups;
} scene;

static const uint32_t tokens[CONTEXT_PAGES * PAGE];

static bool disk_has(void *context, lks_digest key) {
    scene *s = context;
    (void)key;
    s->n_lookups++;
    return s->is_all_on_disk;
}

/* A worker with every layer, as a lane. With no slots it is a CPU. */
static void add_worker(scene *s, unsigned roles, uint32_t device_slots) {
    uint32_t index = s->layout.n_workers++;
    s->layout.workers[index] =
        (lks_layout_worker){.roles = roles, .n_layers = 1, .segments = 1, .device_slots = device_slots};
    s->layout.lanes[s->layout.n_lanes++] = (lks_lane){
        .roles = roles, .stages = {index}, .n_stages = 1, .workers = 1u << index, .chunk = 2 * PAGE};
}

static void open_scene(scene *s, uint32_t arena_slots, uint32_t parallel) {
    s->layout.all_segments = 1;
    s->layout.arena_slots = s->layout.retained_slots = arena_slots;
    s->layout.context = CONTEXT_PAGES * PAGE;
    s->layout.parallel = parallel;
    lks_disk_index disk = {s, s->is_all_on_disk ? disk_has : NULL};
    assert_true(lks_sched_open(&s->sched, &s->layout, disk, NULL));
}

/* Requests of one number have the same tokens. */
static lks_seq *submit(scene *s, uint64_t number, uint32_t n_prompt, uint32_t n_reply) {
    lks_seq_settings settings = {
        .n_prompt = n_prompt, .end = n_prompt + n_reply - 1, .root = lks_key_of_salt(&number, sizeof number)};
    lks_seq *seq = lks_sched_add(s->sched, s, &settings, tokens);
    EXPECT(seq, "no memory");
    return seq;
}

static uint32_t begin_steps(scene *s) {
    uint32_t n_steps = 0;
    for (lks_sched_advance(s->sched); lks_sched_begin_step(s->sched); lks_sched_advance(s->sched))
        n_steps++;
    return n_steps;
}

static void end_step(scene *s, uint32_t worker) {
    const lks_sched_step *step = lks_sched_step_at(s->sched, worker, 0);
    for (uint32_t j = 0; step && j < step->n_jobs; j++) {
        lks_seq *seq = step->jobs[j].seq;
        if (!seq || !seq->owner || !step->jobs[j].samples)
            continue;
        if (++seq->next_output < seq->settings.end) {
            lks_sched_add_token(seq, tokens);
        } else {
            s->n_finished++;
            lks_sched_remove(s->sched, seq);
        }
    }
    if (!step)
        return;
    lks_sched_end_sampling(s->sched, worker);
    lks_sched_end_stage(s->sched, worker);
}

/* Each worker ends one step and all its copies. */
static void play_round(scene *s) {
    begin_steps(s);
    for (uint32_t w = 0; w < s->layout.n_workers; w++) {
        end_step(s, w);
        for (lks_sched_copy copy; lks_sched_begin_copy(s->sched, w, &copy);)
            lks_sched_end_copy(s->sched, w);
    }
}

static void finish(scene *s, uint32_t n_requests) {
    for (uint32_t round = 0; s->n_finished < n_requests; round++) {
        EXPECT(round < MOST_ROUNDS, "only %u requests end", s->n_finished);
        play_round(s);
    }
}

static void replace_worker(scene *s, uint32_t worker) {
    lks_sched_lose_worker(s->sched, worker);
    lks_sched_regain_worker(s->sched, worker);
}

static void test_a_prefill_keeps_its_pages_until_a_verifier_takes_them(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t arena_slots, verify_slots, parallel;
    } cases[] = {
        {"the verifier has pages for one", 32, 32, 8},
        {"the verifier has a seat for one", 32, 200, 1},
        {"the verifier's copies fill the arena", 32, 200, 8},
        {"both are short", 40, 60, 8},
    };
    for (size_t c = 0; c < LKS_COUNT(cases); c++) {
        scene s = {0};
        add_worker(&s, LKS_ROLE_PREFILL, 64);
        add_worker(&s, LKS_ROLE_VERIFY, cases[c].verify_slots);
        open_scene(&s, cases[c].arena_slots, cases[c].parallel);
        for (uint32_t number = 0; number < 8; number++)
            submit(&s, number, 16 * PAGE + 1, 150);
        finish(&s, 8);
        uint32_t n_recomputed = (uint32_t)lks_sched_get_totals(s.sched).recomputed_tokens;
        lks_sched_close(s.sched);
        EXPECT(n_recomputed == 0, "%s: %u tokens were computed twice", cases[c].name, n_recomputed);
    }
}

static void test_waiting_for_a_verifier_costs_one_look_at_the_cache(void **state) {
    (void)state;
    enum { WAITERS = 50 };
    scene s = {.is_all_on_disk = true};
    add_worker(&s, LKS_ROLE_PREFILL, 64);
    add_worker(&s, LKS_ROLE_VERIFY, 64);
    open_scene(&s, 64, 1);
    submit(&s, 0, 1, 100);
    for (uint32_t number = 1; number <= WAITERS; number++)
        submit(&s, number, 30 * PAGE + 1, 2);
    lks_sched_advance(s.sched);
    assert_in_range(s.n_lookups, 1, WAITERS);
    lks_sched_close(s.sched);
}

static void test_a_cpu_has_one_chunk_under_way_and_a_gpu_two(void **state) {
    (void)state;
    for (uint32_t is_gpu = 0; is_gpu < 2; is_gpu++) {
        scene s = {0};
        add_worker(&s, LKS_LANE_ROLES, is_gpu ? 64 : 0);
        open_scene(&s, 64, 1);
        lks_seq *seq = submit(&s, 0, 20 * PAGE, 50);
        assert_int_equal(begin_steps(&s), is_gpu ? 2 : 1);
        while (seq->n_known < 20 * PAGE + 5)
            play_round(&s);
        begin_steps(&s);
        assert_non_null(lks_sched_step_at(s.sched, 0, 1)); /* decodes are still queued */
        lks_sched_close(s.sched);
    }
}

/* No store ever ends, so each replacement starts from row 0. */
static void kill_at(scene *s, const lks_seq *seq, uint32_t row) {
    for (begin_steps(s); seq->n_computed < row; begin_steps(s))
        end_step(s, 0);
    replace_worker(s, 0);
}

static void test_only_deaths_at_one_position_fail_a_request(void **state) {
    (void)state;
    scene s = {0};
    add_worker(&s, LKS_LANE_ROLES, 64);
    open_scene(&s, 64, 1);
    const lks_seq *seq = submit(&s, 0, 30 * PAGE, 2);
    static const uint32_t pages[] = {24, 4, 12, 20, 4, 4, 8, 8};
    for (size_t i = 0; i < LKS_COUNT(pages); i++) {
        kill_at(&s, seq, pages[i] * PAGE);
        EXPECT(!lks_sched_is_fatal(seq), "it fails at death %zu", i + 1);
    }
    kill_at(&s, seq, 8 * PAGE);
    assert_true(lks_sched_is_fatal(seq));
    lks_sched_close(s.sched);
}

static void test_pages_whose_loads_kill_the_worker_are_computed(void **state) {
    (void)state;
    scene s = {0};
    add_worker(&s, LKS_LANE_ROLES, 64);
    open_scene(&s, 64, 2);
    submit(&s, 0, 4 * PAGE + 1, 2);
    finish(&s, 1);
    replace_worker(&s, 0);
    const lks_seq *both[] = {submit(&s, 0, 4 * PAGE + 1, 2), submit(&s, 0, 4 * PAGE + 9, 2)};
    uint32_t n_deaths = 0;
    for (lks_sched_copy copy; begin_steps(&s) == 0; n_deaths++) {
        EXPECT(n_deaths < 10, "the load is tried for ever");
        assert_true(lks_sched_begin_copy(s.sched, 0, &copy) && !copy.to_arena);
        replace_worker(&s, 0);
        assert_false(lks_sched_is_fatal(both[0]) || lks_sched_is_fatal(both[1]));
    }
    finish(&s, 3);
    assert_int_equal(n_deaths, 2);
    assert_int_equal(lks_sched_get_totals(s.sched).pages_loaded, 0);
    lks_sched_close(s.sched);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_prefill_keeps_its_pages_until_a_verifier_takes_them),
        cmocka_unit_test(test_waiting_for_a_verifier_costs_one_look_at_the_cache),
        cmocka_unit_test(test_a_cpu_has_one_chunk_under_way_and_a_gpu_two),
        cmocka_unit_test(test_only_deaths_at_one_position_fail_a_request),
        cmocka_unit_test(test_pages_whose_loads_kill_the_worker_are_computed),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
