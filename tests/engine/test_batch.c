/* The worker's reading of a step: what it hands to the back end, and what it refuses. */
#include "tests/engine/check.h"

#include "worker/batch.h"

#define VIEW(array)                                                                                          \
    { .data = (char *)(array), .size = sizeof(array) }

typedef struct {
    lks_job jobs[2];
    uint32_t tokens[4], slots[3];
    lks_token_use uses[2];
} step_lists;

/* Three prompt rows of which two are scored, and a decode on its second page that is fed token 9. */
static const step_lists sound = {
    .jobs = {{.n_rows = 3, .feedback = LKS_NO_FEEDBACK, .n_outputs = 2, .next_token = 4},
             {.position = 64,
              .n_rows = 1,
              .n_outputs = 1,
              .next_token = LKS_TOKEN_NONE,
              .n_uses = 2,
              .sampling = {.temperature = 1,
                           .seed = 5,
                           .choice = 2,
                           .repetition_penalty = 2,
                           .frequency_penalty = 1}}},
    .tokens = {1, 2, 3, 0},
    .slots = {0, 3, 1},
    .uses = {{.token = 9, .in_reply = 2}, {.token = 6, .bias = 4}},
};

static const lks_session whole = {
    .has_first = true,
    .has_last = true,
    .vocab = 10,
    .capacity = {.max_rows = 4},
    .shelves = {{.arena_slots = 4}},
    .sizes = {.context = 128},
};

static bool build(lks_batch *batch, const lks_session *session, step_lists *lists) {
    static const lks_job_yield yields[] = {{.sampled = 9}, {.sampled = LKS_NO_TOKEN}};
    lks_step_message step = {.jobs = VIEW(lists->jobs),
                             .tokens = VIEW(lists->tokens),
                             .slots = VIEW(lists->slots),
                             .uses = VIEW(lists->uses)};
    return lks_batch_build(batch, session, &step, yields, LKS_COUNT(yields), NULL);
}

static void test_a_sound_step(void **state) {
    (void)state;
    lks_batch batch = {0};
    step_lists lists = sound;
    EXPECT(build(&batch, &whole, &lists), "refused");
    assert_int_equal(lists.tokens[3], 9);
    assert_ptr_equal(LKS_ITEMS(batch.spans, lks_span)[1].pages, &lists.slots[1]);
    assert_int_equal(LKS_N_ITEMS(batch.output_rows, uint32_t), 3);
    assert_memory_equal(batch.output_rows.data, ((uint32_t[]){1, 2, 3}), batch.output_rows.size);
    const lks_sampler *samplers = LKS_ITEMS(batch.samplers, lks_sampler);
    assert_int_equal(samplers[0].forced, 3);
    assert_int_equal(samplers[1].forced, 4);
    assert_int_equal(samplers[2].forced, LKS_NO_TOKEN);
    assert_int_equal(samplers[2].noise_key, lks_noise_key(5, 2, 65));
    assert_int_equal(samplers[2].n_adjustments, 2);
    assert_memory_equal(batch.adjustments.data, ((lks_adjustment[]){{9, 2, -3}, {6, 1, 4}}),
                        batch.adjustments.size);
    lks_batch_free(&batch);
}

static void test_damaged_steps(void **state) {
    (void)state;
#define SET(member, value)                                                                                   \
    { #member " = " #value, offsetof(step_lists, member), value }
    static const struct {
        const char *name;
        size_t offset;
        uint32_t value;
    } cases[] = {
        SET(tokens[1], 10),         SET(slots[2], 4),
        SET(uses[1].token, 10),     SET(jobs[0].n_rows, 0),
        SET(jobs[0].n_rows, 2),     SET(jobs[0].n_rows, UINT32_MAX),
        SET(jobs[0].n_outputs, 4),  SET(jobs[0].next_token, 10),
        SET(jobs[0].position, 64),  SET(jobs[0].feedback, 0),
        SET(jobs[1].position, 128), SET(jobs[1].position, UINT32_MAX),
        SET(jobs[1].feedback, 1),   SET(jobs[1].feedback, 2),
        SET(jobs[1].n_uses, 3),     SET(jobs[1].n_top, 11),
    };
    lks_batch batch = {0};
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        step_lists lists = sound;
        *(uint32_t *)((char *)&lists + cases[i].offset) = cases[i].value;
        EXPECT(!build(&batch, &whole, &lists), "%s was accepted", cases[i].name);
    }
    lks_batch_free(&batch);
}

