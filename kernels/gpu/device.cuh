/* kernels/gpu/device.cuh: the state of one GPU, and how kernels are launched on it. */
#pragma once

#include "kernels/gpu/arithmetic.cuh"
#include "kernels/gpu/vendor.cuh"

namespace lks {

constexpr uint32_t graph_max_rows = 64; /* larger steps gain nothing from a graph */
/* Spans up to here spread their keys over blocks, and so a drafter that catches up on a page does. */
constexpr uint32_t split_max_rows = graph_max_rows;
/* The operand has room for multiples of these, and its columns are padded with zeros. */
constexpr uint32_t operand_row_unit = 128, operand_col_unit = 128;
constexpr uint32_t graphs_per_pass = 64; /* so that a drafter's shapes do not push out the target's */
constexpr uint32_t graph_slots = 4 * graphs_per_pass;
constexpr size_t upload_bytes = size_t{32} << 20;

template <class T> __host__ __device__ constexpr T ceil_div(T value, T unit) {
    return (value + unit - 1) / unit;
}

template <class T> __host__ __device__ constexpr T round_up(T value, T unit) {
    return ceil_div(value, unit) * unit;
}

__device__ __forceinline__ const float *row_of(lks_columns columns, uint32_t row) {
    return columns.first + (size_t)row * columns.stride;
}

struct row_plan {
    uint8_t *page; /* that holds this position */
    uint32_t token, position;
    uint32_t first_partial; /* where a split row's parts go */
    uint32_t span;
};

struct span_plan {
    uint32_t first_row, n_rows, position;
    uint32_t pages; /* index of its page table */
    uint32_t save_at;
    uint32_t certain_end;             /* where its guesses begin */
    uint8_t *seat, *restored, *saved; /* the checkpoints are NULL where it has none */
};

/* Some (row, query head) pairs of one span, against some parts of its keys. It runs once per KV head. */
struct attention_item {
    uint32_t first_row, position; /* of the span */
    uint32_t first_pair, n_pairs;
    uint32_t first_key, end_key;
    uint32_t pages; /* index of the span's page table */
    uint32_t split; /* write the part's state for merging, instead of the result */
};

struct split_row {
    uint32_t row, first_partial, n_parts;
};

/* The arrays whose length a graph cannot know. */
struct plan_header {
    const attention_item *items;
    uint8_t *const *pages;
    const lks_adjustment *adjustments;
    const uint32_t *masks;
    uint32_t n_items, n_split_rows, n_spans;
    bool shares_written_pages; /* one span reads a page that another writes */
};

/* A step in device memory. These addresses depend only on its row and output counts. */
struct step_plan {
    const plan_header *header;
    const row_plan *rows;
    const split_row *split_rows;
    const span_plan *spans;
    const uint32_t *output_rows;
    const lks_sampler *samplers;
    uint32_t n_rows, n_outputs, item_pairs;
    uint32_t n_items, furthest_end; /* for the grids of steps that are not recorded */
    bool is_block, merges_parts;
};

struct pass_kind {
    lks_pass pass;
    void *model;
    bool is_draft, is_block;

    bool operator==(const pass_kind &other) const {
        return pass == other.pass && model == other.model && is_draft == other.is_draft &&
               is_block == other.is_block;
    }
};

struct graph_entry {
    pass_kind kind;
    uint32_t n_rows, n_outputs, item_pairs;
    bool merges_parts, plain;
    uint64_t last_use;
    GPU(GraphExec_t) graph; /* NULL until the shape has been seen twice */
};

/* Equal slots: pages, checkpoints or seats. */
struct slot_array {
    uint8_t *base;
    size_t bytes;
    uint32_t count;
    /* Only where `base` is the arena: the device's address of each slot, once it is known. */
    uint8_t **reached;
};

/* Some of the (row, choice) pairs that one expert has. */
struct expert_item {
    uint32_t expert, first, count;
};

/* Belongs to the thread that copies pages. */
struct copy_lane {
    GPU(Stream_t) stream;
    GPU(Event_t) done;
    void *bounce; /* pinned memory for a page or a checkpoint */
};

/* An event for each of the latest tickets. The oldest stands for all before it. */
struct ticket_ring {
    GPU(Event_t) events[256];
    lks_ticket last, awaited; /* the second by the other stream */
};

struct allocation {
    allocation *next;
    void *memory;
};

struct pinned_range;

} // namespace lks

struct lks_matrix {
    lks_matrix *next;
    lks_type type;
    uint32_t rows, cols;
    uint8_t *tiles;
    float *row_scales; /* only in `tensor` */
    float *exact_rows; /* likewise, and only of an F32 table */
};

