/* client/lib/calls.h: the daemon's routes as blocking calls. Replies belong to the caller, and are NULL after
 * a failure. A callback that returns false has set err. */
#ifndef LKS_CLIENT_LIB_CALLS_H
#define LKS_CLIENT_LIB_CALLS_H

#include "client/lib/http.h"
#include "client/lib/json.h"

#define LKS_CHAT_ROUTE "/v1/chat/completions"
#define LKS_COMPLETIONS_ROUTE "/v1/completions"
#define LKS_LOGITS_ROUTE "/lockstep/logits"
#define LKS_STATUS_ROUTE "/lockstep/status"

/* A NULL body makes a GET, which has a deadline because no GET waits for the model. */
bool lks_call_text(lks_channel channel, const char *route, const char *body, char **reply, lks_error *err);
bool lks_call(lks_channel channel, const char *route, const json_t *body, json_t **reply, lks_error *err);

bool lks_tokenize(lks_channel channel, const char *text, size_t size, bool add_special, uint32_t **ids,
                  size_t *count, lks_error *err);

/* One chunk of a stream, valid during the callback. */
struct lockstep_event {
    size_t request; /* its place among the bodies */
    uint32_t choice;
    const char *text;
    size_t text_size;
    const json_t *reasoning; /* or NULL */
    const uint32_t *ids;
    size_t n_ids;
    const char *finish_reason; /* or NULL */
    const json_t *usage;       /* or NULL */
    const char *json;
};

typedef struct {
    uint64_t accepted, drafted;
} lks_draft_tally;

lks_draft_tally lks_usage_drafts(const json_t *usage);

typedef bool (*lks_on_event)(void *context, const struct lockstep_event *event, lks_error *err);

/* Streams all the bodies at once from one of the two completion routes. */
bool lks_generate(lks_channel channel, const char *route, json_t *const *bodies, size_t count,
                  lks_on_event on_event, void *context, lks_error *err);

typedef struct {
    size_t index, n_rows, vocabulary;
    const float *logits;
} lks_logits_row;

typedef bool (*lks_on_logits)(void *context, const lks_logits_row *row, lks_error *err);

/* sequence is one of the "sequences" of /lockstep/logits. Every row of its prompt is reported. */
bool lks_logits(lks_channel channel, json_t *sequence, lks_on_logits on_logits, void *context,
                lks_error *err);

#endif
