/* kernels/cuda/scratch.cu: the memory that operations work in, sized once from the limits. */
#include "kernels/cuda/expert_matmul.cuh"
#include "kernels/cuda/latent.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/streams.cuh"
#include "kernels/cuda/tile.cuh"

namespace lks {
namespace {

template <class Visit> void each_dense_scratch(const lks_limits *limits, Visit visit) {
    size_t rows = round_up(max(limits->max_rows, limits->max_outputs), wide_tile_rows);
    const lks_shape &draft = limits->draft;
    uint32_t attended_cols = max(limits->n_heads * limits->head_dim, draft.n_heads * draft.head_dim);
    size_t cols = round_up(
        max(limits->max_cols, max(attended_cols, limits->latent.n_heads * limits->latent.dim)), tile_cols);
    size_t head_cols = (size_t)limits->n_heads * padded_head_dim(limits->head_dim);
    size_t draft_head_cols = (size_t)draft.n_heads * padded_head_dim(draft.head_dim);
    size_t n_heads = max(limits->n_heads, draft.n_heads), head_dim = max(limits->head_dim, draft.head_dim);
    size_t vocab = max(limits->vocab, draft.vocab);
    visit(&lks_device::operand, rows * cols * sizeof(__half));
    visit(&lks_device::operand_scales, rows * sizeof(float));
    visit(&lks_device::queries, rows * head_cols * sizeof(__half));
    visit(&lks_device::draft_queries, rows * draft_head_cols * sizeof(__half));
    visit(&lks_device::rotations, rows * head_dim / 2 * sizeof(float2));
    visit(&lks_device::partial_values, partial_slots * max(head_cols, draft_head_cols) * sizeof(float));
    visit(&lks_device::partial_weights, partial_slots * n_heads * sizeof(float2));
    visit(&lks_device::sample_scratch, 2 * vocab * limits->max_outputs * sizeof(float));
}

template <class Visit> void each_stream_scratch(const lks_limits *limits, Visit visit) {
    size_t rows = limits->stream_dim ? max(limits->max_rows, limits->max_outputs) : 0;
    visit(&lks_device::stream_sums, rows * count_slices(limits->stream_dim) * slice_sums * sizeof(float));
    visit(&lks_device::stream_gates, rows * LKS_STREAM_GATES * sizeof(float));
}

template <class Visit> void each_latent_scratch(const lks_limits *limits, Visit visit) {
    const lks_latent_limits &latent = limits->latent;
    size_t indexed_rows = latent.most_indexed ? limits->max_rows : 0,
           heads = size_t{latent_slots} * latent.n_heads;
    visit(&lks_device::index_queries, indexed_rows * LKS_MAX_INDEX_HEADS * LKS_INDEX_DIM * sizeof(__half));
    visit(&lks_device::index_scores, index_score_room(*limits) * sizeof(float));
    visit(&lks_device::latent_values, heads * latent.dim * sizeof(float));
    visit(&lks_device::latent_weights, heads * sizeof(float2));
}

template <class Visit> void each_expert_scratch(const lks_limits *limits, Visit visit) {
    const lks_expert_limits &experts = limits->experts;
    size_t rows = limits->max_rows, pairs = rows * experts.n_chosen;
    visit(&lks_device::chosen_experts, pairs * sizeof(uint32_t));
    visit(&lks_device::sorted_pairs, pairs * sizeof(uint32_t));
    visit(&lks_device::expert_items, pairs * sizeof(expert_item));
    visit(&lks_device::expert_weights, pairs * sizeof(float));
    visit(&lks_device::expert_scales, pairs * sizeof(float));
    visit(&lks_device::expert_inputs, rows * round_up(experts.hidden, tile_cols) * sizeof(__half));
    visit(&lks_device::expert_activations, pairs * round_up(experts.ffn, tile_cols) * sizeof(__half));
    visit(&lks_device::wave_addresses, size_t{LKS_EXPERT_MATRICES} * experts.n_experts * sizeof(void *));
    visit(&lks_device::expert_outputs, pairs * max(2 * experts.ffn, experts.hidden) * sizeof(float));
}

/* Calls visit(member, bytes) for each scratch array of a device. */
template <class Visit> void each_scratch(const lks_limits *limits, Visit visit) {
    each_dense_scratch(limits, visit);
    each_stream_scratch(limits, visit);
    each_latent_scratch(limits, visit);
    each_expert_scratch(limits, visit);
}

} // namespace

size_t scratch_bytes(const lks_limits *limits) {
    size_t total = 0;
    each_scratch(limits, [&](auto, size_t bytes) { total += bytes; });
    return total;
}

bool reserve(lks_device *device, const lks_limits *limits, lks_fault *fault) {
    device->limits = *limits;
    bool ok = true;
    each_scratch(limits, [&](auto member, size_t bytes) {
        void *memory = ok ? allocate(device, max(bytes, size_t{1}), fault) : nullptr;
        memcpy(&(device->*member), &memory, sizeof memory);
        ok = memory != nullptr;
    });
    size_t sample_bytes = max(limits->max_outputs, 1u) * sizeof(lks_sample);
    size_t chosen_bytes = (size_t)limits->max_rows * limits->experts.n_chosen * sizeof(uint32_t);
    return ok && check(cudaMallocHost(&device->samples, sample_bytes), "pinning host memory", fault) &&
           (chosen_bytes == 0 ||
            check(cudaMallocHost(&device->chosen_on_host, chosen_bytes), "pinning host memory", fault));
}

} // namespace lks
