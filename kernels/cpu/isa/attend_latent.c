/* Some heads of one row against its list of vectors. A tile of the list is widened once, and serves as keys,
 * with a lane for each head, and as values, with a lane for each output. */
#include "kernels/cpu/isa/softmax.h"
#include "kernels/cpu/isa/vectors.h"

#define ROW_STRIDE (LKS_MAX_LATENT_DIM + 16) /* padded, or rows would share cache sets */

typedef struct {
    float queries[LKS_MAX_LATENT_DIM * LKS_BLOCK_HEADS]; /* [element][head] */
    float tile[LKS_TILE_KEYS * ROW_STRIDE];
    float scores[LKS_TILE_KEYS * LKS_BLOCK_HEADS], weights[LKS_BLOCK_HEADS * LKS_TILE_KEYS];
    /* Of the part. */
    float outs[LKS_BLOCK_HEADS * ROW_STRIDE], tops[LKS_BLOCK_HEADS];
    lks_lanes masses[LKS_BLOCK_HEADS];
} workspace;

static void prepare_queries(const lks_latent_heads *heads, const lks_turn *turn, workspace *work) {
    const size_t dim = heads->dim, n_lanes = lks_whole_lanes(heads->n_heads);
    const float scale = heads->score_scale * LKS_LOG2E;
    for (size_t head = 0; head < heads->n_heads; head++) {
        const float *x = heads->queries + head * dim;
        const float inverse = lks_inverse_rms(LKS_ISA(dot)(x, x, dim), dim, heads->form->norm_eps);
        float *q = work->outs + head * ROW_STRIDE;
        for (size_t i = 0; i < dim; i++)
            q[i] = x[i] * inverse;
        LKS_ISA(turn_pairs)(q, dim, turn, 1.0f);
        for (size_t i = 0; i < dim; i++)
            q[i] *= scale;
    }
    for (size_t head = heads->n_heads; head < n_lanes; head++)
        memset(work->outs + head * ROW_STRIDE, 0, dim * sizeof(float));
    LKS_ISA(transpose)(work->queries, LKS_BLOCK_HEADS, work->outs, ROW_STRIDE, n_lanes, dim);
}

static void attend_tile(const lks_latent_heads *heads, uint32_t first, uint32_t count, workspace *work) {
    const lks_type type = heads->form->rounds ? LKS_TYPE_F16 : LKS_TYPE_F32;
    const size_t dim = heads->dim, n_lanes = lks_whole_lanes(heads->n_heads);
    for (uint32_t key = 0; key < count; key++)
        LKS_ISA(widen)
    (work->tile + (size_t)key * ROW_STRIDE, type, lks_list_entry(&heads->list, first + key), dim);
    memset(work->scores, 0, sizeof work->scores);
    const lks_chains scoring = {.weights = (const uint8_t *)work->queries,
                                .x = work->tile,
                                .sums = work->scores,
                                .weight_stride = LKS_BLOCK_HEADS,
                                .x_stride = ROW_STRIDE,
                                .sums_stride = LKS_BLOCK_HEADS,
                                .depth = dim,
                                .n_rows = count,
                                .n_lanes = n_lanes};
    LKS_ISA(run_chains)(LKS_TYPE_F32, &scoring);
    LKS_ISA(transpose)(work->weights, LKS_TILE_KEYS, work->scores, LKS_BLOCK_HEADS, LKS_TILE_KEYS, n_lanes);
    for (size_t head = 0; head < heads->n_heads; head++)
        lks_weigh_tile(work->weights + head * LKS_TILE_KEYS, 0, (int)count, &work->tops[head],
                       &work->masses[head], work->outs + head * ROW_STRIDE, dim);
    /* A few columns of the tile at a time stay in the cache for all the heads. */
    for (size_t col = 0; col < dim; col += LKS_FP8_GROUP) {
        const lks_chains adding = {.weights = (const uint8_t *)(work->tile + col),
                                   .x = work->weights,
                                   .sums = work->outs + col,
                                   .weight_stride = ROW_STRIDE,
                                   .x_stride = LKS_TILE_KEYS,
                                   .sums_stride = ROW_STRIDE,
                                   .depth = count,
                                   .n_rows = heads->n_heads,
                                   .n_lanes = LKS_FP8_GROUP};
        LKS_ISA(run_chains)(LKS_TYPE_F32, &adding);
    }
}

