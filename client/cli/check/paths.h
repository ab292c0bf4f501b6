/* client/cli/check/paths.h: the paths that `lockstep check` tries. */
#ifndef LKS_CLIENT_CLI_CHECK_PATHS_H
#define LKS_CLIENT_CLI_CHECK_PATHS_H

#include "client/cli/check/trial.h"

#define LKS_MAX_PATHS 600
#define LKS_CROWD 32
#define LKS_CHECK_PAGE_ROWS 64
#define LKS_CHECK_PART_KEYS 256 /* of attention */
#define LKS_WHOLE UINT32_MAX    /* a chunk as wide as the long sequence, or all threads */

/* The sequences that a path runs. With --full, a path that has a short one also has the long one. */
typedef enum {
    LKS_ON_SHORT,      /* the greedy one and the sampled one take turns, so that stale pages never fit */
    LKS_ON_BOTH,       /* a short one, then the long one */
    LKS_ON_LONG,       /* only the long one */
    LKS_ON_GREEDY,     /* the short one that was decoded greedily */
    LKS_ON_SAMPLED,    /* the short one that was sampled */
    LKS_ON_NEIGHBOURS, /* none but the neighbours */
} lks_subject;

/* What is done with the sequences, beyond computing them in some way. */
typedef enum {
    LKS_BY_WAY,
    /* Speculation. */
    LKS_BY_EVERY_LENGTH,
    LKS_BY_VERIFIED_ROWS,
    LKS_BY_BLOCKS_AT_EDGES,
    LKS_BY_LONG_BLOCKS,
    LKS_BY_BUDGETS,
    LKS_BY_STOPS,
    LKS_BY_WRONG_DRAFTS,
    LKS_BY_MASKED_DRAFTS,
    LKS_BY_DRAFTING_CROWD,
    LKS_BY_CONTROLLER,
    LKS_BY_HIT_ON_DRAFTS,
    LKS_BY_OWN_DRAFTER,
    /* The prefix cache. */
    LKS_BY_MISS,
    LKS_BY_HIT,
    LKS_BY_HIT_ON_REPLY,
    LKS_BY_PARTIAL_HIT,
    LKS_BY_SHARING,
    LKS_BY_ARENA,
    LKS_BY_DISK,
    LKS_BY_PREEMPTION,
    /* Only for a model with checkpoints. */
    LKS_BY_REJECTIONS,
    LKS_BY_PARTINGS,
    LKS_BY_FORK,
    /* The rest need private daemons. */
    LKS_BY_KILLING,
    LKS_BY_CONTEXT_END,
    LKS_BY_RESTART,
    LKS_BY_SPLIT,
    LKS_BY_AUTO_SPLIT,
    LKS_BY_ROLES,
    LKS_BY_REPLICAS,
    LKS_BY_DRAFT_WORKER,
    LKS_BY_SELF_DRAFTING,
    /* Only for a model with experts. */
    LKS_BY_HALF_CACHE,
    LKS_BY_SMALLEST_CACHE,
} lks_method;

typedef struct {
    char name[64];
    lks_way way;
    lks_subject subject;
    uint32_t requests; /* at once, neighbours making up the number; 0 is alone */
    lks_method method;
    uint32_t verified_rows; /* in one step, by all the requests together */
} lks_path;

typedef struct {
    lks_path items[LKS_MAX_PATHS];
    size_t count;
} lks_paths;

/* extra_width is one more chunk width to try, or 0. */
void lks_paths_list(lks_paths *paths, const lks_facts *facts, uint32_t extra_width, bool is_private);
/* False, with the reason in `why`, if the path cannot run on this daemon with sequences of up to n_rows. */
bool lks_path_applies(const lks_path *path, const lks_facts *facts, uint32_t n_rows, lks_label *why);

#endif
