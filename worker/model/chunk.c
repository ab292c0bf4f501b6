#include "worker/model/chunk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/quant/quantize.h"
#include "worker/format/identity.h"
#include "worker/format/scaled.h"

/* Part of the digest's definition. */
#define MIN_SLICE_BYTES (256u << 10) /* less is not worth a thread */

#define PIECE_WEIGHTS 1024 /* whole blocks of every type */

/* Where the file keeps the row that the kernels want at `row`. */
static size_t stored_row(size_t row, uint32_t paired_head_dim) {
    if (paired_head_dim == 0)
        return row;
    size_t within = row % paired_head_dim, half = paired_head_dim / 2;
    return row - within + within % half * 2 + within / half;
}

/* Kernels saturate some NaNs and spread others, so a damaged weight would give nonsense and no error. */
static bool check_finite(const lks_source *source, const lks_weight_part *part, size_t first_row,
                         size_t n_rows, size_t cols, const char *rows, lks_error *err) {
    if (lks_row_is_finite(part->type, rows, n_rows * cols))
        return true;
    size_t row = 0;
    while (row + 1 < n_rows &&
           lks_row_is_finite(part->type, rows + row * lks_row_bytes(part->type, cols), cols))
        row++;
    return lks_fail(err, LKS_EFORMAT, "%s is damaged: row %zu of tensor %s holds a NaN or an infinity",
                    source->files[part->tensor->file].path, first_row + row, part->tensor->name);
}

static void widen_vector(const lks_weight_part *part, const char *stored, float *out) {
    if (part->tensor->type) {
        lks_row_to_f32(part->type, stored, part->rows, out);
        return;
    }
    for (size_t i = 0; i < part->rows; i++)
        out[i] = part->tensor->raw == LKS_RAW_I32 ? (float)((const int32_t *)(const void *)stored)[i]
                                                  : (float)((const int64_t *)(const void *)stored)[i];
}

static float changed(float value, lks_vector_change change) {
    return change == LKS_PLUS_ONE      ? value + 1.0f
           : change == LKS_NEGATED_EXP ? -lks_exp2(value * LKS_LOG2E)
                                       : value;
}

/* Kernels use them as indices. */
static bool check_choices(const lks_source *source, const lks_weight *weight, const float *values,
                          lks_error *err) {
    const lks_tensor *tensor = weight->parts->tensor;
    for (size_t i = 0; weight->n_choices > 0 && i < weight->parts->rows; i++)
        if (values[i] < 0 || values[i] >= (float)weight->n_choices || values[i] != floorf(values[i]))
            return lks_fail(err, LKS_EFORMAT,
                            "%s is damaged: tensor %s sends token %zu to expert %g, but there are %u experts",
                            source->files[tensor->file].path, tensor->name,
                            (size_t)(i / weight->rows_per_token), values[i], weight->n_choices);
    return true;
}

