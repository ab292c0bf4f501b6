/* Sampling one row as kernels/sampling.h defines it, without sorting. */
#include "kernels/cpu/isa/lanes.h"

/* This far below the best, after scaling, a token has no mass and cannot win. */
#define MASSLESS_GAP 29.0f
#define DIGIT_BITS 11
#define RUN ((size_t)256)

/* The tokens still in the draw, by ascending id, in the draw's scratch arrays. */
typedef struct {
    float *values;
    uint32_t *tokens;
    uint64_t *masses;
    size_t count;
} candidates;

/* The sum of lks_mass, in two passes: AVX2 can vectorise the power but not its conversion to 64 bits. */
static uint64_t weigh(uint64_t *restrict masses, const float *restrict values, size_t count, float best,
                      float inverse_temperature) {
    uint64_t total = 0;
    for (size_t first = 0; first < count; first += RUN) {
        float powers[RUN];
        size_t n = lks_min_size(RUN, count - first);
        for (size_t i = 0; i < n; i++)
            powers[i] = lks_exp2((values[first + i] - best) * inverse_temperature * LKS_LOG2E) *
                        lks_pow2(LKS_MASS_BITS);
        for (size_t i = 0; i < n; i++) {
            masses[first + i] = (uint64_t)(int64_t)powers[i];
            total += masses[first + i];
        }
    }
    return total;
}

/* Fills top_tokens, and top_logprobs with their logits. */
static size_t find_top(const float *values, size_t vocab, size_t wanted, lks_sample *sample) {
    float *logits = sample->top_logprobs;
    size_t count = 0;
    for (size_t token = 0; token < vocab && wanted > 0; token++) {
        if (count == wanted && values[token] <= logits[count - 1])
            continue;
        size_t at = count < wanted ? count++ : count - 1;
        for (; at > 0 && logits[at - 1] < values[token]; at--) {
            logits[at] = logits[at - 1];
            sample->top_tokens[at] = sample->top_tokens[at - 1];
        }
        logits[at] = values[token];
        sample->top_tokens[at] = (uint32_t)token;
    }
    return count;
}

/* Orders floats as unsigned numbers. */
static uint32_t rank_of(float value) {
    uint32_t bits = lks_f32_bits(value);
    return bits ^ (bits >> 31 ? 0xFFFFFFFFu : 0x80000000u);
}

/* The highest rank at and above which the candidates hold `needed`, in mass or else in number.
 * It is found a digit at a time, from the most significant. */
static uint32_t find_cut(const candidates *list, bool by_mass, uint64_t needed) {
    uint64_t prefix = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        uint64_t held[1 << DIGIT_BITS] = {0};
        for (size_t i = 0; i < list->count; i++) {
            uint64_t digits = rank_of(list->values[i]) >> shift;
            if (digits >> DIGIT_BITS == prefix)
                held[digits % (1 << DIGIT_BITS)] += by_mass ? list->masses[i] : 1;
        }
        size_t digit = (1 << DIGIT_BITS) - 1;
        for (; digit > 0 && held[digit] < needed; digit--)
            needed -= held[digit];
        prefix = prefix << DIGIT_BITS | digit;
    }
    return (uint32_t)prefix;
}

/* Masses are compared only if least_mass is not 0, and are not valid afterwards. */
static void keep(candidates *list, uint32_t least_rank, uint64_t least_mass) {
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        float value = list->values[i];
        list->values[kept] = value;
        list->tokens[kept] = list->tokens[i];
        kept += rank_of(value) >= least_rank && (least_mass == 0 || list->masses[i] >= least_mass);
    }
    list->count = kept;
}

/* Leaves out the runs whose peak is below the k-th highest peak, since none of their tokens is in the top k.
 */
static candidates gather(const lks_draw *draw, const candidates *peaks, float best,
                         float inverse_temperature) {
    const uint32_t top_k = draw->sampler->top_k;
    const uint32_t least_rank = top_k > 0 && top_k < peaks->count ? find_cut(peaks, false, top_k) : 0;
    candidates list = {draw->values, draw->tokens, draw->masses, 0};
    for (size_t run = 0; run < peaks->count; run++) {
        if (rank_of(peaks->values[run] + 0.0f) < least_rank) /* a peak of -0 may hide a +0 */
            continue;
        for (size_t token = run * RUN; token < lks_min_size((run + 1) * RUN, draw->vocab); token++) {
            float value = list.values[token];
            list.values[list.count] = value;
            list.tokens[list.count] = (uint32_t)token;
            list.count += (value - best) * inverse_temperature > -MASSLESS_GAP;
        }
    }
    return list;
}

