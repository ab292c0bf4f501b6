/* daemon/engine/speculation.h: a request's drafts, wherever they come from. */
#ifndef LKS_DAEMON_ENGINE_SPECULATION_H
#define LKS_DAEMON_ENGINE_SPECULATION_H

#include "daemon/draft/controller.h"
#include "daemon/draft/ngram.h"
#include "daemon/engine/engine.h"
#include "daemon/sched/scheduler.h"

typedef enum {
    LKS_FROM_NOWHERE,
    LKS_FROM_NGRAM,
    LKS_FROM_REQUEST,
    LKS_FROM_WORKER,
    LKS_SOURCES
} lks_draft_source;

/* What the engine has learnt from all requests. */
typedef struct {
    lks_pace *paces; /* by lane */
    lks_record_of_guesses records[LKS_SOURCES];
    uint64_t drafted, accepted, cycles;
} lks_draft_books;

typedef struct {
    lks_draft_source source;
    uint32_t width; /* 0: the controller chooses */
    lks_odds odds;
    lks_draft_counts counts;
    uint32_t tokens[LKS_MAX_DRAFTS]; /* the sequence's n_drafts */
    bool is_block_open;              /* the job's outputs so far have all agreed with its drafts */

    lks_ngram ngram;
    lks_buffer script; /* uint32_t: the request's own guess at its reply */
    uint32_t streak;   /* of the script */
    bool is_probing;   /* it asks the worker for drafts against the odds, until one is judged */
} lks_drafts;

bool lks_speculation_start(lks_engine *engine);
void lks_speculation_describe(lks_engine *engine);
bool lks_speculation_check(const lks_engine *engine, const lks_request_params *params, lks_error *err);

/* Before the request joins the line, and after. False if memory ran out. */
bool lks_drafts_open(lks_request *request, const lks_request_params *params);
void lks_drafts_begin(lks_request *request);
void lks_drafts_close(lks_drafts *drafts);

/* Whether the job's output `index` counts: those after a rejected draft do not. */
bool lks_drafts_judge(lks_request *request, const lks_job *job, uint32_t index, uint32_t token);
/* The request's tokens have just got one more. */
void lks_drafts_note_token(lks_request *request);

/* Each comes before the scheduler hears of it: the step's last output, and the last result of its last stage.
 * The second returns false if the result's drafts are unsound. */
void lks_speculation_after_sampling(lks_engine *engine, const lks_sched_step *step, double seconds);
bool lks_speculation_after_drafting(lks_engine *engine, const lks_sched_step *step,
                                    const lks_result_message *result);

#endif
