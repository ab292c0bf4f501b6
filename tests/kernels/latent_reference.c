#include "tests/kernels/latent_reference.h"

#include "tests/kernels/latent_formulas.h"
#include "tests/kernels/small_floats.h"

static void widen(const latent_layer *layer, const float *row, size_t dim, double *x) {
    for (size_t i = 0; i < dim; i++)
        x[i] = layer_element(layer, row, i);
}

static void read_inputs(const latent_layer *layer, course_row row, size_t first_col, size_t dim, double *x) {
    for (size_t i = 0; i < dim; i++)
        x[i] = layer_input(layer, row, first_col + i);
}

static double dot(const double *a, const double *b, size_t dim) {
    double sum = 0;
    for (size_t i = 0; i < dim; i++)
        sum += a[i] * b[i];
    return sum;
}

static double largest_of(const double *x, size_t count) {
    double largest = 0;
    for (size_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(x[i]));
    return largest;
}

static void normalize(const latent_layer *layer, double *x, size_t dim, const float *weights) {
    const double root = sqrt(dot(x, x, dim) / (double)dim + layer->form.norm_eps);
    for (size_t i = 0; i < dim; i++)
        x[i] = x[i] / root * (weights ? weights[i] : 1);
}

/* The angle is an f32 product, as it is in training. */
static void rotate(const latent_layer *layer, double *x, size_t dim, double position) {
    x += dim - layer->form.rotated_dim;
    for (size_t i = 0; i < layer->form.rotated_dim / 2; i++) {
        const double angle = (float)position * layer->frequencies[i], a = x[2 * i], b = x[2 * i + 1];
        x[2 * i] = a * cos(angle) - b * sin(angle);
        x[2 * i + 1] = a * sin(angle) + b * cos(angle);
    }
}

typedef struct {
    double low, high;
} range;

/* What each element may be stored as, if it was computed within `error` of the vector's largest. */
static void find_ranges(const latent_layer *layer, double *x, size_t dim, bool is_index, double error,
                        range *ranges) {
    const small_float *format = is_index ? &e2m1 : &e4m3;
    const size_t n_rounded = !layer->form.rounds ? 0 : is_index ? dim : dim - layer->form.rotated_dim;
    if (is_index && layer->form.rounds) {
        exact_hadamard(x);
        for (size_t i = 0; i < dim; i++)
            x[i] /= sqrt(LKS_INDEX_DIM);
    }
    error *= largest_of(x, dim);
    double largest = 0;
    for (size_t i = 0; i < n_rounded; i++) {
        if (i % format->group == 0)
            largest = largest_of(x + i, i + format->group < n_rounded ? format->group : n_rounded - i);
        ranges[i] = (range){fmin(round_small_float(format, x[i] - error, largest - error),
                                 round_small_float(format, x[i] - error, largest + error)),
                            fmax(round_small_float(format, x[i] + error, largest - error),
                                 round_small_float(format, x[i] + error, largest + error))};
    }
    for (size_t i = n_rounded; i < dim; i++) {
        const double slack = error + (layer->form.rounds ? 0x1p-11 * fabs(x[i]) : 0);
        ranges[i] = (range){x[i] - slack, x[i] + slack};
    }
}

/* Groups of 4 take the first halves of the group before, and their own second halves. */
static void pool(const latent_layer *layer, size_t compressor, uint32_t first, double *x) {
    const uint32_t ratio = layer->shape.ratio, dim = layer->compressors[compressor].dim;
    const uint32_t width = ratio == 4 ? 2 * dim : dim;
    for (size_t channel = 0; channel < dim; channel++) {
        double mass = 0, sum = 0;
        for (uint32_t position = ratio == 4 && first > 0 ? first - 4 : first; position < first + ratio;
             position++) {
            const course_row row = {.position = position};
            const size_t at = ratio == 4 && position >= first ? dim + channel : channel,
                         col = layer->source_cols[compressor] + at;
            const double share = exp((double)layer_input(layer, row, col + width) +
                                     layer->gate_biases[compressor][(size_t)(position % ratio) * width + at]);
            mass += share;
            sum += share * layer_input(layer, row, col);
        }
        x[channel] = sum / mass;
    }
}

