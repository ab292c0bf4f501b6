/* Sampling must equal, bit for bit, a reference that sorts. */
#include "tests/kernels/rig.h"

#define MAX_OUTPUTS 256
#define MAX_ADJUSTMENTS 40

typedef struct {
    float logit;
    uint32_t token;
} entry;

typedef struct {
    const test_rig *rig;
    const float *logits;
} sample_pass;

typedef enum { SMOOTH, FLAT, TIED, PEAKED, BROKEN, ALL_NAN, N_PATTERNS } pattern;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const sample_pass *pass = model;
    pass->rig->backend->sample(pass->rig->device, pass->logits);
}

static int most_likely_first(const void *left, const void *right) {
    const entry *a = left, *b = right;
    return a->logit != b->logit ? (a->logit > b->logit ? -1 : 1) : a->token < b->token ? -1 : 1;
}

static uint64_t total_mass(const entry *sorted, size_t count, float inverse_temperature) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += lks_mass(sorted[i].logit, sorted[0].logit, inverse_temperature);
    return total;
}

/* Keeps the first `wanted` and all that tie with the last of them. */
static size_t with_ties(const entry *sorted, size_t count, size_t wanted) {
    while (wanted < count && sorted[wanted].logit == sorted[wanted - 1].logit)
        wanted++;
    return wanted;
}

static uint32_t reference_draw(const entry *sorted, size_t count, const lks_sampler *sampler) {
    const float best = sorted[0].logit, inverse = 1.0f / sampler->temperature;
    if (sampler->top_k > 0 && sampler->top_k < count)
        count = with_ties(sorted, count, sampler->top_k);
    uint64_t needed = lks_nucleus_mass(sampler->top_p, total_mass(sorted, count, inverse)), held = 0;
    size_t nucleus = 0;
    while (nucleus < count && held < needed)
        held += lks_mass(sorted[nucleus++].logit, best, inverse);
    count = sampler->top_p < 1.0f ? with_ties(sorted, count, nucleus) : count;
    entry winner = {-INFINITY, 0};
    for (size_t i = 0; i < count; i++) {
        entry noisy = {lks_noisy_score(sorted[i].logit, best, inverse, sampler->noise_key, sorted[i].token),
                       sorted[i].token};
        if (lks_mass(sorted[i].logit, best, inverse) >= lks_min_mass(sampler->min_p) &&
            most_likely_first(&noisy, &winner) < 0)
            winner = noisy;
    }
    return winner.token;
}

static void sort_logits(entry *sorted, const float *logits, uint32_t vocab, const lks_adjustment *by,
                        size_t n_by, const uint32_t *mask) {
    for (uint32_t token = 0; token < vocab; token++)
        sorted[token] = (entry){lks_clean_logit(logits[token]), token};
    for (size_t i = 0; i < n_by; i++)
        sorted[by[i].token].logit = lks_adjust_logit(sorted[by[i].token].logit, by[i]);
    for (uint32_t token = 0; mask && token < vocab; token++)
        if (!(mask[token / 32] & 1u << token % 32))
            sorted[token].logit = -LKS_LOGIT_LIMIT;
    qsort(sorted, vocab, sizeof *sorted, most_likely_first);
}

static lks_sample reference(entry *sorted, const float *logits, uint32_t vocab, const lks_sampler *sampler,
                            const lks_adjustment *adjustments, const uint32_t *mask) {
    lks_sample want = {.token = sampler->forced};
    sort_logits(sorted, logits, vocab, NULL, 0, NULL);
    const float best = sorted[0].logit;
    const uint64_t total = total_mass(sorted, vocab, 1.0f);
    for (size_t i = 0; i < sampler->n_top; i++) {
        want.top_tokens[i] = sorted[i].token;
        want.top_logprobs[i] = lks_logprob(sorted[i].logit, best, total);
    }
    if (sampler->n_adjustments > 0 || mask)
        sort_logits(sorted, logits, vocab, adjustments + sampler->first_adjustment, sampler->n_adjustments,
                    mask);
    if (sampler->forced == LKS_NO_TOKEN)
        want.token = sampler->temperature > 0 ? reference_draw(sorted, vocab, sampler) : sorted[0].token;
    want.logprob = lks_logprob(lks_clean_logit(logits[want.token]), best, total);
    return want;
}

