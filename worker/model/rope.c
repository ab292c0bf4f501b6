#include "worker/model/rope.h"

#include <math.h>
#include <string.h>

#define DEFAULT_THETA 10000.0
#define MAX_CONTEXT (1u << 24) /* an angle is an f32 position times a frequency */

static lks_rope_scaling find_scaling(const lks_settings *settings, const char *name) {
    static const struct {
        const char *name;
        lks_rope_scaling scaling;
    } known[] = {{"default", LKS_ROPE_PLAIN},
                 {"none", LKS_ROPE_PLAIN},
                 {"linear", LKS_ROPE_LINEAR},
                 {"llama3", LKS_ROPE_LLAMA3},
                 {"yarn", LKS_ROPE_YARN}};
    for (size_t i = 0; i < LKS_COUNT(known); i++)
        if (strcmp(name, known[i].name) == 0)
            return known[i].scaling;
    lks_settings_refuse(settings, LKS_EUNSUPPORTED,
                        "RoPE type \"%.40s\" is not supported (default, linear, llama3 and yarn are)", name);
    return LKS_ROPE_PLAIN;
}

static double yarn_gain(double factor, double strength) {
    return factor > 1 ? 0.1 * strength * log(factor) + 1 : 1;
}

/* For keys where 0 means "not set". */
static double positive_or(const lks_settings *settings, const char *key, double fallback) {
    return lks_setting_real(settings, key, 0) == 0 ? fallback : lks_setting_positive(settings, key, fallback);
}

static void check(const lks_settings *settings, const lks_rope *rope) {
    if (rope->theta <= 1)
        lks_settings_refuse(settings, LKS_EFORMAT, "the RoPE base is %g, but must be above 1", rope->theta);
    if (rope->fast_turns < rope->slow_turns)
        lks_settings_refuse(settings, LKS_EFORMAT,
                            "RoPE scaling has a high bound of %g below its low bound of %g", rope->fast_turns,
                            rope->slow_turns);
}

static void read_yarn(const lks_settings *group, uint32_t context, lks_rope *rope) {
    rope->factor = lks_setting_positive(group, "factor", (double)context / rope->original_context);
    rope->fast_turns = positive_or(group, "beta_fast", 32);
    rope->slow_turns = positive_or(group, "beta_slow", 1);
    rope->whole_pairs = lks_setting_flag(group, "truncate", true);
    double own = positive_or(group, "mscale", 0), all = positive_or(group, "mscale_all_dim", 0);
    double gain = own > 0 && all > 0 ? yarn_gain(rope->factor, own) / yarn_gain(rope->factor, all)
                                     : yarn_gain(rope->factor, 1);
    rope->gain = lks_setting_positive(group, "attention_factor", gain);
}

static lks_settings scaling_group(const lks_settings *config) {
    lks_settings group = lks_setting_group(config, "rope_scaling");
    return json_object_size(group.object) > 0 ? group : lks_setting_group(config, "rope_parameters");
}

/* Someone who adds rope_scaling to a config with rope_parameters does not mean to lose its other keys. */
static double read_anywhere(const lks_settings *config, const char *key, double fallback) {
    lks_settings group = scaling_group(config), parameters = lks_setting_group(config, "rope_parameters");
    const lks_settings *places[] = {&group, config, &parameters};
    for (size_t i = 0; i < LKS_COUNT(places); i++)
        if (lks_setting(places[i], key))
            return lks_setting_positive(places[i], key, LKS_REQUIRED);
    return fallback;
}

double lks_rope_turned_share(const lks_settings *config, double fallback) {
    return read_anywhere(config, "partial_rotary_factor", fallback);
}

lks_rope lks_rope_from_group(const lks_settings *config, const lks_settings *group, double theta,
                             uint32_t context) {
    static const char original[] = "original_max_position_embeddings";
    const char *type = lks_setting_text(group, "rope_type", lks_setting_text(group, "type", "default"));
    lks_rope rope = {
        .scaling = find_scaling(config, type),
        .theta = theta,
        .factor = 1,
        .gain = 1,
        .original_context = lks_setting_count(lks_setting(config, original) ? config : group, original,
                                              context, 1, UINT32_MAX),
    };
    if (rope.scaling == LKS_ROPE_YARN)
        read_yarn(group, context, &rope);
    else if (rope.scaling != LKS_ROPE_PLAIN)
        rope.factor = lks_setting_positive(group, "factor", LKS_REQUIRED);
    if (rope.scaling == LKS_ROPE_LLAMA3) {
        rope.slow_turns = lks_setting_positive(group, "low_freq_factor", LKS_REQUIRED);
        rope.fast_turns = lks_setting_positive(group, "high_freq_factor", LKS_REQUIRED);
    }
    check(config, &rope);
    return rope;
}