void check_stored_row(const latent_layer *layer, size_t compressor, course_row row, const float *got) {
    const uint32_t dim = layer->compressors[compressor].dim,
                   first = row.position + 1 - layer->compressors[compressor].ratio;
    double x[LKS_MAX_LATENT_DIM] = {0}, stored[LKS_MAX_LATENT_DIM];
    range ranges[LKS_MAX_LATENT_DIM];
    if (compressor == WINDOW)
        read_inputs(layer, row, layer->source_cols[WINDOW], dim, x);
    else
        pool(layer, compressor, first, x);
    normalize(layer, x, dim, layer->norms[compressor]);
    rotate(layer, x, dim, first);
    find_ranges(layer, x, dim, compressor == INDEX, compressor == WINDOW ? 2e-6 : 4e-5, ranges);
    widen(layer, got, dim, stored);
    for (size_t i = 0; i < dim; i++)
        require(
            stored[i] >= ranges[i].low && stored[i] <= ranges[i].high,
            "compressor %zu at position %u: element %zu is %.9g, not in [%.9g, %.9g]; unrounded it is %.9g",
            compressor, row.position, i, stored[i], ranges[i].low, ranges[i].high, x[i]);
    if (layer->rig.portable)
        check_portable_row(layer, compressor, row, got);
}

typedef struct {
    double values[LKS_MAX_INDEX_HEADS][LKS_INDEX_DIM], errors[LKS_MAX_INDEX_HEADS][LKS_INDEX_DIM];
    double weights[LKS_MAX_INDEX_HEADS];
} index_queries;

/* A GPU rounds queries and rows to f16, which FP4 numbers already are, and may cut off the sums of an mma. */
static void find_queries(const latent_layer *layer, course_row row, index_queries *queries) {
    const double relative = layer->rig.portable ? 2e-6 : layer->form.rounds ? 1e-5 : 5e-4;
    for (size_t head = 0; head < layer->shape.index_heads; head++) {
        double *x = queries->values[head];
        range ranges[LKS_INDEX_DIM];
        read_inputs(layer, row, layer->index_query_col + head * LKS_INDEX_DIM, LKS_INDEX_DIM, x);
        rotate(layer, x, LKS_INDEX_DIM, row.position);
        find_ranges(layer, x, LKS_INDEX_DIM, true, 1e-6, ranges);
        for (size_t i = 0; i < LKS_INDEX_DIM; i++) {
            x[i] = (ranges[i].low + ranges[i].high) / 2;
            queries->errors[head][i] = ranges[i].high - x[i] + relative * fabs(x[i]);
        }
        queries->weights[head] =
            (double)layer_input(layer, row, layer->weight_col + head) * layer->indexer.scale;
    }
}

typedef struct {
    uint32_t j;
    double value, error;
} index_score;

static const float *index_row(const latent_layer *layer, size_t j) {
    return layer->stored[INDEX] + j * layer_row_width(layer, INDEX);
}

static index_score score_row(const latent_layer *layer, const index_queries *queries, uint32_t j) {
    double x[LKS_INDEX_DIM], magnitudes[LKS_INDEX_DIM];
    widen(layer, index_row(layer, j), LKS_INDEX_DIM, x);
    for (size_t i = 0; i < LKS_INDEX_DIM; i++)
        magnitudes[i] = fabs(x[i]);
    index_score score = {.j = j};
    for (size_t head = 0; head < layer->shape.index_heads; head++) {
        const double product = dot(queries->values[head], x, LKS_INDEX_DIM),
                     error = dot(queries->errors[head], magnitudes, LKS_INDEX_DIM);
        score.value += queries->weights[head] * fmax(product, 0);
        score.error += product > -error ? fabs(queries->weights[head]) * error : 0;
    }
    return score;
}

/* Whether any arithmetic gives them one score. */
static bool must_tie(const latent_layer *layer, index_score a, index_score b) {
    return a.value == b.value &&
           (a.error + b.error == 0 ||
            memcmp((const uint8_t *)index_row(layer, a.j), (const uint8_t *)index_row(layer, b.j),
                   layer_row_width(layer, INDEX) * sizeof(float)) == 0);
}

