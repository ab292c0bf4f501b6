/* daemon/engine/engine.h: runs requests, given as token ids, on supervised workers.
 * Use an engine from its loop's thread only. No callback runs inside the call that caused it, and any
 * function here may be called from inside any callback, except where it says otherwise. */
#ifndef LKS_DAEMON_ENGINE_ENGINE_H
#define LKS_DAEMON_ENGINE_ENGINE_H

#include <stddef.h>
#include <uv.h>

#include "proto/error.h"
#include "proto/experts.h"
#include "proto/job.h"
#include "proto/options.h"
#include "proto/vocabulary.h"

typedef struct lks_engine lks_engine;
typedef struct lks_request lks_request;

/* ---- Life ---- */

typedef struct {
    void *context;
    /* Once, when the model's facts are known and its weights start to load. */
    void (*described)(void *context);
    void (*ready)(void *context); /* once, when the model can first serve */
    /* At most once, before `ready`: the model did not load. Call lks_engine_stop. */
    void (*failed)(void *context, const lks_error *error);
} lks_engine_events;

/* Starts the workers and returns; the model loads in the background. options->model is a local path, and
 * options must outlive the engine. After a failure, *out is only for lks_engine_stop and lks_engine_free. */
bool lks_engine_open(lks_engine **out, uv_loop_t *loop, const lks_options *options, lks_engine_events events,
                     lks_error *err);
/* Ends every request with LKS_EUNAVAILABLE, flushes the cache to --kv-dir, reaps the workers and closes the
 * engine's handles, so that the loop can end. Accepts NULL, and may be called twice. */
void lks_engine_stop(lks_engine *engine);
/* Call after lks_engine_stop, once uv_run has returned. Until then the model's facts stay valid, for work on
 * other threads. Accepts NULL. */
void lks_engine_free(lks_engine *engine);

/* ---- Facts ---- */

typedef struct {
    const char *name, *architecture;
    const char *weight_type; /* the type that holds most of the weights */
    uint32_t vocab;          /* the width of a row of logits; the tokenizer may have fewer tokens */
    uint32_t n_layers;
    uint32_t context;       /* in use: a prompt and its reply hold at most this many tokens */
    uint32_t model_context; /* the model's own limit */
    uint64_t parameters;
    uint64_t weight_bytes;                     /* on the device */
    uint64_t bytes_per_token;                  /* of weights that one decode step reads */
    uint64_t kv_bytes_per_token;               /* of cache that one position holds */
    uint64_t checkpoint_bytes;                 /* 0 where pages hold all state */
    uint64_t expert_bytes, least_expert_cache; /* for all routed experts, and for one token's of a layer */
    uint32_t selects_from;            /* the first position at which attention leaves out some rows, or 0 */
    const char *drafter;              /* "ngram", "dflash", "dspark", "mtp", "model" or "off" */
    const char *drafter_name;         /* of its files, or NULL */
    uint32_t most_drafts;             /* that it proposes at once */
    const lks_vocabulary *vocabulary; /* never NULL, even for a file without a tokenizer */
} lks_engine_model;

/* NULL before `described`, then constant. */
const lks_engine_model *lks_engine_get_model(const lks_engine *engine);

typedef struct {
    uint64_t bytes; /* budgeted, not resident */
    uint32_t pages;
    uint32_t pages_used;   /* by requests, jobs and copies */
    uint32_t pages_cached; /* kept only for later requests */
    uint32_t checkpoints, checkpoints_used, checkpoints_cached;
} lks_kv_status;

typedef struct {
    uint32_t count;                  /* in its layers */
    uint64_t cache_bytes, ram_bytes; /* these and the rest are zero unless they stream */
    lks_expert_setup setup;
    lks_expert_counts counts;
} lks_expert_status;

typedef struct {
    int pid;               /* 0 while there is no process */
    const char *state;     /* "loading", "ready" or "down" */
    char device[24];       /* "cpu" or "cuda:0" */
    char device_name[96];  /* this and what follows `restarts` are zero until the worker first answers */
    char architecture[24]; /* "avx2" or "sm_90" */
    char math[16];
    unsigned roles;                 /* lks_role bits */
    uint32_t first_layer, n_layers; /* the layers that it holds */
    uint32_t restarts;
    uint32_t threads; /* 0 where threads do not apply */
    bool has_graphs, has_plain, own_memory;
    uint32_t thresholds[LKS_THRESHOLDS], n_thresholds; /* n for which n and n + 1 rows take different code */
    lks_kv_status mirror;                              /* zero unless it has its own memory */
    uint32_t pages_pinned;                             /* of the arena */
    uint64_t steps, rows;                              /* that it has finished, its predecessors' included */
    lks_expert_status experts;
} lks_worker_status;

