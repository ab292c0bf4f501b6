#include "worker/session.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "worker/format/identity.h"
#include "worker/model/upload.h"

#define OUTPUTS_PER_RUN 64

_Static_assert(LKS_PAGE_ROWS == LKS_KV_PAGE_ROWS && LKS_TOP_LOGPROBS == LKS_MAX_TOP_LOGPROBS &&
                   LKS_THRESHOLDS == LKS_MAX_THRESHOLDS,
               "proto/job.h must agree with the kernels");

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

bool lks_session_fail(const lks_fault *fault, lks_error *err) {
    lks_code code = fault->status == LKS_STATUS_NO_MEMORY     ? LKS_ENOMEM
                    : fault->status == LKS_STATUS_UNSUPPORTED ? LKS_EUNSUPPORTED
                                                              : LKS_EDEVICE;
    return lks_fail(err, code, "%s", fault->text);
}

bool lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err) {
    lks_fault fault = {0};
    lks_device_info *info = &session->info;
    session->backend = lks_backend_get();
    session->threads = request->threads;
    if (!session->backend->open(&session->device, request->device_index, request->threads, request->n_sharing,
                                &fault))
        return lks_session_fail(&fault, err);
    session->backend->describe(session->device, info);
    if (request->math[0] && strcmp(request->math, info->math) != 0)
        return lks_fail(err, LKS_EUNSUPPORTED,
                        "--math %s is not available on the %s worker, which has only %s", request->math,
                        session->backend->name, info->math);
    return true;
}

void lks_session_describe_device(const lks_session *session, lks_device_message *reply) {
    const lks_device_info *info = &session->info;
    *reply = (lks_device_message){
        .kernel_version = info->kernel_version,
        .threads = info->threads,
        .own_memory = info->own_memory,
        .has_graphs = info->has_graphs,
        .has_plain = info->has_plain,
        .free_bytes = info->free_bytes,
    };
    snprintf(reply->name, sizeof reply->name, "%s", info->name);
    snprintf(reply->architecture, sizeof reply->architecture, "%s", info->architecture);
    snprintf(reply->math, sizeof reply->math, "%s", info->math);
    lks_buffer_append(&reply->thresholds, info->thresholds, info->n_thresholds * sizeof(uint32_t));
}

/* Returns the row budget. The context is not final yet, so the capacity is an upper bound. */
static uint32_t choose_capacity(lks_session *session, const lks_open_message *request, uint32_t limit) {
    uint32_t context = request->context ? (uint32_t)smaller(request->context, limit) : limit;
    uint32_t chunk = request->chunk ? request->chunk : session->info.default_rows;
    uint32_t rows = (uint32_t)smaller(chunk, (uint64_t)request->parallel * context);
    session->capacity = (lks_model_capacity){
        /* Decodes may pass the budget, and a block of drafts cannot be cut. */
        .max_rows = MAX(MAX(rows, request->parallel), LKS_MAX_DRAFTS + 1),
        .max_outputs = OUTPUTS_PER_RUN,
    };
    if (session->capacity.max_outputs > session->capacity.max_rows)
        session->capacity.max_outputs = session->capacity.max_rows;
    return rows;
}

static lks_limits limits_of(const lks_session *session, bool with_drafter) {
    lks_limits limits = *lks_model_limits(session->model);
    limits.max_rows = session->capacity.max_rows;
    limits.max_outputs = session->capacity.max_outputs;
    if (with_drafter) {
        const lks_drafter_info *drafter = lks_drafter_describe(session->drafter);
        limits.draft = drafter->shape;
        limits.max_cols = MAX(limits.max_cols, drafter->max_cols);
    }
    return limits;
}

static size_t feature_count(const lks_session *session) {
    return (size_t)session->capacity.max_rows * session->feature_width;
}

