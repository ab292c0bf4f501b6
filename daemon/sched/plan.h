/* daemon/sched/plan.h: decides what the next step holds. A pure function: it changes nothing, and knows no
 * clock, socket or device. */
#ifndef LKS_DAEMON_SCHED_PLAN_H
#define LKS_DAEMON_SCHED_PLAN_H

#include "proto/messages.h"

/* A sequence. Row r takes token r, and gives the logits for token r + 1. */
typedef struct {
    /* The owner's fields. */
    void *owner;
    uint32_t n_prompt;
    uint32_t n_known; /* the prompt, and the tokens that have come back */
    uint32_t end;     /* the most rows that it can need */
    uint32_t chunk;   /* the most rows in one step; 0 is no limit of its own */
    lks_kernel_path path;
    bool reload, is_paused;

    /* The scheduler's fields. */
    uint32_t n_sent, n_computed; /* rows */
    uint32_t *pages, n_pages;
    uint32_t n_stored, n_reloaded; /* pages whose store has begun, and pages that have been moved */
    bool is_settling;              /* it waits for its pages to reach the arena */
    uint64_t last_step;            /* 0 before its first */
    uint32_t last_job;
} lks_seq;

typedef struct {
    uint32_t chunk;    /* a step's rows. Decodes may pass it, and then a prompt still gets one row. */
    uint32_t parallel; /* a step's sequences */
    uint32_t free_pages, draining_pages;
} lks_plan_limits;

#define LKS_NO_VICTIM SIZE_MAX

/* Sets rows[i] to the rows that seqs[i] (oldest first) runs. If it returns an index, the rows are void:
 * that sequence must give up its pages, and the plan is made again. */
size_t lks_sched_plan(const lks_seq *const *seqs, size_t n, lks_plan_limits limits, uint32_t *rows);

#endif
