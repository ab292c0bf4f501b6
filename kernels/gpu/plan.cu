/* kernels/gpu/plan.cu: lays a step out in one block of memory and copies it to the device. */
#include "kernels/gpu/attention.cuh"
#include "kernels/gpu/ops.cuh"

namespace lks {
namespace {

/* An array within the plan, seen from both sides. */
template <class T> struct section {
    size_t offset;

    section(size_t &end, size_t count) : offset(end) {
        end += round_up(count * sizeof(T), size_t{16});
    }
    T *host(lks_device *device) const {
        return reinterpret_cast<T *>(device->plan_host + offset);
    }
    const T *on(lks_device *device) const {
        return reinterpret_cast<T *>(device->plan_device + offset);
    }
};

uint32_t keys_of(const lks_span &span) {
    return span.position + span.n_rows;
}

/* Deals the spans' attention out as items. With NULL arrays it only counts. */
struct item_writer {
    uint32_t group; /* query heads for each KV head */
    uint32_t item_pairs;
    uint32_t fair_parts; /* that each SM would walk if the step's attention were shared evenly */
    bool is_block;
    attention_item *items = nullptr;
    split_row *split_rows = nullptr;
    uint32_t n_items = 0, n_split_rows = 0, n_partials = 0, n_rows = 0, n_pages = 0;

