/* kernels/gpu/portable/int8.cu: rounds whole rows to int8. */
#include "kernels/gpu/portable/int8.cuh"

#include "kernels/gpu/portable/operand.cuh"

namespace lks::portable {
namespace {

constexpr uint32_t warps = 4;

template <class Record>
__global__ void __launch_bounds__(32 * warps) round_rows(Record *records, uint32_t row_records, operand x) {
    start_next_kernel();
    await_earlier_kernels();
    uint32_t index = blockIdx.y * warps + threadIdx.x / 32;
    if (index < row_records)
        lane_values<Record>(x.row(blockIdx.x) + index * Record::cols)
            .round_into(records[(size_t)blockIdx.x * row_records + index]);
}

template <class Record>
record_rows round_as(lks_device *device, const operand &x, uint32_t cols, void *room, bool is_done) {
    uint32_t row_records = ceil_div(cols, Record::cols);
    if (!is_done)
        launch(device, round_rows<Record>, dim3(x.rows, ceil_div(row_records, warps)), 32 * warps, 0,
               static_cast<Record *>(room), row_records, x);
    return {static_cast<const uint4 *>(room), row_records * (uint32_t)(sizeof(Record) / sizeof(uint4))};
}

} // namespace

record_rows form_for(lks_device *device, lks_type type, const operand &x, uint32_t cols, void *room,
                     bool is_done) {
    switch (lks_type_find(type)->block_weights) {
    case wide_record::block_cols:
        return round_as<wide_record>(device, x, cols, room, is_done);
    case narrow_record::block_cols:
        return round_as<narrow_record>(device, x, cols, room, is_done);
    default:
        return {reinterpret_cast<const uint4 *>(x.values), x.pitch / 4};
    }
}

record_rows operand_for(lks_device *device, lks_type type, uint32_t cols) {
    uint32_t block_cols = lks_type_find(type)->block_weights;
    bool is_wide = block_cols == wide_record::block_cols, is_done = device->rounded_cols[is_wide] == cols;
    if (block_cols > 1)
        device->rounded_cols[is_wide] = cols;
    return form_for(device, type, operand::of(device), cols,
                    is_wide ? device->wide_int8 : device->narrow_int8, is_done);
}

} // namespace lks::portable
