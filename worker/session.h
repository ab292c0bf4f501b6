/* worker/session.h: a worker's device, models and arena, set up in the order that the daemon asks. */
#ifndef LKS_WORKER_SESSION_H
#define LKS_WORKER_SESSION_H

#include "proto/arena.h"
#include "proto/messages.h"
#include "worker/draft/drafter.h"

/* The slots of one class. */
typedef struct {
    lks_arena_view view;      /* each is mapped apart, so that pinning its end cannot pin what follows */
    size_t slot_bytes;        /* in the arena, with every layer */
    size_t offset, own_bytes; /* of this worker's part of one */
    uint32_t arena_slots, device_slots;
} lks_shelf;

/* Starts zeroed. */
typedef struct {
    const lks_backend *backend;
    lks_device *device;
    lks_device_info info;
    lks_model *model;
    lks_drafter *drafter; /* or NULL. Every worker opens it, and sizes.has_drafter says which holds it. */
    lks_model_capacity capacity;
    uint32_t context; /* an upper bound until it is loaded */
    lks_shelf shelves[LKS_SLOT_CLASSES];
    lks_arena_view handoffs; /* the rest of the arena */
    uint64_t handoffs_offset;
    /* A hand-off holds every row's residual, and then every row's features. */
    size_t handoff_row_bytes;
    uint32_t residual_width, feature_width;
    float *features;          /* device memory, [max_rows][feature_width] */
    bool has_first, has_last; /* of the model's layers */
    uint32_t vocab, threads;
    lks_drafter_facts drafter_facts;
    lks_load_message sizes;
    lks_digest loaded;
} lks_session;

bool lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err);
/* The caller releases these two replies, after a failure too. */
void lks_session_describe_device(const lks_session *session, lks_device_message *reply);
bool lks_session_open_model(lks_session *session, const lks_open_message *request, lks_model_message *reply,
                            lks_error *err);
bool lks_session_load(lks_session *session, const lks_load_message *sizes, lks_error *err);
void lks_session_close(lks_session *session);

/* NULL without a drafter, and once it is loaded. */
const lks_source *lks_session_drafter_files(const lks_session *session);
/* Whether it holds layers or the drafter. */
bool lks_session_works(const lks_session *session);
/* The slots that a step may name: the device's own, or else the arena's. */
uint32_t lks_session_slots(const lks_session *session, lks_slot_class class);
/* The hand-off buffer for n_rows at this offset of the arena, or NULL if there can be none. */
float *lks_session_handoff(const lks_session *session, uint64_t offset, uint32_t n_rows);
/* Turns a back end's fault into an error, and returns false. */
bool lks_session_fail(const lks_fault *fault, lks_error *err);

#endif
