/* Errors, options and clients of client/lockstep.h. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/lib/public.h"

typedef struct kept_text {
    struct kept_text *next;
    char text[];
} kept_text;

struct lockstep_options {
    lks_options flags;
    const char *program;
    kept_text *texts; /* what the two above borrow */
};

static const char version[] = LKS_VERSION;
static _Thread_local lks_error last_error;

const char *lockstep_version(void) {
    return version;
}

const char *lockstep_error(void) {
    return last_error.text;
}

void lockstep_free(void *memory) {
    free(memory);
}

lockstep_code lks_public_result(bool ok, const lks_error *err) {
    static const lockstep_code codes[] = {
        [LKS_EINVAL] = LOCKSTEP_INVALID,
        [LKS_ENOMEM] = LOCKSTEP_NO_MEMORY,
        [LKS_EIO] = LOCKSTEP_IO,
        [LKS_EFORMAT] = LOCKSTEP_DAMAGED,
        [LKS_EUNSUPPORTED] = LOCKSTEP_UNSUPPORTED,
        [LKS_ECONTEXT] = LOCKSTEP_CONTEXT_FULL,
        [LKS_EDEVICE] = LOCKSTEP_DEVICE,
        [LKS_ENODEVICE] = LOCKSTEP_DEVICE,
        [LKS_EUNAVAILABLE] = LOCKSTEP_UNAVAILABLE,
        [LKS_ECANCELLED] = LOCKSTEP_CANCELLED,
    };
    if (ok)
        return LOCKSTEP_OK;
    last_error = *err;
    return err->code < LKS_COUNT(codes) && codes[err->code] ? codes[err->code] : LOCKSTEP_INTERNAL;
}

lockstep_code lks_public_null(const char *function) {
    lks_error err;
    return lks_public_result(lks_fail(&err, LKS_EINVAL, "%s: an argument is NULL", function), &err);
}

lockstep_code lks_public_no_memory(void) {
    lks_error err;
    return lks_public_result(lks_out_of_memory(&err), &err);
}

lockstep_code lockstep_options_new(lockstep_options **out) {
    if (!out)
        return lks_public_null(__func__);
    if (!(*out = calloc(1, sizeof **out)))
        return lks_public_no_memory();
    lks_options_init(&(*out)->flags, LKS_COMMAND_DAEMON);
    return LOCKSTEP_OK;
}

lockstep_code lockstep_options_set(lockstep_options *options, const char *name, const char *value) {
    if (!options || !name || !value)
        return lks_public_null(__func__);
    kept_text *kept = malloc(sizeof *kept + strlen(value) + 1);
    if (!kept)
        return lks_public_no_memory();
    memcpy(kept->text, value, strlen(value) + 1);
    kept->next = options->texts;
    options->texts = kept;

    lks_error err;
    bool ok = true;
    if (strcmp(name, "daemon") == 0)
        options->program = kept->text;
    else if (!lks_is_engine_flag(name))
        ok = lks_fail(&err, LKS_EINVAL, "'%s' is not an engine flag, api-key or daemon", name);
    else
        ok = lks_options_set(&options->flags, name, kept->text, &err);
    return lks_public_result(ok, &err);
}

void lockstep_options_free(lockstep_options *options) {
    while (options && options->texts) {
        kept_text *first = options->texts;
        options->texts = first->next;
        free(first);
    }
    free(options);
}

static lockstep_code hand_over(lockstep_client **out, lockstep_client *client, bool ok,
                               const lks_error *err) {
    if (ok)
        *out = client;
    else
        lockstep_close(client);
    return lks_public_result(ok, err);
}

lockstep_code lockstep_connect(lockstep_client **out, const char *address, const lockstep_options *options) {
    if (!out)
        return lks_public_null(__func__);
    *out = NULL;
    lockstep_client *client = calloc(1, sizeof *client);
    if (!client)
        return lks_public_no_memory();
    lks_error err;
    json_t *status = NULL;
    bool ok =
        lks_endpoint_parse(&client->endpoint, address, options ? options->flags.api_key : NULL, &err) &&
        lks_call((lks_channel){&client->endpoint, LKS_NO_CANCEL}, LKS_STATUS_ROUTE, NULL, &status, &err);
    json_decref(status);
    return hand_over(out, client, ok, &err);
}

/* The daemon that was built or installed with this library comes before any other. */
static const char *find_daemon(char *path, size_t size) {
    Dl_info library;
    const char *slash = dladdr(version, &library) ? strrchr(library.dli_fname, '/') : NULL;
    if (slash && strstr(slash, "liblockstep")) {
        snprintf(path, size, "%.*s/../bin/lockstepd", (int)(slash - library.dli_fname), library.dli_fname);
        if (access(path, X_OK) == 0)
            return path;
    }
    return lks_sibling_program(path, size, "lockstepd", NULL) ? path : "lockstepd";
}

lockstep_code lockstep_start(lockstep_client **out, const char *model_path, const lockstep_options *options) {
    if (out)
        *out = NULL;
    if (!out || !model_path)
        return lks_public_null(__func__);
    lockstep_client *client = calloc(1, sizeof *client);
    if (!client)
        return lks_public_no_memory();
    lks_options flags;
    lks_options_init(&flags, LKS_COMMAND_DAEMON);
    if (options)
        flags = options->flags;
    flags.model = model_path;
    char path[LKS_PATH_BYTES];
    const char *program = options && options->program ? options->program : find_daemon(path, sizeof path);
    lks_error err;
    bool ok =
        lks_private_daemon_start(&client->daemon, program, &flags, LKS_NO_CANCEL, &client->endpoint, &err);
    return hand_over(out, client, ok, &err);
}

void lockstep_close(lockstep_client *client) {
    if (client)
        lks_private_daemon_stop(client->daemon);
    free(client);
}

lockstep_code lockstep_call(lockstep_client *client, const char *route, const char *body, char **reply) {
    if (reply)
        *reply = NULL;
    if (!client || !route || !reply)
        return lks_public_null(__func__);
    lks_error err;
    bool ok = route[0] == '/'
                  ? lks_call_text((lks_channel){&client->endpoint, LKS_NO_CANCEL}, route, body, reply, &err)
                  : lks_fail(&err, LKS_EINVAL, "the route '%s' does not start with a slash", route);
    return lks_public_result(ok, &err);
}

lockstep_code lockstep_status(lockstep_client *client, char **json) {
    return lockstep_call(client, LKS_STATUS_ROUTE, NULL, json);
}

lockstep_code lockstep_tokenize(lockstep_client *client, const char *text, size_t size, bool add_special,
                                uint32_t **ids, size_t *count) {
    if (ids)
        *ids = NULL;
    if (count)
        *count = 0;
    if (!client || (!text && size > 0) || !ids || !count)
        return lks_public_null(__func__);
    lks_error err;
    lks_channel channel = {&client->endpoint, LKS_NO_CANCEL};
    return lks_public_result(lks_tokenize(channel, text, size, add_special, ids, count, &err), &err);
}