typedef struct {
    bool is_on;
    bool is_ready;            /* the weights' hash is known, so pages are read and written */
    uint64_t bytes, limit;    /* of the whole folder */
    uint64_t entries;         /* of every model */
    uint32_t pending;         /* pages in the arena that wait to be written */
    uint64_t read, written;   /* pages, since the start */
    uint64_t damaged, failed; /* entries that were dropped, and writes that failed */
} lks_disk_status;

typedef struct {
    bool ready; /* false while loading, while no workers for some role are up, and once stopping */
    lks_worker_status workers[LKS_MAX_WORKERS];
    uint32_t n_workers;
    uint32_t chunk, parallel, page_rows;
    uint32_t checkpoint_rows; /* 0 for a model without any */
    uint64_t checkpoints_saved, checkpoints_restored, checkpoints_skipped;
    lks_kv_status arena, device; /* device is the sum of the workers' mirrors */
    lks_disk_status disk;
    uint32_t pages_copying;                 /* between a device and the arena, or waiting to be */
    uint64_t pages_written, pages_reloaded; /* from a device to the arena, and back */
    uint32_t running, waiting;              /* requests */
    uint64_t steps, preemptions;
    uint64_t prompt_tokens, generated_tokens; /* since the start */
    uint64_t cached_tokens;                   /* of prompts, which were not computed */
    uint64_t computed_prompt_tokens;          /* counted step by step, also when they are computed again */
    uint64_t recomputed_tokens;               /* after a preemption or the loss of a worker */
    uint64_t drafted_tokens, accepted_tokens; /* that were verified, and of those, that became the reply */
    uint64_t draft_cycles;                    /* jobs that verified any */
    uint32_t most_stages_busy; /* the most layer ranges of one pipeline that have worked at once */
    uint32_t largest_batch;    /* the most sequences that have shared a step */
} lks_engine_status;

void lks_engine_get_status(const lks_engine *engine, lks_engine_status *status);

/* ---- Requests ---- */

#define LKS_DRAFT_AUTO (UINT32_MAX - 1)
#define LKS_DRAFT_OFF UINT32_MAX

/* Drafts after the token that ends the reply are rejected. */
typedef struct {
    uint32_t accepted, rejected;
    uint32_t cycles; /* steps that verified any */
} lks_draft_counts;

typedef enum { LKS_TIER_DEVICE, LKS_TIER_ARENA, LKS_TIER_DISK } lks_tier;

/* The way that a request is computed, for `lockstep check`. Zero is the default way. */
typedef struct {
    uint32_t chunk;          /* the most prompt rows in a step; never more than the engine's chunk */
    lks_kernel_path kernels; /* requests share a step only if these are equal */
    /* On a device with its own memory: each time pages have filled, move them to other slots by way of the
     * arena before going on. Elsewhere the pages are in the arena already, and nothing moves. */
    bool reload;
    uint32_t preempt; /* it is preempted each time it has got this many rows further; 0 is never */
    lks_tier from;    /* the tiers before this one forget its prompt when it arrives */
} lks_request_path;

