/* Compressors, the indexer and latent attention, as a layer runs them. */
#include <sys/param.h>

#include "tests/kernels/latent_reference.h"

#define MOST_VECTORS 8400

static size_t list_window(const latent_layer *layer, uint32_t end, uint32_t count, const float **vectors) {
    size_t n_vectors = 0;
    for (uint32_t position = MAX(end - MIN(end, count), layer->shape.first_position); position < end;
         position++)
        vectors[n_vectors++] = layer_window_row(layer, position);
    return n_vectors;
}

static void check_position(const latent_layer *layer, course_row row) {
    static const float *vectors[MOST_VECTORS];
    const layer_shape *shape = &layer->shape;
    const size_t index = row.position - shape->start,
                 n_compressed = shape->ratio ? (row.position + 1) / shape->ratio : 0;
    const uint32_t *chosen = layer->recorded.chosen + index * shape->n_chosen;
    const bool chooses = layer->count > INDEX && n_compressed > shape->n_chosen;
    if (layer->count > INDEX)
        check_choice(layer, row, chosen);
    size_t count = list_window(layer, row.position + 1, shape->window, vectors);
    for (size_t i = 0; i < (chooses ? shape->n_chosen : n_compressed); i++)
        vectors[count++] =
            layer->stored[COMPRESSED] + (chooses ? chosen[i] : i) * layer_row_width(layer, COMPRESSED);
    check_attention(layer, row, vectors, count,
                    layer->recorded.outputs + index * shape->n_heads * shape->dim);
}

/* The first and last positions are always checked, and those where the indexer starts to choose. */
static void check_record(const latent_layer *layer) {
    const layer_shape *shape = &layer->shape;
    for (course_row row = {.position = shape->start}; row.position < layer->way.end; row.position++) {
        const uint32_t length = row.position + 1, first_choice = (shape->n_chosen + 1) * LKS_INDEXED_RATIO;
        check_stored_row(layer, WINDOW, row, layer_window_row(layer, row.position));
        for (size_t i = COMPRESSED; i < layer->count && length % shape->ratio == 0; i++)
            check_stored_row(layer, i, row,
                             layer->stored[i] + (length / shape->ratio - 1) * layer_row_width(layer, i));
        if ((row.position - shape->start) % shape->check_stride == 0 || length == layer->way.end ||
            length == first_choice || length + 1 == first_choice)
            check_position(layer, row);
    }
}

static void test_reference(void **state) {
    latent_layer layer;
    open_layer(&layer, *state);
    run_layer_course(&layer, &whole_course);
    check_record(&layer);
    rig_close(&layer.rig);
}

static void run_other_courses(latent_layer *layer) {
    for (size_t i = 0; i < COUNT(other_courses); i++)
        if (other_courses[i].is_brief || !layer->shape.is_brief)
            run_layer_course(layer, &other_courses[i]);
}

static void test_courses(void **state) {
    latent_layer layer;
    open_layer(&layer, *state);
    run_layer_course(&layer, &whole_course);
    check_record(&layer);
    run_other_courses(&layer);
    rig_close(&layer.rig);
}

/* Block b is b % 7 + 1 decoys. Every fifth restores the first checkpoint, and the others read seat 0 from as
 * far back as rows may be taken. */
static lks_span block_span(const latent_layer *layer, uint32_t block) {
    const bool restores = block % 5 == 4 && layer->shape.start > 0;
    const uint32_t back = MIN(block * 9 % (LKS_MAX_TAKEN_BACK + 1), layer->shape.length);
    return (lks_span){block % 7 + 1,
                      restores ? layer->shape.start : layer->way.end - back,
                      layer->way.pages[0],
                      {.restores = restores, .from = FIRST_CHECKPOINT}};
}

