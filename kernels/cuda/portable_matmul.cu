/* kernels/cuda/portable_matmul.cu: `portable`'s product of quantized weights and many rows. Its sums of whole
 * numbers are exact in any order, so tensor cores take them. The float steps are those of product.cuh.
 * A block unpacks a stage of four strips into shared memory, and a warp multiplies one by 32 rows of x. */
#include "kernels/cuda/ops.cuh"
#include "kernels/cuda/primitives.cuh"
#include "kernels/gpu/portable/matmul.cuh"

namespace lks::portable {
namespace {

constexpr uint32_t block_strips = 4, block_rows = block_strips * strip_rows;
constexpr uint32_t warp_x_rows = 32, block_x_rows = 2 * warp_x_rows, threads = 2 * block_rows;
static_assert(block_x_rows == graph_max_rows, "this kernel begins at one of the thresholds of `portable`");

/* Lane 4g + t has, in element [m][n][i], weight row 16m + 8(i / 2) + g and row 8n + 2t + i % 2 of x. */
template <class T> using warp_tile = T[2][4][4];

template <class Body> __device__ __forceinline__ void for_each_element(Body body) {
#pragma unroll
    for (uint32_t e = 0; e < 32; e++)
        body(e / 16, e / 4 % 4, e % 4);
}

__device__ __forceinline__ uint32_t weight_row(uint32_t m, uint32_t i) {
    return threadIdx.x % block_rows / 32 * strip_rows + 16 * m + i / 2 * 8 + threadIdx.x % 32 / 4;
}

__device__ __forceinline__ uint32_t x_row(uint32_t n, uint32_t i) {
    return threadIdx.x / block_rows * warp_x_rows + 8 * n + threadIdx.x % 4 * 2 + i % 2;
}

/* [16 x 16] by [16 x 8] signed bytes, and the same over 32 columns. */
__device__ __forceinline__ void mma_bytes(int (&sum)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a0), "r"(a1), "r"(b));
}

__device__ __forceinline__ void mma_bytes(int (&sum)[4], const uint32_t (&a)[4], const uint32_t *b) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sum[0]), "+r"(sum[1]), "+r"(sum[2]), "+r"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/* An odd number of chunks in a row spreads ldmatrix over the banks. */
template <class Record> struct workspace {
    struct padded_record : Record {
        uint4 padding;
    };

    padded_record x[2][block_x_rows];
    uint4 values[block_rows][Record::cols / 16 + 1];
    int scales[16][block_rows];
    uint32_t minimums[block_rows][4];
    float d[4][block_rows], minus_dmin[4][block_rows];
};

/* Of a warp's rows, for 32 columns. */
struct fragments {
    uint32_t a[2][4], b[2][4];

    template <class Record>
    __device__ __forceinline__ fragments(const workspace<Record> &space, uint32_t buffer, uint32_t group) {
        uint32_t lane = threadIdx.x % 32, first_row = threadIdx.x % block_rows - lane,
                 first_x_row = threadIdx.x / block_rows * warp_x_rows;
#pragma unroll
        for (uint32_t i = 0; i < 2; i++) {
            load_matrices(
                a[i], shared_address(&space.values[first_row + 16 * i + lane % 16][2 * group + lane / 16]));
            load_matrices(b[i],
                          shared_address(&space.x[buffer][first_x_row + 16 * i + lane / 16 * 8 + lane % 8]
                                              .codes[2 * group + lane / 8 % 2]));
        }
    }

    /* Over the s-th Cols of its columns. */
    template <uint32_t Cols>
    __device__ __forceinline__ void multiply(warp_tile<int> &dots, uint32_t s) const {
#pragma unroll
        for (uint32_t tile = 0; tile < 8; tile++) {
            uint32_t m = tile / 4, n = tile % 4;
            if constexpr (Cols == 32)
                mma_bytes(dots[m][n], a[m], b[n / 2] + n % 2 * 2);
            else
                mma_bytes(dots[m][n], a[m][2 * s], a[m][2 * s + 1], b[n / 2][n % 2 * 2 + s]);
        }
    }
};

/* These three take a thread for each weight row. */
template <lks_type Type, class Record>
__device__ __forceinline__ void share_values(workspace<Record> &space, const stage_values<Type> &values) {
#pragma unroll
    for (uint32_t i = 0; i < Record::cols / 4; i += 4)
        space.values[threadIdx.x][i / 4] = {values.words[i], values.words[i + 1], values.words[i + 2],
                                            values.words[i + 3]};
}

