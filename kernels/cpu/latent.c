/* The operations that make latent vectors and attend to them. */
#include "kernels/cpu/device.h"

bool lks_cpu_check_form(lks_device *device, const lks_latent_form *form, uint32_t dim) {
    if (dim == 0 || dim % LKS_FP8_GROUP != 0 || dim > LKS_MAX_LATENT_DIM)
        return lks_cpu_fail(device, "a latent vector is %u wide, need a multiple of %d up to %d", dim,
                            LKS_FP8_GROUP, LKS_MAX_LATENT_DIM);
    if (form->rotated_dim % 2 != 0 || form->rotated_dim > LKS_MAX_ROTATED_DIM)
        return lks_cpu_fail(device, "RoPE turns %u elements, need an even number up to %d", form->rotated_dim,
                            LKS_MAX_ROTATED_DIM);
    return !lks_cpu_failed(device);
}

static bool check_slots(lks_device *device) {
    for (uint32_t s = 0; s < device->step->n_spans && !device->slots_checked; s++)
        if (!lks_cpu_check_pages(device, &device->step->spans[s], 0))
            return false;
    device->slots_checked = true;
    return true;
}

bool lks_cpu_find_paged_rows(lks_device *device, size_t page_offset, uint32_t ratio, uint32_t width,
                             lks_paged_rows *rows) {
    if (ratio != LKS_INDEXED_RATIO && ratio != LKS_MOST_POOLED)
        return lks_cpu_fail(device, "rows are compressed by %u, need %d or %d", ratio, LKS_INDEXED_RATIO,
                            LKS_MOST_POOLED);
    const size_t row_bytes = width * sizeof(float),
                 end = page_offset + lks_compressed_per_page(ratio) * row_bytes;
    if (end > device->page_bytes)
        return lks_cpu_fail(device, "compressed rows end at byte %zu of a %zu-byte page", end,
                            device->page_bytes);
    if (!check_slots(device))
        return false;
    *rows = (lks_paged_rows){device->arena + page_offset, NULL, device->page_bytes, row_bytes, ratio};
    return true;
}

typedef struct {
    const lks_device *device;
    const lks_latent_form *form;
    const lks_compressor *compressors;
    uint32_t count;
    lks_paged_rows targets[LKS_MAX_RINGS];
} compressing;

/* Of the gates, and of the values before them. */
static size_t source_cols(const lks_compressor *compressor) {
    return (size_t)(compressor->ratio == LKS_INDEXED_RATIO ? 2 : 1) * compressor->dim;
}

/* The first position that is pooled with the group that holds `position`. */
static uint32_t first_pooled(const lks_compressor *compressor, uint32_t position) {
    const uint32_t ratio = compressor->ratio;
    return lks_positions_back(position / ratio * ratio, ratio == LKS_INDEXED_RATIO ? ratio : 0);
}

static void pool_group(const compressing *job, const lks_compressor *compressor, size_t row, float *pooled) {
    const lks_ring_view view = lks_cpu_view_ring(job->device, &compressor->source, row);
    const uint32_t last = job->device->places[row].position, ratio = compressor->ratio;
    const size_t cols = source_cols(compressor);
    lks_pooled_slot slots[LKS_MOST_POOLED];
    size_t n_slots = 0;
    for (uint32_t position = first_pooled(compressor, last); position <= last; position++) {
        size_t half = position / ratio == last / ratio ? cols - compressor->dim : 0;
        const float *values = lks_ring_row(&view, position) + half;
        slots[n_slots++] =
            (lks_pooled_slot){values, values + cols, compressor->gate_bias + position % ratio * cols + half};
    }
    job->device->kernels->pool(pooled, slots, n_slots, compressor->dim);
}

static void compress_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const compressing *job = context;
    for (size_t item = begin; item < end; item++) {
        const size_t row = item / job->count;
        const lks_compressor *compressor = &job->compressors[item % job->count];
        const lks_row_place place = job->device->places[row];
        const uint32_t ratio = compressor->ratio;
        if ((place.position + 1) % ratio != 0)
            continue;
        _Alignas(64) float x[LKS_MAX_LATENT_DIM];
        void *target = NULL;
        if (ratio == 1) {
            memcpy(x, lks_columns_row(compressor->source.fresh, row), compressor->dim * sizeof *x);
            target = compressor->window_rows + row * lks_latent_width(job->form->rounds, compressor->dim);
        } else {
            lks_paged_rows rows = job->targets[item % job->count];
            rows.pages = place.span->pages;
            pool_group(job, compressor, row, x);
            target = lks_paged_row(&rows, place.position / ratio);
        }
        job->device->kernels->store_latent(target, x, job->form, compressor, place.position + 1 - ratio);
    }
}

