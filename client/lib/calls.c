#include "client/lib/calls.h"

#include <stdlib.h>
#include <string.h>

#include "proto/buffer.h"

#define GET_SECONDS 30

static bool collect(void *context, const char *bytes, size_t size, lks_error *err) {
    return lks_buffer_append(context, bytes, size) || lks_out_of_memory(err);
}

bool lks_call_text(lks_channel channel, const char *route, const char *body, char **reply, lks_error *err) {
    lks_buffer text = {0};
    lks_exchange exchange = {.route = route,
                             .body = body,
                             .timeout_seconds = body ? 0 : GET_SECONDS,
                             .context = &text,
                             .on_body = collect};
    bool ok = lks_http_run(channel, &exchange, 1, err);
    if (ok && text.size > 0 && memchr(text.data, '\0', text.size))
        ok = lks_fail(err, LKS_EUNSUPPORTED, "the reply to %s is not text", route);
    *reply = ok ? strdup(text.data ? text.data : "") : NULL;
    lks_buffer_free(&text);
    return ok && (*reply || lks_out_of_memory(err));
}

bool lks_call(lks_channel channel, const char *route, const json_t *body, json_t **reply, lks_error *err) {
    *reply = NULL;
    char *sent = body ? json_dumps(body, JSON_COMPACT) : NULL, *received = NULL;
    if (body && !sent)
        return lks_out_of_memory(err);
    bool ok = lks_call_text(channel, route, sent, &received, err);
    if (ok && !(*reply = lks_json_parse(received)))
        ok = lks_fail(err, LKS_EFORMAT, "%s is not a Lockstep daemon: its reply to %s is not JSON",
                      lks_endpoint_name(channel.endpoint), route);
    free(sent);
    free(received);
    return ok;
}

bool lks_tokenize(lks_channel channel, const char *text, size_t size, bool add_special, uint32_t **ids,
                  size_t *count, lks_error *err) {
    *ids = NULL;
    *count = 0;
    json_t *body = json_object(), *reply = NULL;
    bool ok = lks_json_set_text(body, "prompt", text, size, "the text", err) &&
              lks_json_set(body, "add_special_tokens", json_boolean(add_special), err) &&
              lks_call(channel, "/tokenize", body, &reply, err) &&
              lks_json_to_ids(json_object_get(reply, "tokens"), ids, count, err);
    json_decref(body);
    json_decref(reply);
    return ok;
}
