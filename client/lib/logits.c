/* Cuts the f32 reply of /lockstep/logits into rows as it arrives. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "client/lib/calls.h"

#define MAX_VOCABULARY (1u << 24)

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows arrive as little-endian f32");

typedef struct {
    lks_on_logits on_logits;
    void *context;
    lks_logits_row row; /* the next */
    char *bytes;
    size_t filled;
    lks_error trailer;
} reader;

static void take_header(void *context, const char *name, const char *value) {
    reader *r = context;
    if (strcasecmp(name, "Lockstep-Error") == 0)
        lks_error_set(&r->trailer, LKS_EINTERNAL, "%s", value);
    else if (!r->bytes && strcasecmp(name, "Lockstep-Rows") == 0)
        r->row.n_rows = strtoull(value, NULL, 10);
    else if (!r->bytes && strcasecmp(name, "Lockstep-Vocabulary") == 0)
        r->row.vocabulary = strtoull(value, NULL, 10);
}

static bool take_bytes(void *context, const char *bytes, size_t size, lks_error *err) {
    reader *r = context;
    if (r->row.vocabulary == 0 || r->row.vocabulary > MAX_VOCABULARY)
        return lks_fail(err, LKS_EFORMAT, "the daemon's logits came without their shape");
    size_t row_bytes = r->row.vocabulary * sizeof(float);
    if (!r->bytes && !(r->bytes = malloc(row_bytes)))
        return lks_out_of_memory(err);
    r->row.logits = (const float *)(void *)r->bytes;
    while (size > 0) {
        if (r->row.index == r->row.n_rows)
            return lks_fail(err, LKS_EFORMAT, "the daemon sent more than its %zu rows", r->row.n_rows);
        size_t taken = size < row_bytes - r->filled ? size : row_bytes - r->filled;
        memcpy(r->bytes + r->filled, bytes, taken);
        bytes += taken;
        size -= taken;
        r->filled = (r->filled + taken) % row_bytes;
        if (r->filled > 0)
            break;
        if (!r->on_logits(r->context, &r->row, err))
            return false;
        r->row.index++;
    }
    return true;
}

static char *request_body(json_t *sequence) {
    json_t *copy = json_copy(sequence), *body = NULL;
    if (lks_json_set(copy, "prompt_rows", json_true(), NULL))
        body = json_pack("{sss[O]}", "format", "f32", "sequences", copy);
    char *text = body ? json_dumps(body, JSON_COMPACT) : NULL;
    json_decref(body);
    json_decref(copy);
    return text;
}

bool lks_logits(lks_channel channel, json_t *sequence, lks_on_logits on_logits, void *context,
                lks_error *err) {
    char *body = request_body(sequence);
    if (!body)
        return lks_out_of_memory(err);
    reader r = {.on_logits = on_logits, .context = context};
    lks_exchange exchange = {.route = LKS_LOGITS_ROUTE,
                             .body = body,
                             .context = &r,
                             .on_header = take_header,
                             .on_body = take_bytes};
    bool ok = lks_http_run(channel, &exchange, 1, err);
    free(body);
    free(r.bytes);
    if (r.trailer.code != LKS_OK)
        return lks_fail(err, r.trailer.code, "%s", r.trailer.text);
    if (ok && (r.row.n_rows == 0 || r.row.index < r.row.n_rows))
        return lks_fail(err, LKS_EUNAVAILABLE, "the logits ended after %zu of %zu rows", r.row.index,
                        r.row.n_rows);
    return ok;
}