/* The first job restores checkpoint 0 at 128, and the second saves checkpoint 1 there. */
static void test_seats_and_checkpoints(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint32_t position;
        lks_job_state first, second;
        bool fits;
    } cases[] = {
        {"sound", 128, {0, true, 0, 0, 0}, {1, false, 0, 128, 1}, true},
        {"no such seat", 128, {2, true, 0, 0, 0}, {1, false, 0, 128, 1}, false},
        {"one seat for two", 128, {1, true, 0, 0, 0}, {1, false, 0, 128, 1}, false},
        {"no such source", 128, {0, true, 2, 0, 0}, {1, false, 0, 128, 1}, false},
        {"no such target", 128, {0, true, 0, 0, 0}, {1, false, 0, 128, 2}, false},
        {"the source is overwritten", 128, {0, true, 1, 0, 0}, {1, false, 0, 128, 1}, false},
        {"restoring between checkpoints", 129, {0, true, 0, 0, 0}, {1, false, 0, 128, 1}, false},
        {"saving before its rows", 128, {0, false, 0, 128, 0}, {1, false, 0, 128, 1}, false},
        {"saving past its rows", 128, {0, true, 0, 0, 0}, {1, false, 0, 256, 1}, false},
        {"saving between checkpoints", 128, {0, false, 0, 129, 0}, {1, false, 0, 128, 1}, false},
    };
    lks_session session = whole;
    session.sizes = (lks_load_message){.context = 256, .n_seats = 2};
    session.shelves[LKS_CHECKPOINTS] = (lks_shelf){.slot_bytes = 4096, .arena_slots = 2};
    lks_batch batch = {0};
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        lks_job jobs[] = {
            {.position = cases[i].position,
             .n_rows = 1,
             .feedback = LKS_NO_FEEDBACK,
             .state = cases[i].first},
            {.position = 127, .n_rows = 1, .feedback = LKS_NO_FEEDBACK, .state = cases[i].second},
        };
        uint32_t tokens[2] = {0}, slots[5] = {0};
        lks_step_message step = {.jobs = VIEW(jobs), .tokens = VIEW(tokens), .slots = VIEW(slots)};
        EXPECT(lks_batch_build(&batch, &session, &step, NULL, 0, NULL) == cases[i].fits, "%s", cases[i].name);
    }
    lks_batch_free(&batch);
}

static void test_jobs_may_name_more_pages_than_there_are_slots(void **state) {
    (void)state;
    lks_batch batch = {0};
    lks_session session = whole;
    step_lists lists = sound;
    session.shelves[LKS_PAGES].arena_slots = 2;
    lists.slots[1] = lists.slots[0];
    EXPECT(build(&batch, &session, &lists), "refused");
    lks_batch_free(&batch);
}

static void test_only_the_last_layer_has_outputs(void **state) {
    (void)state;
    lks_batch batch = {0};
    lks_session session = whole;
    step_lists lists = sound;
    session.has_last = false;
    EXPECT(build(&batch, &session, &lists), "refused");
    assert_int_equal(LKS_N_ITEMS(batch.spans, lks_span), 2);
    assert_int_equal(batch.samplers.size, 0);
    lks_batch_free(&batch);
}

static void test_a_handoff_lies_between_the_pages_and_the_end(void **state) {
    (void)state;
    static const struct {
        const char *name;
        uint64_t offset;
        uint32_t n_rows;
        bool fits;
    } cases[] = {
        {"all the room", 1000, 4, true},        {"the last row", 1024, 1, true},
        {"a row too many", 1008, 4, false},     {"in the pages", 996, 1, false},
        {"at the end", 1032, 1, false},         {"unaligned", 1002, 1, false},
        {"wrapping", UINT64_MAX - 3, 1, false},
    };
    float room[8];
    lks_session session = {
        .handoffs_offset = 1000, .handoffs = {(char *)room, sizeof room}, .handoff_row_bytes = 8};
    for (size_t i = 0; i < LKS_COUNT(cases); i++)
        EXPECT(lks_session_handoff(&session, cases[i].offset, cases[i].n_rows) ==
                   (cases[i].fits ? room + (cases[i].offset - 1000) / sizeof(float) : NULL),
               "%s", cases[i].name);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_sound_step),
        cmocka_unit_test(test_damaged_steps),
        cmocka_unit_test(test_seats_and_checkpoints),
        cmocka_unit_test(test_jobs_may_name_more_pages_than_there_are_slots),
        cmocka_unit_test(test_only_the_last_layer_has_outputs),
        cmocka_unit_test(test_a_handoff_lies_between_the_pages_and_the_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
