/* kernels/gpu/scratch.cu: the memory that operations work in, sized once from the limits. */
#include "kernels/gpu/experts.cuh"
#include "kernels/gpu/latent.cuh"
#include "kernels/gpu/ops.cuh"
#include "kernels/gpu/portable/int8.cuh"
#include "kernels/gpu/streams.cuh"

namespace lks {
namespace {

uint32_t operand_pitch(const lks_limits *limits) {
    uint32_t attended =
        max(limits->n_heads * limits->head_dim, limits->draft.n_heads * limits->draft.head_dim);
    return round_up(max(limits->max_cols, max(attended, limits->latent.n_heads * limits->latent.dim)),
                    operand_col_unit);
}

size_t int8_bytes(const arithmetic &math, size_t rows, uint32_t cols) {
    return math.rounds_to_int8 ? rows * portable::int8_row_bytes(cols) : 0;
}

template <class Visit>
void each_dense_scratch(const arithmetic &math, const lks_limits *limits, Visit visit) {
    size_t rows = round_up(max(limits->max_rows, limits->max_outputs), operand_row_unit);
    const lks_shape &draft = limits->draft;
    uint32_t cols = operand_pitch(limits);
    size_t head_cols = (size_t)limits->n_heads * padded_head_dim(limits->head_dim);
    size_t draft_head_cols = (size_t)draft.n_heads * padded_head_dim(draft.head_dim);
    size_t n_heads = max(limits->n_heads, draft.n_heads), head_dim = max(limits->head_dim, draft.head_dim);
    size_t vocab = max(limits->vocab, draft.vocab);
    visit(&lks_device::operand, rows * cols * math.element_bytes);
    visit(&lks_device::narrow_int8, int8_bytes(math, rows, cols));
    visit(&lks_device::wide_int8, int8_bytes(math, rows, cols));
    visit(&lks_device::operand_scales, rows * sizeof(float));
    visit(&lks_device::segment_sums, math.segment_sum_bytes);
    visit(&lks_device::queries, rows * head_cols * math.element_bytes);
    visit(&lks_device::draft_queries, rows * draft_head_cols * math.element_bytes);
    visit(&lks_device::rotations, rows * head_dim / 2 * sizeof(float2));
    visit(&lks_device::partial_values, partial_slots * max(head_cols, draft_head_cols) * sizeof(float));
    visit(&lks_device::partial_weights, partial_slots * n_heads * sizeof(float2));
    visit(&lks_device::sample_scratch, 2 * vocab * limits->max_outputs * sizeof(float));
}

template <class Visit> void each_stream_scratch(const lks_limits *limits, Visit visit) {
    size_t rows = limits->stream_dim ? max(limits->max_rows, limits->max_outputs) : 0;
    visit(&lks_device::stream_dots, rows * row_dots * LKS_STREAMS * sizeof(float));
    visit(&lks_device::stream_gates, rows * LKS_STREAM_GATES * sizeof(float));
}

template <class Visit>
void each_latent_scratch(const arithmetic &math, const lks_limits *limits, Visit visit) {
    const lks_latent_limits &latent = limits->latent;
    size_t indexed_rows = latent.most_indexed ? limits->max_rows : 0,
           heads = size_t{latent_slots} * latent.n_heads;
    visit(&lks_device::index_queries,
          indexed_rows * LKS_MAX_INDEX_HEADS * LKS_INDEX_DIM * math.element_bytes);
    visit(&lks_device::index_scores, index_score_room(*limits) * sizeof(float));
    visit(&lks_device::latent_values, heads * latent.dim * sizeof(float));
    visit(&lks_device::latent_weights, heads * sizeof(float2));
}

template <class Visit>
void each_expert_scratch(const arithmetic &math, const lks_limits *limits, Visit visit) {
    const lks_expert_limits &experts = limits->experts;
    mixture largest = {experts.n_chosen, experts.hidden, experts.ffn};
    size_t rows = limits->max_rows, pairs = rows * experts.n_chosen;
    visit(&lks_device::chosen_experts, pairs * sizeof(uint32_t));
    visit(&lks_device::sorted_pairs, pairs * sizeof(uint32_t));
    visit(&lks_device::expert_items, pairs * sizeof(expert_item));
    visit(&lks_device::expert_weights, pairs * sizeof(float));
    visit(&lks_device::expert_scales, pairs * sizeof(float));
    visit(&lks_device::expert_inputs,
          math.rounds_to_int8 ? 0 : rows * round_up(experts.hidden, operand_col_unit) * math.element_bytes);
    visit(&lks_device::expert_int8, int8_bytes(math, pairs, experts.ffn));
    visit(&lks_device::expert_activations,
          pairs * round_up(experts.ffn, operand_col_unit) * math.element_bytes);
    visit(&lks_device::wave_addresses, size_t{LKS_EXPERT_MATRICES} * experts.n_experts * sizeof(void *));
    visit(&lks_device::expert_outputs, pairs * largest.pitch() * sizeof(float));
}

/* Calls visit(member, bytes) for each scratch array of a device. */
template <class Visit> void each_scratch(const arithmetic &math, const lks_limits *limits, Visit visit) {
    each_dense_scratch(math, limits, visit);
    each_stream_scratch(limits, visit);
    each_latent_scratch(math, limits, visit);
    each_expert_scratch(math, limits, visit);
}

} // namespace

size_t scratch_bytes(const arithmetic &math, const lks_limits *limits) {
    size_t total = 0;
    each_scratch(math, limits, [&](auto, size_t bytes) { total += bytes; });
    return total;
}

bool reserve(lks_device *device, const lks_limits *limits, lks_fault *fault) {
    device->limits = *limits;
    device->operand_pitch = operand_pitch(limits);
    bool ok = true;
    each_scratch(device->math, limits, [&](auto member, size_t bytes) {
        void *memory = ok ? allocate(device, max(bytes, size_t{1}), fault) : nullptr;
        memcpy(&(device->*member), &memory, sizeof memory);
        ok = memory != nullptr;
    });
    size_t sample_bytes = max(limits->max_outputs, 1u) * sizeof(lks_sample);
    size_t chosen_bytes = (size_t)limits->max_rows * limits->experts.n_chosen * sizeof(uint32_t);
    return ok && check(allocate_pinned(&device->samples, sample_bytes), "pinning host memory", fault) &&
           (chosen_bytes == 0 ||
            check(allocate_pinned(&device->chosen_on_host, chosen_bytes), "pinning host memory", fault));
}

} // namespace lks
