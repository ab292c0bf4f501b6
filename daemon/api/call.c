#include "daemon/api/call.h"

#include <stdlib.h>

#define MASK_WORK 1000000 /* a few milliseconds */

static double seconds_since_start(const lks_call *call) {
    return (double)(uv_hrtime() - call->started_at) / 1e9;
}

lks_usage lks_call_usage(const lks_call *call) {
    lks_usage usage = {.prompt = call->task.n_prompt_tokens};
    uint32_t least_cached = UINT32_MAX;
    for (const lks_choice *choice = call->choices; choice && choice < call->choices + call->n_choices;
         choice++) {
        usage.generated += choice->n_generated, usage.reasoning += choice->n_reasoning;
        usage.accepted += choice->drafts.accepted, usage.rejected += choice->drafts.rejected;
        least_cached = choice->n_cached < least_cached ? choice->n_cached : least_cached;
        if ((choice->index + 1) % call->task.n_choices == 0)
            usage.cached += least_cached, least_cached = UINT32_MAX;
    }
    return usage;
}

/* ---- Ending ---- */

static void note_usage(const lks_call *call) {
    if (call->is_reading || call->n_choices == 0)
        return;
    const lks_usage usage = lks_call_usage(call);
    lks_http_note(call->exchange, " prompt=%zu cached=%zu generated=%zu", usage.prompt, usage.cached,
                  usage.generated);
}

static void count_ended(lks_choice *choice) {
    choice->request = NULL;
    choice->call->n_running--;
    choice->call->api->n_admitted--;
}

static void release_request(lks_choice *choice) {
    if (!choice->request)
        return;
    lks_request_cancel(choice->request);
    count_ended(choice);
}

void lks_choice_free(lks_choice *choice) {
    lks_reader_free(&choice->reader);
    lks_follower_free(&choice->follower);
    lks_buffer_free(&choice->text);
    for (size_t list = 0; list < LKS_CHOICE_LISTS; list++)
        lks_buffer_free(&choice->lists[list]);
}

static void destroy(lks_call *call) {
    for (size_t i = 0; i < call->n_choices && !call->is_over; i++) {
        release_request(&call->choices[i]);
        if (call->choices[i].masking.data)
            uv_cancel((uv_req_t *)&call->choices[i].masking);
    }
    call->is_over = true;
    if (call->n_masking > 0)
        return;
    for (size_t i = 0; i < call->n_choices; i++)
        lks_choice_free(&call->choices[i]);
    free(call->choices);
    lks_task_free(&call->task);
    lks_buffer *buffers[] = {&call->out, &call->headers, &call->trailers, &call->envelope, &call->body};
    for (size_t i = 0; i < LKS_COUNT(buffers); i++)
        lks_buffer_free(buffers[i]);
    free(call);
}

static void end_stream(lks_call *call) {
    if (!call->out.failed)
        lks_http_write(call->exchange, call->out.data, call->out.size);
    lks_http_end_stream(call->exchange,
                        call->trailers.data && !call->trailers.failed ? call->trailers.data : "");
}

static void fail(lks_call *call) {
    note_usage(call);
    if (call->is_streaming) {
        lks_http_note(call->exchange, " error: %s", call->problem.error.text);
        lks_buffer_free(&call->out);
        call->dialect->abort(call, &call->problem);
        end_stream(call);
    } else {
        lks_reply_problem(call->exchange, &call->problem);
    }
    destroy(call);
}

static void fail_for_memory(lks_call *call) {
    lks_error_set(&call->problem.error, LKS_ENOMEM, "out of memory for the reply");
    fail(call);
}

static void succeed(lks_call *call) {
    if (call->dialect->end)
        call->dialect->end(call);
    if (call->out.failed) {
        fail_for_memory(call);
        return;
    }
    note_usage(call);
    if (call->has_token)
        lks_histogram_add(&call->api->metrics.whole_request, seconds_since_start(call));
    if (call->is_streaming)
        end_stream(call);
    else
        lks_reply_json(call->exchange, &call->out);
    destroy(call);
}

/* ---- Sending ---- */

static void set_paused(lks_call *call, bool paused) {
    if (call->is_paused == paused)
        return;
    call->is_paused = paused;
    for (size_t i = 0; i < call->n_choices; i++)
        if (call->choices[i].request)
            (paused ? lks_request_pause : lks_request_resume)(call->choices[i].request);
}

