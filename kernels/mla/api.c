/* kernels/mla/api.c: checks a call, divides its workspace, and hands it to a device. */
#include <inttypes.h>

#include "kernels/mla/job.h"

#define MOST_HEADS 4096
#define MOST_TOPK (1 << 20)
#define MOST_THREADS 1024
#define MOST_BATCH_TOKENS 32768 /* a grid's second dimension holds them */
#define MOST_BATCH_SLOTS (1u << 30)
#define GOOD_GPU_BATCH_BYTES ((size_t)512 << 20)
#define GOOD_CPU_BATCH_BYTES ((size_t)64 << 20)
#define ARRAY_ALIGNMENT 16
#define PIECE_ALIGNMENT 256

static const struct {
    const char *name;
    lks_mla_pass *forward, *backward;
} devices[] = {
    [LOCKSTEP_MLA_CPU] = {"the CPU", lks_mla_cpu_forward, lks_mla_cpu_backward},
#ifdef LKS_MLA_CUDA
    [LOCKSTEP_MLA_CUDA] = {"CUDA", lks_mla_cuda_forward, lks_mla_cuda_backward},
#else
    [LOCKSTEP_MLA_CUDA] = {"CUDA", NULL, NULL},
#endif
#ifdef LKS_MLA_HIP
    [LOCKSTEP_MLA_HIP] = {"HIP", lks_mla_hip_forward, lks_mla_hip_backward},
#else
    [LOCKSTEP_MLA_HIP] = {"HIP", NULL, NULL},
#endif
};

static _Thread_local lks_fault last;

#define REFUSE(...) lks_fault_set(&last, LKS_STATUS_UNSUPPORTED, __VA_ARGS__)

