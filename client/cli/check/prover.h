/* client/cli/check/prover.h: chooses the sequences for each path, and makes sure that the path was taken. */
#ifndef LKS_CLIENT_CLI_CHECK_PROVER_H
#define LKS_CLIENT_CLI_CHECK_PROVER_H

#include "client/cli/check/paths.h"

#define LKS_CHECK_LEAST_TOKENS 8

typedef struct {
    lks_session *session;
    bool full;
    lks_reference long_one, short_ones[2]; /* the second short one is sampled */
    lks_reference *neighbours;
    uint32_t n_neighbours;
    uint32_t turn;
} lks_prover;

typedef struct {
    lks_comparison comparison;
    lks_label skipped; /* why the path proves nothing, or empty */
} lks_verdict;

/* Runs the long and short sequences token by token. Close the prover whether or not this succeeds. */
bool lks_prover_open(lks_prover *prover, lks_session *session, uint32_t n_rows, uint64_t seed, bool full,
                     lks_error *err);
bool lks_prover_try(lks_prover *prover, const lks_path *path, lks_verdict *verdict, lks_error *err);
void lks_prover_close(lks_prover *prover);

#endif
