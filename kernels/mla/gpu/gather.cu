/* kernels/mla/gpu/gather.cu: adds a batch's partials to their rows. A stable radix sort by row leaves each
 * row's partials in the order of token and slot, and one block then adds them in that order. */
#include "kernels/mla/gpu/queue.cuh"

namespace lks::mla {
namespace {

constexpr uint32_t digit_bits = 8, digits = 1 << digit_bits, warps = digits / 32;
constexpr uint32_t most_blocks = LKS_MLA_SORT_COUNTS / digits, least_span = 4 * digits;

/* A block takes `span` entries, and has a thread for each digit. */
struct sort_pass {
    const lks_mla_entry *from;
    lks_mla_entry *to;
    uint32_t *counts; /* [block][digit] */
    uint32_t n_entries, span, shift;

    __device__ uint32_t end() const {
        return min(n_entries, (blockIdx.x + 1) * span);
    }
    __device__ uint32_t digit(lks_mla_entry entry) const {
        return entry.row >> shift & (digits - 1);
    }
};

/* Empty slots get the row past the last, and so end up behind all others. */
__global__ void __launch_bounds__(digits) list_entries(LKS_IN_PLACE lks_mla_job job, uint32_t first_token) {
    uint32_t token = first_token + blockIdx.x;
    lks_mla_rows rows = lks_mla_rows_of(&job, token);
    for (uint32_t slot = threadIdx.x; slot < job.slots; slot += digits) {
        uint32_t at = blockIdx.x * job.slots + slot;
        job.entries[0][at] = {min(lks_mla_row(rows, lks_mla_index(&job, token, slot)), job.n_kv_rows), at};
    }
}

__global__ void __launch_bounds__(digits) count_digits(sort_pass pass) {
    __shared__ uint32_t counts[digits];
    counts[threadIdx.x] = 0;
    sync_block();
#pragma unroll 4
    for (uint32_t at = blockIdx.x * pass.span + threadIdx.x; at < pass.end(); at += digits)
        atomicAdd(&counts[pass.digit(pass.from[at])], 1u);
    sync_block();
    pass.counts[blockIdx.x * digits + threadIdx.x] = counts[threadIdx.x];
}

/* Where this block's first entry with this thread's digit goes. Each group of 64 threads first adds up a
 * share of the blocks, four digits at a time. */
__device__ __forceinline__ uint32_t first_place(const sort_pass &pass) {
    constexpr uint32_t quads = digits / 4, shares = digits / quads, batch = 16;
    __shared__ uint4 totals[shares][quads], earlier[shares][quads];
    uint4 own_total = {}, own_earlier = {};
    auto add_if = [](bool counts, uint4 &sum, uint4 more) {
        if (counts)
            sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    };
    for (uint32_t first = threadIdx.x / quads; first < gridDim.x; first += batch * shares) {
        uint4 counts[batch];
#pragma unroll
        for (uint32_t i = 0; i < batch; i++)
            counts[i] = reinterpret_cast<const uint4 *>(
                pass.counts)[min(first + i * shares, gridDim.x - 1) * quads + threadIdx.x % quads];
#pragma unroll
        for (uint32_t i = 0; i < batch; i++) {
            add_if(first + i * shares < gridDim.x, own_total, counts[i]);
            add_if(first + i * shares < blockIdx.x, own_earlier, counts[i]);
        }
    }
    totals[threadIdx.x / quads][threadIdx.x % quads] = own_total;
    earlier[threadIdx.x / quads][threadIdx.x % quads] = own_earlier;
    sync_block();
    uint32_t place = 0, total = 0;
#pragma unroll
    for (uint32_t share = 0; share < shares; share++) {
        total += reinterpret_cast<const uint32_t *>(totals[share])[threadIdx.x];
        place += reinterpret_cast<const uint32_t *>(earlier[share])[threadIdx.x];
    }
    return place + block_sum_before<digits>(total);
}

__global__ void LKS_BOUNDS(digits, 2) move_entries(sort_pass pass) {
    __shared__ uint32_t counts[warps][digits], places[warps][digits];
    auto entry_from = [&](uint32_t first) { return pass.from[min(first + threadIdx.x, pass.end() - 1)]; };
    lks_mla_entry ahead = entry_from(blockIdx.x * pass.span);
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, next = first_place(pass);
    for (auto &of_warp : counts)
        of_warp[threadIdx.x] = 0;
    sync_block();
    for (uint32_t first = blockIdx.x * pass.span; first < pass.end(); first += digits) {
        bool is_real = first + threadIdx.x < pass.end();
        lks_mla_entry entry = ahead;
        ahead = entry_from(first + digits);
        uint32_t digit = pass.digit(entry), alike = ballot(is_real);
#pragma unroll
        for (uint32_t bit = 0; bit < digit_bits; bit++)
            alike &= ballot(digit >> bit & 1) ^ ((digit >> bit & 1) - 1);
        uint32_t rank = __popc(alike & ((1u << lane) - 1));
        if (is_real && rank == 0)
            counts[warp][digit] = __popc(alike);
        sync_block();
#pragma unroll
        for (uint32_t other = 0; other < warps; other++) {
            places[other][threadIdx.x] = next;
            next += counts[other][threadIdx.x];
            counts[other][threadIdx.x] = 0;
        }
        sync_block();
        if (is_real)
            pass.to[places[warp][digit] + rank] = entry;
    }
}

constexpr uint32_t column_threads = dim / 4, in_flight = 16;

/* A block takes the rows that begin among 32 sorted entries, and a thread four of their columns. */
__global__ void __launch_bounds__(column_threads)
    add_rows(LKS_IN_PLACE lks_mla_job job, const lks_mla_entry *sorted, uint32_t n_entries) {
    auto entry_at = [&](uint32_t at) { return at < n_entries ? sorted[at] : lks_mla_entry{no_row, 0}; };
    uint32_t lane = threadIdx.x % 32, first = blockIdx.x * 32, own_row = entry_at(first + lane).row;
    uint32_t beginnings = ballot(own_row < job.n_kv_rows && entry_at(first + lane - 1).row != own_row);
    for (; beginnings != 0; beginnings &= beginnings - 1) {
        uint32_t offset = __popc(~beginnings & (beginnings - 1)), row = shuffle(own_row, offset);
        auto *total = reinterpret_cast<float4 *>(job.sums + (size_t)row * dim) + threadIdx.x;
        float4 sums = *total;
        uint32_t at = first + offset + lane % in_flight, count = in_flight;
        for (lks_mla_entry next = entry_at(at); count == in_flight;) {
            lks_mla_entry own = next;
            next = entry_at(at += in_flight);
            count = __popc(ballot(own.row == row)) / (32 / in_flight);
            uint2 bits[in_flight];
#pragma unroll
            for (uint32_t i = 0; i < in_flight; i++) {
                const auto *partial =
                    reinterpret_cast<const uint2 *>(job.partials + (size_t)shuffle(own.partial, i) * dim);
                bits[i] = {0, 0}; /* A sum is never -0, so adding zeros changes nothing. */
                if (i < count)
                    bits[i] = partial[threadIdx.x];
            }
#pragma unroll
            for (uint2 each : bits) {
                float4 values = widen_bf16s(each);
                sums = {sums.x + values.x, sums.y + values.y, sums.z + values.z, sums.w + values.w};
            }
        }
        *total = sums;
    }
}

} // namespace

void LKS_MLA_VENDOR::add_partials(queue &to, const lks_mla_job &job, batch tokens) {
    uint32_t n_entries = tokens.n_tokens * job.slots, turn = 0;
    uint32_t span = max(least_span, round_up(ceil_div(n_entries, most_blocks), digits));
    to.launch(list_entries, tokens.n_tokens, digits, 0, job, tokens.first_token);
    for (uint32_t shift = 0; shift < 32 && job.n_kv_rows >> shift != 0; shift += digit_bits, turn ^= 1) {
        sort_pass pass = {job.entries[turn], job.entries[turn ^ 1], job.counts, n_entries, span, shift};
        to.launch(count_digits, ceil_div(n_entries, span), digits, 0, pass);
        to.launch(move_entries, ceil_div(n_entries, span), digits, 0, pass);
    }
    to.launch(add_rows, n_entries / 32, column_threads, 0, job, job.entries[turn], n_entries);
}

} // namespace lks::mla
