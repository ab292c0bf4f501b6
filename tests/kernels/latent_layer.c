#include "tests/kernels/latent_layer.h"

#include <sys/param.h>

#define GAP_BYTES 16

size_t layer_row_width(const latent_layer *layer, size_t compressor) {
    return lks_latent_width(layer->form.rounds, layer->compressors[compressor].dim);
}

const float *layer_window_row(const latent_layer *layer, uint32_t position) {
    const size_t width = layer_row_width(layer, WINDOW), start = layer->shape.start;
    return position < start ? layer->earlier_window + (position + layer->shape.window - start) * width
                            : layer->recorded.window_rows + (position - start) * width;
}

/* Some channels' gates would overflow a plain softmax. Some rows weigh no index head, so all their scores
 * tie. */
float layer_input(const latent_layer *layer, course_row row, size_t col) {
    const float value = course_input(row, col);
    if (col >= layer->weight_col)
        return col < layer->query_col && row.position % 13 == 6 ? value * 0.0f : value;
    for (size_t i = layer->count - 1; i > WINDOW; i--)
        if (col >= layer->source_cols[i]) {
            const bool is_gate = col - layer->source_cols[i] >= layer->compressors[i].source.width / 2;
            return is_gate ? 3 * value + (col % 32 == 0 ? 100.0f : 0.0f) : value;
        }
    return row.position % 17 == 3 ? value * 1e-3f : value;
}

static void issue(void *model, const lks_step *step) {
    const latent_layer *layer = model;
    const lks_backend *backend = layer->rig.backend;
    lks_device *device = layer->rig.device;
    backend->compress(device, &layer->form, layer->compressors, layer->count);
    if (layer->count > INDEX)
        backend->choose_rows(device, &layer->form, &layer->indexer);
    backend->attend_latent(device, &layer->form, &layer->attention);
    if (!step->is_block)
        backend->keep_rows(device, layer->way.rings, layer->way.n_rings);
    backend->matmul(device, layer->outputs, &layer->viewer);
}

static size_t output_width(const latent_layer *layer) {
    return (size_t)layer->shape.n_heads * layer->shape.dim;
}

typedef struct {
    const char *name;
    size_t width;
    float *device, *last_step, *recorded;
} result_array;

static result_array result_of(const latent_layer *layer, size_t index) {
    const layer_results *last = &layer->last_step, *recorded = &layer->recorded;
    const result_array arrays[] = {
        {"window row", layer_row_width(layer, WINDOW), layer->compressors[WINDOW].window_rows,
         last->window_rows, recorded->window_rows},
        {"chosen rows", layer->shape.n_chosen, (float *)layer->indexer.chosen, (float *)last->chosen,
         (float *)recorded->chosen},
        {"attention", output_width(layer), layer->outputs, last->outputs, recorded->outputs}};
    return arrays[index];
}

#define N_RESULTS 3

void run_layer_step(latent_layer *layer, lks_step step, const course_row *rows) {
    test_rig *rig = &layer->rig;
    for (size_t row = 0; row < step.n_rows; row++)
        for (size_t col = 0; col < layer->stride; col++)
            layer->host_inputs[row * layer->stride + col] = layer_input(layer, rows[row], col);
    rig_write(rig, layer->inputs, layer->host_inputs, (size_t)step.n_rows * layer->stride);
    for (size_t i = 0; i < N_RESULTS; i++)
        rig_write(rig, result_of(layer, i).device, NULL, step.n_rows * result_of(layer, i).width + RIG_GUARD);
    rig_run(rig, step, issue, layer, NULL);
    for (size_t i = 0; i < N_RESULTS; i++) {
        const result_array array = result_of(layer, i);
        if (array.width > 0)
            rig_read_guarded(rig, array.last_step, array.device, step.n_rows * array.width);
    }
}

static void take_step(void *subject, lks_step step, const course_row *rows, const char *what) {
    latent_layer *layer = subject;
    run_layer_step(layer, step, rows);
    for (size_t i = 0; i < N_RESULTS; i++) {
        const result_array array = result_of(layer, i);
        for (size_t row = 0; row < step.n_rows; row++) {
            if (rows[row].is_decoy)
                continue;
            const float *got = array.last_step + row * array.width;
            float *want = array.recorded + (rows[row].position - layer->shape.start) * array.width;
            if (!layer->has_record)
                memcpy(want, got, array.width * sizeof *got);
            else if (memcmp((const uint8_t *)got, (const uint8_t *)want, array.width * sizeof *got) != 0)
                expect_same_rows(
                    got, want, 1, array.width,
                    rig_text("%s: %s of row %zu, at %u", what, array.name, row, rows[row].position));
        }
    }
}

