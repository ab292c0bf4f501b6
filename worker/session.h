/* worker/session.h: a worker's device, model and arena, set up in the order that the daemon asks. */
#ifndef LKS_WORKER_SESSION_H
#define LKS_WORKER_SESSION_H

#include "proto/arena.h"
#include "proto/messages.h"
#include "worker/model/model.h"

/* Starts zeroed. */
typedef struct {
    const lks_backend *backend;
    lks_device *device;
    lks_device_info info;
    lks_model *model;
    lks_model_capacity capacity;
    lks_arena_view arena;
    size_t page_bytes;
    uint32_t vocab, threads, parallel;
    lks_load_message sizes;
} lks_session;

bool lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err);
/* The caller releases these two replies, after a failure too. */
void lks_session_describe_device(const lks_session *session, lks_device_message *reply);
bool lks_session_open_model(lks_session *session, const lks_open_message *request, lks_model_message *reply,
                            lks_error *err);
bool lks_session_load(lks_session *session, const lks_load_message *sizes, lks_error *err);
void lks_session_close(lks_session *session);

/* The slots that a step may name: the device's own, or else the arena's. */
uint32_t lks_session_slots(const lks_session *session);
/* Turns a back end's fault into an error, and returns false. */
bool lks_session_fail(const lks_fault *fault, lks_error *err);

#endif