static bool check_compressor(lks_device *device, const lks_latent_form *form,
                             const lks_compressor *compressor, lks_paged_rows *target) {
    const lks_step *step = device->step;
    if (!lks_cpu_check_form(device, form, compressor->dim))
        return false;
    if (compressor->is_index && compressor->dim != LKS_INDEX_DIM)
        return lks_cpu_fail(device, "an index row is %u wide, need %d", compressor->dim, LKS_INDEX_DIM);
    if (compressor->ratio == 1)
        return true;
    if (!lks_cpu_find_paged_rows(device, compressor->page_offset, compressor->ratio,
                                 lks_latent_width(form->rounds, compressor->dim), target) ||
        !lks_cpu_check_ring(device, &compressor->source, 2 * source_cols(compressor)))
        return false;
    for (const lks_span *span = step->spans; span < step->spans + step->n_spans; span++)
        if (!lks_cpu_check_reach(device, &compressor->source, span, first_pooled(compressor, span->position)))
            return false;
    return true;
}

void lks_cpu_compress(lks_device *device, const lks_latent_form *form, const lks_compressor *compressors,
                      uint32_t count) {
    if (device->step->n_rows == 0)
        return;
    if (count > LKS_MAX_RINGS) {
        lks_cpu_fail(device, "an operation has %u compressors, the most is %d", count, LKS_MAX_RINGS);
        return;
    }
    compressing job = {device, form, compressors, .count = count};
    for (uint32_t i = 0; i < count; i++)
        if (!check_compressor(device, form, &compressors[i], &job.targets[i]))
            return;
    lks_cpu_parallel(device, (lks_loop){compress_rows, &job, device->step->n_rows * count, 2000, 0});
}

typedef struct {
    const lks_device *device;
    const lks_latent_form *form;
    const lks_latent_attention *attention;
    lks_paged_rows compressed;
    size_t block_heads, n_blocks; /* of a row */
    size_t n_parts;               /* into which the longest list is split among threads */
} attending;

static uint32_t window_start(const attending *job, const lks_span *span, uint32_t position) {
    const lks_latent_attention *attention = job->attention;
    const uint32_t first = lks_positions_back(job->device->step->is_block ? span->position : position + 1,
                                              attention->window.reach);
    return first > attention->first_position ? first : attention->first_position;
}

static lks_latent_list list_of(const attending *job, size_t row) {
    const lks_latent_attention *attention = job->attention;
    const lks_row_place place = job->device->places[row];
    const uint32_t first = window_start(job, place.span, place.position);
    const uint32_t end =
        job->device->step->is_block ? place.span->position + place.span->n_rows : place.position + 1;
    lks_latent_list list = {.window = lks_cpu_view_ring(job->device, &attention->window, row),
                            .first_position = first,
                            .n_window = end > first ? end - first : 0,
                            .compressed = job->compressed,
                            .n_compressed = attention->ratio ? (place.position + 1) / attention->ratio : 0};
    list.compressed.pages = place.span->pages;
    if (attention->chosen && list.n_compressed > attention->n_chosen) {
        list.chosen = attention->chosen + row * attention->n_chosen;
        list.n_compressed = attention->n_chosen;
    }
    return list;
}

typedef struct {
    lks_latent_heads heads;
    float *y, *partials;
    size_t head_stride;
} head_block;

/* Blocks are numbered through all the rows. */
static head_block find_block(const attending *job, size_t block) {
    const lks_latent_attention *attention = job->attention;
    const size_t row = block / job->n_blocks, head = block % job->n_blocks * job->block_heads;
    const size_t head_stride =
        job->n_parts > 1 ? job->n_parts * lks_latent_partial_floats(attention->dim) : 0;
    const lks_latent_heads heads = {.form = job->form,
                                    .queries =
                                        lks_columns_row(attention->queries, row) + head * attention->dim,
                                    .sinks = attention->sinks + head,
                                    .n_heads = lks_min_size(job->block_heads, attention->n_heads - head),
                                    .dim = attention->dim,
                                    .position = job->device->places[row].position,
                                    .score_scale = attention->score_scale,
                                    .list = list_of(job, row)};
    return (head_block){heads, lks_operand_row(job->device, row) + head * attention->dim,
                        job->device->latent_partials + (row * attention->n_heads + head) * head_stride,
                        head_stride};
}

