/* kernels/sampling.h: the definition of sampling, shared by every back end. Sums are of whole numbers and
 * cuts are by value, so no thread layout can change a result. For one row of logits:
 *   1. NaN reads as -infinity and the rest is clamped to +-LKS_LOGIT_LIMIT (lks_clean_logit).
 *   2. Logprobs are taken here: lks_logprob, with the total of lks_mass at temperature 1.
 *   3. Adjustments apply, and what a mask leaves out becomes -LKS_LOGIT_LIMIT. At temperature 0 the largest
 *      logit wins, and the lowest id among equals.
 *   4. top_k keeps the logits that are at least the k-th largest.
 *   5. top_p keeps those at least t, the largest t for which they hold lks_nucleus_mass of what 4 kept.
 *   6. min_p keeps those whose lks_mass is at least lks_min_mass.
 *   7. The largest lks_noisy_score wins, and the lowest id among equals. */
#ifndef LKS_KERNELS_SAMPLING_H
#define LKS_KERNELS_SAMPLING_H

#include <stdbool.h>
#include <stddef.h>

#include "kernels/scalar.h"

#define LKS_MAX_TOP_LOGPROBS 20
#define LKS_MAX_VOCAB (1u << 22) /* keeps a total of masses within 64 bits */
#define LKS_MASS_BITS 40
#define LKS_LOGIT_LIMIT 1e30f
#define LKS_NO_TOKEN UINT32_MAX

/* Penalties and bias for one token: its logit is divided by `repeat` if positive, else multiplied by it,
 * and then `add` is added. */
typedef struct {
    uint32_t token;
    float repeat, add;
} lks_adjustment;

typedef struct {
    uint64_t noise_key;                       /* lks_noise_key of the position being sampled */
    float temperature;                        /* 0, or at least 1e-6 */
    float top_p;                              /* 1 is off */
    float min_p;                              /* 0 is off */
    uint32_t top_k;                           /* 0 is off */
    uint32_t forced;                          /* a token to score instead of sampling one, or LKS_NO_TOKEN */
    uint32_t first_adjustment, n_adjustments; /* a range of the step's list; tokens are distinct */
    uint32_t mask;                            /* 0, or which of the step's masks, counted from 1 */
    uint32_t n_top;                           /* the most likely tokens to report; needs want_logprobs */
    bool want_logprobs;
} lks_sampler;

typedef struct {
    uint32_t token;
    float logprob;                             /* only with want_logprobs */
    uint32_t top_tokens[LKS_MAX_TOP_LOGPROBS]; /* most likely first, then by id; n_top <= vocabulary */
    float top_logprobs[LKS_MAX_TOP_LOGPROBS];
} lks_sample;

LKS_SHARED uint64_t lks_mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    return x ^ x >> 31;
}

#define LKS_GOLDEN64 0x9E3779B97F4A7C15ull

LKS_SHARED uint64_t lks_noise_key(uint64_t seed, uint32_t choice, uint32_t position) {
    return lks_mix64(lks_mix64(seed + LKS_GOLDEN64) ^ ((uint64_t)choice << 32 | position));
}

/* Adding zero turns -0 into +0, so that equal logits have equal bits. */
LKS_SHARED float lks_clean_logit(float logit) {
    return !(logit > -LKS_LOGIT_LIMIT) ? -LKS_LOGIT_LIMIT
           : logit > LKS_LOGIT_LIMIT   ? LKS_LOGIT_LIMIT
                                       : logit + 0.0f;
}

/* A mask has a bit for each token that may be drawn. */
LKS_SHARED size_t lks_mask_words(size_t vocab) {
    return (vocab + 31) / 32;
}

LKS_SHARED float lks_mask_logit(float logit, const uint32_t *mask, uint32_t token) {
    return mask[token / 32] >> token % 32 & 1 ? logit : -LKS_LOGIT_LIMIT;
}

LKS_SHARED float lks_adjust_logit(float logit, lks_adjustment by) {
    return lks_clean_logit((logit > 0.0f ? logit / by.repeat : logit * by.repeat) + by.add);
}

/* A token's probability relative to the best token's, in fixed point. */
LKS_SHARED uint64_t lks_mass(float logit, float best, float inverse_temperature) {
    return (uint64_t)(lks_exp2((logit - best) * inverse_temperature * LKS_LOG2E) * lks_pow2(LKS_MASS_BITS));
}

LKS_SHARED float lks_logprob(float logit, float best, uint64_t total_mass) {
    return logit - best - lks_ln((float)total_mass * lks_pow2(-LKS_MASS_BITS));
}

LKS_SHARED uint64_t lks_nucleus_mass(float top_p, uint64_t total_mass) {
    uint64_t mass = (uint64_t)((double)top_p * (double)total_mass);
    return mass > 0 ? mass : 1;
}

LKS_SHARED uint64_t lks_min_mass(float min_p) {
    return (uint64_t)(min_p * lks_pow2(LKS_MASS_BITS));
}

/* The noise lies in (-2.9, 16.7), so a token this far below the best cannot win and may be skipped. */
#define LKS_NOISE_SPAN 20.0f

/* The scaled logit plus Gumbel noise: the largest is a draw from the softmax. */
LKS_SHARED float lks_noisy_score(float logit, float best, float inverse_temperature, uint64_t noise_key,
                                 uint32_t token) {
    uint32_t draw = (uint32_t)(lks_mix64(noise_key + token * LKS_GOLDEN64) >> 41);
    float uniform = ((float)draw + 0.5f) * lks_pow2(-23);
    return (logit - best) * inverse_temperature - lks_ln(-lks_ln(uniform)) + 0.0f;
}

#endif