struct lks_bank {
    lks_bank *next;
    lks_type type;
    uint32_t n_experts, rows, cols;
    uint8_t *memory;
    const uint8_t **addresses; /* on the device: of each expert */
};

struct lks_device {
    int index;
    lks::card_properties properties;
    char architecture[24];
    lks::arithmetic math;
    bool is_unified; /* it computes in the arena */
    bool has_tensor_cores, overlaps_kernels, has_wgmma;
    GPU(Stream_t) stream;
    lks::gpu_error error; /* the first one since the last report */
    const char *refusal;  /* its cause, if it is ours */
    lks::allocation *allocations;
    lks_matrix *matrices;
    lks_bank *banks;
    uint8_t *upload;

    lks_limits limits;
    void *operand;
    void *queries, *draft_queries; /* apart, because each relies on its padding staying zero */
    float *operand_scales, *segment_sums, *partial_values, *sample_scratch;
    float2 *rotations, *partial_weights;
    lks_sample *samples; /* pinned host memory that the sampler writes */

    /* The operand in int8, in blocks of 32 and of 256, and how many of its columns have been rounded. */
    void *narrow_int8, *wide_int8;
    uint32_t rounded_cols[2];

    float *stream_dots, *stream_gates;
    void *index_queries;
    float *index_scores, *latent_values;
    float2 *latent_weights;
    uint32_t *chosen_experts, *sorted_pairs;
    lks::expert_item *expert_items;
    void *expert_inputs, *expert_activations, *expert_int8;
    float *expert_weights, *expert_scales, *expert_outputs;
    const uint8_t **wave_addresses; /* [matrix][expert] */
    uint32_t *chosen_on_host;       /* pinned */
    GPU(Stream_t) send_stream;
    lks::ticket_ring sends, waves;

    lks::slot_array pages, checkpoints, seats;
    lks::copy_lane lane;
    lks::pinned_range *pinned;

    uint8_t *plan_host, *plan_device;
    size_t plan_capacity;
    lks::step_plan plan;
    lks_shape shape; /* of the running step */
    uint32_t operand_rows, operand_pitch;
    bool plain, is_draft;
    bool is_finishing;                  /* the last run did not wait */
    GPU(Event_t) plan_copied, finished; /* of that run */
    lks::graph_entry graphs[lks::graph_slots];
    uint64_t clock;
};

namespace lks {

/* Rows of a matrix in the file's layout, on the device. */
struct upload {
    lks_matrix matrix;
    const uint8_t *rows;
    size_t row_bytes;
    uint32_t first_row, n_rows;
};

template <class Out> Out begin_operand(lks_device *device, uint32_t n_rows) {
    device->operand_rows = n_rows;
    device->rounded_cols[0] = device->rounded_cols[1] = 0;
    return Out::of(device);
}

/* Remembers a failure for `report`. */
inline bool note(lks_device *device, gpu_error error) {
    if (device->error == gpu_success)
        device->error = error;
    return error == gpu_success;
}

bool check(gpu_error error, const char *doing, lks_fault *fault);
/* Turns the noted failure, if any, into a fault. */
bool report(lks_device *device, const char *doing, lks_fault *fault);
/* Zeroed memory that lives until the device is closed. */
void *allocate(lks_device *device, size_t bytes, lks_fault *fault);

/* For an operation that cannot run. `report` gives the text, which is static. */
inline void refuse(lks_device *device, const char *reason) {
    if (device->error == gpu_success)
        device->refusal = reason;
    note(device, GPU(ErrorNotSupported));
}

/* From sm_90 on, a kernel starts while its predecessor still runs. Until it has called
 * await_earlier_kernels, it may write nothing, and read only weights, the step's plan, KV rows that the step
 * does not write, and what an earlier kernel awaited before it let the next one start. */
template <class... Parameters, class... Arguments>
void launch(lks_device *device, void (*kernel)(Parameters...), launch_grid grid, uint32_t threads,
            size_t shared_bytes, const Arguments &...arguments) {
    bool starts_early = device->overlaps_kernels && !device->plain;
    if (grid.blocks.x > 0 && grid.blocks.y > 0)
        note(device, launch_kernel(kernel, {grid, threads, shared_bytes, starts_early}, device->stream,
                                   arguments...));
}

/* Outside a pass. The kernel starts when all before it have ended. */
template <class... Parameters, class... Arguments>
void launch_alone(lks_device *device, void (*kernel)(Parameters...), dim3 grid, uint32_t threads,
                  const Arguments &...arguments) {
    note(device, launch_kernel(kernel, {grid, threads, 0, false}, device->stream, arguments...));
}

} // namespace lks
