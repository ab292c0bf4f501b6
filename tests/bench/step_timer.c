#include "tests/bench/step_timer.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { REPEATS = 9, RANDOM_BYTES = 1 << 24 };

const lks_backend *choose_backend(int *argc, char ***argv) {
    char **words = *argv;
    if (*argc < 3 || strcmp(words[1], "--math") != 0)
        return lks_backend_for("", 0);
    const lks_backend *backend = lks_backend_for(words[2], 0);
    words[2] = words[0];
    *argc -= 2;
    *argv += 2;
    return backend;
}

int find_word(const char *word, const char *const *words) {
    for (int i = 0; words[i]; i++)
        if (strcmp(word, words[i]) == 0)
            return i;
    return -1;
}

/* 16-bit words that are small whether they are read as f16 scales or as bf16. */
static const uint16_t *random_words(lks_type type) {
    static uint16_t words[2][RANDOM_BYTES / 2];
    uint16_t *own = words[type == LKS_TYPE_BF16];
    for (size_t i = own[0] ? RANDOM_BYTES / 2 : 0; i < RANDOM_BYTES / 2; i++)
        own[i] = (uint16_t)((lks_mix64(i + 1) & 0x83FF) | (type == LKS_TYPE_BF16 ? 0x3800 : 0x0400));
    return own;
}

static uint32_t rows_at_once(lks_type type, uint32_t cols) {
    return (uint32_t)(RANDOM_BYTES / lks_row_bytes(type, cols)) / LKS_MATRIX_ROW_STEP * LKS_MATRIX_ROW_STEP;
}

const lks_matrix *random_matrix(step_timer *timer, lks_type type, uint32_t rows, uint32_t cols) {
    lks_matrix *matrix = timer->ops->matrix(timer->device, type, rows, cols, &timer->fault);
    for (uint32_t row = 0, batch = rows_at_once(type, cols); matrix && row < rows; row += batch)
        timer->ops->write_rows(timer->device, matrix, row, rows - row < batch ? rows - row : batch,
                               random_words(type), &timer->fault);
    return matrix;
}

const lks_bank *random_bank(step_timer *timer, lks_type type, uint32_t n_experts, uint32_t rows,
                            uint32_t cols) {
    lks_bank *bank = timer->ops->bank(timer->device, type, n_experts, rows, cols, &timer->fault);
    for (uint32_t row = 0, all = n_experts * rows, batch = rows_at_once(type, cols); bank && row < all;
         row += batch)
        timer->ops->write_bank_rows(timer->device, bank, row, all - row < batch ? all - row : batch,
                                    random_words(type), &timer->fault);
    return bank;
}

float *random_floats(step_timer *timer, size_t count) {
    float *values = malloc(count * sizeof *values);
    if (!values) {
        lks_fault_set(&timer->fault, LKS_STATUS_NO_MEMORY, "no memory for %zu random floats", count);
        return NULL;
    }
    for (size_t i = 0; i < count; i++)
        values[i] = (float)(lks_mix64(count + i) >> 40) * lks_pow2(-24);
    float *copy = timer->ops->floats(timer->device, count, values, &timer->fault);
    free(values);
    return copy;
}

bool attach_test_pages(step_timer *timer, size_t page_bytes) {
    if (timer->fault.status != LKS_STATUS_OK)
        return false;
    lks_device_info info;
    timer->ops->describe(timer->device, &info);
    size_t page = (size_t)getpagesize(), bytes = (MAX_PAGES * page_bytes / page + 1) * page;
    if (!(timer->arena = calloc(bytes + page, 1)))
        return lks_fault_set(&timer->fault, LKS_STATUS_NO_MEMORY, "no memory for the KV pages");
    char *start = (char *)timer->arena + page - (uintptr_t)timer->arena % page;
    return (!info.needs_pins || timer->ops->pin(timer->device, start, bytes, &timer->fault)) &&
           timer->ops->attach_pages(timer->device, start, page_bytes, MAX_PAGES, &timer->fault);
}

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool time_case(step_timer *timer, lks_pass pass, selection *selections, size_t n_selections,
                      const char *name) {
    static uint32_t tokens[MAX_ROWS], pages[MAX_PAGES], output_rows[MAX_STREAMS];
    static lks_span spans[MAX_STREAMS];
    static lks_sampler samplers[MAX_STREAMS];
    static lks_sample samples[MAX_STREAMS];
    char *rest;
    uint32_t streams = (uint32_t)strtoul(name, &rest, 10);
    uint32_t rows = *rest == 'x' ? (uint32_t)strtoul(rest + 1, &rest, 10) : 0;
    uint32_t depth = *rest == '@' ? (uint32_t)strtoul(rest + 1, &rest, 10) : 0;
    size_t each = ((size_t)depth + rows) / LKS_KV_PAGE_ROWS + 1, n_rows = (size_t)streams * rows;
    if (*rest || n_rows == 0 || n_rows > MAX_ROWS || streams > MAX_STREAMS || streams * each > MAX_PAGES)
        return lks_fault_set(&timer->fault, LKS_STATUS_UNSUPPORTED, "%s is malformed or too large", name);
    for (uint32_t i = 0; i < MAX_ROWS; i++)
        tokens[i] = (uint32_t)(lks_mix64(i) % timer->vocab);
    for (uint32_t i = 0; i < MAX_PAGES; i++)
        pages[i] = i;
    for (uint32_t i = 0; i < streams; i++)
        spans[i] = (lks_span){rows, depth, pages + i * each, {.seat = i}};
    /* Short steps verify every row; long ones want each stream's last. */
    uint32_t n_outputs = n_rows <= MAX_STREAMS ? (uint32_t)n_rows : streams;
    for (uint32_t i = 0; i < n_outputs; i++) {
        output_rows[i] = n_rows <= MAX_STREAMS ? i : (i + 1) * rows - 1;
        samplers[i] = (lks_sampler){.top_p = 1.0f, .forced = LKS_NO_TOKEN};
    }
    lks_step step = {.tokens = tokens,
                     .n_rows = (uint32_t)n_rows,
                     .spans = spans,
                     .n_spans = streams,
                     .output_rows = output_rows,
                     .samplers = samplers,
                     .n_outputs = n_outputs};
    printf("%-12s", name);
    for (size_t column = 0; column < n_selections; column++) {
        double times[REPEATS];
        for (int i = 0; i < REPEATS; i++) {
            double start = now_ms();
            if (!timer->ops->run(timer->device, &step, pass, &selections[column], samples, &timer->fault))
                return false;
            times[i] = now_ms() - start;
        }
        qsort(times, REPEATS, sizeof times[0], by_value);
        printf("%8.3f", times[REPEATS / 2]);
    }
    printf("\n");
    return true;
}

bool time_cases(step_timer *timer, lks_pass pass, const void *model, const char *const *op_names,
                char **cases) {
    selection selections[MAX_OPS + 1] = {{timer->ops, model, ALL_OPS}};
    size_t n_selections = 1;
    printf("%20s", "step ms");
    for (int op = 0; op_names[op]; op++) {
        selections[n_selections++] = (selection){timer->ops, model, op};
        printf("%8s", op_names[op]);
    }
    printf("\n");
    for (; *cases; cases++)
        if (!time_case(timer, pass, selections, n_selections, *cases))
            return false;
    return true;
}

int close_timer(step_timer *timer) {
    if (timer->fault.status != LKS_STATUS_OK)
        fprintf(stderr, "%s\n", timer->fault.text);
    timer->ops->close(timer->device);
    free(timer->arena);
    return timer->fault.status != LKS_STATUS_OK;
}
