#include "worker/model/upload.h"

#include "worker/model/chunk.h"
#include "worker/model/crew.h"

typedef struct {
    lks_weights *weights;
    const lks_source *source;
    const lks_backend *backend;
    lks_device *device;
    const lks_model_load_options *options;
    uint64_t done_bytes, total_bytes;
    lks_crew crew;
    lks_chunk chunks[2]; /* the crew reads one while the device takes the other */
    lks_buffer vector;
} uploader;

bool lks_upload_fault(const lks_source *source, const char *what, const lks_fault *fault, lks_error *err) {
    lks_code code = fault->status == LKS_STATUS_NO_MEMORY     ? LKS_ENOMEM
                    : fault->status == LKS_STATUS_UNSUPPORTED ? LKS_EUNSUPPORTED
                                                              : LKS_EDEVICE;
    return lks_fail(err, code, "%s: cannot load %s: %s", source->path.text, what, fault->text);
}

static bool advance(uploader *up, uint64_t bytes, lks_error *err) {
    const lks_model_load_options *options = up->options;
    up->done_bytes += bytes;
    return !options->progress ||
           options->progress(options->progress_context, up->done_bytes, up->total_bytes) ||
           lks_fail(err, LKS_ECANCELLED, "loading %s was cancelled", up->source->path.text);
}

static bool start_reading(uploader *up, lks_chunk *chunk, const lks_weight *weight, size_t first_row,
                          lks_error *err) {
    if (!lks_chunk_plan(chunk, up->source, weight, first_row, err))
        return false;
    lks_crew_start(&up->crew, lks_chunk_read_slice, chunk, chunk->n_slices);
    return true;
}

static bool allocate(uploader *up, const lks_weight *weight, void **target, lks_error *err) {
    const lks_backend *backend = up->backend;
    uint32_t rows = weight->parts->rows;
    lks_fault fault;
    if (weight->bank)
        *weight->bank = *target =
            backend->bank(up->device, weight->type, weight->n_parts, rows, weight->cols, &fault);
    else if (weight->is_table && backend->table)
        *weight->matrix = *target =
            backend->table(up->device, weight->type, rows, weight->cols, weight->is_tied, &fault);
    else
        *weight->matrix = *target = backend->matrix(up->device, weight->type, rows, weight->cols, &fault);
    return *target || lks_upload_fault(up->source, weight->parts->tensor->name, &fault, err);
}

static bool write_chunk(uploader *up, void *target, const lks_chunk *chunk, lks_error *err) {
    const lks_weight *weight = chunk->weight;
    const void *rows = chunk->converted;
    lks_fault fault;
    bool ok = weight->bank ? up->backend->write_bank_rows(up->device, target, chunk->first_row, chunk->n_rows,
                                                          rows, &fault)
                           : up->backend->write_rows(up->device, target, (uint32_t)chunk->first_row,
                                                     (uint32_t)chunk->n_rows, rows, &fault);
    return ok ? advance(up, chunk->n_rows * lks_stored_row_bytes(weight), err)
              : lks_upload_fault(up->source, weight->parts->tensor->name, &fault, err);
}

static bool upload_rows(uploader *up, const lks_weight *weight, lks_error *err) {
    size_t rows = lks_weight_rows(weight);
    void *target;
    bool ok = start_reading(up, &up->chunks[0], weight, 0, err) && allocate(up, weight, &target, err);
    for (size_t turn = 0, end = 0; ok && end < rows; turn ^= 1) {
        lks_chunk *chunk = &up->chunks[turn];
        end += chunk->n_rows;
        lks_crew_finish(&up->crew);
        ok = lks_chunk_finish(chunk, &up->weights->digest, err) &&
             (end == rows || start_reading(up, &up->chunks[turn ^ 1], weight, end, err)) &&
             write_chunk(up, target, chunk, err);
    }
    lks_crew_finish(&up->crew);
    return ok;
}

static uint64_t stored_bytes(const lks_weight *weight) {
    if (!weight->vector)
        return lks_weight_rows(weight) * lks_stored_row_bytes(weight);
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < weight->n_parts; i++)
        bytes += weight->parts[i].tensor->bytes;
    return bytes;
}

static bool upload_vector(uploader *up, const lks_weight *weight, lks_error *err) {
    const char *name = weight->parts[0].tensor->name;
    size_t count = lks_weight_rows(weight);
    lks_buffer_truncate(&up->vector, 0);
    float *values = (float *)lks_buffer_extend(&up->vector, count * sizeof *values);
    lks_fault fault;
    if (!values)
        return lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", name);
    if (!lks_read_vector(up->weights, weight, values, err))
        return false;
    if (!(*weight->vector = up->backend->floats(up->device, count, values, &fault)))
        return lks_upload_fault(up->source, name, &fault, err);
    return advance(up, stored_bytes(weight), err);
}

bool lks_upload_weights(lks_weights *weights, const lks_backend *backend, lks_device *device,
                        const lks_model_load_options *options, lks_error *err) {
    uploader up = {
        .weights = weights,
        .source = weights->source,
        .backend = backend,
        .device = device,
        .options = options,
        .crew = LKS_CREW_OF(lks_crew_size(options->threads)),
    };
    for (size_t i = 0; i < weights->count; i++)
        up.total_bytes += stored_bytes(&weights->items[i]);
    for (size_t i = 0; backend->lend_memory && i < LKS_COUNT(up.chunks); i++)
        up.chunks[i].lent = backend->lend_memory(LKS_CHUNK_BYTES);
    bool ok = true;
    for (size_t i = 0; ok && i < weights->count; i++)
        ok = (weights->items[i].vector ? upload_vector : upload_rows)(&up, &weights->items[i], err);
    lks_crew_dismiss(&up.crew);
    for (size_t i = 0; i < LKS_COUNT(up.chunks); i++) {
        if (up.chunks[i].lent)
            backend->take_back(up.chunks[i].lent);
        lks_chunk_free(&up.chunks[i]);
    }
    lks_buffer_free(&up.vector);
    return ok;
}
