/* kernels/gpu/recurrence.cu: Gated DeltaNet's convolution, and its matrices, which stay in registers while a
 * span's rows pass one by one. Both arithmetics use it. */
#include "kernels/gpu/recurrence.cuh"

namespace lks {
namespace {

constexpr uint32_t mixed_heads = 8; /* in a block */
constexpr uint32_t lane_cols = LKS_MAX_RECURRENT_DIM / 32;

/* A warp takes one head of Q, K or V in one row. */
__global__ void __launch_bounds__(32 * mixed_heads) mix_rows(LKS_IN_PLACE recurrence_job job) {
    start_next_kernel();
    const lks_recurrent_shape &shape = job.op.shape;
    uint32_t row = blockIdx.x, head = blockIdx.y * mixed_heads + threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t position = job.state.plan.rows[row].position, value_head = head - 2 * shape.n_key_heads;
    span_plan span = job.state.span_of(row);
    bool is_value = head >= 2 * shape.n_key_heads;
    uint32_t dim = is_value ? shape.value_dim : shape.key_dim;
    uint32_t first = is_value ? 2 * job.sizes.key_cols + value_head * dim : head * dim;
    await_earlier_kernels();
    if (is_value && value_head >= shape.n_heads)
        return;

    float sums[lane_cols] = {}, squares = 0.0f;
#pragma unroll 4
    for (uint32_t tap = shape.conv_taps - min(shape.conv_taps, position + 1); tap < shape.conv_taps; tap++) {
        const float *x =
            job.state.ring_row(job.rings[LKS_RAW_RING], span, position + tap + 1 - shape.conv_taps);
#pragma unroll
        for (uint32_t i = 0; i < lane_cols; i++) {
            uint32_t col = first + min(lane + 32 * i, dim - 1);
            sums[i] = fmaf(job.op.conv[col * shape.conv_taps + tap], x[col], sums[i]);
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < lane_cols; i++) {
        sums[i] = lane + 32 * i < dim ? lks_swiglu(sums[i], 1.0f) : 0.0f;
        squares = fmaf(sums[i], sums[i], squares);
    }
    squares = warp_reduce(squares, add{});
    float gain = is_value ? 1.0f : lks_unit_gain(squares, head < shape.n_key_heads, dim),
          *y = job.work_row(row);
#pragma unroll
    for (uint32_t i = 0; i < lane_cols; i++)
        if (lane + 32 * i < dim)
            y[first + lane + 32 * i] = sums[i] * gain;
    if (is_value && lane == 0) {
        const float *logits = job.projected_gates(row) + job.sizes.value_cols + value_head;
        float *decay = y + job.sizes.conv_cols + value_head;
        decay[0] = lks_recurrent_decay(job.op.rates[value_head], logits[shape.n_heads],
                                       job.op.step_biases[value_head]);
        decay[shape.n_heads] = lks_sigmoid(logits[0]);
    }
}

/* Eight neighbouring lanes, one for each chain, hold the matrix rows of two values. */
constexpr uint32_t threads = LKS_MAX_RECURRENT_DIM, chains = LKS_RECURRENT_CHAINS;
constexpr uint32_t links = LKS_MAX_RECURRENT_DIM / chains, own_values = 2;
constexpr uint32_t block_values = threads / chains * own_values;
constexpr uint32_t tile_rows = 8, value_turns = tile_rows * block_values / threads, most_span_blocks = 16;

/* Keys and queries are [link / 4][chain], so a lane loads four links at once. Zeros pad a narrow key. */
struct row_tile {
    float4 keys[tile_rows][threads / 4], queries[tile_rows][threads / 4];
    float values[tile_rows][block_values], gates[tile_rows][2];
};

struct piece {
    uint32_t head, first_value;
};

/* A thread's share of the next tile, on its way from memory while the block works on this one. */
struct tile_share {
    float keys[tile_rows], queries[tile_rows], values[value_turns], gate;

    __device__ __forceinline__ void fetch(const recurrence_job &job, const span_plan &span, piece own,
                                          uint32_t first) {
        const lks_recurrent_shape &shape = job.op.shape;
        uint32_t last = span.position + span.n_rows - 1, key_cols = job.sizes.key_cols;
        auto row = [&](uint32_t i) {
            return job.state.ring_row(job.rings[LKS_MIXED_RING], span, min(first + i, last));
        };
        uint32_t key_at = lks_key_head_of(shape, own.head) * shape.key_dim + threadIdx.x;
        uint32_t value = min(own.first_value + threadIdx.x % block_values, shape.value_dim - 1);
        bool has_key = threadIdx.x < shape.key_dim;
#pragma unroll
        for (uint32_t i = 0; i < tile_rows; i++) {
            const float *key = row(i) + key_at;
            keys[i] = has_key ? *key : 0.0f;
            queries[i] = has_key && first + i >= span.position ? *(key - key_cols) : 0.0f;
        }
#pragma unroll
        for (uint32_t i = 0; i < value_turns; i++)
            values[i] = row((i * threads + threadIdx.x) /
                            block_values)[key_cols + own.head * shape.value_dim + value];
        gate = row(threadIdx.x / 2 %
                   tile_rows)[key_cols + job.sizes.value_cols + threadIdx.x % 2 * shape.n_heads + own.head];
    }

    __device__ __forceinline__ void put(row_tile &tile) const {
        uint32_t link = threadIdx.x / chains, at = (link / 4 * chains + threadIdx.x % chains) * 4 + link % 4;
#pragma unroll
        for (uint32_t i = 0; i < tile_rows; i++) {
            reinterpret_cast<float *>(tile.keys[i])[at] = keys[i];
            reinterpret_cast<float *>(tile.queries[i])[at] = queries[i];
        }
#pragma unroll
        for (uint32_t i = 0; i < value_turns; i++)
            tile.values[(i * threads + threadIdx.x) / block_values][threadIdx.x % block_values] = values[i];
        if (threadIdx.x < 2 * tile_rows)
            tile.gates[threadIdx.x / 2][threadIdx.x % 2] = gate;
    }
};

struct matrix_share {
    float cells[own_values][links];
    uint32_t first_cell, n_values, key_dim;

    __device__ __forceinline__ matrix_share(const lks_recurrent_shape &shape, piece own)
        : key_dim(shape.key_dim) {
        uint32_t value = own.first_value + threadIdx.x / chains * own_values;
        first_cell = (own.head * shape.value_dim + value) * key_dim + threadIdx.x % chains;
        n_values = shape.value_dim - min(value, shape.value_dim);
    }

    /* Zeros without a source. */
    __device__ __forceinline__ void load(const uint8_t *matrices) {
#pragma unroll
        for (uint32_t j = 0; j < own_values; j++) {
            const float *own =
                reinterpret_cast<const float *>(matrices) + (matrices ? first_cell + j * key_dim : 0);
            uint32_t width = matrices && j < n_values ? key_dim : 0;
#pragma unroll
            for (uint32_t i = 0; i < links; i++)
                cells[j][i] = i * chains < width ? own[i * chains] : 0.0f;
        }
    }

    __device__ __forceinline__ void store(uint8_t *matrices) const {
#pragma unroll
        for (uint32_t j = 0; j < own_values; j++) {
            float *own = reinterpret_cast<float *>(matrices) + first_cell + j * key_dim;
            uint32_t width = j < n_values ? key_dim : 0;
#pragma unroll
            for (uint32_t i = 0; i < links; i++)
                if (i * chains < width)
                    own[i * chains] = cells[j][i];
        }
    }

    /* Adding 0 hides the sign of a zero, which the padding could change. */
    __device__ __forceinline__ float dot(uint32_t j, const float4 *vector) const {
        float sum = 0.0f;
#pragma unroll
        for (uint32_t i = 0; i < links; i += 4)
            sum = add_products(sum, {cells[j][i], cells[j][i + 1], cells[j][i + 2], cells[j][i + 3]},
                               vector[i / 4]);
        return warp_reduce<chains>(sum, add{}) + 0.0f;
    }

    /* Lane j of each eight gets the output for value j. */
    __device__ __forceinline__ float advance(const row_tile &tile, uint32_t row) {
        float4 key[links / 4], query[links / 4];
#pragma unroll
        for (uint32_t i = 0; i < links / 4; i++) {
            key[i] = tile.keys[row][i * chains + threadIdx.x % chains];
            query[i] = tile.queries[row][i * chains + threadIdx.x % chains];
        }
        float changes[own_values], output = 0.0f;
#pragma unroll
        for (uint32_t j = 0; j < own_values; j++) {
#pragma unroll
            for (float &cell : cells[j])
                cell *= tile.gates[row][0];
            changes[j] =
                (tile.values[row][threadIdx.x / chains * own_values + j] - dot(j, key)) * tile.gates[row][1];
        }
#pragma unroll
        for (uint32_t j = 0; j < own_values; j++) {
#pragma unroll
            for (uint32_t i = 0; i < links; i += 4) {
                float *own = &cells[j][i];
                float4 next = add_scaled({own[0], own[1], own[2], own[3]}, changes[j], key[i / 4]);
                own[0] = next.x, own[1] = next.y, own[2] = next.z, own[3] = next.w;
            }
            float found = dot(j, query);
            output = threadIdx.x % chains == j ? found : output;
        }
        return output;
    }
};

__device__ __forceinline__ void run_span(row_tile &tile, const recurrence_job &job, const span_plan &span,
                                         piece own) {
    matrix_share matrix(job.op.shape, own);
    uint8_t *seat = span.seat + job.op.seat_offset;
    if (matrix.n_values > 0 && threadIdx.x % chains * 32 < own_values * matrix.key_dim)
        prefetch(reinterpret_cast<float *>(seat) + matrix.first_cell + threadIdx.x % chains * 31);
    await_earlier_kernels();
    bool goes_on = span.position > 0 && !span.restored;
    uint32_t end = span.position + span.n_rows,
             most_behind = min(span.position, uint32_t{LKS_MAX_TAKEN_BACK});
    uint32_t first =
        span.position - (goes_on ? min(span.position - *job.seat_position(span), most_behind) : 0);
    matrix.load(goes_on ? seat : span.restored ? span.restored + job.op.checkpoint_offset : nullptr);
    uint32_t output_at = own.head * job.op.shape.value_dim + own.first_value +
                         threadIdx.x / chains * own_values + threadIdx.x % chains;
    tile_share next;
    next.fetch(job, span, own, first);
#pragma unroll 1
    for (; first < end; first += tile_rows) {
        sync_block();
        next.put(tile);
        sync_block();
        if (first + tile_rows < end)
            next.fetch(job, span, own, first + tile_rows);
#pragma unroll 1
        for (uint32_t at = first; at < min(first + tile_rows, end); at++) {
            float output = matrix.advance(tile, at - first);
            if (at >= span.position && threadIdx.x % chains < min(matrix.n_values, own_values))
                job.outputs(span.first_row + at - span.position)[output_at] = output;
            if (at + 1 == span.certain_end)
                matrix.store(seat);
            if (at + 1 == span.save_at)
                matrix.store(span.saved + job.op.checkpoint_offset);
        }
    }
}

/* A recorded grid cannot follow the count of spans, so its blocks loop. */
__global__ void LKS_BOUNDS(threads, 3) advance_matrices(LKS_IN_PLACE recurrence_job job) {
    __shared__ row_tile tile;
    start_next_kernel();
    uint32_t n_heads = job.op.shape.n_heads, n_spans = job.state.plan.header->n_spans;
#pragma unroll 1
    for (uint32_t s = blockIdx.y; s < n_spans; s += gridDim.y) {
        span_plan span = job.state.plan.spans[s];
        run_span(tile, job, span, {blockIdx.x % n_heads, blockIdx.x / n_heads * block_values});
    }
}

} // namespace

bool run_matrices(lks_device *device, const recurrence_job &job) {
    const lks_recurrent_shape &shape = job.op.shape;
    if (!lks_is_recurrent_shape(shape) || job.op.seat_offset + job.sizes.seat_bytes > device->seats.bytes) {
        refuse(device, "a recurrence has an impossible shape, or does not fit its seat");
        return false;
    }
    if (!ring_fits(device, job.rings[LKS_RAW_RING]))
        return false;
    uint32_t n_rows = device->plan.n_rows;
    launch(device, mix_rows, dim3(n_rows, ceil_div(2 * shape.n_key_heads + shape.n_heads, mixed_heads)),
           32 * mixed_heads, 0, job);
    launch(device, advance_matrices,
           dim3(shape.n_heads * ceil_div(shape.value_dim, block_values), min(n_rows, most_span_blocks)),
           threads, 0, job);
    return true;
}

} // namespace lks
