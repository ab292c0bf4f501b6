#include "worker/model/upload.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/quant/quantize.h"
#include "worker/format/identity.h"

#define CHUNK_BYTES (16u << 20)
#define MIN_SLICE_BYTES (256u << 10) /* less is not worth a thread */
#define MAX_THREADS 32
#define PIECE_WEIGHTS 1024 /* whole blocks of every type */

typedef struct {
    lks_weights *weights;
    const lks_source *source;
    const lks_backend *backend;
    lks_device *device;
    const lks_model_load_options *options;
    uint32_t threads;
    uint64_t done_bytes, total_bytes;
    lks_buffer stored, converted; /* one chunk, as the file has it and as the device takes it */
} uploader;

/* The rows of a chunk that one thread reads and converts: whole heads, if heads are reordered. */
typedef struct {
    const lks_file *file;
    const lks_weight *weight;
    uint32_t first_row, n_rows;
    char *stored, *converted; /* converted is NULL if the rows go to the device as they are */
    lks_digest rows;          /* a sum, so that the way they were shared out does not show */
    lks_error err;
} slice;

uint32_t lks_weight_rows(const lks_weight *weight) {
    uint32_t rows = 0;
    for (uint32_t i = 0; i < weight->n_parts; i++)
        rows += weight->parts[i].rows;
    return rows;
}

bool lks_upload_fault(const lks_source *source, const char *what, const lks_fault *fault, lks_error *err) {
    lks_code code = fault->status == LKS_STATUS_NO_MEMORY     ? LKS_ENOMEM
                    : fault->status == LKS_STATUS_UNSUPPORTED ? LKS_EUNSUPPORTED
                                                              : LKS_EDEVICE;
    return lks_fail(err, code, "%s: cannot load %s: %s", source->path.text, what, fault->text);
}

/* Where the file keeps the row that the kernels want at `row`. */
static size_t stored_row(uint32_t row, uint32_t paired_head_dim) {
    if (paired_head_dim == 0)
        return row;
    uint32_t within = row % paired_head_dim, half = paired_head_dim / 2;
    return row - within + within % half * 2 + within / half;
}

/* Kernels saturate some NaNs and spread others, so a damaged weight would give nonsense and no error. */
static bool check_finite(const lks_file *file, const lks_tensor *tensor, size_t index, const void *row,
                         size_t cols, lks_error *err) {
    return lks_row_is_finite(tensor->type->type, row, cols) ||
           lks_fail(err, LKS_EFORMAT, "%s is damaged: row %zu of tensor %s holds a NaN or an infinity",
                    file->path, index, tensor->name);
}

bool lks_read_vector(lks_weights *weights, const lks_weight *weight, float *out, lks_error *err) {
    bool ok = true;
    for (uint32_t p = 0; ok && p < weight->n_parts; p++) {
        const lks_tensor *tensor = weight->parts[p].tensor;
        uint32_t rows = weight->parts[p].rows;
        float *widened = malloc(rows * sizeof *widened + tensor->bytes);
        if (!widened)
            return lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", tensor->name);
        const lks_file *file = &weights->source->files[tensor->file];
        ok = lks_file_read(file, tensor->offset, widened + rows, tensor->bytes, err) &&
             check_finite(file, tensor, 0, widened + rows, rows, err);
        if (ok) {
            lks_row_to_f32(tensor->type->type, widened + rows, rows, widened);
            lks_digest_chain(&weights->digest, lks_hash_bytes(widened, rows * sizeof *widened, 0));
        }
        for (uint32_t i = 0; ok && i < rows; i++)
            *out++ = widened[stored_row(i, weight->parts[p].paired_head_dim)];
        free(widened);
    }
    return ok;
}

static bool convert_row(lks_type from, const char *row, lks_type to, char *out, size_t cols) {
    if (from == to) {
        memcpy(out, row, lks_row_bytes(to, cols));
        return true;
    }
    float piece[PIECE_WEIGHTS];
    for (size_t at = 0; at < cols; at += PIECE_WEIGHTS) {
        size_t count = MIN(cols - at, PIECE_WEIGHTS);
        lks_row_to_f32(from, row + lks_row_bytes(from, at), count, piece);
        if (!lks_quantize_row(to, piece, count, out + lks_row_bytes(to, at)))
            return false;
    }
    return true;
}

