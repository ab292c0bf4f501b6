/* kernels/cuda/backend.cu: lists the functions of `tensor`, and offers `portable` beside it. */
#include "kernels/cuda/operand.cuh"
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

/* Fails on a card that this folder was not compiled for. */
bool ask_for_wgmma(bool *answer) {
    bool has_code = cudaMemcpyFromSymbol(answer, has_wgmma, sizeof *answer) == cudaSuccess;
    cudaGetLastError();
    return has_code;
}

bool start(lks_device *device, lks_fault *fault) {
    return ask_for_wgmma(&device->has_wgmma) ||
           lks_fault_set(fault, LKS_STATUS_NO_DEVICE, "this build has no tensor-core code for %s",
                         device->properties.name);
}

uint32_t fixed_item_pairs(const lks_shape &, uint32_t) {
    return item_pairs;
}

arithmetic describe_tensor() {
    return {
        .name = "tensor",
        .version = 2,
        .element_bytes = sizeof(__half),
        .rounds_to_int8 = false,
        .thresholds = {8, 16, narrow_max_rows, graph_max_rows, wide_tile_rows},
        .start = start,
        .pack_rows = pack_rows,
        .item_pairs = fixed_item_pairs,
        .route_rows = route_rows,
        .expert_pairs = expert_pairs,
        .run_experts = run_experts,
        .score_index_rows = score_index_rows,
    };
}

const lks_backend *in_math(const char *math, uint32_t index) {
    static const lks_backend portable = portable_table();
    bool unused;
    bool takes_tensor =
        strcmp(math, "portable") != 0 && cudaSetDevice((int)index) == cudaSuccess && ask_for_wgmma(&unused);
    cudaGetLastError();
    return takes_tensor ? lks_backend_get() : &portable;
}

lks_backend tensor_table() {
    lks_backend table = shared_table<describe_tensor, operand>();
    table.in_math = in_math;
    table.matrix_bytes = matrix_bytes;
    table.matrix = create_matrix;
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
