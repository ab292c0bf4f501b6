/* proto/messages.h: what the daemon and a worker say to each other.
 *
 *   link    daemon      worker
 *   jobs    OPEN    ->  DEVICE, then MODEL     nothing but headers is read
 *           LOAD    ->  READY
 *           STEP    ->  one or more RESULTs    the next STEP may be sent before they come
 *           QUIT
 *   copies  COPY    ->  COPIED                 in order; only for a device with its own memory
 *                       PINNED, HASHED         unasked, and possibly before READY is read
 *
 * FAILURE may take the place of any reply, and the worker then does no more work. */
#ifndef LKS_PROTO_MESSAGES_H
#define LKS_PROTO_MESSAGES_H

#include "proto/codec.h"
#include "proto/digest.h"
#include "proto/experts.h"
#include "proto/job.h"
#include "proto/paths.h"
#include "proto/vocabulary.h"

/* A worker starts as `lockstep-worker-NAME FOLDER DAEMON_PID`, with the arena open at LKS_ARENA_FD. From its
 * start, a thread of its own writes a byte to LKS_PULSE_FD every LKS_PULSE_MS. Its standard input ends when
 * the sockets are in FOLDER. */
#define LKS_ARENA_FD 3
#define LKS_PULSE_FD 4
#define LKS_PULSE_MS 250
#define LKS_JOBS_SOCKET "jobs"
#define LKS_COPIES_SOCKET "copies"

#define LKS_NO_FEEDBACK UINT32_MAX
#define LKS_FEEDBACK_FILLED (UINT32_MAX - 1)

typedef enum {
    LKS_MESSAGE_FAILURE, /* lks_error */
    LKS_MESSAGE_OPEN,
    LKS_MESSAGE_DEVICE,
    LKS_MESSAGE_MODEL,
    LKS_MESSAGE_LOAD,
    LKS_MESSAGE_READY,
    LKS_MESSAGE_STEP,
    LKS_MESSAGE_RESULT,
    LKS_MESSAGE_COPY,
    LKS_MESSAGE_COPIED, /* no fields */
    LKS_MESSAGE_PINNED,
    LKS_MESSAGE_HASHED, /* lks_digest: of the content of the model's files */
    LKS_MESSAGE_QUIT,   /* no fields */
    LKS_MESSAGE_KINDS,
} lks_message_kind;

typedef struct {
    uint32_t device_index, threads, log_level;
    uint32_t n_sharing; /* workers on this device, at least 1: they divide the default threads among them */
    char math[16];      /* empty: whichever the device has */
    char model[LKS_PATH_BYTES], quant[16];
    char draft[LKS_PATH_BYTES]; /* a drafter's files, or empty */
    uint32_t chunk, context;    /* 0: the device's default, the model's limit */
    uint32_t parallel;
    bool want_vocabulary, skips_kv_rounding;
} lks_open_message;

typedef struct {
    char name[96], architecture[24], math[16];
    uint32_t kernel_version, threads;
    uint32_t host_cores; /* that the worker, and so the daemon, may use */
    bool own_memory, has_graphs, has_plain;
    uint64_t free_bytes;   /* of its own memory, now */
    lks_buffer thresholds; /* uint32_t */
} lks_device_message;

typedef struct {
    uint64_t weight_bytes;                 /* in the back end's layout */
    uint64_t page_bytes;                   /* a page holds its layers in order */
    uint64_t seat_bytes, checkpoint_bytes; /* and so do these, in a model with rings */
    uint64_t bank_bytes;                   /* of the weights, the routed experts' */
    uint64_t expert_bytes;                 /* what one of them takes in an expert cache */
} lks_layer_size;

typedef enum {
    LKS_DRAFTER_NONE,
    LKS_DRAFTER_DFLASH,
    LKS_DRAFTER_MODEL,
    LKS_DRAFTER_DSPARK,
    LKS_DRAFTER_MTP
} lks_drafter_kind;

/* Its state lies at the end of every page and checkpoint, so it is cached, copied and restored with the
 * target's. */
typedef struct {
    lks_drafter_kind kind;
    char name[256];
    uint32_t most_drafts; /* that it can propose at once, up to LKS_MAX_DRAFTS */
    uint32_t context;     /* it reads and drafts no row at or past this position */
    bool reads_features; /* from the target's layers, so it must get every row in the step that computes it */
    bool is_sequential;  /* it takes a pass for each draft */
    uint64_t page_bytes, weight_bytes;
    /* It needs the target's embedding and head, and loads those that its worker does not hold anyway. */
    bool borrows_tables;
    uint64_t seat_bytes, checkpoint_bytes;
} lks_drafter_facts;