static void *fill_slice(void *argument) {
    slice *job = argument;
    const lks_weight *weight = job->weight;
    const lks_tensor *tensor = weight->parts[0].tensor;
    size_t from_bytes = lks_row_bytes(tensor->type->type, weight->cols);
    size_t to_bytes = lks_row_bytes(weight->type, weight->cols);
    bool ok = lks_file_read(job->file, tensor->offset + job->first_row * from_bytes, job->stored,
                            job->n_rows * from_bytes, &job->err);
    for (size_t row = 0; ok && row < job->n_rows; row++) {
        const char *stored = job->stored + row * from_bytes;
        ok = check_finite(job->file, tensor, job->first_row + row, stored, weight->cols, &job->err);
        lks_digest_add(&job->rows, lks_hash_bytes(stored, from_bytes, job->first_row + row));
    }
    for (uint32_t row = 0; ok && job->converted && row < job->n_rows; row++) {
        size_t from = stored_row(row, weight->parts[0].paired_head_dim);
        ok = convert_row(tensor->type->type, job->stored + from * from_bytes, weight->type,
                         job->converted + row * to_bytes, weight->cols) ||
             lks_fail(&job->err, LKS_EFORMAT,
                      "%s: cannot quantize tensor %s: row %zu holds a value too large for its scale",
                      job->file->path, tensor->name, job->first_row + from);
    }
    return NULL;
}

static bool run_slices(slice *slices, uint32_t count, lks_error *err) {
    pthread_t threads[MAX_THREADS];
    uint32_t started = 0;
    while (started + 1 < count && pthread_create(&threads[started], NULL, fill_slice, &slices[started]) == 0)
        started++;
    for (uint32_t i = started; i < count; i++)
        fill_slice(&slices[i]);
    for (uint32_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    for (uint32_t i = 0; i < count; i++)
        if (slices[i].err.code != LKS_OK)
            return lks_fail(err, slices[i].err.code, "%s", slices[i].err.text);
    return true;
}

static char *room(lks_buffer *buffer, size_t size) {
    lks_buffer_truncate(buffer, 0);
    return lks_buffer_extend(buffer, size);
}

/* Returns the rows as the device takes them, or NULL. */
static const char *read_chunk(uploader *up, const lks_weight *weight, uint32_t first_row, uint32_t n_rows,
                              lks_error *err) {
    const lks_tensor *tensor = weight->parts[0].tensor;
    size_t from_bytes = lks_row_bytes(tensor->type->type, weight->cols);
    size_t to_bytes = lks_row_bytes(weight->type, weight->cols);
    bool converts = weight->type != tensor->type->type || weight->parts[0].paired_head_dim;
    char *stored = room(&up->stored, n_rows * from_bytes);
    char *converted = converts ? room(&up->converted, n_rows * to_bytes) : stored;
    if (!stored || !converted) {
        lks_error_set(err, LKS_ENOMEM, "no memory to read tensor %s", tensor->name);
        return NULL;
    }
    size_t threads = MIN(up->threads, n_rows * from_bytes / MIN_SLICE_BYTES + 1);
    uint32_t unit = MAX(weight->parts[0].paired_head_dim, 1), count = 0;
    uint32_t share = (uint32_t)howmany(n_rows / unit, threads) * unit;
    slice slices[MAX_THREADS];
    for (uint32_t row = 0; row < n_rows; row += share)
        slices[count++] = (slice){
            .file = &up->source->files[tensor->file],
            .weight = weight,
            .first_row = first_row + row,
            .n_rows = MIN(share, n_rows - row),
            .stored = stored + row * from_bytes,
            .converted = converts ? converted + row * to_bytes : NULL,
        };
    if (!run_slices(slices, count, err))
        return NULL;
    lks_digest chunk =
        lks_hash_bytes((lks_type[]){tensor->type->type, weight->type}, 2 * sizeof(lks_type), 0);
    for (uint32_t i = 0; i < count; i++)
        lks_digest_add(&chunk, slices[i].rows);
    lks_digest_chain(&up->weights->digest, chunk);
    return converted;
}

static bool advance(uploader *up, uint64_t bytes, lks_error *err) {
    const lks_model_load_options *options = up->options;
    up->done_bytes += bytes;
    return !options->progress ||
           options->progress(options->progress_context, up->done_bytes, up->total_bytes) ||
           lks_fail(err, LKS_ECANCELLED, "loading %s was cancelled", up->source->path.text);
}

/* Whole steps of the back end, and whole heads. */
static uint32_t rows_per_chunk(size_t row_bytes, uint32_t paired_head_dim) {
    uint32_t step = LKS_MATRIX_ROW_STEP;
    while (paired_head_dim && step % paired_head_dim != 0)
        step += LKS_MATRIX_ROW_STEP;
    return (uint32_t)MAX(CHUNK_BYTES / row_bytes / step, 1) * step;
}

static bool upload_matrix(uploader *up, const lks_weight *weight, lks_error *err) {
    const lks_tensor *tensor = weight->parts[0].tensor;
    size_t row_bytes = lks_row_bytes(tensor->type->type, weight->cols);
    uint32_t rows = weight->parts[0].rows,
             chunk = rows_per_chunk(row_bytes, weight->parts[0].paired_head_dim);
    lks_fault fault;
    lks_matrix *matrix = up->backend->matrix(up->device, weight->type, rows, weight->cols, &fault);
    if (!matrix)
        return lks_upload_fault(up->source, tensor->name, &fault, err);
    *weight->matrix = matrix;
    for (uint32_t row = 0; row < rows; row += chunk) {
        uint32_t count = MIN(chunk, rows - row);
        const char *data = read_chunk(up, weight, row, count, err);
        if (!data)
            return false;
        /* The disk works on what follows, in this tensor or the next, while the device takes this chunk. */
        lks_file_prefetch(&up->source->files[tensor->file], tensor->offset + (row + count) * row_bytes,
                          CHUNK_BYTES);
        if (!up->backend->write_rows(up->device, matrix, row, count, data, &fault))
            return lks_upload_fault(up->source, tensor->name, &fault, err);
        if (!advance(up, count * row_bytes, err))
            return false;
    }
    return true;
}

static uint64_t stored_bytes(const lks_weight *weight) {
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < weight->n_parts; i++)
        bytes += weight->parts[i].tensor->bytes;
    return bytes;
}

