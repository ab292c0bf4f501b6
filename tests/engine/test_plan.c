/* The scheduler's decisions, as a table of named behaviours. */
#include "tests/engine/check.h"

#include "daemon/sched/plan.h"

#define MOST 3
#define PAGES(rows) (((rows) + LKS_PAGE_ROWS - 1) / LKS_PAGE_ROWS)
#define SEQ(prompt, known, sent)                                                                             \
    .n_prompt = (prompt), .n_known = (known), .n_sent = (sent), .n_pages = PAGES(sent)
#define PROMPT(length) SEQ(length, length, 0), .end = 1000
#define DECODE(sent) SEQ(1, (sent) + 1, sent), .end = 1000
#define ROOMY(chunk)                                                                                         \
    { chunk, 8, 100, 0 }
#define NONE LKS_NO_VICTIM

static void test_plans(void **state) {
    (void)state;
    static const struct {
        const char *name;
        lks_seq seqs[MOST];
        lks_plan_limits limits;
        uint32_t rows[MOST];
        size_t victim;
    } cases[] = {
        {"a decode precedes an older prompt", {{PROMPT(90)}, {DECODE(5)}}, ROOMY(8), {7, 1}, NONE},
        {"spare rows reach the next prompt",
         {{PROMPT(3)}, {PROMPT(9)}, {PROMPT(9)}},
         ROOMY(8),
         {3, 5, 0},
         NONE},
        {"chunk 1 still batches decodes", {{DECODE(5)}, {DECODE(9)}, {PROMPT(9)}}, ROOMY(1), {1, 1, 1}, NONE},
        {"a request's own chunk",
         {{PROMPT(90), .chunk = 3}, {PROMPT(90), .chunk = 99}},
         ROOMY(8),
         {3, 5},
         NONE},
        {"the row after a token in flight", {{SEQ(5, 5, 5), .end = 6}}, ROOMY(8), {1}, NONE},
        {"no row past max_tokens", {{SEQ(5, 5, 5), .end = 5}}, ROOMY(8), {0}, NONE},
        {"a recomputed reply runs wide", {{SEQ(2, 30, 4), .end = 99}}, ROOMY(64), {26}, NONE},
        {"--parallel", {{DECODE(5)}, {PROMPT(2)}, {PROMPT(2)}}, {8, 2, 100, 0}, {1, 2, 0}, NONE},
        {"a paused request leaves its place",
         {{DECODE(5), .is_paused = true}, {PROMPT(2)}},
         {8, 1, 100, 0},
         {0, 2},
         NONE},
        {"a settling request keeps its place",
         {{DECODE(64), .is_settling = true}, {PROMPT(2)}},
         {8, 1, 100, 0},
         {0, 0},
         NONE},
        {"the path that waited longest",
         {{DECODE(5), .last_step = 9}, {DECODE(5), .last_step = 8, .path.plain = true}, {PROMPT(4)}},
         ROOMY(8),
         {0, 1, 0},
         NONE},
        {"unlike threads",
         {{PROMPT(2), .path.threads = 1}, {PROMPT(2)}, {PROMPT(2), .path.threads = 1}},
         ROOMY(8),
         {2, 0, 2},
         NONE},
        {"a prompt waits until all of it fits, and is not overtaken",
         {{DECODE(5)}, {PROMPT(200)}, {PROMPT(2)}},
         {8, 8, 3, 0},
         {1, 0, 0},
         NONE},
        {"a newcomer leaves room to grow", {{DECODE(5)}, {PROMPT(2)}}, {8, 8, 1, 0}, {1, 0}, NONE},
        {"the youngest gives way", {{DECODE(64)}, {DECODE(5)}, {DECODE(5)}}, {8, 8, 0, 0}, {0}, 2},
        {"a paused one gives way first",
         {{DECODE(5), .is_paused = true}, {DECODE(64)}, {DECODE(5)}},
         {8, 8, 0, 0},
         {0},
         0},
        {"a paused one cannot block the queue",
         {{DECODE(5), .is_paused = true}, {PROMPT(2)}},
         {8, 8, 0, 0},
         {0},
         0},
        {"the youngest waits for its page", {{DECODE(5)}, {DECODE(64)}}, {8, 8, 0, 0}, {1, 0}, NONE},
        {"draining pages are waited for", {{DECODE(64)}, {DECODE(5)}}, {8, 8, 0, 1}, {0, 1}, NONE},
        {"so are those of a last step",
         {{DECODE(64)}, {SEQ(5, 5, 5), .end = 5}, {DECODE(5)}},
         {8, 8, 0, 0},
         {0, 0, 1},
         NONE},
    };
    for (size_t c = 0; c < LKS_COUNT(cases); c++) {
        const lks_seq *seqs[MOST];
        uint32_t rows[MOST];
        size_t n = 0;
        for (; n < MOST && cases[c].seqs[n].end > 0; n++)
            seqs[n] = &cases[c].seqs[n];
        size_t victim = lks_sched_plan(seqs, n, cases[c].limits, rows);
        EXPECT(victim == cases[c].victim, "%s: victim %zd", cases[c].name, victim);
        for (size_t i = 0; victim == NONE && i < n; i++)
            EXPECT(rows[i] == cases[c].rows[i], "%s: sequence %zu got %u rows", cases[c].name, i, rows[i]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_plans)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
