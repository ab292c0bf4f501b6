/* tests/kernels/courses.h: ways to take a sequence with rings from one position to another, a step at a time.
 * A row's inputs are a function of its position, unless it is a decoy: a row that will be taken back, or one
 * of an odd-numbered sequence. Whatever the course, the other rows must have the same results. */
#ifndef LKS_TESTS_KERNELS_COURSES_H
#define LKS_TESTS_KERNELS_COURSES_H

#include "tests/kernels/rig.h"

#define MOST_SEQUENCES 19
#define COURSE_SEATS (2 * MOST_SEQUENCES)
#define FIRST_CHECKPOINT 1 /* a track that starts past 0 restores this one */
#define COURSE_CHECKPOINTS (2 + 2 * MOST_SEQUENCES)

typedef struct {
    const char *name;
    uint32_t widths[20]; /* of spans, in turn, up to the first 0 */
    uint32_t n_sequences;
    bool takes_back;
    /* At each checkpoint's position, it saves, and goes on from there in another seat that is full of NaN. */
    bool resumes;
    const rig_path *path; /* or NULL */
    bool is_brief;        /* it has few steps, and so suits large shapes */
} course;

extern const course whole_course, other_courses[10];

typedef struct {
    uint32_t sequence, position;
    bool is_decoy;
} course_row;

typedef struct {
    test_rig *rig;
    uint32_t start, end, max_rows;
    const uint32_t *pages[MOST_SEQUENCES]; /* each for the positions to end + LKS_MAX_TAKEN_BACK, or NULL */
    lks_ring rings[LKS_MAX_RINGS];
    uint32_t n_rings;
    /* Runs the step and checks it. `what` describes it. */
    void (*take_step)(void *subject, lks_step step, const course_row *rows, const char *what);
    void *subject;
    const float *nan_row;
} track;

/* Places the ring after the others in a seat and in a checkpoint, with a gap. */
const lks_ring *add_ring(track *way, lks_ring ring);
/* Call it after the rings are added and the pages attached. */
void attach_rings(track *way);
/* Sequence s starts in seat s. */
void run_course(track *way, const course *plan);
/* In [-1, 1). */
float course_input(course_row row, size_t col);

#endif
