/* proto/job.h: the settings that travel with a request from the API to the device. */
#ifndef LKS_PROTO_JOB_H
#define LKS_PROTO_JOB_H

#include <stdbool.h>
#include <stdint.h>

/* The worker asserts that these equal the kernels' own. */
#define LKS_PAGE_ROWS 64
#define LKS_CHECKPOINT_ROWS 128
#define LKS_TOP_LOGPROBS 20
#define LKS_THRESHOLDS 16
#define LKS_MAX_DRAFTS 31 /* in one job */
#define LKS_TOKEN_NONE UINT32_MAX

/* What a slot of the cache holds: the rows of some positions, or the state at one that no page has. */
typedef enum { LKS_PAGES, LKS_CHECKPOINTS, LKS_SLOT_CLASSES } lks_slot_class;

typedef struct {
    float temperature; /* 0 is greedy */
    uint32_t top_k;    /* 0 is off */
    float top_p;       /* 1 is off */
    float min_p;       /* 0 is off */
    uint64_t seed;
    uint32_t choice;          /* choices that share a seed draw different noise */
    float repetition_penalty; /* 1 is off; applies to the tokens of the prompt and of the reply */
    float frequency_penalty, presence_penalty; /* 0 is off; count only the reply */
} lks_sampling;

#define LKS_SAMPLING_GREEDY ((lks_sampling){.top_p = 1.0f, .repetition_penalty = 1.0f})

typedef struct {
    uint32_t token;
    float bias;
} lks_logit_bias;

typedef enum {
    LKS_LOGITS_NONE,
    LKS_LOGITS_DIGEST, /* XXH3, 64 bits, of the row's f32 bytes */
    LKS_LOGITS_FULL,   /* the digest and the row */
} lks_logits_mode;

/* Which experts a step reads, if they stream. */
typedef enum {
    LKS_READ_AUTO, /* the chosen ones. A band that uses nearly all starts on a layer before it has chosen. */
    LKS_READ_CHOSEN, /* never any other */
    LKS_READ_LAYERS, /* all */
} lks_expert_reads;

/* Which code runs a step. None of it may change a bit. */
typedef struct {
    uint32_t threads; /* 0 is all */
    bool no_graphs;
    bool plain; /* the code for the oldest supported hardware */
    bool no_avx512;
    lks_expert_reads expert_reads;
    bool starts_cold;    /* a sequence's first row empties the expert caches */
    bool shuffles_reads; /* of experts: they end in a random order */
} lks_kernel_path;

#endif
