#include "client/hub/http.h"

#include "client/hub/progress.h"
#include "client/hub/settings.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_REDIRECTS = 10, MOST_TRIES = 5, FIRST_WAIT_MS = 250, MOST_WAIT_MS = 300000 };

/* A scheme, host and port: the unit that a token is trusted to. */
typedef struct {
    char text[320];
} origin;

/* What the headers of the latest answer said. */
typedef struct {
    bool gated;
    long long range_start; /* -1 without a Content-Range */
    lks_hub_path next_page;
} answer;

struct lks_hub_http {
    CURL *curl;
    FILE *notes;
    lks_hub_network network;
    origin hub;
    struct curl_slist *authorization;
    bool reached; /* a host has answered, so a failure to connect is likely to pass */
    answer answer;
    char curl_error[CURL_ERROR_SIZE];
};

/* One request to one URL. */
typedef struct {
    lks_hub_http *http;
    lks_hub_sink *sink;
    lks_error *err;
    bool body_started, sink_failed;
} transfer;

typedef enum { DONE, REDIRECTED, RETRY, FAILED } outcome;

static bool find_origin(origin *out, const char *url) {
    CURLU *parsed = curl_url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool ok = parsed && curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
              curl_url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK;
    if (ok) {
        curl_url_get(parsed, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT);
        ok = (size_t)snprintf(out->text, sizeof out->text, "%s://%s%s%s", scheme, host, port ? ":" : "",
                              port ? port : "") < sizeof out->text;
    }
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parsed);
    return ok;
}

