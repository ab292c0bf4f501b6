/* kernels/gpu/portable/backend.cu: lists the functions of `portable`. */
#include "kernels/gpu/portable/operand.cuh"
#include "kernels/gpu/portable/ops.cuh"
#include "kernels/gpu/table.cuh"

namespace lks {
namespace {

arithmetic describe_portable() {
    return {
        .name = "portable",
        .version = LKS_PORTABLE_VERSION,
        .element_bytes = sizeof(float),
        .rounds_to_int8 = true,
        .thresholds = {1, 8, 16, portable::tile_x_rows, graph_max_rows, 128},
        .start = nullptr,
        .pack_rows = portable::pack_rows,
        .item_pairs = portable::item_pairs,
        .route_rows = portable::route_rows,
        .expert_pairs = portable::expert_pairs,
        .run_experts = portable::run_experts,
        .score_index_rows = portable::score_index_rows,
    };
}

} // namespace

lks_backend portable_table() {
    lks_backend table = shared_table<describe_portable, portable::operand>();
    table.matrix_bytes = portable::matrix_bytes;
    table.matrix = portable::create_matrix;
    table.embed = portable::embed;
    table.matmul = portable::matmul;
    table.attention = portable::attention;
    table.attend_latent = portable::attend_latent;
    return table;
}

} // namespace lks
