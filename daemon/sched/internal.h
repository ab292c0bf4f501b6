/* daemon/sched/internal.h: the state that the scheduler's files share. */
#ifndef LKS_DAEMON_SCHED_INTERNAL_H
#define LKS_DAEMON_SCHED_INTERNAL_H

#include "daemon/sched/scheduler.h"

/* Pools are numbered by their worker, and the arena comes after them. */
#define LKS_ARENA LKS_MAX_WORKERS
#define LKS_POOLS (LKS_MAX_WORKERS + 1)
typedef uint32_t lks_pool_set;

/* A pool in which a lane's sequences hold pages. */
typedef struct {
    uint32_t pool;
    lks_segments segments; /* that the lane computes there: none if the arena is only a copy */
} lks_home;

typedef struct {
    const lks_lane *shape;
    lks_home homes[LKS_POOLS]; /* the arena first, as in a sequence's tables */
    uint32_t n_homes;
    uint32_t stage_homes[LKS_MAX_WORKERS];
    lks_pool_set computes_in;
    uint32_t n_target_stages; /* all but one that only drafts */
    uint64_t last_step;
    uint32_t first_step;    /* of its lks_lane_depth steps */
    lks_seq **seat_holders; /* [parallel], or NULL for a model without rings */
} lks_lane_state;

typedef struct {
    lks_sched_step shown;
    uint32_t stage;
    uint64_t arrival;      /* at its present worker; 0 while the step is not under way */
    uint32_t *tables;      /* shown.n_slots for each stage */
    lks_job_state *states; /* `parallel` for each stage */
    bool starts_one;       /* it has a sequence's first job in the lane */
    bool is_solo;          /* nothing else may run on its workers */
    bool is_void;          /* another stage was lost */
} lks_step_state;

typedef struct {
    lks_page_copy page;
    lks_segments filling; /* the bits that it set where it writes */
} lks_transfer;

typedef struct {
    lks_transfer *items;
    uint32_t capacity, first, count;
} lks_transfer_queue;

typedef struct {
    lks_transfer_queue waiting[2]; /* loads, then stores */
    struct {
        bool to_arena;
        lks_transfer pages[LKS_COPY_PAGES];
        uint32_t n_pages;
    } sent[LKS_COPIES_IN_FLIGHT];
    uint32_t n_sent;
} lks_copier;

struct lks_sched {
    const lks_layout *layout;
    lks_kv_pool *pools[LKS_POOLS];       /* NULL for a worker without memory of its own */
    lks_kv_pool *checkpoints[LKS_POOLS]; /* likewise, and all NULL for a model without rings */
    lks_lane_state lanes[LKS_MAX_LANES];
    uint32_t most_homes;
    lks_worker_set up;
    lks_pool_set short_pools; /* some sequence waits for slots there, so no younger one may take any */

    lks_seq **seqs;
    uint32_t *rows; /* a plan, one entry a sequence */
    size_t n_seqs, capacity;

    lks_step_state *steps;
    uint32_t n_steps;
    uint64_t n_arrivals;
    const lks_seq *deferring[LKS_MAX_WORKERS]; /* whose features a worker keeps for its drafter, or NULL */

    lks_copier copiers[LKS_MAX_WORKERS];
    lks_disk_index disk;
    lks_transfer_queue reads, writes;
    bool *is_write_queued[LKS_SLOT_CLASSES]; /* by arena slot */
    uint32_t n_reading, n_writing;
    uint32_t n_doubtful; /* the first of `reads`, which were waiting when one failed */

    lks_sched_totals totals;
};

static inline lks_kv_pool *lks_pool(const lks_sched *sched, lks_slot_class class, uint32_t pool) {
    return class == LKS_PAGES ? sched->pools[pool] : sched->checkpoints[pool];
}

/* A sequence can go on in another place only from a multiple of this. */
static inline uint32_t lks_resume_rows(const lks_sched *sched) {
    return lks_has_rings(sched->layout) ? LKS_CHECKPOINT_ROWS : LKS_PAGE_ROWS;
}

static inline uint32_t lks_resume_point(const lks_sched *sched, uint32_t position) {
    return position - position % lks_resume_rows(sched);
}

static inline uint32_t *lks_table(const lks_seq *seq, uint32_t home) {
    return seq->slots + (size_t)home * lks_pages_for(seq->settings.end);
}

static inline bool lks_covers(uint32_t bits, uint32_t wanted) {
    return (bits & wanted) == wanted;
}

/* scheduler.c */
/* The rows that a sequence in a lane has tokens for. */
uint32_t lks_rows_ready(const lks_sched *sched, const lks_seq *seq);
/* Takes it out of its lane, if it has one. Its jobs are discarded. */
void lks_unseat(lks_sched *sched, lks_seq *seq);
/* Frees the sequences that have neither an owner nor rows under way. */
void lks_sweep(lks_sched *sched);

/* homes.c */
/* Where a page or a checkpoint stands for one lane. */
typedef struct {
    uint32_t slots[LKS_POOLS]; /* by home: the slot to share, or LKS_NO_SLOT for a new one */
    bool uses_arena, needs_load, needs_read;
} lks_whereabouts;

typedef enum { LKS_LOST, LKS_COMING, LKS_THERE } lks_arrival;

bool lks_homes_locate(const lks_sched *sched, const lks_lane_state *lane, lks_slot_class class,
                      lks_digest key, lks_whereabouts *at);
/* Its slot in home h is slots[h * stride]. Queues the loads that can start. */
lks_arrival lks_homes_fetch(lks_sched *sched, const lks_lane_state *lane, lks_slot_class class,
                            const uint32_t *slots, size_t stride);