static float random_logit(test_rig *rig, pattern kind) {
    static const float broken[] = {NAN, -INFINITY, -0.0f, 0.0f, -3e38f, -1.0f};
    float bell = rig_uniform(rig) + rig_uniform(rig) + rig_uniform(rig);
    switch (kind) {
    case FLAT:
        return bell * 1e-3f - 5.0f;
    case TIED:
        return rintf(bell * 2.0f);
    case PEAKED:
        return bell * bell * bell * 4.0f;
    case BROKEN:
        return broken[rig_random(rig) % COUNT(broken)];
    case ALL_NAN:
        return NAN;
    default:
        return bell * 3.0f;
    }
}

#define PICK(rig, ...) ((const float[]){__VA_ARGS__}[rig_random(rig) % COUNT(((const float[]){__VA_ARGS__}))])

/* Appends the sampler's adjustments to the step's. */
static lks_sampler random_sampler(test_rig *rig, uint32_t vocab, lks_adjustment *adjustments,
                                  uint32_t *n_adjustments) {
    lks_sampler sampler = {.noise_key = lks_noise_key(rig_random(rig), 0, 7),
                           .first_adjustment = *n_adjustments};
    sampler.temperature = PICK(rig, 0.0f, 1e-6f, 0.3f, 0.7f, 1.0f, 1.0f, 2.0f, 100.0f);
    sampler.top_p = PICK(rig, 1.0f, 1.0f, 1.0f, 0.999999f, 0.9f, 0.5f, 0.1f, 0.0f);
    sampler.min_p = PICK(rig, 0.0f, 0.0f, 0.0f, 0.0f, 1e-20f, 0.05f, 0.5f, 1.0f);
    sampler.top_k = (uint32_t)PICK(rig, 0, 0, 0, 1, 2, 40, 3000, 1e9f);
    sampler.forced = rig_random(rig) % 10 == 0 ? rig_random(rig) % vocab : LKS_NO_TOKEN;
    sampler.want_logprobs = rig_random(rig) % 2;
    sampler.n_top = sampler.want_logprobs ? rig_random(rig) % (LKS_MAX_TOP_LOGPROBS + 1) : 0;
    sampler.n_top = sampler.n_top < vocab ? sampler.n_top : vocab;
    uint32_t wanted = rig_random(rig) % 2 ? rig_random(rig) % MAX_ADJUSTMENTS : 0,
             stride = vocab / MAX_ADJUSTMENTS + 2;
    for (uint32_t token = rig_random(rig) % stride; token < vocab && sampler.n_adjustments < wanted;
         token += stride) {
        lks_adjustment *by = &adjustments[(*n_adjustments)++];
        *by = (lks_adjustment){token, .repeat = PICK(rig, 1.0f, 1.3f, 0.5f)};
        by->add = PICK(rig, 0.0f, 0.0f, -0.7f, 2.0f, 6.0f, -100.0f, -INFINITY);
        sampler.n_adjustments++;
    }
    return sampler;
}

/* It allows one token, about a hundredth, about half, or nearly all. */
static void random_mask(test_rig *rig, uint32_t vocab, uint32_t *mask) {
    const uint32_t percent = (uint32_t)PICK(rig, 0, 1, 50, 99), sure = rig_random(rig) % vocab;
    memset(mask, 0, lks_mask_words(vocab) * sizeof *mask);
    for (uint32_t token = 0; token < vocab; token++)
        mask[token / 32] |= (uint32_t)(token == sure || rig_random(rig) % 100 < percent) << token % 32;
}

