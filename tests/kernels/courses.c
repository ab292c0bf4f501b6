#include "tests/kernels/courses.h"

#include <stdio.h>
#include <sys/param.h>

#define GAP_BYTES 16

const course whole_course = {.name = "the widest steps", .widths = {RIG_MAX_ROWS}, .n_sequences = 1};

const course other_courses[10] = {
    {"single rows", {1}, .n_sequences = 1, .path = &rig_paths[2], .is_brief = true},
    {"narrow steps", {2, 3, 4, 5, 1, 4, 8, 9}, .n_sequences = 1},
    {"wide steps", {3, 16, 17, 65, 127, 64, 33, 128, 129}, .n_sequences = 1, .is_brief = true},
    {"plain steps", {5, 129, 1, 17}, .n_sequences = 1, .path = &rig_paths[0], .is_brief = true},
    {"rows taken back", {1, 2, 5, 1, 3, 16, 7}, .n_sequences = 1, .takes_back = true, .path = &rig_paths[2]},
    {"checkpoints in narrow steps", {1, 2, 5}, .n_sequences = 1, .resumes = true, .path = &rig_paths[2]},
    {"checkpoints in wide steps",
     {127, 3, 128, 200, 1, 290},
     .n_sequences = 1,
     .takes_back = true,
     .resumes = true,
     .path = &rig_paths[1]},
    {"three sequences", {1, 4, 2, 5}, .n_sequences = 3, .resumes = true, .path = &rig_paths[2]},
    {"three sequences in wide steps",
     {70, 1, 129, 16, 5},
     .n_sequences = 3,
     .takes_back = true,
     .resumes = true},
    {"many sequences", {1, 9, 3, 30, 16, 2, 40}, .n_sequences = MOST_SEQUENCES, .resumes = true},
};

float course_input(course_row row, size_t col) {
    const uint64_t key = (uint64_t)row.position << 32 | (uint64_t)row.is_decoy << 31 | col;
    return (float)(int32_t)(lks_mix64((key + 1) * LKS_GOLDEN64) >> 40) * 0x1p-23f - 1.0f;
}

static size_t end_of_rows(size_t offset, uint32_t n_rows, uint32_t width) {
    return roundup(offset + (size_t)n_rows * width * sizeof(float), 16) + GAP_BYTES;
}

static lks_state_room room_of(const track *way) {
    lks_state_room room = {.seat_bytes = GAP_BYTES,
                           .n_seats = COURSE_SEATS,
                           .checkpoint_bytes = GAP_BYTES,
                           .n_checkpoints = COURSE_CHECKPOINTS};
    for (const lks_ring *ring = way->rings; ring < way->rings + way->n_rings; ring++) {
        room.seat_bytes = end_of_rows(ring->seat_offset, lks_ring_rows(ring->reach), ring->width);
        room.checkpoint_bytes = end_of_rows(ring->checkpoint_offset, ring->n_saved, ring->width);
    }
    return room;
}

const lks_ring *add_ring(track *way, lks_ring ring) {
    const lks_state_room room = room_of(way);
    ring.seat_offset = room.seat_bytes;
    ring.checkpoint_offset = room.checkpoint_bytes;
    way->rings[way->n_rings] = ring;
    return &way->rings[way->n_rings++];
}

void attach_rings(track *way) {
    uint32_t widest = 0;
    for (size_t i = 0; i < way->n_rings; i++)
        widest = MAX(widest, way->rings[i].width);
    way->nan_row = rig_upload(way->rig, NULL, widest);
    rig_attach_poisoned_state(way->rig, room_of(way));
}

static void issue_poison(void *model, const lks_step *step) {
    (void)step;
    const track *way = model;
    lks_ring rings[LKS_MAX_RINGS];
    for (size_t i = 0; i < way->n_rings; i++) {
        rings[i] = way->rings[i];
        rings[i].fresh = (lks_columns){way->nan_row, 0};
    }
    way->rig->backend->keep_rows(way->rig->device, rings, way->n_rings);
}

static const uint32_t no_pages[64];