template <lks_type Type>
__device__ __forceinline__ void share(workspace<narrow_record> &space, const narrow_stage<Type> &own) {
    share_values(space, own.values);
#pragma unroll
    for (uint32_t block = 0; block < 4; block++)
        space.d[block][threadIdx.x] = own.d[block],
        space.minus_dmin[block][threadIdx.x] = own.minus_dmin[block];
}

template <lks_type Type>
__device__ __forceinline__ void share(workspace<wide_record> &space, const wide_stage<Type> &own) {
    share_values(space, own.values);
#pragma unroll
    for (uint32_t s = 0; s < own.n_scales; s++)
        space.scales[s][threadIdx.x] = own.scales[s];
#pragma unroll
    for (uint32_t i = 0; shape_of(Type).has_min && i < 4; i++)
        space.minimums[threadIdx.x][i] = i < own.n_scales / 4 ? own.minimums[i] : 0;
    space.d[0][threadIdx.x] = own.d, space.minus_dmin[0][threadIdx.x] = own.minus_dmin;
}

template <lks_type Type>
__device__ __forceinline__ void add_stage(warp_tile<float> &sums, const workspace<narrow_record> &space,
                                          uint32_t buffer) {
#pragma unroll
    for (uint32_t block = 0; block < 4; block++) {
        warp_tile<int> dots = {};
        fragments(space, buffer, block).multiply<32>(dots, 0);
        for_each_element([&](uint32_t m, uint32_t n, uint32_t i) {
            const narrow_record &x = space.x[buffer][x_row(n, i)];
            float &sum = sums[m][n][i];
            sum = fmaf((float)(dots[m][n][i] >> packed_stage<Type>::lift),
                       space.d[block][weight_row(m, i)] * x.scales[block], sum);
            if constexpr (shape_of(Type).has_min)
                sum = fmaf(x.sums[block], space.minus_dmin[block][weight_row(m, i)] * x.scales[block], sum);
        });
    }
}

template <lks_type Type>
__device__ __forceinline__ void weigh_minimums(warp_tile<int> &weighed, const workspace<wide_record> &space,
                                               uint32_t buffer) {
    uint32_t lane = threadIdx.x % 32, t = lane % 4;
#pragma unroll
    for (uint32_t tile = 0; tile < 8; tile++) {
        uint32_t m = tile / 4, n = tile % 4;
        const wide_record &x = space.x[buffer][threadIdx.x / block_rows * warp_x_rows + 8 * n + lane / 4];
        auto word = [](const uint4 &four, uint32_t i) {
            return reinterpret_cast<const uint32_t *>(&four)[i];
        };
        constexpr bool has_halves = shape_of(Type).scale_cols == 16;
        uint32_t upper = space.minimums[weight_row(m, 0)][t], lower = space.minimums[weight_row(m, 2)][t];
        mma_bytes(weighed[m][n], upper, lower,
                  has_halves ? word(x.high_half_sums, t) : word(x.group_sums, t % 2));
#pragma unroll
        for (int &high : weighed[m][n])
            high *= 128;
        mma_bytes(weighed[m][n], upper, lower,
                  has_halves ? word(x.low_half_sums, t) : word(x.group_sums, 2 + t % 2));
    }
}

template <lks_type Type>
__device__ __forceinline__ void add_stage(warp_tile<float> &sums, const workspace<wide_record> &space,
                                          uint32_t buffer) {
    constexpr uint32_t scale_cols = shape_of(Type).scale_cols, group_scales = 32 / scale_cols;
    warp_tile<int> wholes = {}, weighed = {};
#pragma unroll 2
    for (uint32_t group = 0; group < 8; group++) {
        fragments both(space, buffer, group);
#pragma unroll
        for (uint32_t s = 0; s < group_scales; s++) {
            warp_tile<int> dots = {};
            both.multiply<scale_cols>(dots, s);
            for_each_element([&](uint32_t m, uint32_t n, uint32_t i) {
                wholes[m][n][i] += space.scales[group * group_scales + s][weight_row(m, i)] * dots[m][n][i];
            });
        }
    }
    if constexpr (shape_of(Type).has_min)
        weigh_minimums<Type>(weighed, space, buffer);
    for_each_element([&](uint32_t m, uint32_t n, uint32_t i) {
        float &sum = sums[m][n][i], x_scale = space.x[buffer][x_row(n, i)].scale;
        sum = fmaf((float)(wholes[m][n][i] >> packed_stage<Type>::lift),
                   space.d[0][weight_row(m, i)] * x_scale, sum);
        if constexpr (shape_of(Type).has_min)
            sum = fmaf((float)weighed[m][n][i], space.minus_dmin[0][weight_row(m, i)] * x_scale, sum);
    });
}

