/* The table of routes, and those that answer at once. */
#include "daemon/api/api.h"

#include <string.h>
#include <unistd.h>

#include "daemon/api/access.h"
#include "daemon/api/call.h"
#include "daemon/page/page.h"
#include "daemon/text/json_write.h"
#include "proto/log.h"

static void explain_outage(const lks_engine_status *status, lks_http_exchange *exchange) {
    lks_buffer absent = {0};
    for (uint32_t i = 0; i < status->n_workers; i++)
        if (strcmp(status->workers[i].state, "ready") != 0)
            lks_buffer_printf(&absent, "%s worker %u (%s) is %s", absent.size ? "," : ":", i,
                              status->workers[i].device, status->workers[i].state);
    lks_reply_status(exchange, 503, LKS_RETRY_HEADER, "nothing can serve until a worker is replaced%s",
                     absent.data ? absent.data : "");
    lks_buffer_free(&absent);
}

static void health(lks_api *api, lks_http_exchange *exchange) {
    lks_engine_status status;
    lks_engine_get_status(api->engine, &status);
    if (api->is_stopping) {
        lks_reply_status(exchange, 503, "", "the daemon is stopping");
        return;
    }
    if (!status.ready) {
        explain_outage(&status, exchange);
        return;
    }
    lks_buffer body = {0};
    lks_buffer_puts(&body, "{\"status\":\"ok\"}");
    lks_reply_json(exchange, &body);
}

/* For a liveness probe, which must not end a daemon that is loading, draining or replacing a worker. */
static void report_life(lks_api *api, lks_http_exchange *exchange) {
    (void)api;
    lks_buffer body = {0};
    lks_buffer_puts(&body, "{\"status\":\"alive\"}");
    lks_reply_json(exchange, &body);
}

static void write_model(const lks_api *api, lks_buffer *out) {
    lks_buffer_puts(out, "{\"id\":");
    lks_write_text(out, api->model->name);
    lks_buffer_printf(
        out, ",\"object\":\"model\",\"created\":%lld,\"owned_by\":\"lockstep\",\"max_model_len\":%u}",
        (long long)api->started, api->model->facts->context);
}

static void list_models(lks_api *api, lks_http_exchange *exchange) {
    lks_buffer body = {0};
    lks_buffer_puts(&body, "{\"object\":\"list\",\"data\":[");
    write_model(api, &body);
    lks_buffer_puts(&body, "]}");
    lks_reply_json(exchange, &body);
}

static void describe_model(lks_api *api, lks_http_exchange *exchange) {
    lks_buffer body = {0};
    write_model(api, &body);
    lks_reply_json(exchange, &body);
}

static void report_status(lks_api *api, lks_http_exchange *exchange) {
    lks_buffer body = {0};
    lks_api_write_status(api, &body);
    lks_reply_json(exchange, &body);
}

static void describe_tokenizer(lks_api *api, lks_http_exchange *exchange) {
    lks_problem problem = {0};
    lks_buffer body = {0};
    if (!lks_need_tokenizer(api->model, "tokenizer_info", &problem)) {
        lks_reply_problem(exchange, &problem);
        return;
    }
    lks_api_write_tokenizer_info(api->model, &body);
    lks_reply_json(exchange, &body);
}

static void report_metrics(lks_api *api, lks_http_exchange *exchange) {
    lks_engine_status status;
    lks_buffer body = {0};
    lks_engine_get_status(api->engine, &status);
    status.ready &= api->model && !api->is_draining;
    lks_write_metrics(&body, &api->metrics, &status,
                      api->options->name ? api->options->name : api->options->model);
    if (body.failed)
        lks_reply_status(exchange, 503, "", "out of memory for the reply");
    else
        lks_http_respond(exchange, 200, "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n",
                         body.data, body.size);
    lks_buffer_free(&body);
}

static void send_page(lks_api *api, lks_http_exchange *exchange) {
    (void)api;
    if (!lks_send_page_file(exchange))
        lks_reply_status(exchange, 404, "", "the page has no file %.200s", lks_http_path(exchange));
}

/* A router passes on every path, so any of its clients could cut off the requests that draining protects. */
static void stop(lks_api *api, lks_http_exchange *exchange) {
    if (api->options->drain_timeout > 0 && lks_http_is_tcp(exchange)) {
        lks_reply_status(
            exchange, 403, "",
            "a daemon with --drain-timeout is stopped by a signal or through its socket, not over TCP");
        return;
    }
    api->stop(api->context);
    lks_buffer body = {0};
    lks_buffer_printf(&body, "{\"pid\":%d}", (int)getpid());
    lks_reply_json(exchange, &body);
}

typedef struct {
    const char *path; /* one that ends in a slash is a prefix, but for the root */
    bool is_post;     /* else GET and HEAD */
    bool needs_model;
    bool is_public; /* it tells nothing that needs the key */
    bool is_polled; /* so it is logged only for debugging, unless it is refused */
    void (*answer)(lks_api *api, lks_http_exchange *exchange);
    const lks_dialect *dialect;
} route;

