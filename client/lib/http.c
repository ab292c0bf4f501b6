#include "client/lib/http.h"

#include <curl/curl.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/json.h"
#include "proto/buffer.h"

#define CONNECT_SECONDS 20L
#define RECEIVE_BYTES (256L << 10)
#define MAX_REFUSAL_BYTES (64 << 10)

typedef struct {
    const lks_endpoint *endpoint;
    CURLM *multi;
    struct curl_slist *headers;
    bool failed;
    lks_error error; /* the first */
} batch;

typedef struct {
    batch *owner;
    const lks_exchange *exchange;
    CURL *easy;
    lks_buffer refusal; /* the body of a reply that is not a success */
} transfer;

static long http_status(const transfer *t) {
    long status = 0;
    curl_easy_getinfo(t->easy, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static size_t take_body(char *bytes, size_t one, size_t size, void *context) {
    (void)one;
    transfer *t = context;
    if (t->owner->failed)
        return 0;
    if (http_status(t) / 100 == 2)
        t->owner->failed = !t->exchange->on_body(t->exchange->context, bytes, size, &t->owner->error);
    else if (t->refusal.size < MAX_REFUSAL_BYTES)
        lks_buffer_append(&t->refusal, bytes, size);
    return t->owner->failed ? 0 : size;
}

static size_t take_header(char *bytes, size_t one, size_t size, void *context) {
    (void)one;
    const lks_exchange *exchange = ((transfer *)context)->exchange;
    char line[1024];
    snprintf(line, sizeof line, "%.*s", (int)size, bytes);
    line[strcspn(line, "\r\n")] = '\0';
    char *colon = strchr(line, ':');
    if (colon && exchange->on_header) {
        *colon = '\0';
        exchange->on_header(exchange->context, line, colon + 1 + strspn(colon + 1, " "));
    }
    return size;
}

static bool add_header(batch *b, const char *header) {
    struct curl_slist *longer = curl_slist_append(b->headers, header);
    if (longer)
        b->headers = longer;
    return longer != NULL;
}

static void start_curl(void) {
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

static bool open_batch(batch *b) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_curl);
    b->multi = curl_multi_init();
    const char *authorization = b->endpoint->authorization;
    return b->multi && add_header(b, "Content-Type: application/json") && add_header(b, "Expect:") &&
           (!*authorization || add_header(b, authorization));
}

static bool add_transfer(transfer *t) {
    const lks_endpoint *endpoint = t->owner->endpoint;
    lks_buffer url = {0};
    CURL *easy = t->easy = curl_easy_init();
    bool ok = easy && lks_buffer_printf(&url, "%s%s", endpoint->url, t->exchange->route) &&
              curl_easy_setopt(easy, CURLOPT_URL, url.data) == CURLE_OK;
    lks_buffer_free(&url);
    if (ok && *endpoint->socket)
        ok = curl_easy_setopt(easy, CURLOPT_UNIX_SOCKET_PATH, endpoint->socket) == CURLE_OK;
    if (ok && endpoint->is_local)
        ok = curl_easy_setopt(easy, CURLOPT_PROXY, "") == CURLE_OK;
    if (!ok)
        return false;
    if (t->exchange->body)
        curl_easy_setopt(easy, CURLOPT_POSTFIELDS, t->exchange->body);
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, t->owner->headers);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "lockstep/" LKS_VERSION);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl_easy_setopt(easy, CURLOPT_TIMEOUT, (long)t->exchange->timeout_seconds);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, RECEIVE_BYTES);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, take_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, t);
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, take_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, t);
    curl_easy_setopt(easy, CURLOPT_PRIVATE, t);
    return curl_multi_add_handle(t->owner->multi, easy) == CURLM_OK;
}

static bool explain_refusal(const transfer *t, lks_error *err) {
    json_t *reply = t->refusal.data ? lks_json_parse(t->refusal.data) : NULL;
    if (!lks_json_take_error(reply, err))
        lks_error_set(err, http_status(t) == 503 ? LKS_EUNAVAILABLE : LKS_EIO, "%s answered %s with HTTP %ld",
                      lks_endpoint_name(t->owner->endpoint), t->exchange->route, http_status(t));
    json_decref(reply);
    return false;
}

static bool judge(const transfer *t, CURLcode result, lks_error *err) {
    const char *name = lks_endpoint_name(t->owner->endpoint);
    if (http_status(t) >= 300)
        return explain_refusal(t, err);
    long cause = 0;
    switch (result) {
    case CURLE_OK:
        return true;
    case CURLE_COULDNT_CONNECT:
        curl_easy_getinfo(t->easy, CURLINFO_OS_ERRNO, &cause);
        if (cause == 0 || cause == ENOENT || cause == ECONNREFUSED)
            return lks_fail(err, LKS_EUNAVAILABLE, "no daemon is listening at %s", name);
        return lks_fail(err, LKS_EUNAVAILABLE, "cannot connect to %s: %s", name, strerror((int)cause));
    case CURLE_OPERATION_TIMEDOUT:
        return lks_fail(err, LKS_EUNAVAILABLE, "the daemon at %s does not answer", name);
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
        return lks_fail(err, LKS_EUNAVAILABLE, "the daemon at %s went away before it had answered", name);
    default:
        return lks_fail(err, LKS_EIO, "%s: %s", name, curl_easy_strerror(result));
    }
}

static bool judge_ended(batch *b) {
    int left = 0;
    for (CURLMsg *message; !b->failed && (message = curl_multi_info_read(b->multi, &left));) {
        char *t = NULL;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &t);
        b->failed = !judge((const transfer *)(void *)t, message->data.result, &b->error);
    }
    return !b->failed;
}

static bool drive(batch *b, lks_cancel cancel) {
    while (lks_cancel_check(cancel, &b->error)) {
        int running = 0;
        CURLMcode code = curl_multi_perform(b->multi, &running);
        if (!judge_ended(b))
            return false;
        if (code == CURLM_OK && running == 0)
            return true;
        struct curl_waitfd watch = {.fd = cancel.fd, .events = CURL_WAIT_POLLIN};
        if (code == CURLM_OK)
            code = curl_multi_poll(b->multi, &watch, cancel.fd >= 0, 1000, NULL);
        if (code != CURLM_OK)
            return lks_fail(&b->error, LKS_EIO, "libcurl: %s", curl_multi_strerror(code));
    }
    return false;
}

bool lks_http_run(lks_channel channel, const lks_exchange *exchanges, size_t count, lks_error *err) {
    batch b = {.endpoint = channel.endpoint};
    transfer *transfers = calloc(count, sizeof *transfers);
    bool ok = transfers && open_batch(&b);
    size_t added = 0;
    for (; ok && added < count; added++) {
        transfers[added] = (transfer){.owner = &b, .exchange = &exchanges[added]};
        ok = add_transfer(&transfers[added]);
    }
    ok = ok ? drive(&b, channel.cancel) : lks_out_of_memory(&b.error);
    for (size_t i = 0; i < added; i++) {
        curl_multi_remove_handle(b.multi, transfers[i].easy);
        curl_easy_cleanup(transfers[i].easy);
        lks_buffer_free(&transfers[i].refusal);
    }
    curl_multi_cleanup(b.multi);
    curl_slist_free_all(b.headers);
    free(transfers);
    if (!ok && err)
        *err = b.error;
    return ok;
}
