/* kernels/gpu/portable/matmul.cu: products with dense weights. A block takes a strip, and each of its warps
 * one segment. */
#include "kernels/gpu/portable/matmul.cuh"

#include "kernels/gpu/portable/operand.cuh"

namespace lks::portable {
namespace {

constexpr uint32_t threads = 32 * max_segments;

/* As lane_values, for floats, which need no rounding. */
template <class Record> struct lane_floats {
    float values[Record::cols / 32];

    __device__ __forceinline__ explicit lane_floats(const float *x) {
#pragma unroll
        for (uint32_t i = 0; i < Record::cols / 32; i++)
            values[i] = x[32 * i + threadIdx.x % 32];
    }

    __device__ __forceinline__ void round_into(Record &out) const {
#pragma unroll
        for (uint32_t i = 0; i < Record::cols / 32; i++)
            reinterpret_cast<float *>(out.values)[32 * i + threadIdx.x % 32] = values[i];
    }
};

/* The warp rounds its own columns of x, which costs less than a kernel for that. Its first weights are read
 * before the previous kernel has ended. */
template <lks_type Type>
__device__ __forceinline__ float sum_one_row(const segment_reader<Type> &weights, const float *x,
                                             uint4 *room) {
    using record = typename stage_of<Type>::record;
    using share = std::conditional_t<shape_of(Type).is_float(), lane_floats<record>, lane_values<record>>;
    uint32_t stage = weights.stages.first, end = stage + weights.stages.count;
    packed_stage<Type> packed = weights.read(stage);
    await_earlier_kernels();
    share inputs(x + stage * record::cols);
    float sum = 0.0f;
#pragma unroll 1
    for (;;) {
        inputs.round_into(*reinterpret_cast<record *>(room));
        sync_warp();
        sum = stage_of<Type>(packed, shape_of(Type).n_blocks, nullptr)
                  .add_to(sum, *reinterpret_cast<record *>(room));
        if (++stage == end)
            return sum;
        inputs = share(x + stage * record::cols);
        packed = weights.read(stage);
        sync_warp();
    }
}

/* Its parts' x is f32, whatever their type. */
__global__ void LKS_BOUNDS(threads, 2) multiply_one_row(LKS_IN_PLACE matmul_job job) {
    __shared__ uint4 rooms[max_segments][sizeof(wide_record) / sizeof(uint4)];
    __shared__ float sums[max_segments][1][strip_rows];
    uint32_t segment = warp_index();
    matmul_part part = job.part_of(blockIdx.x);
    output_column column(job, part, part.lane_row(blockIdx.x));
    with_type(part.type, [&](auto tag) {
        segment_reader<decltype(tag)::value> weights(job, part, blockIdx.x, segment);
        sums[segment][0][threadIdx.x % 32] =
            sum_one_row(weights, reinterpret_cast<const float *>(part.x.first), rooms[segment]);
    });
    /* Any sooner, the next matmul would compete with this one for memory. */
    start_next_kernel();
    float before = segment == 0 ? column.before(job, 0) : 0.0f;
    sync_block();
    if (segment == 0)
        column.store(job, 0, add_segments(sums, blockDim.x / 32, 0), before);
}

/* Blocks that run together share a strip, so the weights are read from memory once. */
__global__ void LKS_BOUNDS(threads, 2) multiply_rows(LKS_IN_PLACE matmul_job job) {
    __shared__ uint4 rooms[max_segments][batch_chunks];
    __shared__ float sums[max_segments][tile_x_rows][strip_rows];
    uint32_t segment = warp_index(), n_segments = blockDim.x / 32, first_row = blockIdx.x * tile_x_rows;
    uint32_t n_rows = min(tile_x_rows, job.x_rows - first_row);
    matmul_part part = job.part_of(blockIdx.y);
    with_type(part.type, [&](auto tag) {
        constexpr lks_type type = decltype(tag)::value;
        segment_reader<type> weights(job, part, blockIdx.y, segment);
        prefetch_range(weights.strip + weights.stages.first * weights.stage_bytes, weights.stage_bytes);
        await_earlier_kernels();
        sum_segment<stage_of<type>>(
            sums[segment], rooms[segment], weights.stages, n_rows,
            [&](uint32_t stage) {
                return stage_of<type>(weights.read(stage), shape_of(type).n_blocks, nullptr);
            },
            [&](uint32_t row) { return part.x.first + (size_t)(first_row + row) * part.x.pitch; });
    });
    start_next_kernel();
    part = job.part_of(blockIdx.y); /* which frees its registers meanwhile */
    output_column column(job, part, part.lane_row(blockIdx.y));
    sync_block();
    for (uint32_t row = segment; row < n_rows; row += n_segments) {
        float before = column.before(job, first_row + row);
        column.store(job, first_row + row, add_segments(sums, n_segments, row), before);
    }
}

/* Of the records that meet this type. */
uint32_t chunks_before(lks_type type, uint32_t cols) {
    return shape_of(type).is_float()
               ? cols / 4
               : cols / narrow_record::cols * (uint32_t)(sizeof(narrow_record) / sizeof(uint4));
}

} // namespace

bool begin_matmul(matmul_job *job, lks_device *device, float *y, const lks_matmul *matmul) {
    *job = {{}, y, matmul->bias, 0, matmul->parts[0]->cols, device->operand_rows, matmul->accumulate};
    if (job->x_rows == 0)
        return false;
    if (matmul->is_grouped && job->cols % operand_col_unit != 0) {
        refuse(device, "a grouped matmul needs groups of a multiple of 128 columns");
        return false;
    }
    uint32_t x_cols = job->cols * (matmul->is_grouped ? matmul->n_parts : 1), n_strips = 0;
    for (uint32_t i = 0; i < matmul->n_parts; i++) {
        const lks_matrix &part = *matmul->parts[i];
        lks_type form = job->x_rows == 1 ? LKS_TYPE_F32 : part.type;
        record_rows x = operand_for(device, form, x_cols);
        x.first += matmul->is_grouped ? chunks_before(form, i * job->cols) : 0;
        job->parts[i] = {part.tiles,
                         x,
                         part.type,
                         part.rows,
                         job->y_cols,
                         n_strips,
                         n_strips + ceil_div(part.rows, strip_rows)};
        job->y_cols += part.rows;
        n_strips = job->parts[i].end_strip;
    }
    return true;
}

void matmul(lks_device *device, float *y, const lks_matmul *matmul) {
    matmul_job job;
    if (!begin_matmul(&job, device, y, matmul))
        return;
    uint32_t n_strips = job.parts[matmul->n_parts - 1].end_strip;
    uint32_t block_threads = 32 * count_segments(job.cols);
    if (job.x_rows == 1)
        launch(device, multiply_one_row, n_strips, block_threads, spreading_bytes(device, n_strips), job);
    else
        launch(device, multiply_rows, dim3(ceil_div(job.x_rows, tile_x_rows), n_strips), block_threads, 0,
               job);
}

} // namespace lks::portable
