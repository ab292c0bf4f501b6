#include "tests/kernels/rig.h"

#include <stdio.h>
#include <unistd.h>

struct rig_block {
    struct rig_block *next;
    max_align_t bytes[];
};

const rig_path rig_paths[4] = {{"plain", .plain = true},
                               {"1 thread", .threads = 1},
                               {"2 threads, graphs", .threads = 2, .graphs = true},
                               {"AVX2", .no_avx512 = true}};

const char *rig_math = "";
uint32_t rig_device_index;
bool rig_is_large;

static void check(const test_rig *rig, bool ok) {
    require(ok, "%s", rig->fault.text);
}

static void set_default(uint32_t *limit, uint32_t value) {
    *limit = *limit ? *limit : value;
}

void rig_open(test_rig *rig, lks_limits limits) {
    *rig = (test_rig){.backend = lks_backend_for(rig_math, rig_device_index), .path.name = "default"};
    set_default(&limits.max_rows, 1);
    set_default(&limits.max_outputs, 1);
    set_default(&limits.max_cols, 8);
    set_default(&limits.vocab, 8);
    set_default(&limits.n_heads, 1);
    set_default(&limits.n_kv_heads, 1);
    set_default(&limits.head_dim, 2);
    check(rig, rig->backend->open(&rig->device, rig_device_index, RIG_THREADS, 1, &rig->fault));
    check(rig, rig->backend->reserve(rig->device, &limits, &rig->fault));
    rig->backend->describe(rig->device, &rig->info);
    rig->portable = strcmp(rig->info.math, "portable") == 0;
}

size_t rig_count_paths(const test_rig *rig) {
    return COUNT(rig_paths) - (strcmp(rig->info.architecture, "avx512") != 0);
}

void rig_close(test_rig *rig) {
    rig->backend->close(rig->device);
    while (rig->blocks) {
        struct rig_block *block = rig->blocks;
        rig->blocks = block->next;
        free(block);
    }
}

void *rig_take(test_rig *rig, size_t count, size_t size) {
    struct rig_block *block = calloc(1, sizeof *block + count * size);
    require(block, "no memory for %zu items", count);
    block->next = rig->blocks;
    rig->blocks = block;
    return block->bytes;
}

uint32_t rig_random(test_rig *rig) {
    rig->random += LKS_GOLDEN64;
    return (uint32_t)(lks_mix64(rig->random) >> 32);
}

float rig_uniform(test_rig *rig) {
    return (float)(rig_random(rig) >> 8) * lks_pow2(-23) - 1.0f;
}

