#include "client/cli/answer.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/io.h"
#include "client/cli/timing.h"

#define CAUTIOUS_TEMPERATURE 0.3
#define CAUTIOUS_TOP_P 0.9
#define CAUTIOUS_REPETITION_PENALTY 1.05

typedef struct {
    lks_buffer *text;
    bool to_terminal, was_cut;
    uint64_t tokens;
    double began, ended; /* at the first token and the last */
    lks_draft_tally drafts;
} answer;

static bool set_real(json_t *body, const char *key, double value, lks_error *err) {
    return value < 0 || lks_json_set(body, key, json_real(value), err);
}

static bool set_integer(json_t *body, const char *key, int64_t value, lks_error *err) {
    return value < 0 || lks_json_set(body, key, json_integer(value), err);
}

/* In the request, so that it also holds for a running daemon. */
static bool set_draft_width(json_t *body, const lks_options *options, lks_error *err) {
    if (options->draft_width > 0 || lks_drafts_are_off(options))
        return set_integer(body, "draft_width", options->draft_width, err);
    return !lks_options_given(options, "draft-width") ||
           lks_json_set(body, "draft_width", json_string("auto"), err);
}

bool lks_answer_prepare(json_t *body, const lks_options *options, lks_error *err) {
    return set_real(body, "temperature", options->temperature, err) &&
           set_real(body, "top_p", options->top_p, err) && set_real(body, "min_p", options->min_p, err) &&
           set_integer(body, "top_k", options->top_k, err) && set_integer(body, "seed", options->seed, err) &&
           set_integer(body, "max_tokens", options->max_tokens ? options->max_tokens : INT32_MAX, err) &&
           set_draft_width(body, options, err) &&
           (!lks_options_given(options, "think") ||
            lks_json_set(body, "chat_template_kwargs", json_pack("{sb}", "enable_thinking", options->think),
                         err)) &&
           (!options->system ||
            lks_json_add_message(body, "system", options->system, strlen(options->system), err));
}

/* Drawing from the whole distribution soon derails a small model, and a low temperature alone makes it loop.
 */
bool lks_answer_temper(json_t *body, const lks_options *options, const lks_facts *facts, lks_error *err) {
    bool chosen =
        options->temperature >= 0 || options->top_k >= 0 || options->top_p >= 0 || options->min_p >= 0;
    if (chosen || !facts->samples_unshaped)
        return true;
    return set_real(body, "temperature", CAUTIOUS_TEMPERATURE, err) &&
           set_real(body, "top_p", CAUTIOUS_TOP_P, err) &&
           set_real(body, "repetition_penalty", CAUTIOUS_REPETITION_PENALTY, err);
}

static bool print_event(void *context, const struct lockstep_event *event, lks_error *err) {
    answer *a = context;
    if (event->n_ids > 0)
        a->ended = lks_now();
    if (a->tokens == 0)
        a->began = a->ended;
    a->tokens += event->n_ids;
    if (event->usage)
        a->drafts = lks_usage_drafts(event->usage);
    if (event->finish_reason)
        a->was_cut = strcmp(event->finish_reason, "length") == 0;
    if (!lks_buffer_append(a->text, event->text, event->text_size))
        return lks_out_of_memory(err);
    if (a->to_terminal)
        lks_print_inert(event->text, event->text_size, stdout);
    else
        fwrite(event->text, 1, event->text_size, stdout);
    return lks_flush_output(err);
}

static void report_speed(const answer *a) {
    char drafts[80] = "nothing was drafted";
    if (a->drafts.drafted > 0)
        snprintf(drafts, sizeof drafts, "%" PRIu64 " of %" PRIu64 " drafts accepted", a->drafts.accepted,
                 a->drafts.drafted);
    lks_log(LKS_LOG_INFO, "%" PRIu64 " tokens at %.1f a second; %s", a->tokens,
            (double)(a->tokens - 1) / (a->ended - a->began), drafts);
}

bool lks_answer_stream(lks_session *session, const char *route, json_t *body, lks_buffer *text,
                       lks_error *err) {
    answer a = {.text = text, .to_terminal = isatty(STDOUT_FILENO)};
    bool ok = lks_generate(session->channel, route, &body, 1, print_event, &a, err);
    if (text->size > 0 && text->data[text->size - 1] != '\n')
        putchar('\n');
    fflush(stdout);
    if (ok && session->reports_speed && a.ended > a.began)
        report_speed(&a);
    if (ok && a.was_cut && a.tokens == lks_json_count(body, "max_tokens"))
        lks_log(LKS_LOG_INFO, "the answer was cut short by --max-tokens %" PRIu64, a.tokens);
    else if (ok && a.was_cut)
        lks_log(LKS_LOG_WARN, "the answer was cut short: the context of %" PRIu32 " tokens is full",
                session->facts.context);
    return ok;
}