void check_choice(const latent_layer *layer, course_row row, const uint32_t *chosen) {
    const uint32_t count = (row.position + 1) / 4, n_chosen = layer->shape.n_chosen;
    if (count <= n_chosen) {
        expect_poison(chosen, n_chosen * sizeof *chosen, rig_text("the choice at position %u", row.position));
        return;
    }
    for (size_t i = 0; i < n_chosen; i++)
        require(chosen[i] < count && (i == 0 || chosen[i] > chosen[i - 1]),
                "position %u: choice %zu of %u rows is %u, after %u", row.position, i, count, chosen[i],
                i ? chosen[i - 1] : 0);
    static index_queries queries;
    find_queries(layer, row, &queries);
    index_score worst_kept = {.value = INFINITY}, best_left = {.value = -INFINITY};
    for (uint32_t j = 0, n_kept = 0; j < count; j++) {
        const index_score score = score_row(layer, &queries, j);
        if (n_kept == n_chosen || chosen[n_kept] != j) {
            best_left = score.value - score.error > best_left.value - best_left.error ? score : best_left;
            continue;
        }
        n_kept++;
        require(!must_tie(layer, score, best_left), "position %u keeps row %u, but not the equal row %u",
                row.position, j, best_left.j);
        worst_kept = score.value + score.error < worst_kept.value + worst_kept.error ? score : worst_kept;
    }
    require(worst_kept.value + worst_kept.error >= best_left.value - best_left.error,
            "position %u keeps row %u (%.9g +- %.3g), but not row %u (%.9g +- %.3g)", row.position,
            worst_kept.j, worst_kept.value, worst_kept.error, best_left.j, best_left.value, best_left.error);
    if (layer->rig.portable)
        check_portable_choice(layer, row, chosen);
}

/* Errors are in proportion to the weighted magnitudes. A GPU has f16 queries, weights and results. */
static void check_head(const latent_layer *layer, course_row row, size_t head, const double *vectors,
                       size_t count, const float *got) {
    const size_t dim = layer->shape.dim;
    double query[LKS_MAX_LATENT_DIM] = {0}, sums[LKS_MAX_LATENT_DIM] = {0},
           magnitudes[LKS_MAX_LATENT_DIM] = {0};
    double mass = exp((double)layer->sinks[head]);
    read_inputs(layer, row, layer->query_col + head * dim, dim, query);
    normalize(layer, query, dim, NULL);
    rotate(layer, query, dim, row.position);
    for (const double *x = vectors; x < vectors + count * dim; x += dim) {
        const double share = exp(dot(query, x, dim) / sqrt((double)dim));
        mass += share;
        for (size_t i = 0; i < dim; i++) {
            sums[i] += share * x[i];
            magnitudes[i] += share * fabs(x[i]);
        }
    }
    rotate(layer, sums, dim, -(double)row.position);
    const char *what =
        rig_text("attention of head %zu at position %u, over %zu vectors", head, row.position, count);
    for (size_t i = 0; i < dim; i++) {
        const double magnitude = (magnitudes[i] + magnitudes[i ^ 1]) / mass;
        const double tolerance =
            layer->rig.portable ? 1e-5 * magnitude + 1e-30 : 0x1p-8 * magnitude + 0x1p-20;
        expect_near(got[i], sums[i] / mass, count ? tolerance : 0, what, i);
    }
}

void check_attention(const latent_layer *layer, course_row row, const float *const *vectors, size_t count,
                     const float *got) {
    const size_t dim = layer->shape.dim;
    double *wide = calloc(count + 1, dim * sizeof *wide);
    require(wide, "no memory for %zu vectors", count);
    for (size_t i = 0; i < count; i++)
        widen(layer, vectors[i], dim, wide + i * dim);
    for (size_t head = 0; head < layer->shape.n_heads; head++)
        check_head(layer, row, head, wide, count, got + head * dim);
    free(wide);
    if (layer->rig.portable)
        check_portable_attention(layer, row, vectors, count, got);
}