bool lks_read_vector(lks_weights *weights, const lks_weight *weight, float *out, lks_error *err) {
    const lks_source *source = weights->source;
    bool ok = true;
    for (const lks_weight_part *part = weight->parts; ok && part < weight->parts + weight->n_parts; part++) {
        const lks_tensor *tensor = part->tensor;
        char *stored = malloc(tensor->bytes);
        float *widened = calloc(part->rows, sizeof *widened);
        ok =
            ((stored && widened) || lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", tensor->name)) &&
            lks_file_read(&source->files[tensor->file], tensor->offset, stored, tensor->bytes, err) &&
            (!tensor->type || check_finite(source, part, 0, 1, part->rows, stored, err));
        if (ok) {
            widen_vector(part, stored, widened);
            lks_digest_chain(&weights->digest, lks_hash_bytes(widened, part->rows * sizeof *widened, 0));
            ok = check_choices(source, weight, widened, err);
        }
        for (uint32_t i = 0; ok && i < part->rows; i++)
            *out++ = changed(widened[stored_row(i, part->paired_head_dim)], part->change);
        free(stored);
        free(widened);
    }
    return ok;
}

size_t lks_stored_row_bytes(const lks_weight *weight) {
    return lks_row_bytes(weight->parts->type, weight->stored_cols);
}

static bool converts(const lks_weight *weight) {
    return weight->type != weight->parts->type || weight->parts->paired_head_dim ||
           weight->cols != weight->stored_cols;
}

/* Whole steps of the back end, and whole heads. */
static size_t rows_per_chunk(size_t row_bytes, uint32_t paired_head_dim) {
    size_t step = LKS_MATRIX_ROW_STEP;
    while (paired_head_dim && step % paired_head_dim != 0)
        step += LKS_MATRIX_ROW_STEP;
    return MAX(LKS_CHUNK_BYTES / row_bytes / step, 1) * step;
}

static bool make_room(lks_buffer *buffer, size_t size) {
    return buffer->size >= size || lks_buffer_extend(buffer, size - buffer->size);
}

/* The disk works on what follows, in this tensor or the next, while this chunk is dealt with. */
static void prefetch_after(const lks_chunk *chunk) {
    const lks_weight *weight = chunk->weight;
    size_t last = chunk->first_row + chunk->n_rows - 1;
    const lks_weight_part *part = &weight->parts[last / weight->parts->rows];
    if (!part->scales)
        lks_file_prefetch(&chunk->source->files[part->tensor->file],
                          part->tensor->offset +
                              (part->first_row + last % part->rows + 1) * lks_stored_row_bytes(weight),
                          LKS_CHUNK_BYTES);
}

bool lks_chunk_plan(lks_chunk *chunk, const lks_source *source, const lks_weight *weight, size_t first_row,
                    lks_error *err) {
    size_t from_bytes = lks_stored_row_bytes(weight), to_bytes = lks_row_bytes(weight->type, weight->cols);
    uint32_t head = weight->parts->paired_head_dim, unit = MAX(head, 1);
    size_t n_rows = MIN(rows_per_chunk(MAX(from_bytes, to_bytes), head), lks_weight_rows(weight) - first_row);
    size_t most_slices = MIN(LKS_CHUNK_SLICES, n_rows * from_bytes / MIN_SLICE_BYTES + 1);
    chunk->source = source;
    chunk->weight = weight;
    chunk->first_row = first_row;
    chunk->n_rows = n_rows;
    chunk->slice_rows = howmany(n_rows / unit, most_slices) * unit;
    chunk->n_slices = (uint32_t)howmany(n_rows, chunk->slice_rows);
    bool borrows = chunk->lent && n_rows * to_bytes <= LKS_CHUNK_BYTES;
    if ((!borrows && !make_room(&chunk->own[0], n_rows * to_bytes)) ||
        (converts(weight) && !make_room(&chunk->own[1], n_rows * from_bytes)))
        return lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", weight->parts->tensor->name);
    chunk->converted = borrows ? chunk->lent : chunk->own[0].data;
    chunk->stored = converts(weight) ? chunk->own[1].data : chunk->converted;
    return true;
}

static bool narrow(lks_type to, const float *values, size_t count, char *out) {
    if (to == LKS_TYPE_F32)
        memcpy(out, values, count * sizeof *values);
    else if (to == LKS_TYPE_BF16)
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)(void *)out)[i] = lks_f32_to_bf16(values[i]);
    else
        return lks_quantize_row(to, values, count, out);
    return true;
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
        if (!narrow(to, piece, count, out + lks_row_bytes(to, at)))
            return false;
    }
    return true;
}

/* Rows that lie in one part: whole heads, if heads are reordered. */
typedef struct {
    const lks_source *source;
    const lks_weight *weight;
    size_t first_row, n_rows;
    char *stored, *converted;
    lks_direct *direct;
    bool is_known_finite;
} row_run;