    void add(const lks_span &span) {
        uint32_t parts = ceil_div(keys_of(span), key_part);
        uint32_t slots = parts > fair_parts ? partial_slots : common_partial_slots;
        bool split = group > 0 && parts > 1 && span.n_rows <= split_max_rows &&
                     n_partials + span.n_rows * parts <= slots;
        for (uint32_t pair = 0; pair < span.n_rows * group; pair += item_pairs) {
            uint32_t n_pairs = min(item_pairs, span.n_rows * group - pair);
            uint32_t end = is_block ? keys_of(span) : span.position + (pair + n_pairs - 1) / group + 1;
            for (uint32_t part = 0; part < (split ? parts : 1); part++, n_items++) {
                uint32_t end_key = split ? min(end, (part + 1) * key_part) : end;
                if (items)
                    items[n_items] = {n_rows,          span.position, pair,    n_pairs,
                                      part * key_part, end_key,       n_pages, split};
            }
        }
        for (uint32_t row = 0; split && row < span.n_rows; row++, n_split_rows++, n_partials += parts)
            if (split_rows)
                split_rows[n_split_rows] = {n_rows + row, n_partials, parts};
        n_rows += span.n_rows;
        n_pages += ceil_div(keys_of(span), key_tile);
    }
};

item_writer new_writer(const lks_device *device, const lks_step *step) {
    if (device->shape.n_heads == 0)
        return {};
    uint32_t group = device->shape.n_heads / device->shape.n_kv_heads;
    uint32_t item_pairs = device->math.item_pairs(device, step);
    uint64_t fair_parts =
        count_item_parts(device->shape, step, item_pairs) / device->properties.multiProcessorCount;
    return {group, item_pairs, (uint32_t)fair_parts, step->is_block};
}

/* Spans that share a page have it at the same position. */
bool reads_page_of(const lks_span &reader, const lks_span &writer) {
    uint32_t end = ceil_div(min(keys_of(writer), keys_of(reader)), key_tile);
    for (uint32_t page = writer.position / key_tile; writer.n_rows > 0 && page < end; page++)
        if (reader.pages && writer.pages && reader.pages[page] == writer.pages[page])
            return true;
    return false;
}

/* Only a small step gains by knowing that it does not. */
bool may_share_written_pages(const lks_step *step) {
    if (step->n_spans > graph_max_rows)
        return true;
    for (uint32_t reader = 0; reader < step->n_spans; reader++)
        for (uint32_t writer = 0; writer < step->n_spans; writer++)
            if (reader != writer && reads_page_of(step->spans[reader], step->spans[writer]))
                return true;
    return false;
}

/* Blocks take the items in turn, from the last. With the short ones apart, each gets its share of the others.
 */
void put_short_items_first(attention_item *items, uint32_t count) {
    for (uint32_t i = 0, n_short = 0; i < count; i++) {
        attention_item item = items[i];
        if (item.end_key < item.first_key + key_part)
            items[i] = items[n_short], items[n_short++] = item;
    }
}

bool make_room(lks_device *device, size_t bytes, lks_fault *fault) {
    if (bytes <= device->plan_capacity)
        return true;
    note(device, GPU(StreamSynchronize)(device->stream)); /* the last run may still read its plan */
    forget_graphs(device);                                /* they hold the old addresses */
    free_pinned(device->plan_host);
    (void)GPU(Free)(device->plan_device);
    device->plan_host = device->plan_device = nullptr;
    device->plan_capacity = 0;
    bytes = max(2 * bytes, size_t{1} << 20);
    if (!check(allocate_pinned(&device->plan_host, bytes), "pinning a step's plan", fault) ||
        !check(GPU(Malloc)(&device->plan_device, bytes), "allocating a step's plan", fault))
        return false;
    device->plan_capacity = bytes;
    return true;
}

bool state_fits(const lks_device *device, const lks_span &span) {
    const lks_span_state &state = span.state;
    auto is_reached = [&](uint32_t slot) {
        return slot < device->checkpoints.count &&
               (device->checkpoints.bytes == 0 || slot_address(device, device->checkpoints, slot));
    };
    bool restores = is_reached(state.from) && span.position % LKS_KV_CHECKPOINT_ROWS == 0;
    bool saves = is_reached(state.to) && state.save_at % LKS_KV_CHECKPOINT_ROWS == 0 &&
                 state.save_at > span.position && state.save_at <= keys_of(span);
    return state.seat < device->seats.count && (!state.restores || restores) && (!state.save_at || saves) &&
           lks_guesses_fit(span.n_rows, state);
}

bool check_states(const lks_device *device, const lks_step *step, lks_fault *fault) {
    for (uint32_t s = 0; device->seats.count > 0 && s < step->n_spans; s++)
        if (!state_fits(device, step->spans[s]))
            return lks_fault_set(fault, LKS_STATUS_FAULT,
                                 "span %u names a seat or checkpoint that it cannot have", s);
    return true;
}

span_plan plan_span(const lks_device *device, const lks_span &span, const item_writer &before) {
    const lks_span_state &state = span.state;
    return {before.n_rows,
            span.n_rows,
            span.position,
            before.n_pages,
            state.save_at,
            keys_of(span) - state.n_guessed,
            slot_address(device, device->seats, state.seat),
            state.restores ? slot_address(device, device->checkpoints, state.from) : nullptr,
            state.save_at ? slot_address(device, device->checkpoints, state.to) : nullptr};
}

/* Only the pages that the span writes must exist: a window may hide the others. */
bool list_pages(const lks_device *device, const lks_span &span, uint8_t **table, lks_fault *fault) {
    bool writes = span.n_rows > 0 && device->pages.bytes > 0 && device->pages.base;
    for (uint32_t page = 0; page < ceil_div(keys_of(span), key_tile); page++) {
        table[page] = span.pages ? slot_address(device, device->pages, span.pages[page]) : nullptr;
        if (!table[page] && writes && page >= span.position / key_tile)
            return lks_fault_set(fault, LKS_STATUS_FAULT, "a step names a KV slot that the GPU cannot reach");
    }
    return true;
}

template <class T> void copy_array(T *to, const T *from, size_t count) {
    if (from && count > 0)
        memcpy(to, from, count * sizeof(T));
}

} // namespace

uint64_t count_item_parts(const lks_shape &shape, const lks_step *step, uint32_t item_pairs) {
    uint32_t group = shape.n_heads / shape.n_kv_heads;
    uint64_t parts = 0;
    for (const lks_span *span = step->spans; span < step->spans + step->n_spans; span++)
        parts += (uint64_t)ceil_div(span->n_rows * group, item_pairs) * ceil_div(keys_of(*span), key_part);
    return parts * shape.n_kv_heads;
}

bool upload_plan(lks_device *device, const lks_step *step, lks_fault *fault) {
    if (!check_states(device, step, fault))
        return false;
    item_writer counted = new_writer(device, step), writer = counted;
    for (uint32_t s = 0; s < step->n_spans; s++)
        counted.add(step->spans[s]);

    size_t bytes = 0;
    section<plan_header> header(bytes, 1);
    section<row_plan> rows(bytes, step->n_rows);
    section<split_row> split_rows(bytes, step->n_rows);
    section<span_plan> spans(bytes, step->n_rows <= graph_max_rows ? step->n_rows : step->n_spans);
    section<uint32_t> output_rows(bytes, step->n_outputs);
    section<lks_sampler> samplers(bytes, step->n_outputs);
    section<attention_item> items(bytes, counted.n_items);
    section<uint8_t *> pages(bytes, counted.n_pages);
    section<lks_adjustment> adjustments(bytes, step->n_adjustments);
    size_t mask_words = step->n_masks * lks_mask_words(device->shape.vocab);
    section<uint32_t> masks(bytes, mask_words);
    if (!make_room(device, bytes, fault))
        return false;

    row_plan *row_plans = rows.host(device);
    for (uint32_t row = 0; row < step->n_rows; row++)
        row_plans[row] = {nullptr, step->tokens ? step->tokens[row] : 0, 0, 0, 0};
    writer.items = items.host(device);
    writer.split_rows = split_rows.host(device);
    uint32_t n_spans = 0, furthest_end = 0;
    for (uint32_t s = 0; s < step->n_spans; s++) {
        const lks_span &span = step->spans[s];
        if (span.n_rows > 0)
            spans.host(device)[n_spans++] = plan_span(device, span, writer);
        uint8_t **table = pages.host(device) + writer.n_pages;
        if (!list_pages(device, span, table, fault))
            return false;
        furthest_end = max(furthest_end, keys_of(span));
        for (uint32_t i = 0; i < span.n_rows; i++) {
            row_plans[writer.n_rows + i].span = n_spans - 1;
            row_plans[writer.n_rows + i].position = span.position + i;
            row_plans[writer.n_rows + i].page = table[(span.position + i) / LKS_KV_PAGE_ROWS];
        }
        writer.add(span);
    }
    if (step->n_rows <= graph_max_rows)
        put_short_items_first(writer.items, writer.n_items);
    for (uint32_t i = 0; i < writer.n_split_rows; i++)
        row_plans[writer.split_rows[i].row].first_partial = writer.split_rows[i].first_partial;
    copy_array(output_rows.host(device), step->output_rows, step->n_outputs);
    copy_array(samplers.host(device), step->samplers, step->n_outputs);
    copy_array(adjustments.host(device), step->adjustments, step->n_adjustments);
    copy_array(masks.host(device), step->masks, mask_words);
    *header.host(device) = {
        items.on(device),    pages.on(device), adjustments.on(device),       masks.on(device), writer.n_items,
        writer.n_split_rows, n_spans,          may_share_written_pages(step)};

    /* A second graph for steps with nothing to merge pays only for a lone row. */
    bool merges_parts = writer.n_split_rows > 0 || (step->n_rows > 1 && step->n_rows <= graph_max_rows);
    device->plan = {header.on(device), rows.on(device),        split_rows.on(device),
                    spans.on(device),  output_rows.on(device), samplers.on(device),
                    step->n_rows,      step->n_outputs,        writer.item_pairs,
                    writer.n_items,    furthest_end,           step->is_block,
                    merges_parts};
    return check(GPU(MemcpyAsync)(device->plan_device, device->plan_host, bytes, GPU(MemcpyHostToDevice),
                                  device->stream),
                 "copying a step's plan", fault);
}

} // namespace lks
