/* The CPU device's life, its weights and its pages. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cpu/device.h"
#include "kernels/cpu/host.h"

#define DEFAULT_ROWS 256

static void close_device(lks_device *device) {
    if (!device)
        return;
    lks_pool_close(device->pool);
    lks_memory_free(&device->memory);
    free(device);
}

static uint32_t default_threads(uint32_t n_sharing) {
    uint32_t share = lks_host_cores() / (n_sharing ? n_sharing : 1);
    return share ? (uint32_t)lks_min_size(share, LKS_POOL_MAX_THREADS) : 1;
}

static bool open_device(lks_device **out, uint32_t index, uint32_t threads, uint32_t n_sharing,
                        lks_fault *fault) {
    *out = NULL;
    if (index != 0)
        return lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "there is no cpu:%u; all cores are one device",
                             index);
    lks_device *device = calloc(1, sizeof *device);
    if (!device)
        return lks_fault_set(fault, LKS_STATUS_NO_MEMORY, "cpu: no memory to open the device");
    device->threads = threads ? threads : default_threads(n_sharing);
    device->fast_kernels = lks_cpu_choose_kernels(LKS_UP_TO_AVX512);
    device->avx2_kernels = lks_cpu_choose_kernels(LKS_UP_TO_AVX2);
    device->plain_kernels = lks_cpu_choose_kernels(LKS_UP_TO_PLAIN_C);
    if (!lks_pool_open(&device->pool, device->threads, fault)) {
        close_device(device);
        return false;
    }
    *out = device;
    return true;
}

static void describe(lks_device *device, lks_device_info *info) {
    static const uint32_t thresholds[] = {
        1, LKS_FEW_CHAIN_ROWS, LKS_BLOCK_ROWS - 1, LKS_SPLIT_ROWS, LKS_CHAIN_ROWS, LKS_TILE_ROWS};
    *info = (lks_device_info){.math = "portable",
                              .kernel_version = LKS_PORTABLE_VERSION,
                              .has_plain = device->fast_kernels != device->plain_kernels,
                              .threads = device->threads,
                              .default_rows = DEFAULT_ROWS,
                              .n_thresholds = sizeof thresholds / sizeof thresholds[0]};
    memcpy(info->thresholds, thresholds, sizeof thresholds);
    lks_host_cpu_name(info->name, sizeof info->name);
    (void)snprintf(info->architecture, sizeof info->architecture, "%s", device->fast_kernels->name);
    /* The rows that fill one block of queries. */
    uint32_t block_rows =
        device->limits.n_heads ? LKS_BLOCK_QUERIES * device->limits.n_kv_heads / device->limits.n_heads : 0;
    if (block_rows > LKS_CHAIN_ROWS && block_rows != LKS_TILE_ROWS)
        info->thresholds[info->n_thresholds++] = block_rows;
}

static size_t matrix_bytes(lks_type type, uint32_t rows, uint32_t cols) {
    const lks_type_info *info = lks_type_find(type);
    size_t bytes = 0;
    if (info && !info->banks_only &&
        __builtin_mul_overflow(lks_strip_bytes(info, cols), lks_count_strips(rows), &bytes))
        return SIZE_MAX;
    return bytes;
}

static float *new_floats(lks_device *device, size_t count, const float *initial, lks_fault *fault) {
    size_t bytes = count <= SIZE_MAX / sizeof(float) ? count * sizeof(float) : SIZE_MAX;
    float *floats = lks_memory_take(&device->memory, bytes, fault);
    if (floats && initial)
        memcpy(floats, initial, bytes);
    return floats;
}

static lks_matrix *new_matrix(lks_device *device, lks_type type, uint32_t rows, uint32_t cols,
                              lks_fault *fault) {
    const lks_type_info *info = lks_type_find(type);
    size_t bytes = matrix_bytes(type, rows, cols);
    if (!info || bytes == 0 || bytes > SIZE_MAX / 2 || cols % info->block_weights != 0) {
        lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "cpu: cannot hold a %u x %u matrix of %s", rows, cols,
                      info ? info->name : "an unknown type");
        return NULL;
    }
    lks_matrix *matrix = lks_memory_take(&device->memory, sizeof *matrix, fault);
    uint8_t *strips = matrix ? lks_memory_take_huge(&device->memory, bytes, fault) : NULL;
    if (!strips)
        return NULL;
    *matrix = (lks_matrix){info, rows, cols, lks_strip_bytes(info, cols), strips};
    return matrix;
}