/* pages.c */
typedef struct {
    uint32_t n_matched; /* pages that the cache has */
    uint32_t n_found;   /* of those, the ones that need not be computed: with rings, up to a checkpoint */
    uint32_t n_loads, n_reads; /* of those, from the arena to some device, and from the disk */
    uint32_t needs[LKS_POOLS]; /* available slots that using them takes */
} lks_survey;

bool lks_pages_can_find(const lks_sched *sched, const lks_seq *seq, uint32_t lane, uint32_t page);
void lks_pages_survey(const lks_sched *sched, const lks_seq *seq, uint32_t lane, lks_survey *survey);
/* Holds the first n_found pages of a survey that has just been made, in the lane that seq now has. */
void lks_pages_claim(lks_sched *sched, lks_seq *seq, uint32_t n_found);
void lks_pages_grow(lks_sched *sched, lks_seq *seq, uint32_t n_pages);
/* Brings the pages that were found to where the lane computes. False if one can no longer come. */
bool lks_pages_fetch(lks_sched *sched, lks_seq *seq);
/* Puts its full pages in the cache, and writes them through. */
void lks_pages_publish(lks_sched *sched, lks_seq *seq);
bool lks_pages_are_in_arena(const lks_seq *seq);
/* Where its lane does not compute in the arena. It writes them through again when there is room. */
void lks_pages_release_copies(lks_sched *sched, lks_seq *seq);
void lks_pages_release(lks_sched *sched, lks_seq *seq);

/* seats.c: these do nothing for a model without rings. Fewer than `parallel` sequences run in the lane. */
/* If no seat is free, preempts a paused sequence and returns true. */
bool lks_seats_vacate(lks_sched *sched, uint32_t lane);
void lks_seats_take(lks_sched *sched, lks_seq *seq);
void lks_seats_leave(lks_sched *sched, const lks_seq *seq);

/* checkpoints.c: without rings, these only fill in a job's states. Those are `parallel` apart, one a stage.
 */
/* False too if the lane has no slot for it now. */
bool lks_checkpoints_can_find(const lks_sched *sched, const lks_seq *seq, const lks_lane_state *lane,
                              uint32_t position);
/* Holds the one that follows the pages that it has just claimed. */
void lks_checkpoints_claim(lks_sched *sched, lks_seq *seq);
/* Of its next n_rows, as many as one job can run: a job saves at most once. */
uint32_t lks_checkpoints_cut(const lks_sched *sched, const lks_seq *seq, uint32_t n_rows);
/* Pins the slots that the job restores and saves. */
void lks_checkpoints_plan(lks_sched *sched, lks_seq *seq, const lks_sched_job *job, lks_job_state *states);
void lks_checkpoints_unpin(lks_kv_pool *pool, lks_job_state state);
/* Puts what a job has saved in the cache, after its pages. */
void lks_checkpoints_publish(lks_sched *sched, lks_seq *seq, const lks_job_state *states);
/* Writes its latest through, if it has not been. */
void lks_checkpoints_back(lks_sched *sched, lks_seq *seq);
void lks_checkpoints_release(lks_sched *sched, lks_seq *seq);
/* Those at the positions in (from, to]. */
void lks_checkpoints_forget(lks_sched *sched, const lks_seq *seq, uint32_t pool, uint32_t from, uint32_t to);

/* copies.c */
bool lks_copies_open(lks_sched *sched);
void lks_copies_close(lks_sched *sched);
/* Does nothing for layers that are there already, or on their way. */
void lks_copies_add(lks_sched *sched, uint32_t worker, bool to_arena, lks_page_copy page);
void lks_copies_add_read(lks_sched *sched, lks_slot_class class, uint32_t arena_slot);
/* Queues the page for the disk, if it is whole and belongs there. */
void lks_copies_offer(lks_sched *sched, lks_slot_class class, uint32_t arena_slot);
void lks_copies_drop_unwanted(lks_sched *sched);
void lks_copies_abandon(lks_sched *sched, uint32_t worker);
bool lks_is_on_disk(const lks_sched *sched, lks_digest key);

/* steps.c */
bool lks_steps_open(lks_sched *sched);
void lks_steps_close(lks_sched *sched);
void lks_steps_discard_jobs(lks_sched *sched, const lks_seq *seq);
void lks_steps_abandon(lks_sched *sched, uint32_t worker);

/* drafts.c */
/* The drafts that would follow the n_rows that are ready. */
uint32_t lks_drafts_ready(const lks_seq *seq, uint32_t n_rows);
/* Takes the pages that drafts need, if they are to spare. */
void lks_drafts_grow(lks_sched *sched, lks_seq *seq);
/* Completes a job that has its position and rows. is_alone: it is all of its step. */
void lks_drafts_plan(lks_sched *sched, lks_seq *seq, lks_sched_job *job, bool is_alone);
/* The features that a worker keeps for the sequence, which still has its lane, are no longer wanted. */
void lks_drafts_stop_deferring(lks_sched *sched, const lks_seq *seq);
/* The job has been sampled: the rows of rejected drafts are taken back. */
void lks_drafts_settle(const lks_lane_state *lane, lks_sched_job *job);
/* The job's proposals have come. */
void lks_drafts_arrive(const lks_sched_step *step, const lks_sched_job *job);

/* blame.c */
void lks_blame(lks_sched *sched, uint32_t worker);
bool lks_is_suspect(const lks_seq *seq);
/* Workers keep dying while they load its pages, so it computes them instead. */
bool lks_shuns_loads(const lks_seq *seq);

#endif