/* By the threads that unpack nothing, two for each row. Rows past the last repeat it. */
template <class Record>
__device__ __forceinline__ void fetch_x(workspace<Record> &space, const matmul_job &job, record_rows x,
                                        uint32_t stage) {
    constexpr uint32_t chunks = sizeof(Record) / sizeof(uint4);
    uint32_t row = threadIdx.x % block_rows / 2;
    const uint4 *from = x.first + (size_t)min(blockIdx.x * block_x_rows + row, job.x_rows - 1) * x.pitch;
    copy_block<sizeof(Record), 2>(shared_address(&space.x[stage % 2][row]), from + stage * chunks,
                                  threadIdx.x % 2);
    commit_copies();
}

template <lks_type Type>
__device__ __forceinline__ void sum_strips(warp_tile<float> &totals, const matmul_job &job,
                                           const matmul_part &part, uint32_t first_strip) {
    using record = typename stage_of<Type>::record;
    auto &space = *reinterpret_cast<workspace<record> *>(dynamic_shared());
    uint32_t n_stages = ceil_div(job.cols, record::cols),
             segment_stages = segment_cols(job.cols) / record::cols;
    segment_reader<Type> weights(job, part, min(first_strip + threadIdx.x / 32, part.end_strip - 1), 0);
    bool unpacks = warp_index() < block_strips;
    packed_stage<Type> packed = weights.read(0);
    await_earlier_kernels();
    if (!unpacks)
        fetch_x(space, job, part.x, 0);
#pragma unroll 1
    for (uint32_t stage = 0; stage < n_stages;) {
        warp_tile<float> sums = {};
#pragma unroll 1
        for (uint32_t end = min(stage + segment_stages, n_stages); stage < end; stage++) {
            uint32_t next = min(stage + 1, n_stages - 1);
            if (unpacks) {
                share(space, stage_of<Type>(packed, shape_of(Type).n_blocks, nullptr));
                packed = weights.read(next);
            } else {
                await_copies<0>();
                if (next > stage)
                    fetch_x(space, job, part.x, next);
            }
            __syncthreads();
            add_stage<Type>(sums, space, stage % 2);
            __syncthreads();
        }
        for_each_element([&](uint32_t m, uint32_t n, uint32_t i) { totals[m][n][i] += sums[m][n][i]; });
    }
}

__host__ __device__ uint32_t count_blocks(const matmul_part &part) {
    return ceil_div(part.end_strip - part.first_strip, block_strips);
}

__global__ void __launch_bounds__(threads, 1) multiply(const __grid_constant__ matmul_job job) {
    uint32_t index = 0, block = blockIdx.y;
    while (block >= count_blocks(job.parts[index]))
        block -= count_blocks(job.parts[index++]);
    const matmul_part &part = job.parts[index];
    warp_tile<float> totals = {};
    with_type(part.type, [&](auto tag) {
        if constexpr (!shape_of(decltype(tag)::value).is_float())
            sum_strips<decltype(tag)::value>(totals, job, part, part.first_strip + block * block_strips);
    });
    start_next_kernel();
#pragma unroll
    for (uint32_t j = 0; j < 4; j++) {
        output_column column(job, part, block * block_rows + weight_row(j / 2, j % 2 * 2));
        auto row_of_x = [](uint32_t e) { return blockIdx.x * block_x_rows + x_row(e / 2, e); };
        float before[8];
#pragma unroll
        for (uint32_t e = 0; e < 8; e++)
            before[e] = column.before(job, min(row_of_x(e), job.x_rows - 1));
#pragma unroll
        for (uint32_t e = 0; e < 8; e++)
            if (row_of_x(e) < job.x_rows)
                column.store(job, row_of_x(e), totals[j / 2][e / 2][j % 2 * 2 + e % 2], before[e]);
    }
}

} // namespace

void matmul_on_tensor_cores(lks_device *device, float *y, const lks_matmul *matmul) {
    bool pays = device->operand_rows > block_x_rows && !device->plain;
    for (uint32_t i = 0; i < matmul->n_parts; i++)
        pays &= !shape_of(matmul->parts[i]->type).is_float();
    if (!pays)
        return portable::matmul(device, y, matmul);
    matmul_job job;
    if (!begin_matmul(&job, device, y, matmul) || multiply_on_hopper(device, job, matmul->n_parts))
        return;
    uint32_t blocks = 0;
    for (uint32_t i = 0; i < matmul->n_parts; i++)
        blocks += count_blocks(job.parts[i]);
    static_assert(sizeof(workspace<wide_record>) <= 99 * 1024, "sm_86, sm_89 and sm_120 have no more");
    launch(device, multiply, dim3(ceil_div(job.x_rows, block_x_rows), blocks), threads,
           sizeof(workspace<wide_record>), job);
}

} // namespace lks::portable
