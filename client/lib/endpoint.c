#include "client/lib/endpoint.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static bool ends_with(const char *text, const char *end) {
    size_t length = strlen(text), end_length = strlen(end);
    return length >= end_length && strcasecmp(text + length - end_length, end) == 0;
}

/* curl has put numeric hosts in their shortest form. */
static bool is_local_host(const char *host) {
    struct in_addr number;
    if (inet_pton(AF_INET, host, &number) == 1)
        return number.s_addr == 0 || ntohl(number.s_addr) >> 24 == 127;
    return strcasecmp(host, "localhost") == 0 || ends_with(host, ".localhost") ||
           strcmp(host, "[::1]") == 0 || strcmp(host, "[::]") == 0;
}

static bool is_host_and_port(const char *address) {
    const char *colon = strrchr(address, ':');
    return colon && colon != address && colon[1] && !colon[1 + strspn(colon + 1, "0123456789")] &&
           !strchr(address, '/') && access(address, F_OK) != 0;
}

static bool set_url(lks_endpoint *endpoint, const char *scheme, const char *address, lks_error *err) {
    char *url = endpoint->url;
    size_t length = (size_t)snprintf(url, sizeof endpoint->url, "%s%s", scheme, address);
    if (length >= sizeof endpoint->url)
        return lks_fail(err, LKS_EINVAL, "the address is longer than %zu bytes", sizeof endpoint->url - 1);
    while (url[length - 1] == '/')
        url[--length] = '\0';
    if (ends_with(url, "/v1") && !ends_with(url, "//v1")) /* the base URL that SDKs are given */
        url[length - 3] = '\0';

    CURLU *parsed = curl_url();
    char *host = NULL;
    bool valid = (strncasecmp(url, "http://", 7) == 0 || strncasecmp(url, "https://", 8) == 0) &&
                 !strpbrk(url, "?#") && parsed && curl_url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
                 curl_url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK;
    endpoint->is_local = valid && is_local_host(host);
    curl_free(host);
    curl_url_cleanup(parsed);
    return valid ||
           lks_fail(err, LKS_EINVAL, "'%s' is neither a socket's path nor http://HOST:PORT", address);
}

static bool set_socket(lks_endpoint *endpoint, const char *path, lks_error *err) {
    endpoint->is_local = true;
    snprintf(endpoint->url, sizeof endpoint->url, "http://localhost");
    if (!path)
        return lks_default_socket(endpoint->socket, sizeof endpoint->socket, err);
    if (!*path || strlen(path) >= sizeof endpoint->socket)
        return lks_fail(err, LKS_EINVAL, "a socket's path holds 1 to %zu bytes, not %zu: %s",
                        sizeof endpoint->socket - 1, strlen(path), path);
    memcpy(endpoint->socket, path, strlen(path) + 1);
    return true;
}

static bool set_key(lks_endpoint *endpoint, const char *key, lks_error *err) {
    for (const char *byte = key; *byte; byte++)
        if ((unsigned char)*byte < ' ' || *byte == 0x7F)
            return lks_fail(err, LKS_EINVAL, "the API key holds a control character");
    size_t size = sizeof endpoint->authorization;
    if ((size_t)snprintf(endpoint->authorization, size, "Authorization: Bearer %s", key) >= size)
        return lks_fail(err, LKS_EINVAL, "the API key is too long: %zu bytes", strlen(key));
    return true;
}

static bool begin(lks_endpoint *endpoint, const char *api_key, lks_error *err) {
    *endpoint = (lks_endpoint){0};
    return !api_key || set_key(endpoint, api_key, err);
}

bool lks_endpoint_of_socket(lks_endpoint *endpoint, const char *path, const char *api_key, lks_error *err) {
    return begin(endpoint, api_key, err) && set_socket(endpoint, path, err);
}

bool lks_endpoint_parse(lks_endpoint *endpoint, const char *address, const char *api_key, lks_error *err) {
    if (!begin(endpoint, api_key, err))
        return false;
    if (!address || strcmp(address, "default") == 0)
        return set_socket(endpoint, NULL, err);
    if (strstr(address, "://"))
        return set_url(endpoint, "", address, err);
    if (is_host_and_port(address))
        return set_url(endpoint, "http://", address, err);
    return set_socket(endpoint, address, err);
}

const char *lks_endpoint_name(const lks_endpoint *endpoint) {
    return *endpoint->socket ? endpoint->socket : endpoint->url;
}
