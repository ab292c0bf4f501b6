#include "client/cli/timing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "client/cli/seeded_ids.h"

#define UNFORESEEABLE_TEMPERATURE 100

typedef struct {
    bool has_started;
    uint32_t seen; /* tokens since every stream has started */
    double began;
} stream_clock;

typedef struct {
    stream_clock *clocks;
    uint32_t streams, tokens;
    uint32_t n_started, n_timed;
    double total_seconds;
} window;

double lks_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* The sampling is a chat's, and the same for every model. The prefix cache is neither read nor filled,
 * and nothing is drafted. */
static json_t *new_body(lks_timer *timer, uint32_t prompt_tokens, uint32_t max_tokens) {
    json_t *ids = lks_seeded_ids(&timer->random, prompt_tokens, timer->session->facts.vocabulary);
    return json_pack("{so sI sb sb si sf si sf sf sf sI}", "prompt", ids, "max_tokens",
                     (json_int_t)max_tokens, "cache_prompt", 0, "ignore_eos", 1, "draft_width", 0,
                     "temperature", 0.8, "top_k", 40, "top_p", 0.95, "min_p", 0.05, "repetition_penalty", 1.0,
                     "seed", (json_int_t)(timer->random >> 1));
}

static bool note_first_token(void *context, const struct lockstep_event *event, lks_error *err) {
    (void)err;
    if (event->n_ids > 0)
        *(double *)context = lks_now();
    return true;
}

bool lks_time_prefill(lks_timer *timer, uint32_t tokens, double *seconds, lks_error *err) {
    json_t *body = new_body(timer, tokens, 1);
    if (!body)
        return lks_out_of_memory(err);
    double began = lks_now(), ended = 0;
    bool ok =
        lks_generate(timer->session->channel, LKS_COMPLETIONS_ROUTE, &body, 1, note_first_token, &ended, err);
    json_decref(body);
    *seconds = ended - began;
    return ok && (ended > 0 || lks_fail(err, LKS_EINTERNAL, "the daemon answered without a token"));
}

/* Streams have no length of their own. They all run until the last has been timed, and are then cancelled. */
static bool clock_token(void *context, const struct lockstep_event *event, lks_error *err) {
    window *w = context;
    stream_clock *clock = &w->clocks[event->request];
    for (size_t i = 0; i < event->n_ids; i++) {
        w->n_started += !clock->has_started;
        clock->has_started = true;
        clock->seen += w->n_started == w->streams;
        if (clock->seen == LKS_SETTLING_TOKENS)
            clock->began = lks_now();
        if (clock->seen == LKS_SETTLING_TOKENS + w->tokens) {
            w->total_seconds += lks_now() - clock->began;
            w->n_timed++;
        }
    }
    if (w->n_timed == w->streams)
        return lks_cancelled(err);
    return !event->finish_reason ||
           lks_fail(err, LKS_ECONTEXT,
                    "a stream filled the context before all %" PRIu32 " had been timed; "
                    "lower --depth, --decode-tokens or --streams",
                    w->streams);
}

static bool run_streams(lks_timer *timer, window *w, uint32_t depth, lks_error *err) {
    json_t **bodies = (json_t **)calloc(w->streams, sizeof(json_t *));
    bool ok = bodies != NULL;
    for (uint32_t i = 0; ok && i < w->streams; i++)
        ok = (bodies[i] = new_body(timer, depth ? depth : 1, timer->session->facts.context)) != NULL;
    if (ok)
        lks_generate(timer->session->channel, LKS_COMPLETIONS_ROUTE, bodies, w->streams, clock_token, w, err);
    else
        lks_error_set(err, LKS_ENOMEM, "out of memory");
    for (uint32_t i = 0; bodies && i < w->streams; i++)
        json_decref(bodies[i]);
    free((void *)bodies);
    return w->n_timed == w->streams;
}