static void attend_parts(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const attending *job = context;
    for (size_t item = begin; item < end; item++) {
        const head_block block = find_block(job, item / job->n_parts);
        const uint32_t part = (uint32_t)(item % job->n_parts);
        if (part < lks_count_latent_parts(&block.heads.list))
            job->device->kernels->attend_latent_part(block.partials, block.head_stride, &block.heads, part);
    }
}

static void attend_blocks(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const attending *job = context;
    for (size_t item = begin; item < end; item++) {
        const head_block block = find_block(job, item);
        if (job->n_parts > 1)
            job->device->kernels->fold_latent_parts(block.y, block.partials, block.head_stride, &block.heads);
        else
            job->device->kernels->attend_latent(block.y, &block.heads);
    }
}

static bool check_choices(lks_device *device, const attending *job) {
    for (size_t row = 0; job->attention->chosen && row < device->step->n_rows; row++) {
        const lks_latent_list list = list_of(job, row);
        for (size_t i = 0; list.chosen && i < list.n_compressed; i++)
            if (list.chosen[i] >= (device->places[row].position + 1) / job->attention->ratio)
                return lks_cpu_fail(device, "position %u has no compressed row %u",
                                    device->places[row].position, list.chosen[i]);
    }
    return true;
}

static bool check_attention(lks_device *device, attending *job) {
    const lks_latent_attention *attention = job->attention;
    const lks_latent_limits *room = &device->limits.latent;
    const lks_step *step = device->step;
    const uint32_t width = lks_latent_width(job->form->rounds, attention->dim);
    if (attention->n_heads > room->n_heads || attention->dim > room->dim)
        return lks_cpu_fail(device, "latent attention has %u heads of %u, with room for %u of %u",
                            attention->n_heads, attention->dim, room->n_heads, room->dim);
    if (!lks_cpu_check_form(device, job->form, attention->dim) ||
        !lks_cpu_check_ring(device, &attention->window, width) ||
        (attention->ratio &&
         !lks_cpu_find_paged_rows(device, attention->page_offset, attention->ratio, width, &job->compressed)))
        return false;
    for (const lks_span *span = step->spans; span < step->spans + step->n_spans; span++)
        if (!lks_cpu_check_reach(device, &attention->window, span, window_start(job, span, span->position)))
            return false;
    return check_choices(device, job);
}

/* Where threads would be idle, lists are split. Then blocks are halved, which is slower. */
static void share_out(attending *job, size_t n_rows) {
    const size_t threads = lks_cpu_step_threads(job->device), n_heads = job->attention->n_heads;
    size_t longest = 1;
    for (size_t row = 0; n_rows <= LKS_SPLIT_ROWS && row < n_rows; row++) {
        const lks_latent_list list = list_of(job, row);
        longest = lks_max_size(longest, lks_count_latent_parts(&list));
    }
    const bool is_short = threads > 1 && n_rows * n_heads < 2 * threads * LKS_BLOCK_HEADS;
    job->n_parts = is_short && n_rows * longest <= LKS_SPLIT_LATENT_PARTS ? longest : 1;
    job->block_heads =
        n_rows * n_heads * job->n_parts < threads * LKS_BLOCK_HEADS ? LKS_BLOCK_HEADS / 2 : LKS_BLOCK_HEADS;
    job->n_blocks = (n_heads + job->block_heads - 1) / job->block_heads;
}

void lks_cpu_attend_latent(lks_device *device, const lks_latent_form *form,
                           const lks_latent_attention *attention) {
    const uint32_t n_rows = device->step->n_rows;
    attending job = {device, form, .attention = attention};
    if (!lks_cpu_begin_operand(device, n_rows, attention->n_heads * attention->dim) || n_rows == 0 ||
        !check_attention(device, &job))
        return;
    share_out(&job, n_rows);
    const uint32_t n_blocks = n_rows * (uint32_t)job.n_blocks;
    const size_t part_cost = (size_t)attention->window.reach * attention->dim;
    if (job.n_parts > 1)
        lks_cpu_parallel(device,
                         (lks_loop){attend_parts, &job, n_blocks * (uint32_t)job.n_parts, part_cost, 0});
    lks_cpu_parallel(device, (lks_loop){attend_blocks, &job, n_blocks,
                                        job.n_parts > 1 ? 4 * job.n_parts * attention->dim : part_cost, 0});
}