static void expect_sample(const lks_sample *got, const lks_sample *want, const lks_sampler *sampler,
                          uint32_t vocab) {
    require(got->token == want->token,
            "token %u, not %u, of %u: temperature %g, top_k %u, top_p %g, min_p %g", got->token, want->token,
            vocab, sampler->temperature, sampler->top_k, sampler->top_p, sampler->min_p);
    expect_same_bits(&got->logprob, &want->logprob, sampler->want_logprobs, "logprob");
    expect_same_bits(got->top_logprobs, want->top_logprobs, sampler->n_top, "top logprobs");
    assert_memory_equal(got->top_tokens, want->top_tokens, sampler->n_top * sizeof(uint32_t));
}

static void check_random_rows(uint32_t vocab, uint32_t n_outputs) {
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_rows = MAX_OUTPUTS, .max_outputs = n_outputs, .vocab = vocab});
    const size_t count = (size_t)n_outputs * vocab;
    float *logits = rig_take(&rig, count, sizeof *logits);
    lks_sampler *samplers = rig_take(&rig, n_outputs, sizeof *samplers);
    lks_adjustment *adjustments = rig_take(&rig, (size_t)n_outputs * MAX_ADJUSTMENTS, sizeof *adjustments);
    lks_sample *want = rig_take(&rig, n_outputs, sizeof *want);
    entry *sorted = rig_take(&rig, vocab, sizeof *sorted);
    uint32_t *masks = rig_take(&rig, n_outputs * lks_mask_words(vocab), sizeof *masks);
    lks_step step = {.n_rows = 1,
                     .samplers = samplers,
                     .n_outputs = n_outputs,
                     .adjustments = adjustments,
                     .masks = masks};
    for (size_t row = 0; row < n_outputs; row++) {
        for (size_t i = 0; i < vocab; i++)
            logits[row * vocab + i] = random_logit(&rig, (pattern)(row % N_PATTERNS));
        if (row % 23 == 22)
            logits[row * vocab + vocab - 1] = INFINITY;
        samplers[row] = random_sampler(&rig, vocab, adjustments, &step.n_adjustments);
        uint32_t *mask = rig_random(&rig) % 3 == 0 ? masks + step.n_masks * lks_mask_words(vocab) : NULL;
        if (mask) {
            random_mask(&rig, vocab, mask);
            samplers[row].mask = ++step.n_masks;
        }
        want[row] = reference(sorted, logits + row * vocab, vocab, &samplers[row], adjustments, mask);
    }
    sample_pass pass = {&rig, rig_upload(&rig, logits, count)};
    for (size_t p = 0; p <= rig_count_paths(&rig); p++) {
        rig.path = p > 0 ? rig_paths[p - 1] : rig.path;
        lks_sample *got = rig_take(&rig, n_outputs, sizeof *got);
        rig_run(&rig, step, issue, &pass, got);
        for (size_t row = 0; row < n_outputs; row++)
            expect_sample(&got[row], &want[row], &samplers[row], vocab);
    }
    expect_same_bits(rig_download(&rig, pass.logits, count), logits, count, "the logits afterwards");
    rig_close(&rig);
}

static void test_sampling_equals_the_sorted_reference(void **state) {
    (void)state;
    static const uint32_t small_vocabs[] = {1, 5, 6, 31, 256, 257, 1000, 4099};
    for (size_t i = 0; i < COUNT(small_vocabs); i++)
        check_random_rows(small_vocabs[i], MAX_OUTPUTS);
    check_random_rows(32000, 1);
    check_random_rows(151936, 18);
}

static void test_sweep_of_samplers(void **state) {
    (void)state;
    check_random_rows(1500, 24);
    check_random_rows(16500, 3);
}