static float *paged_row(const latent_layer *layer, size_t sequence, size_t compressor, uint32_t j) {
    const uint32_t ratio = layer->shape.ratio, per_page = MAX(1, LKS_KV_PAGE_ROWS / ratio);
    const size_t slot = layer->way.pages[sequence][((j + 1) * ratio - 1) / LKS_KV_PAGE_ROWS];
    return (float *)(layer->rig.arena + slot * layer->rig.page_bytes +
                     layer->compressors[compressor].page_offset) +
           j % per_page * layer_row_width(layer, compressor);
}

static void move_own_pages(latent_layer *layer, size_t sequence, bool to_host) {
    for (size_t page = layer->shape.start / LKS_KV_PAGE_ROWS; page < layer->n_pages; page++) {
        const uint32_t slot = layer->way.pages[sequence][page];
        memset(layer->rig.arena + slot * layer->rig.page_bytes, RIG_POISON,
               to_host ? 0 : layer->rig.page_bytes);
        rig_copy_page(&layer->rig, slot, to_host);
    }
}

/* Each row is poisoned once it is seen, so that any other write shows. */
static void check_pages(latent_layer *layer, size_t sequence, const course *plan) {
    const layer_shape *shape = &layer->shape;
    move_own_pages(layer, sequence, true);
    for (size_t i = COMPRESSED; i < layer->count; i++)
        for (uint32_t j = shape->start / shape->ratio; j < layer->way.end / shape->ratio; j++) {
            const size_t width = layer_row_width(layer, i);
            float *got = paged_row(layer, sequence, i, j), *want = layer->stored[i] + j * width;
            if (!layer->has_record)
                memcpy(want, got, width * sizeof *got);
            expect_same_rows(
                got, want, 1, width,
                rig_text("%s: row %u of compressor %zu in sequence %zu", plan->name, j, i, sequence));
            memset(got, RIG_POISON, width * sizeof *got);
        }
    for (size_t page = shape->start / LKS_KV_PAGE_ROWS; page < layer->n_pages && !plan->takes_back; page++)
        expect_poison(layer->rig.arena + layer->way.pages[sequence][page] * layer->rig.page_bytes,
                      layer->rig.page_bytes, rig_text("%s: outside the rows of page %zu", plan->name, page));
}

void run_layer_course(latent_layer *layer, const course *plan) {
    for (size_t sequence = 0; sequence < plan->n_sequences; sequence++)
        move_own_pages(layer, sequence, false);
    run_course(&layer->way, plan);
    for (size_t sequence = 0; sequence < plan->n_sequences; sequence += 2)
        check_pages(layer, sequence, plan);
    layer->has_record = true;
}

/* Sequences share the pages before `start`. Slots descend, and slot 0 is no one's. */
static void attach_pages(latent_layer *layer) {
    size_t page_bytes = GAP_BYTES;
    for (size_t i = COMPRESSED; i < layer->count; i++) {
        layer->compressors[i].page_offset = page_bytes;
        page_bytes +=
            lks_compressed_per_page(layer->shape.ratio) * layer_row_width(layer, i) * sizeof(float) +
            GAP_BYTES;
    }
    layer->n_pages = howmany(layer->way.end + LKS_KV_PAGE_ROWS, LKS_KV_PAGE_ROWS);
    const uint32_t n_shared = layer->shape.start / LKS_KV_PAGE_ROWS,
                   n_slots = 1 + n_shared + (layer->n_pages - n_shared) * MOST_SEQUENCES;
    for (uint32_t sequence = 0; sequence < MOST_SEQUENCES; sequence++) {
        uint32_t *pages = rig_take(&layer->rig, layer->n_pages, sizeof *pages);
        for (uint32_t page = 0; page < layer->n_pages; page++)
            pages[page] = n_slots - 1 -
                          (page < n_shared ? page : n_shared + (page - n_shared) * MOST_SEQUENCES + sequence);
        layer->way.pages[sequence] = pages;
    }
    rig_attach_poisoned_pages(&layer->rig, page_bytes, n_slots);
}

