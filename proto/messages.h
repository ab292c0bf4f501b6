/* proto/messages.h: what the daemon and a worker say to each other.
 *
 *   link    daemon      worker
 *   jobs    OPEN    ->  DEVICE, then MODEL     nothing but headers is read
 *           LOAD    ->  READY
 *           STEP    ->  one or more RESULTs    the next STEP may be sent before they come
 *           QUIT
 *   copies  STORE   ->  STORED                 only for a device with its own memory
 *
 * FAILURE may take the place of any reply, and the worker then does no more work. */
#ifndef LKS_PROTO_MESSAGES_H
#define LKS_PROTO_MESSAGES_H

#include "proto/codec.h"
#include "proto/job.h"
#include "proto/paths.h"
#include "proto/vocabulary.h"

/* A worker starts as `lockstep-worker-NAME FOLDER DAEMON_PID`, with the arena open at LKS_ARENA_FD. */
#define LKS_ARENA_FD 3
#define LKS_JOBS_SOCKET "jobs"
#define LKS_COPIES_SOCKET "copies"

#define LKS_NO_FEEDBACK UINT32_MAX

typedef enum {
    LKS_MESSAGE_FAILURE, /* lks_error */
    LKS_MESSAGE_OPEN,
    LKS_MESSAGE_DEVICE,
    LKS_MESSAGE_MODEL,
    LKS_MESSAGE_LOAD,
    LKS_MESSAGE_READY, /* lks_device_message again, since thresholds depend on the model */
    LKS_MESSAGE_STEP,
    LKS_MESSAGE_RESULT,
    LKS_MESSAGE_STORE,  /* lks_page_copy */
    LKS_MESSAGE_STORED, /* lks_page_copy */
    LKS_MESSAGE_QUIT,   /* no fields */
    LKS_MESSAGE_KINDS,
} lks_message_kind;

typedef struct {
    uint32_t device_index, threads, log_level;
    char math[16]; /* empty: whichever the device has */
    char model[LKS_PATH_BYTES], quant[16];
    uint32_t chunk, context; /* 0: the device's default, the model's limit */
    uint32_t parallel;
    bool want_vocabulary;
} lks_open_message;

typedef struct {
    char name[96], architecture[24], math[16];
    uint32_t kernel_version, threads;
    bool own_memory, has_graphs, has_plain;
    uint64_t free_bytes;   /* of its own memory, now */
    lks_buffer thresholds; /* uint32_t */
} lks_device_message;

typedef struct {
    char name[256], family[32], weight_type[16];
    uint32_t n_layers, vocab, context;
    uint32_t chunk; /* the row budget that the worker has room for */
    uint64_t parameters, page_bytes, weight_bytes, bytes_per_token;
    uint64_t device_bytes; /* weights and scratch: all but the pages */
    lks_vocabulary vocabulary;
} lks_model_message;

typedef struct {
    uint32_t arena_slots, device_slots;
    uint32_t context;
} lks_load_message;

/* What penalties and bias need to know about one token. */
typedef struct {
    uint32_t token;
    uint32_t in_prompt, in_reply; /* how often it occurs */
    float bias;
} lks_token_use;

/* Consecutive rows of one sequence. The jobs of a step take their tokens, pages and uses from the step's
 * lists, in order. */
typedef struct {
    uint32_t position, n_rows;
    /* LKS_NO_FEEDBACK, or the job of the previous step whose last output is this job's one token. The
     * worker also counts that token among the uses. */
    uint32_t feedback;
    uint32_t n_outputs;  /* taken from the last rows; each but the last scores the next row's token */
    uint32_t next_token; /* what the last row scores, or LKS_TOKEN_NONE to sample */
    uint32_t n_uses;
    lks_sampling sampling;
    bool logprobs;
    uint32_t n_top;
    lks_logits_mode logits;
} lks_job;

typedef struct {
    uint32_t arena_slot, device_slot;
} lks_page_copy;

typedef struct {
    uint64_t id;
    lks_kernel_path path;
    lks_buffer loads;  /* lks_page_copy: from the arena to the device, in order, before any row runs */
    lks_buffer jobs;   /* lks_job */
    lks_buffer tokens; /* uint32_t: n_rows a job */
    lks_buffer slots;  /* uint32_t: a job's pages, from position 0 to its last row */
    lks_buffer uses;   /* lks_token_use: n_uses a job, with distinct tokens */
} lks_step_message;

typedef struct {
    uint64_t digest;
    uint32_t token;
    float logprob;
} lks_output;

/* The next outputs of a step, in the order of its jobs. Many outputs come in several messages. */
typedef struct {
    uint64_t step;
    bool is_last;
    lks_buffer outputs;                  /* lks_output */
    lks_buffer top_tokens, top_logprobs; /* uint32_t, float: the job's n_top an output */
    lks_buffer logits;                   /* float: a row for each output with LKS_LOGITS_FULL */
} lks_result_message;

static inline uint32_t lks_pages_for(uint32_t positions) {
    return positions / LKS_PAGE_ROWS + (positions % LKS_PAGE_ROWS != 0);
}

/* `message` is the struct that belongs to the kind. The rules are those of proto/codec.h. */
const lks_record *lks_message_record(lks_message_kind kind);
void lks_message_release(lks_message_kind kind, void *message);

#endif