typedef struct {
    const uint32_t *prompt;
    size_t n_prompt;
    /* Clamped to what the context holds, so UINT32_MAX is "no limit". With 0 nothing is generated, and the
     * prompt may fill the context; otherwise it must leave room for one token, or it is LKS_ECONTEXT. */
    uint32_t max_tokens;
    const uint32_t *stop_tokens; /* the engine adds none: pass the model's end-of-text ids too */
    size_t n_stop_tokens;
    lks_sampling sampling;            /* start from LKS_SAMPLING_GREEDY */
    bool has_seed;                    /* false: one is drawn on admission */
    const lks_logit_bias *logit_bias; /* a token named twice gets the sum */
    size_t n_logit_bias;
    bool logprobs;
    uint32_t n_top; /* at most LKS_TOP_LOGPROBS; needs logprobs */
    lks_logits_mode logits;
    bool prompt_rows; /* report the prompt's rows too, with the same logprobs and logits */
    /* Requests share pages only under the same salt. One that bypasses the cache shares none, and leaves
     * none. */
    const char *cache_salt;
    size_t cache_salt_size;
    bool bypasses_cache;
    /* The tokens drafted for each step: 0 follows --draft-width, or LKS_DRAFT_AUTO, or LKS_DRAFT_OFF. A
     * number is at most LKS_MAX_DRAFTS, and is cut to what the drafter can. Without any drafter it is
     * LKS_EINVAL. */
    uint32_t draft_width;
    /* A guess at the reply, token for token, that stands in for the drafter, even if that is off. */
    const uint32_t *draft_tokens;
    size_t n_draft_tokens;
    lks_request_path path;
} lks_request_params;

/* What follows the first `position` tokens. Rows come in order, each once. With prompt_rows they start at
 * position 1: the first token of a prompt has no row. */
typedef struct {
    uint32_t position;
    /* prompt[position] if in_prompt, else the generated token. With max_tokens 0, prompt_rows and logits, a
     * last row has position n_prompt, in_prompt set, and LKS_TOKEN_NONE. */
    uint32_t token;
    bool in_prompt;
    bool is_stop;    /* one of stop_tokens: it counts as generated, and `done` follows */
    bool is_drafted; /* it is an accepted draft, so the same step brings another row */
    float logprob;   /* of token, from the raw logits; only with logprobs */
    uint32_t n_top;
    const uint32_t *top_tokens; /* most likely first */
    const float *top_logprobs;
    uint64_t digest;         /* unless LKS_LOGITS_NONE */
    const float *logits;     /* [vocab] with LKS_LOGITS_FULL, else NULL */
    uint32_t cached_tokens;  /* as in lks_outcome, which a request cancelled at a stop string never gets */
    lks_draft_counts drafts; /* likewise, should the reply end here */
} lks_row;

typedef enum { LKS_FINISH_STOP, LKS_FINISH_LENGTH, LKS_FINISH_ERROR } lks_finish;

typedef struct {
    lks_finish reason;
    lks_error error; /* with LKS_FINISH_ERROR */
    uint64_t seed;
    uint32_t prompt_tokens, generated_tokens;
    /* Of the prompt: whole pages, and never its last token or a row that is reported. */
    uint32_t cached_tokens;
    lks_draft_counts drafts;
    double prefill_seconds; /* from submission to the end of the prompt */
    double decode_seconds;  /* from there to the last token */
} lks_outcome;

/* The arguments are valid only during the call. */
typedef struct {
    void *context;
    void (*row)(void *context, const lks_row *row);
    void (*done)(void *context, const lks_outcome *outcome); /* the last call; the handle dies with it */
    /* Unless NULL, it limits what is sampled. It writes a mask, with a bit for each token in whole words, for
     * the token after the rows so far, and one for that after each draft. It may replace drafts, and may not
     * call the engine. */
    void (*write_masks)(void *context, uint32_t *drafts, uint32_t n_drafts, uint32_t *masks);
} lks_request_events;

/* Copies params and all that they point to. Requests submitted in one turn of the loop start together.
 * Refuses them with LKS_EINVAL, LKS_ECONTEXT, or LKS_EUNAVAILABLE before `ready` and once stopping, or while
 * workers that they need keep failing to start. During an ordinary replacement, requests wait. */
bool lks_engine_submit(lks_engine *engine, const lks_request_params *params, lks_request_events events,
                       lks_request **out, lks_error *err);
/* Ends the request and its handle: no callback follows, not even `done`. Inside `done` it does nothing. */
void lks_request_cancel(lks_request *request);
/* For a slow reader. A paused request joins no further step, but the rows of up to two steps that are under
 * way still arrive, and so may `done`. Full logits among them are held back beyond some tens of MiB. */
void lks_request_pause(lks_request *request);
void lks_request_resume(lks_request *request);
/* For the moment that a mask takes: the request joins no step, but keeps its place and its pages. */
void lks_request_hold(lks_request *request, bool is_held);

#endif
