/* tests/bench/step_timer.h: times a step on one back end, whole and one operation at a time. It needs no
 * model file and no daemon, so it is the quick loop for tuning kernels. */
#ifndef LKS_TESTS_BENCH_STEP_TIMER_H
#define LKS_TESTS_BENCH_STEP_TIMER_H

#include "kernels/backend.h"

enum { MAX_ROWS = 2048, MAX_STREAMS = 64, MAX_PAGES = 2048, MAX_OPS = 16, ALL_OPS = MAX_OPS };

/* What a pass gets as its model. */
typedef struct {
    const lks_backend *ops;
    const void *model;
    int only; /* one operation, or ALL_OPS */
} selection;

typedef struct {
    const lks_backend *ops;
    lks_device *device;
    lks_fault fault;
    uint32_t vocab;
    void *arena;
} step_timer;

#define RUN(op, call) (chosen->only == ALL_OPS || chosen->only == (op) ? ops->call : (void)0)

/* The back end in the arithmetic of a leading `--math NAME`, which is taken from the arguments. */
const lks_backend *choose_backend(int *argc, char ***argv);
/* Its index in a list that ends in NULL, or -1. */
int find_word(const char *word, const char *const *words);
/* Their faults are left in the timer. */
const lks_matrix *random_matrix(step_timer *timer, lks_type type, uint32_t rows, uint32_t cols);
const lks_bank *random_bank(step_timer *timer, lks_type type, uint32_t n_experts, uint32_t rows,
                            uint32_t cols);
float *random_floats(step_timer *timer, size_t count); /* from 0 to 1 */

/* Attaches MAX_PAGES pages, if nothing has failed so far. */
bool attach_test_pages(step_timer *timer, size_t page_bytes);
/* Prints a row of milliseconds for each STREAMSxROWS@DEPTH. Both lists end in NULL. */
bool time_cases(step_timer *timer, lks_pass pass, const void *model, const char *const *op_names,
                char **cases);
/* Prints the fault, if there is one, and returns the exit status. */
int close_timer(step_timer *timer);

#endif
