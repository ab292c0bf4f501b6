/* tests/bench/op_times_v4.c: the operations of DeepSeek V4 Flash's layers, of ratios 4 and 128 in turn. Each
 * reads buffers of its own, so that it has the same work alone. Routing is uniform.
 * usage: op_times_v4 [--math NAME] LAYERS {q2,MXFP4,Q4_K} STREAMSxROWS@DEPTH... */
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/step_timer.h"

enum { MAX_LAYERS = 44, DIM = 4096, RANK = 1024, HEADS = 64, HEAD_DIM = 512, GROUPS = 8, WINDOW = 128 };
enum { EXPERTS = 256, CHOSEN = 6, FFN = 2048, INDEX_HEADS = 64, TOP_K = 512, LONG_RATIO = 128 };
enum { QUERY_COLS = HEADS * HEAD_DIM + INDEX_HEADS * LKS_INDEX_DIM, NARROW_COLS = GROUPS * RANK };
enum { LAYER_PAGE_BYTES = 20 << 10, INDEX_AT = 16 << 10, RING_BYTES = 640 << 10 };
enum {
    COLLAPSE,
    EXPAND,
    INPUTS,
    QUERIES,
    COMPRESS,
    INDEX,
    ATTEND,
    KEEP,
    OUT_A,
    OUT_B,
    SHARED,
    ROUTED,
    DOWN,
    ROWS
};
static const char *const op_names[] = {"mix",    "expand",  "inputs", "queries", "pool",
                                       "index",  "attend",  "keep",   "out_a",   "out_b",
                                       "shared", "experts", "down",   "rows",    NULL};

typedef struct {
    lks_matmul inputs, queries, out_a, out_b, shared, down;
    lks_mixer mixers[2];
    lks_experts experts;
} layer;

typedef struct {
    lks_device *device;
    uint32_t n_layers;
    layer layers[MAX_LAYERS];
    const float *noise;
    float *streams, *inputs, *queries, *narrow, *window, *chosen, *y;
} model;

static void add_part(step_timer *t, lks_matmul *matmul, lks_type type, uint32_t rows, uint32_t cols) {
    matmul->parts[matmul->n_parts++] = random_matrix(t, type, rows, cols);
}

static void build_layer(step_timer *t, layer *l, bool is_indexed, const float *noise, const lks_type *types) {
    add_part(t, &l->inputs, LKS_TYPE_Q8_0, RANK, DIM);
    add_part(t, &l->inputs, LKS_TYPE_Q8_0, HEAD_DIM, DIM);
    add_part(t, &l->inputs, LKS_TYPE_F16, is_indexed ? 4 * HEAD_DIM : 2 * HEAD_DIM, DIM);
    add_part(t, &l->queries, LKS_TYPE_Q8_0, HEADS * HEAD_DIM, RANK);
    if (is_indexed) {
        add_part(t, &l->inputs, LKS_TYPE_F16, 4 * LKS_INDEX_DIM + INDEX_HEADS, DIM);
        add_part(t, &l->queries, LKS_TYPE_F16, INDEX_HEADS * LKS_INDEX_DIM, RANK);
    }
    for (int group = 0; group < GROUPS; group++)
        add_part(t, &l->out_a, LKS_TYPE_Q8_0, RANK, HEADS * HEAD_DIM / GROUPS);
    add_part(t, &l->out_b, LKS_TYPE_Q8_0, DIM, GROUPS * RANK);
    add_part(t, &l->shared, LKS_TYPE_F16, EXPERTS, DIM);
    add_part(t, &l->shared, LKS_TYPE_Q8_0, 2 * FFN, DIM);
    add_part(t, &l->down, LKS_TYPE_Q8_0, DIM, FFN);
    l->out_a.is_grouped = l->down.accumulate = true;
    for (int i = 0; i < 2; i++)
        l->mixers[i] = (lks_mixer){random_floats(t, (size_t)LKS_STREAM_GATES * LKS_STREAMS * DIM),
                                   noise,
                                   noise,
                                   noise,
                                   DIM,
                                   20,
                                   1e-6f,
                                   1e-6f,
                                   false};
    l->experts = (lks_experts){random_bank(t, types[0], EXPERTS, FFN, DIM),
                               random_bank(t, types[0], EXPERTS, FFN, DIM),
                               random_bank(t, types[1], EXPERTS, DIM, FFN), 10.0f, false};
}

