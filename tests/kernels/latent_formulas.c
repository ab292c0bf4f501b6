#include "tests/kernels/latent_formulas.h"

#include "tests/kernels/small_floats.h"

#define TILE 64
#define PART 256
#define HEAD_STRIDE 7 /* heads are slow, and all alike */

static void read_inputs(const latent_layer *layer, course_row row, size_t first_col, size_t dim, float *x) {
    for (size_t i = 0; i < dim; i++)
        x[i] = layer_input(layer, row, first_col + i);
}

static void turn(const latent_layer *layer, float *x, size_t dim, uint32_t position, float direction) {
    x += dim - layer->form.rotated_dim;
    for (size_t i = 0; i < layer->form.rotated_dim / 2; i++) {
        float cosine, sine, a = x[2 * i], b = x[2 * i + 1];
        lks_rope_angle(position, layer->frequencies[i], 1, &cosine, &sine);
        x[2 * i] = fmaf(a, cosine, -(b * (direction * sine)));
        x[2 * i + 1] = fmaf(b, cosine, a * (direction * sine));
    }
}

static void round_index(float *x) {
    for (size_t apart = 1; apart < LKS_INDEX_DIM; apart *= 2)
        for (size_t i = 0; i < LKS_INDEX_DIM; i++)
            if (!(i & apart)) {
                const float a = x[i], b = x[i + apart];
                x[i] = a + b;
                x[i + apart] = a - b;
            }
    for (size_t i = 0; i < LKS_INDEX_DIM; i++)
        x[i] *= (float)sqrt(1.0 / LKS_INDEX_DIM);
    round_groups(&e2m1, x, LKS_INDEX_DIM);
}

static float pool_channel(const latent_layer *layer, size_t compressor, uint32_t first, size_t channel) {
    const uint32_t ratio = layer->shape.ratio, width = layer->compressors[compressor].source.width / 2;
    float gates[LKS_KV_CHECKPOINT_ROWS], values[LKS_KV_CHECKPOINT_ROWS], top = -INFINITY, mass = 0, sum = 0;
    size_t count = 0;
    for (course_row row = {.position = ratio == 4 && first > 0 ? first - 4 : first};
         row.position < first + ratio; row.position++) {
        const size_t at = ratio == 4 && row.position >= first ? width / 2 + channel : channel,
                     col = layer->source_cols[compressor] + at;
        values[count] = layer_input(layer, row, col);
        gates[count] = layer_input(layer, row, col + width) +
                       layer->gate_biases[compressor][(size_t)(row.position % ratio) * width + at];
        top = fmaxf(top, gates[count++]);
    }
    for (size_t slot = 0; slot < count; slot++) {
        const float share = lks_exp2((gates[slot] - top) * LKS_LOG2E);
        mass += share;
        sum = fmaf(share, values[slot], sum);
    }
    return sum / mass;
}

void check_portable_row(const latent_layer *layer, size_t compressor, course_row row, const float *got) {
    const uint32_t dim = layer->compressors[compressor].dim,
                   first = row.position + 1 - layer->compressors[compressor].ratio;
    float x[LKS_MAX_LATENT_DIM] = {0};
    for (size_t i = 0; i < dim; i++)
        x[i] = compressor == WINDOW ? layer_input(layer, row, layer->source_cols[WINDOW] + i)
                                    : pool_channel(layer, compressor, first, i);
    portable_rms_norm(x, x, layer->norms[compressor], dim, layer->form.norm_eps);
    turn(layer, x, dim, first, 1);
    if (layer->form.rounds && compressor == INDEX)
        round_index(x);
    else if (layer->form.rounds)
        round_groups(&e4m3, x, dim - layer->form.rotated_dim);
    const char *what = rig_text("compressor %zu at position %u, by the formulas", compressor, row.position);
    for (size_t i = 0; i < dim; i++)
        expect_near(layer_element(layer, got, i),
                    layer->form.rounds ? lks_f16_to_f32(lks_f32_to_f16(x[i])) : x[i], 0.0, what, i);
}

static float chain(const latent_layer *layer, const float *query, const float *stored_row, size_t dim) {
    float sum = 0;
    for (size_t i = 0; i < dim; i++)
        sum = fmaf(query[i], layer_element(layer, stored_row, i), sum);
    return sum;
}

