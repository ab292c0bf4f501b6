#include "worker/session.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/cpu/host.h"
#include "worker/format/identity.h"
#include "worker/model/upload.h"

#define OUTPUTS_PER_RUN 64

_Static_assert(LKS_PAGE_ROWS == LKS_KV_PAGE_ROWS && LKS_CHECKPOINT_ROWS == LKS_KV_CHECKPOINT_ROWS &&
                   LKS_MAX_DRAFTS <= LKS_MAX_TAKEN_BACK && LKS_TOP_LOGPROBS == LKS_MAX_TOP_LOGPROBS &&
                   LKS_THRESHOLDS == LKS_MAX_THRESHOLDS,
               "proto/job.h must agree with the kernels");

bool lks_session_fail(const lks_fault *fault, lks_error *err) {
    lks_code code = fault->status == LKS_STATUS_NO_MEMORY     ? LKS_ENOMEM
                    : fault->status == LKS_STATUS_UNSUPPORTED ? LKS_EUNSUPPORTED
                                                              : LKS_EDEVICE;
    return lks_fail(err, code, "%s", fault->text);
}

bool lks_session_open_device(lks_session *session, const lks_open_message *request, lks_error *err) {
    lks_fault fault = {0};
    lks_device_info *info = &session->info;
    session->backend = lks_backend_for(request->math, request->device_index);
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
        .host_cores = lks_host_cores(),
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
    session->context = request->context ? MIN(request->context, limit) : limit;
    uint32_t chunk = request->chunk ? request->chunk : session->info.default_rows;
    uint32_t rows = (uint32_t)MIN(chunk, (uint64_t)request->parallel * session->context);
    /* Decodes may pass the budget, and a block of drafts cannot be cut. */
    uint32_t max_rows = MAX(MAX(rows, request->parallel), LKS_MAX_DRAFTS + 1);
    session->capacity =
        (lks_model_capacity){.max_rows = max_rows, .max_outputs = MIN(OUTPUTS_PER_RUN, max_rows)};
    return rows;
}

