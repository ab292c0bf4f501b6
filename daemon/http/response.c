/* Writes responses. Bytes gather in `pending`, and become `sending` for the length of one uv_write. */
#include <string.h>
#include <time.h>

#include "daemon/http/internal.h"

/* A chunk's size is known only when it is sent, so its digits have a fixed width and are filled in then. */
#define CHUNK_HEAD "00000000\r\n"
#define CHUNK_LIMIT (1u << 30)
#define KEPT_CAPACITY (64u << 10)

static const char *status_text(int status) {
    static const struct {
        int status;
        const char *text;
    } texts[] = {{200, "OK"},
                 {400, "Bad Request"},
                 {401, "Unauthorized"},
                 {403, "Forbidden"},
                 {404, "Not Found"},
                 {405, "Method Not Allowed"},
                 {408, "Request Timeout"},
                 {413, "Content Too Large"},
                 {431, "Request Header Fields Too Large"},
                 {500, "Internal Server Error"},
                 {503, "Service Unavailable"}};
    for (size_t i = 0; i < LKS_COUNT(texts); i++)
        if (texts[i].status == status)
            return texts[i].text;
    return "";
}

static void write_head(lks_http_connection *connection, int status, const char *headers) {
    char date[40];
    struct tm utc;
    time_t now = time(NULL);
    strftime(date, sizeof date, "%a, %d %b %Y %H:%M:%S GMT", gmtime_r(&now, &utc));
    connection->keep_alive &= !connection->server->draining && !connection->server->stopping;
    lks_buffer_printf(&connection->pending,
                      "HTTP/1.1 %d %s\r\nDate: %s\r\nConnection: %s\r\nX-Content-Type-Options: nosniff\r\n"
                      "X-Request-Id: %s\r\nRequest-Id: %s\r\n%s",
                      status, status_text(status), date, connection->keep_alive ? "keep-alive" : "close",
                      connection->id, connection->id, headers);
    connection->status = status;
}

static void end_exchange(lks_http_connection *connection) {
    lks_http_end_record(connection, connection->status);
    connection->watcher = (lks_http_watcher){0};
    connection->is_congested = false;
    lks_buffer_free(&connection->body);
    lks_http_enter(connection, connection->keep_alive ? LKS_HTTP_IDLE : LKS_HTTP_FINISHING);
    lks_http_wake(connection);
}

static void close_chunk(lks_http_connection *connection) {
    if (connection->open_chunk == 0 || connection->pending.failed)
        return;
    char *digit = connection->pending.data + connection->open_chunk - 2;
    for (size_t size = connection->pending.size - connection->open_chunk; size > 0; size >>= 4)
        *--digit = "0123456789abcdef"[size & 15];
    connection->open_chunk = 0;
    lks_buffer_puts(&connection->pending, "\r\n");
}

static void write_chunked(lks_http_connection *connection, const char *bytes, size_t size) {
    for (size_t at = 0; at < size; at += CHUNK_LIMIT) {
        if (connection->pending.size - connection->open_chunk >= CHUNK_LIMIT)
            close_chunk(connection);
        if (connection->open_chunk == 0 && lks_buffer_puts(&connection->pending, CHUNK_HEAD))
            connection->open_chunk = connection->pending.size;
        lks_buffer_append(&connection->pending, bytes + at,
                          size - at < CHUNK_LIMIT ? size - at : CHUNK_LIMIT);
    }
}

bool lks_http_is_backed_up(const lks_http_connection *connection) {
    return connection->pending.size + connection->sending.size > connection->server->limits.backlog_bytes;
}

static void on_written(uv_write_t *request, int status) {
    lks_http_connection *connection = request->handle->data;
    if (status != 0 || connection->state == LKS_HTTP_CLOSED) {
        lks_http_close(connection);
        return;
    }
    if (connection->sending.capacity > KEPT_CAPACITY)
        lks_buffer_free(&connection->sending);
    lks_buffer_truncate(&connection->sending, 0);
    if (connection->state != LKS_HTTP_STREAMING || connection->pending.size > 0)
        lks_http_wake(connection);
    if (connection->is_congested && !lks_http_is_backed_up(connection)) {
        connection->is_congested = false;
        if (connection->watcher.drained)
            connection->watcher.drained(connection->watcher.context);
    }
}

void lks_http_flush(lks_http_connection *connection) {
    if (connection->pending.size == 0 || connection->sending.size > 0)
        return;
    close_chunk(connection);
    lks_buffer spare = connection->sending;
    connection->sending = connection->pending;
    connection->pending = spare;
    connection->last_progress = uv_now(connection->server->loop);
    uv_buf_t bytes = {.base = connection->sending.data, .len = connection->sending.size};
    if (connection->sending.failed ||
        uv_write(&connection->write, &connection->io.stream, &bytes, 1, on_written) != 0)
        lks_http_close(connection);
}

void lks_http_watch(lks_http_exchange *exchange, lks_http_watcher watcher) {
    exchange->watcher = watcher;
}

void lks_http_respond(lks_http_exchange *exchange, int status, const char *headers, const void *body,
                      size_t size) {
    write_head(exchange, status, headers);
    lks_buffer_printf(&exchange->pending, "Content-Length: %zu\r\n\r\n", size);
    if (!exchange->is_head && size > 0)
        lks_buffer_append(&exchange->pending, body, size);
    end_exchange(exchange);
}

void lks_http_begin_stream(lks_http_exchange *exchange, const char *headers) {
    /* HTTP/1.0 has no chunks: the end of the connection ends the body. */
    exchange->keep_alive &= exchange->is_chunked;
    write_head(exchange, 200, headers);
    lks_buffer_puts(&exchange->pending, exchange->is_chunked ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n");
    lks_http_enter(exchange, LKS_HTTP_STREAMING);
    lks_http_wake(exchange);
}

bool lks_http_write(lks_http_exchange *exchange, const void *bytes, size_t size) {
    if (exchange->is_head || size == 0)
        return !exchange->is_congested;
    if (exchange->is_chunked)
        write_chunked(exchange, bytes, size);
    else
        lks_buffer_append(&exchange->pending, bytes, size);
    lks_http_enter(exchange, LKS_HTTP_STREAMING);
    lks_http_wake(exchange);
    exchange->is_congested |= lks_http_is_backed_up(exchange);
    return !exchange->is_congested;
}

void lks_http_end_stream(lks_http_exchange *exchange, const char *trailers) {
    close_chunk(exchange);
    if (exchange->is_chunked && !exchange->is_head)
        lks_buffer_printf(&exchange->pending, "0\r\n%s\r\n", trailers);
    end_exchange(exchange);
}
