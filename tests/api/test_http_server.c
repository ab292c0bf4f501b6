/* The HTTP server alone, with limits and timeouts small enough to reach. Its clients are in this thread, and
 * turn the loop while they wait. */
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>
#include <unistd.h>

#include <cmocka.h>

#include "daemon/http/server.h"

#define PATIENCE_NS 30000000000u
#define SOON_MS 60
#define NEVER_MS 600000

static struct {
    uv_loop_t loop;
    lks_http_server *server;
    char folder[32];
    struct sockaddr_un address;
    lks_http_exchange *stream;
    int requests, gone, drained, quiet;
    unsigned awaited_at_signal;
    lks_buffer received;
    bool ended; /* the last client to read met the end */
} rig;

static void on_gone(void *context) {
    (void)context;
    rig.gone++;
    rig.stream = NULL;
}

static void on_drained(void *context) {
    (void)context;
    rig.drained++;
}

static void on_quiet(void *context) {
    (void)context;
    rig.quiet++;
}

static void on_screen(void *context, lks_http_exchange *exchange) {
    (void)context;
    if (lks_http_header(exchange, "refuse"))
        lks_http_respond(exchange, 403, "", NULL, 0);
}

/* /stream starts a stream. Every other path is answered with "<METHOD PATH NOTE BODY>". */
static void on_request(void *context, lks_http_exchange *exchange) {
    (void)context;
    rig.requests++;
    if (strcmp(lks_http_path(exchange), "/stream") == 0) {
        rig.stream = exchange;
        lks_http_watch(exchange,
                       (lks_http_watcher){.gone = on_gone, .drained = on_drained, .quiet = on_quiet});
        lks_http_begin_stream(exchange, "");
        return;
    }
    const char *note = lks_http_header(exchange, "note");
    lks_buffer body = lks_http_take_body(exchange), reply = {0};
    lks_buffer_printf(&reply, "<%s %s %s %s>", lks_http_method(exchange), lks_http_path(exchange),
                      note ? note : "-", body.data ? body.data : "-");
    lks_http_respond(exchange, 200, "", reply.data, reply.size);
    lks_buffer_free(&body);
    lks_buffer_free(&reply);
}

static void on_refuse(void *context, lks_http_exchange *exchange, int status, const char *reason) {
    (void)context;
    lks_http_respond(exchange, status, "", reason, strlen(reason));
}

/* No timeout fires unless a test shortens it. */
static lks_http_limits small_limits(void) {
    return (lks_http_limits){.head_bytes = 300,
                             .body_bytes = 100,
                             .backlog_bytes = 1000,
                             .connections = 50,
                             .idle_ms = NEVER_MS,
                             .request_ms = NEVER_MS,
                             .stall_ms = NEVER_MS,
                             .quiet_ms = 20,
                             .linger_ms = 100};
}

static void start(lks_http_limits limits) {
    memset(&rig, 0, sizeof rig);
    snprintf(rig.folder, sizeof rig.folder, "/tmp/lks-XXXXXX");
    assert_non_null(mkdtemp(rig.folder));
    rig.address.sun_family = AF_UNIX;
    snprintf(rig.address.sun_path, sizeof rig.address.sun_path, "%s/socket", rig.folder);
    assert_int_equal(uv_loop_init(&rig.loop), 0);
    rig.server =
        lks_http_open(&rig.loop, limits,
                      (lks_http_handlers){.screen = on_screen, .request = on_request, .refuse = on_refuse});
    assert_true(lks_http_listen_unix(rig.server, rig.address.sun_path, NULL));
}

static int finish(void **state) {
    (void)state;
    lks_http_stop(rig.server);
    uv_run(&rig.loop, UV_RUN_DEFAULT);
    lks_http_free(rig.server);
    lks_buffer_free(&rig.received);
    return uv_loop_close(&rig.loop) || rmdir(rig.folder);
}

static void send_text(int client, const char *text) {
    assert_int_equal(write(client, text, strlen(text)), strlen(text));
}