/* The whole model, as this device would hold it. The sizes of state, scratch_bytes, handoff_row_bytes and the
 * stamp include the drafter's share. */
typedef struct {
    char name[256], family[32], weight_type[16];
    uint32_t n_layers, vocab, context;
    uint32_t chunk; /* the row budget that the worker has room for */
    uint64_t parameters, page_bytes, weight_bytes, bytes_per_token;
    lks_buffer layers; /* lks_layer_size */
    /* What comes with the first layer and with the last, and how much of that is one table that they share.
     */
    uint64_t first_bytes, last_bytes, tied_bytes;
    uint64_t scratch_bytes;     /* all device memory but weights and pages */
    uint64_t handoff_row_bytes; /* what one row takes from a layer range to the next */
    lks_digest stamp;           /* of the files' identities, sizes and times */
    uint64_t checkpoint_bytes;  /* lks_padded_checkpoint of its layers'; 0 where pages hold all state */
    bool rounds_kv;
    uint32_t selects_from;        /* the first position at which attention leaves out some rows, or 0 */
    uint32_t n_experts, n_chosen; /* in each layer that has any, and for each token */
    lks_drafter_facts drafter;
    lks_vocabulary vocabulary;
} lks_model_message;

/* The arena holds arena_slots whole pages, then any checkpoints, and hand-off buffers from there to
 * arena_bytes. A device slot holds only this worker's layers. */
typedef struct {
    uint32_t first_layer, n_layers;
    /* With the last layer, or with none. A worker with neither layers nor this gets no step or copy. */
    bool has_drafter;
    uint32_t arena_slots, device_slots;
    uint64_t arena_bytes;
    uint32_t context;
    bool pins_all; /* the whole arena from the start; otherwise it keeps a little ahead of the slots in use */
    /* Not empty: hash the model's files in the background, or find the hash remembered in this folder. */
    char hash_folder[LKS_PATH_BYTES];
    /* Only for a model with rings. */
    uint32_t n_seats, arena_checkpoints, device_checkpoints;
    uint64_t checkpoints_offset; /* in the arena */
    /* Not 0: experts stream through so many bytes of the device's memory, and of the host's if that is apart.
     */
    uint64_t expert_cache, expert_ram;
} lks_load_message;

typedef struct {
    lks_device_message device; /* again, since thresholds depend on the model */
    lks_digest loaded;         /* of the settings and the weights that it read */
    bool has_hash;             /* then no HASHED follows */
    lks_digest hash;
    lks_expert_setup experts;
} lks_ready_message;

/* What penalties and bias need to know about one token. */
typedef struct {
    uint32_t token;
    uint32_t in_prompt, in_reply; /* how often it occurs */
    float bias;
} lks_token_use;

/* Where a job's sequence keeps its rings, as in lks_span_state. Zero for a model without any. No two jobs of
 * a step have one seat, and nothing else in it names a checkpoint that one saves. */
typedef struct {
    uint32_t seat;
    bool restores; /* then its position is that of checkpoint `from`, and it has no lagging rows */
    uint32_t from;
    uint32_t save_at, to; /* a job that saves does not defer */
} lks_job_state;

/* Consecutive rows of one sequence. The jobs of a step take their tokens, pages and uses from the step's
 * lists, in order. */
typedef struct {
    uint32_t position, n_rows;
    /* LKS_NO_FEEDBACK, or the job of the previous step whose last output is this job's one token. The
     * worker also counts that token among the uses. With LKS_FEEDBACK_FILLED, the token came in the list. */
    uint32_t feedback;
    uint32_t n_outputs;  /* taken from the last rows; each but the last scores the next row's token */
    uint32_t next_token; /* what the last row scores, or LKS_TOKEN_NONE to sample */
    uint32_t n_uses;
    bool is_masked; /* each output that samples has a mask of the tokens that it may draw */
    lks_sampling sampling;
    bool logprobs;
    uint32_t n_top;
    lks_logits_mode logits;

    /* Verifying. The last n_drafts tokens are guesses, and there are n_drafts + 1 outputs. Each is sampled as
     * if the tokens up to its row were the reply. A draft is accepted if the output before it, and every
     * draft before that, agree with it. The rows up to the last accepted draft are kept. */
    uint32_t n_drafts;
    uint32_t drafts_from; /* 0, or one more than the job of the previous step whose proposals replace them */

    /* Drafting, after the target. The drafter reads the n_lagging rows before `position`, and the kept rows.
     * Then it proposes n_wanted tokens to follow the anchor, which is the last kept row's sample. */
    bool drafter_reads;      /* if not, the rest is zero */
    uint32_t n_lagging;      /* if it reads features: of this page, and deferred since it last read any */
    bool defers_reading;     /* it only keeps the one row's features, for a later job to name as lagging */
    uint32_t n_wanted;       /* position + n_rows + n_wanted + 1 is within its context */
    uint32_t n_kept, anchor; /* only for a worker without layers; others find them out */
    bool shows_draft_logits; /* for comparing a drafter with its reference */

    lks_job_state state;
} lks_job;