static bool build(step_timer *t, model *m, const lks_type *types) {
    m->device = t->device;
    m->noise = random_floats(t, (size_t)MAX_ROWS * EXPERTS + (size_t)MAX_LAYERS * EXPERTS);
    for (uint32_t i = 0; i < m->n_layers; i++)
        build_layer(t, &m->layers[i], i % 2 == 0, m->noise, types);
    m->streams = random_floats(t, (size_t)MAX_ROWS * LKS_STREAMS * DIM);
    m->queries = t->ops->floats(t->device, (size_t)MAX_ROWS * QUERY_COLS, NULL, &t->fault);
    float **narrow[] = {&m->inputs, &m->narrow, &m->window, &m->chosen, &m->y};
    for (size_t i = 0; i < sizeof narrow / sizeof narrow[0]; i++)
        *narrow[i] = t->ops->floats(t->device, (size_t)MAX_ROWS * NARROW_COLS, NULL, &t->fault);
    lks_limits limits = {.max_rows = MAX_ROWS,
                         .max_outputs = MAX_STREAMS,
                         .max_cols = HEADS * HEAD_DIM,
                         .vocab = 1,
                         .stream_dim = DIM,
                         .experts = {EXPERTS, CHOSEN, DIM, FFN},
                         .latent = {HEADS, HEAD_DIM, 1 << 18}};
    lks_state_room room = {.seat_bytes = (size_t)m->n_layers * LKS_MAX_RINGS * RING_BYTES,
                           .n_seats = MAX_STREAMS};
    return t->ops->reserve(t->device, &limits, &t->fault) &&
           attach_test_pages(t, (size_t)m->n_layers * LAYER_PAGE_BYTES) &&
           t->ops->attach_state(t->device, &room, &t->fault);
}

static void attend(const selection *chosen, size_t index) {
    const model *m = chosen->model;
    const lks_backend *ops = chosen->ops;
    bool is_indexed = index % 2 == 0;
    uint32_t ratio = is_indexed ? LKS_INDEXED_RATIO : LONG_RATIO, reach = is_indexed ? 7 : LONG_RATIO - 1;
    uint32_t width = (is_indexed ? 4 : 2) * HEAD_DIM, count = is_indexed ? 3 : 2;
    uint32_t stride = RANK + HEAD_DIM + width + (is_indexed ? 4 * LKS_INDEX_DIM + INDEX_HEADS : 0);
    size_t page = index * LAYER_PAGE_BYTES, seat = index * LKS_MAX_RINGS * RING_BYTES;
    const float *pending = m->inputs + RANK + HEAD_DIM;
    lks_latent_form form = {m->noise, LKS_MAX_ROTATED_DIM, 1e-6f, true};
    lks_ring rings[] = {
        {{m->window, HEAD_DIM / 2}, HEAD_DIM / 2, WINDOW, .seat_offset = seat},
        {{pending, stride}, width, reach, .seat_offset = seat + RING_BYTES},
        {{pending + width, stride}, 4 * LKS_INDEX_DIM, reach, .seat_offset = seat + (size_t)2 * RING_BYTES},
    };
    lks_compressor compressors[] = {
        {1, HEAD_DIM, {.fresh = {m->inputs + RANK, stride}}, .norm = m->noise, .window_rows = m->window},
        {ratio, HEAD_DIM, rings[1], m->noise, m->noise, .page_offset = page},
        {ratio, LKS_INDEX_DIM, rings[2], m->noise, m->noise, true, .page_offset = page + INDEX_AT},
    };
    lks_columns queries = {m->queries, is_indexed ? QUERY_COLS : HEADS * HEAD_DIM};
    uint32_t *picked = is_indexed ? (uint32_t *)(void *)m->chosen : NULL;
    lks_indexer indexer = {{queries.first + (size_t)HEADS * HEAD_DIM, queries.stride},
                           {m->inputs + stride - INDEX_HEADS, stride},
                           INDEX_HEADS,
                           TOP_K,
                           0.011f,
                           page + INDEX_AT,
                           picked};
    lks_latent_attention attention = {queries, HEADS, HEAD_DIM, m->noise, 0.044f, rings[0],
                                      0,       ratio, page,     picked,   TOP_K};
    RUN(COMPRESS, compress(m->device, &form, compressors, count));
    if (is_indexed)
        RUN(INDEX, choose_rows(m->device, &form, &indexer));
    RUN(ATTEND, attend_latent(m->device, &form, &attention));
    RUN(KEEP, keep_rows(m->device, rings, count));
}