static int dial(const char *text) {
    int client = socket(AF_UNIX, SOCK_STREAM, 0);
    assert_int_equal(connect(client, (struct sockaddr *)&rig.address, sizeof rig.address), 0);
    lks_buffer_free(&rig.received);
    lks_buffer_puts(&rig.received, "");
    rig.ended = false;
    send_text(client, text);
    return client;
}

/* Turns the loop, and reads what has come for the client unless it is -1. */
static void turn(int client, uint64_t began) {
    assert_true(uv_hrtime() - began < PATIENCE_NS);
    uv_run(&rig.loop, UV_RUN_NOWAIT);
    char bytes[65536];
    ssize_t size = client < 0 ? -1 : recv(client, bytes, sizeof bytes, MSG_DONTWAIT);
    if (size > 0)
        lks_buffer_append(&rig.received, bytes, (size_t)size);
    else
        usleep(200);
    rig.ended |= size == 0;
}

#define WAIT(client, condition)                                                                              \
    for (uint64_t began = uv_hrtime(); !(condition);)                                                        \
    turn(client, began)

static bool got(const char *text) {
    return strstr(rig.received.data, text) != NULL;
}

#define LAST "GET /last HTTP/1.1\r\nConnection: close\r\n\r\n"
#define CHUNKED "POST /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
#define SIXTY "012345678901234567890123456789012345678901234567890123456789"

static const struct {
    const char *name, *request;
    const char *expected[3]; /* in order */
    const char *forbidden;
} cases[] = {
    {"pipelined requests",
     "GET /a?q=1 HTTP/1.1\r\n\r\nPOST /b HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi" LAST,
     {"<GET /a - ->", "<POST /b - hi>", "<GET /last - ->"},
     NULL},
    {"headers in any case, trimmed",
     "GET /a HTTP/1.1\r\nEmpty:\r\nNOTE:  x y \r\n\r\n" LAST,
     {"<GET /a x y ->", "<GET /last - ->"},
     NULL},
    {"chunks, whose trailers are not headers",
     CHUNKED "2;x=1\r\nab\r\n1\r\nc\r\n0\r\nNote: t\r\n\r\n" LAST,
     {"<POST /a - abc>", "<GET /last"},
     NULL},
    {"HEAD has a length and no body",
     "HEAD /a HTTP/1.1\r\n\r\n" LAST,
     {"Content-Length: 13", "<GET /last"},
     "<HEAD"},
    {"an absolute target", "GET http://localhost/a?b HTTP/1.1\r\n\r\n" LAST, {"<GET /a - ->"}, NULL},
    {"an upgrade is ignored",
     "POST /a HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nhi" LAST,
     {"<POST /a - hi>", "<GET /last"},
     NULL},
    {"HTTP/1.0 closes", "GET /a HTTP/1.0\r\n\r\n", {"Connection: close", "<GET /a"}, NULL},
    {"a refused body is not a request",
     "POST /a HTTP/1.1\r\nRefuse: 1\r\nContent-Length: 41\r\n\r\n" LAST,
     {" 403 ", "Connection: close"},
     "/last"},
    {"a refusal comes in place of 100",
     "POST /a HTTP/1.1\r\nRefuse: 1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n",
     {" 403 "},
     "Continue"},
    {"not HTTP", "\x16\x03\x01 hello\r\n\r\n", {" 400 ", "malformed"}, NULL},
    {"two framings",
     "POST /a HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
     {" 400 "},
     "<POST"},
    {"a bad chunk", CHUNKED "zz\r\n", {" 400 "}, "<POST"},
    {"a declared body past the limit",
     "POST /a HTTP/1.1\r\nContent-Length: 101\r\n\r\n",
     {" 413 ", "100 bytes"},
     NULL},
    {"chunks past the limit", CHUNKED "3c\r\n" SIXTY "\r\n3c\r\n" SIXTY "\r\n0\r\n\r\n", {" 413 "}, "<POST"},
    {"a head past the limit",
     "GET /a HTTP/1.1\r\nA: " SIXTY SIXTY SIXTY SIXTY SIXTY,
     {" 431 ", "300 bytes"},
     NULL},
};