typedef struct {
    uint32_t arena_slot, device_slot;
    uint32_t slot_class; /* lks_slot_class */
} lks_page_copy;

/* Moves the worker's layers of some pages and checkpoints, and leaves the other layers in the arena alone. */
typedef struct {
    bool to_arena;
    lks_buffer pages; /* lks_page_copy */
} lks_copy_message;

typedef struct {
    uint32_t arena_slots; /* so far */
} lks_pinned_message;

/* Each layer range gets the same step with its own slots. One that lacks the first layer reads its rows from
 * the hand-off buffer. One that lacks the last writes them there, and its one RESULT has no outputs. A worker
 * that only drafts gets the step after the last range, which leaves the features for it in the buffer. */
typedef struct {
    uint64_t id;
    lks_kernel_path path;
    uint64_t handoff;   /* the buffer's offset in the arena */
    lks_buffer jobs;    /* lks_job */
    lks_buffer tokens;  /* uint32_t: n_rows a job */
    lks_buffer lagging; /* uint32_t: the tokens of a job's n_lagging rows */
    lks_buffer slots;   /* uint32_t: lks_job_pages a job, from position 0 on; jobs may share some */
    lks_buffer uses;    /* lks_token_use: n_uses a job, with distinct tokens */
    lks_buffer masks;   /* uint32_t: a bit for each token, in whole words, for each masked output */
} lks_step_message;

typedef struct {
    uint64_t digest;
    uint32_t token;
    float logprob;
} lks_output;

/* The job's outputs and all that it wrote are nonsense. The worker, and the step's other jobs, are sound. */
typedef struct {
    uint32_t job;
    lks_error error;
} lks_job_failure;

/* The next outputs of a step, in the order of its jobs. Many outputs come in several messages. A worker
 * with every layer sends them all before it proposes, so that the next step can be queued meanwhile. */
typedef struct {
    uint64_t step;
    bool is_last;
    lks_buffer outputs;                  /* lks_output */
    lks_buffer top_tokens, top_logprobs; /* uint32_t, float: the job's n_top an output */
    lks_buffer logits;                   /* float: a row for each output with LKS_LOGITS_FULL */
    /* In the first message. */
    lks_buffer failures; /* lks_job_failure */
    lks_expert_counts experts;
    /* In the last message. */
    lks_buffer drafts;          /* uint32_t: n_wanted a job, from the worker with the drafter */
    lks_buffer draft_logits;    /* float: a row for each of those drafts, with shows_draft_logits */
    uint64_t draft_nanoseconds; /* spent on proposing */
    /* With the last outputs. */
    uint64_t other_nanoseconds; /* spent on the rest of the step, the drafter's reading included */
} lks_result_message;

static inline uint32_t lks_pages_for(uint32_t positions) {
    return positions / LKS_PAGE_ROWS + (positions % LKS_PAGE_ROWS != 0);
}

/* In whole pages of the system, so that the arena can be pinned a few checkpoints at a time. */
static inline uint64_t lks_padded_checkpoint(uint64_t bytes) {
    return (bytes + 4095) / 4096 * 4096;
}

/* A drafter keeps its guesses in the rows that follow the job's. */
static inline uint32_t lks_job_pages(uint32_t position, uint32_t n_rows, uint32_t n_wanted) {
    return lks_pages_for(position + n_rows + (n_wanted ? n_wanted + 1 : 0));
}

/* `message` is the struct that belongs to the kind. The rules are those of proto/codec.h. */
const lks_record *lks_message_record(lks_message_kind kind);
void lks_message_release(lks_message_kind kind, void *message);

#endif
