#include "kernels/mla/cpu_tokens.h"

#include "kernels/cpu/isa/latent_tiles.h"

#define DIM ((size_t)LKS_MLA_DIM)
#define STRIDE ((size_t)LKS_LATENT_STRIDE)
#define PAIR_ROWS ((size_t)2 * LKS_BLOCK_HEADS)

struct lks_mla_scratch {
    lks_latent_work work;
    union {
        float totals[LKS_BLOCK_HEADS][DIM];
        struct {
            lks_latent_queries d_o;
            float products[LKS_BLOCK_HEADS * LKS_TILE_KEYS];
        };
        struct {
            float pairs[PAIR_ROWS * STRIDE]; /* q and d_o of each head */
            float pair_weights[LKS_TILE_KEYS * PAIR_ROWS];
        };
    };
};

static void narrow(uint16_t *to, const float *from) {
    for (size_t i = 0; i < DIM; i++)
        to[i] = lks_f32_to_bf16(from[i] + 0.0f);
}

static void start_heads(const lks_mla_job *job, uint32_t first_head, lks_latent_work *work) {
    work->n_heads = lks_min_size(LKS_BLOCK_HEADS, job->n_heads - first_head);
    work->dim = DIM;
}

/* Returns a bit for each head that is not finite. */
static uint32_t load_queries(lks_latent_queries queries, const uint16_t *from, size_t width, float scale,
                             lks_latent_work *work) {
    uint32_t spoilt = 0;
    for (size_t head = 0; head < work->n_heads; head++)
        for (size_t i = 0; i < DIM; i++) {
            uint16_t bits = from[head * width + i];
            spoilt |= (uint32_t)((bits & 0x7F80) == 0x7F80) << head;
            work->outs[head * STRIDE + i] = lks_bf16_to_f32(bits) * scale;
        }
    LKS_ISA(take_queries)(queries, work);
    return spoilt;
}

/* Returns a bit for each slot that is not empty. */
static uint64_t load_tile(const lks_mla_job *job, uint32_t token, uint32_t first_slot,
                          lks_latent_work *work) {
    const lks_mla_rows rows = lks_mla_rows_of(job, token);
    uint64_t present = 0;
    for (uint32_t key = 0; key < LKS_TILE_KEYS; key++) {
        const uint32_t row = lks_mla_row(rows, lks_mla_index(job, token, first_slot + key));
        present |= (uint64_t)(row != LKS_MLA_NO_ROW) << key;
        if (row == LKS_MLA_NO_ROW)
            memset(work->tile + key * STRIDE, 0, DIM * sizeof(float));
        else
            LKS_ISA(widen)(work->tile + key * STRIDE, LKS_TYPE_BF16, job->kv + (size_t)row * job->width, DIM);
    }
    return present;
}

static void attend(const lks_mla_job *job, uint32_t token, uint32_t first_head, lks_mla_scratch *scratch) {
    lks_latent_work *work = &scratch->work;
    const size_t at = (size_t)token * job->n_heads + first_head;
    start_heads(job, first_head, work);
    const uint32_t spoilt =
        load_queries(work->queries, job->q + at * job->width, job->width, job->scale * LKS_LOG2E, work);
    lks_mla_total totals[LKS_BLOCK_HEADS] = {{0}};
    for (uint32_t head = 0; head < work->n_heads; head++)
        totals[head] = lks_mla_sink_total(job, first_head + head);
    memset(scratch->totals, 0, sizeof scratch->totals);
    for (uint32_t part = 0; part < job->slots; part += LKS_PART_KEYS) {
        LKS_ISA(start_latent_part)(work);
        for (uint32_t first = part; first < lks_min_size(part + LKS_PART_KEYS, job->slots);
             first += LKS_TILE_KEYS) {
            const uint64_t present = load_tile(job, token, first, work);
            if (present)
                LKS_ISA(attend_latent_tile)(work, present);
        }
        for (size_t head = 0; head < work->n_heads; head++)
            lks_fold_part(&totals[head].top, &totals[head].mass, scratch->totals[head], work->tops[head],
                          lks_lanes_halve(work->masses[head]), work->outs + head * STRIDE, DIM);
    }
    for (size_t head = 0; head < work->n_heads; head++) {
        const float mass = spoilt >> head & 1 ? NAN : totals[head].mass;
        for (size_t i = 0; i < DIM; i++)
            scratch->totals[head][i] /= lks_mla_divisor(mass);
        narrow(job->o + (at + head) * DIM, scratch->totals[head]);
        job->lse[at + head] = lks_mla_lse(totals[head].top, mass);
    }
}

static float find_delta(const lks_mla_job *job, size_t at) {
    const size_t run = DIM / LKS_WARP_LANES;
    const uint16_t *o = job->o + at * DIM, *d_o = job->d_o + at * DIM;
    float lanes[LKS_WARP_LANES] = {0};
    for (size_t i = 0; i < DIM; i++)
        lanes[i / run] = fmaf(lks_bf16_to_f32(o[i]), lks_bf16_to_f32(d_o[i]), lanes[i / run]);
    return lks_warp_halve(lanes) - (job->dlse ? job->dlse[at] : 0.0f);
}