static uint64_t scratch_bytes(const lks_session *session) {
    lks_limits limits = limits_of(session, session->drafter != NULL);
    return session->backend->scratch_bytes(&limits) + feature_count(session) * sizeof(float) +
           lks_model_activation_bytes(session->model, &session->capacity) +
           (session->drafter ? lks_drafter_activation_bytes(session->drafter, &session->capacity) : 0);
}

static bool open_drafter(lks_session *session, const lks_open_message *request, lks_error *err) {
    lks_model_options options = {.path = request->draft, .quant = request->quant};
    if (!lks_drafter_open(&session->drafter, session->backend, session->model, &options, err))
        return false;
    const lks_drafter_info *drafter = lks_drafter_describe(session->drafter);
    session->drafter_facts = drafter->facts;
    session->feature_width = drafter->taps.count * lks_model_describe(session->model)->hidden;
    return true;
}

const lks_source *lks_session_drafter_files(const lks_session *session) {
    return session->drafter ? lks_drafter_describe(session->drafter)->files : NULL;
}

bool lks_session_open_model(lks_session *session, const lks_open_message *request, lks_model_message *reply,
                            lks_error *err) {
    lks_model_options options = {.path = request->model, .quant = request->quant};
    if (!lks_model_open(&session->model, session->backend, &options, err) ||
        (request->draft[0] && !open_drafter(session, request, err)))
        return false;
    const lks_model_info *info = lks_model_describe(session->model);
    session->page_bytes = info->page_bytes + session->drafter_facts.page_bytes;
    session->residual_width = info->residual_width;
    session->handoff_row_bytes = (info->residual_width + session->feature_width) * sizeof(float);
    session->vocab = info->vocab;
    *reply = (lks_model_message){
        .n_layers = info->n_layers,
        .vocab = info->vocab,
        .context = info->context,
        .chunk = choose_capacity(session, request, info->context),
        .parameters = info->parameters,
        .page_bytes = session->page_bytes,
        .weight_bytes = info->weight_bytes,
        .bytes_per_token = info->bytes_per_token,
        .first_bytes = info->first_bytes,
        .last_bytes = info->last_bytes,
        .tied_bytes = info->tied_bytes,
        .handoff_row_bytes = session->handoff_row_bytes,
        .stamp = lks_joint_stamp(lks_model_files(session->model), lks_session_drafter_files(session)),
        .drafter = session->drafter_facts,
    };
    reply->scratch_bytes = scratch_bytes(session);
    for (uint32_t i = 0; i < info->n_layers; i++) {
        lks_layer_size layer = {info->layers[i].weight_bytes, info->layers[i].page_bytes};
        lks_buffer_append(&reply->layers, &layer, sizeof layer);
    }
    snprintf(reply->name, sizeof reply->name, "%s", info->name);
    snprintf(reply->family, sizeof reply->family, "%s", info->family);
    snprintf(reply->weight_type, sizeof reply->weight_type, "%s", info->weight_type);
    return !request->want_vocabulary || lks_model_read_vocabulary(session->model, &reply->vocabulary, err);
}

bool lks_session_works(const lks_session *session) {
    return session->sizes.n_layers > 0 || session->sizes.has_drafter;
}

uint32_t lks_session_slots(const lks_session *session) {
    return session->info.own_memory ? session->sizes.device_slots : session->sizes.arena_slots;
}

float *lks_session_handoff(const lks_session *session, uint64_t offset, uint32_t n_rows) {
    const lks_arena_view *view = &session->handoffs;
    uint64_t within = offset - session->arena.bytes;
    bool fits = offset >= session->arena.bytes && offset % sizeof(float) == 0 && within < view->bytes &&
                n_rows * session->handoff_row_bytes <= view->bytes - within;
    return fits ? (float *)(void *)(view->base + within) : NULL;
}