static bool upload_vector(uploader *up, const lks_weight *weight, lks_error *err) {
    const char *name = weight->parts[0].tensor->name;
    uint32_t count = lks_weight_rows(weight);
    float *values = (float *)room(&up->converted, count * sizeof *values);
    lks_fault fault;
    if (!values)
        return lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", name);
    if (!lks_read_vector(up->weights, weight, values, err))
        return false;
    if (!(*weight->vector = up->backend->floats(up->device, count, values, &fault)))
        return lks_upload_fault(up->source, name, &fault, err);
    return advance(up, stored_bytes(weight), err);
}

static uint32_t thread_count(uint32_t wanted) {
    cpu_set_t cpus;
    if (wanted == 0)
        wanted = sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? (uint32_t)CPU_COUNT(&cpus) : MAX_THREADS;
    return MAX(MIN(wanted, MAX_THREADS), 1);
}

bool lks_upload_weights(lks_weights *weights, const lks_backend *backend, lks_device *device,
                        const lks_model_load_options *options, lks_error *err) {
    uploader up = {
        .weights = weights,
        .source = weights->source,
        .backend = backend,
        .device = device,
        .options = options,
        .threads = thread_count(options->threads),
    };
    for (size_t i = 0; i < weights->count; i++)
        up.total_bytes += stored_bytes(&weights->items[i]);
    bool ok = true;
    for (size_t i = 0; ok && i < weights->count; i++)
        ok = (weights->items[i].matrix ? upload_matrix : upload_vector)(&up, &weights->items[i], err);
    lks_buffer_free(&up.stored);
    lks_buffer_free(&up.converted);
    return ok;
}
