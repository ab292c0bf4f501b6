/* tests/bench/op_times.c: times a Qwen3-shaped step on one back end, whole and one operation at a time.
 * It needs no model file and no daemon, so it is the quick loop for tuning kernels.
 * usage: op_times {8b,0.6b} {Q4_K_M,Q8_0,BF16} STREAMSxROWS@DEPTH... */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernels/backend.h"

enum { MAX_LAYERS = 36, HEAD_DIM = 128, KV_HEADS = 8, VOCAB = 151936, MAX_ROWS = 2048, MAX_STREAMS = 64 };
enum { MAX_PAGES = 1024, REPEATS = 9, RANDOM_BYTES = 1 << 24 };
enum { NORM, QKV, ATTENTION, OUT, GATE_UP, SWIGLU, DOWN, HEAD, SAMPLE, ALL_OPS };

typedef struct {
    const lks_backend *ops;
    lks_device *device;
    lks_fault fault;
    uint32_t n_layers, dim, ffn, n_heads;
    lks_matmul qkv[MAX_LAYERS], out[MAX_LAYERS], gate_up[MAX_LAYERS], down[MAX_LAYERS], head;
    float *x, *wide, *logits, *ones;
} model;

typedef struct {
    model *model;
    int only;
} selection;

/* Fills 16-bit words with values that are small whether they are read as f16 scales or as bf16. */
static void fill_random(uint16_t *words, size_t count, lks_type type) {
    for (size_t i = 0; i < count; i++)
        words[i] = (uint16_t)((lks_mix64(i + 1) & 0x83FF) | (type == LKS_TYPE_BF16 ? 0x3800 : 0x0400));
}

static const lks_matrix *random_matrix(model *m, lks_type type, uint32_t rows, uint32_t cols) {
    static uint16_t words[RANDOM_BYTES / 2];
    if (!words[0])
        fill_random(words, RANDOM_BYTES / 2, type);
    lks_matrix *matrix = m->ops->matrix(m->device, type, rows, cols, &m->fault);
    uint32_t batch =
        (uint32_t)(RANDOM_BYTES / lks_row_bytes(type, cols)) / LKS_MATRIX_ROW_STEP * LKS_MATRIX_ROW_STEP;
    for (uint32_t row = 0; matrix && row < rows; row += batch)
        m->ops->write_rows(m->device, matrix, row, rows - row < batch ? rows - row : batch, words, &m->fault);
    return matrix;
}

static bool build(model *m, lks_type base, lks_type high) {
    static float ones[4096];
    for (size_t i = 0; i < sizeof ones / sizeof ones[0]; i++)
        ones[i] = 1.0f;
    uint32_t q = m->n_heads * HEAD_DIM, kv = KV_HEADS * HEAD_DIM, dim = m->dim, layers = m->n_layers;
    for (uint32_t i = 0; i < layers; i++) {
        lks_type more = i < layers / 8 || i >= 7 * layers / 8 || (i - layers / 8) % 3 == 2 ? high : base;
        m->qkv[i] = (lks_matmul){{random_matrix(m, base, q, dim), random_matrix(m, base, kv, dim),
                                  random_matrix(m, more, kv, dim)},
                                 3,
                                 NULL,
                                 false};
        m->out[i] = (lks_matmul){{random_matrix(m, base, dim, q)}, 1, NULL, true};
        m->gate_up[i] = (lks_matmul){
            {random_matrix(m, base, m->ffn, dim), random_matrix(m, base, m->ffn, dim)}, 2, NULL, false};
        m->down[i] = (lks_matmul){{random_matrix(m, more, dim, m->ffn)}, 1, NULL, true};
    }
    m->head = (lks_matmul){{random_matrix(m, high, VOCAB, dim)}, 1, NULL, false};
    m->x = m->ops->floats(m->device, (size_t)MAX_ROWS * dim, NULL, &m->fault);
    m->wide = m->ops->floats(m->device, (size_t)MAX_ROWS * 2 * m->ffn, NULL, &m->fault);
    m->logits = m->ops->floats(m->device, (size_t)MAX_STREAMS * VOCAB, NULL, &m->fault);
    m->ones = m->ops->floats(m->device, dim, ones, &m->fault);
    lks_limits limits = {MAX_ROWS, MAX_STREAMS, m->ffn, VOCAB, m->n_heads, KV_HEADS, HEAD_DIM, {0}};
    return m->fault.status == LKS_STATUS_OK && m->ops->reserve(m->device, &limits, &m->fault);
}

