/* kernels/gpu/sample.cu: the sampling that kernels/sampling.h defines. One block decides each output. */
#include "kernels/gpu/ops.cuh"
#include "kernels/gpu/reduce.cuh"

namespace lks {
namespace {

using u64 = unsigned long long;

constexpr uint32_t short_list = 512, few_shares = 256;
constexpr uint32_t long_row = 16384; /* which one block would be slow to read */

/* The inverse of rank_of. */
__device__ float value_of(uint32_t rank) {
    return lks_f32_from_bits(rank >> 31 ? rank & 0x7FFFFFFFu : ~rank);
}

/* Sorts by value, and then puts lower ids first. */
struct choice {
    u64 key;

    static __device__ u64 key_of(float value, uint32_t token) {
        return (u64)rank_of(value) << 32 | ~token;
    }
    __device__ uint32_t token() const {
        return ~(uint32_t)key;
    }
    __device__ float value() const {
        return value_of((uint32_t)(key >> 32));
    }
};

/* A thread's share is every row_threads-th logit. */
struct logit_list {
    const float *logits;
    uint32_t count;

    template <class Visit>
    __device__ __forceinline__ void each(Visit visit, uint32_t first = threadIdx.x,
                                         uint32_t step = row_threads) const {
        constexpr int batch = 16;
        for (; first < count; first += batch * step) {
            float loaded[batch];
#pragma unroll
            for (int i = 0; i < batch; i++)
                loaded[i] = logits[min(first + i * step, count - 1)];
#pragma unroll
            for (int i = 0; i < batch; i++)
                if (first + i * step < count)
                    visit(lks_clean_logit(loaded[i]), first + i * step);
        }
    }

    /* Visits at least the logits from `rank` up. Where few shares have any, a warp takes each of those. */
    template <class Visit>
    __device__ __forceinline__ void each_from(uint32_t rank, choice own, Visit visit) const {
        __shared__ uint32_t shares[few_shares];
        bool has_any = own.key >> 32 >= rank;
        auto n_shares = (uint32_t)__syncthreads_count(has_any);
        if (n_shares > few_shares)
            return each(visit);
        uint32_t place = block_sum_before(has_any);
        if (has_any)
            shares[place] = threadIdx.x;
        sync_block();
        for (uint32_t i = threadIdx.x / 32; i < n_shares; i += row_threads / 32)
            each(visit, shares[i] + threadIdx.x % 32 * row_threads, 32 * row_threads);
    }

    __device__ choice own_best(uint32_t first = threadIdx.x, uint32_t step = row_threads) const {
        float best = -INFINITY;
        uint32_t winner = LKS_NO_TOKEN;
        auto visit = [&](float logit, uint32_t token) {
            if (logit > best)
                best = logit, winner = token;
        };
        each(visit, first, step);
        return {choice::key_of(best, winner)};
    }

    template <class Key> __device__ __forceinline__ choice best_by(uint32_t rank, choice own, Key key) const {
        u64 best = 0;
        each_from(rank, own, [&](float logit, uint32_t token) { best = max(best, key(logit, token)); });
        return {block_reduce(best, larger{})};
    }

    template <class Weight> __device__ __forceinline__ u64 total_from(uint32_t rank, Weight weight) const {
        u64 total = 0;
        for (uint32_t i = threadIdx.x; i < count; i += row_threads) {
            float logit = lks_clean_logit(logits[i]);
            total += rank_of(logit) >= rank ? weight(logit) : 0;
        }
        return block_reduce(total, add{});
    }

    /* Each thread tries the rank of one logit. */
    template <class Weight>
    __device__ __forceinline__ uint32_t cut_in_short_list(u64 needed, Weight weight) const {
        __shared__ uint32_t ranks[short_list];
        __shared__ u64 weights[short_list];
        uint32_t own = 0;
        if (threadIdx.x < count) {
            float logit = lks_clean_logit(logits[threadIdx.x]);
            ranks[threadIdx.x] = own = rank_of(logit), weights[threadIdx.x] = weight(logit);
        }
        sync_block();
        u64 total = 0;
        for (uint32_t i = 0; i < count && threadIdx.x < count; i++)
            total += ranks[i] >= own ? weights[i] : 0;
        return block_reduce(total >= needed ? own : 0, larger{});
    }

