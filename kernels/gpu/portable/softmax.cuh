/* kernels/gpu/portable/softmax.cuh: one part of the keys against a block's queries, for both kinds of
 * attention. Each warp has its own queries. A tile passes through shared memory 64 columns at a time: first
 * as keys, of which lane l scores l and l + 32, and then as values, of which it sums columns 2l and 2l + 1.
 */
#pragma once

#include "kernels/gpu/attention.cuh"

namespace lks::portable {

constexpr uint32_t softmax_warps = 4, softmax_threads = 32 * softmax_warps, slice_cols = 64;

/* For each warp, in a step with many rows. More queries share the loads of a key, but their sums take
 * registers, and AMD's kernels may spill none. */
constexpr uint32_t most_queries(uint32_t dim) {
#ifdef __CUDACC__
    return dim <= 128 ? 8 : 2;
#else
    return dim <= 128 ? 4 : 2;
#endif
}

/* The entries of a part that some query sees, and how they are stored. */
struct key_rows {
    uint32_t begin, end;
    uint32_t width;      /* a multiple of 8; later columns are zeros */
    size_t value_offset; /* in bytes, from a key to its value */
    lks_type type;       /* F16, BF16 or F32 */

    __device__ bool is_f32() const {
        return type == LKS_TYPE_F32;
    }
};

/* Eight elements from each of a thread's rows, on their way to shared memory. */
struct slice_carrier {
    static constexpr uint32_t row_threads = slice_cols / 8, turns = key_tile * row_threads / softmax_threads;

    uint4 first[turns], second[turns];

    __device__ __forceinline__ static uint32_t key(uint32_t turn) {
        return turn * (key_tile / turns) + threadIdx.x / row_threads;
    }

    /* Rows that nothing has written may hold NaN, so those without an address are read as zeros. */
    __device__ __forceinline__ void fetch(const uint8_t *const *tile, const key_rows &rows, uint32_t slice,
                                          bool is_value) {
        uint32_t col = slice * slice_cols + threadIdx.x % row_threads * 8;
        size_t offset = (is_value ? rows.value_offset : 0) + col * (rows.is_f32() ? 4 : 2);
#pragma unroll
        for (uint32_t turn = 0; turn < turns; turn++) {
            const uint8_t *row = tile[key(turn)];
            first[turn] = second[turn] = uint4{};
            if (row && col < rows.width) {
                first[turn] = load_global(reinterpret_cast<const uint4 *>(row + offset));
                if (rows.is_f32())
                    second[turn] = load_global(reinterpret_cast<const uint4 *>(row + offset) + 1);
            }
        }
    }