static void poison_seat(track *way, uint32_t seat) {
    const uint32_t end = lks_ring_rows(LKS_KV_CHECKPOINT_ROWS);
    for (uint32_t position = 0; position < end; position += way->max_rows) {
        const lks_span span = {MIN(way->max_rows, end - position), position, no_pages, {.seat = seat}};
        rig_run(way->rig, (lks_step){.n_rows = span.n_rows, .spans = &span, .n_spans = 1}, issue_poison, way,
                NULL);
    }
}

typedef struct {
    uint32_t position, n_saves;
    lks_span_state state;
} runner;

typedef struct {
    track *way;
    const course *plan;
    runner runners[MOST_SEQUENCES];
    size_t n_widths, n_turns;
    /* The next step. */
    lks_span spans[MOST_SEQUENCES];
    course_row rows[RIG_MAX_ROWS];
    uint32_t n_spans, n_rows;
} progress;

static void add_span(progress *run, uint32_t sequence) {
    static const uint32_t taken_back[] = {LKS_MAX_TAKEN_BACK, 0, 3, LKS_MAX_TAKEN_BACK, 1, 4};
    track *way = run->way;
    runner *own = &run->runners[sequence];
    const uint32_t room = way->max_rows - run->n_rows;
    if (room == 0 || own->position == way->end)
        return;
    const size_t turn = run->n_turns++;
    const uint32_t n_kept = MIN(run->plan->widths[turn % run->n_widths], MIN(room, way->end - own->position));
    const uint32_t n_rows =
        MIN(room, n_kept + (run->plan->takes_back ? taken_back[turn % COUNT(taken_back)] : 0));
    lks_span *span = &run->spans[run->n_spans++];
    *span =
        (lks_span){n_rows, own->position, way->pages[sequence] ? way->pages[sequence] : no_pages, own->state};
    span->state.n_guessed = n_rows - n_kept;
    if (own->state.restores || own->position == 0)
        poison_seat(way, own->state.seat);
    for (uint32_t i = 0; i < n_rows; i++)
        run->rows[run->n_rows++] = (course_row){sequence, own->position + i, i >= n_kept || sequence % 2};
    own->position += n_kept;
    own->state.restores = false;
    const uint32_t checkpoint = own->position / LKS_KV_CHECKPOINT_ROWS * LKS_KV_CHECKPOINT_ROWS;
    if (!run->plan->resumes || checkpoint <= span->position)
        return;
    span->state.save_at = checkpoint;
    span->state.to = 2 + 2 * sequence + own->n_saves++ % 2;
    own->position = checkpoint;
    own->state = (lks_span_state){
        .seat = (own->state.seat + MOST_SEQUENCES) % COURSE_SEATS, .restores = true, .from = span->state.to};
}

void run_course(track *way, const course *plan) {
    progress run = {.way = way, .plan = plan, .n_widths = 1};
    const rig_path usual = way->rig->path;
    while (plan->widths[run.n_widths] > 0)
        run.n_widths++;
    for (uint32_t s = 0; s < plan->n_sequences; s++)
        run.runners[s] = (runner){.position = way->start,
                                  .state = {.seat = s, .restores = way->start > 0, .from = FIRST_CHECKPOINT}};
    way->rig->path = plan->path ? *plan->path : usual;
    for (uint32_t step = 0;; step++) {
        run.n_spans = run.n_rows = 0;
        for (uint32_t i = 0; i < plan->n_sequences; i++)
            add_span(&run, (step + i) % plan->n_sequences);
        if (run.n_spans == 0)
            break;
        char what[256];
        (void)snprintf(what, sizeof what,
                       "%s, %s path, step %u (%u rows in %u spans; the first is %u rows at %u, restores %d, "
                       "saves at %u)",
                       plan->name, way->rig->path.name, step, run.n_rows, run.n_spans, run.spans->n_rows,
                       run.spans->position, run.spans->state.restores, run.spans->state.save_at);
        way->take_step(way->subject,
                       (lks_step){.n_rows = run.n_rows, .spans = run.spans, .n_spans = run.n_spans}, run.rows,
                       what);
    }
    way->rig->path = usual;
}
