/* Seats and checkpoints: the checks before a ring is read, and the operations that only move its rows. */
#include "kernels/cpu/device.h"

bool lks_cpu_attach_state(lks_device *device, const lks_state_room *room, lks_fault *fault) {
    size_t bytes = 0;
    if (!room->arena && room->n_checkpoints > 0 && room->checkpoint_bytes > 0)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "cpu: %u checkpoints were given without an arena",
                             room->n_checkpoints);
    if (room->seat_bytes % sizeof(float) != 0 || room->checkpoint_bytes % sizeof(float) != 0 ||
        __builtin_mul_overflow(room->seat_bytes, room->n_seats, &bytes))
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED,
                             "cpu: cannot hold %u seats of %zu bytes with checkpoints of %zu", room->n_seats,
                             room->seat_bytes, room->checkpoint_bytes);
    device->seats = lks_memory_take(&device->memory, bytes, fault);
    if (device->seats)
        device->state = *room;
    return device->seats != NULL;
}

static float *checkpoint_rows(const lks_device *device, const lks_ring *ring, uint32_t slot) {
    return (float *)((uint8_t *)device->state.arena + slot * device->state.checkpoint_bytes +
                     ring->checkpoint_offset);
}

lks_ring_view lks_cpu_view_ring(const lks_device *device, const lks_ring *ring, size_t row) {
    const lks_row_place place = device->places[row];
    const lks_span *span = place.span;
    return (lks_ring_view){
        .ring = ring,
        .fresh = {lks_columns_row(ring->fresh, row - (place.position - span->position)), ring->fresh.stride},
        .position = span->position,
        .saved = span->state.restores && ring->n_saved > 0 ? checkpoint_rows(device, ring, span->state.from)
                                                           : NULL,
        .seat = (float *)(device->seats + span->state.seat * device->state.seat_bytes + ring->seat_offset)};
}

static bool check_state(lks_device *device, const lks_span *span) {
    const lks_span_state *state = &span->state;
    const uint32_t n_checkpoints = device->state.n_checkpoints;
    if (state->seat >= device->state.n_seats)
        return lks_cpu_fail(device, "a step names seat %u of %u", state->seat, device->state.n_seats);
    if (state->restores && state->from >= n_checkpoints)
        return lks_cpu_fail(device, "a step restores checkpoint %u of %u", state->from, n_checkpoints);
    if (state->save_at && state->to >= n_checkpoints)
        return lks_cpu_fail(device, "a step saves checkpoint %u of %u", state->to, n_checkpoints);
    if (state->save_at &&
        (state->save_at <= span->position || state->save_at - span->position > span->n_rows))
        return lks_cpu_fail(device, "a span of %u rows at position %u cannot save position %u", span->n_rows,
                            span->position, state->save_at);
    return true;
}

bool lks_cpu_check_ring(lks_device *device, const lks_ring *ring, size_t width) {
    const size_t row_bytes = ring->width * sizeof(float);
    const size_t seat_end = ring->seat_offset + lks_ring_rows(ring->reach) * row_bytes;
    const size_t saved_end = ring->checkpoint_offset + ring->n_saved * row_bytes;
    if (ring->width < width)
        return lks_cpu_fail(device, "a ring's rows are %u words wide, need %zu", ring->width, width);
    if (ring->n_saved > ring->reach)
        return lks_cpu_fail(device, "a ring saves %u rows but reaches only %u", ring->n_saved, ring->reach);
    if (seat_end > device->state.seat_bytes)
        return lks_cpu_fail(device, "a ring ends at byte %zu of a %zu-byte seat", seat_end,
                            device->state.seat_bytes);
    if (device->state.n_checkpoints > 0 && saved_end > device->state.checkpoint_bytes)
        return lks_cpu_fail(device, "a ring ends at byte %zu of a %zu-byte checkpoint", saved_end,
                            device->state.checkpoint_bytes);
    for (uint32_t s = 0; s < device->step->n_spans; s++)
        if (device->step->spans[s].n_rows > 0 && !check_state(device, &device->step->spans[s]))
            return false;
    return !lks_cpu_failed(device);
}

bool lks_cpu_check_reach(lks_device *device, const lks_ring *ring, const lks_span *span, uint32_t first) {
    const uint32_t held = span->state.restores ? ring->n_saved : ring->reach;
    if (span->n_rows > 0 && first < lks_positions_back(span->position, held))
        return lks_cpu_fail(device, "a span at position %u reads position %u, but its %s holds %u rows",
                            span->position, first, span->state.restores ? "checkpoint" : "seat", held);
    return true;
}