    template <class Slice> __device__ __forceinline__ void deliver(Slice &slice, const key_rows &rows) const {
        bool is_f32 = rows.is_f32();
        auto halves = [&](uint32_t a, uint32_t b) {
            if (rows.type == LKS_TYPE_BF16)
                return widen_bf16s({a, b});
            return float4{widen_half(a), widen_half(a >> 16), widen_half(b), widen_half(b >> 16)};
        };
        auto floats = [](uint4 bits) {
            return float4{lks_f32_from_bits(bits.x), lks_f32_from_bits(bits.y), lks_f32_from_bits(bits.z),
                          lks_f32_from_bits(bits.w)};
        };
        sync_block();
#pragma unroll
        for (uint32_t turn = 0; turn < turns; turn++) {
            float4 *to = &slice[key(turn)][threadIdx.x % row_threads * 2];
            to[0] = is_f32 ? floats(first[turn]) : halves(first[turn].x, first[turn].y);
            to[1] = is_f32 ? floats(second[turn]) : halves(first[turn].z, first[turn].w);
        }
        sync_block();
    }
};

/* What a warp has summed for its queries. */
template <uint32_t Dim, uint32_t Queries> struct softmax_state {
    static constexpr uint32_t slices = Dim / slice_cols;

    float2 weights[Queries]; /* maximum, mass */
    float2 sums[Queries][slices];

    __device__ __forceinline__ softmax_state() {
#pragma unroll
        for (uint32_t n = 0; n < Queries * slices; n++)
            weights[n / slices] = {no_score, 0.0f}, sums[n / slices][n % slices] = {0.0f, 0.0f};
    }

    __device__ __forceinline__ static uint32_t col(uint32_t slice) {
        return slice * slice_cols + threadIdx.x % 32 * 2;
    }

    __device__ __forceinline__ void fold_in(const softmax_state &part) {
#pragma unroll
        for (uint32_t q = 0; q < Queries; q++) {
            fold by(weights[q], part.weights[q]);
#pragma unroll
            for (uint32_t s = 0; s < slices; s++)
                sums[q][s] = {by.value(sums[q][s].x, part.sums[q][s].x),
                              by.value(sums[q][s].y, part.sums[q][s].y)};
        }
    }

    /* As state `at` of those with `dim` columns. */
    __device__ __forceinline__ void save(uint32_t q, partial_states to, size_t at, uint32_t dim) const {
        if (threadIdx.x % 32 == 0)
            to.weights[at] = weights[q];
#pragma unroll
        for (uint32_t s = 0; s < slices; s++)
            if (col(s) < dim)
                *reinterpret_cast<float2 *>(to.values + at * dim + col(s)) = sums[q][s];
    }
};

/* Lives in shared memory. A warp writes its own queries, with zeros past their end. */
template <uint32_t Dim, uint32_t Queries> struct softmax_block {
    using state = softmax_state<Dim, Queries>;

    float4 queries[softmax_warps][Queries][Dim / 4];
    float4 slice[key_tile][slice_cols / 4 + 1]; /* the padding spreads the keys over the banks */
    float4 weights[softmax_warps][Queries][key_tile / 4];
    const uint8_t *addresses[key_part];

    /* find(entry) is the address of a key, and sees(query, entry) whether that query of the warp's may. A
     * warp that is not busy only helps to carry the keys. */
    template <class Find, class Sees>
    __device__ __forceinline__ state sum_part(const key_rows &rows, bool is_busy, Find find, Sees sees) {
        state part;
        walk_part(part, rows, is_busy, find, [&](const float2(&scores)[Queries], uint32_t first) {
            weigh(part, scores, [&](uint32_t q, uint32_t key) { return sees(q, first + key); });
        });
#pragma unroll
        for (float2 &own : part.weights)
            own.y = warp_reduce<8>((float)own.y, add{});
        return part;
    }

    /* Goes on with the chains of `part`. set_weights(scores, first) fills the warp's `weights` for a tile. */
    template <class Find, class SetWeights>
    __device__ __forceinline__ void walk_part(state &part, const key_rows &rows, bool is_busy, Find find,
                                              SetWeights set_weights) {
        sync_block();
        for (uint32_t entry = threadIdx.x; entry < key_part; entry += softmax_threads)
            addresses[entry] = entry >= rows.begin && entry < rows.end ? find(entry) : nullptr;
        sync_block();
        prefetch_part(rows);
        slice_carrier next;
        uint32_t first = rows.begin / key_tile * key_tile;
        next.fetch(addresses + first, rows, 0, false);
#pragma unroll 1
        for (; first < rows.end; first += key_tile) {
            float2 scores[Queries] = {};
#pragma unroll 1
            for (uint32_t s = 0; s < state::slices; s++) {
                next.deliver(slice, rows);
                next.fetch(addresses + first, rows, (s + 1) % state::slices, s + 1 == state::slices);
                if (is_busy)
                    add_scores(scores, s);
            }
            if (is_busy)
                set_weights(scores, first);
#pragma unroll
            for (uint32_t s = 0; s < state::slices; s++) {
                next.deliver(slice, rows);
                if (s + 1 < state::slices)
                    next.fetch(addresses + first, rows, s + 1, true);
                else if (first + key_tile < rows.end)
                    next.fetch(addresses + first + key_tile, rows, 0, false);
                if (is_busy)
                    add_values(part, s, min(key_tile, rows.end - first));
            }
        }
    }

  private:
    /* With few queries a slice takes less time than fetching the next, so the part is asked for at once. */
    __device__ __forceinline__ void prefetch_part(const key_rows &rows) const {
        for (uint32_t entry = threadIdx.x; Queries <= 2 && entry < key_part; entry += softmax_threads)
            for (uint32_t at = 0; addresses[entry] && at < 2 * rows.width; at += 128)
                prefetch(addresses[entry] + at), prefetch(addresses[entry] + rows.value_offset + at);
    }

    __device__ __forceinline__ void add_scores(float2 (&scores)[Queries], uint32_t s) const {
        uint32_t lane = threadIdx.x % 32;
#pragma unroll 4
        for (uint32_t i = 0; i < slice_cols / 4; i++) {
            float4 low = slice[lane][i], high = slice[32 + lane][i];
#pragma unroll
            for (uint32_t q = 0; q < Queries; q++) {
                float4 query = queries[threadIdx.x / 32][q][s * slice_cols / 4 + i];
                scores[q] = {add_products(scores[q].x, query, low), add_products(scores[q].y, query, high)};
            }
        }
    }

    /* Until the part ends, a lane's mass is that of the keys that equal it modulo 8. */
    template <class Sees>
    __device__ __forceinline__ void weigh(state &part, const float2 (&scores)[Queries], Sees sees) {
        uint32_t lane = threadIdx.x % 32;
        auto *own = reinterpret_cast<float(*)[key_tile]>(weights[threadIdx.x / 32]);
#pragma unroll
        for (uint32_t q = 0; q < Queries; q++) {
            float low = sees(q, lane) ? clamp_score(scores[q].x) : -INFINITY;
            float high = sees(q, 32 + lane) ? clamp_score(scores[q].y) : -INFINITY;
            float top = fmaxf(part.weights[q].x, ceilf(warp_reduce(fmaxf(low, high), larger{})));
            float shrink = rescale(part.weights[q].x, top);
            part.weights[q] = {top, part.weights[q].y * shrink};
#pragma unroll
            for (float2 &sum : part.sums[q])
                sum = {sum.x * shrink, sum.y * shrink};
            own[q][lane] = lks_exp2(low - top), own[q][32 + lane] = lks_exp2(high - top);
        }
        sync_warp();
#pragma unroll
        for (uint32_t n = 0; n < Queries * key_tile / 8; n++)
            part.weights[n / 8].y += own[n / 8][n % 8 * 8 + lane % 8];
    }

    __device__ __forceinline__ void add_values(state &part, uint32_t s, uint32_t n_keys) const {
#pragma unroll 4
        for (uint32_t key = 0; key < n_keys; key += 4) {
            float2 v[4];
#pragma unroll
            for (uint32_t i = 0; i < 4; i++)
                v[i] = reinterpret_cast<const float2 *>(slice[key + i])[threadIdx.x % 32];
#pragma unroll
            for (uint32_t q = 0; q < Queries; q++) {
                float4 p = weights[threadIdx.x / 32][q][key / 4];
                float2 &sum = part.sums[q][s];
                sum = {add_products(sum.x, p, {v[0].x, v[1].x, v[2].x, v[3].x}),
                       add_products(sum.y, p, {v[0].y, v[1].y, v[2].y, v[3].y})};
            }
        }
    }
};

} // namespace lks::portable
