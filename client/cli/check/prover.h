/* client/cli/check/prover.h: chooses the sequences for each path, and makes sure that the path was taken. */
#ifndef LKS_CLIENT_CLI_CHECK_PROVER_H
#define LKS_CLIENT_CLI_CHECK_PROVER_H

#include "client/cli/check/paths.h"

#define LKS_CHECK_LEAST_TOKENS 8

typedef struct {
    lks_session *session; /* a restart or a layout puts another daemon in it */
    lks_options flags;    /* of the first daemon, whose model is NULL if it is not private */
    json_t *first_status;
    lks_facts first; /* of first_status */
    uint64_t salt;   /* the next: random at first, so that no run meets an earlier one's pages */
    lks_reference long_one, short_ones[2]; /* the second short one is sampled */
    lks_reference replies[2], loops[2];    /* likewise; they have next to no prompt, and are for drafts */
    lks_reference *neighbours;
    uint32_t n_neighbours;
    uint32_t turn;
} lks_prover;

typedef struct {
    lks_comparison comparison;
    lks_label skipped; /* why the path proves nothing, or empty */
} lks_verdict;

/* Runs all but the neighbours token by token. Close the prover whether or not this succeeds. */
bool lks_prover_open(lks_prover *prover, lks_session *session, const lks_options *flags, uint32_t n_rows,
                     lks_error *err);
bool lks_prover_try(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err);
void lks_prover_close(lks_prover *prover);

/* ---- For the files that try the paths ---- */

/* Gives the reason why the path proves nothing, and yields true: that is not a failure. */
#define lks_skip(verdict, ...)                                                                               \
    (snprintf((verdict)->skipped.text, sizeof(verdict)->skipped.text, __VA_ARGS__), true)

/* A hit ends at a multiple of this. */
static inline uint32_t lks_hit_rows(const lks_facts *facts) {
    return facts->checkpoint_rows ? facts->checkpoint_rows : LKS_CHECK_PAGE_ROWS;
}

lks_label lks_prover_new_salt(lks_prover *prover);
bool lks_prover_wants_long_one(const lks_prover *prover, const lks_path *path);

/* cache.c */
bool lks_try_cache(lks_prover *prover, lks_method method, lks_reference *reference, lks_verdict *verdict,
                   lks_error *err);
bool lks_await_copies(lks_session *session, lks_error *err);
/* drafts.c */
bool lks_try_drafts(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err);
lks_trial lks_own_drafter_trial(lks_prover *prover, bool sampled);
/* rings.c */
bool lks_try_rejections(lks_prover *prover, lks_verdict *verdict, lks_error *err);
bool lks_try_partings(lks_prover *prover, lks_verdict *verdict, lks_error *err);
bool lks_try_fork(lks_prover *prover, lks_verdict *verdict, lks_error *err);
/* kill.c */
bool lks_try_killing(lks_prover *prover, lks_verdict *verdict, lks_error *err);
/* experts.c */
bool lks_try_experts(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err);
/* daemons.c */
/* The first daemon's flags, with no more memory than the sequences need. */
bool lks_inherit_flags(const lks_prover *prover, lks_options *flags, lks_error *err);
bool lks_replace_daemon(lks_prover *prover, const lks_options *flags, lks_error *err);
/* Fails if one has died, and skips the path if one took no step. */
bool lks_check_workers(const lks_session *session, lks_verdict *verdict, lks_error *err);
bool lks_try_context_end(lks_prover *prover, lks_verdict *verdict, lks_error *err);
bool lks_try_restart(lks_prover *prover, lks_verdict *verdict, lks_error *err);
bool lks_try_layout(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err);

#endif
