/* The n-gram lookup, and the controller against devices whose costs are known. */
#include "tests/engine/check.h"

#include "daemon/draft/controller.h"
#include "daemon/draft/ngram.h"
#include "proto/error.h"

#define KEYS 600

static void test_lookups(void **state) {
    (void)state;
    static const struct {
        const char *text, *guess; /* letters stand for tokens */
    } cases[] = {
        {"abc", ""},
        {"abcdefab", ""},
        {"abcdefabc", "defabcd"},
        {"aaaa", "aaaaa"},
        {"1abcX2abcY2abc", "Y2a"},
        {"1abcX2abcY1abc", "X2a"}, /* the longer match, not the later */
        {"abcdefghij-abcdeXghi", "j-a"},
    };
    for (size_t c = 0; c < LKS_COUNT(cases); c++) {
        for (uint32_t n_prompt = 1; n_prompt == 1 || cases[c].text[n_prompt - 1]; n_prompt++) {
            lks_ngram ngram;
            uint32_t tokens[32], n = 0;
            assert_true(lks_ngram_open(&ngram, n_prompt, LKS_COUNT(tokens)));
            for (const char *at = cases[c].text; *at; at++) {
                tokens[n++] = (uint32_t)*at;
                if (n >= n_prompt)
                    lks_ngram_look_up(&ngram, tokens, n);
            }
            EXPECT((ngram.length > 0) == (*cases[c].guess != 0), "%s: a match of %u", cases[c].text,
                   ngram.length);
            for (uint32_t i = 0; cases[c].guess[i]; i++)
                EXPECT(lks_ngram_guess(&ngram, tokens, i) == (uint32_t)cases[c].guess[i], "%s: guess %u",
                       cases[c].text, i);
            lks_ngram_close(&ngram);
        }
    }
}

typedef struct {
    const char *name;
    double per_row, drafting; /* in plain steps of one row */
    lks_draft_price price;
    uint32_t n_streams;
    double chance;
    uint32_t least, most; /* the width that it should settle on */
} scene;

static double step_cost(const scene *s, uint32_t rows) {
    return 1 + s->per_row * (rows - 1);
}

/* Every stream is as the one that is watched. Some passes are slowed by noise. */
static double mean_width(const scene *s, uint64_t seed) {
    static lks_pace pace;
    lks_record_of_guesses shared = {0};
    lks_odds odds = {.shared = &shared, .hope = 0.65f};
    pace = (lks_pace){.steps.fixed_rows = 48, .drafts.fixed_rows = 48, .pause = 0.03, .keys = KEYS};
    pace.chunk = 512;
    pace.n_streams = pace.n_hopeful = s->n_streams;
    uint32_t sum = 0, n_steps = 600;
    for (uint32_t step = 0; step < n_steps; step++) {
        uint32_t width = lks_choose_width(&pace, s->price, &odds, 0, 15), rows = s->n_streams * (width + 1);
        double noise = random_below(&seed, 10) == 0 ? 4 : 1;
        lks_costs_note(&pace.steps, KEYS, rows, step_cost(s, rows) * noise);
        if (width > 0)
            lks_costs_note(&pace.drafts, KEYS, s->price == LKS_DRAFTS_ONE_BY_ONE ? s->n_streams : rows,
                           s->drafting);
        bool is_right = true;
        for (uint32_t i = 0; is_right && i < (width || s->price != LKS_DRAFTS_FREE ? width : 1); i++) {
            is_right = random_below(&seed, 1000) < s->chance * 1000;
            lks_odds_note(&odds, i, is_right);
        }
        sum += step >= n_steps / 2 ? width : 0;
    }
    return 2.0 * sum / n_steps;
}

static void test_widths(void **state) {
    (void)state;
    static const scene scenes[] = {
        {"a good block drafter on a GPU", 0.015, 0.25, LKS_DRAFTS_IN_ONE_PASS, 1, 0.9, 12, 15},
        {"one that is always wrong", 0.015, 0.25, LKS_DRAFTS_IN_ONE_PASS, 1, 0, 0, 0},
        {"a good one among 32 streams", 0.015, 0.25, LKS_DRAFTS_IN_ONE_PASS, 32, 0.85, 2, 8},
        {"a fair small model", 0.015, 0.2, LKS_DRAFTS_ONE_BY_ONE, 1, 0.8, 2, 7},
        {"a drafter that costs more than the target", 0.015, 1.2, LKS_DRAFTS_ONE_BY_ONE, 1, 1, 0, 0},
        {"free guesses on a CPU", 0.3, 0, LKS_DRAFTS_FREE, 1, 0.7, 1, 4},
        {"rows that cost a step each", 1, 0, LKS_DRAFTS_FREE, 1, 0.9, 0, 1},
    };
    for (const scene *s = scenes; s < scenes + LKS_COUNT(scenes); s++) {
        double width = mean_width(s, 1);
        EXPECT(width >= s->least && width <= s->most, "%s: width %.1f", s->name, width);
    }
}

static void test_drafts_fit_the_spare_rows(void **state) {
    (void)state;
    static lks_pace pace = {.steps.fixed_rows = 480, .n_streams = 4, .n_hopeful = 4};
    lks_record_of_guesses shared = {0};
    lks_odds odds = {.shared = &shared, .hope = 0.99f};
    for (pace.chunk = 1; pace.chunk < 40; pace.chunk++)
        assert_int_equal(lks_choose_width(&pace, LKS_DRAFTS_FREE, &odds, 0, 15),
                         pace.chunk < 4 ? 0 : pace.chunk / 4 - 1);
}

static void test_probes_cost_a_hundredth(void **state) {
    (void)state;
    static lks_pace pace = {.steps.fixed_rows = 48, .drafts.fixed_rows = 48, .n_streams = 1};
    for (int i = 0; i < 4; i++) {
        lks_costs_note(&pace.steps, 0, 1, 1);
        lks_costs_note(&pace.steps, 0, 3, 1.25);
        lks_costs_note(&pace.drafts, 0, 3, 0.5);
    }
    assert_in_range(lks_probe_interval(&pace, LKS_DRAFTS_IN_ONE_PASS, 2), 74, 75);
    for (pace.n_misses = 1; pace.n_misses < 9; pace.n_misses++)
        assert_int_equal((lks_probe_interval(&pace, LKS_DRAFTS_IN_ONE_PASS, 2) + 1) / 75,
                         pace.n_misses < 4 ? pace.n_misses : 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_lookups), cmocka_unit_test(test_widths),
                                       cmocka_unit_test(test_drafts_fit_the_spare_rows),
                                       cmocka_unit_test(test_probes_cost_a_hundredth)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
