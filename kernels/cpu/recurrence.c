/* Gated DeltaNet. Threads share out rows before and after the recurrence, and values within it. */
#include "kernels/cpu/device.h"

typedef struct {
    const lks_device *device;
    lks_recurrent_plan plan;
} recurring;

static float *work_row(const recurring *job, size_t row) {
    return job->plan.op.work + row * job->plan.sizes.row_cols;
}

static const float *projected_gates(const recurring *job, size_t row) {
    return job->plan.op.projected + row * job->plan.sizes.row_cols + job->plan.sizes.conv_cols;
}

static void mix_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const recurring *job = context;
    const lks_recurrence *op = &job->plan.op;
    const lks_recurrent_sizes *sizes = &job->plan.sizes;
    const lks_recurrent_shape shape = op->shape;
    const lks_cpu_kernels *kernels = job->device->kernels;
    for (size_t row = begin; row < end; row++) {
        const lks_ring_view raw = lks_cpu_view_ring(job->device, &job->plan.rings[LKS_RAW_RING], row);
        const uint32_t position = job->device->places[row].position;
        const float *taps[LKS_MAX_CONV_TAPS], *logits = projected_gates(job, row) + sizes->value_cols;
        for (uint32_t back = 0; back < shape.conv_taps; back++)
            taps[shape.conv_taps - 1 - back] = back <= position ? lks_ring_row(&raw, position - back) : NULL;
        float *y = work_row(job, row), *decays = y + sizes->conv_cols, *strengths = decays + shape.n_heads;
        kernels->convolve(y, taps, op->conv, shape.conv_taps, sizes->conv_cols);
        for (uint32_t head = 0; head < 2 * shape.n_key_heads; head++, y += shape.key_dim) {
            const float gain =
                lks_unit_gain(kernels->dot(y, y, shape.key_dim), head < shape.n_key_heads, shape.key_dim);
            for (size_t i = 0; i < shape.key_dim; i++)
                y[i] *= gain;
        }
        for (size_t h = 0; h < shape.n_heads; h++) {
            decays[h] = lks_recurrent_decay(op->rates[h], logits[shape.n_heads + h], op->step_biases[h]);
            strengths[h] = lks_sigmoid(logits[h]);
        }
    }
}

static uint8_t *seat_of(const recurring *job, const lks_span *span) {
    return job->device->seats + span->state.seat * job->device->state.seat_bytes + job->plan.op.seat_offset;
}

static uint8_t *checkpoint_at(const recurring *job, uint32_t slot) {
    const lks_state_room *room = &job->device->state;
    return (uint8_t *)room->arena + slot * room->checkpoint_bytes + job->plan.op.checkpoint_offset;
}

static uint32_t *seat_position(const recurring *job, const lks_span *span) {
    return (uint32_t *)(void *)(seat_of(job, span) + job->plan.sizes.position_at);
}

static uint32_t first_to_run(const recurring *job, const lks_span *span) {
    return span->position == 0 || span->state.restores ? span->position : *seat_position(job, span);
}

static uint32_t certain_end(const lks_span *span) {
    return span->position + span->n_rows - span->state.n_guessed;
}

static void run_span(const recurring *job, size_t first_row, uint32_t head, size_t first_value) {
    const lks_recurrent_shape shape = job->plan.op.shape;
    const lks_recurrent_sizes *sizes = &job->plan.sizes;
    const lks_span *span = job->device->places[first_row].span;
    const lks_ring_view mixed = lks_cpu_view_ring(job->device, &job->plan.rings[LKS_MIXED_RING], first_row);
    const size_t n_values = lks_min_size(LKS_RECURRENT_VALUES, shape.value_dim - first_value);
    const size_t value_at = (size_t)head * shape.value_dim + first_value;
    const size_t key_at = (size_t)lks_key_head_of(shape, head) * shape.key_dim;
    const size_t offset = value_at * shape.key_dim * sizeof(float),
                 bytes = n_values * shape.key_dim * sizeof(float);
    uint8_t *seat = seat_of(job, span) + offset;
    _Alignas(64) float matrix[LKS_RECURRENT_VALUES * LKS_MAX_RECURRENT_DIM];
    if (span->position == 0)
        memset(matrix, 0, bytes);
    else
        memcpy(matrix, span->state.restores ? checkpoint_at(job, span->state.from) + offset : seat, bytes);
    for (uint32_t at = first_to_run(job, span); at < span->position + span->n_rows; at++) {
        const float *keys = lks_ring_row(&mixed, at), *values = keys + sizes->key_cols;
        const float *decays = values + sizes->value_cols;
        lks_delta_row row = {.key = keys + key_at,
                             .values = values + value_at,
                             .decay = decays[head],
                             .strength = decays[shape.n_heads + head]};
        if (at >= span->position) {
            float *work = work_row(job, first_row + at - span->position);
            row.query = work + key_at;
            row.outputs = work + sizes->key_cols + sizes->mixed_cols + value_at;
        }
        job->device->kernels->advance_matrix(matrix, n_values, shape.key_dim, &row);
        if (at + 1 == certain_end(span))
            memcpy(seat, matrix, bytes);
        if (at + 1 == span->state.save_at)
            memcpy(checkpoint_at(job, span->state.to) + offset, matrix, bytes);
    }
}