float *rig_randoms(test_rig *rig, size_t count, float middle, float spread) {
    float *values = rig_take(rig, count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = middle + spread * rig_uniform(rig);
    return values;
}

float *rig_upload(test_rig *rig, const float *host, size_t count) {
    if (!host)
        host = memset(rig_take(rig, count, sizeof *host), RIG_POISON, count * sizeof *host);
    float *device = rig->backend->floats(rig->device, count, host, &rig->fault);
    check(rig, device != NULL);
    return device;
}

void rig_write(test_rig *rig, float *device, const float *host, size_t count) {
    float *poison = host ? NULL : malloc(count * sizeof *poison);
    require(host || poison, "no memory for %zu floats", count);
    if (poison)
        host = memset(poison, RIG_POISON, count * sizeof *poison);
    bool ok = rig->backend->write_floats(rig->device, device, host, count, &rig->fault);
    free(poison);
    check(rig, ok);
}

void rig_read(test_rig *rig, float *host, const float *device, size_t count) {
    check(rig, rig->backend->read_floats(rig->device, host, device, count, &rig->fault));
}

void rig_read_guarded(test_rig *rig, float *host, const float *device, size_t count) {
    float guard[RIG_GUARD];
    rig_read(rig, host, device, count);
    rig_read(rig, guard, device + count, RIG_GUARD);
    expect_poison(guard, sizeof guard, "past the end of an output");
}

float *rig_download(test_rig *rig, const float *device, size_t count) {
    float *host = rig_take(rig, count, sizeof *host);
    rig_read(rig, host, device, count);
    return host;
}

/* Written in uneven pieces, as a loader does. */
static lks_matrix *fill_matrix(test_rig *rig, lks_matrix *matrix, lks_type type, uint32_t rows, uint32_t cols,
                               const void *file_rows) {
    check(rig, matrix != NULL);
    for (uint32_t first = 0, count = LKS_MATRIX_ROW_STEP; first < rows; first += count, count *= 3) {
        const uint8_t *piece = (const uint8_t *)file_rows + first * lks_row_bytes(type, cols);
        check(rig, rig->backend->write_rows(rig->device, matrix, first,
                                            count < rows - first ? count : rows - first, piece, &rig->fault));
    }
    return matrix;
}

lks_matrix *rig_matrix(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, const void *file_rows) {
    return fill_matrix(rig, rig->backend->matrix(rig->device, type, rows, cols, &rig->fault), type, rows,
                       cols, file_rows);
}

lks_matrix *rig_table(test_rig *rig, lks_type type, uint32_t rows, uint32_t cols, const void *file_rows) {
    if (!rig->backend->table)
        return rig_matrix(rig, type, rows, cols, file_rows);
    return fill_matrix(rig, rig->backend->table(rig->device, type, rows, cols, false, &rig->fault), type,
                       rows, cols, file_rows);
}

lks_matrix *rig_identity(test_rig *rig, uint32_t size) {
    uint16_t *weights = rig_take(rig, (size_t)size * size, sizeof *weights);
    for (size_t i = 0; i < size; i++)
        weights[i * size + i] = lks_f32_to_f16(1.0f);
    return rig_matrix(rig, LKS_TYPE_F16, size, size, weights);
}

lks_matmul rig_viewer(test_rig *rig, uint32_t cols) {
    uint32_t n_groups = LKS_MAX_MATMUL_PARTS;
    while (n_groups > 1 && cols % (128 * n_groups) != 0)
        n_groups--;
    lks_matmul viewer = {.n_parts = n_groups, .is_grouped = n_groups > 1};
    for (uint32_t i = 0; i < n_groups; i++)
        viewer.parts[i] = i ? viewer.parts[0] : rig_identity(rig, cols / n_groups);
    return viewer;
}

void rig_copy_checkpoint(test_rig *rig, uint32_t slot, bool to_host) {
    lks_page_move move = {.slot = slot, .is_checkpoint = true, .host = rig_checkpoint(rig, slot)};
    if (rig->info.own_memory)
        check(rig, rig->backend->copy_pages(rig->device, &move, 1, to_host, &rig->fault));
}

static void *poisoned_arena(test_rig *rig, size_t bytes) {
    size_t page = (size_t)getpagesize(), whole = (bytes / page + 1) * page;
    uint8_t *start = rig_take(rig, whole + page, 1);
    start += page - (uintptr_t)start % page;
    if (rig->info.needs_pins)
        check(rig, rig->backend->pin(rig->device, start, whole, &rig->fault));
    return memset(start, RIG_POISON, bytes);
}

void rig_attach_poisoned_state(test_rig *rig, lks_state_room room) {
    room.arena = poisoned_arena(rig, room.n_checkpoints * room.checkpoint_bytes);
    rig->state = room;
    check(rig, rig->backend->attach_state(rig->device, &room, &rig->fault));
    for (uint32_t slot = 0; slot < room.n_checkpoints; slot++)
        rig_copy_checkpoint(rig, slot, false);
}

uint8_t *rig_checkpoint(const test_rig *rig, uint32_t slot) {
    return (uint8_t *)rig->state.arena + slot * rig->state.checkpoint_bytes;
}

void rig_copy_page(test_rig *rig, uint32_t slot, bool to_host) {
    lks_page_move move = {.slot = slot, .host = rig->arena + slot * rig->page_bytes};
    if (rig->info.own_memory)
        check(rig, rig->backend->copy_pages(rig->device, &move, 1, to_host, &rig->fault));
}

void rig_attach_poisoned_pages(test_rig *rig, size_t page_bytes, uint32_t n_slots) {
    rig->arena = poisoned_arena(rig, n_slots * page_bytes);
    rig->page_bytes = page_bytes;
    check(rig, rig->backend->attach_pages(rig->device, rig->arena, page_bytes, n_slots, &rig->fault));
    for (uint32_t slot = 0; slot < n_slots; slot++)
        rig_copy_page(rig, slot, false);
}

const uint16_t *rig_page(test_rig *rig, uint32_t slot) {
    rig_copy_page(rig, slot, true);
    return (const void *)(rig->arena + slot * rig->page_bytes);
}

bool rig_try(test_rig *rig, lks_step step, lks_pass pass, void *model, lks_sample *samples) {
    static const uint32_t zeros[RIG_MAX_ROWS];
    const lks_span span = {step.n_rows, 0, .pages = zeros};
    if (!rig->arena)
        rig_attach_poisoned_pages(rig, lks_kv_layer_bytes(1, 2), 1);
    if (!step.spans && step.n_rows > 0) {
        step.spans = &span;
        step.n_spans = 1;
    }
    step.tokens = step.tokens ? step.tokens : zeros;
    step.output_rows = step.output_rows ? step.output_rows : zeros;
    if (!step.samplers)
        step.samplers = rig_take(rig, step.n_outputs, sizeof(lks_sampler));
    step.path.threads = rig->path.threads;
    step.path.plain = rig->path.plain;
    step.path.no_avx512 = rig->path.no_avx512;
    step.path.no_graphs = !rig->path.graphs;
    samples = samples ? samples : rig_take(rig, step.n_outputs, sizeof *samples);
    return rig->backend->run(rig->device, &step, pass, model, samples, &rig->fault);
}

void rig_run(test_rig *rig, lks_step step, lks_pass pass, void *model, lks_sample *samples) {
    check(rig, rig_try(rig, step, pass, model, samples));
}

const char *rig_text(const char *format, ...) {
    static char texts[4][400];
    static size_t turn;
    char *text = texts[turn++ % COUNT(texts)];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof texts[0], format, arguments);
    va_end(arguments);
    return text;
}

