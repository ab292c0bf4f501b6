/* client/cli/facts.h: what the commands use of /lockstep/status. A missing field reads as zero. */
#ifndef LKS_CLIENT_CLI_FACTS_H
#define LKS_CLIENT_CLI_FACTS_H

#include "client/cli/io.h"

#define LKS_MAX_FACT_THRESHOLDS 64

typedef struct {
    uint64_t pid;
    bool has_model, has_tokenizer, has_chat_template;
    bool samples_unshaped; /* by default at temperature 1, with no cut and no penalty */
    lks_label name;
    uint32_t vocabulary, context, layers;
    uint64_t weight_bytes, weight_bytes_per_token, kv_bytes_per_token;
    uint64_t checkpoint_bytes, checkpoints_saved;
    uint32_t checkpoint_rows; /* 0 where pages hold all state */
    uint32_t selects_from;    /* the first position at which attention leaves out some rows, or 0 */
    uint64_t expert_bytes, least_expert_cache, expert_misses;
    uint32_t chunk, parallel;
    bool graphs;
    uint64_t requests; /* running or waiting */
    uint64_t steps, largest_batch, preemptions, pages_reloaded;
    uint64_t pages_cached, pages_copying;
    bool has_disk, disk_is_ready;
    uint64_t disk_pending, disk_read;
    bool speculates; /* it takes draft_tokens, even with --draft off */
    bool has_drafter, drafter_has_weights;
    uint32_t most_drafts, draft_width; /* a width of 0 is "auto" */

    /* Of all the workers together. */
    lks_label devices;    /* "cpu (AMD EPYC, avx2, portable)" */
    uint32_t n_computing; /* those that hold layers */
    bool all_ready;
    uint64_t restarts;
    uint32_t threads;
    bool has_gpu, has_graphs, has_plain, has_avx512, own_memory;
    uint32_t thresholds[LKS_MAX_FACT_THRESHOLDS], n_thresholds;
    uint64_t device_kv_bytes;
    uint64_t expert_cache;                        /* the smallest, or 0 if none streams */
    uint64_t resident_bytes, peak_resident_bytes; /* the daemon's too */
} lks_facts;

void lks_facts_read(lks_facts *facts, const json_t *status);
/* "cpu (AMD EPYC, avx2, portable)" for one of the status's workers. */
lks_label lks_worker_label(const json_t *worker);

#endif
