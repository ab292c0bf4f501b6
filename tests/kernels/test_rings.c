/* Rings by themselves: the rows before a span, and what a checkpoint holds. */
#include "tests/kernels/courses.h"

#define MAX_ROWS 300

typedef struct {
    uint32_t width, reach, n_saved;
} ring_shape;

typedef struct {
    uint32_t end;
    ring_shape rings[LKS_MAX_RINGS];
} ring_case;

typedef struct {
    test_rig rig;
    track way;
    uint32_t stride, first_cols[LKS_MAX_RINGS];
    float *x, *previous[LKS_MAX_RINGS];
    float *host, *want;
} ring_pass;

static void issue(void *model, const lks_step *step) {
    (void)step;
    const ring_pass *pass = model;
    for (size_t i = 0; i < pass->way.n_rings; i++)
        if (pass->way.rings[i].n_saved > 0)
            pass->rig.backend->previous_rows(pass->rig.device, pass->previous[i], &pass->way.rings[i]);
    pass->rig.backend->keep_rows(pass->rig.device, pass->way.rings, pass->way.n_rings);
}

static void make_row(float *values, course_row row, size_t first_col, size_t width) {
    for (size_t col = 0; col < width; col++)
        values[col] = course_input(row, first_col + col);
}

static void check_previous(ring_pass *pass, size_t index, const course_row *rows, uint32_t n_rows,
                           const char *what) {
    const size_t width = pass->way.rings[index].width;
    for (size_t i = 0; i < n_rows; i++) {
        const bool follows = i > 0 && rows[i - 1].sequence == rows[i].sequence;
        const course_row earlier = {rows[i].sequence, rows[i].position - 1, rows[i].sequence % 2};
        make_row(pass->want + i * width, follows ? rows[i - 1] : earlier, pass->first_cols[index], width);
        if (rows[i].position == 0)
            memset(pass->want + i * width, 0, width * sizeof(float));
    }
    rig_read_guarded(&pass->rig, pass->host, pass->previous[index], n_rows * width);
    expect_same_rows(pass->host, pass->want, n_rows, width,
                     rig_text("%s: previous rows of ring %zu", what, index));
}

static void check_checkpoint(ring_pass *pass, const lks_span *span, uint32_t sequence, const char *what) {
    rig_copy_checkpoint(&pass->rig, span->state.to, true);
    uint8_t *bytes = rig_checkpoint(&pass->rig, span->state.to);
    size_t end = 0;
    for (size_t index = 0; index < pass->way.n_rings; index++) {
        const lks_ring *ring = &pass->way.rings[index];
        const char *where = rig_text("%s: ring %zu as sequence %u saved it at %u", what, index, sequence,
                                     span->state.save_at);
        for (uint32_t i = 0; i < ring->n_saved; i++)
            make_row(pass->want + (size_t)i * ring->width,
                     (course_row){sequence, span->state.save_at - ring->n_saved + i, sequence % 2},
                     pass->first_cols[index], ring->width);
        expect_poison(bytes + end, ring->checkpoint_offset - end, where);
        expect_same_rows((const float *)(bytes + ring->checkpoint_offset), pass->want, ring->n_saved,
                         ring->width, where);
        end = ring->checkpoint_offset + (size_t)ring->n_saved * ring->width * sizeof(float);
    }
    expect_poison(bytes + end, pass->rig.state.checkpoint_bytes - end, "the end of a checkpoint");
}

static void take_step(void *subject, lks_step step, const course_row *rows, const char *what) {
    ring_pass *pass = subject;
    for (size_t i = 0; i < step.n_rows; i++)
        make_row(pass->host + i * pass->stride, rows[i], 0, pass->stride);
    rig_write(&pass->rig, pass->x, pass->host, (size_t)step.n_rows * pass->stride);
    for (size_t i = 0; i < pass->way.n_rings; i++)
        rig_write(&pass->rig, pass->previous[i], NULL,
                  (size_t)step.n_rows * pass->way.rings[i].width + RIG_GUARD);
    for (const lks_span *span = step.spans; span < step.spans + step.n_spans; span++)
        if (span->state.save_at) {
            memset(rig_checkpoint(&pass->rig, span->state.to), RIG_POISON, pass->rig.state.checkpoint_bytes);
            rig_copy_checkpoint(&pass->rig, span->state.to, false);
        }
    rig_run(&pass->rig, step, issue, pass, NULL);
    for (size_t i = 0; i < pass->way.n_rings; i++)
        if (pass->way.rings[i].n_saved > 0)
            check_previous(pass, i, rows, step.n_rows, what);
    for (const lks_span *span = step.spans; span < step.spans + step.n_spans; rows += span++->n_rows)
        if (span->state.save_at)
            check_checkpoint(pass, span, rows->sequence, what);
}

static void test_rings(void **state) {
    const ring_case *shape = *state;
    ring_pass pass = {.stride = 1};
    test_rig *rig = &pass.rig;
    pass.way = (track){
        .rig = rig, .end = shape->end, .max_rows = MAX_ROWS, .take_step = take_step, .subject = &pass};
    rig_open(rig, (lks_limits){.max_rows = MAX_ROWS});
    for (size_t i = 0; i < LKS_MAX_RINGS; pass.stride += shape->rings[i++].width)
        pass.first_cols[i] = pass.stride;
    const size_t count = (size_t)MAX_ROWS * pass.stride;
    pass.x = rig_upload(rig, NULL, count);
    pass.host = rig_take(rig, count, sizeof(float));
    pass.want = rig_take(rig, count, sizeof(float));
    for (size_t i = 0; i < LKS_MAX_RINGS && shape->rings[i].width > 0; i++) {
        const ring_shape *ring = &shape->rings[i];
        add_ring(&pass.way, (lks_ring){.fresh = {pass.x + pass.first_cols[i], pass.stride},
                                       .width = ring->width,
                                       .reach = ring->reach,
                                       .n_saved = ring->n_saved});
        pass.previous[i] = rig_upload(rig, NULL, count + RIG_GUARD);
    }
    rig_attach_poisoned_pages(rig, 16, 1);
    attach_rings(&pass.way);
    run_course(&pass.way, &whole_course);
    for (size_t i = 0; i < COUNT(other_courses); i++)
        run_course(&pass.way, &other_courses[i]);
    rig_close(rig);
}

int run_ring_tests(void) {
    const struct CMUnitTest tests[] = {
        RIG_CASE("test_rings_of_a_layer", test_rings, ring_case, 700,
                 {{64, 128, 128}, {5, 128, 0}, {33, 8, 4}}),
        RIG_CASE("test_rings_of_a_short_window", test_rings, ring_case, 400, {{3, 24, 24}, {7, 1, 1}}),
        RIG_CASE("test_rings_of_wide_rows", test_rings, ring_case, 140, {{rig_size(2051, 4 * 7168), 1, 1}}),
    };
    return cmocka_run_group_tests_name("rings", tests, NULL, NULL);
}
