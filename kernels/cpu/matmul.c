/* Matrix products. Threads share out strips, so each output is summed by one thread from end to end. */
#include "kernels/cpu/device.h"
#include "kernels/cpu/prefetch.h"

#define CACHED_STRIPS 4 /* meet one tile of the operand before the next tile is read */
#define LINE_FLOATS 16

typedef struct {
    const lks_device *device;
    size_t block_weights;
} rounding;

typedef struct {
    const lks_device *device;
    const lks_matmul *matmul;
    float *y;
    size_t y_cols;
    bool goes_abreast;
} product;

static lks_int8_tile int8_tile(const lks_device *device, size_t block_weights, size_t first_row,
                               size_t first_col) {
    const lks_int8_tile *all = &device->int8[block_weights == LKS_WIDE_BLOCK].all;
    size_t n_rows = lks_min_size(LKS_TILE_ROWS, device->operand_rows - first_row);
    size_t blocks = first_row * (device->operand_cols / block_weights) + first_col / block_weights * n_rows;
    return (lks_int8_tile){all->codes + blocks * block_weights, all->scales + blocks,
                           all->sums + blocks * lks_sums_per_block(block_weights), n_rows};
}

static void round_tiles(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const rounding *job = context;
    const lks_device *device = job->device;
    for (size_t index = begin; index < end; index++) {
        lks_int8_tile tile = int8_tile(device, job->block_weights, index * LKS_TILE_ROWS, 0);
        for (size_t row = 0; row < tile.n_rows; row++)
            device->kernels->quantize(&tile, row, lks_operand_row(device, index * LKS_TILE_ROWS + row),
                                      device->operand_cols, job->block_weights);
    }
}

static void round_operand(lks_device *device, size_t block_weights) {
    lks_int8_operand *operand = &device->int8[block_weights == LKS_WIDE_BLOCK];
    if (operand->current)
        return;
    operand->current = true;
    uint32_t n_tiles = (device->operand_rows + LKS_TILE_ROWS - 1) / LKS_TILE_ROWS;
    lks_cpu_parallel(device, (lks_loop){round_tiles, &(rounding){device, block_weights}, n_tiles,
                                        (size_t)LKS_TILE_ROWS * device->operand_cols, 0});
}

LKS_INLINE void store_sums(const lks_matmul *matmul, float *restrict y, float *restrict sums, size_t col,
                           size_t count) {
    if (matmul->bias)
        for (size_t i = 0; i < count; i++)
            sums[i] += matmul->bias[col + i];
    if (matmul->accumulate)
        for (size_t i = 0; i < count; i++)
            sums[i] = y[col + i] + sums[i];
    memcpy(y + col, sums, count * sizeof *y);
}

typedef struct {
    const lks_matrix *matrix;
    const uint8_t *weights;
    size_t first_input, col, n_cols; /* the last two in y */
} strip_place;

/* Strips are numbered through all the parts. */
static strip_place find_strip(const lks_matmul *matmul, size_t strip) {
    const lks_matrix *const *part = matmul->parts;
    size_t col = 0;
    for (; strip >= lks_count_strips((*part)->rows); part++) {
        strip -= lks_count_strips((*part)->rows);
        col += (*part)->rows;
    }
    const lks_matrix *matrix = *part;
    return (strip_place){matrix, matrix->strips + strip * matrix->strip_bytes,
                         matmul->is_grouped ? (size_t)(part - matmul->parts) * matrix->cols : 0,
                         col + strip * LKS_STRIP_ROWS,
                         lks_min_size(LKS_STRIP_ROWS, matrix->rows - strip * LKS_STRIP_ROWS)};
}

