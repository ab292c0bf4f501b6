/* daemon/http/server.h: an HTTP/1.1 server that knows nothing of routes. Use it from its loop's thread.
 * No callback but `ended` runs inside a call made to this interface. */
#ifndef LKS_DAEMON_HTTP_SERVER_H
#define LKS_DAEMON_HTTP_SERVER_H

#include <uv.h>

#include "proto/buffer.h"
#include "proto/error.h"

typedef struct lks_http_server lks_http_server;
/* One request and its response. It dies when the response is complete, or with `gone`. */
typedef struct lks_http_exchange lks_http_exchange;

typedef struct {
    size_t head_bytes, body_bytes;
    size_t backlog_bytes; /* unsent, above which a stream is congested */
    unsigned connections;
    unsigned idle_ms;    /* between requests */
    unsigned request_ms; /* for all of a request's head, and for each silence within its body */
    unsigned stall_ms;   /* for a reader that takes nothing */
    unsigned quiet_ms;   /* between a stream's `quiet` events */
    unsigned linger_ms;  /* for a peer to take a last response */
} lks_http_limits;

#define LKS_HTTP_DEFAULT_LIMITS                                                                              \
    ((lks_http_limits){.head_bytes = 64 << 10,                                                               \
                       .body_bytes = 32 << 20,                                                               \
                       .backlog_bytes = 256 << 10,                                                           \
                       .connections = 4096,                                                                  \
                       .idle_ms = 120000,                                                                    \
                       .request_ms = 30000,                                                                  \
                       .stall_ms = 600000,                                                                   \
                       .quiet_ms = 2000,                                                                     \
                       .linger_ms = 2000})

typedef struct {
    int status; /* LKS_HTTP_CLIENT_LEFT if the response was not completed */
    double seconds;
    const char *note;
} lks_http_outcome;

#define LKS_HTTP_CLIENT_LEFT 499

typedef struct {
    void *context;
    /* The head has arrived. Responding here refuses the request without reading its body. */
    void (*screen)(void *context, lks_http_exchange *exchange);
    /* All of the request has arrived. Respond now or later. */
    void (*request)(void *context, lks_http_exchange *exchange);
    /* The request is malformed, late or too large. Respond now, with this status. */
    void (*refuse)(void *context, lks_http_exchange *exchange, int status, const char *reason);
    /* Once for every request that was begun, if not NULL. It may only look at the exchange. */
    void (*ended)(void *context, const lks_http_exchange *exchange, lks_http_outcome outcome);
} lks_http_handlers;

/* ---- The server ---- */

/* NULL if memory ran out. */
lks_http_server *lks_http_open(uv_loop_t *loop, lks_http_limits limits, lks_http_handlers handlers);
/* Creates the socket with mode 0600. It replaces a socket that nobody listens on, and nothing else. */
bool lks_http_listen_unix(lks_http_server *server, const char *path, lks_error *err);
/* host is a name or an address. Port 0 picks a free one. */
bool lks_http_listen_tcp(lks_http_server *server, const char *host, unsigned port, lks_error *err);

typedef struct {
    char socket[108], host[INET6_ADDRSTRLEN]; /* empty if not listened on */
    unsigned port;
    bool loopback; /* the TCP address can be reached only from this machine */
} lks_http_address;

const lks_http_address *lks_http_get_address(const lks_http_server *server);
/* Goes on listening, but each response that begins from now on closes its connection. */
void lks_http_drain(lks_http_server *server);
/* The connections that were busy at lks_http_drain and still are, with a request or with unsent output. */
unsigned lks_http_count_awaited(const lks_http_server *server);
/* Stops listening and removes the socket. Responses under way get linger_ms to end, and then the server's
 * handles close. Accepts NULL, and may be called twice. */
void lks_http_stop(lks_http_server *server);
/* Call after lks_http_stop, once uv_run has returned. Accepts NULL. */
void lks_http_free(lks_http_server *server);

/* Fills `text` with random hex digits and a NUL. */
void lks_random_hex(char *text, size_t size);

/* ---- The request ---- */

const char *lks_http_method(const lks_http_exchange *exchange);
const char *lks_http_path(const lks_http_exchange *exchange); /* without the query */
/* The first header of that name in any case, or NULL. */
const char *lks_http_header(const lks_http_exchange *exchange, const char *name);
/* The client's X-Request-Id if that is harmless, and else a new one. The response has it as a header. */
const char *lks_http_id(const lks_http_exchange *exchange);
bool lks_http_is_tcp(const lks_http_exchange *exchange);
bool lks_http_has_body(const lks_http_exchange *exchange);  /* Only within `screen`. */
lks_buffer lks_http_take_body(lks_http_exchange *exchange); /* The caller frees it. */

/* ---- The response. Its body is dropped if the method is HEAD. ---- */

typedef struct {
    void *context;
    void (*gone)(void *context);    /* the peer has left, and the exchange is dead */
    void (*drained)(void *context); /* a congested stream has caught up */
    void (*quiet)(void *context);   /* a stream has sent nothing for quiet_ms */
} lks_http_watcher;

/* Whoever keeps an exchange past the `request` callback must watch it. */
void lks_http_watch(lks_http_exchange *exchange, lks_http_watcher watcher);

/* Adds to the note of the outcome. */
void lks_http_note(lks_http_exchange *exchange, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* `headers` and `trailers` are whole lines, each ended by CRLF. Never put a request's text in them. */
void lks_http_respond(lks_http_exchange *exchange, int status, const char *headers, const void *body,
                      size_t size);
void lks_http_begin_stream(lks_http_exchange *exchange, const char *headers);
/* What is written in one turn of the loop leaves in one system call. Returns false if the stream is
 * congested: the bytes are still taken, and `drained` will follow. */
bool lks_http_write(lks_http_exchange *exchange, const void *bytes, size_t size);
void lks_http_end_stream(lks_http_exchange *exchange, const char *trailers);

#endif
