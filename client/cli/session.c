#include "client/cli/session.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "client/cli/signals.h"
#include "client/hub/hub.h"

#define POLLS_PER_SECOND 100

static bool resolve_drafter(lks_options *options, char **path, lks_error *err) {
    if (options->command == LKS_COMMAND_LOGITS || options->command == LKS_COMMAND_TOKENIZE) {
        options->draft = NULL; /* They generate nothing. */
        lks_withdraw_flag(options, "draft");
    }
    if (!lks_drafter_path(options))
        return true;
    if (!strpbrk(options->draft, "/.") && access(options->draft, F_OK) != 0)
        return lks_fail(err, LKS_EINVAL,
                        "--draft takes ngram, off, a path or owner/name on the hub, not '%s'",
                        options->draft);
    if (!lks_hub_resolve(options->draft, stderr, path, err))
        return lks_fail(err, err->code, "--draft: %s", err->text);
    options->draft = *path;
    return true;
}

/* The drafter comes first, so that a slip in its name does not show only after the larger download. */
bool lks_resolve_model(lks_options *options, lks_model_files *files, lks_error *err) {
    *files = (lks_model_files){0};
    if (!resolve_drafter(options, &files->drafter, err))
        return false;
    options->command = LKS_COMMAND_DAEMON;
    if (!options->name && !lks_options_set(options, "name", options->model, err))
        return false;
    if (!lks_hub_resolve(options->model, stderr, &files->model, err))
        return false;
    options->model = files->model;
    return true;
}

void lks_model_files_free(lks_model_files *files) {
    free(files->model);
    free(files->drafter);
}

void lks_override_count(lks_options *options, const char *name, uint32_t value) {
    char text[16];
    snprintf(text, sizeof text, "%" PRIu32, value);
    lks_options_set(options, name, text, NULL);
}

void lks_withdraw_flag(lks_options *options, const char *name) {
    lks_options only;
    lks_options_init(&only, LKS_COMMAND_DAEMON);
    lks_options_set(&only, name, "1", NULL);
    options->given &= ~only.given;
}

static bool start_private(lks_session *session, const lks_options *options, lks_error *err) {
    lks_options flags = *options;
    char program[LKS_PATH_BYTES];
    lks_model_files files = {0};
    /* Signals are caught only after the download, which they may simply end. */
    bool ok = lks_sibling_program(program, sizeof program, "lockstepd", err) &&
              lks_resolve_model(&flags, &files, err) && lks_signals_catch(&session->channel.cancel, err) &&
              lks_private_daemon_start(&session->daemon, program, &flags, session->channel.cancel,
                                       &session->endpoint, err);
    lks_model_files_free(&files);
    return ok;
}

static bool await_model(lks_session *session, lks_error *err) {
    if (!session->facts.has_model)
        lks_log(LKS_LOG_INFO, "waiting for the daemon to load its model");
    while (!session->facts.has_model) {
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
        if (!lks_session_refresh(session, err))
            return false;
    }
    return true;
}

bool lks_session_open(lks_session *session, const lks_options *options, lks_error *err) {
    *session = (lks_session){.channel = {&session->endpoint, LKS_NO_CANCEL}};
    if (options->model)
        return start_private(session, options, err) && lks_session_refresh(session, err);
    bool needs_model = options->command != LKS_COMMAND_STATUS && options->command != LKS_COMMAND_STOP;
    bool ok = options->connect
                  ? lks_endpoint_parse(&session->endpoint, options->connect, options->api_key, err)
                  : lks_endpoint_of_socket(&session->endpoint, options->socket, options->api_key, err);
    return ok && lks_signals_catch(&session->channel.cancel, err) && lks_session_refresh(session, err) &&
           (!needs_model || await_model(session, err));
}

bool lks_session_refresh(lks_session *session, lks_error *err) {
    json_t *status = NULL;
    if (!lks_call(session->channel, LKS_STATUS_ROUTE, NULL, &status, err))
        return false;
    json_decref(session->status);
    session->status = status;
    lks_facts_read(&session->facts, status);
    if (!*lks_json_text(status, "state"))
        return lks_fail(err, LKS_EFORMAT, "%s is not a Lockstep daemon",
                        lks_endpoint_name(&session->endpoint));
    return true;
}

bool lks_session_await(lks_session *session, bool (*condition)(const lks_facts *), unsigned seconds,
                       lks_error *err) {
    for (unsigned polls = 0; lks_session_refresh(session, err); polls++) {
        if (condition(&session->facts) || polls == seconds * POLLS_PER_SECOND)
            return true;
        nanosleep(&(struct timespec){.tv_nsec = 1000000000 / POLLS_PER_SECOND}, NULL);
    }
    return false;
}

void lks_session_close(lks_session *session) {
    lks_private_daemon_stop(session->daemon);
    json_decref(session->status);
    *session = (lks_session){0};
}
