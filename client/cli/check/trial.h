/* client/cli/check/trial.h: runs sequences along a path, and compares them with their token-by-token runs. */
#ifndef LKS_CLIENT_CLI_CHECK_TRIAL_H
#define LKS_CLIENT_CLI_CHECK_TRIAL_H

#include "client/cli/check/guess.h"
#include "client/cli/session.h"

/* A prompt of seeded ids and what the model made of it, one row in every step. */
typedef struct {
    char name[24];
    uint32_t n_prompt;
    uint32_t n_rows; /* at least n_prompt: the others come from tokens that were fed back */
    bool sampled;    /* with a seed and penalties, and not greedily */
    bool loops;      /* a bias leaves it two tokens to choose from, so it repeats itself */
    bool is_json;    /* a schema masks its tokens; it runs alone */
    bool prefills;   /* its prompt runs in wide steps after all */
    uint64_t seed;
    json_t *ids;     /* the prompt and then every generated token: n_rows + 1 */
    json_t *digests; /* NULL until it has run */
} lks_reference;

typedef enum { LKS_GRAPHS_AS_SET, LKS_GRAPHS_ON, LKS_GRAPHS_OFF } lks_graphs;

/* How a sequence is computed. Zero is the daemon's own way, without drafts. */
typedef struct {
    uint32_t chunk, threads;
    lks_graphs graphs;
    bool plain, no_avx512, reload;
    bool cold_experts, shuffle_reads;
    uint32_t preempt;    /* each time it has got this many rows further */
    const char *salt;    /* NULL bypasses the prefix cache */
    const char *from;    /* the first tier that may still hold the prompt */
    uint32_t n_prompt;   /* if it decodes greedily: a longer prompt, with some of the reference's reply */
    bool decodes;        /* generate the reference's tokens again; otherwise they are part of the prompt */
    bool last_row_only;  /* ask for no row of the prompt but its last, as a real request does */
    uint32_t max_tokens; /* if it decodes: end this early; 0 is at the reference's end */
    bool stops;          /* end there because that token is a stop token, and not for the budget */
    lks_guess guess;
} lks_way;

typedef struct {
    lks_reference *reference;
    lks_way way;
} lks_trial;

typedef struct {
    uint64_t rows, steps, cached_tokens;
    lks_draft_tally drafts, missing_drafts; /* the second: what trials lacked of what their guesses foresaw */
    uint32_t longest_steps;                 /* the most that one trial's reply needed */
    const lks_reference *culprit;           /* the first that differed, or NULL */
    uint32_t position;
    bool in_sampling; /* the logits there were equal, and the token was not */
} lks_comparison;

static inline uint32_t lks_reply_length(const lks_reference *reference) {
    return reference->n_rows - reference->n_prompt + 1;
}

/* Does nothing if it has run. */
bool lks_reference_run(lks_reference *reference, lks_session *session, lks_error *err);
/* Of two runs of one plan. Adds to *comparison. */
void lks_reference_compare(const lks_reference *reference, const lks_reference *other,
                           lks_comparison *comparison);
void lks_reference_free(lks_reference *reference);

/* Leaves in the cache a prompt that is equal to the reference's tokens in its first n_same only. */
bool lks_reference_plant(const lks_reference *reference, uint32_t n_prompt, uint32_t n_same, const char *salt,
                         lks_session *session, lks_error *err);

/* The trial as one of the "sequences" of /lockstep/logits, or NULL if memory ran out. */
json_t *lks_trial_describe(const lks_trial *trial, uint32_t vocabulary);

/* Starts the trials at one instant, and adds to *comparison. Refreshes the session's facts. */
bool lks_trials_run(const lks_trial *trials, size_t count, lks_session *session, lks_comparison *comparison,
                    lks_error *err);

#endif
