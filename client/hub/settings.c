#include "client/hub/settings.h"

#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_STALL_SECONDS = 30, MOST_STALL_SECONDS = 3600 };

/* An empty variable counts as unset. */
static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && value[0] ? value : NULL;
}

static const char *first_variable(const char *name, const char *fallback) {
    return variable(name) ? variable(name) : variable(fallback);
}

/* base + rest as an absolute path. Service and container files leave a leading ~ unexpanded. */
static bool expand(lks_hub_path *path, const char *base, const char *rest, lks_error *err) {
    const char *home = "";
    if (base[0] == '~' && (base[1] == '/' || base[1] == '\0')) {
        const struct passwd *user = variable("HOME") ? NULL : getpwuid(getuid());
        home = user ? user->pw_dir : variable("HOME");
        if (!home)
            return lks_fail(err, LKS_EINVAL, "no home folder for the model cache: set HOME or HF_HOME");
        base++;
    }
    lks_hub_path joined;
    return lks_hub_path_set(&joined, err, "%s%s%s", home, base, rest) &&
           lks_hub_path_absolute(path, joined.text, err);
}

/* `chosen` if it is set, else `name` under HF_HOME. */
static bool locate(lks_hub_path *path, const char *chosen, const char *name, lks_error *err) {
    if (chosen)
        return expand(path, chosen, "", err);
    const char *hf_home = variable("HF_HOME"), *user_cache = variable("XDG_CACHE_HOME");
    lks_hub_path home;
    bool found = hf_home ? expand(&home, hf_home, "", err)
                         : expand(&home, user_cache ? user_cache : "~/.cache", "/huggingface", err);
    return found && lks_hub_path_set(path, err, "%s/%s", home.text, name);
}

bool lks_hub_cache_folder(lks_hub_path *folder, lks_error *err) {
    return locate(folder, first_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), "hub", err);
}

static bool is_offline(void) {
    static const char *const truths[] = {"1", "on", "yes", "true"};
    const char *value = variable("HF_HUB_OFFLINE");
    for (size_t i = 0; value && i < LKS_COUNT(truths); i++)
        if (strcasecmp(value, truths[i]) == 0)
            return true;
    return false;
}

static bool read_token(lks_hub_network *network, lks_error *err) {
    const char *given = variable("HF_TOKEN");
    char *token = network->token;
    if (given) {
        network->token_source = (lks_hub_path){"HF_TOKEN"};
        given += strspn(given, " \t\r\n");
        size_t length = strlen(given);
        while (length > 0 && strchr(" \t\r\n", given[length - 1]))
            length--;
        if (length >= sizeof network->token)
            return lks_fail(err, LKS_EINVAL, "HF_TOKEN is too long to be a token (%zu bytes)", length);
        snprintf(token, sizeof network->token, "%.*s", (int)length, given);
    } else if (!locate(&network->token_source, variable("HF_TOKEN_PATH"), "token", err)) {
        return false;
    } else if (!lks_hub_read_text(network->token_source.text, token, sizeof network->token)) {
        /* In a cache shared between users, the token file is often someone else's. */
        return errno == ENOENT || errno == ENOTDIR || errno == EACCES ||
               lks_hub_fail_errno(err, "read the token in", network->token_source.text);
    }
    for (const unsigned char *c = (unsigned char *)token; *c; c++)
        if (*c <= ' ' || *c > '~')
            return lks_fail(err, LKS_EINVAL, "the token in %s holds a space or a special character",
                            network->token_source.text);
    return true;
}

static bool read_endpoint(lks_hub_path *endpoint, lks_error *err) {
    const char *given = variable("HF_ENDPOINT");
    const char *url = given ? given : "https://huggingface.co";
    if (strncasecmp(url, "https://", 8) != 0 && strncasecmp(url, "http://", 7) != 0)
        return lks_fail(err, LKS_EINVAL, "HF_ENDPOINT must start with https:// or http://");
    size_t length = strlen(url);
    while (url[length - 1] == '/')
        length--;
    return lks_hub_path_set(endpoint, err, "%.*s", (int)length, url);
}

bool lks_hub_network_settings(lks_hub_network *network, lks_error *err) {
    if (is_offline())
        return lks_fail(err, LKS_EIO, "cannot download while HF_HUB_OFFLINE is set");
    const char *bundle = first_variable("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE");
    const char *timeout = variable("HF_HUB_DOWNLOAD_TIMEOUT");
    long seconds = timeout ? strtol(timeout, NULL, 10) : 0;
    if (seconds > MOST_STALL_SECONDS)
        seconds = MOST_STALL_SECONDS;
    *network = (lks_hub_network){
        .ca_file = bundle ? bundle : variable("SSL_CERT_FILE"),
        .ca_folder = variable("SSL_CERT_DIR"),
        .stall_seconds = seconds > 0 ? seconds : DEFAULT_STALL_SECONDS,
    };
    return read_endpoint(&network->endpoint, err) && read_token(network, err);
}
