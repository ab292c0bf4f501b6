/* The operations that take each row by itself. */
#include "kernels/cpu/device.h"

typedef struct row_job row_job;
struct row_job {
    void (*do_row)(const row_job *job, size_t row);
    const lks_device *device;
    const float *x, *weight;
    float *y;
    const lks_matrix *table;
    const uint32_t *chosen_rows; /* NULL for all */
    float eps, gain, limit;
    size_t dim, x_stride, y_stride;
};

static void do_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const row_job *job = context;
    for (size_t row = begin; row < end; row++)
        job->do_row(job, row);
}

static void for_each_row(const row_job *job, uint32_t n_rows, size_t row_cost) {
    lks_cpu_parallel(job->device, (lks_loop){do_rows, job, n_rows, row_cost, 0});
}

static void embed_row(const row_job *job, size_t row) {
    lks_matrix_read_row(job->table, job->device->step->tokens[row], job->y + row * job->table->cols);
}

void lks_cpu_embed(lks_device *device, float *y, const lks_matrix *table) {
    const lks_step *step = device->step;
    for (uint32_t row = 0; row < step->n_rows && !lks_cpu_failed(device); row++)
        if (step->tokens[row] >= table->rows)
            lks_cpu_fail(device, "token %u is not among the %u embeddings", step->tokens[row], table->rows);
    for_each_row(&(row_job){embed_row, device, .y = y, .table = table}, step->n_rows,
                 (size_t)8 * table->cols);
}

static void rope_row(const row_job *job, size_t row) {
    const lks_device *device = job->device;
    size_t head_dim = device->shape.head_dim;
    device->kernels->rope_angles(device->angles + row * head_dim, device->places[row].position, job->x,
                                 head_dim / 2, job->gain);
}

void lks_cpu_rope(lks_device *device, const float *frequencies, float gain) {
    for_each_row(&(row_job){rope_row, device, .x = frequencies, .gain = gain}, device->step->n_rows,
                 (size_t)16 * device->shape.head_dim);
}

static void norm_row(const row_job *job, size_t row) {
    size_t dim = job->device->operand_cols, source = job->chosen_rows ? job->chosen_rows[row] : row;
    job->device->kernels->rms_norm(lks_operand_row(job->device, row), job->x + source * job->x_stride,
                                   job->weight, dim, job->eps);
}

void lks_cpu_rms_norm(lks_device *device, const float *x, const float *weight, uint32_t dim, float eps,
                      lks_row_set rows) {
    const lks_step *step = device->step;
    row_job job = {norm_row, device, x, weight, .eps = eps, .x_stride = dim};
    job.chosen_rows = rows == LKS_OUTPUT_ROWS ? step->output_rows : NULL;
    if (lks_cpu_begin_operand(device, rows == LKS_OUTPUT_ROWS ? step->n_outputs : step->n_rows, dim))
        for_each_row(&job, device->operand_rows, dim);
}

void lks_cpu_rms_norm_columns(lks_device *device, lks_columns x, const float *weight, uint32_t dim,
                              float eps) {
    if (lks_cpu_begin_operand(device, device->step->n_rows, dim))
        for_each_row(&(row_job){norm_row, device, x.first, weight, .eps = eps, .x_stride = x.stride},
                     device->operand_rows, dim);
}

static void swiglu_row(const row_job *job, size_t row) {
    size_t dim = job->device->operand_cols;
    const float *gate = job->x + row * job->x_stride;
    job->device->kernels->swiglu(lks_operand_row(job->device, row), gate, gate + dim, dim, job->limit);
}

void lks_cpu_swiglu_columns(lks_device *device, lks_columns gate_up, uint32_t dim, float limit) {
    row_job job = {swiglu_row, device, gate_up.first, .limit = limit, .x_stride = gate_up.stride};
    if (lks_cpu_begin_operand(device, device->step->n_rows, dim))
        for_each_row(&job, device->operand_rows, (size_t)2 * dim);
}

void lks_cpu_swiglu(lks_device *device, const float *gate_up, uint32_t dim) {
    lks_cpu_swiglu_columns(device, (lks_columns){gate_up, 2 * dim}, dim, 0.0f);
}

static void weighted_swiglu_row(const row_job *job, size_t row) {
    const size_t dim = job->device->operand_cols;
    float *y = lks_operand_row(job->device, row), weight = lks_sigmoid(job->x[row * job->x_stride + 2 * dim]);
    swiglu_row(job, row);
    for (size_t i = 0; i < dim; i++)
        y[i] *= weight;
}

void lks_cpu_weighted_swiglu(lks_device *device, lks_columns gate_up, uint32_t dim) {
    row_job job = {weighted_swiglu_row, device, gate_up.first, .x_stride = gate_up.stride};
    if (lks_cpu_begin_operand(device, device->step->n_rows, dim))
        for_each_row(&job, device->operand_rows, (size_t)2 * dim);
}

static void copy_row(const row_job *job, size_t row) {
    memcpy(job->y + row * job->y_stride, job->x + row * job->x_stride, job->dim * sizeof(float));
}

void lks_cpu_copy_rows(lks_device *device, float *y, uint32_t y_stride, const float *x, uint32_t x_stride,
                       uint32_t dim) {
    row_job job = {copy_row, device, .x = x, .y = y, .dim = dim, .x_stride = x_stride, .y_stride = y_stride};
    for_each_row(&job, device->step->n_rows, dim / 4 + 1);
}

void lks_cpu_take_rows(lks_device *device, const float *x, uint32_t dim) {
    if (lks_cpu_begin_operand(device, device->step->n_rows, dim))
        lks_cpu_copy_rows(device, device->operand, (uint32_t)lks_operand_stride(dim), x, dim, dim);
}

static void sample_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    const row_job *job = context;
    const lks_device *device = job->device;
    lks_draw draw = device->draws;
    draw.vocab = device->shape.vocab;
    draw.values += thread * draw.vocab;
    draw.tokens += thread * draw.vocab;
    draw.masses += thread * draw.vocab;
    for (size_t row = begin; row < end; row++) {
        draw.logits = job->x + row * draw.vocab;
        draw.sampler = &device->step->samplers[row];
        if (draw.sampler->n_adjustments > 0)
            draw.adjustments = device->step->adjustments + draw.sampler->first_adjustment;
        draw.mask = draw.sampler->mask
                        ? device->step->masks + (draw.sampler->mask - 1) * lks_mask_words(draw.vocab)
                        : NULL;
        device->kernels->sample(&draw, &device->samples[row]);
    }
}

void lks_cpu_sample(lks_device *device, const float *logits) {
    row_job job = {.device = device, .x = logits};
    lks_cpu_parallel(device, (lks_loop){sample_rows, &job, device->step->n_outputs, device->shape.vocab,
                                        LKS_SAMPLING_THREADS});
}
