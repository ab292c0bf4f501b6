/* Parses requests. llhttp pauses after each head and each message, and handlers run between its calls. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "daemon/http/internal.h"

static lks_http_connection *owner(llhttp_t *parser) {
    return parser->data;
}

static int on_message_begin(llhttp_t *parser) {
    lks_http_connection *connection = owner(parser);
    lks_buffer_truncate(&connection->head, 0);
    lks_buffer_free(&connection->body);
    connection->keep_alive = connection->is_head = false;
    lks_http_begin_record(connection);
    lks_http_enter(connection, LKS_HTTP_HEAD);
    return HPE_OK;
}

/* Trailers come through here too, and must not pass for headers. */
static int on_head_text(llhttp_t *parser, const char *text, size_t size) {
    if (owner(parser)->state == LKS_HTTP_HEAD)
        lks_buffer_append(&owner(parser)->head, text, size);
    return HPE_OK;
}

static int on_head_text_end(llhttp_t *parser) {
    lks_buffer *head = &owner(parser)->head;
    while (head->size > 0 && (head->data[head->size - 1] == ' ' || head->data[head->size - 1] == '\t'))
        lks_buffer_truncate(head, head->size - 1);
    return on_head_text(parser, "", 1);
}

static int on_target_end(llhttp_t *parser) {
    lks_buffer *head = &owner(parser)->head;
    if (head->size > 0)
        lks_buffer_truncate(head, strcspn(head->data, "?#"));
    return on_head_text_end(parser);
}

static int on_body(llhttp_t *parser, const char *bytes, size_t size) {
    lks_http_connection *connection = owner(parser);
    lks_buffer_append(&connection->body, bytes, size);
    lks_http_enter(connection, LKS_HTTP_BODY);
    return HPE_OK;
}

static int pause_parser(llhttp_t *parser) {
    /* An offer to switch protocols, such as h2c, is declined by ignoring it; llhttp would skip the body. */
    parser->upgrade = 0;
    return HPE_PAUSED;
}

void lks_http_start_parser(lks_http_connection *connection) {
    static const llhttp_settings_t settings = {
        .on_message_begin = on_message_begin,
        .on_url = on_head_text,
        .on_url_complete = on_target_end,
        .on_header_field = on_head_text,
        .on_header_field_complete = on_head_text_end,
        .on_header_value = on_head_text,
        .on_header_value_complete = on_head_text_end,
        .on_headers_complete = pause_parser,
        .on_body = on_body,
        .on_message_complete = pause_parser,
    };
    llhttp_init(&connection->parser, HTTP_REQUEST, &settings);
    connection->parser.data = connection;
}

void lks_http_refuse(lks_http_connection *connection, int status, const char *format, ...) {
    char reason[200];
    va_list args;
    va_start(args, format);
    vsnprintf(reason, sizeof reason, format, args);
    va_end(args);
    const lks_http_handlers *handlers = &connection->server->handlers;
    if (connection->begun_at == 0) { /* not even its first byte made sense */
        lks_buffer_truncate(&connection->head, 0);
        lks_http_begin_record(connection);
    }
    connection->keep_alive = false;
    handlers->refuse(handlers->context, connection, status, reason);
}

static void refuse_large_body(lks_http_connection *connection) {
    lks_http_refuse(connection, 413, "the request's body is larger than the limit of %zu bytes",
                    connection->server->limits.body_bytes);
}

bool lks_http_has_body(const lks_http_exchange *exchange) {
    return exchange->parser.content_length > 0 || (exchange->parser.flags & F_CHUNKED);
}

static void finish_head(lks_http_connection *connection) {
    const lks_http_server *server = connection->server;
    const llhttp_t *parser = &connection->parser;
    connection->is_head = parser->method == HTTP_HEAD;
    connection->is_chunked = parser->http_major == 1 && parser->http_minor >= 1;
    connection->framing_bytes = 0;
    lks_http_adopt_id(connection);
    lks_http_enter(connection, LKS_HTTP_BODY);
    if (parser->http_major != 1)
        lks_http_refuse(connection, 400, "only HTTP/1.0 and HTTP/1.1 are spoken here");
    else if (connection->is_surplus)
        lks_http_refuse(connection, 503, "the limit of %u connections is reached",
                        server->limits.connections);
    else if (parser->content_length > server->limits.body_bytes)
        refuse_large_body(connection);
    else
        server->handlers.screen(server->handlers.context, connection);

    const char *expect = lks_http_header(connection, "Expect");
    if (connection->state == LKS_HTTP_BODY && connection->is_chunked && lks_http_has_body(connection) &&
        expect && strcasecmp(expect, "100-continue") == 0)
        lks_buffer_puts(&connection->pending, "HTTP/1.1 100 Continue\r\n\r\n");
    connection->wants_keep_alive = llhttp_should_keep_alive(parser);
}