/* Gumbel noise is below -ln(1 - u), which the leading ones of u's bits bound without a logarithm. */
static float noise_ceiling(uint64_t noise_key, uint32_t token) {
    int leading_ones = __builtin_clzll(~lks_mix64(noise_key + token * LKS_GOLDEN64) | 1);
    return (float)(leading_ones + 1) * LKS_LN2 + 0.01f;
}

static uint32_t draw_token(const lks_draw *draw, const candidates *peaks, float best) {
    const lks_sampler *sampler = draw->sampler;
    const float inverse_temperature = 1.0f / sampler->temperature;
    candidates list = gather(draw, peaks, best, inverse_temperature);
    if (sampler->top_k > 0 && sampler->top_k < list.count)
        keep(&list, find_cut(&list, false, sampler->top_k), 0);
    if (sampler->top_p < 1.0f || sampler->min_p > 0.0f) {
        uint64_t total = weigh(list.masses, list.values, list.count, best, inverse_temperature);
        uint32_t cut =
            sampler->top_p < 1.0f ? find_cut(&list, true, lks_nucleus_mass(sampler->top_p, total)) : 0;
        keep(&list, cut, lks_min_mass(sampler->min_p));
    }
    uint32_t winner = 0;
    float winning_score = -INFINITY;
    for (size_t i = 0; i < list.count; i++) {
        uint32_t token = list.tokens[i];
        if ((list.values[i] - best) * inverse_temperature + noise_ceiling(sampler->noise_key, token) <
            winning_score)
            continue;
        float score = lks_noisy_score(list.values[i], best, inverse_temperature, sampler->noise_key, token);
        if (score > winning_score) {
            winning_score = score;
            winner = token;
        }
    }
    return winner;
}

/* The first token with the largest value. Adds the largest value of each run to `peaks`. */
static uint32_t find_best(const float *values, size_t vocab, candidates *peaks) {
    size_t token = 0;
    float best = -INFINITY;
    for (size_t first = 0; first < vocab; first += RUN) {
        float largest = lks_largest(values + first, lks_min_size(RUN, vocab - first));
        peaks->values[peaks->count++] = largest;
        token = largest > best ? first : token;
        best = largest > best ? largest : best;
    }
    while (values[token] < best)
        token++;
    return (uint32_t)token;
}

static uint32_t choose(const lks_draw *draw) {
    for (size_t i = 0; i < draw->sampler->n_adjustments; i++) {
        lks_adjustment by = draw->adjustments[i];
        draw->values[by.token] = lks_adjust_logit(draw->values[by.token], by);
    }
    for (uint32_t token = 0; draw->mask && token < draw->vocab; token++)
        draw->values[token] = lks_mask_logit(draw->values[token], draw->mask, token);
    float largest[(LKS_MAX_VOCAB + RUN - 1) / RUN];
    candidates peaks = {.values = largest};
    uint32_t best = find_best(draw->values, draw->vocab, &peaks);
    return draw->sampler->temperature > 0.0f ? draw_token(draw, &peaks, draw->values[best]) : best;
}

void LKS_ISA(sample)(const lks_draw *draw, lks_sample *sample) {
    const lks_sampler *sampler = draw->sampler;
    *sample = (lks_sample){0};
    for (size_t token = 0; token < draw->vocab; token++)
        draw->values[token] = lks_clean_logit(draw->logits[token]);
    float best = 0.0f;
    uint64_t total = 0;
    if (sampler->want_logprobs) {
        best = lks_largest(draw->values, draw->vocab);
        total = weigh(draw->masses, draw->values, draw->vocab, best, 1.0f);
        for (size_t i = find_top(draw->values, draw->vocab, sampler->n_top, sample); i-- > 0;)
            sample->top_logprobs[i] = lks_logprob(sample->top_logprobs[i], best, total);
    }
    sample->token = sampler->forced != LKS_NO_TOKEN ? sampler->forced : choose(draw);
    if (sampler->want_logprobs)
        sample->logprob = lks_logprob(lks_clean_logit(draw->logits[sample->token]), best, total);
}
