/* The scheduler's decisions, as tables of named behaviours. */
#include "tests/engine/check.h"

#include "daemon/sched/plan.h"
#include "daemon/sched/scheduler.h"

#define MOST 3
#define PROMPT .settings.n_prompt = 100
#define DECODE .settings.n_prompt = 1, .n_sent = 5, .n_known = 6

static void test_plans(void **state) {
    (void)state;
    static const struct {
        const char *name;
        lks_seq seqs[MOST];
        uint32_t ready[MOST], chunk, parallel, rows[MOST];
    } cases[] = {
        {"a decode precedes an older prompt", {{PROMPT}, {DECODE}}, {90, 1}, 8, 8, {7, 1}},
        {"spare rows reach the next prompt", {{PROMPT}, {PROMPT}, {PROMPT}}, {3, 9, 9}, 8, 8, {3, 5, 0}},
        {"a long prompt leaves half to short ones",
         {{PROMPT, .n_known = 100}, {PROMPT, .n_known = 20}, {PROMPT, .n_known = 9}},
         {100, 20, 9},
         8,
         8,
         {4, 4, 0}},
        {"and no more than they need",
         {{PROMPT, .n_known = 100}, {PROMPT, .n_known = 90}, {PROMPT, .n_known = 3}},
         {100, 90, 3},
         8,
         8,
         {5, 0, 3}},
        {"but not in its last steps",
         {{PROMPT, .n_known = 100, .n_sent = 70}, {PROMPT, .n_known = 3}},
         {30, 3},
         8,
         8,
         {8, 0}},
        {"chunk 1 still batches decodes", {{DECODE}, {DECODE}, {PROMPT}}, {1, 1, 9}, 1, 8, {1, 1, 1}},
        {"a request's own chunk",
         {{PROMPT, .settings.chunk = 3}, {PROMPT, .settings.chunk = 99}},
         {90, 90},
         8,
         8,
         {3, 5}},
        {"a recomputed reply runs wide",
         {{.settings.n_prompt = 1, .n_sent = 5, .n_known = 31}},
         {26},
         64,
         8,
         {26}},
        {"drafts are cut evenly", {{DECODE}, {DECODE}, {DECODE}}, {16, 2, 16}, 12, 8, {5, 2, 5}},
        {"drafts leave half to a prompt", {{DECODE}, {PROMPT}}, {16, 90}, 9, 8, {5, 4}},
        {"chunk 1 has no room for drafts", {{DECODE}}, {16}, 1, 8, {1}},
        {"--parallel", {{DECODE}, {PROMPT}, {PROMPT}}, {1, 2, 2}, 8, 2, {1, 2, 0}},
        {"the path that waited longest",
         {{DECODE, .last_step = 9}, {DECODE, .last_step = 8, .settings.path.plain = true}, {PROMPT}},
         {1, 1, 4},
         8,
         8,
         {0, 1, 0}},
        {"unlike threads",
         {{PROMPT, .settings.path.threads = 1}, {PROMPT}, {PROMPT, .settings.path.threads = 1}},
         {2, 2, 2},
         8,
         8,
         {2, 0, 2}},
    };
    for (size_t c = 0; c < LKS_COUNT(cases); c++) {
        const lks_seq *seqs[MOST];
        uint32_t rows[MOST];
        for (size_t i = 0; i < MOST; i++) {
            seqs[i] = &cases[c].seqs[i];
            rows[i] = cases[c].ready[i];
        }
        lks_sched_plan(seqs, MOST, cases[c].chunk, cases[c].parallel, rows);
        for (size_t i = 0; i < MOST; i++)
            EXPECT(rows[i] == cases[c].rows[i], "%s: sequence %zu got %u rows", cases[c].name, i, rows[i]);
    }
}

typedef struct {
    uint32_t n_prompt;
    enum { NEW, PREFILLED, PAUSED } state; /* the last two have sampled their first token */
} arrival;

static lks_seq *add(lks_sched *sched, arrival one, uint32_t number) {
    static const uint32_t tokens[256];
    lks_seq_settings settings = {.n_prompt = one.n_prompt, .end = 256, .root = {number, 0}};
    lks_seq *seq = lks_sched_add(sched, sched, &settings, tokens);
    if (one.state == NEW)
        return seq;
    lks_sched_advance(sched);
    assert_non_null(lks_sched_begin_step(sched));
    lks_sched_add_token(seq, tokens);
    lks_sched_end_sampling(sched, 0);
    lks_sched_end_stage(sched, 0);
    seq->next_output++;
    seq->is_paused = true;
    return seq;
}

static void test_who_gets_pages(void **state) {
    (void)state;
    static const struct {
        const char *name;
        arrival arrivals[MOST];
        uint32_t n_slots, parallel, pages[MOST];
    } cases[] = {
        {"a prompt waits until all of it fits, and is not overtaken",
         {{5, PREFILLED}, {200, NEW}, {2, NEW}},
         4,
         8,
         {1, 0, 0}},
        {"a newcomer leaves room to grow", {{130, PREFILLED}, {2, NEW}}, 4, 8, {3, 0}},
        {"a paused request leaves its place", {{5, PAUSED}, {2, NEW}, {2, NEW}}, 8, 1, {1, 1, 0}},
        {"the youngest gives way", {{128, PREFILLED}, {5, PREFILLED}, {5, PREFILLED}}, 4, 8, {3, 1, 0}},
        {"a paused one gives way first", {{5, PAUSED}, {128, PREFILLED}, {5, PREFILLED}}, 4, 8, {0, 3, 1}},
        {"a paused one cannot block the line", {{200, PAUSED}, {2, NEW}}, 4, 8, {0, 1}},
        {"the youngest waits for its page", {{130, PREFILLED}, {64, PREFILLED}}, 4, 8, {3, 1}},
    };
    for (size_t c = 0; c < LKS_COUNT(cases); c++) {
        lks_layout layout = {
            .workers = {{.n_layers = 1, .segments = 1}},
            .n_workers = 1,
            .lanes =
                {{.roles = LKS_ROLE_PREFILL | LKS_ROLE_VERIFY, .n_stages = 1, .workers = 1, .chunk = 256}},
            .n_lanes = 1,
            .all_segments = 1,
            .arena_slots = cases[c].n_slots,
            .context = 256,
            .parallel = cases[c].parallel,
        };
        lks_sched *sched;
        assert_true(lks_sched_open(&sched, &layout, (lks_disk_index){0}, NULL));
        lks_seq *seqs[MOST];
        uint32_t n = 0;
        for (; n < MOST && cases[c].arrivals[n].n_prompt; n++)
            seqs[n] = add(sched, cases[c].arrivals[n], n);
        for (uint32_t i = 0; i < n; i++)
            seqs[i]->is_paused = cases[c].arrivals[i].state == PAUSED;
        lks_sched_advance(sched);
        for (uint32_t i = 0; i < n; i++)
            EXPECT(seqs[i]->n_pages == cases[c].pages[i], "%s: sequence %u has %u pages", cases[c].name, i,
                   seqs[i]->n_pages);
        lks_sched_close(sched);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_plans), cmocka_unit_test(test_who_gets_pages)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
