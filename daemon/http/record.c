/* A request's id, and what is reported when it ends. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "daemon/http/internal.h"

#define ID_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_.:"
#define ID_PREFIX "req_"
#define ID_DIGITS 24

void lks_random_hex(char *text, size_t size) {
    uint64_t words[2] = {uv_hrtime(), 0}; /* the clock serves if there is no randomness */
    uv_random(NULL, NULL, words, sizeof words, 0, NULL);
    for (size_t i = 0; i + 1 < size; i++)
        text[i] = "0123456789abcdef"[words[i / 16 % 2] >> i % 16 * 4 & 15];
    text[size - 1] = '\0';
}

void lks_http_begin_record(lks_http_connection *connection) {
    connection->begun_at = uv_hrtime();
    connection->note[0] = '\0';
    lks_random_hex(stpcpy(connection->id, ID_PREFIX), ID_DIGITS + 1);
}

void lks_http_adopt_id(lks_http_connection *connection) {
    const char *given = lks_http_header(connection, "X-Request-Id");
    size_t size = given ? strlen(given) : 0;
    if (size > 0 && size < sizeof connection->id && strspn(given, ID_LETTERS) == size)
        memcpy(connection->id, given, size + 1);
}

void lks_http_end_record(lks_http_connection *connection, int status) {
    const lks_http_handlers *handlers = &connection->server->handlers;
    lks_http_outcome outcome = {status, (double)(uv_hrtime() - connection->begun_at) / 1e9, connection->note};
    if (connection->begun_at != 0 && handlers->ended)
        handlers->ended(handlers->context, connection, outcome);
    connection->begun_at = 0;
}

const char *lks_http_id(const lks_http_exchange *exchange) {
    return exchange->id;
}

void lks_http_note(lks_http_exchange *exchange, const char *format, ...) {
    size_t used = strlen(exchange->note);
    va_list args;
    va_start(args, format);
    vsnprintf(exchange->note + used, sizeof exchange->note - used, format, args);
    va_end(args);
}
