/* The life of the server and of its connections: accepting, reading, timeouts and closing. */
#include <stdlib.h>

#include "daemon/http/internal.h"

/* Reading goes on during a response, since that is how a disconnect shows. This bounds what it piles up. */
#define READ_AHEAD_BYTES (1u << 20)

static bool is_answering(const lks_http_connection *connection) {
    return connection->state == LKS_HTTP_HANDLING || connection->state == LKS_HTTP_STREAMING;
}

void lks_http_enter(lks_http_connection *connection, lks_http_state state) {
    connection->state = state;
    connection->since = uv_now(connection->server->loop);
}

static void abandon_exchange(lks_http_connection *connection, lks_http_state next) {
    lks_http_watcher watcher = connection->watcher;
    connection->watcher = (lks_http_watcher){0};
    lks_http_enter(connection, next);
    if (watcher.gone)
        watcher.gone(watcher.context);
    lks_http_end_record(connection, LKS_HTTP_CLIENT_LEFT);
}

static void close_if_drained(lks_http_server *server) {
    if (!server->stopping || server->n_connections > 0 || uv_is_closing((uv_handle_t *)&server->clock))
        return;
    uv_close((uv_handle_t *)&server->clock, NULL);
    uv_close((uv_handle_t *)&server->service, NULL);
}

static void on_closed(uv_handle_t *handle) {
    lks_http_connection *connection = handle->data;
    lks_http_server *server = connection->server;
    LIST_REMOVE(connection, all);
    if (connection->is_woken) {
        TAILQ_REMOVE(&server->woken, connection, woken);
        server->n_woken--;
    }
    lks_buffer_free(&connection->input);
    lks_buffer_free(&connection->head);
    lks_buffer_free(&connection->body);
    lks_buffer_free(&connection->pending);
    lks_buffer_free(&connection->sending);
    free(connection);
    server->n_connections--;
    close_if_drained(server);
}

void lks_http_close(lks_http_connection *connection) {
    if (connection->state == LKS_HTTP_CLOSED)
        return;
    uv_close(&connection->io.handle, on_closed);
    abandon_exchange(connection, LKS_HTTP_CLOSED);
}

/* ---- Reading ---- */

static void lend_read_space(uv_handle_t *handle, size_t suggested, uv_buf_t *space) {
    (void)suggested;
    lks_http_server *server = ((lks_http_connection *)handle->data)->server;
    *space = uv_buf_init(server->read_space, sizeof server->read_space);
}

static void serve(lks_http_connection *connection);

static void on_read(uv_stream_t *stream, ssize_t size, const uv_buf_t *space) {
    lks_http_connection *connection = stream->data;
    if (size == UV_EOF)
        connection->peer_ended = true;
    else if (size < 0)
        lks_http_close(connection);
    else if (connection->state < LKS_HTTP_FINISHING)
        lks_buffer_append(&connection->input, space->base, (size_t)size);
    serve(connection);
}

static void pace_reading(lks_http_connection *connection) {
    bool wanted = !connection->peer_ended && connection->input.size < READ_AHEAD_BYTES;
    if (wanted == connection->is_reading)
        return;
    connection->is_reading = wanted;
    if (!wanted)
        uv_read_stop(&connection->io.stream);
    else if (uv_read_start(&connection->io.stream, lend_read_space, on_read) != 0)
        lks_http_close(connection);
}

/* ---- One turn of a connection ---- */

static void on_shutdown(uv_shutdown_t *request, int status) {
    if (status != 0)
        lks_http_close(request->handle->data);
}

static void wind_down(lks_http_connection *connection) {
    lks_buffer_free(&connection->input);
    if (connection->pending.size > 0 || connection->sending.size > 0)
        return;
    if (connection->peer_ended || connection->server->stopping) {
        lks_http_close(connection);
    } else if (connection->state == LKS_HTTP_FINISHING) {
        lks_http_enter(connection, LKS_HTTP_LINGERING);
        if (uv_shutdown(&connection->shutdown, &connection->io.stream, on_shutdown) != 0)
            lks_http_close(connection);
    }
}

static void serve(lks_http_connection *connection) {
    if (connection->input.failed || connection->pending.failed)
        lks_http_close(connection);
    if (connection->server->stopping && connection->state < LKS_HTTP_HANDLING)
        lks_http_enter(connection, LKS_HTTP_FINISHING);
    lks_http_parse(connection);
    /* A peer that has stopped sending cannot be told from one that has left. It gets what is ready. */
    if (connection->peer_ended && connection->state < LKS_HTTP_FINISHING &&
        (is_answering(connection) || connection->input.size == 0))
        abandon_exchange(connection, LKS_HTTP_FINISHING);
    if (connection->state != LKS_HTTP_CLOSED)
        lks_http_flush(connection);
    if (connection->state == LKS_HTTP_FINISHING || connection->state == LKS_HTTP_LINGERING)
        wind_down(connection);
    if (connection->state != LKS_HTTP_CLOSED)
        pace_reading(connection);
}

static void on_service(uv_idle_t *idle) {
    lks_http_server *server = idle->data;
    /* Those woken meanwhile wait for the next turn, so that none can keep the loop from polling. */
    for (unsigned left = server->n_woken; left > 0; left--) {
        lks_http_connection *connection = TAILQ_FIRST(&server->woken);
        TAILQ_REMOVE(&server->woken, connection, woken);
        server->n_woken--;
        connection->is_woken = false;
        serve(connection);
    }
    if (server->n_woken == 0)
        uv_idle_stop(idle);
}

