/* tests/kernels/latent_layer.h: the attention of one DeepSeek V4 layer, from the outputs of its projections
 * on. It records what the first course computes at each position, and holds later courses to those bits. A
 * layer that starts past 0 is given random pages and a random checkpoint for the positions before. */
#ifndef LKS_TESTS_KERNELS_LATENT_LAYER_H
#define LKS_TESTS_KERNELS_LATENT_LAYER_H

#include "tests/kernels/courses.h"

typedef struct {
    uint32_t n_heads, dim, rotated_dim, window, ratio;
    uint32_t index_heads, n_chosen;
    uint32_t start, length, max_rows;
    uint32_t first_position;
    uint32_t n_distinct; /* unless 0: the index rows before `start` have only so many values */
    bool keeps_f32;
    uint32_t check_stride; /* of the positions whose choices and attention meet the reference */
    bool is_brief;         /* only the brief courses are run */
} layer_shape;

enum { WINDOW, COMPRESSED, INDEX };

/* The results of some rows, in host memory. */
typedef struct {
    float *window_rows, *outputs;
    uint32_t *chosen;
} layer_results;

typedef struct {
    test_rig rig;
    track way;
    layer_shape shape;
    lks_latent_form form;
    uint32_t count; /* of compressors */
    lks_compressor compressors[LKS_MAX_RINGS];
    lks_indexer indexer;
    lks_latent_attention attention;
    lks_matmul viewer;
    float *inputs, *outputs;

    /* The columns of a row of inputs. */
    uint32_t source_cols[LKS_MAX_RINGS], weight_col, query_col, index_query_col, stride;
    /* Host memory. */
    float frequencies[LKS_MAX_ROTATED_DIM / 2];
    const float *norms[LKS_MAX_RINGS], *gate_biases[LKS_MAX_RINGS], *sinks;
    float *host_inputs;
    layer_results last_step, recorded; /* the record is by position, from `start` */
    float *earlier_window;             /* the rows before `start` */
    float *stored[LKS_MAX_RINGS];      /* every compressed row, as the record's course stored it */
    uint32_t n_pages;                  /* of a sequence */
    bool has_record;
} latent_layer;

void open_layer(latent_layer *layer, const layer_shape *shape);
void run_layer_course(latent_layer *layer, const course *plan);
/* Fills in last_step. A step that is_block keeps nothing. */
void run_layer_step(latent_layer *layer, lks_step step, const course_row *rows);

float layer_input(const latent_layer *layer, course_row row, size_t col);
size_t layer_row_width(const latent_layer *layer, size_t compressor); /* in words */

static inline float layer_element(const latent_layer *layer, const float *stored_row, size_t i) {
    uint16_t half;
    memcpy(&half, (const uint8_t *)stored_row + i * sizeof half, sizeof half);
    return layer->form.rounds ? lks_f16_to_f32(half) : stored_row[i];
}

/* As recorded. */
const float *layer_window_row(const latent_layer *layer, uint32_t position);

#endif
