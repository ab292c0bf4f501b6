/* worker/model/rope.h: rotary position embedding, from a model's settings to its frequencies. */
#ifndef LKS_WORKER_MODEL_ROPE_H
#define LKS_WORKER_MODEL_ROPE_H

#include "worker/format/settings.h"

typedef enum { LKS_ROPE_PLAIN, LKS_ROPE_LINEAR, LKS_ROPE_LLAMA3, LKS_ROPE_YARN } lks_rope_scaling;

typedef struct {
    lks_rope_scaling scaling;
    double theta, factor;
    double gain; /* multiplies cosine and sine */
    uint32_t original_context;
    /* Over the original context, a pair that makes fewer turns than slow_turns is slowed by `factor`, and one
     * that makes more than fast_turns is left alone. Llama 3 and YaRN blend the rest differently. */
    double slow_turns, fast_turns;
    bool whole_pairs; /* YaRN rounds the ends of its blend outwards */
} lks_rope;

/* context is the one that the settings state. Problems are recorded in the settings. */
lks_rope lks_rope_from_config(const lks_settings *config, uint32_t context);
/* The share of each head that is turned. */
double lks_rope_turned_share(const lks_settings *config, double fallback);
/* The scaling that one group of config's keys describes. */
lks_rope lks_rope_from_group(const lks_settings *config, const lks_settings *group, double theta,
                             uint32_t context);
/* usual_scaling is the type of a file that names none. */
lks_rope lks_rope_from_gguf(const lks_settings *keys, const char *usual_scaling, uint32_t context);
/* YaRN extends the stated context. */
uint32_t lks_rope_context(const lks_rope *rope, uint32_t context);
/* In radians per position, [head_dim / 2]. */
void lks_rope_frequencies(const lks_rope *rope, uint32_t head_dim, float *out);

#endif