static bool has_prefix(const char *text, const char *prefix) {
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

/* Link: <URL>; rel="next", perhaps among other links. */
static void read_next_page(lks_hub_path *url, const char *line) {
    const char *relation = strstr(line, "rel=\"next\"");
    const char *open = relation ? memrchr(line, '<', (size_t)(relation - line)) : NULL;
    if (open)
        snprintf(url->text, sizeof url->text, "%.*s", (int)strcspn(open + 1, ">"), open + 1);
}

static size_t on_header(char *bytes, size_t size, size_t count, void *context) {
    answer *seen = context;
    lks_hub_path line;
    snprintf(line.text, sizeof line.text, "%.*s", (int)(size * count), bytes);
    if (has_prefix(line.text, "HTTP/"))
        *seen = (answer){.range_start = -1};
    else if (has_prefix(line.text, "X-Error-Code:"))
        seen->gated = strstr(line.text, "GatedRepo") != NULL;
    else if (has_prefix(line.text, "Content-Range:"))
        seen->range_start = strtoll(line.text + strcspn(line.text, "0123456789"), NULL, 10);
    else if (has_prefix(line.text, "Link:"))
        read_next_page(&seen->next_page, line.text);
    return size * count;
}

static long status_of(const lks_hub_http *http) {
    long status = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

static bool start_body(const transfer *t, long status) {
    if (status == 200)
        return t->sink->received == 0 || t->sink->restart(t->sink, t->err);
    return t->http->answer.range_start == (long long)t->sink->received ||
           lks_fail(t->err, LKS_EIO, "the server sent another part than the one from byte %llu",
                    (unsigned long long)t->sink->received);
}

static size_t on_body(char *bytes, size_t size, size_t count, void *context) {
    transfer *t = context;
    long status = status_of(t->http);
    if (status != 200 && status != 206)
        return size * count;
    t->sink_failed =
        (!t->body_started && !start_body(t, status)) || !t->sink->write(t->sink, bytes, size * count, t->err);
    t->body_started = true;
    return t->sink_failed ? 0 : size * count;
}

static outcome explain_curl_error(const lks_hub_http *http, CURLcode code, const origin *host,
                                  lks_error *err) {
    const char *cause = http->curl_error[0] ? http->curl_error : curl_easy_strerror(code);
    switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        lks_error_set(err, LKS_EIO, "cannot trust %s: %s; CURL_CA_BUNDLE names the certificates to trust",
                      host->text, cause);
        return FAILED;
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_CONNECT:
        lks_error_set(err, LKS_EIO, "cannot reach %s: %s; check the network", host->text, cause);
        return http->reached ? RETRY : FAILED;
    default:
        lks_error_set(err, LKS_EIO, "the connection to %s failed: %s", host->text, cause);
        return code == CURLE_OPERATION_TIMEDOUT && !http->reached ? FAILED : RETRY;
    }
}

static void explain_refusal(const lks_hub_http *http, long status, lks_error *err) {
    const char *hub = http->hub.text, *source = http->network.token_source.text;
    bool has_token = http->authorization != NULL;
    if (status == 404)
        lks_error_set(err, LKS_EINVAL, "not found on %s (HTTP 404); check the spelling", hub);
    else if (http->answer.gated)
        lks_error_set(err, LKS_EIO, "the model is gated (HTTP %ld): accept its terms on %s and %s%s", status,
                      hub, has_token ? "check the token in " : "set HF_TOKEN", has_token ? source : "");
    else if (has_token)
        lks_error_set(err, LKS_EIO, "%s refuses access with the token in %s (HTTP %ld)", hub, source, status);
    else if (status == 401) /* The hub does not tell a stranger which private models exist. */
        lks_error_set(err, LKS_EINVAL,
                      "not found on %s, or private (HTTP 401); check the spelling, or set HF_TOKEN", hub);
    else
        lks_error_set(err, LKS_EIO, "%s refuses access (HTTP 403); set HF_TOKEN if the model needs it", hub);
}

static outcome request(lks_hub_http *http, const char *url, lks_hub_sink *sink, lks_error *err) {
    origin host;
    if (!find_origin(&host, url) ||
        !(has_prefix(host.text, "https:") ||
          (has_prefix(host.text, "http:") && has_prefix(http->hub.text, "http:")))) {
        lks_error_set(err, LKS_EIO, "%s points to an address that is not https", http->hub.text);
        return FAILED;
    }
    bool is_hub = strcasecmp(host.text, http->hub.text) == 0;
    transfer t = {.http = http, .sink = sink, .err = err};
    char range[32];
    snprintf(range, sizeof range, "%llu-", (unsigned long long)sink->received);
    curl_easy_setopt(http->curl, CURLOPT_URL, url);
    curl_easy_setopt(http->curl, CURLOPT_HTTPHEADER, is_hub ? http->authorization : NULL);
    curl_easy_setopt(http->curl, CURLOPT_RANGE, sink->resumable && sink->received > 0 ? range : NULL);
    curl_easy_setopt(http->curl, CURLOPT_WRITEDATA, &t);
    CURLcode code = curl_easy_perform(http->curl);
    long status = status_of(http);
    http->reached |= status != 0;
    if (t.sink_failed)
        return FAILED;
    if (code != CURLE_OK)
        return explain_curl_error(http, code, &host, err);
    if (status == 200 || status == 206)
        return DONE;
    if (is_hub && (status == 401 || status == 403 || status == 404))
        explain_refusal(http, status, err);
    else
        lks_error_set(err, LKS_EIO, "%s answered HTTP %ld", host.text, status);
    if (status / 100 == 3)
        return REDIRECTED;
    return status == 408 || status == 429 || status >= 500 ? RETRY : FAILED;
}

/* Redirects are followed here, since libcurl's rule on when to drop a token depends on its version. */
static outcome follow(lks_hub_http *http, const char *url, lks_hub_sink *sink, lks_error *err) {
    outcome result = request(http, url, sink, err);
    for (int hops = 0; result == REDIRECTED; hops++) {
        const char *location = NULL;
        curl_easy_getinfo(http->curl, CURLINFO_REDIRECT_URL, &location);
        if (hops == MOST_REDIRECTS)
            lks_error_set(err, LKS_EIO, "%s redirects more than %d times", http->hub.text, MOST_REDIRECTS);
        char *next = location && hops < MOST_REDIRECTS ? strdup(location) : NULL;
        result = next ? request(http, next, sink, err) : FAILED;
        free(next);
    }
    return result;
}

static void wait_to_retry(const lks_hub_http *http, int failures, const lks_error *cause) {
    curl_off_t asked_seconds = 0;
    curl_easy_getinfo(http->curl, CURLINFO_RETRY_AFTER, &asked_seconds);
    long wait_ms = (long)FIRST_WAIT_MS << (failures - 1);
    if (asked_seconds > 0)
        wait_ms = asked_seconds < MOST_WAIT_MS / 1000 ? (long)asked_seconds * 1000 : MOST_WAIT_MS;
    lks_hub_note(http->notes, "%s; trying again in %g s", cause->text, (double)wait_ms / 1000);
    nanosleep(&(struct timespec){wait_ms / 1000, wait_ms % 1000 * 1000000}, NULL);
}

bool lks_hub_http_get(lks_hub_http *http, const char *url, lks_hub_sink *sink, lks_error *err) {
    lks_error cause = {0};
    uint64_t furthest = sink->received;
    for (int failures = 1;; failures++) {
        outcome result = follow(http, url, sink, &cause);
        if (result == DONE)
            return true;
        /* A bad line that still delivers is never given up. */
        if (sink->resumable && sink->received > furthest) {
            furthest = sink->received;
            failures = 1;
        }
        if (result == FAILED || failures == MOST_TRIES)
            return lks_fail(err, cause.code, "%s", cause.text);
        if (sink->interrupted)
            sink->interrupted(sink);
        wait_to_retry(http, failures, &cause);
    }
}

static void configure(lks_hub_http *http) {
    CURL *curl = http->curl;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep/" LKS_VERSION);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, http->curl_error);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, &http->answer);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)CURL_MAX_READ_SIZE);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, http->network.stall_seconds);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, http->network.stall_seconds);
    if (http->network.ca_file)
        curl_easy_setopt(curl, CURLOPT_CAINFO, http->network.ca_file);
    if (http->network.ca_folder)
        curl_easy_setopt(curl, CURLOPT_CAPATH, http->network.ca_folder);
}

static bool set_up(lks_hub_http *http, lks_error *err) {
    if (!lks_hub_network_settings(&http->network, err))
        return false;
    if (!find_origin(&http->hub, http->network.endpoint.text))
        return lks_fail(err, LKS_EINVAL, "HF_ENDPOINT is not a valid address");
    if (http->network.token[0]) {
        char header[sizeof http->network.token + 32];
        snprintf(header, sizeof header, "Authorization: Bearer %s", http->network.token);
        http->authorization = curl_slist_append(NULL, header);
    }
    http->curl = curl_easy_init();
    if (!http->curl || (http->network.token[0] && !http->authorization))
        return lks_fail(err, LKS_ENOMEM, "cannot start libcurl");
    configure(http);
    return true;
}

bool lks_hub_http_open(lks_hub_http **out, FILE *notes, lks_error *err) {
    *out = NULL;
    lks_hub_http *http = calloc(1, sizeof *http);
    if (!http)
        return lks_fail(err, LKS_ENOMEM, "no memory for a connection to the hub");
    http->notes = notes;
    if (!set_up(http, err)) {
        lks_hub_http_close(http);
        return false;
    }
    *out = http;
    return true;
}

void lks_hub_http_close(lks_hub_http *http) {
    if (!http)
        return;
    curl_easy_cleanup(http->curl);
    curl_slist_free_all(http->authorization);
    free(http);
}

const char *lks_hub_http_endpoint(const lks_hub_http *http) {
    return http->network.endpoint.text;
}

const char *lks_hub_http_next_page(const lks_hub_http *http) {
    return http->answer.next_page.text;
}