void check_portable_choice(const latent_layer *layer, course_row row, const uint32_t *chosen) {
    float queries[LKS_MAX_INDEX_HEADS][LKS_INDEX_DIM] = {0}, worst_kept = INFINITY, best_left = -INFINITY;
    for (size_t head = 0; head < layer->shape.index_heads; head++) {
        read_inputs(layer, row, layer->index_query_col + head * LKS_INDEX_DIM, LKS_INDEX_DIM, queries[head]);
        turn(layer, queries[head], LKS_INDEX_DIM, row.position, 1);
        if (layer->form.rounds)
            round_index(queries[head]);
    }
    for (uint32_t j = 0, n_kept = 0; j < (row.position + 1) / 4; j++) {
        float lanes[32] = {0};
        for (size_t head = 0; head < layer->shape.index_heads; head++) {
            const float product =
                chain(layer, queries[head], layer->stored[INDEX] + j * layer_row_width(layer, INDEX),
                      LKS_INDEX_DIM);
            lanes[head % 32] = fmaf(layer_input(layer, row, layer->weight_col + head) * layer->indexer.scale,
                                    fmaxf(product, 0), lanes[head % 32]);
        }
        const float score = portable_halve(lanes, 32);
        const bool is_kept = n_kept < layer->shape.n_chosen && chosen[n_kept] == j;
        require(is_kept ? score > best_left : score <= worst_kept,
                "by the formulas, position %u must %s row %u", row.position, is_kept ? "leave" : "keep", j);
        worst_kept = is_kept ? fminf(worst_kept, score) : worst_kept;
        best_left = is_kept ? best_left : fmaxf(best_left, score);
        n_kept += is_kept;
    }
}

typedef struct {
    float top, masses[8], out[LKS_MAX_LATENT_DIM];
} softmax;

static void add_tile(const latent_layer *layer, const float *query, const float *const *vectors, size_t count,
                     softmax *part) {
    const size_t dim = layer->shape.dim;
    float scores[TILE], top = part->top;
    for (size_t j = 0; j < count; j++) {
        scores[j] = chain(layer, query, vectors[j], dim);
        top = fmaxf(top, ceilf(scores[j]));
    }
    const float shrink = lks_exp2(part->top - top);
    part->top = top;
    for (size_t lane = 0; lane < COUNT(part->masses); lane++)
        part->masses[lane] *= shrink;
    for (size_t i = 0; i < dim; i++)
        part->out[i] *= shrink;
    for (size_t j = 0; j < count; j++) {
        const float share = lks_exp2(scores[j] - top);
        part->masses[j % 8] += share;
        for (size_t i = 0; i < dim; i++)
            part->out[i] = fmaf(share, layer_element(layer, vectors[j], i), part->out[i]);
    }
}

static void find_query(const latent_layer *layer, course_row row, size_t head, float *query) {
    const size_t dim = layer->shape.dim;
    read_inputs(layer, row, layer->query_col + head * dim, dim, query);
    const float gain = 1 / sqrtf(portable_dot(query, query, dim) / (float)dim + layer->form.norm_eps);
    for (size_t i = 0; i < dim; i++)
        query[i] *= gain;
    turn(layer, query, dim, row.position, 1);
    for (size_t i = 0; i < dim; i++)
        query[i] *= layer->attention.score_scale * LKS_LOG2E;
}

void check_portable_attention(const latent_layer *layer, course_row row, const float *const *vectors,
                              size_t count, const float *got) {
    const size_t dim = layer->shape.dim;
    for (size_t head = row.position % HEAD_STRIDE; head < layer->shape.n_heads; head += HEAD_STRIDE) {
        float query[LKS_MAX_LATENT_DIM] = {0}, out[LKS_MAX_LATENT_DIM] = {0};
        float top = ceilf(layer->sinks[head] * LKS_LOG2E),
              mass = lks_exp2(layer->sinks[head] * LKS_LOG2E - top);
        find_query(layer, row, head, query);
        for (size_t first = 0; first < count; first += PART) {
            softmax part = {.top = -INFINITY};
            for (size_t j = first; j < first + PART && j < count; j += TILE)
                add_tile(layer, query, vectors + j, count - j < TILE ? count - j : TILE, &part);
            const float new_top = fmaxf(top, part.top), a = lks_exp2(top - new_top),
                        b = lks_exp2(part.top - new_top);
            top = new_top;
            mass = fmaf(portable_halve(part.masses, 8), b, mass * a);
            for (size_t i = 0; i < dim; i++)
                out[i] = fmaf(part.out[i], b, out[i] * a);
        }
        for (size_t i = 0; i < dim; i++)
            out[i] /= mass;
        turn(layer, out, dim, row.position, -1);
        const char *what = rig_text("head %zu at position %u, by the formulas", head, row.position);
        for (size_t i = 0; i < dim; i++)
            expect_near(got[head * dim + i], out[i], 0.0, what, i);
    }
}