static void make_stored_row(const latent_layer *layer, size_t compressor, uint32_t number, float *row) {
    for (size_t i = 0; i < layer->compressors[compressor].dim; i++) {
        const float value = 2.5f * course_input((course_row){.position = number}, (compressor + 1) << 20 | i);
        const uint16_t half = lks_f32_to_f16(value);
        if (layer->form.rounds)
            memcpy((uint8_t *)row + i * sizeof half, &half, sizeof half);
        else
            row[i] = value;
    }
}

static void make_earlier_pages(latent_layer *layer) {
    const layer_shape *shape = &layer->shape;
    for (size_t i = COMPRESSED; i < layer->count; i++) {
        const size_t width = layer_row_width(layer, i);
        layer->stored[i] = rig_take(&layer->rig, layer->way.end / shape->ratio * width, sizeof(float));
        for (uint32_t j = 0; j < shape->start / shape->ratio; j++) {
            float *row = layer->stored[i] + j * width;
            make_stored_row(layer, i,
                            i == INDEX && shape->n_distinct ? rig_random(&layer->rig) % shape->n_distinct : j,
                            row);
            memcpy(paged_row(layer, 0, i, j), row, width * sizeof *row);
        }
    }
    for (size_t page = 0; page < shape->start / LKS_KV_PAGE_ROWS; page++)
        rig_copy_page(&layer->rig, layer->way.pages[0][page], false);
}

/* Window rows before first_position stay NaN. */
static void make_checkpoint(latent_layer *layer) {
    const layer_shape *shape = &layer->shape;
    for (size_t i = 0; i < layer->count && shape->start > 0; i++) {
        const lks_ring *ring = &layer->way.rings[i];
        float *row = (float *)(rig_checkpoint(&layer->rig, FIRST_CHECKPOINT) + ring->checkpoint_offset);
        layer->earlier_window = i == WINDOW ? row : layer->earlier_window;
        for (uint32_t position = shape->start - ring->n_saved; position < shape->start;
             position++, row += ring->width) {
            if (i == WINDOW && position >= shape->first_position)
                make_stored_row(layer, WINDOW, position, row);
            for (size_t col = 0; col < ring->width && i != WINDOW; col++)
                row[col] =
                    layer_input(layer, (course_row){.position = position}, layer->source_cols[i] + col);
        }
    }
    rig_copy_checkpoint(&layer->rig, FIRST_CHECKPOINT, false);
}

/* The columns start and end at odd places, as those of a matmul's parts may. */
static void lay_out_inputs(latent_layer *layer) {
    const layer_shape *shape = &layer->shape;
    uint32_t col = 1;
    for (size_t i = 0; i < layer->count; i++) {
        const uint32_t dim = i == INDEX ? LKS_INDEX_DIM : shape->dim, ratio = i == WINDOW ? 1 : shape->ratio;
        const uint32_t width = dim * (ratio == 1 ? 1 : ratio == LKS_INDEXED_RATIO ? 4 : 2);
        layer->compressors[i] =
            (lks_compressor){.ratio = ratio, .dim = dim, .source.width = width, .is_index = i == INDEX};
        layer->source_cols[i] = col;
        col += width;
    }
    layer->weight_col = col;
    layer->query_col = layer->weight_col + shape->index_heads;
    layer->index_query_col = layer->query_col + shape->n_heads * shape->dim;
    layer->stride = (layer->index_query_col + shape->index_heads * LKS_INDEX_DIM) | 1;
    layer->host_inputs = rig_take(&layer->rig, (size_t)shape->max_rows * layer->stride, sizeof(float));
    layer->inputs = rig_upload(&layer->rig, NULL, (size_t)shape->max_rows * layer->stride);
}

static lks_columns input_columns(const latent_layer *layer, uint32_t col) {
    return (lks_columns){layer->inputs + col, layer->stride};
}

static float *make_output(latent_layer *layer, size_t width) {
    return rig_upload(&layer->rig, NULL, layer->shape.max_rows * width + RIG_GUARD);
}

