/* Attention. All of a step's K and V are stored first; then threads share out blocks of queries, and in a
 * small step also the parts of their keys. Either way the same parts fold in the same order. */
#include "kernels/cpu/device.h"

typedef struct {
    const lks_device *device;
    const lks_attention *attention;
    size_t query_heads; /* in a row of the input */
    size_t group;       /* query heads per KV head */
    size_t head_bytes;  /* of K or V in a page */
    uint32_t n_ranges;
    uint32_t n_parts; /* of the longest sequence */
} attending;

static const float *input_head(const attending *job, size_t row, size_t head) {
    const lks_shape *shape = &job->device->shape;
    const size_t n_gates = job->attention->is_gated ? job->query_heads : 0;
    const size_t row_heads = job->query_heads + n_gates + (size_t)2 * shape->n_kv_heads;
    return job->attention->qkv + (row * row_heads + head + lks_min_size(head, n_gates)) * shape->head_dim;
}

/* Heads of V are numbered after those of K. */
static uint8_t *stored_head(const attending *job, size_t slot, size_t head) {
    return job->device->arena + slot * job->device->page_bytes + job->attention->layer_offset +
           head * job->head_bytes;
}

static lks_rotation row_rotation(const attending *job, size_t row, const float *norm) {
    size_t head_dim = job->device->shape.head_dim;
    return (lks_rotation){norm, job->device->angles + row * head_dim, job->attention->norm_eps, head_dim,
                          job->attention->n_unturned};
}

static void store_rows(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const attending *job = context;
    const lks_device *device = job->device;
    const lks_shape *shape = &device->shape;
    for (size_t row = begin; row < end; row++) {
        lks_row_place place = device->places[row];
        lks_rotation rotation = row_rotation(job, row, job->attention->k_norm);
        size_t slot = place.span->pages[place.position / LKS_KV_PAGE_ROWS];
        size_t offset = (size_t)(place.position % LKS_KV_PAGE_ROWS) * lks_kv_row_width(shape->head_dim);
        for (size_t head = 0; head < (size_t)2 * shape->n_kv_heads; head++) {
            float key[LKS_MAX_HEAD_DIM];
            const float *x = input_head(job, row, job->query_heads + head);
            if (head < shape->n_kv_heads) {
                device->kernels->rotate(key, x, &rotation, 1.0f);
                x = key;
            }
            device->kernels->store_f16((uint16_t *)stored_head(job, slot, head) + offset, x, shape->head_dim);
        }
    }
}

typedef struct {
    size_t row, head;
} query_place;

/* An item is one range of queries under one KV head. */
static const lks_query_range *item_range(const attending *job, size_t item) {
    return &job->device->ranges[item % job->n_ranges];
}

static query_place place_query(const attending *job, size_t item, size_t query) {
    const lks_query_range *range = item_range(job, item);
    size_t index = range->first + query;
    return (query_place){range->span_row + index / job->group,
                         item / job->n_ranges * job->group + index % job->group};
}

static uint32_t first_visible_key(const attending *job, uint32_t position) {
    uint32_t window = job->attention->window;
    return window && position >= window ? position - window + 1 : 0;
}

static void load_block(const attending *job, size_t item, lks_query_block *block) {
    const lks_device *device = job->device;
    const lks_query_range *range = item_range(job, item);
    const lks_span *span = device->places[range->span_row].span;
    block->n_queries = range->count;
    block->head_dim = device->shape.head_dim;
    block->keys = stored_head(job, 0, item / job->n_ranges);
    block->values = stored_head(job, 0, device->shape.n_kv_heads + item / job->n_ranges);
    block->pages = span->pages;
    block->page_bytes = device->page_bytes;
    size_t query = 0;
    do {
        query_place place = place_query(job, item, query);
        lks_rotation rotation = row_rotation(job, place.row, job->attention->q_norm);
        device->kernels->rotate(block->q[query], input_head(job, place.row, place.head), &rotation,
                                job->attention->score_scale * LKS_LOG2E);
        block->first_key[query] = first_visible_key(job, device->places[place.row].position);
        block->end_key[query] =
            device->step->is_block ? span->position + span->n_rows : device->places[place.row].position + 1;
    } while (++query < range->count);
}

static void finish_query(const attending *job, query_place place, const lks_partial *restrict total) {
    size_t head_dim = job->device->shape.head_dim;
    float *out = lks_operand_row(job->device, place.row) + place.head * head_dim;
    for (size_t i = 0; i < head_dim; i++)
        out[i] = total->out[i] / total->mass + 0.0f;
    const float *gates = input_head(job, place.row, place.head) + head_dim;
    for (size_t i = 0; job->attention->is_gated && i < head_dim; i++)
        out[i] *= lks_sigmoid(gates[i]);
}

static void attend_items(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const attending *job = context;
    const lks_cpu_kernels *kernels = job->device->kernels;
    _Alignas(64) lks_query_block block;
    _Alignas(64) lks_partial totals[LKS_BLOCK_QUERIES], partials[LKS_BLOCK_QUERIES];
    for (size_t item = begin; item < end; item++) {
        load_block(job, item, &block);
        for (size_t query = 0; query < block.n_queries; query++)
            lks_partial_clear(&totals[query], block.head_dim);
        uint32_t last_part = (block.end_key[block.n_queries - 1] - 1) / LKS_PART_KEYS;
        for (uint32_t part = block.first_key[0] / LKS_PART_KEYS; part <= last_part; part++) {
            kernels->attend_part(&block, part, partials);
            for (size_t query = 0; query < block.n_queries; query++)
                kernels->fold(&totals[query], &partials[query], block.head_dim);
        }
        for (size_t query = 0; query < block.n_queries; query++)
            finish_query(job, place_query(job, item, query), &totals[query]);
    }
}