static void pass(void *context, const lks_step *step) {
    (void)step;
    const selection *chosen = context;
    const model *m = chosen->model;
    const lks_backend *ops = m->ops;
#define RUN(op, call) (chosen->only == ALL_OPS || chosen->only == (op) ? ops->call : (void)0)
    ops->embed(m->device, m->x, m->head.parts[0]);
    ops->rope(m->device, m->ones, 1.0f);
    /* A matmul that runs alone still needs an operand of its width. */
    if (chosen->only == DOWN)
        ops->swiglu(m->device, m->wide, m->ffn);
    else
        ops->rms_norm(m->device, m->x, m->ones, m->dim, 1e-6f, LKS_ALL_ROWS);
    for (uint32_t i = 0; i < m->n_layers; i++) {
        lks_attention attention = {
            m->wide, m->ones, m->ones, 1e-6f, 0.088f, 0, i * lks_kv_layer_bytes(KV_HEADS, HEAD_DIM)};
        RUN(NORM, rms_norm(m->device, m->x, m->ones, m->dim, 1e-6f, LKS_ALL_ROWS));
        RUN(QKV, matmul(m->device, m->wide, &m->qkv[i]));
        RUN(ATTENTION, attention(m->device, &attention));
        RUN(OUT, matmul(m->device, m->x, &m->out[i]));
        RUN(NORM, rms_norm(m->device, m->x, m->ones, m->dim, 1e-6f, LKS_ALL_ROWS));
        RUN(GATE_UP, matmul(m->device, m->wide, &m->gate_up[i]));
        RUN(SWIGLU, swiglu(m->device, m->wide, m->ffn));
        RUN(DOWN, matmul(m->device, m->x, &m->down[i]));
    }
    RUN(HEAD, rms_norm(m->device, m->x, m->ones, m->dim, 1e-6f, LKS_OUTPUT_ROWS));
    RUN(HEAD, matmul(m->device, m->logits, &m->head));
    RUN(SAMPLE, sample(m->device, m->logits));
#undef RUN
}

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e3 + (double)time.tv_nsec / 1e6;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static bool time_case(model *m, selection *selections, const char *name) {
    static uint32_t tokens[MAX_ROWS], pages[MAX_PAGES], output_rows[MAX_STREAMS];
    static lks_span spans[MAX_STREAMS];
    static lks_sampler samplers[MAX_STREAMS];
    static lks_sample samples[MAX_STREAMS];
    char *rest;
    uint32_t streams = (uint32_t)strtoul(name, &rest, 10);
    uint32_t rows = *rest == 'x' ? (uint32_t)strtoul(rest + 1, &rest, 10) : 0;
    uint32_t depth = *rest == '@' ? (uint32_t)strtoul(rest + 1, &rest, 10) : 0;
    size_t each = (depth + rows) / LKS_KV_PAGE_ROWS + 1, n_rows = (size_t)streams * rows;
    if (n_rows == 0 || n_rows > MAX_ROWS || streams > MAX_STREAMS || streams * each > MAX_PAGES)
        return lks_fault_set(&m->fault, LKS_STATUS_UNSUPPORTED, "%s is malformed or too large", name);
    for (uint32_t i = 0; i < MAX_ROWS; i++)
        tokens[i] = (uint32_t)(lks_mix64(i) % VOCAB);
    for (uint32_t i = 0; i < MAX_PAGES; i++)
        pages[i] = i;
    for (uint32_t i = 0; i < streams; i++)
        spans[i] = (lks_span){rows, depth, pages + i * each};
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
    for (int column = 0; column <= ALL_OPS; column++) {
        double times[REPEATS];
        for (int i = 0; i < REPEATS; i++) {
            double start = now_ms();
            if (!m->ops->run(m->device, &step, pass, &selections[(column + ALL_OPS) % (ALL_OPS + 1)], samples,
                             &m->fault))
                return false;
            times[i] = now_ms() - start;
        }
        qsort(times, REPEATS, sizeof times[0], by_value);
        printf("%8.3f", times[REPEATS / 2]);
    }
    printf("\n");
    return true;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: %s {8b,0.6b} {Q4_K_M,Q8_0,BF16} STREAMSxROWS@DEPTH...\n", argv[0]);
        return 2;
    }
    bool large = strcmp(argv[1], "8b") == 0;
    static model m;
    m = (model){.ops = lks_backend_get(),
                .n_layers = large ? 36 : 28,
                .dim = large ? 4096 : 1024,
                .ffn = large ? 12288 : 3072,
                .n_heads = large ? 32 : 16};
    lks_type base = strcmp(argv[2], "Q8_0") == 0   ? LKS_TYPE_Q8_0
                    : strcmp(argv[2], "BF16") == 0 ? LKS_TYPE_BF16
                                                   : LKS_TYPE_Q4_K;
    size_t page_bytes = m.n_layers * lks_kv_layer_bytes(KV_HEADS, HEAD_DIM);
    void *arena = calloc(MAX_PAGES, page_bytes);
    selection selections[ALL_OPS + 1];
    for (int op = 0; op <= ALL_OPS; op++)
        selections[op] = (selection){&m, op};
    bool ok = (arena || lks_fault_set(&m.fault, LKS_STATUS_NO_MEMORY, "no memory for the KV pages")) &&
              m.ops->open(&m.device, 0, 0, 1, &m.fault) &&
              build(&m, base, base == LKS_TYPE_Q4_K ? LKS_TYPE_Q6_K : base) &&
              m.ops->attach_pages(m.device, arena, page_bytes, MAX_PAGES, &m.fault);
    if (ok)
        printf("%-4s %-7s step ms    norm     qkv  attend     out gate_up  swiglu    down    head  sample\n",
               argv[1], argv[2]);
    for (int i = 3; ok && i < argc; i++)
        ok = time_case(&m, selections, argv[i]);
    if (!ok)
        fprintf(stderr, "%s\n", m.fault.text);
    m.ops->close(m.device);
    free(arena);
    return ok ? 0 : 1;
}
