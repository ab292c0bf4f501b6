/* Some heads of one row against its list of vectors. */
#include "kernels/cpu/isa/latent_tiles.h"
#include "kernels/cpu/isa/vectors.h"

static void prepare_queries(const lks_latent_heads *heads, const lks_turn *turn, lks_latent_work *work) {
    const size_t dim = heads->dim;
    const float scale = heads->score_scale * LKS_LOG2E;
    for (size_t head = 0; head < heads->n_heads; head++) {
        const float *x = heads->queries + head * dim;
        const float inverse = lks_inverse_rms(LKS_ISA(dot)(x, x, dim), dim, heads->form->norm_eps);
        float *q = work->outs + head * LKS_LATENT_STRIDE;
        for (size_t i = 0; i < dim; i++)
            q[i] = x[i] * inverse;
        LKS_ISA(turn_pairs)(q, dim, turn, 1.0f);
        for (size_t i = 0; i < dim; i++)
            q[i] *= scale;
    }
    work->n_heads = heads->n_heads;
    work->dim = dim;
    LKS_ISA(take_queries)(work->queries, work);
}

static void attend_part(const lks_latent_heads *heads, uint32_t part, lks_latent_work *work) {
    const lks_type type = heads->form->rounds ? LKS_TYPE_F16 : LKS_TYPE_F32;
    const uint32_t end =
        (uint32_t)lks_min_size((size_t)(part + 1) * LKS_PART_KEYS, lks_list_length(&heads->list));
    LKS_ISA(start_latent_part)(work);
    for (uint32_t first = part * LKS_PART_KEYS; first < end; first += LKS_TILE_KEYS) {
        const uint32_t count = (uint32_t)lks_min_size(LKS_TILE_KEYS, end - first);
        for (uint32_t key = 0; key < count; key++) {
            const void *entry = lks_list_entry(&heads->list, first + key);
            LKS_ISA(widen)(work->tile + (size_t)key * LKS_LATENT_STRIDE, type, entry, heads->dim);
        }
        LKS_ISA(attend_latent_tile)(work, count < LKS_TILE_KEYS ? ((uint64_t)1 << count) - 1 : UINT64_MAX);
    }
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
    lks_latent_work work;
    head_total totals[LKS_BLOCK_HEADS];
    prepare_queries(heads, &turn, &work);
    for (size_t head = 0; head < n_heads; head++)
        totals[head] = start_head(y + head * dim, heads->sinks[head], dim);
    for (uint32_t part = 0; part < lks_count_latent_parts(&heads->list); part++) {
        attend_part(heads, part, &work);
        for (size_t head = 0; head < n_heads; head++)
            lks_fold_part(&totals[head].top, &totals[head].mass, y + head * dim, work.tops[head],
                          lks_lanes_halve(work.masses[head]), work.outs + head * LKS_LATENT_STRIDE, dim);
    }
    for (size_t head = 0; head < n_heads; head++)
        finish_head(y + head * dim, totals[head], &turn, dim);
}

void LKS_ISA(attend_latent_part)(float *partials, size_t head_stride, const lks_latent_heads *heads,
                                 uint32_t part) {
    const size_t dim = heads->dim;
    const lks_turn turn = LKS_ISA(turn_at)(heads->form, heads->position);
    lks_latent_work work;
    prepare_queries(heads, &turn, &work);
    attend_part(heads, part, &work);
    for (size_t head = 0; head < heads->n_heads; head++) {
        float *partial = partials + head * head_stride + part * lks_latent_partial_floats(dim);
        memcpy(partial, work.outs + head * LKS_LATENT_STRIDE, dim * sizeof *partial);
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
