/* tests/kernels/rig.h: one device under test, driven only through kernels/backend.h.
 * Any fault fails the test. Host memory from rig_take lives until rig_close. */
#ifndef LKS_TESTS_KERNELS_RIG_H
#define LKS_TESTS_KERNELS_RIG_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "kernels/backend.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define RIG_THREADS 3
#define RIG_MAX_ROWS 768
#define RIG_POISON 0xFF /* as f16 or f32, a NaN */
#define RIG_GUARD 64    /* floats */

/* One test for each row of a table, so that a failure hides no other. Its state is the row. */
#define RIG_CASE(title, function, type, ...)                                                                 \
    {                                                                                                        \
        .name = (title), .test_func = (function), .initial_state = &(type) {                                 \
            __VA_ARGS__                                                                                      \
        }                                                                                                    \
    }

/* cmocka's failure does not return, which static analysis cannot see. */
#define require(condition, ...)                                                                              \
    do {                                                                                                     \
        if (!(condition)) {                                                                                  \
            print_error(__VA_ARGS__);                                                                        \
            print_error("\n");                                                                               \
            fail();                                                                                          \
            abort();                                                                                         \
        }                                                                                                    \
    } while (0)

typedef struct {
    const char *name;
    uint32_t threads;
    bool plain, no_avx512, graphs;
} rig_path;

/* The ways to run a step, other than the default, that must not change a bit. */
extern const rig_path rig_paths[4];

/* What is tested. "" is the device's default arithmetic. */
extern const char *rig_math;
extern uint32_t rig_device_index;

/* Whether tests take the sizes that are too slow for every run on a CPU. */
extern bool rig_is_large;

static inline uint32_t rig_size(uint32_t small, uint32_t large) {
    return rig_is_large ? large : small;
}

typedef struct {
    const lks_backend *backend;
    lks_device *device;
    lks_device_info info;
    lks_fault fault;
    bool portable;
    rig_path path; /* of later steps */
    uint8_t *arena;
    size_t page_bytes;
    lks_state_room state;
    uint64_t random;
    struct rig_block *blocks;
} test_rig;

/* Limits left at 0 get small defaults. */
void rig_open(test_rig *rig, lks_limits limits);
void rig_close(test_rig *rig);
/* How many of rig_paths apply. The last needs a CPU whose default is AVX-512. */
size_t rig_count_paths(const test_rig *rig);
void *rig_take(test_rig *rig, size_t count, size_t size); /* zeroed */

uint32_t rig_random(test_rig *rig);
float rig_uniform(test_rig *rig); /* in [-1, 1) */
float *rig_randoms(test_rig *rig, size_t count, float middle, float spread);

float *rig_upload(test_rig *rig, const float *host, size_t count); /* NaN if host is NULL */
float *rig_download(test_rig *rig, const float *device, size_t count);
void rig_write(test_rig *rig, float *device, const float *host, size_t count); /* NaN if host is NULL */
void rig_read(test_rig *rig, float *host, const float *device, size_t count);
/* Also expects RIG_GUARD floats of poison after them. */
void rig_read_guarded(test_rig *rig, float *host, const float *device, size_t count);
lks_matrix *rig_table(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, const void *file_rows);
lks_matrix *rig_matrix(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, const void *file_rows);
lks_matrix *rig_identity(test_rig *rig, uint32_t size); /* makes the operand visible */
lks_matmul rig_viewer(test_rig *rig, uint32_t cols);    /* likewise, in groups if it is wide */

void rig_attach_poisoned_pages(test_rig *rig, size_t page_bytes, uint32_t n_slots);
const uint16_t *rig_page(test_rig *rig, uint32_t slot);
void rig_copy_page(test_rig *rig, uint32_t slot, bool to_host);
void rig_attach_poisoned_state(test_rig *rig, lks_state_room room);
uint8_t *rig_checkpoint(const test_rig *rig, uint32_t slot); /* the host's copy */
void rig_copy_checkpoint(test_rig *rig, uint32_t slot, bool to_host);

/* Fills in the path and, where they are missing, tokens, spans and greedy samplers. */
bool rig_try(test_rig *rig, lks_step step, lks_pass pass, void *model, lks_sample *samples);
void rig_run(test_rig *rig, lks_step step, lks_pass pass, void *model, lks_sample *samples);

/* For messages. The text lasts through the next three calls. */
const char *rig_text(const char *format, ...) __attribute__((format(printf, 1, 2)));
void expect_poison(const void *bytes, size_t count, const char *what);
void expect_same_rows(const float *got, const float *want, size_t n_rows, size_t width, const char *what);
void expect_same_bits(const float *got, const float *want, size_t count, const char *what);
void expect_near(float got, double want, double tolerance, const char *what, size_t index);

/* The formulas of docs/arithmetic.md that several tests need. */
float portable_halve(float *values, size_t count);
float portable_dot(const float *a, const float *b, size_t dim);
void portable_rms_norm(float *y, const float *x, const float *weight, size_t dim, float eps);
void exact_rms_norm(double *y, const float *x, const float *weight, size_t dim, float eps);
double exact_swiglu(double gate, double up, double limit); /* a limit of 0 is none */

int run_attention_tests(void);
int run_column_tests(void);
int run_copy_tests(void);
int run_draft_attention_tests(void);
int run_draft_row_tests(void);
int run_expert_tests(void);
int run_latent_tests(void);
int run_matmul_tests(void);
int run_recurrence_tests(void);
int run_ring_tests(void);
int run_rounding_tests(void);
int run_routing_tests(void);
int run_row_tests(void);
int run_sample_tests(void);
int run_stream_tests(void);

#endif