typedef struct {
    const lks_device *device;
    const lks_ring *rings;
    uint32_t count;
    float *y;
} ring_job;

static void copy_previous(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const ring_job *job = context;
    const size_t width = job->rings->width;
    for (size_t row = begin; row < end; row++) {
        const lks_ring_view view = lks_cpu_view_ring(job->device, job->rings, row);
        const uint32_t position = job->device->places[row].position;
        if (position == 0)
            memset(job->y + row * width, 0, width * sizeof(float));
        else
            memcpy(job->y + row * width, lks_ring_row(&view, position - 1), width * sizeof(float));
    }
}

void lks_cpu_previous_rows(lks_device *device, float *y, const lks_ring *ring) {
    const lks_step *step = device->step;
    if (step->n_rows == 0 || !lks_cpu_check_ring(device, ring, 0))
        return;
    for (const lks_span *span = step->spans; span < step->spans + step->n_spans; span++)
        lks_cpu_check_reach(device, ring, span, lks_positions_back(span->position, 1));
    lks_cpu_parallel(
        device, (lks_loop){copy_previous, &(ring_job){device, ring, 1, y}, step->n_rows, ring->width / 4, 0});
}

static void save_rows(const lks_device *device, const lks_ring_view *view, const lks_span_state *state) {
    const lks_ring *ring = view->ring;
    for (uint32_t back = ring->n_saved; back > 0; back--) {
        float *row = checkpoint_rows(device, ring, state->to) + (size_t)(ring->n_saved - back) * ring->width;
        if (back > state->save_at)
            memset(row, 0, ring->width * sizeof *row);
        else
            memcpy(row, lks_ring_row(view, state->save_at - back), ring->width * sizeof *row);
    }
}

/* An item is a row and a ring, and a span's first row does the span's work. The checkpoint comes first, as it
 * may need rows of the seat that the span replaces. */
static void keep_spans(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const ring_job *job = context;
    for (size_t item = begin; item < end; item++) {
        const lks_row_place place = job->device->places[item / job->count];
        const lks_span *span = place.span;
        const lks_ring *ring = &job->rings[item % job->count];
        if (place.position != span->position)
            continue;
        const lks_ring_view view = lks_cpu_view_ring(job->device, ring, item / job->count);
        if (span->state.save_at)
            save_rows(job->device, &view, &span->state);
        const uint32_t span_end = span->position + span->n_rows;
        const uint32_t n_new = span->n_rows + (span->state.restores ? ring->n_saved : 0);
        const uint32_t n_kept = (uint32_t)lks_min_size(n_new, lks_ring_rows(ring->reach));
        for (uint32_t position = lks_positions_back(span_end, n_kept); position < span_end; position++)
            memcpy(lks_seat_row(&view, position), lks_ring_row(&view, position), ring->width * sizeof(float));
    }
}

static bool check_writers(lks_device *device) {
    const lks_span *spans = device->step->spans, *end = spans + device->step->n_spans;
    for (const lks_span *a = spans; a < end && !device->writers_checked; a++)
        for (const lks_span *b = spans; b < end && a->n_rows > 0; b++) {
            const lks_span_state *writer = &a->state, *other = &b->state;
            if (b->n_rows == 0)
                continue;
            if (a != b && writer->seat == other->seat)
                return lks_cpu_fail(device, "two spans of a step write seat %u", writer->seat);
            if (writer->save_at && ((other->restores && other->from == writer->to) ||
                                    (a != b && other->save_at && other->to == writer->to)))
                return lks_cpu_fail(device, "a step saves checkpoint %u and has another use for it",
                                    writer->to);
        }
    device->writers_checked = true;
    return true;
}

void lks_cpu_keep_rows(lks_device *device, const lks_ring *rings, uint32_t count) {
    if (device->step->n_rows == 0)
        return;
    if (count > LKS_MAX_RINGS)
        lks_cpu_fail(device, "an operation has %u rings, the most is %d", count, LKS_MAX_RINGS);
    size_t widest = 0;
    for (uint32_t i = 0; i < count && !lks_cpu_failed(device); i++) {
        lks_cpu_check_ring(device, &rings[i], 0);
        widest = lks_max_size(widest, rings[i].width);
    }
    if (check_writers(device))
        lks_cpu_parallel(device, (lks_loop){keep_spans, &(ring_job){device, rings, count, NULL},
                                            device->step->n_rows * count, widest / 8, 0});
}