static uint32_t run_blocks(latent_layer *layer, uint32_t first, uint32_t count) {
    lks_span spans[RIG_MAX_ROWS];
    course_row rows[RIG_MAX_ROWS];
    uint32_t n_rows = 0;
    for (uint32_t s = 0; s < count; s++) {
        spans[s] = block_span(layer, first + s);
        for (uint32_t i = 0; i < spans[s].n_rows; i++)
            rows[n_rows++] = (course_row){.position = spans[s].position + i, .is_decoy = true};
    }
    run_layer_step(layer, (lks_step){.n_rows = n_rows, .spans = spans, .n_spans = count, .is_block = true},
                   rows);
    return n_rows;
}

static void check_block(const latent_layer *layer, const lks_span *span) {
    const size_t width = (size_t)layer->shape.n_heads * layer->shape.dim;
    const float *vectors[2 * LKS_KV_CHECKPOINT_ROWS];
    size_t count = list_window(layer, span->position, layer->shape.window, vectors);
    for (uint32_t i = 0; i < span->n_rows; i++)
        if (span->position + i >= layer->shape.first_position)
            vectors[count++] = layer->last_step.window_rows + i * layer_row_width(layer, WINDOW);
    for (uint32_t i = 0; i < span->n_rows; i++)
        check_attention(layer, (course_row){.position = span->position + i, .is_decoy = true}, vectors, count,
                        layer->last_step.outputs + i * width);
}

static void test_blocks(void **state) {
    latent_layer layer;
    open_layer(&layer, *state);
    run_layer_course(&layer, &whole_course);
    const uint32_t n_blocks = layer.shape.max_rows / 7;
    const size_t width = (size_t)layer.shape.n_heads * layer.shape.dim;
    float *alone = rig_take(&layer.rig, layer.shape.max_rows * width, sizeof *alone), *next = alone;
    layer.rig.path.graphs = true;
    for (uint32_t block = 0; block < n_blocks; block++) {
        const lks_span span = block_span(&layer, block);
        run_blocks(&layer, block, 1);
        check_block(&layer, &span);
        memcpy(next, layer.last_step.outputs, span.n_rows * width * sizeof *next);
        next += span.n_rows * width;
    }
    for (uint32_t count = 2; count <= n_blocks; count += count / 2)
        for (int plain = 0; plain < 2; plain++) {
            layer.rig.path.plain = plain;
            const uint32_t n_rows = run_blocks(&layer, 0, count);
            expect_same_rows(layer.last_step.outputs, alone, n_rows, width,
                             rig_text("%u blocks in a step, plain %d", count, plain));
        }
    rig_close(&layer.rig);
}

#define LATENT(title, function, ...) RIG_CASE("test_latent_" title, function, layer_shape, __VA_ARGS__)
#define HEADS(count, width, turned, reach)                                                                   \
    .n_heads = (count), .dim = (width), .rotated_dim = (turned), .window = (reach)
#define INDEXED(heads, chosen) .ratio = 4, .index_heads = (heads), .n_chosen = (chosen)
#define FROM(first, count, stride)                                                                           \
    .start = (first), .length = (count), .max_rows = 300, .check_stride = (stride)
#define TINY HEADS(2, 128, 64, 128)
#define FLASH HEADS(64, 512, 64, 128)
#define PRO HEADS(128, 512, 64, 128)
/* The few rows of a CPU still pass the end of a group of 4. */
#define REAL(first)                                                                                          \
    .start = (first), .length = rig_size(5, 270), .max_rows = rig_size(5, 270), .check_stride = 37,          \
    .is_brief = true

