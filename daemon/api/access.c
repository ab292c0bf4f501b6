#include "daemon/api/access.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "daemon/api/problem.h"

/* The time depends only on the length of what was offered. */
static bool is_key(const char *offered, const char *key) {
    if (!offered)
        return false;
    size_t offered_size = strlen(offered), key_size = strlen(key);
    volatile size_t difference = offered_size ^ key_size;
    for (size_t i = 0; i < offered_size; i++)
        difference |= (unsigned char)(offered[i] ^ key[i % (key_size + 1)]);
    return difference == 0;
}

static const char *bearer_token(const char *authorization) {
    const char scheme[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, scheme, strlen(scheme)) != 0)
        return NULL;
    const char *token = authorization + strlen(scheme);
    return token + strspn(token, " ");
}

void lks_require_key(lks_http_exchange *exchange, const char *key) {
    const char *bearer = bearer_token(lks_http_header(exchange, "Authorization"));
    const char *plain = lks_http_header(exchange, "x-api-key");
    if (is_key(bearer, key) || is_key(plain, key))
        return;
    lks_reply_status(exchange, 401, "WWW-Authenticate: Bearer\r\n", "%s",
                     bearer || plain
                         ? "the API key is wrong"
                         : "this daemon needs an API key, in Authorization: Bearer or in x-api-key");
}

/* Whoever owns a public name can point it at loopback, and their page is then of the same origin as the
 * daemon. That cannot be done with an address or with these names. */
static bool is_local_host(const char *host, const char *own_name) {
    char name[256];
    bool is_bracketed = host[0] == '[';
    host += is_bracketed;
    int length = snprintf(name, sizeof name, "%.*s", (int)strcspn(host, is_bracketed ? "]" : ":"), host);
    if (length < 0 || (size_t)length >= sizeof name)
        return false;
    const char *last_label = strrchr(name, '.');
    struct in6_addr address;
    return strcasecmp(last_label ? last_label + 1 : name, "localhost") == 0 ||
           strcasecmp(name, "host.docker.internal") == 0 || (own_name && strcasecmp(name, own_name) == 0) ||
           uv_inet_pton(is_bracketed ? AF_INET6 : AF_INET, name, &address) == 0;
}

static bool is_same_origin(const char *origin, const char *host) {
    const char *scheme_end = strstr(origin, "://");
    return host && scheme_end && strcasecmp(scheme_end + 3, host) == 0;
}

/* Browsers put Origin on every request that is not a GET or HEAD, and those two change nothing here. Beyond
 * loopback, other clients may call the host by any name. */
void lks_refuse_web_pages(lks_http_exchange *exchange, bool on_loopback, const char *own_name) {
    const char *origin = lks_http_header(exchange, "Origin"), *host = lks_http_header(exchange, "Host");
    if (origin && !is_same_origin(origin, host))
        lks_reply_status(exchange, 403, "",
                         "requests from the web origin %.100s need a daemon with --api-key", origin);
    else if ((on_loopback || origin) && lks_http_is_tcp(exchange) && host && !is_local_host(host, own_name))
        lks_reply_status(exchange, 403, "",
                         "requests for the host %.100s need a daemon with --api-key; or use localhost", host);
}
