/* Reads and writes the value of --worker: DEVICE[,layers=A-B|N|auto][,roles=prefill+draft+verify]. */
#include <inttypes.h>
#include <string.h>

#include "proto/option_table.h"

#define MAX_DEVICE_INDEX 1023
#define MAX_LAYER 65535

const lks_gpu_kind lks_gpu_kinds[LKS_GPU_KINDS] = {{"cuda", 0x10de}, {"hip", 0x1002}};

static const char *const role_names[] = {"prefill", "draft", "verify"}; /* by their bits in lks_role */

/* A piece of the flag's value. */
typedef struct {
    const char *start;
    int length;
} span;

static span span_until(const char *text, const char *stops) {
    return (span){text, (int)strcspn(text, stops)};
}

static const char *end_of(span piece) {
    return piece.start + piece.length;
}

static bool spells(span piece, const char *word) {
    return strlen(word) == (size_t)piece.length && memcmp(piece.start, word, strlen(word)) == 0;
}

static bool read_number(span piece, uint32_t most, uint32_t *number) {
    const char *end = NULL;
    uint64_t value = 0;
    bool ok = lks_read_whole(piece.start, &end, &value) && end == end_of(piece) && value <= most;
    *number = (uint32_t)value;
    return ok;
}

static bool read_device(span device, lks_worker_option *worker, lks_error *err) {
    span backend = span_until(device.start, ":,");
    bool is_cpu = spells(backend, "cpu"), is_known = is_cpu;
    for (size_t i = 0; i < LKS_GPU_KINDS; i++)
        is_known |= spells(backend, lks_gpu_kinds[i].backend);
    if (!is_known)
        return lks_fail(err, LKS_EINVAL, "there is no worker for '%.*s' devices; use cpu, cuda:N or hip:N",
                        backend.length, backend.start);
    memcpy(worker->backend, backend.start, (size_t)backend.length);
    return backend.length == device.length ||
           read_number(span_until(end_of(backend) + 1, ","), is_cpu ? 0 : MAX_DEVICE_INDEX, &worker->index) ||
           lks_fail(err, LKS_EINVAL, "a device is cpu, cuda:N or hip:N, with N from 0 to %d, not '%.*s'",
                    MAX_DEVICE_INDEX, device.length, device.start);
}

static bool read_layers(span value, lks_worker_option *worker, lks_error *err) {
    worker->layers = spells(value, "auto") ? LKS_LAYERS_AUTO : LKS_LAYERS_GIVEN;
    if (worker->layers == LKS_LAYERS_AUTO)
        return true;
    span first = span_until(value.start, "-,");
    span last = first.length == value.length ? first : span_until(end_of(first) + 1, ",");
    if (!read_number(first, MAX_LAYER, &worker->first_layer) ||
        !read_number(last, MAX_LAYER, &worker->last_layer))
        return lks_fail(err, LKS_EINVAL, "layers takes a range such as 0-15, one layer, or auto, not '%.*s'",
                        value.length, value.start);
    return worker->first_layer <= worker->last_layer ||
           lks_fail(err, LKS_EINVAL, "the range %.*s ends before it starts", value.length, value.start);
}

static bool read_roles(span value, lks_worker_option *worker, lks_error *err) {
    for (span name = span_until(value.start, "+,");; name = span_until(end_of(name) + 1, "+,")) {
        size_t bit = 0;
        while (bit < LKS_COUNT(role_names) && !spells(name, role_names[bit]))
            bit++;
        if (bit == LKS_COUNT(role_names))
            return lks_fail(err, LKS_EINVAL, "roles are prefill, draft and verify, joined by +, not '%.*s'",
                            name.length, name.start);
        worker->roles |= 1u << bit;
        if (*end_of(name) != '+')
            return true;
    }
}

static bool read_setting(span setting, lks_worker_option *worker, lks_error *err) {
    span name = span_until(setting.start, "=,");
    bool is_layers = spells(name, "layers");
    if (name.length == setting.length || (!is_layers && !spells(name, "roles")))
        return lks_fail(err, LKS_EINVAL,
                        "'%.*s' is not a setting; use layers=A-B|N|auto or roles=prefill+draft+verify",
                        setting.length, setting.start);
    if (is_layers ? worker->layers != LKS_LAYERS_ALL : worker->roles != 0)
        return lks_fail(err, LKS_EINVAL, "%.*s is given twice", name.length, name.start);
    span value = span_until(end_of(name) + 1, ",");
    return is_layers ? read_layers(value, worker, err) : read_roles(value, worker, err);
}

static bool read_worker(const char *text, lks_worker_option *worker, lks_error *err) {
    span piece = span_until(text, ",");
    if (!read_device(piece, worker, err))
        return false;
    while (*end_of(piece)) {
        piece = span_until(end_of(piece) + 1, ",");
        if (!read_setting(piece, worker, err))
            return false;
    }
    if (!worker->roles)
        worker->roles = LKS_ALL_ROLES;
    return worker->roles != LKS_ROLE_DRAFT || worker->layers == LKS_LAYERS_ALL ||
           lks_fail(err, LKS_EINVAL, "a worker that only drafts holds no layers");
}

bool lks_worker_list_add(lks_worker_list *list, const char *text, lks_error *err) {
    if (list->count == LKS_MAX_WORKERS)
        return lks_fail(err, LKS_EINVAL, "--worker is given more than %d times", LKS_MAX_WORKERS);
    lks_worker_option worker = {0};
    lks_error cause;
    if (!read_worker(text, &worker, &cause))
        return lks_fail(err, cause.code, "--worker %s: %s", text, cause.text);
    list->items[list->count++] = worker;
    return true;
}

lks_worker_text lks_device_as_text(const lks_worker_option *worker) {
    lks_worker_text device;
    snprintf(device.text, sizeof device.text, lks_is_gpu(worker) ? "%s:%" PRIu32 : "%s", worker->backend,
             worker->index);
    return device;
}

static void append(lks_worker_text *flag, const char *before, const char *word) {
    size_t used = strlen(flag->text);
    snprintf(flag->text + used, sizeof flag->text - used, "%s%s", before, word);
}

lks_worker_text lks_worker_as_text(const lks_worker_option *worker) {
    lks_worker_text flag = lks_device_as_text(worker);
    char range[24];
    snprintf(range, sizeof range, "%" PRIu32 "-%" PRIu32, worker->first_layer, worker->last_layer);
    if (worker->layers != LKS_LAYERS_ALL)
        append(&flag, ",layers=", worker->layers == LKS_LAYERS_AUTO ? "auto" : range);
    const char *before = ",roles=";
    for (size_t bit = 0; worker->roles != LKS_ALL_ROLES && bit < LKS_COUNT(role_names); bit++) {
        if (worker->roles >> bit & 1) {
            append(&flag, before, role_names[bit]);
            before = "+";
        }
    }
    return flag;
}