void lks_http_wake(lks_http_connection *connection) {
    lks_http_server *server = connection->server;
    if (connection->is_woken || connection->state == LKS_HTTP_CLOSED)
        return;
    connection->is_woken = true;
    TAILQ_INSERT_TAIL(&server->woken, connection, woken);
    server->n_woken++;
    uv_idle_start(&server->service, on_service);
}

/* ---- Timeouts ---- */

static void check_reader(lks_http_connection *connection, uint64_t now) {
    size_t unsent = uv_stream_get_write_queue_size(&connection->io.stream);
    if (unsent != connection->unsent_at_check)
        connection->last_progress = now;
    connection->unsent_at_check = unsent;
    connection->since = now; /* the state's own timeout waits for the reader */
    if (now - connection->last_progress >= connection->server->limits.stall_ms)
        lks_http_close(connection);
}

static void check_time(lks_http_connection *connection, uint64_t now) {
    const lks_http_limits *limits = &connection->server->limits;
    lks_http_state state = connection->state;
    uint64_t waited = now - connection->since;
    if (connection->sending.size > 0) {
        check_reader(connection, now);
    } else if ((state == LKS_HTTP_IDLE && waited >= limits->idle_ms) ||
               (state == LKS_HTTP_LINGERING && waited >= limits->linger_ms)) {
        lks_http_close(connection);
    } else if ((state == LKS_HTTP_HEAD || state == LKS_HTTP_BODY) && waited >= limits->request_ms) {
        lks_http_refuse(connection, 408, "the rest of the request did not arrive within %g s",
                        limits->request_ms / 1e3);
    } else if (state == LKS_HTTP_STREAMING && waited >= limits->quiet_ms && connection->watcher.quiet) {
        connection->since = now;
        connection->watcher.quiet(connection->watcher.context);
    }
}

static void on_clock(uv_timer_t *timer) {
    lks_http_server *server = timer->data;
    uint64_t now = uv_now(server->loop);
    bool out_of_time = server->stopping && now - server->stopped_at >= server->limits.linger_ms;
    for (lks_http_connection *each = LIST_FIRST(&server->connections); each; each = LIST_NEXT(each, all)) {
        if (out_of_time)
            lks_http_close(each);
        else
            check_time(each, now);
    }
}

/* ---- The server ---- */

void lks_http_accept(uv_stream_t *listener, int status) {
    lks_http_server *server = listener->data;
    lks_http_connection *connection = status == 0 ? calloc(1, sizeof *connection) : NULL;
    if (!connection)
        return;
    if (listener->type == UV_TCP)
        uv_tcp_init(server->loop, &connection->io.tcp);
    else
        uv_pipe_init(server->loop, &connection->io.pipe, 0);
    connection->io.handle.data = connection;
    connection->server = server;
    LIST_INSERT_HEAD(&server->connections, connection, all);
    connection->is_surplus = ++server->n_connections > server->limits.connections;
    lks_http_enter(connection, LKS_HTTP_IDLE);
    lks_http_start_parser(connection);
    if (uv_accept(listener, &connection->io.stream) != 0) {
        lks_http_close(connection);
        return;
    }
    if (listener->type == UV_TCP)
        uv_tcp_nodelay(&connection->io.tcp, 1);
    pace_reading(connection);
}

lks_http_server *lks_http_open(uv_loop_t *loop, lks_http_limits limits, lks_http_handlers handlers) {
    lks_http_server *server = calloc(1, sizeof *server);
    if (!server)
        return NULL;
    server->loop = loop;
    server->limits = limits;
    server->handlers = handlers;
    LIST_INIT(&server->connections);
    TAILQ_INIT(&server->woken);
    uv_pipe_init(loop, &server->unix_listener, 0);
    uv_tcp_init(loop, &server->tcp_listener);
    uv_idle_init(loop, &server->service);
    uv_timer_init(loop, &server->clock);
    server->unix_listener.data = server->tcp_listener.data = server;
    server->service.data = server->clock.data = server;
    uint64_t tick = limits.quiet_ms / 4 + 1;
    uv_timer_start(&server->clock, on_clock, tick, tick);
    return server;
}

const lks_http_address *lks_http_get_address(const lks_http_server *server) {
    return &server->address;
}

/* Not `sending`, which stays full for a moment after the socket has taken it all. */
static bool is_busy(const lks_http_connection *connection) {
    return connection->begun_at != 0 || connection->pending.size > 0 ||
           uv_stream_get_write_queue_size(&connection->io.stream) > 0;
}

void lks_http_drain(lks_http_server *server) {
    server->draining = true;
    for (lks_http_connection *each = LIST_FIRST(&server->connections); each; each = LIST_NEXT(each, all))
        each->is_awaited = is_busy(each);
}

unsigned lks_http_count_awaited(const lks_http_server *server) {
    unsigned count = 0;
    for (lks_http_connection *each = LIST_FIRST(&server->connections); each; each = LIST_NEXT(each, all))
        count += each->is_awaited && is_busy(each);
    return count;
}

void lks_http_stop(lks_http_server *server) {
    if (!server || server->stopping)
        return;
    server->stopping = true;
    server->stopped_at = uv_now(server->loop);
    lks_http_close_listeners(server);
    for (lks_http_connection *each = LIST_FIRST(&server->connections); each; each = LIST_NEXT(each, all))
        lks_http_wake(each);
    close_if_drained(server);
}

void lks_http_free(lks_http_server *server) {
    free(server);
}
