/* The CPU under a pretended GPU has only "portable", so it is not asked for the math that is pretended. */
#include "tests/engine/mirror_backend.h"
#include "worker/session.h"

bool __real_lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err);
bool __wrap_lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err);

bool __wrap_lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err) {
    lks_open_message own = *request;
    if (mirror_takes_tensor(request->device_index, request->math))
        own.math[0] = '\0';
    return __real_lks_session_open_device(session, &own, err);
}