/* Cancelled streams must be gone before the next measurement starts. */
static bool await_idle(lks_session *session, uint64_t others, lks_error *err) {
    for (int i = 0; i < 1000; i++) {
        if (!lks_session_refresh(session, err))
            return false;
        if (session->facts.requests <= others)
            break;
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    }
    double unused = 0; /* Steps already queued for them end before this request's does. */
    return lks_time_prefill(&(lks_timer){session, 0}, 1, &unused, err);
}

bool lks_time_decode(lks_timer *timer, uint32_t streams, uint32_t depth, uint32_t tokens, double *seconds,
                     lks_error *err) {
    if (!lks_session_refresh(timer->session, err))
        return false;
    lks_facts before = timer->session->facts;
    window w = {.clocks = calloc(streams, sizeof *w.clocks), .streams = streams, .tokens = tokens};
    if (!w.clocks)
        return lks_out_of_memory(err);
    bool ok = run_streams(timer, &w, depth, err) && await_idle(timer->session, before.requests, err);
    free(w.clocks);
    *seconds = w.total_seconds / streams / tokens;
    if (ok && timer->session->facts.preemptions > before.preemptions)
        return lks_fail(err, LKS_ENOMEM, "the KV cache cannot hold %" PRIu32 " streams at depth %" PRIu32,
                        streams, depth);
    return ok;
}

typedef struct {
    uint32_t tokens, seen;
    double began, ended;
    lks_draft_tally drafts;
} draft_clock;

static bool clock_drafted_token(void *context, const struct lockstep_event *event, lks_error *err) {
    (void)err;
    draft_clock *clock = context;
    for (size_t i = 0; i < event->n_ids; i++) {
        if (++clock->seen == LKS_SETTLING_TOKENS)
            clock->began = lks_now();
        if (clock->seen == LKS_SETTLING_TOKENS + clock->tokens)
            clock->ended = lks_now();
    }
    if (event->usage)
        clock->drafts = lks_usage_drafts(event->usage);
    return true;
}

/* At this temperature the sampler does the same work, and no drafter can foresee it. */
static bool ask_for_drafts(lks_timer *timer, json_t *body, lks_drafting drafting, uint32_t max_tokens,
                           lks_error *err) {
    uint32_t vocabulary = timer->session->facts.vocabulary;
    return lks_json_set(body, "temperature", json_real(UNFORESEEABLE_TEMPERATURE), err) &&
           lks_json_set(body, "draft_width",
                        drafting.width ? json_integer(drafting.width) : json_string("auto"), err) &&
           (drafting.uses_drafter ||
            lks_json_set(body, "draft_tokens", lks_seeded_ids(&timer->random, max_tokens, vocabulary), err));
}

bool lks_time_drafting(lks_timer *timer, lks_drafting drafting, uint32_t depth, uint32_t tokens,
                       double *seconds, lks_error *err) {
    /* Blocks narrow towards the end of a reply, so that comes after the timed tokens. */
    uint32_t width = drafting.width, max_tokens = LKS_SETTLING_TOKENS + tokens + width;
    draft_clock clock = {.tokens = tokens};
    json_t *body = new_body(timer, depth ? depth : 1, max_tokens);
    bool ok = ask_for_drafts(timer, body, drafting, max_tokens, err) &&
              lks_generate(timer->session->channel, LKS_COMPLETIONS_ROUTE, &body, 1, clock_drafted_token,
                           &clock, err);
    json_decref(body);
    uint64_t steps = max_tokens - 1 - clock.drafts.accepted;
    bool was_wide = clock.drafts.drafted + width * (width + 1) / 2 >= width * steps;
    /* The few drafts that were right by chance saved a step each. */
    double timed_steps = (double)tokens * (double)steps / (max_tokens - 1);
    *seconds = clock.seen == max_tokens && was_wide ? (clock.ended - clock.began) / timed_steps : 0;
    return ok;
}
