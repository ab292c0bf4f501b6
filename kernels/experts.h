/* kernels/experts.h: the arguments of a mixture of experts. */
#ifndef LKS_KERNELS_EXPERTS_H
#define LKS_KERNELS_EXPERTS_H

#include "kernels/quant/types.h"
#include "kernels/rows.h"

#define LKS_MAX_EXPERTS 512
#define LKS_MAX_CHOSEN_EXPERTS 16
#define LKS_MAX_WAVE 32
#define LKS_EXPERT_ALIGNMENT 64
#define LKS_EXPERT_OVERREAD 1024 /* a GPU may read this far past an expert's end */

enum { LKS_GATE, LKS_UP, LKS_DOWN, LKS_EXPERT_MATRICES };

/* One matrix for each expert, of one shape and type, with columns in multiples of 32. They stay in the file's
 * block layout, and kernels find them through a table of addresses. */
typedef struct lks_bank lks_bank;

/* The largest of any layer. All zero without experts. */
typedef struct {
    uint32_t n_experts, n_chosen, hidden, ffn;
} lks_expert_limits;

typedef enum {
    LKS_SCORE_SOFTMAX,       /* over all experts */
    LKS_SCORE_SQRT_SOFTPLUS, /* of each by itself */
} lks_expert_score;

/* Chooses the n_chosen largest score + bias, in descending order; among equals the lowest index wins. */
typedef struct {
    lks_columns logits; /* [n_experts] */
    uint32_t n_experts, n_chosen;
    lks_expert_score score;
    const float *bias; /* [n_experts], or NULL. It plays no part in the weights. */
    /* NULL, or [vocab][n_chosen] whole numbers: each token's experts, in place of a choice. */
    const float *table;
    bool normalizes; /* weight = scale * score / (sum of the chosen scores + 1e-20), or else scale * score */
    float scale;
} lks_router;

/* y = sum over a row's chosen experts, in their order, of weight * down(swiglu(gate x, up x)). */
typedef struct {
    const lks_bank *gate, *up, *down; /* gate and up have one shape; types may differ */
    float limit;                      /* as in lks_clamped_swiglu */
    bool accumulate;                  /* y += instead of y = */
} lks_experts;

/* As lks_experts, without banks. Each expert is one piece of memory, which may be elsewhere in every step. */
typedef struct {
    lks_type types[LKS_EXPERT_MATRICES];
    /* In that piece. They are multiples of LKS_EXPERT_ALIGNMENT, like its address. */
    size_t offsets[LKS_EXPERT_MATRICES];
    uint32_t hidden, ffn;
    float limit;
    bool accumulate;
} lks_loose_experts;

typedef struct {
    uint32_t expert;
    uint32_t n_picks; /* how often the step's rows chose it: at least once */
    const uint8_t *memory;
} lks_wave_member;

/* Some of the experts that a step has chosen. */
typedef struct {
    lks_wave_member members[LKS_MAX_WAVE];
    uint32_t count;
} lks_wave;

/* Numbers a device's waves from 1, and apart from them its sends. 0 is none. */
typedef uint64_t lks_ticket;

LKS_SHARED float lks_clamp_gate(float gate, float limit) {
    return limit > 0.0f && gate > limit ? limit : gate;
}

LKS_SHARED float lks_clamp_up(float up, float limit) {
    return limit > 0.0f && up < -limit ? -limit : lks_clamp_gate(up, limit);
}

/* A limit of 0 is none. */
LKS_SHARED float lks_clamped_swiglu(float gate, float up, float limit) {
    return lks_swiglu(lks_clamp_gate(gate, limit), lks_clamp_up(up, limit));
}

LKS_SHARED float lks_sqrt_softplus(float x) {
    return sqrtf(lks_softplus(x));
}

#endif