/* Turns a head's scores into slopes, and stores both of its weights. */
static void weigh_slots(const lks_mla_job *job, size_t at, uint64_t present, float *scores,
                        const float *products, uint16_t *weights) {
    for (size_t key = 0; key < LKS_TILE_KEYS; key++) {
        const bool is_there = present >> key & 1;
        const float probability = is_there ? lks_exp2(lks_mla_exponent(scores[key], job->lse[at])) : 0.0f;
        scores[key] =
            is_there ? lks_mla_slope(probability, products[key], job->deltas[at], job->scale) : 0.0f;
        weights[key] = lks_f32_to_bf16(scores[key]);
        weights[(size_t)8 * job->slots + key] = lks_f32_to_bf16(probability);
    }
}

static void find_dq(const lks_mla_job *job, uint32_t token, uint32_t first_head, uint16_t *weights,
                    lks_mla_scratch *scratch) {
    lks_latent_work *work = &scratch->work;
    const size_t at = (size_t)token * job->n_heads + first_head;
    start_heads(job, first_head, work);
    for (size_t head = 0; head < work->n_heads; head++)
        job->deltas[at + head] = find_delta(job, at + head);
    load_queries(work->queries, job->q + at * job->width, job->width, job->scale * LKS_LOG2E, work);
    load_queries(scratch->d_o, job->d_o + at * DIM, DIM, 1.0f, work);
    LKS_ISA(start_latent_part)(work);
    for (uint32_t first = 0; first < job->slots; first += LKS_TILE_KEYS) {
        const uint64_t present = load_tile(job, token, first, work);
        const size_t n_keys = present ? LKS_TILE_KEYS - (size_t)__builtin_clzll(present) : 0;
        LKS_ISA(score_latent_tile)(work, scratch->d_o, n_keys);
        memcpy(scratch->products, work->weights, sizeof scratch->products);
        LKS_ISA(score_latent_tile)(work, work->queries, n_keys);
        for (uint32_t head = 0; head < work->n_heads; head++)
            weigh_slots(job, at + head, present, work->weights + (size_t)head * LKS_TILE_KEYS,
                        scratch->products + (size_t)head * LKS_TILE_KEYS,
                        weights + (size_t)lks_mla_weight_row(first_head + head) * job->slots + first);
        LKS_ISA(add_latent_tile)(work, n_keys);
    }
    for (size_t head = 0; head < work->n_heads; head++) {
        uint16_t *dq = job->dq + (at + head) * job->width;
        narrow(dq, work->outs + head * STRIDE);
        memset(dq + DIM, 0, (job->width - DIM) * sizeof *dq);
    }
}

/* Goes on with the chains of a tile's partials, over some heads. */
static void add_pairs(const lks_mla_job *job, uint32_t token, uint32_t first_head, const uint16_t *weights,
                      lks_mla_scratch *scratch) {
    const size_t n_rows = 2 * lks_min_size(LKS_BLOCK_HEADS, job->n_heads - first_head);
    for (uint32_t row = 0; row < n_rows; row++) {
        const uint32_t head = first_head + row / 2;
        const size_t at = (size_t)token * job->n_heads + head;
        const uint16_t *own = weights + (size_t)(lks_mla_weight_row(head) + row % 2 * 8) * job->slots;
        const uint16_t *vector = row % 2 ? job->d_o + at * DIM : job->q + at * job->width;
        LKS_ISA(widen)(scratch->pairs + row * STRIDE, LKS_TYPE_BF16, vector, DIM);
        for (size_t key = 0; key < LKS_TILE_KEYS; key++)
            scratch->pair_weights[key * PAIR_ROWS + row] = lks_bf16_to_f32(own[key]);
    }
    for (size_t col = 0; col < DIM; col += LKS_FP8_GROUP) {
        const lks_chains chains = {.weights = (const uint8_t *)(scratch->pairs + col),
                                   .x = scratch->pair_weights,
                                   .sums = scratch->work.tile + col,
                                   .weight_stride = STRIDE,
                                   .x_stride = PAIR_ROWS,
                                   .sums_stride = STRIDE,
                                   .depth = n_rows,
                                   .n_rows = LKS_TILE_KEYS,
                                   .n_lanes = LKS_FP8_GROUP};
        LKS_ISA(run_chains)(LKS_TYPE_F32, &chains);
    }
}

static void differentiate(const lks_mla_job *job, uint32_t token, uint32_t place, lks_mla_scratch *scratch) {
    uint16_t *weights = job->weights + (size_t)place * job->weight_rows * job->slots;
    for (uint32_t head = 0; head < job->n_heads; head += LKS_BLOCK_HEADS)
        find_dq(job, token, head, weights, scratch);
    for (uint32_t first = 0; first < job->slots; first += LKS_TILE_KEYS) {
        memset(scratch->work.tile, 0, sizeof scratch->work.tile);
        for (uint32_t head = 0; head < job->n_heads; head += LKS_BLOCK_HEADS)
            add_pairs(job, token, head, weights + first, scratch);
        for (size_t key = 0; key < LKS_TILE_KEYS; key++)
            narrow(job->partials + ((size_t)place * job->slots + first + key) * DIM,
                   scratch->work.tile + key * STRIDE);
    }
}

static float dsink(const lks_mla_job *job, uint32_t head) {
    float lanes[LKS_WARP_LANES] = {0};
    for (uint32_t token = 0; token < job->n_tokens; token++) {
        const size_t at = (size_t)token * job->n_heads + head;
        float *sum = &lanes[token % LKS_WARP_LANES];
        *sum = lks_mla_add_to_dsink(*sum, job->sink[head], job->lse[at], job->deltas[at]);
    }
    return lks_warp_halve(lanes);
}

const lks_mla_cpu_kernels LKS_ISA(mla) = {sizeof(lks_mla_scratch), attend, differentiate, dsink};