static int run_small_layers(void) {
    const struct CMUnitTest tests[] = {
        LATENT("sweep_of_ratio_4_matches_the_reference", test_reference, HEADS(5, 128, 64, 128),
               INDEXED(3, 20), FROM(0, 140, 3)),
        LATENT("sweep_of_ratio_128_matches_the_reference", test_reference, TINY, .ratio = 128,
               .keeps_f32 = true, FROM(256, 130, 3)),
        LATENT("sweep_of_few_rows", test_courses, HEADS(3, 512, 64, 128), INDEXED(9, 70), FROM(512, 9, 1),
               .is_brief = true),
        LATENT("sweep_of_blocks_matches_the_reference", test_blocks, TINY, FROM(128, 170, 1)),
        LATENT("window_alone", test_courses, TINY, FROM(0, rig_size(270, 700), 1)),
        LATENT("ratio_4", test_courses, TINY, INDEXED(5, 40), FROM(0, rig_size(270, 700), 1)),
        LATENT("ratio_4_in_f32", test_courses, TINY, INDEXED(2, 7), .keeps_f32 = true,
               FROM(0, rig_size(140, 400), 1)),
        LATENT("ratio_128", test_courses, TINY, .ratio = 128, FROM(0, rig_size(270, 700), 1)),
        LATENT("ratio_128_in_f32", test_courses, TINY, .ratio = 128, .keeps_f32 = true, FROM(8064, 140, 1)),
        LATENT("short_window_and_odd_heads", test_courses, HEADS(rig_size(9, 66), 256, 22, 24),
               INDEXED(11, 3), FROM(128, rig_size(12, 300), rig_size(1, 7))),
        LATENT("index_rows_that_tie", test_courses, TINY, INDEXED(4, 300), .n_distinct = 7,
               FROM(5120, rig_size(14, 300), 1)),
        LATENT("index_rows_that_tie_in_f32", test_reference, TINY, INDEXED(64, 65), .n_distinct = 40,
               .keeps_f32 = true, FROM(1024, rig_size(14, 300), 1)),
        LATENT("long_index", test_courses, TINY, INDEXED(3, 512),
               FROM(rig_size(32768, 262144), rig_size(9, 300), rig_size(1, 37)), .is_brief = true),
        LATENT("long_list", test_courses, TINY, .ratio = 128,
               FROM(rig_size(262144, 1048320), rig_size(20, 256), 9), .is_brief = true),
        LATENT("first_position_in_a_checkpoint", test_courses, TINY, .first_position = 201,
               FROM(256, rig_size(20, 300), 1)),
        LATENT("first_position_still_to_come", test_courses, TINY, .first_position = 135,
               FROM(128, rig_size(20, 300), 1)),
        LATENT("blocks_near_the_start", test_blocks, TINY, FROM(0, 20, 1)),
        LATENT("blocks_around_first_position", test_blocks, TINY, .keeps_f32 = true, .first_position = 150,
               FROM(128, 40, 1)),
    };
    return cmocka_run_group_tests_name("latent", tests, NULL, NULL);
}

static int run_real_layers(void) {
    const CMUnitTestFunction courses_if_large = rig_is_large ? test_courses : test_reference;
    const struct CMUnitTest tests[] = {
        LATENT("flash_ratio_4", test_courses, FLASH, INDEXED(64, 512), REAL(2048)),
        LATENT("flash_ratio_128", courses_if_large, FLASH, .ratio = 128, REAL(8192)),
        LATENT("pro_ratio_4", courses_if_large, PRO, INDEXED(64, 1024), REAL(4096)),
    };
    const struct CMUnitTest large_tests[] = {
        LATENT("flash_from_the_start", test_courses, FLASH, INDEXED(64, 512), REAL(0)),
        LATENT("flash_window_alone", test_courses, FLASH, REAL(0)),
        LATENT("flash_ratio_4_in_f32", test_courses, FLASH, INDEXED(64, 512), .keeps_f32 = true, REAL(16384)),
        LATENT("flash_blocks", test_blocks, FLASH, .start = 128, .length = 140, .max_rows = 140),
        LATENT("pro_ratio_128", test_courses, PRO, .ratio = 128, REAL(0)),
    };
    return cmocka_run_group_tests_name("real latent layers", tests, NULL, NULL) +
           (rig_is_large ? cmocka_run_group_tests_name("more real latent layers", large_tests, NULL, NULL)
                         : 0);
}

int run_latent_tests(void) {
    return run_small_layers() + run_real_layers();
}