void expect_poison(const void *bytes, size_t count, const char *what) {
    for (size_t i = 0; i < count; i++)
        require(((const uint8_t *)bytes)[i] == RIG_POISON, "%s: byte %zu was written", what, i);
}

void expect_same_rows(const float *got, const float *want, size_t n_rows, size_t width, const char *what) {
    size_t n_different = 0, first = 0;
    for (size_t i = n_rows * width; i-- > 0;)
        if (lks_f32_bits(got[i]) != lks_f32_bits(want[i]))
            n_different++, first = i;
    require(n_different == 0,
            "%s: %zu of %zu x %zu values differ; [%zu][%zu] is %.9g (%08x), not %.9g (%08x)", what,
            n_different, n_rows, width, first / width, first % width, got[first], lks_f32_bits(got[first]),
            want[first], lks_f32_bits(want[first]));
}

void expect_same_bits(const float *got, const float *want, size_t count, const char *what) {
    expect_same_rows(got, want, 1, count, what);
}

void expect_near(float got, double want, double tolerance, const char *what, size_t index) {
    require(fabs(got - want) <= tolerance, "%s: value %zu is %.9g, not within %.3g of %.9g", what, index, got,
            tolerance, want);
}

float portable_halve(float *values, size_t count) {
    for (size_t half = count / 2; half > 0; half /= 2)
        for (size_t i = 0; i < half; i++)
            values[i] += values[i + half];
    return values[0];
}

float portable_dot(const float *a, const float *b, size_t dim) {
    float lanes[32] = {0};
    for (size_t i = 0; i < dim; i++)
        lanes[i % 32] = fmaf(a[i], b[i], lanes[i % 32]);
    return portable_halve(lanes, 32);
}

void portable_rms_norm(float *y, const float *x, const float *weight, size_t dim, float eps) {
    float squares = portable_dot(x, x, dim);
    for (size_t i = 0; i < dim; i++)
        y[i] = x[i] * (1.0f / sqrtf(squares / (float)dim + eps)) * weight[i];
}

void exact_rms_norm(double *y, const float *x, const float *weight, size_t dim, float eps) {
    double squares = 0.0;
    for (size_t i = 0; i < dim; i++)
        squares += (double)x[i] * x[i];
    for (size_t i = 0; i < dim; i++)
        y[i] = x[i] / sqrt(squares / (double)dim + eps) * weight[i];
}

double exact_swiglu(double gate, double up, double limit) {
    if (limit > 0) {
        gate = fmin(gate, limit);
        up = fmax(-limit, fmin(up, limit));
    }
    return gate / (1 + exp(-gate)) * up;
}