    /* The largest rank from which the weights reach `needed`. */
    template <class Weight> __device__ __forceinline__ uint32_t cut_for(u64 needed, Weight weight) const {
        if (count <= short_list && needed > 0)
            return cut_in_short_list(needed, weight);
        uint32_t cut = 0;
        for (uint32_t bit = 1u << 31; bit > 0; bit >>= 1)
            if (total_from(cut | bit, weight) >= needed)
                cut |= bit;
        return cut;
    }

    /* The logits from `rank` up, in no particular order. */
    __device__ logit_list gather_from(uint32_t rank, choice own, float *out) const {
        __shared__ uint32_t gathered;
        if (threadIdx.x == 0)
            gathered = 0;
        sync_block();
        each_from(rank, own, [&](float logit, uint32_t) {
            if (rank_of(logit) >= rank)
                out[atomicAdd(&gathered, 1)] = logit;
        });
        sync_block();
        return {out, gathered};
    }
};

/* A lower bound on the k-th largest logit: the k-th largest of the threads' own. */
__device__ uint32_t top_k_floor(choice own, uint32_t k) {
    uint32_t floor = 0;
    for (uint32_t bit = 1u << 31; bit > 0; bit >>= 1)
        if ((uint32_t)__syncthreads_count(own.key >> 32 >= (floor | bit)) >= k)
            floor |= bit;
    return floor;
}

/* The rank of the least logit that top-k and top-p keep. Searches run on a short list of candidates. */
__device__ uint32_t find_cut(logit_list row, const lks_sampler &sampler, choice own, float best,
                             float *scratch) {
    auto mass = [&](float logit) { return (u64)lks_mass(logit, best, 1.0f / sampler.temperature); };
    bool has_top_k = sampler.top_k > 0 && sampler.top_k < row.count;
    uint32_t cut = 0;
    logit_list candidates = row;
    if (has_top_k) {
        candidates = row.gather_from(top_k_floor(own, sampler.top_k), own, scratch);
        cut = candidates.cut_for(sampler.top_k, [](float) { return (u64)1; });
    }
    if (sampler.top_p >= 1.0f)
        return cut;
    u64 total = candidates.total_from(cut, mass), needed = lks_nucleus_mass(sampler.top_p, total);
    if (!has_top_k && total > needed) {
        /* Even if every token lay at this logit, they would hold less than the mass that is cut. */
        float share = (float)(total - needed) * lks_pow2(-LKS_MASS_BITS) / (float)row.count;
        float floor = best + sampler.temperature * fminf(lks_ln(share) - 1.0f, 0.0f);
        candidates = row.gather_from(rank_of(floor + 0.0f), own, scratch);
    }
    return candidates.cut_for(needed, mass);
}

__device__ uint32_t draw(logit_list row, const lks_sampler &sampler, choice own, float best, float *scratch) {
    uint32_t cut = find_cut(row, sampler, own, best, scratch);
    float inverse_temperature = 1.0f / sampler.temperature;
    uint64_t least_mass = lks_min_mass(sampler.min_p);
    auto score = [&](float logit, uint32_t token) {
        if (rank_of(logit) < cut || (logit - best) * inverse_temperature < -LKS_NOISE_SPAN ||
            (least_mass > 0 && lks_mass(logit, best, inverse_temperature) < least_mass))
            return (u64)0;
        return choice::key_of(lks_noisy_score(logit, best, inverse_temperature, sampler.noise_key, token),
                              token);
    };
    return row.best_by(cut, own, score).token();
}

__device__ logit_list adjust(logit_list row, const lks_sampler &sampler, const plan_header &lists,
                             float *out) {
    const uint32_t *mask =
        sampler.mask ? lists.masks + (sampler.mask - 1) * lks_mask_words(row.count) : nullptr;
    auto masked = [&](float logit, uint32_t token) {
        return mask ? lks_mask_logit(logit, mask, token) : logit;
    };
    row.each([&](float logit, uint32_t token) { out[token] = masked(logit, token); });
    sync_block();
    for (uint32_t i = threadIdx.x; i < sampler.n_adjustments; i += row_threads) {
        lks_adjustment by = lists.adjustments[sampler.first_adjustment + i];
        out[by.token] = masked(lks_adjust_logit(out[by.token], by), by.token);
    }
    sync_block();
    return {out, row.count};
}

__device__ void report_logprobs(lks_sample *out, logit_list row, choice own, choice best, uint32_t token,
                                uint32_t n_top) {
    u64 total = 0;
    row.each([&](float logit, uint32_t) { total += lks_mass(logit, best.value(), 1.0f); });
    total = block_reduce(total, add{});
    if (threadIdx.x == 0)
        out->logprob = lks_logprob(lks_clean_logit(row.logits[token]), best.value(), total);
    choice next = best;
    uint32_t floor = n_top > 1 ? top_k_floor(own, n_top) : 0;
    for (uint32_t i = 0; i < n_top; i++) {
        if (i > 0)
            next = row.best_by(floor, own, [&](float logit, uint32_t id) {
                u64 key = choice::key_of(logit, id);
                return key < next.key ? key : 0;
            });
        if (threadIdx.x == 0) {
            out->top_tokens[i] = next.token();
            out->top_logprobs[i] = lks_logprob(next.value(), best.value(), total);
        }
    }
}

__device__ u64 *share_bests(float *scratch, uint32_t output, uint32_t vocab) {
    return reinterpret_cast<u64 *>(scratch + (size_t)output * 2 * vocab);
}

/* A block takes 32 shares of an output, and each of its warps a part of them all. */
__global__ void __launch_bounds__(row_threads)
    find_share_bests(const float *logits, uint32_t vocab, float *scratch) {
    __shared__ u64 by_warp[row_threads / 32][32 + 1];
    start_next_kernel();
    await_earlier_kernels();
    uint32_t warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_share = 32 * blockIdx.x;
    logit_list row = {logits + (size_t)blockIdx.y * vocab, vocab};
    by_warp[warp][lane] = row.own_best(first_share + lane + warp * row_threads, 32 * row_threads).key;
    sync_block();
    u64 best = warp_reduce(by_warp[lane][warp], larger{});
    if (lane == 0)
        share_bests(scratch, blockIdx.y, vocab)[first_share + warp] = best;
}

__global__ void __launch_bounds__(row_threads)
    sample_rows(lks_sample *samples, const float *logits, uint32_t vocab, step_plan plan, float *scratch) {
    lks_sampler sampler = plan.samplers[blockIdx.x];
    await_earlier_kernels();
    logit_list raw = {logits + (size_t)blockIdx.x * vocab, vocab}, row = raw;
    choice raw_own =
        vocab >= long_row ? choice{share_bests(scratch, blockIdx.x, vocab)[threadIdx.x]} : raw.own_best();
    choice raw_best = {block_reduce(raw_own.key, larger{})}, own = raw_own, best = raw_best;
    scratch += (size_t)blockIdx.x * 2 * vocab;
    uint32_t token = sampler.forced;
    if (token == LKS_NO_TOKEN) {
        if (sampler.n_adjustments > 0 || sampler.mask) {
            row = adjust(raw, sampler, *plan.header, scratch);
            own = row.own_best();
            best = {block_reduce(own.key, larger{})};
        }
        token = sampler.temperature > 0.0f ? draw(row, sampler, own, best.value(), scratch + vocab)
                                           : best.token();
    }
    if (threadIdx.x == 0)
        samples[blockIdx.x].token = token;
    if (sampler.want_logprobs)
        report_logprobs(samples + blockIdx.x, raw, raw_own, raw_best, token, sampler.n_top);
}

} // namespace

void sample(lks_device *device, const float *logits) {
    if (device->shape.vocab >= long_row)
        launch(device, find_share_bests, dim3(row_threads / 32, device->plan.n_outputs), row_threads, 0,
               logits, device->shape.vocab, device->sample_scratch);
    launch(device, sample_rows, device->plan.n_outputs, row_threads, 0, device->samples, logits,
           device->shape.vocab, device->plan, device->sample_scratch);
}

} // namespace lks
