/* daemon/sched/sequence.h: a request as the scheduler sees it. Row r takes token r, and gives the logits for
 * token r + 1. */
#ifndef LKS_DAEMON_SCHED_SEQUENCE_H
#define LKS_DAEMON_SCHED_SEQUENCE_H

#include "proto/messages.h"
#include "proto/options.h"

#define LKS_NO_LANE UINT32_MAX

typedef struct {
    uint32_t n_prompt;
    uint32_t end;   /* the most rows that it can need */
    uint32_t chunk; /* the most rows in one step; 0 is no limit of its own */
    lks_kernel_path path;
    bool reload;      /* as in lks_request_path */
    uint32_t preempt; /* likewise */
    lks_digest root;  /* the key before its first page */
    bool is_private;  /* its pages end with it */
} lks_seq_settings;

/* For a model with rings. All but is_fork is zero while the sequence has no lane. */
typedef struct {
    bool *is_fork;     /* by position / LKS_CHECKPOINT_ROWS: another prompt shares the tokens up to there */
    bool must_restore; /* in its next job, from these slots, which it holds in each of its lane's homes */
    uint32_t source[LKS_MAX_WORKERS + 1];
    uint32_t latest, previous; /* positions, or 0 */
    bool is_backed;            /* the latest is in the arena, or on its way */
    bool holds_backup;
    uint32_t backup; /* a slot of the arena */
} lks_seq_checkpoints;

typedef struct {
    lks_seq_settings settings;

    /* The owner may set these. */
    /* The first row whose output is still wanted. The cache may stand in for those before. */
    uint32_t next_output;
    bool is_paused;
    bool is_held;           /* for a moment, so it only joins no step */
    uint32_t n_drafts;      /* guesses that are ready to follow its last token. A new token ends them. */
    uint32_t n_wanted;      /* drafts that its next job should bring back from the worker */
    uint32_t draft_context; /* the positions that those may reach */
    bool is_never_queued; /* each job waits for the last one's tokens, on which its drafts or masks depend */
    bool is_masked;       /* its masks depend on its drafts, so it waits for those too */
    bool is_noted;        /* the disk tier has been told of it, */
    uint32_t n_noted;     /* and already knew so many of its first pages */

    /* The rest is the scheduler's. */
    void *owner; /* NULL once it is removed: it stays until its steps end, so that their pages are cached */
    uint32_t n_known; /* the prompt, and the tokens that have come back */
    lks_digest *keys; /* of the n_known / LKS_PAGE_ROWS full pages */

    uint32_t lane;               /* without one it waits, and holds no page */
    uint32_t seat;               /* among its lane's, for a model with rings */
    uint32_t stop;               /* the row at which it leaves this lane */
    uint32_t n_sent, n_computed; /* rows */
    uint32_t n_read;             /* of those sent, the rows that the drafter is sent too */
    bool is_unsettled;           /* its next job depends on what one under way accepts or drafts */
    bool are_drafts_promised;    /* its n_drafts are those that its last job is still proposing */
    uint32_t *slots;             /* a table for the arena, and one for each device of the lane */
    /* Pages: held; found in the cache; of those, in place; full and named; and on their way to the arena. */
    uint32_t n_pages, n_found, n_arrived, n_published, n_backed;
    bool is_starting;    /* it has had no job in this lane */
    bool is_handed_over; /* a prefill lane has done its part */
    uint64_t last_step;  /* 0 before its first */
    uint32_t last_job;
    lks_seq_checkpoints checkpoints;

    uint32_t furthest, preempted_at;              /* rows */
    uint32_t n_cached, n_from_arena, n_from_disk; /* pages that its first job did not compute */
    uint32_t n_matched; /* that the cache had then, with or without a checkpoint after them */
    /* Workers lost since `furthest` became death_row: under its jobs, and under its loads. */
    uint32_t death_row, n_deaths, n_deaths_loading;
    /* Of n_deaths, the latest that found it alone, each time with these rows under way. */
    uint32_t n_deaths_alone, deadly_from, deadly_to;
} lks_seq;

static inline uint32_t lks_smaller(uint32_t a, uint32_t b) {
    return a < b ? a : b;
}

#endif