static bool map_arena(lks_session *session, lks_error *err) {
    const lks_load_message *sizes = &session->sizes;
    if (sizes->arena_slots > sizes->arena_bytes / session->page_bytes)
        return lks_fail(err, LKS_EFORMAT, "damaged message: the arena is too small for its %u pages",
                        sizes->arena_slots);
    size_t pages = sizes->arena_slots * session->page_bytes;
    return lks_arena_map(&session->arena, LKS_ARENA_FD, pages, err) &&
           lks_arena_map_part(&session->handoffs, LKS_ARENA_FD, pages, sizes->arena_bytes - pages, err);
}

static bool attach_pages(lks_session *session, lks_layer_range layers, lks_error *err) {
    session->layers_offset = lks_model_page_bytes(session->model, (lks_layer_range){0, layers.first});
    size_t own_bytes = lks_model_page_bytes(session->model, layers) +
                       (session->sizes.has_drafter ? session->drafter_facts.page_bytes : 0);
    bool is_mirror = session->info.own_memory;
    char *first_slot =
        is_mirror || !session->arena.base ? NULL : session->arena.base + session->layers_offset;
    size_t stride = is_mirror ? own_bytes : session->page_bytes;
    lks_fault fault = {0};
    return session->backend->attach_pages(session->device, first_slot, stride, lks_session_slots(session),
                                          &fault) ||
           lks_session_fail(&fault, err);
}

static bool reserve_scratch(lks_session *session, lks_error *err) {
    const lks_backend *backend = session->backend;
    lks_limits limits = limits_of(session, session->sizes.has_drafter);
    lks_fault fault = {0};
    return (backend->reserve(session->device, &limits, &fault) &&
            (session->feature_width == 0 ||
             (session->features = backend->floats(session->device, feature_count(session), NULL, &fault)))) ||
           lks_upload_fault(lks_model_files(session->model), "the model", &fault, err);
}

static bool load_weights(lks_session *session, lks_layer_range layers, lks_error *err) {
    bool has_drafter = session->sizes.has_drafter;
    lks_model_load_options options = {
        .layers = layers,
        .lends_tables = has_drafter && session->drafter_facts.borrows_tables,
        .taps = session->drafter ? lks_drafter_describe(session->drafter)->taps : (lks_taps){0},
        .features = session->features,
        .capacity = session->capacity,
        .threads = session->threads,
    };
    if (!lks_model_load(session->model, session->device, &options, err))
        return false;
    session->loaded = lks_model_loaded_digest(session->model);
    lks_drafter_place place = {
        .device = session->device,
        .capacity = session->capacity,
        .threads = session->threads,
        .page_offset = lks_model_page_bytes(session->model, layers),
        .features = session->features,
    };
    return !session->drafter ||
           lks_drafter_load(session->drafter, has_drafter ? &place : NULL, &session->loaded, err);
}

bool lks_session_load(lks_session *session, const lks_load_message *sizes, lks_error *err) {
    uint32_t n_layers = lks_model_describe(session->model)->n_layers;
    /* A drafter's part of a page follows the last layer's. */
    lks_layer_range layers = {sizes->n_layers ? sizes->first_layer : n_layers, sizes->n_layers};
    session->sizes = *sizes;
    session->has_first = layers.first == 0;
    session->has_last = layers.count > 0 && layers.first + layers.count == n_layers;
    if (sizes->has_drafter && (!session->drafter || (layers.count > 0 && !session->has_last)))
        return lks_fail(
            err, LKS_EFORMAT,
            "damaged message: a drafter must have been opened, and goes with the last layer or with none");
    if (!lks_session_works(session))
        return load_weights(session, layers, err);
    if (!map_arena(session, err) || !reserve_scratch(session, err) || !load_weights(session, layers, err) ||
        !attach_pages(session, layers, err))
        return false;
    session->backend->describe(session->device, &session->info);
    return true;
}

void lks_session_close(lks_session *session) {
    lks_drafter_close(session->drafter);
    lks_model_close(session->model);
    if (session->backend)
        session->backend->close(session->device);
    lks_arena_unmap(&session->arena);
    lks_arena_unmap(&session->handoffs);
    *session = (lks_session){0};
}