/* Draws at many positions under one seed, against probabilities worked out by hand. */
static void test_draws_follow_the_softmax(void **state) {
    (void)state;
    enum { VOCAB = 5, STEPS = 80 };
    static const float odds[VOCAB] = {4, 16, 1, 9, 0};
    static const struct {
        const char *name;
        float temperature, top_p, min_p;
        uint32_t top_k;
        double want[VOCAB];
    } cases[] = {
        {"temperature 1", 1, 1, 0, 0, {4 / 30., 16 / 30., 1 / 30., 9 / 30.}},
        {"temperature 2", 2, 1, 0, 0, {0.2, 0.4, 0.1, 0.3}},
        {"top_k 2", 1, 1, 0, 2, {0, 16 / 25., 0, 9 / 25.}},
        {"top_p 0.75 after temperature 2", 2, 0.75f, 0, 0, {2 / 9., 4 / 9., 0, 3 / 9.}},
        {"min_p 0.2", 1, 1, 0.2f, 0, {4 / 29., 16 / 29., 0, 9 / 29.}},
    };
    test_rig rig;
    rig_open(&rig, (lks_limits){.max_rows = MAX_OUTPUTS, .max_outputs = MAX_OUTPUTS, .vocab = VOCAB});
    rig.path.graphs = true; /* A replayed step must still read its own samplers. */
    float logits[MAX_OUTPUTS * VOCAB];
    for (size_t i = 0; i < COUNT(logits); i++)
        logits[i] = logf(odds[i % VOCAB]);
    sample_pass pass = {&rig, rig_upload(&rig, logits, COUNT(logits))};
    lks_sampler samplers[MAX_OUTPUTS];
    lks_sample *samples = rig_take(&rig, MAX_OUTPUTS, sizeof *samples);
    for (size_t c = 0; c < COUNT(cases); c++) {
        const double draws = STEPS * MAX_OUTPUTS;
        float counts[VOCAB] = {0};
        for (uint32_t step = 0; step < STEPS; step++) {
            for (uint32_t i = 0; i < MAX_OUTPUTS; i++)
                samplers[i] = (lks_sampler){lks_noise_key(c, 0, step * MAX_OUTPUTS + i),
                                            cases[c].temperature,
                                            cases[c].top_p,
                                            cases[c].min_p,
                                            cases[c].top_k,
                                            .forced = LKS_NO_TOKEN};
            rig_run(&rig, (lks_step){.n_rows = 1, .samplers = samplers, .n_outputs = MAX_OUTPUTS}, issue,
                    &pass, samples);
            for (size_t i = 0; i < MAX_OUTPUTS; i++) {
                require(samples[i].token < VOCAB, "token %u", samples[i].token);
                counts[samples[i].token]++;
            }
        }
        for (size_t token = 0; token < VOCAB; token++) {
            double p = cases[c].want[token];
            expect_near(counts[token], draws * p, 4 * sqrt(draws * p * (1 - p)), cases[c].name, token);
        }
    }
    rig_close(&rig);
}

static void test_logprobs_are_the_log_softmax(void **state) {
    (void)state;
    enum { VOCAB = 50000 };
    test_rig rig;
    rig_open(&rig, (lks_limits){.vocab = VOCAB});
    const float *logits = rig_randoms(&rig, VOCAB, 3, 12);
    double total = 0.0;
    for (size_t i = 0; i < VOCAB; i++)
        total += exp((double)logits[i]);
    lks_sampler sampler = {.top_p = 1, .forced = 123, .n_top = LKS_MAX_TOP_LOGPROBS, .want_logprobs = true};
    lks_sample got;
    sample_pass pass = {&rig, rig_upload(&rig, logits, VOCAB)};
    rig_run(&rig, (lks_step){.n_rows = 1, .samplers = &sampler, .n_outputs = 1}, issue, &pass, &got);
    expect_near(got.logprob, logits[123] - log(total), 1e-5, "the forced token", 0);
    for (size_t i = 0; i < LKS_MAX_TOP_LOGPROBS; i++)
        expect_near(got.top_logprobs[i], logits[got.top_tokens[i] % VOCAB] - log(total), 1e-5, "top", i);
    rig_close(&rig);
}

int run_sample_tests(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_sampling_equals_the_sorted_reference),
        cmocka_unit_test(test_sweep_of_samplers),
        cmocka_unit_test(test_draws_follow_the_softmax),
        cmocka_unit_test(test_logprobs_are_the_log_softmax),
    };
    return cmocka_run_group_tests_name("sample", tests, NULL, NULL);
}