static bool read_run(const row_run *run, lks_error *err) {
    const lks_weight *weight = run->weight;
    const lks_weight_part *part = &weight->parts[run->first_row / weight->parts->rows];
    const lks_tensor *tensor = part->tensor;
    const lks_file *file = &run->source->files[tensor->file];
    size_t first = part->first_row + run->first_row % part->rows, n_rows = run->n_rows;
    size_t from_bytes = lks_stored_row_bytes(weight), to_bytes = lks_row_bytes(weight->type, weight->cols);
    bool ok = (part->scales ? lks_read_scaled_rows(run->direct, run->source, tensor, part->scales, first,
                                                   n_rows, run->stored, err)
                            : lks_direct_read(run->direct, file, tensor->offset + first * from_bytes,
                                              run->stored, n_rows * from_bytes, err)) &&
              (run->is_known_finite ||
               check_finite(run->source, part, first, n_rows, weight->stored_cols, run->stored, err));
    const char *columns = run->stored + lks_row_bytes(part->type, weight->first_col);
    for (size_t row = 0; ok && converts(weight) && row < n_rows; row++) {
        size_t from = stored_row(row, part->paired_head_dim);
        ok = convert_row(part->type, columns + from * from_bytes, weight->type,
                         run->converted + row * to_bytes, weight->cols) ||
             lks_fail(err, LKS_EFORMAT,
                      "%s: cannot quantize tensor %s: row %zu holds a value too large for its scale",
                      file->path, tensor->name, first + from);
    }
    return ok;
}

bool lks_read_expert(lks_expert_reader *reader, const lks_weight *bank, uint32_t expert, bool is_known_finite,
                     char *out, lks_error *err) {
    size_t rows = bank->parts->rows, from_bytes = lks_stored_row_bytes(bank),
           to_bytes = lks_row_bytes(bank->type, bank->cols);
    size_t run_rows = MIN(MAX(LKS_DIRECT_BYTES / from_bytes, 1), rows);
    if (converts(bank) && !make_room(&reader->stored, run_rows * from_bytes))
        return lks_fail(err, LKS_ENOMEM, "no memory to read tensor %s", bank->parts[expert].tensor->name);
    for (size_t row = 0; row < rows; row += run_rows) {
        row_run run = {reader->source,           bank,
                       expert * rows + row,      MIN(run_rows, rows - row),
                       .direct = reader->direct, .is_known_finite = is_known_finite};
        run.converted = out + row * to_bytes;
        run.stored = converts(bank) ? reader->stored.data : run.converted;
        if (!read_run(&run, err))
            return false;
    }
    return true;
}

void lks_chunk_read_slice(void *argument, uint32_t slice) {
    lks_chunk *chunk = argument;
    const lks_weight *weight = chunk->weight;
    size_t first = slice * chunk->slice_rows, end = MIN(first + chunk->slice_rows, chunk->n_rows);
    size_t part_rows = weight->parts->rows, row_bytes = lks_stored_row_bytes(weight);
    chunk->slices[slice].err.code = LKS_OK;
    for (size_t at = first, count; at < end; at += count) {
        count = MIN(end - at, part_rows - (chunk->first_row + at) % part_rows);
        row_run run = {chunk->source, weight, chunk->first_row + at, count,
                       .stored = chunk->stored + at * row_bytes};
        if (converts(weight))
            run.converted = chunk->converted + at * lks_row_bytes(weight->type, weight->cols);
        if (!read_run(&run, &chunk->slices[slice].err))
            return;
    }
    /* A bank's rows are too many and too short to hash one by one. */
    size_t step = weight->bank ? end - first : 1;
    lks_digest sum = {0};
    for (size_t at = first; at < end; at += step)
        lks_digest_add(
            &sum, lks_hash_bytes(chunk->stored + at * row_bytes, step * row_bytes, chunk->first_row + at));
    chunk->slices[slice].digest = sum;
    if (end == chunk->n_rows)
        prefetch_after(chunk);
}

bool lks_chunk_finish(const lks_chunk *chunk, lks_digest *digest, lks_error *err) {
    lks_type types[] = {chunk->weight->parts->type, chunk->weight->type};
    lks_digest sum = lks_hash_bytes(types, sizeof types, 0);
    for (uint32_t i = 0; i < chunk->n_slices; i++) {
        if (chunk->slices[i].err.code != LKS_OK)
            return lks_fail(err, chunk->slices[i].err.code, "%s", chunk->slices[i].err.text);
        lks_digest_add(&sum, chunk->slices[i].digest);
    }
    lks_digest_chain(digest, sum);
    return true;
}

void lks_chunk_free(lks_chunk *chunk) {
    lks_buffer_free(&chunk->own[0]);
    lks_buffer_free(&chunk->own[1]);
}