/* Follows every use of the dialect, and may end the call. */
static void advance(lks_call *call) {
    if (call->out.failed) {
        fail_for_memory(call);
    } else if (call->n_running == 0) {
        succeed(call);
    } else if (call->is_streaming && call->out.size > 0) {
        if (!lks_http_write(call->exchange, call->out.data, call->out.size))
            set_paused(call, true);
        lks_buffer_truncate(&call->out, 0);
    }
}

static void on_drained(void *context) {
    set_paused(context, false);
}

static void on_quiet(void *context) {
    lks_call *call = context;
    if (call->dialect->keep_alive)
        call->dialect->keep_alive(call);
    advance(call);
}

static void on_gone(void *context) {
    lks_call *call = context;
    note_usage(call);
    call->exchange = NULL;
    if (call->is_reading)
        uv_cancel((uv_req_t *)&call->work);
    else
        destroy(call);
}

/* ---- Masks ---- */

/* The loop spends at most about MASK_WORK on the masks of one step. */
static size_t mask_budget(const lks_call *call) {
    return MASK_WORK / (call->api->n_admitted + 1);
}

static void find_mask(uv_work_t *work) {
    lks_follower_prepare(&((lks_choice *)work->data)->follower, SIZE_MAX);
}

static void after_masking(uv_work_t *work, int status) {
    (void)status; /* only destroy cancels */
    lks_choice *choice = work->data;
    work->data = NULL;
    choice->call->n_masking--;
    if (choice->call->is_over)
        destroy(choice->call);
    else if (choice->request)
        lks_request_hold(choice->request, false);
}

static void mask_off_the_loop(lks_choice *choice) {
    lks_request_hold(choice->request, true);
    choice->masking.data = choice;
    choice->call->n_masking++;
    uv_queue_work(choice->call->api->loop, &choice->masking, find_mask, after_masking);
}

static void write_masks(void *context, uint32_t *drafts, uint32_t n_drafts, uint32_t *masks) {
    lks_choice *choice = context;
    lks_follower_write_masks(&choice->follower, drafts, n_drafts, mask_budget(choice->call), masks);
}

/* ---- Events from the engine ---- */

void lks_choice_read(lks_choice *choice, const lks_row *row) {
    lks_reader *reader = &choice->reader;
    if (!choice->call->task.wants_text)
        return;
    const bool was_thinking = lks_reader_is_thinking(reader);
    bool has_memory = !row || row->is_stop || lks_reader_take(reader, row->token);
    if (has_memory && choice->end != LKS_END_NOT_YET)
        has_memory = lks_reader_finish(reader, choice->end == LKS_END_LENGTH);
    choice->call->out.failed |= !has_memory;
    choice->n_reasoning += row && (was_thinking || lks_reader_is_thinking(reader));
    if (reader->stopped_by || reader->has_surplus_call)
        choice->end = reader->stopped_by ? LKS_END_STRING : LKS_END_TOKEN;
}

/* The end is settled here and not left to `done`, so that it travels with the last token. */
static bool take_token(lks_choice *choice, const lks_row *row) {
    lks_call *call = choice->call;
    if (!call->has_token)
        lks_histogram_add(&call->api->metrics.first_token, seconds_since_start(call));
    call->has_token = true;
    if (++choice->n_generated == choice->prompt->params.max_tokens)
        choice->end = LKS_END_LENGTH;
    if (row->is_stop)
        choice->end = LKS_END_TOKEN;
    if (call->task.form.is_constrained &&
        !lks_follower_take(&choice->follower, row->token, &call->problem.error))
        return false;
    lks_choice_read(choice, row);
    return true;
}

static void on_row(void *context, const lks_row *row) {
    lks_choice *choice = context;
    lks_call *call = choice->call;
    choice->n_cached = row->cached_tokens;
    choice->drafts = row->drafts;
    if (!row->in_prompt && !take_token(choice, row)) {
        fail(call);
        return;
    }
    if (!call->out.failed)
        call->dialect->event(call, choice, row);
    if (choice->reader.stopped_by || choice->reader.has_surplus_call)
        release_request(choice);
    bool needs_mask = call->task.form.is_constrained && choice->end == LKS_END_NOT_YET && !row->in_prompt &&
                      !row->is_drafted;
    if (needs_mask && !lks_follower_prepare(&choice->follower, mask_budget(call)))
        mask_off_the_loop(choice);
    advance(call);
}