static lks_limits limits_of(const lks_session *session, bool with_drafter) {
    lks_limits limits = *lks_model_limits(session->model);
    limits.max_rows = session->capacity.max_rows;
    limits.max_outputs = session->capacity.max_outputs;
    limits.latent.most_indexed =
        MIN(limits.latent.most_indexed, howmany(session->context, LKS_INDEXED_RATIO));
    if (with_drafter) {
        const lks_drafter_info *drafter = lks_drafter_describe(session->drafter);
        limits.draft = drafter->shape;
        limits.max_cols = MAX(limits.max_cols, drafter->max_cols);
        lks_expert_limits own = limits.experts, other = drafter->experts;
        limits.experts =
            (lks_expert_limits){MAX(own.n_experts, other.n_experts), MAX(own.n_chosen, other.n_chosen),
                                MAX(own.hidden, other.hidden), MAX(own.ffn, other.ffn)};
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

static lks_model_options options_for(const char *path, const lks_open_message *request) {
    return (lks_model_options){
        .path = path, .quant = request->quant, .skips_kv_rounding = request->skips_kv_rounding};
}

static bool open_drafter(lks_session *session, const lks_open_message *request, lks_error *err) {
    lks_model_options options = options_for(request->draft, request);
    if (!lks_drafter_open(&session->drafter, session->backend, session->model, &options, err))
        return false;
    const lks_drafter_info *drafter = lks_drafter_describe(session->drafter);
    session->drafter_facts = drafter->facts;
    session->drafter_facts.seat_bytes = drafter->seat_bytes;
    session->drafter_facts.checkpoint_bytes = drafter->checkpoint_bytes;
    session->feature_width = lks_feature_width(lks_model_describe(session->model), &drafter->taps);
    return true;
}

const lks_source *lks_session_drafter_files(const lks_session *session) {
    return session->drafter ? lks_drafter_describe(session->drafter)->files : NULL;
}

bool lks_session_open_model(lks_session *session, const lks_open_message *request, lks_model_message *reply,
                            lks_error *err) {
    lks_model_options options = options_for(request->model, request);
    if (!lks_model_open(&session->model, session->backend, &options, err) ||
        (request->draft[0] && !open_drafter(session, request, err)))
        return false;
    const lks_model_info *info = lks_model_describe(session->model);
    session->shelves[LKS_PAGES].slot_bytes = info->page_bytes + session->drafter_facts.page_bytes;
    session->shelves[LKS_CHECKPOINTS].slot_bytes =
        lks_padded_checkpoint(info->checkpoint_bytes + session->drafter_facts.checkpoint_bytes);
    session->residual_width = info->residual_width;
    session->handoff_row_bytes = (info->residual_width + session->feature_width) * sizeof(float);
    session->vocab = info->vocab;
    *reply = (lks_model_message){
        .n_layers = info->n_layers,
        .vocab = info->vocab,
        .context = info->context,
        .chunk = choose_capacity(session, request, info->context),
        .parameters = info->parameters,
        .page_bytes = session->shelves[LKS_PAGES].slot_bytes,
        .weight_bytes = info->weight_bytes,
        .bytes_per_token = info->bytes_per_token,
        .first_bytes = info->first_bytes,
        .last_bytes = info->last_bytes,
        .tied_bytes = info->tied_bytes,
        .handoff_row_bytes = session->handoff_row_bytes,
        .stamp = lks_joint_stamp(lks_model_files(session->model), lks_session_drafter_files(session)),
        .checkpoint_bytes = session->shelves[LKS_CHECKPOINTS].slot_bytes,
        .rounds_kv = info->rounds_kv,
        .selects_from = info->selects_from,
        .n_experts = lks_model_limits(session->model)->experts.n_experts,
        .n_chosen = lks_model_limits(session->model)->experts.n_chosen,
        .drafter = session->drafter_facts,
    };
    reply->scratch_bytes = scratch_bytes(session);
    for (uint32_t i = 0; i < info->n_layers; i++) {
        const lks_layer_info *layer = &info->layers[i];
        lks_layer_size size = {layer->weight_bytes,     layer->page_bytes, layer->seat_bytes,
                               layer->checkpoint_bytes, layer->bank_bytes, layer->expert_bytes};
        lks_buffer_append(&reply->layers, &size, sizeof size);
    }
    snprintf(reply->name, sizeof reply->name, "%s", info->name);
    snprintf(reply->family, sizeof reply->family, "%s", info->family);
    snprintf(reply->weight_type, sizeof reply->weight_type, "%s", info->weight_type);
    return !request->want_vocabulary || lks_model_read_vocabulary(session->model, &reply->vocabulary, err);
}

bool lks_session_works(const lks_session *session) {
    return session->sizes.n_layers > 0 || session->sizes.has_drafter;
}

uint32_t lks_session_slots(const lks_session *session, lks_slot_class class) {
    const lks_shelf *shelf = &session->shelves[class];
    return session->info.own_memory ? shelf->device_slots : shelf->arena_slots;
}

float *lks_session_handoff(const lks_session *session, uint64_t offset, uint32_t n_rows) {
    const lks_arena_view *view = &session->handoffs;
    uint64_t within = offset - session->handoffs_offset;
    bool fits = offset >= session->handoffs_offset && offset % sizeof(float) == 0 && within < view->bytes &&
                n_rows * session->handoff_row_bytes <= view->bytes - within;
    return fits ? (float *)(void *)(view->base + within) : NULL;
}

/* What some layers take of a sequence's state. The range may not have been checked yet. */
static lks_layer_info state_of(const lks_session *session, lks_layer_range layers) {
    const lks_model_info *info = lks_model_describe(session->model);
    lks_layer_info sum = {0};
    for (uint32_t i = layers.first; i < info->n_layers && i - layers.first < layers.count; i++) {
        sum.page_bytes += info->layers[i].page_bytes;
        sum.seat_bytes += info->layers[i].seat_bytes;
        sum.checkpoint_bytes += info->layers[i].checkpoint_bytes;
    }
    return sum;
}

/* It starts at `offset`, and the hand-offs then start after it. */
static bool map_shelf(lks_session *session, lks_shelf *shelf, uint64_t offset, lks_error *err) {
    uint64_t bytes = (uint64_t)shelf->arena_slots * shelf->slot_bytes, room = session->sizes.arena_bytes;
    if (offset < session->handoffs_offset || offset > room || bytes > room - offset)
        return lks_fail(err, LKS_EFORMAT, "damaged message: the arena is too small for its %u %s",
                        shelf->arena_slots, shelf == session->shelves ? "pages" : "checkpoints");
    session->handoffs_offset = offset + bytes;
    return lks_arena_map_part(&shelf->view, LKS_ARENA_FD, offset, bytes, err);
}

static bool map_arena(lks_session *session, lks_error *err) {
    const lks_load_message *sizes = &session->sizes;
    lks_shelf *pages = &session->shelves[LKS_PAGES], *checkpoints = &session->shelves[LKS_CHECKPOINTS];
    pages->arena_slots = sizes->arena_slots;
    pages->device_slots = sizes->device_slots;
    checkpoints->arena_slots = sizes->arena_checkpoints;
    checkpoints->device_slots = sizes->device_checkpoints;
    return map_shelf(session, pages, 0, err) &&
           (!checkpoints->slot_bytes || map_shelf(session, checkpoints, sizes->checkpoints_offset, err)) &&
           lks_arena_map_part(&session->handoffs, LKS_ARENA_FD, session->handoffs_offset,
                              sizes->arena_bytes - session->handoffs_offset, err);
}

static void *first_slot(const lks_session *session, const lks_shelf *shelf) {
    return session->info.own_memory || !shelf->view.base ? NULL : shelf->view.base + shelf->offset;
}

static size_t stride_of(const lks_session *session, const lks_shelf *shelf) {
    return session->info.own_memory || shelf->own_bytes == 0 ? shelf->own_bytes : shelf->slot_bytes;
}

static bool attach_state(lks_session *session, lks_layer_range layers, lks_error *err) {
    lks_shelf *pages = &session->shelves[LKS_PAGES], *checkpoints = &session->shelves[LKS_CHECKPOINTS];
    lks_layer_info before = state_of(session, (lks_layer_range){0, layers.first}),
                   own = state_of(session, layers);
    lks_drafter_facts drafter = session->sizes.has_drafter ? session->drafter_facts : (lks_drafter_facts){0};
    pages->offset = before.page_bytes;
    pages->own_bytes = own.page_bytes + drafter.page_bytes;
    checkpoints->offset = before.checkpoint_bytes;
    checkpoints->own_bytes = own.checkpoint_bytes + drafter.checkpoint_bytes;
    lks_state_room room = {
        .seat_bytes = own.seat_bytes + drafter.seat_bytes,
        .n_seats = session->sizes.n_seats,
        .arena = first_slot(session, checkpoints),
        .checkpoint_bytes = stride_of(session, checkpoints),
        .n_checkpoints = lks_session_slots(session, LKS_CHECKPOINTS),
    };
    const lks_backend *backend = session->backend;
    lks_fault fault = {0};
    return (backend->attach_pages(session->device, first_slot(session, pages), stride_of(session, pages),
                                  lks_session_slots(session, LKS_PAGES), &fault) &&
            (room.seat_bytes == 0 || backend->attach_state(session->device, &room, &fault))) ||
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
        .expert_cache = session->sizes.expert_cache,
        .expert_ram = session->sizes.expert_ram,
        .threads = session->threads,
    };
    if (!lks_model_load(session->model, session->device, &options, err))
        return false;
    session->loaded = lks_model_loaded_digest(session->model);
    lks_layer_info own = state_of(session, layers);
    lks_drafter_place place = {
        .device = session->device,
        .capacity = session->capacity,
        .threads = session->threads,
        .page_offset = own.page_bytes,
        .seat_offset = own.seat_bytes,
        .checkpoint_offset = own.checkpoint_bytes,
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
    session->context = sizes->context;
    session->has_first = layers.first == 0;
    session->has_last = layers.count > 0 && layers.first + layers.count == n_layers;
    if (sizes->has_drafter && (!session->drafter || (layers.count > 0 && !session->has_last)))
        return lks_fail(
            err, LKS_EFORMAT,
            "damaged message: a drafter must have been opened, and goes with the last layer or with none");
    if (!lks_session_works(session))
        return load_weights(session, layers, err);
    if (!map_arena(session, err) || !reserve_scratch(session, err) || !load_weights(session, layers, err) ||
        !attach_state(session, layers, err))
        return false;
    session->backend->describe(session->device, &session->info);
    return true;
}

void lks_session_close(lks_session *session) {
    lks_drafter_close(session->drafter);
    if (session->backend)
        session->backend->close(session->device);
    lks_model_close(session->model);
    for (size_t i = 0; i < LKS_COUNT(session->shelves); i++)
        lks_arena_unmap(&session->shelves[i].view);
    lks_arena_unmap(&session->handoffs);
    *session = (lks_session){0};
}