typedef struct {
    const lks_matrix *matrix;
    const uint8_t *rows;
    uint32_t first_row, n_rows;
} repacking;

static void repack_strips(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const repacking *job = context;
    size_t row_bytes = lks_row_bytes(job->matrix->info->type, job->matrix->cols);
    for (uint32_t strip = begin; strip < end; strip++) {
        size_t row = (size_t)strip * LKS_STRIP_ROWS;
        lks_matrix_write_strip(job->matrix, job->first_row / LKS_STRIP_ROWS + strip,
                               job->rows + row * row_bytes,
                               (uint32_t)lks_min_size(LKS_STRIP_ROWS, job->n_rows - row));
    }
}

static bool write_rows(lks_device *device, lks_matrix *matrix, uint32_t first_row, uint32_t n_rows,
                       const void *rows, lks_fault *fault) {
    uint64_t end = (uint64_t)first_row + n_rows;
    if (first_row % LKS_MATRIX_ROW_STEP != 0 || end > matrix->rows ||
        (end % LKS_MATRIX_ROW_STEP != 0 && end != matrix->rows))
        return lks_fault_set(fault, LKS_STATUS_FAULT,
                             "cpu: cannot write %u rows at row %u of a matrix with %u", n_rows, first_row,
                             matrix->rows);
    repacking job = {matrix, rows, first_row, n_rows};
    lks_pool_run(device->pool, &(lks_loop){repack_strips, &job, lks_count_strips(n_rows), matrix->strip_bytes,
                                           device->threads});
    return true;
}

static bool attach_pages(lks_device *device, void *arena, size_t page_bytes, uint32_t n_slots,
                         lks_fault *fault) {
    if (!arena && n_slots > 0 && page_bytes > 0)
        return lks_fault_set(fault, LKS_STATUS_FAULT, "cpu: %u pages were given without an arena", n_slots);
    device->arena = arena;
    device->page_bytes = page_bytes;
    device->n_slots = n_slots;
    return true;
}

static bool copy_floats(lks_device *device, float *to, const float *from, size_t count, lks_fault *fault) {
    (void)device, (void)fault;
    if (count > 0)
        memcpy(to, from, count * sizeof *to);
    return true;
}

const lks_backend *lks_backend_get(void) {
    static const lks_backend backend = {
        .name = "cpu",
        .open = open_device,
        .close = close_device,
        .describe = describe,
        .matrix_bytes = matrix_bytes,
        .bank_bytes = lks_cpu_bank_bytes,
        .scratch_bytes = lks_cpu_scratch_bytes,
        .reserve = lks_cpu_reserve,
        .floats = new_floats,
        .matrix = new_matrix,
        .write_rows = write_rows,
        .bank = lks_cpu_bank,
        .write_bank_rows = lks_cpu_write_bank_rows,
        .attach_pages = attach_pages,
        .attach_state = lks_cpu_attach_state,
        .run = lks_cpu_run,
        .read_floats = copy_floats,
        .write_floats = copy_floats,
        .embed = lks_cpu_embed,
        .rope = lks_cpu_rope,
        .rms_norm = lks_cpu_rms_norm,
        .swiglu = lks_cpu_swiglu,
        .rms_norm_columns = lks_cpu_rms_norm_columns,
        .swiglu_columns = lks_cpu_swiglu_columns,
        .weighted_swiglu = lks_cpu_weighted_swiglu,
        .attention = lks_cpu_attention,
        .store_kv = lks_cpu_store_kv,
        .take_rows = lks_cpu_take_rows,
        .copy_rows = lks_cpu_copy_rows,
        .matmul = lks_cpu_matmul,
        .sample = lks_cpu_sample,
        .experts = lks_cpu_experts,
        .route = lks_cpu_route,
        .run_wave = lks_cpu_run_wave,
        .add_picks = lks_cpu_add_picks,
        .collapse_streams = lks_cpu_collapse_streams,
        .expand_streams = lks_cpu_expand_streams,
        .average_streams = lks_cpu_average_streams,
        .compress = lks_cpu_compress,
        .choose_rows = lks_cpu_choose_rows,
        .attend_latent = lks_cpu_attend_latent,
        .recur = lks_cpu_recur,
        .previous_rows = lks_cpu_previous_rows,
        .keep_rows = lks_cpu_keep_rows,
    };
    return &backend;
}