lks_rope lks_rope_from_config(const lks_settings *config, uint32_t context) {
    lks_settings group = scaling_group(config);
    if (lks_setting(&group, "full_attention") || lks_setting(&group, "sliding_attention"))
        lks_settings_refuse(config, LKS_EUNSUPPORTED,
                            "RoPE parameters for each layer type are not supported");
    if (lks_setting_flag(config, "rope_interleaved", false))
        lks_settings_refuse(config, LKS_EUNSUPPORTED, "rope_interleaved is not supported");
    return lks_rope_from_group(config, &group, read_anywhere(config, "rope_theta", DEFAULT_THETA), context);
}

lks_rope lks_rope_from_gguf(const lks_settings *keys, const char *usual_scaling, uint32_t context) {
    lks_rope rope = {
        .scaling = find_scaling(keys, lks_setting_text(keys, "rope.scaling.type", usual_scaling)),
        .theta = lks_setting_positive(keys, "rope.freq_base", DEFAULT_THETA),
        .factor = positive_or(keys, "rope.scaling.factor", positive_or(keys, "rope.scale_linear", 1)),
        .gain = positive_or(keys, "rope.scaling.attn_factor", 1),
        .original_context =
            lks_setting_count(keys, "rope.scaling.original_context_length", context, 1, UINT32_MAX),
    };
    if (rope.scaling == LKS_ROPE_LLAMA3)
        lks_settings_refuse(keys, LKS_EFORMAT,
                            "a GGUF gives llama3 RoPE scaling as the tensor rope_freqs.weight");
    if (rope.scaling == LKS_ROPE_YARN) {
        rope.fast_turns = positive_or(keys, "rope.scaling.yarn_beta_fast", 32);
        rope.slow_turns = positive_or(keys, "rope.scaling.yarn_beta_slow", 1);
        rope.whole_pairs = true;
        rope.gain *= positive_or(keys, "rope.scaling.yarn_attn_factor", yarn_gain(rope.factor, 1));
        if (lks_setting_real(keys, "rope.scaling.yarn_ext_factor", 1) != 1 ||
            lks_setting_real(keys, "rope.scaling.yarn_log_multiplier", 0) != 0)
            lks_settings_refuse(keys, LKS_EUNSUPPORTED,
                                "yarn_ext_factor and yarn_log_multiplier are not supported");
    }
    check(keys, &rope);
    return rope;
}

uint32_t lks_rope_context(const lks_rope *rope, uint32_t context) {
    double extended = rope->scaling == LKS_ROPE_YARN ? round(rope->factor * rope->original_context) : 0;
    return (uint32_t)fmin(fmax(context, extended), MAX_CONTEXT);
}

/* 0 up to `from`, and 1 from `to`. */
static double ramp(double x, double from, double to) {
    return fmin(fmax((x - from) / (to == from ? 1e-3 : to - from), 0), 1);
}

/* The pair, as a real number, that makes this many turns over the original context. */
static double pair_with_turns(const lks_rope *rope, uint32_t head_dim, double turns) {
    return head_dim * log(rope->original_context / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

/* How much of the slowing applies to a pair, from 0 to 1. */
static double slowed_share(const lks_rope *rope, uint32_t head_dim, uint32_t pair, double frequency) {
    if (rope->scaling == LKS_ROPE_LLAMA3)
        return 1 - ramp(rope->original_context * frequency / (2 * M_PI), rope->slow_turns, rope->fast_turns);
    if (rope->scaling != LKS_ROPE_YARN)
        return rope->scaling == LKS_ROPE_LINEAR;
    double first = pair_with_turns(rope, head_dim, rope->fast_turns);
    double last = pair_with_turns(rope, head_dim, rope->slow_turns);
    return ramp(pair, fmax(rope->whole_pairs ? floor(first) : first, 0),
                fmin(rope->whole_pairs ? ceil(last) : last, head_dim - 1));
}

void lks_rope_frequencies(const lks_rope *rope, uint32_t head_dim, float *out) {
    for (uint32_t pair = 0; pair < head_dim / 2; pair++) {
        /* Rounded to f32 at the steps where training rounds it: far positions magnify the last bit. */
        double exponent = (float)(2 * pair) / (float)head_dim;
        double frequency = 1.0f / (float)pow(rope->theta, exponent);
        double share = slowed_share(rope, head_dim, pair, frequency);
        out[pair] = (float)(frequency * (1 - share) + frequency / rope->factor * share);
    }
}
