/* What a client sends to a server of the target's own, on a socket in the run's folder. It is sent whole and
 * in pieces, which must give the same requests and statuses. */
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "daemon/api/access.h"
#include "tests/fuzz/fuzz.h"

static const struct sockaddr_un address = {AF_UNIX, "socket"};
static uv_loop_t loop;
static lks_buffer *record;

static void on_screen(void *context, lks_http_exchange *exchange) {
    (void)context;
    if (strcmp(lks_http_path(exchange), "/key") == 0)
        lks_require_key(exchange, "key");
    else
        lks_refuse_web_pages(exchange, true, NULL);
}

static void on_request(void *context, lks_http_exchange *exchange) {
    (void)context;
    const char *host = lks_http_header(exchange, "Host");
    lks_buffer body = lks_http_take_body(exchange);
    lks_buffer_printf(record, "%s %s %s %zu\n", lks_http_method(exchange), lks_http_path(exchange),
                      host ? host : "", body.size);
    lks_buffer_append(record, body.data, body.size);
    CHECK(!strpbrk(lks_http_id(exchange), "\r\n"));
    lks_http_begin_stream(exchange, "");
    lks_http_write(exchange, body.data, body.size);
    lks_http_end_stream(exchange, "");
    lks_buffer_free(&body);
}

static void on_refuse(void *context, lks_http_exchange *exchange, int status, const char *reason) {
    (void)context;
    lks_http_respond(exchange, status, "", reason, strlen(reason));
}

static void on_ended(void *context, const lks_http_exchange *exchange, lks_http_outcome outcome) {
    (void)context, (void)exchange;
    lks_buffer_printf(record, "%d\n", outcome.status);
}

static void start_server(void) {
    static lks_http_server *server;
    lks_error err;
    if (server)
        return;
    CHECK(uv_loop_init(&loop) == 0);
    server = lks_http_open(&loop, LKS_HTTP_DEFAULT_LIMITS,
                           (lks_http_handlers){NULL, on_screen, on_request, on_refuse, on_ended});
    CHECK(server && lks_http_listen_unix(server, address.sun_path, &err));
}

/* Lets the server work, and returns false once it has closed its side. */
static bool take_turn(int client) {
    char response[4096];
    ssize_t size;
    uv_run(&loop, UV_RUN_NOWAIT);
    while ((size = recv(client, response, sizeof response, MSG_DONTWAIT)) > 0)
        continue;
    return size < 0 && errno == EAGAIN;
}

static lks_buffer send_in_pieces(span bytes, size_t piece) {
    lks_buffer seen = {0};
    record = &seen;
    int client = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(connect(client, (const struct sockaddr *)&address, sizeof address) == 0);
    for (size_t at = 0; take_turn(client) && at < bytes.size; at += piece)
        send(client, bytes.data + at, piece < bytes.size - at ? piece : bytes.size - at, MSG_NOSIGNAL);
    shutdown(client, SHUT_WR);
    while (take_turn(client))
        continue;
    close(client);
    uv_run(&loop, UV_RUN_NOWAIT);
    record = NULL;
    return seen;
}

static void run(span input) {
    start_server();
    lks_buffer whole = send_in_pieces(input, input.size);
    lks_buffer cut = send_in_pieces(input, 1 + input.size % 3 + input.size / 24);
    CHECK(are_equal(&whole, &cut));
    lks_buffer_free(&whole);
    lks_buffer_free(&cut);
}

const fuzz_target http_target = {"http", .run = run};
