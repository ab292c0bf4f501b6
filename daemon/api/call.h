/* daemon/api/call.h: one request that needs the model, from its body to its last byte.
 *
 * A dialect is one route's wire format. It reads the body into a task and writes the task's events into
 * call->out. The call does the rest: threads, the engine, reading and constraining the reply,
 * back-pressure, cancelling.
 */
#ifndef LKS_DAEMON_API_CALL_H
#define LKS_DAEMON_API_CALL_H

#include "daemon/api/api.h"
#include "daemon/api/task.h"
#include "daemon/text/grammar/follower.h"

typedef struct lks_call lks_call;

typedef enum {
    LKS_END_NOT_YET,
    LKS_END_TOKEN,  /* one of the task's stop tokens, or a call more than it takes */
    LKS_END_STRING, /* choice->reader.stopped_by says which */
    LKS_END_LENGTH,
} lks_end;

#define LKS_CHOICE_LISTS 5

/* One sequence in the engine. */
typedef struct {
    lks_call *call;
    size_t index;
    const lks_prompt *prompt;
    lks_request *request;
    lks_reader reader;
    lks_follower follower;
    uv_work_t masking; /* while it is under way, the follower is another thread's */
    uint32_t n_generated, n_reasoning;
    uint32_t n_cached; /* of the prompt's tokens */
    lks_draft_counts drafts;
    lks_end end;

    /* For the dialect; zero at first. */
    lks_buffer text, lists[LKS_CHOICE_LISTS];
    size_t text_offset;
    bool is_announced;
} lks_choice;

typedef struct {
    /* Runs off the loop. A route that generates nothing adds no prompt, and writes its reply here. */
    bool (*read)(lks_call *call, json_t *body, lks_problem *problem);
    /* The rest run on the loop, and each may be NULL. */
    void (*begin)(lks_call *call); /* for a stream, it sets call->headers */
    /* A choice has a new row, or has ended, or both; row is NULL if it has only ended. */
    void (*event)(lks_call *call, lks_choice *choice, const lks_row *row);
    void (*end)(lks_call *call);
    /* Only for streams. */
    void (*abort)(lks_call *call, const lks_problem *problem);
    void (*keep_alive)(lks_call *call);
    bool streams_overflow; /* a prompt that is too long gets `begin`, without choices, and then `abort` */
} lks_dialect;

struct lks_call {
    const lks_dialect *dialect;
    lks_task task;
    lks_choice *choices;
    size_t n_choices;
    char id[25];
    time_t created;
    size_t n_events;
    lks_buffer out;               /* sent after each callback of a stream, else after `end` */
    lks_buffer headers, trailers; /* of a stream */
    lks_buffer envelope;          /* for the dialect: what each of its messages starts with */

    /* Private to call.c. */
    lks_api *api;
    uint64_t started_at;
    bool has_token;
    lks_http_exchange *exchange; /* NULL once the client has left */
    uv_work_t work;
    lks_buffer body;
    lks_problem problem;
    size_t n_running, n_masking;
    bool is_over; /* it only waits for that masking */
    bool is_reading, was_read, is_streaming, is_paused;
};

/* Gives the reader a generated row, or NULL if the choice has only ended. Set choice->end first: what is read
 * may change it. */
void lks_choice_read(lks_choice *choice, const lks_row *row);
void lks_choice_free(lks_choice *choice);

/* Answers the exchange, sooner or later. */
void lks_call_start(lks_api *api, const lks_dialect *dialect, lks_http_exchange *exchange);

/* In tokens, over all choices. A prompt counts once, as cached by the choice that found the least of it. */
typedef struct {
    size_t prompt, cached, generated, reasoning, accepted, rejected;
} lks_usage;

lks_usage lks_call_usage(const lks_call *call);

extern const lks_dialect lks_completions_dialect, lks_chat_dialect, lks_responses_dialect,
    lks_messages_dialect;
extern const lks_dialect lks_count_tokens_dialect, lks_tokenize_dialect, lks_detokenize_dialect,
    lks_logits_dialect;

#endif