static void pass(void *context, const lks_step *step) {
    (void)step;
    const selection *chosen = context;
    const model *m = chosen->model;
    const lks_backend *ops = chosen->ops;
    /* A matmul that runs alone still needs an operand of its width. */
    static const uint32_t widths[ALL_OPS + 1] = {
        [QUERIES] = RANK, [OUT_A] = HEADS * HEAD_DIM, [OUT_B] = NARROW_COLS, [DOWN] = FFN};
    ops->take_rows(m->device, m->queries, widths[chosen->only] ? widths[chosen->only] : DIM);
    for (size_t i = 0; i < m->n_layers; i++) {
        const layer *l = &m->layers[i];
        lks_router router = {{m->noise + i * EXPERTS, EXPERTS},
                             EXPERTS,
                             CHOSEN,
                             LKS_SCORE_SQRT_SOFTPLUS,
                             .normalizes = true,
                             .scale = 1.5f};
        RUN(COLLAPSE, collapse_streams(m->device, m->streams, &l->mixers[0]));
        RUN(INPUTS, matmul(m->device, m->inputs, &l->inputs));
        RUN(ROWS, rms_norm_columns(m->device, (lks_columns){m->inputs, RANK}, m->noise, RANK, 1e-6f));
        RUN(QUERIES, matmul(m->device, m->queries, &l->queries));
        attend(chosen, i);
        RUN(OUT_A, matmul(m->device, m->narrow, &l->out_a));
        RUN(ROWS, take_rows(m->device, m->narrow, NARROW_COLS));
        RUN(OUT_B, matmul(m->device, m->y, &l->out_b));
        RUN(EXPAND, expand_streams(m->device, m->streams, m->y, DIM));
        RUN(COLLAPSE, collapse_streams(m->device, m->streams, &l->mixers[1]));
        RUN(SHARED, matmul(m->device, m->narrow, &l->shared));
        RUN(ROUTED, experts(m->device, m->y, &router, &l->experts));
        RUN(ROWS,
            swiglu_columns(m->device, (lks_columns){m->narrow + EXPERTS, EXPERTS + 2 * FFN}, FFN, 10.0f));
        RUN(DOWN, matmul(m->device, m->y, &l->down));
        RUN(EXPAND, expand_streams(m->device, m->streams, m->y, DIM));
    }
}

int main(int argc, char **argv) {
    const lks_backend *backend = choose_backend(&argc, &argv);
    static model m;
    m.n_layers = argc < 4 ? 0 : (uint32_t)strtoul(argv[1], NULL, 10);
    static const lks_type types[][2] = {
        {LKS_TYPE_IQ2_XXS, LKS_TYPE_Q2_K}, {LKS_TYPE_MXFP4, LKS_TYPE_MXFP4}, {LKS_TYPE_Q4_K, LKS_TYPE_Q4_K}};
    const int type = argc < 4 ? -1 : find_word(argv[2], (const char *const[]){"q2", "MXFP4", "Q4_K", NULL});
    if (m.n_layers == 0 || m.n_layers > MAX_LAYERS || type < 0) {
        fprintf(stderr, "usage: %s [--math NAME] LAYERS {q2,MXFP4,Q4_K} STREAMSxROWS@DEPTH...\n", argv[0]);
        return 2;
    }
    step_timer timer = {.ops = backend, .vocab = 1};
    if (timer.ops->open(&timer.device, 0, 0, 1, &timer.fault) && build(&timer, &m, types[type]))
        time_cases(&timer, pass, &m, op_names, argv + 3);
    return close_timer(&timer);
}
