/* daemon/http/internal.h: what the server's files share. */
#ifndef LKS_DAEMON_HTTP_INTERNAL_H
#define LKS_DAEMON_HTTP_INTERNAL_H

#include <llhttp.h>
#include <sys/queue.h>
#include <sys/stat.h>

#include "daemon/http/server.h"

typedef enum {
    LKS_HTTP_IDLE,
    LKS_HTTP_HEAD,
    LKS_HTTP_BODY,
    LKS_HTTP_HANDLING,
    LKS_HTTP_STREAMING,
    LKS_HTTP_FINISHING, /* the last response is on its way, and input is dropped */
    LKS_HTTP_LINGERING, /* it has left; closing on unread input would reset it away */
    LKS_HTTP_CLOSED,
} lks_http_state;

/* A connection serves one exchange at a time, so the two are one object. */
typedef lks_http_exchange lks_http_connection;

struct lks_http_exchange {
    union {
        uv_handle_t handle;
        uv_stream_t stream;
        uv_tcp_t tcp;
        uv_pipe_t pipe;
    } io;
    lks_http_server *server;
    LIST_ENTRY(lks_http_exchange) all;
    TAILQ_ENTRY(lks_http_exchange) woken;
    lks_http_state state;
    uint64_t since; /* when the state's timeout began */
    bool is_woken, is_surplus, is_reading, peer_ended;
    bool is_awaited; /* it was busy when the server began to drain */

    llhttp_t parser;
    lks_buffer input; /* received and not yet parsed */
    lks_buffer head;  /* the target, then each header's name and value, all ended by NUL */
    lks_buffer body;
    size_t framing_bytes; /* parsed since the last byte of a body */
    bool wants_keep_alive;
    bool keep_alive; /* set only once the whole request is read, so an early response closes */
    bool is_head, is_chunked;

    uint64_t begun_at; /* 0 once the exchange has ended */
    int status;
    char id[129], note[400];

    lks_http_watcher watcher;
    lks_buffer pending, sending;
    size_t open_chunk; /* where the bytes of the chunk that is still growing start in `pending`, or 0 */
    bool is_congested;
    uv_write_t write;
    uv_shutdown_t shutdown;
    size_t unsent_at_check;
    uint64_t last_progress;
};

struct lks_http_server {
    uv_loop_t *loop;
    lks_http_limits limits;
    lks_http_handlers handlers;
    lks_http_address address;
    uv_pipe_t unix_listener;
    uv_tcp_t tcp_listener;
    struct stat socket_file;
    uv_idle_t service;
    uv_timer_t clock;
    LIST_HEAD(, lks_http_exchange) connections;
    TAILQ_HEAD(, lks_http_exchange) woken;
    unsigned n_connections, n_woken;
    bool draining, stopping;
    uint64_t stopped_at;
    char read_space[64 << 10];
};

/* server.c */
void lks_http_accept(uv_stream_t *listener, int status);
/* Has the connection's output sent and its input parsed on the next turn of the loop. */
void lks_http_wake(lks_http_connection *connection);
void lks_http_enter(lks_http_connection *connection, lks_http_state state);
void lks_http_close(lks_http_connection *connection);

/* listen.c */
void lks_http_close_listeners(lks_http_server *server);

/* request.c */
void lks_http_start_parser(lks_http_connection *connection);
void lks_http_parse(lks_http_connection *connection);
void lks_http_refuse(lks_http_connection *connection, int status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* record.c */
void lks_http_begin_record(lks_http_connection *connection);
void lks_http_adopt_id(lks_http_connection *connection);
void lks_http_end_record(lks_http_connection *connection, int status);

/* response.c */
void lks_http_flush(lks_http_connection *connection);
bool lks_http_is_backed_up(const lks_http_connection *connection);

#endif
