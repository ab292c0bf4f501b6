/* The scratch memory that limits ask for, and the limits that cannot be met. */
#include "kernels/cpu/device.h"

/* Counts scratch memory and, given `memory`, also takes it. */
typedef struct {
    lks_memory *memory;
    lks_fault *fault;
    size_t bytes;
    bool failed;
} scratch_plan;

static void *plan_array(scratch_plan *plan, size_t count, size_t size) {
    plan->bytes += count * size;
    if (!plan->memory || plan->failed)
        return NULL;
    void *array = lks_memory_take(plan->memory, count * size, plan->fault);
    plan->failed = !array;
    return array;
}

static void plan_experts(scratch_plan *plan, const lks_expert_limits *limits, size_t rows,
                         lks_moe_scratch *moe) {
    const size_t picks = rows * limits->n_chosen;
    moe->picks = plan_array(plan, picks, sizeof(lks_pick));
    moe->chosen = plan_array(plan, picks, sizeof(uint32_t));
    moe->sorted = plan_array(plan, picks, sizeof(uint32_t));
    for (size_t wide = 0; wide < 2; wide++)
        moe->int8_inputs[wide] = plan_array(plan, rows, lks_int8_row_bytes(limits->hidden));
    moe->activations = plan_array(plan, picks * lks_operand_stride(limits->ffn), sizeof(float));
    moe->int8_activations = plan_array(plan, picks, lks_int8_row_bytes(limits->ffn));
    moe->outputs = plan_array(plan, picks * limits->hidden, sizeof(float));
}

static void plan_scratch(scratch_plan *plan, const lks_limits *limits, lks_device *device) {
    size_t rows = limits->max_rows > limits->max_outputs ? limits->max_rows : limits->max_outputs;
    size_t cols = limits->max_cols;
    device->operand = plan_array(plan, rows * lks_operand_stride(cols), sizeof(float));
    for (size_t wide = 0; wide < 2; wide++) {
        size_t block_weights = wide ? LKS_WIDE_BLOCK : LKS_GROUP_WEIGHTS,
               blocks = rows * (cols / block_weights);
        lks_int8_tile *all = &device->int8[wide].all;
        all->codes = plan_array(plan, blocks, block_weights);
        all->scales = plan_array(plan, blocks, sizeof(float));
        all->sums = plan_array(plan, blocks * lks_sums_per_block(block_weights), sizeof(int16_t));
    }
    size_t head_dim = lks_max_size(limits->head_dim, limits->draft.head_dim);
    size_t n_heads = lks_max_size(limits->n_heads, limits->draft.n_heads);
    size_t vocab = lks_max_size(limits->vocab, limits->draft.vocab);
    device->angles = plan_array(plan, rows * head_dim, sizeof(float));
    device->places = plan_array(plan, rows, sizeof(lks_row_place));
    device->ranges = plan_array(plan, rows * (n_heads / LKS_BLOCK_QUERIES + 1), sizeof(lks_query_range));
    device->partials = plan_array(plan, n_heads ? LKS_SPLIT_PARTIALS : 0, sizeof(lks_partial));
    size_t candidates = lks_min_size(limits->max_outputs, LKS_SAMPLING_THREADS) * vocab;
    device->draws.values = plan_array(plan, candidates, sizeof(float));
    device->draws.tokens = plan_array(plan, candidates, sizeof(uint32_t));
    device->draws.masses = plan_array(plan, candidates, sizeof(uint64_t));
    plan_experts(plan, &limits->experts, limits->max_rows, &device->moe);
    device->gates = plan_array(plan, limits->stream_dim ? rows : 0, sizeof(lks_stream_gates));
    device->latent_partials = plan_array(plan, (size_t)LKS_SPLIT_LATENT_PARTS * limits->latent.n_heads,
                                         lks_latent_partial_floats(limits->latent.dim) * sizeof(float));
    size_t choosers = limits->latent.most_indexed ? lks_min_size(limits->max_rows, LKS_INDEX_BATCH) : 0;
    device->index_queries = plan_array(plan, choosers, sizeof(lks_index_queries));
    device->index_ranks = plan_array(plan, choosers * limits->latent.most_indexed, sizeof(uint32_t));
}

size_t lks_cpu_scratch_bytes(const lks_limits *limits) {
    scratch_plan plan = {0};
    lks_device unused;
    plan_scratch(&plan, limits, &unused);
    return plan.bytes;
}

static bool check_heads(lks_shape shape, lks_fault *fault) {
    if (shape.head_dim == 0 || shape.head_dim % 2 != 0 || shape.head_dim > LKS_MAX_HEAD_DIM)
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED,
                             "cpu: a head is %u wide, need an even width up to %d", shape.head_dim,
                             LKS_MAX_HEAD_DIM);
    if (shape.n_heads == 0 || shape.n_kv_heads == 0 || shape.n_heads % shape.n_kv_heads != 0)
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "cpu: %u heads cannot share %u KV heads evenly",
                             shape.n_heads, shape.n_kv_heads);
    return true;
}

static bool check_shape(lks_shape shape, lks_fault *fault) {
    if ((shape.n_heads || shape.n_kv_heads || shape.head_dim) && !check_heads(shape, fault))
        return false;
    if (shape.vocab == 0 || shape.vocab > LKS_MAX_VOCAB)
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "cpu: the vocabulary has %u tokens, need 1 to %u",
                             shape.vocab, LKS_MAX_VOCAB);
    return true;
}

bool lks_cpu_reserve(lks_device *device, const lks_limits *limits, lks_fault *fault) {
    if (!check_shape(lks_shape_of(limits, false), fault) ||
        (limits->draft.vocab && !check_shape(limits->draft, fault)))
        return false;
    if (limits->experts.n_experts > LKS_MAX_EXPERTS || limits->experts.n_chosen > LKS_MAX_CHOSEN_EXPERTS)
        return lks_fault_set(
            fault, LKS_STATUS_UNSUPPORTED, "cpu: a layer chooses %u of %u experts, the most is %d of %d",
            limits->experts.n_chosen, limits->experts.n_experts, LKS_MAX_CHOSEN_EXPERTS, LKS_MAX_EXPERTS);
    if (limits->latent.dim > LKS_MAX_LATENT_DIM)
        return lks_fault_set(fault, LKS_STATUS_UNSUPPORTED, "cpu: a latent vector is %u wide, the most is %d",
                             limits->latent.dim, LKS_MAX_LATENT_DIM);
    scratch_plan plan = {.memory = &device->memory, .fault = fault};
    plan_scratch(&plan, limits, device);
    device->limits = *limits;
    device->reserved = !plan.failed;
    return device->reserved;
}