static void make_compressor(latent_layer *layer, size_t i) {
    test_rig *rig = &layer->rig;
    lks_compressor *op = &layer->compressors[i];
    layer->norms[i] = rig_randoms(rig, op->dim, 1.4f, 0.7f);
    op->norm = rig_upload(rig, layer->norms[i], op->dim);
    op->source.fresh = input_columns(layer, layer->source_cols[i]);
    if (i == WINDOW) {
        const uint32_t width = (uint32_t)layer_row_width(layer, WINDOW), reach = layer->shape.window;
        op->window_rows = make_output(layer, width);
        add_ring(
            &layer->way,
            (lks_ring){.fresh = {op->window_rows, width}, .width = width, .reach = reach, .n_saved = reach});
        return;
    }
    const size_t n_biases = (size_t)op->ratio * op->source.width / 2;
    layer->gate_biases[i] = rig_randoms(rig, n_biases, 0, 2);
    op->gate_bias = rig_upload(rig, layer->gate_biases[i], n_biases);
    op->source.n_saved = op->ratio == LKS_INDEXED_RATIO ? op->ratio : 0;
    op->source.reach = op->ratio + op->source.n_saved;
    op->source = *add_ring(&layer->way, op->source);
}

/* Sinks range from nothing to most of a head's mass, and two are beyond what exp can take. */
static void make_attention(latent_layer *layer) {
    const layer_shape *shape = &layer->shape;
    float *sinks = rig_randoms(&layer->rig, shape->n_heads, 2, 5);
    if (shape->n_heads > 4)
        sinks[3] = -200, sinks[4] = 200;
    layer->sinks = sinks;
    layer->indexer = (lks_indexer){.queries = input_columns(layer, layer->index_query_col),
                                   .weights = input_columns(layer, layer->weight_col),
                                   .n_heads = shape->index_heads,
                                   .n_chosen = shape->n_chosen,
                                   .scale = 0.011f,
                                   .page_offset = layer->compressors[INDEX].page_offset,
                                   .chosen = (uint32_t *)make_output(layer, shape->n_chosen)};
    layer->attention = (lks_latent_attention){.queries = input_columns(layer, layer->query_col),
                                              .n_heads = shape->n_heads,
                                              .dim = shape->dim,
                                              .sinks = rig_upload(&layer->rig, sinks, shape->n_heads),
                                              .score_scale = 1 / sqrtf((float)shape->dim),
                                              .window = layer->way.rings[WINDOW],
                                              .first_position = shape->first_position,
                                              .ratio = shape->ratio,
                                              .page_offset = layer->compressors[COMPRESSED].page_offset,
                                              .chosen = layer->count > INDEX ? layer->indexer.chosen : NULL,
                                              .n_chosen = shape->n_chosen};
    layer->outputs = make_output(layer, output_width(layer));
    layer->viewer = rig_viewer(&layer->rig, (uint32_t)output_width(layer));
}

static layer_results make_results(latent_layer *layer, size_t n_rows) {
    return (layer_results){rig_take(&layer->rig, n_rows * layer_row_width(layer, WINDOW), sizeof(float)),
                           rig_take(&layer->rig, n_rows * output_width(layer), sizeof(float)),
                           rig_take(&layer->rig, n_rows * layer->shape.n_chosen, sizeof(uint32_t))};
}

void open_layer(latent_layer *layer, const layer_shape *shape) {
    const uint32_t end = shape->start + shape->length;
    test_rig *rig = &layer->rig;
    *layer = (latent_layer){.shape = *shape,
                            .count = shape->ratio == 0                   ? 1
                                     : shape->ratio == LKS_INDEXED_RATIO ? 3
                                                                         : 2};
    layer->way = (track){.rig = rig,
                         .start = shape->start,
                         .end = end,
                         .max_rows = shape->max_rows,
                         .take_step = take_step,
                         .subject = layer};
    rig_open(rig, (lks_limits){.max_rows = shape->max_rows,
                               .max_cols = shape->n_heads * shape->dim,
                               .latent = {shape->n_heads, shape->dim,
                                          MAX(end + LKS_MAX_TAKEN_BACK, 2 * LKS_KV_CHECKPOINT_ROWS) /
                                              LKS_INDEXED_RATIO}});
    for (size_t i = 0; i < COUNT(layer->frequencies); i++)
        layer->frequencies[i] = (float)pow(160000, -(double)i / 32);
    layer->form = (lks_latent_form){rig_upload(rig, layer->frequencies, shape->rotated_dim / 2),
                                    shape->rotated_dim, 1e-6f, !shape->keeps_f32};
    lay_out_inputs(layer);
    for (size_t i = 0; i < layer->count; i++)
        make_compressor(layer, i);
    attach_pages(layer);
    attach_rings(&layer->way);
    make_attention(layer);
    make_earlier_pages(layer);
    make_checkpoint(layer);
    layer->last_step = make_results(layer, shape->max_rows);
    layer->recorded = make_results(layer, shape->length);
}