static const route routes[] = {
    {"/v1/chat/completions", .is_post = true, .needs_model = true, .dialect = &lks_chat_dialect},
    {"/v1/completions", .is_post = true, .needs_model = true, .dialect = &lks_completions_dialect},
    {"/v1/responses", .is_post = true, .needs_model = true, .dialect = &lks_responses_dialect},
    {"/v1/messages", .is_post = true, .needs_model = true, .dialect = &lks_messages_dialect},
    {"/v1/messages/count_tokens", .is_post = true, .needs_model = true, .dialect = &lks_count_tokens_dialect},
    {"/v1/models", .needs_model = true, .is_polled = true, .answer = list_models},
    {"/v1/models/", .needs_model = true, .answer = describe_model},
    {"/health", .needs_model = true, .is_public = true, .is_polled = true, .answer = health},
    {"/live", .is_public = true, .is_polled = true, .answer = report_life},
    {"/metrics", .is_polled = true, .answer = report_metrics},
    {"/tokenize", .is_post = true, .needs_model = true, .dialect = &lks_tokenize_dialect},
    {"/detokenize", .is_post = true, .needs_model = true, .dialect = &lks_detokenize_dialect},
    {"/tokenizer_info", .needs_model = true, .answer = describe_tokenizer},
    {"/lockstep/logits", .is_post = true, .needs_model = true, .dialect = &lks_logits_dialect},
    {"/lockstep/status", .is_polled = true, .answer = report_status},
    {"/lockstep/stop", .is_post = true, .answer = stop},
    {"/", .is_public = true, .answer = send_page},
    {"/page/", .is_public = true, .answer = send_page},
};

/* One slash at the end of a path means nothing. */
static const route *find_route(const char *path) {
    for (size_t i = 0; i < LKS_COUNT(routes); i++) {
        size_t length = strlen(routes[i].path);
        if (strncmp(path, routes[i].path, length) != 0)
            continue;
        if ((length > 1 && routes[i].path[length - 1] == '/') || path[length] == '\0' ||
            strcmp(path + length, "/") == 0)
            return &routes[i];
    }
    return NULL;
}

static bool takes_method(const route *found, const char *method) {
    return found->is_post ? strcmp(method, "POST") == 0
                          : strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0;
}

static size_t most_waiting(const lks_api *api) {
    return api->options->max_queue ? api->options->max_queue : LKS_DEFAULT_MAX_QUEUE;
}

static bool is_queue_full(const lks_api *api) {
    if (api->n_admitted < most_waiting(api))
        return false;
    lks_engine_status status;
    lks_engine_get_status(api->engine, &status);
    return api->n_admitted >= most_waiting(api) + status.parallel;
}

static void on_request(void *context, lks_http_exchange *exchange) {
    lks_api *api = context;
    const char *path = lks_http_path(exchange), *method = lks_http_method(exchange);
    const route *found = find_route(path);
    if (!found)
        lks_reply_status(exchange, 404, "", "there is no route %.200s", path);
    else if (!takes_method(found, method))
        lks_reply_status(exchange, 405, found->is_post ? "Allow: POST\r\n" : "Allow: GET, HEAD\r\n",
                         "%s takes %s, not %s", found->path, found->is_post ? "POST" : "GET", method);
    else if (found->needs_model && !api->model)
        lks_reply_status(exchange, 503, LKS_RETRY_HEADER, "the model is still loading");
    else if (found->needs_model && api->is_draining)
        lks_reply_status(exchange, 503, LKS_RETRY_HEADER, "the daemon is draining, and takes no new request");
    else if (found->dialect && is_queue_full(api))
        lks_reply_status(exchange, 503, LKS_RETRY_HEADER,
                         "the limit of %zu waiting requests is reached (--max-queue)", most_waiting(api));
    else if (found->dialect)
        lks_call_start(api, found->dialect, exchange);
    else
        found->answer(api, exchange);
}

static void on_screen(void *context, lks_http_exchange *exchange) {
    const lks_api *api = context;
    const route *found = find_route(lks_http_path(exchange));
    /* A body is held in memory as it arrives, so a stranger may send none. */
    if (found && found->is_public && !lks_http_has_body(exchange))
        return;
    if (api->options->api_key)
        lks_require_key(exchange, api->options->api_key);
    else
        lks_refuse_web_pages(exchange, lks_http_get_address(api->server)->loopback, api->options->host);
}

static void on_refuse(void *context, lks_http_exchange *exchange, int status, const char *reason) {
    (void)context;
    lks_reply_status(exchange, status, "", "%s", reason);
}

static void on_ended(void *context, const lks_http_exchange *exchange, lks_http_outcome outcome) {
    lks_api *api = context;
    const char *path = lks_http_path(exchange);
    const route *found = find_route(path);
    bool is_routine = found && found->is_polled && (outcome.status == 200 || outcome.status == 503);
    lks_metrics_count(&api->metrics, found ? found->path : "other", outcome.status);
    lks_log(is_routine ? LKS_LOG_DEBUG : LKS_LOG_INFO, "%s %s %.100s %d %.0f ms%s", lks_http_id(exchange),
            path[0] ? lks_http_method(exchange) : "-", path[0] ? path : "-", outcome.status,
            outcome.seconds * 1e3, outcome.note);
}

lks_http_handlers lks_api_handlers(lks_api *api) {
    return (lks_http_handlers){
        .context = api, .screen = on_screen, .request = on_request, .refuse = on_refuse, .ended = on_ended};
}
