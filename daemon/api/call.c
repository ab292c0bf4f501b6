#include "daemon/api/call.h"

#include <stdlib.h>

/* ---- Ending ---- */

static void release_request(lks_choice *choice) {
    if (!choice->request)
        return;
    lks_request_cancel(choice->request);
    choice->request = NULL;
    choice->call->n_running--;
}

static void destroy(lks_call *call) {
    for (size_t i = 0; i < call->n_choices; i++) {
        lks_choice *choice = &call->choices[i];
        release_request(choice);
        lks_output_free(&choice->output);
        lks_buffer_free(&choice->text);
        for (size_t list = 0; list < LKS_CHOICE_LISTS; list++)
            lks_buffer_free(&choice->lists[list]);
    }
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
    if (call->is_streaming) {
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
    call->exchange = NULL;
    if (call->is_reading)
        uv_cancel((uv_req_t *)&call->work);
    else
        destroy(call);
}

/* ---- Events from the engine ---- */

static void push_text(lks_choice *choice, const char *bytes, size_t size) {
    bool last = choice->end != LKS_END_NOT_YET;
    if (!lks_output_push(&choice->output, bytes, size, last, &choice->text))
        choice->call->out.failed = true;
    if (choice->output.stopped_by)
        choice->end = LKS_END_STRING;
}

/* The end is settled here and not left to `done`, so that it travels with the last token. */
static void take_token(lks_choice *choice, const lks_row *row) {
    const lks_task *task = &choice->call->task;
    const lks_tokenizer *tokenizer = task->model->tokenizer;
    choice->call->n_generated++;
    if (++choice->n_generated == choice->prompt->params.max_tokens)
        choice->end = LKS_END_LENGTH;
    if (row->is_stop)
        choice->end = LKS_END_TOKEN;
    if (!task->wants_text)
        return;
    size_t size = 0;
    const char *bytes = "";
    if (!row->is_stop && !lks_tokenizer_is_special(tokenizer, (int32_t)row->token)) {
        bytes = lks_tokenizer_bytes(tokenizer, (int32_t)row->token, task->starts_text && !choice->has_text,
                                    &size);
        choice->has_text = true;
    }
    push_text(choice, bytes, size);
}

static void on_row(void *context, const lks_row *row) {
    lks_choice *choice = context;
    lks_call *call = choice->call;
    choice->n_cached = row->cached_tokens;
    choice->drafts = row->drafts;
    if (!row->in_prompt)
        take_token(choice, row);
    call->dialect->event(call, choice, row);
    if (choice->end == LKS_END_STRING)
        release_request(choice);
    advance(call);
}

static void on_done(void *context, const lks_outcome *outcome) {
    lks_choice *choice = context;
    lks_call *call = choice->call;
    choice->request = NULL;
    choice->n_cached = outcome->cached_tokens;
    choice->drafts = outcome->drafts;
    call->n_running--;
    if (choice->end == LKS_END_NOT_YET && outcome->reason == LKS_FINISH_ERROR) {
        call->problem.error = outcome->error;
        fail(call);
        return;
    }
    if (choice->end == LKS_END_NOT_YET) {
        choice->end = LKS_END_LENGTH;
        push_text(choice, "", 0);
        call->dialect->event(call, choice, NULL);
    }
    advance(call);
}

uint64_t lks_call_cached_tokens(const lks_call *call) {
    uint64_t total = 0;
    for (size_t first = 0; first < call->n_choices; first += call->task.n_choices) {
        uint32_t least = UINT32_MAX;
        for (size_t i = first; i < first + call->task.n_choices; i++)
            least = call->choices[i].n_cached < least ? call->choices[i].n_cached : least;
        total += least;
    }
    return total;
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
        lks_request_events events = {.context = choice, .row = on_row, .done = on_done};
        if (!lks_output_init(&choice->output, &task->stops))
            return lks_no_memory(&call->problem);
        if (!lks_engine_submit(call->engine, &params, events, &choice->request, &call->problem.error))
            return false;
        call->n_running++;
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
    if (!call->exchange) {
        destroy(call);
        return;
    }
    if (!call->was_read || !submit(call)) {
        fail(call);
        return;
    }
    if (call->dialect->begin)
        call->dialect->begin(call);
    call->out.failed |= call->headers.failed || call->envelope.failed;
    call->is_streaming = call->task.stream && !call->out.failed;
    if (call->is_streaming)
        lks_http_begin_stream(call->exchange, call->headers.data);
    advance(call);
}

void lks_call_start(uv_loop_t *loop, lks_engine *engine, const lks_served_model *model,
                    const lks_dialect *dialect, lks_http_exchange *exchange) {
    lks_call *call = malloc(sizeof *call);
    if (!call) {
        lks_reply_status(exchange, 503, "", "out of memory for the request");
        return;
    }
    *call = (lks_call){.dialect = dialect,
                       .engine = engine,
                       .exchange = exchange,
                       .work.data = call,
                       .body = lks_http_take_body(exchange),
                       .is_reading = true};
    lks_task_init(&call->task, model);
    lks_http_watch(exchange, (lks_http_watcher){
                                 .context = call, .gone = on_gone, .drained = on_drained, .quiet = on_quiet});
    uv_queue_work(loop, &call->work, read_body, after_reading);
}
