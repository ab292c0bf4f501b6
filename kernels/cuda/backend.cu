/* kernels/cuda/backend.cu: lists the functions of `tensor`, and offers `portable` beside it. */
#include "kernels/cuda/matmul.cuh"
#include "kernels/cuda/ops.cuh"
#include "kernels/gpu/table.cuh"

namespace lks {
namespace {

/* Of the code that the driver picked for this card. */
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__device__ bool has_wgmma = true;
#else
__device__ bool has_wgmma = false;
#endif

cudaError_t ask_for_wgmma(bool *answer) {
    return cudaMemcpyFromSymbol(answer, has_wgmma, sizeof *answer);
}

bool start(lks_device *device, lks_fault *fault) {
    return check(ask_for_wgmma(&device->has_wgmma), "loading the tensor-core code", fault);
}

arithmetic describe_tensor() {
    return {
        .name = "tensor",
        .version = 4,
        .element_bytes = sizeof(__half),
        .segment_sum_bytes = segment_sum_bytes,
        .rounds_to_int8 = false,
        .thresholds = {8, streaming_max_rows, narrow_max_rows, graph_max_rows, wide_tile_rows},
        .start = start,
        .pack_rows = pack_rows,
        .item_pairs = item_pairs,
        .route_rows = route_rows,
        .expert_pairs = expert_pairs,
        .run_experts = run_experts,
        .score_index_rows = score_index_rows,
    };
}

lks_backend portable_on_tensor_cores() {
    lks_backend table = portable_table();
    table.matmul = portable::matmul_on_tensor_cores;
    return table;
}

/* Any other failure must not change the arithmetic. Opening the device reports it. */
const lks_backend *in_math(const char *math, uint32_t index) {
    static const lks_backend on_any_card = portable_table(), on_tensor_cores = portable_on_tensor_cores();
    bool unused;
    cudaError_t error = cudaSetDevice((int)index);
    if (lacks_code(error == cudaSuccess ? ask_for_wgmma(&unused) : error))
        return &on_any_card;
    return strcmp(math, "portable") == 0 ? &on_tensor_cores : lks_backend_get();
}

lks_backend tensor_table() {
    lks_backend table = shared_table<describe_tensor, operand>();
    table.in_math = in_math;
    table.matrix_bytes = matrix_bytes;
    table.matrix = create_matrix;
    table.table_bytes = table_bytes;
    table.table = create_table;
    table.embed = embed;
    table.matmul = matmul;
    table.attention = attention;
    table.attend_latent = attend_latent;
    return table;
}

} // namespace
} // namespace lks

const lks_backend *lks_backend_get(void) {
    static const lks_backend backend = lks::tensor_table();
    return &backend;
}