static uint32_t pieces_per_head(lks_recurrent_shape shape) {
    return (shape.value_dim + LKS_RECURRENT_VALUES - 1) / LKS_RECURRENT_VALUES;
}

/* An item is some values of a head in every span, so all items cost the same. */
static void run_pieces(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const recurring *job = context;
    const uint32_t pieces = pieces_per_head(job->plan.op.shape);
    for (uint32_t item = begin; item < end; item++)
        for (size_t row = 0; row < job->device->step->n_rows; row += job->device->places[row].span->n_rows)
            run_span(job, row, item / pieces, (size_t)(item % pieces) * LKS_RECURRENT_VALUES);
}

static void gate_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const recurring *job = context;
    const lks_recurrence *op = &job->plan.op;
    const lks_recurrent_sizes *sizes = &job->plan.sizes;
    const lks_cpu_kernels *kernels = job->device->kernels;
    for (size_t row = begin; row < end; row++) {
        const float *outputs = work_row(job, row) + sizes->key_cols + sizes->mixed_cols;
        for (size_t col = 0, dim = op->shape.value_dim; col < sizes->value_cols; col += dim) {
            float normalized[LKS_MAX_RECURRENT_DIM];
            kernels->rms_norm(normalized, outputs + col, op->norm, dim, op->norm_eps);
            kernels->swiglu(lks_operand_row(job->device, row) + col, projected_gates(job, row) + col,
                            normalized, dim, 0.0f);
        }
    }
}

static bool check_spans(lks_device *device, const recurring *job) {
    if (job->plan.op.seat_offset + job->plan.sizes.seat_bytes > device->state.seat_bytes)
        return lks_cpu_fail(device, "a recurrence does not fit a %zu-byte seat", device->state.seat_bytes);
    if (!lks_cpu_check_ring(device, &job->plan.rings[LKS_RAW_RING], 0))
        return false;
    for (const lks_span *span = device->step->spans; span < device->step->spans + device->step->n_spans;
         span++) {
        if (span->n_rows == 0)
            continue;
        if (!lks_guesses_fit(span->n_rows, span->state))
            return lks_cpu_fail(device, "a span of %u rows cannot have %u guesses", span->n_rows,
                                span->state.n_guessed);
        if (span->position - first_to_run(job, span) > LKS_MAX_TAKEN_BACK)
            return lks_cpu_fail(device, "a span is at position %u, but its seat is at %u", span->position,
                                first_to_run(job, span));
    }
    return true;
}

void lks_cpu_recur(lks_device *device, const lks_recurrence *recurrence) {
    const lks_step *step = device->step;
    const lks_recurrent_shape shape = recurrence->shape;
    if (!lks_is_recurrent_shape(shape)) {
        lks_cpu_fail(device, "a recurrence has an impossible shape");
        return;
    }
    const recurring job = {device, lks_plan_recurrence(recurrence)};
    const lks_recurrent_sizes *sizes = &job.plan.sizes;
    if (!lks_cpu_begin_operand(device, step->n_rows, sizes->value_cols) || !check_spans(device, &job))
        return;
    const size_t piece_cost = (size_t)step->n_rows * LKS_RECURRENT_VALUES * shape.key_dim;
    lks_cpu_parallel(device, (lks_loop){mix_rows, &job, step->n_rows, (size_t)4 * sizes->conv_cols, 0});
    lks_cpu_parallel(device,
                     (lks_loop){run_pieces, &job, shape.n_heads * pieces_per_head(shape), piece_cost, 0});
    lks_cpu_parallel(device, (lks_loop){gate_rows, &job, step->n_rows, (size_t)3 * sizes->value_cols, 0});
    lks_cpu_keep_rows(device, job.plan.rings, LKS_RECURRENT_RINGS);
    for (const lks_span *span = step->spans; span < step->spans + step->n_spans; span++)
        if (span->n_rows > 0)
            *seat_position(&job, span) = certain_end(span);
}
