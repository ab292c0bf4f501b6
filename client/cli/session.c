#include "client/cli/session.h"

#include <time.h>

#include "client/cli/daemon_flags.h"
#include "client/cli/signals.h"

#define POLLS_PER_SECOND 100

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
