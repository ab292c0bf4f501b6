/* tests/bench/op_times.c: the operations of a Qwen3-shaped step.
 * usage: op_times [--math NAME] {8b,0.6b} {Q4_K_M,Q8_0,BF16} STREAMSxROWS@DEPTH... */
#include <stdio.h>

#include "tests/bench/step_timer.h"

enum { MAX_LAYERS = 36, HEAD_DIM = 128, KV_HEADS = 8, VOCAB = 151936 };
enum { NORM, QKV, ATTENTION, OUT, GATE_UP, SWIGLU, DOWN, HEAD, SAMPLE };
static const char *const op_names[] = {"norm",   "qkv",  "attend", "out",    "gate_up",
                                       "swiglu", "down", "head",   "sample", NULL};

typedef struct {
    lks_device *device;
    uint32_t n_layers, dim, ffn, n_heads;
    lks_matmul qkv[MAX_LAYERS], out[MAX_LAYERS], gate_up[MAX_LAYERS], down[MAX_LAYERS], head;
    float *x, *wide, *logits, *ones;
} model;

static bool build(step_timer *t, model *m, lks_type base, lks_type high) {
    static float ones[4096];
    m->device = t->device;
    for (size_t i = 0; i < sizeof ones / sizeof ones[0]; i++)
        ones[i] = 1.0f;
    uint32_t q = m->n_heads * HEAD_DIM, kv = KV_HEADS * HEAD_DIM, dim = m->dim, layers = m->n_layers;
    for (uint32_t i = 0; i < layers; i++) {
        lks_type more = i < layers / 8 || i >= 7 * layers / 8 || (i - layers / 8) % 3 == 2 ? high : base;
        m->qkv[i] = (lks_matmul){{random_matrix(t, base, q, dim), random_matrix(t, base, kv, dim),
                                  random_matrix(t, more, kv, dim)},
                                 3,
                                 .accumulate = false};
        m->out[i] = (lks_matmul){{random_matrix(t, base, dim, q)}, 1, .accumulate = true};
        m->gate_up[i] =
            (lks_matmul){{random_matrix(t, base, m->ffn, dim), random_matrix(t, base, m->ffn, dim)},
                         2,
                         .accumulate = false};
        m->down[i] = (lks_matmul){{random_matrix(t, more, dim, m->ffn)}, 1, .accumulate = true};
    }
    m->head = (lks_matmul){{random_matrix(t, high, VOCAB, dim)}, 1, .accumulate = false};
    m->x = t->ops->floats(t->device, (size_t)MAX_ROWS * dim, NULL, &t->fault);
    m->wide = t->ops->floats(t->device, (size_t)MAX_ROWS * 2 * m->ffn, NULL, &t->fault);
    m->logits = t->ops->floats(t->device, (size_t)MAX_STREAMS * VOCAB, NULL, &t->fault);
    m->ones = t->ops->floats(t->device, dim, ones, &t->fault);
    lks_limits limits = {MAX_ROWS, MAX_STREAMS, m->ffn, VOCAB, m->n_heads, KV_HEADS, .head_dim = HEAD_DIM};
    return t->fault.status == LKS_STATUS_OK && t->ops->reserve(t->device, &limits, &t->fault);
}

static void pass(void *context, const lks_step *step) {
    (void)step;
    const selection *chosen = context;
    const model *m = chosen->model;
    const lks_backend *ops = chosen->ops;
    ops->embed(m->device, m->x, m->head.parts[0]);
    ops->rope(m->device, m->ones, 1.0f);
    /* A matmul that runs alone still needs an operand of its width. */
    if (chosen->only == DOWN)
        ops->swiglu(m->device, m->wide, m->ffn);
    else if (chosen->only == OUT)
        ops->take_rows(m->device, m->wide, m->n_heads * HEAD_DIM);
    else
        ops->rms_norm(m->device, m->x, m->ones, m->dim, 1e-6f, LKS_ALL_ROWS);
    for (uint32_t i = 0; i < m->n_layers; i++) {
        lks_attention attention = {m->wide, m->ones,
                                   m->ones, 1e-6f,
                                   0.088f,  .layer_offset = i * lks_kv_layer_bytes(KV_HEADS, HEAD_DIM)};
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
}

int main(int argc, char **argv) {
    const lks_backend *backend = choose_backend(&argc, &argv);
    static const lks_type types[] = {LKS_TYPE_Q4_K, LKS_TYPE_Q8_0, LKS_TYPE_BF16};
    const int size = argc < 4 ? -1 : find_word(argv[1], (const char *const[]){"0.6b", "8b", NULL});
    const int type =
        argc < 4 ? -1 : find_word(argv[2], (const char *const[]){"Q4_K_M", "Q8_0", "BF16", NULL});
    if (size < 0 || type < 0) {
        fprintf(stderr, "usage: %s [--math NAME] {8b,0.6b} {Q4_K_M,Q8_0,BF16} STREAMSxROWS@DEPTH...\n",
                argv[0]);
        return 2;
    }
    const bool large = size == 1;
    static model m;
    m = (model){.n_layers = large ? 36 : 28,
                .dim = large ? 4096 : 1024,
                .ffn = large ? 12288 : 3072,
                .n_heads = large ? 32 : 16};
    const lks_type base = types[type];
    step_timer timer = {.ops = backend, .vocab = VOCAB};
    if (timer.ops->open(&timer.device, 0, 0, 1, &timer.fault) &&
        build(&timer, &m, base, base == LKS_TYPE_Q4_K ? LKS_TYPE_Q6_K : base) &&
        attach_test_pages(&timer, m.n_layers * lks_kv_layer_bytes(KV_HEADS, HEAD_DIM)))
        time_cases(&timer, pass, &m, op_names, argv + 3);
    return close_timer(&timer);
}