static void on_done(void *context, const lks_outcome *outcome) {
    lks_choice *choice = context;
    lks_call *call = choice->call;
    count_ended(choice);
    choice->n_cached = outcome->cached_tokens;
    choice->drafts = outcome->drafts;
    if (choice->end == LKS_END_NOT_YET && outcome->reason == LKS_FINISH_ERROR) {
        call->problem.error = outcome->error;
        fail(call);
        return;
    }
    if (choice->end == LKS_END_NOT_YET) {
        choice->end = LKS_END_LENGTH;
        lks_choice_read(choice, NULL);
        call->dialect->event(call, choice, NULL);
    }
    advance(call);
}

/* ---- Starting ---- */

static bool submit(lks_call *call) {
    const lks_task *task = &call->task;
    size_t n_choices = task->n_prompts * task->n_choices;
    call->choices = calloc(n_choices + 1, sizeof *call->choices);
    if (!call->choices)
        return lks_no_memory(&call->problem);
    call->n_choices = n_choices;
    for (size_t i = 0; i < n_choices; i++) {
        lks_choice *choice = &call->choices[i];
        *choice = (lks_choice){.call = call, .index = i, .prompt = &task->prompts[i / task->n_choices]};
        lks_request_params params = choice->prompt->params;
        params.sampling.choice = (uint32_t)(i % task->n_choices);
        lks_request_events events = {.context = choice,
                                     .row = on_row,
                                     .done = on_done,
                                     .write_masks = task->form.is_constrained ? write_masks : NULL};
        choice->follower =
            (lks_follower){&task->grammar, &task->model->lexicon, (const uint32_t *)task->stop_tokens.data,
                           .n_end_tokens = task->stop_tokens.size / sizeof(uint32_t)};
        if (!lks_reader_init(&choice->reader, &task->form))
            return lks_no_memory(&call->problem);
        if (!lks_engine_submit(call->api->engine, &params, events, &choice->request, &call->problem.error))
            return false;
        call->n_running++;
        call->api->n_admitted++;
        if (task->form.is_constrained)
            mask_off_the_loop(choice);
    }
    return true;
}

static void read_body(uv_work_t *work) {
    lks_call *call = work->data;
    json_t *body = lks_parse_json(call->body.data, call->body.size, &call->problem.error);
    lks_buffer_free(&call->body);
    if (json_is_object(body))
        call->was_read = call->dialect->read(call, body, &call->problem);
    else if (body)
        lks_error_set(&call->problem.error, LKS_EINVAL, "the body must be a JSON object");
    json_decref(body);
}

static void after_reading(uv_work_t *work, int status) {
    (void)status; /* only on_gone cancels */
    lks_call *call = work->data;
    call->is_reading = false;
    call->api->n_admitted--;
    if (!call->exchange) {
        destroy(call);
        return;
    }
    bool is_running = call->was_read && submit(call);
    if (!is_running &&
        !(call->task.stream && call->dialect->streams_overflow && call->problem.error.code == LKS_ECONTEXT)) {
        fail(call);
        return;
    }
    if (call->dialect->begin)
        call->dialect->begin(call);
    call->out.failed |= call->headers.failed || call->envelope.failed;
    call->is_streaming = call->task.stream && !call->out.failed;
    if (call->is_streaming)
        lks_http_begin_stream(call->exchange, call->headers.data);
    if (call->is_streaming && !is_running)
        lks_http_write(call->exchange, call->out.data, call->out.size);
    (is_running ? advance : fail)(call);
}

void lks_call_start(lks_api *api, const lks_dialect *dialect, lks_http_exchange *exchange) {
    lks_call *call = malloc(sizeof *call);
    if (!call) {
        lks_reply_status(exchange, 503, "", "out of memory for the request");
        return;
    }
    *call = (lks_call){.dialect = dialect,
                       .api = api,
                       .created = time(NULL),
                       .started_at = uv_hrtime(),
                       .exchange = exchange,
                       .work.data = call,
                       .body = lks_http_take_body(exchange),
                       .is_reading = true};
    api->n_admitted++;
    lks_random_hex(call->id, sizeof call->id);
    lks_task_init(&call->task, api->model);
    lks_http_watch(exchange, (lks_http_watcher){
                                 .context = call, .gone = on_gone, .drained = on_drained, .quiet = on_quiet});
    uv_queue_work(api->loop, &call->work, read_body, after_reading);
}