static bool is_within(const char *name, int64_t value, int64_t least, int64_t most) {
    return (value >= least && value <= most) ||
           REFUSE("%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, name, value, least, most);
}

/* A struct of a later release is fine as long as it asks for nothing new. */
static bool has_known_size(const char *name, const void *given, size_t known) {
    if (!given)
        return REFUSE("the %s is NULL", name);
    size_t size = *(const size_t *)given;
    if (size < known || size > 4096)
        return REFUSE("the size in the %s is %zu: set it to sizeof(%s), which is %zu", name, size, name,
                      known);
    for (size_t at = known; at < size; at++)
        if (((const uint8_t *)given)[at] != 0)
            return REFUSE("the %s sets a field that release " LKS_VERSION " does not have", name);
    return true;
}

static bool has_good_sizes(const lockstep_mla_problem *problem) {
    return has_known_size("lockstep_mla_problem", problem, sizeof *problem) &&
           is_within("device", problem->device, LOCKSTEP_MLA_CPU, LOCKSTEP_MLA_HIP) &&
           is_within("math", problem->math, LOCKSTEP_MLA_FASTEST, LOCKSTEP_MLA_TENSOR) &&
           is_within("plain", problem->plain, 0, 1) &&
           is_within("threads", problem->threads, 0, MOST_THREADS) &&
           is_within("n_heads", problem->n_heads, 1, MOST_HEADS) &&
           is_within("n_tokens", problem->n_tokens, 0, INT32_MAX / problem->n_heads) &&
           is_within("n_kv_rows", problem->n_kv_rows, 0, INT32_MAX) &&
           is_within("topk", problem->topk, 0, MOST_TOPK) &&
           is_within("n_sequences", problem->n_sequences, 0, INT32_MAX - 1) &&
           (problem->width == 512 || problem->width == 576 ||
            REFUSE("width is %" PRId64 ", but must be 512 or 576", problem->width));
}

static bool is_array(const char *name, const void *array, bool is_needed, size_t alignment) {
    if (!array)
        return !is_needed || REFUSE("%s is NULL", name);
    return (uintptr_t)array % alignment == 0 || REFUSE("%s is not aligned to %zu bytes", name, alignment);
}

static bool has_good_inputs(const lockstep_mla_problem *problem) {
    if (!(fabs(problem->scale) <= LKS_MLA_SCORE_LIMIT))
        return REFUSE("scale is %g, but must be a number from -1e30 to 1e30", problem->scale);
    if (problem->n_sequences == 0 && (problem->token_starts || problem->kv_starts))
        return REFUSE("there are starts, but n_sequences is 0");
    return is_array("q", problem->q, problem->n_tokens > 0, ARRAY_ALIGNMENT) &&
           is_array("kv", problem->kv, problem->n_kv_rows > 0, ARRAY_ALIGNMENT) &&
           is_array("indices", problem->indices, problem->n_tokens * problem->topk > 0, sizeof(int32_t)) &&
           is_array("sink", problem->sink, false, sizeof(float)) &&
           is_array("token_starts", problem->token_starts, problem->n_sequences > 0, sizeof(int32_t)) &&
           is_array("kv_starts", problem->kv_starts, problem->n_sequences > 0, sizeof(int32_t));
}

static bool has_good_outputs(const lockstep_mla_problem *problem, const void *o, const float *lse) {
    return is_array("o", o, problem->n_tokens > 0, ARRAY_ALIGNMENT) &&
           is_array("lse", lse, problem->n_tokens > 0, sizeof(float));
}

static bool has_good_gradients(const lockstep_mla_problem *problem, const lockstep_mla_gradients *gradients) {
    return has_known_size("lockstep_mla_gradients", gradients, sizeof *gradients) &&
           has_good_outputs(problem, gradients->o, gradients->lse) &&
           is_array("d_o", gradients->d_o, problem->n_tokens > 0, ARRAY_ALIGNMENT) &&
           is_array("dlse", gradients->dlse, false, sizeof(float)) &&
           is_array("dq", gradients->dq, problem->n_tokens > 0, ARRAY_ALIGNMENT) &&
           is_array("dkv", gradients->dkv, problem->n_kv_rows > 0, ARRAY_ALIGNMENT) &&
           is_array("dsink", gradients->dsink, problem->sink != NULL, sizeof(float)) &&
           (problem->sink || !gradients->dsink || REFUSE("there is a dsink, but no sink")) &&
           is_array("workspace", gradients->workspace, true, ARRAY_ALIGNMENT);
}

static size_t round_up(size_t value, size_t unit) {
    return (value + unit - 1) / unit * unit;
}

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static lks_mla_job job_of(const lockstep_mla_problem *problem) {
    return (lks_mla_job){
        .n_tokens = (uint32_t)problem->n_tokens,
        .n_heads = (uint32_t)problem->n_heads,
        .n_kv_rows = (uint32_t)problem->n_kv_rows,
        .topk = (uint32_t)problem->topk,
        .width = (uint32_t)problem->width,
        .n_sequences = (uint32_t)problem->n_sequences,
        .slots = (uint32_t)round_up(problem->topk ? (size_t)problem->topk : 1, LKS_MLA_TILE_SLOTS),
        .weight_rows = 2 * (uint32_t)round_up((size_t)problem->n_heads, LKS_MLA_HEAD_UNIT),
        .scale = (float)problem->scale,
        .q = problem->q,
        .kv = problem->kv,
        .indices = problem->indices,
        .token_starts = problem->token_starts,
        .kv_starts = problem->kv_starts,
        .sink = problem->sink,
        .math = (lockstep_mla_math)problem->math,
        .plain = problem->plain,
        .threads = (uint32_t)problem->threads,
        .stream = problem->stream,
    };
}

/* The bytes of a workspace's pieces. Those of a batch are for each of its tokens. */
typedef struct {
    size_t sums, deltas, counts, fixed;
    size_t weights, partials, entries, each_token;
    size_t most_tokens;
} workspace_plan;

static workspace_plan plan_workspace(const lks_mla_job *job) {
    workspace_plan plan = {
        .sums = (size_t)job->n_kv_rows * LKS_MLA_DIM * sizeof(float),
        .deltas = round_up((size_t)job->n_tokens * job->n_heads * sizeof(float), PIECE_ALIGNMENT),
        .counts = LKS_MLA_SORT_COUNTS * sizeof(uint32_t),
        .weights = (size_t)job->weight_rows * job->slots * sizeof(uint16_t),
        .partials = (size_t)job->slots * LKS_MLA_DIM * sizeof(uint16_t),
        .entries = job->slots * sizeof(lks_mla_entry),
        .most_tokens = smaller(smaller(job->n_tokens, MOST_BATCH_TOKENS), MOST_BATCH_SLOTS / job->slots),
    };
    plan.fixed = plan.sums + plan.deltas + plan.counts;
    plan.each_token = plan.weights + plan.partials + 2 * plan.entries;
    return plan;
}

static void *take(uint8_t **rest, size_t bytes) {
    *rest += bytes;
    return *rest - bytes;
}

static bool divide_workspace(lks_mla_job *job, uint8_t *rest, size_t bytes) {
    const workspace_plan plan = plan_workspace(job);
    if (bytes < plan.fixed + plan.each_token)
        return REFUSE("the workspace has %zu bytes, but needs at least %zu", bytes,
                      plan.fixed + plan.each_token);
    const size_t n_tokens = smaller((bytes - plan.fixed) / plan.each_token, plan.most_tokens);
    job->batch_tokens = (uint32_t)n_tokens;
    job->sums = take(&rest, plan.sums);
    job->deltas = take(&rest, plan.deltas);
    job->counts = take(&rest, plan.counts);
    job->weights = take(&rest, n_tokens * plan.weights);
    job->partials = take(&rest, n_tokens * plan.partials);
    job->entries[0] = take(&rest, n_tokens * plan.entries);
    job->entries[1] = take(&rest, n_tokens * plan.entries);
    return true;
}

static lockstep_mla_code run(lks_mla_pass *pass, const lockstep_mla_problem *problem,
                             const lks_mla_job *job) {
    const char *device = devices[problem->device].name;
    if (!pass)
        REFUSE("this library was built without %s", device);
    else if (problem->math == LOCKSTEP_MLA_TENSOR && problem->device != LOCKSTEP_MLA_CUDA)
        REFUSE("%s has only the portable math", device);
    else if (pass(job, &last))
        return LOCKSTEP_MLA_OK;
    return last.status == LKS_STATUS_UNSUPPORTED ? LOCKSTEP_MLA_UNSUPPORTED
           : last.status == LKS_STATUS_NO_MEMORY ? LOCKSTEP_MLA_NO_MEMORY
                                                 : LOCKSTEP_MLA_DEVICE;
}

lockstep_mla_code lockstep_mla_forward(const lockstep_mla_problem *problem, void *o, float *lse) {
    if (!has_good_sizes(problem) || !has_good_inputs(problem) || !has_good_outputs(problem, o, lse))
        return LOCKSTEP_MLA_INVALID;
    lks_mla_job job = job_of(problem);
    job.o = o;
    job.lse = lse;
    return run(devices[problem->device].forward, problem, &job);
}

lockstep_mla_code lockstep_mla_workspace(const lockstep_mla_problem *problem, size_t *least_bytes,
                                         size_t *good_bytes) {
    if (!has_good_sizes(problem))
        return LOCKSTEP_MLA_INVALID;
    const lks_mla_job job = job_of(problem);
    const workspace_plan plan = plan_workspace(&job);
    const size_t budget = problem->device == LOCKSTEP_MLA_CPU ? GOOD_CPU_BATCH_BYTES : GOOD_GPU_BATCH_BYTES;
    const size_t n_tokens = smaller(budget / plan.each_token, plan.most_tokens);
    if (least_bytes)
        *least_bytes = plan.fixed + plan.each_token;
    if (good_bytes)
        *good_bytes = plan.fixed + (n_tokens ? n_tokens : 1) * plan.each_token;
    return LOCKSTEP_MLA_OK;
}

lockstep_mla_code lockstep_mla_backward(const lockstep_mla_problem *problem,
                                        const lockstep_mla_gradients *gradients) {
    if (!has_good_sizes(problem) || !has_good_inputs(problem) || !has_good_gradients(problem, gradients))
        return LOCKSTEP_MLA_INVALID;
    lks_mla_job job = job_of(problem);
    job.o = (uint16_t *)gradients->o;
    job.lse = (float *)gradients->lse;
    job.d_o = gradients->d_o;
    job.dlse = gradients->dlse;
    job.dq = gradients->dq;
    job.dkv = gradients->dkv;
    job.dsink = gradients->dsink;
    if (!divide_workspace(&job, gradients->workspace, gradients->workspace_bytes))
        return LOCKSTEP_MLA_INVALID;
    return run(devices[problem->device].backward, problem, &job);
}

int lockstep_mla_is_built_for(int32_t device) {
    return device >= LOCKSTEP_MLA_CPU && device <= LOCKSTEP_MLA_HIP && devices[device].forward;
}

const char *lockstep_mla_error(void) {
    return last.text;
}

const char *lockstep_mla_version(void) {
    return LKS_VERSION;
}
