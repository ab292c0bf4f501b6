/* Reads the server-sent events of the completion routes. */
#include <stdlib.h>
#include <string.h>

#include "client/lib/calls.h"
#include "proto/buffer.h"

typedef struct {
    size_t request;
    lks_on_event on_event;
    void *context;
    char *body;
    lks_buffer unread; /* the start of a line */
    bool done;
} stream;

lks_draft_tally lks_usage_drafts(const json_t *usage) {
    const json_t *details = json_object_get(usage, "completion_tokens_details");
    uint64_t accepted = lks_json_count(details, "accepted_prediction_tokens");
    return (lks_draft_tally){accepted, accepted + lks_json_count(details, "rejected_prediction_tokens")};
}

static bool deliver(stream *s, const char *data, const json_t *chunk, lks_error *err) {
    const json_t *choice = json_array_get(json_object_get(chunk, "choices"), 0);
    const json_t *text = json_object_get(choice, "text"), *usage = json_object_get(chunk, "usage");
    if (!text)
        text = json_object_get(json_object_get(choice, "delta"), "content");
    struct lockstep_event event = {
        .request = s->request,
        .choice = (uint32_t)lks_json_count(choice, "index"),
        .text = json_is_string(text) ? json_string_value(text) : "",
        .text_size = json_string_length(text),
        .reasoning = json_object_get(json_object_get(choice, "delta"), "reasoning_content"),
        .finish_reason = json_string_value(json_object_get(choice, "finish_reason")),
        .usage = json_is_object(usage) ? usage : NULL,
        .json = data,
    };
    uint32_t *ids = NULL;
    if (!lks_json_to_ids(json_object_get(choice, "token_ids"), &ids, &event.n_ids, err))
        return false;
    event.ids = ids;
    bool ok = s->on_event(s->context, &event, err);
    free(ids);
    return ok;
}

static bool take_line(stream *s, char *line, lks_error *err) {
    line[strcspn(line, "\r")] = '\0';
    if (strncmp(line, "data:", 5) != 0)
        return true;
    const char *data = line + 5 + strspn(line + 5, " ");
    if (strcmp(data, "[DONE]") == 0) {
        s->done = true;
        return true;
    }
    json_t *chunk = lks_json_parse(data);
    if (!chunk)
        return lks_fail(err, LKS_EFORMAT, "the daemon sent an event that is not JSON: %.80s", data);
    bool ok = !lks_json_take_error(chunk, err) && deliver(s, data, chunk, err);
    json_decref(chunk);
    return ok;
}

static bool take_bytes(void *context, const char *bytes, size_t size, lks_error *err) {
    stream *s = context;
    size_t searched = s->unread.size;
    if (!lks_buffer_append(&s->unread, bytes, size))
        return lks_out_of_memory(err);
    char *line = s->unread.data, *end = line + s->unread.size;
    for (char *at = line + searched; (at = memchr(at, '\n', (size_t)(end - at))); line = ++at) {
        *at = '\0';
        if (!take_line(s, line, err))
            return false;
    }
    lks_buffer_consume(&s->unread, (size_t)(line - s->unread.data));
    return true;
}

static char *streamed_body(json_t *body) {
    json_t *copy = json_copy(body);
    /* Callers that do not ask for more see only the text, so reasoning and calls stay in it. */
    bool ok = (json_object_get(copy, "raw_reply") || lks_json_set(copy, "raw_reply", json_true(), NULL)) &&
              lks_json_set(copy, "stream", json_true(), NULL) &&
              lks_json_set(copy, "return_token_ids", json_true(), NULL) &&
              lks_json_set(copy, "stream_options", json_pack("{sb}", "include_usage", 1), NULL);
    char *text = ok ? json_dumps(copy, JSON_COMPACT) : NULL;
    json_decref(copy);
    return text;
}

bool lks_generate(lks_channel channel, const char *route, json_t *const *bodies, size_t count,
                  lks_on_event on_event, void *context, lks_error *err) {
    stream *streams = calloc(count, sizeof *streams);
    lks_exchange *exchanges = calloc(count, sizeof *exchanges);
    bool ok = streams && exchanges;
    for (size_t i = 0; ok && i < count; i++) {
        streams[i] = (stream){.request = i, .on_event = on_event, .context = context};
        ok = (streams[i].body = streamed_body(bodies[i])) != NULL;
        exchanges[i] = (lks_exchange){
            .route = route, .body = streams[i].body, .context = &streams[i], .on_body = take_bytes};
    }
    ok = ok ? lks_http_run(channel, exchanges, count, err) : lks_out_of_memory(err);
    for (size_t i = 0; streams && i < count; i++) {
        if (ok && !streams[i].done)
            ok = lks_fail(err, LKS_EUNAVAILABLE, "the stream from %s ended before the answer did",
                          lks_endpoint_name(channel.endpoint));
        free(streams[i].body);
        lks_buffer_free(&streams[i].unread);
    }
    free(streams);
    free(exchanges);
    return ok;
}