static void multiply_tile(const product *job, size_t strip, size_t first_row) {
    const lks_device *device = job->device;
    const strip_place at = find_strip(job->matmul, strip);
    const lks_matrix *matrix = at.matrix;
    size_t n_rows = lks_min_size(LKS_TILE_ROWS, device->operand_rows - first_row);
    float *y = job->y + first_row * job->y_cols;

    /* A wide step's outputs have left the nearer caches, and lie too far apart for the hardware to foresee.
     */
    for (size_t row = 0; row < n_rows; row++)
        for (size_t i = 0; i < at.n_cols; i += LINE_FLOATS)
            lks_prefetch(y + row * job->y_cols + at.col + i);
    _Alignas(64) lks_strip_sums totals[LKS_TILE_ROWS];
    memset(totals, 0, n_rows * sizeof totals[0]);
    if (matrix->info->block_weights == 1) {
        device->kernels->multiply_floats(matrix, at.weights,
                                         lks_operand_row(device, first_row) + at.first_input,
                                         lks_operand_stride(device->operand_cols), n_rows, totals);
    } else {
        lks_int8_tile tile = int8_tile(device, matrix->info->block_weights, first_row, at.first_input);
        device->kernels->multiply_blocks(matrix, at.weights, &tile, totals);
    }
    for (size_t row = 0; row < n_rows; row++)
        if (at.n_cols == LKS_STRIP_ROWS) /* a constant count needs no loops */
            store_sums(job->matmul, y + row * job->y_cols, totals[row], at.col, LKS_STRIP_ROWS);
        else
            store_sums(job->matmul, y + row * job->y_cols, totals[row], at.col, at.n_cols);
}

/* Takes equal runs of strips from `begin` on, side by side, and returns where they end. */
static uint32_t multiply_abreast(const product *job, uint32_t begin, uint32_t end) {
    const uint32_t run = (end - begin) / LKS_STRIPS_ABREAST;
    const lks_int8_tile tile = int8_tile(job->device, LKS_GROUP_WEIGHTS, 0, 0);
    for (size_t strip = begin; strip < begin + run; strip++) {
        strip_place places[LKS_STRIPS_ABREAST];
        const uint8_t *weights[LKS_STRIPS_ABREAST];
        _Alignas(64) lks_strip_sums totals[LKS_STRIPS_ABREAST] = {0};
        for (size_t i = 0; i < LKS_STRIPS_ABREAST; i++) {
            places[i] = find_strip(job->matmul, strip + i * run);
            weights[i] = places[i].weights;
        }
        job->device->kernels->multiply_abreast(weights, job->device->operand_cols, &tile, totals);
        for (size_t i = 0; i < LKS_STRIPS_ABREAST; i++)
            store_sums(job->matmul, job->y, totals[i], places[i].col, places[i].n_cols);
    }
    return begin + run * LKS_STRIPS_ABREAST;
}

static void multiply_strips(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const product *job = context;
    if (job->goes_abreast)
        begin = multiply_abreast(job, begin, end);
    for (size_t first = begin; first < end; first += CACHED_STRIPS)
        for (size_t row = 0; row < job->device->operand_rows; row += LKS_TILE_ROWS)
            for (size_t strip = first; strip < lks_min_size(first + CACHED_STRIPS, end); strip++)
                multiply_tile(job, strip, row);
}

void lks_cpu_matmul(lks_device *device, float *y, const lks_matmul *matmul) {
    if (lks_cpu_failed(device) || device->operand_rows == 0)
        return;
    product job = {.device = device, .matmul = matmul};
    job.y = y;
    job.goes_abreast = device->kernels->multiply_abreast && device->operand_rows == 1 && !matmul->is_grouped;
    if (matmul->n_parts > LKS_MAX_MATMUL_PARTS) {
        lks_cpu_fail(device, "a matmul has %u parts, the most is %d", matmul->n_parts, LKS_MAX_MATMUL_PARTS);
        return;
    }
    const uint32_t n_groups = matmul->is_grouped && matmul->n_parts > 0 ? matmul->n_parts : 1;
    uint32_t n_strips = 0;
    for (uint32_t i = 0; i < matmul->n_parts; i++) {
        const lks_matrix *matrix = matmul->parts[i];
        if ((size_t)matrix->cols * n_groups != device->operand_cols) {
            lks_cpu_fail(device, "a matrix has %u columns and its operand %u%s", matrix->cols,
                         device->operand_cols, n_groups > 1 ? " for all its groups" : "");
            return;
        }
        if (matrix->info->block_weights > 1)
            round_operand(device, matrix->info->block_weights);
        job.goes_abreast &= matrix->info->type == LKS_TYPE_Q8_0;
        job.y_cols += matrix->rows;
        n_strips += lks_count_strips(matrix->rows);
    }
    size_t strip_cost = ((size_t)device->operand_rows + 3) * device->operand_cols / n_groups;
    lks_cpu_parallel(device, (lks_loop){multiply_strips, &job, n_strips, strip_cost, 0});
}