static void finish_message(lks_http_connection *connection) {
    const lks_http_handlers *handlers = &connection->server->handlers;
    connection->keep_alive = connection->wants_keep_alive;
    connection->framing_bytes = 0;
    lks_http_enter(connection, LKS_HTTP_HANDLING);
    handlers->request(handlers->context, connection);
}

/* Parses up to the next pause, acts on it, and returns the bytes used. */
static size_t parse_some(lks_http_connection *connection, const char *bytes, size_t size, bool *paused) {
    const lks_http_limits *limits = &connection->server->limits;
    size_t body_before = connection->body.size;
    llhttp_errno_t result = llhttp_execute(&connection->parser, bytes, size);
    *paused = result == HPE_PAUSED;
    size_t used = *paused ? (size_t)(llhttp_get_error_pos(&connection->parser) - bytes) : size;
    connection->framing_bytes = connection->body.size > body_before ? 0 : connection->framing_bytes + used;

    if (result != HPE_OK && !*paused) {
        lks_http_refuse(connection, 400, "malformed HTTP request: %s",
                        llhttp_get_error_reason(&connection->parser));
    } else if (connection->head.failed || connection->body.failed) {
        lks_http_refuse(connection, 503, "out of memory for the request");
    } else if (connection->framing_bytes > limits->head_bytes) {
        lks_http_refuse(connection, 431, "the request's headers are larger than the limit of %zu bytes",
                        limits->head_bytes);
    } else if (connection->body.size > limits->body_bytes) {
        refuse_large_body(connection);
    } else if (*paused) {
        llhttp_resume(&connection->parser);
        if (connection->state == LKS_HTTP_HEAD)
            finish_head(connection);
        else
            finish_message(connection);
    }
    return used;
}

/* A peer that sends requests and reads no responses gets no more of them. */
static bool may_parse(const lks_http_connection *connection) {
    return connection->state == LKS_HTTP_IDLE ? !lks_http_is_backed_up(connection)
                                              : connection->state < LKS_HTTP_HANDLING;
}

void lks_http_parse(lks_http_connection *connection) {
    lks_buffer *input = &connection->input;
    size_t at = 0;
    /* A message without a body ends at the pause after its head, on no further input. */
    bool paused = false;
    while (may_parse(connection) && (at < input->size || (paused && connection->state == LKS_HTTP_BODY)))
        at += parse_some(connection, input->data + at, input->size - at, &paused);
    if (at == input->size)
        lks_buffer_free(input);
    else if (at > 0)
        lks_buffer_consume(input, at);
}

const char *lks_http_method(const lks_http_exchange *exchange) {
    return llhttp_method_name((llhttp_method_t)exchange->parser.method);
}

const char *lks_http_path(const lks_http_exchange *exchange) {
    const char *target = exchange->head.data ? exchange->head.data : "";
    const char *scheme_end = target[0] == '/' ? NULL : strstr(target, "://");
    if (!scheme_end)
        return target;
    const char *path = strchr(scheme_end + 3, '/');
    return path ? path : "/";
}

static const char *next_string(const char *text) {
    return text + strlen(text) + 1;
}

const char *lks_http_header(const lks_http_exchange *exchange, const char *name) {
    if (exchange->head.size == 0)
        return NULL;
    const char *end = exchange->head.data + exchange->head.size;
    for (const char *field = next_string(exchange->head.data); field < end;) {
        const char *value = next_string(field);
        if (value >= end)
            break;
        if (strcasecmp(field, name) == 0)
            return value;
        field = next_string(value);
    }
    return NULL;
}

bool lks_http_is_tcp(const lks_http_exchange *exchange) {
    return exchange->io.handle.type == UV_TCP;
}

lks_buffer lks_http_take_body(lks_http_exchange *exchange) {
    lks_buffer body = exchange->body;
    exchange->body = (lks_buffer){0};
    return body;
}