/* Shared partials are [part][KV head][row][head in the group], so those of an item are consecutive. */
static lks_partial *shared_partials(const attending *job, size_t item, size_t part) {
    const lks_device *device = job->device;
    const lks_query_range *range = item_range(job, item);
    size_t list = part * device->shape.n_kv_heads + item / job->n_ranges;
    return device->partials + (list * device->step->n_rows + range->span_row) * job->group + range->first;
}

static void attend_parts(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const attending *job = context;
    _Alignas(64) lks_query_block block;
    for (uint32_t index = begin; index < end; index++) {
        uint32_t item = index / job->n_parts, part = index % job->n_parts;
        if (index == begin || part == 0)
            load_block(job, item, &block);
        job->device->kernels->attend_part(&block, part, shared_partials(job, item, part));
    }
}

static void fold_items(const void *context, uint32_t begin, uint32_t end, uint32_t thread) {
    (void)thread;
    const attending *job = context;
    size_t head_dim = job->device->shape.head_dim;
    for (size_t item = begin; item < end; item++)
        for (size_t query = 0; query < item_range(job, item)->count; query++) {
            lks_partial total;
            lks_partial_clear(&total, head_dim);
            for (size_t part = 0; part < job->n_parts; part++)
                job->device->kernels->fold(&total, shared_partials(job, item, part) + query, head_dim);
            finish_query(job, place_query(job, item, query), &total);
        }
}

static bool check_pages(lks_device *device, const attending *job) {
    size_t end =
        job->attention->layer_offset + lks_kv_layer_bytes(device->shape.n_kv_heads, device->shape.head_dim);
    if (end > device->page_bytes)
        return lks_cpu_fail(device, "a layer ends at byte %zu of a %zu-byte page", end, device->page_bytes);
    for (uint32_t s = 0; s < device->step->n_spans; s++) {
        const lks_span *span = &device->step->spans[s];
        const uint32_t first = job->query_heads ? first_visible_key(job, span->position) : span->position;
        if (!lks_cpu_check_pages(device, span, first))
            return false;
    }
    return true;
}

static void cut_ranges(lks_device *device, attending *job) {
    for (uint32_t s = 0, row = 0; s < device->step->n_spans; s++) {
        const lks_span *span = &device->step->spans[s];
        uint32_t n_queries = span->n_rows * (uint32_t)job->group;
        for (uint32_t first = 0; first < n_queries; first += LKS_BLOCK_QUERIES)
            device->ranges[job->n_ranges++] =
                (lks_query_range){row, first, (uint32_t)lks_min_size(LKS_BLOCK_QUERIES, n_queries - first)};
        uint32_t n_parts = (span->position + span->n_rows + LKS_PART_KEYS - 1) / LKS_PART_KEYS;
        job->n_parts = n_parts > job->n_parts ? n_parts : job->n_parts;
        row += span->n_rows;
    }
}

static attending new_job(const lks_device *device, const lks_attention *attention, size_t query_heads) {
    return (attending){.device = device,
                       .attention = attention,
                       .query_heads = query_heads,
                       .group = device->shape.n_heads / lks_max_size(device->shape.n_kv_heads, 1),
                       .head_bytes = lks_kv_layer_bytes(1, device->shape.head_dim) / 2};
}

static bool store_step(lks_device *device, const attending *job) {
    if (job->group == 0)
        return lks_cpu_fail(device, "a step has attention, but no room was reserved for heads");
    if (lks_cpu_failed(device) || device->step->n_rows == 0 || !check_pages(device, job))
        return false;
    size_t row_cost = (size_t)4 * device->shape.n_kv_heads * device->shape.head_dim;
    lks_cpu_parallel(device, (lks_loop){store_rows, job, device->step->n_rows, row_cost, 0});
    return true;
}

void lks_cpu_store_kv(lks_device *device, const lks_attention *attention) {
    attending job = new_job(device, attention, 0);
    store_step(device, &job);
}

void lks_cpu_attention(lks_device *device, const lks_attention *attention) {
    const lks_shape *shape = &device->shape;
    const uint32_t n_rows = device->step->n_rows;
    attending job = new_job(device, attention, shape->n_heads);
    if (!lks_cpu_begin_operand(device, n_rows, shape->n_heads * shape->head_dim) || !store_step(device, &job))
        return;
    cut_ranges(device, &job);

    uint32_t n_items = job.n_ranges * shape->n_kv_heads;
    size_t part_cost = job.group * shape->head_dim * LKS_PART_KEYS / 8;
    if (n_rows <= LKS_SPLIT_ROWS && job.n_parts > 1 &&
        (size_t)job.n_parts * n_rows * shape->n_heads <= LKS_SPLIT_PARTIALS) {
        lks_cpu_parallel(device, (lks_loop){attend_parts, &job, n_items * job.n_parts, part_cost, 0});
        lks_cpu_parallel(device,
                         (lks_loop){fold_items, &job, n_items, job.n_parts * job.group * shape->head_dim, 0});
    } else {
        lks_cpu_parallel(device, (lks_loop){attend_items, &job, n_items, job.n_parts * part_cost, 0});
    }
}