static void run_case(size_t index, bool byte_by_byte) {
    const char *request = cases[index].request;
    int client = dial(byte_by_byte ? "" : request);
    for (size_t i = 0; byte_by_byte && request[i] && !rig.ended; i++) {
        (void)!write(client, request + i, 1);
        turn(client, uv_hrtime());
    }
    WAIT(client, rig.ended);
    const char *at = rig.received.data;
    for (size_t i = 0; at && i < LKS_COUNT(cases[index].expected) && cases[index].expected[i]; i++)
        at = strstr(at, cases[index].expected[i]);
    if (!at || (cases[index].forbidden && got(cases[index].forbidden)))
        fail_msg("%s%s:\n%s", cases[index].name, byte_by_byte ? ", byte by byte" : "", rig.received.data);
    close(client);
}

static void test_requests(void **state) {
    (void)state;
    start(small_limits());
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        run_case(i, false);
        run_case(i, true);
    }
}

static void test_continue_comes_before_the_body(void **state) {
    (void)state;
    start(small_limits());
    int client = dial("POST /a HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    WAIT(client, got("HTTP/1.1 100 Continue\r\n\r\n"));
    send_text(client, "hi");
    WAIT(client, got("<POST /a - hi>"));
    close(client);
}

static void test_a_request_waits_for_the_stream_before_it(void **state) {
    (void)state;
    start(small_limits());
    int client = dial("GET /stream HTTP/1.1\r\n\r\n" LAST);
    WAIT(client, rig.quiet >= 2 && got("chunked\r\n\r\n"));
    assert_int_equal(rig.requests, 1);
    assert_true(lks_http_write(rig.stream, "ab", 2) && lks_http_write(rig.stream, "c", 1));
    lks_http_end_stream(rig.stream, "T: 1\r\n");
    WAIT(client, rig.ended);
    assert_true(got("00000003\r\nabc\r\n0\r\nT: 1\r\n\r\nHTTP/1.1 200 OK") && got("<GET /last"));
    assert_int_equal(rig.gone, 0);
    close(client);
}

static void test_a_half_closed_client_gets_what_is_ready(void **state) {
    (void)state;
    start(small_limits());
    int client = dial("GET /a HTTP/1.1\r\n\r\nGET /b HTTP/1.1\r\n\r\n");
    shutdown(client, SHUT_WR);
    WAIT(client, rig.ended);
    assert_true(got("<GET /a") && got("<GET /b"));
    close(client);
}

static void test_leaving_is_noticed_without_a_write(void **state) {
    (void)state;
    start(small_limits());
    int client = dial("GET /stream HTTP/1.1\r\n\r\n");
    WAIT(client, got("chunked"));
    close(client);
    WAIT(-1, rig.gone == 1);
}

static size_t congest(void) {
    static char megabyte[1 << 20];
    memset(megabyte, 'x', sizeof megabyte);
    WAIT(-1, rig.stream != NULL);
    for (int i = 0; i < 8; i++)
        assert_false(lks_http_write(rig.stream, megabyte, sizeof megabyte));
    return 8 * sizeof megabyte;
}

static void test_a_slow_reader_congests_and_drains(void **state) {
    (void)state;
    start(small_limits());
    int client = dial("GET /stream HTTP/1.0\r\n\r\n");
    size_t sent = congest();
    for (int i = 0; i < 20; i++)
        turn(-1, uv_hrtime());
    assert_int_equal(rig.drained, 0);
    WAIT(client, rig.drained == 1);
    lks_http_end_stream(rig.stream, "");
    WAIT(client, rig.ended);
    assert_int_equal(strlen(strstr(rig.received.data, "\r\n\r\n") + 4), sent);
    close(client);
}

/* Each test shortens one timeout, or a delay of this process could let another fire first. */
static void test_an_idle_connection_times_out(void **state) {
    (void)state;
    lks_http_limits limits = small_limits();
    limits.idle_ms = SOON_MS;
    start(limits);
    int client = dial("");
    WAIT(client, rig.ended);
    assert_int_equal(rig.received.size, 0);
    close(client);
}

static void test_an_unfinished_request_times_out(void **state) {
    (void)state;
    lks_http_limits limits = small_limits();
    limits.request_ms = SOON_MS;
    start(limits);
    static const char *const unfinished[] = {"GET /a HTTP/1.1\r\nA",
                                             "POST /a HTTP/1.1\r\nContent-Length: 2\r\n\r\nh"};
    for (size_t i = 0; i < LKS_COUNT(unfinished); i++) {
        int client = dial(unfinished[i]);
        WAIT(client, rig.ended);
        assert_true(got(" 408 "));
        close(client);
    }
}

static void test_a_stalled_reader_times_out(void **state) {
    (void)state;
    lks_http_limits limits = small_limits();
    limits.stall_ms = SOON_MS;
    start(limits);
    int stalled = dial("GET /stream HTTP/1.1\r\n\r\n");
    congest();
    WAIT(-1, rig.gone == 1);
    close(stalled);
}

static void test_one_connection_too_many(void **state) {
    (void)state;
    lks_http_limits limits = small_limits();
    limits.connections = 1;
    start(limits);
    int first = dial(""), second = dial(LAST);
    WAIT(second, got(" 503 "));
    send_text(first, LAST);
    WAIT(first, got("<GET /last"));
    close(first);
    close(second);
}

static void test_stopping_does_not_wait_for_a_stalled_reader(void **state) {
    (void)state;
    start(small_limits());
    int idle = dial(""), stalled = dial("GET /stream HTTP/1.1\r\n\r\n");
    congest();
    lks_http_stop(rig.server);
    assert_int_equal(access(rig.address.sun_path, F_OK), -1);
    WAIT(idle, rig.ended && !uv_loop_alive(&rig.loop));
    assert_int_equal(rig.gone, 1);
    close(idle);
    close(stalled);
}

static void drain_and_count(uv_signal_t *watcher, int number) {
    (void)number;
    lks_http_drain(rig.server);
    rig.awaited_at_signal = lks_http_count_awaited(rig.server);
    uv_close((uv_handle_t *)watcher, NULL);
}

/* libuv handles a signal after the requests of the same turn, but before it reports their replies as written.
 */
static void test_a_drain_awaits_unsent_replies_alone(void **state) {
    (void)state;
    static uv_signal_t watcher;
    start(small_limits());
    int answered = dial(""), stalled = dial("GET /stream HTTP/1.1\r\n\r\n");
    congest();
    lks_http_end_stream(rig.stream, "");
    uv_signal_init(&rig.loop, &watcher);
    uv_signal_start(&watcher, drain_and_count, SIGUSR1);
    send_text(answered, "GET /a HTTP/1.1\r\n\r\n");
    assert_int_equal(raise(SIGUSR1), 0);
    WAIT(answered, got("<GET /a") && !uv_is_active((uv_handle_t *)&watcher));
    assert_int_equal(rig.awaited_at_signal, 1);
    WAIT(stalled, lks_http_count_awaited(rig.server) == 0);
    close(answered);
    close(stalled);
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_requests, finish),
        cmocka_unit_test_teardown(test_continue_comes_before_the_body, finish),
        cmocka_unit_test_teardown(test_a_request_waits_for_the_stream_before_it, finish),
        cmocka_unit_test_teardown(test_a_half_closed_client_gets_what_is_ready, finish),
        cmocka_unit_test_teardown(test_leaving_is_noticed_without_a_write, finish),
        cmocka_unit_test_teardown(test_a_slow_reader_congests_and_drains, finish),
        cmocka_unit_test_teardown(test_an_idle_connection_times_out, finish),
        cmocka_unit_test_teardown(test_an_unfinished_request_times_out, finish),
        cmocka_unit_test_teardown(test_a_stalled_reader_times_out, finish),
        cmocka_unit_test_teardown(test_one_connection_too_many, finish),
        cmocka_unit_test_teardown(test_stopping_does_not_wait_for_a_stalled_reader, finish),
        cmocka_unit_test_teardown(test_a_drain_awaits_unsent_replies_alone, finish),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
