/* Requests, events and logits of client/lockstep.h. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/public.h"

struct lockstep_request {
    json_t *body;
    lks_cancel cancel;
};

typedef struct {
    lockstep_on_event on_event;
    lockstep_on_logits on_logits;
    void *context;
    lks_cancel cancel;
} listener;

lockstep_code lockstep_request_new(lockstep_request **out) {
    if (!out)
        return lks_public_null(__func__);
    lockstep_request *request = *out = calloc(1, sizeof *request);
    if (!request)
        return lks_public_no_memory();
    lks_error err;
    bool ok = lks_cancel_open(&request->cancel, &err) &&
              ((request->body = json_object()) || lks_out_of_memory(&err));
    if (!ok) {
        lockstep_request_free(request);
        *out = NULL;
    }
    return lks_public_result(ok, &err);
}

void lockstep_request_cancel(lockstep_request *request) {
    if (request)
        lks_cancel_raise(request->cancel);
}

void lockstep_request_free(lockstep_request *request) {
    if (!request)
        return;
    json_decref(request->body);
    lks_cancel_close(request->cancel);
    free(request);
}

lockstep_code lockstep_request_add_message(lockstep_request *request, const char *role, const char *content) {
    if (!request || !role || !content)
        return lks_public_null(__func__);
    lks_error err;
    return lks_public_result(lks_json_add_message(request->body, role, content, strlen(content), &err), &err);
}

lockstep_code lockstep_request_set_text(lockstep_request *request, const char *field, const char *text) {
    if (!request || !field || !text)
        return lks_public_null(__func__);
    lks_error err;
    return lks_public_result(lks_json_set_text(request->body, field, text, strlen(text), field, &err), &err);
}

static lockstep_code set_value(lockstep_request *request, const char *field, json_t *value,
                               const char *caller) {
    if (!request || !field) {
        json_decref(value);
        return lks_public_null(caller);
    }
    lks_error err;
    return lks_public_result(lks_json_set(request->body, field, value, &err), &err);
}

lockstep_code lockstep_request_set_integer(lockstep_request *request, const char *field, int64_t value) {
    return set_value(request, field, json_integer(value), __func__);
}

lockstep_code lockstep_request_set_number(lockstep_request *request, const char *field, double value) {
    lks_error err;
    if (field && !isfinite(value))
        return lks_public_result(lks_fail(&err, LKS_EINVAL, "%s is not a finite number", field), &err);
    return set_value(request, field, json_real(value), __func__);
}

lockstep_code lockstep_request_set_ids(lockstep_request *request, const char *field, const uint32_t *ids,
                                       size_t count) {
    if (!ids && count > 0)
        return lks_public_null(__func__);
    return set_value(request, field, lks_json_from_ids(ids, count), __func__);
}

lockstep_code lockstep_request_set_json(lockstep_request *request, const char *field, const char *json) {
    if (!field || !json)
        return lks_public_null(__func__);
    json_error_t flaw;
    json_t *value = json_loads(json, JSON_DECODE_ANY | JSON_ALLOW_NUL, &flaw);
    lks_error err;
    if (!value)
        return lks_public_result(lks_fail(&err, LKS_EINVAL, "%s is not JSON: %s", field, flaw.text), &err);
    return set_value(request, field, value, __func__);
}

/* Many events may arrive in one read, and none is owed after a cancellation. */
static bool pass_event(void *context, const lockstep_event *event, lks_error *err) {
    const listener *to = context;
    return lks_cancel_check(to->cancel, err) && (to->on_event(to->context, event) || lks_cancelled(err));
}

static bool pass_row(void *context, const lks_logits_row *row, lks_error *err) {
    const listener *to = context;
    return lks_cancel_check(to->cancel, err) &&
           (to->on_logits(to->context, row->index, row->logits, row->vocabulary) || lks_cancelled(err));
}

static lockstep_code generate(lockstep_client *client, const char *route, const lockstep_request *request,
                              listener to, const char *caller) {
    if (!client || !request || !to.on_event)
        return lks_public_null(caller);
    to.cancel = request->cancel;
    lks_error err;
    lks_channel channel = {&client->endpoint, request->cancel};
    return lks_public_result(lks_generate(channel, route, &request->body, 1, pass_event, &to, &err), &err);
}

lockstep_code lockstep_chat(lockstep_client *client, const lockstep_request *request,
                            lockstep_on_event on_event, void *context) {
    return generate(client, LKS_CHAT_ROUTE, request, (listener){.on_event = on_event, .context = context},
                    __func__);
}

lockstep_code lockstep_complete(lockstep_client *client, const lockstep_request *request,
                                lockstep_on_event on_event, void *context) {
    return generate(client, LKS_COMPLETIONS_ROUTE, request,
                    (listener){.on_event = on_event, .context = context}, __func__);
}

lockstep_code lockstep_logits(lockstep_client *client, const lockstep_request *request,
                              lockstep_on_logits on_logits, void *context) {
    if (!client || !request || !on_logits)
        return lks_public_null(__func__);
    listener to = {.on_logits = on_logits, .context = context, .cancel = request->cancel};
    lks_error err;
    lks_channel channel = {&client->endpoint, request->cancel};
    return lks_public_result(lks_logits(channel, request->body, pass_row, &to, &err), &err);
}

const char *lockstep_event_text(const lockstep_event *event, size_t *size) {
    if (size)
        *size = event->text_size;
    return event->text;
}

const char *lockstep_event_reasoning(const lockstep_event *event, size_t *size) {
    if (size)
        *size = json_string_length(event->reasoning);
    return json_is_string(event->reasoning) ? json_string_value(event->reasoning) : "";
}

const uint32_t *lockstep_event_ids(const lockstep_event *event, size_t *count) {
    if (count)
        *count = event->n_ids;
    return event->ids;
}

uint32_t lockstep_event_choice(const lockstep_event *event) {
    return event->choice;
}

const char *lockstep_event_finish_reason(const lockstep_event *event) {
    return event->finish_reason;
}

const char *lockstep_event_json(const lockstep_event *event) {
    return event->json;
}