static void attend_part(const lks_latent_heads *heads, uint32_t part, workspace *work) {
    const uint32_t end =
        (uint32_t)lks_min_size((size_t)(part + 1) * LKS_PART_KEYS, lks_list_length(&heads->list));
    for (size_t head = 0; head < heads->n_heads; head++) {
        memset(work->outs + head * ROW_STRIDE, 0, heads->dim * sizeof(float));
        work->tops[head] = -INFINITY;
        work->masses[head] = lks_lanes_all(0.0f);
    }
    for (uint32_t first = part * LKS_PART_KEYS; first < end; first += LKS_TILE_KEYS)
        attend_tile(heads, first, (uint32_t)lks_min_size(LKS_TILE_KEYS, end - first), work);
}

typedef struct {
    float top, mass;
} head_total;

static head_total start_head(float *y, float sink, size_t dim) {
    const float score = lks_clamp_score(sink * LKS_LOG2E), top = ceilf(score);
    memset(y, 0, dim * sizeof *y);
    return (head_total){top, lks_exp2(score - top)};
}

static void finish_head(float *y, head_total total, const lks_turn *turn, size_t dim) {
    for (size_t i = 0; i < dim; i++)
        y[i] = y[i] / total.mass + 0.0f;
    LKS_ISA(turn_pairs)(y, dim, turn, -1.0f);
}

void LKS_ISA(attend_latent)(float *y, const lks_latent_heads *heads) {
    const size_t dim = heads->dim, n_heads = heads->n_heads;
    const lks_turn turn = LKS_ISA(turn_at)(heads->form, heads->position);
    _Alignas(64) workspace work;
    head_total totals[LKS_BLOCK_HEADS];
    prepare_queries(heads, &turn, &work);
    for (size_t head = 0; head < n_heads; head++)
        totals[head] = start_head(y + head * dim, heads->sinks[head], dim);
    for (uint32_t part = 0; part < lks_count_latent_parts(&heads->list); part++) {
        attend_part(heads, part, &work);
        for (size_t head = 0; head < n_heads; head++)
            lks_fold_part(&totals[head].top, &totals[head].mass, y + head * dim, work.tops[head],
                          lks_lanes_halve(work.masses[head]), work.outs + head * ROW_STRIDE, dim);
    }
    for (size_t head = 0; head < n_heads; head++)
        finish_head(y + head * dim, totals[head], &turn, dim);
}

void LKS_ISA(attend_latent_part)(float *partials, size_t head_stride, const lks_latent_heads *heads,
                                 uint32_t part) {
    const size_t dim = heads->dim;
    const lks_turn turn = LKS_ISA(turn_at)(heads->form, heads->position);
    _Alignas(64) workspace work;
    prepare_queries(heads, &turn, &work);
    attend_part(heads, part, &work);
    for (size_t head = 0; head < heads->n_heads; head++) {
        float *partial = partials + head * head_stride + part * lks_latent_partial_floats(dim);
        memcpy(partial, work.outs + head * ROW_STRIDE, dim * sizeof *partial);
        partial[dim] = work.tops[head];
        partial[dim + 1] = lks_lanes_halve(work.masses[head]);
    }
}

void LKS_ISA(fold_latent_parts)(float *y, const float *partials, size_t head_stride,
                                const lks_latent_heads *heads) {
    const size_t dim = heads->dim;
    const lks_turn turn = LKS_ISA(turn_at)(heads->form, heads->position);
    for (size_t head = 0; head < heads->n_heads; head++, y += dim) {
        head_total total = start_head(y, heads->sinks[head], dim);
        for (uint32_t part = 0; part < lks_count_latent_parts(&heads->list); part++) {
            const float *partial = partials + head * head_stride + part * lks_latent_partial_floats(dim);
            lks_fold_part(&total.top, &total.mass, y, partial[dim], partial[dim + 1], partial, dim);
        }
        finish_head(y, total, &turn, dim);
    }
}
